// The warp that adds the guard's probes to each tile of V. The KV loader has no time for it.
#pragma once

#include "sm90/clock_writer.cuh"
#include "sm90/guard_probes.cuh"

namespace vea::hopper {

// It also writes the clocks, of a tile as far back as the ring allows.
template <typename S> __device__ void probe_tiles(Shared<S> &shared, const vea_launch &launch) {
    constexpr int LAG = S::BUILD == Build::PLAIN ? 0 : S::STAGES - 1;
    Cursor<S::STAGES> at, clocked;
    follow_jobs(shared, [&](Cursor<JOB_SLOTS> job_at) {
        const auto &place = shared.jobs[job_at.slot].place;
        const int steps = place.steps;
#pragma unroll 1
        for (int step = 0; step < steps + LAG; step++) {
            if (step < steps) {
                shared.v_landed[at.slot].wait(at.lap);
                write_probes<S::V_DIM>(shared.v[at.slot].bytes, shared.steps[at.slot].tile == 0);
                show_to_async_proxy();
                shared.stage_ring.full[at.slot].arrive();
                at.advance();
            }
            if (LAG > 0 && step >= LAG) {
                write_clocks(shared, launch, place, clocked);
                clocked.advance();
            }
        }
    });
}

} // namespace vea::hopper
