/* Timing work on a GPU. docs/performance.md states the method. */
#ifndef VEA_ATTENTION_MEASURE_H
#define VEA_ATTENTION_MEASURE_H

#include "device/gpu.h"

typedef struct vea_timed_work {
    vea_enqueue *enqueue;
    const void *context;
    vea_status (*undo)(const void *context); /* optional: done before each sample, and not timed */
    int32_t most_repeats;                    /* optional: within a sample */
} vea_timed_work;

/* Fills in all of `timing` but its `tops`. */
vea_status vea_measure(const vea_timed_work *timed, const vea_bench_options *options, vea_timing *timing);

#endif
