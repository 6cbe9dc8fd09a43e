/* The arithmetic of `reference` and `pipelined`, one row and one tile at a time (docs/numerics.md). */
#include "model/mma_sync.h"

#include <math.h>

#include "cpu/paths.h"
#include "model/hardware.h"
#include "model/instructions.ffi.h"
#include "tensor/scalar.h"

enum { TILE_KEYS = VEA_MMA_SYNC_TILE_KEYS };

/* Sets qk, m and rescale, and gives the probabilities before they are rounded. */
static void exponentiate(vea_strip *strip, int32_t row, float *weights) {
    const float dequantize = strip->q_scale[row] * strip->k_scale[0];
    const float score_unit = vea_mma_sync_dequantizes(strip) ? dequantize : 1;
    const float to_log2 = strip->launch->log2_scale * (vea_mma_sync_dequantizes(strip) ? 1 : dequantize);

    float top = VEA_MMA_SYNC_FLOOR;
    for (int32_t key = 0; key < TILE_KEYS; key++) {
        strip->qk[key][row] = vea_strip_is_visible(strip, row, key)
                                  ? (float)vea_strip_score(strip, row, key) * score_unit
                                  : -INFINITY;
        top = fmaxf(top, strip->qk[key][row]);
    }

    const float old_m = strip->m[row];
    if (strip->has_key[row])
        strip->m[row] = fmaxf(old_m, fmaf(top, to_log2, -VEA_MMA_SYNC_HEADROOM));
    strip->rescale[row] = vea_ex2(old_m - strip->m[row]);
    for (int32_t key = 0; key < TILE_KEYS; key++)
        weights[key] = vea_strip_is_visible(strip, row, key)
                           ? vea_ex2(fmaf(strip->qk[key][row], to_log2, -strip->m[row]))
                           : 0;
}

/* Four threads share a row, and each sums the keys that it holds. */
static void add_to_denominator(vea_strip *strip, int32_t row, const float *weights) {
    for (int32_t part = 0; part < VEA_MMA_SYNC_D_PARTS; part++) {
        float d = strip->d[part][row];
        for (int32_t key = 2 * part; key < TILE_KEYS; key += 16) {
            const float sum = ((weights[key] + weights[key + 1]) + weights[key + 8]) + weights[key + 9];
            d = key < 16 ? fmaf(d, strip->rescale[row], sum) : d + sum;
        }
        strip->d[part][row] = d;
    }
}

static void add_to_output(vea_strip *strip, int32_t row, const float *weights) {
    uint8_t packed_p[TILE_KEYS];
    for (int32_t key = 0; key < TILE_KEYS; key++) {
        strip->p[key][row] = vea_f32_to_e4m3(weights[key]);
        packed_p[vea_packed_position(key)] = strip->p[key][row];
    }
    for (int32_t channel = 0; channel < strip->launch->v_dim; channel++) {
        uint16_t sum = 0;
        for (int32_t first = 0; first < TILE_KEYS; first += VEA_STEP_KEYS)
            sum = vea_mma_f16(packed_p + first, strip->v[channel] + first, sum);
        strip->pv[channel][row] = vea_f16_to_f32(sum);
        strip->ro[channel][row] = fmaf(strip->ro[channel][row], strip->rescale[row], strip->pv[channel][row]);
    }
}

static void step(vea_strip *strip, vea_workspace *workspace) {
    (void)workspace;
    float weights[TILE_KEYS];
    for (int32_t row = 0; row < strip->rows; row++) {
        exponentiate(strip, row, weights);
        add_to_denominator(strip, row, weights);
        add_to_output(strip, row, weights);
    }
}

static void start_row(vea_strip *strip, int32_t row) {
    strip->m[row] = VEA_MMA_SYNC_FLOOR;
    for (int32_t part = 0; part < VEA_MMA_SYNC_D_PARTS; part++)
        strip->d[part][row] = 1;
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
