// The warp that takes jobs and works out where they lie, while the last one runs.
#pragma once

#include "common/chain.cuh"
#include "sm90/guard_record.cuh"
#include "sm90/normalize.cuh"
#include "sm90/shared.cuh"

namespace vea::hopper {

// A tile's Step::kinds, but for IN_TURNS.
template <int Consumers>
__device__ __forceinline__ uint32_t kinds_at(const vea_launch &launch, const Place<Consumers> &place,
                                             int tile) {
    uint32_t kinds = 0;
#pragma unroll
    for (int consumer = 0; consumer < Consumers; consumer++) {
        const BlockPlace &block = place.blocks[consumer];
        if (tile >= block.tiles.from && tile < block.tiles.to)
            kinds |= (launch.tile_map.kinds ? block.kinds[tile] >> 2 * block.hides_faint & 3
                      : tile >= block.full.from && tile < block.full.to ? VEA_FULL_TILE
                                                                        : VEA_PARTIAL_TILE)
                     << 2 * consumer;
    }
    return kinds;
}

__device__ __forceinline__ bool faint_keys_vanish(const vea_launch &launch, int batch, int head,
                                                  int kv_head) {
    const vea_head_reach *reaches = launch.tile_map.reaches + batch * launch.heads;
    const uint32_t faint = faint_top_of(launch, batch, head);
    const int is_wide = vea_has_wide_qk(&launch);
    return faint && !launch.key_offset &&
           vea_faint_keys_vanish(
               &launch.mask, launch.head_dim, __uint_as_float(reaches[head].q[is_wide]),
               __uint_as_float(reaches[kv_head * (launch.heads / launch.kv_heads)].k[is_wide]),
               -__uint_as_float(~faint));
}

// Sets the band and the tiles of a block whose rows are known.
__device__ __forceinline__ void place_in_band(const vea_mask &mask, const vea_sequence &sequence,
                                              BlockPlace &block, vea_span allowed = {0, INT32_MAX}) {
    const int last = min(block.rows, BLOCK_ROWS) - 1, keys = sequence.keys;
    const int aligned = block.first_row + (mask.from_end ? keys - sequence.rows : 0);
    const vea_span band{max(aligned - mask.left, -BLOCK_ROWS),
                        min(aligned + 1, keys - mask.right) + mask.right};
    vea_span tiles = vea_tiles_of({max(band.from, 0), last < 0 ? 0 : min(band.to + last, keys)}, TILE_KEYS);
    tiles = {max(tiles.from, allowed.from), min(tiles.to, allowed.to)};
    block.band = band;
    block.tiles = tiles;
    block.full = {max((band.from + last + TILE_KEYS - 1) / TILE_KEYS, tiles.from),
                  min(band.to / TILE_KEYS, tiles.to)};
}

// The same with splits and a tile map.
__device__ __forceinline__ void place_tiles(const vea_launch &launch, const hopper_plan &plan,
                                            const vea_sequence &sequence, int kv_head, int part,
                                            BlockPlace &block) {
    const vea_mask &mask = launch.mask;
    const int last = min(block.rows, BLOCK_ROWS) - 1, keys = sequence.keys;
    place_in_band(mask, sequence, block,
                  launch.splits > 1 ? vea_part_tiles(&mask, &sequence, TILE_KEYS, launch.splits, part)
                                    : vea_span{0, INT32_MAX});
    const vea_span band = block.band;
    block.hides_faint = false;
    block.only_divides = plan.only_divides && block.rows == block.written_rows && min(band.to, keys) > 0 &&
                         band.from + last < keys;
    if (!launch.tile_map.kinds || last < 0)
        return;
    const int64_t index = mapped_block(launch.tile_map, sequence.batch, block.head, block.first_row);
    block.kinds = launch.tile_map.kinds + index * launch.tile_map.tiles;
    if (mask.bias.data)
        block.hides_faint = launch.tile_map.of_blocks[index].firm &&
                            faint_keys_vanish(launch, sequence.batch, block.head, kv_head);
}

// Under a tile map a job has a step for each tile that some block visits. The first run of steps that are
// full for all becomes each block's `full`, as if no tile were left out before or within it.
template <int Consumers>
__device__ __forceinline__ int count_steps(Place<Consumers> &place, const vea_launch &launch,
                                           vea_span tiles) {
    constexpr uint32_t ALL_FULL = VEA_FULL_TILE * (Consumers == 3 ? 0x15 : 0x5);
    constexpr int NONE = INT32_MAX / 2;
    vea_span run{NONE, NONE};
    int steps = 0;
    __syncwarp();
#pragma unroll 1
    for (int first = tiles.from; first < tiles.to; first += 32) {
        const uint32_t kinds = kinds_at(launch, place, first + lane()),
                       visited = __ballot_sync(ALL_LANES, kinds != 0);
        const int step = steps + __popc(visited & ((1u << lane()) - 1));
        run.from = __reduce_min_sync(ALL_LANES, kinds == ALL_FULL ? min(step, run.from) : run.from);
        run.to = __reduce_min_sync(
            ALL_LANES, kinds && kinds != ALL_FULL && step > run.from ? min(step, run.to) : run.to);
        steps += __popc(visited);
    }
    __syncwarp();
    if (lane() < Consumers)
        place.blocks[lane()].full = {tiles.from + min(run.from, steps), tiles.from + min(run.to, steps)};
    return steps;
}

// Whether the guard leaves a block to this launch. If so, the block gets its record.
__device__ __forceinline__ bool takes_block(const vea_launch &launch, const vea_sequence &sequence, int head,
                                            int first_row, BlockPlace &block) {
    const vea_guard &guard = launch.guard;
    vea_guard_block *record = &guard.blocks[vea_guard_index(&launch.mask, &sequence, head, first_row)];
    const vea_guard_block copy = read_record(record);
    uint32_t reasons = copy.reasons;
    block.record = record;
    block.limits = BlockLimits::of(launch, copy);
    if (guard.needs && !(reasons & VEA_SCREEN_REASONS)) {
        wait_for_last_kernel(); // the INT8 one, which may yet find a reason
        reasons = __ldcg(&record->reasons);
    }
    if (reasons & guard.skips)
        announce(guard, reasons);
    return vea_guard_takes(&guard, reasons);
}

// The whole warp calls it, and a lane places each block. Within a section the last rows come first: under a
// causal mask they take longest. The blocks go round by `turn` places, so that no one consumer always has
// the longest, or the only one. False for a job that packed sequences or the guard leave empty.
template <int Consumers>
__device__ __forceinline__ bool place_job(Place<Consumers> &place, const vea_launch &launch,
                                          const hopper_plan &plan, uint32_t job, int turn) {
    const vea_mask &mask = launch.mask;
    vea_span share{0, plan.job_blocks};
    if (job >= plan.whole_jobs) {
        const int cut = (job - plan.whole_jobs) / plan.cut_jobs;
        job -= cut * plan.cut_jobs.value;
        share = {cut ? plan.first_cut_blocks + cut - 1 : 0, plan.first_cut_blocks + cut};
    }
    const uint32_t section = min(job / plan.section_jobs, plan.last_section),
                   within = job - section * plan.section_jobs.value;
    const hopper_divisor &groups = section < plan.last_section ? plan.section_groups : plan.last_groups;
    const uint32_t in_group = within / groups, part = in_group / plan.row_jobs;
    const uint32_t group = section * plan.section_groups.value + within - in_group * groups.value,
                   of_batches = group / plan.batches_together, flat_head = of_batches * plan.group_heads;
    const uint32_t first_batch = flat_head / plan.heads, head = flat_head - first_batch * launch.heads,
                   batch = first_batch + group - of_batches * plan.batches_together.value,
                   kv_head = head / plan.kv_group;
    int number = in_group - part * plan.row_jobs.value;
    const vea_sequence sequence = vea_sequence_at(
        &mask, vea_sequence_of_piece(&mask, mask.cu_seqlens_q, batch, number, Consumers * BLOCK_ROWS));
    const int rows = written_rows(launch, sequence);
    if (mask.cu_seqlens_q) {
        number -= vea_first_piece(&mask, sequence.index, sequence.first_row, Consumers * BLOCK_ROWS);
        if (number < 0 || number * Consumers * BLOCK_ROWS >= rows)
            return false;
    }
    if (lane() == 0) {
        place.sequence = sequence;
        place.kv_head = kv_head;
        place.part = part;
    }

    // A block mask's runs of rows start from the first, and so must jobs that are to share their tiles.
    int last_block = (rows - 1) / BLOCK_ROWS;
    if (mask.block_mask.data && plan.group_blocks.value == 1)
        last_block += Consumers - 1 - last_block % Consumers;
    vea_span tiles{INT32_MAX, 0};
    bool has_block = false;
    if (lane() < Consumers) {
        BlockPlace &block = place.blocks[lane()];
        const int in_job = (lane() < turn ? turn : turn + Consumers) - 1 - lane();
        const uint32_t unit = number * plan.job_blocks + in_job, from_end = unit / plan.group_blocks;
        const int own_head = head + (unit - from_end * plan.group_blocks.value) * plan.block_heads;
        int first_row =
            (in_job >= share.from && in_job < share.to ? last_block - static_cast<int>(from_end) : -1) *
            BLOCK_ROWS;
        if (launch.guard.blocks && first_row >= 0 &&
            (first_row >= rows || !takes_block(launch, sequence, own_head, first_row, block)))
            first_row = -BLOCK_ROWS;
        has_block = first_row >= 0;
        block.head = own_head;
        block.k_step = 0;
        block.v_unit = vea_first_v_unit();
        block.first_row = first_row;
        block.rows = first_row < 0 ? 0 : sequence.rows - first_row;
        block.written_rows = first_row < 0 ? 0 : rows - first_row;
        block.has_plain_output = plan.plain_output && (!mask.cu_seqlens_q || block.rows >= BLOCK_ROWS);
        block.out = out_offset(launch, sequence, own_head, first_row);
        block.flat_row = flat_row(launch, sequence, own_head, first_row);
        place_tiles(launch, plan, sequence, kv_head, part, block);
        if (block.tiles.from < block.tiles.to)
            tiles = block.tiles;
    }
    if (!__any_sync(ALL_LANES, has_block))
        return false;
    tiles.to = __reduce_max_sync(ALL_LANES, tiles.to);
    tiles.from = min(__reduce_min_sync(ALL_LANES, tiles.from), tiles.to);
    const int steps = launch.tile_map.kinds ? count_steps(place, launch, tiles) : tiles.to - tiles.from;
    if (lane() == 0) {
        place.tiles = tiles;
        place.steps = steps;
    }
    return true;
}

template <typename S>
__device__ void schedule_jobs(Shared<S> &shared, const vea_launch &launch, const hopper_plan &plan) {
    Cursor<JOB_SLOTS> at;
    // Each block's last ticket is no job's, and the last of those wraps the counter to 0 for the next launch.
    const auto next_job = [&]() -> uint32_t {
        if (!launch.progress.counts)
            wait_for_last_kernel(); // which clears the counter
        const uint32_t tickets = plan.jobs - plan.dealt_jobs + gridDim.x;
        return uniform(lane() == 0 ? plan.dealt_jobs + atomicInc(launch.counter, tickets - 1) : 0);
    };

    for (uint32_t job = plan.dealt_jobs ? blockIdx.x : next_job(); job < plan.jobs; job = next_job()) {
        auto &place = shared.jobs[at.slot].place;
        if (!place_job(place, launch, plan, job, S::TAKES_TURNS ? 0 : at.slot))
            continue;
        __syncwarp();
        shared.placed[at.slot].arrive();
        shared.nearly_sent[at.slot].wait(at.lap); // so that the next job goes to the SM that is free first
        at.advance();
        shared.job_ring.wait_empty(at);
    }
    if (lane() == 0)
        shared.jobs[at.slot].place.steps = -1;
    shared.placed[at.slot].arrive();
    // The stream must not go on while the quantizer ends. The other thread blocks make room for the next
    // kernel.
    if (blockIdx.x == 0)
        wait_for_last_kernel();
}

// Calls `visit(at)` for each job, as soon as its place is known.
template <typename S, typename Visit> __device__ void follow_jobs(Shared<S> &shared, Visit visit) {
    for (Cursor<JOB_SLOTS> at;; at.advance()) {
        shared.placed[at.slot].wait(at.lap);
        if (shared.jobs[at.slot].place.steps < 0)
            return;
        visit(at);
        shared.job_ring.empty[at.slot].arrive();
    }
}

} // namespace vea::hopper
