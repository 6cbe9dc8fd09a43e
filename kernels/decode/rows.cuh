// A warp's rows, and what one item of keys does to them: scores, the online softmax, and the sum of values.
#pragma once

#include <float.h>

#include "decode/pack.cuh"
#include "decode/products.cuh"
#include "decode/schedule.h"

namespace vea::decode {

// What a warp keeps in shared memory.
template <int Blocks, int Tiles> struct alignas(16) Shared {
    float q[Tiles * VEA_DECODE_ROWS][Blocks * VEA_BLOCK + 4]; // padded against bank conflicts
    float weights[Tiles * VEA_DECODE_ROWS][VEA_BLOCK + 1];    // without the tensor cores
    const char *exact_rows[2][VEA_BLOCK];
};

template <int Blocks, int Tiles> struct Rows {
#ifndef DEPTH1
#define DEPTH1 16
#endif
    static constexpr int DEPTH = Blocks * Tiles > 4 ? 8 : DEPTH1; // as many loads as there are registers for
    const vea_kv_step_job &job;
    Shared<Blocks, Tiles> &shared;
    float sums[Tiles][Blocks][VEA_RUN] = {}, m[Tiles], d[Tiles] = {};
    int first_key[Tiles], last_key[Tiles];

    // A lane's row in a tile, and the first of its eight tokens or channels in a block.
    __device__ static int row_in(int tile) {
        return tile * VEA_DECODE_ROWS + lane() / 4;
    }
    __device__ static int run_in(int block) {
        return block * VEA_BLOCK + lane() % 4 * VEA_RUN;
    }

    __device__ __forceinline__ Rows(const vea_kv_step_job &job, Shared<Blocks, Tiles> &shared,
                                    const vea_kv_keys &keys, int sequence, int head, int first_row)
        : job(job), shared(shared) {
        const vea_kv_pages &pages = job.books.pages;
        __syncwarp();
#pragma unroll
        for (int tile = 0; tile < Tiles; tile++) {
            const int row = first_row + row_in(tile), position = vea_kv_position_of(&job, &keys, row);
            const bool is_real = row < keys.queries * job.group;
            m[tile] = -FLT_MAX;
            first_key[tile] = is_real ? vea_kv_first_key(&pages, position) : 0;
            last_key[tile] = is_real ? position : INT_MAX;
            const char *query =
                vea_kv_row_of(&job.q, sequence, head * job.group + row % job.group, row / job.group);
            const int dim = is_real ? pages.sides[0].dim : 0;
            if (job.on_tensor_cores) {
#pragma unroll
                for (int block = 0; block < Blocks; block++) {
                    const uint4 run = stream(query + 2 * run_in(block), run_in(block) < dim);
                    const uint32_t pairs[4] = {run.x, run.y, run.z, run.w};
#pragma unroll
                    for (int i = 0; i < 4; i++)
                        reinterpret_cast<float2 *>(&shared.q[row_in(tile)][run_in(block)])[i] =
                            is_f16() ? from_f16x2(pairs[i]) : from_bf16x2(pairs[i]);
                }
            } else {
#pragma unroll 4
                for (int channel = lane() % 4; channel < Blocks * VEA_BLOCK; channel += 4)
                    shared.q[row_in(tile)][channel] =
                        channel < dim ? vea_kv_load(pages.type, query, channel) : 0;
            }
        }
        __syncwarp();
    }

    __device__ bool is_f16() const {
        return job.books.pages.type == VEA_FLOATS_F16;
    }

    // Turns scores into weights. `kept` is what remains of the sums so far.
    template <int Count, typename Visible>
    __device__ __forceinline__ void soften(float (&s)[Tiles][Count][VEA_RUN], float (&kept)[Tiles],
                                           bool some_hidden, Visible visible) {
        const auto each = [&](auto change) {
#pragma unroll
            for (int i = 0; i < Tiles * Count * VEA_RUN; i++)
                change(s[i / VEA_RUN / Count][i / VEA_RUN % Count][i % VEA_RUN], i / VEA_RUN / Count,
                       run_in(i / VEA_RUN % Count) + i % VEA_RUN);
        };
        each([&](float &x, int, int) { x = __fmul_rn(x, job.slope); });
        if (job.cap > 0)
            each([&](float &x, int, int) {
                x = __fmul_rn(__fmaf_rn(rcp(__fadd_rn(ex2(x), 1)), -2, 1), job.cap);
            });
        if (some_hidden)
            each([&](float &x, int tile, int key) { x = visible(tile, key) ? x : minus_infinity(); });
        float top[Tiles], total[Tiles] = {};
#pragma unroll
        for (int tile = 0; tile < Tiles; tile++)
            top[tile] = m[tile];
        each([&](float &x, int tile, int) { top[tile] = fmaxf(top[tile], x); });
#pragma unroll
        for (int tile = 0; tile < Tiles; tile++) {
            top[tile] = quad_max(top[tile]);
            kept[tile] = ex2(__fsub_rn(m[tile], top[tile]));
            m[tile] = top[tile];
        }
        each([&](float &x, int tile, int) {
            x = ex2(__fsub_rn(x, m[tile]));
            total[tile] = __fadd_rn(total[tile], x);
        });
#pragma unroll
        for (int tile = 0; tile < Tiles; tile++)
            d[tile] = __fmaf_rn(d[tile], kept[tile], total[tile]);
    }

    __device__ __forceinline__ auto queries() const {
        return [this](int tile, int block, int i) { return shared.q[row_in(tile)][run_in(block) + i]; };
    }

    __device__ __forceinline__ auto adder(const float (&kept)[Tiles]) {
        return [&](int tile, int block, int i, float y) {
            sums[tile][block][i] = __fmaf_rn(sums[tile][block][i], kept[tile], y);
        };
    }

    template <bool IsK, typename X, typename Emit>
    __device__ __forceinline__ void multiply_page(const char *page, X x, Emit emit) const {
        using PageShape = Shape<IsK, Blocks, VEA_PAGE_BLOCKS>;
        const vea_kv_side &side = job.books.pages.sides[!IsK];
        if (side.bits == 4) {
            multiply_codes<PageShape, Tiles, 4, DEPTH>(side, page, x, emit);
        } else if (side.bits == 8) {
            multiply_codes<PageShape, Tiles, 8, DEPTH>(side, page, x, emit);
        } else if (!side.is_plain) {
            multiply_codes<PageShape, Tiles, 16, DEPTH / 2>(side, page, x, emit);
        } else {
            PageBlocks<PageShape, 16, DEPTH> blocks(side, page);
            multiply_floats<PageShape, Tiles>(blocks, is_f16(), x, emit);
        }
    }

    // `halfway` runs between K and V, when it is time to prefetch the next item.
    template <typename Halfway>
    __device__ __forceinline__ void add_page(const char *k, const char *v, int start, Halfway halfway) {
        float s[Tiles][VEA_PAGE_BLOCKS][VEA_RUN], kept[Tiles];
        multiply_page<true>(k, queries(),
                            [&](int tile, int block, int i, float y) { s[tile][block][i] = y; });
        halfway();
        const auto visible = [&](int tile, int key) { // a sequence's first token comes with the exact ones
            return start + key >= max(first_key[tile], 1) && start + key <= last_key[tile];
        };
        bool some_hidden = false;
#pragma unroll
        for (int tile = 0; tile < Tiles; tile++)
            some_hidden |= !visible(tile, 0) || !visible(tile, VEA_PAGE - 1);
        soften(s, kept, __any_sync(ALL_LANES, some_hidden), visible);
        multiply_page<false>(
            v, [&](int tile, int block, int i) { return s[tile][block][i]; }, adder(kept));
    }

    // The 32 exact tokens from the nth on, whose rows are in shared memory.
    __device__ __forceinline__ void add_exact(const vea_kv_keys &keys, int nth) {
        const vea_kv_side *sides = job.books.pages.sides;
        float s[Tiles][1][VEA_RUN] = {}, kept[Tiles];
        if (job.on_tensor_cores) {
            RowBlocks<Shape<true, Blocks, 1>, DEPTH> k(sides[0], shared.exact_rows[0]);
            multiply_floats<Shape<true, Blocks, 1>, Tiles>(
                k, is_f16(), queries(), [&](int tile, int, int i, float y) { s[tile][0][i] = y; });
        } else {
            score_plainly(s);
        }
        soften(s, kept, true, [&](int tile, int key) {
            const int position = vea_kv_exact_position(&keys, nth + key);
            return position >= first_key[tile] && position <= last_key[tile];
        });
        if (job.on_tensor_cores) {
            RowBlocks<Shape<false, Blocks, 1>, DEPTH> v(sides[1], shared.exact_rows[1]);
            multiply_floats<Shape<false, Blocks, 1>, Tiles>(
                v, is_f16(), [&](int tile, int, int i) { return s[tile][0][i]; }, adder(kept));
        } else {
            add_plainly(s, kept);
        }
    }

    // ---- f32, and head sizes that are no multiple of 8, take one FMA for each product ----

    __device__ __forceinline__ float exact_value(int side, int token, int channel) const {
        const char *row = shared.exact_rows[side][token];
        const vea_kv_pages &pages = job.books.pages;
        return row && channel < pages.sides[side].dim ? vea_kv_load(pages.type, row, channel) : 0;
    }

    __device__ __forceinline__ void score_plainly(float (&s)[Tiles][1][VEA_RUN]) const {
#pragma unroll 1
        for (int channel = 0; channel < job.books.pages.sides[0].dim; channel++) {
#pragma unroll
            for (int i = 0; i < VEA_RUN; i++) {
                const float key = exact_value(0, run_in(0) + i, channel);
#pragma unroll
                for (int tile = 0; tile < Tiles; tile++)
                    s[tile][0][i] = __fmaf_rn(shared.q[row_in(tile)][channel], key, s[tile][0][i]);
            }
        }
    }

    __device__ __forceinline__ void add_plainly(const float (&s)[Tiles][1][VEA_RUN],
                                                const float (&kept)[Tiles]) {
#pragma unroll
        for (int i = 0; i < Tiles * VEA_RUN; i++)
            shared.weights[row_in(i / VEA_RUN)][run_in(0) + i % VEA_RUN] = s[i / VEA_RUN][0][i % VEA_RUN];
        __syncwarp();
#pragma unroll 1
        for (int block = 0; block < job.books.pages.sides[1].blocks; block++) {
            float y[Tiles][VEA_RUN] = {};
#pragma unroll 1
            for (int token = 0; token < VEA_BLOCK; token++) {
#pragma unroll
                for (int i = 0; i < VEA_RUN; i++) {
                    const float value = exact_value(1, token, run_in(block) + i);
#pragma unroll
                    for (int tile = 0; tile < Tiles; tile++)
                        y[tile][i] = __fmaf_rn(shared.weights[row_in(tile)][token], value, y[tile][i]);
                }
            }
#pragma unroll
            for (int i = 0; i < Tiles * Blocks * VEA_RUN; i++) // registers need constant indices
                if (i / VEA_RUN % Blocks == block)
                    adder(kept)(i / VEA_RUN / Blocks, i / VEA_RUN % Blocks, i % VEA_RUN,
                                y[i / VEA_RUN / Blocks][i % VEA_RUN]);
        }
    }

    __device__ __forceinline__ void store(int part, int first_row, bool is_spoiled) const {
        const int blocks = job.books.pages.sides[1].blocks;
#pragma unroll
        for (int tile = 0; tile < Tiles; tile++) {
            const float total = quad_sum(d[tile]);
            if (first_row + row_in(tile) >= job.rows)
                continue;
            float *own = vea_kv_part(&job, part, first_row + row_in(tile));
#pragma unroll
            for (int i = 0; i < 2 * Blocks; i++) {
                const float *four = &sums[tile][i / 2][i % 2 * 4];
                if (i / 2 < blocks)
                    reinterpret_cast<float4 *>(own + run_in(i / 2))[i % 2] = {four[0], four[1], four[2],
                                                                              four[3]};
            }
            if (lane() % 4 == 0)
                *reinterpret_cast<float2 *>(own + blocks * VEA_BLOCK) = {m[tile],
                                                                         is_spoiled ? not_a_number() : total};
        }
    }
};

} // namespace vea::decode
