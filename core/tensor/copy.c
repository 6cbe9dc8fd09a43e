#include "device/memory.h"
#include "fail.h"
#include "tensor/blocks.h"
#include "tensor/scalar.h"
#include "tensor/view.h"

typedef struct copy_job {
    vea_tensor target, source;
} copy_job;

static void copy_block(void *context, int32_t part, int64_t first, int64_t count) {
    (void)part;
    const copy_job *job = context;
    const vea_tensor *target = &job->target;
    _Alignas(64) char staged[VEA_BLOCK * sizeof(double)];
    if (vea_tensor_is_contiguous(target)) {
        char *start = (char *)target->data + first * vea_dtype_size(target->dtype);
        vea_read_block(&job->source, first, count, target->dtype, start);
    } else {
        vea_read_block(&job->source, first, count, target->dtype, staged);
        vea_write_block(target, first, count, target->dtype, staged);
    }
}

static vea_status copy_on_host(const vea_tensor *target, const vea_tensor *source) {
    copy_job job;
    VEA_TRY(vea_flatten(target, "the target", &job.target));
    VEA_TRY(vea_flatten(source, "the source", &job.source));
    return vea_visit_blocks(vea_tensor_count(target), 1, copy_block, &job);
}

static vea_status copy_to_new(const vea_tensor *source, vea_dtype dtype, vea_device device, vea_tensor *out) {
    vea_tensor copy;
    VEA_TRY(vea_tensor_new(dtype, device, source->rank, source->shape, &copy));
    const vea_status status = vea_tensor_copy(&copy, source);
    if (status == VEA_OK)
        *out = copy;
    else
        vea_tensor_release(&copy);
    return status;
}

/* Goes by way of a contiguous copy of the source, which is a step nearer to the target. */
static vea_status copy_through(const vea_tensor *target, const vea_tensor *source, vea_dtype dtype,
                               vea_device device) {
    vea_tensor step;
    VEA_TRY(copy_to_new(source, dtype, device, &step));
    const vea_status status = vea_tensor_copy(target, &step);
    vea_tensor_release(&step);
    return status;
}

/* Only adjacent bytes cross between devices. The host converts, and each side rearranges its own. */
static vea_status copy_across(const vea_tensor *target, const vea_tensor *source) {
    const bool from_host = source->device.kind == VEA_CPU, to_host = target->device.kind == VEA_CPU;
    const vea_dtype crossing = from_host ? target->dtype : source->dtype;
    if (!vea_tensor_is_contiguous(source) || source->dtype != crossing)
        return copy_through(target, source, crossing, source->device);
    const int64_t count = vea_tensor_count(source);
    if (from_host == to_host || target->dtype != crossing || vea_tensor_count(target) != count ||
        !vea_tensor_is_contiguous(target))
        return copy_through(target, source, crossing, from_host ? target->device : vea_host);
    return vea_gpu_transfer(from_host ? target->device.index : source->device.index, target->data,
                            source->data, (size_t)(count * vea_dtype_size(crossing)));
}

vea_status vea_tensor_copy(const vea_tensor *target, const vea_tensor *source) {
    vea_tensor wide;
    VEA_TRY(vea_tensor_check_writable(target, "the target of a copy"));
    VEA_TRY(vea_tensor_check(source, "the source of a copy"));
    VEA_TRY(vea_tensor_broadcast(source, target, &wide));
    if (vea_tensor_count(target) == 0)
        return VEA_OK;
    const bool on_host = target->device.kind == VEA_CPU;
    if (!vea_on_device(source, target->device) || (!on_host && target->dtype != source->dtype))
        return copy_across(target, source);
    if (vea_tensor_overlaps(target, source))
        return copy_through(target, source, source->dtype, source->device);
    return on_host ? copy_on_host(target, &wide) : vea_gpu_copy_strided(target, &wide);
}

vea_status vea_tensor_read(const vea_tensor *source, double *values) {
    vea_tensor target;
    VEA_TRY(vea_tensor_check(source, "the tensor"));
    VEA_TRY(vea_tensor_layout(VEA_F64, vea_host, source->rank, source->shape, &target));
    target.data = values;
    VEA_TRY(vea_tensor_copy(&target, source));
    for (int64_t i = vea_tensor_count(source) - 1; i >= 0; i--)
        values[i] = vea_plain_nan(values[i]);
    return VEA_OK;
}

vea_status vea_tensor_to(const vea_tensor *source, vea_dtype dtype, vea_device device, vea_tensor *out) {
    VEA_TRY(vea_tensor_check(source, "the tensor"));
    if (source->dtype != dtype || !vea_on_device(source, device) || !vea_tensor_is_contiguous(source))
        return copy_to_new(source, dtype, device, out);
    vea_tensor_retain(source);
    *out = *source;
    return VEA_OK;
}
