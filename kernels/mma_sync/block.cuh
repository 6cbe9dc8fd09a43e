// A block's place in the problem, and its tiles in shared memory.
#pragma once

#include "common/barrier.cuh"
#include "contract.h"
#include "mma_sync/shape.h"

namespace vea::mma_sync {

constexpr int TILE_KEYS = MMA_SYNC_TILE_KEYS;
constexpr int OWNERS = MMA_SYNC_BLOCK_ROWS / MMA_SYNC_OWNER_ROWS;
constexpr int M_TILE_ROWS = 16; // the rows of one mma
constexpr int M_TILES = MMA_SYNC_OWNER_ROWS / M_TILE_ROWS;
enum ClockSlot { QK_CLOCKS = 0, PV_CLOCKS = OWNERS, LOAD_CLOCKS = 2 * OWNERS };

// In a fragment, a lane has the rows lane_row() and lane_row() + 8, and of each 8 columns the two from
// lane_column().
__device__ __forceinline__ int lane_row() {
    return lane() / 4;
}

__device__ __forceinline__ int lane_column() {
    return 2 * (lane() % 4);
}

struct Block {
    const vea_launch &launch;
    int batch, head, index;
    int64_t flat_kv_head;
    int keys, tiles;

    // A head's last blocks come first: under a causal mask they are the longest.
    __device__ explicit Block(const vea_launch &launch) : launch(launch) {
        const uint32_t blocks = (launch.q_len + MMA_SYNC_BLOCK_ROWS - 1) / MMA_SYNC_BLOCK_ROWS;
        index = uniform(blocks - 1 - blockIdx.x % blocks);
        head = uniform(blockIdx.x / blocks % launch.heads);
        batch = uniform(blockIdx.x / blocks / launch.heads);
        flat_kv_head = uniform(vea_kv_head(&launch, batch * launch.heads + head));
        keys = uniform(vea_key_count(&launch, batch));
        tiles = (visible_keys((index + 1) * MMA_SYNC_BLOCK_ROWS - 1) + TILE_KEYS - 1) / TILE_KEYS;
    }

    __device__ int visible_keys(int row) const {
        return vea_causal_keys(launch.causal, launch.q_len, keys, row);
    }

    __device__ int m_tile_row(int owner, int m_tile) const {
        return index * MMA_SYNC_BLOCK_ROWS + owner * MMA_SYNC_OWNER_ROWS + m_tile * M_TILE_ROWS;
    }

    __device__ int64_t flat_head() const {
        return int64_t{batch} * launch.heads + head;
    }

    // A group of K is a tile.
    __device__ const float *k_scales() const {
        return launch.k_scale.data + flat_kv_head * launch.k_scale.count;
    }
};

// Rows of bytes, whose 16-byte chunks are swizzled so that ldmatrix meets no bank conflicts.
template <int Rows, int Width> struct alignas(128) Tile {
    static constexpr int CHUNKS = Width / 16;
    uint4 chunks[Rows * CHUNKS];

    __device__ uint32_t address(int row, int chunk) const {
        return shared_address(chunks) + row * Width + 16 * (chunk ^ (row * Width / 128 % CHUNKS));
    }

    // Starts a copy by Threads threads. Rows from `valid_rows` on become zero.
    template <int Threads>
    __device__ void fetch(int thread, const void *source, int64_t row_bytes, int valid_rows) {
        constexpr int STEP = Threads / CHUNKS;
        const int chunk = thread % CHUNKS;
        const char *from = static_cast<const char *>(source) + thread / CHUNKS * row_bytes + 16 * chunk;
#pragma unroll(Threads <= 64 ? 4 : 1) // a loader warp has registers to spare for addresses
        for (int row = thread / CHUNKS; row < Rows; row += STEP, from += STEP * row_bytes)
            asm volatile("{ .reg .pred ignored; setp.ge.s32 ignored, %2, %3;\n"
                         "cp.async.cg.shared.global [%0], [%1], 16, ignored; }" ::"r"(address(row, chunk)),
                         "l"(from), "r"(row), "r"(valid_rows)
                         : "memory");
    }

    // This lane's B fragments of 8 rows, for two steps of 32 bytes from `first_chunk`.
    __device__ uint4 fragments(int first_row, int first_chunk) const {
        uint4 b;
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(b.x), "=r"(b.y), "=r"(b.z), "=r"(b.w)
                     : "r"(address(lane() % 8, first_chunk + lane() / 8) + first_row * Width)
                     : "memory");
        return b;
    }
};

template <int Dim> using KTile = Tile<TILE_KEYS, Dim>;
template <int Dim> using VTile = Tile<Dim, TILE_KEYS>;

template <int Threads, int Dim>
__device__ void fetch_k(KTile<Dim> &k, const Block &block, int tile, int thread) {
    const int first_key = tile * TILE_KEYS;
    const int8_t *source = block.launch.k + (block.flat_kv_head * block.launch.kv_len + first_key) * Dim;
    k.template fetch<Threads>(thread, source, Dim, block.keys - first_key);
}

template <int Threads, int Dim>
__device__ void fetch_v(VTile<Dim> &v, const Block &block, int tile, int thread) {
    const int64_t row_bytes = block.launch.padded_keys;
    v.template fetch<Threads>(
        thread, block.launch.v + block.flat_kv_head * Dim * row_bytes + tile * TILE_KEYS, row_bytes, Dim);
}

// An M-tile's P as two A fragments of 32 keys, and what must multiply `ro` before their product is added.
struct Weights {
    uint4 p[2];
    float2 rescale;
};

} // namespace vea::mma_sync

// Defines the three builds of a kernel for one head size.
#define VEA_MMA_SYNC_BUILD(name, threads, dim, build, suffix) \
    extern "C" __global__ __launch_bounds__(threads, 1) void vea_##name##_##dim##suffix( \
        const __grid_constant__ vea_launch launch) { \
        vea::mma_sync::name<dim, vea::Build::build>(launch); \
    }
#define VEA_MMA_SYNC_BUILDS(name, threads, dim) \
    VEA_MMA_SYNC_BUILD(name, threads, dim, PLAIN, ) \
    VEA_MMA_SYNC_BUILD(name, threads, dim, CLOCKS, _clocks) \
    VEA_MMA_SYNC_BUILD(name, threads, dim, CAPTURE, _capture)
