/* Which rows share a scale. */
#ifndef VEA_ATTENTION_GRANULARITY_H
#define VEA_ATTENTION_GRANULARITY_H

#include "quantize/cpu.h"

/* Checks a problem, and a variant's options for it (NULL for its defaults). */
vea_status vea_plan_quantization(const vea_variant *variant, const vea_problem *problem,
                                 const vea_quantize_options *options, vea_quantize_plan *plan);

/* vea_inputs_granularity, for inputs that have been checked. */
vea_status vea_match_granularity(const vea_variant *variant, const vea_inputs *inputs, const vea_sizes *sizes,
                                 const vea_geometry *geometry, vea_granularity *granularity);

#endif
