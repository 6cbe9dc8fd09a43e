/* A task takes a block of rows through the keys, and rounds each tile of K and V as it comes to it. A row's
 * bits depend on neither its block, the selection nor the threads. */
#include "recipe/cpu.h"

#include <stdatomic.h>

#include "fail.h"
#include "mask/mask.h"
#include "recipe/planes.h"
#include "recipe/slabs.h"
#include "recipe/softmax.h"
#include "tensor/borrowed.h"

/* Each task rounds all of K and V, so a block should be large; but there should be enough to go round. */
enum { MOST_BLOCK_ROWS = 2048, LEAST_BLOCK_ROWS = 64, TASKS_PER_THREAD = 4 };

typedef struct cpu_pass {
    vea_recipe_job job;
    const vea_recipe_options *options;
    int32_t block_rows;
    int64_t blocks_per_head;
    atomic_bool *stopped; /* by the function for P */
} cpu_pass;

typedef struct row_block {
    const cpu_pass *pass;
    const vea_recipe_head *head;
    int32_t subtile_count;
    vea_recipe_subtile subtiles[MOST_BLOCK_ROWS / VEA_SUBTILE_ROWS];
    vea_subtile_line *scores, *exact_scores, *biases;
    vea_subtile_line *q_means, *key_offsets; /* each lane stands for one of the block's means of Q */
    vea_slab q, k, v, unrounded_k, unrounded_v;
} row_block;

static vea_subtile_line *carve_lines(vea_carver *carver, int32_t count) {
    return vea_carve(carver, count, sizeof(vea_subtile_line));
}

static vea_slab carve_slab(vea_carver *carver, const vea_plane *plane) {
    double *values = vea_carve(carver, (double)vea_slab_size(plane), sizeof(double));
    return (vea_slab){.plane = plane,
                      .values = values,
                      .room = vea_carve(carver, (double)vea_slab_room(plane), sizeof(double))};
}

static void carve_block(row_block *block, vea_carver *carver) {
    const vea_recipe_head *head = block->head;
    const vea_arithmetic *arithmetic = &block->pass->job.arithmetic;
    const int32_t keys = vea_min(arithmetic->tile_keys, head->sequence.keys);
    /* An accumulator that is empty after each tile can serve all the subtiles, and stays in the cache. */
    const bool is_shared = arithmetic->flush && arithmetic->tile_keys % arithmetic->flush == 0;
    for (vea_recipe_subtile *subtile = block->subtiles; subtile < block->subtiles + block->subtile_count;
         subtile++) {
        subtile->q = carve_lines(carver, head->q.columns);
        subtile->total = carve_lines(carver, head->v.columns);
        subtile->accumulator = subtile > block->subtiles && is_shared ? block->subtiles->accumulator
                                                                      : carve_lines(carver, head->v.columns);
    }
    block->q_means = carve_lines(carver, head->q.columns);
    block->scores = carve_lines(carver, keys);
    block->biases = carve_lines(carver, keys);
    block->key_offsets = carve_lines(carver, keys);
    block->q = carve_slab(carver, &head->q);
    block->k = carve_slab(carver, &head->k);
    block->v = carve_slab(carver, &head->v);
    if (!arithmetic->exact.is_on)
        return;
    block->exact_scores = carve_lines(carver, keys);
    block->unrounded_k = carve_slab(carver, &head->k);
    block->unrounded_v = carve_slab(carver, &head->v);
}

static void transpose(const vea_slab *q, vea_subtile_line *subtile) {
    for (int32_t row = q->rows.from, columns = q->plane->columns; row < q->rows.to; row++) {
        const double *values = vea_slab_row(q, row);
        for (int32_t channel = 0; channel < columns; channel++)
            subtile[channel][row - q->rows.from] = values[channel];
    }
}

static int32_t lane_of_mean(const row_block *block, const vea_recipe_subtile *subtile) {
    const int32_t mean_rows = block->head->q.mean_rows;
    return subtile->rows.from / mean_rows - block->subtiles[0].rows.from / mean_rows;
}

