/* The number formats, by name. */
#ifndef VEA_RECIPE_FORMATS_H
#define VEA_RECIPE_FORMATS_H

#include "recipe/rounding.h"
#include "vea.h"

enum { VEA_MOST_LEVELS = 256 };

typedef struct vea_codebook {
    double levels[VEA_MOST_LEVELS];
} vea_codebook;

typedef struct vea_format_traits {
    vea_format values; /* of a codebook, only its ends */
    int32_t bits, precision, level_count;
    vea_dtype dtype; /* 0 if it is none of the tensors' */
    bool needs_no_scale, is_unsigned;
} vea_format_traits;

bool vea_find_float_format(const char *name, vea_format_traits *found);

/* A float format, an integer format or a codebook, whose levels go to `codebook`. */
vea_status vea_find_format(const char *name, const char *prefix, vea_codebook *codebook,
                           vea_format_traits *found);

/* Sorts a codebook's levels and describes it. */
vea_status vea_codebook_format(vea_codebook *codebook, int32_t count, const char *prefix,
                               vea_format_traits *found);

#endif
