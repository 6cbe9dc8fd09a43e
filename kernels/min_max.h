/* The lesser and the greater of two counts. Both C and CUDA read this file. */
#ifndef VEA_KERNELS_MIN_MAX_H
#define VEA_KERNELS_MIN_MAX_H

#include "mask.h"

VEA_INLINE int32_t vea_min(int32_t a, int32_t b) {
    return a < b ? a : b;
}

VEA_INLINE int32_t vea_max(int32_t a, int32_t b) {
    return a > b ? a : b;
}

#endif
