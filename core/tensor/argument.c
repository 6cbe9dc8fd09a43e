#include "tensor/argument.h"

#include "device/gpu.h"
#include "fail.h"
#include "tensor/borrowed.h"

static vea_status check_view(const char *name, const vea_tensor *tensor) {
    VEA_TRY(vea_tensor_check(tensor, name));
    for (int32_t axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] < 1 || tensor->shape[axis] > VEA_MAX_AXIS)
            return vea_fail(VEA_INVALID, "%s has shape %s, and every size must be from 1 to 2^30", name,
                            vea_shape_text(tensor).text);
    if (tensor->device.kind == VEA_CUDA && !tensor->storage)
        return vea_gpu_check_pointer(tensor->device.index, tensor->data, name);
    return VEA_OK;
}

vea_status vea_check_floats(const char *name, const vea_tensor *tensor) {
    VEA_TRY(check_view(name, tensor));
    if (tensor->dtype > VEA_E5M2)
        return vea_fail(VEA_INVALID,
                        "%s has dtype %s, and a problem takes floats (quantized tensors are inputs)", name,
                        vea_dtype_name(tensor->dtype));
    return VEA_OK;
}

vea_status vea_check_typed(const char *name, const vea_tensor *tensor, vea_dtype dtype) {
    VEA_TRY(check_view(name, tensor));
    if (tensor->dtype != dtype)
        return vea_fail(VEA_INVALID, "%s has dtype %s, and must be %s", name, vea_dtype_name(tensor->dtype),
                        vea_dtype_name(dtype));
    return VEA_OK;
}

vea_status vea_check_shape(const char *name, const vea_tensor *tensor, int32_t rank, const int64_t *shape) {
    const vea_tensor wanted = vea_view_as(*tensor, rank, shape);
    if (vea_same_shape(tensor, &wanted))
        return VEA_OK;
    return vea_fail(VEA_INVALID, "%s has shape %s, and must have shape %s", name, vea_shape_text(tensor).text,
                    vea_shape_text(&wanted).text);
}

vea_status vea_check_tensor(const char *name, const vea_tensor *tensor, vea_dtype dtype, int32_t rank,
                            const int64_t *shape) {
    VEA_TRY(vea_check_typed(name, tensor, dtype));
    return vea_check_shape(name, tensor, rank, shape);
}

vea_status vea_check_apart(const char *name, const vea_tensor *output, const char *input_name,
                           const vea_tensor *input) {
    VEA_TRY(vea_tensor_check_writable(output, name));
    if (vea_tensor_overlaps(output, input))
        return vea_fail(VEA_INVALID, "%s overlaps %s: give the output memory of its own", name, input_name);
    return VEA_OK;
}

static vea_status resolve_range(const char *axis, vea_range *range, int32_t size) {
    if (range->from == 0 && range->to == 0)
        range->to = size;
    else if (range->from < 0 || range->from >= range->to || range->to > size)
        return vea_fail(VEA_INVALID,
                        "the selection's %s, %d to %d, is empty or outside the problem's 0 to %d", axis,
                        range->from, range->to, size);
    return VEA_OK;
}

vea_status vea_selection_resolve(vea_selection *selection, const vea_sizes *sizes, int32_t tiles) {
    VEA_TRY(resolve_range("batch", &selection->batch, sizes->batch));
    VEA_TRY(resolve_range("head", &selection->heads, sizes->heads));
    VEA_TRY(resolve_range("rows", &selection->rows, sizes->q_len));
    return resolve_range("tiles", &selection->tiles, tiles);
}
