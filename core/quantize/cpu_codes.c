/* From rows of Q, K and V to their codes. */
#include <float.h>

#include "quantize/cpu_pass.h"
#include "quantize_job.h"
#include "rotation.h"
#include "tensor/borrowed.h"

enum { MAX_SPAN = 128, F16_TOP_EXPONENT = 14 };

static void *codes_at(const vea_piece *piece, int32_t row) {
    return vea_row_at(&piece->quantizer->parts[piece->operand], VEA_BHND, piece->sequence.batch, piece->head,
                      piece->first + row);
}

static int64_t flat_head(const vea_piece *piece, int32_t heads, int32_t head) {
    return (int64_t)piece->sequence.batch * heads + head;
}

static bool is_spoiled(const vea_piece *piece) {
    return piece->operand != VEA_PART_Q && piece->quantizer->summaries[piece->kv_index].spoiled;
}

/* ---- Q and K: a piece is one span of rows, which holds `ways` groups ---- */

/* The row as it will be rounded: centred, balanced and rotated. */
VEA_ALWAYS_INLINE void load_changed_row(const vea_piece *piece, int32_t row, float *restrict values) {
    const vea_cpu_quantizer *quantizer = piece->quantizer;
    const bool is_q = piece->operand == VEA_PART_Q;
    const int64_t q_index = (int64_t)piece->sequence.index * quantizer->mask.heads + piece->head;
    vea_load_row(piece, row,
                 is_q ? vea_channels_of(piece, VEA_PART_Q_MEAN, q_index)
                      : vea_channels_of(piece, VEA_PART_K_MEAN, piece->kv_index),
                 values);
    const float *factors = vea_channels_of(piece, VEA_PART_Q_FACTORS, piece->kv_index);
    if (factors && !is_q)
        factors = quantizer->summaries[piece->kv_index].k_factors;
    if (factors)
        multiply_row(values, factors, piece->channels);
    if (quantizer->plan->options.rotate)
        vea_butterflies_f32(values, piece->channels);
}

/* A group's scale, and what its values are multiplied by, from its largest magnitude. */
static float scale_for(const vea_quantize_plan *plan, float top, float *factor) {
    const float power = vea_f32_from_bits(vea_f32_bits(top) & VEA_F32_INFINITY) / (1 << F16_TOP_EXPONENT);
    const float scale = plan->keeps_qk ? 1 : plan->qk_dtype == VEA_I8 ? top / INT8_RANGE : power;
    *factor = plan->qk_dtype == VEA_I8 ? INT8_RANGE / top : 1 / scale;
    return isfinite(top) ? scale : NAN;
}

VEA_ALWAYS_INLINE void store_codes(const vea_piece *piece, int32_t row, float *restrict values,
                                   float factor) {
    const vea_dtype dtype = piece->quantizer->plan->qk_dtype;
    if (dtype == VEA_I8) {
        round_row_to_int8(codes_at(piece, row), values, piece->channels, factor);
        return;
    }
    VEA_EACH_EIGHT(i, piece->channels, VEA_STORE(values + i, VEA_LOAD(floats, values + i) * factor));
    vea_convert(dtype, codes_at(piece, row), 1, VEA_F32, values, 1, piece->channels);
}

VEA_ALWAYS_INLINE void store_lse_offsets(const vea_piece *piece) {
    const vea_mask *mask = &piece->quantizer->mask;
    const vea_tensor *offsets = &piece->quantizer->parts[VEA_PART_LSE_OFFSET];
    channel_row values;
    for (int32_t row = piece->from; vea_given(offsets) && row < piece->to; row++) {
        vea_load_row(piece, row, NULL, values);
        ((float *)
             offsets->data)[flat_head(piece, mask->heads, piece->head) * mask->q_len + piece->first + row] =
            (float)mask->scale *
            dot_in_runs(values, vea_channels_of(piece, VEA_PART_K_MEAN, piece->kv_index), piece->channels);
    }
}

