/* The operands of a Q tile's tile, rearranged for the vector paths. */
#ifndef VEA_MODEL_VECTOR_WORKSPACE_H
#define VEA_MODEL_VECTOR_WORKSPACE_H

#include "model/hardware.h"
#include "model/q_tile.h"

/* The tensor-core products are computed for a subtile of rows at a time: eight vectors. */
enum { VEA_SUBTILE_VECTORS = 8, VEA_SUBTILE_BYTES = VEA_SUBTILE_VECTORS * 64 };

/* One instruction's share of one channel of V. */
typedef struct vea_value_step {
    alignas(64) union {
        float as_float[VEA_STEP_KEYS];
        double as_double[VEA_STEP_KEYS];
    };
    uint32_t exponents[VEA_STEP_KEYS]; /* a byte, four times over, ready to be repeated across a vector */
    uint32_t negative;                 /* a bit for each position */
} vea_value_step;

/* One instruction's share of a subtile of P, by packed position and row. */
typedef struct vea_probability_step {
    alignas(64) union {
        float as_float[VEA_STEP_KEYS][VEA_SUBTILE_BYTES / sizeof(float)];
        double as_double[VEA_STEP_KEYS][VEA_SUBTILE_BYTES / sizeof(double)];
    };
    uint8_t exponents[VEA_STEP_KEYS][VEA_Q_TILE_ROWS];
} vea_probability_step;

/* The same two as 16-bit integers, where they fit (mma_whole.h). */
typedef struct vea_whole_values {
    alignas(64) int16_t values[VEA_STEP_KEYS];
} vea_whole_values;

typedef struct vea_whole_probabilities {
    alignas(64) int32_t pairs[VEA_STEP_KEYS / 2][VEA_SUBTILE_BYTES / sizeof(double)];
    float unit[VEA_SUBTILE_BYTES / sizeof(double)]; /* of a row's products */
} vea_whole_probabilities;

struct vea_workspace {
    /* Four bytes of a row's channels to a lane: up to two bytes a channel. */
    alignas(64) int32_t queries[VEA_MAX_CHANNELS / 2][VEA_Q_TILE_ROWS];
    int32_t query_bias[VEA_Q_TILE_ROWS];
    int16_t keys[VEA_MAX_TILE_KEYS * VEA_MAX_CHANNELS];

    float query_powers[VEA_MAX_CHANNELS][VEA_Q_TILE_ROWS]; /* of 16-bit Q: each value's leading bit */
    bool queries_are_moderate;

    /* vea_ex2_pieces, cut up to fit 32-bit lanes. */
    int32_t ex2_whole[VEA_EX2_PIECES], ex2_fraction[VEA_EX2_PIECES], ex2_slopes[VEA_EX2_PIECES];

    union {
        float weights[VEA_MAX_TILE_KEYS][VEA_Q_TILE_ROWS]; /* mma_sync's P, before it is rounded */
        float slopes[VEA_MAX_TILE_KEYS][VEA_Q_TILE_ROWS];  /* hopper's codes for each unit of a score */
        float logits[VEA_MAX_TILE_KEYS][VEA_Q_TILE_ROWS];  /* hopper's scores, where it weighs floats */
    };
    float fitting_bias[VEA_Q_TILE_ROWS], row_sums[VEA_Q_TILE_ROWS];
    vea_probability_step probabilities;
    vea_value_step values[VEA_MAX_CHANNELS + VEA_PROBES + 1]; /* and a channel of ones */
    vea_whole_probabilities whole_probabilities;
    vea_whole_values whole_values[VEA_MAX_CHANNELS];
};

#endif
