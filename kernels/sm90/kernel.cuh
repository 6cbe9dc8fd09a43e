// The Hopper kernel: one persistent thread block on each SM, whose warps keep one role each. A job is one
// block of 64 rows for each consumer, and its blocks share each tile of K and V.
//
//               +--> Q loader ----Q, scales--> +-- consumer --+
//   scheduler --+--> KV loader ---K, V-------> +-- consumer --+--> out
//               +--> prober ------probes-----> +-- consumer --+
//
// Read on in this order: scheduler, q_loader, kv_loader, prober, consumer, and then the stages that mainloop
// calls: qk, edge, masking, softmax and pv, with fast_cap and bias_stream. The block ends in epilogue.
//
//   Barrier           Who arrives            Who waits             What it guards
//   placed            scheduler              all other warps       a job's place is known
//   quantized         Q loader               KV loader (1)         its K, V and scales are in global memory
//   nearly_sent       KV loader              scheduler             it is time to take the next job
//   job_ring.full     Q loader               consumers             the job's scales are in shared memory
//   job_ring.empty    all but the scheduler  scheduler             the job's slot is free
//   q_rings.full      Q loader, TMA          one consumer          its Q has landed
//   q_rings.empty     one consumer           Q loader              the place where Q lands is free
//   v_landed          KV loader, TMA         prober                a tile's V and Step have landed
//   stage_ring.full   the same, and prober   consumers             its K and its probes are there too
//   stage_ring.empty  consumers              KV loader (2)         the stage is free
//   k_free            consumers              KV loader             K is free, where it has a single slot
//   bias_landed       a consumer's warp, TMA the same              half a tile of its bias has landed
//   clocks_written    prober                 KV loader             the stage's clocks are stored
//   Turn              the consumer before    one consumer          it is that one's turn at the softmax
//   sync_warps        one consumer's warps   the same              the Q that they quantize together; a vote
//
//   (1) And the consumers, if they need the quantizer's factors for Q.
//   (2) With clocks, the prober waits here, and the KV loader waits for it.
#pragma once

#include "common/chain.cuh"
#include "sm90/consumer.cuh"
#include "sm90/kv_loader.cuh"
#include "sm90/prober.cuh"
#include "sm90/q_loader.cuh"