static void start_subtile(row_block *block, int32_t index, int32_t first_row) {
    const vea_recipe_head *head = block->head;
    vea_recipe_subtile *subtile = &block->subtiles[index];
    subtile->rows = block->q.rows =
        (vea_span){first_row, vea_min(first_row + VEA_SUBTILE_ROWS, head->q.rows)};
    memset(subtile->q, 0, head->q.columns * sizeof *subtile->q);
    memset(subtile->total, 0, head->v.columns * sizeof *subtile->total);
    subtile->flush_period = VEA_FLUSHED;
    for (int32_t lane = 0; lane < VEA_SUBTILE_ROWS; lane++)
        subtile->top[lane] = subtile->reference[lane] = -DBL_MAX;

    vea_slab_read(&block->q);
    if (head->k.means) {
        transpose(&block->q, subtile->q);
        vea_subtile_multiply(&(vea_subtile_product){.result = &subtile->offset,
                                                    .subtile = subtile->q,
                                                    .matrix = head->k.means,
                                                    .count = 1,
                                                    .depth = head->q.columns,
                                                    .depth_stride = 1});
    }
    for (int32_t channel = 0; head->q.means && channel < head->q.columns; channel++)
        block->q_means[channel][lane_of_mean(block, subtile)] = vea_means_of(&head->q, first_row)[channel];
    vea_slab_centre(&block->q);
    vea_slab_finish(&block->q);
    transpose(&block->q, subtile->q);
}

static void multiply_by_keys(const vea_slab *k, vea_subtile_line *subtile, int32_t channels,
                             vea_subtile_line *result) {
    vea_subtile_multiply(&(vea_subtile_product){.result = result,
                                                .subtile = subtile,
                                                .matrix = k->values,
                                                .count = k->rows.to - k->rows.from,
                                                .depth = channels,
                                                .count_stride = vea_tile_stride(k->plane->columns),
                                                .depth_stride = 1});
}

static void load_tile(row_block *block, vea_span keys) {
    const vea_recipe_head *head = block->head;
    block->k.rows = block->v.rows = block->unrounded_k.rows = block->unrounded_v.rows = keys;
    if (head->q.means) {
        vea_slab_read(&block->k);
        vea_slab_centre(&block->k);
        multiply_by_keys(&block->k, block->q_means, head->q.columns, block->key_offsets);
        vea_slab_finish(&block->k);
    } else {
        vea_slab_load(&block->k);
    }
    if (block->pass->job.pass == VEA_ATTENDS)
        vea_slab_load(&block->v);
    if (head->rounded_keys) {
        vea_slab_fetch(&block->unrounded_k, head->k.unrounded);
        vea_slab_fetch(&block->unrounded_v, head->v.unrounded);
    }
}

static void record_scores(const vea_recipe_tile *tile, int32_t checkpoint, double past_the_end) {
    const int32_t tile_keys = tile->job->arithmetic.tile_keys;
    const vea_span rows = tile->subtile->rows;
    for (int32_t row = rows.from; tile->job->checkpoints[checkpoint] && row < rows.to; row++) {
        double *place = vea_record_at(tile->job, tile->head, checkpoint, tile->index, row, tile_keys);
        for (int32_t key = 0; place && key < tile_keys; key++)
            place[key] = key < tile->keys ? tile->scores[key][row - rows.from] : past_the_end;
    }
}

static void record_state(const vea_recipe_tile *tile) {
    const vea_recipe_subtile *subtile = tile->subtile;
    for (int32_t row = subtile->rows.from, lane = 0; row < subtile->rows.to; row++, lane++) {
        vea_record_softmax(tile->job, tile->head, tile->index, row, subtile->reference[lane],
                           tile->rescale[lane], subtile->denominator[lane]);
        for (int32_t channel = 0; channel < tile->head->v.columns; channel++)
            vea_record_sums(tile->job, tile->head, tile->index, row, channel,
                            vea_subtile_sum(subtile, channel, lane), subtile->accumulator[channel][lane],
                            tile->sum[lane], subtile->denominator[lane]);
    }
}

