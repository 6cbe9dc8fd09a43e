/* The constants of the arithmetic that `reference` and `pipelined` share, and its vector forms. */
#ifndef VEA_MODEL_MMA_SYNC_H
#define VEA_MODEL_MMA_SYNC_H

#include "model/q_tile.h"

enum { VEA_MMA_SYNC_BLOCK_ROWS = 128, VEA_MMA_SYNC_TILE_KEYS = 64, VEA_MMA_SYNC_D_PARTS = 4 };

/* Stands in for minus infinity in the maxima. */
#define VEA_MMA_SYNC_FLOOR (-5e6F)

/* 2^8.807 is just under 448, so the largest probability uses all of e4m3's range. */
#define VEA_MMA_SYNC_HEADROOM 8.807F

/* A block's last two tiles apply the Q and K scales to the scores; the others fold them into the exponent. */
static inline bool vea_mma_sync_dequantizes(const vea_q_tile *q_tile) {
    return q_tile->key_tile + 2 >= q_tile->tiles_in_reach;
}

void vea_mma_sync_step_avx2(vea_q_tile *q_tile, vea_workspace *workspace);
void vea_mma_sync_step_avx512(vea_q_tile *q_tile, vea_workspace *workspace);

#endif
