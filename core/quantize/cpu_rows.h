/* The quantizers' arithmetic on one row of channels. The loops vectorise, with the same bits at any width. */
#ifndef VEA_QUANTIZE_CPU_ROWS_H
#define VEA_QUANTIZE_CPU_ROWS_H

#include <math.h>

#include "cpu/paths.h"
#include "tensor/scalar.h"

enum { MAX_CHANNELS = 256, INT8_RANGE = 127 };

/* Magnitudes are compared as integers, which puts infinity and NaN on top, so that neither gets lost. */
VEA_ALWAYS_INLINE uint32_t larger_magnitude(uint32_t largest, float x) {
    const uint32_t magnitude = vea_f32_bits(x) & INT32_MAX;
    return magnitude > largest ? magnitude : largest;
}

VEA_ALWAYS_INLINE uint32_t largest_in_row(uint32_t largest, const float *row, int32_t channels) {
    for (int32_t channel = 0; channel < channels; channel++)
        largest = larger_magnitude(largest, row[channel]);
    return largest;
}

/* The magnitude that becomes the end of the format's range. A NaN stays. */
VEA_ALWAYS_INLINE float full_scale(uint32_t largest, float clip) {
    const float clipped = clip * vea_f32_from_bits(largest);
    return clipped < 1e-30F ? 1e-30F : clipped;
}

VEA_ALWAYS_INLINE void round_row_to_int8(int8_t *restrict codes, const float *restrict row, int32_t channels,
                                         float multiplier) {
    const float rounder = 0x1.8p23F; /* adding it leaves no fraction bits */
#pragma omp simd
    for (int32_t channel = 0; channel < channels; channel++) {
        const float x = row[channel] * multiplier;
        const float below_top = x < INT8_RANGE ? x : INT8_RANGE;
        const float clamped = below_top > -INT8_RANGE ? below_top : -INT8_RANGE;
        codes[channel] = (int8_t)((int32_t)vea_f32_bits(clamped + rounder) - (int32_t)vea_f32_bits(rounder));
    }
}

VEA_ALWAYS_INLINE void round_row_to_e4m3(uint8_t *restrict codes, const float *restrict row,
                                         int32_t channels) {
#pragma omp simd
    for (int32_t channel = 0; channel < channels; channel++)
        codes[channel] = vea_f32_to_e4m3(row[channel]);
}

/* In the order that a warp can keep: each of 32 lanes sums 8 channels, and the lanes add up as a tree. */
VEA_ALWAYS_INLINE float dot_in_runs(const float *row, const float *mean, int32_t channels) {
    enum { RUN = 8, RUNS = MAX_CHANNELS / RUN };
    float sums[RUNS] = {0};
    for (int32_t first = 0; first < channels; first += RUN) {
        float sum = 0;
        for (int32_t channel = first; channel < first + RUN && channel < channels; channel++)
            sum = fmaf(row[channel], mean[channel], sum);
        sums[first / RUN] = sum;
    }
    for (int64_t count = RUNS / 2; count > 0; count /= 2)
        for (int64_t i = 0; i < count; i++)
            sums[i] = sums[2 * i] + sums[2 * i + 1];
    return sums[0];
}

#endif
