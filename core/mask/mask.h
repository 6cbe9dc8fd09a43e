/* Reading a vea_mask on the CPU: the one tile iterator and the one logit transform of the models, FP64
 * attention and the analyses. Rows and keys count from their sequence's first. */
#ifndef VEA_MASK_MASK_H
#define VEA_MASK_MASK_H

#include <math.h>

#include "contract.h"
#include "vea.h"

/* What one head of one sequence sees. */
typedef struct vea_head_mask {
    const vea_mask *mask;
    vea_sequence sequence;
    int32_t head;
    bool hides_faint; /* see VEA_FAINT_BIAS; only the models set it */
} vea_head_mask;

static inline vea_head_mask vea_head_mask_of(const vea_mask *mask, int32_t sequence, int32_t head) {
    return (vea_head_mask){.mask = mask, .sequence = vea_sequence_at(mask, sequence), .head = head};
}

/* Where a tile's biases go: (row, key), from the tile's corner, is at row * row_stride + key * key_stride. */
typedef struct vea_bias_tile {
    double *data;
    int64_t row_stride, key_stride;
} vea_bias_tile;

/* The keys outside of which these rows see nothing. */
vea_span vea_keys_in_reach(const vea_head_mask *head, vea_span rows);

/* A row's bias for each of the keys: -inf where one is hidden, and 0 where the problem has none. */
void vea_mask_row(const vea_head_mask *head, int32_t row, vea_span keys, double *biases);

/* What the rows see of the keys. Rows past the sequence's last see nothing, but do not make a tile partial;
 * keys past its last do. If the tile is partial or biased, this fills `biases` (optional), with -inf where a
 * key is hidden. */
vea_tile_kind vea_mask_tile(const vea_head_mask *head, vea_span rows, vea_span keys,
                            const vea_bias_tile *biases);

/* Sets live[i] to 1 or 0: whether some row of this KV head sees the key keys.from + i. */
void vea_find_live_keys(const vea_mask *mask, const vea_sequence *sequence, int32_t kv_head, vea_span keys,
                        uint8_t *live);

/* `score` is scale * q.k. A hidden key's logit is -inf, whatever its score. */
static inline double vea_logit(double score, double softcap, double bias) {
    const double capped = softcap > 0 ? softcap * tanh(score / softcap) : score;
    return bias == -INFINITY ? -INFINITY : capped + bias;
}

/* A row's lse once its head's sink is counted, from that of its keys alone, which may be -inf. Its output
 * shrinks by the factor `*share`. */
double vea_lse_with_sink(const vea_mask *mask, int32_t head, double lse, double *share);

static inline vea_window vea_window_of(const vea_selection *resolved) {
    const vea_range batch = resolved->batch, heads = resolved->heads, rows = resolved->rows,
                    tiles = resolved->tiles;
    return (vea_window){batch.from, batch.to - batch.from, heads.from, heads.to - heads.from,
                        rows.from,  rows.to - rows.from,   tiles.from, tiles.to - tiles.from};
}

/* Rows of one sequence that a task takes together. */
typedef struct vea_row_block {
    vea_sequence sequence;
    vea_span rows; /* may be empty */
} vea_row_block;

/* Cuts a range of a batch entry's rows, counted as in its tensors, into blocks that start at multiples of
 * `block_rows` within their sequences. They leave out padded rows. */
int32_t vea_row_block_count(const vea_mask *mask, vea_range rows, int32_t block_rows);
vea_row_block vea_row_block_at(const vea_mask *mask, int32_t batch, vea_range rows, int32_t block_rows,
                               int32_t index);

#endif
