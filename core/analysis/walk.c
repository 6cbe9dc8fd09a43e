#include "analysis/walk.h"

#include <float.h>

#include "fail.h"

static int64_t stride_of(const vea_head *head) {
    const vea_sizes *sizes = &head->sizes;
    return vea_tile_stride(sizes->head_dim > sizes->v_dim ? sizes->head_dim : sizes->v_dim);
}

/* The tile has two spare keys, as room for vea_walk_load_queries. */
static int64_t tile_doubles(const vea_head *head, int32_t tile_keys) {
    return (tile_keys + 2) * stride_of(head);
}

size_t vea_walk_bytes(const vea_head *head, int32_t tile_keys) {
    const size_t per_row = (size_t)head->sizes.head_dim + head->sizes.v_dim + 2 * (size_t)tile_keys;
    return (VEA_WALK_ROWS * per_row + tile_doubles(head, tile_keys)) * sizeof(double);
}

bool vea_walk_start(vea_walk *walk, const vea_head *head, vea_range rows, int64_t task, int32_t tile_keys,
                    void *scratch) {
    const int32_t index = (int32_t)(vea_walk_blocks(head, rows) - 1 - task);
    const vea_row_block block = vea_row_block_at(&head->mask, 0, rows, VEA_WALK_ROWS, index);
    *walk = (vea_walk){.head = head,
                       .mask = {.mask = &head->mask, .sequence = block.sequence},
                       .span = block.rows,
                       .first_row = block.sequence.first_row + block.rows.from,
                       .rows = block.rows.to - block.rows.from,
                       .tile_keys = tile_keys,
                       .tile = scratch,
                       .tile_stride = stride_of(head)};
    if (walk->rows == 0)
        return false;
    walk->reach = vea_keys_in_reach(&walk->mask, block.rows);
    const vea_span tiles = vea_tiles_of(walk->reach, tile_keys);
    walk->tiles.from = vea_clamp(tiles.from, head->tiles.from, head->tiles.to);
    walk->tiles.to = vea_clamp(tiles.to, walk->tiles.from, head->tiles.to);
    walk->panel_count = (int32_t)vea_pieces(walk->rows, VEA_PANEL_ROWS);
    memset(scratch, 0, vea_walk_bytes(head, tile_keys));
    vea_panel_line *lines = (vea_panel_line *)(walk->tile + tile_doubles(head, tile_keys));
    for (vea_walk_panel *panel = walk->panels; panel < walk->panels + walk->panel_count; panel++) {
        panel->q = lines;
        panel->out = panel->q + head->sizes.head_dim;
        panel->scores = panel->out + head->sizes.v_dim;
        panel->biases = panel->scores + tile_keys;
        lines = panel->biases + tile_keys;
        for (int32_t lane = 0; lane < VEA_PANEL_ROWS; lane++)
            panel->top[lane] = panel->tile_top[lane] = -DBL_MAX;
    }
    return true;
}

/* What smoothing took from K, to within a step of the first live key. `spare` has room for a row. */
static void find_k_mean(const vea_walk *walk, double *mean, double *spare) {
    const vea_sequence *sequence = &walk->mask.sequence;
    int32_t key = 0;
    while (key < sequence->keys && !vea_key_is_live(walk->head, sequence, key))
        key++;
    if (key == sequence->keys)
        return;
    vea_head_load(walk->head, sequence, VEA_OPERAND_K, VEA_SOURCE_TRUE, key, mean);
    vea_head_load(walk->head, sequence, VEA_OPERAND_K, VEA_SOURCE_DEQUANTIZED, key, spare);
    for (int32_t channel = 0; channel < walk->head->sizes.head_dim; channel++)
        mean[channel] -= spare[channel];
}

/* The kernel's Q never meets K's mean, so its errors must not here. That moves all of a row's scores alike,
 * which shows only under a cap or beside a sink. */
static double error_through_mean(const vea_walk *walk, int32_t row, const double *rounded,
                                 const double *k_mean, double *spare) {
    vea_head_load(walk->head, &walk->mask.sequence, VEA_OPERAND_Q, VEA_SOURCE_TRUE, row, spare);
    double sum = 0;
    for (int32_t channel = 0; channel < walk->head->sizes.head_dim; channel++)
        sum += (rounded[channel] - spare[channel]) * k_mean[channel];
    return sum * walk->head->mask.scale;
}

