/* A recipe's run, as the CPU and the GPU both take it, and the rules that they share. The two also add in the
 * same order. */
#ifndef VEA_KERNELS_RECIPE_JOB_H
#define VEA_KERNELS_RECIPE_JOB_H

#include <float.h>

#include "contract.h"
#include "exponential.h"
#include "recipe/plane.h"

enum { VEA_RECIPE_TERMS = 32 };

/* The keys that smooth_q multiplies Q's mean by. By shape, they are the rounded ones in a decoding step. */
enum { VEA_KEYS_BY_SHAPE = 0, VEA_ROUNDED_KEYS, VEA_UNROUNDED_KEYS };

typedef struct vea_exact_keys {
    int32_t is_on, first, recent;
    int32_t block; /* so many keys are rounded together; 0 is all */
} vea_exact_keys;

/* A recipe with its defaults filled in. */
typedef struct vea_arithmetic {
    vea_rounder q, k, v, output, p, accumulator;
    int32_t smooth_q, smooth_k, smooth_v, balance, rotate, rotate_v, q_mean_rows, q_mean_keys;
    vea_exact_keys exact;
    vea_rope rope;
    int32_t skip_rows; /* 0 if no tile is skipped */
    double skip_threshold;
    int32_t tile_keys, tile_maximum, rounded_denominator;
    int32_t step, flush; /* a flush of 0 is none */
    /* With terms, e^x is 2^n * polynomial(f), where n + f = x * log2(e) + shift, and n is an integer. */
    int32_t terms;
    double shift, polynomial[VEA_RECIPE_TERMS];
} vea_arithmetic;

/* What a row carries from one slab of keys to the next on the GPU, beside its sums. */
typedef struct vea_row_state {
    double offset; /* what smoothing K took from its products */
    double top, reference, denominator;
    int32_t flush_period;
} vea_row_state;

/* One head of one sequence. Its rows and keys count from the sequence's first. */
typedef struct vea_recipe_head {
    vea_sequence sequence;
    int32_t head;
    vea_span rows; /* those that are wanted; may be empty */
    vea_plane q, k, v;
    double *p_inner, *p_outer; /* the largest P of each block, for the blocks that vea_needs_survey */
    double *tile_states;       /* [block of skip_rows][tile], with `skip` */
    int32_t *rounded_keys;     /* [row]: with `exact`, how many of the first keys it reads rounded */
    /* For the GPU alone. */
    double *key_offsets;   /* [mean of Q][key of the slab]: that mean times the centred key */
    double *sums;          /* [row, from a multiple of 8][total or accumulator][V's pitch] */
    vea_row_state *states; /* [row] */
} vea_recipe_head;

enum { /* as vea_checkpoint */
       VEA_RECORDED_QK = 0,
       VEA_RECORDED_M,
       VEA_RECORDED_RESCALE,
       VEA_RECORDED_D,
       VEA_RECORDED_P,
       VEA_RECORDED_PV,
       VEA_RECORDED_RO,
       VEA_RECORDED_RECIPROCAL,
       VEA_RECORDED_COUNT
};

/* The passes over the scores, in their order. The first two go through all the rows, and only fill tables:
 * tile_states, and then p_inner and p_outer. */
enum { VEA_SURVEYS_TILES, VEA_SURVEYS_P, VEA_ATTENDS };

typedef struct vea_recipe_job {
    vea_arithmetic arithmetic;
    vea_mask mask;
    const vea_recipe_head *heads;
    int32_t pass;
    int32_t slab, slabs; /* a launch on the GPU goes through one slab of the keys */
    vea_window work, captured;
    double *out, *lse; /* cover `work` alone */
    int64_t out_stride[3];
    double *checkpoints[VEA_RECORDED_COUNT];
} vea_recipe_job;

/* A warp takes 8 rows. It reads up to a chunk of keys or of V's channels, and a depth of Q's, at a time. */
enum { VEA_RECIPE_WARP_ROWS = 8, VEA_RECIPE_CHUNK = 64, VEA_RECIPE_DEPTH = 16, VEA_RECIPE_MOST_WARPS = 8 };
enum { VEA_RECIPE_PLANE_THREADS = 256 };

/* The doubles of a plane's `values`. The kernel reads whole chunks. */
VEA_SHARED int64_t vea_held_size(const vea_plane *plane) {
    return (int64_t)(vea_most_slab_rows(plane) + VEA_RECIPE_CHUNK + 7) / 8 * 8 * plane->pitch;
}

/* The doubles of shared memory for one row of a tile. The 4 keep a warp's reads off each other's banks. */
VEA_SHARED int32_t vea_scores_pitch(int32_t tile_keys) {
    return (tile_keys + VEA_RECIPE_CHUNK - 1) / VEA_RECIPE_CHUNK * VEA_RECIPE_CHUNK + 4;
}

/* ---- The softmax. A row's largest logit, and its reference, start at -DBL_MAX. ---- */

/* The logit that P is measured from. A tile's own maximum is followed down to 256 nats under the row's, where
 * a key weighs nothing and the rescaled sums are still finite. */
