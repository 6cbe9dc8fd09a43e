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

static vea_status look_up_kernel(const vea_kernel_call *call, cudaKernel_t *kernel) {
    if (!call->image->bytes && !call->image->path)
        return vea_fail(VEA_UNSUPPORTED, "this build is for %s, and lacks %s: build with VEA_GPUS=all",
                        VEA_GPUS, call->entry);
    VEA_ON_GPU(call->gpu);
    cudaLibrary_t library;
    VEA_TRY(load_image(call->image, &library));
    VEA_TRY(vea_cuda_status(cudaLibraryGetKernel(kernel, library, call->entry), "looking up a kernel"));
    /* The limit only ever rises, since other threads count on what they have set. */
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    struct cudaFuncAttributes found;
    pthread_mutex_lock(&lock);
    cudaError_t error = cudaFuncGetAttributes(&found, *kernel);
    if (error == cudaSuccess && found.maxDynamicSharedSizeBytes < call->shared_bytes)
        error =
            cudaFuncSetAttribute(*kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, call->shared_bytes);
    pthread_mutex_unlock(&lock);
    return vea_cuda_status(error, "reserving shared memory");
}

/* Also raises the kernel's limit on shared memory, on its GPU. That takes longer than a launch, so a
 * thread remembers its latest kernels. Images and their entries' names are never freed. */
static vea_status find_kernel(const vea_kernel_call *call, cudaKernel_t *kernel) {
    enum { REMEMBERED = 32 };
    static _Thread_local struct found_kernel {
        const vea_image *image;
        const char *entry;
        int32_t gpu, shared_bytes;
        cudaKernel_t kernel;
    } remembered[REMEMBERED];
    static _Thread_local uint32_t oldest;
    for (const struct found_kernel *found = remembered; found < remembered + REMEMBERED; found++) {
        if (found->entry == call->entry && found->image == call->image && found->gpu == call->gpu &&
            found->shared_bytes == call->shared_bytes) {
            *kernel = found->kernel;
            return VEA_OK;
        }
    }
    VEA_TRY(look_up_kernel(call, kernel));
    remembered[oldest++ % REMEMBERED] =
        (struct found_kernel){call->image, call->entry, call->gpu, call->shared_bytes, *kernel};
    return VEA_OK;
}

static unsigned at_least_one(int64_t count) {
    return count > 0 ? (unsigned)count : 1;
}

vea_status vea_gpu_launch(const vea_kernel_call *call) {
    if (call->grid[0] > INT32_MAX || call->grid[1] > UINT16_MAX || call->grid[2] > UINT16_MAX)
        return vea_fail(VEA_UNSUPPORTED,
                        "a grid of %lld x %lld x %lld blocks is more than CUDA launches: split the batch",
                        (long long)call->grid[0], (long long)call->grid[1], (long long)call->grid[2]);
    VEA_ON_GPU(call->gpu, .suits_capture = true);
    cudaKernel_t kernel;
    VEA_TRY(find_kernel(call, &kernel));
    const dim3 grid = {at_least_one(call->grid[0]), at_least_one(call->grid[1]), at_least_one(call->grid[2])};
    const dim3 block = {at_least_one(call->block[0]), at_least_one(call->block[1]),
                        at_least_one(call->block[2])};
    cudaLaunchAttribute early = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                 .val.programmaticStreamSerializationAllowed = 1};
    const cudaLaunchConfig_t config = {grid,         block,  (size_t)call->shared_bytes,
                                       call->stream, &early, call->starts_early};
    return vea_cuda_status(cudaLaunchKernelExC(&config, kernel, (void **)call->arguments),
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

vea_status vea_gpu_tensor_map(int32_t gpu, const vea_boxed_tensor *tensor, void *map) {
    VEA_ON_GPU(gpu, .suits_capture = true);
    cuuint64_t sizes[4], strides[4];
    cuuint32_t box[4];
    for (int32_t axis = 0; axis < 4; axis++) {
        sizes[axis] = (cuuint64_t)tensor->shape[axis];
        strides[axis] = (cuuint64_t)(tensor->stride[axis] * tensor->element_bytes);
        box[axis] = (cuuint32_t)tensor->box[axis];
    }
    const CUresult result = vea_cuda_driver()->encode_tile_map(
        map, tensor->element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 4,
        (void *)tensor->data, sizes, strides + 1, box, (const cuuint32_t[]){1, 1, 1, 1},
        CU_TENSOR_MAP_INTERLEAVE_NONE,
        box[0] * tensor->element_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (result != CUDA_SUCCESS)
        return vea_fail(VEA_DEVICE_ERROR,
                        "the driver refused a tensor map of %lld x %lld x %lld x %lld elements (error %d)",
                        (long long)sizes[3], (long long)sizes[2], (long long)sizes[1], (long long)sizes[0],
                        (int)result);
    return VEA_OK;
}
