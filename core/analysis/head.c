#include "analysis/head.h"

#include <math.h>
#include <string.h>

#include "attention/views.h"
#include "cpu/rows.h"
#include "fail.h"
#include "tensor/convert.h"
#include "tensor/view.h"

static const vea_device host = {VEA_CPU, 0};

static void keep_index(vea_tensor *tensor, int32_t axis, int64_t index) {
    *tensor = vea_view_slice(*tensor, axis, index, index + 1);
}

/* One head of q, k or v; packed V has its heads on the same axis. */
static vea_status take_rows(vea_tensor view, vea_layout layout, int32_t batch, int32_t head,
                            vea_tensor *part) {
    keep_index(&view, 0, batch);
    keep_index(&view, vea_head_axis(layout), head);
    if (view.device.kind != VEA_CPU)
        return vea_tensor_to(&view, view.dtype, host, part);
    vea_tensor_retain(&view);
    *part = view;
    return VEA_OK;
}

/* One head of a tensor that is [batch, heads, count], or flat. */
static vea_status take_scales(vea_tensor view, int32_t batches, int32_t heads, int32_t batch, int32_t head,
                              vea_tensor *part) {
    if (view.dtype == VEA_ABSENT)
        return VEA_OK;
    if (view.rank == 1) {
        const int64_t count = view.shape[0] / batches / heads, stride = view.stride[0];
        view.rank = 3;
        view.shape[2] = count;
        memcpy(view.stride, (int64_t[]){heads * count * stride, count * stride, stride}, 3 * sizeof stride);
    }
    keep_index(&view, 0, batch);
    keep_index(&view, 1, head);
    return vea_tensor_to(&view, view.dtype, host, part);
}

static vea_status take_inputs(const vea_subject *subject, const vea_sizes *sizes, vea_inputs *part) {
    const vea_inputs *whole = subject->inputs;
    const int32_t batch = subject->batch, head = subject->head;
    const int32_t kv_head = head / (sizes->heads / sizes->kv_heads);
    *part = (vea_inputs){.layout = whole->layout,
                         .causal = whole->causal,
                         .scale = whole->scale,
                         .v_packed = whole->v_packed,
                         .q_groups = whole->q_groups,
                         .k_groups = whole->k_groups};
    VEA_TRY(vea_inputs_granularity(subject->variant, whole, &part->granularity));
    VEA_TRY(take_rows(whole->q, whole->layout, batch, head, &part->q));
    VEA_TRY(take_rows(whole->k, whole->layout, batch, kv_head, &part->k));
    VEA_TRY(take_rows(whole->v, whole->layout, batch, kv_head, &part->v));
    VEA_TRY(take_scales(whole->q_scale, sizes->batch, sizes->heads, batch, head, &part->q_scale));
    VEA_TRY(take_scales(whole->lse_offset, sizes->batch, sizes->heads, batch, head, &part->lse_offset));
    VEA_TRY(take_scales(whole->k_scale, sizes->batch, sizes->kv_heads, batch, kv_head, &part->k_scale));
    VEA_TRY(take_scales(whole->v_scale, sizes->batch, sizes->kv_heads, batch, kv_head, &part->v_scale));
    VEA_TRY(take_scales(whole->v_mean, sizes->batch, sizes->kv_heads, batch, kv_head, &part->v_mean));
    if (whole->kv_lens.dtype == VEA_ABSENT)
        return VEA_OK;
    vea_tensor length = whole->kv_lens;
    keep_index(&length, 0, batch);
    return vea_tensor_to(&length, length.dtype, host, &part->kv_lens);
}

static vea_status take_problem(const vea_subject *subject, const vea_sizes *sizes, vea_problem *part) {
    const vea_problem *whole = subject->problem;
    vea_sizes own;
    VEA_TRY(vea_problem_sizes(whole, &own));
    if (memcmp(&own, sizes, sizeof own) != 0)
        return vea_fail(VEA_INVALID, "the problem and the inputs have different sizes");
    const int32_t kv_head = subject->head / (sizes->heads / sizes->kv_heads);
    part->layout = whole->layout;
    VEA_TRY(take_rows(whole->q, whole->layout, subject->batch, subject->head, &part->q));
    VEA_TRY(take_rows(whole->k, whole->layout, subject->batch, kv_head, &part->k));
    return take_rows(whole->v, whole->layout, subject->batch, kv_head, &part->v);
}

