/* What the vector forms of mma and wgmma share.
 *
 * An aligned sum cuts each product toward zero to a multiple of some unit. A fused multiply-add that rounds
 * toward zero does just that, if the accumulator has the product's sign and its last bit is worth that unit.
 * So a sum starts from two large powers of two, the anchors, one for each sign, which cancel at the end.
 * P is never negative and rows lie across the lanes, so V's sign picks the accumulator for a whole vector. */
#ifndef VEA_MODEL_VECTOR_ALIGNED_SUM_H
#define VEA_MODEL_VECTOR_ALIGNED_SUM_H

#include "model/vector/e4m3.h"
#include "model/vector/workspace.h"

/* Exponents are bytes with this bias. Zero's byte is 0, so a zero product never has the largest exponent. */
enum { EXPONENT_BIAS = 48 };

VECTOR_INLINE ints exponent_bytes(floats x, int32_t least_exponent) {
    const ints field = (ints)x >> 23 & 0xff, zero = {0};
    return plus(max_ints(plus(field, -127), plus(zero, least_exponent)), EXPONENT_BIAS) & (field != 0);
}

/* Decodes 32 keys of one channel of V, as floats or as doubles. */
VECTOR_INLINE void arrange_values(vea_value_step *restrict step, const uint8_t *restrict codes,
                                  int32_t least_exponent, bool as_doubles) {
    UNROLLED
    for (int32_t position = 0; position < VEA_STEP_KEYS; position += LANES) {
        const floats value = e4m3_values(load_bytes_as_ints(codes + position));
        if (as_doubles)
            store_floats_as_doubles(&step->as_double[position], value);
        else
            store_floats(&step->as_float[position], value);
        store_ints(&step->exponents[position],
                   (ints)((words)exponent_bytes(value, least_exponent) * 0x01010101U));
    }
    step->negative = (uint32_t)_mm256_movemask_epi8(_mm256_loadu_si256((const __m256i *)codes));
}

VECTOR_INLINE int32_t subtile_rows(bool as_doubles) {
    return VEA_SUBTILE_VECTORS * (as_doubles ? DOUBLE_LANES : LANES);
}

/* The same for the subtile of P that starts at `first_row`. */
VECTOR_INLINE void arrange_probabilities(const vea_q_tile *q_tile, vea_workspace *workspace,
                                         int32_t first_key, int32_t first_row, int32_t least_exponent,
                                         bool as_doubles) {
    vea_probability_step *step = &workspace->probabilities;
    for (int32_t key = 0; key < VEA_STEP_KEYS; key++) {
        const uint8_t *codes = &q_tile->p[first_key + key][first_row];
        const int32_t position = vea_packed_position(key);
        for (int32_t row = 0; row < subtile_rows(as_doubles); row += LANES) {
            const floats value = e4m3_values(load_bytes_as_ints(codes + row));
            if (as_doubles)
                store_floats_as_doubles(&step->as_double[position][row], value);
            else
                store_floats(&step->as_float[position][row], value);
            store_ints_as_bytes(&step->exponents[position][row], exponent_bytes(value, least_exponent));
        }
    }
}

/* For each row, the largest exponent among the products at `positions`, with twice the bias. */
VECTOR_INLINE void find_top_exponents(const vea_probability_step *p, const vea_value_step *v,
                                      uint32_t positions, int32_t rows, uint8_t *tops) {
    for (int32_t row = 0; row < rows; row += VECTOR_BYTES) {
        bytes top = {0};
        UNROLLED
        for (int32_t position = 0; position < VEA_STEP_KEYS; position++) {
            if (positions >> position & 1)
                top = max_bytes(top, load_bytes(&p->exponents[position][row]) +
                                         (bytes)repeat_word(&v->exponents[position]));
        }
        store_bytes(tops + row, top);
    }
}

/* Adds the products at `positions` to a subtile's sums. */
#define ADD_PRODUCTS(element, sums, p, v, positions) \
    for (uint32_t left = (positions); left; left &= left - 1) { \
        const int32_t position = __builtin_ctz(left); \
        const element##s value = all_##element##s((v)->as_##element[position]); \
        const char *column = (const char *)(p)->as_##element[position]; \
        FOR_EIGHT(i, (sums)[i] = fma_##element##s(load_##element##s(column + (size_t)i * VECTOR_BYTES), \
                                                  value, (sums)[i])) \
    }
_Static_assert(VEA_SUBTILE_VECTORS == 8, "FOR_EIGHT goes through a subtile");

#endif
