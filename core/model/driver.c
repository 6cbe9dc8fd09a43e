/* The loop around an arithmetic: Q tiles, the parts of their keys, and tiles. */
#include <math.h>
#include <string.h>

#include "cpu/tasks.h"
#include "fail.h"
#include "model/guard_check.h"
#include "model/operands.h"
#include "model/results.h"
#include "model/vector/workspace.h"
#include "model/visits.h"

enum { MAX_BLOCKS = VEA_Q_TILE_ROWS / VEA_LEAST_BLOCK_ROWS };

typedef struct model_job {
    const vea_arithmetic *arithmetic;
    const vea_launch *launch;
    const vea_operands *operands;
    const vea_window *work;
    vea_tensor vanishing;
    vea_cpu_path path;
    int64_t q_tiles_per_head;
} model_job;

typedef struct q_block {
    vea_head_mask mask;
    vea_span rows;            /* all of them, within the sequence, whether or not they exist */
    bool holds_no_bias;       /* its part of the Q tile's `bias` is all zeros */
    vea_guard_block *guarded; /* NULL without the guard */
    bool is_taken;            /* by this launch */
    vea_block_check check;
} q_block;

typedef struct thread_scratch {
    vea_q_tile q_tile;
    vea_workspace workspace;
    vea_totals totals;
    q_block blocks[MAX_BLOCKS];
    int32_t block_count;
    vea_span wanted; /* of its rows: it has whole blocks, which may reach past the work's */
} thread_scratch;

static vea_range rows_of(const vea_window *work) {
    return (vea_range){work->row_from, work->row_from + work->rows};
}

static bool checks_blocks(const model_job *job) {
    return job->launch->guard.blocks && !job->arithmetic->reads_floats;
}

static void place_block(const model_job *job, const vea_q_tile *q_tile, int32_t first_row, q_block *block) {
    const vea_guard *guard = &job->launch->guard;
    const vea_head_mask *head = &q_tile->head;
    *block = (q_block){.rows = {first_row, first_row + q_tile->block_rows}};
    if (guard->blocks)
        block->guarded = &guard->blocks[vea_guard_index(head->mask, &head->sequence, head->head, first_row)];
    if (block->guarded && job->arithmetic->reads_floats &&
        vea_follows_last_block(first_row, head->sequence.rows - first_row))
        block->guarded->reasons |= block->guarded[-1].reasons & VEA_FULL_REASONS;
    block->is_taken = !block->guarded || vea_guard_takes(guard, block->guarded->reasons);
    if (block->is_taken)
        block->mask = vea_block_mask(head, block->rows, job->work, &job->vanishing);
}

/* A head's last rows come first, since under a causal mask they take longest. False if it has no work. */
static bool place_q_tile(const model_job *job, int64_t index, thread_scratch *scratch) {
    const vea_window *work = job->work;
    const vea_mask *mask = &job->launch->mask;
    const int64_t head = index / job->q_tiles_per_head;
    const vea_row_block place = vea_row_block_at(
        mask, work->batch_from + (int32_t)(head / work->heads), rows_of(work), VEA_Q_TILE_ROWS,
        (int32_t)(job->q_tiles_per_head - 1 - index % job->q_tiles_per_head));
    if (place.rows.from == place.rows.to)
        return false;
    vea_q_tile *q_tile = &scratch->q_tile;
    q_tile->launch = job->launch;
    q_tile->head =
        (vea_head_mask){mask, place.sequence, work->head_from + (int32_t)(head % work->heads), false};
    q_tile->block_rows = job->arithmetic->block_rows;
    q_tile->tile_keys = job->arithmetic->tile_keys;
    q_tile->probes = checks_blocks(job) ? VEA_PROBES : 0;
    q_tile->first_row = place.rows.from - place.rows.from % q_tile->block_rows;
    if (checks_blocks(job) && work->row_from >= place.sequence.first_row + q_tile->first_row &&
        vea_follows_last_block(q_tile->first_row, place.sequence.rows - q_tile->first_row))
        q_tile->first_row -= q_tile->block_rows; /* that one has a say, though the work leaves it out */
    scratch->wanted = (vea_span){place.rows.from - q_tile->first_row, place.rows.to - q_tile->first_row};
    scratch->block_count = (int32_t)vea_pieces(scratch->wanted.to, q_tile->block_rows);
    q_tile->rows = scratch->wanted.to;
    if (checks_blocks(job)) /* each row has a say in its block's precision */
        q_tile->rows =
            vea_min(scratch->block_count * q_tile->block_rows, place.sequence.rows - q_tile->first_row);
    q_tile->is_new = true;
    bool any_taken = false;
    for (int32_t i = 0; i < scratch->block_count; i++) {
        place_block(job, q_tile, q_tile->first_row + i * q_tile->block_rows, &scratch->blocks[i]);
        q_tile->tiles_in_reach =
            vea_tiles_in_reach(job->arithmetic, &q_tile->head, scratch->blocks[i].rows).to;
        any_taken |= scratch->blocks[i].is_taken;
    }
    return any_taken;
}

