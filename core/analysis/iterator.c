#include "analysis/iterator.h"

#include <float.h>

#include "fail.h"

static int64_t stride_of(const vea_head *head) {
    const vea_sizes *sizes = &head->sizes;
    return vea_tile_stride(sizes->head_dim > sizes->v_dim ? sizes->head_dim : sizes->v_dim);
}

/* The tile has two spare keys, as room for vea_iterator_load_queries. */
static int64_t tile_doubles(const vea_head *head, int32_t tile_keys) {
    return (tile_keys + 2) * stride_of(head);
}

size_t vea_iterator_bytes(const vea_head *head, int32_t tile_keys) {
    const size_t per_row = (size_t)head->sizes.head_dim + head->sizes.v_dim + 2 * (size_t)tile_keys;
    return (VEA_ITERATOR_ROWS * per_row + tile_doubles(head, tile_keys)) * sizeof(double);
}

bool vea_iterator_start(vea_iterator *iterator, const vea_head *head, vea_range rows, int64_t task,
                        int32_t tile_keys, void *scratch) {
    const int32_t index = (int32_t)(vea_iterator_blocks(head, rows) - 1 - task);
    const vea_row_block block = vea_row_block_at(&head->mask, 0, rows, VEA_ITERATOR_ROWS, index);
    *iterator = (vea_iterator){.head = head,
                               .mask = {.mask = &head->mask, .sequence = block.sequence},
                               .span = block.rows,
                               .first_row = block.sequence.first_row + block.rows.from,
                               .rows = block.rows.to - block.rows.from,
                               .tile_keys = tile_keys,
                               .tile = scratch,
                               .tile_stride = stride_of(head)};
    if (iterator->rows == 0)
        return false;
    iterator->reach = vea_keys_in_reach(&iterator->mask, block.rows);
    const vea_span tiles = vea_tiles_of(iterator->reach, tile_keys);
    iterator->tiles.from = vea_clamp(tiles.from, head->tiles.from, head->tiles.to);
    iterator->tiles.to = vea_clamp(tiles.to, iterator->tiles.from, head->tiles.to);
    iterator->subtile_count = (int32_t)vea_pieces(iterator->rows, VEA_SUBTILE_ROWS);
    memset(scratch, 0, vea_iterator_bytes(head, tile_keys));
    vea_subtile_line *lines = (vea_subtile_line *)(iterator->tile + tile_doubles(head, tile_keys));
    for (vea_iterator_subtile *subtile = iterator->subtiles;
         subtile < iterator->subtiles + iterator->subtile_count; subtile++) {
        subtile->q = lines;
        subtile->out = subtile->q + head->sizes.head_dim;
        subtile->scores = subtile->out + head->sizes.v_dim;
        subtile->biases = subtile->scores + tile_keys;
        lines = subtile->biases + tile_keys;
        for (int32_t lane = 0; lane < VEA_SUBTILE_ROWS; lane++)
            subtile->top[lane] = subtile->tile_top[lane] = -DBL_MAX;
    }
    return true;
}

/* What smoothing took from K, to within a step of the first live key. `spare` has room for a row. */
static void find_k_mean(const vea_iterator *iterator, double *mean, double *spare) {
    const vea_sequence *sequence = &iterator->mask.sequence;
    int32_t key = 0;
    while (key < sequence->keys && !vea_key_is_live(iterator->head, sequence, key))
        key++;
    if (key == sequence->keys)
        return;
    vea_head_load(iterator->head, sequence, VEA_OPERAND_K, VEA_SOURCE_TRUE, key, mean);
    vea_head_load(iterator->head, sequence, VEA_OPERAND_K, VEA_SOURCE_DEQUANTIZED, key, spare);
    for (int32_t channel = 0; channel < iterator->head->sizes.head_dim; channel++)
        mean[channel] -= spare[channel];
}

/* The kernel's Q never meets K's mean, so its errors must not here. That moves all of a row's scores alike,
 * which shows only under a cap or beside a sink. */
static double error_through_mean(const vea_iterator *iterator, int32_t row, const double *rounded,
                                 const double *k_mean, double *spare) {
    vea_head_load(iterator->head, &iterator->mask.sequence, VEA_OPERAND_Q, VEA_SOURCE_TRUE, row, spare);
    double sum = 0;
    for (int32_t channel = 0; channel < iterator->head->sizes.head_dim; channel++)
        sum += (rounded[channel] - spare[channel]) * k_mean[channel];
    return sum * iterator->head->mask.scale;
}

