// Coding a full page, by one thread block.
#pragma once

#include "common/numbers.cuh"
#include "decode/tokens.h"

VEA_TEAM float vea_kv_widen(int32_t type, uint16_t bits) {
    return type == VEA_FLOATS_F16 ? vea::from_f16x2(bits).x : vea::from_bf16x2(bits).x;
}

VEA_TEAM uint16_t vea_kv_narrow(int32_t type, float value) {
    if (type == VEA_FLOATS_BF16)
        return vea::to_bf16x2(value, 0);
    uint16_t bits; // a decoded value may lie just past the largest f16, but an infinity stays one
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return isinf(value) ? bits : vea::to_f16x2(value, 0);
}

namespace vea::decode {

struct Range {
    float step, centre;

    // The step is at least 1/32000 of the largest magnitude, so that the centre fits in 16 bits.
    __device__ static Range of(float low, float high, int bits) {
        if (low > high) // of no values
            low = high = 0;
        if (!isfinite(low) || !isfinite(high))
            return {not_a_number(), 0};
        const float half_low = __fmul_rn(low, 0.5f), half_high = __fmul_rn(high, 0.5f);
        const float even = __fdiv_rn(__fsub_rn(half_high, half_low), 0.5f * ((1 << bits) - 1));
        const float least = fmaxf(__fdiv_rn(fmaxf(-low, high), 32000), 0x1p-120f);
        const float step = __uint_as_float((__float_as_uint(fmaxf(even, least)) + 0xffff) & 0xffff0000);
        return {step, rintf(__fadd_rn(__fdiv_rn(__fadd_rn(half_low, half_high), step), 0.5f))};
    }

    __device__ int code(float value, int bits) const {
        const int half = 1 << (bits - 1);
        return isnan(step) ? 0
                           : min(max(__float2int_rn(__fdiv_rn(value, step)) - int(centre), -half), half - 1);
    }
};

} // namespace vea::decode

// Each thread finds the range of one inner index, and then the threads share the runs.
VEA_TEAM void vea_kv_pack(const vea_kv_source *source, const vea_kv_side *side, char *page) {
    using vea::decode::Range;
    __shared__ float bounds[2][8][256];
    __shared__ Range ranges[256];
    const int channels = side->blocks * VEA_BLOCK, bits = side->bits;
    const int inners = side->by_channel ? channels : VEA_PAGE,
              outers = side->by_channel ? VEA_PAGE : channels;
    const auto read = [&](int inner, int outer, float &value) {
        const int token = side->by_channel ? outer : inner, channel = side->by_channel ? inner : outer;
        const bool counts = channel < side->dim && (token > 0 || !source->starts_sequence);
        value = counts ? vea_kv_value(source, token, channel) : 0;
        return counts;
    };

    if (!side->is_plain) {
        VEA_EACH(i, inners * 8) {
            const int inner = i % inners, eighth = i / inners;
            float low = -vea::minus_infinity(), high = vea::minus_infinity(), value;
#pragma unroll 4
            for (int outer = eighth * outers / 8; outer < (eighth + 1) * outers / 8; outer++)
                if (read(inner, outer, value))
                    low = vea::lower(low, value), high = vea::higher(high, value);
            bounds[0][eighth][inner] = low, bounds[1][eighth][inner] = high;
        }
        __syncthreads();
        VEA_EACH(inner, inners) {
            float low = bounds[0][0][inner], high = bounds[1][0][inner];
            for (int eighth = 1; eighth < 8; eighth++)
                low = vea::lower(low, bounds[0][eighth][inner]),
                high = vea::higher(high, bounds[1][eighth][inner]);
            const Range range = ranges[inner] = Range::of(low, high, bits);
            reinterpret_cast<vea_kv_range *>(page)[inner] = {int16_t(range.centre),
                                                             uint16_t(__float_as_uint(range.step) >> 16)};
        }
        __syncthreads();
    }
    VEA_EACH(i, inners / VEA_RUN * outers) {
        const int first = i / outers * VEA_RUN, outer = i % outers;
        unsigned __int128 run = 0;
#pragma unroll 2
        for (int inner = first; inner < first + VEA_RUN; inner++) {
            float value;
            const int code = !read(inner, outer, value) ? 0
                             : side->is_plain           ? vea_kv_narrow(source->type, value)
                                                        : ranges[inner].code(value, bits);
            run |= static_cast<unsigned __int128>(code & ((1 << bits) - 1)) << vea_kv_bit_in_run(bits, inner);
        }
        for (int word = 0; word < bits / 4; word++)
            reinterpret_cast<uint32_t *>(page + vea_kv_run_at(side, first, outer))[word] = run >> 32 * word;
    }
    VEA_EACH(channel, source->starts_sequence ? side->dim : 0) {
        vea_kv_store(source->type, page + side->first_at, channel, vea_kv_value(source, 0, channel));
    }
}
