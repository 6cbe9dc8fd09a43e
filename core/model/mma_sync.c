/* The arithmetic of `reference` and `pipelined`, one row and one tile at a time (docs/numerics.md).
 *
 * A block visits the T tiles up to the last that any of its 128 rows could see, whether or not that row
 * exists. Let L = scale * log2(e), with both factors rounded to FP32 first, and u = q_scale * k_scale. A
 * row starts with m = -5e6, ro = 0, and four partial denominators d of 1. Each tile t then gives these:
 *
 *   qk       the exact integer dot product S, with c = L * u; from t = T - 2 on, S * u with c = L
 *   m        max(the previous m, fma(top, c, -8.807)), where top is the largest qk but at least -5e6.
 *            If every key is hidden, m stays.
 *   rescale  ex2(the previous m - m)
 *   d        with e[j] = ex2(fma(qk[j], c, -m)) and s(j) = ((e[j] + e[j+1]) + e[j+8]) + e[j+9],
 *            part l becomes ((fma(d[l], rescale, s(2l)) + s(2l+16)) + s(2l+32)) + s(2l+48)
 *   p        e4m3(e). The 8.807 puts the largest e just under 448.
 *   pv       in FP16, mma(keys 32 to 63, mma(keys 0 to 31, 0))
 *   ro       fma(ro, rescale, pv)
 *
 * At a hidden key, qk is -inf and e is 0. The denominator is (d[0] + d[1]) + (d[2] + d[3]). */
#include "model/mma_sync.h"

#include <math.h>

#include "cpu/paths.h"
#include "model/hardware.h"
#include "model/instructions.ffi.h"
#include "tensor/scalar.h"

enum { TILE_KEYS = VEA_MMA_SYNC_TILE_KEYS };

/* Sets qk, m and rescale, and gives the probabilities before they are rounded. */
static void exponentiate(vea_q_tile *q_tile, int32_t row, float *weights) {
    const float dequantize = q_tile->q_scale[row] * q_tile->k_scale[0];
    const float score_unit = vea_mma_sync_dequantizes(q_tile) ? dequantize : 1;
    const float to_log2 = q_tile->launch->log2_scale * (vea_mma_sync_dequantizes(q_tile) ? 1 : dequantize);

    float top = VEA_MMA_SYNC_FLOOR;
    for (int32_t key = 0; key < TILE_KEYS; key++) {
        q_tile->qk[key][row] = vea_q_tile_is_visible(q_tile, row, key)
                                   ? (float)vea_q_tile_score(q_tile, row, key) * score_unit
                                   : -INFINITY;
        top = fmaxf(top, q_tile->qk[key][row]);
    }

    const float old_m = q_tile->m[row];
    if (q_tile->has_key[row])
        q_tile->m[row] = fmaxf(old_m, fmaf(top, to_log2, -VEA_MMA_SYNC_HEADROOM));
    q_tile->rescale[row] = vea_ex2(old_m - q_tile->m[row]);
    for (int32_t key = 0; key < TILE_KEYS; key++)
        weights[key] = vea_q_tile_is_visible(q_tile, row, key)
                           ? vea_ex2(fmaf(q_tile->qk[key][row], to_log2, -q_tile->m[row]))
                           : 0;
}

/* Four threads share a row, and each sums the keys that it holds. */
static void add_to_denominator(vea_q_tile *q_tile, int32_t row, const float *weights) {
    for (int32_t part = 0; part < VEA_MMA_SYNC_D_PARTS; part++) {
        float d = q_tile->d[part][row];
        for (int32_t key = 2 * part; key < TILE_KEYS; key += 16) {
            const float sum = ((weights[key] + weights[key + 1]) + weights[key + 8]) + weights[key + 9];
            d = key < 16 ? fmaf(d, q_tile->rescale[row], sum) : d + sum;
        }
        q_tile->d[part][row] = d;
    }
}

static void add_to_output(vea_q_tile *q_tile, int32_t row, const float *weights) {
    uint8_t packed_p[TILE_KEYS];
    for (int32_t key = 0; key < TILE_KEYS; key++) {
        q_tile->p[key][row] = vea_f32_to_e4m3(weights[key]);
        packed_p[vea_packed_position(key)] = q_tile->p[key][row];
    }
    for (int32_t channel = 0; channel < q_tile->launch->v_dim; channel++) {
        uint16_t sum = 0;
        for (int32_t first = 0; first < TILE_KEYS; first += VEA_STEP_KEYS)
            sum = vea_mma_f16(packed_p + first, q_tile->v[channel] + first, sum);
        q_tile->pv[channel][row] = vea_f16_to_f32(sum);
        q_tile->ro[channel][row] =
            fmaf(q_tile->ro[channel][row], q_tile->rescale[row], q_tile->pv[channel][row]);
    }
}

static void step(vea_q_tile *q_tile, vea_workspace *workspace) {
    (void)workspace;
    float weights[TILE_KEYS];
    for (int32_t row = 0; row < q_tile->rows; row++) {
        exponentiate(q_tile, row, weights);
        add_to_denominator(q_tile, row, weights);
        add_to_output(q_tile, row, weights);
    }
}

static void start_row(vea_q_tile *q_tile, int32_t row) {
    q_tile->m[row] = VEA_MMA_SYNC_FLOOR;
    for (int32_t part = 0; part < VEA_MMA_SYNC_D_PARTS; part++)
        q_tile->d[part][row] = 1;
}

const vea_arithmetic vea_mma_sync_arithmetic = {
    .block_rows = VEA_MMA_SYNC_BLOCK_ROWS,
    .tile_keys = TILE_KEYS,
    .d_parts = VEA_MMA_SYNC_D_PARTS,
    .pv_dtype = VEA_F16,
    .visits_for_absent_rows = true,
    .start_row = start_row,
    .steps = VEA_BY_PATH(step, vea_mma_sync_step_avx2, vea_mma_sync_step_avx512),
};
