/* Q's mean and the balance of Q against K. Any values would keep the logits, so a sample of rows will do.
 *
 * The sample is all rows from the first live one to the last if they are at most 128, and else the middles
 * of 128 equal stretches. A channel's balance is the fourth root of K's power over Q's, within 2^16 either
 * way. A power is the sample's mean square about the mean that is removed, over all query heads of a KV
 * head, plus 2^-16 of the strongest channel's. */
#include <string.h>

#include "quantize/cpu_pass.h"

enum { SAMPLES = 128 };

static const float least_share = 0x1p-16F; /* of the strongest channel's power, added to each */
static const float most_balance = 0x1p16F;

/* Sums a sample of a head's rows, or of their squares, less `mean`. Gives their count. */
static int32_t sum_sample(const vea_piece *head, const float *mean, bool squares, float *sums) {
    const vea_span span = vea_counted_span(head);
    const int64_t rows = span.to - span.from;
    int32_t count = 0;
    channel_row values, strands[STRANDS] = {{0}};
    for (int32_t sample = 0; sample < SAMPLES && sample < rows; sample++) {
        const int32_t row =
            span.from + (rows <= SAMPLES ? sample : (int32_t)((2 * sample + 1) * rows / (2 * SAMPLES)));
        if (!vea_counts(head, row))
            continue;
        vea_load_row(head, row, mean, values);
        float *strand = strands[sample % STRANDS];
        for (int32_t channel = 0; channel < head->channels; channel++)
            strand[channel] = fmaf(values[channel], squares ? values[channel] : 1, strand[channel]);
        count++;
    }
    memset(sums, 0, sizeof(channel_row));
    for (int32_t strand = 0; strand < STRANDS; strand++)
        for (int32_t channel = 0; channel < head->channels; channel++)
            sums[channel] += strands[strand][channel];
    return count;
}

/* Adds the mean square of each channel to `power`, about the sample's mean if `mean` is there to take that.
 */
static void add_power(const vea_piece *head, float *mean, float *power) {
    channel_row sums;
    const int32_t count = sum_sample(head, NULL, false, sums);
    for (int32_t channel = 0; mean && channel < head->channels; channel++)
        mean[channel] = count > 0 && isfinite(sums[channel]) ? sums[channel] / (float)count : 0;
    sum_sample(head, mean, true, sums);
    for (int32_t channel = 0; count > 0 && channel < head->channels; channel++)
        power[channel] += sums[channel] / (float)count;
}

/* 0 if some channel's is not finite. */
static float strongest(const float *power, int32_t channels) {
    const float top = vea_f32_from_bits(largest_in_row(0, power, channels));
    return isfinite(top) ? top : 0;
}

void vea_profile_head(const vea_piece *k) {
    const vea_cpu_quantizer *quantizer = k->quantizer;
    const int32_t group = quantizer->mask.heads / quantizer->mask.kv_heads;
    channel_row q_power = {0}, k_power = {0}, k_mean;
    for (int32_t member = 0; member < group; member++) {
        const vea_piece q =
            vea_whole_head(quantizer, VEA_PART_Q, k->sequence.index, k->head * group + member);
        add_power(&q, vea_channels_of(k, VEA_PART_Q_MEAN, k->kv_index * group + member), q_power);
    }
    float *balance = vea_channels_of(k, VEA_PART_BALANCE, k->kv_index);
    if (!balance)
        return;
    add_power(k, quantizer->plan->options.smooth_k ? k_mean : NULL, k_power);
    const float q_top = strongest(q_power, k->channels), k_top = strongest(k_power, k->channels);
    for (int32_t channel = 0; channel < k->channels; channel++) {
        const float ratio = fmaf(k_top, least_share, k_power[channel]) /
                            (fmaf(q_top, least_share, q_power[channel]) / (float)group);
        balance[channel] =
            q_top > 0 && k_top > 0 ? fminf(fmaxf(sqrtf(sqrtf(ratio)), 1 / most_balance), most_balance) : 1;
    }
}
