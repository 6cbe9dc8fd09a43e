// The guard's last step: plain FP32 attention on the caller's floats, for the blocks that FP8 would get
// wrong. A thread block takes a block of 64 rows, and a warp 8 of them. core/model/full.c states the order of
// its sums.
#include "common/chain.cuh"
#include "guard/full_shape.h"
#include "sm90/logits.cuh"
#include "sm90/normalize.cuh"

namespace vea::hopper::full {

constexpr int THREADS = VEA_FULL_THREADS, OWN_ROWS = BLOCK_ROWS / (THREADS / 32), OWN_KEYS = TILE_KEYS / 32;
constexpr int CHUNK = 64;   // channels that lie in shared memory at a time
constexpr int V_CHUNKS = 2; // whose totals a thread holds; a wider V takes another pass over the keys
constexpr float FIRST_M = -0x1p123f; // under every bias, and finite, so that differences are
static_assert(BLOCK_ROWS == VEA_GUARD_ROWS);

struct Shared {
    alignas(16) float kv[TILE_KEYS][CHUNK + 4]; // padded against bank conflicts
    alignas(16) float q[BLOCK_ROWS][CHUNK];
    alignas(16) float p[BLOCK_ROWS][TILE_KEYS]; // first the scores
    float m[BLOCK_ROWS], d[BLOCK_ROWS], rescale[BLOCK_ROWS];
    bool is_flagged[THREADS];
};

static_assert(sizeof(Shared) <= VEA_FULL_SHARED_BYTES);

// A chunk of some rows of a head, with zeros where there is no row or channel. Says whether the thread's
// share is finite.
template <int Rows, int Pitch>
__device__ __forceinline__ bool load_chunk(float (&chunk)[Rows][Pitch], const vea_floats &source,
                                           int64_t offset, int rows, int first_channel, int channels) {
    constexpr int STEP = THREADS / CHUNK, COUNT = Rows / STEP;
    const int column = threadIdx.x % CHUNK, first = threadIdx.x / CHUNK;
    const int rows_left = first_channel + column < channels ? rows - first : 0;
    offset += first * source.stride[2] + (first_channel + column) * source.stride[3];
    uint32_t bits[COUNT];
    const auto load = [&](auto *data) {
#pragma unroll
        for (int i = 0; i < COUNT; i++, data += STEP * source.stride[2])
            bits[i] = i * STEP < rows_left ? __ldg(data) : 0;
    };
    if (source.type == VEA_FLOATS_F32)
        load(static_cast<const uint32_t *>(source.data) + offset);
    else
        load(static_cast<const uint16_t *>(source.data) + offset);
    __syncthreads(); // the last chunk has been used
    bool is_finite = true;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        const float value = widened(source.type, bits[i]);
        chunk[first + i * STEP][column] = value;
        is_finite &= isfinite(value);
    }
    return is_finite;
}

// A block of rows. They count from the block's first, and keys from the sequence's.
struct Block {
    Shared &shared;
    const vea_launch &launch;
    const vea_screen_job &job;
    vea_sequence sequence;
    int head, first_row;

    // In a launch's order of blocks. Packing leaves some of those empty.
    __device__ Block(Shared &shared, const vea_launch &launch, const vea_screen_job &job, uint32_t index)
        : shared(shared), launch(launch), job(job) {
        const vea_mask &mask = launch.mask;
        const uint32_t pieces = vea_piece_count(&mask, mask.q_len, BLOCK_ROWS), flat_head = index / pieces;
        const int piece = index - flat_head * pieces;
        sequence = vea_sequence_at(&mask, vea_sequence_of_piece(&mask, mask.cu_seqlens_q,
                                                                flat_head / mask.heads, piece, BLOCK_ROWS));
        head = flat_head % mask.heads;
        first_row =
            (piece - vea_first_piece(&mask, sequence.index, sequence.first_row, BLOCK_ROWS)) * BLOCK_ROWS;
    }

    __device__ int rows() const {
        return first_row < 0 ? 0 : min(sequence.rows - first_row, BLOCK_ROWS);
    }

    __device__ static int own_row(int r) {
        return threadIdx.x / 32 * OWN_ROWS + r;
    }

