// Stores a tile's clocks, in the builds that capture them.
#pragma once

#include "sm90/scheduler.cuh"

namespace vea::hopper {

// The consumers have no registers to spare for addresses, so they leave their stamps in shared memory. Each
// of a job's blocks gets the spans of all of them, and a lane stores one span for one block.
template <typename S>
__device__ void write_clocks(Shared<S> &shared, const vea_launch &launch, const Place<S::CONSUMERS> &place,
                             Cursor<S::STAGES> at) {
    constexpr int CONSUMERS = S::CONSUMERS, SLOTS = END_STAMP * CONSUMERS + 1;
    static_assert(SLOTS * CONSUMERS <= 32);
    const int slot = lane() % SLOTS, block = min(lane() / SLOTS, CONSUMERS - 1);
    const bool of_loader = slot == SLOTS - 1;
    const int who = of_loader ? CONSUMERS : slot % CONSUMERS, stamp = of_loader ? 0 : slot / CONSUMERS;
    const vea_sequence &sequence = place.sequence;
    const Recorder<S::BUILD> record{
        launch, sequence.batch, place.blocks[block].head,
        vea_first_piece(&launch.mask, sequence.index, sequence.first_row, BLOCK_ROWS) +
            place.blocks[block].first_row / BLOCK_ROWS};
    shared.stage_ring.empty[at.slot].wait(at.lap);
    const int64_t *stamps = &shared.stamps[at.slot][who][stamp];
    const uint32_t kinds = shared.steps[at.slot].kinds;
    if (lane() < SLOTS * CONSUMERS && Step::kind(kinds, block) && (of_loader || Step::kind(kinds, who)))
        record.track(slot, true).store(shared.steps[at.slot].tile, stamps[0], stamps[1]);
    shared.clocks_written[at.slot].arrive();
}

} // namespace vea::hopper
