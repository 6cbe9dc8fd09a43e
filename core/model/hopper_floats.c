/* How the Hopper variants weigh scores that are floats: those of 16-bit Q and K, and those that a cap or a
 * bias has turned into logits (docs/hopper.md). A row has one slope, and a NaN is never passed over. */
#include <math.h>

#include "cpu/paths.h"
#include "model/hopper.h"
#include "model/instructions.ffi.h"
#include "model/vector/workspace.h"
#include "tensor/scalar.h"

enum { TILE_KEYS = VEA_HOPPER_TILE_KEYS };

static const float codes_per_nat = 11.5415603F; /* 8 log2(e) */
static const float largest_bias = 0x1p121F;     /* in nats; its code stays under VEA_HOPPER_NO_KEY_YET */
static const float far_bias = 0x1p18F;          /* from here on a bias is too coarse to add to */

/* cap * tanh(logit / cap). Near 0 the exponential's form would cancel, so a series takes over. */
static float capped(float logit, float cap, float inverse) {
    const float y = logit * inverse;
    if (fabsf(y) < 0x1p-4F)
        return logit * fmaf(y * y, -1 / 3.0F, 1);
    return fmaf(vea_rcp(vea_ex2(y * 2.88539008F) + 1), -2, 1) * cap;
}

VEA_ALWAYS_INLINE float row_slope(const vea_strip *strip, int32_t row) {
    return strip->q_scale[row] * (strip->launch->log2_scale * VEA_HOPPER_CODES_PER_OCTAVE);
}

/* Turns one key's scores into logits, in codes. */
VEA_ALWAYS_INLINE void transform(const vea_strip *strip, int32_t key, int32_t from, int32_t to,
                                 float *restrict x) {
    const vea_launch *launch = strip->launch;
    const float cap = (float)launch->mask.softcap * codes_per_nat;
    for (int32_t row = from; row < to; row++)
        x[row] *= row_slope(strip, row) * strip->k_scale[key];
    for (int32_t row = from; launch->key_offset && row < to; row++)
        x[row] = fmaf(strip->key_offset[key], codes_per_nat, x[row]);
    for (int32_t row = from; cap > 0 && row < to; row++)
        if (vea_strip_is_visible(strip, row, key))
            x[row] = capped(fmaf(strip->lse_offset[row], codes_per_nat, x[row]), cap, 1 / cap);
    for (int32_t row = from; vea_strip_kind(strip, from) == VEA_TILE_BIASED && row < to; row++) {
        const float bias = strip->bias[key][row];
        x[row] =
            fmaf(fabsf(bias) > largest_bias ? copysignf(largest_bias, bias) : bias, codes_per_nat, x[row]);
    }
}

VEA_ALWAYS_INLINE void weigh(vea_strip *strip, vea_workspace *workspace, int32_t from, int32_t to) {
    const bool transforms = vea_hopper_transforms(strip, from);
    float top[VEA_STRIP_ROWS], slope[VEA_STRIP_ROWS], origin[VEA_STRIP_ROWS], offset[VEA_STRIP_ROWS];
    for (int32_t row = from; row < to; row++)
        top[row] = -INFINITY;
    for (int32_t key = 0; key < TILE_KEYS; key++) {
        float *restrict x = workspace->logits[key];
#pragma omp simd
        for (int32_t row = from; row < to; row++)
            x[row] = strip->qk[key][row] =
                vea_strip_is_visible(strip, row, key) ? strip->qk[key][row] : -INFINITY;
        if (transforms)
            transform(strip, key, from, to, x);
#pragma omp simd
        for (int32_t row = from; row < to; row++) {
            x[row] = vea_strip_is_visible(strip, row, key) ? x[row] : -INFINITY;
            top[row] = ((x[row] > top[row]) | (x[row] != x[row])) ? x[row] : top[row];
        }
    }
    for (int32_t row = from; row < to; row++) {
        const float own = transforms ? 1 : row_slope(strip, row) * strip->k_scale[0];
        slope[row] = own == 0 ? 0x1p-149F : own; /* 0 would make NaN of a hidden key */
        const float fitting = vea_hopper_fitting_bias(top[row], slope[row]);
        const float deepest = strip->carried[VEA_HOPPER_LOWEST_BIAS][row] + VEA_HOPPER_DEEPEST_TILE;
        const float bias = deepest < fitting ? deepest : fitting;
        const bool far = fabsf(fitting) >= far_bias && isfinite(fitting);
        origin[row] = far ? top[row] : 0;
        offset[row] = far ? (bias - fitting) + VEA_HOPPER_TOP_CODE : bias;
        vea_hopper_follow(strip, row, fitting, bias);
    }
    for (int32_t key = 0; key < TILE_KEYS; key++) {
#pragma omp simd
        for (int32_t row = from; row < to; row++) {
            const float code = fmaf(workspace->logits[key][row] - origin[row], slope[row], offset[row]);
            strip->p[key][row] = (uint8_t)vea_f32_bits((code > 0 ? code : 0) + 0x1p23F); /* which rounds it */
        }
    }
}

VEA_ON_EVERY_PATH(weigh_on_path, weigh,
                  (vea_strip * strip, vea_workspace *workspace, int32_t from, int32_t to),
                  (strip, workspace, from, to))

void vea_hopper_weigh_floats(vea_strip *strip, vea_workspace *workspace, int32_t from, int32_t to) {
    weigh_on_path(strip, workspace, from, to);
}