    __device__ bool warp_has_rows() const {
        return own_row(0) < rows();
    }

    __device__ int64_t key_offset(const vea_floats &source, int tile) const {
        return row_offset(source, sequence.batch, vea_kv_head(&launch, head),
                          sequence.first_key + tile * TILE_KEYS);
    }

    __device__ Recorder<Build::CAPTURE> recorder() const {
        return {launch, sequence.batch, head, 0};
    }

    __device__ int64_t record_place(int tile, int row) const {
        return row < rows() ? recorder().place(tile, sequence.first_row + first_row + row) : -1;
    }

    // A lane takes every 32nd key.
    __device__ void find_scores(int tile) const {
        float scores[OWN_ROWS][OWN_KEYS] = {};
#pragma unroll 1
        for (int first = 0; first < launch.head_dim; first += CHUNK) {
            load_chunk(shared.q, job.q,
                       row_offset(job.q, sequence.batch, head, sequence.first_row + first_row), rows(), first,
                       launch.head_dim);
            load_chunk(shared.kv, job.k, key_offset(job.k, tile), sequence.keys - tile * TILE_KEYS, first,
                       launch.head_dim);
            __syncthreads();
            const int channels = warp_has_rows() ? min(launch.head_dim - first, CHUNK) : 0;
#pragma unroll 2
            for (int channel = 0; channel < channels; channel += 4) {
                float4 k[OWN_KEYS];
#pragma unroll
                for (int j = 0; j < OWN_KEYS; j++)
                    k[j] = reinterpret_cast<const float4 &>(shared.kv[32 * j + lane()][channel]);
#pragma unroll
                for (int r = 0; r < OWN_ROWS; r++) {
                    const float4 q = reinterpret_cast<const float4 &>(shared.q[own_row(r)][channel]);
#pragma unroll
                    for (int j = 0; j < OWN_KEYS; j++)
                        add_products(scores[r][j], q, k[j]);
                }
            }
        }
#pragma unroll
        for (int i = 0; i < OWN_ROWS * OWN_KEYS; i++)
            shared.p[own_row(i / OWN_KEYS)][i % OWN_KEYS * 32 + lane()] = scores[i / OWN_KEYS][i % OWN_KEYS];
    }

    __device__ static void add_products(float &sum, float4 a, float4 b) {
        sum = __fmaf_rn(a.w, b.w, __fmaf_rn(a.z, b.z, __fmaf_rn(a.y, b.y, __fmaf_rn(a.x, b.x, sum))));
    }

    // In octaves.
    __device__ float logit_of(float score, float bias) const {
        float x = __fmul_rn(score, __fmul_rn(launch.log2_scale, CODES_PER_OCTAVE));
        if (const float cap = __fmul_rn(launch.mask.softcap, CODES_PER_NAT); cap > 0)
            x = capped(x, cap, __frcp_rn(cap));
        if (launch.mask.bias.data)
            x = __fmaf_rn(limited_bias(bias), CODES_PER_NAT, x);
        return bias == minus_infinity() ? bias : __fmul_rn(x, 1 / CODES_PER_OCTAVE);
    }

    // The online softmax: turns a row's scores into weights.
    __device__ void weigh(int tile, int row) const {
        const RowMask mask(launch.mask, sequence, head, first_row + row);
        const int64_t at = record_place(tile, row);
        float x[OWN_KEYS], m = shared.m[row], sum = 0;
#pragma unroll
        for (int j = 0; j < OWN_KEYS; j++) {
            const int key = 32 * j + lane();
            const float score = shared.p[row][key], bias = mask.bias(tile * TILE_KEYS + key);
            recorder().one(launch.capture.qk, at, TILE_KEYS, key, bias == minus_infinity() ? bias : score);
            x[j] = logit_of(score, bias);
            m = higher(m, x[j]);
        }
        m = across_warp(m, higher);
#pragma unroll
        for (int j = 0; j < OWN_KEYS; j++) {
            const float weight = shared.p[row][32 * j + lane()] = ex2(__fsub_rn(x[j], m));
            recorder().one<uint8_t>(launch.capture.p, at, TILE_KEYS, 32 * j + lane(),
                                    to_e4m3x4(weight, 0, 0, 0));
            sum = __fadd_rn(sum, weight);
        }
        sum = across_warp(sum, [](float a, float b) { return __fadd_rn(a, b); });
        const float rescale = ex2(__fsub_rn(shared.m[row], m)), d = __fmaf_rn(shared.d[row], rescale, sum);
        __syncwarp();
        if (lane() == 0)
            shared.m[row] = m, shared.d[row] = d, shared.rescale[row] = rescale;
        recorder().one(launch.capture.m, at, 1, lane(), m);
        recorder().one(launch.capture.rescale, at, 1, lane(), rescale);
        recorder().one(launch.capture.d, at, 1, lane(), d);
    }

