#include "attention/short.h"

#include <math.h>

#include "attention/guard_gpu.h"
#include "cpu/tasks.h"
#include "device/source.h"
#include "fail.h"
#include "sm90/short/shape.h"
#include "system/setting.h"
#include "tensor/borrowed.h"
#include "variants/hopper.h"
#include "variants/variant.h"

VEA_EMBEDDED_IMAGE(short);

/* A sampled row's place in its group of heads must fit in 32 bits. */
static bool can_read(const vea_tensor *tensor, vea_dtype dtype) {
    int64_t reach = 0;
    for (int32_t axis = 1; axis < 3; axis++)
        reach += (tensor->shape[axis] - 1) * tensor->stride[axis];
    return tensor->dtype == dtype && vea_is_read_in_runs(tensor) && tensor->shape[3] % 8 == 0 &&
           reach <= UINT32_MAX;
}

static bool has_usual_options(const vea_staged *staged, const vea_launch *launch) {
    const vea_quantize_options *options = &staged->plan.options;
    const bool is_hopper = staged->variant == &vea_hopper || staged->variant == &vea_hopper_qk16;
    return is_hopper && launch->padded_dim <= 128 && launch->splits == 1 && !staged->plan.kv_is_kept &&
           !vea_given(&staged->parts[VEA_PART_Q]) && options->one_pass && options->k_clip >= 1 &&
           !launch->v_mean && !launch->q_recipe.factors && !launch->lse && vea_hopper_can_map_output(launch);
}

/* Only a band hides keys, every row sees one, and every key is seen. */
static bool has_plain_mask(const vea_mask *mask) {
    const vea_sequence all = {.rows = mask->q_len, .keys = mask->kv_len};
    const vea_span first = vea_band(mask, &all, 0, 0),
                   last = vea_band(mask, &all, all.rows - 1, all.rows - 1);
    return !vea_has_mask_tensor(mask) && !mask->cu_seqlens_q && !mask->q_lens && !mask->kv_lens &&
           !mask->sinks && mask->softcap == 0 && first.from == 0 && first.to > 0 && last.from < last.to &&
           last.to == all.keys;
}

static int64_t blocks_of_kv_head(const vea_launch *launch) {
    return vea_pieces(launch->q_len, HOPPER_BLOCK_ROWS) * (launch->heads / launch->kv_heads);
}

static int64_t count_jobs(const vea_launch *launch, int32_t job_blocks) {
    return (int64_t)launch->batch * launch->kv_heads * vea_pieces(blocks_of_kv_head(launch), job_blocks);
}

static bool can_take(const vea_staged *staged, const vea_problem *problem, const vea_launch *launch) {
    const vea_dtype dtype = problem->q.dtype;
    const bool has_few_numbers = vea_has_few_numbers(launch->q_len, launch->kv_len, launch->v_dim);
    const bool has_few_jobs = count_jobs(launch, 1) <= INT32_MAX;
    return has_usual_options(staged, launch) && has_few_jobs && has_plain_mask(&launch->mask) &&
           !has_few_numbers && can_read(&problem->q, dtype) && can_read(&problem->k, dtype) &&
           can_read(&problem->v, dtype);
}

static int32_t most_job_blocks(const vea_launch *launch) {
    const bool stays = 2 * launch->padded_keys / HOPPER_TILE_KEYS <= SHORT_BUFFERS(launch->padded_dim);
    return stays ? SHORT_JOB_BLOCKS : SHORT_CONSUMERS(launch->padded_dim);
}

/* Of a block. */
static double mean_tiles(const vea_launch *launch) {
    const vea_sequence all = {.rows = launch->q_len, .keys = launch->kv_len};
    const vea_span first = vea_tiles_of(vea_band(&launch->mask, &all, 0, 0), HOPPER_TILE_KEYS),
                   last = vea_tiles_of(vea_band(&launch->mask, &all, all.rows - 1, all.rows - 1),
                                       HOPPER_TILE_KEYS);
    return (first.to - first.from + last.to - last.from) / 2.0;
}