VEA_SHARED double vea_reference(const vea_arithmetic *arithmetic, double before, double tile_top,
                                double top) {
    const double of_tile = tile_top > -DBL_MAX ? vea_at_least(tile_top, top - 256) : before;
    return arithmetic->tile_maximum ? of_tile : top;
}

/* P before its rounding, for x of at most 0. `terms` may be more than the arithmetic's, but is 0 with it. */
VEA_SHARED double vea_weight(const vea_arithmetic *arithmetic, int32_t terms, double x) {
    if (terms == 0)
        return vea_exact_exp(x);
    const double exponent = x * M_LOG2E + arithmetic->shift, whole = floor(exponent);
    double value = 0;
    VEA_UNROLLED
    for (int32_t term = terms - 1; term >= 0; term--)
        value = fma(value, exponent - whole, arithmetic->polynomial[term]);
    const double power = vea_f64_from_bits(vea_f64_bits(whole + (0x1.8p52 + 1023)) << 52);
    return x < -700 ? 0 : value * power;
}

/* Whether blocks of P take in other rows. One for the whole head does not count: its largest P is that of the
 * largest logit, which is known. */
VEA_SHARED int vea_needs_survey(const vea_blocks *blocks) {
    return blocks->rows != 1 && (blocks->rows != 0 || blocks->columns != 0 || blocks->ways != 1);
}

VEA_SHARED int vea_surveys_p(const vea_rounder *p) {
    return p->scale != VEA_NO_SCALE && (vea_needs_survey(&p->inner) || vea_needs_survey(&p->outer));
}

VEA_SHARED int vea_needs_pass(const vea_arithmetic *arithmetic, int32_t pass) {
    return pass == VEA_SURVEYS_TILES ? arithmetic->skip_rows > 0
           : pass == VEA_SURVEYS_P   ? vea_surveys_p(&arithmetic->p)
                                     : 1;
}

VEA_SHARED int32_t vea_tile_count(const vea_arithmetic *arithmetic, int32_t keys) {
    return (keys + arithmetic->tile_keys - 1) / arithmetic->tile_keys;
}

/* The place in p_inner or p_outer of a key, which counts from its tile's first. */
VEA_SHARED int64_t vea_p_block(const vea_arithmetic *arithmetic, const vea_recipe_head *head,
                               const vea_blocks *blocks, int32_t row, int32_t tile, int32_t key) {
    const int64_t tiles = vea_row_group(blocks, row) * vea_tile_count(arithmetic, head->sequence.keys) + tile;
    return tiles * vea_column_blocks(blocks, arithmetic->tile_keys) +
           key / vea_block_width(blocks, arithmetic->tile_keys);
}

/* Numbers a score for stochastic rounding. */
VEA_SHARED uint64_t vea_score_place(const vea_recipe_job *job, const vea_recipe_head *head, int32_t row,
                                    int32_t key) {
    return (head->q.first_row + row) * job->mask.kv_len + key;
}

/* ---- Skipped tiles and exact keys. Both take a row past the sequence's end as its last. ---- */

/* A tile's state is the largest of its rows' votes. A skipped tile raises no maximum, so the votes do not
 * depend on each other. */
enum { VEA_HIDDEN = 0, VEA_NEGLIGIBLE, VEA_NEEDED };

VEA_SHARED double vea_tile_vote(const vea_arithmetic *arithmetic, double tile_top, double top) {
    if (!(tile_top > -DBL_MAX))
        return VEA_HIDDEN;
    return vea_exact_exp(tile_top - top) < arithmetic->skip_threshold ? VEA_NEGLIGIBLE : VEA_NEEDED;
}

VEA_SHARED int32_t vea_existing_row(const vea_recipe_head *head, int32_t row) {
    return row < head->sequence.rows ? row : head->sequence.rows - 1;
}

VEA_SHARED double *vea_tile_state(const vea_arithmetic *arithmetic, const vea_recipe_head *head, int32_t row,
                                  int32_t tile) {
    const int64_t block = vea_existing_row(head, row) / arithmetic->skip_rows;
    return head->tile_states + block * vea_tile_count(arithmetic, head->sequence.keys) + tile;
}

VEA_SHARED int vea_skips_tile(const vea_recipe_job *job, const vea_recipe_head *head, int32_t row,
                              int32_t tile) {
    return head->tile_states && job->pass != VEA_SURVEYS_TILES &&
           *vea_tile_state(&job->arithmetic, head, row, tile) == VEA_NEGLIGIBLE;
}

/* How many of a tile's first keys a row reads rounded. It reads the others as they were. */
VEA_SHARED int32_t vea_rounded_in_tile(const vea_recipe_head *head, int32_t row, int32_t first_key,
                                       int32_t keys) {
    return head->rounded_keys
               ? vea_clamp(head->rounded_keys[vea_existing_row(head, row)] - first_key, 0, keys)
               : keys;
}

/* ---- P times V ---- */

/* Where the step that holds a key ends, unless its tile ends first. */
VEA_SHARED int32_t vea_step_end(const vea_arithmetic *arithmetic, int32_t key) {
    return (key / arithmetic->step + 1) * arithmetic->step;
}

