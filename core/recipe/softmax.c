#include "recipe/softmax.h"

#include "mask/mask.h"
#include "recipe/block.h"
#include "recipe/in_f32.h"
#include "recipe/slabs.h"

static int32_t rounded_keys(const vea_recipe_tile *tile, int32_t lane) {
    return vea_rounded_in_tile(tile->head, tile->subtile->rows.from + lane, tile->first_key, tile->keys);
}

void vea_tile_take_exact(vea_recipe_tile *tile) {
    for (int32_t lane = 0; lane < VEA_SUBTILE_ROWS; lane++) {
        for (int32_t key = rounded_keys(tile, lane); key < tile->keys; key++)
            tile->scores[key][lane] = tile->exact_scores[key][lane];
    }
}

/* Moves the P of the exact keys to exact_scores, so that each is 0 where the other is not. */
static void split_p(const vea_recipe_tile *tile) {
    memset(tile->exact_scores, 0, tile->keys * sizeof *tile->exact_scores);
    for (int32_t lane = 0; lane < VEA_SUBTILE_ROWS; lane++) {
        for (int32_t key = rounded_keys(tile, lane); key < tile->keys; key++) {
            tile->exact_scores[key][lane] = tile->scores[key][lane];
            tile->scores[key][lane] = 0;
        }
    }
}

VEA_ALWAYS_INLINE void scale_scores(const vea_recipe_tile *tile, double softcap, vea_subtile_line *biases,
                                    double *tile_top) {
    const double scale = tile->job->mask.scale;
    vea_subtile_line offset, top; /* which no store can change, so they stay in registers */
    memcpy(offset, tile->subtile->offset, sizeof offset);
    VEA_EACH_LANE top[lane] = -DBL_MAX;
    for (int32_t key = 0; key < tile->keys; key++) {
        double *line = tile->scores[key];
        const double key_offset = tile->key_offsets ? tile->key_offsets[key * VEA_SUBTILE_ROWS] : 0;
        VEA_EACH_LANE line[lane] = (line[lane] + key_offset + offset[lane]) * scale;
        for (int32_t lane = 0; softcap > 0 && lane < VEA_SUBTILE_ROWS; lane++)
            line[lane] = vea_logit(line[lane], softcap, 0);
        if (biases) {
            VEA_EACH_LANE line[lane] = vea_logit(line[lane], 0, biases[key][lane]);
        }
        VEA_EACH_LANE top[lane] = vea_at_least(line[lane], top[lane]);
    }
    memcpy(tile_top, top, sizeof top);
}

VEA_ALWAYS_INLINE void logits_body(vea_recipe_tile *tile) {
    vea_recipe_subtile *subtile = tile->subtile;
    double *tile_top = tile->top;
    if (tile->biases || tile->job->mask.softcap > 0)
        scale_scores(tile, tile->job->mask.softcap, tile->biases, tile_top);
    else
        scale_scores(tile, 0, NULL, tile_top);
    VEA_EACH_LANE {
        const double before = subtile->reference[lane];
        subtile->top[lane] = vea_at_least(tile_top[lane], subtile->top[lane]);
        subtile->reference[lane] =
            vea_reference(&tile->job->arithmetic, before, tile_top[lane], subtile->top[lane]);
        tile->rescale[lane] = vea_exact_exp(before - subtile->reference[lane]);
    }
}

VEA_ON_EVERY_PATH(find_logits, logits_body, (vea_recipe_tile * tile), (tile))

void vea_tile_logits(vea_recipe_tile *tile) {
    find_logits(tile);
}

void vea_tile_vote_to_skip(const vea_recipe_tile *tile) {
    const vea_arithmetic *arithmetic = &tile->job->arithmetic;
    const vea_recipe_subtile *subtile = tile->subtile;
    for (int32_t row = subtile->rows.from, lane = 0; row < subtile->rows.to; row++, lane++)
        vea_raise_to(vea_tile_state(arithmetic, tile->head, row, tile->index),
                     vea_tile_vote(arithmetic, tile->top[lane], subtile->top[lane]));
}

VEA_ALWAYS_INLINE void prefetch_line(vea_subtile_line *lines, int32_t count, int32_t index) {
    if (index < count) {
        __builtin_prefetch(&lines[index][0], 0, 2);
        __builtin_prefetch(&lines[index][VEA_SUBTILE_ROWS / 2], 0, 2);
    }
}

