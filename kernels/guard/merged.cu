// The guard's check of blocks whose keys were split. sm90/merge.cu has left each row's totals in its first
// part.
#include "common/chain.cuh"
#include "quantize/head.cuh"
#include "sm90/guard_check.cuh"
#include "sm90/normalize.cuh"

namespace vea::hopper {

constexpr int MOST_CHANNELS = 256;
using Check = BlockCheck<MOST_CHANNELS, 1>;

__device__ __forceinline__ KeptRow merge_evidence(const vea_launch &launch, int64_t flat_row) {
    const auto read = [&](int part) {
        const float4 *extra =
            reinterpret_cast<const float4 *>(part_of(launch, part, flat_row) + launch.padded_v_dim);
        const float4 d_and_m = __ldcg(extra), own = __ldcg(extra + 1);
        return KeptRow{d_and_m.x, d_and_m.y, 1, {own.x, own.y, own.z, __float_as_uint(own.w)}};
    };
    KeptRow row = read(0);
#pragma unroll 8
    for (int part = 1; part < launch.splits; part++) {
        const KeptRow next = read(part);
        const float top = fmaxf(row.m, next.m), kept = ex2(__fsub_rn(row.m, top)),
                    weight = ex2(__fsub_rn(next.m, top));
        row.d = __fmaf_rn(next.d, weight, __fmul_rn(row.d, kept));
        row.m = top;
        row.evidence.add(next.evidence, kept, weight);
    }
    return row;
}

__device__ __forceinline__ void check_merged_block(const vea_launch &launch) {
    __shared__ Check::Piece pieces[4][1];
    __shared__ float4 warps_terms;
    const quantize::Piece place(launch, true, VEA_GUARD_ROWS);
    const vea_sequence sequence = vea_sequence_at(&launch.mask, place.sequence);
    const int rows = sequence.rows - place.first_row;
    wait_for_last_kernel();
    if (place.first_row < 0 || rows <= 0)
        return;
    const vea_guard_block record = read_record(&launch.guard.blocks[blockIdx.x]);
    if (!vea_guard_takes(&launch.guard, record.reasons))
        return;

    const auto row_at = [&](int s) { // an absent one repeats the last
        const int own = threadIdx.x / 32 * HOPPER_WARP_ROWS + 8 * s + lane() / 4;
        return flat_row(launch, sequence, place.head, place.first_row + min(own, rows - 1));
    };
    float ro[MOST_CHANNELS / 2], spoiled[2] = {}; // merging can overflow
#pragma unroll
    for (int i = 0; i < MOST_CHANNELS / 2; i += 2) {
        const int s = i / 2 % 2, channel = i / 4 * 8 + lane() % 4 * 2;
        const float2 pair =
            channel < launch.padded_v_dim
                ? __ldcg(reinterpret_cast<const float2 *>(part_of(launch, 0, row_at(s)) + channel))
                : float2{};
        ro[i] = pair.x, ro[i + 1] = pair.y;
        spoiled[s] = __fmaf_rn(pair.x, 0, __fmaf_rn(pair.y, 0, spoiled[s]));
    }
    KeptRow row = merge_evidence(launch, row_at(lane() % 2));
    spoiled[0] = quad_sum(spoiled[0]), spoiled[1] = quad_sum(spoiled[1]);
    row.d = __fadd_rn(row.d, lane() % 2 ? spoiled[1] : spoiled[0]);

    const int64_t first =
        int64_t{sequence.index * launch.kv_heads + vea_kv_head(&launch, place.head)} * launch.v_dim;
    const BlockLimits limits = BlockLimits::of(launch, record);
    Check{launch,
          limits,
          launch.v_scale + first,
          launch.guard.v_sizes + first,
          ro,
          place.first_row,
          rows,
          0,
          pieces,
          warps_terms,
          threadIdx.x}
        .report(row, launch.guard.blocks[blockIdx.x]);
}

} // namespace vea::hopper

extern "C" __global__
__launch_bounds__(2 * VEA_GUARD_ROWS) void vea_check_merged(const __grid_constant__ vea_launch launch) {
    vea::hopper::check_merged_block(launch);
}
