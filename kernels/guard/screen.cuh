// The guard's first step: from the sizes of the channels in a sample of a KV head's Q, K and V, it starts the
// records of the head's blocks. quantize/sample.cu takes the sample, and says what each thread holds.
#pragma once

#include <initializer_list>

#include "quantize/head.cuh"

namespace vea::quantize {

// The sizes of one tensor's channels, as bits, which order as the sizes do.
struct Sizes {
    uint32_t largest, smallest; // the second leaves out zeros

    __device__ static Sizes none() {
        return {0, UINT32_MAX};
    }

    // Whole warps call it. Less 1, a zero comes after every other size.
    __device__ void add(float2 sizes) {
        const uint32_t a = __float_as_uint(sizes.x), b = __float_as_uint(sizes.y);
        const uint32_t warp_largest = __reduce_max_sync(ALL_LANES, max(a, b)),
                       warp_smallest = __reduce_min_sync(ALL_LANES, min(a - 1, b - 1)) + 1;
        if (threadIdx.x % 32 == 0 && warp_largest) {
            atomicMax(&largest, warp_largest);
            atomicMin(&smallest, warp_smallest);
        }
    }

    __device__ float top() const {
        return __uint_as_float(largest);
    }

    __device__ float spread() const {
        return largest ? __fdiv_rn(top(), __uint_as_float(smallest)) : 1;
    }

    __device__ bool are_alike() const {
        return largest && spread() <= VEA_ALIKE_RATIO;
    }
};

// From a channel's sample: half of its range if the channel will be centred, and else its largest magnitude
// or, for V, the sum of them.
__device__ __forceinline__ float channel_size(Operand operand, float low, float high, float sum,
                                              bool is_centred) {
    const float size = is_centred     ? __fsub_rn(__fmul_rn(0.5f, high), __fmul_rn(0.5f, low))
                       : operand == V ? sum
                                      : fmaxf(high, -low);
    return size > 0 ? size : 0;
}

// A whole warp calls these. Each lane brings a sampled key's values in the probes' channels, and gets the
// lanes that have the same. Those that do not count repeat one that does.
__device__ __forceinline__ uint32_t find_twins(float4 values) {
    uint32_t mixed = 0;
#pragma unroll
    for (const float value : {values.x, values.y, values.z, values.w})
        mixed = mixed * VEA_VALUE_MIXER + (__float_as_uint(value) >> VEA_VALUE_SHIFT);
    return __match_any_sync(ALL_LANES, mixed);
}

template <bool Bf16> __device__ __forceinline__ uint32_t find_twins(uint2 pairs) {
    const float2 a = PackedRun<Bf16>::widen(pairs.x), b = PackedRun<Bf16>::widen(pairs.y);
    return find_twins({a.x, a.y, b.x, b.y});
}

// Gives 0 for few values. If one pair of keys in n has the same value, there are about n.
__device__ __forceinline__ int count_values(uint32_t twins, uint32_t counted, int keys) {
    const uint32_t earlier = counted >> lane() & 1 ? twins & counted & (1u << lane()) - 1 : 0;
    const uint32_t repeats = __ballot_sync(ALL_LANES, earlier), count = __popc(counted);
    if (keys <= VEA_MAP_KEYS || !repeats)
        return keys;
    if (32 * (count - __popc(repeats)) <= VEA_FEW_VALUES * count)
        return 0;
    return min(keys, count * (count - 1) / 2 / __reduce_add_sync(ALL_LANES, __popc(earlier)));
}

__device__ __forceinline__ uint32_t judge_head(const vea_launch &launch, const vea_screen_job &job,
                                               const Sizes (&sizes)[3], int rows, int values) {
    if (vea_has_few_numbers(rows, values, launch.v_dim))
        return VEA_FEW_NUMBERS;
    const float product =
        __fmul_rn(__fmul_rn(sizes[Q].top(), sizes[K].top()), __fmul_rn(launch.log2_scale, 8));
    if (product > job.sampled_limit)
        return VEA_SAMPLED_LARGE_LOGITS;
    const bool are_alike = isfinite(job.sampled_limit) && (sizes[Q].are_alike() || sizes[K].are_alike());
    return are_alike ? VEA_ALIKE_CHANNELS : 0;
}

// What the records of a head's blocks start as.
__device__ __forceinline__ vea_guard_block first_record(const vea_launch &launch, const vea_screen_job &job,
                                                        const Sizes (&sizes)[3], int rows, int values) {
    return {judge_head(launch, job, sizes, rows, values),
            sizes[V].largest ? __uint_as_float(sizes[V].smallest) : 0, sizes[V].top(), values};
}

// The threads that hold a head's V call it. Gives the head's reasons.
__device__ __forceinline__ uint32_t start_records(const vea_launch &launch, const vea_screen_job &job,
                                                  const Sizes (&sizes)[3], const vea_sequence &sequence,
                                                  int first_head, int group, int values) {
    const int rows = launch.mask.cu_seqlens_q ? sequence.rows : launch.q_len;
    const int blocks = (rows + VEA_GUARD_ROWS - 1) / VEA_GUARD_ROWS;
    vea_guard_block record = first_record(launch, job, sizes, sequence.rows, values);
    const uint32_t reasons = record.reasons;
#pragma unroll 1
    for (int block = threadIdx.x; block < blocks; block += blockDim.x) {
        const int first_row = block * VEA_GUARD_ROWS;
        record.reasons = first_row < sequence.rows ? reasons : 0;
#pragma unroll 1
        for (int head = first_head; head < first_head + group; head++)
            launch.guard.blocks[vea_guard_index(&launch.mask, &sequence, head, first_row)] = record;
    }
    return reasons;
}

} // namespace vea::quantize
