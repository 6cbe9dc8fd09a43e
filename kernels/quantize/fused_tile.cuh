// What a worker of fused.cu does with a tile of 16-bit K or V that lies in shared memory.
#pragma once

#include "common/tma.cuh"
#include "quantize/codes.cuh"
#include "quantize/summary.cuh"
#include "quantize/tile_coder.cuh"

namespace vea::quantize {

// A branch would let the compiler skip the work that makes the value.
__device__ __forceinline__ void store_if(bool stores, uint2 *place, uint2 value) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.u32 [%1], {%2, %3}; }" ::"r"(uint32_t{stores}),
        "l"(place), "r"(value.x), "r"(value.y));
}

__device__ __forceinline__ void store_if(bool stores, uint4 *place, uint4 value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.u32 [%1], {%2, %3, %4, %5}; }" ::"r"(
                     uint32_t{stores}),
                 "l"(place), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

// One tile on its way to a worker.
template <int Channels> struct Step {
    alignas(16) float mean[Channels], factors[Channels]; // from the head's summary
    bool counts[ROWS];                                   // unless all_count
    bool is_v, all_count;
    bool ends_item, stops;
    int flat_head, piece;
    int first_key; // in the tensor
    int rows;      // up to the sequence's end, with its padding; 0 or less for no tile
};

