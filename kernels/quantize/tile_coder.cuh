// How four warps code a tile of 16-bit K or V that lies in shared memory. The caller stores the codes.
#pragma once

#include "common/matrices.cuh"
#include "quantize/values.cuh"

namespace vea::quantize {

constexpr int CODER_THREADS = 128, BOX_RUNS = VEA_FUSED_BOX_CHANNELS / RUN;

template <bool Bf16, int Runs> struct TileCoder {
    using Run = PackedRun<Bf16>;
    using Tile = Run[Runs / BOX_RUNS][ROWS][BOX_RUNS];
    static constexpr int ROWS_AT_ONCE = 32 / Runs;
    // Loops take a thread's rows a few at a time. Longer code runs slower, for it misses the instruction
    // cache.
    static constexpr int BATCH = 4, BATCH_KEYS = 4 * BATCH * ROWS_AT_ONCE;

    const int barrier, thread;
    uint32_t (&exchanged)[2][4];
    int exchanges = 0;

    // A tile lies in swizzled boxes, so that eight keys' runs of the same channels are in different banks.
    __device__ static Run &run_at(const Tile &tile, uint32_t key, uint32_t run) {
        return const_cast<Run &>(tile[run / BOX_RUNS][key][(run ^ key) % BOX_RUNS]);
    }

    __device__ void sync() const {
        sync_threads(barrier, CODER_THREADS);
    }

    __device__ float largest_in_coder(float magnitude) {
        uint32_t(&by_warp)[4] = exchanged[exchanges++ % 2];
        if (const float in_warp = largest_in_warp(magnitude); thread % 32 == 0)
            by_warp[thread / 32] = __float_as_uint(in_warp);
        sync();
        return __uint_as_float(max(max(by_warp[0], by_warp[1]), max(by_warp[2], by_warp[3])));
    }

    // ---- K ----

    // A warp takes the keys whose numbers have its own in bits 1 and 2, which are a group at the finest
    // granularity. A lane takes one run of channels in some of them.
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

    // Calls `visit(first, step, run)` for the thread's rows. Each lies first + step after its first, and the
    // step is a constant. The visit may overwrite the row.
    template <typename Visit> __device__ void for_each_row(const Tile &tile, Visit visit) const {
        const Run *const own[] = {&run_at(tile, row(0), run()), &run_at(tile, row(0) + 1, run())};
#pragma unroll 1
        for (int first = 0; first < ROWS; first += BATCH_KEYS) {
            Run runs[BATCH];
#pragma unroll
            for (int r = 0; r < BATCH; r++) {
                const int step = key_in_group(r * ROWS_AT_ONCE); // eight keys on, the swizzle repeats
                runs[r] = own[step % 2][(first + step / 8 * 8) * BOX_RUNS];
            }
            __syncwarp();
#pragma unroll
            for (int r = 0; r < BATCH; r++)
                visit(first, key_in_group(r * ROWS_AT_ONCE), runs[r]);
        }
    }

    struct Range {
        Run least = Run::infinite(false), most = Run::infinite(true);
    };

    // Of those of the thread's rows that count.
    template <typename Counts> __device__ Range range_of_keys(const Tile &tile, Counts counts) const {
        Range range;
        for_each_row(tile, [&](int first, int step, const Run &own) {
            if (counts(row(0) + first + step))
                own.widen_range(range.least, range.most);
        });
        return range;
    }

    // The same with no branch, where the first so many count. The thread's first row stands in for the
    // others.
    __device__ Range range_of_first_keys(const Tile &tile, int keys) const {
        static_assert(ROWS_AT_ONCE > 1, "all its rows have one swizzle");
        const Run *own = &run_at(tile, row(0), run());
        Range range;
#pragma unroll
        for (int r = 0; r < Runs; r++) {
            const int step = key_in_group(r * ROWS_AT_ONCE);
            Run{own[step < keys - row(0) ? step * BOX_RUNS : 0]}.widen_range(range.least, range.most);
        }
        return row(0) < keys ? range : Range{};
    }

    // The largest magnitude in the warp's group, less the mean.
    __device__ float reach(const Range &range, const Channels &mean, int ways) {
        const auto &[least, most] = range;
        float largest = 0;
#pragma unroll
        for (int i = 0; i < RUN; i++)
            largest = higher(largest, higher(__fsub_rn(most[i], mean[i]), __fsub_rn(mean[i], least[i])));
        return ways > 1 ? largest_in_warp(largest) : largest_in_coder(largest);
    }

    __device__ static uint2 key_codes(const Run &own, const Channels &mean, float factor) {
        float x[RUN];
#pragma unroll
        for (int i = 0; i < RUN; i++)
            x[i] = __fsub_rn(own[i], mean[i]);
        return {to_i8x4<false>(x, factor), to_i8x4<false>(x + 4, factor)};
    }

    // ---- V ----

    // A warp takes every fourth run, and turns it as it loads: a quad gets one channel, and each of its lanes
    // two adjacent keys of every eight.
    struct TurnedValues {
        static constexpr int RUNS = Runs / 4;
        // The tile stays in registers if it can, since shared memory is the bottleneck.
        static constexpr bool ARE_HELD = Runs <= 16;

        const uint32_t first_run; // its shared address in the lane's key
        uint4 pairs[ARE_HELD ? RUNS : 1][ROWS / 32];
        float factors[RUNS], largest = 0; // the second is the thread's own

        __device__ TurnedValues(const Tile &tile, const float *channel_factors, uint32_t thread)
            : first_run(shared_address(&run_at(tile, thread % 32, thread / 32))) {
#pragma unroll
            for (int n = 0; n < RUNS; n++) {
                factors[n] = channel_factors[(thread / 32 + 4 * n) * RUN + thread % 32 / 4];
                load(n);
                uint4 most = pairs[ARE_HELD ? n : 0][0];
#pragma unroll
                for (int i = 1; i < ROWS / 32; i++)
                    most = larger_halves<Bf16>(most, pairs[ARE_HELD ? n : 0][i]);
                largest = higher(largest, __fmul_rn(largest_magnitude<Bf16>(most), factors[n]));
            }
        }

        // From the shared address of a key's run to that of the run 4 * n further. A tile's alignment allows
        // it.
        __device__ static uint32_t later_run(uint32_t address, int n) {
            return (address ^ n % 2 * 4 * sizeof(Run)) + n / 2 * ROWS * BOX_RUNS * sizeof(Run);
        }

        __device__ void load(int n) {
#pragma unroll
            for (int i = 0; i < ROWS / 32; i++)
                pairs[ARE_HELD ? n : 0][i] =
                    load_matrices<true>(later_run(first_run, n) + 32 * i * BOX_RUNS * uint32_t{sizeof(Run)});
        }

        // Of the warp's run n in one half of the keys: a matrix for each 16 of them, with a row for each
        // channel.
        __device__ uint4 codes(int n, int half, float tile_factor) const {
            const float factor = for_tile(factors[n], tile_factor);
            const auto word = [&](uint32_t first_pair, uint32_t second_pair) {
                const float2 a = Run::widen(first_pair), b = Run::widen(second_pair);
                return to_e4m3x4(__fmul_rn(a.x, factor), __fmul_rn(a.y, factor), __fmul_rn(b.x, factor),
                                 __fmul_rn(b.y, factor));
            };
            const uint4 a = pairs[ARE_HELD ? n : 0][2 * half], b = pairs[ARE_HELD ? n : 0][2 * half + 1];
            return {word(a.x, a.y), word(a.z, a.w), word(b.x, b.y), word(b.z, b.w)};
        }
    };
};

} // namespace vea::quantize
