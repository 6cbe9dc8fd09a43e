#include "model/wide_scores.h"

#include <math.h>

#include "cpu/paths.h"
#include "cpu/tasks.h"
#include "model/instructions.ffi.h"
#include "model/vector/workspace.h"
#include "tensor/scalar.h"

static int32_t least_exponent_of(const vea_q_tile *q_tile) {
    return q_tile->launch->wide_k.type == VEA_FLOATS_F16 ? VEA_F16_LEAST_EXPONENT : VEA_F32_LEAST_EXPONENT;
}

float vea_wide_score(const vea_q_tile *q_tile, int32_t row, int32_t key) {
    float sum = 0, q[VEA_WIDE_STEP];
    for (int32_t first = 0; first < q_tile->launch->head_dim; first += VEA_WIDE_STEP) {
        for (int32_t i = 0; i < VEA_WIDE_STEP; i++)
            q[i] = q_tile->wide_q[first + i][row];
        sum = vea_wgmma_wide(q, &q_tile->wide_k[key][first], least_exponent_of(q_tile), sum);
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
            const float power = q_powers[i * VEA_Q_TILE_ROWS + row] * k_powers[i];
            top = power > top ? power : top;
        }
        const float units_in_one = vea_f32_from_bits(((254U + VEA_MMA_KEPT_BITS) << 23) - vea_f32_bits(top));
        int32_t units = 0;
#pragma GCC unroll 16
        for (int32_t i = 0; i < VEA_WIDE_STEP; i++)
            units += (int32_t)(q[i * VEA_Q_TILE_ROWS + row] * k[i] * units_in_one);
        const double exact = (double)units + (int32_t)(sums[row] * units_in_one);
        const float nearest = (float)exact;
        const uint32_t went_up = fabs((double)nearest) > fabs(exact);
        sums[row] =
            vea_f32_from_bits(vea_f32_bits(nearest) - went_up) * (top / (float)(1 << VEA_MMA_KEPT_BITS));
    }
}

VEA_ALWAYS_INLINE void score_tile(vea_q_tile *q_tile, vea_workspace *workspace) {
    const int32_t channels = (int32_t)vea_pieces(q_tile->launch->head_dim, VEA_WIDE_STEP) * VEA_WIDE_STEP;
    const float least = vea_power_of_two(least_exponent_of(q_tile));
    if (q_tile->is_new) {
        workspace->queries_are_moderate = true;
        for (int32_t channel = 0; channel < channels; channel++)
            workspace->queries_are_moderate &=
                find_powers(q_tile->wide_q[channel], q_tile->rows, least, workspace->query_powers[channel]);
    }
    const int32_t from = vea_q_tile_kind(q_tile, 0) ? 0 : q_tile->block_rows;
    const int32_t to = vea_q_tile_kind(q_tile, q_tile->rows - 1) ? q_tile->rows : q_tile->block_rows;
    for (int32_t key = 0; key < q_tile->real_keys; key++) {
        float k_powers[VEA_MAX_CHANNELS], *sums = q_tile->qk[key];
        const bool moderate =
            find_powers(q_tile->wide_k[key], channels, least, k_powers) && workspace->queries_are_moderate;
        for (int32_t row = from; row < to; row++)
            sums[row] =
                !moderate && vea_q_tile_is_visible(q_tile, row, key) ? vea_wide_score(q_tile, row, key) : 0;
        for (int32_t first = 0; moderate && first < channels; first += VEA_WIDE_STEP)
            add_step(sums + from, to - from, &q_tile->wide_q[0][0] + first * VEA_Q_TILE_ROWS + from,
                     &workspace->query_powers[0][0] + first * VEA_Q_TILE_ROWS + from,
                     &q_tile->wide_k[key][first], k_powers + first);
    }
}

VEA_ON_EVERY_PATH(score_on_path, score_tile, (vea_q_tile * q_tile, vea_workspace *workspace),
                  (q_tile, workspace))

void vea_wide_scores(vea_q_tile *q_tile, vea_workspace *workspace) {
    score_on_path(q_tile, workspace);
}
