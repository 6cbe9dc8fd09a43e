/* Timing a kernel, alone or with quantization. docs/performance.md states the method. */
#include <math.h>
#include <stdlib.h>

#include "attention/checks.h"
#include "attention/problem_copy.h"
#include "attention/run.h"
#include "fail.h"
#include "mask/survey.h"
#include "tensor/argument.h"
#include "variants/variant.h"

enum { MIN_SAMPLES = 10, MAX_SAMPLES = 10000, MAX_REPEATS = 100 };
static const double default_seconds = 0.5;
static const double sample_us = 500;  /* short launches are repeated up to this, to drown the events' cost */
static const double warm_share = 0.2; /* of the time, for the clocks to settle under load */
static const double steady_error = 0.001; /* the relative standard error at which sampling may stop... */
static const double steady_share = 0.4;   /* ...once it has had this much of the time */

typedef struct workload {
    vea_enqueue *enqueue;
    const void *context;
    vea_tensor flush; /* overwritten before each sample, to empty the L2 */
    int32_t repeats;
} workload;

static int ascending(const void *a, const void *b) {
    const double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static void summarise(double *samples, int32_t count, vea_timing *timing) {
    qsort(samples, (size_t)count, sizeof *samples, ascending);
    const double median = (samples[(count - 1) / 2] + samples[count / 2]) / 2;
    *timing = (vea_timing){.median_us = median,
                           .min_us = samples[0],
                           .max_us = samples[count - 1],
                           .spread = (samples[3 * count / 4] - samples[count / 4]) / median,
                           .samples = count};
}

static vea_status take_sample(vea_stopwatch *stopwatch, const workload *work, double *spent_us,
                              double *per_call_us) {
    double microseconds;
    if (vea_interrupt_requested())
        return vea_fail(VEA_INTERRUPTED, "interrupted");
    VEA_TRY(vea_stopwatch_sample(stopwatch, work->flush.data, (size_t)work->flush.shape[0], &microseconds));
    *spent_us += fmax(microseconds, sample_us / 10); /* a sample costs the host about that much anyway */
    *per_call_us = microseconds / work->repeats;
    return VEA_OK;
}

static vea_status collect(vea_stopwatch *stopwatch, const workload *work, const vea_bench_options *options,
                          double *samples, vea_timing *timing) {
    const double budget_us = 1e6 * (options->seconds > 0 ? options->seconds : default_seconds);
    double spent_us = 0;
    while (spent_us < warm_share * budget_us)
        VEA_TRY(take_sample(stopwatch, work, &spent_us, &samples[0]));
    for (int32_t count = 1;; count++) {
        VEA_TRY(take_sample(stopwatch, work, &spent_us, &samples[count - 1]));
        if (options->samples ? count < options->samples : count % MIN_SAMPLES != 0)
            continue;
        summarise(samples, count, timing);
        const bool steady =
            spent_us > steady_share * budget_us && timing->spread < steady_error * sqrt(count);
        if (options->samples || steady || spent_us > budget_us || count == MAX_SAMPLES)
            return VEA_OK;
    }
}

static vea_status choose_repeats(workload *work, int32_t gpu) {
    vea_stopwatch *stopwatch;
    double spent_us = 0, once_us = sample_us;
    VEA_TRY(vea_stopwatch_new(gpu, work->enqueue, work->context, 1, &stopwatch));
    vea_status status = VEA_OK;
    for (int32_t trial = 0; trial < 2 && status == VEA_OK; trial++)
        status = take_sample(stopwatch, work, &spent_us, &once_us);
    vea_stopwatch_free(stopwatch);
    work->repeats = (int32_t)fmin(ceil(sample_us / once_us), MAX_REPEATS);
    return status;
}

static vea_status new_flush(int32_t gpu, vea_tensor *flush) {
    vea_gpu_info info;
    VEA_TRY(vea_gpu_query(gpu, &info));
    return vea_tensor_new(VEA_U8, (vea_device){VEA_CUDA, gpu}, 1, (int64_t[]){2 * info.l2_bytes}, flush);
}

static vea_status measure(vea_enqueue *enqueue, const void *context, const vea_bench_options *options,
                          vea_timing *timing) {
    if (options->samples < 0 || options->samples > MAX_SAMPLES || !(options->seconds >= 0) ||
        isinf(options->seconds))
        return vea_fail(VEA_INVALID,
                        "samples must be at most %d, and seconds finite; neither may be negative",
                        MAX_SAMPLES);
    workload work = {.enqueue = enqueue, .context = context, .repeats = 1};
    double samples[MAX_SAMPLES];
    vea_stopwatch *stopwatch;
    VEA_TRY(enqueue(context, NULL)); /* loads the kernels, and reports a fault as itself */
    VEA_TRY(vea_gpu_synchronize(options->gpu, NULL));
    VEA_TRY(options->cold_l2 ? new_flush(options->gpu, &work.flush) : choose_repeats(&work, options->gpu));
    vea_status status = vea_stopwatch_new(options->gpu, enqueue, context, work.repeats, &stopwatch);
    if (status == VEA_OK) {
        status = collect(stopwatch, &work, options, samples, timing);
        vea_stopwatch_free(stopwatch);
    }
    vea_tensor_release(&work.flush);
    return status;
}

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
        status = measure(enqueue_kernel, &run, options, timing);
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
        status = measure(enqueue_attention, &work, options, timing);
    if (status == VEA_OK)
        status = add_throughput(problem->pattern, &sizes, timing);
    vea_problem_copy_release(&work.copy);
    vea_tensor_release(&work.call.out);
    vea_tensor_release(&work.workspace);
    return status;
}
