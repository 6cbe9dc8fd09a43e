/* The one launch that takes the place of sampling, quantizing and attending where the inputs are short. */
#ifndef VEA_ATTENTION_SHORT_H
#define VEA_ATTENTION_SHORT_H

#include "attention/guard.h"

/* Sets the blocks of rows in each of its jobs, or 0 if it cannot take the call or would be slower. The bits
 * are the same either way. */
vea_status vea_choose_short(const vea_staged *staged, const vea_problem *problem, const vea_launch *launch,
                            int32_t *job_blocks);

/* Enqueues the whole call. */
vea_status vea_attend_short(const vea_staged *staged, const vea_guard_plan *guard, const vea_problem *problem,
                            const vea_launch *launch, int32_t job_blocks, void *stream);

#endif
