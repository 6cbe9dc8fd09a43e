/* The guard's last resort: attention on the caller's own Q, K and V, with sums in FP32 (docs/guard.md). Each
 * tile is weighed by its own largest logit, and then merged into the row's totals. */
#include <math.h>

#include "cpu/paths.h"
#include "cpu/tasks.h"
#include "model/full_products.h"
#include "model/hopper_rules.h"
#include "model/vector/workspace.h"
#include "tensor/scalar.h"

enum { BLOCK_ROWS = VEA_HOPPER_BLOCK_ROWS, TILE_KEYS = VEA_HOPPER_TILE_KEYS, LANES = 4 };

static const float first_m = -0x1p123F; /* under any logit that a bias can make */

/* From one key's scores, sets its logits in octaves. */
VEA_ALWAYS_INLINE void find_logits(vea_q_tile *q_tile, int32_t key, vea_span rows, float *restrict logits) {
    const vea_launch *launch = q_tile->launch;
    const float cap = (float)launch->mask.softcap * VEA_HOPPER_CODES_PER_NAT;
    for (int32_t row = rows.from; row < rows.to; row++) {
        if (!vea_q_tile_is_visible(q_tile, row, key)) {
            logits[row] = q_tile->qk[key][row] = -INFINITY;
            continue;
        }
        logits[row] = q_tile->qk[key][row] * launch->log2_scale;
        if (cap > 0 || vea_q_tile_kind(q_tile, row) == VEA_TILE_BIASED) {
            const float codes = logits[row] * VEA_HOPPER_CODES_PER_OCTAVE;
            logits[row] =
                vea_hopper_biased(cap > 0 ? vea_hopper_capped(codes, cap) : codes, q_tile->bias[key][row]) /
                VEA_HOPPER_CODES_PER_OCTAVE;
        }
    }
}

/* A NaN that has no weight is left behind. */
VEA_ALWAYS_INLINE float merged(float total, float kept, float next, float weight) {
    const float rescaled = kept == 0 ? 0 : total * kept;
    return weight == 0 ? rescaled : fmaf(next, weight, rescaled);
}

/* Turns a row's logits into weights, adds them to its denominator in the order of a quad's lanes, and gives
 * the tile's own weight. */
VEA_ALWAYS_INLINE float weigh(vea_q_tile *q_tile, int32_t row, vea_line *weights) {
    float own_m = first_m, sums[LANES] = {0};
    for (int32_t key = 0; key < TILE_KEYS; key++)
        own_m = vea_higher(own_m, weights[key][row]);
    const float m = vea_higher(q_tile->m[row], own_m), weight = vea_ex2(own_m - m);
    q_tile->rescale[row] = vea_ex2(q_tile->m[row] - m);
    q_tile->m[row] = m;
    for (int32_t key = 0; key < TILE_KEYS; key++)
        weights[key][row] = vea_ex2(weights[key][row] - own_m);
    for (int32_t key = 0; key < TILE_KEYS; key += 2)
        sums[key / 2 % LANES] += weights[key][row] + weights[key + 1][row];
    for (int32_t key = 0; key < TILE_KEYS && q_tile->launch->capture.p; key++)
        q_tile->p[key][row] = vea_f32_to_e4m3(weights[key][row] * weight);
    q_tile->d[0][row] =
        merged(q_tile->d[0][row], q_tile->rescale[row], (sums[0] + sums[1]) + (sums[2] + sums[3]), weight);
    return weight;
}

VEA_ALWAYS_INLINE void step_blocks(vea_q_tile *q_tile, vea_workspace *workspace) {
    for (int32_t first = 0; first < q_tile->rows; first += BLOCK_ROWS) {
        const vea_span rows = {first, vea_min(first + BLOCK_ROWS, q_tile->rows)};
        if (vea_q_tile_kind(q_tile, first) == VEA_TILE_SKIPPED)
            continue;
        vea_line weight;
        vea_full_scores(q_tile, rows);
        for (int32_t key = 0; key < TILE_KEYS; key++)
            find_logits(q_tile, key, rows, workspace->logits[key]);
        for (int32_t row = rows.from; row < rows.to; row++)
            weight[row] = weigh(q_tile, row, workspace->logits);
        vea_full_values(q_tile, rows, workspace->logits);
        for (int32_t channel = 0; channel < q_tile->launch->v_dim; channel++) {
            float *restrict ro = q_tile->ro[channel], *restrict pv = q_tile->pv[channel];
#pragma omp simd
            for (int32_t row = rows.from; row < rows.to; row++) {
                ro[row] = merged(ro[row], q_tile->rescale[row], pv[row], weight[row]);
                pv[row] *= weight[row];
            }
        }
    }
}

VEA_ON_EVERY_PATH(step, step_blocks, (vea_q_tile * q_tile, vea_workspace *workspace), (q_tile, workspace))

static void start_row(vea_q_tile *q_tile, int32_t row) {
    q_tile->m[row] = first_m;
    q_tile->d[0][row] = 0;
}

const vea_arithmetic vea_full_arithmetic = {
    .block_rows = BLOCK_ROWS,
    .tile_keys = TILE_KEYS,
    .d_parts = 1,
    .pv_dtype = VEA_F32,
    .reads_floats = true,
    .start_row = start_row,
    .steps = VEA_BY_PATH(step, step, step),
};
