// For a kernel that vea.kernel compiles: its block's place in the problem, its outputs, and one line for each
// checkpoint and clock. docs/contract.md describes it, and the VEA_ macros that vea.kernel defines.
#pragma once

#include "common/epilogue.cuh"
#include "common/recorder.cuh"
#include "contract.h"

namespace vea::user {

constexpr Build BUILD = Build::VEA_BUILD;
constexpr int DIM = VEA_HEAD_DIM, THREADS = VEA_THREADS;
constexpr int BLOCK_ROWS = VEA_BLOCK_ROWS, TILE_KEYS = VEA_TILE_KEYS;

// Rows and keys count from the problem's first. Any may lie past the last: nothing is read or stored there.
// Of the features it knows a window and V's head size; mask.h and common/epilogue.cuh serve the others.
struct Block {
    const vea_launch &launch;
    int batch, head, first_row;
    int64_t flat_head, flat_kv_head; // counted through the batch
    int keys, tiles;                 // those of this batch entry, and those that this block visits

    // For the grid of (row blocks, heads, batch).
    __device__ explicit Block(const vea_launch &launch) : Block(launch, blockIdx.z, blockIdx.y, blockIdx.x) {}

    // For a kernel that chooses its own place. `index` counts the head's blocks of rows.
    __device__ Block(const vea_launch &launch, int batch, int head, int index)
        : launch(launch), batch(batch), head(head), first_row(index * BLOCK_ROWS) {
        flat_head = int64_t{batch} * launch.heads + head;
        flat_kv_head = int64_t{batch} * launch.kv_heads + vea_kv_head(&launch, head);
        keys = vea_key_count(&launch, batch);
        tiles = (visible_keys(first_row + BLOCK_ROWS - 1) + TILE_KEYS - 1) / TILE_KEYS;
    }

    __device__ int visible_keys(int row) const {
        return vea_causal_keys(launch.causal, launch.q_len, keys, row);
    }

    // What a causal mask, kv_lens and a window leave to a row.
    __device__ vea_span band(int row) const {
        const vea_sequence sequence = vea_sequence_at(&launch.mask, batch);
        return vea_band(&launch.mask, &sequence, row, row);
    }

    __device__ bool has_visible_key(int row) const {
        const vea_span keys = band(row);
        return keys.from < keys.to;
    }

    __device__ float q_scale(int row) const {
        return vea_row_scale(&launch.q_scale, flat_head, min(row, launch.q_len - 1));
    }

    __device__ float k_scale(int key) const {
        return vea_row_scale(&launch.k_scale, flat_kv_head, min(key, launch.kv_len - 1));
    }

    // Scales two neighbouring totals, from an even channel, and stores them in `out`.
    __device__ void store_out(int row, int channel, float2 totals, float reciprocal) const {
        const Epilogue epilogue{launch, batch, head};
        const uint32_t pair[] = {Epilogue::finish(epilogue.channels(channel), totals.x, totals.y, reciprocal,
                                                  has_visible_key(row))};
        epilogue.store_pairs(row, channel, pair);
    }

    __device__ void store_lse(int row, float denominator, float m) const {
        const Epilogue epilogue{launch, batch, head};
        epilogue.store_lse(row, denominator, m, epilogue.channels(0).scale.x, has_visible_key(row));
    }
};

// Each call is empty in a build that does not capture it, and drops what lies outside the capture's window.
// A `column` counts from the tile's first key.
class Record {
    Recorder<BUILD> recorder;
    const vea_capture &capture;

    template <typename T> __device__ void put(T *to, int tile, int row, int width, int at, T value) const {
        recorder.one(to, recorder.place(tile, row), width, at, value);
    }

  public:
    __device__ Record(const vea_launch &launch, int batch, int head, int index)
        : recorder{launch, batch, head, index}, capture(launch.capture) {}

    __device__ explicit Record(const Block &block)
        : Record(block.launch, block.batch, block.head, block.first_row / BLOCK_ROWS) {}

    // Only for a block that works where the grid of (row blocks, heads, batch) puts it.
    __device__ explicit Record(const vea_launch &launch)
        : Record(launch, blockIdx.z, blockIdx.y, blockIdx.x) {}

    __device__ void qk(int tile, int row, int column, float value) const {
        put(capture.qk, tile, row, TILE_KEYS, column, value);
    }

    __device__ void m(int tile, int row, float value) const {
        put(capture.m, tile, row, 1, 0, value);
    }

    __device__ void rescale(int tile, int row, float value) const {
        put(capture.rescale, tile, row, 1, 0, value);
    }

    __device__ void d(int tile, int row, int part, float value) const {
        put(capture.d, tile, row, capture.d_parts, part, value);
    }

    __device__ void p(int tile, int row, int column, uint8_t e4m3) const {
        put(capture.p, tile, row, TILE_KEYS, column, e4m3);
    }

    template <typename T> __device__ void pv(int tile, int row, int channel, T value) const {
        static_assert(sizeof(T) == VEA_PV_BYTES, "pv is FP16 like `reference`, and a float like `hopper`");
        put(static_cast<T *>(capture.pv), tile, row, recorder.launch.v_dim, channel, value);
    }

    __device__ void ro(int tile, int row, int channel, float value) const {
        put(capture.ro, tile, row, recorder.launch.v_dim, channel, value);
    }

    __device__ void reciprocal(int row, float value) const {
        recorder.reciprocal(row, value);
    }

    __device__ int64_t now() const {
        return recorder.now();
    }

    // Ends a span that began at `start`, a value of now(). A whole warp calls it.
    __device__ void span(int tile, int slot, int64_t start) const {
        recorder.span(tile, slot, start);
    }
};

} // namespace vea::user