static int64_t flat_head(const vea_q_tile *q_tile) {
    return (int64_t)q_tile->head.sequence.batch * q_tile->launch->heads + q_tile->head.head;
}

/* Vector lanes past the last row compute too, on zeros. */
static void start_q_tile(const model_job *job, thread_scratch *scratch) {
    vea_q_tile *q_tile = &scratch->q_tile;
    const vea_launch *launch = q_tile->launch;
    const int64_t first =
        flat_head(q_tile) * launch->q_len + q_tile->head.sequence.first_row + q_tile->first_row;
    for (int32_t row = 0; row < VEA_Q_TILE_ROWS; row++) {
        const bool exists = row < q_tile->rows;
        q_tile->q_scale[row] = exists ? vea_q_scale_of(launch, &q_tile->head, q_tile->first_row + row) : 0;
        q_tile->lse_offset[row] = exists && launch->lse_offset ? launch->lse_offset[first + row] : 0;
        scratch->totals.has_visible_key[row] = false;
    }
    memset(q_tile->p, 0, q_tile->tile_keys * sizeof q_tile->p[0]);
    vea_fetch_queries(job->operands, q_tile);
}

static void start_part(const vea_arithmetic *arithmetic, vea_q_tile *q_tile) {
    for (int32_t row = 0; row < VEA_Q_TILE_ROWS; row++) {
        arithmetic->start_row(q_tile, row);
        q_tile->v_units[row] = vea_first_v_unit();
        q_tile->v_unit_change[row] = 1;
    }
    memset(q_tile->ro, 0, q_tile->launch->v_dim * sizeof q_tile->ro[0]);
}

/* Fills a block's share of `bias` and `has_key`. */
static void fill_biases(vea_q_tile *q_tile, q_block *block, bool is_full) {
    const int32_t first = block->rows.from - q_tile->first_row,
                  first_key = q_tile->key_tile * q_tile->tile_keys;
    double biases[VEA_MAX_TILE_KEYS] = {0};
    for (int32_t row = first; row < first + q_tile->block_rows && !(is_full && block->holds_no_bias); row++) {
        if (!is_full)
            vea_mask_row(&block->mask, q_tile->first_row + row,
                         (vea_span){first_key, first_key + q_tile->tile_keys}, biases);
        bool has_key = false;
        for (int32_t key = 0; key < q_tile->tile_keys; key++) {
            q_tile->bias[key][row] = (float)biases[key];
            has_key |= biases[key] != -INFINITY;
        }
        q_tile->has_key[row] = -has_key;
    }
    block->holds_no_bias = is_full;
}

static void fetch_scales(vea_q_tile *q_tile) {
    const vea_launch *launch = q_tile->launch;
    const vea_sequence *sequence = &q_tile->head.sequence;
    const int32_t first_key = q_tile->key_tile * q_tile->tile_keys;
    const int64_t first = flat_head(q_tile) * launch->kv_len + sequence->first_key + first_key;
    q_tile->real_keys = vea_min(sequence->keys - first_key, q_tile->tile_keys);
    for (int32_t key = 0; key < q_tile->tile_keys; key++) {
        const bool exists = key < q_tile->real_keys;
        q_tile->k_scale[key] = exists ? vea_k_scale_of(launch, &q_tile->head, first_key + key) : 0;
        q_tile->key_offset[key] = exists && launch->key_offset ? launch->key_offset[first + key] : 0;
    }
    q_tile->v_tile_scale = 1;
    if (!launch->v_tile_scale)
        return;
    const int32_t span = launch->k_scale.span;
    q_tile->v_tile_scale = *vea_v_tile_scale_at(
        launch, vea_kv_head(launch, (int32_t)flat_head(q_tile)),
        vea_first_piece(&launch->mask, sequence->index, sequence->first_key, span) + first_key / span);
    for (int32_t key = 0; key < q_tile->real_keys; key++) /* P cannot carry a NaN of K's */
        q_tile->v_tile_scale = fmaf(q_tile->k_scale[key], 0, q_tile->v_tile_scale);
}

/* The block's rows that this launch computes, counted from the Q tile's first. */
static vea_span computed_rows(const vea_q_tile *q_tile, const q_block *block) {
    const int32_t first = block->rows.from - q_tile->first_row;
    return (vea_span){first, block->is_taken ? vea_min(first + q_tile->block_rows, q_tile->rows) : first};
}

