/* What leaves a Q tile: its checkpoints, and its rows of `out` and `lse`. Rows count from the Q tile's first.
 */
#ifndef VEA_MODEL_RESULTS_H
#define VEA_MODEL_RESULTS_H

#include "model/q_tile.h"

/* A Q tile's totals over the parts of its keys so far. */
typedef struct vea_totals {
    float m[VEA_Q_TILE_ROWS], d[VEA_Q_TILE_ROWS], v_unit[VEA_Q_TILE_ROWS];
    float ro[VEA_Q_TILE_ROWS][VEA_MAX_CHANNELS];
    bool has_visible_key[VEA_Q_TILE_ROWS];
} vea_totals;

void vea_capture_tile(const vea_arithmetic *arithmetic, const vea_q_tile *q_tile, int32_t row);

void vea_add_part(const vea_arithmetic *arithmetic, const vea_q_tile *q_tile, int32_t part, int32_t row,
                  vea_totals *totals);

void vea_finish_row(const vea_q_tile *q_tile, const vea_totals *totals, const vea_window *work, int32_t row);

/* Writes the rows of `work` that lie past their batch entry's q_lens. */
void vea_finish_padding(const vea_launch *launch, const vea_window *work);

#endif
