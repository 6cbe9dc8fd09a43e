/* Q, K and V enter as they are if the launch's wide_k has a 16-bit type. Otherwise each f32 is three bf16
 * parts: the first is cut off, and the others round what is left. A weight is two parts, both rounded; in f16
 * it is first multiplied by 2^15. For every 16 terms, a sum takes one vea_wgmma_wide for each part j of K or
 * V, and within that for each part i of Q or P with i + j < 3.
 *
 * A value of V that is not finite makes NaN of the sums in which it has weight, and counts as 0 elsewhere. */
#include "model/full_products.h"

#include <math.h>
#include <string.h>

#include "cpu/paths.h"
#include "cpu/tasks.h"
#include "tensor/scalar.h"

enum { STEP = VEA_WIDE_STEP, ROWS = VEA_GUARD_ROWS, MOST_PARTS = 3, LANES = 16 };

static const float f16_weight = 0x1p15F;

/* Gives the exponent as the tensor cores count it. What is not finite counts as 0. */
VEA_ALWAYS_INLINE int32_t take_apart(float x, int32_t least_exponent, float *significand) {
    const int32_t own = (int32_t)(vea_f32_bits(x) >> 23 & 0xff) - 127;
    const int32_t exponent = own > least_exponent ? own : least_exponent;
    const bool counts = (x != 0) & (own < 128);
    const float product = x * vea_power_of_two(1 - exponent) / 2;
    *significand = vea_f32_from_bits(vea_f32_bits(product) & -(uint32_t)counts);
    return counts ? exponent : VEA_NO_EXPONENT;
}

/* A term in units of 2^(top - VEA_MMA_KEPT_BITS), cut toward zero. */
VEA_ALWAYS_INLINE int32_t units_of(float significand, int32_t exponent, int32_t top) {
    const int32_t field = exponent - (top - VEA_MMA_KEPT_BITS - 127);
    return (int32_t)(significand *
                     vea_f32_from_bits((uint32_t)(field > VEA_VANISHING_FIELD ? field : VEA_VANISHING_FIELD)
                                       << 23));
}

static void add_sixteen(float *restrict sums, const vea_run_part *restrict a,
                        const vea_run_part *restrict b) {
#pragma omp simd
    for (int32_t row = 0; row < LANES; row++) {
        float significand;
        const int32_t exponent = take_apart(sums[row], VEA_F32_LEAST_EXPONENT, &significand);
        int32_t top = exponent > VEA_F32_LEAST_EXPONENT ? exponent : VEA_F32_LEAST_EXPONENT, units = 0;
#pragma GCC unroll 16
        for (int32_t i = 0; i < STEP; i++)
            top = vea_max(a[i].exponents[row] + b->exponents[i], top);
#pragma GCC unroll 16
        for (int32_t i = 0; i < STEP; i++)
            units += units_of(a[i].significands[row] * b->significands[i],
                              a[i].exponents[row] + b->exponents[i], top);
        const double exact = ((double)units + units_of(significand, exponent, top)) /
                             (1 << VEA_MMA_KEPT_BITS) * vea_power_of_two(top / 2) *
                             vea_power_of_two(top - top / 2);
        const float nearest = (float)exact;
        const uint32_t went_up = (fabs((double)nearest) > fabs(exact)) & (fabs(exact) < 0x1p128);
        sums[row] =
            fabsf(sums[row]) < INFINITY ? vea_f32_from_bits(vea_f32_bits(nearest) - went_up) : sums[row];
    }
}

static void add_plainly(float *sums, int32_t rows, const vea_run_part *a, const vea_run_part *b) {
    for (int32_t row = 0; row < rows; row += LANES)
        add_sixteen(sums + row, a + row, b);
}

