/* The argument of FP64 attention. The grid is (batches * heads * row blocks, channel chunks). */
#ifndef VEA_KERNELS_EXACT_JOB_H
#define VEA_KERNELS_EXACT_JOB_H

#include "contract.h"
#include "floats.h"

enum { VEA_EXACT_ROWS = 64, VEA_EXACT_CHANNELS = 128, VEA_EXACT_THREADS = 256 };

typedef struct vea_exact_job {
    vea_floats q, k, v;
    vea_mask mask;
    double *out, *lse; /* cover `work` alone */
    int64_t out_stride[3];
    vea_window work;
    int32_t head_dim, v_dim;
    int32_t first_block, blocks; /* of a head's rows, as pieces */
} vea_exact_job;

#endif
