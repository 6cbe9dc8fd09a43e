#include "device/exact.h"

#include "exact_job.h"

#include "device/gpu.h"
#include "device/source.h"
#include "fail.h"

VEA_EMBEDDED_IMAGE(exact);

vea_status vea_exact_on_gpu(const vea_problem *problem, const vea_mask *mask, const vea_selection *resolved,
                            const vea_tensor *out, const vea_tensor *lse) {
    const vea_floats target = vea_floats_of(out, problem->layout);
    const vea_exact_job job = {
        .q = vea_floats_of(&problem->q, problem->layout),
        .k = vea_floats_of(&problem->k, problem->layout),
        .v = vea_floats_of(&problem->v, problem->layout),
        .mask = *mask,
        .out = out->data,
        .lse = lse->data,
        .out_stride = {target.stride[0], target.stride[1], target.stride[2]},
        .work = {resolved->batch.from, (int32_t)lse->shape[0], resolved->heads.from, (int32_t)lse->shape[1],
                 resolved->rows.from, (int32_t)lse->shape[2], 0, 0},
        .head_dim = (int32_t)problem->q.shape[3],
        .v_dim = (int32_t)problem->v.shape[3],
        .first_block = mask->cu_seqlens_q ? 0 : resolved->rows.from / VEA_EXACT_ROWS,
        .blocks = mask->cu_seqlens_q
                      ? vea_piece_count(mask, mask->q_len, VEA_EXACT_ROWS)
                      : (resolved->rows.to - 1) / VEA_EXACT_ROWS + 1 - resolved->rows.from / VEA_EXACT_ROWS,
    };
    const vea_kernel_call call = {
        .image = &exact_image,
        .entry = "vea_exact_attention",
        .gpu = out->device.index,
        .grid = {lse->shape[0] * lse->shape[1] * job.blocks,
                 (job.v_dim + VEA_EXACT_CHANNELS - 1) / VEA_EXACT_CHANNELS},
        .block = {VEA_EXACT_THREADS},
        .arguments = {&job},
    };
    VEA_TRY(vea_gpu_launch(&call));
    return vea_gpu_synchronize(call.gpu, NULL);
}
