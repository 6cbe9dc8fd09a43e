/* How far two healthy runs may lie apart.
 *
 * What the subjects' Q and K do differently is known, and is computed. All other roundings are taken as
 * independent noise on each logit, and on each term of the sum. */
#include "analysis/history.h"
#include "fail.h"
#include "tensor/argument.h"

static const double deviations = 6;
static const double e4m3_subnormal_error = 0x1p-10;
static const double fp32_error = 0x1p-20; /* a few roundings */

typedef struct shared_job {
    const vea_subject *second;
    const vea_head *a, *b;
    vea_agreement *agreement;
    double q_floor, k_floor; /* the variances that qk_floor gives their elements */
} shared_job;

typedef struct block_state {
    const shared_job *job;
    vea_iterator a, b;
    /* Its scores are first the deviations of the logits. Its `out` sums the variances of a's terms, and its
     * `total` those of a's weights. */
    vea_iterator noise;
    double top_tolerances[VEA_ITERATOR_ROWS];
} block_state;

static bool has_qk_noise(const vea_agreement *agreement) {
    return agreement->qk_noise > 0 || agreement->qk_floor > 0;
}

/* For a logit or an lse, to which each side adds its own offset. */
static double nats_apart(const block_state *block, int32_t row, double a, double b) {
    if (a == -INFINITY)
        return 0;
    const double a_offset = vea_iterator_offset(&block->a, row),
                 b_offset = vea_iterator_offset(&block->b, row);
    const double inside =
        fabs(VEA_ITERATOR_ROW(&block->a, offset, row)) + fabs(VEA_ITERATOR_ROW(&block->b, offset, row));
    return fabs(a + a_offset - b - b_offset) + fp32_error * (fabs(a) + fabs(b) + inside);
}

static void square(const double *values, int64_t count, double *squares) {
    for (int64_t i = 0; i < count; i++)
        squares[i] = values[i] * values[i];
}

static double variance(double value, double noise) {
    return value * value * noise * noise;
}

/* The iterator holds the squares of Q, so one product sums the variances of q.k's terms. The part that Q's
 * floor adds waits in `biases`, which this iterator does not use. */
static void find_logit_noise(block_state *block) {
    const shared_job *job = block->job;
    vea_iterator *noise = &block->noise;
    const int32_t channels = job->a->sizes.head_dim;
    vea_iterator_load_keys(noise);
    for (int32_t key = 0; key < noise->keys; key++) {
        double *k = noise->tile + key * noise->tile_stride, length = 0;
        for (int32_t channel = 0; channel < channels; channel++) {
            length += k[channel] * k[channel] + job->k_floor;
            k[channel] = 2 * variance(k[channel], job->agreement->qk_noise) + job->k_floor;
        }
        for (int32_t row = 0; row < noise->rows; row++)
            VEA_ITERATOR_ROW(noise, biases[key], row) = length * job->q_floor;
    }
    vea_iterator_multiply(noise);
    for (int32_t key = 0; key < noise->keys; key++) {
        for (int32_t row = 0; row < noise->rows; row++) {
            double *score = &VEA_ITERATOR_ROW(noise, scores[key], row);
            *score = sqrt(*score + VEA_ITERATOR_ROW(noise, biases[key], row)) * job->a->mask.scale;
        }
    }
}

static double logit_noise(const block_state *block, int32_t row, int32_t key) {
    return has_qk_noise(block->job->agreement) ? VEA_ITERATOR_ROW(&block->noise, scores[key], row) : 0;
}

static void record_logits(block_state *block, int32_t step) {
    const vea_agreement *agreement = block->job->agreement;
    const vea_range steps = agreement->tolerances.steps;
    const vea_iterator *a = &block->a;
    for (int32_t row = 0; step < steps.to && row < a->rows; row++) {
        const int64_t first = (a->first_row + row - a->head->rows.from) * agreement->logits.stride[0] +
                              (int64_t)(step - steps.from) * a->tile_keys;
        for (int32_t key = 0; key < a->keys; key++) {
            const double logit = VEA_ITERATOR_ROW(a, scores[key], row);
            if (logit == -INFINITY)
                continue;
            const double tolerance =
                nats_apart(block, row, logit, VEA_ITERATOR_ROW(&block->b, scores[key], row)) +
                deviations * logit_noise(block, row, key);
            block->top_tolerances[row] = fmax(block->top_tolerances[row], tolerance);
            if (agreement->with_logits && step >= steps.from) {
                ((double *)agreement->logits.data)[first + key] = logit + vea_iterator_offset(a, row);
                ((double *)agreement->logit_tolerances.data)[first + key] = tolerance;
                ((double *)agreement->firm.data)[first + key] =
                    a->subtiles[row / VEA_SUBTILE_ROWS].is_full ||
                    VEA_ITERATOR_ROW(a, biases[key], row) > VEA_FAINT_BIAS;
            }
        }
    }
}

