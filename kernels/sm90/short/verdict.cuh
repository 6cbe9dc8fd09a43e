// How a thread block tells guard/full.cu whether it may have work there. That kernel mostly has none, and so
// leaves its SMs to the next one while this one still stores its results.
#pragma once

#include "common/chain.cuh"
#include "sm90/short/shared.cuh"

namespace vea::hopper::in_one_launch {

// One thread calls each.
struct Verdict {
    const Arguments &given;

    __device__ uint32_t *word() const {
        return &given.launch.guard.found[blockIdx.x];
    }

    // The next kernel starts only once every thread block has, so it never reads what an earlier call left.
    __device__ void open(int consumers) const {
        if (given.launch.guard.blocks) {
            wait_for_last_kernel();
            *word() = ((1 << consumers) - 1) * VEA_UNCHECKED;
            asm volatile("fence.acq_rel.gpu;" ::: "memory");
        }
        let_next_kernel_start();
    }

    __device__ void add(uint32_t reasons) const {
        atomicOr(word(), reasons);
    }

    __device__ void close(int consumer) const {
        atomicAnd(word(), ~(VEA_UNCHECKED << consumer));
    }
};

} // namespace vea::hopper::in_one_launch
