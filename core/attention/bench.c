/* Timing a kernel, alone or with quantization. */
#include "attention/checks.h"
#include "attention/measure.h"
#include "attention/problem_copy.h"
#include "attention/run.h"
#include "fail.h"
#include "mask/survey.h"
#include "tensor/argument.h"
#include "variants/variant.h"

/* Two operations for each score that is seen, and each channel of K and of V. */
static vea_status add_throughput(const vea_pattern *pattern, const vea_sizes *sizes, vea_timing *timing) {
    double scores;
    VEA_TRY(vea_count_scores(pattern, sizes, &scores));
    timing->tops = 2 * scores * (sizes->head_dim + sizes->v_dim) / timing->median_us * 1e-6;
    return VEA_OK;
}

static vea_status enqueue_kernel(const void *run, void *stream) {
    return vea_enqueue_run(run, stream);
}

vea_status vea_bench(const vea_variant *variant, const vea_inputs *inputs, const vea_bench_options *options,
                     vea_timing *timing) {
    VEA_CHECK_GIVEN(options);
    const vea_run_options run_options = {.device = {VEA_CUDA, options->gpu},
                                         .capture = options->capture,
                                         .out_dtype = options->out_dtype,
                                         .splits = options->splits};
    vea_prepared_run run;
    vea_status status = vea_prepare_run(variant, inputs, &run_options, &run);
    if (status == VEA_OK)
        status = vea_measure(&(vea_timed_work){.enqueue = enqueue_kernel, .context = &run}, options, timing);
    if (status == VEA_OK)
        status = add_throughput(inputs->pattern, &run.inputs.staged.plan.sizes, timing);
    vea_prepared_run_release(&run);
    return status;
}

typedef struct attention_work {
    const vea_variant *variant;
    const vea_quantize_options *options;
    vea_problem_copy copy;
    vea_attention_call call;
    vea_tensor workspace;
} attention_work;

static vea_status enqueue_attention(const void *context, void *stream) {
    const attention_work *work = context;
    vea_attention_call call = work->call;
    call.stream = stream;
    return vea_attention(work->variant, &work->copy.problem, work->options, &call);
}

static vea_status prepare_attention(const vea_problem *problem, const vea_sizes *sizes,
                                    const vea_bench_options *options, attention_work *work) {
    const vea_device device = {VEA_CUDA, options->gpu};
    vea_attention_call *call = &work->call;
    *call = (vea_attention_call){.splits = options->splits};
    VEA_TRY(vea_pattern_check_values(problem->pattern, sizes));
    VEA_TRY(vea_copy_problem(problem, device, VEA_FOR_VARIANTS, &work->copy));
    VEA_TRY(vea_attention_workspace(work->variant, &work->copy.problem, work->options, call,
                                    &call->workspace.bytes));
    VEA_TRY(vea_tensor_new(VEA_U8, device, 1, (int64_t[]){(int64_t)call->workspace.bytes}, &work->workspace));
    call->workspace.data = work->workspace.data;
    int64_t shape[4];
    vea_rows_shape(problem->layout, sizes->batch, sizes->heads, sizes->q_len, sizes->v_dim, shape);
    return vea_tensor_new(options->out_dtype ? options->out_dtype : VEA_BF16, device, 4, shape, &call->out);
}

vea_status vea_bench_attention(const vea_variant *variant, const vea_problem *problem,
                               const vea_quantize_options *quantize, const vea_bench_options *options,
                               vea_timing *timing) {
    vea_sizes sizes = {0};
    VEA_CHECK_GIVEN(options);
    VEA_TRY(vea_problem_sizes(problem, &sizes));
    if (options->capture)
        return vea_fail(VEA_UNSUPPORTED, "capture can be timed for the kernel alone, not with quantization");
    attention_work work = {.variant = variant, .options = quantize};
    vea_status status = prepare_attention(problem, &sizes, options, &work);
    if (status == VEA_OK)
        status =
            vea_measure(&(vea_timed_work){.enqueue = enqueue_attention, .context = &work}, options, timing);
    if (status == VEA_OK)
        status = add_throughput(problem->pattern, &sizes, timing);
    vea_problem_copy_release(&work.copy);
    vea_tensor_release(&work.call.out);
    vea_tensor_release(&work.workspace);
    return status;
}