void vea_iterator_load_queries(vea_iterator *iterator, vea_source q_source, vea_source k_source) {
    const vea_head *head = iterator->head;
    const vea_sequence *sequence = &iterator->mask.sequence;
    const bool q_is_true = vea_source_is_problem(head, q_source),
               k_is_true = vea_source_is_problem(head, k_source);
    const bool meets_mean = k_is_true && !q_is_true && vea_given(&head->inputs.lse_offset) &&
                            (head->mask.softcap > 0 || head->mask.sinks);
    double *values = iterator->tile, *k_mean = values + iterator->tile_stride,
           *spare = k_mean + iterator->tile_stride;
    if (meets_mean)
        find_k_mean(iterator, k_mean, spare);
    iterator->k_source = k_source;
    for (int32_t row = 0; row < iterator->rows; row++) {
        vea_head_load(head, sequence, VEA_OPERAND_Q, q_source, iterator->span.from + row, values);
        for (int32_t channel = 0; channel < head->sizes.head_dim; channel++) {
            values[channel] +=
                (k_is_true - q_is_true) * vea_channel_value(&head->inputs.q_mean, sequence, channel);
            VEA_ITERATOR_ROW(iterator, q[channel], row) = values[channel];
        }
        if (meets_mean)
            VEA_ITERATOR_ROW(iterator, offset, row) =
                -error_through_mean(iterator, iterator->span.from + row, values, k_mean, spare);
        else if (!k_is_true)
            VEA_ITERATOR_ROW(iterator, offset, row) =
                vea_head_value(&head->inputs.lse_offset, iterator->first_row + row);
    }
}

static vea_tile_kind mask_subtile(vea_iterator *iterator, int32_t index) {
    vea_iterator_subtile *subtile = &iterator->subtiles[index];
    const int32_t first = iterator->span.from + index * VEA_SUBTILE_ROWS;
    const vea_span rows = {first, vea_min(first + VEA_SUBTILE_ROWS, iterator->span.to)};
    const vea_span keys = {iterator->first_key, iterator->first_key + iterator->keys};
    const vea_tile_kind kind =
        vea_mask_tile(&iterator->mask, rows, keys, &(vea_bias_tile){subtile->biases[0], 1, VEA_SUBTILE_ROWS});
    subtile->is_full = kind == VEA_TILE_FULL;
    for (int32_t key = 0; kind == VEA_TILE_SKIPPED && key < iterator->keys; key++) {
        for (int32_t lane = 0; lane < VEA_SUBTILE_ROWS; lane++)
            subtile->biases[key][lane] = -INFINITY;
    }
    return kind;
}

bool vea_iterator_enter_tile(vea_iterator *iterator, int32_t tile) {
    for (int32_t row = 0; row < iterator->rows; row++)
        VEA_ITERATOR_ROW(iterator, tile_top, row) = -DBL_MAX;
    if (tile < iterator->tiles.from || tile >= iterator->tiles.to || vea_interrupt_requested())
        return false;
    iterator->first_key = tile * iterator->tile_keys;
    iterator->keys = vea_min(iterator->tile_keys, iterator->reach.to - iterator->first_key);
    bool is_seen = false;
    for (int32_t i = 0; i < iterator->subtile_count; i++)
        is_seen |= mask_subtile(iterator, i) != VEA_TILE_SKIPPED;
    return is_seen;
}

static void load_tile(vea_iterator *iterator, vea_operand operand, vea_source source) {
    for (int32_t key = 0; key < iterator->keys; key++)
        vea_head_load(iterator->head, &iterator->mask.sequence, operand, source, iterator->first_key + key,
                      iterator->tile + key * iterator->tile_stride);
}

void vea_iterator_load_keys(vea_iterator *iterator) {
    load_tile(iterator, VEA_OPERAND_K, iterator->k_source);
}

void vea_iterator_multiply(vea_iterator *iterator) {
    for (vea_iterator_subtile *subtile = iterator->subtiles;
         subtile < iterator->subtiles + iterator->subtile_count; subtile++)
        vea_subtile_multiply(&(vea_subtile_product){.result = subtile->scores,
                                                    .subtile = subtile->q,
                                                    .matrix = iterator->tile,
                                                    .count = iterator->keys,
                                                    .depth = iterator->head->sizes.head_dim,
                                                    .count_stride = iterator->tile_stride,
                                                    .depth_stride = 1});
}

