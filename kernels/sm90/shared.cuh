// The shapes of one Hopper kernel, and what its roles hand to each other in shared memory.
#pragma once

#include "common/mask.cuh"
#include "common/recorder.cuh"
#include "sm90/guard_record.cuh"
#include "sm90/v_unit.h"
#include "sm90/wgmma.cuh"

namespace vea::hopper {

constexpr int BLOCK_ROWS = HOPPER_BLOCK_ROWS, WARP_ROWS = HOPPER_WARP_ROWS, TILE_KEYS = HOPPER_TILE_KEYS;
constexpr int PIECE = HOPPER_BOX_CHANNELS; // channels that PV and the epilogue take at a time
constexpr int JOB_SLOTS = 3; // placing a job and fetching for it take longer than a short one runs
constexpr uint32_t FOUR_ONES = 0x38383838; // in e4m3
static_assert(BLOCK_ROWS == VEA_MAP_ROWS && TILE_KEYS == VEA_MAP_KEYS,
              "the tile map has this kernel's tiles");
static_assert(BLOCK_ROWS == 4 * WARP_ROWS, "a block is one wgmma high");

template <typename S> struct Shared;

// Wide: Q and K have 16 bits. Logits: it has quick loops for the fast cap and for a 16-bit bias. They give
// the bits of add_any_tile, and have a kernel of their own so as not to crowd the usual one's registers.
template <int Dim, int VDim, bool Wide, Build B, bool Logits> struct Shape {
    using Memory = Shared<Shape>;
    static constexpr int DIM = Dim, V_DIM = VDim, ROW_BYTES = Wide ? 2 * Dim : Dim;
    static constexpr bool WIDE = Wide, LOGITS = Logits;
    static constexpr Build BUILD = B;
    static constexpr bool CAPTURES = B == Build::CAPTURE;
    static constexpr bool PLAIN_BLOCKS =
        false;                          // or else each has one head, only divides, and has a plain output
    static constexpr int PRODUCERS = 1; // the warpgroups before the consumers
    static constexpr int CONSUMERS = HOPPER_CONSUMERS(Dim, Wide), THREADS = HOPPER_THREADS(Dim, Wide);
    static constexpr int WIDTH = HOPPER_SUBTILE_BYTES(ROW_BYTES), SUBTILES = ROW_BYTES / WIDTH;

    // As much as shared memory holds.
    static constexpr int STAGES = ROW_BYTES == 64                  ? 8
                                  : Dim == 64                      ? 4
                                  : Dim <= 192 && ROW_BYTES <= 256 ? 3
                                                                   : 2;
    static constexpr int K_SLOTS = ROW_BYTES == 512 ? 1 : STAGES;
    static constexpr int Q_SLOTS = Wide && Dim > 64 ? 1 : 2;
    // A Q that the consumers code lands in both slots. Its codes take a third if there is room.
    static constexpr bool CODES_APART = !Wide && Dim <= 128;
    static constexpr int OUT_PIECES = !Wide && Dim <= 128 ? VDim / PIECE : 1; // that wait to leave at a time
    static constexpr int WARP_PIECES = Logits && Dim == 64 ? 2 : OUT_PIECES;  // a bias can use two

    // These are the fastest choices for each size.
    static constexpr bool TAKES_TURNS = ROW_BYTES > 128, TURNS_AT_PV = Wide && Dim == 128;
    static constexpr bool RUNS_AHEAD = ROW_BYTES == 64;

    static_assert(VDim % PIECE == 0 && ROW_BYTES % WIDTH == 0);
    static_assert(K_SLOTS == STAGES || STAGES == 2, "a lone K's parity is the stage's slot");
};

// A thread's index, read anew at each call. The consumers have no registers for what the compiler would
// derive from threadIdx and keep for the whole kernel.
__device__ __forceinline__ uint32_t fresh_thread() {
    uint32_t thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread;
}

// The first of a consumer thread's two rows; the second lies 8 further.
__device__ __forceinline__ int first_row_of(uint32_t thread) {
    return thread / 32 % 4 * WARP_ROWS + thread % 32 / 4;
}

// A consumer reads the clock as it enters each stage of a tile, and at the end.
enum Stamp { QK_STAMP, SOFTMAX_STAMP, PV_STAMP, END_STAMP, STAMPS };

// A consumer's share of a job. Rows and tiles count from the sequence's first.
struct BlockPlace {
    int head, first_row;    // the row is negative where the job has no block for this consumer
    int rows, written_rows; // from there to the sequence's end, and to the end of its padding
    vea_span band;          // of the first row, not yet cut to the keys; each later row's lies one further
    vea_span tiles;         // it visits none outside these
    vea_span full;          // a run of them in which it sees every key, and no bias
    vea_v_unit v_unit;      // as of the last tile that the loader sent
    float k_step;           // under the guard: the largest of K's scales in its tiles
    BlockLimits limits;     // from its record
    vea_guard_block *record;
    bool hides_faint;
    bool has_plain_output; // boxes of its rows reach into no other sequence
    bool only_divides;     // each row sees a key, and needs only the reciprocal of its d
    const uint8_t *kinds;  // its row of the tile map
    int64_t out, flat_row; // its first row's place in `out`, and among all the rows of all heads
};

template <int Consumers> struct Place {
    vea_sequence sequence;
    int kv_head, part;
    vea_span tiles;
    int steps; // the tiles that some consumer visits; negative when no job is left
    BlockPlace blocks[Consumers];
};

// A row of a block, which with few queries holds several heads. Both count from the block's first.
struct RowPlace {
    int head, row;