    template <typename Combine> __device__ static float across_warp(float x, Combine combine) {
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2)
            x = combine(x, __shfl_xor_sync(ALL_LANES, x, distance));
        return x;
    }

    // A lane takes two channels of the chunk. Unless IsFinite, a value must not reach the rows that hide it.
    template <bool IsFinite> __device__ void multiply_values(float2 (&pv)[OWN_ROWS], int keys) const {
#pragma unroll 2
        for (int key = 0; key < keys; key += 4) {
            float2 v[4];
#pragma unroll
            for (int j = 0; j < 4; j++)
                v[j] = reinterpret_cast<const float2 &>(shared.kv[key + j][2 * lane()]);
#pragma unroll
            for (int r = 0; r < OWN_ROWS; r++) {
                const float4 p = reinterpret_cast<const float4 &>(shared.p[own_row(r)][key]);
                const auto kept = [](float weight, float value) {
                    return IsFinite || weight != 0 || isfinite(value) ? value : 0;
                };
                add_products(pv[r].x, p,
                             {kept(p.x, v[0].x), kept(p.y, v[1].x), kept(p.z, v[2].x), kept(p.w, v[3].x)});
                add_products(pv[r].y, p,
                             {kept(p.x, v[0].y), kept(p.y, v[1].y), kept(p.z, v[2].y), kept(p.w, v[3].y)});
            }
        }
    }

    __device__ void add_values(float2 (&ro)[OWN_ROWS], int tile, int first_channel) const {
        const int keys = min(sequence.keys - tile * TILE_KEYS, TILE_KEYS);
        const bool is_finite = __syncthreads_and(
            load_chunk(shared.kv, job.v, key_offset(job.v, tile), keys, first_channel, launch.v_dim));
        if (!warp_has_rows())
            return;
        float2 pv[OWN_ROWS] = {};
        if (is_finite)
            multiply_values<true>(pv, keys);
        else
            multiply_values<false>(pv, keys);
#pragma unroll
        for (int r = 0; r < OWN_ROWS; r++) {
            const float rescale = shared.rescale[own_row(r)];
            ro[r] = {__fmaf_rn(ro[r].x, rescale, pv[r].x), __fmaf_rn(ro[r].y, rescale, pv[r].y)};
        }
#pragma unroll
        for (int r = 0; r < OWN_ROWS && (launch.capture.pv || launch.capture.ro); r++) {
            const int64_t at = record_place(tile, own_row(r));
            const int channel = first_channel + 2 * lane();
            recorder().two(static_cast<float *>(launch.capture.pv), at, launch.v_dim, channel, pv[r].x,
                           pv[r].y);
            recorder().two(launch.capture.ro, at, launch.v_dim, channel, ro[r].x, ro[r].y);
        }
    }

    __device__ void store(const float2 (&ro)[V_CHUNKS][OWN_ROWS], int first_channel) const {
        // A lane finds the factor of one row.
        const int row = first_row + own_row(lane() % OWN_ROWS), written = written_rows(launch, sequence);
        const bool stores = lane() < OWN_ROWS;
        RowNormalizer own;
        if (row < sequence.rows) {
            own = RowNormalizer::of(launch, head, flat_row(launch, sequence, head, row),
                                    has_visible_key(launch, sequence, head, row), shared.d[row - first_row],
                                    shared.m[row - first_row], 1, stores);
            if (stores)
                recorder().reciprocal(sequence.first_row + row, own.reciprocal);
        } else if (row < written) {
            own = RowNormalizer::padded(launch, flat_row(launch, sequence, head, row), stores);
        }
        const uint32_t have_keys = __ballot_sync(ALL_LANES, own.has_visible_key);
#pragma unroll
        for (int r = 0; r < OWN_ROWS; r++) {
            const float reciprocal = __shfl_sync(ALL_LANES, own.reciprocal, r);
            const int64_t out = out_offset(launch, sequence, head, first_row + own_row(r));
#pragma unroll
            for (int i = 0; i < 2 * V_CHUNKS; i++) {
                const int channel = first_channel + i / 2 * CHUNK + 2 * lane() + i % 2;
                const float total = i % 2 ? ro[i / 2][r].y : ro[i / 2][r].x;
                if (first_row + own_row(r) < written && channel < launch.v_dim)
                    store_out(launch, out + channel, have_keys >> r & 1 ? __fmul_rn(total, reciprocal) : 0);
            }
        }
    }

    __device__ void attend(int first_channel) const {
        const vea_tile_map &map = launch.tile_map;
        const uint8_t *kinds =
            map.kinds ? map.kinds + mapped_block(map, sequence.batch, head, first_row) * map.tiles : nullptr;
        const vea_span tiles =
            vea_tiles_of(vea_band(&launch.mask, &sequence, first_row, first_row + rows() - 1), TILE_KEYS);
        float2 ro[V_CHUNKS][OWN_ROWS] = {};
        __syncwarp();
        if (lane() < OWN_ROWS)
            shared.m[own_row(lane())] = FIRST_M, shared.d[own_row(lane())] = 0,
            shared.rescale[own_row(lane())] = 1;
        __syncwarp();
#pragma unroll 1
        for (int tile = tiles.from; tile < tiles.to; tile++) {
            if (kinds && (kinds[tile] & 3) == VEA_SKIPPED_TILE)
                continue;
            find_scores(tile);
#pragma unroll 1
            for (int row = own_row(0); row < min(own_row(OWN_ROWS), rows()); row++)
                weigh(tile, row);
#pragma unroll
            for (int chunk = 0; chunk < V_CHUNKS; chunk++)
                if (first_channel + chunk * CHUNK < launch.v_dim)
                    add_values(ro[chunk], tile, first_channel + chunk * CHUNK);
        }
        store(ro, first_channel);
    }
};

