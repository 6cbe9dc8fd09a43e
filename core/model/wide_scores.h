/* Q times K in 16 bits: a chain of vea_wgmma_wide over the channels. */
#ifndef VEA_MODEL_WIDE_SCORES_H
#define VEA_MODEL_WIDE_SCORES_H

#include "model/q_tile.h"

/* Of a row with one of the tile's real keys. */
float vea_wide_score(const vea_q_tile *q_tile, int32_t row, int32_t key);

/* Fills `qk` with the same, on vectors, for the real keys and the blocks that visit the tile. */
void vea_wide_scores(vea_q_tile *q_tile, vea_workspace *workspace);

#endif
