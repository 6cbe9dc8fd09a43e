// The loads and tensor-core steps of the kernel that `vea new` writes. A warp works on 16 rows, of which
// a thread holds the rows lane_row() and lane_row() + 8, and of each of those a quarter.
#pragma once

#include "mma_sync/softmax.cuh"
#include "mma_sync/totals.cuh"
#include "user.cuh"

namespace vea::user {

using mma_sync::lane_row;
using mma_sync::P_OFFSET;
using mma_sync::SCORE_FLOOR;

static_assert(TILE_KEYS == mma_sync::TILE_KEYS, "these steps are for a kernel like `reference`");

constexpr int HELD_KEYS = TILE_KEYS / 4;

// The column of the jth value that this thread holds of a row: of a tile's keys, or of the channels.
__device__ __forceinline__ int column(int j) {
    return j / 2 * 8 + j % 2 + mma_sync::lane_column();
}

struct Tiles {
    mma_sync::KTile<DIM> k;
    mma_sync::VTile<DIM> v;
};

// The whole block calls it. Keys past the last become zero.
__device__ __forceinline__ void load_tiles(Tiles &tiles, const Block &block, int tile) {
    const vea_launch &launch = block.launch;
    const int first_key = tile * TILE_KEYS;
    const int8_t *k = launch.k + (block.flat_kv_head * launch.kv_len + first_key) * DIM;
    const uint8_t *v = launch.v + block.flat_kv_head * DIM * launch.padded_keys + first_key;
    tiles.k.fetch<THREADS>(threadIdx.x, k, DIM, block.keys - first_key);
    tiles.v.fetch<THREADS>(threadIdx.x, v, launch.padded_keys, DIM);
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

// A warp's rows of Q, as the A fragments of 32 channels each.
struct Queries {
    uint4 steps[DIM / 32];
};

// A row past the last query repeats that one.
__device__ __forceinline__ Queries load_queries(const Block &block, int first_row) {
    const auto word = [&](int half, int index) {
        const int row = min(first_row + 8 * half + lane_row(), block.launch.q_len - 1);
        const int8_t *codes = block.launch.q + (block.flat_head * block.launch.q_len + row) * DIM;
        return reinterpret_cast<const uint32_t *>(codes)[index + lane() % 4];
    };
    Queries q;
#pragma unroll
    for (int step = 0; step < DIM / 32; step++)
        q.steps[step] = {word(0, 8 * step), word(1, 8 * step), word(0, 8 * step + 4), word(1, 8 * step + 4)};
    return q;
}

// The integer scores of this thread's two rows.
__device__ __forceinline__ void multiply_qk(const Queries &q, const Tiles &tiles,
                                            int (&scores)[2][HELD_KEYS]) {
#pragma unroll
    for (int n = 0; n < TILE_KEYS / 8; n++) {
        int sums[4] = {};
#pragma unroll
        for (int step = 0; step < DIM / 32; step += 2) {
            const uint4 k = tiles.k.fragments(8 * n, 2 * step);
            mma_sync::mma_s8(sums, q.steps[step], k.x, k.y);
            mma_sync::mma_s8(sums, q.steps[step + 1], k.z, k.w);
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            scores[i / 2][2 * n + i % 2] = sums[i];
    }
}

// Two rows of e4m3 P times 8 channels of V, whose four words each belong to 16 keys. Gives two FP16 sums for
// each row.
__device__ __forceinline__ uint2 multiply_pv(const uint32_t (&upper)[4], const uint32_t (&lower)[4],
                                             uint4 v) {
    const uint4 p[] = {{upper[0], lower[0], upper[1], lower[1]}, {upper[2], lower[2], upper[3], lower[3]}};
    return mma_sync::Fp8Product::multiply(mma_sync::Fp8Product::load_p(p), v);
}

// totals * rescale + two FP16 sums.
__device__ __forceinline__ float2 add_rescaled(float2 totals, float rescale, uint32_t sums) {
    const float2 wide = from_f16x2(sums);
    return {__fmaf_rn(totals.x, rescale, wide.x), __fmaf_rn(totals.y, rescale, wide.y)};
}

} // namespace vea::user
