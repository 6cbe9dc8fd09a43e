/* vea_ex2 on vectors. */
#ifndef VEA_MODEL_VECTOR_EX2_H
#define VEA_MODEL_VECTOR_EX2_H

#include <math.h>

#include "model/vector/workspace.h"

/* The interpolation's sum needs 39 bits. Taking whole multiples of 2^15 out of its constant and its slope
 * leaves a sum that fits in 32. */
static void arrange_ex2(vea_workspace *workspace) {
    for (int32_t i = 0; i < VEA_EX2_PIECES; i++) {
        const vea_quadratic *piece = &vea_ex2_pieces[i];
        workspace->ex2_whole[i] = (int32_t)(piece->constant >> 15);
        workspace->ex2_fraction[i] = (int32_t)(piece->constant & 0x7fff);
        workspace->ex2_slopes[i] = (piece->linear - 0x8000) * 0x10000 + piece->square;
    }
}

VECTOR_INLINE ints ex2_fixed_point(floats x) {
    const floats clamped = min_floats(max_floats(x, all_floats(-200)), all_floats(200));
    const ints fixed = __builtin_convertvector(clamped * 0x1p23F, ints);
    return (ints)((words)fixed + (words)((fixed >> 31) & ((fixed & 0x7fffff) != 0)));
}

VECTOR_INLINE floats ex2_interpolate(const vea_workspace *workspace, floats x, ints fixed, words square) {
    const ints piece = fixed >> 17 & 63, exponent = fixed >> 23;
    const ints slopes = look_up_64(workspace->ex2_slopes, piece);
    const words offset = (words)fixed & 0x1ffff;
    const ints fraction = (ints)((words)look_up_64(workspace->ex2_fraction, piece) +
                                 (words)(slopes >> 16) * offset + (words)(slopes & 0xffff) * square);
    const words significand =
        (words)look_up_64(workspace->ex2_whole, piece) + offset + (words)(fraction >> 15);
    const words bits = significand + ((words)plus(exponent, 126) << 23);
    const floats result = (floats)((ints)bits & (exponent >= -126));
    /* From 128 up, x * infinity is the infinity or NaN that is wanted. */
    return choose_floats(x < 128.0F, result, x * INFINITY);
}

/* Replaces two vectors by their powers of two: the squarer works in 16 bits, so it serves both at once. Its
 * partial product for a bit of x is the high half of x times that bit. */
VECTOR_INLINE void ex2_pair(const vea_workspace *workspace, floats *x) {
    const ints first = ex2_fixed_point(x[0]), second = ex2_fixed_point(x[1]);
    const words offsets = ((words)first >> 1 & 0xfffe) | ((words)second << 15 & 0xfffe0000);
    words squares = {0};
    UNROLLED
    for (int32_t bit = 1; bit < 16; bit++)
        squares += high_products_16(offsets, offsets & 0x10001U << bit);
    x[0] = ex2_interpolate(workspace, x[0], first, squares >> 1 & 0x7fff);
    x[1] = ex2_interpolate(workspace, x[1], second, squares >> 17);
}

#endif
