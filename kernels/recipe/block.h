/* Rounding one block where it lies, for the roundings that need more of it than its largest magnitude: zero
 * points, outliers, root mean squares and the formats of caches. Both C and CUDA read this file. A block is
 * worked on by one thread or by a whole warp, and its bits do not depend on which. */
#ifndef VEA_KERNELS_RECIPE_BLOCK_H
#define VEA_KERNELS_RECIPE_BLOCK_H

#include "recipe/plane.h"

/* Its elements are numbered in row-major order. */
typedef struct vea_block {
    const vea_rounder *rounder;
    const vea_plane *plane; /* NULL for a block of P, which is part of one row */
    double *corner;
    int64_t row_stride, column_stride, size;
    int32_t first_row, width;
    int32_t ways, way;    /* of its rows it has only those dealt to this way */
    uint64_t first_place; /* numbers the corner for stochastic rounding */
    int32_t lane, lanes;  /* this thread among those that work on it: 1 or 32 */
} vea_block;

/* The element, or NULL if it is left alone and sets no scale. In P those are the zeros, so that a hidden key
 * gets no weight. */
VEA_SHARED double *vea_element(const vea_block *block, int64_t index) {
    const int64_t down = block->width == 1 ? index : index < block->width ? 0 : index / block->width;
    double *element =
        block->corner + down * block->row_stride + (index - down * block->width) * block->column_stride;
    if (!block->plane)
        return *element != 0 ? element : NULL;
    const int32_t row = block->first_row + (int32_t)down;
    const int is_dealt = block->ways == 1 || row / block->rounder->inner.run % block->ways == block->way;
    return is_dealt && row >= block->plane->exact_rows && vea_row_is_live(block->plane, row) ? element : NULL;
}

/* The element's value if that counts for a scale, and else NaN. */
VEA_SHARED double vea_counted(const vea_block *block, int64_t index) {
    const double *element = vea_element(block, index);
    return element && fabs(*element) < INFINITY ? *element : NAN;
}

/* Of the values that the block's threads hold. The sum is only for counts, which are exact in any order. */
VEA_SHARED double vea_combine(const vea_block *block, int adds, double value) {
#ifdef __CUDA_ARCH__
    for (int apart = 1; apart < block->lanes; apart *= 2) {
        const double other = __shfl_xor_sync(~0U, value, apart);
        value = adds ? value + other : vea_at_least(other, value);
    }
#endif
    (void)block, (void)adds;
    return value;
}

VEA_SHARED double vea_largest_of_threads(const vea_block *block, double value) {
    return vea_combine(block, 0, value);
}

/* ---- Outliers ---- */

/* They are the elements beyond a magnitude, and those at it up to an index. */
typedef struct vea_outliers {
    double magnitude;
    int64_t last_tie;
} vea_outliers;

VEA_SHARED int vea_is_outlier(vea_outliers outliers, int64_t index, double counted) {
    return fabs(counted) > outliers.magnitude ||
           (fabs(counted) == outliers.magnitude && index <= outliers.last_tie);
}

/* How many magnitudes reach a bound, and the nearest magnitude on either side of it. */
typedef struct vea_split {
    double reaching, least_above, largest_below;
} vea_split;

VEA_SHARED vea_split vea_split_at(const vea_block *block, double bound) {
    double reaching = 0, above = INFINITY, below = 0;
    for (int64_t index = block->lane; index < block->size; index += block->lanes) {
        const double magnitude = fabs(vea_counted(block, index));
        reaching += magnitude >= bound;
        above = magnitude >= bound ? vea_at_most(magnitude, above) : above;
        below = magnitude < bound ? vea_at_least(magnitude, below) : below;
    }
    const vea_split split = {vea_combine(block, 1, reaching), -vea_largest_of_threads(block, -above),
                             vea_largest_of_threads(block, below)};
    return split;
}

VEA_SHARED double vea_largest_in(const vea_block *block) {
    return vea_split_at(block, INFINITY).largest_below;
}

/* Bisects, so it needs no memory and no sort. Of equal magnitudes the earlier are taken. */
VEA_SHARED vea_outliers vea_find_outliers(const vea_block *block) {
    vea_outliers outliers = {INFINITY, -1};
    const double wanted =
        block->rounder->outliers > 0 ? vea_outlier_count(block->rounder, vea_split_at(block, 0).reaching) : 0;
    if (wanted == 0)
        return outliers;
    double low = 0, high = vea_largest_in(block), beyond = 0; /* so many lie beyond `high` */
    while (low < high) {
        const double middle = low + (high - low) / 2;
        const vea_split split = vea_split_at(block, middle > low ? middle : high);
        if (split.reaching >= wanted) {
            low = split.least_above;
        } else {
            high = split.largest_below;
            beyond = split.reaching;
        }
    }
    outliers.magnitude = high;
    while (beyond < wanted)
        beyond += fabs(vea_counted(block, ++outliers.last_tie)) == high;
    return outliers;
}

