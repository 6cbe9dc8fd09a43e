/* The quantizers' arithmetic on one row of channels. The loops vectorise, with the same bits at any width. */
#ifndef VEA_QUANTIZE_CPU_ROWS_H
#define VEA_QUANTIZE_CPU_ROWS_H

#include <math.h>

#include "cpu/eights.h"
#include "cpu/paths.h"
#include "tensor/scalar.h"

enum { MAX_CHANNELS = 256, INT8_RANGE = 127 };

/* Magnitudes are compared as integers, which puts infinity and NaN on top, so that neither gets lost. */
VEA_ALWAYS_INLINE uint32_t largest_in_row(uint32_t largest, const float *row, int32_t channels) {
    vea_eight_ints tops = {0};
    VEA_EACH_EIGHT(i, channels, {
        const vea_eight_ints magnitudes = VEA_LOAD(ints, row + i) & INT32_MAX;
        tops = VEA_CHOOSE(magnitudes > tops, magnitudes, tops);
    });
#pragma GCC unroll 8
    for (int32_t i = 0; i < 8; i++)
        largest = (uint32_t)tops[i] > largest ? (uint32_t)tops[i] : largest;
    return largest;
}

VEA_ALWAYS_INLINE void multiply_row(float *restrict row, const float *restrict factors, int32_t channels) {
    VEA_EACH_EIGHT(i, channels,
                   VEA_STORE(row + i, VEA_LOAD(floats, row + i) * VEA_LOAD(floats, factors + i)));
}

/* The magnitude that becomes the end of the format's range. A NaN stays. */
VEA_ALWAYS_INLINE float full_scale(uint32_t largest, float clip) {
    const float clipped = clip * vea_f32_from_bits(largest);
    return clipped < 1e-30F ? 1e-30F : clipped;
}

VEA_ALWAYS_INLINE void round_row_to_int8(int8_t *restrict codes, const float *restrict row, int32_t channels,
                                         float multiplier) {
    const float rounder = 0x1.8p23F; /* adding it leaves no fraction bits */
    const vea_eight_floats top = (vea_eight_floats){0} + INT8_RANGE;
    VEA_EACH_EIGHT(i, channels, {
        const vea_eight_floats x = VEA_LOAD(floats, row + i) * multiplier,
                               below_top = VEA_CHOOSE(x < top, x, top);
        const vea_eight_floats clamped = VEA_CHOOSE(below_top > -top, below_top, -top);
        VEA_STORE(codes + i, VEA_AS(bytes, VEA_AS(halves, (vea_eight_words)(clamped + rounder))));
    });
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
