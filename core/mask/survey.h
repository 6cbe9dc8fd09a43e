/* A pattern as a whole: its tiles, its live keys and the count of its scores. */
#ifndef VEA_MASK_SURVEY_H
#define VEA_MASK_SURVEY_H

#include "mask/mask.h"

#include "mask/scores.ffi.h"

/* Gives the kind of one block's tiles, from `tiles.from` on. `rows` is the whole block. */
typedef void vea_block_sorter(const void *context, const vea_head_mask *head, vea_span rows, vea_span tiles,
                              uint8_t *kinds);

/* vea_pattern_tiles for a mask on the CPU, with a rule of the caller's. */
vea_status vea_sort_blocks(const vea_mask *mask, int32_t block_rows, const vea_selection *resolved,
                           vea_block_sorter *sorter, const void *context, vea_tensor *kinds);

/* vea_pattern_live_keys for a mask on the CPU. */
vea_status vea_mask_live_keys(const vea_mask *mask, vea_tensor *live);

#endif
