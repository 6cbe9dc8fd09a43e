/* Device memory. Every call waits, so that work on any stream sees what it did. */
#include "device/cuda/visit.h"
#include "device/gpu.h"
#include "device/memory.h"
#include "system/memory.h"

vea_status vea_gpu_alloc(int32_t gpu, size_t bytes, void **memory) {
    VEA_ON_GPU(gpu);
    const cudaError_t error = cudaMalloc(memory, bytes ? bytes : 1);
    if (error == cudaErrorMemoryAllocation) {
        size_t free_bytes = 0, total_bytes = 0;
        (void)cudaGetLastError();
        (void)cudaMemGetInfo(&free_bytes, &total_bytes);
        return vea_fail(VEA_OUT_OF_MEMORY, "out of GPU memory: asked for %s, and %s are free",
                        vea_size_text(bytes).text, vea_size_text(free_bytes).text);
    }
    VEA_TRY(vea_cuda_status(error, "allocating"));
    const vea_status status = vea_gpu_fill(gpu, *memory, 0, bytes);
    if (status != VEA_OK)
        (void)cudaFree(*memory);
    return status;
}

/* Leaves the last error alone: a collector may call this between a failure and the reading of its message. */
void vea_gpu_free(int32_t gpu, void *memory) {
    VEA_VISIT(visit);
    if (vea_cuda_visit_begin(gpu, &visit) == cudaSuccess)
        (void)cudaFree(memory);
}

vea_status vea_gpu_fill(int32_t gpu, void *memory, int byte, size_t bytes) {
    VEA_ON_GPU(gpu);
    VEA_TRY(vea_cuda_status(cudaMemset(memory, byte, bytes), "filling memory"));
    return vea_gpu_synchronize(gpu, NULL);
}

vea_status vea_gpu_clear(int32_t gpu, void *memory, size_t bytes, void *stream) {
    VEA_ON_GPU(gpu, .suits_capture = true);
    return vea_cuda_status(cudaMemsetAsync(memory, 0, bytes, stream), "clearing memory");
}

vea_status vea_gpu_transfer(int32_t gpu, void *target, const void *source, size_t bytes) {
    VEA_ON_GPU(gpu);
    VEA_TRY(vea_cuda_status(cudaMemcpy(target, source, bytes, cudaMemcpyDefault), "copying"));
    return vea_gpu_synchronize(gpu, NULL);
}

vea_status vea_gpu_check_pointer(int32_t gpu, const void *memory, const char *name) {
    VEA_ON_GPU(gpu, .suits_capture = true);
    struct cudaPointerAttributes found;
    VEA_TRY(vea_cuda_status(cudaPointerGetAttributes(&found, memory), "checking a pointer"));
    if (found.type == cudaMemoryTypeManaged || (found.type == cudaMemoryTypeDevice && found.device == gpu))
        return VEA_OK;
    return vea_fail(VEA_INVALID, "%s is said to be on GPU %d, but its address is not", name, gpu);
}
