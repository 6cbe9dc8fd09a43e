// The last resort's two products, for a block's rows. core/model/full_products.c states their sums.
#pragma once

#include "common/matrices.cuh"
#include "guard/full_slabs.cuh"

namespace vea::full {

// In both, [4 * n + 2 * s + b] is row 8 * s, column 8 * n + b, from the lane's corner.
using Scores = float[TILE_KEYS / 2];
using SlabSums = float[SLAB_CHANNELS / 2];

constexpr float F16_WEIGHT = 0x1p15f; // brings a weight into the middle of f16's range

template <int Type>
constexpr hopper::Input INPUT = Type == VEA_FLOATS_F16 ? hopper::Input::F16 : hopper::Input::BF16;

// Products of parts that lie under FP32's precision are left out.
template <int Type>
__device__ __forceinline__ void add_scores(Scores &scores, const Slab *queries, const Slab *keys) {
    hopper::pin(scores);
    hopper::wgmma_begin();
#pragma unroll
    for (int byte = 0; byte < 2 * SLAB_CHANNELS; byte += 32)
#pragma unroll
        for (int j = 0; j < PARTS<Type>; j++)
#pragma unroll
            for (int i = 0; i + j < PARTS<Type>; i++)
                hopper::wgmma<INPUT<Type>>(scores, queries[i].operand(TILE_KEYS, byte),
                                           keys[j].operand(0, byte), false);
    hopper::wgmma_commit();
    hopper::wgmma_wait(scores);
}

// One step of 16 keys, whose values lie in rows. A turned operand has two strides, of which 64 channels need
// one.
template <int Type> __device__ __forceinline__ void add_values(SlabSums &d, const uint4 &p, uint64_t v) {
    constexpr uint64_t EIGHT_ROWS = 8 * 2 * SLAB_CHANNELS / 16;
#define VEA_ADD_VALUES(type) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {" VEA_FIRST_32 "}, " \
                 "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;" \
                 : VEA_32("+f") \
                 : "r"(p.x), "r"(p.y), "r"(p.z), "r"(p.w), "l"(v | EIGHT_ROWS << 16))
    if (Type == VEA_FLOATS_F16)
        VEA_ADD_VALUES("f16");
    else
        VEA_ADD_VALUES("bf16");
#undef VEA_ADD_VALUES
}

// A tile's P, in two 16-bit parts.
template <int Type> struct Weights {
    static constexpr bool IS_F16 = Type == VEA_FLOATS_F16;
    uint4 parts[TILE_KEYS / 16][2];

    __device__ explicit Weights(const Scores &p) {
#pragma unroll
        for (int i = 0; i < TILE_KEYS / 4; i++) {
            float2 rest{p[2 * i], p[2 * i + 1]};
            if (IS_F16)
                rest = {__fmul_rn(rest.x, F16_WEIGHT), __fmul_rn(rest.y, F16_WEIGHT)};
#pragma unroll
            for (uint4 &part : parts[i / 4]) {
                const uint32_t word = IS_F16 ? to_f16x2(rest.x, rest.y) : to_bf16x2(rest.x, rest.y);
                const float2 taken = IS_F16 ? from_f16x2(word) : from_bf16x2(word);
                rest = {__fsub_rn(rest.x, taken.x), __fsub_rn(rest.y, taken.y)};
                (&part.x)[i % 4] = word;
            }
        }
        hopper::pin(parts);
    }

    // Calls `add(p, j, first_key)` for each product with V's part j, in the order of the sums.
    template <typename Add> __device__ void for_each_product(Add add) const {
#pragma unroll
        for (int step = 0; step < TILE_KEYS / 16; step++)
#pragma unroll
            for (int j = 0; j < PARTS<Type>; j++)
#pragma unroll
                for (int i = 0; i < 2 && i + j < 3; i++)
                    add(parts[step][i], j, 16 * step);
    }

    // The same sums by one warp alone, so that each word of V can pass through `change`.
    template <typename Change>
    __device__ void multiply_changed(SlabSums &pv, Slab *slabs, Change change) const {
#pragma unroll
        for (float &sum : pv)
            sum = 0;
        for_each_product([&](const uint4 &p, int j, int first_key) {
#pragma unroll
            for (int n = 0; n < SLAB_CHANNELS / 16; n++) {
                const uint4 v = load_matrices<true>(shared_address(
                    slabs[j].at(lane() % 16, 16 * n + lane() / 16 * 8) + first_key * SLAB_CHANNELS));
                add_matrix_product<IS_F16>(&pv[8 * n], p, {change(v.x), change(v.y)});
                add_matrix_product<IS_F16>(&pv[8 * n + 4], p, {change(v.z), change(v.w)});
            }
        });
    }

    // A tensor core makes NaN of 0 times a value that is not finite. So this first counts those that have
    // weight, and then multiplies the others.
    __device__ void multiply_with_care(SlabSums &pv, Slab *slabs) const {
        constexpr uint32_t EXPONENTS = IS_F16 ? 0x7c007c00 : 0x7f807f80,
                           ONES = IS_F16 ? 0x3c003c00 : 0x3f803f80;
        uint32_t spoiled = 0;
#pragma unroll 1
        for (int counts = 1; counts >= 0; counts--) {
            multiply_changed(pv, slabs, [&](uint32_t word) {
                const uint32_t bad = __vcmpeq2(word & EXPONENTS, EXPONENTS);
                return counts ? bad & ONES : word & ~bad;
            });
#pragma unroll
            for (int i = 0; i < SLAB_CHANNELS / 2; i++) {
                spoiled |= uint32_t{counts && pv[i] != 0} << i;
                pv[i] = spoiled >> i & 1 ? not_a_number() : pv[i];
            }
        }
    }

    __device__ void multiply(SlabSums &pv, Slab *slabs) const {
#pragma unroll
        for (float &sum : pv)
            sum = 0;
        hopper::pin(pv);
        hopper::wgmma_begin();
        for_each_product([&](const uint4 &p, int j, int first_key) {
            add_values<Type>(pv, p, slabs[j].operand(first_key, 0));
        });
        hopper::wgmma_commit();
        hopper::wgmma_wait(pv);
        float probe = 0; // such a value spoils its channel in every row, so one row tells
#pragma unroll
        for (int i = 0; i < SLAB_CHANNELS / 2; i += 4)
            probe = __fadd_rn(probe, __fmaf_rn(pv[i], 0, __fmul_rn(pv[i + 1], 0)));
        if (__builtin_expect(__any_sync(ALL_LANES, isnan(probe)), false))
            multiply_with_care(pv, slabs);
#pragma unroll
        for (float &sum : pv)
            sum = IS_F16 ? __fmul_rn(sum, 1 / F16_WEIGHT) : sum;
    }
};

} // namespace vea::full
