#include "recipe/planes.h"

#include "fail.h"
#include "recipe/slabs.h"
#include "recipe/stored.h"
#include "tensor/convert.h"

enum { SLAB_VALUES = 16384 };

void vea_carve_tables(vea_plane *plane, bool is_stored, vea_device device, vea_carver *carver) {
    const vea_rounder *rounder = &plane->rounder;
    const bool by_slab = vea_blocks_fit_slabs(plane);
    const int32_t rows = by_slab ? vea_most_slab_rows(plane) : plane->rows;
    if (is_stored)
        plane->stored = vea_carve(carver, (double)plane->rows * plane->columns, sizeof(double));
    else if (rounder->scale != VEA_NO_SCALE && !(by_slab && device.kind == VEA_CPU))
        plane->inner =
            vea_carve(carver, (double)vea_table_size(plane, &rounder->inner, rows), sizeof(double));
    if (rounder->has_outer)
        plane->outer =
            vea_carve(carver, (double)vea_table_size(plane, &rounder->outer, plane->rows), sizeof(double));
}

int32_t vea_most_slabs(const vea_plane *planes, int32_t count) {
    int64_t most = 1;
    for (const vea_plane *plane = planes; plane < planes + count; plane++) {
        const int64_t slabs = vea_pieces(plane->rows, plane->slab_rows);
        most = slabs > most ? slabs : most;
    }
    return (int32_t)most;
}

bool vea_any_is_stored(const vea_plane *planes, int32_t count) {
    for (const vea_plane *plane = planes; plane < planes + count; plane++) {
        if (plane->stored)
            return true;
    }
    return false;
}

int32_t vea_slab_rows_for(const vea_plane *plane) {
    const int32_t rows = (int32_t)vea_pieces(SLAB_VALUES, plane->columns), block = plane->rounder.inner.rows;
    return block > 0 && block <= 32 * rows ? (int32_t)vea_pieces(rows, block) * block : rows;
}

typedef struct planes_job {
    const vea_plane *planes;
    int64_t slabs; /* the most that a plane has */
    void (*work)(const vea_slab *slab);
} planes_job;

static vea_slab slab_at(const vea_plane *plane, int64_t index, double *scratch) {
    return (vea_slab){plane, vea_slab_span(plane, index), scratch, scratch + vea_slab_size(plane)};
}

static size_t scratch_bytes(const vea_plane *planes, int32_t count) {
    int64_t most = 0;
    for (const vea_plane *plane = planes; plane < planes + count; plane++) {
        const int64_t doubles = vea_slab_size(plane) + vea_slab_room(plane);
        most = doubles > most ? doubles : most;
    }
    return most * sizeof(double);
}

/* Each column is summed in the order of its rows, as on the GPU. */
static void average(const vea_plane *plane, bool of_squares, double *scratch) {
    const int32_t columns = plane->columns;
    int32_t live = 0;
    for (int32_t index = 0; index < vea_most_slabs(plane, 1) && !vea_interrupt_requested(); index++) {
        const vea_slab slab = slab_at(plane, index, scratch);
        vea_slab_read(&slab);
        if (of_squares)
            vea_slab_centre(&slab);
        for (int32_t row = slab.rows.from; row < slab.rows.to; row++) {
            const double *values = vea_slab_row(&slab, row);
            double *sums = of_squares ? plane->squares : vea_means_of(plane, row);
            for (int32_t column = 0; column < columns; column++)
                sums[column] += of_squares ? values[column] * values[column] : values[column];
            live += vea_row_is_live(plane, row);
            if (live && (row + 1 == plane->rows || (!of_squares && (row + 1) % plane->mean_rows == 0))) {
                for (int32_t column = 0; column < columns; column++)
                    sums[column] /= live;
                live = 0;
            }
        }
    }
}

static void average_plane(const void *context, int64_t index, void *scratch) {
    const vea_plane *plane = (const vea_plane *)context + index;
    if (plane->means)
        average(plane, false, scratch);
    if (plane->squares)
        average(plane, true, scratch);
}

vea_status vea_planes_average(const vea_plane *planes, int32_t count) {
    return vea_run_tasks(average_plane, planes, count, scratch_bytes(planes, count));
}

