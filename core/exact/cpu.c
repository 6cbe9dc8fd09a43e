/* A task takes a block of rows through the keys, a tile at a time, with a running maximum and denominator.
 * Tiles start at fixed keys, so a row's bits depend on neither the selection nor the threads. */
#include "exact/cpu.h"

#include <float.h>

#include "contract.h"
#include "cpu/rows.h"
#include "cpu/tasks.h"
#include "exact/blocks.h"
#include "fail.h"
#include "tensor/convert.h"

/* Each task converts all of K and V, so a block should be large; but there should be enough to go round. */
enum { TILE_KEYS = 64, MAX_BLOCK_ROWS = 256, MIN_BLOCK_ROWS = 64, TASKS_PER_THREAD = 4 };

typedef struct exact_job {
    const vea_problem *problem;
    const vea_mask *mask;
    const vea_selection *only;
    const vea_tensor *out, *lse;
    int32_t head_dim, v_dim, block_rows;
    int64_t blocks_per_head;
    int64_t k_stride, v_stride; /* between the keys of a converted tile */
} exact_job;

typedef struct row_subtile {
    vea_subtile_line top, total;
    bool has_visible_key[VEA_SUBTILE_ROWS];
    vea_subtile_line *q, *out;
    vea_span rows;
} row_subtile;

typedef struct row_block {
    vea_head_mask head;
    int32_t kv_head, subtile_count;
    row_subtile subtiles[MAX_BLOCK_ROWS / VEA_SUBTILE_ROWS];
    vea_subtile_line *scores, *biases;
    double *k, *v;
    vea_span loaded; /* the keys in `k` and `v` */
} row_block;

static size_t scratch_bytes(const exact_job *job) {
    const size_t per_row = (size_t)job->head_dim + job->v_dim;
    const size_t per_key = 2 * VEA_SUBTILE_ROWS + job->k_stride + job->v_stride;
    return (job->block_rows * per_row + TILE_KEYS * per_key) * sizeof(double);
}

static void load_row(const exact_job *job, const vea_tensor *tensor, const row_block *block, int32_t head,
                     int32_t row, double *values) {
    vea_load_f64(tensor->dtype,
                 vea_row_at(tensor, job->problem->layout, block->head.sequence.batch, head, row),
                 tensor->stride[3], tensor->shape[3], values);
}

static void start_subtile(const exact_job *job, row_block *block, int32_t index, vea_span rows) {
    const int64_t dims = (int64_t)job->head_dim + job->v_dim;
    vea_subtile_line *lines = block->biases + TILE_KEYS + dims * index;
    row_subtile *subtile = &block->subtiles[index];
    memset(lines, 0, dims * sizeof *lines);
    *subtile = (row_subtile){.q = lines, .out = lines + job->head_dim, .rows = rows};
    for (int32_t lane = 0; lane < rows.to - rows.from; lane++) {
        subtile->top[lane] = -DBL_MAX;
        load_row(job, &job->problem->q, block, block->head.head,
                 block->head.sequence.first_row + rows.from + lane, block->k);
        for (int64_t channel = 0; channel < job->head_dim; channel++)
            subtile->q[channel][lane] = block->k[channel];
    }
}

static vea_span start_block(const exact_job *job, int64_t index, double *scratch, row_block *block) {
    const vea_selection *only = job->only;
    const int64_t heads = only->heads.to - only->heads.from, head = index / job->blocks_per_head;
    /* Under a causal mask the last rows take longest, so they go first. */
    const vea_row_block place =
        vea_row_block_at(job->mask, only->batch.from + (int32_t)(head / heads), only->rows, job->block_rows,
                         (int32_t)(job->blocks_per_head - 1 - index % job->blocks_per_head));
    block->head =
        (vea_head_mask){job->mask, place.sequence, only->heads.from + (int32_t)(head % heads), false};
    block->kv_head = block->head.head / (job->mask->heads / job->mask->kv_heads);
    block->k = scratch;
    block->v = block->k + TILE_KEYS * job->k_stride;
    block->scores = (vea_subtile_line *)(block->v + TILE_KEYS * job->v_stride);
    block->biases = block->scores + TILE_KEYS;
    for (int32_t first = place.rows.from; first < place.rows.to; first += VEA_SUBTILE_ROWS)
        start_subtile(job, block, block->subtile_count++,
                      (vea_span){first, vea_min(first + VEA_SUBTILE_ROWS, place.rows.to)});
    return place.rows;
}

