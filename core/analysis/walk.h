/* A block of query rows on its way through the keys, in FP64. It is FP64 attention taken apart, so that each
 * analysis can step in between the scores, the weights and the sums. */
#ifndef VEA_ANALYSIS_WALK_H
#define VEA_ANALYSIS_WALK_H

#include "analysis/operands.h"
#include "cpu/tasks.h"
#include "exact/blocks.h"

enum { VEA_WALK_ROWS = 64, VEA_WALK_PANELS = VEA_WALK_ROWS / VEA_PANEL_ROWS };

/* The lanes past the block's last row hold no meaning. */
typedef struct vea_walk_panel {
    vea_panel_line seen;     /* how many keys, so far */
    vea_panel_line offset;   /* what the scores lack of the true ones */
    vea_panel_line top;      /* the largest logit so far */
    vea_panel_line tile_top; /* the largest in this tile */
    vea_panel_line keep;     /* brings earlier sums to the new `top` */
    vea_panel_line total;
    vea_panel_line *q;      /* [channel] */
    vea_panel_line *biases; /* [key in the tile]: -inf where hidden. Unused in a full tile */
    vea_panel_line *scores; /* [key in the tile]: logits, and later weights */
    vea_panel_line *out;    /* [channel], not normalised */
    bool is_full;
} vea_walk_panel;

typedef struct vea_walk {
    const vea_head *head;
    vea_head_mask mask;
    vea_span span;     /* the rows, in their sequence */
    int32_t first_row; /* in the tensors */
    int32_t rows, panel_count;
    vea_source k_source;
    int32_t tile_keys;
    vea_span reach, tiles;   /* outside of which no row sees a key */
    int32_t first_key, keys; /* of this tile, as far as any row may see */
    double *tile;            /* [key in the tile][tile_stride]: K, and later V */
    int64_t tile_stride;
    vea_walk_panel panels[VEA_WALK_PANELS];
} vea_walk;

static inline int64_t vea_walk_blocks(const vea_head *head, vea_range rows) {
    return vea_row_block_count(&head->mask, rows, VEA_WALK_ROWS);
}

/* A multiple of 64, so that several walks can follow each other in one scratch area. */
size_t vea_walk_bytes(const vea_head *head, int32_t tile_keys);

/* `task` counts through the blocks of `rows`, the longest under a causal mask first. False if that block is
 * empty. */
bool vea_walk_start(vea_walk *walk, const vea_head *head, vea_range rows, int64_t task, int32_t tile_keys,
                    void *scratch);

/* Also settles which K the queries will meet, since each may lack a mean that the other has. */
void vea_walk_load_queries(vea_walk *walk, vea_source q_source, vea_source k_source);

/* False if no row sees a key of that tile, or after an interrupt. */
bool vea_walk_enter_tile(vea_walk *walk, int32_t tile);

void vea_walk_load_keys(vea_walk *walk);

/* Fills `scores` with the products of the queries and the tile. */
void vea_walk_multiply(vea_walk *walk);

/* Those two, and then turns the products into logits, -inf at hidden keys. */
void vea_walk_score(vea_walk *walk);

/* Turns logits into weights relative to the new `top`, and sets `keep`. */
void vea_walk_weigh(vea_walk *walk);

/* total = total * keep + the weights. */
void vea_walk_add_weights(vea_walk *walk);

void vea_walk_load_values(vea_walk *walk, vea_source source);

/* out = out * keep + the weights times `values`, which are laid out as the walk's tile. */
void vea_walk_add_values(vea_walk *walk, const double *values);

/* From here on, `row` counts from the block's first. */
#define VEA_WALK_ROW(walk, line, row) ((walk)->panels[(row) / VEA_PANEL_ROWS].line[(row) % VEA_PANEL_ROWS])

static inline bool vea_walk_is_visible(const vea_walk *walk, int32_t row, int32_t key) {
    return walk->panels[row / VEA_PANEL_ROWS].is_full || VEA_WALK_ROW(walk, biases[key], row) != -INFINITY;
}

static inline double vea_walk_out(const vea_walk *walk, int32_t row, int32_t channel) {
    const bool has_keys = VEA_WALK_ROW(walk, seen, row) > 0;
    return has_keys ? VEA_WALK_ROW(walk, out[channel], row) / VEA_WALK_ROW(walk, total, row) : 0;
}

/* Without the sink, and without vea_walk_offset. */
static inline double vea_walk_lse(const vea_walk *walk, int32_t row) {
    const bool has_keys = VEA_WALK_ROW(walk, seen, row) > 0;
    return has_keys ? VEA_WALK_ROW(walk, top, row) + log(VEA_WALK_ROW(walk, total, row)) : -INFINITY;
}

/* What a row's logits lack of the true ones. Under a cap they have had it. */
static inline double vea_walk_offset(const vea_walk *walk, int32_t row) {
    return walk->head->mask.softcap > 0 ? 0 : VEA_WALK_ROW(walk, offset, row);
}

#endif
