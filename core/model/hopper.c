/* The arithmetic of `hopper` and `hopper_qk16`, one row and one tile at a time (docs/hopper.md). */
#include "model/hopper.h"

#include <math.h>
#include <string.h>

#include "cpu/paths.h"
#include "model/hardware.h"
#include "model/instructions.ffi.h"
#include "model/wide_scores.h"

enum { TILE_KEYS = VEA_HOPPER_TILE_KEYS };

float vea_hopper_fitting_bias(float score, float slope) {
    const double product = (double)score * slope; /* exact */
    const float nearest = fmaf(-score, slope, VEA_HOPPER_TOP_CODE);
    /* Of the two ways to ask whether it was rounded up, take the one whose subtraction is exact. */
    const bool too_large = fabs(product) < 0x1p40 ? product > (double)VEA_HOPPER_TOP_CODE - nearest
                                                  : product + nearest > VEA_HOPPER_TOP_CODE;
    return too_large && isfinite(product) ? nextafterf(nearest, -INFINITY) : nearest;
}

void vea_hopper_follow(vea_strip *strip, int32_t row, float fitting, float bias) {
    float *old = &strip->carried[VEA_HOPPER_BIAS][row],
          *lowest = &strip->carried[VEA_HOPPER_LOWEST_BIAS][row];
    strip->rescale[row] = vea_ex2((bias - *old) / VEA_HOPPER_CODES_PER_OCTAVE);
    strip->m[row] = fmaf(bias, -1 / VEA_HOPPER_CODES_PER_OCTAVE, VEA_HOPPER_M_AT_BIAS_0);
    *lowest = fminf(*lowest, fitting);
    *old = bias;
}

/* From the integer scores in qk, sets qk, m, rescale and p. */
static void weigh_integers(vea_strip *strip, int32_t row) {
    const float row_slope = strip->q_scale[row] * (strip->launch->log2_scale * VEA_HOPPER_CODES_PER_OCTAVE);
    float fitting = NAN; /* fminf passes over it */
    for (int32_t key = 0; key < TILE_KEYS; key++) {
        if (vea_strip_is_visible(strip, row, key))
            fitting =
                fminf(fitting, vea_hopper_fitting_bias(strip->qk[key][row], row_slope * strip->k_scale[key]));
        else
            strip->qk[key][row] = -INFINITY;
    }
    const float bias = fminf(fitting, strip->carried[VEA_HOPPER_LOWEST_BIAS][row] + VEA_HOPPER_DEEPEST_TILE);
    vea_hopper_follow(strip, row, fitting, bias);
    for (int32_t key = 0; key < TILE_KEYS; key++) {
        const float code = fmaf(strip->qk[key][row], row_slope * strip->k_scale[key], bias);
        strip->p[key][row] =
            vea_strip_is_visible(strip, row, key) ? (uint8_t)fminf(fmaxf(rintf(code), 0), UINT8_MAX) : 0;
    }
}

static float tile_product(const uint8_t *packed_p, const uint8_t *values) {
    float sum = 0;
    for (int32_t first = 0; first < TILE_KEYS; first += VEA_STEP_KEYS)
        sum = vea_wgmma_f32(packed_p + first, values + first, sum);
    return sum;
}

static void add_to_totals(vea_strip *strip, int32_t row) {
    uint8_t packed_p[TILE_KEYS], ones[TILE_KEYS];
    for (int32_t key = 0; key < TILE_KEYS; key++)
        packed_p[vea_packed_position(key)] = strip->p[key][row];
    memset(ones, VEA_E4M3_ONE, sizeof ones);
    strip->d[0][row] = fmaf(strip->d[0][row], strip->rescale[row], tile_product(packed_p, ones));
    for (int32_t channel = 0; channel < strip->launch->v_dim; channel++) {
        strip->pv[channel][row] = tile_product(packed_p, strip->v[channel]);
        strip->ro[channel][row] =
            fmaf(strip->ro[channel][row], strip->rescale[row] * strip->v_unit_change[row],
                 strip->pv[channel][row]);
    }
}

static void step(vea_strip *strip, vea_workspace *workspace) {
    const bool wide = vea_has_wide_qk(strip->launch);
    for (int32_t row = 0; row < strip->rows; row++) {
        if (vea_strip_kind(strip, row) == VEA_TILE_SKIPPED)
            continue;
        for (int32_t key = 0; key < strip->real_keys; key++)
            strip->qk[key][row] =
                wide ? vea_wide_score(strip, row, key) : (float)vea_strip_score(strip, row, key);
        if (vea_hopper_weighs_floats(strip, row))
            vea_hopper_weigh_floats(strip, workspace, row, row + 1);
        else
            weigh_integers(strip, row);
        add_to_totals(strip, row);
    }
}

static void start_row(vea_strip *strip, int32_t row) {
    strip->carried[VEA_HOPPER_BIAS][row] = strip->carried[VEA_HOPPER_LOWEST_BIAS][row] =
        VEA_HOPPER_NO_KEY_YET;
    strip->m[row] = fmaf(VEA_HOPPER_NO_KEY_YET, -1 / VEA_HOPPER_CODES_PER_OCTAVE, VEA_HOPPER_M_AT_BIAS_0);
    strip->d[0][row] = strip->q_scale[row] * 0; /* a NaN scale must reach lse, and P cannot carry it */
}

const vea_arithmetic vea_hopper_arithmetic = {
    .block_rows = VEA_HOPPER_BLOCK_ROWS,
    .tile_keys = TILE_KEYS,
    .d_parts = 1,
    .pv_dtype = VEA_F32,
    .start_row = start_row,
    .steps = VEA_BY_PATH(step, vea_hopper_step_avx2, vea_hopper_step_avx512),
};
