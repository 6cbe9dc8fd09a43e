/* vea_wgmma_wide on vectors, for values of moderate size. mma.sync has the same arithmetic. */
#ifndef VEA_MODEL_WIDE_STEP_H
#define VEA_MODEL_WIDE_STEP_H

#include <math.h>

#include "cpu/paths.h"
#include "model/hardware.h"
#include "tensor/scalar.h"

VEA_ALWAYS_INLINE float vea_leading_bit(float x) {
    return vea_f32_from_bits(vea_f32_bits(x) & VEA_F32_INFINITY);
}

/* Gives each value's leading bit as the tensor cores count it, and says whether all are of a size at which
 * the products below are exact in FP32. */
VEA_ALWAYS_INLINE bool vea_find_powers(const float *restrict values, int32_t count, float least,
                                       float *restrict powers) {
    int32_t extreme = 0;
#pragma omp simd reduction(| : extreme)
    for (int32_t i = 0; i < count; i++) {
        // NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): callers fill whole steps
        const float bit = vea_leading_bit(values[i]);
        powers[i] = values[i] == 0 ? 0 : bit > least ? bit : least;
        extreme |= (values[i] != 0) & ((bit < 0x1p-36F) | (bit > 0x1p36F));
    }
    return !extreme;
}

/* One instruction, for 16 values in `k` and some rows of `q`, whose 16 lie `stride` apart. The products, cut
 * to whole units, fit a 32-bit sum. */
VEA_ALWAYS_INLINE void vea_add_wide_step(float *restrict sums, int32_t rows, const float *restrict q,
                                         const float *restrict q_powers, int32_t stride,
                                         const float *restrict k, const float *restrict k_powers) {
#pragma omp simd
    for (int32_t row = 0; row < rows; row++) {
        float top = vea_leading_bit(sums[row]) > 0x1p-100F ? vea_leading_bit(sums[row]) : 0x1p-100F;
#pragma GCC unroll 16
        for (int32_t i = 0; i < VEA_WIDE_STEP; i++) {
            const float power = q_powers[i * stride + row] * k_powers[i];
            top = power > top ? power : top;
        }
        const float units_in_one = vea_f32_from_bits(((254U + VEA_MMA_KEPT_BITS) << 23) - vea_f32_bits(top));
        int32_t units = 0;
#pragma GCC unroll 16
        for (int32_t i = 0; i < VEA_WIDE_STEP; i++)
            units += (int32_t)(q[i * stride + row] * k[i] * units_in_one);
        const double exact = (double)units + (int32_t)(sums[row] * units_in_one);
        const float nearest = (float)exact;
        const uint32_t went_up = fabs((double)nearest) > fabs(exact);
        sums[row] =
            vea_f32_from_bits(vea_f32_bits(nearest) - went_up) * (top / (float)(1 << VEA_MMA_KEPT_BITS));
    }
}

#endif
