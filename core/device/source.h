/* Handing a float tensor to a kernel. */
#ifndef VEA_DEVICE_SOURCE_H
#define VEA_DEVICE_SOURCE_H

#include "floats.h"

#include "cpu/rows.h"

static inline vea_floats vea_floats_of(const vea_tensor *tensor, vea_layout layout) {
    const int64_t *stride = tensor->stride;
    return (vea_floats){tensor->data,
                        {stride[0], stride[vea_head_axis(layout)], stride[vea_row_axis(layout)], stride[3]},
                        (int32_t)tensor->dtype};
}

/* Whether a row of 16-bit values can be fetched 16 bytes at a time, by threads or by a tensor map. `counts`
 * are those of the first three axes. */
static inline bool vea_floats_have_runs(const vea_floats *floats, const int64_t counts[3]) {
    bool fits = (floats->type == VEA_FLOATS_F16 || floats->type == VEA_FLOATS_BF16) &&
                floats->stride[3] == 1 && (uintptr_t)floats->data % 16 == 0;
    for (int32_t axis = 0; axis < 3; axis++)
        fits &= counts[axis] == 1 || (floats->stride[axis] > 0 && floats->stride[axis] % 8 == 0);
    return fits;
}

static inline bool vea_is_read_in_runs(const vea_tensor *tensor) {
    const vea_floats floats = vea_floats_of(tensor, VEA_BHND);
    return vea_floats_have_runs(&floats, tensor->shape);
}

#endif