/* A block's subtiles outgrow the L2 cache, so this loop, which waits for no memory, fetches what is next. */
VEA_ALWAYS_INLINE void weigh_with(int32_t terms, vea_recipe_tile *tile) {
    const vea_arithmetic *arithmetic = &tile->job->arithmetic;
    const double *reference = tile->subtile->reference;
    for (int32_t key = 0; key < tile->keys; key++) {
        double *line = tile->scores[key];
        prefetch_line(tile->subtile->total, tile->head->v.columns, key);
        prefetch_line(tile->next_q, tile->head->q.columns, key);
        if (terms == 0) {
            vea_line_exp(line, reference);
        } else {
            VEA_EACH_LANE line[lane] = vea_weight(arithmetic, terms, line[lane] - reference[lane]);
        }
    }
}

/* A constant count of terms lets the loop vectorise. */
VEA_ALWAYS_INLINE void weigh_body(vea_recipe_tile *tile) {
    enum { USUAL_TERMS = 6 };
    const int32_t terms = tile->job->arithmetic.terms;
    if (terms == 0)
        weigh_with(0, tile);
    else if (terms <= USUAL_TERMS)
        weigh_with(USUAL_TERMS, tile);
    else
        weigh_with(terms, tile);
}

VEA_ON_EVERY_PATH(weigh, weigh_body, (vea_recipe_tile * tile), (tile))

void vea_tile_weigh(vea_recipe_tile *tile) {
    weigh(tile);
}

VEA_ALWAYS_INLINE void measure_rows(const vea_recipe_tile *tile, vea_span keys, double *largest) {
    vea_subtile_line found = {0};
    for (int32_t key = keys.from; key < keys.to; key++) {
        const double *line = tile->scores[key];
        VEA_EACH_LANE found[lane] = vea_at_least(fabs(line[lane]), found[lane]);
    }
    memcpy(largest, found, sizeof found);
}

/* The keys of the block that starts at `from`. */
VEA_ALWAYS_INLINE vea_span block_from(const vea_recipe_tile *tile, const vea_blocks *blocks, int32_t from) {
    const int32_t width = vea_block_width(blocks, tile->job->arithmetic.tile_keys);
    return (vea_span){from, vea_min(from + width, tile->keys)};
}

static void survey(const vea_recipe_tile *tile, const vea_blocks *blocks, double *table) {
    const vea_span rows = tile->subtile->rows;
    for (int32_t from = 0; table && from < tile->keys; from = block_from(tile, blocks, from).to) {
        vea_subtile_line largest;
        measure_rows(tile, block_from(tile, blocks, from), largest);
        for (int32_t row = rows.from; row < rows.to; row++)
            vea_raise_to(table +
                             vea_p_block(&tile->job->arithmetic, tile->head, blocks, row, tile->index, from),
                         largest[row - rows.from]);
    }
}

void vea_tile_survey(const vea_recipe_tile *tile) {
    survey(tile, &tile->job->arithmetic.p.inner, tile->head->p_inner);
    survey(tile, &tile->job->arithmetic.p.outer, tile->head->p_outer);
}

/* The largest P in each row's block. */
VEA_ALWAYS_INLINE void find_largest(const vea_recipe_tile *tile, const vea_blocks *blocks,
                                    const double *table, vea_span keys, double *largest) {
    const vea_arithmetic *arithmetic = &tile->job->arithmetic;
    const vea_span rows = tile->subtile->rows;
    if (blocks->rows == 1) {
        measure_rows(tile, keys, largest);
        return;
    }
    const double of_head = vea_weight(arithmetic, arithmetic->terms, 0);
    for (int32_t lane = 0; lane < VEA_SUBTILE_ROWS; lane++) {
        const int32_t row = vea_min(rows.from + lane, rows.to - 1);
        largest[lane] =
            table ? table[vea_p_block(arithmetic, tile->head, blocks, row, tile->index, keys.from)] : of_head;
    }
}

