/* What the long and the short Hopper kernels share of a hopper_plan. */
#ifndef VEA_VARIANTS_HOPPER_H
#define VEA_VARIANTS_HOPPER_H

#include "contract.h"
#include "sm90/shape.h"
#include "vea.h"

static inline hopper_divisor vea_hopper_divisor(int64_t value) {
    uint32_t shift = 0;
    while (INT64_C(1) << shift < value)
        shift++;
    return (hopper_divisor){(uint32_t)value, (uint32_t)((((INT64_C(1) << shift) - value) << 32) / value + 1),
                            shift};
}

static inline int32_t vea_hopper_pooled_rows(const vea_launch *launch) {
    const vea_row_scales *pools = &launch->q_scale;
    const bool codes_q = !launch->q && !vea_has_wide_qk(launch);
    return !codes_q || launch->q_len <= pools->ways ? 1 : pools->span / pools->ways;
}

bool vea_hopper_can_map_output(const vea_launch *launch);
vea_status vea_hopper_map_output(int32_t gpu, const vea_launch *launch, vea_tensor_map *map);

#endif
