#include "recipe/slabs.h"

#include "recipe/in_f32.h"
#include "rotation.h"
#include "tensor/convert.h"

int64_t vea_slab_size(const vea_plane *plane) {
    return vea_most_slab_rows(plane) * vea_tile_stride(plane->columns);
}

static bool measures_by_slab(const vea_plane *plane) {
    return plane->rounder.scale != VEA_NO_SCALE && !plane->inner && !plane->stored;
}

/* A row of scales by column, one by block, and then the slab's own table. */
int64_t vea_slab_room(const vea_plane *plane) {
    const int64_t table =
        measures_by_slab(plane) ? vea_table_size(plane, &plane->rounder.inner, vea_most_slab_rows(plane)) : 0;
    return 2 * vea_tile_stride(plane->columns) + vea_pieces(table, 8) * 8;
}

/* Of numbers that are not negative, the larger has the larger bits. */
static void raise_bits(uint64_t *largest, uint64_t bits) {
    uint64_t seen = __atomic_load_n(largest, __ATOMIC_RELAXED);
    while (bits > seen &&
           !__atomic_compare_exchange_n(largest, &seen, bits, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
}

void vea_raise_to(double *largest, double magnitude) {
    raise_bits((uint64_t *)largest, vea_f64_bits(magnitude));
}

static void note_nonfinite(const vea_plane *plane, int32_t row, double *values) {
    for (int32_t column = 0; column < plane->columns; column++) {
        if (plane->nonfinite && !isfinite(values[column]))
            raise_bits(plane->nonfinite, ~vea_place_of(plane, row, column));
        if (plane->nonfinite ? !isfinite(values[column]) : isnan(values[column]))
            values[column] = NAN; /* a payload could carry into the sign when it is rounded */
    }
}

VEA_ALWAYS_INLINE void read_body(const vea_slab *slab) {
    const vea_plane *plane = slab->plane;
    const vea_matrix *source = &plane->source;
    for (int32_t row = slab->rows.from; row < slab->rows.to; row++) {
        double *values = vea_slab_row(slab, row);
        const int32_t count = vea_row_is_live(plane, row) ? plane->columns : 0;
        const char *stored =
            (const char *)source->data + row * source->row_stride * vea_dtype_size(source->type);
        vea_load_f64(source->type, stored, source->column_stride, count, values);
        memset(values + count, 0, (plane->columns - count) * sizeof *values);
        uint64_t overflow = 0;
        for (int32_t column = 0; column < count; column++)
            overflow |= vea_f64_bits(vea_power_under(values[column])) + (UINT64_C(1) << 52);
        if (overflow >> 63)
            note_nonfinite(plane, row, values);
        if (plane->rope.is_on && count)
            vea_turn_row(&plane->rope, -row, values);
    }
}

VEA_ON_EVERY_PATH(read_slab, read_body, (const vea_slab *slab), (slab))

void vea_slab_read(const vea_slab *slab) {
    read_slab(slab);
}

VEA_ALWAYS_INLINE void centre_body(const vea_slab *slab) {
    const vea_plane *plane = slab->plane;
    for (int32_t row = slab->rows.from; row < slab->rows.to; row++) {
        double *values = vea_slab_row(slab, row);
        const double *means = vea_means_of(plane, row);
        const int32_t count = vea_row_is_live(plane, row) ? plane->columns : 0;
#pragma omp simd
        for (int32_t column = 0; column < count; column++)
            values[column] -= means[column];
    }
}

VEA_ON_EVERY_PATH(centre_slab, centre_body, (const vea_slab *slab), (slab))

void vea_slab_centre(const vea_slab *slab) {
    if (slab->plane->means)
        centre_slab(slab);
}

VEA_ALWAYS_INLINE void multiply_row(double *values, const double *factors, int32_t count) {
#pragma omp simd
    for (int32_t column = 0; column < count; column++)
        values[column] *= factors[column];
}

/* One stage of vea_butterflies_f64. */
VEA_ALWAYS_INLINE void butterflies(double *values, int32_t count, int32_t apart) {
    for (int32_t first = 0; first + 2 * apart <= count; first += 2 * apart) {
        for (int32_t i = first; i < first + apart; i++) {
            const double low = values[i], high = values[i + apart];
            values[i] = low + high;
            values[i + apart] = low - high;
        }
    }
}

VEA_ALWAYS_INLINE void mix_body(const vea_slab *slab) {
    const vea_plane *plane = slab->plane;
    const int32_t columns = plane->columns;
    double *signs = slab->room;
    for (int32_t column = 0; plane->rotates && column < columns; column++)
        signs[column] = vea_rotation_factor(columns, column);
    for (int32_t row = slab->rows.from; row < slab->rows.to; row++) {
        double *values = vea_slab_row(slab, row);
        if (plane->factors)
            multiply_row(values, plane->factors, plane->columns);
        if (!plane->rotates)
            continue;
        multiply_row(values, signs, columns);
        butterflies(values, columns, 1); /* as constants, these short ones vectorise too */
        butterflies(values, columns, 2);
        butterflies(values, columns, 4);
        for (int32_t apart = 8; apart < columns; apart *= 2)
            butterflies(values, columns, apart);
    }
}

VEA_ON_EVERY_PATH(mix_slab, mix_body, (const vea_slab *slab), (slab))

void vea_slab_mix(const vea_slab *slab) {
    if (slab->plane->factors || slab->plane->rotates)
        mix_slab(slab);
}

VEA_ALWAYS_INLINE double largest_of(const double *values, int32_t count, double largest) {
    enum { LANES = 4 };
    double lanes[LANES] = {0};
    int32_t i = 0;
    for (; i + LANES <= count; i += LANES) {
#pragma omp simd
        for (int32_t lane = 0; lane < LANES; lane++)
            lanes[lane] = vea_at_least(vea_magnitude(values[i + lane]), lanes[lane]);
    }
    for (int32_t lane = 0; lane < LANES; lane++)
        largest = vea_at_least(lanes[lane], largest);
    for (; i < count; i++)
        largest = vea_at_least(vea_magnitude(values[i]), largest);
    return largest;
}

/* Raises each of `largest` to the magnitudes in one block of a row. */
VEA_ALWAYS_INLINE void measure_row(const double *values, int32_t columns, int32_t width, double *largest) {
    if (width == 1) {
#pragma omp simd
        for (int32_t column = 0; column < columns; column++)
            largest[column] = vea_at_least(vea_magnitude(values[column]), largest[column]);
        return;
    }
    for (int32_t first = 0; first < columns; first += width, largest++)
        *largest = largest_of(values + first, vea_min(width, columns - first), *largest);
}

VEA_ALWAYS_INLINE void measure_body(const vea_slab *slab, const vea_blocks *blocks, double *table) {
    const int32_t columns = slab->plane->columns, count = vea_column_blocks(blocks, columns);
    for (int32_t row = slab->rows.from; row < slab->rows.to; row++) {
        double *of_group = table + vea_row_group(blocks, row) * count;
        memset(slab->room, 0, count * sizeof *slab->room);
        measure_row(vea_slab_row(slab, row), columns, vea_block_width(blocks, columns), slab->room);
        for (int32_t block = 0; block < count; block++)
            vea_raise_to(&of_group[block], slab->room[block]);
    }
}

VEA_ON_EVERY_PATH(measure_slab, measure_body, (const vea_slab *slab, const vea_blocks *blocks, double *table),
                  (slab, blocks, table))

void vea_slab_measure(const vea_slab *slab) {
    const vea_plane *plane = slab->plane;
    if (plane->inner)
        measure_slab(slab, &plane->rounder.inner, plane->inner);
    if (plane->outer)
        measure_slab(slab, &plane->rounder.outer, plane->outer);
}

/* Fills `scales` for each column of a row, from the largest magnitudes of its blocks. */
VEA_ALWAYS_INLINE void find_row_scales(const vea_plane *plane, const vea_rounder *rounder, int32_t row,
                                       const double *largest, double *of_blocks, double *scales) {
    const int32_t columns = plane->columns, width = vea_block_width(&rounder->inner, columns);
    const int32_t count = vea_column_blocks(&rounder->inner, columns);
    const int32_t in_outer = (vea_block_width(&rounder->outer, columns) - 1) / width + 1;
    const double *outer = plane->outer ? plane->outer + vea_block_of(&rounder->outer, columns, row, 0) : NULL;
    of_blocks = width == 1 ? scales : of_blocks;
    for (int32_t first = 0; first < count; first += in_outer) {
        const double scale = outer ? vea_outer_scale(rounder, *outer++) : 1;
        for (int32_t block = first; block < vea_min(first + in_outer, count); block++)
            of_blocks[block] = scale;
    }
    vea_find_scales(rounder, largest, count, of_blocks);
    for (int32_t block = 0, first = 0; width > 1 && block < count; block++, first += width) {
        const double scale = of_blocks[block];
        for (int32_t column = first; column < vea_min(first + width, columns); column++)
            scales[column] = scale;
    }
}

VEA_ALWAYS_INLINE void round_row(int32_t mode, const vea_rounder *rounder, double *values,
                                 const double *scales, int32_t columns, uint64_t place) {
#pragma omp simd
    for (int32_t column = 0; column < columns; column++)
        values[column] = vea_round(rounder, mode, values[column], scales[column], place + column);
}

VEA_ALWAYS_INLINE void round_row_in_f32(const vea_f32_format *format, double *values, const double *scales,
                                        int32_t columns) {
#pragma omp simd
    for (int32_t column = 0; column < columns; column++)
        values[column] =
            vea_round_in_f32(format, values[column], vea_divisor(scales[column]), (float)scales[column]);
}

VEA_ALWAYS_INLINE void round_body(const vea_slab *slab) {
    const vea_plane *plane = slab->plane;
    const vea_rounder rounder = plane->rounder; /* which no store can change, so it stays in registers */
    const vea_blocks *blocks = &rounder.inner;
    const int32_t columns = plane->columns, count = vea_column_blocks(blocks, columns);
    double *scales = slab->room, *of_blocks = scales + vea_tile_stride(columns);
    double *table = plane->inner;
    int64_t first_group = 0, scaled_group = -1;
    const vea_f32_format format = vea_f32_format_of(&rounder);
    bool in_f32 = false;
    if (!table)
        table = of_blocks + vea_tile_stride(columns);
    if (measures_by_slab(plane)) {
        first_group = vea_row_group(blocks, slab->rows.from);
        memset(table, 0, vea_table_size(plane, blocks, slab->rows.to - slab->rows.from) * sizeof *table);
        for (int32_t row = slab->rows.from; row < slab->rows.to; row++)
            measure_row(vea_slab_row(slab, row), columns, vea_block_width(blocks, columns),
                        table + (vea_row_group(blocks, row) - first_group) * count);
    }
    for (int32_t row = slab->rows.from; row < slab->rows.to; row++) {
        const int64_t group = vea_row_group(blocks, row);
        if (group != scaled_group) {
            find_row_scales(plane, &rounder, row, table + (group - first_group) * count, of_blocks, scales);
            in_f32 = vea_rounds_in_f32(&format, count == columns ? scales : of_blocks, count);
        }
        scaled_group = group;
        if (in_f32)
            round_row_in_f32(&format, vea_slab_row(slab, row), scales, columns);
        else
            VEA_WITH_MODE(rounder.mode, round_row, &rounder, vea_slab_row(slab, row), scales, columns,
                          vea_place_of(plane, row, 0));
    }
}

VEA_ON_EVERY_PATH(round_slab, round_body, (const vea_slab *slab), (slab))

void vea_slab_fetch(const vea_slab *slab, const double *matrix) {
    const int64_t columns = slab->plane->columns;
    for (int32_t row = slab->rows.from; row < slab->rows.to; row++)
        memcpy(vea_slab_row(slab, row), matrix + row * columns, columns * sizeof *matrix);
}

void vea_slab_finish(const vea_slab *slab) {
    if (slab->plane->stored) {
        vea_slab_fetch(slab, slab->plane->stored);
        return;
    }
    vea_slab_mix(slab);
    if (slab->plane->rounder.is_on)
        round_slab(slab);
}

void vea_slab_load(const vea_slab *slab) {
    if (!slab->plane->stored) {
        vea_slab_read(slab);
        vea_slab_centre(slab);
    }
    vea_slab_finish(slab);
}