static void attend(vea_iterator *iterator, const double *values) {
    vea_iterator_weigh(iterator);
    vea_iterator_add_weights(iterator);
    vea_iterator_add_values(iterator, values);
}

static void add_variances(block_state *block) {
    const double pv_noise = block->job->agreement->pv_noise;
    const vea_iterator *a = &block->a;
    vea_iterator *noise = &block->noise;
    for (int32_t row = 0; row < a->rows; row++) {
        square(&VEA_ITERATOR_ROW(a, rescale, row), 1, &VEA_ITERATOR_ROW(noise, rescale, row));
        for (int32_t key = 0; key < a->keys; key++) {
            /* A logit that is off by three deviations changes its weight by more than three times one. */
            const double nats = logit_noise(block, row, key),
                         share = nats > 0 ? expm1(fmin(3 * nats, 30)) / 3 : 0;
            const double weight = VEA_ITERATOR_ROW(a, scores[key], row);
            VEA_ITERATOR_ROW(noise, scores[key], row) =
                weight * weight * (pv_noise * pv_noise + share * share);
        }
    }
    square(a->tile, a->keys * a->tile_stride, noise->tile);
    vea_iterator_add_weights(noise);
    vea_iterator_add_values(noise, noise->tile);
}

static void advance(void *state, int32_t step) {
    block_state *block = state;
    vea_iterator *a = &block->a, *b = &block->b;
    if (!vea_iterator_enter_tile(a, step) || !vea_iterator_enter_tile(b, step) ||
        !vea_iterator_enter_tile(&block->noise, step))
        return;
    vea_iterator_score(a);
    vea_iterator_score(b);
    if (has_qk_noise(block->job->agreement))
        find_logit_noise(block);
    record_logits(block, step);
    vea_iterator_load_values(a, VEA_SOURCE_TRUE);
    attend(a, a->tile);
    attend(b, a->tile);
    add_variances(block);
}

/* The share of a row that its sink leaves, at the end. */
static double share_of_keys(const vea_iterator *iterator, int32_t row, bool is_last) {
    double share = 1;
    if (is_last)
        vea_lse_with_sink(&iterator->head->mask, 0,
                          vea_iterator_lse(iterator, row) + vea_iterator_offset(iterator, row), &share);
    return share;
}

/* `lse_noise` is what noise in the logits may do to the denominator. */
static void record_row(const block_state *block, int32_t row, bool is_last, double lse_noise,
                       double *tolerance) {
    const vea_inputs *a = &block->a.head->inputs, *b = &block->b.head->inputs;
    const vea_sequence *sequence = &block->a.mask.sequence;
    const int32_t channels = block->a.head->sizes.v_dim;
    const double pv_noise = block->job->agreement->pv_noise, pv_error = block->job->agreement->pv_error;
    const double share = share_of_keys(&block->a, row, is_last),
                 other_share = share_of_keys(&block->b, row, is_last);
    double mean_square = 0;
    for (int32_t channel = 0; channel < channels; channel++) {
        const double spread = share * sqrt(VEA_ITERATOR_ROW(&block->noise, out[channel], row)) /
                              VEA_ITERATOR_ROW(&block->a, total, row);
        const double out = share * vea_iterator_out(&block->a, row, channel);
        const double other = other_share * vea_iterator_out(&block->b, row, channel);
        const double means = fabs(vea_channel_value(&a->v_mean, sequence, channel)) +
                             fabs(vea_channel_value(&b->v_mean, sequence, channel));
        tolerance[channel] = fabs(out - other) + deviations * spread + (1 - share) * lse_noise * fabs(out) +
                             2 * pv_error * (fmax(fabs(out), fabs(other)) + share * means);
        mean_square += (spread * spread / (pv_noise * pv_noise) + out * out) / channels;
    }
    /* Values near zero have an absolute error. It is excused only while small beside the rest of the row. */
    const bool knows_steps = !vea_given(&a->v_tile_scale) && !vea_given(&b->v_tile_scale) &&
                             vea_given(&a->v_scale) && vea_given(&b->v_scale) &&
                             !has_qk_noise(block->job->agreement);
    for (int32_t channel = 0; channel < channels; channel++) {
        const double scales = vea_channel_value(&a->v_scale, sequence, channel) +
                              vea_channel_value(&b->v_scale, sequence, channel);
        tolerance[channel] +=
            fmin(knows_steps ? e4m3_subnormal_error * scales : INFINITY, pv_error * sqrt(mean_square));
    }
}

