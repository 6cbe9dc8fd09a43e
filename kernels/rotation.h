/* The fixed rotation of `rotate`: a sign for each channel, and then Hadamard matrices on blocks of channels,
 * one for each set bit of the head size, the largest first. Both C and CUDA read this file. */
#ifndef VEA_KERNELS_ROTATION_H
#define VEA_KERNELS_ROTATION_H

#include "mask.h"

/* Whether a channel meets the one whose number differs from its own in the bit `distance`. */
VEA_INLINE int vea_rotation_pairs(int32_t head_dim, int32_t channel, int32_t distance) {
    return (channel | (2 * distance - 1)) < head_dim;
}

/* The channel's sign over the square root of its block's size. */
VEA_INLINE double vea_rotation_factor(int32_t head_dim, int32_t channel) {
    uint32_t mixed = ((uint32_t)channel + 1) * 0x9e3779b1U;
    mixed = (mixed ^ mixed >> 15) * 0x85ebca6bU;
    double factor = (mixed ^ mixed >> 13) * 0xc2b2ae35U >> 31 ? -1 : 1;
    for (int32_t distance = 1; vea_rotation_pairs(head_dim, channel, distance); distance *= 4)
        factor *= vea_rotation_pairs(head_dim, channel, 2 * distance) ? 0.5 : 0.70710678118654752440;
    return factor;
}

/* The Hadamard matrices alone, in place. Each is its own inverse, but for the factor. */
#define VEA_DEFINE_BUTTERFLIES(name, type) \
    VEA_INLINE void name(type row[], int32_t head_dim) { \
        for (int32_t distance = 1; distance < head_dim; distance *= 2) \
            for (int32_t first = 0; vea_rotation_pairs(head_dim, first, distance); first += 2 * distance) \
                for (int32_t low = first; low < first + distance; low++) { \
                    const type sum = row[low] + row[low + distance]; \
                    row[low + distance] = row[low] - row[low + distance]; \
                    row[low] = sum; \
                } \
    }

VEA_DEFINE_BUTTERFLIES(vea_butterflies_f32, float)
VEA_DEFINE_BUTTERFLIES(vea_butterflies_f64, double)

VEA_INLINE void vea_rotate(double *row, int32_t head_dim) {
    for (int32_t channel = 0; channel < head_dim; channel++)
        row[channel] *= vea_rotation_factor(head_dim, channel);
    vea_butterflies_f64(row, head_dim);
}

VEA_INLINE void vea_rotate_back(double *row, int32_t head_dim) {
    vea_butterflies_f64(row, head_dim);
    for (int32_t channel = 0; channel < head_dim; channel++)
        row[channel] *= vea_rotation_factor(head_dim, channel);
}

#endif
