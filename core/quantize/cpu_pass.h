/* The CPU quantizer is a list of passes. Each is cut into tasks: one piece of the rows of one head. */
#ifndef VEA_QUANTIZE_CPU_PASS_H
#define VEA_QUANTIZE_CPU_PASS_H

#include "cpu/rows.h"
#include "cpu/tasks.h"
#include "quantize/cpu_rows.h"
#include "quantize/plan.h"
#include "tensor/convert.h"

/* These fix the order in which a mean is summed. */
enum { CHUNK_KEYS = 512, STRANDS = 16 };

typedef float channel_row[MAX_CHANNELS];

/* What the keys of one KV head of one sequence come to. */
typedef struct vea_kv_summary {
    channel_row k_factors, v_mean, v_factors;
    bool spoiled; /* by a NaN or infinity */
} vea_kv_summary;

typedef struct vea_chunk_statistics {
    channel_row sum, low, high;
} vea_chunk_statistics;

typedef struct vea_cpu_quantizer {
    const vea_problem *problem;
    const vea_quantize_plan *plan;
    const vea_tensor *parts;
    vea_mask mask;
    const uint8_t *live; /* [batch, KV heads, keys] */
    vea_kv_summary *summaries;
    vea_chunk_statistics *chunks[2]; /* of K and of V: [batch, KV heads, chunks] */
} vea_cpu_quantizer;

/* Some rows of one head of Q, K or V. They count from their sequence's first. */
typedef struct vea_piece {
    const vea_cpu_quantizer *quantizer;
    vea_part operand;
    const vea_tensor *source;
    vea_sequence sequence;
    int32_t head, channels;
    int32_t first, length; /* the sequence's rows or keys */
    int32_t from, to;
    int64_t index;       /* among all the pieces of its size */
    int64_t kv_index;    /* of its KV head, counted through the sequences */
    const uint8_t *live; /* by key; NULL for Q */
} vea_piece;

typedef void vea_piece_work(const vea_piece *piece);

/* Defines `name`, a vea_piece_work that runs the inline function `name##_body` on the path in use. */
#define VEA_DEFINE_PASS(name) \
    VEA_ON_EVERY_PATH(name##_on_path, name##_body, (const vea_piece *piece), (piece)) \
    void name(const vea_piece *piece) { \
        name##_on_path(piece); \
    }

/* The whole of the same head of another operand. */
static inline vea_piece vea_whole_head(const vea_cpu_quantizer *quantizer, vea_part operand, int32_t sequence,
                                       int32_t head) {
    const vea_mask *mask = &quantizer->mask;
    const vea_tensor *sources[] = {&quantizer->problem->q, &quantizer->problem->k, &quantizer->problem->v};
    const bool is_q = operand == VEA_PART_Q;
    vea_piece piece = {.quantizer = quantizer,
                       .operand = operand,
                       .source = sources[operand],
                       .sequence = vea_sequence_at(mask, sequence),
                       .head = head,
                       .channels = (int32_t)sources[operand]->shape[3]};
    piece.first = is_q ? piece.sequence.first_row : piece.sequence.first_key;
    piece.to = piece.length = is_q ? piece.sequence.rows : piece.sequence.keys;
    piece.kv_index =
        (int64_t)sequence * mask->kv_heads + (is_q ? head / (mask->heads / mask->kv_heads) : head);
    if (!is_q)
        piece.live = quantizer->live +
                     ((int64_t)piece.sequence.batch * mask->kv_heads + head) * mask->kv_len + piece.first;
    return piece;
}

static inline bool vea_counts(const vea_piece *piece, int32_t row) {
    return !piece->live || piece->live[row];
}

/* From the first row of a head that counts to the last. */
static inline vea_span vea_counted_span(const vea_piece *head) {
    vea_span span = {0, head->length};
    while (span.from < span.to && !vea_counts(head, span.from))
        span.from++;
    while (span.from < span.to && !vea_counts(head, span.to - 1))
        span.to--;
    return span;
}

/* A head's values in a part [sequences, heads, channels]; NULL if the part is absent. */
static inline float *vea_channels_of(const vea_piece *piece, vea_part part, int64_t index) {
    const vea_tensor *tensor = &piece->quantizer->parts[part];
    return tensor->dtype == VEA_ABSENT ? NULL : (float *)tensor->data + index * tensor->shape[2];
}

/* The row as FP32, less the mean if there is one. */
VEA_ALWAYS_INLINE void vea_load_row(const vea_piece *piece, int32_t row, const float *restrict mean,
                                    float *restrict values) {
    const vea_tensor *source = piece->source;
    vea_load_f32(source->dtype,
                 vea_row_at(source, piece->quantizer->problem->layout, piece->sequence.batch, piece->head,
                            piece->first + row),
                 source->stride[3], piece->channels, values);
    VEA_EACH_EIGHT(i, mean ? piece->channels : 0,
                   VEA_STORE(values + i, VEA_LOAD(floats, values + i) - VEA_LOAD(floats, mean + i)));
}

/* cpu_survey.c: a chunk of K or V, and then a whole head of K. */
vea_piece_work vea_survey_chunk, vea_summarise_head;

/* cpu_profile.c: a whole head of K. */
vea_piece_work vea_profile_head;

/* cpu_codes.c: a span of Q or K; a tile of V; a chunk of K. */
vea_piece_work vea_code_span, vea_code_values, vea_find_key_offsets;

#endif
