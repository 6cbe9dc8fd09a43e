#include "analysis/operands.h"

#include <string.h>

#include "cpu/rows.h"
#include "rotation.h"
#include "tensor/convert.h"

static int32_t first_of(const vea_sequence *sequence, vea_operand operand) {
    return operand == VEA_OPERAND_Q ? sequence->first_row : sequence->first_key;
}

double vea_head_row_scale(const vea_head *head, const vea_sequence *sequence, vea_operand operand,
                          int32_t row) {
    const vea_row_scales *all[] = {&head->q_scale, &head->k_scale, &head->v_tile_scale},
                         *scales = all[operand];
    if (!scales->data)
        return 1;
    return *vea_sequence_scale_at(scales, &head->mask, 0, sequence->index, first_of(sequence, operand), row);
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
                     tensor->stride[vea_row_axis(inputs->layout)], head->sizes.v_dim, values);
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

static void undo_transforms(const vea_head *head, const vea_sequence *sequence, vea_operand operand,
                            double *values) {
    const vea_inputs *inputs = &head->inputs;
    if (inputs->rotated)
        vea_rotate_back(values, head->sizes.head_dim);
    for (int32_t channel = 0; vea_given(&inputs->balance) && channel < head->sizes.head_dim; channel++) {
        const double factor = vea_channel_value(&inputs->balance, sequence, channel);
        values[channel] = operand == VEA_OPERAND_Q ? values[channel] / factor : values[channel] * factor;
    }
}

static void undo_v_scales(const vea_head *head, const vea_sequence *sequence, double *values) {
    const int32_t channels = head->sizes.v_dim;
    const int64_t first = (int64_t)sequence->index * channels;
    const float *scale = head->inputs.v_scale.data, *mean = head->inputs.v_mean.data;
    for (int32_t channel = 0; channel < channels; channel++)
        values[channel] = values[channel] * scale[first + channel] + (mean ? mean[first + channel] : 0);
}

void vea_head_load(const vea_head *head, const vea_sequence *sequence, vea_operand operand, vea_source source,
                   int32_t row, double *values) {
    const bool is_v = operand == VEA_OPERAND_V;
    const int32_t channels = is_v ? head->sizes.v_dim : head->sizes.head_dim;
    const int32_t at = first_of(sequence, operand) + row;
    if (operand != VEA_OPERAND_Q && !vea_key_is_live(head, sequence, row)) {
        memset(values, 0, channels * sizeof *values);
        return;
    }
    if (vea_source_is_problem(head, source)) {
        const vea_tensor *tensors[] = {&head->problem.q, &head->problem.k, &head->problem.v};
        load_row(tensors[operand], head->problem.layout, at, values);
        return;
    }
    load_codes(head, operand, at, values);
    /* Q and K in 16 bits may never have been rounded. */
    if (source == VEA_SOURCE_PLAUSIBLE && (is_v || head->inputs.q.dtype == VEA_I8))
        undo_rounding(operand, row, channels, values);
    const double scale =
        is_v || source != VEA_SOURCE_CODES ? vea_head_row_scale(head, sequence, operand, row) : 1;
    for (int32_t channel = 0; scale != 1 && channel < channels; channel++)
        values[channel] *= scale;
    if (source == VEA_SOURCE_CODES)
        return;
    if (is_v)
        undo_v_scales(head, sequence, values);
    else
        undo_transforms(head, sequence, operand, values);
}
