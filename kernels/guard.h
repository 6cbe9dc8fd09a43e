/* The guard's record of which blocks of rows need more bits, and its limits. docs/guard.md derives them.
 * Both C and CUDA read this file. */
#ifndef VEA_KERNELS_GUARD_H
#define VEA_KERNELS_GUARD_H

#include <math.h>

#include "mask.h"

enum { VEA_GUARD_ROWS = 64 };

/* Why a block needs more bits. A reason is never taken back. */
enum {
    /* The screen finds these, from a sample. */
    VEA_FEW_NUMBERS = 1 << 0,
    VEA_SAMPLED_LARGE_LOGITS = 1 << 1,
    VEA_ALIKE_CHANNELS = 1 << 6, /* Q's or K's are copies of each other, and so their roundings add up */
                                 /* The INT8 kernel finds these. */
    VEA_LARGE_LOGITS = 1 << 2,
    VEA_SMALL_INT8_RESULT = 1 << 3,
    /* The 16-bit kernel finds these. */
    VEA_HUGE_LOGITS = 1 << 4,
    VEA_SMALL_QK16_RESULT = 1 << 5,

    VEA_SCREEN_REASONS = VEA_FEW_NUMBERS | VEA_SAMPLED_LARGE_LOGITS | VEA_ALIKE_CHANNELS,
    VEA_QK16_REASONS = VEA_SAMPLED_LARGE_LOGITS | VEA_ALIKE_CHANNELS | VEA_LARGE_LOGITS,
    VEA_FULL_REASONS = VEA_FEW_NUMBERS | VEA_SMALL_INT8_RESULT | VEA_HUGE_LOGITS | VEA_SMALL_QK16_RESULT
};

/* Too few numbers for rounding errors to average out. */
enum { VEA_FEW_CHANNELS = 16, VEA_FEW_KEYS = 3, VEA_FEW_ROWS = 16 };

VEA_INLINE int vea_has_few_numbers(int32_t rows, int32_t keys, int32_t v_dim) {
    return rows < VEA_FEW_ROWS || keys < VEA_FEW_KEYS || v_dim < VEA_FEW_CHANNELS;
}

/* The rounding errors of values that repeat add up, and the probes see that only within a tile. So the screen
 * compares the sampled values, in the probes' channels and in the bits that e4m3 would keep. V has few values
 * if no more than so many 32nds of those differ. */
enum { VEA_FEW_VALUES = 22, VEA_VALUE_SHIFT = 20, VEA_VALUE_MIXER = 0x2545f491 };

/* Channels count as copies if their sizes in the sample lie within this ratio. */
#define VEA_ALIKE_RATIO (1 + 0x1p-6F)

typedef struct __attribute__((aligned(16))) vea_guard_block {
    uint32_t reasons;
    float least_v, most_v; /* the smallest of the head's `v_sizes` that is not 0, and the largest */
    int32_t values;        /* how many of the live keys' differ, by the screen's estimate */
} vea_guard_block;

/* One launch's part in a guarded call. */
typedef struct vea_guard {
    vea_guard_block *blocks; /* [batch, heads, pieces of VEA_GUARD_ROWS]; NULL without the guard */
    uint32_t *found;       /* on a GPU: the reasons of all the blocks that a launch has left to a later one */
    float *v_sizes;        /* as v_scale: each channel's sum of magnitudes in the screen's sample */
    uint32_t needs, skips; /* reasons */
    float most_slope;      /* of a logit, in P's codes for each unit of score */
    float v_range;         /* the largest of V's codes */
    int32_t fills_range;   /* each channel's codes do, as without one_pass */
    int32_t verdicts;      /* after the short kernel: its thread blocks, which each have a word of `found` */
} vea_guard;

/* In such a word, a consumer has this bit, shifted by its number, until it has checked all its blocks. */
enum { VEA_UNCHECKED = 1 << 8 };

VEA_INLINE int vea_guard_takes(const vea_guard *guard, uint32_t reasons) {
    return !(reasons & guard->skips) && (!guard->needs || reasons & guard->needs);
}

VEA_INLINE int64_t vea_guard_block_count(const vea_mask *mask) {
    return (int64_t)mask->batch * mask->heads * vea_piece_count(mask, mask->q_len, VEA_GUARD_ROWS);
}

