/* The guard's first look at a problem: a few sampled rows of each KV head and its queries (docs/guard.md). */
#include <math.h>

#include "cpu/rows.h"
#include "cpu/tasks.h"
#include "model/hopper_rules.h"
#include "quantize_job.h"
#include "tensor/convert.h"
#include "tensor/scalar.h"

typedef struct screen_job {
    const vea_launch *launch;
    const vea_screen_job *limits;
    const vea_operands *floats;
    const vea_window *work;
} screen_job;

typedef struct screened_head {
    vea_sequence sequence;
    int32_t kv_head;
    const uint8_t *live;
    int32_t live_count;
    vea_span live_span;
} screened_head;

static void load_row(const vea_tensor *tensor, int32_t batch, int32_t head, int32_t row, float *values) {
    vea_load_f32(tensor->dtype, vea_row_at(tensor, VEA_BHND, batch, head, row), tensor->stride[3],
                 tensor->shape[3], values);
}

typedef struct channel_sizes {
    float largest, smallest; /* of those that are not 0 */
} channel_sizes;

static void add_size(channel_sizes *sizes, float size) {
    sizes->largest = fmaxf(sizes->largest, size);
    sizes->smallest = size > 0 ? fminf(sizes->smallest, size) : sizes->smallest;
}

static float spread_of(channel_sizes sizes) {
    return sizes.largest > 0 ? sizes.largest / sizes.smallest : 1;
}

static bool are_alike(channel_sizes sizes) {
    return sizes.largest > 0 && spread_of(sizes) <= VEA_ALIKE_RATIO;
}

/* A channel's size is half of its range if it will be centred. Otherwise it is the largest magnitude or, with
 * `sums`, the sum of them. */
static channel_sizes sample_channels(const screened_head *head, const vea_tensor *tensor, bool centred,
                                     bool sums, float *each) {
    float row[VEA_MAX_CHANNELS], low[VEA_MAX_CHANNELS], high[VEA_MAX_CHANNELS];
    const int64_t channels = tensor->shape[3];
    for (int64_t channel = 0; channel < channels; channel++)
        low[channel] = INFINITY, high[channel] = -INFINITY, each[channel] = 0;
    for (int32_t sample = 0; sample < VEA_MEAN_SAMPLES && head->live_count > 0; sample++) {
        const int32_t key = vea_sampled_key(head->live_span, sample);
        if (!head->live[key])
            continue;
        load_row(tensor, head->sequence.batch, head->kv_head, head->sequence.first_key + key, row);
        for (int64_t channel = 0; channel < channels; channel++) {
            low[channel] = fminf(low[channel], row[channel]);
            high[channel] = fmaxf(high[channel], row[channel]);
            each[channel] += fabsf(row[channel]);
        }
    }
    channel_sizes sizes = {0, INFINITY};
    for (int64_t channel = 0; channel < channels; channel++) {
        const float plain = sums ? each[channel] : fmaxf(high[channel], -low[channel]);
        each[channel] = fmaxf(centred ? 0.5F * high[channel] - 0.5F * low[channel] : plain, 0);
        add_size(&sizes, each[channel]);
    }
    return sizes;
}

static channel_sizes sample_queries(const screened_head *head, const vea_tensor *q, int32_t group) {
    const vea_sequence *sequence = &head->sequence;
    float row[VEA_MAX_CHANNELS], largest[VEA_MAX_CHANNELS] = {0};
    for (int32_t sample = 0; sample < VEA_MEAN_SAMPLES && sequence->rows > 0; sample++) {
        load_row(q, sequence->batch, head->kv_head * group + sample % group,
                 sequence->first_row + vea_sampled_key((vea_span){0, sequence->rows}, sample), row);
        for (int64_t channel = 0; channel < q->shape[3]; channel++)
            largest[channel] = fmaxf(largest[channel], fabsf(row[channel]));
    }
    channel_sizes sizes = {0, INFINITY};
    for (int64_t channel = 0; channel < q->shape[3]; channel++)
        add_size(&sizes, largest[channel]);
    return sizes;
}

