/* The constants of `hopper`'s arithmetic (docs/hopper.md). A key's code is score * slope + bias. */
#ifndef VEA_MODEL_HOPPER_H
#define VEA_MODEL_HOPPER_H

#include "model/strip.h"

enum { VEA_HOPPER_BLOCK_ROWS = 64, VEA_HOPPER_TILE_KEYS = 128 };

_Static_assert((int)VEA_HOPPER_TILE_KEYS <= (int)VEA_MAX_TILE_KEYS, "a strip must hold a tile");

#define VEA_HOPPER_CODES_PER_OCTAVE 8.0F
#define VEA_HOPPER_TOP_CODE 126.0F
#define VEA_HOPPER_DEEPEST_TILE 256.0F
#define VEA_HOPPER_NO_KEY_YET 0x1p126F
#define VEA_HOPPER_M_AT_BIAS_0 6.942645F

enum { VEA_HOPPER_BIAS, VEA_HOPPER_LOWEST_BIAS }; /* what a row carries */

/* Whether scores become logits before they are weighed. */
static inline bool vea_hopper_transforms(const vea_strip *strip, int32_t row) {
    return strip->launch->mask.softcap > 0 || strip->launch->key_offset ||
           vea_strip_kind(strip, row) == VEA_TILE_BIASED;
}

static inline bool vea_hopper_weighs_floats(const vea_strip *strip, int32_t row) {
    return vea_has_wide_qk(strip->launch) || vea_hopper_transforms(strip, row);
}

/* The largest FP32 bias that keeps score * slope + bias at or under the top code. */
float vea_hopper_fitting_bias(float score, float slope);

/* Sets a row's m, rescale and what it carries, for a tile in which its bias is this. */
void vea_hopper_follow(vea_strip *strip, int32_t row, float fitting, float bias);

/* From the scores in qk, sets qk, m, rescale and p of some rows of one block. */
void vea_hopper_weigh_floats(vea_strip *strip, vea_workspace *workspace, int32_t from, int32_t to);

void vea_hopper_step_avx2(vea_strip *strip, vea_workspace *workspace);
void vea_hopper_step_avx512(vea_strip *strip, vea_workspace *workspace);

#endif
