// Stores a tile's checkpoints. Only the builds that capture them call these.
#pragma once

#include "sm90/block.cuh"

namespace vea::hopper {

template <typename S> __device__ Recorder<S::BUILD> recorder(const Block<S> &block, int s) {
    return {block.launch, block.job().place.sequence.batch, block.place().head + block.row(s).head, 0};
}

template <typename S> __device__ int64_t record_place(const Block<S> &block, int s, int slot) {
    const int own = block.row(s).row, first = block.job().place.sequence.first_row + block.place().first_row;
    return own < block.place().rows ? recorder(block, s).place(block.shared.steps[slot].tile, first + own)
                                    : -1;
}

template <typename S>
__device__ void record_scores(const Block<S> &block, const Scores<Score<S>> &scores,
                              const uint32_t (&visible)[2], int slot) {
#pragma unroll
    for (int s = 0; s < 2; s++) {
        const int64_t at = record_place(block, s, slot);
        const auto score = [&](int j) {
            return visible[s] >> j & 1 ? static_cast<float>(scores[place_of(s, j)]) : minus_infinity();
        };
#pragma unroll
        for (int j = 0; j < LANE_KEYS; j += 2)
            recorder(block, s).two(block.launch.capture.qk, at, TILE_KEYS, key_of_bit(j, fresh_thread() % 4),
                                   score(j), score(j + 1));
    }
}

template <int Count, typename S>
__device__ void record_piece(const Block<S> &block, const float (&pv)[Count], int first_channel, int slot) {
    const float v_unit = block.shared.v_changes[slot][block.consumer].unit;
#pragma unroll
    for (int s = 0; s < 2; s++) {
        const int64_t at = record_place(block, s, slot);
#pragma unroll
        for (int i = 2 * s; i < PIECE / 2; i += 4) {
            const int channel = first_channel + i / 4 * 8 + 2 * (fresh_thread() % 4);
            const float *total = &block.ro[first_channel / 2 + i];
            recorder(block, s).two(static_cast<float *>(block.launch.capture.pv), at, block.launch.v_dim,
                                   channel, __fmul_rn(pv[i], v_unit), __fmul_rn(pv[i + 1], v_unit));
            recorder(block, s).two(block.launch.capture.ro, at, block.launch.v_dim, channel,
                                   __fmul_rn(total[0], v_unit), __fmul_rn(total[1], v_unit));
        }
    }
}

template <typename S> __device__ void record_weights(const Block<S> &block, const Codes &p, int slot) {
#pragma unroll
    for (int s = 0; s < 2; s++) {
        const Recorder<S::BUILD> record = recorder(block, s);
        const int64_t at = record_place(block, s, slot);
        const int64_t kept_at = block.rows.is_second == s ? at : -1;
        record.one(block.launch.capture.m, kept_at, 1, fresh_thread() % 4 / 2, block.rows.m());
        record.one(block.launch.capture.rescale, kept_at, 1, fresh_thread() % 4 / 2, block.rows.rescale);
        record.one(block.launch.capture.d, kept_at, 1, fresh_thread() % 4 / 2, block.rows.d);
#pragma unroll
        for (int step = 0; step < TILE_KEYS / 32; step++) {
            record.p_word(at, TILE_KEYS, 32 * step + 2 * (fresh_thread() % 4), s ? p[step].y : p[step].x);
            record.p_word(at, TILE_KEYS, 32 * step + 16 + 2 * (fresh_thread() % 4),
                          s ? p[step].w : p[step].z);
        }
    }
}

} // namespace vea::hopper
