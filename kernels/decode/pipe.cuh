// A warp's two stages of shared memory: while it works on one, the next chunk of K or V lands in the other.
#pragma once

#include "common/barrier.cuh"
#include "common/numbers.cuh"
#include "common/tma.cuh"
#include "decode/step.h"

namespace vea::decode {

// What fills a stage. Each lane names some adjacent bytes, or none, and their place.
struct Chunk {
    const char *from = nullptr;
    int bytes = 0, to = 0;
};

// Copies need only 16 bytes of alignment, but with less than 128 a long step takes 4% longer.
template <int Blocks> struct alignas(128) Stages {
    char bytes[2][VEA_DECODE_STAGE(Blocks)];
    Barrier landed[2];
};

// What streams through is the first to leave the L2, which so keeps the tables, the parts and the code.
struct Pipe {
    char *const stages;
    const int stage_bytes;
    Barrier *const landed;
    uint32_t sent = 0; // the count of chunks, of which some may be empty

    template <int Blocks>
    __device__ __forceinline__ Pipe(Stages<Blocks> &own)
        : stages(own.bytes[0]), stage_bytes(sizeof own.bytes[0]), landed(own.landed) {
#if __CUDA_ARCH__ >= 900
        if (lane() < 2)
            landed[lane()].init(1);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
    }

    // Waits for the chunk that was sent for last, and gives it. `next` overwrites the one before it. Sending
    // for it any sooner only lengthens the memory's queues.
    __device__ __forceinline__ char *swap(Chunk next) {
        __syncwarp();
        wait_and_send(next, shared_address(stages + sent % 2 * stage_bytes) + next.to);
        return stages + ++sent % 2 * stage_bytes;
    }

#if __CUDA_ARCH__ >= 900
    __device__ __forceinline__ void wait_and_send(Chunk next, uint32_t to) {
        const uint32_t barrier = shared_address(&landed[sent % 2]);
        landed[(sent - 1) % 2].wait((sent - 1) / 2 % 2);
        if (next.bytes)
            asm volatile("mbarrier.expect_tx.shared.b64 [%3], %2;\n"
                         "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                         "[%0], [%1], %2, [%3], %4;" ::"r"(to),
                         "l"(next.from), "r"(next.bytes), "r"(barrier), "l"(last_use_policy())
                         : "memory");
        __syncwarp();
        if (lane() == 0)
            landed[sent % 2].arrive();
    }
#else
    __device__ __forceinline__ void wait_and_send(Chunk next, uint32_t own_to) {
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncwarp();
        for (uint32_t left = __ballot_sync(ALL_LANES, next.bytes); left; left &= left - 1) {
            const auto of_lane = [&](auto own) { return __shfl_sync(ALL_LANES, own, __ffs(left) - 1); };
            const uint64_t from = of_lane(reinterpret_cast<uint64_t>(next.from));
            const uint32_t to = of_lane(own_to), bytes = of_lane(next.bytes);
#pragma unroll 1
            for (uint32_t at = 16 * lane(); at < bytes; at += 16 * 32)
                asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to + at), "l"(from + at)
                             : "memory");
        }
    }
#endif

    // Call it after writing to a stage, or a later copy could land first.
    __device__ __forceinline__ static void order_writes() {
#if __CUDA_ARCH__ >= 900
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    }
};

} // namespace vea::decode
