/* The means and ranges of the channels of K and V, and the scales and factors that follow from them.
 *
 * In each chunk of 512 keys, partial sum s adds the live keys j with j mod 16 = s. A chunk adds its 16
 * partial sums, and the total adds the chunks. Every sum goes in order, from 0. With one_pass, a mean adds
 * the live ones of 32 keys. Sample i lies the fraction of i * 0.618... along the way from the first live
 * key to the last, so that no period catches it. */
#include <float.h>
#include <string.h>

#include "quantize/cpu_pass.h"
#include "quantize_job.h"
#include "rotation.h"

static const float rotation_headroom = 0x1p24F; /* more than balancing and rotating can enlarge a value by */

/* These keep a NaN. */
VEA_ALWAYS_INLINE float higher(float a, float b) {
    return ((b > a) | (b != b)) ? b : a;
}

VEA_ALWAYS_INLINE float lower(float a, float b) {
    return ((b < a) | (b != b)) ? b : a;
}

VEA_ALWAYS_INLINE void start_statistics(vea_chunk_statistics *statistics) {
    for (int32_t channel = 0; channel < MAX_CHANNELS; channel++) {
        statistics->sum[channel] = 0;
        statistics->low[channel] = INFINITY;
        statistics->high[channel] = -INFINITY;
    }
}

VEA_ALWAYS_INLINE void vea_survey_chunk_body(const vea_piece *piece) {
    vea_chunk_statistics *restrict chunk =
        &piece->quantizer->chunks[piece->operand == VEA_PART_V][piece->index];
    channel_row row, strands[STRANDS] = {{0}};
    start_statistics(chunk);
    for (int32_t key = piece->from; key < piece->to; key++) {
        if (!vea_counts(piece, key))
            continue;
        vea_load_row(piece, key, NULL, row);
        float *sums = strands[key % STRANDS];
        VEA_EACH_EIGHT(i, piece->channels, {
            const vea_eight_floats x = VEA_LOAD(floats, row + i);
            const vea_eight_floats low = VEA_LOAD(floats, chunk->low + i),
                                   high = VEA_LOAD(floats, chunk->high + i);
            VEA_STORE(sums + i, VEA_LOAD(floats, sums + i) + x);
            VEA_STORE(chunk->low + i, VEA_CHOOSE(x < low, x, low));
            VEA_STORE(chunk->high + i, VEA_CHOOSE((x > high) | (x != x), x, high));
        });
    }
    for (int32_t strand = 0; strand < STRANDS; strand++)
        for (int32_t channel = 0; channel < piece->channels; channel++)
            chunk->sum[channel] += strands[strand][channel];
}

VEA_DEFINE_PASS(vea_survey_chunk)

/* Adds up the head's chunks, and gives the count of their keys. */
static int32_t add_chunks(const vea_piece *head, vea_chunk_statistics *all) {
    const vea_mask *mask = &head->quantizer->mask;
    const int64_t flat_head = (int64_t)head->sequence.batch * mask->kv_heads + head->head;
    const vea_chunk_statistics *chunks = head->quantizer->chunks[head->operand == VEA_PART_V] +
                                         flat_head * vea_piece_count(mask, mask->kv_len, CHUNK_KEYS) +
                                         vea_first_piece(mask, head->sequence.index, head->first, CHUNK_KEYS);
    for (int64_t chunk = 0; chunk < vea_pieces(head->length, CHUNK_KEYS); chunk++) {
        for (int32_t channel = 0; channel < head->channels; channel++) {
            all->sum[channel] += chunks[chunk].sum[channel];
            all->low[channel] = lower(all->low[channel], chunks[chunk].low[channel]);
            all->high[channel] = higher(all->high[channel], chunks[chunk].high[channel]);
        }
    }
    int32_t keys = 0;
    for (int32_t key = 0; key < head->length; key++)
        keys += head->live[key];
    return keys;
}

/* The same for the keys that stand in for a survey. They give no range. */
static int32_t add_samples(const vea_piece *head, vea_chunk_statistics *all) {
    const vea_span span = vea_counted_span(head);
    int32_t keys = 0;
    channel_row row;
    for (int32_t sample = 0; sample < VEA_MEAN_SAMPLES && span.from < span.to; sample++) {
        if (!head->live[vea_sampled_key(span, sample)])
            continue;
        vea_load_row(head, vea_sampled_key(span, sample), NULL, row);
        for (int32_t channel = 0; channel < head->channels; channel++)
            all->sum[channel] += row[channel];
        keys++;
    }
    return keys;
}

/* Sets `mean`, unless `averages` is false, and then the largest |value - mean| of each channel: rounding is
 * monotonic, so the ends of the range give it. */
static void find_reach(const vea_piece *head, bool averages, float *mean, float *reach) {
    vea_chunk_statistics all;
    start_statistics(&all);
    const int32_t keys =
        head->quantizer->plan->options.one_pass ? add_samples(head, &all) : add_chunks(head, &all);
    for (int32_t channel = 0; channel < head->channels; channel++) {
        if (averages && keys > 0)
            mean[channel] = all.sum[channel] / (float)keys;
        reach[channel] =
            higher(higher(0, all.high[channel] - mean[channel]), mean[channel] - all.low[channel]);
    }
}

