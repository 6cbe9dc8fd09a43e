// The shapes of one short kernel, and what its coders and consumers hand to each other in shared memory.
#pragma once

#include "guard/screen.cuh"
#include "sm90/shared.cuh"
#include "sm90/short/shape.h"

namespace vea::hopper::in_one_launch {

constexpr int JOB_BLOCKS = SHORT_JOB_BLOCKS, CODERS = 2;

// Named barriers. The consumers' own, which Block::sync_warps takes, lie between the first two.
enum NamedBarrier { ALL_THREADS = 0, ALL_CODERS = 8, FIRST_CODER };

template <int Dim> struct Memory {
    static constexpr int CONSUMERS = SHORT_CONSUMERS(Dim);
    static constexpr int BUFFERS = SHORT_BUFFERS(Dim), BOXES = Dim / HOPPER_BOX_CHANNELS;

    struct Job {
        Place<JOB_BLOCKS> place;
        Cursor<BUFFERS> first_buffer;
        bool is_wide;                              // its Q and K keep their 16 bits
        float2 q_scale[CONSUMERS][BLOCK_ROWS / 2]; // as in the long kernel
        alignas(16) float k_mean[Dim], v_scale[Dim], v_factors[Dim], v_sizes[Dim];
    };

    // Codes take the place of the values that they were made from, here and in `q`. Those of a row of Q or K
    // start where it did. V's are turned, and followed by the ones and the probes.
    union {
        Subtile<TILE_KEYS, 128> k[BUFFERS][BOXES];
        Subtile<2 * Dim, TILE_KEYS> v[BUFFERS];
    };
    Subtile<BLOCK_ROWS, 128> q[CONSUMERS][1][BOXES];
    OutPiece out[4 * CONSUMERS][1];
    Job jobs[JOB_SLOTS];
    Step steps[BUFFERS];                    // of a buffer with K
    VChange v_changes[BUFFERS][JOB_BLOCKS]; // of one with V
    float4 warps_terms[CONSUMERS];          // for the guard's check
    uint32_t noisy_jobs;                    // a bit for each in which INT8 has failed some block

    // The coders' own.
    quantize::Sizes sizes[3];
    uint32_t exchanged[CODERS][2][4];

    // The table in short.cu says who arrives at each barrier, and who waits.
    Ring<JOB_SLOTS> job_ring;
    Ring<BUFFERS> stage_ring;
    Barrier landed[BUFFERS], q_landed[CONSUMERS];
};

// What the long kernel's stages need to know of this one. ../shared.cuh has the meanings.
template <int Dim, bool Wide> struct Shape {
    using Memory = in_one_launch::Memory<Dim>;
    static constexpr int DIM = Dim, V_DIM = Dim, ROW_BYTES = Wide ? 2 * Dim : Dim;
    static constexpr bool WIDE = Wide, LOGITS = false, CAPTURES = false, PLAIN_BLOCKS = true;
    static constexpr Build BUILD = Build::PLAIN;
    static constexpr int PRODUCERS = CODERS, CONSUMERS = Memory::CONSUMERS;
    static constexpr int WIDTH = 128, SUBTILES = Memory::BOXES;
    static constexpr int K_SLOTS = Memory::BUFFERS, Q_SLOTS = 1, OUT_PIECES = 1, WARP_PIECES = 1;
};

// The kernel's arguments.
struct Arguments {
    const vea_launch &launch;
    const hopper_plan &plan;
    const short_call &call;
};

} // namespace vea::hopper::in_one_launch
