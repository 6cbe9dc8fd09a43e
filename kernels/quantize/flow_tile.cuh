// What a worker of flow.cu does with a tile of 16-bit K or V that lies in shared memory.
#pragma once

#include <type_traits>

#include "common/tma.cuh"
#include "quantize/codes.cuh"
#include "quantize/summary.cuh"
#include "quantize/values.cuh"

namespace vea::quantize {

constexpr int WORKER_THREADS = 128;

enum class Task { SURVEY, SUMMARISE, CODE, STOP };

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
    alignas(16) float mean[Channels], factors[Channels]; // these and `sound` are from the head's summary
    int32_t sound;
    bool counts[ROWS]; // unless all_count
    Task task;
    bool is_v, all_count;
    bool ends_item;
    int flat_head;
    int piece;     // the chunk that is surveyed, the sequence that is summarised or the tile that is coded
    int first_key; // in the tensor
    int rows;      // up to the sequence's end, with its padding; 0 or less for no tile
};

// A warp takes the keys whose numbers have its own in bits 1 and 2, which are a group at the finest
// granularity, and four strands. A lane takes one run of channels in some of them.
template <bool Bf16, int Runs> struct Worker {
    using Run = PackedRun<Bf16>;
    static constexpr int CHANNELS = Runs * RUN, ROWS_AT_ONCE = 32 / Runs, OWN_STRANDS = 4 / ROWS_AT_ONCE;
    // Loops take a thread's rows a few at a time. Longer code runs slower, for it misses the instruction
    // cache.
    static constexpr int BATCH = 4, BATCH_KEYS = 4 * BATCH * ROWS_AT_ONCE;
    using Tile = Run[ROWS][Runs];
    using OwnStep = Step<CHANNELS>;

    const vea_launch &launch;
    const vea_quantize_job &job;
    const int number, thread;
    uint32_t (&exchanged)[2][4];
    int exchanges = 0;

    // Of the chunk so far.
    float sums[OWN_STRANDS][RUN];
    Run low, high;

    __device__ int run() const {
        return thread % Runs;
    }

    __device__ static constexpr int key_in_group(int index) {
        return index / 2 * 8 + index % 2;
    }

    // Of the thread's `Runs` rows.
    __device__ int row(int r) const {
        return thread / 32 * 2 + key_in_group(thread % 32 / Runs) + key_in_group(r * ROWS_AT_ONCE);
    }

    // Calls `visit(row, run)` for the thread's rows, in order.
    template <typename Visit> __device__ void for_each_row(const Tile &tile, Visit visit) const {
#pragma unroll 1
        for (int first = 0; first < ROWS; first += BATCH_KEYS) {
            Run runs[BATCH];
#pragma unroll
            for (int r = 0; r < BATCH; r++)
                runs[r] = tile[first + row(r)][run()];
#pragma unroll
            for (int r = 0; r < BATCH; r++)
                visit(first + row(r), runs[r]);
        }
    }

    __device__ void sync() const {
        asm volatile("bar.sync %0, %1;" ::"r"(1 + number), "n"(WORKER_THREADS) : "memory");
    }

    __device__ float largest_in_worker(float magnitude) {
        uint32_t(&by_warp)[4] = exchanged[exchanges++ % 2];
        if (const float in_warp = largest_in_warp(magnitude); thread % 32 == 0)
            by_warp[thread / 32] = __float_as_uint(in_warp);
        sync();
        return __uint_as_float(max(max(by_warp[0], by_warp[1]), max(by_warp[2], by_warp[3])));
    }

    // Calls `work(counts)`, with a test of a row that costs nothing in the usual tile.
    template <typename Work> __device__ static void with_test(const OwnStep &step, bool sound, Work work) {
        if (step.all_count && sound)
            work([](int) { return true; });
        else
            work([&](int row) { return sound && step.counts[row]; });
    }

    // ---- The survey ----

    __device__ void start_chunk() {
        low = Run::infinite(false), high = Run::infinite(true);
#pragma unroll
        for (int i = 0; i < OWN_STRANDS * RUN; i++)
            sums[i / RUN][i % RUN] = 0;
    }

    template <bool Sums> __device__ void survey_tile(const OwnStep &step, const Tile &tile) {
        with_test(step, true, [&](auto counts) {
#pragma unroll 1
            for (int first = 0; first < ROWS; first += BATCH_KEYS) {
#pragma unroll
                for (int r = 0; r < BATCH; r++) {
                    const Run own = tile[first + row(r)][run()];
                    if (!counts(first + row(r)))
                        continue;
                    own.widen_range(low, high);
#pragma unroll
                    for (int i = 0; i < RUN && Sums; i++)
                        sums[r % OWN_STRANDS][i] = __fadd_rn(sums[r % OWN_STRANDS][i], own[i]);
                }
            }
        });
    }

    // The strands meet where the last tile was.
    __device__ void end_chunk(const OwnStep &step, Tile &tile) {
        auto &strands = reinterpret_cast<vea_channel_statistics(&)[STRANDS][CHANNELS]>(tile);
        static_assert(sizeof strands <= sizeof tile);
        sync();
#pragma unroll
        for (int i = 0; i < OWN_STRANDS * RUN; i++)
            strands[row(i / RUN)][i % RUN * Runs + run()] = {sums[i / RUN][i % RUN], low[i % RUN],
                                                             high[i % RUN]};
        sync();
#pragma unroll 1
        for (int at = thread; at < CHANNELS; at += WORKER_THREADS) {
            Statistics all;
#pragma unroll 4
            for (const auto &strand : strands)
                all.add(strand[at]);
            statistics_of(job, step.flat_head, step.piece, step.is_v)[at % Runs * RUN + at / Runs] = all;
        }
        show_to_async_proxy();
    }

    __device__ void summarise(const OwnStep &step, Tile &spare) {
        constexpr int OWN = (CHANNELS + WORKER_THREADS - 1) / WORKER_THREADS;
        const int kv_head = step.flat_head % launch.kv_heads;
        const int64_t index = int64_t{step.piece} * launch.kv_heads + kv_head;
        ChannelSummary own[OWN];
        bool is_finite = true;
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            own[i] = ChannelSummary(launch, job, step.piece, kv_head,
                                    (thread + i * WORKER_THREADS) % CHANNELS, CHANNELS);
            is_finite &= own[i].is_finite;
        }
        const bool sound = largest_in_worker(!is_finite) == 0;
#pragma unroll
        for (int i = 0; i < OWN && thread < CHANNELS; i++)
            own[i].store(launch, job, index, thread + i * WORKER_THREADS, sound, step.rows > 0,
                         step.rows > 0 ? job.summaries[index] : reinterpret_cast<vea_head_summary &>(spare));
        show_to_async_proxy();
    }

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
        Run least = Run::infinite(false), most = Run::infinite(true);
        for_each_row(tile, [&](int at, const Run &own) {
            if (counts(at))
                own.widen_range(least, most);
        });
        float largest = 0;
