// How one warp of a coder fetches that coder's tiles. It never waits for a buffer before the coder needs it,
// so it may run on into later jobs.
#pragma once

#include "common/chain.cuh"
#include "sm90/short/jobs.cuh"

namespace vea::hopper::in_one_launch {

template <int Dim, bool IsV> struct Fetcher {
    using Own = Memory<Dim>;

    Own &shared;
    const Arguments &given;
    uint32_t jobs; // that it has not begun
    Cursor<Own::BUFFERS> at;
    int batch = 0, kv_head = 0;
    vea_span tiles{}; // that are left there
    int ahead = 0;    // tiles that are fetched, and that the coder has not started on

    __device__ bool find_tile() {
        if (tiles.from < tiles.to || !jobs)
            return tiles.from < tiles.to;
        const JobPlace place(given, jobs);
        batch = place.batch, kv_head = place.kv_head, tiles = place.tiles();
        jobs &= jobs - 1;
        return true;
    }

    __device__ bool claim_buffer() const {
        if (ahead > 0)
            return uniform(shared.stage_ring.empty[at.slot].is_past(at.lap ^ 1));
        shared.stage_ring.wait_empty(at);
        return true;
    }

    // The L2 drops these tiles first, or they would drive out the kernel's code.
    __device__ void fetch_tile() const {
        Barrier &landed = shared.landed[at.slot];
        wait_for_last_kernel();
        if (lane() == 0) {
            expect_bytes(landed, sizeof shared.k[0]);
#pragma unroll
            for (int box = 0; box < Own::BOXES; box++)
                Box{IsV ? given.plan.v : given.plan.k, box * HOPPER_BOX_CHANNELS, tiles.from * TILE_KEYS,
                    kv_head, batch}
                    .fetch_for_last_time(&shared.k[at.slot][box], landed);
            landed.arrive();
        }
        __syncwarp();
    }

    __device__ void get_ahead(int most) {
#pragma unroll 1
        for (; ahead < most && find_tile() && claim_buffer(); ahead++) {
            fetch_tile();
            tiles.from++, at.advance(), at.advance();
        }
    }
};

} // namespace vea::hopper::in_one_launch
