#include "analysis/walk.h"

#include <float.h>

#include "fail.h"

size_t vea_walk_bytes(const vea_head *head, int32_t tile_keys) {
    const size_t per_row = 2 * (size_t)head->sizes.head_dim + tile_keys;
    return (VEA_WALK_ROWS * per_row + tile_keys * vea_tile_stride(head->sizes.head_dim)) * sizeof(double);
}

void vea_walk_start(vea_walk *walk, const vea_head *head, vea_range rows, int64_t task, int32_t tile_keys,
                    void *scratch) {
    const int32_t first_row = rows.from + (int32_t)(vea_walk_blocks(rows) - 1 - task) * VEA_WALK_ROWS;
    *walk = (vea_walk){.head = head,
                       .first_row = first_row,
                       .rows = vea_smaller(VEA_WALK_ROWS, rows.to - first_row),
                       .tile_keys = tile_keys,
                       .tile = scratch,
                       .tile_stride = vea_tile_stride(head->sizes.head_dim)};
    walk->panel_count = (int32_t)vea_pieces(walk->rows, VEA_PANEL_ROWS);
    memset(scratch, 0, vea_walk_bytes(head, tile_keys));
    vea_panel_line *lines = (vea_panel_line *)(walk->tile + tile_keys * walk->tile_stride);
    for (vea_walk_panel *panel = walk->panels; panel < walk->panels + walk->panel_count; panel++) {
        panel->q = lines;
        panel->out = panel->q + head->sizes.head_dim;
        panel->scores = panel->out + head->sizes.head_dim;
        lines = panel->scores + tile_keys;
        for (int32_t lane = 0; lane < VEA_PANEL_ROWS; lane++)
            panel->top[lane] = panel->tile_top[lane] = -DBL_MAX;
    }
    for (int32_t row = 0; row < walk->rows; row++) {
        walk->most_visible = vea_head_visible_keys(head, first_row + row);
        walk->panels[row / VEA_PANEL_ROWS].visible[row % VEA_PANEL_ROWS] = walk->most_visible;
    }
}

void vea_walk_load_queries(vea_walk *walk, vea_source source) {
    for (int32_t row = 0; row < walk->rows; row++) {
        vea_head_load(walk->head, VEA_OPERAND_Q, source, walk->first_row + row, walk->tile);
        for (int32_t channel = 0; channel < walk->head->sizes.head_dim; channel++)
            walk->panels[row / VEA_PANEL_ROWS].q[channel][row % VEA_PANEL_ROWS] = walk->tile[channel];
    }
}

bool vea_walk_enter_tile(vea_walk *walk, int32_t tile) {
    if ((int64_t)tile * walk->tile_keys >= walk->most_visible || vea_interrupt_requested())
        return false;
    walk->first_key = tile * walk->tile_keys;
    walk->keys = vea_smaller(walk->tile_keys, walk->most_visible - walk->first_key);
    return true;
}

static void load_tile(vea_walk *walk, vea_operand operand, vea_source source) {
    for (int32_t key = 0; key < walk->keys; key++)
        vea_head_load(walk->head, operand, source, walk->first_key + key,
                      walk->tile + key * walk->tile_stride);
}

VEA_ALWAYS_INLINE void mask_body(const vea_walk *walk, vea_walk_panel *restrict panel) {
    vea_panel_line *restrict scores = panel->scores;
    const int32_t first_key = walk->first_key, keys = walk->keys;
    const double scale = walk->head->inputs.scale;
    vea_panel_line top;
    for (int32_t lane = 0; lane < VEA_PANEL_ROWS; lane++)
        top[lane] = -DBL_MAX;
    vea_panel_mask(scores, first_key, keys, scale, panel->visible, top);
    memcpy(panel->tile_top, top, sizeof top);
}

VEA_ON_EVERY_PATH(scale_and_mask, mask_body, (const vea_walk *walk, vea_walk_panel *panel), (walk, panel))

void vea_walk_score(vea_walk *walk, vea_source k_source) {
    load_tile(walk, VEA_OPERAND_K, k_source);
    for (vea_walk_panel *panel = walk->panels; panel < walk->panels + walk->panel_count; panel++) {
        vea_panel_multiply(&(vea_panel_product){.result = panel->scores,
                                                .panel = panel->q,
                                                .matrix = walk->tile,
                                                .count = walk->keys,
                                                .depth = walk->head->sizes.head_dim,
                                                .count_stride = walk->tile_stride,
                                                .depth_stride = 1});
        scale_and_mask(walk, panel);
    }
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
                                                .count = walk->head->sizes.head_dim,
                                                .depth = walk->keys,
                                                .count_stride = 1,
                                                .depth_stride = walk->tile_stride});
}
