/* One head of a subject, on the host. */
#ifndef VEA_ANALYSIS_HEAD_H
#define VEA_ANALYSIS_HEAD_H

#include "mask/mask.h"
#include "tensor/borrowed.h"

/* It holds one batch entry, with all its packed sequences. */
typedef struct vea_head {
    const vea_variant *variant; /* may be NULL, and then `geometry` is zero */
    vea_geometry geometry;
    vea_pattern pattern;
    vea_mask mask;
    vea_inputs inputs;   /* with contiguous scales; its tensors are absent if the subject has none */
    vea_problem problem; /* likewise */
    vea_sizes sizes;
    vea_tensor live; /* u8 [keys]: whether some row of the KV head sees the key */
    vea_range rows, tiles;
    vea_row_scales q_scale, k_scale, v_tile_scale;
} vea_head;

typedef vea_status vea_head_work(const vea_head *head, void *context);

/* Checks the subject, and lends its head to `work`. */
vea_status vea_with_head(const vea_subject *subject, vea_head_work *work, void *context);

/* For the analyses of what a variant did to its inputs. */
vea_status vea_head_check_quantized(const vea_head *head);

static inline bool vea_head_has_problem(const vea_head *head) {
    return vea_given(&head->problem.q);
}

static inline bool vea_head_has_inputs(const vea_head *head) {
    return vea_given(&head->inputs.q);
}

static inline bool vea_key_is_live(const vea_head *head, const vea_sequence *sequence, int32_t key) {
    return ((const uint8_t *)head->live.data)[sequence->first_key + key];
}

/* An element of a contiguous f32 tensor of the inputs; 0 if that is absent. */
static inline double vea_head_value(const vea_tensor *tensor, int64_t index) {
    return vea_given(tensor) ? ((const float *)tensor->data)[index] : 0;
}

/* The same for v_scale, v_mean, q_mean or balance, which have a row for each sequence. */
static inline double vea_channel_value(const vea_tensor *tensor, const vea_sequence *sequence,
                                       int32_t channel) {
    return vea_head_value(tensor, sequence->index * tensor->shape[2] + channel);
}

#endif
