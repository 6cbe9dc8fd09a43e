// The guard's check of a finished block: each row, and each channel, must be large enough for the terms that
// it is the sum of. docs/guard.md derives it. Results count in the largest scale among a row's tiles of V.
#pragma once

#include "common/matrices.cuh"
#include "sm90/guard_record.cuh"
#include "sm90/wgmma.cuh"

namespace vea::hopper {

// Of the row that a lane keeps: a quad's even lanes keep its first, and the odd ones the row 8 further.
struct KeptRow {
    float d, m, totals_unit;
    RowEvidence evidence;
};

// A whole warpgroup takes part, with its totals as wgmma leaves them. Each warp lends it the first of its
// `Pieces` pieces of shared memory.
template <int VDim, int Pieces> struct BlockCheck {
    using Piece = Subtile<HOPPER_WARP_ROWS, 128>;
    static constexpr int AT_ONCE = 128;    // channels, whose sums over a quad's two rows fill a piece
    static constexpr float RANGE = 0x1p9f; // holds any result

    const vea_launch &launch;
    const BlockLimits &limits;
    const float *const v_scale, *const v_sizes; // the head's
    const float (&ro)[VDim / 2];
    const int first_row, rows, barrier;
    Piece (*const pieces)[Pieces];
    float4 &warps_terms;
    const uint32_t thread;

    __device__ int lane() const {
        return thread % 32;
    }

    __device__ int warp() const {
        return thread / 32 % 4;
    }

    __device__ bool any_thread(bool own) const {
        int any;
        asm volatile(
            "{ .reg .pred p; setp.ne.s32 p, %1, 0; bar.red.or.pred p, %2, 128, p; selp.s32 %0, 1, 0, p; }"
            : "=r"(any)
            : "r"(int{own}), "r"(barrier)
            : "memory");
        return any;
    }

    // Of a channel's codes, where the largest channel's is about 1. It is 0 if the sample shows none.
    __device__ float size_of(int channel) const {
        const int at = min(channel, launch.v_dim - 1);
        const float sampled = __fmul_rn(v_sizes[at], limits.inverse_size);
        const float size = fminf(fmaxf(limits.typical, __fmul_rn(sampled, rcp(limits.slack))),
                                 __fmul_rn(sampled, limits.slack));
        return channel == at && sampled > 0 ? __fmul_rn(size, rcp(v_scale[at])) : 0;
    }

    // The channel, among those at hand, whose sum over the rows the thread gets.
    __device__ int own_channel() const {
        return lane() / 2 % 2 * 64 + warp() * 16 + lane() % 2 * 8 + lane() / 4;
    }

    // The one of the first 32 whose size the lane brings to the next two. The totals' channel i of a quad's
    // lane is then with the same lane of quad i.
    __device__ int lanes_channel() const {
        return lane() / 8 * 8 + lane() % 4 * 2 + lane() / 4 % 2;
    }

    __device__ static float from_quad(float own, int quad) {
        asm volatile("shfl.sync.idx.b32 %0, %0, %1, 0x31f, 0xffffffff;" : "+f"(own) : "r"(4 * quad));
        return own;
    }

    // The root of the sum of the squares of a row's terms, as its probes give it.
    __device__ float terms_of(const KeptRow &row, float top_weight, float top_root, float lanes_size) const {
        const int first = VEA_FIRST_PROBE / 2 + lane() % 2;
        const float a = __shfl_sync(ALL_LANES, lanes_size, first),
                    b = __shfl_sync(ALL_LANES, lanes_size, first + 4);
        const float squares = __fmul_rn(row.evidence.squares, rcp(__fmaf_rn(b, b, __fmul_rn(a, a))));
        const float rest = __fsub_rn(1, top_weight),
                    most = __fmul_rn(rest, __fmul_rn(launch.guard.v_range, VEA_MOST_TERMS));
        const float even = __fmul_rn(rest, __fmul_rn(limits.even_terms, rcp(row.evidence.v_unit)));
        return fmaxf(fminf(fmaxf(__fmul_rn(rough_root(squares), rcp(row.d)), even), most),
                     __fmul_rn(top_root, __fmul_rn(launch.guard.v_range, VEA_UNDERFLOW_TERMS)));
    }

    // Of the kept row's first totals, each over its channel's size.
    __device__ float sum_over_channels(float lanes_size) const {
        static_assert(VEA_ROW_CHANNELS == 32);
        const float lanes_weight = lanes_size > 0 ? rcp(lanes_size) : 0;
        float sums[2] = {};
#pragma unroll
        for (int i = 0; i < VEA_ROW_CHANNELS / 4; i++) {
            const float weight = from_quad(lanes_weight, i);
#pragma unroll
            for (int s = 0; s < 2; s++)
                sums[s] = __fmaf_rn(fabsf(ro[i / 2 * 4 + 2 * s + i % 2]), weight, sums[s]);
        }
        const float half = __fadd_rn(lane() % 2 ? sums[1] : sums[0],
                                     __shfl_xor_sync(ALL_LANES, lane() % 2 ? sums[0] : sums[1], 1));
        return __fadd_rn(half, __shfl_xor_sync(ALL_LANES, half, 2));
    }

    // The two halves of a quad have a sum each.
    __device__ static float sum_over_warps_rows(float own) {
        own = __fadd_rn(own, __shfl_xor_sync(ALL_LANES, own, 1));
#pragma unroll
        for (int distance = 16; distance >= 4; distance /= 2)
            own = __fadd_rn(own, __shfl_xor_sync(ALL_LANES, own, distance));
        return own;
    }

    // A warp's piece holds a matrix for each 8 channels, with a row for each quad.
    __device__ uint4 *matrices(int warp) const {
        return reinterpret_cast<uint4 *>(pieces[warp]);
    }

    // Leaves each quad's sum of magnitudes in the warp's piece. An absent row may hold a NaN, which the first
    // row's saturation and the second's condition keep out.
    __device__ void show_results(int first_channel, float2 factors, bool has_second) const {
        const auto sum = [&](int i) {
            const float first = __saturatef(__fmul_rn(fabsf(ro[first_channel / 2 + i]), factors.x));
            return has_second ? __fmaf_rn(fabsf(ro[first_channel / 2 + i + 2]), factors.y, first) : first;
        };
        const auto word = [&](int group) { return to_bf16x2(sum(4 * group), sum(4 * group + 1)); };
#pragma unroll
        for (int group = 0; group < min(VDim, AT_ONCE) / 8; group += 4)
            store_matrices(matrices(warp()) + 8 * group + lane(),
                           {word(group), word(group + 1), word(group + 2), word(group + 3)});
    }

    // Of the thread's own channel, as a product with ones.
    __device__ float sum_over_rows() const {
        constexpr uint32_t ONES = 0x3f803f80;
        float sums[2][4] = {};
#pragma unroll
        for (int half = 0; half < min(VDim, AT_ONCE) / 64; half++)
#pragma unroll
            for (int first_warp = 0; first_warp < 4; first_warp += 2) {
                const uint4 *row = matrices(first_warp + lane() / 16) + 64 * half + 16 * warp() + lane() % 16;
                add_matrix_product<false>(sums[half], load_matrices<true>(shared_address(row)), {ONES, ONES});
            }
        return lane() / 2 % 2 ? lane() % 2 ? sums[1][2] : sums[1][0] : lane() % 2 ? sums[0][2] : sums[0][0];
    }

    // The reason for which the block needs more bits, or 0. All threads get the same.
    __device__ uint32_t find_reason(const KeptRow &row) const {
        // Where each channel fills the range, any is as large as the largest. A branch would keep the long
        // chains below from running beside the sums.
        const float unscaled = size_of(lanes_channel()),
                    of_probe = __shfl_sync(ALL_LANES, unscaled, VEA_FIRST_PROBE / 2);
        const float unit = rcp(launch.guard.fills_range ? of_probe : 1),
                    lanes_size = __fmul_rn(unscaled, unit);
        float own_size = __fmul_rn(size_of(own_channel()), unit);
        const int warp_rows = min(rows - warp() * HOPPER_WARP_ROWS, HOPPER_WARP_ROWS);
        const bool counts = lane() % 2 * 8 + lane() / 4 < warp_rows && row.d != 0;
        const float reciprocal = rcp(row.d);
        const float to_result =
            counts ? __fmul_rn(reciprocal, __fmul_rn(row.totals_unit, rcp(row.evidence.v_unit))) : 0;
        const float factor = __fmul_rn(to_result, 1 / RANGE);
        const float2 factors{__shfl_sync(ALL_LANES, factor, 0, 2), __shfl_sync(ALL_LANES, factor, 1, 2)};
        const bool has_second = 8 + lane() / 4 < warp_rows;
        wait_for_stored_boxes();
        show_results(0, factors, has_second);

        const float top_weight =
            __fmul_rn(__fmul_rn(448, ex2(__fsub_rn(row.evidence.top_m, row.m))), reciprocal);
        const float top_root = rough_root(top_weight),
                    terms = terms_of(row, top_weight, top_root, lanes_size);
        const float sum = sum_over_warps_rows(!counts ? 0 : lane() & 2 ? top_root : terms);
        const float warp_terms = __shfl_sync(ALL_LANES, sum, 0), warp_roots = __shfl_sync(ALL_LANES, sum, 2);
        if (lane() == 0)
            (&warps_terms.x)[warp()] = warp_terms;
        // One row's probes say little, so it gets a share of its warp's terms: an even one, or less.
        const float share = fminf(__fmul_rn(top_root, rcp(warp_roots)), rcp(warp_rows));
        const float pooled = fminf(__fmul_rn(VEA_OWN_TERMS, terms), __fmul_rn(warp_terms, share));
        const float least = fmaxf(__fmul_rn(pooled, VEA_LEAST_ROW), __fmul_rn(top_root, limits.underflow));
        const bool is_large = __fmul_rn(sum_over_channels(lanes_size), to_result) >=
                              __fmul_rn(least, min(launch.v_dim, VEA_ROW_CHANNELS));
        bool is_small = counts && !is_large;
        const bool is_noisy = any_thread(counts && row.evidence.is_noisy);

        const float4 all = warps_terms;
        const float least_sum = vea_follows_last_block(first_row, rows)
                                    ? 0
                                    : __fmul_rn(__fadd_rn(__fadd_rn(all.x, all.y), __fadd_rn(all.z, all.w)),
                                                VEA_LEAST_CHANNEL / RANGE);
#pragma unroll
        for (int first = 0; first < VDim; first += AT_ONCE) {
            if (first > 0) {
                own_size = __fmul_rn(size_of(first + own_channel()), unit);
                show_results(first, factors, has_second);
                any_thread(false);
            }
            is_small = any_thread(is_small | (sum_over_rows() < __fmul_rn(own_size, least_sum)));
        }
        const bool is_wide = vea_has_wide_qk(&launch);
        return is_noisy    ? is_wide ? VEA_HUGE_LOGITS : VEA_LARGE_LOGITS
               : !is_small ? 0
               : is_wide   ? VEA_SMALL_QK16_RESULT
                           : VEA_SMALL_INT8_RESULT;
    }

    __device__ uint32_t report(const KeptRow &row, vea_guard_block &record) const {
        const uint32_t reason = find_reason(row);
        if (reason && thread % 128 == 0)
            give_reason(launch.guard, record, reason);
        return reason;
    }
};

} // namespace vea::hopper
