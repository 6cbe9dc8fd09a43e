/* A run that is ready to launch, for vea_run and for timing. */
#ifndef VEA_ATTENTION_RUN_H
#define VEA_ATTENTION_RUN_H

#include "attention/guard.h"
#include "attention/problem_copy.h"
#include "attention/staged_inputs.h"

typedef struct vea_prepared_run {
    vea_staged_inputs inputs;
    vea_problem_copy floats; /* for the guard */
    vea_guard_plan guard;
    vea_launch launch;
    vea_tensor out, lse; /* what the launch writes; `out` is [batch, head, row, channel] */
    vea_run_result result;
} vea_prepared_run;

/* Release `run` even after a failure. */
vea_status vea_prepare_run(const vea_variant *variant, const vea_inputs *inputs,
                           const vea_run_options *options, vea_prepared_run *run);
void vea_prepared_run_release(vea_prepared_run *run);

/* Sorts the tiles and launches the kernel. Neither waits nor allocates. */
vea_status vea_enqueue_run(const vea_prepared_run *run, void *stream);

#endif
