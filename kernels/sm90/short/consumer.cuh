// A warpgroup that computes blocks of 64 rows, with the long kernel's stages. The consumers take the blocks
// in turn, from one job on into the next, and each fetches its own Q.
#pragma once

#include "sm90/consumer.cuh"
#include "sm90/short/jobs.cuh"
#include "sm90/short/verdict.cuh"

namespace vea::hopper::in_one_launch {

// Many last tiles end within so many keys, as with 77, 197 or 577 in all. At size 64 a softmax of their own
// is worth its room in the instruction cache.
constexpr int FEW_KEYS = 80;

// From a tile's K to its P. A jump mostly misses the instruction cache, so the usual tiles take only one.
template <typename S>
__device__ __forceinline__ void weigh_tile(Block<S> &block, uint32_t slot, bool is_cut, Codes &p) {
    Scores<Score<S>> scores;
    float slope[2];
    find_scores(block, scores, slope, slot, [] {});
    if (is_cut) {
        const Edge<S> edge{block, slot};
        const vea_span bands[] = {edge.band(0), edge.band(1)};
        const bool is_flat = !S::WIDE && __any_sync(ALL_LANES, edge.is_too_flat());
        const bool sees_few =
            (max(bands[0].to, bands[1].to) <= FEW_KEYS) & (max(bands[0].from, bands[1].from) <= 0);
        if (S::DIM == 64 && !is_flat & __all_sync(ALL_LANES, sees_few)) {
            edge.template hide<true>(scores, slope, bands);
            return weigh<false, FEW_KEYS / 4>(block, scores, slope, {}, p);
        }
        if (is_flat)
            return weigh<true>(block, scores, slope,
                               {edge.visible_keys(bands[0]), edge.visible_keys(bands[1])}, p);
        edge.hide(scores, slope, bands);
    }
    weigh<false>(block, scores, slope, {}, p);
}

// A block releases the buffers of the tiles before its own too. For those after, the coders do.
template <typename S> __device__ __forceinline__ void add_job_tiles(Block<S> &block) {
    auto &ring = block.shared.stage_ring;
    const BlockPlace &place = block.place();
    Cursor<S::K_SLOTS> at = block.job().first_buffer;
    at = {static_cast<uint32_t>(uniform(at.slot)), static_cast<uint32_t>(uniform(at.lap))};
#pragma unroll 1
    for (int tile = uniform(block.job().place.tiles.from); tile < uniform(place.tiles.to); tile++) {
        if (uniform(tile < place.tiles.from)) {
            for (int item = 0; item < 2; item++, at.advance())
                ring.wait_full(at), block.release(at.slot);
            continue;
        }
        const bool is_cut = uniform(tile < place.full.from || tile >= place.full.to);
        Codes p;
        ring.wait_full(at);
        weigh_tile(block, at.slot, is_cut, p);
        pin(p);
        block.release(at.slot);
        at.advance();
        ring.wait_full(at);
        add_values<true>(block, p, at.slot, [] {});
        at.advance();
    }
}

template <int Dim, bool Bf16> struct Consumer {
    Memory<Dim> &shared;
    const Arguments &given;
    const int number;
    Cursor<JOB_SLOTS> job_at;
    uint32_t q_lap = 0;

    // One of a job's blocks, and the jobs from that one on.
    struct Next {
        uint32_t jobs;
        int block;
    };

    __device__ Next after(Next own) const {
        const int blocks = given.plan.job_blocks, later = own.block + min(blocks, Memory<Dim>::CONSUMERS);
        return later < blocks ? Next{own.jobs, later} : Next{own.jobs & own.jobs - 1, later - blocks};
    }

    // A block that the head lacks gets zeros.
    __device__ void fetch_q(Next next) const {
        if (next.jobs && fresh_thread() % 128 == 0) {
            const JobPlace place(given, next.jobs);
            wait_for_last_kernel();
            expect_bytes(shared.q_landed[number], sizeof shared.q[0]);
            for (int box = 0; box < Memory<Dim>::BOXES; box++)
                place.q_box(next.block, box)
                    .fetch_for_last_time(&shared.q[number][0][box], shared.q_landed[number]);
            shared.q_landed[number].arrive();
        }
        __syncwarp();
    }

    // In a block's last warps there may be none.
    __device__ static bool has_rows(const BlockPlace &place) {
        return uniform(place.rows > static_cast<int>(fresh_thread() / 32 % 4 * WARP_ROWS));
    }

    // The rows past the last are zeros, which are their own codes and change no scale.
    template <typename S> __device__ void ready_q(Block<S> &block) const {
        float2 &q_scale = shared.jobs[job_at.slot].q_scale[number][fresh_thread() % 128 / 4];
        if (!S::WIDE && has_rows(block.place())) {
            const QQuantizer<Shape<Dim, false>> queries(shared.q[number]);
            __syncwarp();
            queries.template code_plainly<Bf16>(shared.q[number][0], BLOCK_ROWS, given.launch, given.plan,
                                                q_scale);
            show_to_async_proxy();
        } else if (fresh_thread() % 4 == 0) {
            q_scale = {1, 1};
        }
        S::WIDE ? __syncwarp() : block.sync_warps();
        start_rows(block, q_scale);
    }

    // A block that gets a second pass may fail there, so any reason counts.
    __device__ void report(Next own, uint32_t reason) const {
        if ((!reason && after(own).jobs) || !given.launch.guard.blocks || fresh_thread() % 128)
            return;
        if (reason & VEA_QK16_REASONS)
            atomicOr(&shared.noisy_jobs, own.jobs & -own.jobs);
        if (reason)
            Verdict{given}.add(reason);
        if (!after(own).jobs)
            Verdict{given}.close(number);
    }

    template <bool Wide> __device__ __forceinline__ void attend(const vea_launch &launch, Next own) const {
        Block<Shape<Dim, Wide>> block{shared, launch, given.plan, number, static_cast<int>(job_at.slot),
                                      {},     0,      own.block};
        ready_q(block);
        add_job_tiles(block);
        block.sync_warps();
        fetch_q(after(own));
        if (uniform(block.place().rows) <= 0)
            return report(own, 0);
        // P cannot carry a NaN of K's scales, so V's unit does.
        const auto with_k = [&](float unit) { return __fmaf_rn(block.place().k_step, 0, unit); };
        const KeptRow row =
            kept_row(block, {with_k(block.place().v_unit.size), with_k(block.place().v_unit.least)});
        if (launch.guard.blocks)
            report(own, check_block(block, row));
        if (has_rows(block.place()))
            store_block(block, row);
    }

    __device__ void run() {
        in_two_passes(shared, given.plan, [&](uint32_t jobs, bool) {
            Next own{number < given.plan.job_blocks ? jobs : 0, number};
            fetch_q(own);
#pragma unroll 1
            while (own.jobs) {
                shared.job_ring.wait_full(job_at);
                shared.q_landed[number].wait(q_lap);
                q_lap ^= 1;
                if (uniform(shared.jobs[job_at.slot].is_wide))
                    attend<true>(given.call.qk16, own);
                else
                    attend<false>(given.launch, own);
                shared.job_ring.empty[job_at.slot].arrive();
                if (after(own).jobs != own.jobs)
                    job_at.advance();
                own = after(own);
            }
        });
        wait_for_stored_boxes();
    }
};

} // namespace vea::hopper::in_one_launch
