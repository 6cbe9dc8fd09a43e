// From scores to P, with no exponential. An e4m3's bits are nearly its logarithm, eight codes to a power of
// two, so one FMA turns a score into P's code. docs/numerics.md explains the arithmetic.
#pragma once

#include "common/numbers.cuh"
#include "sm90/shared.cuh"

namespace vea::hopper {

constexpr float CODES_PER_OCTAVE = 8;
constexpr float TOP_CODE = 126;          // 448, for the largest score of a row's tile
constexpr float DEEPEST_TILE = 256;      // codes under the row's best so far; keeps `ro` in range
constexpr float NO_KEY_YET = 0x1p126f;   // as a bias: finite, so that differences are
constexpr float M_AT_BIAS_0 = 6.942645f; // 126 / 8 - log2(448)
constexpr float FAR_BIAS = 0x1p18f;      // from here on a bias is too coarse to add to

constexpr int LANE_KEYS = TILE_KEYS / 4; // of one row

// [4 * n + 2 * s + b] is row 8 * s, column 8 * n + b, from this lane's corner.
template <typename T> using Scores = T[2 * LANE_KEYS];
using Codes = uint4[TILE_KEYS / 32];

// The place among the scores of row s's key j, which is also its bit among the keys that it sees.
__device__ __forceinline__ constexpr int place_of(int s, int j) {
    return j / 2 * 4 + 2 * s + j % 2;
}

// Rounds to the nearest code. What is negative or NaN gives 0.
__device__ __forceinline__ uint32_t to_codes(float a, float b, float c, float d) {
    uint32_t word;
    asm("{ .reg .s32 a, b, c, d, high;\n"
        "cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;\n"
        "cvt.pack.sat.u8.s32.b32 high, d, c, 0; cvt.pack.sat.u8.s32.b32 %0, b, a, high; }"
        : "=r"(word)
        : "f"(a), "f"(b), "f"(c), "f"(d));
    return word;
}

// Here and below, the lane's keys from `Keys` on are known to be hidden.
template <int Keys = LANE_KEYS>
__device__ __forceinline__ void encode(const Scores<float> &x, const float (&slope)[2],
                                       const float (&offset)[2], Codes &p) {
    const auto word = [&](int s, int j) {
        const auto code = [&](int i) { return __fmaf_rn(x[place_of(s, j + i)], slope[s], offset[s]); };
        return j < Keys ? to_codes(code(0), code(1), code(2), code(3)) : 0;
    };
#pragma unroll
    for (int step = 0; step < TILE_KEYS / 32; step++)
        p[step] = {word(0, 8 * step), word(1, 8 * step), word(0, 8 * step + 4), word(1, 8 * step + 4)};
}

// The running state of a quad's two rows. A key's code is score * slope + bias. To save registers, the even
// lanes keep the first row's and the odd lanes the second's.
struct Rows {
    const uint32_t thread = fresh_thread(); // one register for both of the next
    const bool is_second = thread % 2, has_probes = thread & 2;
    float bias = NO_KEY_YET, lowest_bias = NO_KEY_YET;
    float d; // in the lanes that have probes in place of ones, the sum of the squares of their products
    float rescale;

    template <typename T> __device__ T own(T first, T second) const {
        return is_second ? second : first;
    }

    // From the lanes that keep row s.
    __device__ static float of_row(float own, int s) {
        return __shfl_sync(ALL_LANES, own, s, 2);
    }

    // `top` is this lane's largest score in each row. Gives the bias that fits its own row's tile. Rounding
    // down keeps every code at or under TOP_CODE, however large the scores.
    template <typename Minimum>
    __device__ float follow(const float (&top)[2], const float (&slope)[2], Minimum minimum) {
        const float first = __fmaf_rd(-top[0], slope[0], TOP_CODE),
                    second = __fmaf_rd(-top[1], slope[1], TOP_CODE);
        float fitting = minimum(own(first, second), __shfl_xor_sync(ALL_LANES, own(second, first), 1));
        fitting = minimum(fitting, __shfl_xor_sync(ALL_LANES, fitting, 2));
        const float old_bias = bias;
        bias = minimum(fitting, __fadd_rn(lowest_bias, DEEPEST_TILE));
        lowest_bias = fminf(lowest_bias, fitting);
        rescale = ex2(__fmul_rn(__fsub_rn(bias, old_bias), 1 / CODES_PER_OCTAVE));
        return fitting;
    }

