/* Rounding to a number format, with scales shared by blocks. Both C and CUDA read this file, and neither may
 * fuse its operations. Values are doubles throughout, and nothing here branches on one, so loops vectorise.
 */
#ifndef VEA_KERNELS_RECIPE_ROUNDING_H
#define VEA_KERNELS_RECIPE_ROUNDING_H

#include "doubles.h"

/* The multiples of a step from `lowest` to `largest`. In [2^e, 2^(e+1)) the step is 2^e * relative_step, but
 * at least least_step. An integer format has a relative step of 0. */
typedef struct vea_format {
    double relative_step, least_step, lowest, largest;
} vea_format;

enum { VEA_TO_NEAREST = 0, VEA_TO_ZERO, VEA_STOCHASTIC };
enum { VEA_NO_SCALE = 0, VEA_F32_SCALE, VEA_POWER_SCALE, VEA_NARROW_SCALE };

/* What of a block sets its scale: its largest magnitude, its least and largest values (with a zero point),
 * its root mean square, or the rule of one of ggml's formats or of the pages of vea's cache. */
enum { VEA_FIT_LARGEST = 0, VEA_FIT_ENDS, VEA_FIT_RMS, VEA_FIT_Q4_0, VEA_FIT_Q8_0, VEA_FIT_PAGE };

/* Which elements of a matrix share a scale. A size of 0 is the whole axis. The rows of a block are dealt, in
 * runs, to `ways` scales. */
typedef struct vea_blocks {
    int32_t rows, columns, ways, run;
} vea_blocks;

/* A rounding with its names looked up and its defaults filled in. */
typedef struct vea_rounder {
    int32_t is_on, is_function; /* the second means that the caller rounds instead */
    int32_t mode, scale, has_outer, fit;
    int32_t bits, scale_bits;
    int32_t dtype; /* the vea_dtype that holds the results */
    int32_t level_count;
    const double *levels; /* of a codebook, in rising order; else NULL */
    vea_format format, scale_format;
    vea_blocks inner, outer;
    double range;     /* what the measure of a block becomes */
    double outliers;  /* the share of each block that stays exact */
    uint64_t dropped; /* the low bits of a double that the arithmetic of scaling does not keep */
    uint64_t seed;
} vea_rounder;

VEA_SHARED int vea_is_rounded(const vea_rounder *rounder) {
    return rounder->is_on || rounder->is_function;
}

/* Whether it takes block.h. The others need only a table of largest magnitudes, and round in vectors. */
VEA_SHARED int vea_rounds_by_block(const vea_rounder *rounder) {
    return rounder->fit != VEA_FIT_LARGEST || rounder->outliers > 0 || rounder->levels;
}

/* Rounded up, but not for the error of a decimal fraction: 0.07 * 100 is a little over 7. */
VEA_SHARED double vea_outlier_count(const vea_rounder *rounder, double elements) {
    return ceil(rounder->outliers * elements * (1 - 0x1p-50));
}

enum { VEA_BITS_BEYOND_F32 = 29 };

/* Saturates, and keeps a NaN. `chance` is uniform in [0, 1), and only VEA_STOCHASTIC reads it. */
VEA_SHARED double vea_round_to(const vea_format *format, int32_t mode, double value, double chance) {
    const double inside = vea_at_most(format->largest, vea_at_least(format->lowest, value));
    const double step = vea_at_least(vea_power_under(inside) * format->relative_step, format->least_step);
    const double steps = inside * vea_f64_from_bits(UINT64_C(0x7fe0000000000000) - vea_f64_bits(step));
    if (mode == VEA_STOCHASTIC)
        return (floor(steps) + (chance < steps - floor(steps) ? 1 : 0)) * step;
    return (mode == VEA_TO_ZERO ? trunc(steps) : rint(steps)) * step;
}

/* Kernels scale in FP32, and where a value falls near a tie that decides its code. This keeps FP32's
 * precision, with FP64's range. */
VEA_SHARED double vea_as_scaled(const vea_rounder *rounder, double value) {
    const uint64_t bits = vea_f64_bits(value), dropped = rounder->dropped;
    return vea_f64_from_bits((bits + (dropped >> 1) + (bits >> VEA_BITS_BEYOND_F32 & dropped & 1)) &
                             ~dropped);
}

