/* Planes on the CPU, a *slab* of rows at a time, so that only a stored plane needs a copy of its tensor. */
#ifndef VEA_RECIPE_SLABS_H
#define VEA_RECIPE_SLABS_H

#include "exact/blocks.h"
#include "recipe/plane.h"

typedef struct vea_slab {
    const vea_plane *plane;
    vea_span rows;  /* at most the plane's slab_rows, from a multiple of those */
    double *values; /* [row][vea_tile_stride(columns)] */
    double *room;   /* vea_slab_room(plane) doubles to work in */
} vea_slab;

static inline double *vea_slab_row(const vea_slab *slab, int32_t row) {
    return slab->values + (row - slab->rows.from) * vea_tile_stride(slab->plane->columns);
}

/* In doubles. Both are multiples of 8. */
int64_t vea_slab_size(const vea_plane *plane);
int64_t vea_slab_room(const vea_plane *plane);

/* The steps, in their order. */
void vea_slab_read(const vea_slab *slab); /* and turns back */
void vea_slab_centre(const vea_slab *slab);
void vea_slab_mix(const vea_slab *slab); /* balances and rotates */

/* Takes a centred slab through the rest, and rounds it. For a stored plane it only copies. */
void vea_slab_finish(const vea_slab *slab);

/* All the steps. */
void vea_slab_load(const vea_slab *slab);

/* Copies the slab's rows from one of a stored plane's matrices. */
void vea_slab_fetch(const vea_slab *slab, const double *matrix);

/* After mixing: raises the plane's tables to the slab's magnitudes. Threads may do it at once. */
void vea_slab_measure(const vea_slab *slab);

/* *largest = max(*largest, magnitude), safely among threads. */
void vea_raise_to(double *largest, double magnitude);

/* Runs `body(mode, ...)` with the rounding mode as a constant. */
#define VEA_WITH_MODE(mode, body, ...) \
    ((mode) == VEA_TO_NEAREST ? body(VEA_TO_NEAREST, __VA_ARGS__) \
     : (mode) == VEA_TO_ZERO  ? body(VEA_TO_ZERO, __VA_ARGS__) \
                              : body(VEA_STOCHASTIC, __VA_ARGS__))

VEA_ALWAYS_INLINE void vea_scales_of_kind(int32_t kind, const vea_rounder *rounder, const double *largest,
                                          int32_t count, double *scales) {
#pragma omp simd
    for (int32_t i = 0; i < count; i++)
        scales[i] = vea_block_scale(rounder, kind, largest[i], scales[i]);
}

/* Turns the outer scales of some blocks into their own. */
VEA_ALWAYS_INLINE void vea_find_scales(const vea_rounder *rounder, const double *largest, int32_t count,
                                       double *scales) {
    if (rounder->scale == VEA_F32_SCALE)
        vea_scales_of_kind(VEA_F32_SCALE, rounder, largest, count, scales);
    else if (rounder->scale == VEA_POWER_SCALE)
        vea_scales_of_kind(VEA_POWER_SCALE, rounder, largest, count, scales);
    else if (rounder->scale == VEA_NARROW_SCALE)
        vea_scales_of_kind(VEA_NARROW_SCALE, rounder, largest, count, scales);
}

#endif
