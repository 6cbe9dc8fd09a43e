/* Rounding any tensor: each matrix of its last two axes is a plane. */
#include <stdlib.h>

#include "fail.h"
#include "recipe/planes.h"
#include "recipe/roundings.h"
#include "system/memory.h"
#include "tensor/argument.h"
#include "tensor/view.h"

enum { PLANES_AT_ONCE = 256 };

/* The size or stride of the last axis (`back` 1) or of the one before it, even where the rank is less. */
static int64_t from_end(const vea_tensor *tensor, const int64_t *numbers, int32_t back) {
    return tensor->rank >= back ? numbers[tensor->rank - back] : 1;
}

static vea_matrix matrix_of(const vea_tensor *tensor, int64_t index) {
    int64_t offset = 0;
    for (int32_t dim = tensor->rank - 3; dim >= 0; dim--) {
        offset += index % tensor->shape[dim] * tensor->stride[dim];
        index /= tensor->shape[dim];
    }
    return (vea_matrix){(char *)tensor->data + offset * vea_dtype_size(tensor->dtype),
                        from_end(tensor, tensor->stride, 2), from_end(tensor, tensor->stride, 1),
                        tensor->dtype};
}

static vea_status round_planes(vea_plane *planes, int32_t count) {
    vea_carver carver = {0};
    for (int32_t i = 0; i < count; i++)
        vea_carve_tables(&planes[i], vea_rounds_by_block(&planes[i].rounder), vea_host, &carver);
    VEA_TRY(vea_host_alloc(carver.used, "the scales", &carver.memory));
    carver.used = 0;
    for (int32_t i = 0; i < count; i++)
        vea_carve_tables(&planes[i], vea_rounds_by_block(&planes[i].rounder), vea_host, &carver);
    vea_status status = vea_planes_prepare(planes, count);
    if (status == VEA_OK)
        status = vea_planes_write(planes, count);
    free(carver.memory);
    return status;
}

static vea_status check(const vea_tensor *target, const vea_tensor *source) {
    VEA_TRY(vea_tensor_check(source, "the tensor"));
    VEA_TRY(vea_check_apart("the result", target, "the tensor", source));
    if (source->device.kind != VEA_CPU || target->device.kind != VEA_CPU || !vea_same_shape(target, source) ||
        (target->dtype != VEA_F32 && target->dtype != VEA_F64))
        return vea_fail(VEA_INVALID,
                        "the result must be f32 or f64, of the tensor's shape, and both on the CPU");
    if (from_end(source, source->shape, 1) > VEA_MAX_AXIS ||
        from_end(source, source->shape, 2) > VEA_MAX_AXIS)
        return vea_fail(VEA_UNSUPPORTED, "the last two axes may have up to 2^30 elements each, not %s",
                        vea_shape_text(source).text);
    return VEA_OK;
}

vea_status vea_tensor_fake_quantize(const vea_field *rounding, const vea_tensor *target,
                                    const vea_tensor *source) {
    vea_plane plane = {0}, *planes;
    vea_codebook codebook;
    VEA_CHECK_GIVEN(rounding);
    VEA_TRY(vea_rounder_of(rounding, VEA_ROUNDS_ROWS, NULL, &codebook, &plane.rounder));
    VEA_TRY(check(target, source));
    if (vea_tensor_count(source) == 0)
        return VEA_OK;
    plane.rows = plane.reach.to = (int32_t)from_end(source, source->shape, 2);
    plane.columns = (int32_t)from_end(source, source->shape, 1);
    plane.slab_rows = vea_slab_rows_for(&plane);

    VEA_TRY(vea_host_alloc(PLANES_AT_ONCE * sizeof plane, "the scales", &planes));
    const int64_t matrices = vea_tensor_count(source) / plane.rows / plane.columns;
    vea_status status = VEA_OK;
    for (int64_t next = 0; next < matrices && status == VEA_OK;) {
        int32_t count = 0;
        for (; count < PLANES_AT_ONCE && next < matrices; count++, next++) {
            plane.source = matrix_of(source, next);
            plane.target = matrix_of(target, next);
            plane.first_row = plane.first_random_row = next * plane.rows;
            planes[count] = plane;
        }
        status = round_planes(planes, count);
    }
    free(planes);
    return status;
}