/* The place of the block that holds a row, which counts from its sequence's first. */
VEA_INLINE int64_t vea_guard_index(const vea_mask *mask, const vea_sequence *sequence, int32_t head,
                                   int32_t row) {
    return ((int64_t)sequence->batch * mask->heads + head) *
               vea_piece_count(mask, mask->q_len, VEA_GUARD_ROWS) +
           vea_first_piece(mask, sequence->index, sequence->first_row, VEA_GUARD_ROWS) + row / VEA_GUARD_ROWS;
}

/* The blocks, then `found` with room for a verdict on each, and then `v_sizes`. */
VEA_INLINE int64_t vea_guard_bytes(const vea_mask *mask, int32_t v_dim) {
    return vea_guard_block_count(mask) * (int64_t)(sizeof(vea_guard_block) + sizeof(uint32_t)) +
           (int64_t)sizeof(uint32_t) +
           (int64_t)mask->sequences * mask->kv_heads * v_dim * (int64_t)sizeof(float);
}

/* The slope at which a logit's noise could reach 1/8 nat. `top` is the largest code times its step. */
VEA_INLINE float vea_guard_most_slope(int32_t head_dim, double top) {
    const double codes_per_nat = 8 * M_LOG2E;
    return (float)(codes_per_nat / 8 / (top * sqrt(head_dim / 6.0)));
}

/* The same for the product of a sample's largest Q and K, which is some 1.75 times less than a block's. */
VEA_INLINE float vea_guard_sampled_limit(int32_t head_dim) {
    return vea_guard_most_slope(head_dim, 127) * (127 * 127 / 1.75F);
}

/* A probe is a channel of V with scrambled signs, so its product with P has the size of a row's terms and
 * none of their mean. Probe i flips a sign by bit 0 of its own code and by bit i + 1 of a partner's, so
 * values that repeat add up, as their rounding errors do. */
enum { VEA_FIRST_PROBE = 4, VEA_PROBES = 4, VEA_PROBE_PARTNER = 8 /* channels further on */ };

/* The least that a result may be, as a share of its terms. */
#define VEA_LEAST_CHANNEL 0.27F
#define VEA_LEAST_ROW 0.27F
#define VEA_OWN_TERMS 1.5F      /* a row's share of its warp's terms is at most so many times its own */
enum { VEA_ROW_CHANNELS = 32 }; /* the first, by which a row is judged */

/* The terms count as at most so much of V's range, times the weight of all keys but the heaviest. */
#define VEA_MOST_TERMS 0.25F

/* No weights give smaller terms than even ones: V's size over the root of the count of values. The probes can
 * miss those by chance, so the terms count as at least 1.25 times that. A sum of 32 magnitudes is 25.5 such
 * sizes. */
#define VEA_EVEN_TERMS (1.25F / 25.5F)

/* Underflow is in proportion to V's range and the root of a row's top weight. It makes the terms count as at
 * least the first of these, and a row must reach the second. */
#define VEA_UNDERFLOW_TERMS (1 / 576.0F)
#define VEA_UNDERFLOW_ROW (1 / 768.0F)
#define VEA_UNDERFLOW_CODE (1 / 48.0F) /* and this, in the codes of V's smallest channel */

/* Sampled sizes within this ratio differ mostly by chance, and move together by up to the slack. */
#define VEA_CHANCE_RATIO 4
#define VEA_CHANCE_SLACK 1.3F

/* Whether a block is too short to judge its channels, and so gets the last resort if the one before does. */
VEA_INLINE int vea_follows_last_block(int32_t first_row, int32_t rows) {
    return first_row > 0 && rows < VEA_GUARD_ROWS / 2;
}

/* Halving a float's bits gives its root to within 4%, in two instructions. */
enum { VEA_ROOT_BITS = 0x1fbb4f2e };

/* The screen's second argument. */
typedef struct vea_screen_job {
    vea_floats q, k, v;
    uint32_t *second_counter; /* optional: the 16-bit launch's, which the screen clears too */
    float sampled_limit;      /* infinite where the sample says nothing about INT8 */
    int32_t smooth_k, smooth_v;
} vea_screen_job;

#endif
