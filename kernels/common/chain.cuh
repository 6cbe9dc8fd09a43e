// Letting a kernel start while the one before it on the stream runs. Only Hopper and later can.
#pragma once

#include <stdint.h>

namespace vea {

// From here on the next kernel's blocks may take what room there is.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Call it before touching what that kernel does, unless a count says that it is done with it.
__device__ __forceinline__ void wait_for_last_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Says that a piece of work is done, with all the stores that this thread has seen.
__device__ __forceinline__ void raise_count(uint32_t *count) {
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(count) : "memory");
}

// Wait only for work that a running thread block has taken: no other is sure to start.
__device__ __forceinline__ void wait_for_count(const uint32_t *count, uint32_t goal) {
    for (uint32_t seen;; __nanosleep(40)) {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(count) : "memory");
        if (seen >= goal)
            return;
    }
}

} // namespace vea
