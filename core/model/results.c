#include "model/results.h"

#include <math.h>

#include "model/instructions.ffi.h"
#include "tensor/convert.h"
#include "tensor/scalar.h"

/* As the problem's tensors count it. */
static int32_t query_of(const vea_strip *strip, int32_t row) {
    return strip->head.sequence.first_row + strip->first_row + row;
}

/* Copies a row's `count` values, which lie VEA_STRIP_ROWS apart, if the checkpoint is wanted. */
static void capture_floats(float *checkpoint, int64_t at, const void *columns, int32_t row, int64_t count,
                           float unit) {
    for (int64_t i = 0; checkpoint && i < count; i++)
        checkpoint[at * count + i] = ((const float *)columns)[i * VEA_STRIP_ROWS + row] * unit;
}

void vea_capture_tile(const vea_arithmetic *arithmetic, const vea_strip *strip, int32_t row) {
    const vea_capture *capture = &strip->launch->capture;
    const int64_t at = vea_capture_tile_row(&capture->window, strip->head.sequence.batch, strip->head.head,
                                            strip->tile, query_of(strip, row));
    if (at < 0)
        return;
    const int32_t channels = strip->launch->v_dim;
    capture_floats(capture->qk, at, strip->qk, row, strip->tile_keys, 1);
    capture_floats(capture->m, at, strip->m, row, 1, 1);
    capture_floats(capture->rescale, at, strip->rescale, row, 1, 1);
    capture_floats(capture->d, at, strip->d, row, arithmetic->d_parts, 1);
    capture_floats(capture->ro, at, strip->ro, row, channels, strip->v_units[row].size);
    for (int32_t key = 0; capture->p && key < strip->tile_keys; key++)
        capture->p[at * strip->tile_keys + key] = strip->p[key][row];
    if (arithmetic->pv_dtype == VEA_F32) {
        capture_floats(capture->pv, at, strip->pv, row, channels, strip->v_units[row].size);
        return;
    }
    for (int32_t channel = 0; capture->pv && channel < channels; channel++)
        ((uint16_t *)capture->pv)[at * channels + channel] = vea_f32_to_f16(strip->pv[channel][row]);
}

void vea_add_part(const vea_arithmetic *arithmetic, const vea_strip *strip, int32_t part, int32_t row,
                  vea_totals *totals) {
    const float sum = arithmetic->d_parts == 1
                          ? strip->d[0][row]
                          : (strip->d[0][row] + strip->d[1][row]) + (strip->d[2][row] + strip->d[3][row]);
    const float d = isnan(strip->v_units[row].size) ? NAN : sum;
    const bool is_split = strip->launch->splits > 1;
    const float unit = is_split ? strip->v_units[row].size : 1;
    const float m = part ? fmaxf(totals->m[row], strip->m[row]) : strip->m[row];
    const float kept = part ? vea_ex2(totals->m[row] - m) : 0, weight = part ? vea_ex2(strip->m[row] - m) : 1;
    for (int32_t channel = 0; channel < strip->launch->v_dim; channel++) {
        float *total = &totals->ro[row][channel];
        const float own = strip->ro[channel][row] * unit;
        *total = part ? fmaf(own, weight, *total * kept) : own;
    }
    totals->d[row] = part ? fmaf(d, weight, totals->d[row] * kept) : d;
    totals->m[row] = m;
    totals->v_unit[row] = is_split ? 1 : strip->v_units[row].size;
}

static void store_row(const vea_launch *launch, const vea_window *work, int32_t batch, int32_t head,
                      int32_t query, float *values, float lse) {
    const int64_t b = batch - work->batch_from, h = head - work->head_from, r = query - work->row_from;
    const vea_dtype dtype = (vea_dtype)launch->out_type;
    const int64_t offset = b * launch->out_stride[0] + h * launch->out_stride[1] + r * launch->out_stride[2];
    for (int32_t channel = 0; dtype == VEA_F16 && channel < launch->v_dim; channel++)
        values[channel] =
            fabsf(values[channel]) > 65504 ? copysignf(65504, values[channel]) : values[channel];
    vea_convert(dtype, (char *)launch->out + offset * vea_dtype_size(dtype), 1, VEA_F32, values, 1,
                launch->v_dim);
    if (launch->lse)
        launch->lse[(b * work->heads + h) * work->rows + r] = lse;
}

void vea_finish_row(const vea_strip *strip, const vea_totals *totals, const vea_window *work, int32_t row) {
    const vea_launch *launch = strip->launch;
    const vea_sequence *sequence = &strip->head.sequence;
    const int32_t head = strip->head.head, query = query_of(strip, row);
    const float offset = launch->mask.softcap > 0 ? 0 : strip->lse_offset[row]; /* a cap has had it */
    float total = totals->d[row], m = totals->m[row], reciprocal = vea_rcp(total), keys_share = 1;
    if (launch->mask.sinks) {
        const float unlimited = (launch->mask.sinks[head] - offset) * (float)M_LOG2E;
        const float sink = unlimited > 0x1p127F ? 0x1p127F : unlimited;
        const float top = fmaxf(m, sink), weight = vea_ex2(m - top), own = total * weight;
        total = own + vea_ex2(sink - top);
        reciprocal = vea_rcp(total) * weight;
        keys_share = own * vea_rcp(total);
        m = top;
    }
    const int64_t captured_at = vea_capture_row(&launch->capture.window, sequence->batch, head, query);
    if (launch->capture.reciprocal && captured_at >= 0)
        launch->capture.reciprocal[captured_at] = reciprocal;

    const int64_t first =
        ((int64_t)sequence->index * launch->kv_heads + vea_kv_head(launch, head)) * launch->v_dim;
    float values[VEA_MAX_CHANNELS];
    for (int32_t channel = 0; channel < launch->v_dim; channel++) {
        float value = (totals->ro[row][channel] * (reciprocal * totals->v_unit[row])) *
                      launch->v_scale[first + channel];
        if (launch->v_mean)
            value = fmaf(launch->v_mean[first + channel], keys_share, value);
        values[channel] = totals->has_visible_key[row] ? value : 0;
    }
    /* A NaN in K or V shows in V's scales alone. */
    const float lse = (log2f(total) + m) * (float)M_LN2 + offset + launch->v_scale[first] * 0;
    const float without_keys = launch->mask.sinks ? launch->mask.sinks[head] : -INFINITY;
    store_row(launch, work, sequence->batch, head, query, values,
              totals->has_visible_key[row] ? lse : without_keys);
}

void vea_finish_padding(const vea_launch *launch, const vea_window *work) {
    float zeros[VEA_MAX_CHANNELS] = {0};
    const vea_mask *mask = &launch->mask;
    for (int32_t batch = work->batch_from; batch < work->batch_from + work->batches; batch++) {
        /* On a stream, offsets that end too soon leave rows over as well. */
        const vea_sequence last = vea_sequence_at(mask, mask->cu_seqlens_q ? mask->sequences - 1 : batch);
        const int32_t end = work->row_from + work->rows;
        for (int32_t row = vea_clamp(last.first_row + last.rows, work->row_from, end); row < end; row++)
            for (int32_t head = work->head_from; head < work->head_from + work->heads; head++)
                store_row(launch, work, batch, head, row, zeros, -INFINITY);
    }
}
