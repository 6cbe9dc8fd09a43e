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
    const vea_sizes *sizes;
    const vea_selection *only;
    const vea_tensor *out, *lse;
    int32_t block_rows;
    int64_t blocks_per_head;
    int64_t tile_stride; /* between the keys of a converted tile */
} exact_job;

typedef struct row_panel {
    vea_panel_line top, total;
    vea_panel_line visible; /* keys */
    vea_panel_line *q, *out;
    int32_t most_visible;
} row_panel;

typedef struct row_block {
    int32_t batch, head, first_row, rows, panel_count;
    row_panel panels[MAX_BLOCK_ROWS / VEA_PANEL_ROWS];
    vea_panel_line *scores;
    double *k, *v;
} row_block;

static size_t scratch_bytes(const exact_job *job) {
    const size_t per_row = 2 * (size_t)job->sizes->head_dim, per_key = VEA_PANEL_ROWS + 2 * job->tile_stride;
    return (job->block_rows * per_row + TILE_KEYS * per_key) * sizeof(double);
}

static void load_row(const exact_job *job, const vea_tensor *tensor, const row_block *block, int32_t head,
                     int32_t row, double *values) {
    vea_load_f64(tensor->dtype, vea_row_at(tensor, job->problem->layout, block->batch, head, row),
                 tensor->stride[3], job->sizes->head_dim, values);
}

static void start_panel(const exact_job *job, const row_block *block, int32_t first, row_panel *panel) {
    const int64_t dim = job->sizes->head_dim;
    const int32_t keys = vea_problem_keys(job->problem, job->sizes, block->batch);
    vea_panel_line *lines = block->scores + TILE_KEYS + 2 * dim * (first / VEA_PANEL_ROWS);
    memset(lines, 0, 2 * dim * sizeof *lines);
    *panel = (row_panel){.q = lines, .out = lines + dim};
    for (int32_t lane = 0; lane < vea_smaller(VEA_PANEL_ROWS, block->rows - first); lane++) {
        const int32_t row = block->first_row + first + lane;
        panel->most_visible = vea_visible_keys(job->problem->causal, job->sizes->q_len, keys, row);
        panel->visible[lane] = panel->most_visible;
        panel->top[lane] = -DBL_MAX;
        load_row(job, &job->problem->q, block, block->head, row, block->k);
        for (int64_t channel = 0; channel < dim; channel++)
            panel->q[channel][lane] = block->k[channel];
    }
}

static void start_block(const exact_job *job, int64_t index, double *scratch, row_block *block) {
    const vea_selection *only = job->only;
    const int64_t heads = only->heads.to - only->heads.from;
    const int64_t head = index / job->blocks_per_head;
    /* Under a causal mask the last rows take longest, so they go first. */
    const int64_t number = job->blocks_per_head - 1 - index % job->blocks_per_head;
    block->batch = only->batch.from + (int32_t)(head / heads);
    block->head = only->heads.from + (int32_t)(head % heads);
    block->first_row = only->rows.from + (int32_t)number * job->block_rows;
    block->rows = vea_smaller(job->block_rows, only->rows.to - block->first_row);
    block->panel_count = (int32_t)vea_pieces(block->rows, VEA_PANEL_ROWS);
    block->k = scratch;
    block->v = block->k + TILE_KEYS * job->tile_stride;
    block->scores = (vea_panel_line *)(block->v + TILE_KEYS * job->tile_stride);

    for (int32_t i = 0; i < block->panel_count; i++)
        start_panel(job, block, i * VEA_PANEL_ROWS, &block->panels[i]);
}

/* Turns dot products into weights, and gives the factor that brings earlier sums to the new maximum. */
VEA_ALWAYS_INLINE void weigh(row_panel *restrict panel, vea_panel_line *restrict scores, int32_t first_key,
                             int32_t keys, double scale, double *restrict rescale) {
    vea_panel_line top, sum = {0};
    memcpy(top, panel->top, sizeof top);
    vea_panel_mask(scores, first_key, keys, scale, panel->visible, top);
    for (int32_t key = 0; key < keys; key++) {
#pragma omp simd
        for (int32_t lane = 0; lane < VEA_PANEL_ROWS; lane++) {
            scores[key][lane] = vea_exact_exp(scores[key][lane] - top[lane]);
            sum[lane] += scores[key][lane];
        }
    }
#pragma omp simd
    for (int32_t lane = 0; lane < VEA_PANEL_ROWS; lane++) {
        rescale[lane] = vea_exact_exp(panel->top[lane] - top[lane]);
        panel->total[lane] = panel->total[lane] * rescale[lane] + sum[lane];
        panel->top[lane] = top[lane];
    }
}

VEA_ON_EVERY_PATH(weigh_scores, weigh,
                  (row_panel * panel, vea_panel_line *scores, int32_t first_key, int32_t keys, double scale,
                   double *rescale),
                  (panel, scores, first_key, keys, scale, rescale))

