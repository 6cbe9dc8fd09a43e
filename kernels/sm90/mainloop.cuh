// Takes a block through its tiles: QK, the softmax and PV in turn. The overlap comes from the other
// consumers, which keep the tensor cores busy while this one does its softmax.
#pragma once

#include "sm90/bias_stream.cuh"
#include "sm90/edge.cuh"
#include "sm90/fast_cap.cuh"
#include "sm90/pv.cuh"
#include "sm90/qk.cuh"

namespace vea::hopper {

// With long rows of Q the consumers go one at a time, in a ring. Left alone they fall into step, and then the
// tensor cores idle while all of them crowd the ALUs.
template <typename S> struct Turn {
    int consumer;

    __device__ void take() const {
        if (S::TAKES_TURNS)
            sync_threads(1 + consumer, 256);
    }

    __device__ void pass() const {
        if (S::TAKES_TURNS)
            asm volatile("bar.arrive %0, 256;" ::"r"(consumer == S::CONSUMERS - 1 ? 1 : 2 + consumer)
                         : "memory");
    }
};

// The softmax: from scores to P.
template <bool Masked, int Keys = LANE_KEYS, typename S>
__device__ void weigh(Block<S> &block, Scores<Score<S>> &scores, const float (&slope)[2],
                      const uint32_t (&visible)[2], Codes &p) {
    if constexpr (S::WIDE) {
        if (Masked)
            hide(scores, visible);
        // A slope of 0 would make NaN of a hidden key.
        weigh_floats<Keys>(scores, {higher(slope[0], 0x1p-149f), higher(slope[1], 0x1p-149f)}, block.rows, p);
    } else {
        weigh_integers<Masked, Keys>(scores, slope, visible, block.rows, p);
    }
}

// What follows QK. `weigh_scores(p)` is the softmax.
template <typename S, typename Weigh>
__device__ __forceinline__ void weigh_and_add(Block<S> &block, Scores<Score<S>> &scores, int slot,
                                              bool in_turns, Weigh weigh_scores) {
    const Turn<S> turn{block.consumer};
    Codes p;
    if (in_turns && !S::TURNS_AT_PV)
        turn.take();
    pin(scores);
    block.stamp(slot, SOFTMAX_STAMP);
    weigh_scores(p);
    pin(p);
    if (in_turns)
        S::TURNS_AT_PV ? turn.take() : turn.pass();
    add_values<true>(block, p, slot, [&] {
        if (in_turns && S::TURNS_AT_PV)
            turn.pass();
    });
}

// The same in the usual tile, whose keys are all visible and have no bias. It may have a FastCap.
template <typename S, typename... Cap>
__device__ __forceinline__ void add_scores(Block<S> &block, Scores<Score<S>> &scores, const float (&slope)[2],
                                           int slot, const Cap &...cap) {
    weigh_and_add(block, scores, slot, true, [&](Codes &p) {
        if constexpr (sizeof...(cap))
            (cap.template weigh<false>(scores, slope, {}, block.rows, p), ...);
        else
            weigh<false>(block, scores, slope, {}, p);
    });
}

// A run of such tiles, up to the step `end`. A lone one may be cut by the band. The loop starts after QK,
// since a branch for that within it costs 2%.
template <typename S>
__device__ __forceinline__ void add_run(Block<S> &block, Cursor<S::STAGES> &at, int &step, int end,
                                        bool is_cut) {
    Scores<Score<S>> scores;
    float slope[2];
    block.shared.stage_ring.wait_full(at);
    find_scores(block, scores, slope, at.slot, [] {});
    if (is_cut)
        Edge<S>{block, at.slot}.hide(scores, slope);
    for (;;) {
        add_scores(block, scores, slope, at.slot);
        at.advance();
        if (++step == end)
            return;
        block.shared.stage_ring.wait_full(at);
        find_scores(block, scores, slope, at.slot, [] {});
    }
}

template <typename S>
__device__ __forceinline__ void add_capped_run(Block<S> &block, Cursor<S::STAGES> &at, int &step, int end) {
    for (const FastCap cap(block); step < end; step++, at.advance()) {
        Scores<Score<S>> scores;
        float slope[2];
        block.shared.stage_ring.wait_full(at);
        find_scores(block, scores, slope, at.slot, [] {});
        add_scores(block, scores, slope, at.slot, cap);
    }
}

// The narrowest head has the registers to start a tile's QK before it adds the last tile's PV.
template <typename S>
__device__ void add_run_ahead(Block<S> &block, Cursor<S::STAGES> &at, int &step, int end, bool is_cut) {
    Scores<Score<S>> scores;
    Codes p;
    float slope[2], pv[PIECE / 2 + 4];
    const auto find_weights = [&] {
        block.stamp(at.slot, SOFTMAX_STAMP);
        weigh<false>(block, scores, slope, {}, p);
        pin(p);
    };
    block.shared.stage_ring.wait_full(at);
    find_scores(block, scores, slope, at.slot, [] {});
    for (; step < end - 1; step++) {
        find_weights();
        const int slot = at.slot;
        const float2 kept = kept_shares(block, slot);
        block.stamp(slot, PV_STAMP);
        at.advance();
        block.shared.stage_ring.wait_full(at);
        wgmma_begin();
        start_piece(block, pv, p, slot, 0);
        find_scores(block, scores, slope, at.slot, [&] {
            wgmma_wait<1>(pv);
            add_piece(block, pv, kept, slot, 0);
            block.release(slot);
        });
    }
    if (is_cut)
        Edge<S>{block, at.slot}.hide(scores, slope);
    find_weights();
    add_values<true>(block, p, at.slot, [] {});
    step++, at.advance();
}

// A tile whose bias is streamed.
template <typename S>
__device__ __forceinline__ void add_streamed_tile(Block<S> &block, int slot, uint32_t kinds) {
    const BiasStream<S> bias{block};
    const int &tile = block.shared.steps[slot].tile;
    const uint32_t notes = kinds >> Step::notes_bit(block.consumer);
    typename BiasStream<S>::Half words;
    Scores<Score<S>> scores;
    float slope[2];
    uint32_t visible[2] = {~0u, ~0u};
    if (notes & Step::HIDES)
        find_visible_keys(block, visible, tile);
    bias.before_scores(tile, notes & Step::LAST_STREAMED, words);
    find_scores(block, scores, slope, slot, [] {});
    bias.after_scores(scores, slope, words);
    if (notes & Step::NEXT_STREAMS && block.plan.bias.box_bytes)
        bias.fetch((tile + 1) * TILE_KEYS, true);
    if (notes & Step::HIDES) {
#pragma unroll
        for (int i = 0; i < 2 * LANE_KEYS; i++)
            hide_in_place(scores[place_of(i / LANE_KEYS, i % LANE_KEYS)],
                          visible[i / LANE_KEYS] & 1u << i % LANE_KEYS);
    }
    weigh_and_add(block, scores, slot, kinds & Step::IN_TURNS, [&](Codes &p) {
        weigh_floats(reinterpret_cast<Scores<float> &>(scores), {1, 1}, block.rows, p);
    });
}

// A tile that may be skipped, masked, capped or biased, as the loader says.
template <typename S>
__device__ __forceinline__ void add_any_tile(Block<S> &block, Cursor<S::STAGES> at, uint32_t kinds) {
    const Turn<S> turn{block.consumer};
    const int kind = Step::kind(kinds, block.consumer);
    const bool in_turns = kinds & Step::IN_TURNS;
    if (kind == VEA_SKIPPED_TILE) {
        if (S::K_SLOTS == 1)
            block.shared.k_free.arrive();
        if (in_turns) {
            turn.take();
            turn.pass();
        }
        block.shared.stage_ring.empty[at.slot].arrive();
        return;
    }

    const bool transforms = kind == VEA_BIASED_TILE || transforms_all(block.launch, block.plan);
    Scores<Score<S>> scores;
    Codes p;
    float slope[2];
    uint32_t visible[2] = {~0u, ~0u};
    if (kind != VEA_FULL_TILE || block.launch.key_offset)
        find_visible_keys(block, visible, block.shared.steps[at.slot].tile);
    if (kind == VEA_BIASED_TILE)
        prefetch_bias(block, block.shared.steps[at.slot].tile);
    find_scores(block, scores, slope, at.slot, [] {});
    if constexpr (S::CAPTURES)
        record_scores(block, scores, visible, at.slot);
    const auto in_turn = [&](auto &values, auto work) {
        if (in_turns)
            turn.take();
        pin(values);
        block.stamp(at.slot, SOFTMAX_STAMP);
        work();
        pin(p);
        if (in_turns)
            turn.pass();
    };
    if (block.launch.fast_cap && kind != VEA_BIASED_TILE) {
        park_totals<true>(block);
        const FastCap cap(block);
        in_turn(scores, [&] { cap.weigh<true>(scores, slope, visible, block.rows, p); });
        park_totals<false>(block);
    } else if (transforms) {
        Scores<float> x;
        park_totals<true>(block);
#pragma unroll
        for (int i = 0; i < 2 * LANE_KEYS; i++)
            x[i] = __fmul_rn(static_cast<float>(scores[i]), slope[i / 2 % 2]);
        transform(block, x, visible, kind == VEA_BIASED_TILE, at.slot);
        if (kind != VEA_FULL_TILE)
            hide(x, visible);
        in_turn(x, [&] { weigh_floats(x, {1, 1}, block.rows, p); });
        park_totals<false>(block);
    } else if (kind == VEA_FULL_TILE) {
        in_turn(scores, [&] { weigh<false>(block, scores, slope, visible, p); });
    } else {
        in_turn(scores, [&] { weigh<true>(block, scores, slope, visible, p); });
    }
    add_values<false>(block, p, at.slot, [] {});
}

// Whether a tile outside the block's run can be a run of its own.
template <typename S>
__device__ __forceinline__ bool is_edge(const Block<S> &block, uint32_t slot, uint32_t kinds) {
    return !S::CAPTURES && !S::LOGITS && Step::kind(kinds, block.consumer) == VEA_PARTIAL_TILE &&
           !block.launch.tile_map.kinds && !transforms_all(block.launch, block.plan) &&
           Edge<S>{block, slot}.can_hide();
}

// The block's run of full tiles gets a loop of its own, which need not look at each tile's kind.
template <typename S> __device__ __forceinline__ void add_tiles(Block<S> &block, Cursor<S::STAGES> &at) {
    const auto &all = block.job().place;
    const bool caps_runs = S::LOGITS && block.launch.fast_cap;
    const bool has_run = !S::CAPTURES && (caps_runs || !transforms_all(block.launch, block.plan)) &&
                         block.place().full.from < block.place().full.to;
    const int run_from = uniform(has_run ? block.place().full.from - all.tiles.from : -1);
    for (int step = 0; step < uniform(all.steps);) {
        const bool is_alone = step != run_from;
        if (is_alone) {
            block.shared.stage_ring.wait_full(at);
            const uint32_t kinds = uniform(block.shared.steps[at.slot].kinds);
            if (!is_edge(block, at.slot, kinds)) {
                if (S::LOGITS && kinds >> Step::notes_bit(block.consumer) & Step::STREAMS)
                    add_streamed_tile(block, at.slot, kinds);
                else
                    add_any_tile(block, at, kinds);
                step++, at.advance();
                continue;
            }
        }
        const int end = is_alone ? step + 1 : uniform(block.place().full.to - all.tiles.from);
        if (caps_runs)
            add_capped_run(block, at, step, end);
        else if constexpr (S::RUNS_AHEAD)
            add_run_ahead(block, at, step, end, is_alone);
        else
            add_run(block, at, step, end, is_alone);
    }
}

} // namespace vea::hopper
