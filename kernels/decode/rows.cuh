// A warp's rows, and what one item of keys does to them: scores, the online softmax, and the sum of values.
#pragma once

#include <float.h>

#include "decode/plain.cuh"
#include "decode/products.cuh"
#include "decode/schedule.h"

namespace vea::decode {

// What a warp keeps in shared memory.
template <int Blocks, int Tiles> struct Shared {
    Stages<Blocks> stages;
    float q[Tiles * VEA_DECODE_ROWS][Blocks * VEA_BLOCK + 4]; // padded against bank conflicts
};

// A coded page or 32 exact tokens: the first chunks of its K and its V, and its first key.
struct Item {
    Chunk k, v;
    int first; // a page's position, or the count of exact tokens before these
};

template <int Blocks, int Tiles> struct Rows {
    const vea_kv_step_job &job;
    Shared<Blocks, Tiles> &shared;
    Pipe &pipe;
    float sums[Tiles][Blocks][VEA_RUN] = {}, m[Tiles], d[Tiles] = {};
    int first_key[Tiles], last_key[Tiles];

    // A lane's row in a tile.
    __device__ static int row_in(int tile) {
        return tile * VEA_DECODE_ROWS + lane() / 4;
    }

    __device__ __forceinline__ Rows(const vea_kv_step_job &job, Shared<Blocks, Tiles> &shared, Pipe &pipe)
        : job(job), shared(shared), pipe(pipe) {
#pragma unroll
        for (int tile = 0; tile < Tiles; tile++)
            m[tile] = -FLT_MAX, first_key[tile] = 0, last_key[tile] = INT_MAX;
    }

    __device__ __forceinline__ void take_queries(const vea_kv_keys &keys, int sequence, int head,
                                                 int first_row) {
        const vea_kv_pages &pages = job.books.pages;
#pragma unroll
        for (int tile = 0; tile < Tiles; tile++) {
            const int row = first_row + row_in(tile), position = vea_kv_position_of(&job, &keys, row);
            const bool is_real = row < keys.queries * job.group;
            if (is_real)
                first_key[tile] = vea_kv_first_key(&pages, position), last_key[tile] = position;
            const char *query =
                vea_kv_row_of(&job.q, sequence, head * job.group + row % job.group, row / job.group);
            const int dim = is_real ? pages.sides[0].dim : 0;
            float *own = shared.q[row_in(tile)];
            if (!job.on_tensor_cores) {
#pragma unroll 1
                for (int channel = lane() % 4; channel < Blocks * VEA_BLOCK; channel += 4)
                    own[channel] = channel < dim ? vea_kv_load(pages.type, query, channel) : 0;
                continue;
            }
            uint32_t pairs[Blocks][4];
#pragma unroll
            for (int block = 0; block < Blocks; block++)
                read_four(pairs[block], query + 2 * run_in(block), run_in(block) < dim);
            in_format([&](auto half) {
#pragma unroll
                for (int i = 0; i < Blocks * 4; i++)
                    reinterpret_cast<float2 *>(own + run_in(i / 4))[i % 4] =
                        half.floats_of(pairs[i / 4][i % 4]);
            });
        }
        __syncwarp();
    }

    template <typename Work> __device__ __forceinline__ void in_format(Work work) const {
        if (job.books.pages.type == VEA_FLOATS_F16)
            work(Half<true>{});
        else
            work(Half<false>{});
    }

    template <int Count, typename Visit> __device__ __forceinline__ static void for_each(Visit visit) {
#pragma unroll
        for (int i = 0; i < Tiles * Count * VEA_RUN; i++)
            visit(i / VEA_RUN / Count, i / VEA_RUN % Count, i % VEA_RUN);
    }

    // Turns scores into weights. `kept` is what remains of the sums so far. A row sees a key whose position
    // is from `least` on, and within its own range.
    template <int Count, typename PositionOf>
    __device__ __forceinline__ void soften(float (&s)[Tiles][Count][VEA_RUN], float (&kept)[Tiles],
                                           bool some_hidden, int least, PositionOf position_of) {
        const auto each = [&](auto change) {
            for_each<Count>(
                [&](int tile, int block, int i) { change(s[tile][block][i], tile, block * VEA_BLOCK + i); });
        };
        each([&](float &x, int, int) { x = __fmul_rn(x, job.slope); });
        if (job.cap > 0)
            each([&](float &x, int, int) {
                x = __fmul_rn(__fmaf_rn(rcp(__fadd_rn(ex2(x), 1)), -2, 1), job.cap);
            });
        if (some_hidden)
            each([&, own = unhoisted(run_in(0))](float &x, int tile, int key) {
                const int position = position_of(own + key);
                x = position >= max(first_key[tile], least) && position <= last_key[tile] ? x
                                                                                          : minus_infinity();
            });
        float total[Tiles] = {};
#pragma unroll
        for (int tile = 0; tile < Tiles; tile++) {
            const auto score = [&](int i) { return s[tile][i / VEA_RUN][i % VEA_RUN]; };
            const float top = row_max<Count * VEA_RUN>(m[tile], score);
            kept[tile] = ex2(__fsub_rn(m[tile], top));
            m[tile] = top;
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

    // Registers have no index, so in a loop that stays rolled each block moves up to make room for the next.
    template <int Count>
    __device__ __forceinline__ static void push(float (&blocks)[Count][VEA_RUN], int i, float y) {
#pragma unroll
        for (int block = 0; block < Count; block++)
            blocks[block][i] = block + 1 < Count ? blocks[block + 1][i] : y;
    }

    __device__ __forceinline__ auto adder(const float (&kept)[Tiles]) {
        return [&](int tile, int i, float y) {
            push(sums[tile], i, __fmaf_rn(sums[tile][0][i], kept[tile], y));
        };
    }

    template <typename Page, typename X, typename Emit>
    __device__ __forceinline__ void multiply_page(const vea_kv_side &side, Chunk page, Chunk after, X x,
                                                  Emit emit) const {
        if (side.bits == 4)
            multiply_codes<Tiles>(PageBlocks<Page, 4>{pipe, side, page, after}, x, emit);
        else if (side.bits == 8)
            multiply_codes<Tiles>(PageBlocks<Page, 8>{pipe, side, page, after}, x, emit);
        else if (!side.is_plain)
            multiply_codes<Tiles>(PageBlocks<Page, 16>{pipe, side, page, after}, x, emit);
        else
            in_format([&](auto half) {
                multiply_halves<Tiles, Page, decltype(half)>(PageBlocks<Page, 16>{pipe, side, page, after}, x,
                                                             emit);
            });
    }

    __device__ __forceinline__ void soften_page(float (&s)[Tiles][VEA_PAGE_BLOCKS][VEA_RUN],
                                                float (&kept)[Tiles], int start) {
        bool some_hidden = start == 0; // a sequence's first token comes with the exact ones
#pragma unroll
        for (int tile = 0; tile < Tiles; tile++)
            some_hidden |= start < first_key[tile] || start + VEA_PAGE - 1 > last_key[tile];
        soften(s, kept, __any_sync(ALL_LANES, some_hidden), 1, [&](int key) { return start + key; });
    }

    // In these two, the item's K is on its way, and `next` is the K of the next.
    __device__ __forceinline__ void add_page(const Item &item, Chunk next) {
        using Keys = Shape<Blocks, VEA_PAGE_BLOCKS>;
        const vea_kv_side *sides = job.books.pages.sides;
        float s[Tiles][VEA_PAGE_BLOCKS][VEA_RUN] = {}, kept[Tiles];
        const auto from_s = [&](int tile, int block, int i) { return s[tile][block][i]; };
        const auto to_s = [&](int tile, int i, float y) { push(s[tile], i, y); };
        // Where K and V have one shape and registers allow, one copy of the code serves both.
        if constexpr (Blocks == VEA_PAGE_BLOCKS && Tiles == 1) {
            for_each<Blocks>(
                [&](int tile, int block, int i) { s[tile][block][i] = queries()(tile, block, i); });
#pragma unroll 1
            for (int side = 0;; side++) {
                multiply_page<Keys>(sides[side], side ? item.v : item.k, side ? next : item.v, from_s, to_s);
                if (side)
                    break;
                soften_page(s, kept, item.first);
            }
            for_each<Blocks>([&](int tile, int block, int i) { adder(kept)(tile, i, s[tile][block][i]); });
        } else {
            multiply_page<Keys>(sides[0], item.k, item.v, queries(), to_s);
            soften_page(s, kept, item.first);
            multiply_page<Shape<VEA_PAGE_BLOCKS, Blocks>>(sides[1], item.v, next, from_s, adder(kept));
        }
    }

    __device__ __forceinline__ void add_plainly(const char *own_row, int count, char *idle_stage,
                                                const float (&s)[Tiles][1][VEA_RUN],
                                                const float (&kept)[Tiles]) {
        const vea_kv_pages &pages = job.books.pages;
        const auto weights = reinterpret_cast<float(*)[VEA_BLOCK + 1]>(idle_stage);
        for_each<1>([&](int tile, int, int i) { weights[row_in(tile)][run_in(0) + i] = s[tile][0][i]; });
        Pipe::order_writes();
        __syncwarp();
#pragma unroll 1
        for (int block = 0; block < Blocks; block++) {
            float y[Tiles][VEA_RUN] = {};
#pragma unroll
            for (int tile = 0; tile < Tiles; tile++)
                weigh_plainly(weights[row_in(tile)], own_row, pages.type, pages.sides[1].dim,
                              block < pages.sides[1].blocks ? count : 0, block, y[tile]);
            for_each<1>([&](int tile, int, int i) { adder(kept)(tile, i, y[tile][i]); });
        }
    }

    __device__ __forceinline__ void add_exact(const Item &item, Chunk next, const vea_kv_keys &keys) {
        float s[Tiles][1][VEA_RUN] = {}, kept[Tiles];
        const int count = min(keys.exact - item.first, VEA_BLOCK);
        const RowBlocks<true> k = {pipe.swap(item.v), job.books.pages.sides[0], count};
        if (job.on_tensor_cores)
            in_format([&](auto half) { score_halves<Tiles, decltype(half)>(k, queries(), s); });
        else
#pragma unroll
            for (int tile = 0; tile < Tiles; tile++)
                score_plainly(shared.q[row_in(tile)], item.k.from, job.books.pages.type, k.side.dim,
                              s[tile][0]);
        soften(s, kept, true, 0, [&](int key) { return vea_kv_exact_position(&keys, item.first + key); });
        const RowBlocks<false> v = {pipe.swap(next), job.books.pages.sides[1], count};
        if (job.on_tensor_cores)
            in_format([&](auto half) {
                multiply_halves<Tiles, Shape<1, Blocks>, decltype(half)>(
                    v, [&](int tile, int, int i) { return s[tile][0][i]; }, adder(kept));
            });
        else
            add_plainly(item.v.from, count, v.rows, s, kept);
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
            if (lane() % 4 == 0) // with the padding, or the L2 would fetch that from memory for the merge
                *reinterpret_cast<float4 *>(own + blocks * VEA_BLOCK) = {m[tile],
                                                                         is_spoiled ? not_a_number() : total};
        }
    }
};

} // namespace vea::decode
