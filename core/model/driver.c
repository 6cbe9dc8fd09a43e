/* The loop around an arithmetic: strips, the parts of their keys, and tiles. */
#include <math.h>
#include <string.h>

#include "cpu/tasks.h"
#include "fail.h"
#include "model/operands.h"
#include "model/results.h"
#include "model/vector/workspace.h"
#include "model/visits.h"

enum { MAX_BLOCKS = VEA_STRIP_ROWS / VEA_LEAST_BLOCK_ROWS };

typedef struct model_job {
    const vea_arithmetic *arithmetic;
    const vea_launch *launch;
    const vea_operands *operands;
    const vea_window *work;
    vea_tensor vanishing;
    vea_cpu_path path;
    int64_t strips_per_head;
} model_job;

typedef struct strip_block {
    vea_head_mask mask;
    vea_span rows;      /* all of them, within the sequence, whether or not they exist */
    bool holds_no_bias; /* its part of the strip's `bias` is all zeros */
} strip_block;

typedef struct thread_scratch {
    vea_strip strip;
    vea_workspace workspace;
    vea_totals totals;
    strip_block blocks[MAX_BLOCKS];
    int32_t block_count;
    int32_t first_wanted; /* a strip starts with a block, which may be before the work's first row */
} thread_scratch;

static vea_range rows_of(const vea_window *work) {
    return (vea_range){work->row_from, work->row_from + work->rows};
}

/* A head's last rows come first, since under a causal mask they take longest. False if it has no rows. */
static bool place_strip(const model_job *job, int64_t index, thread_scratch *scratch) {
    const vea_window *work = job->work;
    const vea_mask *mask = &job->launch->mask;
    const int64_t head = index / job->strips_per_head;
    const vea_row_block place =
        vea_row_block_at(mask, work->batch_from + (int32_t)(head / work->heads), rows_of(work),
                         VEA_STRIP_ROWS, (int32_t)(job->strips_per_head - 1 - index % job->strips_per_head));
    if (place.rows.from == place.rows.to)
        return false;
    vea_strip *strip = &scratch->strip;
    strip->launch = job->launch;
    strip->head =
        (vea_head_mask){mask, place.sequence, work->head_from + (int32_t)(head % work->heads), false};
    strip->block_rows = job->arithmetic->block_rows;
    strip->tile_keys = job->arithmetic->tile_keys;
    scratch->first_wanted = place.rows.from % strip->block_rows;
    strip->first_row = place.rows.from - scratch->first_wanted;
    strip->rows = place.rows.to - strip->first_row;
    strip->is_new = true;
    scratch->block_count = (int32_t)vea_pieces(strip->rows, strip->block_rows);
    for (int32_t i = 0; i < scratch->block_count; i++) {
        const vea_span rows = {strip->first_row + i * strip->block_rows,
                               strip->first_row + (i + 1) * strip->block_rows};
        scratch->blocks[i] =
            (strip_block){vea_block_mask(&strip->head, rows, work, &job->vanishing), rows, false};
        strip->tiles_in_reach = vea_tiles_in_reach(job->arithmetic, &strip->head, rows).to;
    }
    return true;
}

static int64_t flat_head(const vea_strip *strip) {
    return (int64_t)strip->head.sequence.batch * strip->launch->heads + strip->head.head;
}

/* Vector lanes past the last row compute too, on zeros. */
static void start_strip(const model_job *job, thread_scratch *scratch) {
    vea_strip *strip = &scratch->strip;
    const vea_launch *launch = strip->launch;
    const int64_t first =
        flat_head(strip) * launch->q_len + strip->head.sequence.first_row + strip->first_row;
    for (int32_t row = 0; row < VEA_STRIP_ROWS; row++) {
        const bool exists = row < strip->rows;
        strip->q_scale[row] = exists ? vea_q_scale_of(launch, &strip->head, strip->first_row + row) : 0;
        strip->lse_offset[row] = exists && launch->lse_offset ? launch->lse_offset[first + row] : 0;
        scratch->totals.has_visible_key[row] = false;
    }
    memset(strip->p, 0, strip->tile_keys * sizeof strip->p[0]);
    vea_fetch_queries(job->operands, strip);
}

static void start_part(const vea_arithmetic *arithmetic, vea_strip *strip) {
    for (int32_t row = 0; row < VEA_STRIP_ROWS; row++) {
        arithmetic->start_row(strip, row);
        strip->v_units[row] = vea_first_v_unit();
        strip->v_unit_change[row] = 1;
    }
    memset(strip->ro, 0, strip->launch->v_dim * sizeof strip->ro[0]);
}

/* Fills a block's share of `bias` and `sees`. */
static void see_tile(vea_strip *strip, strip_block *block, bool is_full) {
    const int32_t first = block->rows.from - strip->first_row, first_key = strip->tile * strip->tile_keys;
    double biases[VEA_MAX_TILE_KEYS] = {0};
    for (int32_t row = first; row < first + strip->block_rows && !(is_full && block->holds_no_bias); row++) {
        if (!is_full)
            vea_mask_row(&block->mask, strip->first_row + row,
                         (vea_span){first_key, first_key + strip->tile_keys}, biases);
        bool has_key = false;
        for (int32_t key = 0; key < strip->tile_keys; key++) {
            strip->bias[key][row] = (float)biases[key];
            has_key |= biases[key] != -INFINITY;
        }
        strip->has_key[row] = -has_key;
    }
    block->holds_no_bias = is_full;
}