static void round_p(const cpu_pass *pass, vea_recipe_tile *tile) {
    const vea_tensor p = {.data = tile->scores,
                          .dtype = VEA_F64,
                          .rank = 2,
                          .shape = {tile->subtile->rows.to - tile->subtile->rows.from, tile->keys},
                          .stride = {1, VEA_SUBTILE_ROWS}};
    if (!pass->job.arithmetic.p.is_function)
        vea_tile_round(tile);
    else if (!*pass->stopped && !pass->options->p_function(pass->options->p_context, &p))
        *pass->stopped = true;
}

static void attend(const row_block *block, vea_recipe_tile *tile) {
    const vea_recipe_job *job = tile->job;
    multiply_by_keys(&block->k, tile->subtile->q, block->head->q.columns, tile->scores);
    if (tile->exact_scores) {
        multiply_by_keys(&block->unrounded_k, tile->subtile->q, block->head->q.columns, tile->exact_scores);
        vea_tile_take_exact(tile);
    }
    vea_tile_logits(tile);
    if (job->pass == VEA_SURVEYS_TILES) {
        vea_tile_vote_to_skip(tile);
        return;
    }
    record_scores(tile, VEA_RECORDED_QK, -INFINITY);
    vea_tile_weigh(tile);
    if (job->pass == VEA_SURVEYS_P) {
        vea_tile_survey(tile);
        return;
    }
    if (!job->arithmetic.rounded_denominator)
        vea_tile_sum(tile);
    round_p(block->pass, tile);
    if (job->arithmetic.rounded_denominator)
        vea_tile_sum(tile);
    record_scores(tile, VEA_RECORDED_P, 0);
    vea_tile_add_values(tile, block->v.values, block->unrounded_v.values);
    if (vea_captures_tile(job, tile->index))
        record_state(tile);
}

/* Gives what some rows see of a tile, once `skip` has had its say. Unless that is all of it, fills `biases`.
 */
static vea_tile_kind mask_tile(const row_block *block, int32_t first_row, int32_t index, vea_span keys) {
    const vea_recipe_job *job = &block->pass->job;
    const vea_recipe_head *head = block->head;
    const vea_head_mask mask = {.mask = &job->mask, .sequence = head->sequence, .head = head->head};
    const vea_tile_kind kind = vea_mask_tile(&mask, (vea_span){first_row, first_row + VEA_SUBTILE_ROWS}, keys,
                                             &(vea_bias_tile){block->biases[0], 1, VEA_SUBTILE_ROWS});
    bool hides[VEA_SUBTILE_ROWS];
    int32_t hidden = 0;
    for (int32_t lane = 0; lane < VEA_SUBTILE_ROWS; lane++)
        hidden += hides[lane] =
            kind == VEA_TILE_SKIPPED || vea_skips_tile(job, head, first_row + lane, index);
    if (hidden == 0)
        return kind;
    if (hidden == VEA_SUBTILE_ROWS && !vea_captures_tile(job, index))
        return VEA_TILE_SKIPPED;
    for (int32_t key = 0; key < keys.to - keys.from; key++) {
        double *line = block->biases[key];
        for (int32_t lane = 0; lane < VEA_SUBTILE_ROWS; lane++)
            line[lane] = hides[lane] ? -INFINITY : kind == VEA_TILE_FULL ? 0 : line[lane];
    }
    return VEA_TILE_BIASED;
}

static bool has_exact_keys(const vea_recipe_head *head, vea_span rows, vea_span keys) {
    for (int32_t row = rows.from; head->rounded_keys && row < rows.to; row++) {
        if (head->rounded_keys[row] < keys.to)
            return true;
    }
    return false;
}

