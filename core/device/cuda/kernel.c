/* Loading and launching kernels. */
#include <pthread.h>

#include "device/cuda/visit.h"
#include "device/gpu.h"

static vea_status load_image(vea_image *image, cudaLibrary_t *library) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    cudaError_t error = cudaSuccess;
    pthread_mutex_lock(&lock);
    *library = image->library;
    if (!*library) {
        error = image->path ? cudaLibraryLoadFromFile(library, image->path, NULL, NULL, 0, NULL, NULL, 0)
                            : cudaLibraryLoadData(library, image->bytes, NULL, NULL, 0, NULL, NULL, 0);
        image->library = error == cudaSuccess ? *library : NULL;
    }
    pthread_mutex_unlock(&lock);
    return vea_cuda_status(error, "loading a kernel");
}

/* Also raises the kernel's limit on shared memory, on the current GPU. */
static vea_status find_kernel(const vea_kernel_call *call, cudaKernel_t *kernel) {
    cudaLibrary_t library;
    VEA_TRY(load_image(call->image, &library));
    VEA_TRY(vea_cuda_status(cudaLibraryGetKernel(kernel, library, call->entry), "looking up a kernel"));
    if (call->shared_bytes == 0)
        return VEA_OK;
    return vea_cuda_status(
        cudaFuncSetAttribute(*kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, call->shared_bytes),
        "reserving shared memory");
}

static unsigned at_least_one(int64_t count) {
    return count > 0 ? (unsigned)count : 1;
}

vea_status vea_gpu_launch(const vea_kernel_call *call) {
    if (call->grid[0] > INT32_MAX || call->grid[1] > UINT16_MAX || call->grid[2] > UINT16_MAX)
        return vea_fail(VEA_UNSUPPORTED,
                        "a grid of %lld x %lld x %lld blocks is more than CUDA launches: split the batch",
                        (long long)call->grid[0], (long long)call->grid[1], (long long)call->grid[2]);
    VEA_ON_GPU(call->gpu);
    cudaKernel_t kernel;
    VEA_TRY(find_kernel(call, &kernel));
    const dim3 grid = {at_least_one(call->grid[0]), at_least_one(call->grid[1]), at_least_one(call->grid[2])};
    const dim3 block = {at_least_one(call->block[0]), at_least_one(call->block[1]),
                        at_least_one(call->block[2])};
    return vea_cuda_status(cudaLaunchKernel(kernel, grid, block, (void **)call->arguments,
                                            (size_t)call->shared_bytes, call->stream),
                           "launching a kernel");
}

vea_status vea_gpu_attributes(const vea_kernel_call *call, vea_attributes *attributes) {
    VEA_ON_GPU(call->gpu);
    cudaKernel_t kernel;
    struct cudaFuncAttributes found;
    VEA_TRY(find_kernel(call, &kernel));
    VEA_TRY(vea_cuda_status(cudaFuncGetAttributes(&found, kernel), "reading a kernel's attributes"));
    *attributes = (vea_attributes){.registers = found.numRegs,
                                   .static_shared = (int32_t)found.sharedSizeBytes,
                                   .local_bytes = (int32_t)found.localSizeBytes,
                                   .max_threads = found.maxThreadsPerBlock,
                                   .binary_version = found.binaryVersion,
                                   .ptx_version = found.ptxVersion,
                                   .max_dynamic_shared = found.maxDynamicSharedSizeBytes,
                                   .threads = call->block[0],
                                   .shared = call->shared_bytes};
    return vea_cuda_status(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&attributes->active_blocks, kernel,
                                                                         call->block[0],
                                                                         (size_t)call->shared_bytes),
                           "reading a kernel's occupancy");
}

vea_status vea_gpu_tile_map(int32_t gpu, void *map, const void *bytes, const int64_t shape[3],
                            int32_t box_rows, int32_t box_columns) {
    VEA_ON_GPU(gpu);
    const cuuint64_t sizes[] = {(cuuint64_t)shape[2], (cuuint64_t)shape[1], (cuuint64_t)shape[0]};
    const cuuint64_t strides[] = {sizes[0], sizes[0] * sizes[1]};
    const cuuint32_t box[] = {(cuuint32_t)box_columns, (cuuint32_t)box_rows, 1}, steps[] = {1, 1, 1};
    const CUresult result = vea_cuda_driver()->encode_tile_map(
        map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, (void *)bytes, sizes, strides, box, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE,
        box_columns == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (result != CUDA_SUCCESS)
        return vea_fail(VEA_DEVICE_ERROR,
                        "the driver refused a tensor map of %lld x %lld x %lld bytes (error %d)",
                        (long long)shape[0], (long long)shape[1], (long long)shape[2], (int)result);
    return VEA_OK;
}
