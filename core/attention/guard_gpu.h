/* The guard's attention kernels. Launching them neither waits nor allocates. */
#ifndef VEA_ATTENTION_GUARD_GPU_H
#define VEA_ATTENTION_GUARD_GPU_H

#include "attention/guard_launches.h"

/* Each precision in turn; twice if there is a capture. The first launch has the quantizer's progress, and
 * `after_quantizer` is as for vea_variant_launch. */
vea_status vea_launch_guarded(const vea_guarded_launches *launches, int32_t gpu, void *stream,
                              bool after_quantizer);

/* Whether the sizes alone show that the screen gives every block to full precision. */
bool vea_is_all_full(const vea_launch *launch);

/* Enqueues the screen and the FP32 kernel, which is all that such a call needs. */
vea_status vea_launch_all_full(const vea_guarded_launches *launches, int32_t gpu, void *stream);

/* Its last step alone. With `starts_early` it takes SMs as the last kernel leaves them. */
vea_status vea_launch_full(const vea_guarded_launches *launches, int32_t gpu, void *stream,
                           bool starts_early);

#endif
