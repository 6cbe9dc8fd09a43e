/* The GPU holds a batch's Q in FP64, and one slab of its K and V at a time: it rounds those, attends to them,
 * and keeps each row's state for the next slab. */
#include "recipe/gpu.h"

#include "cpu/tasks.h"
#include "device/gpu.h"
#include "device/memory.h"
#include "fail.h"
#include "recipe/planes.h"
#include "recipe/stored.h"

VEA_EMBEDDED_IMAGE(recipe_planes);
VEA_EMBEDDED_IMAGE(recipe_attention);

/* Every GPU from sm_80 on gives a block this much shared memory, which holds a warp's tile of so many keys.
 */
enum { OLDEST_ARCHITECTURE = 80, SHARED_BYTES = 96 << 10, MOST_TILE_KEYS = 1024 };

/* A grid that is smaller than its work goes over it in strides. */
enum { MOST_PLANE_BLOCKS = 4096, MOST_GRID_HEIGHT = 65535 };

vea_status vea_gpu_takes(const vea_arithmetic *arithmetic, int32_t gpu) {
    int32_t architecture, multiprocessors;
    VEA_TRY(vea_gpu_traits(gpu, &architecture, &multiprocessors));
    if (architecture < OLDEST_ARCHITECTURE)
        return vea_fail(VEA_UNSUPPORTED, "recipes need a GPU of sm_%d or later, and this is sm_%d",
                        OLDEST_ARCHITECTURE, architecture);
    if (arithmetic->p.is_function)
        return vea_fail(VEA_UNSUPPORTED, "a function for p runs on the CPU only");
    if (arithmetic->tile_keys > MOST_TILE_KEYS)
        return vea_fail(VEA_UNSUPPORTED, "on a GPU, tile_keys may be up to %d, not %d", MOST_TILE_KEYS,
                        arithmetic->tile_keys);
    return VEA_OK;
}

/* Runs a kernel of recipe_planes.cu on each of `count` items, for which so many threads would have work. */
static vea_status launch(int32_t gpu, const char *entry, const void *items, int32_t count, int32_t number,
                         int64_t threads) {
    const int64_t blocks = vea_pieces(threads, VEA_RECIPE_PLANE_THREADS);
    return vea_gpu_launch(
        &(vea_kernel_call){.image = &recipe_planes_image,
                           .entry = entry,
                           .gpu = gpu,
                           .grid = {blocks < MOST_PLANE_BLOCKS ? blocks : MOST_PLANE_BLOCKS, count},
                           .block = {VEA_RECIPE_PLANE_THREADS},
                           .arguments = {&items, &number}});
}

typedef struct plane_list {
    int32_t gpu, count;
    const vea_plane *on_host, *on_gpu;
} plane_list;

/* Fills the means and the factors. */
static vea_status average(const plane_list *list, int32_t group) {
    const int32_t gpu = list->gpu, count = list->count, columns = list->on_host->columns;
    int64_t means = 0;
    for (const vea_plane *plane = list->on_host; plane < list->on_host + count; plane++) {
        const int64_t own = plane->means ? (int64_t)vea_mean_count(plane) * plane->columns : 0;
        means = own > means ? own : means;
    }
    if (means)
        VEA_TRY(launch(gpu, "vea_recipe_means", list->on_gpu, count, 0, 32 * means));
    if (!list->on_host->squares)
        return VEA_OK;
    VEA_TRY(launch(gpu, "vea_recipe_squares", list->on_gpu, count, 0, INT64_C(32) * columns));
    return launch(gpu, "vea_recipe_balance", list->on_gpu, count / (VEA_FIRST_Q_PLANE + group), group,
                  columns);
}

/* The steps of stored.h. */
static vea_status round_stored(const plane_list *list) {
    int64_t rows = 0, outer = 0, blocks = 0;
    for (const vea_plane *plane = list->on_host; plane < list->on_host + list->count; plane++) {
        rows = plane->stored && plane->rows > rows ? plane->rows : rows;
        outer = vea_outer_blocks_to_measure(plane) > outer ? vea_outer_blocks_to_measure(plane) : outer;
        blocks = vea_blocks_to_round(plane) > blocks ? vea_blocks_to_round(plane) : blocks;
    }
    const struct {
        const char *entry;
        int64_t threads;
    } steps[] = {{"vea_recipe_store", rows},
                 {"vea_recipe_measure_outer", 32 * outer},
                 {"vea_recipe_round_blocks", 32 * blocks},
                 {"vea_recipe_restore", rows}};
    for (size_t i = 0; i < sizeof steps / sizeof *steps; i++) {
        if (steps[i].threads)
            VEA_TRY(launch(list->gpu, steps[i].entry, list->on_gpu, list->count, 0, steps[i].threads));
    }
    return VEA_OK;
}

/* With a warp for each row. */
static vea_status launch_on_slab(const plane_list *list, const char *entry, int32_t slab) {
    int32_t most = 0;
    for (const vea_plane *plane = list->on_host; plane < list->on_host + list->count; plane++) {
        const vea_span rows = vea_slab_span(plane, slab);
        most = rows.to - rows.from > most ? rows.to - rows.from : most;
    }
    return launch(list->gpu, entry, list->on_gpu, list->count, slab, INT64_C(32) * most);
}