/* Turns dot products into weights, and gives the factor that brings earlier sums to the new maximum. */
VEA_ALWAYS_INLINE void weigh(row_subtile *restrict subtile, vea_subtile_line *restrict scores, int32_t keys,
                             const vea_mask *mask, vea_subtile_line *restrict biases,
                             double *restrict rescale) {
    vea_subtile_line top, sum = {0};
    memcpy(top, subtile->top, sizeof top);
    vea_subtile_logits(scores, keys, mask, biases, top);
    for (int32_t key = 0; key < keys; key++) {
        vea_line_exp(scores[key], top);
        VEA_EACH_LANE sum[lane] += scores[key][lane];
    }
    VEA_EACH_LANE {
        rescale[lane] = vea_exact_exp(subtile->top[lane] - top[lane]);
        subtile->total[lane] = subtile->total[lane] * rescale[lane] + sum[lane];
        subtile->top[lane] = top[lane];
    }
}

VEA_ON_EVERY_PATH(weigh_scores, weigh,
                  (row_subtile * subtile, vea_subtile_line *scores, int32_t keys, const vea_mask *mask,
                   vea_subtile_line *biases, double *rescale),
                  (subtile, scores, keys, mask, biases, rescale))

static void load_keys(const exact_job *job, row_block *block, vea_span keys) {
    for (int32_t key = block->loaded.from == keys.from ? block->loaded.to : keys.from; key < keys.to; key++) {
        const int32_t at = block->head.sequence.first_key + key;
        load_row(job, &job->problem->k, block, block->kv_head, at,
                 block->k + (key - keys.from) * job->k_stride);
        load_row(job, &job->problem->v, block, block->kv_head, at,
                 block->v + (key - keys.from) * job->v_stride);
        block->loaded = (vea_span){keys.from, key + 1};
    }
}

static bool values_are_finite(const exact_job *job, const row_block *block, int32_t keys) {
    double zero = 0;
    for (int32_t key = 0; key < keys; key++) {
#pragma omp simd reduction(+ : zero)
        for (int32_t channel = 0; channel < job->v_dim; channel++)
            zero += block->v[key * job->v_stride + channel] * 0;
    }
    return zero == 0;
}

/* The product of the weights and V, where a hidden key's weight of 0 would make NaN of what it holds. */
static void add_seen_values(const exact_job *job, const row_block *block, row_subtile *subtile, int32_t keys,
                            const double *rescale) {
    for (int32_t channel = 0; channel < job->v_dim; channel++) {
        for (int32_t lane = 0; lane < subtile->rows.to - subtile->rows.from; lane++) {
            double sum = subtile->out[channel][lane] * rescale[lane];
            for (int32_t key = 0; key < keys; key++)
                if (block->biases[key][lane] != -INFINITY)
                    sum = fma(block->scores[key][lane], block->v[key * job->v_stride + channel], sum);
            subtile->out[channel][lane] = sum;
        }
    }
}

static void attend_to_tile(const exact_job *job, row_block *block, row_subtile *subtile, int32_t first_key) {
    const int32_t keys = vea_min(TILE_KEYS, vea_keys_in_reach(&block->head, subtile->rows).to - first_key);
    const vea_span tile = {first_key, first_key + keys};
    const vea_span lanes = {subtile->rows.from, subtile->rows.from + VEA_SUBTILE_ROWS};
    const vea_tile_kind kind =
        vea_mask_tile(&block->head, lanes, tile, &(vea_bias_tile){block->biases[0], 1, VEA_SUBTILE_ROWS});
    if (kind == VEA_TILE_SKIPPED)
        return;
    const bool full = kind == VEA_TILE_FULL;
    for (int32_t lane = 0; lane < VEA_SUBTILE_ROWS; lane++)
        for (int32_t key = 0; key < keys && !subtile->has_visible_key[lane]; key++)
            subtile->has_visible_key[lane] = full || block->biases[key][lane] != -INFINITY;
    load_keys(job, block, tile);
    vea_subtile_multiply(&(vea_subtile_product){.result = block->scores,
                                                .subtile = subtile->q,
                                                .matrix = block->k,
                                                .count = keys,
                                                .depth = job->head_dim,
                                                .count_stride = job->k_stride,
                                                .depth_stride = 1});
    vea_subtile_line rescale;
    weigh_scores(subtile, block->scores, keys, job->mask, full ? NULL : block->biases, rescale);
    if (!full && !values_are_finite(job, block, keys)) {
        add_seen_values(job, block, subtile, keys, rescale);
        return;
    }
    vea_subtile_multiply(&(vea_subtile_product){.result = subtile->out,
                                                .rescale = rescale,
                                                .subtile = block->scores,
                                                .matrix = block->v,
                                                .count = job->v_dim,
                                                .depth = keys,
                                                .count_stride = 1,
                                                .depth_stride = job->v_stride});
}

