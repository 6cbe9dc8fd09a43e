// What a consumer thread holds of its block of 64 rows: the running softmax and totals of two of them.
#pragma once

#include <type_traits>

#include "sm90/softmax.cuh"

namespace vea::hopper {

template <typename S> using Score = std::conditional_t<S::WIDE, float, int>;

// The place in its block of the thread's row s, which is 0 or 1.
__device__ __forceinline__ int own_row(int s) {
    return first_row_of(fresh_thread()) + 8 * s;
}

template <typename S> struct Block {
    typename S::Memory &shared;
    const vea_launch &launch;
    const hopper_plan &plan;
    const int consumer, job_slot;
    const Cursor<S::Q_SLOTS> q_at;
    const int q_slot = quantizes_q<S>(launch) ? 2 * S::CODES_APART : q_at.slot;
    const int in_job = consumer;

    Rows rows;
    float ro[S::V_DIM / 2]; // indexed as Scores, with channels for columns

    __device__ const typename S::Memory::Job &job() const {
        return shared.jobs[job_slot];
    }

    __device__ const BlockPlace &place() const {
        return job().place.blocks[in_job];
    }

    __device__ RowPlace row(int s) const {
        return RowPlace::of<S>(plan, own_row(s));
    }

    __device__ void stamp(int slot, Stamp which) const {
        if constexpr (S::BUILD != Build::PLAIN)
            if (fresh_thread() % 128 == 0)
                shared.stamps[slot][consumer][which] = clock64();
    }

    // Both wait for the consumer's other warps.
    __device__ void sync_warps() const {
        sync_threads(1 + S::CONSUMERS + consumer, 128);
    }

    __device__ bool any_thread(bool own) const {
        int any;
        asm volatile(
            "{ .reg .pred p; setp.ne.s32 p, %1, 0; bar.red.or.pred p, %2, 128, p; selp.s32 %0, 1, 0, p; }"
            : "=r"(any)
            : "r"(int{own}), "r"(1 + S::CONSUMERS + consumer));
        return uniform(any);
    }

    // The thread is done with a stage's K and V.
    __device__ void release(int slot) const {
        stamp(slot, END_STAMP);
        shared.stage_ring.empty[slot].arrive();
    }
};

} // namespace vea::hopper