VEA_ALWAYS_INLINE void logits_body(const vea_iterator *iterator, vea_iterator_subtile *restrict subtile) {
    const vea_head *head = iterator->head;
    const vea_mask scaled = {.scale = 1, .softcap = head->mask.softcap};
    const double scale = head->mask.scale;
    const bool is_smoothed = !vea_source_is_problem(head, iterator->k_source), is_full = subtile->is_full;
    const int32_t first_key = iterator->mask.sequence.first_key + iterator->first_key;
    vea_subtile_line top, offset, seen;
    for (int32_t lane = 0; lane < VEA_SUBTILE_ROWS; lane++) {
        top[lane] = -DBL_MAX;
        offset[lane] = scaled.softcap > 0 ? subtile->offset[lane] : 0;
        seen[lane] = subtile->seen[lane];
    }
    for (int32_t key = 0; key < iterator->keys; key++) {
        double *restrict line = subtile->scores[key];
        const double *restrict biases = subtile->biases[key];
        const double key_offset = is_smoothed ? vea_head_value(&head->inputs.key_offset, first_key + key) : 0;
#pragma omp simd
        for (int32_t lane = 0; lane < VEA_SUBTILE_ROWS; lane++) {
            line[lane] = line[lane] * scale + (key_offset + offset[lane]);
            seen[lane] += (is_full | (biases[lane] != -INFINITY)) ? 1 : 0;
        }
    }
    vea_subtile_logits(subtile->scores, iterator->keys, &scaled, is_full ? NULL : subtile->biases, top);
    memcpy(subtile->tile_top, top, sizeof top);
    memcpy(subtile->seen, seen, sizeof seen);
}

VEA_ON_EVERY_PATH(make_logits, logits_body, (const vea_iterator *iterator, vea_iterator_subtile *subtile),
                  (iterator, subtile))

void vea_iterator_score(vea_iterator *iterator) {
    vea_iterator_load_keys(iterator);
    vea_iterator_multiply(iterator);
    for (int32_t i = 0; i < iterator->subtile_count; i++)
        make_logits(iterator, &iterator->subtiles[i]);
}

VEA_ALWAYS_INLINE void weigh_body(vea_iterator_subtile *restrict subtile, int32_t keys) {
    VEA_EACH_LANE {
        const double top =
            subtile->tile_top[lane] > subtile->top[lane] ? subtile->tile_top[lane] : subtile->top[lane];
        subtile->rescale[lane] = vea_exact_exp(subtile->top[lane] - top);
        subtile->top[lane] = top;
    }
    for (int32_t key = 0; key < keys; key++)
        vea_line_exp(subtile->scores[key], subtile->top);
}

VEA_ON_EVERY_PATH(weigh, weigh_body, (vea_iterator_subtile * subtile, int32_t keys), (subtile, keys))

void vea_iterator_weigh(vea_iterator *iterator) {
    for (int32_t i = 0; i < iterator->subtile_count; i++)
        weigh(&iterator->subtiles[i], iterator->keys);
}

void vea_iterator_add_weights(vea_iterator *iterator) {
    const double one = 1;
    for (vea_iterator_subtile *subtile = iterator->subtiles;
         subtile < iterator->subtiles + iterator->subtile_count; subtile++)
        vea_subtile_multiply(&(vea_subtile_product){.result = &subtile->total,
                                                    .rescale = subtile->rescale,
                                                    .subtile = subtile->scores,
                                                    .matrix = &one,
                                                    .count = 1,
                                                    .depth = iterator->keys});
}

void vea_iterator_load_values(vea_iterator *iterator, vea_source source) {
    load_tile(iterator, VEA_OPERAND_V, source);
}

void vea_iterator_add_values(vea_iterator *iterator, const double *values) {
    for (vea_iterator_subtile *subtile = iterator->subtiles;
         subtile < iterator->subtiles + iterator->subtile_count; subtile++)
        vea_subtile_multiply(&(vea_subtile_product){.result = subtile->out,
                                                    .rescale = subtile->rescale,
                                                    .subtile = subtile->scores,
                                                    .matrix = values,
                                                    .count = iterator->head->sizes.v_dim,
                                                    .depth = iterator->keys,
                                                    .count_stride = 1,
                                                    .depth_stride = iterator->tile_stride});
}
