/* How the Hopper variants weigh scores that are floats: those of 16-bit Q and K, and those that a cap or a
 * bias has turned into logits (docs/numerics.md). A row has one slope, and a NaN is never passed over. */
#ifndef VEA_MODEL_HOPPER_FLOATS_H
#define VEA_MODEL_HOPPER_FLOATS_H

#include "model/q_tile.h"

/* From the scores in qk, sets qk, m, rescale and p of some rows of one block. */
void vea_hopper_weigh_floats(vea_q_tile *q_tile, vea_workspace *workspace, int32_t from, int32_t to);

#endif
