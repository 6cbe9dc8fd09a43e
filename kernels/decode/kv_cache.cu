// The cache's kernels other than attention. Each runs what the headers state, with a thread block as a team.
#include "common/chain.cuh"
#include "decode/append.h"
#include "decode/convert.h"
#include "decode/merge.cuh"

#define VEA_KERNEL extern "C" __global__ __launch_bounds__(32 * VEA_FINISH_WARPS, 3) void

// A kernel that is already on the multiprocessors when the one before it ends saves a launch's latency.
static __device__ void follow_last_kernel() {
    vea::let_next_kernel_start();
    vea::wait_for_last_kernel();
}

VEA_KERNEL vea_kv_plan(const __grid_constant__ vea_kv_step_job job) {
    follow_last_kernel();
    vea_kv_plan_append(&job);
}

// The first blocks store the new tokens, which takes longest where a page fills. The others merge.
VEA_KERNEL vea_kv_finish(const __grid_constant__ vea_kv_step_job job) {
    follow_last_kernel();
    const int storing = gridDim.x - job.merge_teams;
    if (int(blockIdx.x) < storing)
        vea_kv_store_tokens(&job, blockIdx.x);
    else
        vea::decode::merge_rows(job, blockIdx.x - storing);
}

VEA_KERNEL vea_kv_crop(const __grid_constant__ vea_kv_change_job job) {
    vea_kv_crop_pages(&job.books, job.numbers);
}

VEA_KERNEL vea_kv_reorder(const __grid_constant__ vea_kv_change_job job) {
    vea_kv_reorder_pages(&job.books, job.numbers);
}

VEA_KERNEL vea_kv_move_pages(const __grid_constant__ vea_kv_change_job job) {
    vea_kv_move_page(&job.books, blockIdx.x);
}

VEA_KERNEL vea_kv_read(const __grid_constant__ vea_kv_read_job job) {
    vea_kv_read_page(&job, blockIdx.x);
}

VEA_KERNEL vea_kv_convert(const __grid_constant__ vea_kv_convert_job job) {
    vea_kv_convert_part(&job, blockIdx.x);
}
