/* The launch shape and third argument of short.cu's kernels, for them and for the core. */
#ifndef VEA_KERNELS_SM90_SHORT_SHAPE_H
#define VEA_KERNELS_SM90_SHORT_SHAPE_H

#include "contract.h"
#include "sm90/shape.h"

enum {
    SHORT_JOB_BLOCKS = 8, /* at most */
    SHORT_JOBS = 32       /* of one thread block, which keeps a bit for each */
};

/* The warpgroups that attend. Two more code K and V. */
#define SHORT_CONSUMERS(dim) ((dim) == 64 ? 3 : 2)
#define SHORT_THREADS(dim) (128 * (SHORT_CONSUMERS(dim) + 2))

/* Each holds one tile of K or of V. A job with more blocks than there are consumers must fit in them. */
#define SHORT_BUFFERS(dim) ((dim) == 64 ? 10 : 5)

/* The second argument is a hopper_plan with its maps, which are of the caller's tensors, and with `jobs`,
 * `job_blocks`, `kv_group` and `pooled_rows`. */
typedef struct short_call {
    vea_screen_job screen;
    hopper_divisor kv_heads, all_kv_heads; /* the second counts through the batch */
    uint32_t mixed_jobs; /* a KV head's jobs, if its blocks are dealt to them back and forth; or 0 */
    int32_t centres_k;
    float k_clip, v_range;
    vea_launch qk16; /* for what the guard takes from INT8; or the first argument again, if that is 16-bit */
} short_call;

#endif
