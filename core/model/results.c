#include "model/results.h"

#include <math.h>

#include "model/instructions.ffi.h"
#include "tensor/convert.h"
#include "tensor/scalar.h"

/* As the problem's tensors count it. */
static int32_t query_of(const vea_q_tile *q_tile, int32_t row) {
    return q_tile->head.sequence.first_row + q_tile->first_row + row;
}

/* Copies a row's `count` values, which lie VEA_Q_TILE_ROWS apart, if the checkpoint is wanted. */
static void capture_floats(float *checkpoint, int64_t at, const void *columns, int32_t row, int64_t count,
                           float unit) {
    for (int64_t i = 0; checkpoint && i < count; i++)
        checkpoint[at * count + i] = ((const float *)columns)[i * VEA_Q_TILE_ROWS + row] * unit;
}

void vea_capture_tile(const vea_arithmetic *arithmetic, const vea_q_tile *q_tile, int32_t row) {
    const vea_capture *capture = &q_tile->launch->capture;
    const int64_t at = vea_capture_tile_row(&capture->window, q_tile->head.sequence.batch, q_tile->head.head,
                                            q_tile->key_tile, query_of(q_tile, row));
    if (at < 0)
        return;
    const int32_t channels = q_tile->launch->v_dim;
    capture_floats(capture->qk, at, q_tile->qk, row, q_tile->tile_keys, 1);
    capture_floats(capture->m, at, q_tile->m, row, 1, 1);
    capture_floats(capture->rescale, at, q_tile->rescale, row, 1, 1);
    capture_floats(capture->d, at, q_tile->d, row, arithmetic->d_parts, 1);
    capture_floats(capture->ro, at, q_tile->ro, row, channels, q_tile->v_units[row].size);
    for (int32_t key = 0; capture->p && key < q_tile->tile_keys; key++)
        capture->p[at * q_tile->tile_keys + key] = q_tile->p[key][row];
    if (arithmetic->pv_dtype == VEA_F32) {
        capture_floats(capture->pv, at, q_tile->pv, row, channels, q_tile->v_units[row].size);
        return;
    }
    for (int32_t channel = 0; capture->pv && channel < channels; channel++)
        ((uint16_t *)capture->pv)[at * channels + channel] = vea_f32_to_f16(q_tile->pv[channel][row]);
}

void vea_add_part(const vea_arithmetic *arithmetic, const vea_q_tile *q_tile, int32_t part, int32_t row,
                  vea_totals *totals) {
    const float sum = arithmetic->d_parts == 1
                          ? q_tile->d[0][row]
                          : (q_tile->d[0][row] + q_tile->d[1][row]) + (q_tile->d[2][row] + q_tile->d[3][row]);
    const float d = isnan(q_tile->v_units[row].size) ? NAN : sum;
    const bool is_split = q_tile->launch->splits > 1;
    const float unit = is_split ? q_tile->v_units[row].size : 1;
    const float m = part ? fmaxf(totals->m[row], q_tile->m[row]) : q_tile->m[row];
    const float rescale = part ? vea_ex2(totals->m[row] - m) : 0,
                weight = part ? vea_ex2(q_tile->m[row] - m) : 1;
    for (int32_t channel = 0; channel < q_tile->launch->v_dim; channel++) {
        float *total = &totals->ro[row][channel];
        const float own = q_tile->ro[channel][row] * unit;
        *total = part ? fmaf(own, weight, *total * rescale) : own;
    }
    totals->d[row] = part ? fmaf(d, weight, totals->d[row] * rescale) : d;
    totals->m[row] = m;
    totals->v_unit[row] = is_split ? 1 : q_tile->v_units[row].size;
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

void vea_finish_row(const vea_q_tile *q_tile, const vea_totals *totals, const vea_window *work, int32_t row) {
    const vea_launch *launch = q_tile->launch;
    const vea_sequence *sequence = &q_tile->head.sequence;
    const int32_t head = q_tile->head.head, query = query_of(q_tile, row);
    const float offset = launch->mask.softcap > 0 ? 0 : q_tile->lse_offset[row]; /* a cap has had it */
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

    const int64_t first = vea_first_channel(q_tile);
    float values[VEA_MAX_CHANNELS];
    for (int32_t channel = 0; channel < launch->v_dim; channel++) {
        float value = (totals->ro[row][channel] * (reciprocal * totals->v_unit[row])) *
                      (launch->v_scale ? launch->v_scale[first + channel] : 1);
        if (launch->v_mean)
            value = fmaf(launch->v_mean[first + channel], keys_share, value);
        values[channel] = totals->has_visible_key[row] ? value : 0;
    }
    /* A NaN in K or V shows in V's scales alone. */
    const float lse =
        (log2f(total) + m) * (float)M_LN2 + offset + (launch->v_scale ? launch->v_scale[first] * 0 : 0);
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
