// The sums and ranges of the channels of a chunk of K or V.
#pragma once

#include "quantize/summary.cuh"

namespace vea::quantize {

// Adds up what each thread found in its strand of a chunk.
template <typename Run>
__device__ __forceinline__ void store_statistics(const vea_launch &launch, const vea_quantize_job &job,
                                                 const Head &head, bool is_v, int chunk,
                                                 const float (&sums)[RUN], const Run &low, const Run &high) {
    auto *strands = room<vea_channel_statistics>();
    __syncthreads(); // the last chunk's have been read
#pragma unroll
    for (int i = 0; i < RUN; i++)
        strands[threadIdx.y * block_channels() + i * blockDim.x + threadIdx.x] = {sums[i], low[i], high[i]};
    __syncthreads();
    if (threadIdx.y >= RUN)
        return;
    Statistics all;
#pragma unroll 4
    for (int strand = 0; strand < STRANDS; strand++)
        all.add(strands[strand * block_channels() + thread_index()]);
    statistics_of(job, head.flat_head, first_chunk_of(launch, head) + chunk,
                  is_v)[first_channel() + threadIdx.y] = all;
}

template <typename Run>
__device__ __forceinline__ void survey_chunk(const vea_launch &launch, const vea_quantize_job &job,
                                             const Head &head, bool is_v, int chunk) {
    const bool averages = is_v ? job.smooth_v : job.smooth_k && job.code_type == 0;
    Run low = Run::infinite(false), high = Run::infinite(true);
    float sums[RUN] = {};
#pragma unroll 1
    for (int first = chunk * CHUNK; first < min((chunk + 1) * CHUNK, head.band.to); first += ROWS) {
        Run runs[THREAD_ROWS];
        const uint32_t valid = head.fetch_strand(runs, first);
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; r++)
            if (valid >> r & 1)
                runs[r].widen_range(low, high);
        if (!averages)
            continue;
#pragma unroll
        for (int i = 0; i < THREAD_ROWS * RUN; i++)
            if (valid >> i / RUN & 1)
                sums[i % RUN] = __fadd_rn(sums[i % RUN], runs[i / RUN][i % RUN]);
    }
    store_statistics(launch, job, head, is_v, chunk, sums, low, high);
}

} // namespace vea::quantize