static vea_part_format format_of(const vea_q_tile *q_tile, bool is_weight) {
    const int32_t type = q_tile->launch->wide_k.type;
    const int32_t parts = type == VEA_FLOATS_F32 ? MOST_PARTS : 1;
    return (vea_part_format){is_weight ? 2 : parts,
                             type == VEA_FLOATS_F16 ? VEA_F16_LEAST_EXPONENT : VEA_F32_LEAST_EXPONENT,
                             is_weight, is_weight && type == VEA_FLOATS_F16 ? f16_weight : 1};
}

/* Of a weight, or what is left of one. Adding a large number rounds off the bits that f16 lacks. */
VEA_ALWAYS_INLINE float rounded_to_f16(float x) {
    const float leading = vea_f32_from_bits(vea_f32_bits(x) & VEA_F32_INFINITY);
    const float large = (leading > 0x1p-14F ? leading : 0x1p-14F) * 0x1.8p13F;
    return (x + large) - large;
}

static uint32_t split_plainly(vea_part_format format, const float *values, int32_t stride, int32_t count,
                              vea_run_part *parts, int64_t pitch) {
    const bool is_f16 = format.least_exponent == VEA_F16_LEAST_EXPONENT;
    uint32_t counting = 0;
    for (int64_t i = 0; i < LANES; i++) {
        float rest = i < count ? values[i * stride] * format.factor : 0;
        for (int32_t part = 0; part < format.parts; part++) {
            const uint32_t bits = vea_f32_bits(rest);
            const uint32_t half = part > 0 || format.is_weight ? 0x7fff + (bits >> 16 & 1) : 0;
            const float taken =
                is_f16 ? rounded_to_f16(rest) : vea_f32_from_bits((bits + half) & 0xffff0000U);
            vea_run_part *own = &parts[part * pitch];
            own->exponents[i] = take_apart(taken, format.least_exponent, &own->significands[i]);
            counting |= (uint32_t)(own->exponents[i] != VEA_NO_EXPONENT) << part;
            rest -= taken;
        }
    }
    return counting;
}

/* One side of a product. Term t of its line n is values[t * step + n * stride]. */
typedef struct operand {
    const float *values;
    int32_t lines, step, stride;
    vea_part_format format;
} operand;

/* Sets a run of sums for each line of `each`, with a lane for each line of `across`. The instruction is the
 * same for either side, so only the order of the parts tells which is Q or P. */
static void multiply_lines(float *sums, int64_t pitch, const operand across, const operand each,
                           int32_t all_terms, bool across_is_left) {
    static vea_parts_split *const splits[] =
        VEA_BY_PATH(split_plainly, vea_split_parts_avx2, vea_split_parts_avx512);
    static vea_parts_step *const steps[] = VEA_BY_PATH(add_plainly, vea_add_parts_avx2, vea_add_parts_avx512);
    vea_parts_split *const split = splits[vea_cpu_path_in_use()];
    vea_parts_step *const add_step = steps[vea_cpu_path_in_use()];
    const int32_t lanes = (int32_t)vea_pieces(across.lines, LANES) * LANES;
    const int32_t left_parts = (across_is_left ? across : each).format.parts,
                  right_parts = (across_is_left ? each : across).format.parts;
    vea_run_part a[MOST_PARTS * ROWS], b[MOST_PARTS];
    for (int32_t line = 0; line < each.lines; line++)
        memset(sums + line * pitch, 0, lanes * sizeof(float));
    for (int32_t first = 0; first < all_terms; first += STEP) {
        const int32_t terms = vea_min(all_terms - first, STEP);
        uint32_t a_counts = 0;
        for (int32_t line = 0; line < lanes; line += LANES)
            for (int32_t term = 0; term < STEP; term++)
                a_counts |=
                    split(across.format, across.values + (first + term) * across.step + line * across.stride,
                          across.stride, term < terms ? across.lines - line : 0, &a[line + term], ROWS);
        for (int32_t line = 0; line < each.lines; line++) {
            const uint32_t b_counts = split(each.format, each.values + first * each.step + line * each.stride,
                                            each.step, terms, b, 1);
            for (int32_t j = 0; j < right_parts; j++) {
                /* A step of zeros only turns -0 into 0, which the next one would too. */
                const bool is_last = first + terms == all_terms && j + 1 == right_parts;
                for (int32_t i = 0; i < left_parts && i + j < MOST_PARTS; i++) {
                    const int32_t of_a = across_is_left ? i : j, of_b = across_is_left ? j : i;
                    if (is_last || a_counts >> of_a & b_counts >> of_b & 1)
                        add_step(sums + line * pitch, lanes, a + of_a * ROWS, b + of_b);
                }
            }
        }
    }
}

