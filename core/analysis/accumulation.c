/* The error of a variant's sums. The model itself supplies P and its own totals, a few rows at a time, so no
 * arithmetic is stated twice; the same products are then summed in FP64. */
#include "analysis/iterator.h"
#include "fail.h"
#include "tensor/convert.h"

enum { CAPTURE_BYTES = 16 << 20, NO_TILE = -1 };

typedef struct shared_job {
    const vea_head *head;
    vea_range rows, tiles;
    const vea_tensor *checkpoints;
    const vea_tensor *error;
} shared_job;

static const void *captured(const shared_job *job, vea_checkpoint checkpoint, int32_t tile, int32_t row) {
    const vea_tensor *tensor = &job->checkpoints[checkpoint];
    const int64_t element =
        (tile - job->tiles.from) * tensor->stride[2] + (row - job->rows.from) * tensor->stride[3];
    return (const char *)tensor->data + element * vea_dtype_size(tensor->dtype);
}

static double captured_m(const shared_job *job, int32_t tile, int32_t row) {
    return *(const float *)captured(job, VEA_M, tile, row);
}

/* A row keeps to the tiles in which it sees a key, and which the model did not skip as faint. */
static bool takes_part(const shared_job *job, const vea_iterator *iterator, int32_t tile, int32_t row) {
    int32_t key = 0;
    while (key < iterator->keys && !vea_iterator_is_visible(iterator, row, key))
        key++;
    return key < iterator->keys && !isnan(captured_m(job, tile, iterator->first_row + row));
}

static void take_weights(const shared_job *job, vea_iterator *iterator, int32_t tile, int32_t *last_tiles) {
    double *p = iterator->tile;
    for (int32_t row = 0; row < iterator->rows; row++) {
        const int32_t at = iterator->first_row + row, last = last_tiles[row];
        const bool counts = takes_part(job, iterator, tile, row);
        if (counts) {
            vea_load_f64(VEA_E4M3, captured(job, VEA_P, tile, at), 1, iterator->keys, p);
            last_tiles[row] = tile;
        }
        for (int32_t key = 0; key < iterator->keys; key++)
            VEA_ITERATOR_ROW(iterator, scores[key], row) = counts ? p[key] : 0;
        VEA_ITERATOR_ROW(iterator, rescale, row) =
            counts && last != NO_TILE ? exp2(captured_m(job, last, at) - captured_m(job, tile, at)) : 1;
    }
}

static void compare_row(const shared_job *job, const vea_iterator *iterator, int32_t row, int32_t tile) {
    const vea_head *head = job->head;
    const int32_t at = iterator->first_row + row;
    const float *parts = captured(job, VEA_D, tile, at), *sums = captured(job, VEA_RO, tile, at);
    double total = 0, share = 1;
    for (int32_t part = 0; part < head->geometry.d_parts; part++)
        total += parts[part];
    const double offset = head->mask.softcap > 0 ? 0 : vea_head_value(&head->inputs.lse_offset, at);
    vea_lse_with_sink(&head->mask, 0, log(total) + captured_m(job, tile, at) * M_LN2 + offset, &share);
    double *error = (double *)job->error->data + (at - head->rows.from) * job->error->stride[0];
    for (int32_t channel = 0; channel < head->sizes.v_dim; channel++)
        error[channel] = (sums[channel] - VEA_ITERATOR_ROW(iterator, out[channel], row)) / total * share *
                         vea_channel_value(&head->inputs.v_scale, &iterator->mask.sequence, channel);
}

static void run_block(const void *context, int64_t task, void *scratch) {
    const shared_job *job = context;
    vea_iterator iterator;
    if (!vea_iterator_start(&iterator, job->head, job->rows, task, job->head->geometry.tile_keys, scratch))
        return;
    int32_t last_tiles[VEA_ITERATOR_ROWS];
    for (int32_t row = 0; row < VEA_ITERATOR_ROWS; row++)
        last_tiles[row] = NO_TILE;
    for (int32_t tile = iterator.tiles.from; tile < iterator.tiles.to; tile++) {
        if (!vea_iterator_enter_tile(&iterator, tile))
            continue;
        take_weights(job, &iterator, tile, last_tiles);
        vea_iterator_load_values(&iterator, VEA_SOURCE_CODES);
        vea_iterator_add_values(&iterator, iterator.tile);
    }
    for (int32_t row = 0; row < iterator.rows; row++) {
        if (last_tiles[row] != NO_TILE)
            compare_row(job, &iterator, row, last_tiles[row]);
    }
}

/* It is empty if none of the rows can see a key. */
static vea_range tiles_in_reach(const vea_head *head, vea_range rows) {
    vea_range all = {INT32_MAX, 0};
    for (int32_t i = 0; i < vea_iterator_blocks(head, rows); i++) {
        const vea_row_block block = vea_row_block_at(&head->mask, 0, rows, VEA_ITERATOR_ROWS, i);
        const vea_head_mask mask = {.mask = &head->mask, .sequence = block.sequence};
        const vea_span tiles = vea_tiles_of(vea_keys_in_reach(&mask, block.rows), head->geometry.tile_keys);
        if (tiles.from < tiles.to)
            all = (vea_range){vea_min(all.from, tiles.from), vea_max(all.to, tiles.to)};
    }
    return all;
}

static vea_status measure_rows(const vea_head *head, vea_range rows, const vea_tensor *error) {
    const vea_range tiles = tiles_in_reach(head, rows);
    if (tiles.from >= tiles.to)
        return VEA_OK;
    const vea_run_options options = {.capture = 1 << VEA_M | 1 << VEA_D | 1 << VEA_P | 1 << VEA_RO,
                                     .capture_selection.tiles = tiles,
                                     .only.rows = rows,
                                     .splits = 1};
    vea_run_result result;
    VEA_TRY(vea_run(head->variant, &head->inputs, &options, &result));
    const shared_job job = {head, rows, tiles, result.checkpoints, error};
    const vea_status status = vea_run_tasks(run_block, &job, vea_iterator_blocks(head, rows),
                                            vea_iterator_bytes(head, head->geometry.tile_keys));
    vea_run_result_release(&result);
    return status;
}

static vea_status measure(const vea_head *head, void *context) {
    VEA_TRY(vea_head_check_quantized(head));
    vea_tensor *error = context;
    const vea_range rows = head->rows;
    const int64_t shape[] = {rows.to - rows.from, head->sizes.v_dim};
    VEA_TRY(vea_tensor_new(VEA_F64, vea_host, 2, shape, error));
    const int64_t tile_keys = head->geometry.tile_keys;
    const int64_t row_bytes = (head->sizes.kv_len / tile_keys + 1) * (tile_keys + 4 * (shape[1] + 5));
    const int32_t step = (int32_t)(CAPTURE_BYTES / row_bytes / VEA_SUBTILE_ROWS + 1) * VEA_SUBTILE_ROWS;
    for (int32_t from = rows.from; from < rows.to;) {
        const int32_t to = from + vea_min(step, rows.to - from);
        VEA_TRY(measure_rows(head, (vea_range){from, to}, error));
        from = to;
    }
    return VEA_OK;
}

vea_status vea_accumulation_error(const vea_subject *subject, vea_tensor *error) {
    *error = (vea_tensor){0};
    const vea_status status = vea_with_head(subject, measure, error);
    if (status != VEA_OK)
        vea_tensor_release(error);
    return status;
}
