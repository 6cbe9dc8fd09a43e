/* Hands out aligned pieces of a buffer. With no buffer it only counts their bytes, and gives NULL. */
#ifndef VEA_SYSTEM_CARVER_H
#define VEA_SYSTEM_CARVER_H

#include <stddef.h>

typedef struct vea_carver {
    char *memory;
    size_t used;
} vea_carver;

/* The count is a double so that a product of sizes cannot overflow. */
static inline void *vea_carve(vea_carver *carver, double count, size_t size) {
    const double too_much = 0x1p52; /* for any allocator, but not for the arithmetic of sizes */
    const size_t at = carver->used, alignment = 256;
    const double end = (double)at + count * (double)size;
    carver->used = ((size_t)(end < too_much ? end : too_much) + alignment - 1) / alignment * alignment;
    return carver->memory ? carver->memory + at : NULL;
}

#endif
