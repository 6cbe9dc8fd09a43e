/* Running a job of the cache on its device. */
#ifndef VEA_KV_CACHE_LAUNCH_H
#define VEA_KV_CACHE_LAUNCH_H

#include "cpu/tasks.h"

/* What a team does: a kernel of kernels/decode/kv_cache.cu, and the same on the CPU. */
typedef struct vea_kv_work {
    const char *kernel;
    vea_task *task;
    bool starts_early; /* the kernel waits for the one before it by itself */
} vea_kv_work;

vea_status vea_kv_launch(const vea_kv_work *work, const void *job, int64_t teams, vea_device device,
                         void *stream);

/* Refuses a tensor that is not contiguous, of this dtype and shape, and on the device. */
vea_status vea_kv_check_contiguous(const char *name, const vea_tensor *tensor, vea_dtype dtype, int32_t rank,
                                   const int64_t *shape, vea_device device);

#endif
