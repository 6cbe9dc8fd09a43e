// A call's first kernel. It reads a sample of each KV head's rows, from which come the summaries that
// fused.cu needs, the guard's first records, or both. It also clears the counts, since a workspace may hold
// anything.
//
// A thread takes two channels (x) of V, K or Q (y) of one KV head of a sequence (z). The whole call waits for
// this kernel, whose time is that of its instructions, so it has few warps and keeps its loops.
#include <initializer_list>

#include "common/barrier.cuh"
#include "common/chain.cuh"
#include "quantize/sample.cuh"

namespace vea::quantize {

// In both readers, each lane gives the offset of one row, and `counted` has a bit for each. A row that does
// not count repeats the first, which does.

// Of 16-bit rows that can be read in runs. A warp's 64 channels pass through shared memory.
template <bool Bf16>
__device__ __forceinline__ Sample read_runs(const Head &head, int64_t own_offset, uint32_t counted, bool sums,
                                            bool screens_v) {
    constexpr int ROWS_AT_ONCE = 32 * RUN / VEA_SAMPLE_WARP_CHANNELS;
    const int warp = (threadIdx.z * blockDim.y * blockDim.x + thread_index()) / 32;
    uint32_t(&rows)[SAMPLES][32] = room<uint32_t[SAMPLES][32]>()[warp];
    const int channel = threadIdx.x / 32 * VEA_SAMPLE_WARP_CHANNELS + lane() % 8 * RUN;
    const bool exists = channel < head.channels;
    const uint16_t *data = static_cast<const uint16_t *>(head.source.data) + (exists ? channel : 0);
#pragma unroll
    for (int row = 0; row < SAMPLES; row += ROWS_AT_ONCE)
        asm volatile(
            "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(rows[row] + 4 * lane())),
            "l"(data + __shfl_sync(ALL_LANES, own_offset, row + lane() / 8)), "r"(exists ? 16 : 0)
            : "memory");
    const uint2 probed = __ldg(reinterpret_cast<const uint2 *>(
        static_cast<const uint16_t *>(head.source.data) + own_offset + VEA_FIRST_PROBE));
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
    const uint32_t twins = screens_v ? find_twins<Bf16>(probed) : 0; // slow, so it starts first
    Sample sample =
        Sample::of_pairs<Bf16, 8>([&](int row) { return rows[row][lane()]; }, counted, sums, screens_v);
    sample.twins = twins;
    return sample;
}

// Of any type, stride and head size.
__device__ Sample read_values(const Head &head, int64_t own_offset, uint32_t counted, bool, bool screens_v) {
    const auto read = [&](int channel, float &first, float &sum, float &low, float &high) {
        float values[SAMPLES];
        head.load_samples(own_offset, channel, values);
        if (channel >= head.channels)
            return;
        first = values[0], low = -minus_infinity(), high = minus_infinity();
#pragma unroll
        for (int row = 0; row < SAMPLES; row++) {
            sum = counted >> row & 1 ? __fadd_rn(sum, screens_v ? fabsf(values[row]) : values[row]) : sum;
            low = fminf(low, values[row]), high = fmaxf(high, values[row]);
        }
    };
    const auto probed = [&](int probe) {
        return read_float(head.source, own_offset + min(VEA_FIRST_PROBE + probe, head.channels - 1) *
                                                        head.source.stride[3]);
    };
    Sample sample;
    sample.twins = find_twins({probed(0), probed(1), probed(2), probed(3)});
    read(2 * threadIdx.x, sample.first.x, sample.sum.x, sample.low.x, sample.high.x);
    read(2 * threadIdx.x + 1, sample.first.y, sample.sum.y, sample.low.y, sample.high.y);
    return sample;
}

// With `one_pass`, and no mean of V. `rows` are those in the sum.
__device__ __forceinline__ void summarise(const vea_launch &launch, const vea_quantize_job &job, int index,
                                          Operand operand, const Sample &sample, int rows) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int channel = 2 * threadIdx.x + i;
        const SummaryWriter writer{launch, job, index, channel, true, job.summaries[index]};
        if (operand == K) {
            writer.store_k(sample.k_mean(i, rows));
        } else if (operand == V) {
            const float scale = sample.v_scale(i);
            writer.store_v(0, scale, __frcp_rn(scale));
        }
    }
}

