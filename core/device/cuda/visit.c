#include "device/cuda/visit.h"

#include <pthread.h>

/* The runtime's own way back, cudaSetDevice, would start a context on GPU 0 for a thread that had none, and
 * would lose one that the caller made. */
static __typeof__(cuCtxGetCurrent) *get_context;
static __typeof__(cuCtxSetCurrent) *set_context;
static cudaError_t lookup_error;

static void look_up_context_calls(void) {
    lookup_error = vea_cuda_driver_call("cuCtxGetCurrent", (void **)&get_context);
    if (lookup_error == cudaSuccess)
        lookup_error = vea_cuda_driver_call("cuCtxSetCurrent", (void **)&set_context);
}

cudaError_t vea_cuda_visit_begin(int32_t gpu, vea_cuda_visit *visit) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, look_up_context_calls);
    if (lookup_error != cudaSuccess)
        return lookup_error;
    if (get_context(&visit->context) != CUDA_SUCCESS)
        return cudaErrorInitializationError;
    /* In this order, since a runtime call may start GPU 0 in a thread that has no context. */
    cudaError_t error = cudaSetDevice(gpu);
    visit->capture_mode = cudaStreamCaptureModeRelaxed;
    if (error == cudaSuccess)
        error = cudaThreadExchangeStreamCaptureMode(&visit->capture_mode);
    visit->begun = error == cudaSuccess;
    if (!visit->begun)
        (void)set_context(visit->context);
    return error;
}

void vea_cuda_visit_end(vea_cuda_visit *visit) {
    if (!visit->begun)
        return;
    (void)cudaThreadExchangeStreamCaptureMode(&visit->capture_mode);
    (void)set_context(visit->context);
}