static void record(void *state, int64_t first, bool is_last) {
    const block_state *block = state;
    const vea_agreement *agreement = block->job->agreement;
    const vea_history *history = &agreement->tolerances;
    for (int32_t row = 0; row < block->a.rows; row++) {
        double *lse = (double *)history->lse.data + first + row;
        if (VEA_ITERATOR_ROW(&block->a, seen, row) == 0) {
            const float *sinks = block->a.head->mask.sinks;
            *lse = is_last && sinks && isfinite(*sinks) ? fp32_error * fabs((double)*sinks) : 0;
            continue;
        }
        const double lse_noise = !has_qk_noise(agreement)
                                     ? 0
                                     : deviations * sqrt(VEA_ITERATOR_ROW(&block->noise, total, row)) /
                                           VEA_ITERATOR_ROW(&block->a, total, row);
        record_row(block, row, is_last, lse_noise,
                   (double *)history->out.data + (first + row) * history->out.stride[1]);
        /* A denominator may sum P as rounded. */
        *lse = nats_apart(block, row, vea_iterator_lse(&block->a, row), vea_iterator_lse(&block->b, row)) +
               2 * agreement->pv_error + lse_noise;
        ((double *)agreement->top_tolerances.data)[first + row] = block->top_tolerances[row];
    }
}

static void run_block(const void *context, int64_t task, void *scratch) {
    const shared_job *job = context;
    const vea_history *history = &job->agreement->tolerances;
    const int32_t keys = history->step_keys;
    const size_t bytes = vea_iterator_bytes(job->a, keys);
    block_state block = {.job = job};
    if (!vea_iterator_start(&block.a, job->a, job->a->rows, task, keys, scratch))
        return;
    vea_iterator_start(&block.b, job->b, job->a->rows, task, keys, (char *)scratch + bytes);
    vea_iterator_start(&block.noise, job->a, job->a->rows, task, keys, (char *)scratch + 2 * bytes);
    vea_iterator_load_queries(&block.a, VEA_SOURCE_DEQUANTIZED, VEA_SOURCE_DEQUANTIZED);
    vea_iterator_load_queries(&block.b, VEA_SOURCE_DEQUANTIZED, VEA_SOURCE_DEQUANTIZED);
    vea_iterator_load_queries(&block.noise, VEA_SOURCE_TRUE, VEA_SOURCE_TRUE);
    for (int32_t i = 0; i < block.noise.subtile_count; i++) {
        double *q = (double *)block.noise.subtiles[i].q;
        square(q, (int64_t)job->a->sizes.head_dim * VEA_SUBTILE_ROWS, q);
    }
    vea_history_iterator(history, &block.a, (vea_history_steps){advance, record}, &block);
}

/* The variance that qk_floor gives each element of Q or K. `row` has room for one. */
static double floor_of(const shared_job *job, vea_operand operand, double *row) {
    const vea_head *head = job->a;
    double largest = 0;
    for (int32_t index = 0; index < head->sizes.sequences; index++) {
        const vea_sequence sequence = vea_sequence_at(&head->mask, index);
        for (int32_t i = 0; i < (operand == VEA_OPERAND_Q ? sequence.rows : sequence.keys); i++) {
            vea_head_load(head, &sequence, operand, VEA_SOURCE_TRUE, i, row);
            for (int32_t channel = 0; channel < head->sizes.head_dim; channel++)
                largest = fmax(largest, fabs(row[channel]));
        }
    }
    return variance(largest, job->agreement->qk_floor);
}