VEA_ALWAYS_INLINE void vea_code_span_body(const vea_piece *piece) {
    const vea_quantize_plan *plan = piece->quantizer->plan;
    const vea_mask *mask = &piece->quantizer->mask;
    const bool is_q = piece->operand == VEA_PART_Q, sound = !is_spoiled(piece);
    const vea_groups groups = is_q ? plan->q_groups : plan->k_groups;
    const float clip = (float)(is_q ? plan->options.q_clip : plan->options.k_clip);

    channel_row values;
    uint32_t largest[MAX_SPAN] = {0};
    float scales[MAX_SPAN], factors[MAX_SPAN];
    for (int32_t row = piece->from; sound && row < piece->to; row++) {
        if (!vea_counts(piece, row))
            continue;
        uint32_t *own = &largest[row / groups.run % groups.ways];
        load_changed_row(piece, row, values);
        *own = largest_in_row(*own, values, piece->channels);
    }
    for (int32_t way = 0; way < groups.ways; way++)
        scales[way] = scale_for(plan, full_scale(largest[way], clip), &factors[way]);
    for (int32_t row = piece->from; sound && row < piece->to; row++) {
        if (!vea_counts(piece, row) || isnan(scales[row / groups.run % groups.ways]))
            continue;
        load_changed_row(piece, row, values);
        store_codes(piece, row, values, factors[row / groups.run % groups.ways]);
    }

    float *stored = piece->quantizer->parts[is_q ? VEA_PART_Q_SCALE : VEA_PART_K_SCALE].data;
    if (is_q && plan->q_groups.span == 1)
        for (int32_t row = piece->from; row < piece->to; row++)
            stored[flat_head(piece, mask->heads, piece->head) * mask->q_len + piece->first + row] =
                scales[row / groups.run % groups.ways];
    else
        memcpy(stored + piece->index * groups.ways, scales, groups.ways * sizeof *scales);
    if (is_q)
        store_lse_offsets(piece);
}

VEA_DEFINE_PASS(vea_code_span)

VEA_ALWAYS_INLINE void vea_find_key_offsets_body(const vea_piece *piece) {
    const vea_mask *mask = &piece->quantizer->mask;
    const int32_t group = mask->heads / mask->kv_heads;
    float *offsets = piece->quantizer->parts[VEA_PART_KEY_OFFSET].data;
    channel_row values;
    for (int32_t key = piece->from; key < piece->to && !is_spoiled(piece); key++) {
        if (!vea_counts(piece, key))
            continue;
        vea_load_row(piece, key, vea_channels_of(piece, VEA_PART_K_MEAN, piece->kv_index), values);
        for (int32_t member = 0; member < group; member++)
            offsets[flat_head(piece, mask->heads, piece->head * group + member) * mask->kv_len +
                    piece->first + key] =
                (float)mask->scale *
                dot_in_runs(values, vea_channels_of(piece, VEA_PART_Q_MEAN, piece->kv_index * group + member),
                            piece->channels);
    }
}

VEA_DEFINE_PASS(vea_find_key_offsets)

/* ---- V: a piece is one tile ---- */

VEA_ALWAYS_INLINE void load_scaled_values(const vea_piece *piece, int32_t key, const float *restrict factors,
                                          float *restrict values) {
    vea_load_row(piece, key, piece->quantizer->summaries[piece->kv_index].v_mean, values);
    multiply_row(values, factors, piece->channels);
}

/* Stores the tile's scale, and folds its inverse into the channels' factors. */
VEA_ALWAYS_INLINE void scale_tile(const vea_piece *piece, int32_t end, float *factors) {
    channel_row row;
    uint32_t largest = 0;
    for (int32_t key = piece->from; key < end; key++) {
        if (!vea_counts(piece, key))
            continue;
        load_scaled_values(piece, key, factors, row);
        largest = largest_in_row(largest, row, piece->channels);
    }
    const float range = (float)piece->quantizer->plan->options.v_range;
    const float factor = vea_power_of_two(vea_v_tile_octaves(largest, vea_f32_bits(range)));
    ((float *)piece->quantizer->parts[VEA_PART_V_TILE_SCALE].data)[piece->index] =
        largest < VEA_F32_INFINITY ? 1 / factor : NAN;
    for (int32_t channel = 0; channel < piece->channels; channel++)
        factors[channel] = fminf(factors[channel] * factor, FLT_MAX);
}

VEA_ALWAYS_INLINE void vea_code_values_body(const vea_piece *piece) {
    const int32_t end = is_spoiled(piece) ? 0 : piece->to;
    channel_row row, factors;
    memcpy(factors, piece->quantizer->summaries[piece->kv_index].v_factors, sizeof factors);
    if (vea_given(&piece->quantizer->parts[VEA_PART_V_TILE_SCALE]))
        scale_tile(piece, end, factors);
    for (int32_t key = piece->from; key < end; key++) {
        if (!vea_counts(piece, key))
            continue;
        load_scaled_values(piece, key, factors, row);
        round_row_to_e4m3(codes_at(piece, key), row, piece->channels);
    }
}

VEA_DEFINE_PASS(vea_code_values)