/* Microseconds on an H200, fitted to random shapes. Only their differences matter. */
static const struct times {
    double start, first_job_tile, job, job_tile, block, block_tile, all_sms;
    double chain_start, chain_tile, chain_block, chain_block_tile, chain_kv_tile;
} times_by_size[] = {{6.9, 0.7, 2.6, 0.31, 0.82, 0.34, 2.6, 14.9, 0.22, 1.25, 0.25, 1.5},
                     {7.5, 1.02, 3.6, 0.4, 1.4, 0.56, 2.9, 15.6, 0.37, 1.7, 0.3, 3.85}};

/* Or 0 if the chain of kernels is faster. */
static int32_t fastest_job_blocks(const vea_launch *launch, int32_t multiprocessors) {
    const struct times *each = &times_by_size[launch->padded_dim / 128];
    const int64_t blocks = blocks_of_kv_head(launch), all_tiles = launch->padded_keys / HOPPER_TILE_KEYS;
    const double tiles = (double)all_tiles, seen = mean_tiles(launch),
                 heads_an_sm = (double)launch->batch * launch->kv_heads / multiprocessors;
    double least = each->chain_start + each->chain_tile * tiles +
                   heads_an_sm * ((double)blocks * (each->chain_block + each->chain_block_tile * seen) +
                                  each->chain_kv_tile * tiles);
    int32_t best = 0;
    for (int32_t count = 1; count <= most_job_blocks(launch) && count <= blocks; count++) {
        const double jobs = (double)vea_pieces(count_jobs(launch, count), multiprocessors),
                     own_blocks = jobs * count;
        const double time = each->start + each->first_job_tile * tiles +
                            (jobs - 1) * (each->job + each->job_tile * (count == blocks ? tiles : seen)) +
                            each->block * fmax(own_blocks - SHORT_CONSUMERS(launch->padded_dim), 0) +
                            each->block_tile * own_blocks * seen +
                            each->all_sms * fmin((double)count_jobs(launch, count) / multiprocessors, 1);
        best = time < least ? count : best;
        least = fmin(time, least);
    }
    return best;
}

vea_status vea_choose_short(const vea_staged *staged, const vea_problem *problem, const vea_launch *launch,
                            int32_t *job_blocks) {
    int32_t architecture, multiprocessors, asked = -1;
    *job_blocks = 0;
    VEA_TRY(vea_read_setting("VEA_SHORT_BLOCKS", SHORT_JOB_BLOCKS, &asked));
    if (!can_take(staged, problem, launch))
        return VEA_OK;
    VEA_TRY(vea_gpu_traits(staged->device.index, &architecture, &multiprocessors));
    *job_blocks =
        asked < 0 ? fastest_job_blocks(launch, multiprocessors) : vea_min(asked, most_job_blocks(launch));
    return VEA_OK;
}

static vea_status map_rows(int32_t gpu, const vea_floats *floats, const int64_t shape[4], int32_t rows,
                           vea_tensor_map *map) {
    const vea_boxed_tensor tensor = vea_box_floats(floats, shape, (int32_t[]){HOPPER_BOX_CHANNELS, rows, 1});
    return vea_gpu_tensor_map(gpu, &tensor, map);
}

static vea_status map_tensors(int32_t gpu, const vea_launch *launch, const vea_screen_job *tensors,
                              hopper_plan *plan) {
    const int64_t keys = launch->kv_len, kv_heads = launch->kv_heads, batch = launch->batch;
    VEA_TRY(map_rows(gpu, &tensors->q, (int64_t[]){launch->head_dim, launch->q_len, launch->heads, batch},
                     HOPPER_BLOCK_ROWS, &plan->q));
    VEA_TRY(map_rows(gpu, &tensors->k, (int64_t[]){launch->head_dim, keys, kv_heads, batch}, HOPPER_TILE_KEYS,
                     &plan->k));
    VEA_TRY(map_rows(gpu, &tensors->v, (int64_t[]){launch->v_dim, keys, kv_heads, batch}, HOPPER_TILE_KEYS,
                     &plan->v));
    return vea_hopper_map_output(gpu, launch, &plan->out);
}

