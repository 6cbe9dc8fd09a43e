/* The arithmetic of `hopper` and `hopper_qk16`, one row and one tile at a time (docs/numerics.md).
 *
 * Let L = scale * log2(e), with both factors rounded to FP32 first. Key j has the slope c[j] = (q_scale *
 * 8L) * k_scale[j], which is its logit in codes for each unit of score. A row starts with b = low = 2^126,
 * ro = 0 and d = q_scale * 0. Each tile that its block sees then gives these, in order:
 *
 *   qk       S, the exact integer dot product, or a chain of 16-bit wgmma steps; -inf at a hidden key
 *   b        f is the least fma(-S[j], c[j], 126) over the visible keys, rounded toward -inf.
 *            Then b = min(f, low + 256), and after that low = min(low, f). min passes over a NaN.
 *   m        fma(b, -1/8, 6.942645)
 *   rescale  ex2((b - the previous b) / 8)
 *   p        the code fma(S[j], c[j], b), rounded to even; 0 if that is negative, NaN or hidden
 *   pv       four wgmma steps of 32 keys, in FP32 from 0, times v_tile_scale
 *   d        fma(d, rescale, the same four steps on a channel of ones)
 *   ro       fma(ro, rescale, pv)
 *
 * Rounding f down keeps every code under 127, which is NaN. ro counts in the latest tile's v_tile_scale,
 * taken as at least 2^-40 of the largest before it.
 *
 * With splits, the visible tiles are cut into equal parts, which each start from nothing. They are merged
 * in order, with the weights ex2(m - the larger m). A V past about 1e21 can overflow there, which the
 * guard catches. A sink is merged last, as a part with no value. */
#include <math.h>
#include <string.h>

#include "cpu/paths.h"
#include "model/hardware.h"
#include "model/hopper_floats.h"
#include "model/hopper_rules.h"
#include "model/wide_scores.h"

enum { TILE_KEYS = VEA_HOPPER_TILE_KEYS };

/* From the integer scores in qk, sets qk, m, rescale and p. */
static void weigh_integers(vea_q_tile *q_tile, int32_t row) {
    const float row_slope = vea_hopper_row_slope(q_tile, row);
    float fitting = NAN; /* fminf passes over it */
    for (int32_t key = 0; key < TILE_KEYS; key++) {
        if (vea_q_tile_is_visible(q_tile, row, key))
            fitting = fminf(fitting,
                            vea_hopper_fitting_bias(q_tile->qk[key][row], row_slope * q_tile->k_scale[key]));
        else
            q_tile->qk[key][row] = -INFINITY;
    }
    const float bias = fminf(fitting, q_tile->carried[VEA_HOPPER_LOWEST_BIAS][row] + VEA_HOPPER_DEEPEST_TILE);
    vea_hopper_follow(q_tile, row, fitting, bias);
    for (int32_t key = 0; key < TILE_KEYS; key++) {
        const float code = fmaf(q_tile->qk[key][row], row_slope * q_tile->k_scale[key], bias);
        q_tile->p[key][row] =
            vea_q_tile_is_visible(q_tile, row, key) ? (uint8_t)fminf(fmaxf(rintf(code), 0), UINT8_MAX) : 0;
    }
}

static float tile_product(const uint8_t *packed_p, const uint8_t *values) {
    float sum = 0;
    for (int32_t first = 0; first < TILE_KEYS; first += VEA_STEP_KEYS)
        sum = vea_wgmma_f32(packed_p + first, values + first, sum);
    return sum;
}

static void add_to_totals(vea_q_tile *q_tile, int32_t row) {
    uint8_t packed_p[TILE_KEYS], ones[TILE_KEYS];
    for (int32_t key = 0; key < TILE_KEYS; key++)
        packed_p[vea_packed_position(key)] = q_tile->p[key][row];
    memset(ones, VEA_E4M3_ONE, sizeof ones);
    q_tile->d[0][row] = fmaf(q_tile->d[0][row], q_tile->rescale[row], tile_product(packed_p, ones));
    for (int32_t channel = 0; channel < q_tile->launch->v_dim + q_tile->probes; channel++)
        q_tile->pv[channel][row] = tile_product(packed_p, q_tile->v[channel]);
    for (int32_t channel = 0; channel < q_tile->launch->v_dim; channel++) {
        q_tile->ro[channel][row] =
            fmaf(q_tile->ro[channel][row], q_tile->rescale[row] * q_tile->v_unit_change[row],
                 q_tile->pv[channel][row]);
    }
}

static void step(vea_q_tile *q_tile, vea_workspace *workspace) {
    const bool wide = vea_has_wide_qk(q_tile->launch);
    for (int32_t row = 0; row < q_tile->rows; row++) {
        if (vea_q_tile_kind(q_tile, row) == VEA_TILE_SKIPPED)
            continue;
        for (int32_t key = 0; key < q_tile->real_keys; key++)
            q_tile->qk[key][row] =
                wide ? vea_wide_score(q_tile, row, key) : (float)vea_q_tile_score(q_tile, row, key);
        if (vea_hopper_weighs_floats(q_tile, row))
            vea_hopper_weigh_floats(q_tile, workspace, row, row + 1);
        else
            weigh_integers(q_tile, row);
        add_to_totals(q_tile, row);
    }
}

static void start_row(vea_q_tile *q_tile, int32_t row) {
    q_tile->carried[VEA_HOPPER_BIAS][row] = q_tile->carried[VEA_HOPPER_LOWEST_BIAS][row] =
        VEA_HOPPER_NO_KEY_YET;
    q_tile->m[row] = vea_hopper_m(VEA_HOPPER_NO_KEY_YET);
    q_tile->d[0][row] = q_tile->q_scale[row] * 0; /* a NaN scale must reach lse, and P cannot carry it */
}

const vea_arithmetic vea_hopper_arithmetic = {
    .block_rows = VEA_HOPPER_BLOCK_ROWS,
    .tile_keys = TILE_KEYS,
    .d_parts = 1,
    .pv_dtype = VEA_F32,
    .start_row = start_row,
    .steps = VEA_BY_PATH(step, vea_hopper_step_avx2, vea_hopper_step_avx512),
};
