/* A recipe's softmax on the CPU, for one subtile of rows and one tile of keys. */
#ifndef VEA_RECIPE_SOFTMAX_H
#define VEA_RECIPE_SOFTMAX_H

#include "exact/blocks.h"
#include "recipe/job.h"

enum { VEA_FLUSHED = -1 };

typedef struct vea_recipe_subtile {
    vea_span rows;        /* from a multiple of VEA_SUBTILE_ROWS, and within the sequence */
    int32_t flush_period; /* of what the accumulator holds; VEA_FLUSHED once that is in the total */
    vea_subtile_line top, reference, denominator;
    vea_subtile_line offset; /* what smoothing K took from the rows' products */
    vea_subtile_line *q, *total, *accumulator;
} vea_recipe_subtile;

static inline double vea_subtile_sum(const vea_recipe_subtile *subtile, int32_t channel, int32_t lane) {
    const double total = subtile->total[channel][lane];
    return subtile->flush_period == VEA_FLUSHED ? total : total + subtile->accumulator[channel][lane];
}

typedef struct vea_recipe_tile {
    const vea_recipe_job *job;
    const vea_recipe_head *head;
    vea_recipe_subtile *subtile;
    int32_t index, first_key, keys;
    vea_subtile_line *scores;  /* [key]: products, then logits, and then P */
    vea_subtile_line *biases;  /* NULL where the tile is full */
    const double *key_offsets; /* NULL, or what smoothing Q took, at every VEA_SUBTILE_ROWS-th double */
    vea_subtile_line *next_q;  /* of the subtile that comes after this one */
    /* NULL if every row reads all of the tile rounded. Otherwise room for the scores of the exact keys. */
    vea_subtile_line *exact_scores;
    vea_subtile_line top, rescale, sum; /* the first is the tile's largest logit */
} vea_recipe_tile;

/* The steps, in their order. */
void vea_tile_take_exact(vea_recipe_tile *tile); /* once both kinds of scores hold their products */
void vea_tile_logits(vea_recipe_tile *tile);     /* also sets `rescale`, and moves the subtile's maximum */
void vea_tile_vote_to_skip(const vea_recipe_tile *tile); /* in the pass that does only that */
void vea_tile_weigh(vea_recipe_tile *tile);
void vea_tile_survey(const vea_recipe_tile *tile); /* in the pass that does only that */
void vea_tile_round(vea_recipe_tile *tile);
void vea_tile_sum(vea_recipe_tile *tile); /* before or after rounding; adds to the denominator */
void vea_tile_add_values(vea_recipe_tile *tile, const double *values, const double *unrounded);

#endif
