// The cache's kernels other than attention. Each runs what the headers state, with a thread block as a team.
#include "common/chain.cuh"
#include "decode/append.h"
#include "decode/convert.h"
#include "decode/merge.cuh"

#define VEA_KERNEL extern "C" __global__ __launch_bounds__(VEA_FINISH_THREADS, VEA_FINISH_BLOCKS) void

// The kernels of a step start while the one before them runs, which hides the latency of their launches.
VEA_KERNEL vea_kv_plan(const __grid_constant__ vea_kv_step_job job) {
    vea::let_next_kernel_start();
    vea::wait_for_last_kernel();
    vea_kv_plan_append(&job);
}

// In most steps no page fills, and that is known by the time that the rest is done.
VEA_KERNEL vea_kv_finish(const __grid_constant__ vea_kv_step_job job) {
    const int team = blockIdx.x;
    const vea::decode::Column column(job, team);
    if (!column.is_known())
        return;
    vea::wait_for_last_kernel();
    // Any sooner, blocks of three kernels would cut up the shared memory, and some would find no room.
    vea::let_next_kernel_start();
    const int64_t filled = vea_kv_count_filled(&job);
    if (team < job.merge_teams)
        vea::decode::merge(job, column);
    vea_kv_keep_exact(&job, job.teams - 1 - team);
    vea_kv_pack_filled(&job, team, filled);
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
