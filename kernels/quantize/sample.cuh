// What a sample of a head's rows comes to. A thread takes two channels, and each lane places one row.
#pragma once

#include "guard/screen.cuh"
#include "quantize/summary.cuh"

namespace vea::quantize {

constexpr int SAMPLES = VEA_MEAN_SAMPLES;
static_assert(SAMPLES == 32, "a lane places each row of the sample");

// Of the rows that count. The range leaves out NaN. V's sum is of magnitudes.
struct Sample {
    float2 first{}, sum{}, low{}, high{};
    uint32_t twins = 0; // of the lane's own row of V, as the screen finds them

    // `pair(row)` gives both channels in 16 bits, and is asked for AtOnce rows at a time. `counted` has a bit
    // for each row. One that does not count repeats the first, which does.
    template <bool Bf16, int AtOnce, typename Pair>
    __device__ static Sample of_pairs(Pair pair, uint32_t counted, bool sums, bool is_v) {
        using Run = PackedRun<Bf16>;
        const uint32_t summed_bits = is_v ? 0x7fff7fff : ~0u;
        Sample sample{Run::widen(pair(0))};
        uint32_t low = Run::infinite(false).words[0], high = Run::infinite(true).words[0];
#pragma unroll 1
        for (int row = 0; row < SAMPLES; row += AtOnce) {
            uint32_t pairs[AtOnce];
#pragma unroll
            for (int i = 0; i < AtOnce; i++)
                pairs[i] = pair(row + i);
#pragma unroll
            for (const uint32_t own : pairs) {
                if (Bf16)
                    asm("min.bf16x2 %0, %0, %2; max.bf16x2 %1, %1, %2;" : "+r"(low), "+r"(high) : "r"(own));
                else
                    asm("min.f16x2 %0, %0, %2; max.f16x2 %1, %1, %2;" : "+r"(low), "+r"(high) : "r"(own));
            }
#pragma unroll
            for (int i = 0; i < AtOnce && sums; i++)
                if (const float2 own = Run::widen(pairs[i] & summed_bits); counted >> row >> i & 1)
                    sample.sum = {__fadd_rn(sample.sum.x, own.x), __fadd_rn(sample.sum.y, own.y)};
        }
        sample.low = Run::widen(low), sample.high = Run::widen(high);
        return sample;
    }

    // For the guard.
    __device__ float2 sizes(Operand operand, bool is_centred) const {
        return {channel_size(operand, low.x, high.x, sum.x, is_centred),
                channel_size(operand, low.y, high.y, sum.y, is_centred)};
    }

    // Of channel i, with `one_pass`. `rows` are those in the sum.
    __device__ float k_mean(int i, int rows) const {
        return rows ? __fdiv_rn(i ? sum.y : sum.x, rows) : 0;
    }

    __device__ float v_scale(int i) const {
        return scale_that_keeps(i ? first.y : first.x, 1);
    }
};

} // namespace vea::quantize
