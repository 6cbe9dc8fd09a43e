/* Which keys each row reads rounded, under `exact`. */
#ifndef VEA_RECIPE_RECENT_H
#define VEA_RECIPE_RECENT_H

#include "recipe/job.h"
#include "vea.h"

/* Sets counts[row] to how many keys, from the first, that row reads rounded. The mask is on the host. */
vea_status vea_count_rounded_keys(const vea_exact_keys *exact, const vea_mask *mask,
                                  const vea_recipe_head *head, int32_t *counts);

#endif
