/* Vectors of eight, for any processor and any count. The sanitizers keep a plain loop scalar, and check each
 * element, so the short loops that run on every value are written on these. */
#ifndef VEA_CPU_EIGHTS_H
#define VEA_CPU_EIGHTS_H

#include <stdint.h>
#include <string.h>

typedef float vea_eight_floats __attribute__((vector_size(32)));
typedef double vea_eight_doubles __attribute__((vector_size(64)));
typedef int32_t vea_eight_ints __attribute__((vector_size(32)));
typedef uint32_t vea_eight_words __attribute__((vector_size(32)));
typedef uint16_t vea_eight_halves __attribute__((vector_size(16)));
typedef int8_t vea_eight_bytes __attribute__((vector_size(8)));

/* Runs the statement for each eight of `count` places, from `i` on. Within it, VEA_LOAD gives zeros past the
 * end, and VEA_STORE stops there. */
#define VEA_EACH_EIGHT(i, count, ...) \
    do { \
        const int64_t all_places = (count); \
        int64_t i = 0; \
        for (const size_t places = 8; i < (all_places & -8); i += 8) { \
            __VA_ARGS__; \
        } \
        if (i < all_places) { \
            const size_t places = all_places & 7; \
            __VA_ARGS__; \
        } \
    } while (0)

#define VEA_LOAD(kind, from) \
    ({ \
        vea_eight_##kind loaded = {0}; \
        memcpy(&loaded, from, places * sizeof loaded[0]); \
        loaded; \
    })

#define VEA_STORE(to, value) \
    ({ \
        const __auto_type stored = (value); \
        memcpy(to, &stored, places * sizeof stored[0]); \
    })

/* Converts each value, where a cast would keep the bits. */
#define VEA_AS(kind, x) __builtin_convertvector(x, vea_eight_##kind)

/* `where` is all ones or zero in each place, as a comparison gives it. */
#define VEA_CHOOSE(where, yes, no) \
    ((__typeof__(no))(((where) & (vea_eight_ints)(yes)) | (~(where) & (vea_eight_ints)(no))))

#endif
