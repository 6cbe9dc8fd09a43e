/* The device interface of a build without CUDA: there is never a GPU. */
#include "device/gpu.h"
#include "device/memory.h"
#include "fail.h"

/* The signatures are those of the real calls. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
// NOLINTBEGIN(misc-unused-parameters,readability-non-const-parameter)

static vea_status no_cuda(void) {
    return vea_fail(VEA_DEVICE_ERROR, "no GPU: this build has no kernels (with nvcc 12.8 or later, ./vea "
                                      "adds them where it finds a GPU, or under VEA_GPUS=all)");
}

const char *vea_built_gpus(void) {
    return "";
}

int32_t vea_cuda_version(void) {
    return 0;
}

vea_status vea_gpu_count(int32_t *count) {
    *count = 0;
    return no_cuda();
}

vea_status vea_gpu_query(int32_t index, vea_gpu_info *info) {
    return no_cuda();
}

vea_status vea_gpu_traits(int32_t gpu, int32_t *architecture, int32_t *multiprocessors) {
    return no_cuda();
}

vea_status vea_gpu_synchronize(int32_t index, void *stream) {
    return no_cuda();
}

vea_status vea_gpu_alloc(int32_t gpu, size_t bytes, void **memory) {
    return no_cuda();
}

void vea_gpu_free(int32_t gpu, void *memory) {}

vea_status vea_gpu_fill(int32_t gpu, void *memory, int byte, size_t bytes) {
    return no_cuda();
}

vea_status vea_gpu_transfer(int32_t gpu, void *target, const void *source, size_t bytes) {
    return no_cuda();
}

vea_status vea_gpu_check_pointer(int32_t gpu, const void *memory, const char *name) {
    return no_cuda();
}

vea_status vea_gpu_launch(const vea_kernel_call *call) {
    return no_cuda();
}

vea_status vea_gpu_attributes(const vea_kernel_call *call, vea_attributes *attributes) {
    return no_cuda();
}

vea_status vea_gpu_clear(int32_t gpu, void *memory, size_t bytes, void *stream) {
    return no_cuda();
}

vea_status vea_gpu_tensor_map(int32_t gpu, const vea_boxed_tensor *tensor, void *map) {
    return no_cuda();
}

vea_status vea_stopwatch_new(int32_t gpu, vea_enqueue *enqueue, const void *context, int32_t repeats,
                             vea_stopwatch **stopwatch) {
    return no_cuda();
}

vea_status vea_stopwatch_sample(vea_stopwatch *stopwatch, void *flush, size_t flush_bytes,
                                double *microseconds) {
    return no_cuda();
}

void vea_stopwatch_free(vea_stopwatch *stopwatch) {}

// NOLINTEND(misc-unused-parameters,readability-non-const-parameter)
