/* What leaves a strip: its checkpoints, and its rows of `out` and `lse`. Rows count from the strip's first.
 */
#ifndef VEA_MODEL_RESULTS_H
#define VEA_MODEL_RESULTS_H

#include "model/strip.h"

/* A strip's totals over the parts of its keys so far. */
typedef struct vea_totals {
    float m[VEA_STRIP_ROWS], d[VEA_STRIP_ROWS], v_unit[VEA_STRIP_ROWS];
    float ro[VEA_STRIP_ROWS][VEA_MAX_CHANNELS];
    bool has_visible_key[VEA_STRIP_ROWS];
} vea_totals;

void vea_capture_tile(const vea_arithmetic *arithmetic, const vea_strip *strip, int32_t row);

void vea_add_part(const vea_arithmetic *arithmetic, const vea_strip *strip, int32_t part, int32_t row,
                  vea_totals *totals);

void vea_finish_row(const vea_strip *strip, const vea_totals *totals, const vea_window *work, int32_t row);

/* Writes the rows of `work` that lie past their batch entry's q_lens. */
void vea_finish_padding(const vea_launch *launch, const vea_window *work);

#endif
