// The warp that fetches K and V tiles, and tells the consumers what each is to them.
#pragma once

#include "sm90/scheduler.cuh"

namespace vea::hopper {

constexpr int LATE_STEPS = 2; // with those in the ring, time enough to place the next job and fetch its Q

__device__ __forceinline__ bool streams_bias(const BlockPlace &block, int tile) {
    if (tile < block.tiles.from || tile >= block.tiles.to)
        return false;
    const uint32_t mapped = block.kinds[tile];
    return (mapped >> 2 * block.hides_faint & 3) == VEA_BIASED_TILE && !(mapped & VEA_TILE_IS_HUGE);
}

__device__ __forceinline__ uint32_t notes_on(const BlockPlace &block, int tile) {
    if (!streams_bias(block, tile))
        return 0;
    return Step::STREAMS | (streams_bias(block, tile - 1) ? Step::LAST_STREAMED : 0) |
           (streams_bias(block, tile + 1) ? Step::NEXT_STREAMS : 0) |
           (block.kinds[tile] & VEA_TILE_HIDES ? Step::HIDES : 0);
}

// Consumers that skip different tiles are better left to drift apart.
template <typename S>
__device__ __forceinline__ Step step_for(const vea_launch &launch, const hopper_plan &plan,
                                         const Place<S::CONSUMERS> &place, int tile) {
    constexpr uint32_t EVERY = S::CONSUMERS == 3 ? 0x15 : 0x5;
    Step step{{1, 1, 1, 1}, tile, kinds_at(launch, place, tile)};
    if (!launch.tile_map.kinds || ((step.kinds | step.kinds >> 1) & EVERY) == EVERY)
        step.kinds |= Step::IN_TURNS;
#pragma unroll 1
    for (int consumer = 0; consumer < S::CONSUMERS && S::LOGITS && plan.bias.streams; consumer++)
        step.kinds |= notes_on(place.blocks[consumer], tile) << Step::notes_bit(consumer);
    const int ways = launch.k_scale.ways;
    const int64_t at =
        int64_t{place.sequence.batch * launch.kv_heads + place.kv_head} * launch.k_scale.count +
        (vea_first_piece(&launch.mask, place.sequence.index, place.sequence.first_key, TILE_KEYS) + tile) *
            ways;
#pragma unroll
    for (int way = 0; way < (S::WIDE ? 1 : 4); way++)
        if (launch.k_scale.data)
            step.k_scale[way] = launch.k_scale.data[at + (way & (ways - 1))];
    return step;
}

// It is NaN where one of K's scales is, for P cannot carry that.
template <int Consumers>
__device__ __forceinline__ float v_scale_for(const vea_launch &launch, const Place<Consumers> &place,
                                             const Step &step) {
    const vea_sequence &sequence = place.sequence;
    float scale = *vea_v_tile_scale_at(
        &launch, sequence.batch * launch.kv_heads + place.kv_head,
        vea_first_piece(&launch.mask, sequence.index, sequence.first_key, TILE_KEYS) + step.tile);
#pragma unroll
    for (const float k_scale : step.k_scale)
        scale = __fmaf_rn(k_scale, 0, scale);
    return scale;
}

template <typename S>
__device__ __forceinline__ void load_tile(Shared<S> &shared, Cursor<S::STAGES> at,
                                          const Place<S::CONSUMERS> &place, Step step,
                                          const vea_launch &launch, const hopper_plan &plan) {
    const vea_sequence &sequence = place.sequence;
    int64_t *stamps = shared.stamps[at.slot][S::CONSUMERS];
    Barrier &full = shared.stage_ring.full[at.slot], &v_landed = shared.v_landed[at.slot];
    if (S::BUILD != Build::PLAIN)
        stamps[0] = clock64();
    expect_bytes(full, TILE_KEYS * S::ROW_BYTES);
    expect_bytes(v_landed, TILE_KEYS * S::V_DIM);
    const int piece =
        vea_first_piece(&launch.mask, sequence.index, sequence.first_key, TILE_KEYS) + step.tile;
    Box{plan.v, piece * TILE_KEYS, 0, place.kv_head, sequence.batch}.fetch(&shared.v[at.slot], v_landed);
    if (S::K_SLOTS == 1)
        shared.k_free.wait(at.slot ^ 1);
    for (int subtile = 0; subtile < S::SUBTILES; subtile++)
        Box{plan.k, subtile * S::DIM / S::SUBTILES, sequence.first_key + step.tile * TILE_KEYS, place.kv_head,
            sequence.batch}
            .fetch(&shared.k[S::K_SLOTS > 1 ? at.slot : 0][subtile], full);
    if (S::BUILD != Build::PLAIN)
        stamps[1] = clock64();
    shared.steps[at.slot] = step;
    v_landed.arrive();
}

// A lane follows each consumer that visits the tile, which saves those their registers.
template <typename S>
__device__ __forceinline__ void change_v_units(Shared<S> &shared, int slot, Place<S::CONSUMERS> &place,
                                               float tile_scale) {
    if (lane() < S::CONSUMERS && Step::kind(shared.steps[slot].kinds, lane())) {
        vea_v_unit &unit = place.blocks[lane()].v_unit;
        const float factor = vea_follow_v_unit(&unit, tile_scale);
        shared.v_changes[slot][lane()] = {factor, unit.size};
    }
}

// Each lane brings one tile's step. Scales order as their bits do, with NaN on top.
template <typename S>
__device__ __forceinline__ void raise_k_steps(Place<S::CONSUMERS> &place, const Step &step, bool exists) {
    uint32_t own = 0;
#pragma unroll
    for (int way = 0; way < (S::WIDE ? 1 : 4); way++)
        own = max(own, __float_as_uint(fabsf(step.k_scale[way])));
#pragma unroll
    for (int consumer = 0; consumer < S::CONSUMERS; consumer++) {
        const bool visits = exists && Step::kind(step.kinds, consumer);
        const uint32_t largest = __reduce_max_sync(ALL_LANES, visits ? own : 0);
        // A consumer that has no tile left may be reading it already.
        if (BlockPlace &block = place.blocks[consumer]; lane() == 0 && largest)
            block.k_step = higher(block.k_step, __uint_as_float(largest));
    }
}

// Each lane looks up one of 32 tiles, and sends it off when its turn comes.
template <typename S>
__device__ void load_tiles(Shared<S> &shared, const vea_launch &launch, const hopper_plan &plan) {
    Cursor<S::STAGES> at;
    follow_jobs(shared, [&](Cursor<JOB_SLOTS> job_at) {
        auto &place = shared.jobs[job_at.slot].place;
        int early_steps = place.steps - LATE_STEPS;
        if (early_steps <= 0)
            shared.nearly_sent[job_at.slot].arrive();
        shared.quantized[job_at.slot].wait(job_at.lap);
        if (launch.progress.counts)
            show_global_to_async_proxy();
#pragma unroll 1
        for (int first = place.tiles.from; first < place.tiles.to; first += 32) {
            const bool exists = first + lane() < place.tiles.to;
            const Step step = step_for<S>(launch, plan, place, exists ? first + lane() : first);
            const float v_scale = launch.v_tile_scale ? v_scale_for(launch, place, step) : 1;
            if (launch.guard.blocks)
                raise_k_steps<S>(place, step, exists);
#pragma unroll 1
            for (uint32_t left = __ballot_sync(ALL_LANES, exists && step.kinds); left;
                 left &= left - 1, at.advance()) {
                (S::BUILD == Build::PLAIN ? shared.stage_ring.empty : shared.clocks_written)[at.slot].wait(
                    at.lap ^ 1);
                if (lane() == __ffs(left) - 1)
                    load_tile(shared, at, place, step, launch, plan);
                __syncwarp();
                if (launch.v_tile_scale)
                    change_v_units(shared, at.slot, place, __shfl_sync(ALL_LANES, v_scale, __ffs(left) - 1));
                shared.stage_ring.full[at.slot].arrive();
                if (--early_steps == 0)
                    shared.nearly_sent[job_at.slot].arrive();
            }
        }
    });
}

} // namespace vea::hopper
