/* A shortcut for vea_mma_f16. Every e4m3 value is a whole multiple of 2^-9. Where P and V are small integers
 * in their own units, an aligned sum has no bits to cut, and is a 16-bit integer dot product. */
#ifndef VEA_MODEL_VECTOR_MMA_WHOLE_H
#define VEA_MODEL_VECTOR_MMA_WHOLE_H

#include "model/vector/e4m3.h"
#include "model/vector/workspace.h"

enum {
    WHOLE_VECTORS = VEA_SUBTILE_VECTORS / 2,
    /* Nothing is cut while no term's exponent passes 25: P's is at most 14 and V's 11. */
    WHOLE_P_LIMIT = 1 << 15,
    WHOLE_V_LIMIT = 1 << 12,
    WHOLE_SUM_LIMIT = 1 << 23, /* so that two sums add exactly in FP32 */
    E4M3_LARGEST_UNITS = 448 << 9,
};

/* Each of these three gives false where the shortcut does not hold. */

VECTOR_INLINE bool arrange_whole_values(vea_whole_values *whole, const uint8_t *codes) {
    words all_bits = {0};
    UNROLLED
    for (int32_t position = 0; position < VEA_STEP_KEYS; position += LANES) {
        const ints code = load_bytes_as_ints(codes + position);
        const words units = (words)e4m3_units(code), sign = -((words)code >> 7);
        all_bits |= units;
        store_narrow_ints(&whole->values[position],
                          __builtin_convertvector((ints)((units ^ sign) - sign), narrow_ints));
    }
    return !sign_bits((floats)(WHOLE_V_LIMIT - 1 - all_bits));
}

/* A row's unit is the lowest bit that any of its 32 probabilities has. */
VECTOR_INLINE bool arrange_whole_probabilities(vea_whole_probabilities *whole, const vea_q_tile *q_tile,
                                               int32_t first_key, int32_t first_row) {
    words margins = {0};
    for (int32_t row = 0; row < WHOLE_VECTORS * LANES; row += LANES) {
        ints units[VEA_STEP_KEYS], largest = {0}, all_bits = largest | 1 << 18;
        for (int32_t key = 0; key < VEA_STEP_KEYS; key++) {
            units[key] = e4m3_units(load_bytes_as_ints(&q_tile->p[first_key + key][first_row + row]));
            largest = max_ints(largest, units[key]);
            all_bits |= units[key];
        }
        const floats lowest_bit = __builtin_convertvector(all_bits & (ints)(-(words)all_bits), floats);
        const ints shift = plus((ints)lowest_bit >> 23, -127);
        for (int32_t key = 0; key < VEA_STEP_KEYS; key += 2)
            store_ints(&whole->pairs[vea_packed_position(key) / 2][row],
                       units[key] >> shift | (ints)((words)(units[key + 1] >> shift) << 16));
        store_floats(&whole->unit[row], lowest_bit * 0x1p-18F);
        margins |= (WHOLE_P_LIMIT - 1 - (words)(largest >> shift)) | (E4M3_LARGEST_UNITS - (words)largest);
    }
    return !sign_bits((floats)margins);
}

/* The instruction's last addition. Where FP32 cannot hold the sum of two FP16 values, it lies far from any
 * FP16 tie, so the rounding mode does not matter. */
VECTOR_INLINE void store_mma_result(float *pv, floats both_halves, bool has_c) {
    store_floats(pv, has_c ? round_to_f16(both_halves + load_floats(pv)) : both_halves);
}

/* One instruction, for one channel of a subtile. Pairs of positions belong to the two halves by turns. */
VECTOR_INLINE bool mma_whole_step(float *pv, const vea_whole_probabilities *p, const vea_whole_values *v,
                                  bool has_c) {
    ints sums[2][WHOLE_VECTORS] = {{{0}}};
    for (size_t first = 0; first < VEA_STEP_KEYS / 2; first += 2) {
        const ints values = repeat_word(&v->values[2 * first]), next = repeat_word(&v->values[2 * first + 2]);
        FOR_FOUR(i, 0, {
            sums[0][i] = add_dot_16(sums[0][i], values, load_ints(&p->pairs[first][i * LANES]));
            sums[1][i] = add_dot_16(sums[1][i], next, load_ints(&p->pairs[first + 1][i * LANES]));
        })
    }
    words excess = {0};
    FOR_FOUR(i, 0, excess |= ((words)sums[0][i] + WHOLE_SUM_LIMIT) | ((words)sums[1][i] + WHOLE_SUM_LIMIT))
    if (sign_bits((floats)(excess >= 2 * WHOLE_SUM_LIMIT)))
        return false;

    FOR_FOUR(i, 0, {
        const floats unit = load_floats(&p->unit[i * LANES]);
        const floats first = round_to_f16(__builtin_convertvector(sums[0][i], floats) * unit);
        const floats both =
            round_to_f16(fma_floats(__builtin_convertvector(sums[1][i], floats), unit, first));
        store_mma_result(pv + i * LANES, both, has_c);
    })
    return true;
}

#endif
