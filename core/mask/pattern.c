#include "mask/pattern.h"

#include <math.h>

#include "cpu/tasks.h"
#include "fail.h"
#include "tensor/argument.h"
#include "tensor/borrowed.h"

// clang-format off
#define FIELD(name, feature) {#name, offsetof(vea_pattern, name), (feature)}
// clang-format on

static const struct {
    const char *name;
    size_t offset;
    uint32_t feature;
} fields[VEA_PATTERN_TENSORS] = {
    FIELD(kv_lens, 0),
    FIELD(q_lens, VEA_FEATURE_Q_LENS),
    FIELD(mask, VEA_FEATURE_MASK),
    FIELD(bias, VEA_FEATURE_BIAS),
    FIELD(block_mask, VEA_FEATURE_BLOCK_MASK),
    FIELD(cu_seqlens_q, VEA_FEATURE_PACKED),
    FIELD(cu_seqlens_k, VEA_FEATURE_PACKED),
    FIELD(sinks, VEA_FEATURE_SINKS),
};
enum { BY_BATCH_ENTRY = 5 }; /* so many of them, from the first, have a batch axis */

const vea_tensor *vea_pattern_tensor(const vea_pattern *pattern, int32_t index) {
    return (const vea_tensor *)((const char *)pattern + fields[index].offset);
}

static vea_tensor *tensor_at(vea_pattern *pattern, int32_t index) {
    return (vea_tensor *)vea_pattern_tensor(pattern, index);
}

static int32_t block_rows_of(const vea_pattern *pattern) {
    return pattern->block_rows ? pattern->block_rows : VEA_DEFAULT_BLOCK_ROWS;
}

static int32_t block_keys_of(const vea_pattern *pattern) {
    return pattern->block_keys ? pattern->block_keys : VEA_DEFAULT_BLOCK_KEYS;
}

/* ---- Checking ---- */

static vea_status check_numbers(const vea_pattern *pattern) {
    if ((uint32_t)pattern->causal > VEA_BOTTOM_RIGHT)
        return vea_fail(VEA_INVALID, "unknown causal alignment");
    if (!(pattern->scale >= 0) || !isfinite((float)(2 * pattern->scale)))
        return vea_fail(VEA_INVALID, "scale is %g, and must be finite and not negative", pattern->scale);
    if (pattern->softcap != 0 && !(pattern->softcap >= 1e-30 && pattern->softcap <= 1e30))
        return vea_fail(VEA_INVALID, "softcap is %g, and must be positive, from 1e-30 to 1e30",
                        pattern->softcap);
    if (pattern->window_left < -1 || pattern->window_right < -1)
        return vea_fail(VEA_INVALID, "window is {%d, %d}: each side is a count of keys, or -1 for no limit",
                        pattern->window_left, pattern->window_right);
    if (!pattern->windowed && (pattern->window_left > 0 || pattern->window_right > 0))
        return vea_fail(VEA_INVALID, "a window's sides are given, but `windowed` is not set");
    if ((uint32_t)pattern->block_rows > VEA_MAX_AXIS || (uint32_t)pattern->block_keys > VEA_MAX_AXIS)
        return vea_fail(VEA_INVALID, "block_size is {%d, %d}, and each must be from 1 to 2^30",
                        pattern->block_rows, pattern->block_keys);
    if ((pattern->block_rows || pattern->block_keys) && !vea_given(&pattern->block_mask))
        return vea_fail(VEA_INVALID, "block_size is given without a block_mask");
    return VEA_OK;
}

/* The first `loose_axes` may also have size 1. */
static bool broadcasts(const vea_tensor *tensor, const int64_t shape[4], int32_t loose_axes) {
    bool fits = tensor->rank == 4;
    for (int32_t axis = 0; fits && axis < 4; axis++)
        fits = tensor->shape[axis] == shape[axis] || (axis < loose_axes && tensor->shape[axis] == 1);
    return fits;
}

