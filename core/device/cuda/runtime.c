/* Finding GPUs, and saying what to do about CUDA's errors. */
#include "device/cuda/runtime.h"

#include <pthread.h>

static vea_status driver_failure(void) {
    int driver = 0;
    (void)cudaDriverGetVersion(&driver);
    if (driver == 0)
        return vea_fail(VEA_DEVICE_ERROR, "no GPU: no NVIDIA driver is installed");
    return vea_fail(
        VEA_DEVICE_ERROR,
        "the NVIDIA driver runs CUDA up to %d.%d, and vea was built with %d.%d: update the driver, "
        "or build with an older toolkit",
        driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
}

static const char *remedy(cudaError_t error) {
    switch (error) {
    case cudaErrorIllegalAddress:
    case cudaErrorMisalignedAddress:
    case cudaErrorIllegalInstruction:
    case cudaErrorLaunchFailure:
    case cudaErrorLaunchTimeout:
    case cudaErrorHardwareStackError:
    case cudaErrorInvalidAddressSpace:
    case cudaErrorInvalidPc:
    case cudaErrorAssert:
        return "A kernel faulted, and this process can no longer use the GPU: start it again, under "
               "compute-sanitizer to find the line";
    case cudaErrorNoKernelImageForDevice:
        return "The kernel was not compiled for this GPU: `vea info` says what runs on it, and what is "
               "missing";
    case cudaErrorSymbolNotFound:
        return "Check the kernel's name, and that it is declared extern \"C\"";
    case cudaErrorInvalidValue:
    case cudaErrorInvalidConfiguration:
    case cudaErrorLaunchOutOfResources:
        return "Check the kernel's threads, registers and shared memory against the GPU's limits";
    default:
        return "Check the GPU with nvidia-smi";
    }
}

vea_status vea_cuda_status(cudaError_t error, const char *doing) {
    if (error == cudaSuccess)
        return VEA_OK;
    (void)cudaGetLastError(); /* or the next call would report it again */
    if (error == cudaErrorInsufficientDriver || error == cudaErrorStubLibrary)
        return driver_failure();
    if (error == cudaErrorNoDevice)
        return vea_fail(VEA_DEVICE_ERROR, "no GPU: the driver sees none (check CUDA_VISIBLE_DEVICES)");
    if (error == cudaErrorMemoryAllocation)
        return vea_fail(VEA_OUT_OF_MEMORY, "out of GPU memory while %s", doing);
    return vea_fail(VEA_DEVICE_ERROR, "CUDA failed while %s: %s. %s", doing, cudaGetErrorString(error),
                    remedy(error));
}

int32_t vea_cuda_version(void) {
    return CUDART_VERSION;
}

vea_status vea_gpu_count(int32_t *count) {
    *count = 0;
    return vea_cuda_status(cudaGetDeviceCount(count), "counting GPUs");
}

vea_status vea_cuda_check_ordinal(int32_t gpu) {
    int32_t count;
    VEA_TRY(vea_gpu_count(&count));
    if (gpu < 0 || gpu >= count)
        return vea_fail(VEA_DEVICE_ERROR, "there is no GPU %d: this machine has %d, counted from 0", gpu,
                        count);
    return VEA_OK;
}

static vea_driver_calls driver_calls;

static bool look_up(const char *name, void **call) {
    const cudaError_t error = cudaGetDriverEntryPointByVersion(name, call, 12000, cudaEnableDefault, NULL);
    driver_calls.lookup_error = error == cudaSuccess && !*call ? cudaErrorInsufficientDriver : error;
    return driver_calls.lookup_error == cudaSuccess;
}

static void look_up_driver_calls(void) {
    if (look_up("cuCtxGetCurrent", (void **)&driver_calls.get_context) &&
        look_up("cuCtxSetCurrent", (void **)&driver_calls.set_context))
        look_up("cuTensorMapEncodeTiled", (void **)&driver_calls.encode_tile_map);
}

const vea_driver_calls *vea_cuda_driver(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, look_up_driver_calls);
    return &driver_calls;
}
