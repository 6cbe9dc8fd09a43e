/* The GPU's instructions, as measured on an H200.
 *
 * A tensor core adds its products and an addend in one aligned sum, which keeps F bits. A product's
 * exponent is the sum of its factors', even if its significand reaches 2. With E the largest exponent
 * among the terms that are not zero, each term is cut toward zero to a multiple of 2^(E - F), and the
 * terms are then added exactly. A sum of zero is +0. A NaN factor gives NaN even beside a zero, so V's
 * padding must hold real zeros.
 *
 * mma.sync on e4m3 has no FP8 unit behind it on Hopper. It widens to FP16, sums the 16 keys with j mod 16
 * < 8, then the other 16 with that as the addend, and then adds C. Each step has F = 25, rounds to nearest
 * even in FP16, and may overflow.
 *
 * wgmma on e4m3 is one aligned sum of 32 products and the accumulator, with F = 13. A subnormal factor
 * counts as exponent -6, and a subnormal FP16 accumulator as -14. An FP16 result is rounded to nearest
 * even, and an FP32 one is cut to 13 fraction bits. On f16 or bf16 it is one sum of 16, with F = 25, cut
 * to FP32.
 *
 * ex2 and rcp each pick a row (c0, c1, c2) of a table by the high bits of the argument's fraction, and
 * compute (c0 + c1 * l + c2 * s) >> 15. l is the low bits, and s comes from a squarer that drops low bits
 * itself. A result below 2^-126 becomes zero. tanh does the same with a few rows for each octave from 2^-8 to
 * 2^3, and cuts the sum to FP32. Below those it gives its argument, and above them 1. */
#include "model/instructions.ffi.h"

#include <float.h>
#include <math.h>

#include "model/hardware.h"
#include "tensor/scalar.h"

/* ---- The special-function unit ---- */

/* The hardware's squarer. It sums the products of the 17-bit x's bits, but those under 2^18, so the square of
 * the high 8 bits is whole, and that of the low 9 is lost. */
static int64_t rough_square(uint32_t x) {
    const uint32_t high = x >> 9, low = x & 511;
    uint32_t across = 0;
#pragma GCC unroll 8
    for (uint32_t bit = 1; bit < 8; bit++)
        across += (high >> bit & 1) * (low >> (9 - bit));
    return high * high / 2 + across;
}

/* The piece's value, a 24-bit integer, times 2^exponent. A subnormal result is flushed. */
static float interpolate(const vea_quadratic *piece, int64_t offset, int64_t square, int32_t exponent) {
    const int64_t significand = (piece->constant + piece->linear * offset + piece->square * square) >> 15;
    const double result =
        (double)significand * vea_power_of_two(exponent / 2) * vea_power_of_two(exponent - exponent / 2);
    return result < FLT_MIN ? 0.0F : result > FLT_MAX ? INFINITY : (float)result;
}

float vea_ex2(float x) {
    if (isnan(x))
        return NAN;
    /* Fixed point with 23 fraction bits, negated by ones' complement unless it is whole. */
    int32_t fixed = (int32_t)((fabsf(x) < 200 ? fabsf(x) : 200) * 0x1p23F);
    if (x < 0)
        fixed = fixed & 0x7fffff ? ~fixed : -fixed;
    const int32_t offset = fixed & 0x1ffff;
    return interpolate(&vea_ex2_pieces[fixed >> 17 & 63], offset, rough_square(offset), (fixed >> 23) - 23);
}

float vea_rcp(float x) {
    if (isnan(x))
        return NAN;
    if (fabsf(x) < FLT_MIN)
        return copysignf(INFINITY, x);
    const int32_t bits = (int32_t)vea_f32_bits(fabsf(x)), offset = bits & 0xffff;
    const vea_quadratic *piece = &vea_rcp_pieces[bits >> 16 & 127];
    return copysignf(interpolate(piece, offset, rough_square(2 * offset), 103 - (bits >> 23)), x);
}

float vea_tanh(float x) {
    enum { FIRST_OCTAVE = -8, OCTAVES = 11 };
    static const int32_t first_pieces[OCTAVES + 1] = {0, 1, 2, 3, 5, 7, 11, 15, 19, 27, 43, VEA_TANH_PIECES};
    const int32_t bits = (int32_t)vea_f32_bits(fabsf(x)), octave = (bits >> 23) - 127;
    if (isnan(x) || octave < FIRST_OCTAVE)
        return x;
    if (octave >= FIRST_OCTAVE + OCTAVES)
        return copysignf(1, x);
    const int32_t *first = &first_pieces[octave - FIRST_OCTAVE];
    const int32_t place = (bits & 0x7fffff) * (first[1] - first[0]) >> 6, offset = place & 0x1ffff;
    const vea_quadratic *piece = &vea_tanh_pieces[first[0] + (place >> 17)];
    const int64_t sum =
        piece->constant + (int64_t)piece->linear * offset + piece->square * rough_square(offset);
    const int32_t dropped = 40 - __builtin_clzll(sum);
    return copysignf(ldexpf((float)(sum >> dropped), dropped + (octave < 0 ? octave : 0) - 39), x);
}

