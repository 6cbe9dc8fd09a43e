/* Which tiles a block visits. */
#ifndef VEA_MODEL_VISITS_H
#define VEA_MODEL_VISITS_H

#include "model/q_tile.h"

/* For each head of `work`, whether its logits are too small for a faint bias to matter. Absent if the launch
 * has no bias. */
vea_status vea_find_vanishing_heads(const vea_launch *launch, const vea_operands *operands,
                                    const vea_window *work, vea_tensor *vanishing);

/* What a whole block of rows sees: `head`, with faint keys hidden where that changes nothing. */
vea_head_mask vea_block_mask(const vea_head_mask *head, vea_span rows, const vea_window *work,
                             const vea_tensor *vanishing);

/* The tiles outside of which the block visits none. */
vea_span vea_tiles_in_reach(const vea_arithmetic *arithmetic, const vea_head_mask *head, vea_span rows);

vea_tile_kind vea_visit_kind(const vea_arithmetic *arithmetic, const vea_head_mask *block, vea_span rows,
                             int32_t tile);

/* A scale of Q or K, for a row or key of the head's sequence. */
float vea_q_scale_of(const vea_launch *launch, const vea_head_mask *head, int32_t row);
float vea_k_scale_of(const vea_launch *launch, const vea_head_mask *head, int32_t key);

#endif
