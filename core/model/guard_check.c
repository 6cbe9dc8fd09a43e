/* Results count in the largest scale among a row's tiles of V, and sums take the order of a GPU's lanes. */
#include "model/guard_check.h"

#include <float.h>
#include <string.h>

#include "cpu/tasks.h"
#include "model/hopper_rules.h"
#include "model/wide_step.h"

enum { WARP_ROWS = 16, WARPS = VEA_GUARD_ROWS / WARP_ROWS, QUADS = WARP_ROWS / 2, QUAD_LANES = 4 };

/* ---- The evidence ---- */

/* The first of a row's two. */
static int32_t probe_of(int32_t row) {
    return row / QUADS % 2 * 2;
}

void vea_write_probes(vea_q_tile *q_tile) {
    for (int32_t probe = 0; probe < VEA_PROBES; probe++) {
        const uint8_t *own = q_tile->v[VEA_FIRST_PROBE + probe],
                      *partner = q_tile->v[VEA_FIRST_PROBE + VEA_PROBE_PARTNER + probe];
        uint8_t *codes = q_tile->v[q_tile->launch->v_dim + probe];
#pragma omp simd
        for (int32_t position = 0; position < VEA_HOPPER_TILE_KEYS; position++)
            codes[position] = own[position] ^ ((own[position] ^ partner[position] >> (probe + 1)) & 1) << 7;
        if (q_tile->key_tile == 0) /* a sequence's first value is exact */
            codes[0] = 0;
    }
}

void vea_check_tile(vea_block_check *check, const vea_q_tile *q_tile, vea_span rows) {
    for (int32_t key = 0; key < q_tile->real_keys; key++)
        check->k_step = vea_higher(check->k_step, q_tile->k_scale[key]);
    for (int32_t row = rows.from; row < rows.to; row++) {
        const int32_t probe = q_tile->launch->v_dim + probe_of(row);
        const float a = q_tile->pv[probe][row], b = q_tile->pv[probe + 1][row],
                    kept = q_tile->rescale[row] * q_tile->v_unit_change[row];
        float *squares = &check->part_squares[row - rows.from];
        *squares = fmaf(*squares, kept * kept, fmaf(b, b, a * a));
    }
}

static float rescaled(float squares, float factor) {
    return (squares * factor) * factor;
}

void vea_check_part(vea_block_check *check, const vea_q_tile *q_tile, const vea_totals *totals, vea_span rows,
                    int32_t part) {
    for (int32_t row = rows.from; row < rows.to; row++) {
        const vea_v_unit *unit = &q_tile->v_units[row];
        vea_row_evidence own = {vea_hopper_m(q_tile->carried[VEA_HOPPER_LOWEST_BIAS][row]),
                                q_tile->launch->v_tile_scale ? vea_largest_v_unit(unit) : 1, 0};
        own.squares = rescaled(check->part_squares[row - rows.from], unit->size * vea_rcp(own.v_unit));
        check->part_squares[row - rows.from] = 0;
        vea_row_evidence *all = &check->rows[row - rows.from];
        if (part == 0) {
            *all = own;
            continue;
        }
        const float m = fmaxf(totals->m[row], q_tile->m[row]), v_unit = vea_higher(all->v_unit, own.v_unit);
        const float kept = vea_ex2(totals->m[row] - m) * (all->v_unit * vea_rcp(v_unit)),
                    weight = vea_ex2(q_tile->m[row] - m) * (own.v_unit * vea_rcp(v_unit));
        *all = (vea_row_evidence){fmaxf(all->top_m, own.top_m), v_unit,
                                  rescaled(all->squares, kept) + rescaled(own.squares, weight)};
    }
}

/* ---- The verdict ---- */

typedef struct judged_block {
    const vea_q_tile *q_tile;
    const vea_totals *totals;
    vea_span rows;
    float sizes[VEA_MAX_CHANNELS];   /* of each channel's codes, where the largest channel's is about 1 */
    float weights[VEA_ROW_CHANNELS]; /* their reciprocals; both are 0 if the sample shows no size */
    float underflow_floor;           /* of a row, over the root of its top weight */
    float even_terms;                /* the least terms, as values of V */

    /* All are 0 for a row that is absent or sees no key. */
    float to_result[VEA_GUARD_ROWS], terms[VEA_GUARD_ROWS], top_root[VEA_GUARD_ROWS];
} judged_block;

