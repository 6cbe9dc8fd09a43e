// Merges the parts that splitting the keys leaves, in their order, and finishes the rows. A warp takes a row.
#include "common/barrier.cuh"
#include "common/chain.cuh"
#include "common/epilogue.cuh"
#include "sm90/normalize.cuh"
#include "sm90/shape.h"

namespace vea::hopper {

// Of four channels.
struct Merged {
    static constexpr int AT_ONCE = 16; // parts whose loads are in flight together
    float totals[4] = {}, d = 0, m = 0;

    __device__ Merged(const vea_launch &launch, int parts, int64_t flat_row, int channel) {
#pragma unroll 1
        for (int first = 0; first < parts; first += AT_ONCE) {
            float4 ro[AT_ONCE];
            float2 d_and_m[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                const float *own = part_of(launch, min(first + i, parts - 1), flat_row);
                ro[i] = __ldcg(reinterpret_cast<const float4 *>(own + channel));
                d_and_m[i] = __ldcg(reinterpret_cast<const float2 *>(own + launch.padded_v_dim));
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                if (first + i < parts)
                    add(ro[i], d_and_m[i].x, d_and_m[i].y, first + i == 0);
        }
    }

    __device__ void add(float4 ro, float own_d, float own_m, bool is_first) {
        const float top = is_first ? own_m : fmaxf(m, own_m);
        const float kept = ex2(__fsub_rn(m, top)), weight = ex2(__fsub_rn(own_m, top));
        const auto merge = [&](float &total, float own) {
            total = is_first ? own : __fmaf_rn(own, weight, __fmul_rn(total, kept));
        };
        merge(totals[0], ro.x), merge(totals[1], ro.y), merge(totals[2], ro.z), merge(totals[3], ro.w);
        merge(d, own_d);
        m = top;
    }
};

__device__ __forceinline__ void merge_row(const vea_launch &launch, int64_t at) {
    const vea_mask &mask = launch.mask;
    const int flat_head = at / launch.q_len, query = at % launch.q_len, head = flat_head % launch.heads;
    if (flat_head >= launch.batch * launch.heads)
        return;
    const vea_sequence sequence = vea_sequence_at(
        &mask, vea_sequence_of_piece(&mask, mask.cu_seqlens_q, flat_head / launch.heads, query, 1));
    const int row = query - sequence.first_row;
    if (row < 0 || row >= written_rows(launch, sequence))
        return;
    const int parts = row < sequence.rows ? launch.splits : 0;
    const bool has_key = parts && has_visible_key(launch, sequence, head, row);
    const int64_t out = out_offset(launch, sequence, head, row),
                  first_scale =
                      int64_t{sequence.index * launch.kv_heads + vea_kv_head(&launch, head)} * launch.v_dim;

    if (launch.guard.blocks) {
        const vea_guard_block &record = launch.guard.blocks[vea_guard_index(&mask, &sequence, head, row)];
        wait_for_last_kernel();
        if (!vea_guard_takes(&launch.guard, uniform(__ldcg(&record.reasons))))
            return;
    }

#pragma unroll 1
    for (int channel = threadIdx.x % 32 * 4; channel < launch.v_dim; channel += 128) {
        wait_for_last_kernel(); // as late as can be, and then all the loads go together
        float scales[4], means[4];
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const int64_t own = first_scale + min(channel + j, launch.v_dim - 1);
            scales[j] = launch.v_scale[own];
            means[j] = launch.v_mean ? launch.v_mean[own] : Epilogue::NO_MEAN;
        }
        const Merged merged(launch, parts, at, channel);
        if (launch.guard.blocks && parts) // for guard/merged.cu
            *reinterpret_cast<float4 *>(part_of(launch, 0, at) + channel) = {
                merged.totals[0], merged.totals[1], merged.totals[2], merged.totals[3]};
        const RowNormalizer normalizer =
            parts ? RowNormalizer::of(launch, head, at, has_key, merged.d, merged.m, scales[0], channel == 0)
                  : RowNormalizer::padded(launch, at, channel == 0);
        if (parts && channel == 0)
            Recorder<Build::CAPTURE>{launch, sequence.batch, head, 0}.reciprocal(query,
                                                                                 normalizer.reciprocal);
#pragma unroll
        for (int j = 0; j < 4; j++)
            if (channel + j < launch.v_dim)
                store_out(launch, out + channel + j,
                          has_key ? normalizer.value(merged.totals[j], scales[j], means[j]) : 0);
    }
}

} // namespace vea::hopper

extern "C" __global__
__launch_bounds__(HOPPER_MERGE_THREADS) void vea_merge_parts(const __grid_constant__ vea_launch launch) {
    vea::hopper::merge_row(launch, int64_t{blockIdx.x} * (HOPPER_MERGE_THREADS / 32) + threadIdx.x / 32);
    vea::wait_for_last_kernel(); // in every block, or the stream could go on early
}
