/* model/hopper.c's step, on vectors of rows. */
#ifndef VEA_MODEL_VECTOR_HOPPER_STEP_H
#define VEA_MODEL_VECTOR_HOPPER_STEP_H

#include "cpu/tasks.h"
#include "model/hopper_floats.h"
#include "model/hopper_rules.h"
#include "model/vector/ex2.h"
#include "model/vector/scores.h"
#include "model/vector/wgmma.h"
#include "model/wide_scores.h"

/* A hidden key's slope is NaN, which every later minimum and maximum passes over. */
VECTOR_INLINE void hopper_mask(vea_q_tile *q_tile, vea_workspace *workspace, int32_t row) {
    const floats row_slope =
        load_floats(&q_tile->q_scale[row]) * (q_tile->launch->log2_scale * VEA_HOPPER_CODES_PER_OCTAVE);
    for (int32_t key = 0; key < VEA_HOPPER_TILE_KEYS; key++) {
        float *score = &q_tile->qk[key][row];
        const ints seen = visible_lanes(q_tile, row, key);
        store_floats(score, choose_floats(seen, load_floats(score), all_floats(-INFINITY)));
        store_floats(&workspace->slopes[key][row],
                     choose_floats(seen, row_slope * q_tile->k_scale[key], all_floats(NAN)));
    }
}

/* Call it rounding down. */
VECTOR_TARGET __attribute__((noinline)) static void hopper_fit(const vea_q_tile *q_tile,
                                                               vea_workspace *workspace, int32_t first_row) {
    floats fitting[2] = {all_floats(INFINITY), all_floats(INFINITY)};
    for (int32_t key = 0; key < VEA_HOPPER_TILE_KEYS; key++) {
        UNROLLED
        for (int32_t i = 0; i < 2; i++) {
            const int32_t row = first_row + i * LANES;
            const floats bias =
                fma_floats(-load_floats(&q_tile->qk[key][row]), load_floats(&workspace->slopes[key][row]),
                           all_floats(VEA_HOPPER_TOP_CODE));
            fitting[i] = min_floats(bias, fitting[i]);
        }
    }
    memcpy(&workspace->fitting_bias[first_row], fitting, sizeof fitting);
}

/* Sets the bias, m and p of a vector of rows, and gives the exponent of their rescale. */
VECTOR_INLINE floats hopper_encode(vea_q_tile *q_tile, const vea_workspace *workspace, int32_t row) {
    const floats fitting = load_floats(&workspace->fitting_bias[row]);
    const floats lowest = load_floats(&q_tile->carried[VEA_HOPPER_LOWEST_BIAS][row]),
                 old_bias = load_floats(&q_tile->carried[VEA_HOPPER_BIAS][row]);
    const floats bias = min_floats(fitting, lowest + VEA_HOPPER_DEEPEST_TILE);
    store_floats(&q_tile->m[row], fma_floats(bias, all_floats(-1 / VEA_HOPPER_CODES_PER_OCTAVE),
                                             all_floats(VEA_HOPPER_M_AT_BIAS_0)));
    store_floats(&q_tile->carried[VEA_HOPPER_LOWEST_BIAS][row], min_floats(fitting, lowest));
    store_floats(&q_tile->carried[VEA_HOPPER_BIAS][row], bias);

    /* The bias keeps a code under the top one, and adding 2^23 rounds it into the low bits. */
    for (int32_t key = 0; key < VEA_HOPPER_TILE_KEYS; key++) {
        const floats code =
            fma_floats(load_floats(&q_tile->qk[key][row]), load_floats(&workspace->slopes[key][row]), bias);
        store_ints_as_bytes(&q_tile->p[key][row], (ints)(max_floats(code, all_floats(0)) + 0x1p23F) & 0xff);
    }
    return (bias - old_bias) / VEA_HOPPER_CODES_PER_OCTAVE;
}

VECTOR_INLINE void hopper_weigh_integers(vea_q_tile *q_tile, vea_workspace *workspace, int32_t row) {
    hopper_mask(q_tile, workspace, row);
    hopper_mask(q_tile, workspace, row + LANES);
    WITH_ROUNDING(_MM_ROUND_DOWN, hopper_fit(q_tile, workspace, row));
    floats rescale[2] = {hopper_encode(q_tile, workspace, row),
                         hopper_encode(q_tile, workspace, row + LANES)};
    ex2_pair(workspace, rescale);
    memcpy(&q_tile->rescale[row], rescale, sizeof rescale);
}

VECTOR_TARGET void VECTOR_NAME(vea_hopper_step)(vea_q_tile *q_tile, vea_workspace *workspace) {
    if (q_tile->is_new)
        arrange_ex2(workspace);
    if (vea_has_wide_qk(q_tile->launch))
        vea_wide_scores(q_tile, workspace);
    else
        compute_scores(q_tile, workspace);
    for (int32_t row = 0; row < live_rows(q_tile); row += PAIR_ROWS) {
        if (vea_q_tile_kind(q_tile, row) == VEA_TILE_SKIPPED)
            continue;
        if (vea_hopper_weighs_floats(q_tile, row))
            vea_hopper_weigh_floats(q_tile, workspace, row, vea_min(row + PAIR_ROWS, q_tile->rows));
        else
            hopper_weigh_integers(q_tile, workspace, row);
    }
    WITH_ROUNDING(_MM_ROUND_TOWARD_ZERO, wgmma_chain(q_tile, workspace));
    alignas(VECTOR_BYTES) float ro_rescale[VEA_Q_TILE_ROWS];
    for (int32_t row = 0; row < live_rows(q_tile); row++)
        ro_rescale[row] = q_tile->rescale[row] * q_tile->v_unit_change[row];
    rescale_and_add(q_tile, q_tile->rescale, q_tile->d[0], workspace->row_sums);
    for (int32_t channel = 0; channel < q_tile->launch->v_dim; channel++)
        rescale_and_add(q_tile, ro_rescale, q_tile->ro[channel], q_tile->pv[channel]);
}

#endif