static vea_status open_head(const vea_subject *subject, vea_head *head) {
    if (!subject || !subject->variant || !subject->inputs)
        return vea_fail(VEA_INVALID, "a subject needs a variant and inputs");
    vea_sizes sizes;
    VEA_TRY(vea_inputs_sizes(subject->inputs, &sizes));
    if (subject->batch < 0 || subject->batch >= sizes.batch || subject->head < 0 ||
        subject->head >= sizes.heads)
        return vea_fail(VEA_INVALID, "there is no head %d in batch entry %d", subject->head, subject->batch);
    vea_selection selection = {.rows = subject->rows};
    VEA_TRY(vea_selection_resolve(&selection, &sizes, 1));
    VEA_TRY(vea_variant_geometry(subject->variant, sizes.head_dim, &head->geometry));
    VEA_TRY(take_inputs(subject, &sizes, &head->inputs));
    if (subject->problem)
        VEA_TRY(take_problem(subject, &sizes, &head->problem));

    const vea_inputs *inputs = &head->inputs;
    head->variant = subject->variant;
    head->rows = selection.rows;
    head->sizes = (vea_sizes){1, 1, 1, sizes.q_len, sizes.kv_len, sizes.head_dim};
    if (inputs->kv_lens.dtype != VEA_ABSENT)
        head->sizes.kv_len = vea_clamp(*(const int32_t *)inputs->kv_lens.data, 0, sizes.kv_len);
    head->q_scale = vea_row_scales_of(&inputs->q_scale, head->geometry.q_groups[inputs->granularity]);
    head->k_scale = vea_row_scales_of(&inputs->k_scale, head->geometry.k_groups[inputs->granularity]);
    return VEA_OK;
}

vea_status vea_with_head(const vea_subject *subject, vea_head_work *work, void *context) {
    vea_head head = {0};
    vea_status status = open_head(subject, &head);
    if (status == VEA_OK)
        status = work(&head, context);
    vea_inputs_release(&head.inputs);
    vea_tensor_release(&head.problem.q);
    vea_tensor_release(&head.problem.k);
    vea_tensor_release(&head.problem.v);
    return status;
}

static void load_row(const vea_tensor *tensor, vea_layout layout, int32_t row, double *values) {
    vea_load_f64(tensor->dtype, vea_row_at(tensor, layout, 0, 0, row), tensor->stride[3], tensor->shape[3],
                 values);
}

static void load_codes(const vea_head *head, vea_operand operand, int32_t row, double *values) {
    const vea_inputs *inputs = &head->inputs;
    const vea_tensor *tensors[] = {&inputs->q, &inputs->k, &inputs->v}, *tensor = tensors[operand];
    if (operand == VEA_OPERAND_V && inputs->v_packed)
        vea_load_f64(VEA_E4M3, (const char *)tensor->data + vea_packed_position(row) * tensor->stride[3],
                     tensor->stride[vea_row_axis(inputs->layout)], head->sizes.head_dim, values);
    else
        load_row(tensor, inputs->layout, row, values);
}

/* Evenly spread from -0.5 to 0.5, and the same for the same place. */
static double jitter(vea_operand operand, int32_t row, int32_t channel) {
    uint64_t mixed = ((uint64_t)row << 32 | (uint64_t)channel << 2 | operand) * 0x9e3779b97f4a7c15;
    mixed = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93;
    return (double)(int32_t)(mixed >> 32) * 0x1p-32;
}

static void undo_rounding(vea_operand operand, int32_t row, int32_t channels, double *codes) {
    for (int32_t channel = 0; channel < channels; channel++) {
        const double step = operand == VEA_OPERAND_V ? fmax(fabs(codes[channel]) * 0x1p-4, 0x1p-9) : 1;
        codes[channel] += step * jitter(operand, row, channel);
    }
}

void vea_head_load(const vea_head *head, vea_operand operand, vea_source source, int32_t row,
                   double *values) {
    if (source >= VEA_SOURCE_TRUE && vea_head_has_problem(head)) {
        const vea_tensor *tensors[] = {&head->problem.q, &head->problem.k, &head->problem.v};
        load_row(tensors[operand], head->problem.layout, row, values);
        return;
    }
    load_codes(head, operand, row, values);
    if (source == VEA_SOURCE_CODES)
        return;
    const int32_t channels = head->sizes.head_dim;
    if (source == VEA_SOURCE_PLAUSIBLE)
        undo_rounding(operand, row, channels, values);
    if (operand == VEA_OPERAND_V) {
        const float *scale = head->inputs.v_scale.data, *mean = head->inputs.v_mean.data;
        for (int32_t channel = 0; channel < channels; channel++)
            values[channel] = values[channel] * scale[channel] + (mean ? mean[channel] : 0);
        return;
    }
    const double scale = vea_row_scale(operand == VEA_OPERAND_Q ? &head->q_scale : &head->k_scale, 0, row);
    for (int32_t channel = 0; channel < channels; channel++)
        values[channel] *= scale;
}