/* Without the guard, `launches` has only the variant's own launch and the tensors. */
static vea_status launch_short(const vea_staged *staged, vea_guarded_launches *launches, int32_t job_blocks,
                               void *stream) {
    static const char *const entries[][2] = {{"vea_short_f16_64", "vea_short_f16_128"},
                                             {"vea_short_bf16_64", "vea_short_bf16_128"}};
    const vea_quantize_options *options = &staged->plan.options;
    const vea_launch *launch = vea_first_launch(launches);
    const int32_t gpu = staged->device.index;
    int32_t architecture, multiprocessors;
    VEA_TRY(vea_gpu_traits(gpu, &architecture, &multiprocessors));
    const int64_t jobs = count_jobs(launch, job_blocks);
    const int32_t thread_blocks =
        vea_min((int32_t)jobs, multiprocessors * (int32_t)vea_pieces(jobs, SHORT_JOBS * multiprocessors));
    launches->qk16.guard.verdicts = thread_blocks;
    /* Under a causal mask, a thread block's only job should not have all the longest blocks. */
    const bool mixes =
        jobs <= multiprocessors && launch->mask.right == 0 && launch->mask.left >= launch->kv_len;
    hopper_plan plan = {.jobs = (uint32_t)jobs,
                        .job_blocks = job_blocks,
                        .kv_group = vea_hopper_divisor(launch->heads / launch->kv_heads),
                        .pooled_rows = vea_hopper_pooled_rows(launch)};
    const short_call call = {.screen = launches->screen,
                             .kv_heads = vea_hopper_divisor(launch->kv_heads),
                             .all_kv_heads = vea_hopper_divisor((int64_t)launch->batch * launch->kv_heads),
                             .mixed_jobs =
                                 mixes ? (uint32_t)vea_pieces(blocks_of_kv_head(launch), job_blocks) : 0,
                             .centres_k = options->smooth_k && launches->has_int8,
                             .k_clip = (float)options->k_clip,
                             .v_range = (float)options->v_range,
                             .qk16 = launches->qk16};
    VEA_TRY(map_tensors(gpu, launch, &call.screen, &plan));
    return vea_gpu_launch(
        &(vea_kernel_call){.image = &short_image,
                           .entry = entries[call.screen.q.type == VEA_FLOATS_BF16][launch->padded_dim / 128],
                           .gpu = gpu,
                           .stream = stream,
                           .grid = {thread_blocks},
                           .block = {SHORT_THREADS(launch->padded_dim)},
                           .shared_bytes = HOPPER_SHARED_BYTES,
                           .starts_early = true,
                           .arguments = {launch, &plan, &call}});
}

vea_status vea_attend_short(const vea_staged *staged, const vea_guard_plan *guard, const vea_problem *problem,
                            const vea_launch *launch, int32_t job_blocks, void *stream) {
    vea_guarded_launches launches =
        guard->problem ? vea_guard_launches(guard, launch)
                       : (vea_guarded_launches){.has_int8 = !vea_has_wide_qk(launch),
                                                .int8 = *launch,
                                                .qk16 = *launch,
                                                .screen = {.q = vea_floats_of(&problem->q, problem->layout),
                                                           .k = vea_floats_of(&problem->k, problem->layout),
                                                           .v = vea_floats_of(&problem->v, problem->layout)}};
    VEA_TRY(launch_short(staged, &launches, job_blocks, stream));
    return guard->problem ? vea_launch_full(&launches, staged->device.index, stream, true) : VEA_OK;
}
