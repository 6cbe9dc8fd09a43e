#include "device/bad_lengths.h"

#include "device/gpu.h"

VEA_EMBEDDED_IMAGE(bad_lengths);

enum { THREADS = 256 };

vea_status vea_mark_bad_lengths_on_gpu(const vea_launch *launch, int32_t gpu, void *stream) {
    if (!launch->mask.kv_lens && !launch->mask.q_lens && !launch->mask.cu_seqlens_q)
        return VEA_OK;
    return vea_gpu_launch(&(vea_kernel_call){.image = &bad_lengths_image,
                                             .entry = "vea_mark_bad_lengths",
                                             .gpu = gpu,
                                             .stream = stream,
                                             .grid = {launch->batch},
                                             .block = {THREADS},
                                             .arguments = {launch}});
}
