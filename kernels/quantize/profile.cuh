// Q's mean and the balance of Q against K, from a sample of rows. A block takes a KV head, and its first
// threads a channel each.
#pragma once

#include "quantize/head.cuh"

namespace vea::quantize {

constexpr float LEAST_SHARE = 0x1p-16f, MOST_BALANCE = 0x1p16f;

// Gives each of the first threads the sum over the strands of its channel.
template <typename Term> __device__ __forceinline__ float sum_sample(uint32_t valid, Term term) {
    float *strands = room<float>(), total = 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < RUN; i++) {
        float sum = 0;
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; r++)
            sum = valid >> r & 1 ? term(r, i, sum) : sum;
        strands[threadIdx.y * block_channels() + first_channel() + i] = sum;
    }
    __syncthreads();
    for (int strand = 0; strand < STRANDS && thread_index() < block_channels(); strand++)
        total = __fadd_rn(total, strands[strand * block_channels() + thread_index()]);
    return total;
}

// The mean square of a channel, about the sample's mean if `centres`. `stored` (optional) takes that mean.
template <typename Run> __device__ float power_of(const Head &head, bool centres, float *stored) {
    __shared__ float means[MAX_DIM];
    const Census rows = head.census(0);
    const int64_t span = rows.end - rows.first;
    Run runs[THREAD_ROWS];
    uint32_t valid = 0;
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; r++) {
        const int sample = r * STRANDS + threadIdx.y;
        const int row = rows.first + (span <= ROWS ? sample : (2 * sample + 1) * span / (2 * ROWS));
        const bool counts = sample < span && head.counts(row);
        runs[r].fetch(head.source, head.offset + row * head.source.stride[2], 0, head.channels, counts);
        valid |= uint32_t{counts} << r;
    }
    const float count = sum_sample(valid, [](int, int, float sum) { return sum + 1; });
    const float total =
        centres ? sum_sample(valid, [&](int r, int i, float sum) { return __fadd_rn(runs[r][i], sum); }) : 0;
    const float mean = count > 0 && isfinite(total) ? __fdiv_rn(total, count) : 0;
    if (thread_index() < block_channels())
        means[thread_index()] = mean;
    if (stored && thread_index() < head.channels)
        stored[thread_index()] = mean;
    const float squares = sum_sample(valid, [&](int r, int i, float sum) {
        const float x = __fsub_rn(runs[r][i], means[first_channel() + i]);
        return __fmaf_rn(x, x, sum);
    });
    return count > 0 ? __fdiv_rn(squares, count) : 0;
}

// The largest over the channels; 0 if some channel's is not finite.
__device__ float strongest(float power) {
    __shared__ uint32_t largest;
    __syncthreads();
    if (thread_index() == 0)
        largest = 0;
    __syncthreads();
    const uint32_t in_warp = __float_as_uint(largest_in_warp(power));
    if (thread_index() % 32 == 0)
        atomicMax(&largest, in_warp);
    __syncthreads();
    return isfinite(__uint_as_float(largest)) ? __uint_as_float(largest) : 0;
}

template <typename Run> __device__ void profile(const vea_launch &launch, const vea_quantize_job &job) {
    const int sequence = blockIdx.x / launch.kv_heads, kv_head = blockIdx.x % launch.kv_heads;
    const int group = launch.heads / launch.kv_heads;
    float q_power = 0;
    for (int member = 0; member < group; member++) {
        float *mean =
            job.q_mean ? job.q_mean + (int64_t{blockIdx.x} * group + member) * launch.head_dim : nullptr;
        q_power = __fadd_rn(
            q_power, power_of<Run>(Head(launch, job, Q, sequence, kv_head * group + member), mean, mean));
    }
    if (!job.balance)
        return;
    const float k_power = power_of<Run>(Head(launch, job, K, sequence, kv_head), job.smooth_k, nullptr);
    const float q_top = strongest(q_power), k_top = strongest(k_power);
    const float ratio = __fdiv_rn(__fmaf_rn(k_top, LEAST_SHARE, k_power),
                                  __fdiv_rn(__fmaf_rn(q_top, LEAST_SHARE, q_power), group));
    if (thread_index() < launch.head_dim)
        job.balance[int64_t{blockIdx.x} * launch.head_dim + thread_index()] =
            q_top > 0 && k_top > 0
                ? fminf(fmaxf(__fsqrt_rn(__fsqrt_rn(ratio)), 1 / MOST_BALANCE), MOST_BALANCE)
                : 1;
}

} // namespace vea::quantize
