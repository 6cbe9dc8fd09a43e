// Takes a block of 64 rows through tiles of keys, at full precision. Each tile is weighed by its own largest
// logit and then merged, so the bits are the same whoever works on it. core/model/full.c states them.
#pragma once

#include "guard/full_products.cuh"
#include "quantize/head.cuh"
#include "sm90/logits.cuh"
#include "sm90/normalize.cuh"

namespace vea::full {

using hopper::CODES_PER_NAT, hopper::CODES_PER_OCTAVE;

constexpr int V_SLABS = 2; // whose totals a thread holds; a wider V takes another pass over the keys
constexpr int PASS_CHANNELS = V_SLABS * SLAB_CHANNELS;
constexpr float FIRST_M = -0x1p123f; // under every bias, and finite, so that differences are

// A row, within its sequence. `is_written` also holds for padding.
struct Row {
    int head, row;
    bool exists, is_written;
};

// One pass over a block of rows. Keys count from the sequence's first.
struct Block {
    const vea_launch &launch;
    const vea_screen_job &job;
    vea_sequence sequence;
    int head, first_row, first_channel = 0;
    int heads = 1, head_rows = BLOCK_ROWS; // that it holds, and the room that each has
    const bool captures = launch.capture.qk || launch.capture.m || launch.capture.rescale ||
                          launch.capture.d || launch.capture.p || launch.capture.pv || launch.capture.ro;

    // In a launch's order of blocks. Packing leaves some of those empty.
    __device__ Block(const vea_launch &launch, const vea_screen_job &job, uint32_t index)
        : launch(launch), job(job) {
        const quantize::Piece piece(launch, true, BLOCK_ROWS, index);
        sequence = vea_sequence_at(&launch.mask, piece.sequence);
        head = piece.head, first_row = piece.first_row;
        share_keys();
    }

    // With few rows all the heads of a KV head come here, and so one block takes as many as fit, and leaves
    // theirs with none.
    __device__ void share_keys() {
        const int written = hopper::written_rows(launch, sequence), group = launch.heads / launch.kv_heads;
        if (sequence.rows >= VEA_FEW_ROWS || written < 1 || written > BLOCK_ROWS ||
            (launch.tile_map.kinds && launch.tile_map.heads > 1))
            return;
        const int most = BLOCK_ROWS / written, in_group = head % group;
        heads = in_group % most ? 0 : min(most, group - in_group);
        head_rows = written;
    }

    // Of each head.
    __device__ int rows() const {
        return first_row < 0 || heads == 0 ? 0 : min(sequence.rows - first_row, BLOCK_ROWS);
    }

    __device__ Row row(int place) const {
        const int own_head = place / head_rows, own = first_row + place - own_head * head_rows;
        return {head + own_head, own, own_head < heads && own < sequence.rows,
                own_head < heads && own < hopper::written_rows(launch, sequence)};
    }

    __device__ vea_span tiles() const {
        return vea_tiles_of(vea_band(&launch.mask, &sequence, first_row, first_row + rows() - 1), TILE_KEYS);
    }

    // Those in which every row is known to see every key.
    __device__ vea_span whole_tiles() const {
        const auto band = [&](int row) { return vea_band(&launch.mask, &sequence, row, row); };
        return {(band(first_row + rows() - 1).from + TILE_KEYS - 1) / TILE_KEYS,
                launch.tile_map.kinds ? 0 : band(first_row).to / TILE_KEYS};
    }

    // Of a tile within the band.
    __device__ int kind(int tile) const {
        const vea_tile_map &map = launch.tile_map;
        return map.kinds
                   ? map.kinds[mapped_block(map, sequence.batch, head, first_row) * map.tiles + tile] & 3
                   : VEA_PARTIAL_TILE;
    }

    __device__ Recorder<Build::CAPTURE> recorder(const Row &row) const {
        return {launch, sequence.batch, row.head, 0};
    }
};

// What a row's totals so far, and those of the next tile, are multiplied by.
struct Merge {
    float kept, weight;

    Merge() = default;

    __device__ Merge(float &m, float next_m) {
        const float top = higher(m, next_m);
        kept = ex2(__fsub_rn(m, top)), weight = ex2(__fsub_rn(next_m, top));
        m = top;
    }

