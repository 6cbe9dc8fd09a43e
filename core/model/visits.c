#include "model/visits.h"

#include "cpu/rows.h"
#include "cpu/tasks.h"
#include "fail.h"
#include "mask/survey.h"
#include "tensor/convert.h"
#include "tensor/view.h"

enum { RUN = 128 };

static float scale_of(const vea_row_scales *scales, const vea_head_mask *head, int64_t flat_head,
                      int32_t first, int32_t row) {
    return scales->data
               ? *vea_sequence_scale_at(scales, head->mask, flat_head, head->sequence.index, first, row)
               : 1;
}

static int64_t flat_head_of(const vea_head_mask *head) {
    return (int64_t)head->sequence.batch * head->mask->heads + head->head;
}

float vea_q_scale_of(const vea_launch *launch, const vea_head_mask *head, int32_t row) {
    return scale_of(&launch->q_scale, head, flat_head_of(head), head->sequence.first_row, row);
}

float vea_k_scale_of(const vea_launch *launch, const vea_head_mask *head, int32_t key) {
    return scale_of(&launch->k_scale, head, vea_kv_head(launch, (int32_t)flat_head_of(head)),
                    head->sequence.first_key, key);
}

/* ---- Faint keys ---- */

typedef struct head_search {
    const vea_launch *launch;
    const vea_operands *operands;
    const vea_window *work;
    uint8_t *vanishing;
} head_search;

/* The largest magnitude that a row's codes could stand for, if they are INT8, and else the one that they do.
 */
static float row_reach(const vea_tensor *codes, const vea_head_mask *head, int32_t own_head, int32_t row,
                       float scale) {
    float values[VEA_MAX_CHANNELS], largest = 0;
    if (codes->dtype == VEA_I8)
        return 128 * scale;
    vea_load_f32(codes->dtype, vea_row_at(codes, VEA_BHND, head->sequence.batch, own_head, row),
                 codes->stride[3], codes->shape[3], values);
    for (int64_t channel = 0; channel < codes->shape[3]; channel++)
        largest = fmaxf(largest, fabsf(values[channel]));
    return largest * scale;
}

static float largest_faint_bias(const vea_head_mask *head) {
    const vea_floats *bias = &head->mask->bias;
    const vea_dtype dtype = (vea_dtype)bias->type;
    const int32_t rows = bias->stride[2] ? head->mask->q_len : 1,
                  keys = bias->stride[3] ? head->mask->kv_len : 1;
    float run[RUN], top = -INFINITY;
    for (int32_t row = 0; row < rows; row++) {
        for (int32_t first = 0; first < keys; first += RUN) {
            const int64_t offset = head->sequence.batch * bias->stride[0] + head->head * bias->stride[1] +
                                   row * bias->stride[2] + first * bias->stride[3];
            const int32_t count = vea_min(RUN, keys - first);
            vea_load_f32(dtype, (const char *)bias->data + offset * vea_dtype_size(dtype), bias->stride[3],
                         count, run);
            for (int32_t i = 0; i < count; i++)
                top = run[i] <= VEA_FAINT_BIAS && run[i] > top ? run[i] : top;
        }
    }
    return top;
}

static void search_head(const void *context, int64_t index, void *scratch) {
    const head_search *search = context;
    const vea_launch *launch = search->launch;
    const vea_window *work = search->work;
    const vea_head_mask head =
        vea_head_mask_of(&launch->mask, work->batch_from + (int32_t)(index / work->heads),
                         work->head_from + (int32_t)(index % work->heads));
    const float faint_top = largest_faint_bias(&head);
    if (faint_top == -INFINITY || launch->key_offset)
        return;
    const int32_t kv_head = vea_kv_head(launch, head.head);
    uint8_t *live = scratch;
    float q_reach = 0, k_reach = 0;
    vea_find_live_keys(head.mask, &head.sequence, kv_head, (vea_span){0, head.sequence.keys}, live);
    for (int32_t row = 0; row < head.sequence.rows; row++)
        q_reach = fmaxf(q_reach, row_reach(&search->operands->q, &head, head.head, row,
                                           vea_q_scale_of(launch, &head, row)));
    for (int32_t key = 0; key < head.sequence.keys; key++)
        if (live[key])
            k_reach = fmaxf(k_reach, row_reach(&search->operands->k, &head, kv_head, key,
                                               vea_k_scale_of(launch, &head, key)));
    search->vanishing[index] =
        vea_faint_keys_vanish(head.mask, launch->head_dim, q_reach, k_reach, faint_top);
}