VEA_SHARED double vea_divisor(double scale) {
    return scale > 0 ? scale : 1;
}

/* The scale of an outer block, from its largest magnitude. */
VEA_SHARED double vea_outer_scale(const vea_rounder *rounder, double largest) {
    return vea_as_scaled(rounder, largest / (rounder->range * rounder->scale_format.largest));
}

/* The scale of a block, from its largest magnitude. `outer` is its outer block's scale, or 1. */
VEA_SHARED double vea_block_scale(const vea_rounder *rounder, int32_t kind, double largest, double outer) {
    if (kind == VEA_NO_SCALE)
        return 1;
    if (kind == VEA_POWER_SCALE) {
        const double power = vea_power_under(largest) / vea_power_under(rounder->range);
        return vea_at_most(vea_at_least(power, 0x1p-127), 0x1p127);
    }
    const double ratio = vea_as_scaled(rounder, largest / rounder->range);
    if (kind == VEA_F32_SCALE)
        return ratio;
    const double inner = vea_as_scaled(rounder, ratio / vea_divisor(outer));
    return vea_as_scaled(rounder, vea_round_to(&rounder->scale_format, VEA_TO_NEAREST, inner, 0) * outer);
}

/* The finalizer of SplitMix64 (Steele et al., 2014). */
VEA_SHARED uint64_t vea_scramble(uint64_t x) {
    x = (x ^ x >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    x = (x ^ x >> 27) * UINT64_C(0x94d049bb133111eb);
    return x ^ x >> 31;
}

/* The leading bits of the value count too, so that two tensors with one seed are rounded independently. */
VEA_SHARED double vea_chance(const vea_rounder *rounder, uint64_t place, double value) {
    const uint64_t of_place = vea_scramble(rounder->seed + place * UINT64_C(0x9e3779b97f4a7c15));
    const uint64_t random = vea_scramble(of_place ^ vea_f64_bits(value) >> 40);
    return vea_f64_from_bits(random >> 12 | vea_f64_bits(1)) - 1;
}

/* `mode` is the rounder's, apart so that a loop can have it as a constant. `place` numbers the element. */
VEA_SHARED double vea_round_unscaled(const vea_rounder *rounder, int32_t mode, double value, uint64_t place) {
    const double chance = mode == VEA_STOCHASTIC ? vea_chance(rounder, place, value) : 0;
    return vea_round_to(&rounder->format, mode, value, chance);
}

VEA_SHARED double vea_round(const vea_rounder *rounder, int32_t mode, double value, double scale,
                            uint64_t place) {
    const double quotient = vea_as_scaled(rounder, value / vea_divisor(scale));
    return vea_as_scaled(rounder, vea_round_unscaled(rounder, mode, quotient, place) * scale);
}

/* What a value adds to its block's largest magnitude: nothing, unless it is finite. */
VEA_SHARED double vea_magnitude(double value) {
    return fabs(value) < INFINITY ? fabs(value) : 0;
}

VEA_SHARED int64_t vea_row_group(const vea_blocks *blocks, int64_t row) {
    const int64_t block = blocks->rows ? row / blocks->rows : 0;
    return blocks->ways == 1 ? block : block * blocks->ways + row / blocks->run % blocks->ways;
}

VEA_SHARED int64_t vea_row_groups(const vea_blocks *blocks, int64_t rows) {
    return (blocks->rows ? (rows + blocks->rows - 1) / blocks->rows : 1) * blocks->ways;
}

/* The columns in a block, of so many in all. */
VEA_SHARED int32_t vea_block_width(const vea_blocks *blocks, int32_t columns) {
    return blocks->columns && blocks->columns < columns ? blocks->columns : columns;
}

VEA_SHARED int32_t vea_column_blocks(const vea_blocks *blocks, int32_t columns) {
    return (columns - 1) / vea_block_width(blocks, columns) + 1;
}

/* The number of an element's block, in row-major order. */
VEA_SHARED int64_t vea_block_of(const vea_blocks *blocks, int32_t columns, int64_t row, int32_t column) {
    return vea_row_group(blocks, row) * vea_column_blocks(blocks, columns) +
           column / vea_block_width(blocks, columns);
}

#endif
