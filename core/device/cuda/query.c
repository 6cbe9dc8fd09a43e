/* What a GPU is, and waiting for it. */
#include <stdio.h>
#include <string.h>

#include "device/cuda/visit.h"
#include "device/gpu.h"

static vea_status read_attribute(int32_t gpu, enum cudaDeviceAttr attribute, int32_t *value) {
    return vea_cuda_status(cudaDeviceGetAttribute(value, attribute, gpu), "querying the GPU");
}

static vea_status read_traits(int32_t gpu, int32_t *architecture, int32_t *multiprocessors) {
    int32_t major, minor;
    VEA_TRY(vea_cuda_check_ordinal(gpu));
    VEA_TRY(read_attribute(gpu, cudaDevAttrComputeCapabilityMajor, &major));
    VEA_TRY(read_attribute(gpu, cudaDevAttrComputeCapabilityMinor, &minor));
    *architecture = 10 * major + minor;
    return read_attribute(gpu, cudaDevAttrMultiProcessorCount, multiprocessors);
}

const char *vea_built_gpus(void) {
    return VEA_GPUS;
}

/* The member of VEA_GPUS whose kernels run on such a GPU, as ./vea chooses it. */
static const char *target_of(int32_t architecture) {
    switch (architecture / 10) {
    case 9:
        return "90a";
    case 10:
        return "100";
    case 12:
        return "120";
    default:
        return architecture == 89 ? "89" : "80";
    }
}

typedef struct gpu_traits {
    int32_t gpu, architecture, multiprocessors;
} gpu_traits;

vea_status vea_gpu_traits(int32_t gpu, int32_t *architecture, int32_t *multiprocessors) {
    static _Thread_local gpu_traits latest;
    if (!latest.architecture || latest.gpu != gpu) {
        gpu_traits found = {.gpu = gpu};
        VEA_TRY(read_traits(gpu, &found.architecture, &found.multiprocessors));
        /* No build helps before sm_80. */
        if (found.architecture >= 80 && !strstr(VEA_GPUS, target_of(found.architecture)))
            return vea_fail(VEA_UNSUPPORTED,
                            "GPU %d is sm_%d, and this build has kernels only for %s: run ./vea on this "
                            "machine, or build with VEA_GPUS=all",
                            gpu, found.architecture, VEA_GPUS);
        latest = found;
    }
    *architecture = latest.architecture;
    *multiprocessors = latest.multiprocessors;
    return VEA_OK;
}

vea_status vea_gpu_query(int32_t index, vea_gpu_info *info) {
    VEA_ON_GPU(index);
    struct cudaDeviceProp properties;
    size_t free_bytes, total_bytes;
    VEA_TRY(vea_cuda_status(cudaGetDeviceProperties(&properties, index), "querying the GPU"));
    VEA_TRY(vea_cuda_status(cudaMemGetInfo(&free_bytes, &total_bytes), "querying the GPU"));
    *info = (vea_gpu_info){.memory_bytes = (int64_t)total_bytes,
                           .free_bytes = (int64_t)free_bytes,
                           .l2_bytes = properties.l2CacheSize};
    (void)snprintf(info->name, sizeof info->name, "%s", properties.name);
    (void)cudaDriverGetVersion(&info->driver_version);
    VEA_TRY(read_attribute(index, cudaDevAttrClockRate, &info->clock_khz));
    return read_traits(index, &info->architecture, &info->multiprocessors);
}

vea_status vea_gpu_synchronize(int32_t index, void *stream) {
    VEA_ON_GPU(index);
    return vea_cuda_status(cudaStreamSynchronize(stream), "waiting for the GPU");
}
