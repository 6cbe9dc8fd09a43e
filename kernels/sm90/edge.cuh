// A tile that only the band cuts, as a causal mask's diagonal does. Its hidden scores are made so low that
// the softmax of a full tile gives them no weight, and so both kinds of tile share their code.
#pragma once

#include "sm90/block.cuh"

namespace vea::hopper {

template <typename S> struct Edge {
    // An integer score is held under a ramp that falls by 2 * GAP with each key, and crosses 0 at the band's
    // end. That takes one instruction. From LEAST_SLOPE on, what it hides lies over TOP_CODE under the rest.
    static constexpr int GAP = 1 << 23, LARGEST_SCORE = S::DIM * 128 * 128;
    static constexpr float LEAST_SLOPE = 128.0f / (GAP - LARGEST_SCORE);

    const Block<S> &block;
    const uint32_t slot;

    // The keys that the thread's row s sees, counted from the tile's first.
    __device__ vea_span band(int s) const {
        const vea_span keys = block.row(s).band(block.place(), block.job().place.sequence.keys);
        const int first_key = block.shared.steps[slot].tile * TILE_KEYS;
        return {keys.from - first_key, keys.to - first_key};
    }

    __device__ static uint32_t visible_keys(vea_span band) {
        const int quad_lane = fresh_thread() % 4;
        return keys_before(band.to, quad_lane) & ~keys_before(band.from, quad_lane);
    }

    // Hides those of the lane's keys from First to End that lie from `edge` on, or else before it.
    template <bool Later, int First, int End>
    __device__ static void hide_keys(Scores<int> &scores, const int (&edge)[2]) {
        constexpr int RISE = Later ? -2 * GAP : 2 * GAP;
#pragma unroll
        for (int s = 0; s < 2; s++) {
            const int ramp = RISE / 2 - min(max(edge[s], 0), TILE_KEYS - 1) * RISE;
#pragma unroll
            for (int j = First; j < End; j++)
                scores[place_of(s, j)] =
                    __viaddmin_s32(ramp, key_of_bit(j, 0) * RISE, scores[place_of(s, j)]);
        }
    }

    // Whether attention is so flat in one of the thread's rows that hidden keys would keep a weight.
    __device__ bool is_too_flat() const {
        const uint32_t thread = fresh_thread();
        const float k_scale = block.shared.steps[slot].k_scale[thread % 4];
        const float2 of_rows = block.job().q_scale[block.consumer][thread % 128 / 4];
        const auto is_flat = [&](int s, float of_row) {
            return block.row(s).row < block.place().rows && of_row * k_scale < LEAST_SLOPE;
        };
        return is_flat(0, of_rows.x) | is_flat(1, of_rows.y);
    }

    // The whole consumer calls it.
    __device__ bool can_hide() const {
        return S::WIDE || !block.any_thread(is_too_flat());
    }

    template <bool = false>
    __device__ static void hide(Scores<float> &scores, float (&)[2], const vea_span (&bands)[2]) {
        hopper::hide(scores, {visible_keys(bands[0]), visible_keys(bands[1])});
    }

    // A lane that sees no key of a row takes no part in it, as its slope is NaN. Bands that are known to
    // start with the tile need no branch.
    template <bool StartsWithTile = false>
    __device__ static void hide(Scores<int> &scores, float (&slope)[2], const vea_span (&bands)[2]) {
        const int own = key_of_bit(0, fresh_thread() % 4), to[] = {bands[0].to - own, bands[1].to - own};
        bool sees[] = {to[0] > 0, to[1] > 0};
        if (StartsWithTile || __any_sync(ALL_LANES, min(bands[0].to, bands[1].to) < TILE_KEYS / 2))
            hide_keys<true, 0, LANE_KEYS / 2>(scores, to);
        hide_keys<true, LANE_KEYS / 2, LANE_KEYS>(scores, to);
        if (!StartsWithTile && __any_sync(ALL_LANES, max(bands[0].from, bands[1].from) > 0)) {
            hide_keys<false, 0, LANE_KEYS>(scores, {bands[0].from - own, bands[1].from - own});
            sees[0] = visible_keys(bands[0]), sees[1] = visible_keys(bands[1]);
        }
        slope[0] = sees[0] ? slope[0] : not_a_number(), slope[1] = sees[1] ? slope[1] : not_a_number();
    }

    __device__ void hide(Scores<Score<S>> &scores, float (&slope)[2]) const {
        hide(scores, slope, {band(0), band(1)});
    }
};

} // namespace vea::hopper