/* Loads up to `most` of the first live keys, and gives their count. */
static int32_t load_first_keys(const vea_piece *head, const float *mean, int32_t most, channel_row *rows) {
    int32_t count = 0;
    for (int32_t key = 0; key < head->length && count < most; key++)
        if (head->live[key])
            vea_load_row(head, key, mean, rows[count++]);
    return count;
}

/* What 16-bit K loses in place of its mean, which would let later tokens affect earlier rows. */
static void find_centre(const vea_piece *k, float *centre) {
    channel_row first[3] = {{0}};
    const bool has_three = load_first_keys(k, NULL, 3, first) == 3;
    for (int32_t channel = 0; channel < k->channels; channel++) {
        const float a = first[0][channel], b = first[1][channel], c = first[2][channel];
        centre[channel] = has_three ? fmaxf(fminf(a, b), fminf(fmaxf(a, b), c)) + 0 : a;
    }
}

/* Sets K's mean, and says whether K is finite. */
static bool summarise_k(const vea_piece *k, float *mean) {
    const vea_quantize_plan *plan = k->quantizer->plan;
    const bool is_wide = plan->qk_dtype != VEA_I8;
    if (is_wide && plan->options.smooth_k)
        find_centre(k, mean);
    channel_row reach;
    find_reach(k, plan->options.smooth_k && !is_wide, mean, reach);
    const float headroom = plan->options.balance || plan->options.rotate ? rotation_headroom : 1;
    bool finite = true;
    for (int32_t channel = 0; channel < k->channels; channel++)
        finite &= isfinite((float)plan->options.k_clip * reach[channel] * headroom) != 0;
    return finite;
}

/* The least scale from `least` up at which `exact` is a power of two. */
static float scale_that_keeps(float exact, float least) {
    const uint32_t fraction = isnormal(exact) ? vea_f32_bits(exact) & 0x7fffff : 0;
    const float scale =
        vea_f32_from_bits((vea_f32_bits(fmaxf(least, FLT_MIN)) & VEA_F32_INFINITY) | fraction);
    return scale < least ? 2 * scale : scale;
}

/* Sets V's mean, factors and scales, and says whether V is finite. */
static bool summarise_v(const vea_piece *v, vea_kv_summary *summary, float *scales) {
    const vea_quantize_plan *plan = v->quantizer->plan;
    const float range = (float)plan->options.v_range;
    const bool keeps_first = plan->qk_dtype != VEA_I8 || plan->options.one_pass;
    channel_row reach, first[1] = {{0}};
    find_reach(v, plan->options.smooth_v, summary->v_mean, reach);
    load_first_keys(v, summary->v_mean, 1, first);
    bool finite = true;
    for (int32_t channel = 0; channel < v->channels; channel++) {
        const float top = full_scale(vea_f32_bits(reach[channel]), 1);
        const float least = plan->options.one_pass ? 1 : top / range;
        scales[channel] = keeps_first ? scale_that_keeps(first[0][channel], least) : least;
        summary->v_factors[channel] = keeps_first ? 1 / scales[channel] : range / top;
        finite &= isfinite(top) != 0;
    }
    return finite;
}

static void find_factors(const vea_piece *k, vea_kv_summary *summary) {
    const float *balance = vea_channels_of(k, VEA_PART_BALANCE, k->kv_index);
    float *q_factors = vea_channels_of(k, VEA_PART_Q_FACTORS, k->kv_index);
    for (int32_t channel = 0; q_factors && channel < k->channels; channel++) {
        const float turn =
            k->quantizer->plan->options.rotate ? (float)vea_rotation_factor(k->channels, channel) : 1;
        q_factors[channel] = balance ? turn * balance[channel] : turn;
        summary->k_factors[channel] = balance ? turn / balance[channel] : turn;
    }
}

void vea_summarise_head(const vea_piece *k) {
    const vea_piece v = vea_whole_head(k->quantizer, VEA_PART_V, k->sequence.index, k->head);
    vea_kv_summary *summary = &k->quantizer->summaries[k->kv_index];
    float *v_scale = vea_channels_of(k, VEA_PART_V_SCALE, k->kv_index);
    channel_row k_mean = {0};
    summary->spoiled = !k->quantizer->plan->keeps_qk && !summarise_k(k, k_mean);
    summary->spoiled |= v_scale && !summarise_v(&v, summary, v_scale);
    summary->spoiled &= !k->quantizer->plan->options.one_pass; /* the tiles' scales will tell */
    find_factors(k, summary);

    /* One NaN or infinity in K or V reaches every row of the head, through V's scales. */
    for (int32_t channel = 0; v_scale && summary->spoiled && channel < v.channels; channel++)
        v_scale[channel] = NAN;
    float *const kept[] = {vea_channels_of(k, VEA_PART_K_MEAN, k->kv_index),
                           vea_channels_of(k, VEA_PART_V_MEAN, k->kv_index)};
    if (kept[0] && !summary->spoiled)
        memcpy(kept[0], k_mean, k->channels * sizeof(float));
    if (kept[1] && !summary->spoiled)
        memcpy(kept[1], summary->v_mean, v.channels * sizeof(float));
}
