// A tile's last stage: P V, in pieces of 64 channels, each of which is then added to the totals.
#pragma once

#include "sm90/checkpoints.cuh"

namespace vea::hopper {

// The last piece of the channels has four more results, from the ones and the probes.
template <int Count, typename S>
__device__ void start_piece(const Block<S> &block, float (&pv)[Count], const Codes &p, int slot,
                            int first_channel) {
#pragma unroll
    for (int step = 0; step < TILE_KEYS / 32; step++)
        wgmma(pv, p[step], block.shared.v[slot].operand(first_channel, 32 * step), step == 0);
    wgmma_commit();
}

// What the totals of the thread's two rows are multiplied by.
template <typename S> __device__ float2 kept_shares(const Block<S> &block, int slot) {
    const float change = block.shared.v_changes[slot][block.in_job].factor;
    return {__fmul_rn(Rows::of_row(block.rows.rescale, 0), change),
            __fmul_rn(Rows::of_row(block.rows.rescale, 1), change)};
}

template <int Count, typename S>
__device__ void add_piece(Block<S> &block, const float (&pv)[Count], float2 kept, int slot,
                          int first_channel) {
#pragma unroll
    for (int i = 0; i < PIECE / 2; i++)
        block.ro[first_channel / 2 + i] =
            __fmaf_rn(block.ro[first_channel / 2 + i], i / 2 % 2 ? kept.y : kept.x, pv[i]);
    if constexpr (Count > PIECE / 2) {
        Rows &rows = block.rows;
        const float a = rows.own(pv[Count - 4], pv[Count - 2]), b = rows.own(pv[Count - 3], pv[Count - 1]);
        const float own = rows.own(kept.x, kept.y);
        rows.d = __fmaf_rn(rows.d, rows.has_probes ? __fmul_rn(own, own) : rows.rescale,
                           rows.has_probes ? __fmaf_rn(b, b, __fmul_rn(a, a)) : a);
    }
    if constexpr (S::CAPTURES)
        record_piece(block, pv, first_channel, slot);
}

// If Overlaps, the last piece is multiplied while the one before it is added, which takes every register.
// `meanwhile` runs once the first is under way.
template <bool Overlaps, typename Work, typename S>
__device__ void add_values(Block<S> &block, const Codes &p, int slot, Work meanwhile) {
    constexpr int LAST = S::V_DIM - PIECE, OVERLAPPED = Overlaps && LAST > 0 ? LAST - PIECE : LAST;
    block.stamp(slot, PV_STAMP);
    const float2 kept = kept_shares(block, slot);
    float pv[PIECE / 2], last[PIECE / 2 + 4];
    // The condition holds unless V is narrow. As a branch it keeps ptxas from starting more pieces at
    // once.
#pragma unroll
    for (int channel = 0; channel < OVERLAPPED; channel += PIECE) {
        if (channel < block.launch.v_dim) {
            wgmma_begin();
            start_piece(block, pv, p, slot, channel);
            wgmma_wait(pv);
            add_piece(block, pv, kept, slot, channel);
        }
    }
    wgmma_begin();
    if constexpr (OVERLAPPED < LAST)
        start_piece(block, pv, p, slot, OVERLAPPED);
    meanwhile();
    start_piece(block, last, p, slot, LAST);
    if constexpr (OVERLAPPED < LAST) {
        wgmma_wait<1>(pv);
        add_piece(block, pv, kept, slot, OVERLAPPED);
    }
    wgmma_wait(last);
    add_piece(block, last, kept, slot, LAST);
    if constexpr (S::CAPTURES)
        record_weights(block, p, slot);
    block.release(slot);
}

} // namespace vea::hopper
