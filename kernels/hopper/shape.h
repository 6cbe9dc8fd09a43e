/* The launch shape and second argument of `hopper`, for the kernel and for its descriptor. */
#ifndef VEA_KERNELS_HOPPER_SHAPE_H
#define VEA_KERNELS_HOPPER_SHAPE_H

#include <stdint.h>

enum {
    HOPPER_BLOCK_ROWS = 64, /* a warpgroup's */
    HOPPER_WARP_ROWS = 16,
    HOPPER_TILE_KEYS = 128,
    HOPPER_PANEL_BYTES = 128, /* the widest row that a tensor map can swizzle */
    HOPPER_SHARED_BYTES = 227 * 1024
};

/* The warpgroups that compute. They share each K and V tile, and one more warpgroup feeds them. */
#define HOPPER_CONSUMERS(dim) ((dim) > 128 ? 2 : 3)
#define HOPPER_THREADS(dim) (128 * (HOPPER_CONSUMERS(dim) + 1))

/* A CUtensorMap, with its size and alignment. */
typedef struct __attribute__((aligned(128))) hopper_tensor_map {
    uint64_t opaque[16];
} hopper_tensor_map;

/* A job is one block for each consumer: adjacent rows of one head. */
typedef struct hopper_plan {
    hopper_tensor_map q, k, v;
    uint32_t jobs, jobs_per_head;
    uint32_t section_heads; /* this many heads run together, so that their K and V stay in the L2 */
} hopper_plan;

#endif