static void visit_tile(row_block *block, int32_t index) {
    const vea_recipe_job *job = &block->pass->job;
    const vea_recipe_head *head = block->head;
    const int32_t first_key = index * job->arithmetic.tile_keys;
    const vea_span keys = {first_key, vea_min(first_key + job->arithmetic.tile_keys, head->sequence.keys)};
    bool is_loaded = false;
    for (int32_t i = 0; i < block->subtile_count; i++) {
        const vea_span rows = block->subtiles[i].rows;
        const vea_tile_kind kind = mask_tile(block, rows.from, index, keys);
        if (kind == VEA_TILE_SKIPPED)
            continue;
        if (!is_loaded)
            load_tile(block, keys);
        is_loaded = true;
        attend(block, &(vea_recipe_tile){
                          .job = job,
                          .head = head,
                          .subtile = &block->subtiles[i],
                          .index = index,
                          .first_key = first_key,
                          .keys = keys.to - keys.from,
                          .scores = block->scores,
                          .exact_scores = has_exact_keys(head, rows, keys) ? block->exact_scores : NULL,
                          .next_q = block->subtiles[(i + 1) % block->subtile_count].q,
                          .biases = kind == VEA_TILE_FULL ? NULL : block->biases,
                          .key_offsets =
                              head->q.means ? &block->key_offsets[0][lane_of_mean(block, &block->subtiles[i])]
                                            : NULL});
    }
}

static void finish_row(const row_block *block, const vea_recipe_subtile *subtile, int32_t row) {
    const vea_recipe_job *job = &block->pass->job;
    const vea_recipe_head *head = block->head;
    const int32_t lane = row % VEA_SUBTILE_ROWS;
    const double denominator = subtile->denominator[lane];
    const bool has_visible_key = vea_has_visible_key(subtile->top[lane], denominator);
    double kept, *out = vea_out_row(job, head, row);
    job->lse[vea_slot_in(&job->work, head, 0, 1, row)] =
        vea_lse_with_sink(&job->mask, head->head,
                          has_visible_key ? subtile->reference[lane] + log(denominator) : -INFINITY, &kept);
    vea_record_value(job, head, VEA_RECORDED_RECIPROCAL, 0, row, has_visible_key ? kept / denominator : 0);
    for (int32_t channel = 0; has_visible_key && channel < head->v.columns; channel++)
        out[channel] =
            (vea_subtile_sum(subtile, channel, lane) / denominator + vea_v_mean(head, channel)) * kept;
}

static void run_block(const void *context, int64_t index, void *scratch) {
    const cpu_pass *pass = context;
    const vea_recipe_head *head = &pass->job.heads[index / pass->blocks_per_head];
    const vea_span all = vea_rows_of_pass(&pass->job, head);
    /* Under a causal mask the last rows take longest, so they go first. */
    const int64_t number = pass->blocks_per_head - 1 - index % pass->blocks_per_head;
    const int64_t first = all.from / VEA_SUBTILE_ROWS * VEA_SUBTILE_ROWS + number * pass->block_rows;
    if (first >= all.to || all.from == all.to)
        return;
    const vea_span rows = {(int32_t)first, vea_min((int32_t)first + pass->block_rows, all.to)};
    row_block block = {.pass = pass, .head = head};
    block.subtile_count = (int32_t)vea_pieces(rows.to - rows.from, VEA_SUBTILE_ROWS);
    carve_block(&block, &(vea_carver){.memory = scratch});
    memset(block.q_means, 0, head->q.columns * sizeof *block.q_means);
    for (int32_t i = 0; i < block.subtile_count; i++)
        start_subtile(&block, i, rows.from + i * VEA_SUBTILE_ROWS);
    const vea_span tiles = vea_tiles_to_visit(&pass->job, head, rows);
    for (int32_t tile = tiles.from; tile < tiles.to && !vea_interrupt_requested() && !*pass->stopped; tile++)
        visit_tile(&block, tile);
    for (int32_t i = 0; pass->job.pass == VEA_ATTENDS && i < block.subtile_count; i++) {
        const vea_span own = block.subtiles[i].rows;
        for (int32_t row = vea_clamp(own.from, all.from, all.to); row < vea_min(own.to, all.to); row++)
            finish_row(&block, &block.subtiles[i], row);
    }
}

