/* A *plane* is a matrix on its way to being rounded: one head of one sequence of Q, K, V or the output, or
 * the last two axes of any tensor. It is read, turned back, centred, balanced, rotated and rounded, in that
 * order. Most planes go through this a slab at a time, as the attention needs them. stored.h has the others.
 */
#ifndef VEA_KERNELS_RECIPE_PLANE_H
#define VEA_KERNELS_RECIPE_PLANE_H

#include "mask.h"
#include "recipe/rope.h"
#include "recipe/rounding.h"

typedef struct vea_matrix {
    void *data;
    int64_t row_stride, column_stride; /* in elements */
    int32_t type;                      /* a vea_dtype */
} vea_matrix;

/* What a stored plane undoes after its rounding: nothing; its rotation; or its centring and turning. */
enum { VEA_RESTORES_NOTHING = 0, VEA_ROTATES_BACK, VEA_RESTORES_MEAN };

/* Every pointer but the source's may be NULL. The tables start as zeros. */
typedef struct vea_plane {
    vea_matrix source, target;
    int32_t rows, columns;
    /* Rows outside the reach, or whose flag is 0, are never read: they are zeros, and enter no mean. */
    vea_span reach;
    const uint8_t *live;
    uint64_t first_row; /* in the whole tensor, with its leading axes taken as rows too */

    /* If set, a NaN or infinity is read as NaN, and this gets the complement of the first one's place. */
    uint64_t *nonfinite;

    vea_rope rope; /* with its dims filled in */
    int32_t mean_rows, rotates;
    double *means;   /* [block of mean_rows][column] */
    double *squares; /* [column]: the mean square, once centred */
    double *factors; /* [column] */

    vea_rounder rounder;
    double *inner, *outer; /* the blocks' largest magnitudes */

    /* A *slab* of so many rows is rounded at a time. If the blocks fit the slabs, the CPU has no `inner`, and
     * the GPU's is that of one slab. */
    int32_t slab_rows;
    /* The GPU holds one slab's values, at vea_held_at. Both axes are padded with zeros. */
    int32_t pitch;
    double *values, *unrounded_values;

    /* The rest is for a stored plane. Its matrices are [row][column]. */
    double *stored;
    double *unrounded;   /* for the rows that read recent keys exactly */
    const double *given; /* what the caller's function made of it */
    int32_t exact_rows;  /* so many of the first are never rounded */
    int32_t restores;
    uint64_t first_random_row; /* as first_row, for stochastic rounding */
} vea_plane;

/* The planes of a KV head follow each other in this order, with one Q for each head of its group. */
enum { VEA_K_PLANE = 0, VEA_V_PLANE, VEA_FIRST_Q_PLANE };

VEA_SHARED int vea_row_is_live(const vea_plane *plane, int32_t row) {
    return row >= plane->reach.from && row < plane->reach.to && (!plane->live || plane->live[row]);
}

VEA_SHARED int32_t vea_mean_count(const vea_plane *plane) {
    return plane->rows ? (plane->rows - 1) / plane->mean_rows + 1 : 1;
}

VEA_SHARED double *vea_means_of(const vea_plane *plane, int32_t row) {
    return plane->means + (int64_t)(row / plane->mean_rows) * plane->columns;
}

VEA_SHARED uint64_t vea_place_of(const vea_plane *plane, int32_t row, int32_t column) {
    return (plane->first_row + row) * plane->columns + column;
}

/* Is empty for a slab that lies past the plane's end. */
VEA_SHARED vea_span vea_slab_span(const vea_plane *plane, int64_t slab) {
    const int64_t from = slab * plane->slab_rows, to = from + plane->slab_rows;
    const vea_span rows = {(int32_t)(from < plane->rows ? from : plane->rows),
                           (int32_t)(to < plane->rows ? to : plane->rows)};
    return rows;
}

VEA_SHARED int32_t vea_most_slab_rows(const vea_plane *plane) {
    return vea_slab_span(plane, 0).to;
}

VEA_SHARED int vea_blocks_fit_slabs(const vea_plane *plane) {
    return plane->rounder.inner.rows > 0 && plane->slab_rows % plane->rounder.inner.rows == 0;
}

VEA_SHARED int64_t vea_table_size(const vea_plane *plane, const vea_blocks *blocks, int32_t rows) {
    return vea_row_groups(blocks, rows) * vea_column_blocks(blocks, plane->columns);
}

/* In pieces of 8 rows by 4 columns, which is what a warp gives the tensor cores at once. The row counts from
 * its slab's first. */
VEA_SHARED int64_t vea_held_at(const vea_plane *plane, int32_t row, int32_t column) {
    return (int64_t)(row / 8 * 8) * plane->pitch + column / 4 * 32 + row % 8 * 4 + column % 4;
}

/* The mean square of a channel over some planes, with a floor that follows the strongest channel. */
VEA_SHARED double vea_channel_power(const vea_plane *planes, int32_t count, int32_t column) {
    double own = 0, strongest = 0;
    for (int32_t other = 0; other < planes->columns; other++) {
        double power = 0;
        for (int32_t index = 0; index < count; index++)
            power += planes[index].squares[other];
        own = other == column ? power : own;
        strongest = vea_at_least(power, strongest);
    }
    return (own + strongest * 0x1p-16) / count;
}

/* Sets one channel's factors in the planes of a KV head, so that Q and K get the same mean square. */
VEA_SHARED void vea_balance_channel(const vea_plane *planes, int32_t group, int32_t column) {
    const double ratio = vea_channel_power(planes + VEA_K_PLANE, 1, column) /
                         vea_channel_power(planes + VEA_FIRST_Q_PLANE, group, column);
    const double factor = ratio > 0 && ratio < INFINITY ? sqrt(sqrt(ratio)) : 1;
    planes[VEA_K_PLANE].factors[column] = 1 / factor;
    for (int32_t head = 0; head < group; head++)
        planes[VEA_FIRST_Q_PLANE + head].factors[column] = factor;
}

#endif
