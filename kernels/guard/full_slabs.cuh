// How the last resort brings the caller's Q, K and V into shared memory: in slabs of 64 channels of 16-bit
// numbers. An f32 becomes three bf16 parts, which add up to it exactly.
#pragma once

#include "common/barrier.cuh"
#include "common/source.cuh"
#include "guard/full_shape.h"
#include "sm90/wgmma.cuh"
#include "tile_map.h"

namespace vea::full {

constexpr int THREADS = VEA_FULL_THREADS, BLOCK_ROWS = VEA_GUARD_ROWS, TILE_KEYS = VEA_MAP_KEYS;
constexpr int SLAB_CHANNELS = 64, SLABS = 3;

template <int Type> constexpr int PARTS = Type == VEA_FLOATS_F32 ? 3 : 1;

// A tile of V; or a tile of K, and after it the block's Q.
struct Slab : hopper::Subtile<TILE_KEYS + BLOCK_ROWS, 2 * SLAB_CHANNELS> {
    __device__ uint16_t *at(int row, int channel) {
        return reinterpret_cast<uint16_t *>(Subtile::at(row, 2 * channel));
    }
};

// The first part is cut off, so that it cannot overflow.
__device__ __forceinline__ void split(float a, float b, uint32_t (&parts)[3]) {
    parts[0] = __byte_perm(__float_as_uint(a), __float_as_uint(b), 0x7632);
#pragma unroll
    for (int part = 1; part < 3; part++) {
        const float2 taken = from_bf16x2(parts[part - 1]);
        a = __fsub_rn(a, taken.x), b = __fsub_rn(b, taken.y);
        parts[part] = to_bf16x2(a, b);
    }
}

// A row that does not exist becomes zeros.
struct alignas(16) RowOffset {
    int64_t offset;
    bool exists;
};

// Q, K or V, from some head and row on.
template <int Type> struct Source {
    static constexpr int BYTES = Type == VEA_FLOATS_F32 ? 4 : 2;

    const vea_floats &floats;
    const int64_t offset;
    const int channels;
    const bool has_runs; // of 16 aligned bytes

    __device__ Source(const vea_floats &floats, int batch, int head, int row, int channels,
                      bool spans_heads = false)
        : floats(floats), offset(row_offset(floats, batch, head, row)), channels(channels),
          has_runs(floats.type == Type && floats.stride[3] == 1 &&
                   (reinterpret_cast<uint64_t>(floats.data) |
                    (offset | floats.stride[2] | (spans_heads ? floats.stride[1] : 0) | channels) * BYTES) %
                           16 ==
                       0) {}

    // These fill `Rows` rows of the slabs from `slab_row` on. `place(row)` says where each one comes from.

    template <int Rows, typename Place>
    __device__ void copy_halves(Slab &slab, int slab_row, Place place, int first_channel) const {
        const int channel = threadIdx.x % 8 * 8, own = threadIdx.x / 8;
        const uint16_t *from =
            static_cast<const uint16_t *>(floats.data) + offset + (first_channel + channel);
        const uint32_t to = shared_address(slab.at(slab_row + own, channel));
#pragma unroll
        for (int i = 0; i < Rows; i += THREADS / 8) {
            const RowOffset row = place(own, i);
            asm volatile(
                "{ .reg .pred absent; setp.eq.s32 absent, %2, 0;\n"
                "cp.async.cg.shared.global [%0], [%1], 16, absent; }" ::"r"(to + i * 2 * SLAB_CHANNELS),
                "l"(from + row.offset), "r"(int{row.exists && first_channel + channel < channels})
                : "memory");
        }
    }

    template <int Rows, typename Place>
    __device__ void split_floats(Slab *slabs, int slab_row, Place place, int first_channel) const {
        constexpr int STEP = THREADS / 16;
        const int channel = threadIdx.x % 16 * 4, own = threadIdx.x / 16;
        const float *from = static_cast<const float *>(floats.data) + offset + (first_channel + channel);
        float4 runs[Rows / STEP];
#pragma unroll
        for (int i = 0; i < Rows / STEP; i++) {
            const RowOffset row = place(own, i * STEP);
            runs[i] = row.exists && first_channel + channel < channels
                          ? __ldcg(reinterpret_cast<const float4 *>(from + row.offset))
                          : float4{};
        }
#pragma unroll
        for (int i = 0; i < Rows / STEP; i++) {
            uint32_t low[3], high[3];
            split(runs[i].x, runs[i].y, low), split(runs[i].z, runs[i].w, high);
#pragma unroll
            for (int part = 0; part < 3; part++)
                *reinterpret_cast<uint2 *>(slabs[part].at(slab_row + own, channel) +
                                           i * STEP * SLAB_CHANNELS) = {low[part], high[part]};
        }
    }

    template <int Rows, typename Place>
    __device__ void gather(Slab *slabs, int slab_row, Place place, int first_channel) const {
        const int channel = threadIdx.x % SLAB_CHANNELS;
#pragma unroll 2
        for (int i = threadIdx.x / SLAB_CHANNELS; i < Rows; i += THREADS / SLAB_CHANNELS) {
            const RowOffset row = place(i, 0);
            const bool exists = row.exists && first_channel + channel < channels;
            const int64_t at = offset + row.offset + (first_channel + channel) * floats.stride[3];
            uint32_t parts[3] = {};
            if (exists && Type == VEA_FLOATS_F32)
                split(read_float(floats, at), 0, parts);
            else if (exists)
                parts[0] = __ldg(static_cast<const uint16_t *>(floats.data) + at);
#pragma unroll
            for (int part = 0; part < PARTS<Type>; part++)
                *slabs[part].at(slab_row + i, channel) = parts[part];
        }
    }

    // Fills a slab for each part. `place` gets a row as a sum, whose second term is a constant.
    template <int Rows, typename Place>
    __device__ void load(Slab *slabs, int slab_row, Place place, int first_channel) const {
        if (__builtin_expect(!has_runs, false))
            gather<Rows>(slabs, slab_row, place, first_channel);
        else if constexpr (Type == VEA_FLOATS_F32)
            split_floats<Rows>(slabs, slab_row, place, first_channel);
        else
            copy_halves<Rows>(*slabs, slab_row, place, first_channel);
    }

    __device__ void load_tile(Slab *slabs, int first_key, int keys, int first_channel) const {
        const int64_t stride = floats.stride[2];
        const auto place = [&](int own, int step) {
            return RowOffset{(first_key + own) * stride + step * stride, step < keys - first_key - own};
        };
        load<TILE_KEYS>(slabs, 0, place, first_channel);
    }
};

} // namespace vea::full