/* If one pair of keys in n has the same value, there are about n values. Gives 0 for few. */
static int32_t count_values(const screened_head *head, const vea_tensor *v) {
    if (head->live_count <= VEA_HOPPER_TILE_KEYS || v->shape[3] < VEA_FEW_CHANNELS)
        return head->live_count;
    float row[VEA_MAX_CHANNELS];
    uint32_t values[VEA_MEAN_SAMPLES];
    int32_t count = 0, distinct = 0, pairs = 0;
    for (int32_t sample = 0; sample < VEA_MEAN_SAMPLES; sample++) {
        const int32_t key = vea_sampled_key(head->live_span, sample);
        if (!head->live[key])
            continue;
        load_row(v, head->sequence.batch, head->kv_head, head->sequence.first_key + key, row);
        uint32_t mixed = 0;
        for (int32_t probe = 0; probe < VEA_PROBES; probe++)
            mixed = mixed * VEA_VALUE_MIXER + (vea_f32_bits(row[VEA_FIRST_PROBE + probe]) >> VEA_VALUE_SHIFT);
        int32_t twins = 0;
        for (int32_t earlier = 0; earlier < count; earlier++)
            twins += values[earlier] == mixed;
        values[count++] = mixed;
        distinct += twins == 0;
        pairs += twins;
    }
    if (32 * distinct <= VEA_FEW_VALUES * count)
        return 0;
    return pairs ? vea_min(head->live_count, count * (count - 1) / 2 / pairs) : head->live_count;
}

static uint32_t screen(const screen_job *job, const screened_head *head, int32_t group, int32_t values) {
    const vea_screen_job *limits = job->limits;
    if (vea_has_few_numbers(head->sequence.rows, values, job->launch->v_dim))
        return VEA_FEW_NUMBERS;
    float each[VEA_MAX_CHANNELS];
    const channel_sizes of_q = sample_queries(head, &job->floats->q, group),
                        of_k = sample_channels(head, &job->floats->k, limits->smooth_k, false, each);
    const float product = of_q.largest * of_k.largest;
    if (product * (job->launch->log2_scale * VEA_HOPPER_CODES_PER_OCTAVE) > limits->sampled_limit)
        return VEA_SAMPLED_LARGE_LOGITS;
    return isfinite(limits->sampled_limit) && (are_alike(of_q) || are_alike(of_k)) ? VEA_ALIKE_CHANNELS : 0;
}

static void screen_head(const void *context, int64_t index, void *scratch) {
    const screen_job *job = context;
    const vea_mask *mask = &job->launch->mask;
    const vea_window *work = job->work;
    screened_head head = {.sequence = vea_sequence_at(mask, (int32_t)(index / mask->kv_heads)),
                          .kv_head = (int32_t)(index % mask->kv_heads),
                          .live = scratch};
    const int32_t group = mask->heads / mask->kv_heads, first_head = head.kv_head * group;
    if (head.sequence.batch < work->batch_from || head.sequence.batch >= work->batch_from + work->batches ||
        first_head + group <= work->head_from || first_head >= work->head_from + work->heads)
        return;
    vea_find_live_keys(mask, &head.sequence, head.kv_head, (vea_span){0, head.sequence.keys}, scratch);
    for (int32_t key = 0; key < head.sequence.keys; key++) {
        if (head.live[key])
            head.live_span = (vea_span){head.live_count++ ? head.live_span.from : key, key + 1};
    }
    const channel_sizes of_v = sample_channels(&head, &job->floats->v, job->limits->smooth_v, true,
                                               job->launch->guard.v_sizes + index * job->launch->v_dim);
    const int32_t values = count_values(&head, &job->floats->v);
    const vea_guard_block block = {screen(job, &head, group, values), of_v.largest > 0 ? of_v.smallest : 0,
                                   of_v.largest, values};
    for (int32_t row = 0; row < head.sequence.rows; row += VEA_GUARD_ROWS)
        for (int32_t member = first_head; member < first_head + group; member++)
            job->launch->guard.blocks[vea_guard_index(mask, &head.sequence, member, row)] = block;
}

vea_status vea_model_screen(const vea_launch *launch, const vea_screen_job *limits,
                            const vea_operands *floats, const vea_window *work) {
    return vea_run_tasks(screen_head, &(screen_job){launch, limits, floats, work},
                         (int64_t)launch->mask.sequences * launch->kv_heads, launch->kv_len);
}
