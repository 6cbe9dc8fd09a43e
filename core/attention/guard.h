/* A guarded call: what it needs beside the staged inputs of its variant, and the order of its steps. */
#ifndef VEA_ATTENTION_GUARD_H
#define VEA_ATTENTION_GUARD_H

#include "attention/guard_launches.h"
#include "attention/staged.h"

typedef struct vea_guard_plan {
    const vea_problem *problem; /* on the device that runs it; NULL without the guard */
    /* Has the guard's blocks. Behind an INT8 variant it also has Q and K in 16 bits, but never V. */
    vea_staged second;
    vea_screen_job screen;
    float most_wide_slope, v_range;
    bool fills_range;
} vea_guard_plan;

/* Leaves `guard->second` with its parts, but no memory. `options` are those that `first` is quantized with,
 * and do nothing unless they ask for the guard. */
vea_status vea_plan_guard(const vea_staged *first, const vea_problem *problem,
                          const vea_quantize_options *options, bool wants_lse, vea_guard_plan *guard);

/* Once both have their memory. `first` is the variant's own launch. */
vea_guarded_launches vea_guard_launches(const vea_guard_plan *guard, const vea_launch *first);

/* Makes the second Q and K, unless the caller's will do. The tiles are sorted. */
vea_status vea_quantize_second_on_gpu(const vea_guard_plan *guard, const vea_guarded_launches *launches,
                                      void *stream);

/* vea_model_run, with the guard if it is planned. `first` is quantized already. */
vea_status vea_run_model(const vea_staged *first, const vea_guard_plan *guard, const vea_launch *launch,
                         const vea_operands *operands, const vea_window *work);

#endif
