#include "device/cuda/visit.h"

/* The context is put back through the driver. The runtime's own way back, cudaSetDevice, would start a
 * context on GPU 0 for a thread that had none, and would lose one that the caller made. */
cudaError_t vea_cuda_visit_begin(int32_t gpu, vea_cuda_visit *visit) {
    const vea_driver_calls *driver = vea_cuda_driver();
    if (driver->lookup_error != cudaSuccess)
        return driver->lookup_error;
    if (driver->get_context(&visit->context) != CUDA_SUCCESS)
        return cudaErrorInitializationError;
    /* In this order, since a runtime call may start GPU 0 in a thread that has no context. */
    cudaError_t error = cudaSetDevice(gpu);
    visit->capture_mode = cudaStreamCaptureModeRelaxed;
    if (error == cudaSuccess)
        error = cudaThreadExchangeStreamCaptureMode(&visit->capture_mode);
    visit->begun = error == cudaSuccess;
    if (!visit->begun)
        (void)driver->set_context(visit->context);
    return error;
}

void vea_cuda_visit_end(vea_cuda_visit *visit) {
    if (!visit->begun)
        return;
    (void)cudaThreadExchangeStreamCaptureMode(&visit->capture_mode);
    (void)vea_cuda_driver()->set_context(visit->context);
}