static void finish_subtile(const exact_job *job, const row_block *block, const row_subtile *subtile) {
    const vea_selection *only = job->only;
    const vea_sequence *sequence = &block->head.sequence;
    const int64_t batch = sequence->batch - only->batch.from, head = block->head.head - only->heads.from;
    double *lse = (double *)job->lse->data + batch * job->lse->stride[0] + head * job->lse->stride[1];
    for (int32_t lane = 0; lane < subtile->rows.to - subtile->rows.from; lane++) {
        const int32_t at = sequence->first_row + subtile->rows.from + lane - only->rows.from;
        const bool has_visible_key = subtile->has_visible_key[lane];
        double *out = vea_row_at(job->out, job->problem->layout, batch, head, at), share;
        lse[at] = vea_lse_with_sink(
            job->mask, block->head.head,
            has_visible_key ? subtile->top[lane] + log(subtile->total[lane]) : -INFINITY, &share);
        for (int32_t channel = 0; has_visible_key && channel < job->v_dim; channel++)
            out[channel] = subtile->out[channel][lane] / subtile->total[lane] * share;
    }
}

/* Long K and V fall out of the caches between tasks, so the next tile is fetched during this one's work. */
static void prefetch_key(const exact_job *job, const row_block *block, int32_t key) {
    const vea_tensor *const tensors[] = {&job->problem->k, &job->problem->v};
    const vea_sequence *sequence = &block->head.sequence;
    for (int32_t i = 0; i < 2; i++) {
        const char *row = vea_row_at(tensors[i], job->problem->layout, sequence->batch, block->kv_head,
                                     sequence->first_key + key);
        const int64_t bytes = tensors[i]->shape[3] * vea_dtype_size(tensors[i]->dtype);
        for (int64_t byte = 0; tensors[i]->stride[3] == 1 && byte < bytes; byte += 64)
            __builtin_prefetch(row + byte, 0, 2);
    }
}

static void run_block(const void *context, int64_t index, void *scratch) {
    const exact_job *job = context;
    row_block block = {0};
    const vea_span rows = start_block(job, index, scratch, &block),
                   keys = vea_keys_in_reach(&block.head, rows);
    for (int32_t first = keys.from / TILE_KEYS * TILE_KEYS; first < keys.to && !vea_interrupt_requested();
         first += TILE_KEYS) {
        for (int32_t i = 0; i < block.subtile_count; i++) {
            for (int32_t key = i; key < vea_min(TILE_KEYS, keys.to - first - TILE_KEYS);
                 key += block.subtile_count)
                prefetch_key(job, &block, first + TILE_KEYS + key);
            attend_to_tile(job, &block, &block.subtiles[i], first);
        }
    }
    for (int32_t i = 0; i < block.subtile_count; i++)
        finish_subtile(job, &block, &block.subtiles[i]);
}

vea_status vea_exact_on_cpu(const vea_problem *problem, const vea_mask *mask, const vea_selection *only,
                            const vea_tensor *out, const vea_tensor *lse) {
    const int64_t heads = lse->shape[0] * lse->shape[1], rows = lse->shape[2];
    exact_job job = {.problem = problem, .mask = mask, .only = only, .out = out, .lse = lse};
    job.head_dim = (int32_t)problem->q.shape[3];
    job.v_dim = (int32_t)problem->v.shape[3];
    job.block_rows = MAX_BLOCK_ROWS;
    while (job.block_rows > MIN_BLOCK_ROWS &&
           heads * vea_pieces(rows, job.block_rows) < (int64_t)TASKS_PER_THREAD * vea_cpu_threads())
        job.block_rows /= 2;
    job.blocks_per_head = vea_row_block_count(mask, only->rows, job.block_rows);
    job.k_stride = vea_tile_stride(job.head_dim);
    job.v_stride = vea_tile_stride(job.v_dim);
    for (int64_t row = 0; row < heads * rows; row++)
        ((double *)lse->data)[row] = -INFINITY; /* no block holds the padded rows */
    return vea_run_tasks(run_block, &job, heads * job.blocks_per_head, scratch_bytes(&job));
}
