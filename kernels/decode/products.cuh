// A few rows times blocks of K or V: y[outer] = the sum of x[inner] * block[inner][outer].
//
// x is Q for K, and the weights for V. The four lanes of a quad hold one row of each tile of 8 rows. An mma
// has 16 rows, so it takes x in a high and a low half, and x keeps 16 bits.
//
// `x(tile, inner block, i)` gives a lane's inputs, and `emit(tile, i, y)` takes its results, one outer block
// after the other.
#pragma once

#include "common/matrices.cuh"
#include "decode/blocks.cuh"

namespace vea::decode {

constexpr float LEAST_TOP = 0x1p-110f; // so that a row of zeros has a reciprocal

// The largest of `least` and a quad's values. Four chains are shorter than one.
template <int Count, typename Value> __device__ __forceinline__ float row_max(float least, Value value) {
    float tops[4] = {least, value(1), value(2), value(3)};
#pragma unroll
    for (int i = 0; i < Count; i++)
        if (i == 0 || i >= 4)
            tops[i % 4] = fmaxf(tops[i % 4], value(i));
    return quad_max(fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3])));
}

// Codes, on the integer tensor cores, whose sums are exact. x takes on the steps and is rounded to integers,
// and the centres add one number to all of a row's results.
template <int Tiles, typename Shape, int Bits, typename X, typename Emit>
__device__ __forceinline__ void multiply_codes(PageBlocks<Shape, Bits> blocks, X x, Emit emit) {
    constexpr float LARGEST = 32512;           // 127 * 256, with room for rcp's error
    constexpr float ROUNDER = 0x1.8p23f + 128; // leaves an integer whose low byte, less 128, is the low half
    uint4 halves[Tiles][Shape::INNER];
    float unit[Tiles], offset[Tiles];
    uint32_t ranges[Shape::INNER][VEA_RUN];
#pragma unroll
    for (int inner = 0; inner < Shape::INNER; inner++)
        blocks.take_ranges(inner, ranges[inner]);
#pragma unroll
    for (int tile = 0; tile < Tiles; tile++) {
        float scaled[Shape::INNER][VEA_RUN], sum = 0;
#pragma unroll
        for (int i = 0; i < Shape::INNER * VEA_RUN; i++) {
            const uint32_t range = ranges[i / VEA_RUN][i % VEA_RUN];
            const float own = __fmul_rn(x(tile, i / VEA_RUN, i % VEA_RUN), from_bf16x2(range).y);
            scaled[i / VEA_RUN][i % VEA_RUN] = own;
            sum = __fmaf_rn(own, int16_t(range), sum);
        }
        const float top = row_max<Shape::INNER * VEA_RUN>(
            LEAST_TOP, [&](int i) { return fabsf(scaled[i / VEA_RUN][i % VEA_RUN]); });
        offset[tile] = quad_sum(sum);
        unit[tile] = __fmul_rn(top, (Bits == 4 ? 0x1p-4f : 1) / LARGEST);
        const float factor = __fmul_rn(rcp(top), LARGEST);
#pragma unroll
        for (int block = 0; block < Shape::INNER; block++) {
            uint32_t pairs[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                pairs[i] = __byte_perm(__float_as_uint(__fmaf_rn(scaled[block][2 * i], factor, ROUNDER)),
                                       __float_as_uint(__fmaf_rn(scaled[block][2 * i + 1], factor, ROUNDER)),
                                       0x5140);
            halves[tile][block] = {__byte_perm(pairs[0], pairs[1], 0x7632),
                                   __byte_perm(pairs[0], pairs[1], 0x5410) ^ 0x80808080,
                                   __byte_perm(pairs[2], pairs[3], 0x7632),
                                   __byte_perm(pairs[2], pairs[3], 0x5410) ^ 0x80808080};
        }
    }

    const auto mma = [](int(&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
        asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
            "{%0,%1,%2,%3};"
            : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
            : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
    };
    const auto mma_unsigned = [](int(&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
        asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.u8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
            "{%0,%1,%2,%3};"
            : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
            : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
    };
#pragma unroll 1
    for (int outer = 0; outer < Shape::OUTER; outer++) {
        int sums[Tiles][4][4] = {}, low_sums[Tiles][4][4] = {}; // the latter of 16-bit codes' low bytes
#pragma unroll
        for (int inner = 0; inner < Shape::INNER; inner++) {
            uint32_t words[Bits];
            blocks.take(outer, inner, words);
#pragma unroll
            for (int i = 0; i < 4 * Tiles; i++) {
                const int run = i / Tiles, tile = i % Tiles;
                const uint32_t *own = words + run * Bits / 4;
                const uint4 a = halves[tile][inner];
                if constexpr (Bits ==
                              4) { // in the high half of a byte a code has its sign, and 16 times its size
                    mma(sums[tile][run], a, own[0] & 0xf0f0f0f0, own[0] << 4 & 0xf0f0f0f0);
                } else if constexpr (Bits == 8) {
                    mma(sums[tile][run], a, own[0], own[1]);
                } else {
                    mma(sums[tile][run], a, __byte_perm(own[0], own[1], 0x7531),
                        __byte_perm(own[2], own[3], 0x7531));
                    mma_unsigned(low_sums[tile][run], a, __byte_perm(own[0], own[1], 0x6420),
                                 __byte_perm(own[2], own[3], 0x6420));
                }
            }
        }
#pragma unroll
        for (int i = 0; i < VEA_RUN * Tiles; i++) {
            const int tile = i / VEA_RUN, run = i % VEA_RUN / 2;
            const auto whole = [&](const int(&c)[4]) {
                return __int2float_rn(c[i % 2] * 256 + c[i % 2 + 2]);
            };
            float sum = whole(sums[tile][run]);
            if (Bits == 16)
                sum = __fmaf_rn(sum, 256, whole(low_sums[tile][run]));
            emit(tile, i % VEA_RUN, __fmaf_rn(sum, unit[tile], offset[tile]));
        }
    }
}

// The instructions of one 16-bit format.
template <bool IsF16> struct Half {
    __device__ static uint32_t pair_of(float a, float b) {
        return IsF16 ? to_f16x2(a, b) : to_bf16x2(a, b);
    }

    __device__ static float2 floats_of(uint32_t pair) {
        return IsF16 ? from_f16x2(pair) : from_bf16x2(pair);
    }

    __device__ static void add_block(float (&sums)[4][4], const uint32_t (&high)[4], const uint32_t (&low)[4],
                                     const uint32_t (&words)[16]) {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int pair = i / 4 * 2, run = i % 4;
            add_matrix_product<IsF16>(sums[run], {high[pair], low[pair], high[pair + 1], low[pair + 1]},
                                      {words[4 * run + pair], words[4 * run + pair + 1]});
        }
    }
};

// 16-bit floats. A power of two first brings x's largest magnitude to [1, 2), which suits f16's range.
template <int Tiles, typename Shape, typename Half, typename Blocks, typename X, typename Emit>
__device__ __forceinline__ void multiply_halves(Blocks blocks, X x, Emit emit) {
    uint32_t high[Tiles][Shape::INNER][4], low[Tiles][Shape::INNER][4];
    float unit[Tiles];
#pragma unroll
    for (int tile = 0; tile < Tiles; tile++) {
        const auto size = [&](int i) { return fabsf(x(tile, i / VEA_RUN, i % VEA_RUN)); };
        const float top = fminf(row_max<Shape::INNER * VEA_RUN>(LEAST_TOP, size), 0x1p126f);
        unit[tile] = __uint_as_float(__float_as_uint(top) & 0x7f800000);
        const float factor = __uint_as_float(0x7f000000 - __float_as_uint(unit[tile]));
#pragma unroll
        for (int i = 0; i < Shape::INNER * 4; i++) {
            const float a = x(tile, i / 4, i % 4 * 2) * factor, b = x(tile, i / 4, i % 4 * 2 + 1) * factor;
            const float2 kept = Half::floats_of(high[tile][i / 4][i % 4] = Half::pair_of(a, b));
            low[tile][i / 4][i % 4] = Half::pair_of(__fsub_rn(a, kept.x), __fsub_rn(b, kept.y));
        }
    }
#pragma unroll 1
    for (int outer = 0; outer < Shape::OUTER; outer++) {
        float sums[Tiles][4][4] = {};
#pragma unroll
        for (int inner = 0; inner < Shape::INNER; inner++) {
            uint32_t words[16];
            blocks.take(outer, inner, words);
#pragma unroll
            for (int tile = 0; tile < Tiles; tile++)
                Half::add_block(sums[tile], high[tile][inner], low[tile][inner], words);
        }
#pragma unroll
        for (int i = 0; i < VEA_RUN * Tiles; i++) {
            const float(&c)[4] = sums[i / VEA_RUN][i % VEA_RUN / 2];
            emit(i / VEA_RUN, i % VEA_RUN, __fmul_rn(__fadd_rn(c[i % 2], c[i % 2 + 2]), unit[i / VEA_RUN]));
        }
    }
}

// The scores of exact tokens. Q has 16 bits already, and so needs no low half.
template <int Tiles, typename Half, typename X>
__device__ __forceinline__ void score_halves(const RowBlocks<true> &k, X q, float (&s)[Tiles][1][VEA_RUN]) {
    float sums[Tiles][4][4] = {};
#pragma unroll 1
    for (int inner = 0; inner < k.side.blocks; inner++) {
        uint32_t words[16], high[4];
        k.take(0, inner, words);
#pragma unroll
        for (int tile = 0; tile < Tiles; tile++) {
#pragma unroll
            for (int i = 0; i < 4; i++)
                high[i] = Half::pair_of(q(tile, inner, 2 * i), q(tile, inner, 2 * i + 1));
            Half::add_block(sums[tile], high, {}, words);
        }
    }
#pragma unroll
    for (int i = 0; i < VEA_RUN * Tiles; i++)
        s[i / VEA_RUN][0][i % VEA_RUN] = sums[i / VEA_RUN][i % VEA_RUN / 2][i % 2];
}

} // namespace vea::decode
