// From a row's totals to `out` and `lse`: the same for every variant.
#pragma once

#include "common/numbers.cuh"
#include "contract.h"

namespace vea {

struct Epilogue {
    const vea_launch &launch;
    int batch, head;

    static constexpr float NO_MEAN = -0.0f; // adding it changes nothing, not even a zero's sign

    // What the epilogue needs of two neighbouring channels.
    struct Channels {
        float2 scale, mean;
    };

    __device__ Channels channels(int channel) const {
        const int64_t first = (int64_t{batch} * launch.kv_heads + vea_kv_head(&launch, head)) * launch.v_dim;
        const auto read = [&](const float *values) {
            return float2{__ldg(values + first + min(channel, launch.v_dim - 1)),
                          __ldg(values + first + min(channel + 1, launch.v_dim - 1))};
        };
        return {read(launch.v_scale), launch.v_mean ? read(launch.v_mean) : float2{NO_MEAN, NO_MEAN}};
    }

    static __device__ uint32_t finish(const Channels &channels, float a, float b, float reciprocal,
                                      bool has_visible_key) {
        a = __fadd_rn(__fmul_rn(__fmul_rn(a, reciprocal), channels.scale.x), channels.mean.x);
        b = __fadd_rn(__fmul_rn(__fmul_rn(b, reciprocal), channels.scale.y), channels.mean.y);
        return has_visible_key ? to_bf16x2(a, b) : 0;
    }

    __device__ uint16_t *out_row(int row) const {
        return launch.out + batch * launch.out_stride[0] + head * launch.out_stride[1] +
               row * launch.out_stride[2];
    }

    // May every row of the output be written in pieces of so many elements?
    __device__ bool aligned(int elements) const {
        const int64_t bits = launch.out_stride[0] | launch.out_stride[1] | launch.out_stride[2] |
                             launch.v_dim | reinterpret_cast<int64_t>(launch.out) / 2;
        return (bits & (elements - 1)) == 0;
    }

    // Stores pairs of channels that lie 8 apart, from an even channel.
    template <int Count>
    __device__ void store_pairs(int row, int channel, const uint32_t (&pairs)[Count]) const {
        uint16_t *target = out_row(row) + channel;
        const int room = row < launch.q_len ? launch.v_dim - channel : 0;
        if (aligned(2)) {
#pragma unroll
            for (int n = 0; n < Count; n++)
                if (8 * n < room)
                    *reinterpret_cast<uint32_t *>(target + 8 * n) = pairs[n];
            return;
        }
#pragma unroll
        for (int i = 0; i < 2 * Count; i++)
            if (i / 2 * 8 + i % 2 < room)
                target[i / 2 * 8 + i % 2] = static_cast<uint16_t>(pairs[i / 2] >> i % 2 * 16);
    }

    // A NaN in K or V marks v_scale alone, so any of the head's v_scale comes in to pass that on.
    __device__ void store_lse(int row, float total, float m, float v_scale, bool has_visible_key) const {
        if (!launch.lse || row >= launch.q_len)
            return;
        const int64_t at = (int64_t{batch} * launch.heads + head) * launch.q_len + row;
        const float lse = __fmaf_rn(__fadd_rn(log2f(total), m), 0.693147180559945f, __fmul_rn(v_scale, 0));
        launch.lse[at] = has_visible_key ? __fadd_rn(lse, launch.lse_offset ? launch.lse_offset[at] : 0)
                                         : minus_infinity();
    }
};

} // namespace vea
