/* vea_pattern_check_values: what can be wrong inside a pattern's tensors. */
#include <math.h>

#include "fail.h"
#include "mask/pattern.h"
#include "tensor/argument.h"
#include "tensor/borrowed.h"
#include "tensor/convert.h"

typedef vea_status value_check(const char *name, const vea_tensor *contiguous, int32_t length,
                               const char *axis);

static vea_status check_counts(const char *name, const vea_tensor *tensor, int32_t length, const char *axis) {
    const int32_t *counts = tensor->data;
    for (int32_t index = 0; index < tensor->shape[0]; index++)
        if (counts[index] < 0 || counts[index] > length)
            return vea_fail(VEA_INVALID, "%s[%d] is %d, and must be from 0 to the %s length, %d", name, index,
                            counts[index], axis, length);
    return VEA_OK;
}

static vea_status check_offsets(const char *name, const vea_tensor *tensor, int32_t length,
                                const char *axis) {
    const int32_t *offsets = tensor->data, last = (int32_t)tensor->shape[0] - 1;
    if (offsets[0] != 0)
        return vea_fail(VEA_INVALID, "%s starts at %d, and must start at 0", name, offsets[0]);
    for (int32_t index = 1; index <= last; index++)
        if (offsets[index] < offsets[index - 1])
            return vea_fail(VEA_INVALID, "%s must rise, but falls from %d to %d at index %d", name,
                            offsets[index - 1], offsets[index], index);
    if (offsets[last] != length)
        return vea_fail(VEA_INVALID, "%s ends at %d, and must end at the %s length, %d", name, offsets[last],
                        axis, length);
    return VEA_OK;
}

static vea_status refuse_logit(const char *name, const vea_tensor *tensor, int64_t index, double value) {
    vea_tensor place = *tensor;
    for (int32_t axis = tensor->rank - 1; axis >= 0; index /= tensor->shape[axis--])
        place.shape[axis] = index % tensor->shape[axis];
    return vea_fail(VEA_INVALID, "%s has %s at %s, and may hold only finite values and -inf", name,
                    isnan(value) ? "NaN" : "+inf", vea_shape_text(&place).text);
}

static vea_status check_logits(const char *name, const vea_tensor *tensor, int32_t length, const char *axis) {
    (void)length, (void)axis;
    enum { BLOCK = 1024 };
    double values[BLOCK];
    const int64_t count = vea_tensor_count(tensor);
    for (int64_t first = 0; first < count; first += BLOCK) {
        const int64_t some = count - first < BLOCK ? count - first : BLOCK;
        vea_load_f64(tensor->dtype, (const char *)tensor->data + first * vea_dtype_size(tensor->dtype), 1,
                     some, values);
        for (int64_t i = 0; i < some; i++)
            if (!(values[i] < INFINITY))
                return refuse_logit(name, tensor, first + i, values[i]);
    }
    return VEA_OK;
}

static vea_status check_on_host(value_check *check, const char *name, const vea_tensor *tensor,
                                int32_t length, const char *axis) {
    if (!vea_given(tensor))
        return VEA_OK;
    const vea_tensor stored = tensor->rank > 1 ? vea_view_stored(*tensor) : *tensor;
    vea_tensor on_host = {0};
    vea_status status = vea_tensor_to(&stored, stored.dtype, vea_host, &on_host);
    if (status == VEA_OK)
        status = check(name, &on_host, length, axis);
    vea_tensor_release(&on_host);
    return status;
}

vea_status vea_pattern_check_values(const vea_pattern *pattern, const vea_sizes *sizes) {
    vea_sizes own = *sizes;
    VEA_TRY(vea_pattern_check(pattern, &own));
    if (own.sequences != sizes->sequences || own.batch < 1 || own.q_len < 1 || own.kv_len < 1 ||
        own.kv_heads < 1 || own.heads < 1 || own.heads % own.kv_heads)
        return vea_fail(VEA_INVALID, "the sizes are not those of a problem with this pattern");
    VEA_TRY(check_on_host(check_counts, "kv_lens", &pattern->kv_lens, sizes->kv_len, "key"));
    VEA_TRY(check_on_host(check_counts, "q_lens", &pattern->q_lens, sizes->q_len, "query"));
    VEA_TRY(check_on_host(check_offsets, "cu_seqlens_q", &pattern->cu_seqlens_q, sizes->q_len, "query"));
    VEA_TRY(check_on_host(check_offsets, "cu_seqlens_k", &pattern->cu_seqlens_k, sizes->kv_len, "key"));
    VEA_TRY(check_on_host(check_logits, "sinks", &pattern->sinks, 0, NULL));
    return check_on_host(check_logits, "bias", &pattern->bias, 0, NULL);
}
