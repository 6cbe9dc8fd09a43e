/* model/mma_sync.c's step, on vectors of rows. */
#ifndef VEA_MODEL_VECTOR_MMA_SYNC_STEP_H
#define VEA_MODEL_VECTOR_MMA_SYNC_STEP_H

#include "model/mma_sync.h"
#include "model/vector/ex2.h"
#include "model/vector/mma.h"
#include "model/vector/scores.h"
#include "tensor/scalar.h"

/* Turns a vector of rows' integer scores into `qk`, and sets their m. Gives the factor to log2 units. */
VECTOR_INLINE floats mma_sync_maximum(vea_q_tile *q_tile, int32_t row) {
    const floats dequantize = load_floats(&q_tile->q_scale[row]) * q_tile->k_scale[0], one = all_floats(1);
    const floats score_unit = vea_mma_sync_dequantizes(q_tile) ? dequantize : one;
    const floats to_log2 = q_tile->launch->log2_scale * (vea_mma_sync_dequantizes(q_tile) ? one : dequantize);

    floats top = all_floats(VEA_MMA_SYNC_FLOOR);
    for (int32_t key = 0; key < VEA_MMA_SYNC_TILE_KEYS; key++) {
        const floats score =
            choose_floats(visible_lanes(q_tile, row, key), load_floats(&q_tile->qk[key][row]) * score_unit,
                          all_floats(-INFINITY));
        store_floats(&q_tile->qk[key][row], score);
        top = max_floats(score, top);
    }
    const floats old_m = load_floats(&q_tile->m[row]);
    const floats m = max_floats(fma_floats(top, to_log2, all_floats(-VEA_MMA_SYNC_HEADROOM)), old_m);
    store_floats(&q_tile->m[row], choose_floats(load_ints(&q_tile->has_key[row]), m, old_m));
    return to_log2;
}

VECTOR_TARGET static void mma_sync_exponentiate(vea_q_tile *q_tile, vea_workspace *workspace, int32_t row) {
    floats to_log2[2], m[2], x[2];
    UNROLLED
    for (int32_t i = 0; i < 2; i++) {
        const floats old_m = load_floats(&q_tile->m[row + i * LANES]);
        to_log2[i] = mma_sync_maximum(q_tile, row + i * LANES);
        m[i] = load_floats(&q_tile->m[row + i * LANES]);
        x[i] = old_m - m[i];
    }
    ex2_pair(workspace, x);
    memcpy(&q_tile->rescale[row], x, sizeof x);

    for (int32_t key = 0; key < VEA_MMA_SYNC_TILE_KEYS; key++) {
        UNROLLED
        for (int32_t i = 0; i < 2; i++)
            x[i] = fma_floats(load_floats(&q_tile->qk[key][row + i * LANES]), to_log2[i], -m[i]);
        ex2_pair(workspace, x);
        UNROLLED
        for (int32_t i = 0; i < 2; i++)
            store_ints(&workspace->weights[key][row + i * LANES],
                       (ints)x[i] & visible_lanes(q_tile, row + i * LANES, key));
    }
}

VECTOR_TARGET static void mma_sync_denominator(vea_q_tile *q_tile, vea_workspace *workspace, int32_t row) {
    float(*weights)[VEA_Q_TILE_ROWS] = workspace->weights;
    for (int32_t part = 0; part < VEA_MMA_SYNC_D_PARTS; part++) {
        floats d = load_floats(&q_tile->d[part][row]);
        for (int32_t key = 2 * part; key < VEA_MMA_SYNC_TILE_KEYS; key += 16) {
            const floats sum = ((load_floats(&weights[key][row]) + load_floats(&weights[key + 1][row])) +
                                load_floats(&weights[key + 8][row])) +
                               load_floats(&weights[key + 9][row]);
            d = key < 16 ? fma_floats(d, load_floats(&q_tile->rescale[row]), sum) : d + sum;
        }
        store_floats(&q_tile->d[part][row], d);
    }
}

VECTOR_TARGET void VECTOR_NAME(vea_mma_sync_step)(vea_q_tile *q_tile, vea_workspace *workspace) {
    const int32_t rows = live_rows(q_tile);
    if (q_tile->is_new)
        arrange_ex2(workspace);
    compute_scores(q_tile, workspace);
    for (int32_t row = 0; row < rows; row += PAIR_ROWS)
        mma_sync_exponentiate(q_tile, workspace, row);
    for (int32_t row = 0; row < rows; row += LANES)
        mma_sync_denominator(q_tile, workspace, row);
    for (int32_t key = 0; key < VEA_MMA_SYNC_TILE_KEYS; key++) {
#pragma omp simd
        for (int32_t row = 0; row < rows; row++)
            q_tile->p[key][row] = vea_f32_to_e4m3(workspace->weights[key][row]);
    }
    WITH_ROUNDING(_MM_ROUND_TOWARD_ZERO, mma_chain(q_tile, workspace));
    for (int32_t channel = 0; channel < q_tile->launch->v_dim; channel++)
        rescale_and_add(q_tile, q_tile->rescale, q_tile->ro[channel], q_tile->pv[channel]);
}

#endif
