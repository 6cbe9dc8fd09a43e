// Fetching blocks of 32 tokens by 32 channels, straight into the registers of an mma's B operand.
//
// A lane holds four runs of a block. Run i has the inner indices 8 * (lane % 4) and the seven after it, at
// the outer index outer_of(i). So a product gives each lane eight adjacent results, as the next product wants
// them.
#pragma once

#include "common/numbers.cuh"
#include "decode/pages.h"

namespace vea::decode {

__device__ __forceinline__ int lane() {
    return threadIdx.x % 32;
}

__device__ __forceinline__ int outer_of(int run) {
    return lane() / 8 * 8 + 2 * run + lane() / 4 % 2;
}

// For bytes that are read once. Gives zeros unless they are wanted.
__device__ __forceinline__ uint4 stream(const void *from, bool wanted) {
    uint4 x = {};
    if (wanted)
        asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"
                     : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                     : "l"(from));
    return x;
}

// Starts bytes on their way to the L2. The whole warp calls it.
__device__ __forceinline__ void prefetch(const char *from, int bytes) {
#if __CUDA_ARCH__ >= 900
    if (lane() == 0 && bytes)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#else
    for (int at = 128 * lane(); at < bytes; at += 128 * 32)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(from + at));
#endif
}

// The blocks of a product: of K, channels are the inner axis, and of V, tokens.
template <bool IsK, int ChannelBlocks, int TokenBlocks> struct Shape {
    static constexpr bool IS_K = IsK;
    static constexpr int INNER = IsK ? ChannelBlocks : TokenBlocks, OUTER = IsK ? TokenBlocks : ChannelBlocks;

    // Of the nth block, in the order of use: by outer block, and then by inner block.
    __device__ static constexpr int channel_block(int nth) {
        return IsK ? nth % INNER : nth / INNER;
    }
    __device__ static constexpr int token_block(int nth) {
        return IsK ? nth / INNER : nth % INNER;
    }
};

// A page's blocks, with `Depth` loads of each lane always in flight. They must be taken in order.
template <typename Shape, int Bits, int Depth> struct PageBlocks {
    static constexpr int LOADS = Bits / 4, TOTAL = Shape::INNER * Shape::OUTER * LOADS;
    const uint4 *own;
    int channel_blocks;
    uint4 loaded[Depth];

    __device__ __forceinline__ PageBlocks(const vea_kv_side &side, const char *page)
        : own(reinterpret_cast<const uint4 *>(page + side.codes_at) + lane()), channel_blocks(side.blocks) {
#pragma unroll
        for (int i = 0; i < Depth; i++)
            load(i);
    }

    __device__ __forceinline__ void load(int i) {
        const int block = Shape::channel_block(i / LOADS) * VEA_PAGE_BLOCKS + Shape::token_block(i / LOADS);
        if (i < TOTAL)
            loaded[i % Depth] = stream(own + (block * LOADS + i % LOADS) * 32,
                                       Shape::channel_block(i / LOADS) < channel_blocks);
    }

    __device__ __forceinline__ void take(int nth, uint32_t (&words)[Bits]) {
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            const uint4 x = loaded[(nth * LOADS + i) % Depth];
            words[4 * i] = x.x, words[4 * i + 1] = x.y, words[4 * i + 2] = x.z, words[4 * i + 3] = x.w;
            load(nth * LOADS + i + Depth);
        }
    }
};

// The blocks of 32 exact tokens of 16 bits, whose rows lie anywhere. A null row holds zeros.
template <typename Shape, int Depth> struct RowBlocks {
    static constexpr int TOTAL = Shape::INNER * Shape::OUTER, AHEAD = Depth / 4;
    const char *rows[4];
    int dim;
    uint4 loaded[AHEAD][4];

    __device__ __forceinline__ RowBlocks(const vea_kv_side &side, const char *const *token_rows)
        : dim(side.dim) {
#pragma unroll
        for (int run = 0; run < 4; run++)
            rows[run] = token_rows[outer_of(run)];
#pragma unroll
        for (int nth = 0; nth < AHEAD; nth++)
            load(nth);
    }

    __device__ __forceinline__ void load(int nth) {
        const int channel = nth * VEA_BLOCK + lane() % 4 * VEA_RUN;
#pragma unroll
        for (int run = 0; run < 4 && nth < TOTAL; run++)
            loaded[nth % AHEAD][run] = stream(rows[run] + 2 * channel, rows[run] && channel < dim);
    }

    // Rows have K's order. V's is its transpose, which is that of sixteen matrices of 8 by 8.
    __device__ __forceinline__ void take(int nth, uint32_t (&words)[16]) {
#pragma unroll
        for (int run = 0; run < 4; run++) {
            const uint4 x = loaded[nth % AHEAD][run];
            const uint32_t pairs[4] = {x.x, x.y, x.z, x.w};
#pragma unroll
            for (int pair = 0; pair < 4; pair++) {
                if (Shape::IS_K)
                    words[4 * run + pair] = pairs[pair];
                else
                    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                        : "=r"(words[4 * pair + run])
                        : "r"(pairs[pair]));
            }
        }
        load(nth + AHEAD);
    }
};

} // namespace vea::decode