namespace vea::hopper {

enum Warp { SCHEDULER, KV_LOADER, Q_LOADER, PROBER, FIRST_CONSUMER };

template <typename S> __device__ void prepare(Shared<S> &shared, const hopper_plan &plan) {
    constexpr int CONSUMER_THREADS = 128 * S::CONSUMERS;
    constexpr int ONES_WORDS = 8 * TILE_KEYS / 4;
    if (threadIdx.x == 0) {
        shared.stage_ring.init(64, CONSUMER_THREADS);
        shared.job_ring.init(32, CONSUMER_THREADS + 96);
        for (auto &ring : shared.q_rings)
            ring.init(1, 128);
        for (int slot = 0; slot < JOB_SLOTS; slot++)
            shared.placed[slot].init(32), shared.quantized[slot].init(32), shared.nearly_sent[slot].init(32);
        for (int slot = 0; slot < S::STAGES; slot++)
            shared.v_landed[slot].init(1), shared.clocks_written[slot].init(32);
        for (int warp = 0; warp < 4 * S::CONSUMERS && S::LOGITS; warp++)
            shared.bias_landed[warp].init(1);
        shared.k_free.init(CONSUMER_THREADS);
    }
    if (threadIdx.x == 32) {
        prefetch_map(plan.q);
        prefetch_map(plan.k);
        prefetch_map(plan.v);
        if (plan.plain_output)
            prefetch_map(plan.out);
    }
    for (int word = threadIdx.x; word < S::STAGES * ONES_WORDS; word += S::THREADS)
        reinterpret_cast<uint32_t *>(shared.v[word / ONES_WORDS].bytes[S::V_DIM])[word % ONES_WORDS] =
            FOUR_ONES;
    if (threadIdx.x < S::STAGES * S::CONSUMERS)
        shared.v_changes[threadIdx.x / S::CONSUMERS][threadIdx.x % S::CONSUMERS] = {1, 1};
    show_to_async_proxy();
    __syncthreads();
}

// The first block's reasons, unless the INT8 launch has padding to clear whatever they are.
__device__ __forceinline__ uint32_t first_reasons(const vea_launch &launch) {
    const bool has_padding = launch.mask.cu_seqlens_q || launch.mask.q_lens;
    return launch.guard.blocks && !has_padding ? __ldcg(&launch.guard.blocks->reasons) : 0;
}

// Whether the screen has left the INT8 launch nothing.
__device__ __forceinline__ bool is_int8_needless(const vea_launch &launch) {
    const int64_t blocks_a_kv_head =
        launch.heads / launch.kv_heads * ((launch.q_len + BLOCK_ROWS - 1) / BLOCK_ROWS);
    uint32_t found = 0;
    bool all = true;
#pragma unroll 1
    for (int head = threadIdx.x; head < launch.batch * launch.kv_heads && all; head += blockDim.x) {
        const uint32_t reasons =
            __ldcg(&launch.guard.blocks[head * blocks_a_kv_head].reasons) & VEA_SCREEN_REASONS;
        found |= reasons;
        all = reasons != 0;
    }
    if (!__syncthreads_and(all))
        return false;
    if (found)
        announce(launch.guard, found);
    if (blockIdx.x == 0)
        wait_for_last_kernel(); // as in schedule_jobs
    return true;
}

// Whether this is the guard's 16-bit launch, and the INT8 one has left it nothing.
__device__ __forceinline__ bool is_qk16_needless(const vea_launch &launch) {
    const vea_guard &guard = launch.guard;
    if (!guard.needs || __ldcg(guard.found) & guard.needs)
        return false;
    wait_for_last_kernel();
    return !(__ldcg(guard.found) & guard.needs);
}

template <typename S>
__device__ __forceinline__ void attend(const vea_launch &launch, const hopper_plan &plan) {
    constexpr int CONSUMER_REGISTERS = S::CONSUMERS == 3 ? 160 : 232;
    constexpr int PRODUCER_REGISTERS = S::CONSUMERS == 3 ? 32 : 40;
    static_assert(sizeof(Shared<S>) <= HOPPER_SHARED_BYTES);
    static_assert(128 * (S::CONSUMERS * CONSUMER_REGISTERS + PRODUCER_REGISTERS) <= 65536);
    extern __shared__ __align__(1024) char memory[];
    Shared<S> &shared = *reinterpret_cast<Shared<S> *>(memory);
    let_next_kernel_start();
    if (S::WIDE && uniform(is_qk16_needless(launch)))
        return;
    const uint32_t reasons = S::WIDE ? 0 : first_reasons(launch);
    prepare(shared, plan); // while they are on their way
    if (uniform(reasons & VEA_SCREEN_REASONS && is_int8_needless(launch)))
        return;
    if (!launch.progress.has_q)
        wait_for_last_kernel();

    const int warp = uniform(threadIdx.x / 32);
    if (warp >= FIRST_CONSUMER) {
        grow_registers<CONSUMER_REGISTERS>();
        consume(shared, launch, plan, warp / 4 - 1);
    } else {
        shrink_registers<PRODUCER_REGISTERS>();
        if (warp == SCHEDULER)
            schedule_jobs(shared, launch, plan);
        else if (warp == KV_LOADER)
            load_tiles(shared, launch, plan);
        else if (warp == Q_LOADER)
            load_queries(shared, launch, plan);
        else if (warp == PROBER)
            probe_tiles(shared, launch);
    }
}

} // namespace vea::hopper

#define HOPPER_KERNEL(name, dim, v_dim, wide, build, logits) \
    extern "C" __global__ __launch_bounds__(HOPPER_THREADS(dim, wide), 1) void name( \
        const __grid_constant__ vea_launch launch, const __grid_constant__ hopper_plan plan) { \
        vea::hopper::attend<vea::hopper::Shape<dim, v_dim, wide, vea::Build::build, logits>>(launch, plan); \
    }

// vea.kernel compiles a copy of this kernel one build at a time, and names it by VEA_BUILD.
#define HOPPER_PLAIN(name, ...) HOPPER_KERNEL(name, __VA_ARGS__, PLAIN, false)
#define HOPPER_CLOCKS(name, ...) HOPPER_KERNEL(name##_clocks, __VA_ARGS__, CLOCKS, false)
#define HOPPER_CAPTURE(name, ...) HOPPER_KERNEL(name##_capture, __VA_ARGS__, CAPTURE, false)
#define HOPPER_LOGITS(name, ...) HOPPER_KERNEL(name##_logits, __VA_ARGS__, PLAIN, true)
#ifdef VEA_BUILD
#define HOPPER_PASTE(build) HOPPER_##build
#define HOPPER_OF(build) HOPPER_PASTE(build)
#define HOPPER_BUILDS HOPPER_OF(VEA_BUILD)
#else
#define HOPPER_BUILDS(...) \
    HOPPER_PLAIN(__VA_ARGS__) \
    HOPPER_LOGITS(__VA_ARGS__) HOPPER_CLOCKS(__VA_ARGS__) HOPPER_CAPTURE(__VA_ARGS__)
#endif
