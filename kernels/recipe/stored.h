/* A *stored* plane is rounded whole before the attention starts, as a cache would hold it. The steps below
 * run in their order, each over the whole plane. Both C and CUDA read this file. */
#ifndef VEA_KERNELS_RECIPE_STORED_H
#define VEA_KERNELS_RECIPE_STORED_H

#include "recipe/block.h"
#include "rotation.h"

VEA_SHARED double *vea_row_in(const vea_plane *plane, double *matrix, int32_t row) {
    return matrix + (int64_t)row * plane->columns;
}

/* Balances and rotates. */
VEA_SHARED void vea_mix_row(const vea_plane *plane, double *values) {
    for (int32_t column = 0; plane->factors && column < plane->columns; column++)
        values[column] *= plane->factors[column];
    if (plane->rotates)
        vea_rotate(values, plane->columns);
}

/* For a live row that lies in `stored`, centred and mixed: keeps its unrounded copy, and takes the values
 * that a caller's function gave. */
VEA_SHARED void vea_store_row(const vea_plane *plane, int32_t row) {
    double *values = vea_row_in(plane, plane->stored, row);
    for (int32_t column = 0; plane->unrounded && column < plane->columns; column++)
        vea_row_in(plane, plane->unrounded, row)[column] = values[column];
    for (int32_t column = 0; plane->given && row >= plane->exact_rows && column < plane->columns; column++) {
        const double value = plane->given[(int64_t)row * plane->columns + column];
        values[column] =
            value == value ? value : NAN; /* a payload could carry into the sign when P is rounded */
    }
}

/* A block by its number, as vea_block_of gives it. */
VEA_SHARED vea_block vea_stored_block(const vea_plane *plane, const vea_blocks *blocks, int64_t number,
                                      int32_t lane, int32_t lanes) {
    const int32_t across = vea_column_blocks(blocks, plane->columns),
                  step = vea_block_width(blocks, plane->columns);
    const int32_t row = (int32_t)(number / across / blocks->ways) * blocks->rows;
    const int32_t column = (int32_t)(number % across) * step;
    const int32_t rows = blocks->rows && blocks->rows < plane->rows - row ? blocks->rows : plane->rows - row;
    const int32_t width = step < plane->columns - column ? step : plane->columns - column;
    const vea_block block = {&plane->rounder,
                             plane,
                             vea_row_in(plane, plane->stored, row) + column,
                             plane->columns,
                             1,
                             (int64_t)rows * width,
                             row,
                             width,
                             blocks->ways,
                             (int32_t)(number / across % blocks->ways),
                             (plane->first_random_row + row) * plane->columns + column,
                             lane,
                             lanes};
    return block;
}

VEA_SHARED int64_t vea_outer_blocks_to_measure(const vea_plane *plane) {
    return plane->stored && plane->outer ? vea_table_size(plane, &plane->rounder.outer, plane->rows) : 0;
}

VEA_SHARED void vea_measure_outer_block(const vea_plane *plane, int64_t number, int32_t lane, int32_t lanes) {
    const vea_block block = vea_stored_block(plane, &plane->rounder.outer, number, lane, lanes);
    const double largest = vea_largest_in(&block);
    if (lane == 0)
        plane->outer[number] = largest;
}

VEA_SHARED int64_t vea_blocks_to_round(const vea_plane *plane) {
    return plane->stored && plane->rounder.is_on ? vea_table_size(plane, &plane->rounder.inner, plane->rows)
                                                 : 0;
}

VEA_SHARED void vea_round_stored_block(const vea_plane *plane, int64_t number, int32_t lane, int32_t lanes) {
    const vea_rounder *rounder = &plane->rounder;
    const vea_block block = vea_stored_block(plane, &rounder->inner, number, lane, lanes);
    const int32_t column = (int32_t)(block.corner - vea_row_in(plane, plane->stored, block.first_row));
    const double outer =
        plane->outer
            ? vea_outer_scale(
                  rounder,
                  plane->outer[vea_block_of(&rounder->outer, plane->columns, block.first_row, column)])
            : 1;
    vea_round_block(&block, outer);
}

VEA_SHARED void vea_restore_values(const vea_plane *plane, int32_t row, double *values) {
    if (plane->rotates)
        vea_rotate_back(values, plane->columns);
    if (plane->restores == VEA_ROTATES_BACK)
        return;
    for (int32_t column = 0; column < plane->columns; column++) {
        const double unbalanced = plane->factors ? values[column] / plane->factors[column] : values[column];
        values[column] = plane->means ? unbalanced + vea_means_of(plane, row)[column] : unbalanced;
    }
    if (plane->rope.is_on)
        vea_turn_row(&plane->rope, row, values);
    vea_mix_row(plane, values);
}

/* For a live row, once it is rounded: undoes what the attention does not allow for. */
VEA_SHARED void vea_restore_row(const vea_plane *plane, int32_t row) {
    vea_restore_values(plane, row, vea_row_in(plane, plane->stored, row));
    if (plane->unrounded)
        vea_restore_values(plane, row, vea_row_in(plane, plane->unrounded, row));
}

#endif
