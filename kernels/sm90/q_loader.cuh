// The warp that waits for the quantizer, and fetches a job's Q and its scales.
#pragma once

#include "sm90/scheduler.cuh"

namespace vea::hopper {

__device__ __forceinline__ void fetch_float(float &target, const float *source) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(&target)), "l"(source)
                 : "memory");
}

// The barrier's phase also waits for the floats that this thread has fetched.
__device__ __forceinline__ void arrive_with_floats(Barrier &barrier) {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
    barrier.arrive();
}

template <typename S>
__device__ __forceinline__ void load_v_scales(typename Shared<S>::Job &job, const vea_launch &launch) {
    const int64_t first =
        int64_t{job.place.sequence.index * launch.kv_heads + job.place.kv_head} * launch.v_dim;
#pragma unroll 2
    for (int channel = lane(); channel < S::V_DIM; channel += 32) {
        const int64_t at = first + min(channel, launch.v_dim - 1);
        fetch_float(job.v_scale[channel], launch.v_scale + at);
        if (launch.guard.blocks)
            fetch_float(job.v_sizes[channel], launch.guard.v_sizes + at);
    }
}

// A lane takes the two rows of one quad of each consumer. A group's span and ways are powers of two.
template <typename S>
__device__ __forceinline__ void load_q_scales(typename Shared<S>::Job &job, const vea_launch &launch,
                                              const hopper_plan &plan) {
    const vea_sequence &sequence = job.place.sequence;
    const vea_row_scales &scales = launch.q_scale;
    const int span_bits = __ffs(scales.span) - 1;
    const int first =
        (sequence.first_row >> span_bits) + (launch.mask.cu_seqlens_q && span_bits ? sequence.index : 0);
#pragma unroll 1
    for (int consumer = 0; consumer < S::CONSUMERS; consumer++) {
        const BlockPlace &block = job.place.blocks[consumer];
#pragma unroll
        for (int s = 0; s < 2; s++) {
            const RowPlace own = RowPlace::of<S>(plan, first_row_of(4 * lane()) + 8 * s);
            const int row = block.first_row + own.row,
                      flat_head = sequence.batch * launch.heads + block.head + own.head;
            float &scale = s ? job.q_scale[consumer][lane()].y : job.q_scale[consumer][lane()].x;
            if (scales.data && own.row < block.rows)
                fetch_float(scale, scales.data + int64_t{flat_head} * scales.count +
                                       (first + (row >> span_bits)) * scales.ways +
                                       (row & (scales.ways - 1)));
            else
                scale = 1;
        }
    }
}

// Q's rows come in boxes of 128 bytes, or of 64 where they are codes that do not fill those.
template <typename S, typename Visit>
__device__ __forceinline__ void for_each_q_box(const Place<S::CONSUMERS> &place, const BlockPlace &block,
                                               const vea_launch &launch, const hopper_plan &plan,
                                               Visit visit) {
    const int channels = launch.q ? S::WIDTH : HOPPER_BOX_CHANNELS;
    for (int box = 0; box * channels < S::DIM; box++)
        visit(Box{plan.q, box * channels, place.sequence.first_row + block.first_row, block.head,
                  place.sequence.batch},
              box * BLOCK_ROWS * (launch.q ? S::WIDTH : 128));
}

template <typename S>
__device__ __forceinline__ void fetch_queries(Shared<S> &shared, const Place<S::CONSUMERS> &place,
                                              Cursor<S::Q_SLOTS> at, const vea_launch &launch,
                                              const hopper_plan &plan) {
#pragma unroll 1
    for (int consumer = 0; consumer < S::CONSUMERS; consumer++) {
        const BlockPlace &block = place.blocks[consumer];
        Barrier &full = shared.q_rings[consumer].full[at.slot];
        shared.q_rings[consumer].wait_empty(at);
        if (lane() == 0) {
            if (block.rows > 0) {
                expect_bytes(full, plan.q_box_rows * plan.block_heads * S::DIM * (launch.q ? 1 : 2));
                for_each_q_box<S>(place, block, launch, plan, [&](const Box &box, int offset) {
                    box.fetch_for_last_time(reinterpret_cast<char *>(shared.q[consumer][at.slot]) + offset,
                                            full);
                });
            }
            full.arrive();
        }
        __syncwarp();
    }
}

template <int Consumers>
__device__ __forceinline__ void wait_for_quantizer(const vea_launch &launch, const Place<Consumers> &place) {
    if (launch.progress.counts)
        wait_for_count(vea_count_of(&launch.progress, place.sequence.batch * launch.kv_heads + place.kv_head),
                       launch.progress.goal);
    else
        wait_for_last_kernel();
}

// The first job's Q comes while the quantizer works. Where a later one must wait for the last job to end, it
// does so in the L2.
template <typename S>
__device__ void load_queries(Shared<S> &shared, const vea_launch &launch, const hopper_plan &plan) {
    const bool q_waits = quantizes_q<S>(launch) ? !S::CODES_APART : S::Q_SLOTS == 1;
    uint32_t jobs = 0;
    follow_jobs(shared, [&](Cursor<JOB_SLOTS> at) {
        auto &job = shared.jobs[at.slot];
        if (jobs == 0)
            fetch_queries(shared, job.place, {}, launch, plan);
        else if (q_waits && lane() < S::CONSUMERS && job.place.blocks[lane()].rows > 0)
            for_each_q_box<S>(job.place, job.place.blocks[lane()], launch, plan,
                              [](const Box &box, int) { box.prefetch(); });
        wait_for_quantizer(launch, job.place);
        shared.quantized[at.slot].arrive();
        if (!quantizes_q<S>(launch))
            load_q_scales<S>(job, launch, plan);
        load_v_scales<S>(job, launch);
        arrive_with_floats(shared.job_ring.full[at.slot]);
        if (jobs > 0)
            fetch_queries(shared, job.place, q_cursor<S>(launch, jobs), launch, plan);
        jobs++;
    });
}

} // namespace vea::hopper
