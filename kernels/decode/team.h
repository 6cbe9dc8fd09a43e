/* What lets one text run as a thread block on the GPU and as a single thread on the CPU. The cache's
 * bookkeeping and its copies are written so. Its arithmetic is not: the model has its own. */
#ifndef VEA_KERNELS_DECODE_TEAM_H
#define VEA_KERNELS_DECODE_TEAM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "min_max.h"

#ifdef __CUDACC__
#define VEA_TEAM __device__ __forceinline__
#define VEA_EACH(i, count) for (int32_t i = threadIdx.x; i < (count); i += blockDim.x)
#define VEA_BARRIER() __syncthreads()
#define VEA_FETCH_ADD(counter, amount) atomicAdd(counter, amount)
#else
#define VEA_TEAM static inline
#define VEA_EACH(i, count) for (int32_t i = 0; (i) < (count); (i)++)
#define VEA_BARRIER()
#define VEA_FETCH_ADD(counter, amount) vea_fetch_add(counter, amount)

static inline int32_t vea_fetch_add(int32_t *counter, int32_t amount) {
    *counter += amount;
    return *counter - amount;
}
#endif

/* One thread of the team does the statement that follows. */
#define VEA_ONCE VEA_EACH(once, 1)

VEA_TEAM int32_t vea_ceil_div(int32_t count, int32_t piece) {
    return (count + piece - 1) / piece;
}

#endif
