#include "analysis/rounding.h"

#include <float.h>

#include "recipe/rounding.h"

enum { CODES_PER_OCTAVE = 8, CODE_OF_ONE = 56, LARGEST_CODE = 126 };

double vea_p_reference(const vea_iterator_subtile *subtile, int32_t lane, const vea_p_rounding *rounding) {
    return fmax(subtile->tile_top[lane], subtile->top[lane] - rounding->window * M_LN2);
}

/* What turns a weight into P before its rounding. */
static double p_factor(const vea_iterator_subtile *subtile, int32_t lane, const vea_p_rounding *rounding) {
    return exp(subtile->top[lane] - vea_p_reference(subtile, lane, rounding) + rounding->offset * M_LN2);
}

double vea_largest_lost_weight(const vea_iterator_subtile *subtile, int32_t lane,
                               const vea_p_rounding *rounding) {
    const double p =
        rounding->from_logit ? exp2(rounding->offset + (0.5 - LARGEST_CODE) / CODES_PER_OCTAVE) : 0x1p-10;
    return p / p_factor(subtile, lane, rounding);
}

/* With e4m3's steps from `least_normal` up, and no end to its range. */
VEA_ALWAYS_INLINE double nearest_e4m3(double value, double least_normal) {
    const vea_format format = {0x1p-3, vea_at_least(least_normal * 0x1p-3, DBL_MIN), -DBL_MAX, DBL_MAX};
    return vea_round_to(&format, VEA_TO_NEAREST, value, 0);
}

double vea_round_fraction(double value) {
    return nearest_e4m3(value, 0);
}

/* The e4m3 whose code is CODE_OF_ONE + floor(8 * log2(x)), found with no logarithm. */
VEA_ALWAYS_INLINE double e4m3_by_logarithm(double x, double least_normal) {
    static const double eighth_roots[] = {1.0905077326652577, 1.189207115002721,  1.2968395546510096,
                                          1.4142135623730951, 1.5422108254079407, 1.681792830507429,
                                          1.8340080864093424};
    const double power = vea_power_under(x);
    double fraction = 0;
#pragma GCC unroll 7
    for (int i = 0; i < CODES_PER_OCTAVE - 1; i++)
        fraction += x >= power * eighth_roots[i] ? 0.125 : 0;
    const double normal = power * (1 + fraction), subnormal = power == 0x1p-7 ? 0x1p-6 * fraction : 0;
    return power >= least_normal ? normal : subnormal;
}

VEA_ALWAYS_INLINE void round_body(vea_subtile_line *restrict weights, int32_t keys,
                                  const double *restrict factor, const vea_p_rounding *rounding,
                                  double least_normal) {
    const double to_code = exp2((LARGEST_CODE + 0.5 - CODE_OF_ONE) / CODES_PER_OCTAVE - rounding->offset);
    for (int32_t key = 0; key < keys; key++) {
        double *line = weights[key];
        if (rounding->from_logit) {
#pragma omp simd
            for (int32_t lane = 0; lane < VEA_SUBTILE_ROWS; lane++)
                line[lane] =
                    e4m3_by_logarithm(line[lane] * factor[lane] * to_code, least_normal) / factor[lane];
        } else {
#pragma omp simd
            for (int32_t lane = 0; lane < VEA_SUBTILE_ROWS; lane++)
                line[lane] = nearest_e4m3(line[lane] * factor[lane], least_normal) / factor[lane];
        }
    }
}

VEA_ON_EVERY_PATH(round_subtile, round_body,
                  (vea_subtile_line * weights, int32_t keys, const double *factor,
                   const vea_p_rounding *rounding, double least_normal),
                  (weights, keys, factor, rounding, least_normal))

void vea_round_weights(vea_iterator *iterator, const vea_p_rounding *rounding, bool any_exponent) {
    for (vea_iterator_subtile *subtile = iterator->subtiles;
         subtile < iterator->subtiles + iterator->subtile_count; subtile++) {
        vea_subtile_line factor;
        for (int32_t lane = 0; lane < VEA_SUBTILE_ROWS; lane++)
            factor[lane] = p_factor(subtile, lane, rounding);
        round_subtile(subtile->scores, iterator->keys, factor, rounding, any_exponent ? 0 : 0x1p-6);
    }
}
