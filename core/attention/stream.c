/* From floats to the result in one call, which on a GPU only enqueues. */
#include <string.h>

#include "attention/checks.h"
#include "attention/guard.h"
#include "attention/guard_gpu.h"
#include "attention/plan.h"
#include "attention/problem_copy.h"
#include "attention/short.h"
#include "attention/workspace.h"
#include "cpu/rows.h"
#include "device/bad_lengths.h"
#include "device/tile_map.h"
#include "fail.h"
#include "mask/pattern.h"
#include "quantize/cpu.h"
#include "quantize/gpu.h"
#include "tensor/argument.h"
#include "tensor/borrowed.h"
#include "variants/variant.h"

static vea_status check_output(const char *name, const vea_tensor *output, const vea_problem *problem) {
    if (!vea_on_device(output, problem->q.device))
        return vea_fail(VEA_INVALID, "%s must be on q's device", name);
    VEA_TRY(vea_check_apart(name, output, "q", &problem->q));
    VEA_TRY(vea_check_apart(name, output, "k", &problem->k));
    VEA_TRY(vea_check_apart(name, output, "v", &problem->v));
    return vea_pattern_check_apart(name, output, problem->pattern);
}

static vea_status check_outputs(const vea_staged *staged, const vea_problem *problem,
                                const vea_attention_call *call) {
    const vea_sizes *sizes = &staged->plan.sizes;
    const vea_tensor *out = &call->out;
    int64_t shape[4];
    vea_rows_shape(problem->layout, sizes->batch, sizes->heads, sizes->q_len, sizes->v_dim, shape);
    VEA_TRY(vea_tensor_check(out, "out"));
    VEA_TRY(vea_check_out_dtype(staged->variant, out->dtype));
    VEA_TRY(vea_check_tensor("out", out, out->dtype, 4, shape));
    VEA_TRY(check_output("out", out, problem));
    if (out->shape[3] > 1 && out->stride[3] != 1)
        return vea_fail(VEA_INVALID, "out's channels must be adjacent: its last stride is not 1");
    if (!vea_given(&call->lse))
        return VEA_OK;
    VEA_TRY(vea_check_tensor("lse", &call->lse, VEA_F32, 3,
                             (int64_t[]){sizes->batch, sizes->heads, sizes->q_len}));
    VEA_TRY(check_output("lse", &call->lse, problem));
    VEA_TRY(vea_check_apart("lse", &call->lse, "out", out));
    return vea_tensor_is_contiguous(&call->lse) ? VEA_OK : vea_fail(VEA_INVALID, "lse must be contiguous");
}

static vea_status check_for_stream(const vea_staged *staged, const vea_problem *problem) {
    if (!vea_gpu_quantizer_reads(problem->q.dtype) || !vea_gpu_quantizer_reads(problem->k.dtype) ||
        !vea_gpu_quantizer_reads(problem->v.dtype))
        return vea_fail(VEA_UNSUPPORTED, "on a stream, q, k and v must have dtype f32, f16 or bf16");
    VEA_TRY(vea_variant_supports(staged->variant, staged->device.index, NULL));
    return vea_pattern_check_readable(problem->pattern, staged->device);
}

static vea_status check_hiding_bias(const vea_staged *staged, float bias) {
    if (bias == 0)
        return VEA_OK;
    if (!(bias <= VEA_FAINT_BIAS))
        return vea_fail(VEA_INVALID, "hiding_bias is %g, and must be 0 or at most %d", bias, VEA_FAINT_BIAS);
    if (staged->device.kind == VEA_CPU || !(staged->variant->info.features & VEA_FEATURE_GUARD))
        return vea_fail(VEA_UNSUPPORTED,
                        "only the Hopper kernels take hiding_bias, on a GPU: put -inf in the bias");
    return VEA_OK;
}

static vea_status refuse_with_kept_kv(const vea_quantize_plan *plan) {
    if (!plan->options.balance && !plan->options.smooth_q)
        return VEA_OK;
    return vea_fail(VEA_UNSUPPORTED, "K and V cannot be kept with %s, which depends on Q",
                    plan->options.balance ? "balance" : "smooth_q");
}

/* Leaves `staged` with the parts of the call, but no memory. */
static vea_status plan_call(const vea_variant *variant, const vea_problem *problem,
                            const vea_quantize_options *options, const vea_attention_call *call,
                            vea_staged *staged) {
    VEA_CHECK_GIVEN(call);
    VEA_TRY(vea_plan_quantization(variant, problem, options, &staged->plan));
    staged->plan.kv_is_kept = call->kept_kv.data || call->kept_kv.bytes;
    if (staged->plan.kv_is_kept)
        VEA_TRY(refuse_with_kept_kv(&staged->plan));
    VEA_TRY(vea_staged_start(staged, variant, problem->pattern, problem->q.device, call->splits));
    vea_choose_parts(staged, problem, vea_given(&call->lse));
    return VEA_OK;
}