static vea_status check_by_score(const char *name, const vea_tensor *tensor, const vea_sizes *sizes) {
    if (broadcasts(tensor, (int64_t[]){sizes->batch, sizes->heads, sizes->q_len, sizes->kv_len}, 4))
        return VEA_OK;
    return vea_fail(
        VEA_INVALID,
        "%s has shape %s, which does not broadcast to [batch, heads, queries, keys] = [%d, %d, %d, "
        "%d]: it needs those 4 axes, each of that size or 1",
        name, vea_shape_text(tensor).text, sizes->batch, sizes->heads, sizes->q_len, sizes->kv_len);
}

static vea_status check_masks(const vea_pattern *pattern, const vea_sizes *sizes) {
    if (vea_given(&pattern->mask)) {
        VEA_TRY(vea_check_typed("mask", &pattern->mask, VEA_U8));
        VEA_TRY(check_by_score("mask", &pattern->mask, sizes));
    }
    if (vea_given(&pattern->bias)) {
        if (pattern->bias.dtype > VEA_E5M2 && vea_dtype_size(pattern->bias.dtype))
            return vea_fail(VEA_INVALID, "bias has dtype %s, and must hold floats",
                            vea_dtype_name(pattern->bias.dtype));
        VEA_TRY(vea_check_floats("bias", &pattern->bias));
        VEA_TRY(check_by_score("bias", &pattern->bias, sizes));
    }
    if (!vea_given(&pattern->block_mask))
        return VEA_OK;
    VEA_TRY(vea_check_typed("block_mask", &pattern->block_mask, VEA_U8));
    const int32_t rows = block_rows_of(pattern), keys = block_keys_of(pattern);
    const int64_t shape[] = {sizes->batch, sizes->heads, vea_pieces(sizes->q_len, rows),
                             vea_pieces(sizes->kv_len, keys)};
    if (broadcasts(&pattern->block_mask, shape, 2))
        return VEA_OK;
    return vea_fail(
        VEA_INVALID,
        "block_mask has shape %s, which does not broadcast to [%d, %d, %d, %d], the shape for blocks "
        "of %d rows by %d keys: only its batch and heads may be 1",
        vea_shape_text(&pattern->block_mask).text, sizes->batch, sizes->heads, (int)shape[2], (int)shape[3],
        rows, keys);
}

static vea_status check_packing(const vea_pattern *pattern, vea_sizes *sizes) {
    const vea_tensor *of_q = &pattern->cu_seqlens_q, *of_k = &pattern->cu_seqlens_k;
    if (!vea_given(of_q) || !vea_given(of_k))
        return vea_fail(VEA_INVALID, "packed sequences need both cu_seqlens_q and cu_seqlens_k");
    VEA_TRY(vea_check_typed("cu_seqlens_q", of_q, VEA_I32));
    VEA_TRY(vea_check_typed("cu_seqlens_k", of_k, VEA_I32));
    if (of_q->rank != 1 || of_q->shape[0] < 2 || !vea_same_shape(of_q, of_k))
        return vea_fail(
            VEA_INVALID,
            "cu_seqlens_q has shape %s and cu_seqlens_k %s: each must be one list of offsets, with "
            "one more than there are sequences",
            vea_shape_text(of_q).text, vea_shape_text(of_k).text);
    if (sizes->batch != 1)
        return vea_fail(VEA_INVALID, "cu_seqlens packs sequences into a batch of 1, and this batch is %d",
                        sizes->batch);
    for (int32_t index = 0; index < BY_BATCH_ENTRY; index++)
        if (vea_given(vea_pattern_tensor(pattern, index)))
            return vea_fail(VEA_UNSUPPORTED, "packed sequences (cu_seqlens) cannot be combined with %s",
                            fields[index].name);
    const int64_t sequences = of_q->shape[0] - 1,
                  longer = sizes->q_len > sizes->kv_len ? sizes->q_len : sizes->kv_len;
    if (longer + 512 * sequences > VEA_MAX_AXIS || sequences * sizes->heads > VEA_MAX_AXIS)
        return vea_fail(VEA_UNSUPPORTED, "%lld packed sequences are too many for one call: split them",
                        (long long)sequences);
    sizes->sequences = (int32_t)sequences;
    return VEA_OK;
}