static vea_status find_floors(shared_job *job) {
    vea_tensor row;
    VEA_TRY(vea_tensor_new(VEA_F64, vea_host, 1, (int64_t[]){job->a->sizes.head_dim}, &row));
    job->q_floor = floor_of(job, VEA_OPERAND_Q, row.data);
    job->k_floor = floor_of(job, VEA_OPERAND_K, row.data);
    vea_tensor_release(&row);
    return VEA_OK;
}

static vea_status make_results(vea_agreement *agreement, const vea_head *head) {
    vea_history *history = &agreement->tolerances;
    VEA_TRY(vea_history_make(history, head, 0));
    VEA_TRY(vea_history_per_row(history, 0, &agreement->top_tolerances));
    if (!agreement->with_logits)
        return VEA_OK;
    const int64_t shape[] = {history->lse.shape[1], (history->lse.shape[0] - 1) * history->step_keys};
    VEA_TRY(vea_tensor_new(VEA_F64, history->lse.device, 2, shape, &agreement->logit_tolerances));
    VEA_TRY(vea_tensor_new(VEA_F64, history->lse.device, 2, shape, &agreement->logits));
    VEA_TRY(vea_tensor_new(VEA_F64, history->lse.device, 2, shape, &agreement->firm));
    for (int64_t i = 0; i < shape[0] * shape[1]; i++) {
        ((double *)agreement->logits.data)[i] = -INFINITY;
        ((double *)agreement->firm.data)[i] = 1;
    }
    return VEA_OK;
}

static bool have_one_band(const vea_head *a, const vea_head *b) {
    if (memcmp(&a->sizes, &b->sizes, sizeof a->sizes) != 0 || a->pattern.causal != b->pattern.causal)
        return false;
    for (int32_t index = 0; index < a->sizes.sequences; index++) {
        const vea_sequence mine = vea_sequence_at(&a->mask, index), theirs = vea_sequence_at(&b->mask, index);
        if (memcmp(&mine, &theirs, sizeof mine) != 0)
            return false;
    }
    return true;
}

static vea_status with_both(const vea_head *second, void *context) {
    shared_job *job = context;
    const vea_head *a = job->a;
    if (!have_one_band(a, second))
        return vea_fail(VEA_INVALID, "the two subjects have different sizes, key counts or masks");
    /* Both go through the same tiles, so another mask or bias is not allowed for. */
    vea_head b = *second;
    b.mask = a->mask;
    b.mask.scale = second->mask.scale;
    b.tiles = a->tiles;
    job->b = &b;
    if (job->agreement->qk_floor > 0)
        VEA_TRY(find_floors(job));
    VEA_TRY(make_results(job->agreement, a));
    const vea_status status = vea_run_tasks(run_block, job, vea_iterator_blocks(a, a->rows),
                                            3 * vea_iterator_bytes(a, job->agreement->tolerances.step_keys));
    job->b = NULL;
    return status;
}

static vea_status with_first(const vea_head *a, void *context) {
    shared_job *job = context;
    job->a = a;
    return vea_with_head(job->second, with_both, job);
}

vea_status vea_agreement_tolerances(const vea_subject *a, const vea_subject *b, vea_agreement *agreement) {
    VEA_CHECK_GIVEN(agreement);
    vea_tensor *made[] = {&agreement->tolerances.out,   &agreement->tolerances.lse,
                          &agreement->top_tolerances,   &agreement->logits,
                          &agreement->logit_tolerances, &agreement->firm};
    for (size_t i = 0; i < sizeof made / sizeof made[0]; i++)
        *made[i] = (vea_tensor){0};
    if (!(agreement->pv_noise > 0 && agreement->pv_error >= 0 && agreement->qk_noise >= 0 &&
          agreement->qk_floor >= 0))
        return vea_fail(VEA_INVALID, "pv_noise must be positive, and no other noise may be negative");
    const vea_status status =
        vea_with_head(a, with_first, &(shared_job){.second = b, .agreement = agreement});
    for (size_t i = 0; status != VEA_OK && i < sizeof made / sizeof made[0]; i++)
        vea_tensor_release(made[i]);
    return status;
}