/* ---- Scales ---- */

/* What turns a value into a code and back. */
typedef struct vea_fitting {
    double scale, zero;
    double inverse; /* for ggml's formats, which encode with the scale before it is rounded to f16 */
} vea_fitting;

/* In the order of the elements, by every thread. */
VEA_SHARED double vea_root_mean_square(const vea_block *block, vea_outliers outliers, double largest) {
    const double unit = vea_divisor(vea_power_under(largest)); /* keeps the squares in range */
    double sum = 0, count = 0;
    for (int64_t index = 0; index < block->size; index++) {
        const double value = vea_counted(block, index);
        if (value == value && !vea_is_outlier(outliers, index, value)) {
            sum += (value / unit) * (value / unit);
            count++;
        }
    }
    return sqrt(sum / vea_divisor(count)) * unit;
}

/* q4_0's scale has the sign that sends the first of the largest magnitudes to the code -8. */
VEA_SHARED double vea_q4_0_scale(const vea_block *block, double largest) {
    int64_t index = 0;
    while (largest > 0 && fabs(vea_counted(block, index)) != largest)
        index++;
    return largest > 0 ? vea_counted(block, index) / -8 : 0;
}

VEA_SHARED vea_fitting vea_fit_ggml(const vea_block *block, double largest) {
    const vea_rounder *rounder = block->rounder;
    const double scale = vea_as_scaled(rounder, rounder->fit == VEA_FIT_Q4_0 ? vea_q4_0_scale(block, largest)
                                                                             : largest / rounder->range);
    const double stored = vea_round_to(&rounder->scale_format, VEA_TO_NEAREST, scale, 0);
    const vea_fitting fitting = {stored, 0, stored != 0 ? vea_as_scaled(rounder, 1 / scale) : 0};
    return fitting;
}

/* vea's cache rounds its step up to bf16, and its zero point is the 16-bit count of steps to the middle. */
VEA_SHARED vea_fitting vea_fit_page(const vea_rounder *rounder, double least, double most, double largest) {
    const double even = vea_as_scaled(rounder, vea_as_scaled(rounder, most - least) / rounder->range);
    const double needed = vea_at_least(vea_at_least(even, vea_as_scaled(rounder, largest / 32000)), 0x1p-120);
    const double unit = vea_power_under(needed) * rounder->scale_format.relative_step;
    const double step = ceil(needed / unit) * unit;
    const double middle = vea_as_scaled(rounder, vea_as_scaled(rounder, (least + most) / 2) / step);
    const vea_fitting fitting = {step, rint(vea_as_scaled(rounder, middle + 0.5)), 0};
    return fitting;
}

VEA_SHARED vea_fitting vea_fit_block(const vea_block *block, vea_outliers outliers, double outer) {
    const vea_rounder *rounder = block->rounder;
    double least = INFINITY, most = -INFINITY;
    for (int64_t index = block->lane; index < block->size; index += block->lanes) {
        const double value = vea_counted(block, index);
        if (!vea_is_outlier(outliers, index, value)) {
            least = vea_at_most(value, least);
            most = vea_at_least(value, most);
        }
    }
    least = -vea_largest_of_threads(block, -least) + 0.0; /* which zero came first must not matter */
    most = vea_largest_of_threads(block, most) + 0.0;
    if (least > most)
        least = most = 0;
    const double largest = vea_at_least(fabs(least), fabs(most));

    if (rounder->fit == VEA_FIT_Q4_0 || rounder->fit == VEA_FIT_Q8_0)
        return vea_fit_ggml(block, largest);
    if (rounder->fit == VEA_FIT_PAGE)
        return vea_fit_page(rounder, least, most, largest);
    const double measure = rounder->fit == VEA_FIT_ENDS  ? vea_as_scaled(rounder, most - least)
                           : rounder->fit == VEA_FIT_RMS ? vea_root_mean_square(block, outliers, largest)
                                                         : largest;
    const double zero = rounder->scale == VEA_NARROW_SCALE
                            ? vea_round_to(&rounder->scale_format, VEA_TO_NEAREST, least, 0)
                            : vea_as_scaled(rounder, least);
    const vea_fitting fitting = {vea_block_scale(rounder, rounder->scale, measure, outer), zero, 0};
    return fitting;
}

