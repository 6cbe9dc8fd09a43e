/* The last resort's products on the tensor cores, for up to a block of rows. */
#ifndef VEA_MODEL_FULL_PRODUCTS_H
#define VEA_MODEL_FULL_PRODUCTS_H

#include "model/hardware.h"
#include "model/q_tile.h"

typedef float vea_line[VEA_Q_TILE_ROWS]; /* a value for each row of a Q tile */

/* Sets `qk` at the real keys. */
void vea_full_scores(vea_q_tile *q_tile, vea_span rows);

/* Sets `pv` from a line of weights for each key. */
void vea_full_values(vea_q_tile *q_tile, vea_span rows, vea_line *weights);

/* One part of 16 values. Significands and exponents are kept apart, since a product of two bf16 can lie far
 * outside FP32's range. */
typedef struct vea_run_part {
    alignas(64) float significands[VEA_WIDE_STEP];
    int32_t exponents[VEA_WIDE_STEP];
} vea_run_part;

enum {
    VEA_NO_EXPONENT = -1000,  /* of zero, so that no product with it leads a sum */
    VEA_VANISHING_FIELD = 100 /* a term under this exponent field is less than a unit of its sum */
};

/* How an operand is cut into parts. Its values are first multiplied by `factor`. */
typedef struct vea_part_format {
    int32_t parts, least_exponent;
    bool is_weight;
    float factor;
} vea_part_format;

/* Cuts `count` values that lie `stride` apart, and zeros up to 16, into parts that lie `pitch` apart. Gives a
 * bit for each part in which something counts. It may read all 16. */
typedef uint32_t vea_parts_split(vea_part_format format, const float *values, int32_t stride, int32_t count,
                                 vea_run_part *parts, int64_t pitch);
vea_parts_split vea_split_parts_avx2, vea_split_parts_avx512;

/* vea_wgmma_wide for each of a multiple of 16 rows. `a` has a run for each term of each 16 rows. */
typedef void vea_parts_step(float *sums, int32_t rows, const vea_run_part *a, const vea_run_part *b);
vea_parts_step vea_add_parts_avx2, vea_add_parts_avx512;

#endif
