#include "recipe/arithmetic.h"

#include "exact/blocks.h"
#include "fail.h"
#include "recipe/formats.h"
#include "tensor/argument.h"

_Static_assert((int)VEA_RECIPE_TERMS == VEA_MAX_EXP_TERMS, "the kernels' copy of the limit");

enum { DEFAULT_TILE_KEYS = 128, DEFAULT_STEP = 32 };

static vea_status take_roundings(const vea_recipe *recipe, vea_arithmetic *arithmetic) {
    VEA_TRY(vea_rounder_of(recipe->q, VEA_ALONG_ROWS, "q", &arithmetic->q));
    VEA_TRY(vea_rounder_of(recipe->k, VEA_ALONG_ROWS, "k", &arithmetic->k));
    VEA_TRY(vea_rounder_of(recipe->p, VEA_ALONG_ROWS, "p", &arithmetic->p));
    VEA_TRY(vea_rounder_of(recipe->v, VEA_ALONG_COLUMNS, "v", &arithmetic->v));
    VEA_TRY(vea_rounder_of(recipe->accumulate, VEA_A_RESULT, "accumulate", &arithmetic->accumulator));
    return vea_rounder_of(recipe->output, VEA_A_RESULT, "output", &arithmetic->output);
}

static vea_status take_steps(const vea_recipe *recipe, vea_arithmetic *arithmetic) {
    const int32_t tile_keys = arithmetic->tile_keys, step = recipe->step, flush = recipe->flush;
    if (!recipe->accumulate && (step || flush))
        return vea_fail(VEA_INVALID, "step and flush need an accumulator's format");
    if (arithmetic->accumulator.scale != VEA_NO_SCALE)
        return vea_fail(VEA_INVALID, "accumulate takes a format with no scale, such as \"f16\" or \"e8m13\"");
    if (step < 0 || step > tile_keys)
        return vea_fail(VEA_INVALID, "accumulate: step must be from 1 to the tile's %d keys, not %d",
                        tile_keys, step);
    if (flush < VEA_NEVER_FLUSH || flush > VEA_MAX_AXIS)
        return vea_fail(VEA_INVALID, "accumulate: flush must be up to 2^30 keys, not %d", flush);
    arithmetic->step = step ? step : recipe->accumulate ? vea_smaller(DEFAULT_STEP, tile_keys) : tile_keys;
    arithmetic->flush = flush == VEA_NEVER_FLUSH ? 0 : flush ? flush : tile_keys;
    if (arithmetic->flush % arithmetic->step != 0 && arithmetic->flush % tile_keys != 0)
        return vea_fail(VEA_INVALID,
                        "accumulate: flush = %d must be a multiple of the step, %d, or of the tile, %d",
                        flush, arithmetic->step, tile_keys);
    return VEA_OK;
}

static vea_status take_exponential(const vea_recipe *recipe, vea_arithmetic *arithmetic) {
    const int32_t terms = recipe->exp_terms;
    if (terms < 0 || terms > VEA_MAX_EXP_TERMS || (terms && recipe->linear_exp))
        return vea_fail(VEA_INVALID, "exp must be exact, linear, or from 1 to %d coefficients",
                        VEA_MAX_EXP_TERMS);
    for (int32_t term = 0; term < terms; term++) {
        arithmetic->polynomial[term] = recipe->exp_polynomial[term];
        if (!isfinite(arithmetic->polynomial[term]) || !(arithmetic->polynomial[0] > 0))
            return vea_fail(VEA_INVALID, "exp: the coefficients must be finite, and the first, which is the "
                                         "value of 2^0, must be positive");
    }
    arithmetic->terms = terms;
    if (recipe->linear_exp) {
        /* An e4m3's bits taken for its logarithm, with the largest P at 448 = 1.75 * 2^8. */
        arithmetic->terms = 2;
        arithmetic->shift = 0.75;
        arithmetic->polynomial[0] = arithmetic->polynomial[1] = 1 / 1.75;
    }
    return VEA_OK;
}

vea_status vea_arithmetic_of(const vea_recipe *recipe, vea_arithmetic *arithmetic) {
    VEA_CHECK_GIVEN(recipe);
    const int32_t mean_rows = recipe->q_mean_rows;
    if (recipe->tile_keys < 0 || recipe->tile_keys > VEA_RECIPE_MAX_TILE_KEYS)
        return vea_fail(VEA_INVALID, "tile_keys must be from 1 to %d, not %d", VEA_RECIPE_MAX_TILE_KEYS,
                        recipe->tile_keys);
    if (mean_rows &&
        (!recipe->smooth_q || (uint32_t)mean_rows > VEA_MAX_AXIS || mean_rows % VEA_SUBTILE_ROWS))
        return vea_fail(VEA_INVALID,
                        "smooth_q must be true, or the rows that share a mean: a multiple of %d, not %d",
                        VEA_SUBTILE_ROWS, mean_rows);
    *arithmetic = (vea_arithmetic){.smooth_q = recipe->smooth_q,
                                   .smooth_k = recipe->smooth_k,
                                   .smooth_v = recipe->smooth_v,
                                   .balance = recipe->balance,
                                   .rotate = recipe->rotate,
                                   .q_mean_rows = mean_rows ? mean_rows : VEA_MAX_AXIS,
                                   .tile_keys = recipe->tile_keys ? recipe->tile_keys : DEFAULT_TILE_KEYS,
                                   .tile_maximum = recipe->tile_maximum,
                                   .rounded_denominator = recipe->rounded_denominator};
    VEA_TRY(take_roundings(recipe, arithmetic));
    VEA_TRY(take_steps(recipe, arithmetic));
    return take_exponential(recipe, arithmetic);
}

vea_status vea_recipe_check(const vea_recipe *recipe) {
    vea_arithmetic unused;
    return vea_arithmetic_of(recipe, &unused);
}
