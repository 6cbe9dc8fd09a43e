/* The guard's last resort: attention in FP32 on the caller's own Q, K and V (docs/guard.md). */
#include <math.h>

#include "cpu/paths.h"
#include "cpu/tasks.h"
#include "model/hopper_rules.h"
#include "model/vector/workspace.h"
#include "tensor/scalar.h"

enum { BLOCK_ROWS = VEA_HOPPER_BLOCK_ROWS, TILE_KEYS = VEA_HOPPER_TILE_KEYS, LANES = 32 };

typedef float key_line[VEA_Q_TILE_ROWS];

/* Sets one key's qk, and its logits in octaves. */
VEA_ALWAYS_INLINE void score(vea_q_tile *q_tile, int32_t key, vea_span rows, float *restrict logits) {
    const vea_launch *launch = q_tile->launch;
    const float slope = launch->log2_scale * VEA_HOPPER_CODES_PER_OCTAVE;
    const float cap = (float)launch->mask.softcap * VEA_HOPPER_CODES_PER_NAT;
    key_line sums = {0};
    for (int32_t channel = 0; key < q_tile->real_keys && channel < launch->head_dim; channel++) {
#pragma omp simd
        for (int32_t row = rows.from; row < rows.to; row++)
            sums[row] = fmaf(q_tile->wide_q[channel][row], q_tile->wide_k[key][channel], sums[row]);
    }
    for (int32_t row = rows.from; row < rows.to; row++) {
        const bool is_visible = vea_q_tile_is_visible(q_tile, row, key);
        float x = cap > 0 ? vea_hopper_capped(sums[row] * slope, cap) : sums[row] * slope;
        x = launch->mask.bias.data ? vea_hopper_biased(x, q_tile->bias[key][row]) : x;
        q_tile->qk[key][row] = is_visible ? sums[row] : -INFINITY;
        logits[row] = is_visible ? x / VEA_HOPPER_CODES_PER_OCTAVE : -INFINITY;
    }
}

/* Turns a row's logits into weights, and adds them to its denominator in the order of a warp's lanes. */
VEA_ALWAYS_INLINE void weigh(vea_q_tile *q_tile, int32_t row, key_line *weights) {
    float m = q_tile->m[row], sums[LANES] = {0};
    for (int32_t key = 0; key < TILE_KEYS; key++)
        m = vea_higher(m, weights[key][row]);
    q_tile->rescale[row] = vea_ex2(q_tile->m[row] - m);
    q_tile->m[row] = m;
    for (int32_t key = 0; key < TILE_KEYS; key++) {
        weights[key][row] = vea_ex2(weights[key][row] - m);
        q_tile->p[key][row] = vea_f32_to_e4m3(weights[key][row]);
        sums[key % LANES] += weights[key][row];
    }
    for (int64_t count = LANES / 2; count > 0; count /= 2)
        for (int64_t i = 0; i < count; i++)
            sums[i] = sums[2 * i] + sums[2 * i + 1];
    q_tile->d[0][row] = fmaf(q_tile->d[0][row], q_tile->rescale[row], sums[0]);
}

VEA_ALWAYS_INLINE void add_values(vea_q_tile *q_tile, int32_t channel, vea_span rows, key_line *weights) {
    key_line sums = {0};
    for (int32_t key = 0; key < TILE_KEYS; key++) {
        const float value = key < q_tile->real_keys ? q_tile->wide_v[key][channel] : 0;
        const float unweighted = isfinite(value) ? value : 0; /* a hidden NaN must not reach a row */
#pragma omp simd
        for (int32_t row = rows.from; row < rows.to; row++)
            sums[row] = fmaf(weights[key][row], weights[key][row] == 0 ? unweighted : value, sums[row]);
    }
    for (int32_t row = rows.from; row < rows.to; row++) {
        q_tile->pv[channel][row] = sums[row];
        q_tile->ro[channel][row] = fmaf(q_tile->ro[channel][row], q_tile->rescale[row], sums[row]);
    }
}

VEA_ALWAYS_INLINE void step_blocks(vea_q_tile *q_tile, vea_workspace *workspace) {
    for (int32_t first = 0; first < q_tile->rows; first += BLOCK_ROWS) {
        const vea_span rows = {first, vea_smaller(first + BLOCK_ROWS, q_tile->rows)};
        if (vea_q_tile_kind(q_tile, first) == VEA_TILE_SKIPPED)
            continue;
        for (int32_t key = 0; key < TILE_KEYS; key++)
            score(q_tile, key, rows, workspace->logits[key]);
        for (int32_t row = rows.from; row < rows.to; row++)
            weigh(q_tile, row, workspace->logits);
        for (int32_t channel = 0; channel < q_tile->launch->v_dim; channel++)
            add_values(q_tile, channel, rows, workspace->logits);
    }
}

VEA_ON_EVERY_PATH(step, step_blocks, (vea_q_tile * q_tile, vea_workspace *workspace), (q_tile, workspace))

static void start_row(vea_q_tile *q_tile, int32_t row) {
    q_tile->m[row] = -0x1p123F; /* under any logit that a bias can make */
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
