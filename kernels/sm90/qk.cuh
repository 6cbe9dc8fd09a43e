// A tile's first stage: the scores Q K^T, and the slopes that turn them into P's codes.
#pragma once

#include "sm90/block.cuh"

namespace vea::hopper {

template <Input In, typename S>
__device__ void start_scores(const Block<S> &block, Scores<Score<S>> &scores, int slot) {
    // Or the compiler keeps the many descriptors of a wide Q for the whole kernel.
    const int own = S::ROW_BYTES == 512    ? uniform(unhoisted(block.consumer))
                    : S::WIDE && S::LOGITS ? unhoisted(block.consumer)
                                           : block.consumer;
    const auto over = [&](auto bytes) {
        wgmma_begin();
#pragma unroll
        for (int byte = 0; byte < decltype(bytes)::value; byte += 32) {
            const int subtile = byte / S::WIDTH, within = byte % S::WIDTH;
            wgmma<In>(scores, block.shared.q[own][block.q_slot][subtile].operand(0, within),
                      block.shared.k[S::K_SLOTS > 1 ? slot : 0][subtile].operand(0, within), byte == 0);
        }
        wgmma_commit();
    };
    // Heads of size 160 and 192 are common, and their last 64 channels are padding.
    if (S::ROW_BYTES == 512 && block.launch.head_dim <= 192)
        over(std::integral_constant<int, 3 * S::ROW_BYTES / 4>{});
    else
        over(std::integral_constant<int, S::ROW_BYTES>{});
}

// `meanwhile` runs while the tensor cores do.
template <typename Work, typename S>
__device__ void find_scores(const Block<S> &block, Scores<Score<S>> &scores, float (&slope)[2], int slot,
                            Work meanwhile) {
    block.stamp(slot, QK_STAMP);
    const auto multiply = [&](auto input) {
        start_scores<decltype(input)::value>(block, scores, slot);
        meanwhile();
        const uint32_t thread = fresh_thread();
        const float k_scale = block.shared.steps[slot].k_scale[S::WIDE ? 0 : thread % 4];
        const float2 of_rows = block.job().q_scale[block.consumer][thread % 128 / 4];
        slope[0] = __fmul_rn(of_rows.x, k_scale);
        slope[1] = __fmul_rn(of_rows.y, k_scale);
        wgmma_wait(scores);
    };
    if constexpr (!S::WIDE)
        multiply(std::integral_constant<Input, Input::INT8>{});
    else if (block.launch.wide_k.type == VEA_FLOATS_BF16)
        multiply(std::integral_constant<Input, Input::BF16>{});
    else
        multiply(std::integral_constant<Input, Input::F16>{});
    if constexpr (S::K_SLOTS == 1)
        block.shared.k_free.arrive();
}

} // namespace vea::hopper