VEA_ALWAYS_INLINE void round_block(int32_t mode, const vea_recipe_tile *tile, const vea_rounder *rounder,
                                   vea_span keys, const double *scales) {
    const uint64_t first = vea_score_place(tile->job, tile->head, tile->subtile->rows.from, tile->first_key);
    const uint64_t row_apart = tile->job->mask.kv_len;
    vea_subtile_line own; /* which no store can change */
    memcpy(own, scales, sizeof own);
    for (int32_t key = keys.from; key < keys.to; key++) {
        double *line = tile->scores[key];
        VEA_EACH_LANE line[lane] =
            vea_round(rounder, mode, line[lane], own[lane], first + key + lane * row_apart);
    }
}

VEA_ALWAYS_INLINE void round_block_in_f32(const vea_recipe_tile *tile, const vea_f32_format *format,
                                          vea_span keys, const double *scales) {
    vea_subtile_line divisors;
    float factors[VEA_SUBTILE_ROWS];
    VEA_EACH_LANE {
        divisors[lane] = vea_divisor(scales[lane]);
        factors[lane] = (float)scales[lane];
    }
    for (int32_t key = keys.from; key < keys.to; key++) {
        double *line = tile->scores[key];
        VEA_EACH_LANE line[lane] = vea_round_in_f32(format, line[lane], divisors[lane], factors[lane]);
    }
}

VEA_ALWAYS_INLINE void round_body(vea_recipe_tile *tile) {
    const vea_rounder rounder = tile->job->arithmetic.p;
    const vea_f32_format format = vea_f32_format_of(&rounder);
    for (int32_t from = 0; from < tile->keys;) {
        const vea_span outer_keys = block_from(tile, &rounder.outer, from);
        vea_subtile_line outer, largest, scales;
        find_largest(tile, &rounder.outer, tile->head->p_outer, outer_keys, largest);
        VEA_EACH_LANE outer[lane] = 1;
        if (rounder.has_outer) {
            VEA_EACH_LANE outer[lane] = vea_outer_scale(&rounder, largest[lane]);
        }
        while (from < outer_keys.to) {
            const vea_span keys = block_from(tile, &rounder.inner, from);
            find_largest(tile, &rounder.inner, tile->head->p_inner, keys, largest);
            memcpy(scales, outer, sizeof scales);
            vea_find_scales(&rounder, largest, VEA_SUBTILE_ROWS, scales);
            if (vea_rounds_in_f32(&format, scales, VEA_SUBTILE_ROWS))
                round_block_in_f32(tile, &format, keys, scales);
            else
                VEA_WITH_MODE(rounder.mode, round_block, tile, &rounder, keys, scales);
            from = keys.to;
        }
    }
}

VEA_ON_EVERY_PATH(round_p, round_body, (vea_recipe_tile * tile), (tile))

void vea_tile_round(vea_recipe_tile *tile) {
    const vea_rounder *rounder = &tile->job->arithmetic.p;
    const vea_span rows = tile->subtile->rows;
    if (vea_rounds_by_block(rounder)) {
        for (int32_t row = rows.from; row < rows.to; row++)
            vea_round_row_of_p(rounder, &tile->scores[0][row - rows.from], VEA_SUBTILE_ROWS, tile->keys,
                               vea_score_place(tile->job, tile->head, row, tile->first_key));
    } else if (rounder->is_on) {
        round_p(tile);
    }
}

/* In four strands, as the four lanes that hold a row do it on the GPU. */
VEA_ALWAYS_INLINE void sum_body(vea_recipe_tile *tile) {
    vea_subtile_line strands[4];
    double *denominator = tile->subtile->denominator;
    for (int32_t strand = 0; strand < 4; strand++) {
        vea_subtile_line sum = {0};
        for (int32_t key = strand; key < tile->keys; key += 4) {
            const double *line = tile->scores[key];
            VEA_EACH_LANE sum[lane] += line[lane];
        }
        memcpy(strands[strand], sum, sizeof sum);
    }
    VEA_EACH_LANE {
        tile->sum[lane] = (strands[0][lane] + strands[1][lane]) + (strands[2][lane] + strands[3][lane]);
        denominator[lane] = denominator[lane] * tile->rescale[lane] + tile->sum[lane];
    }
}

VEA_ON_EVERY_PATH(sum_p, sum_body, (vea_recipe_tile * tile), (tile))

void vea_tile_sum(vea_recipe_tile *tile) {
    sum_p(tile);
}

