/* What quantizing does to each row's softmax: the true logits and the kernel's go through the keys together.
 */
#include "analysis/hazard.h"
#include "analysis/rounding.h"
#include "fail.h"

typedef struct row_figures {
    double keys, lost, top, shift, noise;
} row_figures;

typedef struct shared_job {
    const vea_head *head;
    const vea_p_rounding *rounding;
    double lost_limit, logit_floor;
    row_figures *figures;
    vea_row_survey *survey;
} shared_job;

typedef struct row_sums {
    vea_subtile_line lost;
    vea_subtile_line overlap; /* of sqrt(weight * true weight) */
    vea_subtile_line origin;  /* the first seen key's logit error, which keeps the variance from cancelling */
    vea_subtile_line errors, squares; /* of the logit errors less the origin */
    bool has_origin[VEA_SUBTILE_ROWS];
} row_sums;

VEA_ALWAYS_INLINE void errors_body(row_sums *restrict sums, vea_subtile_line *restrict logits,
                                   vea_subtile_line *restrict truths, int32_t keys) {
    for (int32_t key = 0; key < keys; key++) {
#pragma omp simd
        for (int32_t lane = 0; lane < VEA_SUBTILE_ROWS; lane++) {
            const double apart = logits[key][lane] - truths[key][lane] - sums->origin[lane];
            const double error = truths[key][lane] > -INFINITY ? apart : 0;
            sums->errors[lane] += error;
            sums->squares[lane] += error * error;
        }
    }
}

VEA_ON_EVERY_PATH(add_errors, errors_body,
                  (row_sums * sums, vea_subtile_line *logits, vea_subtile_line *truths, int32_t keys),
                  (sums, logits, truths, keys))

VEA_ALWAYS_INLINE void masses_body(row_sums *restrict sums, vea_subtile_line *restrict weights,
                                   vea_subtile_line *restrict truths, int32_t keys,
                                   const double *restrict largest_lost) {
    for (int32_t key = 0; key < keys; key++) {
#pragma omp simd
        for (int32_t lane = 0; lane < VEA_SUBTILE_ROWS; lane++) {
            const double weight = weights[key][lane];
            sums->lost[lane] += weight <= largest_lost[lane] ? weight : 0;
            sums->overlap[lane] += sqrt(weight * truths[key][lane]);
        }
    }
}

VEA_ON_EVERY_PATH(add_masses, masses_body,
                  (row_sums * sums, vea_subtile_line *weights, vea_subtile_line *truths, int32_t keys,
                   const double *largest_lost),
                  (sums, weights, truths, keys, largest_lost))

static void find_origin(row_sums *sums, int32_t lane, const vea_iterator *quantized,
                        const vea_iterator *truth, int32_t row) {
    for (int32_t key = 0; !sums->has_origin[lane] && key < truth->keys; key++) {
        sums->has_origin[lane] = vea_iterator_is_visible(truth, row, key);
        sums->origin[lane] =
            VEA_ITERATOR_ROW(quantized, scores[key], row) - VEA_ITERATOR_ROW(truth, scores[key], row);
    }
}

static void survey_tile(const shared_job *job, vea_iterator *quantized, vea_iterator *truth,
                        row_sums *all_sums) {
    vea_iterator_score(quantized);
    vea_iterator_score(truth);
    for (int32_t row = 0; row < truth->rows; row++)
        find_origin(&all_sums[row / VEA_SUBTILE_ROWS], row % VEA_SUBTILE_ROWS, quantized, truth, row);
    for (int32_t i = 0; i < truth->subtile_count; i++)
        add_errors(&all_sums[i], quantized->subtiles[i].scores, truth->subtiles[i].scores, truth->keys);
    vea_iterator_weigh(quantized);
    vea_iterator_add_weights(quantized);
    vea_iterator_weigh(truth);
    vea_iterator_add_weights(truth);
    for (int32_t i = 0; i < truth->subtile_count; i++) {
        const vea_iterator_subtile *subtile = &quantized->subtiles[i];
        vea_subtile_line largest_lost;
        for (int32_t lane = 0; lane < VEA_SUBTILE_ROWS; lane++) {
            largest_lost[lane] = vea_largest_lost_weight(subtile, lane, job->rounding);
            all_sums[i].lost[lane] *= subtile->rescale[lane];
            all_sums[i].overlap[lane] *= sqrt(subtile->rescale[lane] * truth->subtiles[i].rescale[lane]);
        }
        add_masses(&all_sums[i], subtile->scores, truth->subtiles[i].scores, truth->keys, largest_lost);
    }
}

