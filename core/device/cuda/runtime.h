/* What the files that call CUDA share: its errors in vea's words, and the driver's calls. */
#ifndef VEA_DEVICE_CUDA_RUNTIME_H
#define VEA_DEVICE_CUDA_RUNTIME_H

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "fail.h"

/* `doing` completes "while ...". */
vea_status vea_cuda_status(cudaError_t error, const char *doing);

vea_status vea_cuda_check_ordinal(int32_t gpu);

/* Driver calls are found at run time, so that the program starts where there is no driver to link against. */
typedef struct vea_driver_calls {
    cudaError_t lookup_error; /* the calls can be made only if this is cudaSuccess */
    __typeof__(cuCtxGetCurrent) *get_context;
    __typeof__(cuCtxSetCurrent) *set_context;
    __typeof__(cuTensorMapEncodeTiled) *encode_tile_map;
} vea_driver_calls;

const vea_driver_calls *vea_cuda_driver(void);

#endif
