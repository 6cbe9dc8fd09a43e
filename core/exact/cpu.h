/* FP64 attention on the CPU. */
#ifndef VEA_EXACT_CPU_H
#define VEA_EXACT_CPU_H

#include "contract.h"
#include "vea.h"

/* Fills `out` and `lse`, which are contiguous zeros and cover the resolved selection. All is on the CPU. */
vea_status vea_exact_on_cpu(const vea_problem *problem, const vea_mask *mask, const vea_selection *only,
                            const vea_tensor *out, const vea_tensor *lse);

#endif