VEA_ALWAYS_INLINE void round_accumulator(int32_t mode, const vea_recipe_tile *tile, int32_t last_key) {
    const vea_rounder rounder = tile->job->arithmetic.accumulator;
    const uint64_t channels = tile->head->v.columns, row_apart = tile->job->mask.kv_len * channels;
    const uint64_t first =
        vea_score_place(tile->job, tile->head, tile->subtile->rows.from, last_key) * channels;
    for (uint64_t channel = 0; channel < channels; channel++) {
        double *line = tile->subtile->accumulator[channel];
        VEA_EACH_LANE line[lane] =
            vea_round_unscaled(&rounder, mode, line[lane], first + channel + lane * row_apart);
    }
}

/* total = total * rescale + accumulator, where either of those two may be left out. */
VEA_ALWAYS_INLINE void update_total(const vea_recipe_tile *tile, const double *rescale, bool flushes) {
    vea_subtile_line factor;
    VEA_EACH_LANE factor[lane] = rescale ? rescale[lane] : 1;
    for (int32_t channel = 0; channel < tile->head->v.columns; channel++) {
        double *total = tile->subtile->total[channel];
        const double *accumulator = tile->subtile->accumulator[channel];
        if (flushes) {
            VEA_EACH_LANE total[lane] = total[lane] * factor[lane] + accumulator[lane];
        } else {
            VEA_EACH_LANE total[lane] *= factor[lane];
        }
    }
}

/* accumulator = accumulator * keep + P times V, over some of the tile's keys. */
VEA_ALWAYS_INLINE void accumulate(const vea_recipe_tile *tile, const double *keep, vea_subtile_line *p,
                                  const double *values, vea_span keys) {
    const int32_t channels = tile->head->v.columns;
    vea_subtile_multiply(&(vea_subtile_product){.result = tile->subtile->accumulator,
                                                .rescale = keep,
                                                .subtile = p + keys.from,
                                                .matrix = values + keys.from * vea_tile_stride(channels),
                                                .count = channels,
                                                .depth = keys.to - keys.from,
                                                .count_stride = 1,
                                                .depth_stride = vea_tile_stride(channels)});
}

VEA_ALWAYS_INLINE void add_values_body(vea_recipe_tile *tile, const double *values, const double *unrounded) {
    const vea_arithmetic *arithmetic = &tile->job->arithmetic;
    vea_recipe_subtile *subtile = tile->subtile;
    vea_subtile_line ones;
    VEA_EACH_LANE ones[lane] = 1;
    /* The tile that should have flushed it was skipped. */
    if (subtile->flush_period != VEA_FLUSHED &&
        subtile->flush_period != vea_flush_period(arithmetic, tile->first_key)) {
        update_total(tile, NULL, true);
        subtile->flush_period = VEA_FLUSHED;
    }
    const double *owed = tile->rescale; /* to the total, which is best touched only once */
    for (int32_t from = 0, to; from < tile->keys; from = to) {
        to = vea_min(vea_step_end(arithmetic, tile->first_key + from) - tile->first_key, tile->keys);
        const double *keep = subtile->flush_period == VEA_FLUSHED ? NULL : from == 0 ? tile->rescale : ones;
        accumulate(tile, keep, tile->scores, values, (vea_span){from, to});
        if (tile->exact_scores) /* a row's exact keys are its last, so the sum keeps the keys' order */
            accumulate(tile, ones, tile->exact_scores, unrounded, (vea_span){from, to});
        if (arithmetic->accumulator.is_on)
            VEA_WITH_MODE(arithmetic->accumulator.mode, round_accumulator, tile, tile->first_key + to - 1);
        const int32_t end = tile->first_key + to;
        subtile->flush_period = vea_flush_period(arithmetic, end - 1);
        if (end == tile->head->sequence.keys || vea_flush_period(arithmetic, end) != subtile->flush_period) {
            update_total(tile, owed, true);
            owed = NULL;
            subtile->flush_period = VEA_FLUSHED;
        }
    }
    if (owed)
        update_total(tile, owed, false);
}

VEA_ON_EVERY_PATH(add_values, add_values_body,
                  (vea_recipe_tile * tile, const double *values, const double *unrounded),
                  (tile, values, unrounded))

void vea_tile_add_values(vea_recipe_tile *tile, const double *values, const double *unrounded) {
    if (tile->exact_scores)
        split_p(tile);
    add_values(tile, values, unrounded);
}