static vea_share workspace_share(const vea_staged *staged) {
    return staged->plan.kv_is_kept ? VEA_CALL_SHARE : VEA_BOTH_SHARES;
}

/* The guard's parts follow the variant's. */
static size_t workspace_bytes(const vea_staged *staged, const vea_guard_plan *guard) {
    return vea_share_bytes(staged, workspace_share(staged)) +
           vea_share_bytes(&guard->second, VEA_BOTH_SHARES);
}

static vea_status lay_out_workspace(vea_staged *staged, vea_guard_plan *guard, vea_buffer workspace) {
    VEA_TRY(vea_check_buffer(staged->device, "the workspace", workspace, workspace_bytes(staged, guard)));
    vea_lay_out(&guard->second, VEA_BOTH_SHARES,
                vea_lay_out(staged, workspace_share(staged), workspace.data));
    return VEA_OK;
}

static vea_status lay_out_kept(vea_staged *staged, const char *name, vea_buffer kept) {
    VEA_TRY(vea_check_buffer(staged->device, name, kept, vea_share_bytes(staged, VEA_KV_SHARE)));
    vea_lay_out(staged, VEA_KV_SHARE, kept.data);
    return VEA_OK;
}

vea_status vea_attention_workspace(const vea_variant *variant, const vea_problem *problem,
                                   const vea_quantize_options *options, const vea_attention_call *call,
                                   size_t *bytes) {
    vea_staged staged = {0};
    vea_guard_plan guard;
    VEA_TRY(plan_call(variant, problem, options, call, &staged));
    VEA_TRY(vea_plan_guard(&staged, problem, &staged.plan.options, vea_given(&call->lse), &guard));
    *bytes = staged.device.kind == VEA_CPU ? 0 : workspace_bytes(&staged, &guard);
    return VEA_OK;
}

/* Release `staged` and `copy` even after a failure. */
static vea_status quantize_on_cpu(vea_staged *staged, const vea_problem *problem, vea_problem_copy *copy) {
    VEA_TRY(vea_pattern_check_values(problem->pattern, &staged->plan.sizes));
    VEA_TRY(vea_copy_problem(problem, staged->device, VEA_FOR_VARIANTS, copy));
    staged->mask = vea_mask_of(&copy->pattern, &staged->plan.sizes);
    VEA_TRY(vea_staged_allocate(staged));
    return vea_quantize_on_cpu(&copy->problem, &staged->plan, staged->parts);
}

/* `staged` is quantized. Release `guard` even after a failure. */
static vea_status attend_on_cpu(const vea_staged *staged, const vea_problem *problem,
                                const vea_attention_call *call, vea_guard_plan *guard) {
    const vea_sizes *sizes = &staged->plan.sizes;
    VEA_TRY(vea_plan_guard(staged, problem, &staged->plan.options, vea_given(&call->lse), guard));
    VEA_TRY(vea_staged_allocate(&guard->second));
    const vea_tensor out = vea_view_by_head(call->out, problem->layout);
    const vea_launch launch = vea_staged_launch(staged, &out, &call->lse);
    const vea_operands operands = vea_call_operands(staged, problem);
    return vea_run_model(staged, guard, &launch, &operands,
                         &(vea_window){.batches = sizes->batch, .heads = sizes->heads, .rows = sizes->q_len});
}

static vea_status quantize_on_gpu(const vea_staged *staged, const vea_problem *problem, vea_launch *launch,
                                  const vea_screen_job *screen, void *stream) {
    return vea_quantize_on_gpu(problem, &staged->plan, staged->parts, launch, stream, screen,
                               vea_starts_early(staged->variant, launch) ? &launch->progress : NULL);
}

static vea_status attend_on_gpu(vea_staged *staged, const vea_problem *problem,
                                const vea_attention_call *call) {
    const int32_t gpu = staged->device.index;
    const bool after_quantizer = !staged->plan.kv_is_kept;
    vea_guard_plan guard;
    VEA_TRY(check_for_stream(staged, problem));
    VEA_TRY(vea_plan_guard(staged, problem, &staged->plan.options, vea_given(&call->lse), &guard));
    VEA_TRY(lay_out_workspace(staged, &guard, call->workspace));
    const vea_tensor out = vea_view_by_head(call->out, problem->layout);
    vea_launch launch = vea_staged_launch(staged, &out, &call->lse);
    int32_t job_blocks;
    VEA_TRY(vea_choose_short(staged, problem, &launch, &job_blocks));
    if (job_blocks)
        return vea_attend_short(staged, &guard, problem, &launch, job_blocks, call->stream);
    if (call->hiding_bias != 0)
        launch.tile_map.hiding_bias = call->hiding_bias;
    VEA_TRY(vea_sort_tiles_on_gpu(&launch, gpu, call->stream));
    if (guard.problem && vea_is_all_full(&launch)) {
        const vea_guarded_launches launches = vea_guard_launches(&guard, &launch);
        VEA_TRY(vea_launch_all_full(&launches, gpu, call->stream));
    } else if (guard.problem) {
        vea_guarded_launches launches = vea_guard_launches(&guard, &launch);
        VEA_TRY(vea_quantize_second_on_gpu(&guard, &launches, call->stream));
        VEA_TRY(
            quantize_on_gpu(staged, problem, vea_first_launch(&launches), &launches.screen, call->stream));
        VEA_TRY(vea_launch_guarded(&launches, gpu, call->stream, after_quantizer));
    } else {
        VEA_TRY(quantize_on_gpu(staged, problem, &launch, NULL, call->stream));
        VEA_TRY(vea_variant_launch(staged->variant, &launch, gpu, call->stream, after_quantizer));
    }
    return vea_mark_bad_lengths_on_gpu(&launch, gpu, call->stream);
}

