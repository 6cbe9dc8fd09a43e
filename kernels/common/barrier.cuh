// Warps, the barriers between them, and the rings of slots that those guard.
#pragma once

#include <stdint.h>

namespace vea {

__device__ __forceinline__ uint32_t shared_address(const void *pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ int lane() {
    return threadIdx.x % 32;
}

// A value that a whole warp shares. Saying so lets the compiler keep it, and what follows from it, out of
// the threads' registers.
__device__ __forceinline__ int uniform(int value) {
    return __shfl_sync(0xffffffff, value, 0);
}

// A whole warpgroup gives up registers, or takes those that others gave up. Only Hopper can.
template <int Registers> __device__ __forceinline__ void shrink_registers() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
#endif
}

template <int Registers> __device__ __forceinline__ void grow_registers() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
#endif
}

// So many threads meet at a named barrier.
__device__ __forceinline__ void sync_threads(int barrier, int count) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(count) : "memory");
}

struct Barrier {
    uint64_t state;

    __device__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                     : "memory");
    }

    __device__ void arrive() {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    // Returns once the phase of this parity is complete. A new barrier has "completed" parity 1.
    __device__ void wait(uint32_t parity) {
        asm volatile("{ .reg .pred done;\n"
                     "again:\n"
#if __CUDA_ARCH__ >= 900
                     "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
#else
                     "mbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n"
#endif
                     "@!done bra again; }" ::"r"(shared_address(this)),
                     "r"(parity)
                     : "memory");
    }

    // Whether `wait` would return at once.
    __device__ bool is_past(uint32_t parity) {
        uint32_t done;
        asm volatile("{ .reg .pred done; mbarrier.test_wait.parity.shared.b64 done, [%1], %2; selp.u32 %0, "
                     "1, 0, done; }"
                     : "=r"(done)
                     : "r"(shared_address(this)), "r"(parity)
                     : "memory");
        return done;
    }
};

// A place in a ring. Its writer and its readers each keep their own.
template <int Slots> struct Cursor {
    uint32_t slot = 0, lap = 0;

    __device__ void advance() {
        if (++slot == Slots) {
            slot = 0;
            lap ^= 1;
        }
    }

    __device__ Cursor before() const {
        return slot ? Cursor{slot - 1, lap} : Cursor{Slots - 1, lap ^ 1};
    }
};

template <int Slots> struct Ring {
    Barrier full[Slots], empty[Slots];

    __device__ void init(int writers, int readers) {
        for (int slot = 0; slot < Slots; slot++) {
            full[slot].init(writers);
            empty[slot].init(readers);
        }
    }

    __device__ void wait_empty(Cursor<Slots> at) {
        empty[at.slot].wait(at.lap ^ 1);
    }

    __device__ void wait_full(Cursor<Slots> at) {
        full[at.slot].wait(at.lap);
    }
};

} // namespace vea
