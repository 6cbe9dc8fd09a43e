// Merging the parts of a row, in their order, and finishing it.
#pragma once

#include <float.h>

#include "decode/pack.cuh"
#include "decode/schedule.h"

namespace vea::decode {

// Four channels of a part, or of several.
struct Part {
    float4 sums = {};
    float m = -FLT_MAX, d = 0;

    __device__ void add(const Part &other) {
        const float top = fmaxf(m, other.m), kept = ex2(__fsub_rn(m, top)),
                    weight = ex2(__fsub_rn(other.m, top));
        const auto merge = [&](float &total, float own) {
            total = __fmaf_rn(own, weight, __fmul_rn(total, kept));
        };
        merge(sums.x, other.sums.x), merge(sums.y, other.sums.y), merge(sums.z, other.sums.z);
        merge(sums.w, other.sums.w), merge(d, other.d);
        m = top;
    }
};

// Every `ways`th part, from the warp's own on.
__device__ __forceinline__ Part merge_way(const vea_kv_step_job &job, vea_kv_span span, int row, int way,
                                          int channel) {
    constexpr int AT_ONCE = 8; // whose loads are in flight together
    const int channels = job.books.pages.sides[1].blocks * VEA_BLOCK;
    Part merged;
#pragma unroll 1
    for (int first = way; first < span.count; first += AT_ONCE * job.ways) {
        Part parts[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const float *own = vea_kv_part(&job, span.first + min(first + i * job.ways, span.count - 1), row);
            const float2 m_and_d = __ldcg(reinterpret_cast<const float2 *>(own + channels));
            parts[i] = {__ldcg(reinterpret_cast<const float4 *>(own + min(channel, channels - 4))), m_and_d.x,
                        m_and_d.y};
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (first + i * job.ways < span.count)
                merged.add(parts[i]);
    }
    return merged;
}

__device__ __forceinline__ void merge_rows(const vea_kv_step_job &job, int team) {
    __shared__ Part ways[VEA_FINISH_WARPS][32];
    const vea_kv_pages &pages = job.books.pages;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, way = warp % job.ways;
    const int flat_row = (team * VEA_FINISH_WARPS + warp) / job.ways, unit = flat_row / job.rows,
              row = flat_row % job.rows;
    if (unit >= pages.batch * pages.kv_heads) // only where each warp has a row of its own
        return;
    const int sequence = unit / pages.kv_heads, head = unit % pages.kv_heads * job.group + row % job.group;
    const int query = row / job.group, dim = pages.sides[1].dim;
    const vea_kv_span span = job.spans[unit];
    const bool is_refused = vea_kv_is_refused(&job, unit);

    for (int channel = 4 * lane; channel - 4 * lane < dim; channel += 128) {
        Part merged = merge_way(job, span, row, way, channel);
        if (job.ways > 1) {
            __syncthreads();
            ways[way][lane] = merged;
            __syncthreads();
            for (int other = 1; other < job.ways && way == 0; other++)
                merged.add(ways[other][lane]);
        }
        if (way > 0)
            continue;
        if (job.sinks)
            merged.add({{}, __fmul_rn(job.sinks[head], float(M_LOG2E)), 1});
        const float d = is_refused ? not_a_number() : query < span.queries ? merged.d : 0;
        const float sums[4] = {merged.sums.x, merged.sums.y, merged.sums.z, merged.sums.w};
        char *out = const_cast<char *>(vea_kv_row_of(&job.out, sequence, head, query));
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (channel + i < dim)
                vea_kv_store(job.out.type, out, channel + i, d == 0 ? 0 : __fdiv_rn(sums[i], d));
        if (job.lse && channel == 0)
            *vea_kv_lse_of(&job, sequence, head, query) =
                __fmul_rn(__fadd_rn(log2f(d), merged.m), float(M_LN2));
    }
}

} // namespace vea::decode
