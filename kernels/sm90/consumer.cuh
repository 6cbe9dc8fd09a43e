// A warpgroup that computes one block of 64 rows of each job: it gets Q ready, runs the main loop, and stores
// the result.
#pragma once

#include "sm90/epilogue.cuh"
#include "sm90/guard_check.cuh"
#include "sm90/mainloop.cuh"
#include "sm90/q_quantizer.cuh"

namespace vea::hopper {

template <typename S> __device__ void quantize_q(const Block<S> &block, float2 &scales) {
    QQuantizer<S> queries(block.shared.q[block.consumer]);
    if (!S::CODES_APART)
        block.sync_warps();
    queries.code(block.shared.q[block.consumer][block.q_slot], block.job().place, block.place().rows,
                 block.launch, block.plan, scales);
    show_to_async_proxy();
    block.sync_warps();
}

// Turns the scales of the quad's rows into their slopes, and clears their totals.
template <typename S> __device__ void start_rows(Block<S> &block, float2 &q_scale) {
    const float own = block.rows.own(q_scale.x, q_scale.y);
    block.rows.d = __fmul_rn(own, 0); // a NaN scale must reach lse, and P cannot carry it
    __syncwarp();
    if (const int s = fresh_thread() % 4; s < 2)
        (&q_scale.x)[s] = __fmul_rn(own, __fmul_rn(block.launch.log2_scale, CODES_PER_OCTAVE));
    __syncwarp();
#pragma unroll
    for (float &total : block.ro) // volatile, or the zeros take registers while Q is coded
        asm volatile("mov.b32 %0, 0;" : "=f"(total));
}

// Waits for Q and the scales.
template <typename S> __device__ void start_block(Block<S> &block, Cursor<JOB_SLOTS> job_at) {
    float2 &q_scale = block.shared.jobs[block.job_slot].q_scale[block.consumer][fresh_thread() % 128 / 4];
    block.shared.q_rings[block.consumer].wait_full(block.q_at);
    if (block.launch.q_recipe.factors)
        block.shared.quantized[block.job_slot].wait(job_at.lap);
    if constexpr (!S::WIDE)
        if (quantizes_q<S>(block.launch) && uniform(block.place().rows) > 0)
            quantize_q(block, q_scale);
    if (S::CODES_APART && quantizes_q<S>(block.launch))
        block.shared.q_rings[block.consumer].empty[0].arrive();
    block.shared.job_ring.wait_full(job_at);
    start_rows(block, q_scale);
}

template <typename S> __device__ KeptRow kept_row(const Block<S> &block, const vea_v_unit &unit) {
    const uint32_t thread = fresh_thread();
    const float d = __shfl_sync(ALL_LANES, block.rows.d, thread % 2, 4),
                squares = __shfl_sync(ALL_LANES, block.rows.d, thread % 2 + 2, 4);
    const float2 slopes = block.job().q_scale[block.consumer][thread % 128 / 4];
    const float slope = __fmul_rn(block.rows.own(slopes.x, slopes.y), block.place().k_step);
    const float largest = block.launch.v_tile_scale ? vea_largest_v_unit(&unit) : 1;
    return {__fmaf_rn(unit.size, 0, d), // a NaN must reach lse
            block.rows.m(),
            unit.size,
            {block.rows.top_m(), largest, rescaled_squares(squares, __fmul_rn(unit.size, rcp(largest))),
             !(slope <= block.launch.guard.most_slope)}};
}

// The whole consumer calls it. Gives the guard's reason against the block, or 0.
template <typename S> __device__ uint32_t check_block(const Block<S> &block, const KeptRow &row) {
    const BlockPlace &place = block.place();
    return BlockCheck<S::V_DIM, S::WARP_PIECES>{block.launch,
                                                place.limits,
                                                block.job().v_scale,
                                                block.job().v_sizes,
                                                block.ro,
                                                place.first_row,
                                                place.rows,
                                                1 + S::CONSUMERS + block.consumer,
                                                &block.shared.out[4 * block.consumer],
                                                block.shared.warps_terms[block.consumer],
                                                fresh_thread()}
        .report(row, *place.record);
}

template <typename S> __device__ void store_block(const Block<S> &block, const KeptRow &row) {
    BlockEpilogue<S>{block.launch, block.plan, block.job(), block.place(), block.ro, row.totals_unit}.store(
        row.d, row.m, row.evidence, block.shared.out[fresh_thread() / 32 - 4 * S::PRODUCERS]);
}

// With splits, the guard checks a block once its parts are merged.
template <typename S> __device__ void finish_block(const Block<S> &block) {
    const vea_launch &launch = block.launch;
    const KeptRow row = kept_row(block, block.place().v_unit);
    if (launch.guard.blocks && launch.splits == 1 && uniform(block.place().rows) > 0)
        check_block(block, row);
    store_block(block, row);
}

template <typename S>
__device__ __forceinline__ void consume(Shared<S> &shared, const vea_launch &launch, const hopper_plan &plan,
                                        int consumer) {
    Cursor<S::STAGES> at;
    const Turn<S> turn{consumer};
    if (consumer == S::CONSUMERS - 1)
        turn.pass();
    for (uint32_t jobs = 0;; jobs++) {
        const Cursor<JOB_SLOTS> job_at{jobs % JOB_SLOTS, jobs / JOB_SLOTS % 2}; // kept, it would spill
        shared.placed[job_at.slot].wait(job_at.lap);
        if (uniform(shared.jobs[job_at.slot].place.steps) < 0)
            break;
        Block<S> block{
            shared, launch, plan, consumer, static_cast<int>(job_at.slot), q_cursor<S>(launch, jobs)};
        start_block(block, job_at);
        add_tiles(block, at);
        if (!(S::CODES_APART && quantizes_q<S>(launch)))
            shared.q_rings[consumer].empty[block.q_at.slot].arrive();
        if (uniform(block.place().written_rows) > 0)
            finish_block(block);
        shared.job_ring.empty[job_at.slot].arrive();
    }
    wait_for_stored_boxes();
    if (consumer == 0)
        turn.take(); // leaves no barrier half arrived at
}

} // namespace vea::hopper
