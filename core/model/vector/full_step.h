/* vea_parts_step on vectors of rows. */
#ifndef VEA_MODEL_VECTOR_FULL_STEP_H
#define VEA_MODEL_VECTOR_FULL_STEP_H

#include "model/full_products.h"
#include "model/vector/wide_step.h"

VECTOR_INLINE words units_of(floats significand, ints exponent, ints top) {
    const ints field = plus((ints)((words)exponent - (words)top), VEA_MMA_KEPT_BITS + 127);
    const floats unit = (floats)((words)max_ints(field, plus((ints){0}, VEA_VANISHING_FIELD)) << 23);
    return (words) __builtin_convertvector(significand * unit, ints);
}

/* x times 2^octaves, cut toward zero. x is 0 or normal. */
VECTOR_INLINE floats scale_toward_zero(floats x, ints octaves) {
    const words bits = (words)x, sign = bits & 0x80000000U;
    const ints field = (ints)((bits >> 23 & 0xff) + (words)octaves);
    const words lost = (words)max_ints((ints)(1 - (words)field), (ints){0});
    const floats tiny = (floats)(sign | ((bits & 0x7fffff) | 0x800000) >> (lost & 31));
    const floats finite = choose_floats(field > 0, (floats)(bits + ((words)octaves << 23)), tiny);
    return choose_floats(x == 0, x, choose_floats(field > 254, (floats)(sign | VEA_F32_INFINITY), finite));
}

VECTOR_TARGET void VECTOR_NAME(vea_add_parts)(float *sums, int32_t rows, const vea_left_part *a,
                                              const vea_right_part *b) {
    for (int32_t row = 0; row < rows; row += LANES) {
        const floats sum = load_floats(sums + row);
        const ints field = (ints)((words)sum >> 23 & 0xff), is_finite = field < 255;
        const ints exponent = max_ints(plus(field, -127), plus((ints){0}, VEA_F32_LEAST_EXPONENT));
        const floats significand = sum * (floats)((128 - (words)exponent) << 23) / 2;
        ints top = exponent, exponents[VEA_WIDE_STEP];
        FOR_SIXTEEN(i, {
            exponents[i] = plus(load_ints(&a->exponents[i][row]), b->exponents[i]);
            top = max_ints(exponents[i], top);
        })
        words units = {0};
        FOR_SIXTEEN(i, units += units_of(load_floats(&a->significands[i][row]) * b->significands[i],
                                         exponents[i], top))
        const floats total = add_toward_zero(units, units_of(significand, exponent, top));
        store_floats(sums + row,
                     choose_floats(is_finite, scale_toward_zero(total, plus(top, -VEA_MMA_KEPT_BITS)), sum));
    }
}

#endif
