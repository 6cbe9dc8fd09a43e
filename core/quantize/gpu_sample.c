#include "quantize/gpu_sample.h"

#include "cpu/tasks.h"
#include "device/gpu.h"
#include "device/source.h"
#include "fail.h"

VEA_EMBEDDED_IMAGE(sample);

static bool has_whole_runs(const vea_floats *floats, int32_t type, const int64_t shape[4]) {
    return floats->type == type && vea_floats_have_runs(floats, shape) && shape[3] % VEA_QUANTIZE_RUN == 0;
}

static const char *entry_for(const vea_launch *launch, const vea_screen_job *screen) {
    const int32_t type = screen->v.type;
    const int64_t batch = launch->batch, kv_heads = launch->kv_heads, keys = launch->kv_len;
    if (!has_whole_runs(&screen->v, type, (int64_t[]){batch, kv_heads, keys, launch->v_dim}) ||
        !has_whole_runs(&screen->k, type, (int64_t[]){batch, kv_heads, keys, launch->head_dim}) ||
        (screen->q.data &&
         !has_whole_runs(&screen->q, type,
                         (int64_t[]){batch, launch->heads, launch->q_len, launch->head_dim})))
        return "vea_sample_any";
    return type == VEA_FLOATS_BF16 ? "vea_sample_bf16" : "vea_sample_f16";
}

vea_status vea_sample_on_gpu(const vea_launch *launch, const vea_screen_job *screen,
                             const vea_quantize_job *fused, int32_t gpu, void *stream) {
    enum { ALONE_ON_AN_SM = 120 * 1024 };
    static const vea_quantize_job no_job;
    int32_t architecture, multiprocessors;
    VEA_TRY(vea_gpu_traits(gpu, &architecture, &multiprocessors));
    const vea_screen_job *tensors = screen ? screen : &(vea_screen_job){.k = fused->k, .v = fused->v};
    const int32_t widest = launch->head_dim > launch->v_dim ? launch->head_dim : launch->v_dim;
    const int32_t threads =
                      32 * (int32_t)vea_pieces(fused ? fused->channels : widest, VEA_SAMPLE_WARP_CHANNELS),
                  operands = screen ? 3 : 2;
    /* Heads share a block, so that the quantizer finds SMs to start on meanwhile. */
    const int64_t heads = (int64_t)launch->mask.sequences * launch->kv_heads;
    const int32_t in_block =
        vea_min((int32_t)vea_pieces(heads, multiprocessors * 2 / 3), VEA_SAMPLE_THREADS / (3 * threads));
    return vea_gpu_launch(&(vea_kernel_call){.image = &sample_image,
                                             .entry = entry_for(launch, tensors),
                                             .gpu = gpu,
                                             .stream = stream,
                                             .grid = {vea_pieces(heads, in_block)},
                                             .block = {threads, operands, in_block},
                                             .shared_bytes = ALONE_ON_AN_SM,
                                             .starts_early = true,
                                             .arguments = {launch, tensors, fused ? fused : &no_job}});
}