/* Fills the tables that span the slabs, but for the first slab's part, which is measured as it is rounded. */
static vea_status measure_later_slabs(const plane_list *list, int32_t slabs) {
    bool has_tables = false;
    for (const vea_plane *plane = list->on_host; plane < list->on_host + list->count; plane++)
        has_tables |= !plane->stored && plane->rows > plane->slab_rows &&
                      (plane->outer || (plane->inner && !vea_blocks_fit_slabs(plane)));
    for (int32_t slab = 1; has_tables && slab < slabs; slab++)
        VEA_TRY(launch_on_slab(list, "vea_recipe_hold", slab));
    return VEA_OK;
}

/* A plane that has no such slab, as Q has only the first, keeps what it holds. */
static vea_status round_slab(const plane_list *list, int32_t slab) {
    VEA_TRY(launch_on_slab(list, "vea_recipe_clear", slab));
    VEA_TRY(launch_on_slab(list, "vea_recipe_hold", slab));
    return launch_on_slab(list, "vea_recipe_round", slab);
}

static vea_status attend(int32_t gpu, const vea_recipe_job *job, const vea_recipe_batch *batch) {
    const int32_t warp_bytes =
        VEA_RECIPE_WARP_ROWS * vea_scores_pitch(job->arithmetic.tile_keys) * (int32_t)sizeof(double);
    const int32_t warps = vea_min(SHARED_BYTES / warp_bytes, VEA_RECIPE_MOST_WARPS);
    const vea_arithmetic *arithmetic = &job->arithmetic;
    const bool for_caches =
        arithmetic->exact.is_on || arithmetic->skip_rows || vea_rounds_by_block(&arithmetic->p);
    int32_t most_rows = 0;
    for (const vea_recipe_head *head = batch->heads; head < batch->heads + batch->head_count; head++) {
        const vea_span rows = vea_rows_of_pass(job, head);
        const int32_t count = rows.to - rows.from / VEA_RECIPE_WARP_ROWS * VEA_RECIPE_WARP_ROWS;
        most_rows = count > most_rows ? count : most_rows;
    }
    return vea_gpu_launch(
        &(vea_kernel_call){.image = &recipe_attention_image,
                           .entry = for_caches ? "vea_recipe_attention_for_caches" : "vea_recipe_attention",
                           .gpu = gpu,
                           .grid = {vea_pieces(most_rows, warps * VEA_RECIPE_WARP_ROWS), batch->head_count},
                           .block = {32 * warps},
                           .shared_bytes = warps * warp_bytes,
                           .arguments = {job}});
}

static int64_t most_key_offsets(const vea_recipe_batch *batch) {
    int64_t most = 0;
    for (const vea_recipe_head *head = batch->heads; head < batch->heads + batch->head_count; head++) {
        const int64_t count = (int64_t)vea_mean_count(&head->q) * vea_most_slab_rows(&head->k);
        most = count > most ? count : most;
    }
    return most;
}

static vea_status run_pass(const plane_list *planes, vea_recipe_job *job, const vea_recipe_batch *batch) {
    for (job->slab = 0; job->slab < job->slabs; job->slab++) {
        VEA_TRY(round_slab(planes, job->slab));
        if (job->arithmetic.smooth_q)
            VEA_TRY(launch(planes->gpu, "vea_recipe_key_offsets", job->heads, batch->head_count, job->slab,
                           most_key_offsets(batch)));
        VEA_TRY(attend(planes->gpu, job, batch));
    }
    return VEA_OK;
}

vea_status vea_recipe_on_gpu(const vea_recipe_batch *batch, const void *unused) {
    (void)unused;
    const int32_t gpu = batch->setting->device.index, count = batch->head_count;
    if (batch->plane_count > MOST_GRID_HEIGHT)
        return vea_fail(VEA_UNSUPPORTED, "on a GPU, %d heads are too many for one KV head", batch->group);
    vea_plane *planes = batch->copies, *outputs = planes + batch->plane_count;
    vea_recipe_head *heads = (vea_recipe_head *)(outputs + count);
    VEA_TRY(vea_gpu_transfer(gpu, planes, batch->planes, (char *)(heads + count) - (char *)planes));

    const plane_list operands = {gpu, batch->plane_count, batch->planes, planes};
    vea_recipe_job job = batch->setting->job;
    job.heads = heads;
    job.slabs = vea_most_slabs(batch->planes, batch->plane_count);
    VEA_TRY(average(&operands, batch->group));
    VEA_TRY(measure_later_slabs(&operands, job.slabs));
    VEA_TRY(round_stored(&operands));
    for (job.pass = 0; job.pass <= VEA_ATTENDS; job.pass++) {
        if (vea_needs_pass(&job.arithmetic, job.pass))
            VEA_TRY(run_pass(&operands, &job, batch));
    }
    if (job.arithmetic.output.is_on) {
        const plane_list results = {gpu, count, batch->outputs, outputs};
        VEA_TRY(round_stored(&results));
        VEA_TRY(round_slab(&results, 0));
    }
    return vea_gpu_synchronize(gpu, NULL);
}
