#include "attention/measure.h"

#include <math.h>

#include "cpu/sort.h"
#include "fail.h"

enum { MIN_SAMPLES = 10, MAX_SAMPLES = 10000, MAX_REPEATS = 100 };
static const double default_seconds = 0.5;
static const double sample_us = 500;  /* short launches are repeated up to this, to drown the events' cost */
static const double warm_share = 0.2; /* of the time, for the clocks to settle under load */
static const double steady_error = 0.001; /* the relative standard error at which sampling may stop... */
static const double steady_share = 0.4;   /* ...once it has had this much of the time */

typedef struct workload {
    vea_timed_work timed;
    vea_tensor flush; /* overwritten before each sample, to empty the L2 */
    int32_t repeats;
} workload;

static void summarise(double *samples, int32_t count, vea_timing *timing) {
    vea_sort(samples, count);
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
    if (work->timed.undo)
        VEA_TRY(work->timed.undo(work->timed.context));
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
    VEA_TRY(vea_stopwatch_new(gpu, work->timed.enqueue, work->timed.context, 1, &stopwatch));
    vea_status status = VEA_OK;
    for (int32_t trial = 0; trial < 2 && status == VEA_OK; trial++)
        status = take_sample(stopwatch, work, &spent_us, &once_us);
    vea_stopwatch_free(stopwatch);
    const int32_t most = work->timed.most_repeats ? work->timed.most_repeats : MAX_REPEATS;
    work->repeats = (int32_t)fmin(ceil(sample_us / once_us), most);
    return status;
}

static vea_status new_flush(int32_t gpu, vea_tensor *flush) {
    vea_gpu_info info;
    VEA_TRY(vea_gpu_query(gpu, &info));
    return vea_tensor_new(VEA_U8, (vea_device){VEA_CUDA, gpu}, 1, (int64_t[]){2 * info.l2_bytes}, flush);
}

vea_status vea_measure(const vea_timed_work *timed, const vea_bench_options *options, vea_timing *timing) {
    if (options->samples < 0 || options->samples > MAX_SAMPLES || !(options->seconds >= 0) ||
        isinf(options->seconds))
        return vea_fail(VEA_INVALID,
                        "samples must be at most %d, and seconds finite; neither may be negative",
                        MAX_SAMPLES);
    workload work = {.timed = *timed, .repeats = 1};
    double samples[MAX_SAMPLES];
    vea_stopwatch *stopwatch;
    VEA_TRY(timed->enqueue(timed->context, NULL)); /* loads the kernels, and reports a fault as itself */
    VEA_TRY(vea_gpu_synchronize(options->gpu, NULL));
    VEA_TRY(options->cold_l2 ? new_flush(options->gpu, &work.flush) : choose_repeats(&work, options->gpu));
    vea_status status =
        vea_stopwatch_new(options->gpu, timed->enqueue, timed->context, work.repeats, &stopwatch);
    if (status == VEA_OK) {
        status = collect(stopwatch, &work, options, samples, timing);
        vea_stopwatch_free(stopwatch);
    }
    vea_tensor_release(&work.flush);
    return status;
}
