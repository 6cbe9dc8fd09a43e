/* The second argument of the quantizer's kernels. A thread takes 8 channels, and a block is `runs` by 16. */
#ifndef VEA_KERNELS_QUANTIZE_JOB_H
#define VEA_KERNELS_QUANTIZE_JOB_H

#include "contract.h"
#include "tensor_map.h"

enum {
    VEA_QUANTIZE_RUN = 8,
    VEA_QUANTIZE_STRANDS = 16,
    VEA_QUANTIZE_ROWS = 128,  /* that a block codes at a time; a group's span divides it */
    VEA_QUANTIZE_CHUNK = 512, /* keys whose statistics a block gathers at a time */
    VEA_QUANTIZE_MAX_DIM = 256,
    /* For each channel of a block: its strands' statistics, or a tile of V. */
    VEA_QUANTIZE_SHARED_BYTES = 256
};

enum { VEA_MEAN_SAMPLES = 32 }; /* keys that give a mean where there is no survey */

enum { VEA_SAMPLE_THREADS = 768, VEA_SAMPLE_WARP_CHANNELS = 64 };

/* The first key of the span, and others at steps of the golden ratio, which fall in with no period. */
VEA_INLINE int32_t vea_sampled_key(vea_span keys, int32_t sample) {
    return keys.from +
           (int32_t)((uint64_t)((uint32_t)sample * 0x9e3779b9U) * (uint32_t)(keys.to - keys.from) >> 32);
}

/* The most octaves by which a tile of V can grow within the range. Both magnitudes come as their bits. */
VEA_INLINE int32_t vea_v_tile_octaves(uint32_t largest, uint32_t range) {
    return vea_clamp(((int32_t)range - (int32_t)largest) >> 23, -126, 100);
}

typedef struct __attribute__((aligned(16))) vea_channel_statistics {
    float sum, low, high;
} vea_channel_statistics;

/* What a head's keys come to, for K and for V. */
typedef struct __attribute__((aligned(16))) vea_head_summary {
    float means[2][VEA_QUANTIZE_MAX_DIM], factors[2][VEA_QUANTIZE_MAX_DIM];
    uint32_t reasons; /* under the guard: the screen's, with which nothing reads the codes of K */
} vea_head_summary;

/* The launch has the parts that an attention kernel reads. Any pointer here may be NULL. */
typedef struct vea_quantize_job {
    vea_floats q, k, v;
    void *q_codes, *k_codes;
    int32_t code_type; /* of those: 0 for INT8, or VEA_FLOATS_F16 or _BF16 */
    int32_t keeps_qk;  /* they are plain copies */
    float *q_mean, *balance, *k_mean;
    vea_channel_statistics *statistics; /* [batch * kv_heads, chunks, K and V, channels] */
    vea_head_summary *summaries;        /* [sequences, kv_heads], for fused.cu */
    uint32_t *counts, *tickets;         /* of its progress, and of the items that it has taken */
    int32_t chunks, channels;           /* of one head, as pieces; 8 * runs */
    int32_t ranks;                      /* so many blocks share a head of K and V */
    int32_t surveys_itself;             /* and not in the launch before; then `ranks` is 1 */
    int32_t follows_screen; /* the guard's, which may still be running; the launch has its records */
    int32_t smooth_k, smooth_v, one_pass;
    float k_clip, v_range;
} vea_quantize_job;

enum {
    VEA_FUSED_PIPELINES = 3,
    VEA_FUSED_THREADS = 640,
    VEA_FUSED_BOX_CHANNELS = 64,      /* K and V come in swizzled boxes of so many */
    VEA_FUSED_CHANGED_CHANNELS = 128, /* its registers can balance and rotate no more */
    VEA_FUSED_SHARED_BYTES = 208 * 1024
};

/* The third argument of fused.cu's kernels. */
typedef struct vea_fused_job {
    vea_tensor_map k, v;
    vea_progress progress; /* its goal is a head's items */
    int32_t heads;         /* batch * kv_heads */
    int32_t parts_k_and_v; /* an item is a tile of one of them, and else of both */
} vea_fused_job;

/* The argument of the kernel that moves V between a caller's tensor and the launch's packed form. */
enum { VEA_FROM_V, VEA_FROM_PACKED_V, VEA_TO_V };

typedef struct vea_v_move {
    uint8_t *data;
    int64_t stride[4]; /* of batch, head, key or position, and channel */
    int32_t way, tile_keys;
} vea_v_move;

#endif
