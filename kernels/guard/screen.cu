// The guard's first step: from a sample of each KV head's Q, K and V, it starts the records of the head's
// blocks. A thread block takes a KV head of a sequence, and a thread one channel of one of the three.
#include "common/chain.cuh"
#include "quantize/head.cuh"

namespace vea::quantize {

// The sizes of one tensor's channels, as bits, which order as the sizes do.
struct Sizes {
    uint32_t largest = 0, smallest = UINT32_MAX; // the second leaves out zeros
};

// The largest magnitude in a channel's sample or, if the channel will be centred, half of its range.
__device__ float channel_size(const Head &head, int64_t own_offset, bool own_counts, bool is_centred) {
    const uint32_t counted = __ballot_sync(ALL_LANES, own_counts);
    if (!counted)
        return 0;
    float samples[VEA_MEAN_SAMPLES], low = -minus_infinity(), high = minus_infinity();
    head.load_samples(own_offset, threadIdx.x, samples);
#pragma unroll
    for (int i = 0; i < VEA_MEAN_SAMPLES; i++)
        if (counted >> i & 1)
            low = fminf(low, samples[i]), high = fmaxf(high, samples[i]);
    const float size =
        is_centred ? __fsub_rn(__fmul_rn(0.5f, high), __fmul_rn(0.5f, low)) : fmaxf(high, -low);
    return size > 0 ? size : 0;
}

__device__ vea_guard_block judge_head(const vea_launch &launch, const vea_screen_job &job,
                                      const Sizes (&sizes)[3], int rows, int keys) {
    const auto largest = [&](Operand operand) { return __uint_as_float(sizes[operand].largest); };
    const float spread = sizes[V].largest ? __fdiv_rn(largest(V), __uint_as_float(sizes[V].smallest)) : 1;
    const float floor = fmaxf(__fmul_rn(job.v_range, 0x1p-8f), __fmul_rn(spread, 0x1p-4f));
    if (launch.v_dim < VEA_FEW_CHANNELS || keys < VEA_FEW_KEYS ||
        (rows < VEA_FEW_ROWS && keys <= VEA_KEYS_OF_FEW_ROWS))
        return {VEA_FEW_NUMBERS, floor};
    const float product = __fmul_rn(__fmul_rn(largest(Q), largest(K)), __fmul_rn(launch.log2_scale, 8));
    return {product > job.sampled_limit ? VEA_SAMPLED_LARGE_LOGITS : 0u, floor};
}

__device__ void screen(const vea_launch &launch, const vea_screen_job &job) {
    __shared__ uint32_t largest[3], smallest[3];
    const int index = blockIdx.x / launch.kv_heads, kv_head = blockIdx.x % launch.kv_heads;
    const int group = launch.heads / launch.kv_heads, sample = threadIdx.x % 32;
    const Operand operand = static_cast<Operand>(threadIdx.y);
    const vea_sequence sequence = vea_sequence_at(&launch.mask, index);
    if (threadIdx.x == 0)
        largest[operand] = 0, smallest[operand] = UINT32_MAX;
    __syncthreads();

    // Q's samples take the heads of the group in turn.
    const Head head(launch, job, operand, index, operand == Q ? kv_head * group + sample % group : kv_head);
    const Census keys = Head(launch, job, K, index, kv_head).census(0);
    const int row =
        vea_sampled_key(operand == Q ? vea_span{0, sequence.rows} : vea_span{keys.first, keys.end}, sample);
    const bool counts = (operand == Q || keys.count) && head.counts(row);
    const uint32_t size =
        __float_as_uint(channel_size(head, head.offset + row * head.source.stride[2], counts,
                                     operand == K ? job.smooth_k : operand == V && job.smooth_v));
    const uint32_t warp_largest = __reduce_max_sync(ALL_LANES, size),
                   warp_smallest = __reduce_min_sync(ALL_LANES, size ? size : UINT32_MAX);
    if (sample == 0) {
        atomicMax(&largest[operand], warp_largest);
        atomicMin(&smallest[operand], warp_smallest);
    }
    __syncthreads();

    const Sizes sizes[] = {{largest[Q], smallest[Q]}, {largest[K], smallest[K]}, {largest[V], smallest[V]}};
    const vea_guard_block record = judge_head(launch, job, sizes, sequence.rows, keys.count);
    const int rows = launch.mask.cu_seqlens_q ? sequence.rows : launch.q_len;
    const int blocks = (rows + VEA_GUARD_ROWS - 1) / VEA_GUARD_ROWS;
    for (int i = thread_index(); i < group * blocks; i += blockDim.x * blockDim.y) {
        const int first_row = i % blocks * VEA_GUARD_ROWS;
        launch.guard
            .blocks[vea_guard_index(&launch.mask, &sequence, kv_head * group + i / blocks, first_row)] = {
            first_row < sequence.rows ? record.reasons : 0, record.floor};
    }
}

} // namespace vea::quantize

extern "C" __global__
__launch_bounds__(3 * VEA_QUANTIZE_MAX_DIM) void vea_screen(const __grid_constant__ vea_launch launch,
                                                            const __grid_constant__ vea_screen_job job) {
    vea::let_next_kernel_start();
    if (blockIdx.x == 0 && vea::quantize::thread_index() == 0) {
        *launch.guard.needs_qk16 = *launch.counter = 0;
        if (job.second_counter)
            *job.second_counter = 0;
    }
    vea::quantize::screen(launch, job);
}
