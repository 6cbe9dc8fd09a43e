/* vea_parts_split and vea_parts_step on vectors. */
#ifndef VEA_MODEL_VECTOR_FULL_STEP_H
#define VEA_MODEL_VECTOR_FULL_STEP_H

#include "model/full_products.h"
#include "model/vector/wide_step.h"

VECTOR_INLINE floats significand_of(floats x, ints exponent) {
    return x * (floats)((128 - (words)exponent) << 23) / 2;
}

VECTOR_INLINE floats rounded_to_f16(floats x) {
    const floats large = max_floats((floats)((words)x & VEA_F32_INFINITY), all_floats(0x1p-14F)) * 0x1.8p13F;
    return (x + large) - large;
}

VECTOR_TARGET uint32_t VECTOR_NAME(vea_split_parts)(const vea_part_format format, const float *values,
                                                    int32_t stride, int32_t count, vea_run_part *parts,
                                                    int64_t pitch) {
    uint32_t counting = 0;
    for (int32_t first = 0; first < VEA_WIDE_STEP; first += LANES) {
        const ints index = plus(lane_numbers(), first);
        const floats given = stride == 1 ? load_floats(values + first)
                                         : gather_floats(values, (words)index * (uint32_t)stride);
        floats rest = (floats)((ints)(given * format.factor) & (index < count));
        for (int32_t part = 0; part < format.parts; part++) {
            const words half = part > 0 || format.is_weight ? 0x7fff + ((words)rest >> 16 & 1) : (words){0};
            const floats taken = format.least_exponent == VEA_F16_LEAST_EXPONENT
                                     ? rounded_to_f16(rest)
                                     : (floats)(((words)rest + half) & 0xffff0000U);
            const ints field = (ints)((words)taken >> 23 & 0xff), counts = (taken != 0) & (field < 255);
            const ints exponent = max_ints(plus(field, -127), plus((ints){0}, format.least_exponent));
            vea_run_part *own = parts + part * pitch;
            store_ints(own->significands + first, (ints)significand_of(taken, exponent) & counts);
            store_ints(own->exponents + first, (exponent & counts) | (VEA_NO_EXPONENT & ~counts));
            counting |= (uint32_t)(sign_bits((floats)counts) != 0) << part;
            rest -= taken;
        }
    }
    return counting;
}

/* A term in whole units. `offset` turns its exponent into the field of that factor. */
VECTOR_INLINE words units_of(floats significand, ints exponent, words offset) {
    const ints field = max_ints((ints)((words)exponent + offset), plus((ints){0}, VEA_VANISHING_FIELD));
    return (words) __builtin_convertvector(significand * (floats)((words)field << 23), ints);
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

/* A vea_run_part for each term. As fields, vectors cost the sanitizers half of what loads do. */
typedef struct __attribute__((may_alias)) step_vectors {
    struct {
        floats significands[VEA_WIDE_STEP / LANES];
        ints exponents[VEA_WIDE_STEP / LANES];
    } terms[VEA_WIDE_STEP];
} step_vectors;

VECTOR_TARGET void VECTOR_NAME(vea_add_parts)(float *sums, int32_t rows, const vea_run_part *a,
                                              const vea_run_part *b) {
    float b_significands[VEA_WIDE_STEP];
    int32_t b_exponents[VEA_WIDE_STEP];
    FOR_SIXTEEN(i, b_significands[i] = b->significands[i], b_exponents[i] = b->exponents[i])
    for (int32_t row = 0; row < rows; row += LANES) {
        const step_vectors *own = (const step_vectors *)a + row / VEA_WIDE_STEP;
        const int32_t vector = row % VEA_WIDE_STEP / LANES;
        const floats sum = load_floats(sums + row);
        const ints field = (ints)((words)sum >> 23 & 0xff), is_finite = field < 255;
        const ints exponent = max_ints(plus(field, -127), plus((ints){0}, VEA_F32_LEAST_EXPONENT));
        ints top = exponent, exponents[VEA_WIDE_STEP];
        FOR_SIXTEEN(i, {
            exponents[i] = plus(own->terms[i].exponents[vector], b_exponents[i]);
            top = max_ints(exponents[i], top);
        })
        const words offset = VEA_MMA_KEPT_BITS + 127 - (words)top;
        words units = {0};
        FOR_SIXTEEN(i, units +=
                       units_of(own->terms[i].significands[vector] * b_significands[i], exponents[i], offset))
        const floats total =
            add_toward_zero(units, units_of(significand_of(sum, exponent), exponent, offset));
        store_floats(sums + row,
                     choose_floats(is_finite, scale_toward_zero(total, plus(top, -VEA_MMA_KEPT_BITS)), sum));
    }
}

#endif
