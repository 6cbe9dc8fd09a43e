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

#endif
