/* Rotary position embedding, for `before_rope`. Both C and CUDA read this file, and get the same bits, which
 * their libraries' sines would not give. */
#ifndef VEA_KERNELS_RECIPE_ROPE_H
#define VEA_KERNELS_RECIPE_ROPE_H

#include "exponential.h"

/* The first `dims` channels form pairs: neighbours if interleaved, and else one from each half. */
typedef struct vea_rope {
    int32_t is_on, dims, interleaved;
    double log_theta;
} vea_rope;

/* The channel of a pair's first (0) or second (1) member. */
VEA_SHARED int32_t vea_rope_channel(const vea_rope *rope, int32_t pair, int32_t member) {
    return rope->interleaved ? 2 * pair + member : pair + member * (rope->dims / 2);
}

VEA_SHARED int32_t vea_rope_pair(const vea_rope *rope, int32_t channel) {
    return rope->interleaved ? channel / 2 : channel % (rope->dims / 2);
}

/* Turns a pair by position * theta^(-2 * pair / dims). A negative position turns it back. */
VEA_SHARED void vea_turn_pair(const vea_rope *rope, int32_t position, int32_t pair, double *first,
                              double *second) {
    const double turns = position * vea_exact_exp(-2.0 * pair / rope->dims * rope->log_theta) / (2 * M_PI);
    const double angle = (turns - rint(turns)) * (2 * M_PI), square = angle * angle;
    double sine = 1, cosine = 1; /* Taylor's series, which 14 terms bring to FP64's precision up to pi */
    VEA_UNROLLED
    for (int32_t power = 28; power > 0; power -= 2) {
        sine = 1 - sine * square * (1.0 / (power * (power + 1)));
        cosine = 1 - cosine * square * (1.0 / (power * (power - 1)));
    }
    sine *= angle;
    const double turned = *first * cosine - *second * sine;
    *second = *second * cosine + *first * sine;
    *first = turned;
}

VEA_SHARED void vea_turn_row(const vea_rope *rope, int32_t position, double *values) {
    for (int32_t pair = 0; pair < rope->dims / 2; pair++)
        vea_turn_pair(rope, position, pair, &values[vea_rope_channel(rope, pair, 0)],
                      &values[vea_rope_channel(rope, pair, 1)]);
}

#endif
