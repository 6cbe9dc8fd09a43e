#include "quantize/gpu_flow.h"

#include <stdlib.h>

#include "cpu/tasks.h"
#include "fail.h"

VEA_EMBEDDED_IMAGE(flow);

enum { CLEARING_THREADS = 128 };

/* In items: how far a stage runs ahead of the next, so that no crew waits. */
enum { SURVEY_LEAD = 200, SUMMARY_LEAD = 100 };

static int64_t bytes_of_summaries(const vea_sight *sight) {
    return (int64_t)sight->sequences * sight->kv_heads * (int64_t)sizeof(vea_head_summary);
}

/* After the summaries come the heads' counts, and then the tickets. */
int64_t vea_flow_bytes(const vea_sight *sight) {
    return bytes_of_summaries(sight) +
           ((int64_t)sight->batch * sight->kv_heads + 1) * VEA_COUNT_WORDS * (int64_t)sizeof(uint32_t);
}

static bool can_flow(const vea_launch *launch, const vea_quantize_job *job) {
    const bool takes_k = job->code_type == 0 && launch->k_scale.span == VEA_QUANTIZE_ROWS &&
                         job->k_clip >= 1 &&
                         (!launch->q_recipe.factors ||
                          (launch->k_scale.ways > 1 && job->channels <= VEA_FLOW_CHANGED_CHANNELS));
    return !job->smooth_v && launch->padded_keys % VEA_QUANTIZE_ROWS == 0 && (job->keeps_qk || takes_k);
}

/* As measured on an H100 and an H200. Small calls do not repay this kernel's slow start. Attention gains from
 * running beside it only if heads are many, and its work on each is the larger. */
static int32_t fastest_count(const vea_launch *launch, int32_t multiprocessors, bool is_followed) {
    const int64_t heads = (int64_t)launch->sight.sequences * launch->kv_heads;
    const int64_t keys = (int64_t)launch->batch * launch->kv_heads * launch->kv_len;
    const int64_t rows_a_head = (int64_t)launch->batch * launch->heads * launch->q_len / heads;
    if (keys < 32768 || keys <= 256 * heads)
        return 0;
    const bool overlaps =
        is_followed && heads >= 20 && rows_a_head >= (launch->q_recipe.factors ? 2048 : 256);
    return overlaps ? multiprocessors * 2 / 5 : multiprocessors;
}

vea_status vea_choose_flow(const vea_launch *launch, const vea_quantize_job *job, int32_t multiprocessors,
                           bool is_followed, int32_t *taken) {
    const char *asked = getenv("VEA_QUANTIZER_SMS");
    long count = fastest_count(launch, multiprocessors, is_followed);
    if (asked && *asked) {
        char *end;
        count = strtol(asked, &end, 10);
        if (*end || count < 0 || count > multiprocessors)
            return vea_fail(VEA_INVALID, "VEA_QUANTIZER_SMS must be a whole number from 0 to %d",
                            multiprocessors);
    }
    *taken = can_flow(launch, job) ? (int32_t)count : 0;
    return VEA_OK;
}

static vea_status map_keys(int32_t gpu, const vea_launch *launch, const vea_floats *floats, int32_t channels,
                           int32_t box_channels, vea_tensor_map *map) {
    vea_boxed_tensor tensor =
        vea_box_floats(floats, (int64_t[]){channels, launch->kv_len, launch->kv_heads, launch->batch},
                       (int32_t[]){box_channels, VEA_QUANTIZE_ROWS, 1});
    tensor.unswizzled = true;
    return vea_gpu_tensor_map(gpu, &tensor, map);
}

static void plan_flow(const vea_launch *launch, const vea_quantize_job *job, vea_flow *flow) {
    const int32_t tensors = job->keeps_qk ? 1 : 2;
    flow->items[0] = tensors * job->chunks;
    flow->items[1] = launch->sight.sequences / launch->batch;
    flow->items[2] = launch->padded_keys / VEA_QUANTIZE_ROWS;
    const int32_t items = flow->items[0] + flow->items[1] + flow->items[2];
    flow->progress.goal = (uint32_t)items;
    flow->lags[1] = (int32_t)vea_pieces(SURVEY_LEAD, items);
    flow->lags[2] = flow->lags[1] + (int32_t)vea_pieces(SUMMARY_LEAD, items);
}

vea_status vea_launch_flow(vea_kernel_call call, void *memory, vea_quantize_job *job,
                           vea_progress *progress) {
    static const char *const entries[][3] = {{"vea_flow_f16_8", "vea_flow_f16_16", "vea_flow_f16_32"},
                                             {"vea_flow_bf16_8", "vea_flow_bf16_16", "vea_flow_bf16_32"}};
    const vea_launch *launch = call.arguments[0];
    vea_flow flow = {.heads = launch->batch * launch->kv_heads};
    job->summaries = memory;
    flow.progress.counts = (uint32_t *)((char *)memory + bytes_of_summaries(&launch->sight));
    flow.tickets = vea_count_of(&flow.progress, flow.heads);
    plan_flow(launch, job, &flow);
    if (!job->keeps_qk)
        VEA_TRY(map_keys(call.gpu, launch, &job->k, launch->head_dim, job->channels, &flow.k));
    VEA_TRY(map_keys(call.gpu, launch, &job->v, launch->v_dim, job->channels, &flow.v));

    call.image = &flow_image;
    call.arguments[2] = &flow;
    VEA_TRY(vea_gpu_launch(&(vea_kernel_call){.image = call.image,
                                              .entry = "vea_start_flow",
                                              .gpu = call.gpu,
                                              .stream = call.stream,
                                              .grid = {vea_pieces(flow.heads, CLEARING_THREADS)},
                                              .block = {CLEARING_THREADS},
                                              .arguments = {launch, job, &flow}}));
    call.entry = entries[job->v.type == VEA_FLOATS_BF16][job->channels / 128];
    call.block[0] = VEA_FLOW_THREADS;
    call.block[1] = 1;
    call.shared_bytes = VEA_FLOW_SHARED_BYTES;
    call.starts_early = true;
    VEA_TRY(vea_gpu_launch(&call));
    if (progress) {
        progress->counts = flow.progress.counts;
        progress->goal = flow.progress.goal;
    }
    return VEA_OK;
}