static void fetch_scales(vea_strip *strip) {
    const vea_launch *launch = strip->launch;
    const vea_sequence *sequence = &strip->head.sequence;
    const int32_t first_key = strip->tile * strip->tile_keys;
    const int64_t first = flat_head(strip) * launch->kv_len + sequence->first_key + first_key;
    strip->real_keys = vea_smaller(sequence->keys - first_key, strip->tile_keys);
    for (int32_t key = 0; key < strip->tile_keys; key++) {
        const bool exists = key < strip->real_keys;
        strip->k_scale[key] = exists ? vea_k_scale_of(launch, &strip->head, first_key + key) : 0;
        strip->key_offset[key] = exists && launch->key_offset ? launch->key_offset[first + key] : 0;
    }
    strip->v_tile_scale = 1;
    if (!launch->v_tile_scale)
        return;
    const int32_t span = launch->k_scale.span;
    strip->v_tile_scale = *vea_v_tile_scale_at(
        launch, vea_kv_head(launch, (int32_t)flat_head(strip)),
        vea_first_piece(&launch->mask, sequence->index, sequence->first_key, span) + first_key / span);
    for (int32_t key = 0; key < strip->real_keys; key++) /* P cannot carry a NaN of K's */
        strip->v_tile_scale = fmaf(strip->k_scale[key], 0, strip->v_tile_scale);
}

static void add_tile(const model_job *job, thread_scratch *scratch, int32_t tile) {
    vea_strip *strip = &scratch->strip;
    bool visited = false;
    strip->tile = tile;
    memset(strip->kinds, 0, sizeof strip->kinds);
    for (int32_t i = 0; i < scratch->block_count; i++) {
        strip_block *block = &scratch->blocks[i];
        strip->kinds[i] = vea_visit_kind(job->arithmetic, &block->mask, block->rows, tile);
        if (strip->kinds[i] != VEA_TILE_SKIPPED)
            see_tile(strip, block, strip->kinds[i] == VEA_TILE_FULL);
        visited |= strip->kinds[i] != VEA_TILE_SKIPPED;
    }
    if (!visited)
        return;
    fetch_scales(strip);
    vea_fetch_tile(job->operands, strip);
    for (int32_t row = 0; row < strip->rows; row++) {
        if (vea_strip_kind(strip, row) == VEA_TILE_SKIPPED)
            continue;
        scratch->totals.has_visible_key[row] |= strip->has_key[row] != 0;
        strip->v_unit_change[row] = vea_follow_v_unit(&strip->v_units[row], strip->v_tile_scale);
    }
    job->arithmetic->steps[job->path](strip, &scratch->workspace);
    strip->is_new = false;
    for (int32_t row = scratch->first_wanted; row < strip->rows; row++)
        if (vea_strip_kind(strip, row) != VEA_TILE_SKIPPED)
            vea_capture_tile(job->arithmetic, strip, row);
}

static void run_strip(const void *context, int64_t index, void *memory) {
    const model_job *job = context;
    thread_scratch *scratch = memory;
    vea_strip *strip = &scratch->strip;
    if (!place_strip(job, index, scratch))
        return;
    start_strip(job, scratch);
    const int32_t parts = job->launch->splits;
    const vea_span rows = {strip->first_row, scratch->blocks[scratch->block_count - 1].rows.to};
    const vea_span reach = vea_tiles_in_reach(job->arithmetic, &strip->head, rows);
    for (int32_t part = 0; part < parts; part++) {
        const vea_span own =
            parts > 1 ? vea_part_tiles(strip->head.mask, &strip->head.sequence, strip->tile_keys, parts, part)
                      : reach;
        start_part(job->arithmetic, strip);
        for (int32_t tile = own.from > reach.from ? own.from : reach.from;
             tile < vea_smaller(own.to, reach.to) && !vea_interrupt_requested(); tile++)
            add_tile(job, scratch, tile);
        for (int32_t row = scratch->first_wanted; row < strip->rows; row++)
            vea_add_part(job->arithmetic, strip, part, row, &scratch->totals);
    }
    for (int32_t row = scratch->first_wanted; row < strip->rows; row++)
        vea_finish_row(strip, &scratch->totals, job->work, row);
}

vea_status vea_model_run(const vea_arithmetic *arithmetic, const vea_launch *launch,
                         const vea_operands *operands, const vea_window *work) {
    if (launch->padded_dim > VEA_MAX_CHANNELS || launch->padded_v_dim > VEA_MAX_CHANNELS)
        return vea_fail(VEA_UNSUPPORTED, "the CPU models take head sizes up to %d", VEA_MAX_CHANNELS);
    model_job job = {.arithmetic = arithmetic,
                     .launch = launch,
                     .operands = operands,
                     .work = work,
                     .path = vea_cpu_path_in_use(),
                     .strips_per_head = vea_row_block_count(&launch->mask, rows_of(work), VEA_STRIP_ROWS)};
    vea_finish_padding(launch, work);
    vea_status status = vea_find_vanishing_heads(launch, operands, work, &job.vanishing);
    if (status == VEA_OK)
        status = vea_run_tasks(run_strip, &job, job.strips_per_head * work->batches * work->heads,
                               sizeof(thread_scratch));
    vea_tensor_release(&job.vanishing);
    return status;
}
