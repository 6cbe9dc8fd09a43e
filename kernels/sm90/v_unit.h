/* What a block's totals of P times V count in: the v_tile_scale of its latest tile. Both C and CUDA read it.
 */
#ifndef VEA_KERNELS_SM90_V_UNIT_H
#define VEA_KERNELS_SM90_V_UNIT_H

#include "mask.h"

typedef struct vea_v_unit {
    float size;
    float least; /* 40 octaves under the largest so far: in a smaller unit the totals could overflow */
} vea_v_unit;

VEA_INLINE vea_v_unit vea_first_v_unit(void) {
    const vea_v_unit unit = {1, 0x1p-126F};
    return unit;
}

/* Moves on to a tile, and gives the factor that the totals need. A NaN stays. */
VEA_INLINE float vea_follow_v_unit(vea_v_unit *unit, float tile_scale) {
    const float old = unit->size, least = tile_scale * 0x1p-40F;
    unit->least = least > unit->least || least != least ? least : unit->least;
    unit->size = tile_scale > unit->least ? tile_scale : unit->least;
    return old * (1 / unit->size);
}

VEA_INLINE float vea_largest_v_unit(const vea_v_unit *unit) {
    return unit->least * 0x1p40F;
}

#endif