void vea_walk_load_queries(vea_walk *walk, vea_source q_source, vea_source k_source) {
    const vea_head *head = walk->head;
    const vea_sequence *sequence = &walk->mask.sequence;
    const bool q_is_true = vea_source_is_problem(head, q_source),
               k_is_true = vea_source_is_problem(head, k_source);
    const bool meets_mean = k_is_true && !q_is_true && vea_given(&head->inputs.lse_offset) &&
                            (head->mask.softcap > 0 || head->mask.sinks);
    double *values = walk->tile, *k_mean = values + walk->tile_stride, *spare = k_mean + walk->tile_stride;
    if (meets_mean)
        find_k_mean(walk, k_mean, spare);
    walk->k_source = k_source;
    for (int32_t row = 0; row < walk->rows; row++) {
        vea_head_load(head, sequence, VEA_OPERAND_Q, q_source, walk->span.from + row, values);
        for (int32_t channel = 0; channel < head->sizes.head_dim; channel++) {
            values[channel] +=
                (k_is_true - q_is_true) * vea_channel_value(&head->inputs.q_mean, sequence, channel);
            VEA_WALK_ROW(walk, q[channel], row) = values[channel];
        }
        if (meets_mean)
            VEA_WALK_ROW(walk, offset, row) =
                -error_through_mean(walk, walk->span.from + row, values, k_mean, spare);
        else if (!k_is_true)
            VEA_WALK_ROW(walk, offset, row) = vea_head_value(&head->inputs.lse_offset, walk->first_row + row);
    }
}

static vea_tile_kind see_panel(vea_walk *walk, int32_t index) {
    vea_walk_panel *panel = &walk->panels[index];
    const int32_t first = walk->span.from + index * VEA_PANEL_ROWS;
    const vea_span rows = {first, vea_smaller(first + VEA_PANEL_ROWS, walk->span.to)};
    const vea_span keys = {walk->first_key, walk->first_key + walk->keys};
    const vea_tile_kind kind =
        vea_mask_tile(&walk->mask, rows, keys, &(vea_bias_tile){panel->biases[0], 1, VEA_PANEL_ROWS});
    panel->is_full = kind == VEA_TILE_FULL;
    for (int32_t key = 0; kind == VEA_TILE_SKIPPED && key < walk->keys; key++) {
        for (int32_t lane = 0; lane < VEA_PANEL_ROWS; lane++)
            panel->biases[key][lane] = -INFINITY;
    }
    return kind;
}

bool vea_walk_enter_tile(vea_walk *walk, int32_t tile) {
    for (int32_t row = 0; row < walk->rows; row++)
        VEA_WALK_ROW(walk, tile_top, row) = -DBL_MAX;
    if (tile < walk->tiles.from || tile >= walk->tiles.to || vea_interrupt_requested())
        return false;
    walk->first_key = tile * walk->tile_keys;
    walk->keys = vea_smaller(walk->tile_keys, walk->reach.to - walk->first_key);
    bool is_seen = false;
    for (int32_t i = 0; i < walk->panel_count; i++)
        is_seen |= see_panel(walk, i) != VEA_TILE_SKIPPED;
    return is_seen;
}

static void load_tile(vea_walk *walk, vea_operand operand, vea_source source) {
    for (int32_t key = 0; key < walk->keys; key++)
        vea_head_load(walk->head, &walk->mask.sequence, operand, source, walk->first_key + key,
                      walk->tile + key * walk->tile_stride);
}

void vea_walk_load_keys(vea_walk *walk) {
    load_tile(walk, VEA_OPERAND_K, walk->k_source);
}

void vea_walk_multiply(vea_walk *walk) {
    for (vea_walk_panel *panel = walk->panels; panel < walk->panels + walk->panel_count; panel++)
        vea_panel_multiply(&(vea_panel_product){.result = panel->scores,
                                                .panel = panel->q,
                                                .matrix = walk->tile,
                                                .count = walk->keys,
                                                .depth = walk->head->sizes.head_dim,
                                                .count_stride = walk->tile_stride,
                                                .depth_stride = 1});
}

