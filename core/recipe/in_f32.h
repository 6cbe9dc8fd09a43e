/* vea_round in FP32, where a vector holds twice the values. Scaling has FP32's precision anyway, so the bits
 * are the same while the format and the scales keep far from the ends of FP32's range. */
#ifndef VEA_RECIPE_IN_F32_H
#define VEA_RECIPE_IN_F32_H

#include "cpu/paths.h"
#include "recipe/rounding.h"
#include "tensor/scalar.h"

typedef struct vea_f32_format {
    bool suits; /* if not, the rest is 0 */
    float relative_step, least_step, lowest, largest;
} vea_f32_format;

VEA_ALWAYS_INLINE vea_f32_format vea_f32_format_of(const vea_rounder *rounder) {
    const vea_format *format = &rounder->format;
    if (!rounder->dropped || rounder->mode != VEA_TO_NEAREST || format->least_step < 0x1p-40 ||
        format->largest > 0x1p40)
        return (vea_f32_format){0};
    return (vea_f32_format){true, (float)format->relative_step, (float)format->least_step,
                            (float)format->lowest, (float)format->largest};
}

VEA_ALWAYS_INLINE bool vea_rounds_in_f32(const vea_f32_format *format, const double *scales, int32_t count) {
    int64_t outside = !format->suits;
    for (int32_t i = 0; i < count; i++)
        outside |= (scales[i] != 0) & !((scales[i] >= 0x1p-80) & (scales[i] <= 0x1p80));
    return !outside;
}

/* The divisor is vea_divisor(scale), apart so that a loop can keep it. */
VEA_ALWAYS_INLINE double vea_round_in_f32(const vea_f32_format *format, double value, double divisor,
                                          float scale) {
    const float quotient = (float)(value / divisor);
    const float raised = format->lowest > quotient ? format->lowest : quotient;
    const float inside = format->largest < raised ? format->largest : raised;
    const float of_power = vea_f32_from_bits(vea_f32_bits(inside) & 0x7f800000) * format->relative_step;
    const float step = of_power > format->least_step ? of_power : format->least_step;
    return rintf(inside * vea_f32_from_bits(0x7f000000 - vea_f32_bits(step))) * step * scale;
}

#endif
