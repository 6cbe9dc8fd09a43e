#include "device/cuda/visit.h"

/* The primary context of the GPU that this thread last visited. A caller is mostly there already. */
static _Thread_local struct {
    int32_t gpu;
    CUcontext context;
} latest;

static cudaError_t move_to(int32_t gpu) {
    const cudaError_t error = cudaSetDevice(gpu);
    latest.gpu = gpu;
    if (error != cudaSuccess || vea_cuda_driver()->get_context(&latest.context) != CUDA_SUCCESS)
        latest.context = NULL;
    return error;
}

/* The context is put back through the driver. The runtime's own way back, cudaSetDevice, would start a
 * context on GPU 0 for a thread that had none, and would lose one that the caller made. */
cudaError_t vea_cuda_visit_begin(int32_t gpu, vea_cuda_visit *visit) {
    const vea_driver_calls *driver = vea_cuda_driver();
    if (driver->lookup_error != cudaSuccess)
        return driver->lookup_error;
    if (driver->get_context(&visit->context) != CUDA_SUCCESS)
        return cudaErrorInitializationError;
    visit->moved = !visit->context || visit->context != latest.context || gpu != latest.gpu;
    /* In this order, since a runtime call may start GPU 0 in a thread that has no context. */
    cudaError_t error = visit->moved ? move_to(gpu) : cudaSuccess;
    if (error != cudaSuccess || visit->suits_capture)
        return error;
    visit->capture_mode = cudaStreamCaptureModeRelaxed;
    error = cudaThreadExchangeStreamCaptureMode(&visit->capture_mode);
    visit->relaxed = error == cudaSuccess;
    return error;
}

void vea_cuda_visit_end(vea_cuda_visit *visit) {
    if (visit->relaxed)
        (void)cudaThreadExchangeStreamCaptureMode(&visit->capture_mode);
    if (visit->moved)
        (void)vea_cuda_driver()->set_context(visit->context);
}

vea_status vea_cuda_visit_or_fail(int32_t gpu, vea_cuda_visit *visit) {
    const vea_status status = vea_cuda_status(vea_cuda_visit_begin(gpu, visit), "choosing the GPU");
    if (status != VEA_OK)
        VEA_TRY(vea_cuda_check_ordinal(gpu)); /* which says more */
    return status;
}
