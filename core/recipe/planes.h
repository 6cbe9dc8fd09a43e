/* Whole planes on the CPU's threads, and the memory that planes need on any device. */
#ifndef VEA_RECIPE_PLANES_H
#define VEA_RECIPE_PLANES_H

#include "recipe/plane.h"
#include "system/carver.h"
#include "vea.h"

/* Gives a plane, which has its sizes and its rounder, the tables that it needs on a device, and its
 * matrix if it is stored. */
void vea_carve_tables(vea_plane *plane, bool is_stored, vea_device device, vea_carver *carver);

/* The slabs of the plane that has most; at least 1. */
int32_t vea_most_slabs(const vea_plane *planes, int32_t count);

bool vea_any_is_stored(const vea_plane *planes, int32_t count);

/* A slab_rows for a plane that is only to be written. */
int32_t vea_slab_rows_for(const vea_plane *plane);

/* Fills the means and the squares. */
vea_status vea_planes_average(const vea_plane *planes, int32_t count);

/* Fills the tables and rounds the stored planes, once the means and factors are there. */
vea_status vea_planes_prepare(const vea_plane *planes, int32_t count);

/* Writes the rounded values to the targets, once the planes are prepared. */
vea_status vea_planes_write(const vea_plane *planes, int32_t count);

#endif
