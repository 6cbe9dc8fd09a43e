// PV: FP16 partial sums for a tile, added into FP32 totals.
#pragma once

#include "common/epilogue.cuh"
#include "common/recorder.cuh"
#include "mma_sync/block.cuh"

namespace vea::mma_sync {

// 16 rows by 64 keys of P, times 8 channels of V, on the FP8 instruction. A word of the result is one row.
struct Fp8Product {
    struct P {
        uint4 steps[2];
    };
    using V = uint4;

    static __device__ P load_p(const uint4 (&p)[2]) {
        return {{p[0], p[1]}};
    }

    static __device__ V load_v(uint4 v) {
        return v;
    }

    static __device__ uint2 step(uint2 c, const uint4 &a, uint32_t b0, uint32_t b1) {
        asm("mma.sync.aligned.m16n8k32.row.col.f16.e4m3.e4m3.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, "
            "%1};"
            : "+r"(c.x), "+r"(c.y)
            : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
        return c;
    }

    static __device__ uint2 multiply(const P &p, const V &v) {
        return step(step({0, 0}, p.steps[0], v.x, v.y), p.steps[1], v.z, v.w);
    }
};

// The same bits on Hopper, which has no FP8 mma.sync and widens both operands anew for each instruction.
// Here each operand is widened once.
struct WidenedProduct {
    struct Halves {
        uint4 low, high; // of each word, bytes 0 and 1, and bytes 2 and 3
    };
    struct P {
        Halves steps[2];
    };
    using V = Halves;

    static __device__ void widen(uint32_t bytes, uint32_t &low, uint32_t &high) {
        asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b; }"
            : "=r"(low), "=r"(high)
            : "r"(bytes));
    }

    static __device__ Halves load_v(uint4 bytes) {
        Halves wide;
        widen(bytes.x, wide.low.x, wide.high.x);
        widen(bytes.y, wide.low.y, wide.high.y);
        widen(bytes.z, wide.low.z, wide.high.z);
        widen(bytes.w, wide.low.w, wide.high.w);
        return wide;
    }

    static __device__ P load_p(const uint4 (&p)[2]) {
        return {{load_v(p[0]), load_v(p[1])}};
    }

    static __device__ uint2 step(uint2 c, const uint4 &a, uint32_t b0, uint32_t b1) {
        asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, "
            "%1};"
            : "+r"(c.x), "+r"(c.y)
            : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
        return c;
    }

    static __device__ uint32_t add(uint32_t a, uint32_t b) {
        asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
        return a;
    }

    static __device__ uint2 multiply(const P &p, const V &v) {
        const uint2 first =
            step(step({0, 0}, p.steps[0].low, v.low.x, v.low.y), p.steps[0].high, v.high.x, v.high.y);
        const uint2 second =
            step(step({0, 0}, p.steps[1].low, v.low.z, v.low.w), p.steps[1].high, v.high.z, v.high.w);
        return {add(second.x, first.x), add(second.y, first.y)};
    }
};

// Holds `ro` for so many M-tiles and channels.
template <int MTiles, int Channels, typename Product> struct Totals {
    const Block &block;
    int first_row, first_channel;
    float2 ro[MTiles][Channels / 8][2] = {};

    __device__ int row(int m_tile, int s) const {
        return first_row + m_tile * M_TILE_ROWS + 8 * s + lane_row();
    }

    template <Build B>
    __device__ void add_row(float2 &total, float rescale, uint32_t pv, const Recorder<B> &record,
                            int64_t place, int n) const {
        const vea_launch &launch = block.launch;
        const float2 part = from_f16x2(pv);
        const int channel = first_channel + 8 * n + lane_column();
        total = {__fmaf_rn(total.x, rescale, part.x), __fmaf_rn(total.y, rescale, part.y)};
        record.two(static_cast<uint16_t *>(launch.capture.pv), place, launch.head_dim, channel,
                   static_cast<uint16_t>(pv), static_cast<uint16_t>(pv >> 16));
        record.two(launch.capture.ro, place, launch.head_dim, channel, total.x, total.y);
    }

    template <int Dim, Build B>
    __device__ void add_tile(const Weights (&weights)[MTiles], const VTile<Dim> &v, const Recorder<B> &record,
                             int tile) {
        typename Product::P p[MTiles];
#pragma unroll
        for (int m_tile = 0; m_tile < MTiles; m_tile++)
            p[m_tile] = Product::load_p(weights[m_tile].p);
#pragma unroll
        for (int n = 0; n < Channels / 8; n++) {
            const typename Product::V values = Product::load_v(v.fragments(first_channel + 8 * n, 0));
#pragma unroll
            for (int m_tile = 0; m_tile < MTiles; m_tile++) {
                const uint2 pv = Product::multiply(p[m_tile], values);
                add_row(ro[m_tile][n][0], weights[m_tile].rescale.x, pv.x, record,
                        record.place(tile, row(m_tile, 0)), n);
                add_row(ro[m_tile][n][1], weights[m_tile].rescale.y, pv.y, record,
                        record.place(tile, row(m_tile, 1)), n);
            }
        }
    }

    __device__ void store(const float2 (&reciprocals)[MTiles]) const {
        constexpr int GROUPS = 4; // of 8 channels, at a time; more would spill
        const Epilogue epilogue{block.launch, block.batch, block.head};
#pragma unroll
        for (int first = 0; first < Channels / 8; first += GROUPS) {
            const int channel = first_channel + 8 * first + lane_column();
            Epilogue::Channels channels[GROUPS];
#pragma unroll
            for (int n = 0; n < GROUPS; n++)
                channels[n] = epilogue.channels(channel + 8 * n);
#pragma unroll
            for (int i = 0; i < 2 * MTiles; i++) {
                const int m_tile = i / 2, s = i % 2;
                const bool has_visible_key = block.visible_keys(row(m_tile, s)) > 0;
                const float reciprocal = s ? reciprocals[m_tile].y : reciprocals[m_tile].x;
                uint32_t pairs[GROUPS];
#pragma unroll
                for (int n = 0; n < GROUPS; n++)
                    pairs[n] = Epilogue::finish(channels[n], ro[m_tile][first + n][s].x,
                                                ro[m_tile][first + n][s].y, reciprocal, has_visible_key);
                epilogue.store_pairs(row(m_tile, s), channel, pairs);
            }
        }
    }
};

} // namespace vea::mma_sync
