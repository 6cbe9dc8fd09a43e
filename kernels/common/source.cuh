// Reading one element of a caller's float tensor.
#pragma once

#include "common/numbers.cuh"
#include "floats.h"

namespace vea {

__device__ __forceinline__ int64_t row_offset(const vea_floats &source, int batch, int head, int row) {
    return batch * source.stride[0] + head * source.stride[1] + row * source.stride[2];
}

// An f32, or a 16-bit value in the low half.
__device__ __forceinline__ float widened(int type, uint32_t bits) {
    return type == VEA_FLOATS_F32   ? __uint_as_float(bits)
           : type == VEA_FLOATS_F16 ? from_f16x2(bits).x
                                    : from_bf16x2(bits).x;
}

// Any type but f64.
__device__ __forceinline__ float read_float(const vea_floats &source, int64_t offset) {
    if (source.type == VEA_FLOATS_F32)
        return __ldg(static_cast<const float *>(source.data) + offset);
    const uint32_t bits = __ldg(static_cast<const uint16_t *>(source.data) + offset);
    return source.type == VEA_FLOATS_F16 ? from_f16x2(bits).x : from_bf16x2(bits).x;
}

__device__ __forceinline__ double read_double(const vea_floats &source, int64_t offset) {
    return source.type == VEA_FLOATS_F64 ? __ldg(static_cast<const double *>(source.data) + offset)
                                         : read_float(source, offset);
}

} // namespace vea
