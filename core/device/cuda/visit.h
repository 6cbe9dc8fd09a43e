/* Working on a GPU from a thread that has CUDA state of its own, as PyTorch's do. */
#ifndef VEA_DEVICE_CUDA_VISIT_H
#define VEA_DEVICE_CUDA_VISIT_H

#include "device/cuda/runtime.h"

typedef struct vea_cuda_visit {
    bool suits_capture; /* the visitor does only what a capture allows, which makes the visit quicker */
    /* What the thread gets back when the visit ends. */
    bool moved, relaxed;
    CUcontext context;
    enum cudaStreamCaptureMode capture_mode;
} vea_cuda_visit;

/* Makes the GPU's primary context current, and lets the thread allocate and free while some stream is being
 * captured. Neither this nor `end` touches vea_last_error(). End the visit even if this fails. */
cudaError_t vea_cuda_visit_begin(int32_t gpu, vea_cuda_visit *visit);
void vea_cuda_visit_end(vea_cuda_visit *visit);

/* The same, with a message for its failure. */
vea_status vea_cuda_visit_or_fail(int32_t gpu, vea_cuda_visit *visit);

#define VEA_VISIT(name, ...) __attribute__((cleanup(vea_cuda_visit_end))) vea_cuda_visit name = {__VA_ARGS__}

/* Visits `gpu` until the end of the enclosing block, or returns the failure. */
#define VEA_ON_GPU(gpu, ...) \
    VEA_VISIT(visit, __VA_ARGS__); \
    VEA_TRY(vea_cuda_visit_or_fail(gpu, &visit))

#endif