static void run_block(const void *context, int64_t task, void *scratch) {
    const shared_job *job = context;
    const vea_head *head = job->head;
    const int32_t tile_keys = head->geometry.tile_keys;
    vea_iterator quantized, truth;
    if (!vea_iterator_start(&quantized, head, head->rows, task, tile_keys, scratch))
        return;
    vea_iterator_start(&truth, head, head->rows, task, tile_keys,
                       (char *)scratch + vea_iterator_bytes(head, tile_keys));
    vea_iterator_load_queries(&quantized, VEA_SOURCE_DEQUANTIZED, VEA_SOURCE_DEQUANTIZED);
    vea_iterator_load_queries(&truth, VEA_SOURCE_PLAUSIBLE, VEA_SOURCE_PLAUSIBLE);
    row_sums all_sums[VEA_ITERATOR_SUBTILES] = {0};
    for (int32_t tile = truth.tiles.from; tile < truth.tiles.to; tile++) {
        if (vea_iterator_enter_tile(&quantized, tile) && vea_iterator_enter_tile(&truth, tile))
            survey_tile(job, &quantized, &truth, all_sums);
    }

    for (int32_t row = 0; row < truth.rows; row++) {
        const int32_t i = row / VEA_SUBTILE_ROWS, lane = row % VEA_SUBTILE_ROWS;
        const row_sums *sums = &all_sums[i];
        const double total = quantized.subtiles[i].total[lane], keys = truth.subtiles[i].seen[lane];
        const double overlap = sums->overlap[lane] / sqrt(total * truth.subtiles[i].total[lane]);
        const double mean_error = sums->errors[lane] / keys;
        /* fmax also turns the NaN of a broken row into 0: such rows are another finding's business. */
        job->figures[truth.first_row + row - head->rows.from] =
            (row_figures){.keys = keys,
                          .lost = sums->lost[lane] / total,
                          .top = total > 0 ? quantized.subtiles[i].top[lane] : NAN,
                          .shift = sqrt(8 * fmax(1 - overlap, 0)),
                          .noise = sqrt(fmax(sums->squares[lane] / keys - mean_error * mean_error, 0))};
    }
}

static void sum_up(const shared_job *job) {
    const vea_range rows = job->head->rows;
    vea_row_survey *survey = job->survey;
    double most_shift = -1;
    int32_t counted = 0;
    for (int32_t row = rows.from; row < rows.to; row++) {
        const row_figures *figures = &job->figures[row - rows.from];
        if (figures->keys == 0)
            continue;
        if (figures->lost > job->lost_limit)
            vea_hazard_add(&survey->lost, row, figures->lost);
        if (figures->top < job->logit_floor)
            vea_hazard_add(&survey->under_floor, row, figures->top);
        if (fabs(figures->top) > survey->largest_top) {
            survey->largest_top = fabs(figures->top);
            survey->largest_top_row = row;
        }
        if (figures->shift > most_shift) {
            most_shift = figures->shift;
            survey->most_shifted_row = row;
        }
        survey->softmax_shift += figures->shift * figures->shift;
        survey->logit_noise += figures->noise;
        counted++;
    }
    if (counted > 0) {
        survey->softmax_shift = sqrt(survey->softmax_shift / counted);
        survey->logit_noise /= counted;
    }
}

static vea_status survey_head(const vea_head *head, void *context) {
    shared_job *job = context;
    VEA_TRY(vea_head_check_quantized(head));
    vea_tensor figures;
    const int64_t shape[] = {head->rows.to - head->rows.from, sizeof(row_figures) / sizeof(double)};
    VEA_TRY(vea_tensor_new(VEA_F64, vea_host, 2, shape, &figures));
    job->head = head;
    job->figures = figures.data;
    const vea_status status = vea_run_tasks(run_block, job, vea_iterator_blocks(head, head->rows),
                                            2 * vea_iterator_bytes(head, head->geometry.tile_keys));
    if (status == VEA_OK)
        sum_up(job);
    vea_tensor_release(&figures);
    return status;
}

vea_status vea_survey_rows(const vea_subject *subject, const vea_p_rounding *rounding, double lost_limit,
                           double logit_floor, vea_row_survey *survey) {
    *survey = (vea_row_survey){0};
    shared_job job = {
        .rounding = rounding, .lost_limit = lost_limit, .logit_floor = logit_floor, .survey = survey};
    return vea_with_head(subject, survey_head, &job);
}