#pragma unroll
        for (int i = 0; i < RUN; i++)
            largest = fmaxf(largest, fmaxf(__fsub_rn(most[i], mean[i]), __fsub_rn(mean[i], least[i])));
        largest = launch.k_scale.ways > 1 ? largest_in_warp(largest) : largest_in_worker(largest);
        const float factor = settle_k_scale(step, largest, thread / 32, thread % 32 == 0).factor;

        const int row_runs = Runs < 32 ? Runs : launch.padded_dim / RUN,
                  rows = run() < row_runs ? step.rows : 0;
        uint2 *codes = k_codes(step, 0) + run();
        for_each_row(tile, [&](int at, const Run &own) {
            float x[RUN];
#pragma unroll
            for (int i = 0; i < RUN; i++)
                x[i] = __fsub_rn(own[i], mean[i]);
            const uint2 words{to_i8x4<false>(x, factor), to_i8x4<false>(x + 4, factor)};
            store_if(at < rows, codes + at * row_runs, counts(at) ? words : uint2{});
        });
    }

    // Balanced or rotated. The worker takes one group at a time, and a quad one of its keys.
    __device__ void code_changed_k(const OwnStep &step, const Tile &tile) {
        constexpr int OWN_RUNS = Runs / 4;
#pragma unroll 1
        for (int way = 0; way < 4; way++) {
            const int thread = unhoisted(this->thread), own_row = 2 * way + key_in_group(thread / 4);
            const bool counts = step.sound && (step.all_count || step.counts[own_row]);
            float x[OWN_RUNS][RUN], largest = 0;
#pragma unroll
            for (int n = 0; n < OWN_RUNS; n++) {
                const Run own = tile[own_row][4 * n + thread % 4];
                const Channels mean(step.mean, 4 * n + thread % 4);
#pragma unroll
                for (int i = 0; i < RUN; i++)
                    x[n][i] = __fsub_rn(own[i], mean[i]);
            }
            change_row(x, step.factors, thread % 4, launch.head_dim, launch.q_recipe.rotate);
#pragma unroll
            for (int i = 0; i < OWN_RUNS * RUN; i++)
                largest = fmaxf(largest, fabsf(x[i / RUN][i % RUN]));
            const float factor =
                settle_k_scale(step, largest_in_worker(counts ? largest : 0), way, thread == 0).factor;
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

    template <typename Counts>
    __device__ float v_tile_factor(const OwnStep &step, const Tile &tile, Counts counts) {
        const Channels factor(step.factors, run());
        Run most{};
        float largest = 0;
        for_each_row(tile, [&](int at, const Run &own) {
            if (counts(at))
                own.widen_magnitudes(most);
        });
#pragma unroll
        for (int i = 0; i < RUN; i++)
            largest = fmaxf(largest, __fmul_rn(fabsf(most[i]), factor[i]));
        return settle_tile_scale(launch, step.flat_head, step.piece, largest_in_worker(largest), job.v_range,
                                 thread == 0 && step.rows > 0);
    }

    // A thread turns 16 keys of a run in its registers, and so stores 16 bytes of each channel.
    template <bool ScalesTile, typename Counts>
    __device__ void code_v(const OwnStep &step, const Tile &tile, Counts counts) {
        const float tile_factor = ScalesTile ? v_tile_factor(step, tile, counts) : 1;
        const int first_key = thread / 8 % 8 * 16;
#pragma unroll 1
        for (int own_run = thread / 64 * 8 + thread % 8;
             own_run < Runs && own_run * RUN < launch.padded_v_dim; own_run += 16) {
            const Channels factor(step.factors, own_run);
            uint32_t words[RUN][4];
#pragma unroll
            for (int word = 0; word < 4; word++) {
                Run keys[4];
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    const int key = first_key + 2 * word + key_in_group(j);
                    keys[j] = counts(key) ? tile[key][own_run] : Run{};
                }
#pragma unroll
                for (int i = 0; i < RUN; i++) {
                    const auto scaled = [&](int j) {
                        const float x = __fmul_rn(keys[j][i], factor[i]);
                        return ScalesTile ? __fmul_rn(x, tile_factor) : x;
                    };
                    words[i][word] = to_e4m3x4(scaled(0), scaled(1), scaled(2), scaled(3));
                }
            }
            uint8_t *packed =
                const_cast<uint8_t *>(launch.v) +
                (int64_t{step.flat_head} * launch.padded_v_dim + own_run * RUN) * launch.padded_keys +
                step.piece * ROWS + first_key;
#pragma unroll
            for (int i = 0; i < RUN; i++, packed += launch.padded_keys)
                store_if(step.rows > 0, reinterpret_cast<uint4 *>(packed),
                         std::is_empty_v<Counts> || step.sound
                             ? uint4{words[i][0], words[i][1], words[i][2], words[i][3]}
                             : uint4{});
        }
    }

    __device__ void code(const OwnStep &step, const Tile &tile) {
        if (CHANNELS <= VEA_FLOW_CHANGED_CHANNELS && !step.is_v && launch.q_recipe.factors)
            return code_changed_k(step, tile);
        with_test(step, step.sound, [&](auto counts) {
            if (!step.is_v)
                code_k(step, tile, counts);
            else if (launch.v_tile_scale)
                code_v<true>(step, tile, counts);
            else
                code_v<false>(step, tile, counts);
        });
    }
};

} // namespace vea::quantize
