/* The launch shape of full.cu and its choice of a format, for it and for the core. */
#ifndef VEA_KERNELS_GUARD_FULL_SHAPE_H
#define VEA_KERNELS_GUARD_FULL_SHAPE_H

#include "guard.h"

enum { VEA_FULL_THREADS = 128, VEA_FULL_BLOCKS_AN_SM = 2, VEA_FULL_SHARED_BYTES = 108 * 1024 };
enum { VEA_FULL_TEAM = 8 }; /* thread blocks in a cluster */

/* Q, K and V are multiplied as they are if they share a 16-bit type, and else as f32. */
VEA_INLINE int32_t vea_full_type(const vea_screen_job *job) {
    const int32_t type = job->q.type;
    return type == job->k.type && type == job->v.type && type != VEA_FLOATS_F64 ? type : VEA_FLOATS_F32;
}

#endif
