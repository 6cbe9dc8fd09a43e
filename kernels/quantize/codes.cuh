// From 128 rows of Q or K to their codes and scales.
#pragma once

#include "quantize/head.cuh"

namespace vea::quantize {

constexpr int F16_TOP_EXPONENT = 14;

__device__ __forceinline__ Scale scale_for(const vea_quantize_job &job, float top) {
    if (job.code_type == 0)
        return Scale::to_int8(top);
    const float power = __uint_as_float((__float_as_uint(top) & 0x7f800000) - (F16_TOP_EXPONENT << 23));
    const float scale = job.keeps_qk ? 1 : power;
    return {isfinite(top) ? scale : not_a_number(),
            isfinite(top) || job.keeps_qk ? __frcp_rn(scale) : not_a_number()};
}

// `value(r, i, again)` is a thread's channel i of its row r. `valid` has a bit for each row that counts.
template <bool IsQ, typename Value>
__device__ __forceinline__ void store_codes(const vea_launch &launch, const vea_quantize_job &job,
                                            const Head &head, int first_row, uint32_t valid, Value value) {
    constexpr int POOLED = IsQ ? 1 : 4; // so many of a thread's rows are surely in one group
    __shared__ uint32_t largest[ROWS];  // by group; magnitudes order as their bits do, with NaN on top
    __shared__ Scale of_groups[ROWS];
    const vea_row_scales &scales = IsQ ? launch.q_scale : launch.k_scale;
    vea_row_scales pools = scales;
    if (IsQ && pools.span == 1)
        pools = {nullptr, 0, STRANDS, STRANDS, 1};
    const int span_bits = __ffs(unhoisted(pools.span)) - 1,
              way = unhoisted(threadIdx.y) >> (__ffs(pools.run) - 1) & (pools.ways - 1);
    const auto group_of = [&](int r) { return (r * STRANDS >> span_bits) * pools.ways + way; };

    if (thread_index() < ROWS)
        largest[thread_index()] = 0;
    __syncthreads();
#pragma unroll
    for (int first = 0; first < THREAD_ROWS; first += POOLED) {
        float magnitude = 0;
#pragma unroll
        for (int r = first; r < first + POOLED; r++) {
            float in_row = fabsf(value(r, 0, false));
#pragma unroll
            for (int i = 1; i < RUN; i++)
                in_row = higher(in_row, fabsf(value(r, i, false)));
            magnitude = valid >> r & 1 ? higher(magnitude, in_row) : magnitude;
        }
        magnitude = across_row(magnitude, higher);
        if (threadIdx.x == 0)
            atomicMax(&largest[group_of(first)], __float_as_uint(magnitude));
    }
    __syncthreads();

    const bool by_row = IsQ && scales.span == 1;
    const auto stored = [&](int row) {
        return const_cast<float *>(
            vea_sequence_scale_at(&scales, &launch.mask, head.flat_head, head.sequence, head.first, row));
    };
    if (const int group = thread_index(); group < (ROWS >> span_bits) * pools.ways) {
        const Scale own = scale_for(
            job, full_scale(__uint_as_float(largest[group]), IsQ ? launch.q_recipe.clip : job.k_clip));
        const int row = first_row + (group / pools.ways << span_bits);
        of_groups[group] = own;
        if (scales.data && !by_row && row < head.extent)
            stored(row)[group % pools.ways] = own.scale;
    }
    __syncthreads();

    const int row = first_row + threadIdx.y, runs = launch.padded_dim / RUN;
    const int rows_left = threadIdx.x < runs ? head.extent - row : 0;
    const int64_t at =
        (int64_t{head.flat_head} * (IsQ ? launch.q_len : launch.kv_len) + head.first + row) * runs +
        threadIdx.x;
    void *codes = IsQ ? job.q_codes : job.k_codes;
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; r++) {
        const bool counts = valid >> r & 1;
        const Scale own = of_groups[group_of(r)];
        float x[RUN];
#pragma unroll
        for (int i = 0; i < RUN; i++)
            x[i] = value(r, i, true);
        if (by_row && scales.data && counts && threadIdx.x == 0)
            *stored(row + r * STRANDS) = own.scale;
        if (r * STRANDS >= rows_left)
            continue;
        if (job.code_type == 0) {
            const float factor = counts ? own.factor : not_a_number();
            static_cast<uint2 *>(codes)[at + r * STRANDS * runs] = {to_i8x4(x, factor),
                                                                    to_i8x4(x + 4, factor)};
            continue;
        }
        const auto word = [&](int i) {
            uint32_t pair; // an infinity must stay one
            if (job.code_type == VEA_FLOATS_BF16)
                return to_bf16x2(x[i], x[i + 1]);
            asm("cvt.rn.f16x2.f32 %0, %2, %1;"
                : "=r"(pair)
                : "f"(__fmul_rn(x[i], own.factor)), "f"(__fmul_rn(x[i + 1], own.factor)));
            return pair;
        };
        static_cast<uint4 *>(codes)[at + r * STRANDS * runs] =
            counts && !isnan(own.factor) ? uint4{word(0), word(2), word(4), word(6)} : uint4{};
    }
}

// Codes rows less their mean. If Changes, they are balanced and rotated too, which takes more registers.
template <bool IsQ, bool Changes, typename Run>
__device__ __forceinline__ void code_rows(const vea_launch &launch, const vea_quantize_job &job,
                                          const Head &head, int first_row, const Run (&runs)[THREAD_ROWS],
                                          uint32_t valid, const Channels &mean, const float *factors) {
    if constexpr (!Changes) {
        store_codes<IsQ>(launch, job, head, first_row, valid, [&](int r, int i, bool again) {
            const float x = again ? runs[r].again(i) : runs[r][i];
            return IsQ ? x : __fsub_rn(x, mean[i]);
        });
    } else {
        const Channels factor(factors, 0, launch.head_dim);
        float x[THREAD_ROWS][RUN];
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; r++) {
#pragma unroll
            for (int i = 0; i < RUN; i++)
                x[r][i] = __fmul_rn(__fsub_rn(runs[r][i], mean[i]), factors ? factor[i] : 1);
        }
        if (launch.q_recipe.rotate) {
#pragma unroll
            for (int r = 0; r < THREAD_ROWS; r++)
                turn_run<Run::PACKED>(x[r], launch.head_dim, first_channel());
#pragma unroll 1
            for (int lanes = 1; 2 * lanes * RUN <= launch.head_dim; lanes *= 2) {
#pragma unroll
                for (int r = 0; r < THREAD_ROWS; r++)
                    turn_across_lanes(x[r], lanes, launch.head_dim, first_channel());
            }
        }
        store_codes<IsQ>(launch, job, head, first_row, valid, [&](int r, int i, bool) { return x[r][i]; });
    }
}

// A tile of K, from wherever it lies.
template <typename Run>
__device__ __forceinline__ void code_keys(const vea_launch &launch, const vea_quantize_job &job,
                                          const Head &head, int first_key, bool sound, const float *means,
                                          const float *factors) {
    Run runs[THREAD_ROWS];
    const uint32_t valid = head.fetch_strand(runs, first_key);
    code_rows<false, true>(launch, job, head, first_key, runs, sound ? valid : 0,
                           Channels(means, threadIdx.x), launch.q_recipe.factors ? factors : nullptr);
}

} // namespace vea::quantize
