/* FP64 attention on a GPU. */
#ifndef VEA_DEVICE_EXACT_H
#define VEA_DEVICE_EXACT_H

#include "contract.h"
#include "vea.h"

/* Fills the contiguous `out` and `lse`, on whose GPU it runs. The problem is checked, and on that GPU. */
vea_status vea_exact_on_gpu(const vea_problem *problem, const vea_mask *mask, const vea_selection *resolved,
                            const vea_tensor *out, const vea_tensor *lse);

#endif
