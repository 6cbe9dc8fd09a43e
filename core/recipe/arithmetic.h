/* From the fields of a recipe to the numbers that the loops use. */
#ifndef VEA_RECIPE_ARITHMETIC_H
#define VEA_RECIPE_ARITHMETIC_H

#include "recipe/formats.h"
#include "recipe/job.h"
#include "vea.h"

/* What an arithmetic's rounders point to. */
typedef struct vea_codebooks {
    vea_codebook q, k, p, v, accumulator, output;
} vea_codebooks;

/* Checks a recipe, and fills in its defaults. */
vea_status vea_arithmetic_of(const vea_field *fields, vea_codebooks *codebooks, vea_arithmetic *arithmetic);

/* Switches off some of the vea_recipe_stage. */
void vea_leave_exact(vea_arithmetic *arithmetic, uint32_t stages);

#endif
