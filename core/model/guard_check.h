/* The guard's check of a block that a Hopper kernel has computed (docs/guard.md). Rows count from the Q
 * tile's first. */
#ifndef VEA_MODEL_GUARD_CHECK_H
#define VEA_MODEL_GUARD_CHECK_H

#include "model/results.h"

/* What the check needs of a row beside its totals, from the parts of its keys so far. */
typedef struct vea_row_evidence {
    float top_m;   /* its m at its largest logit */
    float v_unit;  /* the largest scale among its tiles of V */
    float squares; /* of its two probes' products, tile by tile, in that unit */
} vea_row_evidence;

/* Zero it before the block's first tile. */
typedef struct vea_block_check {
    float k_step;                       /* the largest k_scale in the tiles that it visits */
    float part_squares[VEA_GUARD_ROWS]; /* in the part at hand, and in the unit of its totals */
    vea_row_evidence rows[VEA_GUARD_ROWS];
} vea_block_check;

/* Before the step of a tile. */
void vea_write_probes(vea_q_tile *q_tile);

/* After it, if the block visits the tile. */
void vea_check_tile(vea_block_check *check, const vea_q_tile *q_tile, vea_span rows);

/* After one part of the keys, and before that is added to the totals. */
void vea_check_part(vea_block_check *check, const vea_q_tile *q_tile, const vea_totals *totals, vea_span rows,
                    int32_t part);

/* The reason for which the block needs more bits, or 0. */
uint32_t vea_check_block(const vea_block_check *check, const vea_q_tile *q_tile, const vea_totals *totals,
                         vea_span rows, const vea_guard_block *record);

#endif
