// What the guard's check of a block is given, and how it reports.
#pragma once

#include <float.h>

#include "common/numbers.cuh"
#include "contract.h"

namespace vea::hopper {

// Tells the later launches that they have work. Most calls find it told, and so spare the L2 an atomic.
__device__ __forceinline__ void announce(const vea_guard &guard, uint32_t reasons) {
    if (reasons & ~__ldcg(guard.found))
        atomicOr(guard.found, reasons);
}

__device__ __forceinline__ void give_reason(const vea_guard &guard, vea_guard_block &record,
                                            uint32_t reason) {
    atomicOr(&record.reasons, reason);
    announce(guard, reason);
}

__device__ __forceinline__ vea_guard_block read_record(const vea_guard_block *record) {
    const int4 words = __ldcg(reinterpret_cast<const int4 *>(record));
    return reinterpret_cast<const vea_guard_block &>(words);
}

// A NaN counts as the largest float.
__device__ __forceinline__ float rough_root(float x) {
    return __uint_as_float((__float_as_uint(fminf(x, FLT_MAX)) >> 1) + VEA_ROOT_BITS);
}

// What follows from a block's record.
struct BlockLimits {
    float inverse_size;   // of V's largest channel in the sample
    float typical, slack; // a channel's share of that moves toward the first, by at most the second
    float underflow;      // the least result of a row, over the root of its top weight
    float even_terms;     // the least terms, as values of V

    __device__ static BlockLimits of(const vea_launch &launch, const vea_guard_block &record) {
        const float spread = __fmul_rn(record.most_v, rcp(record.least_v));
        return {
            rcp(record.most_v), rcp(rough_root(spread)), spread < VEA_CHANCE_RATIO ? VEA_CHANCE_SLACK : 1,
            fmaxf(__fmul_rn(launch.guard.v_range, VEA_UNDERFLOW_ROW), __fmul_rn(spread, VEA_UNDERFLOW_CODE)),
            launch.guard.fills_range
                ? 0
                : __fmul_rn(__fmul_rn(record.most_v, VEA_EVEN_TERMS), rcp(rough_root(record.values)))};
    }
};

// A factor's square could leave the range of floats.
__device__ __forceinline__ float rescaled_squares(float squares, float factor) {
    return __fmul_rn(__fmul_rn(squares, factor), factor);
}

// What the check needs of a row beside its totals.
struct alignas(16) RowEvidence {
    float top_m;       // the `m` of the tile that has its largest logit
    float v_unit;      // the largest scale among its tiles of V
    float squares;     // of its two probes' products, tile by tile, in that unit
    uint32_t is_noisy; // its logits are too coarse

    // Merges the next part of the keys, given the factors of both parts' totals.
    __device__ void add(const RowEvidence &next, float kept, float weight) {
        const float largest = higher(v_unit, next.v_unit);
        const auto share = [&](const RowEvidence &part, float factor) {
            return rescaled_squares(part.squares, __fmul_rn(factor, __fmul_rn(part.v_unit, rcp(largest))));
        };
        *this = {fmaxf(top_m, next.top_m), largest, __fadd_rn(share(*this, kept), share(next, weight)),
                 is_noisy | next.is_noisy};
    }
};

} // namespace vea::hopper
