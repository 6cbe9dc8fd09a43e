/* What quantizing does to the live keys of K and V, a sequence at a time. */
#include <string.h>

#include "analysis/hazard.h"
#include "analysis/operands.h"
#include "cpu/sort.h"
#include "cpu/tasks.h"
#include "fail.h"
#include "tensor/argument.h"

/* Values within OUTLIER_SPAN of a channel's largest are its outliers, if they are at most one in RARE.
 * Smoothing hurts the rest far sooner, so it takes more keys to tell an outlier from chance. */
enum { OUTLIER_SPAN = 16, RARE = 4, RARE_IF_SMOOTHED = 8 };

static const double largest_unclipped = 464; /* half a step past e4m3's 448 */

typedef struct shared_job {
    const vea_head *head;
    double v_error_limit;
    vea_channel_survey *survey;
    vea_sequence sequence;
    int32_t *keys, count; /* the live ones */
    double *distances;    /* room for one each */
} shared_job;

typedef struct error_share {
    double error, magnitude, count;
} error_share;

typedef struct v_channel {
    double largest, largest_code, flushed, clipped_error;
    int64_t largest_at;
    error_share large, small;
} v_channel;

static void load(const shared_job *job, vea_operand operand, vea_source source, int32_t i, double *values) {
    vea_head_load(job->head, &job->sequence, operand, source, job->keys[i], values);
}

/* The largest magnitude of a row, once `centre` (optional) is taken out. */
static double distance(const double *row, const double *centre, int32_t channels) {
    double largest = 0;
    for (int32_t channel = 0; channel < channels; channel++) {
        const double size = fabs(row[channel] - (centre ? centre[channel] : 0));
        largest = size > largest ? size : largest;
    }
    return largest;
}

static void survey_k_mean(const shared_job *job, double *scratch) {
    const int32_t channels = job->head->sizes.head_dim;
    double *row = scratch, *mean = row + channels;
    memset(mean, 0, channels * sizeof *mean);
    for (int32_t i = 0; i < job->count; i++) {
        load(job, VEA_OPERAND_K, VEA_SOURCE_DEQUANTIZED, i, row);
        for (int32_t channel = 0; channel < channels; channel++)
            mean[channel] += row[channel] / job->count;
    }
    double as_is = 0, smoothed = 0;
    for (int32_t i = 0; i < job->count && !vea_interrupt_requested(); i++) {
        load(job, VEA_OPERAND_K, VEA_SOURCE_DEQUANTIZED, i, row);
        as_is += distance(row, NULL, channels);
        smoothed += distance(row, mean, channels);
    }
    vea_channel_survey *survey = job->survey;
    const double share = as_is > smoothed ? 1 - smoothed / as_is : 0;
    if (share < survey->k_mean_share)
        return;
    survey->k_mean_share = share;
    survey->k_mean = 0;
    for (int32_t channel = 0; channel < channels; channel++) {
        if (fabs(mean[channel]) > fabs(survey->k_mean)) {
            survey->k_mean = mean[channel];
            survey->k_channel = channel;
        }
    }
}

/* Distances are from the median of three keys, since one outlier would drag a mean along. */
static void survey_k_outlier(const shared_job *job, double *scratch) {
    const int32_t channels = job->head->sizes.head_dim;
    double *centre = scratch, *row = centre + channels, *last = row + channels;
    load(job, VEA_OPERAND_K, VEA_SOURCE_TRUE, 0, centre);
    load(job, VEA_OPERAND_K, VEA_SOURCE_TRUE, job->count / 2, row);
    load(job, VEA_OPERAND_K, VEA_SOURCE_TRUE, job->count - 1, last);
    for (int32_t i = 0; i < channels; i++)
        centre[i] = fmax(fmin(centre[i], row[i]), fmin(fmax(centre[i], row[i]), last[i]));
    int32_t furthest = 0;
    for (int32_t i = 0; i < job->count; i++) {
        load(job, VEA_OPERAND_K, VEA_SOURCE_TRUE, i, row);
        job->distances[i] = distance(row, centre, channels);
        furthest = job->distances[i] > job->distances[furthest] ? i : furthest;
    }
    vea_sort(job->distances, job->count);
    const double ratio = job->distances[job->count - 1] / job->distances[job->count / 2];
    if (ratio > job->survey->k_ratio) {
        job->survey->k_ratio = ratio;
        job->survey->k_outlier = job->sequence.first_key + job->keys[furthest];
    }
}