vea_status vea_attention(const vea_variant *variant, const vea_problem *problem,
                         const vea_quantize_options *options, const vea_attention_call *call) {
    vea_staged staged = {0};
    VEA_TRY(plan_call(variant, problem, options, call, &staged));
    VEA_TRY(check_outputs(&staged, problem, call));
    VEA_TRY(check_hiding_bias(&staged, call->hiding_bias));
    if (staged.plan.kv_is_kept)
        VEA_TRY(lay_out_kept(&staged, "kept_kv", call->kept_kv));
    if (staged.device.kind != VEA_CPU)
        return attend_on_gpu(&staged, problem, call);
    vea_guard_plan guard = {0};
    vea_problem_copy copy = {0};
    vea_status status = quantize_on_cpu(&staged, problem, &copy);
    if (status == VEA_OK)
        status = attend_on_cpu(&staged, &copy.problem, call, &guard);
    vea_staged_release(&staged);
    vea_staged_release(&guard.second);
    vea_problem_copy_release(&copy);
    return status;
}

/* ---- Keeping K and V ---- */

static vea_status check_key_pattern(const vea_pattern *pattern, const vea_sizes *sizes) {
    const uint32_t others = vea_pattern_features(pattern, sizes) & ~(VEA_FEATURE_MASK | VEA_FEATURE_V_DIM);
    if (!others && !pattern->causal)
        return VEA_OK;
    return vea_fail(VEA_UNSUPPORTED, "K and V are kept with kv_lens or a mask of the keys, and not with %s",
                    others ? vea_feature_name(others & -others) : "a causal mask");
}

static vea_status fill_kept(vea_staged *staged, const vea_problem *problem, vea_buffer kept, void *stream) {
    VEA_TRY(lay_out_kept(staged, "kept", kept));
    if (staged->device.kind == VEA_CPU) {
        vea_problem_copy copy = {0};
        memset(kept.data, 0, kept.bytes);
        const vea_status status = quantize_on_cpu(staged, problem, &copy);
        vea_staged_release(staged);
        vea_problem_copy_release(&copy);
        return status;
    }
    const vea_tensor absent = {0};
    VEA_TRY(check_for_stream(staged, problem));
    vea_lay_out(staged, VEA_CALL_SHARE, (char *)kept.data + vea_share_bytes(staged, VEA_KV_SHARE));
    const vea_launch launch = vea_staged_launch(staged, &absent, &absent);
    VEA_TRY(vea_sort_tiles_on_gpu(&launch, staged->device.index, stream));
    return vea_quantize_on_gpu(problem, &staged->plan, staged->parts, &launch, stream, NULL, NULL);
}

vea_status vea_keep_kv(const vea_variant *variant, const vea_problem *problem,
                       const vea_quantize_options *options, vea_buffer *kept, void *stream) {
    VEA_CHECK_GIVEN(problem);
    VEA_TRY(vea_check_floats("k", &problem->k));
    /* Each head's first key stands in for a query that sees all the keys that count. */
    vea_problem keys = *problem;
    keys.q =
        problem->k.rank == 4 ? vea_view_slice(problem->k, vea_row_axis(problem->layout), 0, 1) : problem->k;
    vea_staged staged = {0};
    VEA_TRY(plan_call(variant, &keys, options, &(vea_attention_call){.splits = 1}, &staged));
    VEA_TRY(refuse_with_kept_kv(&staged.plan));
    VEA_TRY(check_key_pattern(keys.pattern, &staged.plan.sizes));
    staged.parts[VEA_PART_Q] = staged.parts[VEA_PART_Q_SCALE] = (vea_tensor){0};
    if (staged.plan.keeps_qk)
        staged.parts[VEA_PART_K] = (vea_tensor){0};
    const size_t needed = vea_share_bytes(&staged, VEA_BOTH_SHARES);
    if (kept->data && kept->bytes < needed)
        return vea_fail(VEA_INVALID, "kept has %zu bytes, and must have %zu", kept->bytes, needed);
    kept->bytes = needed;
    return kept->data ? fill_kept(&staged, &keys, *kept, stream) : VEA_OK;
}
