#include "attention/precision.h"

#include "fail.h"
#include "mask/mask.h"
#include "mask/pattern.h"
#include "tensor/view.h"

vea_precision vea_precision_for(uint32_t reasons, bool has_int8) {
    if (reasons & VEA_FULL_REASONS)
        return VEA_PRECISION_FULL;
    return reasons & VEA_QK16_REASONS || !has_int8 ? VEA_PRECISION_QK16 : VEA_PRECISION_INT8;
}

const char *vea_reason_name(uint32_t reasons) {
    if (reasons & VEA_FEW_NUMBERS)
        return "few_numbers";
    if (reasons & (VEA_SMALL_INT8_RESULT | VEA_SMALL_QK16_RESULT))
        return "small_result";
    if (reasons & VEA_HUGE_LOGITS)
        return "huge_logits";
    if (reasons & VEA_ALIKE_CHANNELS)
        return "alike_channels";
    return reasons & VEA_QK16_REASONS ? "large_logits" : NULL;
}

/* Copies each block's reasons to its rows, and adds up the scores within their bands by precision. */
static void read_blocks(const vea_mask *mask, const vea_guard_block *blocks, bool has_int8,
                        vea_run_result *result) {
    const vea_selection *part = &result->computed;
    uint8_t *reasons = result->reasons.data;
    for (int32_t batch = part->batch.from; batch < part->batch.to; batch++) {
        for (int32_t head = part->heads.from; head < part->heads.to; head++) {
            for (int32_t index = 0; index < vea_row_block_count(mask, part->rows, VEA_GUARD_ROWS); index++) {
                const vea_row_block block = vea_row_block_at(mask, batch, part->rows, VEA_GUARD_ROWS, index);
                for (int32_t row = block.rows.from; row < block.rows.to; row++) {
                    const uint32_t own = blocks[vea_guard_index(mask, &block.sequence, head, row)].reasons;
                    const vea_span keys = vea_band(mask, &block.sequence, row, row);
                    reasons[block.sequence.first_row + row - part->rows.from] = (uint8_t)own;
                    result->precision[vea_precision_for(own, has_int8)] += keys.to - keys.from;
                }
            }
            reasons += part->rows.to - part->rows.from;
        }
    }
}

/* Release `blocks` and `lengths` even after a failure. */
static vea_status read_guard(const vea_staged *first, const vea_guard_plan *guard, vea_tensor *blocks,
                             vea_pattern *lengths, vea_run_result *result) {
    vea_pattern band = *guard->problem->pattern;
    band.mask = band.bias = band.block_mask = band.sinks = (vea_tensor){0};
    VEA_TRY(vea_pattern_to(&band, vea_host, lengths));
    VEA_TRY(vea_tensor_to(&guard->second.parts[VEA_PART_GUARD], VEA_U8, vea_host, blocks));
    VEA_TRY(vea_tensor_new(VEA_U8, vea_host, 3, result->lse.shape, &result->reasons));
    const vea_mask mask = vea_mask_of(lengths, &first->plan.sizes);
    read_blocks(&mask, blocks->data, first->plan.qk_dtype == VEA_I8, result);
    return VEA_OK;
}

vea_status vea_read_precision(const vea_staged *first, const vea_guard_plan *guard, vea_run_result *result) {
    vea_tensor blocks = {0};
    vea_pattern lengths = {0};
    const vea_status status = guard->problem ? read_guard(first, guard, &blocks, &lengths, result) : VEA_OK;
    vea_tensor_release(&blocks);
    vea_pattern_release(&lengths);
    double *shares = result->precision;
    const double all = shares[VEA_PRECISION_INT8] + shares[VEA_PRECISION_QK16] + shares[VEA_PRECISION_FULL];
    const vea_precision usual = vea_precision_for(0, first->plan.qk_dtype == VEA_I8);
    for (vea_precision precision = 0; precision < VEA_PRECISION_COUNT; precision++)
        shares[precision] = all > 0 ? shares[precision] / all : precision == usual;
    return status;
}