/* Sets the rows of `sums`, which has a line for each column. A few rows would leave most lanes empty, so then
 * the columns take them. */
static void multiply(vea_line *sums, int32_t first_row, operand rows, operand columns, int32_t terms) {
    if (rows.lines >= LANES) {
        multiply_lines(&sums[0][first_row], VEA_Q_TILE_ROWS, rows, columns, terms, true);
        return;
    }
    for (int32_t first = 0; first < columns.lines; first += ROWS) {
        float turned[LANES][ROWS];
        operand some = columns;
        some.values += first * columns.stride;
        some.lines = vea_min(columns.lines - first, ROWS);
        multiply_lines(turned[0], ROWS, some, rows, terms, false);
        for (int32_t column = 0; column < some.lines; column++)
            for (int32_t row = 0; row < rows.lines; row++)
                sums[first + column][first_row + row] = turned[row][column];
    }
}

static operand rows_of(vea_line *lines, vea_span rows, vea_part_format format) {
    return (operand){&lines[0][rows.from], rows.to - rows.from, VEA_Q_TILE_ROWS, 1, format};
}

void vea_full_scores(vea_q_tile *q_tile, vea_span rows) {
    const vea_part_format format = format_of(q_tile, false);
    const int32_t channels = q_tile->launch->head_dim;
    const operand keys = {q_tile->wide_k[0], q_tile->real_keys, 1, VEA_MAX_CHANNELS, format};
    multiply(q_tile->qk, rows.from, rows_of(q_tile->wide_q, rows, format), keys, channels);
    /* What is not finite was left out. An infinity's later parts are NaN. */
    for (int32_t channel = 0; channel < channels; channel++) {
        bool queries_are_finite = true;
        for (int32_t row = rows.from; row < rows.to; row++)
            queries_are_finite &= isfinite(q_tile->wide_q[channel][row]) != 0;
        for (int32_t key = 0; key < q_tile->real_keys; key++) {
            const float k = q_tile->wide_k[key][channel];
            for (int32_t row = rows.from; row < rows.to && !(queries_are_finite && isfinite(k)); row++)
                if (!isfinite(q_tile->wide_q[channel][row]) || !isfinite(k))
                    q_tile->qk[key][row] += format.parts > 1 ? NAN : q_tile->wide_q[channel][row] * k;
        }
    }
}

void vea_full_values(vea_q_tile *q_tile, vea_span rows, vea_line *weights) {
    const bool is_f16 = q_tile->launch->wide_k.type == VEA_FLOATS_F16;
    const float factor = format_of(q_tile, true).factor;
    const int32_t channels = q_tile->launch->v_dim;
    const operand values = {q_tile->wide_v[0], channels, VEA_MAX_CHANNELS, 1, format_of(q_tile, false)};
    multiply(q_tile->pv, rows.from, rows_of(weights, rows, format_of(q_tile, true)), values,
             q_tile->real_keys);
    for (int32_t channel = 0; channel < channels && is_f16; channel++)
        for (int32_t row = rows.from; row < rows.to; row++)
            q_tile->pv[channel][row] /= factor;
    for (int32_t key = 0; key < q_tile->real_keys; key++)
        for (int32_t channel = 0; channel < channels; channel++)
            for (int32_t row = rows.from; !isfinite(q_tile->wide_v[key][channel]) && row < rows.to; row++)
                if ((is_f16 ? rounded_to_f16(weights[key][row] * factor) : weights[key][row]) != 0)
                    q_tile->pv[channel][row] = NAN;
}