template <auto Read>
__device__ __forceinline__ void sample_head(const vea_launch &launch, const vea_screen_job &screen,
                                            const vea_quantize_job &job) {
    __shared__ Sizes of_heads[VEA_SAMPLE_THREADS / (3 * 32)][3];
    // Spare threads repeat the last head.
    const uint32_t index =
        min(blockIdx.x * blockDim.z + uniform(threadIdx.z), launch.mask.sequences * launch.kv_heads - 1);
    const Operand operand = static_cast<Operand>(V - uniform(threadIdx.y));
    const uint32_t kv_heads = launch.kv_heads, kv_head = index % kv_heads, group = launch.heads / kv_heads;
    if (launch.guard.blocks) {
        if (threadIdx.x == 0)
            of_heads[threadIdx.z][operand] = Sizes::none();
        __syncthreads();
    }
    wait_for_last_kernel(); // which may be the caller's own
    let_next_kernel_start();
    const vea_sequence sequence = vea_sequence_at(&launch.mask, index / kv_heads);

    // Q's samples take the heads of the group in turn.
    const Head head(launch, screen, operand, sequence,
                    operand == Q ? kv_head * group + lane() % group : kv_head);
    const Census rows = head.census(0);
    const int row = vea_sampled_key({rows.first, rows.end}, lane());
    const uint32_t counted = __ballot_sync(ALL_LANES, rows.count && head.counts(row));
    const bool sums = operand == K && job.smooth_k && !job.keeps_qk,
               screens_v = operand == V && launch.guard.blocks;
    const int own_row = counted >> lane() & 1 ? row : rows.first;
    Sample sample;
    if (counted)
        sample =
            Read(head, head.offset + own_row * head.source.stride[2], counted, sums || screens_v, screens_v);
    if (job.summaries)
        summarise(launch, job, index, operand, sample, sums ? __popc(counted) : 0);
    if (launch.guard.blocks) {
        const bool is_centred = operand == K ? screen.smooth_k : operand == V && screen.smooth_v;
        const float2 sizes = sample.sizes(operand, is_centred);
        of_heads[threadIdx.z][operand].add(sizes);
        const int values = operand == V ? count_values(sample.twins, counted, rows.count) : 0;
        __syncthreads();
        if (operand == V) {
#pragma unroll
            for (int i = 0; i < 2; i++)
                if (const int channel = 2 * threadIdx.x + i; channel < launch.v_dim)
                    launch.guard.v_sizes[int64_t{index} * launch.v_dim + channel] = i ? sizes.y : sizes.x;
            const uint32_t reasons = start_records(launch, screen, of_heads[threadIdx.z], sequence,
                                                   kv_head * group, group, values);
            if (job.summaries && threadIdx.x == 0)
                job.summaries[index].reasons = reasons;
        }
    }
    if (operand != K || threadIdx.x > 0)
        return;
    if (job.counts && index < launch.batch * kv_heads)
        job.counts[index * VEA_COUNT_WORDS] = 0;
    for (uint32_t *word : {launch.counter, launch.guard.found, screen.second_counter, job.tickets})
        if (word && index == 0)
            *word = 0;
}

// After a large call, code comes from memory at about 5 ns for each instruction that it runs or jumps over.
// So the usual problem gets a copy from which the compiler has left out what the others need.
template <auto Read>
__device__ void sample_usual_head(const vea_launch &launch, const vea_screen_job &screen,
                                  const vea_quantize_job &job) {
    const vea_mask &mask = launch.mask;
    if (mask.cu_seqlens_q || mask.q_lens || mask.kv_lens || launch.tile_map.live || launch.q_recipe.factors ||
        launch.v_mean)
        return sample_head<Read>(launch, screen, job);
    vea_launch usual = launch;
    usual.mask.cu_seqlens_q = usual.mask.cu_seqlens_k = usual.mask.q_lens = usual.mask.kv_lens = nullptr;
    usual.tile_map.live = nullptr;
    usual.q_recipe.factors = usual.v_mean = nullptr;
    sample_head<Read>(usual, screen, job);
}

} // namespace vea::quantize

#define KERNEL(type, ...) \
    extern "C" __global__ __launch_bounds__(VEA_SAMPLE_THREADS, 1) void vea_sample_##type( \
        const __grid_constant__ vea_launch launch, const __grid_constant__ vea_screen_job screen, \
        const __grid_constant__ vea_quantize_job job) { \
        using namespace vea::quantize; \
        __VA_ARGS__(launch, screen, job); \
    }

KERNEL(bf16, sample_usual_head<read_runs<true>>)
KERNEL(f16, sample_usual_head<read_runs<false>>)
KERNEL(any, sample_head<read_values>)
