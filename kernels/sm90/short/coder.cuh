// A warpgroup that fetches tiles of the caller's K or V, and codes each where it has landed. The first
// takes K and the second V, and their tiles lie in the buffers by turns.
#pragma once

#include "quantize/tile_coder.cuh"
#include "sm90/guard_probes.cuh"
#include "sm90/short/fetcher.cuh"
#include "sm90/short/opener.cuh"

namespace vea::hopper::in_one_launch {

template <int Dim, bool Bf16, bool IsV> struct Coder {
    using Own = Memory<Dim>;
    using Job = typename Own::Job;
    using Tiles = quantize::TileCoder<Bf16, Dim / RUN>;

    static constexpr int FETCHING_WARP = IsV         ? 3
                                         : Dim == 64 ? 2
                                                     : 0; // which has least to do while a job opens

    Own &shared;
    const Arguments &given;
    Tiles tiles{FIRST_CODER + IsV, static_cast<int>(threadIdx.x % 128), shared.exchanged[IsV]};
    const int warp = uniform(tiles.thread / 32);
    Cursor<Own::BUFFERS> at{IsV};
    Cursor<JOB_SLOTS> job_at;

    __device__ const typename Tiles::Tile &landed_tile() const {
        return reinterpret_cast<const typename Tiles::Tile &>(shared.k[at.slot]);
    }

    // Of the block that the lane follows.
    __device__ bool visits(const Job &job, int tile) const {
        const vea_span own = job.place.blocks[lane() % JOB_BLOCKS].tiles;
        return (lane() < given.plan.job_blocks) & (tile >= own.from) & (tile < own.to);
    }

    // Gives the scale of the warp's group. The codes of keys past the last mean nothing.
    __device__ float code_keys(const Job &job, int tile) {
        const quantize::Channels mean(job.k_mean, tiles.run());
        const int keys = given.launch.kv_len - tile * TILE_KEYS;
        const float reach =
            tiles.reach(tiles.range_of_first_keys(landed_tile(), keys), mean, given.launch.k_scale.ways);
        const Scale own = Scale::to_int8(full_scale(reach, given.call.k_clip));
        uint8_t *codes = shared.k[at.slot][0].at(tiles.row(0), tiles.run() * RUN);
        tiles.for_each_row(landed_tile(), [&](int first, int step, const typename Tiles::Run &run) {
            *reinterpret_cast<uint2 *>(codes + (first + step) * 128) =
                Tiles::key_codes(run, mean, own.factor);
        });
        return own.scale;
    }

    __device__ void ready_k(Job &job, int tile) {
        const float scale = uniform(job.is_wide) ? 1 : code_keys(job, tile);
        if (lane() == 0)
            shared.steps[at.slot].k_scale[warp] = scale;
        if (tiles.thread == 0)
            shared.steps[at.slot].tile = tile;
        if (visits(job, tile)) // scales order as their bits do, with NaN on top
            atomicMax(reinterpret_cast<uint32_t *>(&job.place.blocks[lane()].k_step), __float_as_uint(scale));
    }

    __device__ void ready_v(Job &job, int tile) {
        static_assert(Tiles::TurnedValues::ARE_HELD, "the codes overwrite the tile");
        const uint32_t thread = fresh_thread() % 128;
        const typename Tiles::TurnedValues values(landed_tile(), job.v_factors, thread);
        float scale;
        const float factor =
            quantize::settle_tile_scale(tiles.largest_in_coder(values.largest), given.call.v_range, &scale);
        auto &codes = shared.v[at.slot];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint8_t *first = codes.at(thread / 32 * RUN + thread % 8, 64 * half + thread % 32 / 8 * 16);
#pragma unroll
            for (int n = 0; n < values.RUNS; n++)
                store_matrices(first + 4 * n * RUN * TILE_KEYS, values.codes(n, half, factor));
        }
        reinterpret_cast<uint32_t *>(codes.bytes[Dim])[thread] = FOUR_ONES;
        tiles.sync();
        if (warp == 2)
            write_probes<Dim>(codes.bytes, tile == 0);
        if (warp == 1 && visits(job, tile))
            shared.v_changes[at.slot][lane()].factor =
                vea_follow_v_unit(&job.place.blocks[lane()].v_unit, scale);
    }

    // Each thread stands in for one of each such block's. It does so last, since they may be all the blocks.
    __device__ void release_for_ended_blocks(const Job &job, int tile) const {
        const bool has_ended = tile >= job.place.blocks[lane() % JOB_BLOCKS].tiles.to;
        if (const int ended = __popc(__ballot_sync(ALL_LANES, has_ended & (lane() < given.plan.job_blocks))))
            asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(
                             shared_address(&shared.stage_ring.empty[at.slot])),
                         "r"(ended)
                         : "memory");
    }

    __device__ void code_job(Fetcher<Dim, IsV> &fetcher, uint32_t jobs, bool redoes) {
        Job &job = shared.jobs[job_at.slot];
        if (warp == FETCHING_WARP) // at first, more would hold up the sample, and V can wait for it
            fetcher.get_ahead(jobs & 1 ? !IsV : Own::BUFFERS);
        shared.job_ring.wait_empty(job_at);
        Opener<Dim, Bf16>{shared, job, given, jobs, redoes}.template open<IsV>(
            warp, shared.job_ring.full[job_at.slot], at);
        if (IsV && warp == FETCHING_WARP)
            fetcher.get_ahead(1);
        shared.job_ring.wait_full(job_at);
        const int end = uniform(job.place.tiles.to);
#pragma unroll 1
        for (int tile = uniform(job.place.tiles.from); tile < end; tile++, at.advance(), at.advance()) {
            if (warp == FETCHING_WARP) {
                fetcher.get_ahead(2);
                fetcher.ahead--;
            }
            if (Own::BUFFERS % 2) // or the other coder's tile could be taken for this one
                shared.stage_ring.wait_empty(at);
            shared.landed[at.slot].wait(at.lap);
            if constexpr (IsV)
                ready_v(job, tile);
            else
                ready_k(job, tile);
            __syncwarp();
            show_to_async_proxy();
            shared.stage_ring.full[at.slot].arrive();
            release_for_ended_blocks(job, tile);
        }
        job_at.advance();
    }

    __device__ void run() {
        in_two_passes(shared, given.plan, [&](uint32_t jobs, bool redoes) {
            Fetcher<Dim, IsV> fetcher{shared, given, jobs, at};
#pragma unroll 1
            for (; jobs; jobs &= jobs - 1)
                code_job(fetcher, jobs, redoes);
        });
    }
};

} // namespace vea::hopper::in_one_launch