vea_status vea_find_vanishing_heads(const vea_launch *launch, const vea_operands *operands,
                                    const vea_window *work, vea_tensor *vanishing) {
    const int64_t heads = (int64_t)work->batches * work->heads;
    *vanishing = (vea_tensor){0};
    if (!launch->mask.bias.data)
        return VEA_OK;
    VEA_TRY(vea_tensor_new(VEA_U8, vea_host, 1, &heads, vanishing));
    return vea_run_tasks(search_head, &(head_search){launch, operands, work, vanishing->data}, heads,
                         launch->kv_len);
}

/* Whether the row sees a key with a firm bias, or none at all. */
static bool is_firm(const vea_head_mask *head, int32_t row) {
    const vea_span keys = vea_keys_in_reach(head, (vea_span){row, row + 1});
    double run[RUN];
    bool has_visible_key = false;
    for (int32_t first = keys.from; first < keys.to; first += RUN) {
        const int32_t count = vea_min(RUN, keys.to - first);
        vea_mask_row(head, row, (vea_span){first, first + count}, run);
        for (int32_t i = 0; i < count; i++) {
            if (run[i] >= VEA_FIRM_BIAS)
                return true;
            has_visible_key |= run[i] != -INFINITY;
        }
    }
    return !has_visible_key;
}

vea_head_mask vea_block_mask(const vea_head_mask *head, vea_span rows, const vea_window *work,
                             const vea_tensor *vanishing) {
    const int64_t index =
        (int64_t)(head->sequence.batch - work->batch_from) * work->heads + head->head - work->head_from;
    vea_head_mask block = *head;
    block.hides_faint = vanishing->data && ((const uint8_t *)vanishing->data)[index];
    for (int32_t row = rows.from; row < rows.to && block.hides_faint; row++)
        block.hides_faint = is_firm(head, row);
    return block;
}

/* ---- Tiles ---- */

vea_span vea_tiles_in_reach(const vea_arithmetic *arithmetic, const vea_head_mask *head, vea_span rows) {
    return vea_tiles_of(arithmetic->visits_for_absent_rows
                            ? vea_band(head->mask, &head->sequence, rows.from, rows.to - 1)
                            : vea_keys_in_reach(head, rows),
                        arithmetic->tile_keys);
}

vea_tile_kind vea_visit_kind(const vea_arithmetic *arithmetic, const vea_head_mask *block, vea_span rows,
                             int32_t tile) {
    const int32_t keys = arithmetic->tile_keys;
    const vea_tile_kind kind = vea_mask_tile(block, rows, (vea_span){tile * keys, (tile + 1) * keys}, NULL);
    const bool visits_anyway =
        arithmetic->visits_for_absent_rows && tile < vea_tiles_in_reach(arithmetic, block, rows).to;
    return kind == VEA_TILE_SKIPPED && visits_anyway ? VEA_TILE_PARTIAL : kind;
}

typedef struct visit_search {
    const vea_arithmetic *arithmetic;
    vea_window work;
    vea_tensor vanishing;
} visit_search;

static void sort_visits(const void *context, const vea_head_mask *head, vea_span rows, vea_span tiles,
                        uint8_t *kinds) {
    const visit_search *search = context;
    const vea_head_mask block = vea_block_mask(head, rows, &search->work, &search->vanishing);
    for (int32_t tile = tiles.from; tile < tiles.to; tile++)
        kinds[tile - tiles.from] = vea_visit_kind(search->arithmetic, &block, rows, tile);
}

vea_status vea_model_visits(const vea_arithmetic *arithmetic, const vea_launch *launch,
                            const vea_operands *operands, const vea_selection *resolved, vea_tensor *kinds) {
    visit_search search = {.arithmetic = arithmetic, .work = vea_window_of(resolved)};
    vea_status status = vea_find_vanishing_heads(launch, operands, &search.work, &search.vanishing);
    if (status == VEA_OK)
        status =
            vea_sort_blocks(&launch->mask, arithmetic->block_rows, resolved, sort_visits, &search, kinds);
    vea_tensor_release(&search.vanishing);
    return status;
}
