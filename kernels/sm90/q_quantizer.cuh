// A consumer's own quantizer: from its block's rows of 16-bit Q to INT8 in shared memory, with the bits of
// kernels/quantize. A quad takes two rows, and a lane every fourth run of channels.
#pragma once

#include "common/integers.cuh"
#include "sm90/shared.cuh"

namespace vea::hopper {

template <typename S> struct QQuantizer {
    static constexpr int RUNS = S::DIM / (4 * RUN);
    using Subtiles = Subtile<BLOCK_ROWS, S::WIDTH>[S::SUBTILES];

    uint4 runs[2][RUNS];

    __device__ explicit QQuantizer(Subtiles *landed) {
        const uint32_t thread = fresh_thread();
        auto *boxes = reinterpret_cast<Subtile<BLOCK_ROWS, 128> *>(landed);
#pragma unroll
        for (int s = 0; s < 2; s++) {
#pragma unroll
            for (int run = 0; run < RUNS; run++)
                runs[s][run] = *reinterpret_cast<const uint4 *>(
                    boxes[run / 2].at(first_row_of(thread) + 8 * s, run % 2 * 64 + thread % 4 * 16));
        }
    }

    __device__ static float across_quad(float largest) {
        largest = higher(largest, __shfl_xor_sync(ALL_LANES, largest, 1));
        return higher(largest, __shfl_xor_sync(ALL_LANES, largest, 2));
    }

    __device__ static void store(Subtiles &subtiles, uint32_t thread, int s, int run, const float (&x)[RUN],
                                 float factor) {
        uint8_t *place = subtiles[4 * RUN * run / S::WIDTH].at(first_row_of(thread) + 8 * s,
                                                               4 * RUN * run % S::WIDTH + thread % 4 * RUN);
        *reinterpret_cast<uint2 *>(place) = {to_i8x4<false>(x, factor), to_i8x4<false>(x + 4, factor)};
    }

    // The four lanes of a quad share the divisions: each finds one of its two scales and two factors.
    template <bool Bf16>
    __device__ void code_plainly(Subtiles &subtiles, int rows, const vea_launch &launch,
                                 const hopper_plan &plan, float2 &scales) const {
        const uint32_t thread = fresh_thread();
        const vea_q_recipe &recipe = launch.q_recipe;
        const int pooled = plan.pooled_rows;
        float largest[2];
#pragma unroll
        for (int s = 0; s < 2; s++) {
            uint4 all = runs[s][0];
#pragma unroll
            for (int run = 1; run < RUNS; run++)
                all = larger_halves<Bf16>(all, runs[s][run]);
            const bool counts = pooled == 1 || first_row_of(thread) + 8 * s < rows;
            largest[s] = across_quad(counts ? largest_magnitude<Bf16>(all) : 0);
        }
        const float own = pooled > 1 ? higher(largest[0], largest[1]) : thread % 2 ? largest[1] : largest[0];
        const float in_warp = largest_in_warp(own);
        const float top = full_scale(higher(own, pooled > 2 ? in_warp : 0), recipe.clip);
        const float quotient =
            isfinite(top) ? __fdiv_rn(thread & 2 ? 127 : top, thread & 2 ? top : 127) : not_a_number();
        if (thread % 4 < 2)
            (&scales.x)[thread % 2] = quotient;
#pragma unroll
        for (int s = 0; s < 2; s++) {
            const float factor = __shfl_sync(ALL_LANES, quotient, 2 + s, 4);
#pragma unroll
            for (int run = 0; run < RUNS; run++) {
                float x[RUN];
                widen<Bf16>(runs[s][run], x);
                store(subtiles, thread, s, run, x, factor);
            }
        }
    }

    // Balanced or rotated, with a scale for each row.
    __device__ void code_changed(Subtiles &subtiles, const float *factors, const vea_launch &launch,
                                 float2 &scales) {
        const uint32_t thread = fresh_thread();
#pragma unroll 1
        for (int s = 0; s < 2; s++) {
            float x[RUNS][RUN], largest = 0;
#pragma unroll
            for (int run = 0; run < RUNS; run++) {
                if (launch.wide_q.type == VEA_FLOATS_BF16)
                    widen<true>(runs[0][run], x[run]);
                else
                    widen<false>(runs[0][run], x[run]);
                runs[0][run] = runs[1][run];
            }
            change_row(x, factors, thread % 4, launch.head_dim, launch.q_recipe.rotate);
#pragma unroll
            for (int i = 0; i < RUNS * RUN; i++)
                largest = higher(largest, fabsf(x[i / RUN][i % RUN]));
            const Scale own = Scale::to_int8(full_scale(across_quad(largest), launch.q_recipe.clip));
            if (thread % 4 == 0)
                (&scales.x)[s] = own.scale;
#pragma unroll
            for (int run = 0; run < RUNS; run++)
                store(subtiles, thread, s, run, x[run], own.factor);
        }
    }

    // Stores the scales of the lane's two rows too. The caller makes both visible to the others.
    __device__ void code(Subtiles &subtiles, const Place<S::CONSUMERS> &place, int rows,
                         const vea_launch &launch, const hopper_plan &plan, float2 &scales) {
        if (const float *factors = launch.q_recipe.factors)
            code_changed(subtiles,
                         factors + int64_t{place.sequence.index * launch.kv_heads + place.kv_head} * S::DIM,
                         launch, scales);
        else if (launch.wide_q.type == VEA_FLOATS_BF16)
            code_plainly<true>(subtiles, rows, launch, plan, scales);
        else
            code_plainly<false>(subtiles, rows, launch, plan, scales);
    }
};

} // namespace vea::hopper