VEA_ALWAYS_INLINE void logits_body(const vea_walk *walk, vea_walk_panel *restrict panel) {
    const vea_head *head = walk->head;
    const vea_mask scaled = {.scale = 1, .softcap = head->mask.softcap};
    const double scale = head->mask.scale;
    const bool is_smoothed = !vea_source_is_problem(head, walk->k_source), is_full = panel->is_full;
    const int32_t first_key = walk->mask.sequence.first_key + walk->first_key;
    vea_panel_line top, offset, seen;
    for (int32_t lane = 0; lane < VEA_PANEL_ROWS; lane++) {
        top[lane] = -DBL_MAX;
        offset[lane] = scaled.softcap > 0 ? panel->offset[lane] : 0;
        seen[lane] = panel->seen[lane];
    }
    for (int32_t key = 0; key < walk->keys; key++) {
        double *restrict line = panel->scores[key];
        const double *restrict biases = panel->biases[key];
        const double key_offset = is_smoothed ? vea_head_value(&head->inputs.key_offset, first_key + key) : 0;
#pragma omp simd
        for (int32_t lane = 0; lane < VEA_PANEL_ROWS; lane++) {
            line[lane] = line[lane] * scale + (key_offset + offset[lane]);
            seen[lane] += (is_full | (biases[lane] != -INFINITY)) ? 1 : 0;
        }
    }
    vea_panel_logits(panel->scores, walk->keys, &scaled, is_full ? NULL : panel->biases, top);
    memcpy(panel->tile_top, top, sizeof top);
    memcpy(panel->seen, seen, sizeof seen);
}

VEA_ON_EVERY_PATH(make_logits, logits_body, (const vea_walk *walk, vea_walk_panel *panel), (walk, panel))

void vea_walk_score(vea_walk *walk) {
    vea_walk_load_keys(walk);
    vea_walk_multiply(walk);
    for (int32_t i = 0; i < walk->panel_count; i++)
        make_logits(walk, &walk->panels[i]);
}

VEA_ALWAYS_INLINE void weigh_body(vea_walk_panel *restrict panel, int32_t keys) {
    vea_panel_line *restrict scores = panel->scores;
#pragma omp simd
    for (int32_t lane = 0; lane < VEA_PANEL_ROWS; lane++) {
        const double top =
            panel->tile_top[lane] > panel->top[lane] ? panel->tile_top[lane] : panel->top[lane];
        panel->keep[lane] = vea_exact_exp(panel->top[lane] - top);
        panel->top[lane] = top;
    }
    for (int32_t key = 0; key < keys; key++) {
#pragma omp simd
        for (int32_t lane = 0; lane < VEA_PANEL_ROWS; lane++)
            scores[key][lane] = vea_exact_exp(scores[key][lane] - panel->top[lane]);
    }
}

VEA_ON_EVERY_PATH(weigh, weigh_body, (vea_walk_panel * panel, int32_t keys), (panel, keys))

void vea_walk_weigh(vea_walk *walk) {
    for (int32_t i = 0; i < walk->panel_count; i++)
        weigh(&walk->panels[i], walk->keys);
}

void vea_walk_add_weights(vea_walk *walk) {
    const double one = 1;
    for (vea_walk_panel *panel = walk->panels; panel < walk->panels + walk->panel_count; panel++)
        vea_panel_multiply(&(vea_panel_product){.result = &panel->total,
                                                .keep = panel->keep,
                                                .panel = panel->scores,
                                                .matrix = &one,
                                                .count = 1,
                                                .depth = walk->keys});
}

void vea_walk_load_values(vea_walk *walk, vea_source source) {
    load_tile(walk, VEA_OPERAND_V, source);
}

void vea_walk_add_values(vea_walk *walk, const double *values) {
    for (vea_walk_panel *panel = walk->panels; panel < walk->panels + walk->panel_count; panel++)
        vea_panel_multiply(&(vea_panel_product){.result = panel->out,
                                                .keep = panel->keep,
                                                .panel = panel->scores,
                                                .matrix = values,
                                                .count = walk->head->sizes.v_dim,
                                                .depth = walk->keys,
                                                .count_stride = 1,
                                                .depth_stride = walk->tile_stride});
}
