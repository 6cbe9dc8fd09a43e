// Copies by Hopper's tensor memory accelerator, which moves a map's box at a time.
#pragma once

#include "common/barrier.cuh"
#include "tensor_map.h"

namespace vea {

// Tells the L2 to drop these lines before others.
__device__ __forceinline__ uint64_t last_use_policy() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}

struct Box {
    const vea_tensor_map &map;
    int column, row, head, batch;

#define VEA_BOX "l"(&map), "r"(column), "r"(row), "r"(head), "r"(batch)

    // Starts the copy. `landed` counts its bytes.
    __device__ void fetch(void *target, Barrier &landed) const {
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%5], "
                     "[%0, {%1, %2, %3, %4}], [%6];" ::VEA_BOX,
                     "r"(shared_address(target)), "r"(shared_address(&landed))
                     : "memory");
    }

    __device__ void fetch_for_last_time(void *target, Barrier &landed) const {
        asm volatile(
            "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
            "[%5], [%0, {%1, %2, %3, %4}], [%6], %7;" ::VEA_BOX,
            "r"(shared_address(target)), "r"(shared_address(&landed)), "l"(last_use_policy())
            : "memory");
    }

    // Starts bringing it into the L2, for one use.
    __device__ void prefetch() const {
        asm volatile(
            "cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;" ::VEA_BOX,
            "l"(last_use_policy()));
    }

    // Starts the copy, which leaves out what lies outside the tensor. The kernel will not read it back.
    __device__ void store(const void *source) const {
        asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint "
                     "[%0, {%1, %2, %3, %4}], [%5], %6;\n"
                     "cp.async.bulk.commit_group;" ::VEA_BOX,
                     "r"(shared_address(source)), "l"(last_use_policy())
                     : "memory");
    }

#undef VEA_BOX
};

// Returns once the warp's stores of boxes have read their sources.
__device__ __forceinline__ void wait_for_stored_boxes() {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    __syncwarp();
}

// Returns once they have reached global memory too.
__device__ __forceinline__ void wait_for_written_boxes() {
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    __syncwarp();
}

__device__ __forceinline__ void prefetch_map(const vea_tensor_map &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Lets TMA and wgmma read what this thread has stored in shared memory, after the next barrier.
__device__ __forceinline__ void show_to_async_proxy() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Lets TMA read what this thread has seen other thread blocks store.
__device__ __forceinline__ void show_global_to_async_proxy() {
    asm volatile("fence.proxy.async.global;" ::: "memory");
}

__device__ __forceinline__ void expect_bytes(Barrier &barrier, uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)),
                 "r"(bytes)
                 : "memory");
}

} // namespace vea