static vea_status check_vector(const char *name, const vea_tensor *tensor, vea_dtype dtype, int32_t count,
                               const char *of) {
    if (!vea_given(tensor))
        return VEA_OK;
    VEA_TRY(vea_check_typed(name, tensor, dtype));
    if (tensor->rank != 1 || tensor->shape[0] != count)
        return vea_fail(VEA_INVALID, "%s has shape %s, and must have shape [%d]: one value for each %s", name,
                        vea_shape_text(tensor).text, count, of);
    return VEA_OK;
}

vea_status vea_pattern_check(const vea_pattern *pattern, vea_sizes *sizes) {
    VEA_CHECK_GIVEN(pattern);
    VEA_TRY(check_numbers(pattern));
    sizes->sequences = sizes->batch;
    if (vea_given(&pattern->cu_seqlens_q) || vea_given(&pattern->cu_seqlens_k))
        VEA_TRY(check_packing(pattern, sizes));
    VEA_TRY(check_vector("kv_lens", &pattern->kv_lens, VEA_I32, sizes->batch, "batch entry"));
    VEA_TRY(check_vector("q_lens", &pattern->q_lens, VEA_I32, sizes->batch, "batch entry"));
    VEA_TRY(check_vector("sinks", &pattern->sinks, VEA_F32, sizes->heads, "head"));
    return check_masks(pattern, sizes);
}

vea_status vea_pattern_check_apart(const char *name, const vea_tensor *output, const vea_pattern *pattern) {
    for (int32_t index = 0; index < VEA_PATTERN_TENSORS; index++)
        if (vea_given(vea_pattern_tensor(pattern, index)))
            VEA_TRY(vea_check_apart(name, output, fields[index].name, vea_pattern_tensor(pattern, index)));
    return VEA_OK;
}

uint32_t vea_pattern_features(const vea_pattern *pattern, const vea_sizes *sizes) {
    const bool limits = pattern->windowed && (pattern->window_left >= 0 || pattern->window_right >= 0);
    uint32_t features = (limits ? VEA_FEATURE_WINDOW : 0) | (pattern->softcap > 0 ? VEA_FEATURE_SOFTCAP : 0) |
                        (sizes->v_dim != sizes->head_dim ? VEA_FEATURE_V_DIM : 0);
    for (int32_t index = 0; index < VEA_PATTERN_TENSORS; index++)
        features |= vea_given(vea_pattern_tensor(pattern, index)) ? fields[index].feature : 0;
    return features;
}

/* ---- Reading ---- */

static const void *data_of(const vea_tensor *tensor) {
    return vea_given(tensor) ? tensor->data : NULL;
}

static void broadcast_strides(const vea_tensor *tensor, int64_t stride[4]) {
    for (int32_t axis = 0; vea_given(tensor) && axis < 4; axis++)
        stride[axis] = tensor->shape[axis] > 1 ? tensor->stride[axis] : 0;
}

static int32_t side_of(const vea_pattern *pattern, int32_t side, int32_t no_limit) {
    return pattern->windowed && side >= 0 ? vea_min(side, no_limit) : no_limit;
}

vea_mask vea_mask_of(const vea_pattern *pattern, const vea_sizes *sizes) {
    const int32_t no_limit = sizes->q_len > sizes->kv_len ? sizes->q_len : sizes->kv_len;
    vea_mask mask = {
        .batch = sizes->batch,
        .heads = sizes->heads,
        .kv_heads = sizes->kv_heads,
        .q_len = sizes->q_len,
        .kv_len = sizes->kv_len,
        .sequences = sizes->sequences,
        .left = side_of(pattern, pattern->window_left, no_limit),
        .right = pattern->causal ? 0 : side_of(pattern, pattern->window_right, no_limit),
        .from_end = pattern->causal != VEA_TOP_LEFT,
        .block_rows = block_rows_of(pattern),
        .block_keys = block_keys_of(pattern),
        .kv_lens = data_of(&pattern->kv_lens),
        .q_lens = data_of(&pattern->q_lens),
        .cu_seqlens_q = data_of(&pattern->cu_seqlens_q),
        .cu_seqlens_k = data_of(&pattern->cu_seqlens_k),
        .dense.data = data_of(&pattern->mask),
        .block_mask.data = data_of(&pattern->block_mask),
        .bias = {.data = data_of(&pattern->bias), .type = (int32_t)pattern->bias.dtype},
        .sinks = data_of(&pattern->sinks),
        .scale = pattern->scale,
        .softcap = pattern->softcap,
    };
    broadcast_strides(&pattern->mask, mask.dense.stride);
    broadcast_strides(&pattern->block_mask, mask.block_mask.stride);
    broadcast_strides(&pattern->bias, mask.bias.stride);
    return mask;
}

