// `hopper` and `hopper_qk16` in one launch, for inputs so short that a chain of kernels would take longer
// than their work. It gives the bits of that chain, whose functions it calls. Each job samples its KV head
// and codes the tiles that it needs, so no codes reach global memory and no thread block waits for another.
//
//   K, V --TMA--> buffers --> coders --> the same buffers --> consumers --> out
//
// A job is some blocks of 64 rows that share a KV head. Under the guard it has 16-bit Q and K if its sample
// calls for them, and a second pass redoes the blocks that fail later. Only guard/full.cu follows.
//
// Read on in this order: jobs, coder, fetcher, opener, consumer, verdict.
//
//   Barrier           Who arrives            Who waits        What it guards
//   job_ring.full     the placer             all              a job's place, means, scales and precision
//   job_ring.empty    each block's consumer  coders           the job's slot is free
//   landed            a coder, TMA           that coder       a buffer has the caller's K or V
//   stage_ring.full   that coder             consumers        it has the codes, with their Step or VChange
//   stage_ring.empty  each block's consumer  the next coder   it is free; the coder arrives for ended blocks
//   q_landed          a consumer, TMA        that consumer    its Q has landed
#include "sm90/short/coder.cuh"
#include "sm90/short/consumer.cuh"

namespace vea::hopper::in_one_launch {

template <int Dim> __device__ void prepare(Memory<Dim> &shared, const hopper_plan &plan) {
    const auto init = [](auto &barriers, int arrivals) {
        for (Barrier &barrier : barriers)
            barrier.init(arrivals);
        show_to_async_proxy();
    };
    if (threadIdx.x == 0)
        shared.job_ring.init(32, 128 * plan.job_blocks);
    else if (threadIdx.x == 32)
        shared.stage_ring.init(128, 128 * plan.job_blocks);
    else if (threadIdx.x == 64)
        init(shared.landed, 1);
    else if (threadIdx.x == 96)
        init(shared.q_landed, 1);
    else if (threadIdx.x == 128)
        prefetch_map(plan.q), prefetch_map(plan.k), prefetch_map(plan.v), prefetch_map(plan.out);
    else if (threadIdx.x == 160)
        shared.noisy_jobs = 0, shared.sizes[0] = shared.sizes[1] = shared.sizes[2] = quantize::Sizes::none();
    __syncthreads();
}

template <int Dim, bool Bf16> __device__ __forceinline__ void attend(const Arguments &given) {
    using Own = Memory<Dim>;
    constexpr int CONSUMER_REGISTERS = Dim == 64 ? 120 : 160;
    constexpr int K_REGISTERS = Dim == 64 ? 56 : 80, V_REGISTERS = Dim == 64 ? 64 : 112;
    constexpr int FIRST_REGISTERS = 65536 / SHORT_THREADS(Dim) / 8 * 8;
    static_assert(sizeof(Own) <= HOPPER_SHARED_BYTES);
    static_assert(Own::CONSUMERS * CONSUMER_REGISTERS + K_REGISTERS + V_REGISTERS <=
                  (Own::CONSUMERS + CODERS) * FIRST_REGISTERS);
    extern __shared__ __align__(1024) char short_memory[];
    Own &shared = *reinterpret_cast<Own *>(short_memory);
    prepare(shared, given.plan);

    // Each warp waits for the last kernel, which may be the caller's own, just before its first load.
    const int warpgroup = uniform(threadIdx.x / 128);
    if (warpgroup >= CODERS) {
        grow_registers<CONSUMER_REGISTERS>();
        Consumer<Dim, Bf16>{shared, given, warpgroup - CODERS}.run();
    } else if (warpgroup == 0) {
        shrink_registers<K_REGISTERS>();
        Coder<Dim, Bf16, false>{shared, given}.run();
    } else {
        shrink_registers<V_REGISTERS>();
        if (threadIdx.x == 128 * CODERS - 1) // its warp takes no sample
            Verdict{given}.open(min(given.plan.job_blocks, Own::CONSUMERS));
        __syncwarp();
        Coder<Dim, Bf16, true>{shared, given}.run();
    }
}

} // namespace vea::hopper::in_one_launch

#define KERNEL(type, is_bf16, dim) \
    extern "C" __global__ __launch_bounds__(SHORT_THREADS(dim), 1) void vea_short_##type##_##dim( \
        const __grid_constant__ vea_launch launch, const __grid_constant__ hopper_plan plan, \
        const __grid_constant__ short_call call) { \
        vea::hopper::in_one_launch::attend<dim, is_bf16>({launch, plan, call}); \
    }

KERNEL(bf16, true, 64)
KERNEL(bf16, true, 128)
KERNEL(f16, false, 64)
KERNEL(f16, false, 128)