    template <typename S> __device__ static RowPlace of(const hopper_plan &plan, int row_in_block) {
        if (S::PLAIN_BLOCKS)
            return {0, row_in_block};
        const int head = row_in_block * plan.head_multiplier >> 16;
        return {head, head < plan.block_heads ? row_in_block - head * plan.q_box_rows : NOWHERE};
    }

    __device__ vea_span band(const BlockPlace &block, int keys) const {
        return row < block.rows ? vea_span{max(block.band.from + row, 0), min(block.band.to + row, keys)}
                                : vea_span{0, 0};
    }

    __device__ int64_t flat_row(const vea_launch &launch, const BlockPlace &block) const {
        return block.flat_row + (head * launch.q_len + row);
    }

    __device__ int64_t out(const vea_launch &launch, const BlockPlace &block) const {
        return block.out + head * launch.out_stride[1] + row * launch.out_stride[2];
    }

  private:
    static constexpr int NOWHERE = 1 << 30; // no count of rows is larger
};

__device__ __forceinline__ uint32_t operator/(uint32_t number, const hopper_divisor &divisor) {
    return (__umulhi(number, divisor.multiplier) + number) >> divisor.shift;
}

// One tile on its way through the ring.
struct alignas(16) Step {
    static constexpr uint32_t IN_TURNS = 1 << 8;

    // What a consumer is told of a biased tile: whether its bias is streamed, whether its neighbours' are,
    // and whether some key may be hidden.
    enum Note : uint32_t { STREAMS = 1, LAST_STREAMED = 2, NEXT_STREAMS = 4, HIDES = 8 };

    float k_scale[4]; // by lane of a quad
    int tile;
    uint32_t kinds; // two bits for each consumer, IN_TURNS if they take turns at the softmax, and their notes

    __device__ static int notes_bit(int consumer) {
        return 12 + 4 * consumer;
    }

    __device__ static int kind(uint32_t kinds, int consumer) {
        return kinds >> 2 * consumer & 3;
    }
};

// What a tile does to one consumer's unit of V.
struct VChange {
    float factor, unit;
};

using OutPiece = Subtile<WARP_ROWS, 2 * PIECE>; // of one warp

template <typename S> struct Shared {
    using Place = hopper::Place<S::CONSUMERS>;

    struct Job {
        Place place;
        float2 q_scale[S::CONSUMERS][BLOCK_ROWS / 2];          // of each quad's two rows; later their slopes
        alignas(8) float v_scale[S::V_DIM], v_sizes[S::V_DIM]; // the second is the guard's
    };

    Subtile<TILE_KEYS, S::WIDTH> k[S::K_SLOTS][S::SUBTILES];
    Subtile<S::V_DIM + 8, TILE_KEYS>
        v[S::STAGES]; // then 4 channels of ones, whose product with P is its row sum, and the guard's probes
    Subtile<BLOCK_ROWS, S::WIDTH> q[S::CONSUMERS][S::Q_SLOTS + S::CODES_APART][S::SUBTILES];
    OutPiece out[4 * S::CONSUMERS][S::WARP_PIECES];
    Job jobs[JOB_SLOTS];
    Step steps[S::STAGES];
    VChange v_changes[S::STAGES][S::CONSUMERS];
    float4 warps_terms[S::CONSUMERS]; // for the guard's check

    // The table in kernel.cuh says who arrives at each barrier, and who waits.
    Ring<S::STAGES> stage_ring;
    Ring<JOB_SLOTS> job_ring;
    Ring<S::Q_SLOTS> q_rings[S::CONSUMERS];
    Barrier placed[JOB_SLOTS], quantized[JOB_SLOTS], nearly_sent[JOB_SLOTS];
    Barrier v_landed[S::STAGES], k_free, bias_landed[4 * S::CONSUMERS];

    // Only where clocks are captured.
    int64_t stamps[S::STAGES][S::CONSUMERS + 1][STAMPS]; // the last row is the KV loader's
    Barrier clocks_written[S::STAGES];
};

// Whether the consumers make Q's codes themselves.
template <typename S> __device__ __forceinline__ bool quantizes_q(const vea_launch &launch) {
    return !S::WIDE && !launch.q;
}

// The place in a ring of Q of the job that follows so many.
template <typename S>
__device__ __forceinline__ Cursor<S::Q_SLOTS> q_cursor(const vea_launch &launch, uint32_t jobs) {
    if (S::Q_SLOTS == 1 || quantizes_q<S>(launch))
        return {0, jobs % 2};
    return {jobs % 2, jobs / 2 % 2};
}

// Whether every score becomes a logit before it is weighed.
__device__ __forceinline__ bool transforms_all(const vea_launch &launch, const hopper_plan &plan) {
    return plan.cap > 0 || launch.key_offset;
}

} // namespace vea::hopper