template <bool Bf16, int Runs> struct Worker : TileCoder<Bf16, Runs> {
    using Coder = TileCoder<Bf16, Runs>;
    using Coder::key_in_group, Coder::largest_in_coder, Coder::row, Coder::run, Coder::run_at, Coder::thread;
    using typename Coder::Run, typename Coder::Tile, typename Coder::TurnedValues;
    static constexpr int CHANNELS = Runs * RUN;
    using OwnStep = Step<CHANNELS>;

    const vea_launch &launch;
    const vea_quantize_job &job;

    // ---- K ----

    __device__ Scale settle_k_scale(const OwnStep &step, float largest, int way, bool stores) const {
        const vea_row_scales &scales = launch.k_scale;
        const Scale own = Scale::to_int8(full_scale(largest, job.k_clip));
        if (stores && step.rows > 0 && way < scales.ways)
            const_cast<float *>(
                scales.data)[int64_t{step.flat_head} * scales.count + step.piece * scales.ways + way] =
                own.scale;
        return own;
    }

    __device__ uint2 *k_codes(const OwnStep &step, int row) const {
        return static_cast<uint2 *>(job.k_codes) +
               (int64_t{step.flat_head} * launch.kv_len + step.first_key + row) * (launch.padded_dim / RUN);
    }

    template <typename Counts> __device__ void code_k(const OwnStep &step, const Tile &tile, Counts counts) {
        const Channels mean(step.mean, run());
        const float largest = this->reach(this->range_of_keys(tile, counts), mean, launch.k_scale.ways);
        const float factor = settle_k_scale(step, largest, thread / 32, thread % 32 == 0).factor;

        const int row_runs = Runs < 32 ? Runs : launch.padded_dim / RUN,
                  rows = (run() < row_runs ? step.rows : 0) - row(0);
        uint2 *codes = k_codes(step, row(0)) + run();
        this->for_each_row(tile, [&](int first, int at, const Run &own) {
            const uint2 words = Coder::key_codes(own, mean, factor);
            store_if(at < rows - first, codes + first * row_runs + at * row_runs,
                     counts(row(0) + first + at) ? words : uint2{});
        });
    }

    // Balanced or rotated. The worker takes one group at a time, and a quad one of its keys.
    __device__ void code_changed_k(const OwnStep &step, const Tile &tile) {
        constexpr int OWN_RUNS = Runs / 4;
#pragma unroll 1
        for (int way = 0; way < 4; way++) {
            const int thread = unhoisted(this->thread), own_row = 2 * way + key_in_group(thread / 4);
            const bool counts = step.all_count || step.counts[own_row];
            float x[OWN_RUNS][RUN], largest = 0;
#pragma unroll
            for (int n = 0; n < OWN_RUNS; n++) {
                const Run own = run_at(tile, own_row, 4 * n + thread % 4);
                const Channels mean(step.mean, 4 * n + thread % 4);
#pragma unroll
                for (int i = 0; i < RUN; i++)
                    x[n][i] = __fsub_rn(own[i], mean[i]);
            }
            change_row(x, step.factors, thread % 4, launch.head_dim, launch.q_recipe.rotate);
#pragma unroll
            for (int i = 0; i < OWN_RUNS * RUN; i++)
                largest = higher(largest, fabsf(x[i / RUN][i % RUN]));
            const float factor =
                settle_k_scale(step, largest_in_coder(counts ? largest : 0), way, thread == 0).factor;
            uint2 *codes = k_codes(step, own_row) + thread % 4;
#pragma unroll
            for (int n = 0; n < OWN_RUNS; n++)
                if (own_row < step.rows && 4 * n * RUN < launch.padded_dim)
                    codes[4 * n] = counts
                                       ? uint2{to_i8x4<false>(x[n], factor), to_i8x4<false>(x[n] + 4, factor)}
                                       : uint2{};
        }
    }

    // ---- V ----

    __device__ void clear_hidden_values(const OwnStep &step, const Tile &tile) const {
#pragma unroll 1
        for (int r = 0; r < Runs; r++)
            if (!step.counts[row(r)])
                run_at(tile, row(r), run()) = {};
        this->sync();
    }

    // The codes pass through the place where the run lay, and so leave in whole cache lines. There, a
    // channel's group of 16 keys takes the place of one key's run.
    struct Passage {
        uint32_t in[2], out[2]; // a lane's addresses for the warp's first run

        __device__ Passage(const Tile &tile, uint32_t thread) {
            const uint32_t lane = thread % 32;
            const auto place = [&](uint32_t channel, uint32_t group) {
                return shared_address(&run_at(tile, 8 * channel + (group ^ channel), thread / 32));
            };
#pragma unroll
            for (int half = 0; half < 2; half++)
                in[half] = place(lane % 8, 4 * half + lane / 8),
                out[half] = place(4 * half + lane / 8, lane % 8);
        }
    };

    __device__ static void store_run(const Passage &passage, const TurnedValues &values, int n,
                                     float tile_factor, uint8_t *packed, int64_t padded_keys, bool stores) {
        const auto place = [&](uint32_t first) {
            return __cvta_shared_to_generic(TurnedValues::later_run(first, n));
        };
        __syncwarp();
#pragma unroll
        for (int half = 0; half < 2; half++)
            store_matrices(place(passage.in[half]), values.codes(n, half, tile_factor));
        __syncwarp();
#pragma unroll
        for (int half = 0; half < 2; half++)
            store_if(stores, reinterpret_cast<uint4 *>(packed + half * 4 * padded_keys),
                     *static_cast<const uint4 *>(place(passage.out[half])));
    }

    __device__ void code_v(const OwnStep &step, const Tile &tile) {
        if (!step.all_count)
            clear_hidden_values(step, tile);
        const uint32_t thread = unhoisted(this->thread) % uint32_t{CODER_THREADS};
        TurnedValues values(tile, step.factors, thread);
        const float *scale = vea_v_tile_scale_at(&launch, step.flat_head, step.piece);
        const float tile_factor = settle_tile_scale(largest_in_coder(values.largest), job.v_range,
                                                    thread == 0 && step.rows > 0 ? scale : nullptr);
        const Passage passage(tile, thread);
        const int runs = step.rows > 0 ? launch.padded_v_dim / RUN - thread / 32 : 0;
        uint8_t *packed =
            const_cast<uint8_t *>(launch.v) +
            (int64_t{step.flat_head} * launch.padded_v_dim + thread / 32 * RUN + thread % 32 / 8) *
                launch.padded_keys +
            step.piece * ROWS + thread % 8 * 16;
#pragma unroll
        for (int n = 0; n < TurnedValues::RUNS; n++, packed += int64_t{4 * RUN} * launch.padded_keys) {
            if (!TurnedValues::ARE_HELD)
                values.load(n);
            store_run(passage, values, n, tile_factor, packed, launch.padded_keys, 4 * n < runs);
        }
        show_to_async_proxy();
    }

    __device__ void code(const OwnStep &step, const Tile &tile) {
        if (step.is_v)
            code_v(step, tile);
        else if (CHANNELS <= VEA_FUSED_CHANGED_CHANNELS && launch.q_recipe.factors)
            code_changed_k(step, tile);
        else if (step.all_count) // the usual tile needs no test of its rows
            code_k(step, tile, [](int) { return true; });
        else
            code_k(step, tile, [&](int row) { return step.counts[row]; });
    }
};

} // namespace vea::quantize