static void run_slab(const void *context, int64_t index, void *scratch) {
    const planes_job *job = context;
    const vea_slab slab = slab_at(&job->planes[index / job->slabs], index % job->slabs, scratch);
    if (slab.rows.from < slab.rows.to)
        job->work(&slab);
}

static vea_status for_each_slab(const vea_plane *planes, int32_t count, void (*work)(const vea_slab *slab)) {
    const planes_job job = {planes, vea_most_slabs(planes, count), work};
    return vea_run_tasks(run_slab, &job, count * job.slabs, scratch_bytes(planes, count));
}

static void measure_or_store(const vea_slab *slab) {
    const vea_plane *plane = slab->plane;
    if (!plane->stored && !plane->inner && !plane->outer)
        return;
    vea_slab_read(slab);
    vea_slab_centre(slab);
    vea_slab_mix(slab);
    if (!plane->stored) {
        vea_slab_measure(slab);
        return;
    }
    for (int32_t row = slab->rows.from; row < slab->rows.to; row++) {
        if (!vea_row_is_live(plane, row))
            continue;
        memcpy(vea_row_in(plane, plane->stored, row), vea_slab_row(slab, row),
               plane->columns * sizeof(double));
        vea_store_row(plane, row);
    }
}

/* How many blocks start before a row. A slab takes those that start in it. */
static int64_t blocks_before(const vea_plane *plane, const vea_blocks *blocks, int32_t row) {
    return row ? vea_table_size(plane, blocks, row) : 0;
}

static void measure_outer_blocks(const vea_slab *slab) {
    const vea_plane *plane = slab->plane;
    if (vea_outer_blocks_to_measure(plane) == 0)
        return;
    const int64_t end = blocks_before(plane, &plane->rounder.outer, slab->rows.to);
    for (int64_t block = blocks_before(plane, &plane->rounder.outer, slab->rows.from); block < end; block++)
        vea_measure_outer_block(plane, block, 0, 1);
}

VEA_ALWAYS_INLINE void round_blocks_body(const vea_slab *slab) {
    const vea_plane *plane = slab->plane;
    if (vea_blocks_to_round(plane) == 0)
        return;
    const int64_t end = blocks_before(plane, &plane->rounder.inner, slab->rows.to);
    for (int64_t block = blocks_before(plane, &plane->rounder.inner, slab->rows.from); block < end; block++)
        vea_round_stored_block(plane, block, 0, 1);
}

VEA_ALWAYS_INLINE void restore_body(const vea_slab *slab) {
    for (int32_t row = slab->rows.from; slab->plane->restores && row < slab->rows.to; row++) {
        if (vea_row_is_live(slab->plane, row))
            vea_restore_row(slab->plane, row);
    }
}

VEA_ON_EVERY_PATH(round_blocks, round_blocks_body, (const vea_slab *slab), (slab))
VEA_ON_EVERY_PATH(restore, restore_body, (const vea_slab *slab), (slab))

vea_status vea_planes_prepare(const vea_plane *planes, int32_t count) {
    VEA_TRY(for_each_slab(planes, count, measure_or_store));
    if (!vea_any_is_stored(planes, count))
        return VEA_OK;
    VEA_TRY(for_each_slab(planes, count, measure_outer_blocks));
    VEA_TRY(for_each_slab(planes, count, round_blocks));
    return for_each_slab(planes, count, restore);
}

static void write_rounded(const vea_slab *slab) {
    const vea_matrix *target = &slab->plane->target;
    const int32_t columns = slab->plane->columns;
    vea_slab_load(slab);
    for (int32_t row = slab->rows.from; row < slab->rows.to; row++) {
        double *values = vea_slab_row(slab, row);
        /* A scale that was rounded up can carry the largest floats past FP32's end. */
        for (int32_t column = 0; target->type == VEA_F32 && column < columns; column++)
            values[column] = vea_at_most(0x1.fffffep127, vea_at_least(-0x1.fffffep127, values[column]));
        vea_convert(target->type,
                    (char *)target->data + row * target->row_stride * vea_dtype_size(target->type),
                    target->column_stride, VEA_F64, values, 1, columns);
    }
}

vea_status vea_planes_write(const vea_plane *planes, int32_t count) {
    return for_each_slab(planes, count, write_rounded);
}