    // A NaN that has no weight is left behind.
    __device__ void operator()(float &total, float next) const {
        total = kept == 0 ? 0 : __fmul_rn(total, kept);
        total = weight == 0 ? total : __fmaf_rn(next, weight, total);
    }
};

// A row's totals. They wait in shared memory, which leaves the registers to the products.
struct alignas(32) SharedRow { // the padding avoids bank conflicts
    float ro[PASS_CHANNELS], m, d;
};

struct Shared {
    Slab slabs[SLABS];
    SharedRow rows[BLOCK_ROWS];
    RowOffset queries[BLOCK_ROWS]; // from the block's first
    int costs[THREADS];
};

static_assert(sizeof(Shared) <= VEA_FULL_SHARED_BYTES);

// Rare work goes through a real loop on a copy in local memory, which keeps the code short.
template <int Count, typename Work>
__device__ __forceinline__ void change_each(float (&values)[Count], Work work) {
    float copy[Count];
#pragma unroll
    for (int i = 0; i < Count; i++)
        copy[i] = values[i];
#pragma unroll 4
    for (int i = 0; i < Count; i++)
        work(copy[i], i / 2 % 2, i / 4 * 8 + lane() % 4 * 2 + i % 2);
#pragma unroll
    for (int i = 0; i < Count; i++)
        values[i] = copy[i];
}

// All threads go through the tiles `first`, `first + stride` and so on, and load slabs ahead of their use.
template <int Type> struct TileLoop {
    static constexpr int STAGES = SLABS / PARTS<Type>;

    const Block &block;
    const vea_launch &launch = block.launch;
    Shared &shared;
    const int stride, end = block.tiles().to;
    const vea_span whole_tiles = block.whole_tiles();
    const int k_slabs = (launch.head_dim + SLAB_CHANNELS - 1) / SLAB_CHANNELS;
    const bool q_stays = k_slabs <= STAGES; // each slab of it behind a stage of its own
    const int v_slabs = launch.v_dim - block.first_channel > SLAB_CHANNELS ? 2 : 1;
    const vea_sequence &sequence = block.sequence;
    const Source<Type> q{block.job.q,     sequence.batch, block.head, sequence.first_row + block.first_row,
                         launch.head_dim, block.heads > 1};
    const Source<Type> k{block.job.k, sequence.batch, vea_kv_head(&launch, block.head), sequence.first_key,
                         launch.head_dim};
    const Source<Type> v{block.job.v, sequence.batch, vea_kv_head(&launch, block.head), sequence.first_key,
                         launch.v_dim};
    int next_tile, next_slab = 0; // to load
    Cursor<STAGES> loaded;
    const Row rows[2] = {block.row(own_row(0)), block.row(own_row(1))}; // the thread's, which lie 8 apart
    float m[2], d[2];

    __device__ TileLoop(const Block &block, Shared &shared, int first, int stride)
        : block(block), shared(shared), stride(stride), next_tile(first) {
        if (threadIdx.x < BLOCK_ROWS) {
            const Row own = block.row(threadIdx.x);
            shared.queries[threadIdx.x] = {
                row_offset(block.job.q, 0, own.head - block.head, own.row - block.first_row), own.exists};
        }
        __syncthreads();
#pragma unroll 1
        for (int slab = 0; slab < k_slabs && q_stays && first < end; slab++)
            load_queries(&shared.slabs[slab], slab * SLAB_CHANNELS);
#pragma unroll 1
        for (int stage = 1; stage < STAGES; stage++)
            load_next();
    }

    __device__ void load_queries(Slab *slabs, int first_channel) const {
        q.template load<BLOCK_ROWS>(
            slabs, TILE_KEYS, [&](int own, int step) { return shared.queries[own + step]; }, first_channel);
    }

    __device__ void load_next() {
        while (next_slab == 0 && next_tile < end && block.kind(next_tile) == VEA_SKIPPED_TILE)
            next_tile += stride;
        if (next_tile < end) {
            Slab *slabs = &shared.slabs[loaded.slot];
            const bool is_k = next_slab < k_slabs;
            const int channel = is_k ? next_slab * SLAB_CHANNELS
                                     : block.first_channel + (next_slab - k_slabs) * SLAB_CHANNELS;
            Source<Type>(is_k ? k : v).load_tile(slabs, next_tile * TILE_KEYS, sequence.keys, channel);
            if (is_k && !q_stays)
                load_queries(slabs, channel);
            if (++next_slab == k_slabs + v_slabs)
                next_slab = 0, next_tile += stride;
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
        loaded.advance();
    }

    // Gives up the last slab, for a later one to take its place.
    __device__ Slab *take_slab() {
        const auto wait = [] {
            asm volatile("cp.async.wait_group %0;" ::"n"(STAGES > 1 ? STAGES - 2 : 0) : "memory");
            show_to_async_proxy();
            __syncthreads();
        };
        STAGES > 1 ? wait() : __syncthreads();
        load_next();
        if (STAGES == 1)
            wait();
        return &shared.slabs[loaded.slot];
    }

    __device__ static int own_row(int s) {
        return threadIdx.x / 32 * 16 + 8 * s + lane() / 4;
    }

    // The thread's two totals of row s among 8 channels.
    __device__ float2 &totals(int s, int first_channel) const {
        return reinterpret_cast<float2 &>(shared.rows[own_row(s)].ro[first_channel + lane() % 4 * 2]);
    }

    __device__ void clear() {
#pragma unroll
        for (int s = 0; s < 2; s++) {
            m[s] = FIRST_M, d[s] = 0;
#pragma unroll
            for (int first = 0; first < PASS_CHANNELS; first += 8)
                totals(s, first) = {};
        }
    }

    __device__ void complete_rows() const {
#pragma unroll
        for (int s = 0; s < 2 && lane() % 4 == 0; s++)
            shared.rows[own_row(s)].m = m[s], shared.rows[own_row(s)].d = d[s];
    }

    __device__ Row row(int s) const {
        return s ? rows[1] : rows[0];
    }

    __device__ int64_t record_place(int tile, int s) const {
        return row(s).exists ? block.recorder(row(s)).place(tile, sequence.first_row + row(s).row) : -1;
    }

    __device__ uint32_t visible_keys(int tile, const Row &own) const {
        const vea_span band =
            own.exists ? vea_band(&launch.mask, &sequence, own.row, own.row) : vea_span{0, 0};
        return seen_keys<1>(launch, band, sequence.batch, own.head, own.row, tile, lane() % 4,
                            VEA_FINITE_PLANE)
            .words[0];
    }

    // Turns scores into logits, in octaves.
    __device__ void find_logits(Scores &x, int tile) const {
        const vea_mask &mask = launch.mask;
        uint32_t visible[] = {~0u, ~0u};
        if (tile < whole_tiles.from || tile >= whole_tiles.to)
            visible[0] = visible_keys(tile, rows[0]), visible[1] = visible_keys(tile, rows[1]);
        const auto sees = [&](int s, int key) {
            return (s ? visible[1] : visible[0]) >> (key / 8 * 2 + key % 2) & 1;
        };
        if (__builtin_expect(launch.capture.qk != nullptr, false))
            change_each(x, [&](float score, int s, int key) {
                block.recorder(rows[0]).one(launch.capture.qk, record_place(tile, s), TILE_KEYS, key,
                                            sees(s, key) ? score : minus_infinity());
            });
#pragma unroll
        for (float &score : x)
            score = __fmul_rn(score, launch.log2_scale);
        const float cap = __fmul_rn(mask.softcap, CODES_PER_NAT), inverse_cap = __frcp_rn(cap);
        if (const bool is_biased = block.kind(tile) == VEA_BIASED_TILE; is_biased || cap > 0) {
            const auto first_of = [&](const Row &own) {
                return offset_in(mask.bias.stride, sequence.batch, own.head, own.row, tile * TILE_KEYS);
            };
            const int64_t firsts[] = {first_of(rows[0]), first_of(rows[1])};
            change_each(x, [&](float &logit, int s, int key) {
                const int64_t at = (s ? firsts[1] : firsts[0]) + key * mask.bias.stride[3];
                const float bias = is_biased && sees(s, key) ? read_double(mask.bias, at) : 0;
                float codes = __fmul_rn(logit, CODES_PER_OCTAVE);
                codes = cap > 0 ? hopper::capped(codes, cap, inverse_cap) : codes;
                logit = __fmul_rn(__fmaf_rn(hopper::limited_bias(bias), CODES_PER_NAT, codes),
                                  1 / CODES_PER_OCTAVE);
            });
        }
        if (__all_sync(ALL_LANES, (visible[0] & visible[1]) == ~0u))
            return;
#pragma unroll
        for (int i = 0; i < TILE_KEYS / 2; i++)
            x[i] = sees(i / 2 % 2, i / 4 * 8 + i % 2) ? x[i] : minus_infinity();
    }

    // Turns row s's logits into weights, and adds them to its denominator.
    __device__ Merge weigh(Scores &x, int s) {
        float top = FIRST_M, sum = 0;
#pragma unroll
        for (int i = 2 * s; i < TILE_KEYS / 2; i += 4)
            top = higher(top, higher(x[i], x[i + 1]));
        top = higher(top, __shfl_xor_sync(ALL_LANES, top, 1)); // quad_max would drop a NaN
        top = higher(top, __shfl_xor_sync(ALL_LANES, top, 2));
#pragma unroll
        for (int i = 2 * s; i < TILE_KEYS / 2; i += 4) {
            x[i] = ex2(__fsub_rn(x[i], top)), x[i + 1] = ex2(__fsub_rn(x[i + 1], top));
            sum = __fadd_rn(sum, __fadd_rn(x[i], x[i + 1]));
        }
        const Merge merge(m[s], top);
        merge(d[s], quad_sum(sum));
        return merge;
    }

    __device__ void record_weights(Scores &p, int tile, const Merge (&merges)[2]) const {
        const Recorder<Build::CAPTURE> record = block.recorder(rows[0]);
        change_each(p, [&](float weight, int s, int key) {
            record.one<uint8_t>(
                launch.capture.p, record_place(tile, s), TILE_KEYS, key,
                to_e4m3x4(__fmul_rn(weight, s ? merges[1].weight : merges[0].weight), 0, 0, 0));
        });
#pragma unroll
        for (int s = 0; s < 2; s++) {
            record.one(launch.capture.m, record_place(tile, s), 1, lane() % 4, m[s]);
            record.one(launch.capture.rescale, record_place(tile, s), 1, lane() % 4, merges[s].kept);
            record.one(launch.capture.d, record_place(tile, s), 1, lane() % 4, d[s]);
        }
    }

    __device__ void record_values(SlabSums &pv, int tile, int first, const Merge (&merges)[2]) const {
        const Recorder<Build::CAPTURE> record = block.recorder(rows[0]);
        change_each(pv, [&](float sum, int s, int own) {
            const int64_t at = record_place(tile, s);
            const int channel = block.first_channel + first + own;
            record.one(static_cast<float *>(launch.capture.pv), at, launch.v_dim, channel,
                       __fmul_rn(sum, s ? merges[1].weight : merges[0].weight));
            record.one(launch.capture.ro, at, launch.v_dim, channel, shared.rows[own_row(s)].ro[first + own]);
        });
    }

    __device__ void add_tile(int tile) {
        if (tile >= end || block.kind(tile) == VEA_SKIPPED_TILE)
            return;
        Scores x = {};
#pragma unroll 1
        for (int slab = 0; slab < k_slabs; slab++) {
            const Slab *keys = take_slab();
            add_scores<Type>(x, q_stays ? &shared.slabs[slab] : keys, keys);
        }
        find_logits(x, tile);
        const Merge merges[] = {weigh(x, 0), weigh(x, 1)};
        if (__builtin_expect(block.captures, false))
            record_weights(x, tile, merges);
        const Weights<Type> p(x);
#pragma unroll 1
        for (int first = 0; first < v_slabs * SLAB_CHANNELS; first += SLAB_CHANNELS) {
            SlabSums pv;
            p.multiply(pv, take_slab());
#pragma unroll
            for (int i = 0; i < SLAB_CHANNELS / 2; i += 2) {
                float2 &place = totals(i / 2 % 2, first + i / 4 * 8), ro = place;
                merges[i / 2 % 2](ro.x, pv[i]), merges[i / 2 % 2](ro.y, pv[i + 1]);
                place = ro;
            }
            if (__builtin_expect(block.captures, false))
                record_values(pv, tile, first, merges);
        }
    }
};

} // namespace vea::full