/* The accumulator is flushed whenever this changes. */
VEA_SHARED int32_t vea_flush_period(const vea_arithmetic *arithmetic, int32_t key) {
    return arithmetic->flush ? key / arithmetic->flush : 0;
}

/* ---- Results ---- */

/* A row's place in [batch, head, tile, row] of a window that has so many tiles; negative outside it. */
VEA_SHARED int64_t vea_slot_in(const vea_window *window, const vea_recipe_head *head, int32_t tile,
                               int32_t tiles, int32_t row) {
    const int64_t b = head->sequence.batch - window->batch_from, h = head->head - window->head_from;
    const int64_t r = head->sequence.first_row + row - window->row_from;
    const int is_inside = b >= 0 && b < window->batches && h >= 0 && h < window->heads && tile >= 0 &&
                          tile < tiles && r >= 0 && r < window->rows && row < head->sequence.rows;
    return is_inside ? ((b * window->heads + h) * tiles + tile) * window->rows + r : -1;
}

/* Where a row's `count` values of a checkpoint go; NULL if they are not captured. */
VEA_SHARED double *vea_record_at(const vea_recipe_job *job, const vea_recipe_head *head, int32_t checkpoint,
                                 int32_t tile, int32_t row, int32_t count) {
    const vea_window *window = &job->captured;
    if (!job->checkpoints[checkpoint] || job->pass != VEA_ATTENDS)
        return NULL;
    const int64_t slot = checkpoint == VEA_RECORDED_RECIPROCAL
                             ? vea_slot_in(window, head, 0, 1, row)
                             : vea_slot_in(window, head, tile - window->tile_from, window->tiles, row);
    return slot < 0 ? NULL : job->checkpoints[checkpoint] + slot * count;
}

VEA_SHARED void vea_record_value(const vea_recipe_job *job, const vea_recipe_head *head, int32_t checkpoint,
                                 int32_t tile, int32_t row, double value) {
    double *place = vea_record_at(job, head, checkpoint, tile, row, 1);
    if (place)
        *place = value;
}

/* Records a row's softmax after a tile. */
VEA_SHARED void vea_record_softmax(const vea_recipe_job *job, const vea_recipe_head *head, int32_t tile,
                                   int32_t row, double reference, double rescale, double denominator) {
    vea_record_value(job, head, VEA_RECORDED_M, tile, row,
                     reference > -DBL_MAX ? reference * M_LOG2E : -INFINITY);
    vea_record_value(job, head, VEA_RECORDED_RESCALE, tile, row, rescale);
    vea_record_value(job, head, VEA_RECORDED_D, tile, row, denominator);
}

VEA_SHARED double vea_v_mean(const vea_recipe_head *head, int32_t channel) {
    return head->v.means ? head->v.means[channel] : 0;
}

/* Records one channel's sums after a tile, with V's mean put back. */
VEA_SHARED void vea_record_sums(const vea_recipe_job *job, const vea_recipe_head *head, int32_t tile,
                                int32_t row, int32_t channel, double sum, double accumulator, double tile_sum,
                                double denominator) {
    double *pv = vea_record_at(job, head, VEA_RECORDED_PV, tile, row, head->v.columns);
    double *ro = vea_record_at(job, head, VEA_RECORDED_RO, tile, row, head->v.columns);
    if (pv)
        pv[channel] = accumulator + vea_v_mean(head, channel) * tile_sum;
    if (ro)
        ro[channel] = sum + vea_v_mean(head, channel) * denominator;
}

/* A tile that is captured is visited even if the rows see none of it, which changes no result. */
VEA_SHARED int vea_captures_tile(const vea_recipe_job *job, int32_t tile) {
    return job->pass == VEA_ATTENDS && tile >= job->captured.tile_from &&
           tile - job->captured.tile_from < job->captured.tiles;
}

VEA_SHARED vea_span vea_rows_of_pass(const vea_recipe_job *job, const vea_recipe_head *head) {
    const vea_span all = {0, head->sequence.rows};
    return job->pass != VEA_ATTENDS && head->rows.from < head->rows.to ? all : head->rows;
}

/* The tiles that some rows must go through. */
VEA_SHARED vea_span vea_tiles_to_visit(const vea_recipe_job *job, const vea_recipe_head *head,
                                       vea_span rows) {
    const vea_span all = {0, vea_tile_count(&job->arithmetic, head->sequence.keys)};
    const vea_span band = vea_band(&job->mask, &head->sequence, rows.from, rows.to - 1);
    return job->captured.tiles ? all : vea_tiles_of(band, job->arithmetic.tile_keys);
}

VEA_SHARED double *vea_out_row(const vea_recipe_job *job, const vea_recipe_head *head, int32_t row) {
    return job->out + (head->sequence.batch - job->work.batch_from) * job->out_stride[0] +
           (head->head - job->work.head_from) * job->out_stride[1] +
           (head->sequence.first_row + row - job->work.row_from) * job->out_stride[2];
}

/* A NaN logit raises no maximum, but it reaches the denominator. */
VEA_SHARED int vea_has_visible_key(double top, double denominator) {
    return top > -DBL_MAX || denominator != denominator;
}

#endif
