/* From the fields of a rounding to the numbers that the loops use. */
#ifndef VEA_RECIPE_ROUNDINGS_H
#define VEA_RECIPE_ROUNDINGS_H

#include "recipe/formats.h"

/* What is rounded decides the defaults, and the axis that a standard's blocks run along. */
typedef enum vea_rounded {
    VEA_ROUNDS_ROWS,
    VEA_ROUNDS_P,
    VEA_ROUNDS_V,
    VEA_ROUNDS_SUMS,
    VEA_ROUNDS_OUTPUT
} vea_rounded;

/* The fields that the rounding of the sums may have. */
extern const char *const vea_accumulate_fields[];

/* Checks a rounding; NULL gives a rounder that is off. `label` is its name in a recipe, or NULL. The rounder
 * may point to `codebook`. */
vea_status vea_rounder_of(const vea_field *rounding, vea_rounded what, const char *label,
                          vea_codebook *codebook, vea_rounder *rounder);

vea_rounding_info vea_describe_rounder(const vea_rounder *rounder, int32_t columns);

#endif