/* A NaN counts as the largest float. */
static float rough_root(float x) {
    return vea_f32_from_bits((vea_f32_bits(fminf(x, FLT_MAX)) >> 1) + VEA_ROOT_BITS);
}

static void find_sizes(judged_block *block, const vea_guard_block *record) {
    const vea_launch *launch = block->q_tile->launch;
    const float spread = record->most_v * vea_rcp(record->least_v), inverse = vea_rcp(record->most_v);
    const float typical = vea_rcp(rough_root(spread)),
                slack = spread < VEA_CHANCE_RATIO ? VEA_CHANCE_SLACK : 1;
    const float inverse_slack = vea_rcp(slack);
    const int64_t first = vea_first_channel(block->q_tile);
    for (int32_t channel = 0; channel < launch->v_dim; channel++) {
        const float sampled = launch->guard.v_sizes[first + channel] * inverse;
        if (!(sampled > 0))
            continue;
        const float size = fminf(fmaxf(typical, sampled * inverse_slack), sampled * slack);
        block->sizes[channel] = size * vea_rcp(launch->v_scale[first + channel]);
    }
    const float unit = launch->guard.fills_range ? vea_rcp(block->sizes[VEA_FIRST_PROBE]) : 1;
    for (int32_t channel = 0; channel < launch->v_dim; channel++) {
        block->sizes[channel] *= unit;
        if (channel < VEA_ROW_CHANNELS && block->sizes[channel] > 0)
            block->weights[channel] = vea_rcp(block->sizes[channel]);
    }
    if (!launch->guard.fills_range)
        block->even_terms = (record->most_v * VEA_EVEN_TERMS) * vea_rcp(rough_root((float)record->values));
    block->underflow_floor = fmaxf(launch->guard.v_range * VEA_UNDERFLOW_ROW, spread * VEA_UNDERFLOW_CODE);
}

static void find_terms(judged_block *block, const vea_row_evidence *evidence, int32_t row) {
    const float top_probability = 448, v_range = block->q_tile->launch->guard.v_range;
    const float reciprocal = vea_rcp(block->totals->d[row]);
    const float top_weight =
        (top_probability * vea_ex2(evidence->top_m - block->totals->m[row])) * reciprocal;
    const float *sizes = &block->sizes[VEA_FIRST_PROBE + probe_of(row)];
    const float measured =
        rough_root(evidence->squares * vea_rcp(fmaf(sizes[1], sizes[1], sizes[0] * sizes[0]))) * reciprocal;
    const float even = (1 - top_weight) * (block->even_terms * vea_rcp(evidence->v_unit));
    const int32_t i = row - block->rows.from;
    block->to_result[i] = reciprocal * (block->totals->v_unit[row] * vea_rcp(evidence->v_unit));
    block->top_root[i] = rough_root(top_weight);
    block->terms[i] = fmaxf(fminf(fmaxf(measured, even), (1 - top_weight) * (v_range * VEA_MOST_TERMS)),
                            block->top_root[i] * (v_range * VEA_UNDERFLOW_TERMS));
}

static float sum_of_warp(const float *values) {
    float sums[WARP_ROWS];
    memcpy(sums, values, sizeof sums);
    for (int32_t half = WARP_ROWS / 2; half > 0; half /= 2)
        for (int32_t i = 0; i < half; i++)
            sums[i] += sums[i + half];
    return sums[0];
}

static bool is_weak_row(const judged_block *block, int32_t i, float share_of_terms) {
    const vea_launch *launch = block->q_tile->launch;
    const float *ro = block->totals->ro[block->rows.from + i];
    const int32_t channels = vea_min(launch->v_dim, VEA_ROW_CHANNELS);
    float sums[QUAD_LANES] = {0};
    bool is_finite = true;
    for (int32_t channel = 0; channel < channels; channel++) {
        float *sum = &sums[channel / 2 % QUAD_LANES];
        *sum = fmaf(fabsf(ro[channel]), block->weights[channel], *sum);
    }
    for (int32_t channel = 0; channel < launch->v_dim && launch->splits > 1; channel++)
        is_finite &= isfinite(ro[channel]) != 0;
    const float least = fmaxf(fminf(VEA_OWN_TERMS * block->terms[i], share_of_terms) * VEA_LEAST_ROW,
                              block->top_root[i] * block->underflow_floor);
    return !(is_finite &&
             ((sums[0] + sums[1]) + (sums[2] + sums[3])) * block->to_result[i] >= least * (float)channels);
}

/* A lane adds the magnitudes of its row i and the one 8 further, in units of 512 codes, and rounds to bf16.
 */
