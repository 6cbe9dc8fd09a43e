/* The quantizers on the CPU: the statement of the bits that the GPU's must give. */
#ifndef VEA_QUANTIZE_CPU_H
#define VEA_QUANTIZE_CPU_H

#include "quantize/plan.h"

/* Fills `parts`, which are zeroed. Q, K and V are [batch, head, row, channel] with adjacent channels, and the
 * others are contiguous. Everything is on the CPU. It does not refuse a NaN or infinity, but makes NaN of the
 * scales that it affects (docs/numerics.md). */
vea_status vea_quantize_on_cpu(const vea_problem *problem, const vea_quantize_plan *plan,
                               const vea_tensor parts[VEA_PART_COUNT]);

/* Fails with the tensor and coordinate of the first NaN or infinity that is not hidden. */
vea_status vea_refuse_nonfinite(const vea_problem *problem, const vea_sizes *sizes);

#endif
