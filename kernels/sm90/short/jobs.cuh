// Which jobs a thread block has, and where they lie. Nothing is handed out, so each role works it out alone.
#pragma once

#include "sm90/short/shared.cuh"

namespace vea::hopper::in_one_launch {

// The jobs with the last rows come first: under a causal mask they take longest. Every other round is dealt
// backwards, which evens that out.
__device__ __forceinline__ uint32_t job_of_round(uint32_t round) {
    return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

// The first of some jobs, of which each is the bit of its round.
struct JobPlace {
    const Arguments &given;
    int batch, kv_head;
    uint32_t number; // among its KV head's

    __device__ JobPlace(const Arguments &given, uint32_t jobs) : given(given) {
        const uint32_t job = job_of_round(__ffs(jobs) - 1);
        number = job / given.call.all_kv_heads;
        const uint32_t flat_head = job - number * given.call.all_kv_heads.value;
        batch = flat_head / given.call.kv_heads;
        kv_head = flat_head - batch * given.call.kv_heads.value;
    }

    __device__ vea_sequence sequence() const {
        return {batch, batch, 0, given.launch.q_len, 0, given.launch.kv_len};
    }

    __device__ uint32_t in_kv_head(int block) const {
        const uint32_t mixed = given.call.mixed_jobs;
        return mixed ? block * mixed + (block % 2 ? mixed - 1 - number : number)
                     : number * given.plan.job_blocks + block;
    }

    __device__ int head(int block) const {
        const hopper_divisor &group = given.plan.kv_group;
        return (kv_head - in_kv_head(block) / group) * group.value + in_kv_head(block);
    }

    // Negative for a block that the KV head lacks.
    __device__ int first_row(int block) const {
        const int from_end = in_kv_head(block) / given.plan.kv_group;
        return (static_cast<int>((given.launch.q_len - 1u) / BLOCK_ROWS) - from_end) * BLOCK_ROWS;
    }

    __device__ vea_span tiles() const {
        const vea_sequence own = sequence();
        return vea_tiles_of(vea_band(&given.launch.mask, &own, max(first_row(given.plan.job_blocks - 1), 0),
                                     min(first_row(0) + BLOCK_ROWS, own.rows) - 1),
                            TILE_KEYS);
    }

    __device__ Box q_box(int block, int box) const {
        return {given.plan.q, box * HOPPER_BOX_CHANNELS, first_row(block), head(block), batch};
    }
};

// Every thread calls it. `work(jobs, redoes)` gets all of the thread block's jobs, and then, for 16-bit Q and
// K, those in which INT8 turned out to fail.
template <int Dim, typename Work>
__device__ __forceinline__ void in_two_passes(Memory<Dim> &shared, const hopper_plan &plan, Work work) {
    static_assert(SHORT_JOBS == 32);
    uint32_t jobs = __ballot_sync(ALL_LANES, job_of_round(lane()) < plan.jobs);
#pragma unroll 1
    for (int pass = 0;; pass++) {
        work(jobs, pass);
        if (pass)
            return;
        sync_threads(ALL_THREADS, SHORT_THREADS(Dim));
        jobs = uniform(shared.noisy_jobs);
        if (!jobs)
            return;
        wait_for_written_boxes(); // or a first result could land on a second
        sync_threads(ALL_THREADS, SHORT_THREADS(Dim));
    }
}

} // namespace vea::hopper::in_one_launch
