/* Timing a whole step of a cache. A sample repeats the step, so the cache grows as it does in decoding. */
#include "attention/measure.h"
#include "kv_cache/layout.h"
#include "tensor/argument.h"

#include "kv_cache/bench.ffi.h"

typedef struct timed_step {
    const vea_kv_cache *cache;
    const vea_kv_step *step;
    const vea_tensor *lengths;
} timed_step;

static vea_status enqueue_step(const void *context, void *stream) {
    const timed_step *timed = context;
    vea_kv_step step = *timed->step;
    step.stream = stream;
    return vea_kv_run_step(timed->cache, &step);
}

static vea_status take_back(const void *context) {
    const timed_step *timed = context;
    VEA_TRY(vea_kv_crop(timed->cache, timed->lengths, NULL));
    return vea_kv_check(timed->cache, NULL, NULL);
}

vea_status vea_kv_bench(const vea_kv_cache *cache, const vea_kv_step *step, const vea_tensor *lengths,
                        const vea_bench_options *options, vea_timing *timing) {
    const timed_step timed = {cache, step, lengths};
    const int32_t tokens = (int32_t)step->q.shape[2];
    const vea_timed_work work = {.enqueue = enqueue_step,
                                 .context = &timed,
                                 .undo = take_back,
                                 .most_repeats =
                                     vea_max(VEA_RECENT / tokens, 1)}; /* so a crop leaves no trace */
    return vea_measure(&work, options, timing);
}
