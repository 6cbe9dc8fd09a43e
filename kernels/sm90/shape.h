/* The launch shape and second argument of the Hopper kernels, for them and for their descriptors. */
#ifndef VEA_KERNELS_SM90_SHAPE_H
#define VEA_KERNELS_SM90_SHAPE_H

#include "tensor_map.h"

enum {
    HOPPER_BLOCK_ROWS = 64, /* a warpgroup's */
    HOPPER_WARP_ROWS = 16,
    HOPPER_TILE_KEYS = 128,
    HOPPER_JOB_BLOCKS = 3,    /* of the usual job, by which the core estimates times */
    HOPPER_BOX_CHANNELS = 64, /* of 16 bits, as many as a tensor map can swizzle */
    HOPPER_SHARED_BYTES = 227 * 1024,
    HOPPER_MERGE_THREADS = 128 /* a warp merges the parts of one row */
};

/* The warpgroups that compute. They share each K and V tile, and one more warpgroup feeds them. */
#define HOPPER_CONSUMERS(dim, wide) ((dim) > ((wide) ? 128 : 192) ? 2 : HOPPER_JOB_BLOCKS)
#define HOPPER_THREADS(dim, wide) (128 * (HOPPER_CONSUMERS(dim, wide) + 1))

/* A row of Q or K lies in subtiles as wide as a tensor map can swizzle. */
#define HOPPER_SUBTILE_BYTES(row_bytes) ((row_bytes) % 128 ? 64 : 128)

/* For numbers under 2^31, n / value is (the upper half of n * multiplier, plus n) >> shift. */
typedef struct hopper_divisor {
    uint32_t value, multiplier, shift;
} hopper_divisor;

/* For sm90/bias_stream.cuh. A mask is 0 if the bias is broadcast along that axis, and else all ones. */
typedef struct hopper_bias {
    vea_tensor_map map;
    int32_t streams;    /* it has 16 bits, and nothing else changes the logits */
    uint32_t box_bytes; /* 0 if TMA cannot read it */
    int32_t row_mask, head_mask, batch_mask;
} hopper_bias;

/* A *head group* is the heads whose blocks may share a job: those of one KV head, or one head alone. A job is
 * one block for each consumer, and one part of the keys. A *section* of groups runs together, so that their K
 * and V stay in the L2. */
typedef struct hopper_plan {
    vea_tensor_map q, k, v, out;
    hopper_bias bias;
    uint32_t jobs, group_heads;
    int32_t job_blocks;  /* one for each consumer, or fewer where SMs would be idle */
    uint32_t dealt_jobs; /* one for each thread block, or none where some blocks will start late */
    uint32_t last_section;
    uint32_t whole_jobs; /* the rest would fill a part of the SMs, so each is cut in two or three */
    hopper_divisor cut_jobs;
    int32_t first_cut_blocks; /* of such a job's first share; each later share has one */
    hopper_divisor section_jobs, section_groups, last_groups; /* the last section takes the rest */
    hopper_divisor row_jobs;                                  /* of a group, in each part */
    hopper_divisor group_blocks;                              /* that hold the same rows */
    hopper_divisor heads, kv_group;
    hopper_divisor
        batches_together; /* 1, or all, whose groups then take turns and so share a bias in the L2 */
    int32_t plain_output; /* it has a map, and no mean to add */
    int32_t only_divides; /* no lse, sink or mask tensor has a part in the output */
    /* With few queries a block holds those of several heads: its row r is of the head
     * r * head_multiplier >> 16. */
    int32_t block_heads, head_multiplier;
    int32_t q_box_rows;
    int32_t pooled_rows;    /* where the kernel makes Q's codes, the rows that share a scale: 1, 2 or 16 */
    float cap, inverse_cap; /* in codes */
} hopper_plan;

#endif
