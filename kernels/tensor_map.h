/* What the tensor memory accelerator knows of a tensor. Both C and CUDA read this file. */
#ifndef VEA_KERNELS_TENSOR_MAP_H
#define VEA_KERNELS_TENSOR_MAP_H

#include <stdint.h>

/* A CUtensorMap, with its size and alignment. */
typedef struct __attribute__((aligned(128))) vea_tensor_map {
    uint64_t opaque[16];
} vea_tensor_map;

#endif
