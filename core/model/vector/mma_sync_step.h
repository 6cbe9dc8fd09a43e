/* model/mma_sync.c's step, on vectors of rows. */
#ifndef VEA_MODEL_VECTOR_MMA_SYNC_STEP_H
#define VEA_MODEL_VECTOR_MMA_SYNC_STEP_H

#include "model/mma_sync.h"
#include "model/vector/ex2.h"
#include "model/vector/mma.h"
#include "model/vector/scores.h"
#include "tensor/scalar.h"

/* Turns a vector of rows' integer scores into `qk`, and sets their m. Gives the factor to log2 units. */
VECTOR_INLINE floats mma_sync_maximum(vea_strip *strip, int32_t row) {
    const floats dequantize = load_floats(&strip->q_scale[row]) * strip->k_scale[0], one = all_floats(1);
    const floats score_unit = vea_mma_sync_dequantizes(strip) ? dequantize : one;
    const floats to_log2 = strip->launch->log2_scale * (vea_mma_sync_dequantizes(strip) ? one : dequantize);

    floats top = all_floats(VEA_MMA_SYNC_FLOOR);
    for (int32_t key = 0; key < VEA_MMA_SYNC_TILE_KEYS; key++) {
        const floats score =
            choose_floats(visible_lanes(strip, row, key), load_floats(&strip->qk[key][row]) * score_unit,
                          all_floats(-INFINITY));
        store_floats(&strip->qk[key][row], score);
        top = max_floats(score, top);
    }
    const floats old_m = load_floats(&strip->m[row]);
    const floats m = max_floats(fma_floats(top, to_log2, all_floats(-VEA_MMA_SYNC_HEADROOM)), old_m);
    store_floats(&strip->m[row], choose_floats(load_ints(&strip->has_key[row]), m, old_m));
    return to_log2;
}

VECTOR_TARGET static void mma_sync_exponentiate(vea_strip *strip, vea_workspace *workspace, int32_t row) {
    floats to_log2[2], m[2], x[2];
    UNROLLED
    for (int32_t i = 0; i < 2; i++) {
        const floats old_m = load_floats(&strip->m[row + i * LANES]);
        to_log2[i] = mma_sync_maximum(strip, row + i * LANES);
        m[i] = load_floats(&strip->m[row + i * LANES]);
        x[i] = old_m - m[i];
    }
    ex2_pair(workspace, x);
    memcpy(&strip->rescale[row], x, sizeof x);

    for (int32_t key = 0; key < VEA_MMA_SYNC_TILE_KEYS; key++) {
        UNROLLED
        for (int32_t i = 0; i < 2; i++)
            x[i] = fma_floats(load_floats(&strip->qk[key][row + i * LANES]), to_log2[i], -m[i]);
        ex2_pair(workspace, x);
        UNROLLED
        for (int32_t i = 0; i < 2; i++)
            store_ints(&workspace->weights[key][row + i * LANES],
                       (ints)x[i] & visible_lanes(strip, row + i * LANES, key));
    }
}

VECTOR_TARGET static void mma_sync_denominator(vea_strip *strip, vea_workspace *workspace, int32_t row) {
    float(*weights)[VEA_STRIP_ROWS] = workspace->weights;
    for (int32_t part = 0; part < VEA_MMA_SYNC_D_PARTS; part++) {
        floats d = load_floats(&strip->d[part][row]);
        for (int32_t key = 2 * part; key < VEA_MMA_SYNC_TILE_KEYS; key += 16) {
            const floats sum = ((load_floats(&weights[key][row]) + load_floats(&weights[key + 1][row])) +
                                load_floats(&weights[key + 8][row])) +
                               load_floats(&weights[key + 9][row]);
            d = key < 16 ? fma_floats(d, load_floats(&strip->rescale[row]), sum) : d + sum;
        }
        store_floats(&strip->d[part][row], d);
    }
}

VECTOR_TARGET void VECTOR_NAME(vea_mma_sync_step)(vea_strip *strip, vea_workspace *workspace) {
    const int32_t rows = live_rows(strip);
    if (strip->is_new)
        arrange_ex2(workspace);
    compute_scores(strip, workspace);
    for (int32_t row = 0; row < rows; row += PAIR_ROWS)
        mma_sync_exponentiate(strip, workspace, row);
    for (int32_t row = 0; row < rows; row += LANES)
        mma_sync_denominator(strip, workspace, row);
    for (int32_t key = 0; key < VEA_MMA_SYNC_TILE_KEYS; key++) {
#pragma omp simd
        for (int32_t row = 0; row < rows; row++)
            strip->p[key][row] = vea_f32_to_e4m3(workspace->weights[key][row]);
    }
    WITH_ROUNDING(_MM_ROUND_TOWARD_ZERO, mma_chain(strip, workspace));
    for (int32_t channel = 0; channel < strip->launch->v_dim; channel++)
        rescale_and_add(strip, strip->rescale, strip->ro[channel], strip->pv[channel]);
}

#endif
