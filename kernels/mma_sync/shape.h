/* The launch shapes of `reference` and `pipelined`, for the kernels and for their descriptors. */
#ifndef VEA_KERNELS_MMA_SYNC_SHAPE_H
#define VEA_KERNELS_MMA_SYNC_SHAPE_H

enum {
    MMA_SYNC_BLOCK_ROWS = 128,
    MMA_SYNC_OWNER_ROWS = 32,
    MMA_SYNC_TILE_KEYS = 64,
    MMA_SYNC_DEQUANTIZED_TILES = 2,
    REFERENCE_THREADS = 128,
    PIPELINED_THREADS = 640,
    PIPELINED_SLOTS = 3
};

/* A slot holds a K tile, a V tile, P, and four floats for each softmax thread; then come the barriers. */
#define PIPELINED_SHARED_BYTES(dim) \
    (PIPELINED_SLOTS * (MMA_SYNC_TILE_KEYS * (2 * (dim) + MMA_SYNC_BLOCK_ROWS) + 128 * 16) + 384)

#endif
