// From a group of floats to INT8, for the quantizer and for a kernel that makes Q's codes itself.
#pragma once

#include "common/numbers.cuh"
#include "rotation.h"

namespace vea {

constexpr int RUN = 8; // adjacent channels that a thread holds

// The magnitude that becomes the end of a format's range. A NaN stays.
__device__ __forceinline__ float full_scale(float largest, float clip) {
    return higher(__fmul_rn(clip, largest), 1e-30f);
}

// Both are NaN for a group that is not finite.
struct Scale {
    float scale, factor;

    __device__ static Scale to_int8(float top) {
        return isfinite(top) ? Scale{__fdiv_rn(top, 127), __fdiv_rn(127, top)}
                             : Scale{not_a_number(), not_a_number()};
    }
};

// NaN gives 0. Unless Clips, the factor must leave every value within the range.
template <bool Clips = true> __device__ __forceinline__ uint32_t to_i8x4(const float *x, float factor) {
    int codes[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
        codes[i] = __float2int_rn(Clips ? higher(__fmul_rn(x[i], factor), -127) : __fmul_rn(x[i], factor));
    uint32_t word;
    asm("{ .reg .b32 high; cvt.pack.sat.s8.s32.b32 high, %4, %3, 0; cvt.pack.sat.s8.s32.b32 %0, %2, %1, "
        "high; }"
        : "=r"(word)
        : "r"(codes[0]), "r"(codes[1]), "r"(codes[2]), "r"(codes[3]));
    return word;
}

// ---- A run of 16-bit values ----

template <bool Bf16> __device__ __forceinline__ void widen(const uint4 &run, float (&x)[RUN]) {
    const uint32_t words[] = {run.x, run.y, run.z, run.w};
#pragma unroll
    for (int i = 0; i < RUN; i += 2) {
        const float2 pair = Bf16 ? from_bf16x2(words[i / 2]) : from_f16x2(words[i / 2]);
        x[i] = pair.x, x[i + 1] = pair.y;
    }
}

// For each half, a value of the larger magnitude, with any sign. A NaN stays.
template <bool Bf16> __device__ __forceinline__ uint32_t larger_halves(uint32_t a, uint32_t b) {
    if (Bf16)
        asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    else
        asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

template <bool Bf16> __device__ __forceinline__ uint4 larger_halves(const uint4 &a, const uint4 &b) {
    return {larger_halves<Bf16>(a.x, b.x), larger_halves<Bf16>(a.y, b.y), larger_halves<Bf16>(a.z, b.z),
            larger_halves<Bf16>(a.w, b.w)};
}

template <bool Bf16> __device__ __forceinline__ float largest_magnitude(const uint4 &run) {
    const uint32_t word =
        larger_halves<Bf16>(larger_halves<Bf16>(run.x, run.y), larger_halves<Bf16>(run.z, run.w));
    const float2 pair = Bf16 ? from_bf16x2(word) : from_f16x2(word);
    return higher(fabsf(pair.x), fabsf(pair.y));
}

// ---- The rotation's Hadamard matrices, one distance at a time ----

__device__ __forceinline__ void butterfly(float &low, float &high, bool pairs) {
    const float sum = __fadd_rn(low, high), difference = __fsub_rn(low, high);
    low = pairs ? sum : low;
    high = pairs ? difference : high;
}

// The distances within a run. If WholeRuns, the head size is a multiple of the run, and zeros follow it.
template <bool WholeRuns>
__device__ __forceinline__ void turn_run(float (&x)[RUN], int head_dim, int first_channel) {
#pragma unroll
    for (int distance = 1; distance < RUN; distance *= 2) {
#pragma unroll
        for (int i = 0; i < RUN; i++)
            if ((i & distance) == 0)
                butterfly(x[i], x[i + distance],
                          WholeRuns || vea_rotation_pairs(head_dim, first_channel + i, distance));
    }
}

// The distance of the run that lies so many lanes away.
__device__ __forceinline__ void turn_across_lanes(float (&x)[RUN], int lanes, int head_dim,
                                                  int first_channel) {
    const bool pairs = vea_rotation_pairs(head_dim, first_channel, lanes * RUN);
    const float sign = first_channel & lanes * RUN ? -1 : 1;
#pragma unroll
    for (int i = 0; i < RUN; i++)
        if (const float other = __shfl_xor_sync(ALL_LANES, x[i], lanes); pairs)
            x[i] = __fmaf_rn(x[i], sign, other);
}

// Balances and rotates a row of which each lane of a quad holds every fourth run.
template <int Runs>
__device__ __forceinline__ void change_row(float (&x)[Runs][RUN], const float *factors, int quad_lane,
                                           int head_dim, bool rotates) {
    const auto first_channel = [&](int run) { return (4 * run + quad_lane) * RUN; };
#pragma unroll
    for (int i = 0; i < Runs * RUN; i += 4) {
        const float4 factor = *reinterpret_cast<const float4 *>(factors + first_channel(i / RUN) + i % RUN);
        float *own = &x[i / RUN][i % RUN];
        own[0] = __fmul_rn(own[0], factor.x), own[1] = __fmul_rn(own[1], factor.y);
        own[2] = __fmul_rn(own[2], factor.z), own[3] = __fmul_rn(own[3], factor.w);
    }
    if (!rotates)
        return;
#pragma unroll
    for (int run = 0; run < Runs; run++) {
        turn_run<true>(x[run], head_dim, 0);
        turn_across_lanes(x[run], 1, head_dim, first_channel(run));
        turn_across_lanes(x[run], 2, head_dim, first_channel(run));
    }
#pragma unroll
    for (int distance = 1; distance < Runs; distance *= 2) {
#pragma unroll
        for (int run = 0; run + distance < Runs; run++) {
            if (run & distance || !vea_rotation_pairs(head_dim, 4 * RUN * run, 4 * RUN * distance))
                continue;
#pragma unroll
            for (int i = 0; i < RUN; i++)
                butterfly(x[run][i], x[run + distance][i], true);
        }
    }
}

} // namespace vea
