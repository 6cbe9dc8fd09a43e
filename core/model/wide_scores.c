#include "model/wide_scores.h"

#include "cpu/paths.h"
#include "cpu/tasks.h"
#include "model/instructions.ffi.h"
#include "model/vector/workspace.h"
#include "model/wide_step.h"

static int32_t least_exponent_of(const vea_q_tile *q_tile) {
    return q_tile->launch->wide_k.type == VEA_FLOATS_F16 ? VEA_F16_LEAST_EXPONENT : VEA_F32_LEAST_EXPONENT;
}

float vea_wide_score(const vea_q_tile *q_tile, int32_t row, int32_t key) {
    float sum = 0, q[VEA_WIDE_STEP];
    for (int32_t first = 0; first < q_tile->launch->head_dim; first += VEA_WIDE_STEP) {
        for (int32_t i = 0; i < VEA_WIDE_STEP; i++)
            q[i] = q_tile->wide_q[first + i][row];
        sum = vea_wgmma_wide(q, &q_tile->wide_k[key][first], least_exponent_of(q_tile), sum);
    }
    return sum;
}

VEA_ALWAYS_INLINE void score_tile(vea_q_tile *q_tile, vea_workspace *workspace) {
    const int32_t channels = (int32_t)vea_pieces(q_tile->launch->head_dim, VEA_WIDE_STEP) * VEA_WIDE_STEP;
    const float least = vea_power_of_two(least_exponent_of(q_tile));
    if (q_tile->is_new) {
        workspace->queries_are_moderate = true;
        for (int32_t channel = 0; channel < channels; channel++)
            workspace->queries_are_moderate &= vea_find_powers(q_tile->wide_q[channel], q_tile->rows, least,
                                                               workspace->query_powers[channel]);
    }
    const int32_t from = vea_q_tile_kind(q_tile, 0) ? 0 : q_tile->block_rows;
    const int32_t to = vea_q_tile_kind(q_tile, q_tile->rows - 1) ? q_tile->rows : q_tile->block_rows;
    for (int32_t key = 0; key < q_tile->real_keys; key++) {
        float k_powers[VEA_MAX_CHANNELS], *sums = q_tile->qk[key];
        const bool moderate = vea_find_powers(q_tile->wide_k[key], channels, least, k_powers) &&
                              workspace->queries_are_moderate;
        for (int32_t row = from; row < to; row++)
            sums[row] =
                !moderate && vea_q_tile_is_visible(q_tile, row, key) ? vea_wide_score(q_tile, row, key) : 0;
        for (int32_t first = 0; moderate && first < channels; first += VEA_WIDE_STEP)
            vea_add_wide_step(sums + from, to - from, &q_tile->wide_q[0][0] + first * VEA_Q_TILE_ROWS + from,
                              &workspace->query_powers[0][0] + first * VEA_Q_TILE_ROWS + from,
                              VEA_Q_TILE_ROWS, &q_tile->wide_k[key][first], k_powers + first);
    }
}

VEA_ON_EVERY_PATH(score_on_path, score_tile, (vea_q_tile * q_tile, vea_workspace *workspace),
                  (q_tile, workspace))

void vea_wide_scores(vea_q_tile *q_tile, vea_workspace *workspace) {
    score_on_path(q_tile, workspace);
}
