/* The constants of `hopper`'s arithmetic (docs/numerics.md). A key's code is score * slope + bias. */
#ifndef VEA_MODEL_HOPPER_RULES_H
#define VEA_MODEL_HOPPER_RULES_H

#include <math.h>

#include "model/instructions.ffi.h"
#include "model/q_tile.h"

enum { VEA_HOPPER_BLOCK_ROWS = 64, VEA_HOPPER_TILE_KEYS = 128 };

_Static_assert((int)VEA_HOPPER_TILE_KEYS <= (int)VEA_MAX_TILE_KEYS, "a q_tile must hold a tile");

#define VEA_HOPPER_CODES_PER_OCTAVE 8.0F
#define VEA_HOPPER_CODES_PER_NAT 11.5415603F /* 8 log2(e) */
#define VEA_HOPPER_TOP_CODE 126.0F
#define VEA_HOPPER_DEEPEST_TILE 256.0F
#define VEA_HOPPER_NO_KEY_YET 0x1p126F
#define VEA_HOPPER_M_AT_BIAS_0 6.942645F

enum { VEA_HOPPER_BIAS, VEA_HOPPER_LOWEST_BIAS }; /* what a row carries */

/* Whether scores become logits before they are weighed. */
static inline bool vea_hopper_transforms(const vea_q_tile *q_tile, int32_t row) {
    return q_tile->launch->mask.softcap > 0 || q_tile->launch->key_offset ||
           vea_q_tile_kind(q_tile, row) == VEA_TILE_BIASED;
}

static inline bool vea_hopper_weighs_floats(const vea_q_tile *q_tile, int32_t row) {
    return vea_has_wide_qk(q_tile->launch) || vea_hopper_transforms(q_tile, row);
}

/* A logit in codes for each unit of score and of k_scale. */
static inline float vea_hopper_row_slope(const vea_q_tile *q_tile, int32_t row) {
    return q_tile->q_scale[row] * (q_tile->launch->log2_scale * VEA_HOPPER_CODES_PER_OCTAVE);
}

static inline float vea_hopper_m(float bias) {
    return fmaf(bias, -1 / VEA_HOPPER_CODES_PER_OCTAVE, VEA_HOPPER_M_AT_BIAS_0);
}

/* cap * tanh(logit / cap). Near 0 the exponential's form would cancel, so a series takes over. */
static inline float vea_hopper_capped(float logit, float cap) {
    const float y = logit * (1 / cap);
    if (fabsf(y) < 0x1p-4F)
        return logit * fmaf(y * y, -1 / 3.0F, 1);
    return fmaf(vea_rcp(vea_ex2(y * 2.88539008F) + 1), -2, 1) * cap;
}

/* A logit in codes, plus a problem's bias in nats. */
static inline float vea_hopper_biased(float logit, float bias) {
    const float largest = 0x1p121F; /* its code stays under VEA_HOPPER_NO_KEY_YET */
    return fmaf(fabsf(bias) > largest ? copysignf(largest, bias) : bias, VEA_HOPPER_CODES_PER_NAT, logit);
}

/* The largest FP32 bias that keeps score * slope + bias at or under the top code. */
static inline float vea_hopper_fitting_bias(float score, float slope) {
    const double product = (double)score * slope; /* exact */
    const float nearest = fmaf(-score, slope, VEA_HOPPER_TOP_CODE);
    /* Of the two ways to ask whether it was rounded up, take the one whose subtraction is exact. */
    const bool too_large = fabs(product) < 0x1p40 ? product > (double)VEA_HOPPER_TOP_CODE - nearest
                                                  : product + nearest > VEA_HOPPER_TOP_CODE;
    return too_large && isfinite(product) ? nextafterf(nearest, -INFINITY) : nearest;
}

/* Sets a row's m, rescale and what it carries, for a tile in which its bias is this. */
static inline void vea_hopper_follow(vea_q_tile *q_tile, int32_t row, float fitting, float bias) {
    float *old = &q_tile->carried[VEA_HOPPER_BIAS][row],
          *lowest = &q_tile->carried[VEA_HOPPER_LOWEST_BIAS][row];
    q_tile->rescale[row] = vea_ex2((bias - *old) / VEA_HOPPER_CODES_PER_OCTAVE);
    q_tile->m[row] = vea_hopper_m(bias);
    *lowest = fminf(*lowest, fitting);
    *old = bias;
}

void vea_hopper_step_avx2(vea_q_tile *q_tile, vea_workspace *workspace);
void vea_hopper_step_avx512(vea_q_tile *q_tile, vea_workspace *workspace);

#endif
