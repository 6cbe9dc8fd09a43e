// Scalar instructions and conversions whose rounding the CPU models state.
#pragma once

#include <stdint.h>

namespace vea {

constexpr unsigned ALL_LANES = 0xffffffff;

__device__ __forceinline__ float minus_infinity() {
    return __int_as_float(0xff800000);
}

__device__ __forceinline__ float not_a_number() {
    return __int_as_float(0x7fffffff);
}

// Unlike fmaxf and fminf, these keep a NaN.
__device__ __forceinline__ float higher(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

__device__ __forceinline__ float lower(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

__device__ __forceinline__ float ex2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

__device__ __forceinline__ float rcp(float x) {
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// In every packed result, the first argument is the lowest part.
__device__ __forceinline__ uint32_t to_e4m3x4(float a, float b, float c, float d) {
    uint32_t word;
    asm("{ .reg .b16 low, high;\n"
        "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
        "mov.b32 %0, {low, high}; }"
        : "=r"(word)
        : "f"(a), "f"(b), "f"(c), "f"(d));
    return word;
}

__device__ __forceinline__ uint32_t to_bf16x2(float a, float b) {
    uint32_t word;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(a), "f"(b));
    return word;
}

// Saturates at 65504.
__device__ __forceinline__ uint32_t to_f16x2(float a, float b) {
    uint32_t word;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(a), "f"(b));
    return word;
}

__device__ __forceinline__ float2 from_f16x2(uint32_t word) {
    float2 pair;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(pair.x), "=f"(pair.y)
        : "r"(word));
    return pair;
}

__device__ __forceinline__ float2 from_bf16x2(uint32_t word) {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
}

// What follows from the result is worked out anew in each pass of a loop, which saves registers.
__device__ __forceinline__ int unhoisted(int value) {
    asm volatile("" : "+r"(value));
    return value;
}

// The largest magnitude. Magnitudes order as their bits do, with NaN on top.
__device__ __forceinline__ float largest_in_warp(float x) {
    return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(fabsf(x))));
}

// The four lanes of a quad hold one row between them.
__device__ __forceinline__ float quad_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
    return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

__device__ __forceinline__ float quad_sum(float x) {
    x = __fadd_rn(x, __shfl_xor_sync(ALL_LANES, x, 1));
    return __fadd_rn(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

} // namespace vea
