// How the coders open a job. Three of their warps, or pairs of warps, sample the KV head's Q, K and V, as
// quantize/sample.cu does. Another places the blocks, and then starts their records.
#pragma once

#include "quantize/sample.cuh"
#include "sm90/scheduler.cuh"
#include "sm90/short/jobs.cuh"
#include "sm90/short/verdict.cuh"

namespace vea::hopper::in_one_launch {

template <int Dim, bool Bf16> struct Opener {
    using Own = Memory<Dim>;
    static constexpr int PLACING_WARP = 2; // of V's coder

    Own &shared;
    typename Own::Job &job;
    const Arguments &given;
    const uint32_t jobs; // this one, and those after it
    const bool redoes;
    const JobPlace place{given, jobs};

    __device__ bool screens() const {
        return given.launch.guard.blocks && !redoes;
    }

    __device__ quantize::Sample read_sample(quantize::Operand operand, int channel, bool sums) const {
        using namespace quantize;
        const vea_screen_job &screen = given.call.screen;
        const vea_floats &source = operand == Q ? screen.q : operand == K ? screen.k : screen.v;
        const uint32_t group = given.plan.kv_group.value;
        const int row = vea_sampled_key({0, operand == Q ? given.launch.q_len : given.launch.kv_len}, lane());
        // Q's samples take the heads of the group in turn.
        const uint32_t in_group = operand == Q ? lane() - lane() / given.plan.kv_group * group : 0;
        const uint32_t own_run = (in_group * source.stride[1] + row * source.stride[2]) / RUN;
        const uint16_t *first =
            static_cast<const uint16_t *>(source.data) + channel +
            row_offset(source, place.batch, place.kv_head * (operand == Q ? group : 1), 0);
        asm("" : "+l"(first)); // or each row's address takes three instructions
        wait_for_last_kernel();
        const auto pair = [&](int sample) {
            return __ldcg(&reinterpret_cast<const uint4 *>(first)[__shfl_sync(ALL_LANES, own_run, sample)].x);
        };
        return Sample::of_pairs<Bf16, SAMPLES>(pair, ~0u, sums, operand == V);
    }

    __device__ void sample(quantize::Operand operand, int box) const {
        using namespace quantize;
        const vea_launch &launch = given.launch;
        const int channel = box * HOPPER_BOX_CHANNELS + 2 * lane();
        const bool exists = channel < (operand == V ? launch.v_dim : launch.head_dim),
                   sums = operand == K ? given.call.centres_k : operand == V;
        const Sample read = read_sample(operand, exists ? channel : 0, sums),
                     sample = exists ? read : Sample{};
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if (operand == K) {
                job.k_mean[channel + i] = sample.k_mean(i, SAMPLES);
            } else if (operand == V) {
                job.v_scale[channel + i] = sample.v_scale(i);
                job.v_factors[channel + i] = __frcp_rn(sample.v_scale(i));
            }
        }
        const float2 sizes = sample.sizes(operand, operand == K && given.call.screen.smooth_k);
        if (operand == V)
            reinterpret_cast<float2 &>(job.v_sizes[channel]) = sizes;
        if (screens())
            shared.sizes[operand].add(sizes);
    }

    // A lane places each block.
    __device__ void place_blocks() const {
        const vea_launch &launch = given.launch;
        const vea_sequence sequence = place.sequence();
        if (lane() == 0) {
            job.place.sequence = sequence;
            job.place.kv_head = place.kv_head;
            job.place.tiles = place.tiles();
        }
        if (lane() >= given.plan.job_blocks)
            return;
        BlockPlace &block = job.place.blocks[lane()];
        block.head = place.head(lane());
        block.first_row = place.first_row(lane());
        const bool takes =
            block.first_row >= 0 &&
            (!redoes || takes_block(given.call.qk16, sequence, block.head, block.first_row, block));
        block.rows = takes ? sequence.rows - block.first_row : 0;
        block.k_step = 0;
        block.v_unit = vea_first_v_unit();
        place_in_band(launch.mask, sequence, block);
        if (const uint32_t later = jobs & jobs - 1)
            for (int box = 0; box < Own::BOXES; box++)
                JobPlace(given, later).q_box(lane(), box).prefetch();
    }

    __device__ void start_records(const vea_guard_block &record) const {
        const vea_launch &launch = given.launch;
        const vea_sequence sequence = place.sequence();
        if (BlockPlace &block = job.place.blocks[lane() % JOB_BLOCKS];
            lane() < given.plan.job_blocks && block.rows) {
            block.record =
                &launch.guard.blocks[vea_guard_index(&launch.mask, &sequence, block.head, block.first_row)];
            *block.record = record;
            block.limits = BlockLimits::of(launch, record);
        }
    }

    __device__ int place_and_count_values() const {
        const vea_floats &v = given.call.screen.v;
        const int keys = given.launch.kv_len;
        const uint16_t *row = static_cast<const uint16_t *>(v.data) +
                              row_offset(v, place.batch, place.kv_head, vea_sampled_key({0, keys}, lane()));
        wait_for_last_kernel();
        const uint2 probed = __ldcg(reinterpret_cast<const uint2 *>(row + VEA_FIRST_PROBE));
        place_blocks();
        __syncwarp();
        return quantize::count_values(quantize::find_twins<Bf16>(probed), ~0u, keys);
    }

    // `warp` counts in its coder, whose first buffer in this job is `at`.
    template <bool IsV> __device__ void open(int warp, Barrier &opened, Cursor<Own::BUFFERS> at) const {
        const bool places = IsV && warp == PLACING_WARP;
        const int box = 1 - warp % 2;
        int values = 0;
        if (places)
            values = place_and_count_values();
        else if (box < Own::BOXES && (!IsV || warp < 2))
            sample(IsV ? quantize::V : warp < 2 ? quantize::Q : quantize::K, box);
        __syncwarp();
        sync_threads(ALL_CODERS, 128 * CODERS);
        if (!places)
            return;
        const vea_launch &launch = given.launch;
        const vea_guard_block record =
            screens() ? quantize::first_record(launch, given.call.screen, shared.sizes, launch.q_len, values)
                      : vea_guard_block{};
        __syncwarp();
        if (lane() < 3)
            shared.sizes[lane()] = quantize::Sizes::none();
        if (lane() == 0) {
            job.is_wide = redoes || record.reasons || vea_has_wide_qk(&launch);
            job.first_buffer = at.before();
            if (record.reasons & VEA_FULL_REASONS)
                Verdict{given}.add(record.reasons);
        }
        opened.arrive();
        if (screens()) // the consumers need them only after the V that this warp codes
            start_records(record);
        __syncwarp();
    }
};

} // namespace vea::hopper::in_one_launch