VEA_ALWAYS_INLINE void add_pair(const judged_block *block, int32_t i, float *restrict pair,
                                float *restrict powers) {
    const int32_t channels = block->q_tile->launch->v_dim, rows = block->rows.to - block->rows.from;
    const bool has_second = i + QUADS < rows;
    const float *a = block->totals->ro[block->rows.from + (i < rows ? i : 0)],
                *b = has_second ? block->totals->ro[block->rows.from + i + QUADS] : a;
    const float a_factor = block->to_result[i] * 0x1p-9F, b_factor = block->to_result[i + QUADS] * 0x1p-9F;
#pragma omp simd
    for (int32_t channel = 0; channel < channels; channel++) {
        const float product = fabsf(a[channel]) * a_factor, first = product > 1   ? 1
                                                                    : product > 0 ? product
                                                                                  : 0;
        const uint32_t bits = vea_f32_bits(has_second ? fmaf(fabsf(b[channel]), b_factor, first) : first);
        pair[channel] = vea_f32_from_bits((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000U);
    }
    vea_find_powers(pair, channels, 0x1p-126F, powers);
}

VEA_ON_EVERY_PATH(find_pair, add_pair, (const judged_block *block, int32_t i, float *pair, float *powers),
                  (block, i, pair, powers))

/* Two 16-bit products with ones add the pairs. */
static bool has_weak_channel(const judged_block *block, float terms) {
    const int32_t channels = block->q_tile->launch->v_dim;
    float sums[VEA_MAX_CHANNELS] = {0}, ones[VEA_WIDE_STEP];
    float pairs[VEA_WIDE_STEP][VEA_MAX_CHANNELS] = {0}, powers[VEA_WIDE_STEP][VEA_MAX_CHANNELS] = {0};
    for (int32_t first = 0; first < WARPS * QUADS; first += VEA_WIDE_STEP) {
        for (int32_t term = 0; term < VEA_WIDE_STEP; term++) {
            find_pair(block, (first + term) / QUADS * WARP_ROWS + term % QUADS, pairs[term], powers[term]);
            ones[term] = 1;
        }
        vea_add_wide_step(sums, channels, pairs[0], powers[0], VEA_MAX_CHANNELS, ones, ones);
    }
    bool is_weak = false;
    for (int32_t channel = 0; channel < channels; channel++)
        is_weak |= sums[channel] < block->sizes[channel] * (terms * (VEA_LEAST_CHANNEL * 0x1p-9F));
    return is_weak;
}

static bool has_small_result(judged_block *block) {
    const vea_q_tile *q_tile = block->q_tile;
    const int32_t rows = block->rows.to - block->rows.from;
    float terms[WARPS];
    for (int32_t warp = 0; warp < WARPS; warp++) {
        const int32_t first = warp * WARP_ROWS, end = vea_min(first + WARP_ROWS, rows);
        terms[warp] = sum_of_warp(&block->terms[first]);
        const float of_roots = vea_rcp(sum_of_warp(&block->top_root[first])),
                    of_rows = vea_rcp((float)(end - first));
        for (int32_t i = first; i < end; i++)
            if (block->totals->d[block->rows.from + i] != 0 &&
                is_weak_row(block, i, terms[warp] * fminf(block->top_root[i] * of_roots, of_rows)))
                return true;
    }
    return !vea_follows_last_block(q_tile->first_row + block->rows.from, rows) &&
           has_weak_channel(block, (terms[0] + terms[1]) + (terms[2] + terms[3]));
}

uint32_t vea_check_block(const vea_block_check *check, const vea_q_tile *q_tile, const vea_totals *totals,
                         vea_span rows, const vea_guard_block *record) {
    const bool is_wide = vea_has_wide_qk(q_tile->launch);
    judged_block block = {.q_tile = q_tile, .totals = totals, .rows = rows};
    find_sizes(&block, record);
    for (int32_t row = rows.from; row < rows.to; row++) {
        if (totals->d[row] == 0)
            continue;
        if (!(vea_hopper_row_slope(q_tile, row) * check->k_step <= q_tile->launch->guard.most_slope))
            return is_wide ? VEA_HUGE_LOGITS : VEA_LARGE_LOGITS;
        find_terms(&block, &check->rows[row - rows.from], row);
    }
    return !has_small_result(&block) ? 0 : is_wide ? VEA_SMALL_QK16_RESULT : VEA_SMALL_INT8_RESULT;
}
