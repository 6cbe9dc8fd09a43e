/* The `qk` checkpoint, whose unit depends on the tile, in nats. */
#include <math.h>

#include "analysis/operands.h"
#include "cpu/tasks.h"
#include "fail.h"
#include "tensor/view.h"

enum { BLOCK_ROWS = 64 };

typedef struct shared_job {
    const vea_head *head;
    int32_t first_tile;
    const vea_tensor *qk;
} shared_job;

/* Whether the kernel has already multiplied this tile's scores by their scales. */
static bool is_dequantized(const vea_head *head, const vea_sequence *sequence, int32_t row, int32_t tile) {
    const vea_geometry *geometry = &head->geometry;
    const int32_t first_row = row - row % geometry->block_rows;
    const vea_span keys = vea_band(&head->mask, sequence, first_row, first_row + geometry->block_rows - 1);
    return geometry->dequantized_tiles > 0 &&
           tile + geometry->dequantized_tiles >= vea_pieces(keys.to, geometry->tile_keys);
}

static void convert_row(const shared_job *job, const vea_head_mask *mask, int32_t row, int32_t index,
                        double *biases) {
    const vea_head *head = job->head;
    const vea_sequence *sequence = &mask->sequence;
    const int32_t tile = job->first_tile + index, at = sequence->first_row + row;
    const int32_t first_key = tile * head->geometry.tile_keys;
    const int32_t keys = vea_min(head->geometry.tile_keys, sequence->keys - first_key);
    vea_mask_row(mask, row, (vea_span){first_key, first_key + keys}, biases);
    const bool is_raw = !is_dequantized(head, sequence, row, tile);
    const double q_scale = vea_head_row_scale(head, sequence, VEA_OPERAND_Q, row);
    const double offset = head->mask.softcap > 0 ? vea_head_value(&head->inputs.lse_offset, at) : 0;
    const int64_t *stride = job->qk->stride;
    float *scores = (float *)job->qk->data + index * stride[0] + (at - head->rows.from) * stride[1];
    for (int32_t key = 0; key < keys; key++) {
        float *score = &scores[key * stride[2]];
        /* A skipped tile keeps its NaN, and a scale of 0 must not make one of a hidden key. */
        if (isnan(*score) || *score == -INFINITY)
            continue;
        const double k_scale = vea_head_row_scale(head, sequence, VEA_OPERAND_K, first_key + key);
        const double scaled = *score * head->mask.scale * (is_raw ? q_scale * k_scale : 1) + offset +
                              vea_head_value(&head->inputs.key_offset, sequence->first_key + first_key + key);
        /* A kernel that wrongly sees a hidden key must not be put right here. */
        *score = (float)vea_logit(scaled, head->mask.softcap, biases[key] == -INFINITY ? 0 : biases[key]);
    }
}

static void convert_block(const void *context, int64_t task, void *scratch) {
    const shared_job *job = context;
    const vea_head *head = job->head;
    const vea_row_block block = vea_row_block_at(&head->mask, 0, head->rows, BLOCK_ROWS, (int32_t)task);
    const vea_head_mask mask = {.mask = &head->mask, .sequence = block.sequence};
    const int64_t tiles = vea_pieces(block.sequence.keys, head->geometry.tile_keys) - job->first_tile;
    for (int32_t index = 0; index < tiles && index < job->qk->shape[0]; index++) {
        for (int32_t row = block.rows.from; row < block.rows.to; row++)
            convert_row(job, &mask, row, index, scratch);
    }
}

static vea_status convert(const vea_head *head, void *context) {
    shared_job *job = context;
    const vea_tensor *qk = job->qk;
    job->head = head;
    if (!head->variant)
        return vea_fail(VEA_INVALID, "this analysis needs a variant, for its tiles");
    if (qk->dtype != VEA_F32 || qk->device.kind != VEA_CPU || qk->rank != 3 || job->first_tile < 0 ||
        qk->shape[1] != head->rows.to - head->rows.from || qk->shape[2] != head->geometry.tile_keys)
        return vea_fail(VEA_INVALID, "qk must be f32 [tile, %d, %d] on the CPU, from tile 0 or a later one",
                        head->rows.to - head->rows.from, head->geometry.tile_keys);
    return vea_run_tasks(convert_block, job, vea_row_block_count(&head->mask, head->rows, BLOCK_ROWS),
                         head->geometry.tile_keys * sizeof(double));
}

vea_status vea_qk_to_logits(const vea_subject *subject, int32_t first_tile, const vea_tensor *qk) {
    VEA_TRY(vea_tensor_check(qk, "qk"));
    return vea_with_head(subject, convert, &(shared_job){.first_tile = first_tile, .qk = qk});
}