static void rate_v_channel(const shared_job *job, int32_t index, const v_channel *channel) {
    /* Without the floats, a channel of zeros is taken to have been zero. */
    if (channel->largest_code == 0 && !vea_head_has_problem(job->head))
        return;
    const error_share whole = {channel->small.error + channel->large.error,
                               channel->small.magnitude + channel->large.magnitude, job->count};
    const double clipped = channel->clipped_error / whole.magnitude;
    if (clipped > job->v_error_limit)
        vea_hazard_add(&job->survey->v_clipped, index, clipped);
    const int32_t rare = vea_given(&job->head->inputs.v_mean) ? RARE_IF_SMOOTHED : RARE;
    const error_share rest = channel->large.count * rare > job->count ? whole : channel->small;
    const double error = rest.magnitude > 0 ? rest.error / rest.magnitude : 0;
    vea_channel_survey *survey = job->survey;
    if (error > job->v_error_limit && vea_hazard_add(&survey->v_error, index, error)) {
        survey->v_outlier = job->sequence.first_key + (int32_t)channel->largest_at;
        survey->v_ratio = channel->largest / (rest.magnitude / rest.count);
        survey->v_flushed = channel->flushed / job->count;
    }
}

static void add_v_row(const shared_job *job, int32_t key, const double *truths, const double *codes,
                      v_channel *channels) {
    const vea_inputs *inputs = &job->head->inputs;
    const double limit =
        largest_unclipped * vea_head_row_scale(job->head, &job->sequence, VEA_OPERAND_V, key);
    for (int32_t i = 0; i < job->head->sizes.v_dim; i++) {
        v_channel *channel = &channels[i];
        const double scale = vea_channel_value(&inputs->v_scale, &job->sequence, i);
        const double centred = truths[i] - vea_channel_value(&inputs->v_mean, &job->sequence, i);
        const double error = fabs(codes[i] * scale - centred);
        error_share *share =
            fabs(truths[i]) * OUTLIER_SPAN > channel->largest ? &channel->large : &channel->small;
        *(fabs(centred) > limit * fabs(scale) ? &channel->clipped_error : &share->error) += error;
        share->magnitude += fabs(truths[i]);
        share->count++;
        channel->flushed += codes[i] == 0 && centred != 0;
        channel->largest_code =
            fabs(codes[i]) > channel->largest_code ? fabs(codes[i]) : channel->largest_code;
    }
}

static void survey_v(const shared_job *job, double *scratch) {
    const int32_t count = job->head->sizes.v_dim;
    double *truths = scratch, *codes = truths + count;
    v_channel *channels = (v_channel *)(codes + count);
    for (int32_t i = 0; i < count; i++)
        channels[i] = (v_channel){0};
    for (int32_t live = 0; live < job->count; live++) {
        load(job, VEA_OPERAND_V, VEA_SOURCE_PLAUSIBLE, live, truths);
        for (int32_t i = 0; i < count; i++) {
            if (fabs(truths[i]) > channels[i].largest) {
                channels[i].largest = fabs(truths[i]);
                channels[i].largest_at = job->keys[live];
            }
        }
    }
    for (int32_t live = 0; live < job->count && !vea_interrupt_requested(); live++) {
        load(job, VEA_OPERAND_V, VEA_SOURCE_PLAUSIBLE, live, truths);
        load(job, VEA_OPERAND_V, VEA_SOURCE_CODES, live, codes);
        add_v_row(job, job->keys[live], truths, codes, channels);
    }
    for (int32_t i = 0; i < count; i++)
        rate_v_channel(job, i, &channels[i]);
}

static void run_task(const void *context, int64_t index, void *scratch) {
    (index == 0 ? survey_v : index == 1 ? survey_k_mean : survey_k_outlier)(context, scratch);
}

static vea_status survey_sequences(shared_job *job) {
    const vea_head *head = job->head;
    const size_t bytes =
        (head->sizes.head_dim + head->sizes.v_dim) * (3 * sizeof(double) + sizeof(v_channel));
    for (int32_t index = 0; index < head->sizes.sequences; index++) {
        const vea_sequence sequence = job->sequence = vea_sequence_at(&head->mask, index);
        if (sequence.first_row >= head->rows.to || sequence.first_row + sequence.rows <= head->rows.from)
            continue;
        job->count = 0;
        for (int32_t key = 0; key < sequence.keys; key++) {
            if (vea_key_is_live(head, &sequence, key))
                job->keys[job->count++] = key;
        }
        /* Of two keys, neither lies further out. */
        VEA_TRY(vea_run_tasks(run_task, job, job->count == 0 ? 0 : job->count < 3 ? 2 : 3, bytes));
    }
    return VEA_OK;
}

static vea_status survey_head(const vea_head *head, void *context) {
    VEA_TRY(vea_head_check_quantized(head));
    vea_tensor room;
    VEA_TRY(vea_tensor_new(VEA_F64, vea_host, 2, (int64_t[]){2, head->sizes.kv_len}, &room));
    shared_job *job = context;
    job->head = head;
    job->distances = room.data;
    job->keys = (int32_t *)(job->distances + head->sizes.kv_len);
    const vea_status status = survey_sequences(job);
    vea_tensor_release(&room);
    return status;
}

vea_status vea_survey_channels(const vea_subject *subject, double v_error_limit, vea_channel_survey *survey) {
    *survey = (vea_channel_survey){0};
    return vea_with_head(subject, survey_head,
                         &(shared_job){.v_error_limit = v_error_limit, .survey = survey});
}