/* ---- Moving ---- */

static vea_dtype readable_dtype(vea_dtype dtype, bool keeps_f64) {
    return dtype == VEA_E4M3 || dtype == VEA_E5M2 || (dtype == VEA_F64 && !keeps_f64) ? VEA_F32 : dtype;
}

static bool is_in_place(const vea_tensor *tensor, vea_device device) {
    return vea_on_device(tensor, device) && (tensor->rank > 1 || vea_tensor_is_contiguous(tensor));
}

vea_status vea_pattern_check_readable(const vea_pattern *pattern, vea_device device) {
    for (int32_t index = 0; index < VEA_PATTERN_TENSORS; index++) {
        const vea_tensor *tensor = vea_pattern_tensor(pattern, index);
        if (vea_given(tensor) && !is_in_place(tensor, device))
            return vea_fail(VEA_INVALID, "on a stream, %s must be %son q's device", fields[index].name,
                            tensor->rank == 1 ? "contiguous and " : "");
    }
    if (readable_dtype(pattern->bias.dtype, false) != pattern->bias.dtype)
        return vea_fail(VEA_UNSUPPORTED, "on a stream, bias must have dtype f32, f16 or bf16");
    return VEA_OK;
}

static vea_status copy_tensor(const vea_tensor *tensor, vea_dtype dtype, vea_device device,
                              vea_tensor *copy) {
    if (tensor->dtype == dtype && is_in_place(tensor, device)) {
        *copy = *tensor;
        vea_tensor_retain(copy);
        return VEA_OK;
    }
    if (tensor->rank == 1)
        return vea_tensor_to(tensor, dtype, device, copy);
    const vea_tensor stored = vea_view_stored(*tensor);
    VEA_TRY(vea_tensor_to(&stored, dtype, device, copy));
    return vea_tensor_broadcast(copy, tensor, copy);
}

static vea_status copy_pattern(const vea_pattern *pattern, vea_device device, bool keeps_f64,
                               vea_pattern *copy) {
    *copy = *pattern;
    for (int32_t index = 0; index < VEA_PATTERN_TENSORS; index++)
        *tensor_at(copy, index) = (vea_tensor){0};
    for (int32_t index = 0; index < VEA_PATTERN_TENSORS; index++) {
        const vea_tensor *tensor = vea_pattern_tensor(pattern, index);
        if (vea_given(tensor))
            VEA_TRY(copy_tensor(tensor, readable_dtype(tensor->dtype, keeps_f64), device,
                                tensor_at(copy, index)));
    }
    return VEA_OK;
}

vea_status vea_pattern_to(const vea_pattern *pattern, vea_device device, vea_pattern *copy) {
    return copy_pattern(pattern, device, true, copy);
}

vea_status vea_pattern_for_kernels(const vea_pattern *pattern, vea_device device, vea_pattern *copy) {
    return copy_pattern(pattern, device, false, copy);
}

void vea_pattern_release(vea_pattern *pattern) {
    for (int32_t index = 0; index < VEA_PATTERN_TENSORS; index++)
        vea_tensor_release(tensor_at(pattern, index));
}

static void keep_range(vea_tensor *tensor, int32_t axis, vea_range range) {
    if (vea_given(tensor) && axis < tensor->rank && tensor->shape[axis] > 1)
        *tensor = vea_view_slice(*tensor, axis, range.from, range.to);
}

vea_pattern vea_pattern_part(const vea_pattern *pattern, vea_range batch, vea_range heads) {
    vea_pattern part = *pattern;
    for (int32_t index = 0; index < BY_BATCH_ENTRY; index++) {
        keep_range(tensor_at(&part, index), 0, batch);
        keep_range(tensor_at(&part, index), 1, heads);
    }
    keep_range(&part.sinks, 0, heads);
    return part;
}