/* ---- The tensor cores ---- */

/* A product's exponent is the sum of its factors', so its value may reach nearly 4 * 2^exponent. */
typedef struct term {
    double value;
    int32_t exponent;
} term;

static term term_of(float value, int32_t least_exponent) {
    const int32_t exponent = (int32_t)(vea_f32_bits(value) >> 23 & 0xff) - 127;
    return (term){value, exponent > least_exponent ? exponent : least_exponent};
}

static term product_of(float a, float b, int32_t least_exponent) {
    const term x = term_of(a, least_exponent), y = term_of(b, least_exponent);
    return (term){x.value * y.value, x.exponent + y.exponent};
}

/* Each term is cut toward zero `kept_bits` below the largest exponent, and then they are added exactly. */
static double sum_terms(const term *terms, int32_t count, int32_t kept_bits) {
    double uncut = 0;
    int32_t top = VEA_F32_LEAST_EXPONENT;
    for (int32_t i = 0; i < count; i++) {
        uncut += terms[i].value;
        if (terms[i].value != 0 && terms[i].exponent > top)
            top = terms[i].exponent;
    }
    if (!isfinite(uncut))
        return uncut;

    const double units_in_one = ldexp(1, kept_bits - top);
    int64_t units = 0;
    for (int32_t i = 0; i < count; i++)
        units += (int64_t)(terms[i].value * units_in_one);
    return (double)units / units_in_one;
}

/* The addend plus the products of e4m3 values at the chosen positions. */
static double aligned_sum(const uint8_t *a, const uint8_t *b, uint32_t positions, int32_t least_exponent,
                          term addend, int32_t kept_bits) {
    term terms[VEA_STEP_KEYS + 1] = {addend};
    int32_t count = 1;
    for (int32_t position = 0; position < VEA_STEP_KEYS; position++)
        if (positions >> position & 1)
            terms[count++] =
                product_of(vea_e4m3_to_f32(a[position]), vea_e4m3_to_f32(b[position]), least_exponent);
    return sum_terms(terms, count, kept_bits);
}

static term f16_term(uint16_t value) {
    return term_of(vea_f16_to_f32(value), VEA_F16_LEAST_EXPONENT);
}

/* Hopper widens the operands to FP16, and issues two FP16 instructions and an addition. */
uint16_t vea_mma_f16(const uint8_t *a, const uint8_t *b, uint16_t c) {
    const uint16_t first = vea_f64_to_f16(
        aligned_sum(a, b, VEA_MMA_FIRST_HALF, VEA_F16_LEAST_EXPONENT, f16_term(0), VEA_MMA_KEPT_BITS));
    const uint16_t both = vea_f64_to_f16(
        aligned_sum(a, b, ~VEA_MMA_FIRST_HALF, VEA_F16_LEAST_EXPONENT, f16_term(first), VEA_MMA_KEPT_BITS));
    return vea_f32_to_f16(vea_f16_to_f32(both) + vea_f16_to_f32(c));
}

static double wgmma_sum(const uint8_t *a, const uint8_t *b, term addend) {
    return aligned_sum(a, b, UINT32_MAX, VEA_E4M3_LEAST_EXPONENT, addend, VEA_WGMMA_KEPT_BITS);
}

uint16_t vea_wgmma_f16(const uint8_t *a, const uint8_t *b, uint16_t c) {
    return vea_f64_to_f16(wgmma_sum(a, b, f16_term(c)));
}

float vea_wgmma_f32(const uint8_t *a, const uint8_t *b, float c) {
    const float sum = (float)wgmma_sum(a, b, term_of(c, VEA_F32_LEAST_EXPONENT));
    return vea_f32_from_bits(vea_f32_bits(sum) & UINT32_MAX << (23 - VEA_WGMMA_KEPT_BITS));
}

float vea_wgmma_wide(const float *a, const float *b, int32_t least_exponent, float c) {
    term terms[VEA_WIDE_STEP + 1] = {term_of(c, VEA_F32_LEAST_EXPONENT)};
    for (int32_t i = 0; i < VEA_WIDE_STEP; i++)
        terms[i + 1] = product_of(a[i], b[i], least_exponent);
    const double sum = sum_terms(terms, VEA_WIDE_STEP + 1, VEA_MMA_KEPT_BITS);
    const float nearest = (float)sum;
    return fabs(sum) < 0x1p128 && fabs((double)nearest) > fabs(sum) ? nextafterf(nearest, 0) : nearest;
}
