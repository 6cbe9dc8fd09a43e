/* A block of query rows on its way through the keys, in FP64. It is FP64 attention taken apart, so that each
 * analysis can step in between the scores, the weights and the sums. */
#ifndef VEA_ANALYSIS_ITERATOR_H
#define VEA_ANALYSIS_ITERATOR_H

#include "analysis/operands.h"
#include "cpu/tasks.h"
#include "exact/blocks.h"

enum { VEA_ITERATOR_ROWS = 64, VEA_ITERATOR_SUBTILES = VEA_ITERATOR_ROWS / VEA_SUBTILE_ROWS };

/* The lanes past the block's last row hold no meaning. */
typedef struct vea_iterator_subtile {
    vea_subtile_line seen;     /* how many keys, so far */
    vea_subtile_line offset;   /* what the scores lack of the true ones */
    vea_subtile_line top;      /* the largest logit so far */
    vea_subtile_line tile_top; /* the largest in this tile */
    vea_subtile_line rescale;  /* brings earlier sums to the new `top` */
    vea_subtile_line total;
    vea_subtile_line *q;      /* [channel] */
    vea_subtile_line *biases; /* [key in the tile]: -inf where hidden. Unused in a full tile */
    vea_subtile_line *scores; /* [key in the tile]: logits, and later weights */
    vea_subtile_line *out;    /* [channel], not normalised */
    bool is_full;
} vea_iterator_subtile;

typedef struct vea_iterator {
    const vea_head *head;
    vea_head_mask mask;
    vea_span span;     /* the rows, in their sequence */
    int32_t first_row; /* in the tensors */
    int32_t rows, subtile_count;
    vea_source k_source;
    int32_t tile_keys;
    vea_span reach, tiles;   /* outside of which no row sees a key */
    int32_t first_key, keys; /* of this tile, as far as any row may see */
    double *tile;            /* [key in the tile][tile_stride]: K, and later V */
    int64_t tile_stride;
    vea_iterator_subtile subtiles[VEA_ITERATOR_SUBTILES];
} vea_iterator;

static inline int64_t vea_iterator_blocks(const vea_head *head, vea_range rows) {
    return vea_row_block_count(&head->mask, rows, VEA_ITERATOR_ROWS);
}

/* A multiple of 64, so that several iterators can follow each other in one scratch area. */
size_t vea_iterator_bytes(const vea_head *head, int32_t tile_keys);

/* `task` counts through the blocks of `rows`, the longest under a causal mask first. False if that block is
 * empty. */
bool vea_iterator_start(vea_iterator *iterator, const vea_head *head, vea_range rows, int64_t task,
                        int32_t tile_keys, void *scratch);

/* Also settles which K the queries will meet, since each may lack a mean that the other has. */
void vea_iterator_load_queries(vea_iterator *iterator, vea_source q_source, vea_source k_source);

/* False if no row sees a key of that tile, or after an interrupt. */
bool vea_iterator_enter_tile(vea_iterator *iterator, int32_t tile);

void vea_iterator_load_keys(vea_iterator *iterator);

/* Fills `scores` with the products of the queries and the tile. */
void vea_iterator_multiply(vea_iterator *iterator);

/* Those two, and then turns the products into logits, -inf at hidden keys. */
void vea_iterator_score(vea_iterator *iterator);

/* Turns logits into weights relative to the new `top`, and sets `rescale`. */
void vea_iterator_weigh(vea_iterator *iterator);

/* total = total * rescale + the weights. */
void vea_iterator_add_weights(vea_iterator *iterator);

void vea_iterator_load_values(vea_iterator *iterator, vea_source source);

/* out = out * rescale + the weights times `values`, which are laid out as the iterator's tile. */
void vea_iterator_add_values(vea_iterator *iterator, const double *values);

/* From here on, `row` counts from the block's first. */
#define VEA_ITERATOR_ROW(iterator, line, row) \
    ((iterator)->subtiles[(row) / VEA_SUBTILE_ROWS].line[(row) % VEA_SUBTILE_ROWS])

static inline bool vea_iterator_is_visible(const vea_iterator *iterator, int32_t row, int32_t key) {
    return iterator->subtiles[row / VEA_SUBTILE_ROWS].is_full ||
           VEA_ITERATOR_ROW(iterator, biases[key], row) != -INFINITY;
}

static inline double vea_iterator_out(const vea_iterator *iterator, int32_t row, int32_t channel) {
    const bool has_keys = VEA_ITERATOR_ROW(iterator, seen, row) > 0;
    return has_keys ? VEA_ITERATOR_ROW(iterator, out[channel], row) / VEA_ITERATOR_ROW(iterator, total, row)
                    : 0;
}

/* Without the sink, and without vea_iterator_offset. */
static inline double vea_iterator_lse(const vea_iterator *iterator, int32_t row) {
    const bool has_keys = VEA_ITERATOR_ROW(iterator, seen, row) > 0;
    return has_keys ? VEA_ITERATOR_ROW(iterator, top, row) + log(VEA_ITERATOR_ROW(iterator, total, row))
                    : -INFINITY;
}

/* What a row's logits lack of the true ones. Under a cap they have had it. */
static inline double vea_iterator_offset(const vea_iterator *iterator, int32_t row) {
    return iterator->head->mask.softcap > 0 ? 0 : VEA_ITERATOR_ROW(iterator, offset, row);
}

#endif