static void add_tile(const model_job *job, thread_scratch *scratch, int32_t tile) {
    vea_q_tile *q_tile = &scratch->q_tile;
    bool visited = false;
    q_tile->key_tile = tile;
    memset(q_tile->kinds, 0, sizeof q_tile->kinds);
    for (int32_t i = 0; i < scratch->block_count; i++) {
        q_block *block = &scratch->blocks[i];
        q_tile->kinds[i] = !block->is_taken
                               ? VEA_TILE_SKIPPED
                               : vea_visit_kind(job->arithmetic, &block->mask, block->rows, tile);
        if (q_tile->kinds[i] != VEA_TILE_SKIPPED)
            fill_biases(q_tile, block, q_tile->kinds[i] == VEA_TILE_FULL);
        visited |= q_tile->kinds[i] != VEA_TILE_SKIPPED;
    }
    if (!visited)
        return;
    fetch_scales(q_tile);
    vea_fetch_tile(job->operands, q_tile);
    if (checks_blocks(job))
        vea_write_probes(q_tile);
    for (int32_t row = 0; row < q_tile->rows; row++) {
        if (vea_q_tile_kind(q_tile, row) == VEA_TILE_SKIPPED)
            continue;
        scratch->totals.has_visible_key[row] |= q_tile->has_key[row] != 0;
        q_tile->v_unit_change[row] = vea_follow_v_unit(&q_tile->v_units[row], q_tile->v_tile_scale);
    }
    job->arithmetic->steps[job->path](q_tile, &scratch->workspace);
    q_tile->is_new = false;
    for (int32_t i = 0; i < scratch->block_count; i++)
        if (q_tile->kinds[i] != VEA_TILE_SKIPPED && checks_blocks(job))
            vea_check_tile(&scratch->blocks[i].check, q_tile, computed_rows(q_tile, &scratch->blocks[i]));
    for (int32_t row = scratch->wanted.from; row < scratch->wanted.to; row++)
        if (vea_q_tile_kind(q_tile, row) != VEA_TILE_SKIPPED)
            vea_capture_tile(job->arithmetic, q_tile, row);
}

static void end_part(const model_job *job, thread_scratch *scratch, q_block *block, int32_t part) {
    const vea_span rows = computed_rows(&scratch->q_tile, block);
    if (checks_blocks(job))
        vea_check_part(&block->check, &scratch->q_tile, &scratch->totals, rows, part);
    for (int32_t row = rows.from; row < rows.to; row++)
        vea_add_part(job->arithmetic, &scratch->q_tile, part, row, &scratch->totals);
}

static void finish_block(const model_job *job, thread_scratch *scratch, const q_block *block) {
    const vea_q_tile *q_tile = &scratch->q_tile;
    const vea_span rows = computed_rows(q_tile, block);
    if (block->is_taken && block->guarded && checks_blocks(job))
        block->guarded->reasons |=
            vea_check_block(&block->check, q_tile, &scratch->totals, rows, block->guarded);
    for (int32_t row = rows.from; row < rows.to; row++)
        if (row >= scratch->wanted.from && row < scratch->wanted.to)
            vea_finish_row(q_tile, &scratch->totals, job->work, row);
}

static void run_q_tile(const void *context, int64_t index, void *memory) {
    const model_job *job = context;
    thread_scratch *scratch = memory;
    vea_q_tile *q_tile = &scratch->q_tile;
    if (!place_q_tile(job, index, scratch))
        return;
    start_q_tile(job, scratch);
    const int32_t parts = job->launch->splits;
    const vea_span rows = {q_tile->first_row, scratch->blocks[scratch->block_count - 1].rows.to};
    const vea_span reach = vea_tiles_in_reach(job->arithmetic, &q_tile->head, rows);
    for (int32_t part = 0; part < parts; part++) {
        const vea_span own = parts > 1 ? vea_part_tiles(q_tile->head.mask, &q_tile->head.sequence,
                                                        q_tile->tile_keys, parts, part)
                                       : reach;
        start_part(job->arithmetic, q_tile);
        for (int32_t tile = vea_max(own.from, reach.from);
             tile < vea_min(own.to, reach.to) && !vea_interrupt_requested(); tile++)
            add_tile(job, scratch, tile);
        for (int32_t i = 0; i < scratch->block_count; i++)
            end_part(job, scratch, &scratch->blocks[i], part);
    }
    for (int32_t i = 0; i < scratch->block_count; i++)
        finish_block(job, scratch, &scratch->blocks[i]);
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
                     .q_tiles_per_head = vea_row_block_count(&launch->mask, rows_of(work), VEA_Q_TILE_ROWS)};
    vea_finish_padding(launch, work);
    vea_status status =
        arithmetic->reads_floats ? VEA_OK : vea_find_vanishing_heads(launch, operands, work, &job.vanishing);
    if (status == VEA_OK)
        status = vea_run_tasks(run_q_tile, &job, job.q_tiles_per_head * work->batches * work->heads,
                               sizeof(thread_scratch));
    vea_tensor_release(&job.vanishing);
    return status;
}
