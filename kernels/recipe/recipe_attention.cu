// A recipe's softmax and products, on the FP64 tensor cores. A warp takes 8 rows, and each row belongs to a
// quad of lanes, which share its keys and its channels. The warp's tile of scores lies in shared memory, and
// its sums in global memory, so tiles, blocks, steps and heads may have any size. A launch goes through one
// slab of the keys.
#include "common/fp64.cuh"
#include "common/mask.cuh"
#include "recipe/block.h"
#include "recipe/reading.cuh"

namespace vea::recipe {

constexpr int ROWS = VEA_RECIPE_WARP_ROWS, CHUNK = VEA_RECIPE_CHUNK, PIECES = CHUNK / 8, QUAD = 4;

struct Tile {
    int index, first_key, keys;
    int first_held; // its first key, from its slab's first
    int rounded;    // how many of its first keys this row reads rounded
};

// One row, as one of its four lanes sees it. The lane's keys of a tile are those equal to `lane` modulo 4.
template <bool FOR_CACHES> struct Row : vea_row_state {
    const vea_recipe_job &job;
    const vea_arithmetic &arithmetic;
    const vea_recipe_head &head;
    RowMask mask;
    int row, lane;
    double *scores; // [key of the tile]: products, then logits, and then P
    double *total;  // [channel], followed by the accumulator
    double rescale = 1, tile_sum = 0;

    __device__ bool exists() const {
        return row < head.sequence.rows;
    }

    __device__ int first_key_from(int key) const {
        return key + ((lane - key) & (QUAD - 1));
    }

    __device__ void find_offset() {
        for (int channel = 0; exists() && head.k.means && channel < head.q.columns; channel++)
            offset = fma(read_source(head.q, row, channel), head.k.means[channel], offset);
    }

    __device__ bool is_visible_to_warp(const Tile &tile) const {
        const int first = row / ROWS * ROWS;
        const vea_span band =
            vea_band(&job.mask, &head.sequence, first, min(first + ROWS, head.sequence.rows) - 1);
        if (max(band.from, tile.first_key) >= min(band.to, tile.first_key + tile.keys))
            return false;
        const bool skips = FOR_CACHES && vea_skips_tile(&job, &head, row, tile.index);
        bool any_visible = !vea_has_mask_tensor(&job.mask);
        for (int key = lane; !any_visible && key < tile.keys; key += QUAD)
            any_visible = mask.bias(tile.first_key + key) != -INFINITY;
        return __any_sync(ALL_LANES, any_visible && !skips);
    }

    // Sets the scores from the key `from` on. Here and for V, a batch of loads comes before its products, so
    // that their latencies overlap.
    __device__ void multiply_by_keys(const Tile &tile, const double *held, int from) {
        constexpr int KEY_PIECES = 4, STEPS = VEA_RECIPE_DEPTH / 4;
        const int pitch = head.k.pitch;
        __syncwarp();
        for (int first = 0; first < tile.keys; first += 8 * KEY_PIECES) {
            const double *q = head.q.values + vea_held_at(&head.q, row, lane), *k[KEY_PIECES];
#pragma unroll
            for (int piece = 0; piece < KEY_PIECES; piece++)
                k[piece] =
                    held + vea_held_at(&head.k, tile.first_held + first + 8 * piece + row % ROWS, lane);
            double2 products[KEY_PIECES] = {};
#pragma unroll 1
            for (int at = 0; at < 8 * pitch; at += 32 * STEPS) {
                double of_q[STEPS], of_k[STEPS][KEY_PIECES];
#pragma unroll
                for (int step = 0; step < STEPS; step++) {
                    of_q[step] = __ldg(q + at + 32 * step);
#pragma unroll
                    for (int piece = 0; piece < KEY_PIECES; piece++)
                        of_k[step][piece] = __ldg(k[piece] + at + 32 * step);
                }
                __syncwarp();
#pragma unroll
                for (int i = 0; i < STEPS * KEY_PIECES; i++)
                    mma(products[i % KEY_PIECES], of_q[i / KEY_PIECES], of_k[i / KEY_PIECES][i % KEY_PIECES]);
            }
#pragma unroll
            for (int piece = 0; piece < KEY_PIECES; piece++) {
                const int key = first + 8 * piece + 2 * lane;
                if (!FOR_CACHES || key >= from)
                    *reinterpret_cast<double2 *>(scores + key) = products[piece];
                else if (key + 1 == from)
                    scores[from] = products[piece].y;
            }
        }
        __syncwarp();
    }

    // Sets each of the lane's scores among some keys to change(key, score).
    template <typename Change> __device__ void change_scores(vea_span keys, Change change) {
#pragma unroll 4
        for (int key = first_key_from(keys.from); key < keys.to; key += QUAD)
            scores[key] = change(key, scores[key]);
    }

    // Gives the largest.
    __device__ double find_logits(const Tile &tile) {
        const double *key_offsets = head.key_offsets && exists()
                                        ? head.key_offsets +
                                              int64_t{row / head.q.mean_rows} * vea_most_slab_rows(&head.k) +
                                              tile.first_held
                                        : nullptr;
        const bool is_full = !vea_has_mask_tensor(&job.mask) && mask.band.from <= tile.first_key &&
                             mask.band.to >= tile.first_key + tile.keys;
        const double scale = job.mask.scale, softcap = job.mask.softcap;
        double tile_top = -DBL_MAX;
        change_scores({0, tile.keys}, [&](int key, double product) {
            return (product + (key_offsets ? __ldg(key_offsets + key) : 0) + offset) * scale;
        });
        if (!is_full || softcap > 0)
            change_scores({0, tile.keys}, [&](int key, double score) {
                return logit(score, softcap, mask.bias(tile.first_key + key));
            });
        if (FOR_CACHES && vea_skips_tile(&job, &head, row, tile.index))
            change_scores({0, tile.keys}, [](int, double) -> double { return -INFINITY; });
#pragma unroll 4
        for (int key = lane; key < tile.keys; key += QUAD)
            tile_top = vea_at_least(scores[key], tile_top);
        tile_top = largest_among(QUAD, tile_top);
        top = vea_at_least(tile_top, top);
        const double before = reference;
        reference = vea_reference(&arithmetic, before, tile_top, top);
        rescale = vea_exact_exp(before - reference);
        return tile_top;
    }

    // The usual cases have loops of their own, with no branch, here and in round_p.
    __device__ void weigh(const Tile &tile) {
        const int terms = arithmetic.terms;
        if (terms == 0)
            change_scores({0, tile.keys},
                          [&](int, double x) { return vea_weight(&arithmetic, 0, x - reference); });
        else
            change_scores({0, tile.keys},
                          [&](int, double x) { return vea_weight(&arithmetic, terms, x - reference); });
    }

    __device__ vea_span block_from(const Tile &tile, const vea_blocks &blocks, int from) const {
        return {from, min(from + vea_block_width(&blocks, arithmetic.tile_keys), tile.keys)};
    }

    __device__ double measure(vea_span keys) const {
        double largest = 0;
#pragma unroll 4
        for (int key = first_key_from(keys.from); key < keys.to; key += QUAD)
            largest = vea_at_least(fabs(scores[key]), largest);
        return largest_among(QUAD, largest);
    }

    __device__ void survey(const Tile &tile, const vea_blocks &blocks, double *table) const {
        for (int from = 0; table && from < tile.keys; from = block_from(tile, blocks, from).to) {
            const double largest = measure(block_from(tile, blocks, from));
            if (exists() && lane == 0)
                raise_to(table + vea_p_block(&arithmetic, &head, &blocks, row, tile.index, from), largest);
        }
    }

    // The largest P in the row's block.
    __device__ double find_largest(const Tile &tile, const vea_blocks &blocks, const double *table,
                                   vea_span keys) const {
        if (blocks.rows == 1)
            return measure(keys);
        const int existing = vea_existing_row(&head, row);
        return table ? table[vea_p_block(&arithmetic, &head, &blocks, existing, tile.index, keys.from)]
                     : vea_weight(&arithmetic, arithmetic.terms, 0);
    }

    __device__ void round_p(const Tile &tile) {
        const vea_rounder &p = arithmetic.p;
        const uint64_t place = vea_score_place(&job, &head, row, tile.first_key);
        if (FOR_CACHES && vea_rounds_by_block(&p)) {
            __syncwarp();
            if (lane == 0)
                vea_round_row_of_p(&p, scores, 1, tile.keys, place);
            __syncwarp();
            return;
        }
        for (int from = 0; from < tile.keys;) {
            const vea_span outer_keys = block_from(tile, p.outer, from);
            const double outer =
                p.has_outer ? vea_outer_scale(&p, find_largest(tile, p.outer, head.p_outer, outer_keys)) : 1;
            while (from < outer_keys.to) {
                const vea_span keys = block_from(tile, p.inner, from);
                const double scale =
                    vea_block_scale(&p, p.scale, find_largest(tile, p.inner, head.p_inner, keys), outer);
                if (p.mode == VEA_TO_NEAREST)
                    change_scores(keys,
                                  [&](int, double x) { return vea_round(&p, VEA_TO_NEAREST, x, scale, 0); });
                else
                    change_scores(keys, [&](int key, double x) {
                        return vea_round(&p, p.mode, x, scale, place + key);
                    });
                from = keys.to;
            }
        }
    }

    __device__ void sum_p(const Tile &tile) {
        tile_sum = 0;
        for (int key = lane; key < tile.keys; key += QUAD)
            tile_sum += scores[key];
        tile_sum += __shfl_xor_sync(ALL_LANES, tile_sum, 1);
        tile_sum += __shfl_xor_sync(ALL_LANES, tile_sum, 2);
        denominator = denominator * rescale + tile_sum;
    }

    // The lane has two adjacent channels in each piece of 8.
    __device__ double2 &pair_at(double *sums, int first_channel, int piece) const {
        return *reinterpret_cast<double2 *>(sums + first_channel + 8 * piece + 2 * lane);
    }

    __device__ void update_sums(int first_channel, double2 (&sums)[PIECES], bool flushes,
                                double factor) const {
#pragma unroll
        for (int piece = 0; piece < PIECES; piece++) {
            double2 &sum = sums[piece];
            const double2 kept = pair_at(total, first_channel, piece);
            const double2 whole = flushes ? double2{kept.x + sum.x, kept.y + sum.y} : kept;
            pair_at(total, first_channel, piece) = {whole.x * factor, whole.y * factor};
            sum = flushes ? double2{} : double2{sum.x * factor, sum.y * factor};
        }
    }

    // The warp goes through `keys`, of which this row adds its `own`.
    __device__ void multiply_by_values(const Tile &tile, const double *held, vea_span keys, vea_span own,
                                       int first_channel, double2 (&sums)[PIECES]) const {
        const double *v = held + vea_held_at(&head.v, 0, first_channel + row % ROWS);
        const int64_t pitch = head.v.pitch;
        constexpr int STEPS = 2;
#pragma unroll 1
        for (int first = keys.from / QUAD * QUAD; first < keys.to; first += STEPS * QUAD) {
            double of_p[STEPS], of_v[STEPS][PIECES];
#pragma unroll
            for (int step = 0; step < STEPS; step++) {
                const int key = first + step * QUAD + lane, at = tile.first_held + key;
                of_p[step] = key >= own.from && key < own.to ? scores[key] : 0;
#pragma unroll
                for (int piece = 0; piece < PIECES; piece++)
                    of_v[step][piece] = __ldg(v + (at & ~7) * pitch + (at & 7) * 4 + 64 * piece);
            }
            __syncwarp();
#pragma unroll
            for (int i = 0; i < STEPS * PIECES; i++)
                mma(sums[i % PIECES], of_p[i / PIECES], of_v[i / PIECES][i % PIECES]);
        }
    }

    __device__ void round_sums(int last_key, int first_channel, double2 (&sums)[PIECES]) const {
        const vea_rounder &rounder = arithmetic.accumulator;
        const uint64_t place =
            vea_score_place(&job, &head, row, last_key) * head.v.columns + first_channel + 2 * lane;
#pragma unroll
        for (int piece = 0; piece < PIECES; piece++) {
            sums[piece].x = vea_round_unscaled(&rounder, rounder.mode, sums[piece].x, place + 8 * piece);
            sums[piece].y = vea_round_unscaled(&rounder, rounder.mode, sums[piece].y, place + 8 * piece + 1);
        }
    }

    __device__ void add_values(const Tile &tile) {
        double *accumulator = total + head.v.pitch;
        const int period_before = flush_period;
        for (int first_channel = 0; first_channel < head.v.pitch; first_channel += CHUNK) {
            double2 sums[PIECES];
#pragma unroll
            for (int piece = 0; piece < PIECES; piece++)
                sums[piece] = pair_at(accumulator, first_channel, piece);
            flush_period = period_before;
            for (int from = 0, to; from < tile.keys; from = to) {
                to = min(vea_step_end(&arithmetic, tile.first_key + from) - tile.first_key, tile.keys);
                const int period = vea_flush_period(&arithmetic, tile.first_key + from);
                if (period != flush_period || from == 0)
                    update_sums(first_channel, sums, period != flush_period, from == 0 ? rescale : 1);
                flush_period = period;
                const int split = FOR_CACHES ? vea_clamp(tile.rounded, from, to) : to;
                multiply_by_values(tile, head.v.values, {from, to}, {from, split}, first_channel, sums);
                if (FOR_CACHES && __any_sync(ALL_LANES, split < to))
                    multiply_by_values(tile, head.v.unrounded_values, {from, to}, {split, to}, first_channel,
                                       sums);
                if (arithmetic.accumulator.is_on)
                    round_sums(tile.first_key + to - 1, first_channel, sums);
            }
#pragma unroll
            for (int piece = 0; piece < PIECES; piece++)
                pair_at(accumulator, first_channel, piece) = sums[piece];
        }
        __syncwarp();
    }

    __device__ double sum_at(int channel) const {
        return total[channel] + total[head.v.pitch + channel];
    }

    __device__ void record_scores(const Tile &tile, int checkpoint, double past_the_end) const {
        double *place = vea_record_at(&job, &head, checkpoint, tile.index, row, arithmetic.tile_keys);
        for (int key = lane; place && key < arithmetic.tile_keys; key += QUAD)
            place[key] = key < tile.keys ? scores[key] : past_the_end;
    }

    __device__ void record_state(const Tile &tile) const {
        if (lane == 0)
            vea_record_softmax(&job, &head, tile.index, row, reference, rescale, denominator);
        for (int channel = lane; channel < head.v.columns; channel += QUAD)
            vea_record_sums(&job, &head, tile.index, row, channel, sum_at(channel),
                            total[head.v.pitch + channel], tile_sum, denominator);
    }

    __device__ void attend(const Tile &tile) {
        multiply_by_keys(tile, head.k.values, 0);
        if (FOR_CACHES && __any_sync(ALL_LANES, tile.rounded < tile.keys))
            multiply_by_keys(tile, head.k.unrounded_values, tile.rounded);
        const double tile_top = find_logits(tile);
        if (FOR_CACHES && job.pass == VEA_SURVEYS_TILES) {
            if (exists() && lane == 0)
                raise_to(vea_tile_state(&arithmetic, &head, row, tile.index),
                         vea_tile_vote(&arithmetic, tile_top, top));
            return;
        }
        record_scores(tile, VEA_RECORDED_QK, -INFINITY);
        weigh(tile);
        if (job.pass == VEA_SURVEYS_P) {
            survey(tile, arithmetic.p.inner, head.p_inner);
            survey(tile, arithmetic.p.outer, head.p_outer);
            return;
        }
        if (!arithmetic.rounded_denominator)
            sum_p(tile);
        if (arithmetic.p.is_on)
            round_p(tile);
        if (arithmetic.rounded_denominator)
            sum_p(tile);
        record_scores(tile, VEA_RECORDED_P, 0);
        add_values(tile);
        if (vea_captures_tile(&job, tile.index))
            record_state(tile);
    }

    __device__ void finish() const {
        const bool has_visible_key = vea_has_visible_key(top, denominator);
        double kept, *out = vea_out_row(&job, &head, row);
        const double lse = lse_with_sink(job.mask, head.head,
                                         has_visible_key ? reference + log(denominator) : -INFINITY, kept);
        if (lane == 0) {
            job.lse[vea_slot_in(&job.work, &head, 0, 1, row)] = lse;
            vea_record_value(&job, &head, VEA_RECORDED_RECIPROCAL, 0, row,
                             has_visible_key ? kept / denominator : 0);
        }
        for (int channel = lane; has_visible_key && channel < head.v.columns; channel += QUAD)
            out[channel] = (sum_at(channel) / denominator + vea_v_mean(&head, channel)) * kept;
    }
};

template <bool FOR_CACHES> __device__ void attend_to_slab(const vea_recipe_job &job) {
    extern __shared__ double2 tiles[];
    const vea_recipe_head &head = job.heads[blockIdx.y];
    const vea_span wanted = vea_rows_of_pass(&job, &head);
    // Under a causal mask the last rows take longest, so they go first.
    const int block_rows = blockDim.x / QUAD, origin = wanted.from / ROWS * ROWS;
    const int first = origin + (gridDim.x - 1 - blockIdx.x) * block_rows, in_block = threadIdx.x / QUAD;
    if (first >= wanted.to || wanted.from == wanted.to)
        return;
    const int row = first + in_block, tile_keys = job.arithmetic.tile_keys;
    const bool warp_has_rows = row / ROWS * ROWS < wanted.to;
    Row<FOR_CACHES> own{job.slab > 0 && warp_has_rows ? head.states[row]
                                                      : vea_row_state{0, -DBL_MAX, -DBL_MAX, 0, 0},
                        job,
                        job.arithmetic,
                        head,
                        {job.mask, head.sequence, head.head, row},
                        row,
                        static_cast<int>(threadIdx.x % QUAD),
                        reinterpret_cast<double *>(tiles) + in_block * vea_scores_pitch(tile_keys),
                        head.sums + int64_t{row - origin} * 2 * head.v.pitch};
    if (job.slab == 0)
        own.find_offset();

    const vea_span visited = vea_tiles_to_visit(&job, &head, {first, min(first + block_rows, wanted.to)});
    const vea_span held = vea_tiles_of(vea_slab_span(&head.k, job.slab), tile_keys);
    for (int index = max(visited.from, held.from); index < min(visited.to, held.to); index++) {
        __syncthreads(); // warps that keep in step find each other's K and V in the L1 cache
        const int first_key = index * tile_keys, keys = min(tile_keys, head.sequence.keys - first_key);
        const Tile tile{index, first_key, keys, (index - held.from) * tile_keys,
                        vea_rounded_in_tile(&head, row, first_key, keys)};
        if (warp_has_rows && (vea_captures_tile(&job, index) || own.is_visible_to_warp(tile)))
            own.attend(tile);
    }
    __syncwarp(); // the row's other lanes have read its state
    if (job.slab + 1 < job.slabs) {
        if (warp_has_rows && own.lane == 0)
            head.states[row] = own;
    } else if (job.pass == VEA_ATTENDS && row >= wanted.from && row < wanted.to) {
        own.finish();
    }
}

} // namespace vea::recipe

#define ATTENTION_KERNEL extern "C" __global__ __launch_bounds__(32 * VEA_RECIPE_MOST_WARPS, 2) void

ATTENTION_KERNEL vea_recipe_attention(const __grid_constant__ vea_recipe_job job) {
    vea::recipe::attend_to_slab<false>(job);
}

// With exact keys, skipped tiles, and P rounded by block. These cost registers, so the others go without.
ATTENTION_KERNEL vea_recipe_attention_for_caches(const __grid_constant__ vea_recipe_job job) {
    vea::recipe::attend_to_slab<true>(job);
}