// Each thread looks at one block's record, and then all take the flagged blocks in turn. The last come first,
// since under a causal mask they take longest.
__device__ void redo_flagged_blocks(Shared &shared, const vea_launch &launch, const vea_screen_job &job) {
    const int64_t last = vea_guard_block_count(&launch.mask) - 1;
    for (int64_t first = last - blockIdx.x; first >= 0; first -= int64_t{THREADS} * gridDim.x) {
        const int64_t own = first - int64_t{threadIdx.x} * gridDim.x;
        const bool exists = own >= 0 && Block(shared, launch, job, own).rows() > 0;
        const bool is_flagged = exists && __ldcg(&launch.guard.blocks[own].reasons) & VEA_FULL_REASONS;
        if (!__syncthreads_or(is_flagged))
            continue;
        shared.is_flagged[threadIdx.x] = is_flagged;
        __syncthreads();
#pragma unroll 1
        for (int i = 0; i < THREADS; i++) {
#pragma unroll 1
            for (int channel = 0; channel < launch.v_dim && shared.is_flagged[i]; channel += V_CHUNKS * CHUNK)
                Block(shared, launch, job, first - int64_t{i} * gridDim.x).attend(channel);
        }
    }
}

} // namespace vea::hopper::full

// The launch must have no lse_offset.
extern "C" __global__ __launch_bounds__(VEA_FULL_THREADS, VEA_FULL_BLOCKS_AN_SM) void vea_full(
    const __grid_constant__ vea_launch launch, const __grid_constant__ vea_screen_job job) {
    extern __shared__ __align__(16) char memory[];
    vea::let_next_kernel_start();
    vea::wait_for_last_kernel();
    if (__ldcg(launch.guard.found) & VEA_FULL_REASONS)
        vea::hopper::full::redo_flagged_blocks(*reinterpret_cast<vea::hopper::full::Shared *>(memory), launch,
                                               job);
}
