#include "model/wide_scores.h"

#include <math.h>

#include "cpu/paths.h"
#include "cpu/tasks.h"
#include "model/instructions.ffi.h"
#include "model/vector/workspace.h"
#include "tensor/scalar.h"

static int32_t least_exponent_of(const vea_strip *strip) {
    return strip->launch->wide_k.type == VEA_FLOATS_F16 ? VEA_F16_LEAST_EXPONENT : VEA_F32_LEAST_EXPONENT;
}

float vea_wide_score(const vea_strip *strip, int32_t row, int32_t key) {
    float sum = 0, q[VEA_WIDE_STEP];
    for (int32_t first = 0; first < strip->launch->head_dim; first += VEA_WIDE_STEP) {
        for (int32_t i = 0; i < VEA_WIDE_STEP; i++)
            q[i] = strip->wide_q[first + i][row];
        sum = vea_wgmma_wide(q, &strip->wide_k[key][first], least_exponent_of(strip), sum);
    }
    return sum;
}

VEA_ALWAYS_INLINE float leading_bit(float x) {
    return vea_f32_from_bits(vea_f32_bits(x) & VEA_F32_INFINITY);
}

/* Gives each value's leading bit as the tensor cores count it, and says whether all are of a size at which
 * the products below are exact in FP32. */
VEA_ALWAYS_INLINE bool find_powers(const float *restrict values, int32_t count, float least,
                                   float *restrict powers) {
    int32_t extreme = 0;
#pragma omp simd reduction(| : extreme)
    for (int32_t i = 0; i < count; i++) {
        const float bit = leading_bit(values[i]);
        powers[i] = values[i] == 0 ? 0 : bit > least ? bit : least;
        extreme |= (values[i] != 0) & ((bit < 0x1p-36F) | (bit > 0x1p36F));
    }
    return !extreme;
}

/* One instruction, for one key and some rows. The 16 products, cut to whole units, fit a 32-bit sum. */
VEA_ALWAYS_INLINE void add_step(float *restrict sums, int32_t rows, const float *restrict q,
                                const float *restrict q_powers, const float *restrict k,
                                const float *restrict k_powers) {
#pragma omp simd
    for (int32_t row = 0; row < rows; row++) {
        float top = leading_bit(sums[row]) > 0x1p-100F ? leading_bit(sums[row]) : 0x1p-100F;
#pragma GCC unroll 16
        for (int32_t i = 0; i < VEA_WIDE_STEP; i++) {
            const float power = q_powers[i * VEA_STRIP_ROWS + row] * k_powers[i];
            top = power > top ? power : top;
        }
        const float units_in_one = vea_f32_from_bits(((254U + VEA_MMA_KEPT_BITS) << 23) - vea_f32_bits(top));
        int32_t units = 0;
#pragma GCC unroll 16
        for (int32_t i = 0; i < VEA_WIDE_STEP; i++)
            units += (int32_t)(q[i * VEA_STRIP_ROWS + row] * k[i] * units_in_one);
        const double exact = (double)units + (int32_t)(sums[row] * units_in_one);
        const float nearest = (float)exact;
        const uint32_t went_up = fabs((double)nearest) > fabs(exact);
        sums[row] =
            vea_f32_from_bits(vea_f32_bits(nearest) - went_up) * (top / (float)(1 << VEA_MMA_KEPT_BITS));
    }
}

VEA_ALWAYS_INLINE void score_tile(vea_strip *strip, vea_workspace *workspace) {
    const int32_t channels = (int32_t)vea_pieces(strip->launch->head_dim, VEA_WIDE_STEP) * VEA_WIDE_STEP;
    const float least = vea_power_of_two(least_exponent_of(strip));
    if (strip->is_new) {
        workspace->queries_are_moderate = true;
        for (int32_t channel = 0; channel < channels; channel++)
            workspace->queries_are_moderate &=
                find_powers(strip->wide_q[channel], strip->rows, least, workspace->query_powers[channel]);
    }
    const int32_t from = vea_strip_kind(strip, 0) ? 0 : strip->block_rows;
    const int32_t to = vea_strip_kind(strip, strip->rows - 1) ? strip->rows : strip->block_rows;
    for (int32_t key = 0; key < strip->real_keys; key++) {
        float k_powers[VEA_MAX_CHANNELS], *sums = strip->qk[key];
        const bool moderate =
            find_powers(strip->wide_k[key], channels, least, k_powers) && workspace->queries_are_moderate;
        for (int32_t row = from; row < to; row++)
            sums[row] =
                !moderate && vea_strip_is_visible(strip, row, key) ? vea_wide_score(strip, row, key) : 0;
        for (int32_t first = 0; moderate && first < channels; first += VEA_WIDE_STEP)
            add_step(sums + from, to - from, &strip->wide_q[0][0] + first * VEA_STRIP_ROWS + from,
                     &workspace->query_powers[0][0] + first * VEA_STRIP_ROWS + from,
                     &strip->wide_k[key][first], k_powers + first);
    }
}

VEA_ON_EVERY_PATH(score_on_path, score_tile, (vea_strip * strip, vea_workspace *workspace),
                  (strip, workspace))

void vea_wide_scores(vea_strip *strip, vea_workspace *workspace) {
    score_on_path(strip, workspace);
}