/* ---- Rounding ---- */

/* A tie goes to the lower level. */
VEA_SHARED double vea_round_to_level(const vea_rounder *rounder, double value, uint64_t place) {
    int32_t low = 0, high = rounder->level_count - 1;
    while (high - low > 1) {
        const int32_t middle = (low + high) / 2;
        low = rounder->levels[middle] <= value ? middle : low;
        high = rounder->levels[middle] <= value ? high : middle;
    }
    const double below = rounder->levels[low], above = rounder->levels[high];
    if (value <= below || value >= above)
        return value <= below ? below : above;
    if (rounder->mode == VEA_STOCHASTIC)
        return vea_chance(rounder, place, value) * (above - below) < value - below ? above : below;
    const double target = rounder->mode == VEA_TO_ZERO ? 0 : value;
    return fabs(above - target) < fabs(below - target) ? above : below;
}

/* ggml rounds halves upward in q4_0, and away from zero in q8_0. */
VEA_SHARED double vea_ggml_code(const vea_rounder *rounder, double scaled) {
    if (rounder->fit == VEA_FIT_Q4_0)
        return vea_at_most(vea_at_least(floor(vea_as_scaled(rounder, scaled + 8.5)), 0), 15) - 8;
    return copysign(vea_at_most(floor(fabs(scaled) + 0.5), rounder->range), scaled);
}

VEA_SHARED double vea_round_fitted(const vea_rounder *rounder, vea_fitting fitting, double value,
                                   uint64_t place) {
    if (rounder->fit == VEA_FIT_Q4_0 || rounder->fit == VEA_FIT_Q8_0)
        return fitting.scale == 0
                   ? 0
                   : vea_ggml_code(rounder, vea_as_scaled(rounder, value * fitting.inverse)) * fitting.scale;
    if (rounder->fit == VEA_FIT_PAGE) {
        const double half = (rounder->range + 1) / 2,
                     steps = rint(vea_as_scaled(rounder, value / fitting.scale));
        return vea_at_most(vea_at_least(steps, fitting.zero - half), fitting.zero + half - 1) * fitting.scale;
    }
    const int has_zero = rounder->fit == VEA_FIT_ENDS;
    const double lowest = has_zero ? rounder->format.lowest : 0;
    const double shifted = has_zero ? vea_as_scaled(rounder, value - fitting.zero) : value;
    const double scaled = vea_as_scaled(rounder, shifted / vea_divisor(fitting.scale)) + lowest;
    const double code = rounder->levels ? vea_round_to_level(rounder, scaled, place)
                                        : vea_round_unscaled(rounder, rounder->mode, scaled, place);
    const double product = vea_as_scaled(rounder, (code - lowest) * fitting.scale);
    return has_zero ? vea_as_scaled(rounder, product + fitting.zero) : product;
}

/* `outer` is the scale of its outer block, or 1. */
VEA_SHARED void vea_round_block(const vea_block *block, double outer) {
    const vea_outliers outliers = vea_find_outliers(block);
    const vea_fitting fitting = vea_fit_block(block, outliers, outer);
#ifdef __CUDA_ARCH__
    if (block->lanes > 1)
        __syncwarp(); /* every thread has read all that it needs */
#endif
    for (int64_t index = block->lane; index < block->size; index += block->lanes) {
        double *element = vea_element(block, index);
        if (!element || *element != *element || vea_is_outlier(outliers, index, vea_counted(block, index)))
            continue;
        /* In a plane the places run as the elements lie in memory. */
        const uint64_t place = block->first_place + (block->plane ? element - block->corner : index);
        *element = vea_round_fitted(block->rounder, fitting, *element, place);
    }
}

/* Rounds a row's P in a tile of `keys` keys, by one thread. */
VEA_SHARED void vea_round_row_of_p(const vea_rounder *rounder, double *row, int64_t stride, int32_t keys,
                                   uint64_t first_place) {
    const int32_t width = vea_block_width(&rounder->inner, keys);
    for (int32_t from = 0; from < keys; from += width) {
        const int32_t size = width < keys - from ? width : keys - from;
        const vea_block block = {rounder, NULL, row + from * stride, 0, stride, size, 0, size,
                                 1,       0,    first_place + from,  0, 1};
        vea_round_block(&block, 1);
    }
}

#endif
