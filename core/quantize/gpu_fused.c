#include "quantize/gpu_fused.h"

#include <math.h>

#include "cpu/tasks.h"
#include "fail.h"
#include "quantize/gpu_sample.h"
#include "sm90/shape.h"
#include "system/setting.h"

VEA_EMBEDDED_IMAGE(fused);

static int64_t bytes_of_summaries(const vea_mask *mask) {
    return (int64_t)mask->sequences * mask->kv_heads * (int64_t)sizeof(vea_head_summary);
}

/* After the summaries come the heads' counts, and then the tickets. */
int64_t vea_fused_bytes(const vea_mask *mask) {
    return bytes_of_summaries(mask) +
           ((int64_t)mask->batch * mask->kv_heads + 1) * VEA_COUNT_WORDS * (int64_t)sizeof(uint32_t);
}

static bool can_fuse(const vea_launch *launch, const vea_quantize_job *job) {
    const bool takes_k = job->code_type == 0 && launch->k_scale.span == VEA_QUANTIZE_ROWS &&
                         job->k_clip >= 1 &&
                         (!launch->q_recipe.factors ||
                          (launch->k_scale.ways > 1 && job->channels <= VEA_FUSED_CHANGED_CHANNELS));
    return job->one_pass && !job->smooth_v && launch->padded_keys % VEA_QUANTIZE_ROWS == 0 &&
           (job->keeps_qk || takes_k);
}

/* Attention gains from starting beside the quantizer only if its last jobs need not wait for it. Times are
 * those of one SM of an H100 or H200, in microseconds. */
static int32_t fastest_count(const vea_launch *launch, const vea_quantize_job *job, int32_t multiprocessors) {
    enum { START = 4, SOON_DONE = 600 };
    const int32_t sequences = launch->mask.sequences;
    const vea_sequence mean = {.rows = (int32_t)vea_pieces((int64_t)launch->batch * launch->q_len, sequences),
                               .keys =
                                   (int32_t)vea_pieces((int64_t)launch->batch * launch->kv_len, sequences)};
    const vea_span seen =
        vea_tiles_of(vea_band(&launch->mask, &mean, mean.rows / 2, mean.rows / 2), VEA_QUANTIZE_ROWS);
    const double blocks = (double)sequences * launch->heads * mean.rows / HOPPER_BLOCK_ROWS,
                 width = (job->channels + 32) / 160.0;
    const double attending = blocks * (0.46 * (seen.to - seen.from) + 1) * width;
    const double tiles =
        (double)sequences * launch->kv_heads * (double)vea_pieces(mean.keys, VEA_QUANTIZE_ROWS);
    const double quantizing = tiles * (job->keeps_qk ? 0.55 : launch->q_recipe.factors ? 2.3 : 1.35);

    /* On all SMs it runs at the memory's speed. On a few, narrow tiles are no quicker. With no causal mask,
     * attention needs the heads more slowly. */
    const int32_t some = quantizing < SOON_DONE || launch->q_recipe.factors ? multiprocessors / 3
                         : launch->mask.right > 0                           ? multiprocessors * 3 / 14
                                                                            : multiprocessors / 4;
    const double in_turn = (1.3 * quantizing * width + attending) / multiprocessors + START;
    const double last_job = attending / fmax(blocks / HOPPER_JOB_BLOCKS / 2, multiprocessors);
    return launch->splits == 1 && quantizing * fmax(width, 1) / some + last_job < in_turn ? some
                                                                                          : multiprocessors;
}

vea_status vea_choose_fused(const vea_launch *launch, const vea_quantize_job *job, int32_t multiprocessors,
                            bool is_followed, int32_t *taken) {
    int32_t count = is_followed ? fastest_count(launch, job, multiprocessors) : multiprocessors;
    VEA_TRY(vea_read_setting("VEA_QUANTIZER_SMS", multiprocessors, &count));
    *taken = can_fuse(launch, job) ? count : 0;
    return VEA_OK;
}

static vea_status map_keys(int32_t gpu, const vea_launch *launch, const vea_quantize_job *job, bool is_v,
                           vea_tensor_map *map) {
    const vea_boxed_tensor tensor = vea_box_floats(
        is_v ? &job->v : &job->k,
        (int64_t[]){is_v ? launch->v_dim : launch->head_dim, launch->kv_len, launch->kv_heads, launch->batch},
        (int32_t[]){VEA_FUSED_BOX_CHANNELS, VEA_QUANTIZE_ROWS, 1});
    return vea_gpu_tensor_map(gpu, &tensor, map);
}

vea_status vea_launch_fused(vea_kernel_call call, void *memory, vea_quantize_job *job,
                            const vea_screen_job *screen, vea_progress *progress) {
    static const char *const entries[][3] = {{"vea_fused_f16_8", "vea_fused_f16_16", "vea_fused_f16_32"},
                                             {"vea_fused_bf16_8", "vea_fused_bf16_16", "vea_fused_bf16_32"}};
    const vea_launch *launch = call.arguments[0];
    vea_fused_job fused = {.heads = launch->batch * launch->kv_heads};
    job->summaries = memory;
    fused.progress.counts = job->counts = (uint32_t *)((char *)memory + bytes_of_summaries(&launch->mask));
    job->tickets = vea_count_of(&fused.progress, fused.heads);
    const int64_t tiles = launch->padded_keys / VEA_QUANTIZE_ROWS;
    fused.parts_k_and_v = !job->keeps_qk && 2 * fused.heads * tiles <= VEA_FUSED_PIPELINES * call.grid[0];
    fused.progress.goal = (uint32_t)tiles << fused.parts_k_and_v;
    if (!job->keeps_qk)
        VEA_TRY(map_keys(call.gpu, launch, job, false, &fused.k));
    VEA_TRY(map_keys(call.gpu, launch, job, true, &fused.v));

    VEA_TRY(vea_sample_on_gpu(launch, screen, job, call.gpu, call.stream));
    call.image = &fused_image;
    call.arguments[2] = &fused;
    call.entry = entries[job->v.type == VEA_FLOATS_BF16][job->channels / 128];
    call.block[0] = VEA_FUSED_THREADS;
    call.block[1] = 1;
    call.shared_bytes = VEA_FUSED_SHARED_BYTES;
    call.starts_early = true;
    VEA_TRY(vea_gpu_launch(&call));
    if (!progress)
        return VEA_OK;
    int32_t architecture, multiprocessors;
    VEA_TRY(vea_gpu_traits(call.gpu, &architecture, &multiprocessors));
    progress->counts = fused.progress.counts;
    progress->goal = fused.progress.goal;
    progress->overlaps = call.grid[0] < multiprocessors;
    return VEA_OK;
}