static vea_status run_pass(cpu_pass *pass, int32_t head_count) {
    const vea_recipe_head *heads = pass->job.heads;
    int64_t most_rows = 0, all_rows = 0;
    for (const vea_recipe_head *head = heads; head < heads + head_count; head++) {
        const vea_span rows = vea_rows_of_pass(&pass->job, head);
        const int32_t count = rows.to - rows.from / VEA_SUBTILE_ROWS * VEA_SUBTILE_ROWS;
        most_rows = count > most_rows ? count : most_rows;
        all_rows += rows.to - rows.from;
    }
    pass->block_rows = MOST_BLOCK_ROWS;
    while (pass->block_rows / pass->job.arithmetic.q_mean_rows >=
           VEA_SUBTILE_ROWS) /* their means fill a subtile */
        pass->block_rows /= 2;
    while (pass->block_rows > LEAST_BLOCK_ROWS && vea_cpu_threads() > 1 &&
           all_rows / pass->block_rows < (int64_t)TASKS_PER_THREAD * vea_cpu_threads())
        pass->block_rows /= 2;
    pass->blocks_per_head = vea_pieces(most_rows, pass->block_rows);

    const int32_t subtiles =
        (int32_t)vea_pieces(vea_min(pass->block_rows, (int32_t)most_rows), VEA_SUBTILE_ROWS);
    size_t scratch_bytes = 0;
    for (const vea_recipe_head *head = heads; head < heads + head_count; head++) {
        vea_carver carver = {0};
        carve_block(&(row_block){.pass = pass, .head = head, .subtile_count = subtiles}, &carver);
        scratch_bytes = carver.used > scratch_bytes ? carver.used : scratch_bytes;
    }
    VEA_TRY(vea_run_tasks(run_block, pass, head_count * pass->blocks_per_head, scratch_bytes));
    return *pass->stopped ? vea_fail(VEA_INVALID, "the function for P failed") : VEA_OK;
}

vea_status vea_prepare_on_cpu(const vea_recipe_batch *batch) {
    VEA_TRY(vea_planes_average(batch->planes, batch->plane_count));
    for (int32_t first = 0; first < batch->plane_count; first += VEA_FIRST_Q_PLANE + batch->group) {
        const vea_plane *planes = batch->planes + first;
        for (int32_t channel = 0; planes->factors && channel < planes->columns; channel++)
            vea_balance_channel(planes, batch->group, channel);
    }
    return vea_planes_prepare(batch->planes, batch->plane_count);
}

vea_status vea_recipe_on_cpu(const vea_recipe_batch *batch, const void *options) {
    atomic_bool stopped = false;
    cpu_pass pass = {.job = batch->setting->job, .options = options, .stopped = &stopped};
    pass.job.heads = batch->heads;
    VEA_TRY(vea_prepare_on_cpu(batch));
    for (pass.job.pass = 0; pass.job.pass < VEA_ATTENDS; pass.job.pass++) {
        if (vea_needs_pass(&pass.job.arithmetic, pass.job.pass))
            VEA_TRY(run_pass(&pass, batch->head_count));
    }

    const int32_t threads = vea_cpu_threads();
    VEA_TRY(vea_cpu_use_threads(pass.job.arithmetic.p.is_function ? 1 : threads));
    const vea_status status = run_pass(&pass, batch->head_count);
    VEA_TRY(vea_cpu_use_threads(threads));
    VEA_TRY(status);
    VEA_TRY(vea_planes_prepare(batch->outputs, batch->head_count));
    return vea_planes_write(batch->outputs, batch->head_count);
}
