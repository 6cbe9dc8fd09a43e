/* The model of attention over a cache, which gives the bits of kernels/decode. */
#ifndef VEA_KV_CACHE_MODEL_H
#define VEA_KV_CACHE_MODEL_H

#include "kv_cache/pack.h"
#include "vea.h"

#include "decode/schedule.h"

/* Fills the job's spans and parts. */
vea_status vea_kv_model_attend(const vea_kv_step_job *job);

/* Merges the parts of the rows of one sequence's KV head, into `out` and `lse`. */
void vea_kv_model_merge(const vea_kv_step_job *job, int32_t unit);

#endif
