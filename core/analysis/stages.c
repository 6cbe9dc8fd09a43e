/* FP64 attention with some of a kernel's roundings switched on.
 *
 * The recipe engine could do this from dequantized copies of Q, K and V, whereas this file reads the codes a
 * tile at a time. On one EPYC thread, a head's four stages took that way 1.35 times as long at 256 x 256,
 * 1.1 to 1.3 times at 64 and 1 queries x 32,768 keys, and 0.8 times at 2,048 x 2,048. */
#include "analysis/history.h"
#include "analysis/rounding.h"
#include "fail.h"

typedef struct shared_job {
    const vea_head *head;
    uint32_t stages;
    const vea_p_rounding *rounding;
    vea_history *history;
    vea_tensor *m;
} shared_job;

typedef struct block_state {
    const shared_job *job;
    vea_iterator iterator;
} block_state;

static vea_source source_of(const shared_job *job, vea_error_stage stage) {
    return job->stages & stage ? VEA_SOURCE_DEQUANTIZED : VEA_SOURCE_TRUE;
}

/* The kernel weighs V less its mean, so that is what P's rounding acts on. */
static void load_values(const shared_job *job, vea_iterator *iterator) {
    const vea_inputs *inputs = &iterator->head->inputs;
    const vea_sequence *sequence = &iterator->mask.sequence;
    const bool rounds_here = job->stages & VEA_STAGE_V && job->stages & VEA_STAGE_ANY_EXPONENT;
    vea_iterator_load_values(iterator, rounds_here ? VEA_SOURCE_TRUE : source_of(job, VEA_STAGE_V));
    for (int32_t key = 0; (rounds_here || vea_given(&inputs->v_mean)) && key < iterator->keys; key++) {
        double *values = iterator->tile + key * iterator->tile_stride;
        for (int32_t channel = 0; channel < iterator->head->sizes.v_dim; channel++) {
            const double centred = values[channel] - vea_channel_value(&inputs->v_mean, sequence, channel);
            const double scale = rounds_here ? vea_channel_value(&inputs->v_scale, sequence, channel) : 0;
            values[channel] = scale != 0 ? vea_round_fraction(centred / scale) * scale : centred;
        }
    }
}

static void advance(void *state, int32_t tile) {
    const shared_job *job = ((block_state *)state)->job;
    vea_iterator *iterator = &((block_state *)state)->iterator;
    if (!vea_iterator_enter_tile(iterator, tile))
        return;
    const bool rounds = job->stages & VEA_STAGE_P, sums_rounded = rounds && job->rounding->in_denominator;
    vea_iterator_score(iterator);
    vea_iterator_weigh(iterator);
    if (!sums_rounded)
        vea_iterator_add_weights(iterator);
    if (rounds)
        vea_round_weights(iterator, job->rounding, job->stages & VEA_STAGE_ANY_EXPONENT);
    if (sums_rounded)
        vea_iterator_add_weights(iterator);
    load_values(job, iterator);
    vea_iterator_add_values(iterator, iterator->tile);
}

static void record(void *state, int64_t first, bool is_last) {
    const shared_job *job = ((block_state *)state)->job;
    const vea_iterator *iterator = &((block_state *)state)->iterator;
    const vea_tensor *v_mean = &job->head->inputs.v_mean;
    const int32_t channels = job->head->sizes.v_dim;
    for (int32_t row = 0; row < iterator->rows; row++) {
        const double offset = vea_iterator_offset(iterator, row),
                     lse = vea_iterator_lse(iterator, row) + offset;
        double share = 1, *out = (double *)job->history->out.data + (first + row) * channels;
        ((double *)job->history->lse.data)[first + row] =
            is_last ? vea_lse_with_sink(&job->head->mask, 0, lse, &share) : lse;
        if (VEA_ITERATOR_ROW(iterator, seen, row) == 0)
            continue;
        for (int32_t channel = 0; channel < channels; channel++)
            out[channel] = share * (vea_iterator_out(iterator, row, channel) +
                                    vea_channel_value(v_mean, &iterator->mask.sequence, channel));
        const double reference = vea_p_reference(&iterator->subtiles[row / VEA_SUBTILE_ROWS],
                                                 row % VEA_SUBTILE_ROWS, job->rounding);
        if (job->m)
            ((double *)job->m->data)[first + row] = (reference + offset) * M_LOG2E - job->rounding->offset;
    }
}

static void run_block(const void *context, int64_t task, void *scratch) {
    const shared_job *job = context;
    block_state block = {.job = job};
    if (!vea_iterator_start(&block.iterator, job->head, job->head->rows, task, job->history->step_keys,
                            scratch))
        return;
    vea_iterator_load_queries(&block.iterator, source_of(job, VEA_STAGE_Q), source_of(job, VEA_STAGE_K));
    vea_history_iterator(job->history, &block.iterator, (vea_history_steps){advance, record}, &block);
}

static vea_status attend(const vea_head *head, void *context) {
    shared_job *job = context;
    job->head = head;
    VEA_TRY(vea_history_make(job->history, head, -INFINITY));
    if (job->m)
        VEA_TRY(vea_history_per_row(job->history, -INFINITY, job->m));
    return vea_run_tasks(run_block, job, vea_iterator_blocks(head, head->rows),
                         vea_iterator_bytes(head, job->history->step_keys));
}

vea_status vea_attend_with_stages(const vea_subject *subject, uint32_t stages, const vea_p_rounding *rounding,
                                  vea_history *history, vea_tensor *m) {
    shared_job job = {.stages = stages, .rounding = rounding, .history = history, .m = m};
    history->out = history->lse = (vea_tensor){0};
    if (m)
        *m = (vea_tensor){0};
    const vea_status status = vea_with_head(subject, attend, &job);
    if (status != VEA_OK) {
        vea_history_release(history);
        if (m)
            vea_tensor_release(m);
    }
    return status;
}