static void attend_to_tile(const exact_job *job, const row_block *block, row_panel *panel,
                           int32_t first_key) {
    const int32_t keys = vea_smaller(TILE_KEYS, panel->most_visible - first_key);
    if (keys <= 0)
        return;
    vea_panel_multiply(&(vea_panel_product){.result = block->scores,
                                            .panel = panel->q,
                                            .matrix = block->k,
                                            .count = keys,
                                            .depth = job->sizes->head_dim,
                                            .count_stride = job->tile_stride,
                                            .depth_stride = 1});
    vea_panel_line rescale;
    weigh_scores(panel, block->scores, first_key, keys, job->problem->scale, rescale);
    vea_panel_multiply(&(vea_panel_product){.result = panel->out,
                                            .keep = rescale,
                                            .panel = block->scores,
                                            .matrix = block->v,
                                            .count = job->sizes->head_dim,
                                            .depth = keys,
                                            .count_stride = 1,
                                            .depth_stride = job->tile_stride});
}

static void finish_panel(const exact_job *job, const row_block *block, int32_t first,
                         const row_panel *panel) {
    const vea_selection *only = job->only;
    const int64_t batch = block->batch - only->batch.from, head = block->head - only->heads.from;
    double *lse = (double *)job->lse->data + batch * job->lse->stride[0] + head * job->lse->stride[1];
    for (int32_t lane = 0; lane < vea_smaller(VEA_PANEL_ROWS, block->rows - first); lane++) {
        const int32_t at = block->first_row + first + lane - only->rows.from;
        const bool sees_a_key = panel->visible[lane] > 0;
        double *out = vea_row_at(job->out, job->problem->layout, batch, head, at);
        for (int32_t channel = 0; channel < job->sizes->head_dim; channel++)
            out[channel] = sees_a_key ? panel->out[channel][lane] / panel->total[lane] : 0;
        lse[at] = sees_a_key ? panel->top[lane] + log(panel->total[lane]) : -INFINITY;
    }
}

/* Long K and V fall out of the caches between tasks, so the next tile is fetched during this one's work. */
static void prefetch_key(const exact_job *job, const row_block *block, int32_t kv_head, int32_t key) {
    const vea_tensor *const tensors[] = {&job->problem->k, &job->problem->v};
    for (int32_t i = 0; i < 2; i++) {
        const char *row = vea_row_at(tensors[i], job->problem->layout, block->batch, kv_head, key);
        const int64_t bytes = job->sizes->head_dim * (int64_t)vea_dtype_size(tensors[i]->dtype);
        for (int64_t byte = 0; tensors[i]->stride[3] == 1 && byte < bytes; byte += 64)
            __builtin_prefetch(row + byte, 0, 2);
    }
}

static void run_block(const void *context, int64_t index, void *scratch) {
    const exact_job *job = context;
    row_block block = {0};
    start_block(job, index, scratch, &block);
    const int32_t kv_head = block.head / (job->sizes->heads / job->sizes->kv_heads);
    const int32_t keys = block.panels[block.panel_count - 1].most_visible;
    for (int32_t first = 0; first < keys && !vea_interrupt_requested(); first += TILE_KEYS) {
        for (int32_t key = 0; key < vea_smaller(TILE_KEYS, keys - first); key++) {
            load_row(job, &job->problem->k, &block, kv_head, first + key, block.k + key * job->tile_stride);
            load_row(job, &job->problem->v, &block, kv_head, first + key, block.v + key * job->tile_stride);
        }
        for (int32_t i = 0; i < block.panel_count; i++) {
            for (int32_t key = i; key < vea_smaller(TILE_KEYS, keys - first - TILE_KEYS);
                 key += block.panel_count)
                prefetch_key(job, &block, kv_head, first + TILE_KEYS + key);
            attend_to_tile(job, &block, &block.panels[i], first);
        }
    }
    for (int32_t i = 0; i < block.panel_count; i++)
        finish_panel(job, &block, i * VEA_PANEL_ROWS, &block.panels[i]);
}

vea_status vea_exact_on_cpu(const vea_problem *problem, const vea_sizes *sizes, const vea_selection *only,
                            const vea_tensor *out, const vea_tensor *lse) {
    const int64_t heads = lse->shape[0] * lse->shape[1], rows = lse->shape[2];
    exact_job job = {.problem = problem, .sizes = sizes, .only = only, .out = out, .lse = lse};
    job.block_rows = MAX_BLOCK_ROWS;
    while (job.block_rows > MIN_BLOCK_ROWS &&
           heads * vea_pieces(rows, job.block_rows) < (int64_t)TASKS_PER_THREAD * vea_cpu_threads())
        job.block_rows /= 2;
    job.blocks_per_head = vea_pieces(rows, job.block_rows);
    job.tile_stride = vea_tile_stride(sizes->head_dim);
    return vea_run_tasks(run_block, &job, heads * job.blocks_per_head, scratch_bytes(&job));
}