    __device__ float m() const {
        return __fmaf_rn(bias, -1 / CODES_PER_OCTAVE, M_AT_BIAS_0);
    }

    // The `m` of the tile with the largest logit so far.
    __device__ float top_m() const {
        return __fmaf_rn(lowest_bias, -1 / CODES_PER_OCTAVE, M_AT_BIAS_0);
    }
};

// Each lane has a slope of its own, and a hidden key becomes NaN, which the minima pass over. `visible` is
// read only if Masked.
template <bool Masked, int Keys = LANE_KEYS>
__device__ __forceinline__ void weigh_integers(const Scores<int> &scores, const float (&slope)[2],
                                               const uint32_t (&visible)[2], Rows &rows, Codes &p) {
    Scores<float> x;
    float top[2];
#pragma unroll
    for (int s = 0; s < 2; s++) {
        const auto score = [&](int j) { return scores[place_of(s, j)]; };
#pragma unroll
        for (int j = 0; j < LANE_KEYS; j++)
            x[place_of(s, j)] = Masked && !(visible[s] >> j & 1) ? not_a_number() : __int2float_rn(score(j));
        if (Masked) {
            top[s] = x[place_of(s, 0)];
#pragma unroll
            for (int j = 1; j < Keys; j++)
                top[s] = fmaxf(top[s], x[place_of(s, j)]);
        } else {
            int best = max(score(0), score(1));
#pragma unroll
            for (int j = 2; j < Keys; j += 2)
                best = __vimax3_s32(best, score(j), score(j + 1));
            top[s] = __int2float_rn(best);
        }
    }
    rows.follow(top, slope, [](float a, float b) { return fminf(a, b); });
    encode<Keys>(x, slope, {Rows::of_row(rows.bias, 0), Rows::of_row(rows.bias, 1)}, p);
}

__device__ __forceinline__ void hide(Scores<float> &x, const uint32_t (&visible)[2]) {
#pragma unroll
    for (int i = 0; i < 2 * LANE_KEYS; i++)
        x[place_of(i / LANE_KEYS, i % LANE_KEYS)] = visible[i / LANE_KEYS] >> i % LANE_KEYS & 1
                                                        ? x[place_of(i / LANE_KEYS, i % LANE_KEYS)]
                                                        : minus_infinity();
}

// A row has one slope, which is not 0. A hidden key is -inf, and a NaN spoils the row.
template <int Keys = LANE_KEYS>
__device__ __forceinline__ void weigh_floats(Scores<float> &x, const float (&slope)[2], Rows &rows,
                                             Codes &p) {
    float top[2];
#pragma unroll
    for (int s = 0; s < 2; s++) {
        float even = x[place_of(s, 0)], odd = x[place_of(s, 1)];
#pragma unroll
        for (int j = 2; j < Keys; j += 2) {
            even = higher(even, x[place_of(s, j)]);
            odd = higher(odd, x[place_of(s, j + 1)]);
        }
        top[s] = higher(even, odd);
    }
    const float fitting = rows.follow(top, slope, lower);
    float offset[] = {Rows::of_row(rows.bias, 0), Rows::of_row(rows.bias, 1)};
    // Logits this large are rare. They are measured from the tile's top, so that it still gets the top code.
    const auto is_far = [](float bias) { return fabsf(bias) >= FAR_BIAS && isfinite(bias); };
    if (__builtin_expect(__any_sync(ALL_LANES, is_far(fitting)), false)) {
#pragma unroll
        for (int s = 0; s < 2; s++) {
            const float fit = Rows::of_row(fitting, s), row_top = quad_max(top[s]);
            offset[s] = is_far(fit) ? __fadd_rn(__fsub_rn(offset[s], fit), TOP_CODE) : offset[s];
#pragma unroll
            for (int j = 0; j < LANE_KEYS; j++)
                x[place_of(s, j)] = __fsub_rn(x[place_of(s, j)], is_far(fit) ? row_top : 0);
        }
    }
    encode<Keys>(x, slope, offset, p);
}

} // namespace vea::hopper
