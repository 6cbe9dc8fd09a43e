/* Settling what a variant is asked to do: its options, and which rows share a scale. */
#ifndef VEA_ATTENTION_PLAN_H
#define VEA_ATTENTION_PLAN_H

#include "quantize/plan.h"

/* Checks a problem, and a variant's options for it (NULL for its defaults). */
vea_status vea_plan_quantization(const vea_variant *variant, const vea_problem *problem,
                                 const vea_quantize_options *options, vea_quantize_plan *plan);

/* The same for a problem that has been checked, and has these sizes. */
vea_status vea_plan_checked(const vea_variant *variant, const vea_problem *problem, const vea_sizes *sizes,
                            const vea_quantize_options *options, vea_quantize_plan *plan);

/* Checks inputs, and gives as much of the plan that made them as a run needs. */
vea_status vea_plan_of_inputs(const vea_variant *variant, const vea_inputs *inputs, vea_quantize_plan *plan);

/* Whether a 16-bit kernel can read Q and K as they are. */
static inline bool vea_has_16_bit_qk(const vea_problem *problem) {
    return (problem->q.dtype == VEA_F16 || problem->q.dtype == VEA_BF16) &&
           problem->k.dtype == problem->q.dtype;
}

/* How many scales a head of so many rows has. */
int64_t vea_group_count(const vea_mask *mask, vea_groups groups, int32_t rows);

#endif
