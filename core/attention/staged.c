/* Staging is a handful of strided copies, so one piece of code serves the host and the GPU. */
#include "attention/staged.h"

#include <math.h>

#include "attention/checks.h"
#include "attention/granularity.h"
#include "attention/views.h"
#include "fail.h"

static vea_tensor described(vea_dtype dtype, vea_device device, int32_t rank, const int64_t *shape) {
    return vea_view_as((vea_tensor){.dtype = dtype, .device = device}, rank, shape);
}

static void describe_parts(vea_staged *staged, vea_device device, bool v_mean, bool lse_offset,
                           bool kv_lens) {
    const vea_sizes *sizes = &staged->sizes;
    const int64_t batch = sizes->batch, heads = sizes->heads, kv_heads = sizes->kv_heads;
    const int64_t dim = staged->geometry.padded_dim, tile = staged->geometry.tile_keys;
    const int64_t q_groups = vea_group_count(staged->q_groups, sizes->q_len);
    const int64_t k_groups = vea_group_count(staged->k_groups, sizes->kv_len);
    const int64_t padded_keys = vea_pieces(sizes->kv_len, tile) * tile;
    vea_tensor *parts = staged->parts;
    parts[VEA_STAGED_Q] = described(VEA_I8, device, 4, (int64_t[]){batch, heads, sizes->q_len, dim});
    parts[VEA_STAGED_K] = described(VEA_I8, device, 4, (int64_t[]){batch, kv_heads, sizes->kv_len, dim});
    parts[VEA_STAGED_V] = described(VEA_E4M3, device, 4, (int64_t[]){batch, kv_heads, dim, padded_keys});
    parts[VEA_STAGED_Q_SCALE] = described(VEA_F32, device, 3, (int64_t[]){batch, heads, q_groups});
    parts[VEA_STAGED_K_SCALE] = described(VEA_F32, device, 3, (int64_t[]){batch, kv_heads, k_groups});
    parts[VEA_STAGED_V_SCALE] = described(VEA_F32, device, 3, (int64_t[]){batch, kv_heads, sizes->head_dim});
    parts[VEA_STAGED_COUNTER] = described(VEA_U32, device, 1, (int64_t[]){1});
    if (v_mean)
        parts[VEA_STAGED_V_MEAN] = parts[VEA_STAGED_V_SCALE];
    if (lse_offset)
        parts[VEA_STAGED_LSE_OFFSET] = described(VEA_F32, device, 3, (int64_t[]){batch, heads, sizes->q_len});
    if (kv_lens)
        parts[VEA_STAGED_KV_LENS] = described(VEA_I32, device, 1, &batch);
}

vea_status vea_staged_describe(const vea_variant *variant, const vea_problem *problem,
                               const vea_quantize_plan *plan, vea_staged *staged) {
    *staged = (vea_staged){.sizes = plan->sizes,
                           .q_groups = plan->q_groups,
                           .k_groups = plan->k_groups,
                           .causal = problem->causal,
                           .scale = problem->scale};
    VEA_TRY(vea_variant_geometry(variant, plan->sizes.head_dim, &staged->geometry));
    describe_parts(staged, problem->q.device, plan->options.smooth_v, plan->options.smooth_k, false);
    return VEA_OK;
}

/* Packed V [batch, head, channel, position] or unpacked V [batch, head, key, channel], as one shape whose
 * last four axes are a run of 16 and the digits of position 4 * lane + 2 * half + b, key 8 * half + 2 * lane
 * + b. */
static vea_tensor by_position(vea_tensor v, bool packed) {
    if (!packed)
        v = vea_view_swap(v, 2, 3);
    const int64_t step = v.stride[3];
    const int64_t shape[] = {v.shape[3] / 16, 4, 2, 2};
    const int64_t steps[] = {16, packed ? 4 : 2, packed ? 2 : 8, 1};
    v.rank = 7;
    for (int32_t axis = 0; axis < 4; axis++) {
        v.shape[3 + axis] = shape[axis];
        v.stride[3 + axis] = steps[axis] * step;
    }
    return v;
}

static vea_status copy_view(vea_tensor target, vea_tensor source) {
    return vea_tensor_copy(&target, &source);
}

/* A new [batch, head, padded keys, channel] on packed V's device, in the keys' own order. */
static vea_status unpack(const vea_tensor *packed, vea_tensor *unpacked) {
    const vea_tensor swapped = vea_view_swap(*packed, 2, 3);
    VEA_TRY(vea_tensor_new(VEA_E4M3, packed->device, 4, swapped.shape, unpacked));
    return copy_view(by_position(*unpacked, false), by_position(*packed, true));
}

/* Copies the keys that count, and leaves the zeros behind them: a NaN there would poison the tensor cores. */
static vea_status copy_keys(const vea_tensor *target, const vea_tensor *source, int32_t kv_len,
                            const int32_t *kv_lens) {
    const int64_t batch = target->shape[0], step = kv_lens ? 1 : batch;
    for (int64_t from = 0; from < batch; from += step) {
        const int32_t keys = kv_lens ? kv_lens[from] : kv_len;
        if (keys > 0)
            VEA_TRY(copy_view(vea_view_slice(vea_view_slice(*target, 0, from, from + step), 2, 0, keys),
                              vea_view_slice(vea_view_slice(*source, 0, from, from + step), 2, 0, keys)));
    }
    return VEA_OK;
}

static vea_status stage_v(const vea_inputs *inputs, const int32_t *kv_lens, const vea_staged *staged) {
    const vea_tensor packed = vea_view_slice(staged->parts[VEA_STAGED_V], 2, 0, staged->sizes.head_dim);
    const vea_tensor given = vea_view_by_head(inputs->v, inputs->layout);
    vea_tensor unpacked = {0}, padded = {0};
    vea_status status = inputs->v_packed ? unpack(&given, &unpacked) : VEA_OK;
    if (status == VEA_OK)
        status = vea_tensor_new(VEA_E4M3, packed.device, 4, vea_view_swap(packed, 2, 3).shape, &padded);
    if (status == VEA_OK)
        status = copy_keys(&padded, inputs->v_packed ? &unpacked : &given, staged->sizes.kv_len, kv_lens);
    if (status == VEA_OK)
        status = copy_view(by_position(packed, true), by_position(padded, false));
    vea_tensor_release(&unpacked);
    vea_tensor_release(&padded);
    return status;
}

/* Each part from `first` on but V, beside the caller's tensor for it, as views of one shape. */
static vea_status copy_all_but_v(const vea_staged *staged, const vea_inputs *inputs, int32_t first,
                                 bool staging) {
    const vea_tensor *const given[VEA_STAGED_KV_LENS] = {
        &inputs->q,      &inputs->k,         NULL, &inputs->q_scale, &inputs->k_scale, &inputs->v_scale,
        &inputs->v_mean, &inputs->lse_offset};
    for (int32_t part = first; part < VEA_STAGED_KV_LENS; part++) {
        if (!given[part] || !vea_given(given[part]))
            continue;
        const bool rows = part <= VEA_STAGED_K;
        const vea_tensor theirs = rows ? vea_view_by_head(*given[part], inputs->layout) : *given[part];
        const vea_tensor ours = rows ? vea_view_slice(staged->parts[part], 3, 0, staged->sizes.head_dim)
                                     : vea_view_as(staged->parts[part], theirs.rank, theirs.shape);
        VEA_TRY(staging ? copy_view(ours, theirs) : copy_view(theirs, ours));
    }
    return VEA_OK;
}

/* A model reads Q, K and V where they are, if that is the host. */
static vea_status share_operands(const vea_inputs *inputs, vea_staged *staged) {
    const vea_tensor *const given[] = {&inputs->q, &inputs->k, &inputs->v};
    for (int32_t part = 0; part <= VEA_STAGED_V; part++) {
        vea_tensor on_host = *given[part];
        if (on_host.device.kind == VEA_CPU)
            vea_tensor_retain(&on_host);
        else
            VEA_TRY(vea_tensor_to(given[part], on_host.dtype, (vea_device){VEA_CPU, 0}, &on_host));
        staged->parts[part] = vea_view_by_head(on_host, inputs->layout);
    }
    staged->v_packed = inputs->v_packed;
    return VEA_OK;
}

static vea_status fill_parts(const vea_inputs *inputs, const vea_tensor *kv_lens, vea_staged *staged) {
    const bool for_model = staged->parts[VEA_STAGED_Q].device.kind == VEA_CPU;
    const int32_t first = for_model ? VEA_STAGED_V + 1 : 0;
    for (int32_t part = first; part < VEA_STAGED_COUNT; part++) {
        const vea_tensor wanted = staged->parts[part];
        if (vea_given(&wanted))
            VEA_TRY(
                vea_tensor_new(wanted.dtype, wanted.device, wanted.rank, wanted.shape, &staged->parts[part]));
    }
    if (vea_given(kv_lens))
        VEA_TRY(vea_tensor_copy(&staged->parts[VEA_STAGED_KV_LENS], kv_lens));
    VEA_TRY(copy_all_but_v(staged, inputs, first, true));
    return for_model ? share_operands(inputs, staged) : stage_v(inputs, kv_lens->data, staged);
}

vea_status vea_stage(const vea_variant *variant, const vea_inputs *inputs, vea_device device,
                     vea_staged *staged) {
    vea_granularity granularity;
    vea_tensor kv_lens;
    *staged = (vea_staged){.causal = inputs->causal, .scale = inputs->scale};
    VEA_TRY(vea_inputs_sizes(inputs, &staged->sizes));
    VEA_TRY(vea_variant_geometry(variant, staged->sizes.head_dim, &staged->geometry));
    VEA_TRY(vea_match_granularity(variant, inputs, &staged->sizes, &staged->geometry, &granularity));
    if (device.kind != VEA_CPU)
        VEA_TRY(vea_variant_supports(variant, device.index, NULL));
    staged->q_groups = staged->geometry.q_groups[granularity];
    staged->k_groups = staged->geometry.k_groups[granularity];
    VEA_TRY(vea_read_kv_lens(&inputs->kv_lens, &staged->sizes, &kv_lens));
    describe_parts(staged, device, vea_given(&inputs->v_mean), vea_given(&inputs->lse_offset),
                   vea_given(&kv_lens));
    const vea_status status = fill_parts(inputs, &kv_lens, staged);
    vea_tensor_release(&kv_lens);
    return status;
}

void vea_staged_release(vea_staged *staged) {
    for (int32_t part = 0; part < VEA_STAGED_COUNT; part++)
        vea_tensor_release(&staged->parts[part]);
}

vea_status vea_unstage(const vea_staged *staged, const vea_inputs *inputs) {
    VEA_TRY(copy_all_but_v(staged, inputs, 0, false));
    const vea_tensor packed = vea_view_slice(staged->parts[VEA_STAGED_V], 2, 0, staged->sizes.head_dim);
    const vea_tensor v = vea_view_by_head(inputs->v, inputs->layout);
    vea_tensor unpacked = {0};
    vea_status status = unpack(&packed, &unpacked);
    if (status == VEA_OK)
        status = copy_keys(&v, &unpacked, staged->sizes.kv_len, NULL);
    vea_tensor_release(&unpacked);
    return status;
}

vea_launch vea_staged_launch(const vea_staged *staged, const vea_tensor *out, const vea_tensor *lse) {
    const vea_tensor *parts = staged->parts;
    const vea_sizes *sizes = &staged->sizes;
    return (vea_launch){
        .q = parts[VEA_STAGED_Q].data,
        .k = parts[VEA_STAGED_K].data,
        .v = parts[VEA_STAGED_V].data,
        .q_scale = vea_row_scales_of(&parts[VEA_STAGED_Q_SCALE], staged->q_groups),
        .k_scale = vea_row_scales_of(&parts[VEA_STAGED_K_SCALE], staged->k_groups),
        .v_scale = parts[VEA_STAGED_V_SCALE].data,
        .v_mean = parts[VEA_STAGED_V_MEAN].data,
        .lse_offset = parts[VEA_STAGED_LSE_OFFSET].data,
        .kv_lens = parts[VEA_STAGED_KV_LENS].data,
        .out = out->data,
        .out_stride = {out->stride[0], out->stride[1], out->stride[2]},
        .lse = vea_given(lse) ? lse->data : NULL,
        .counter = parts[VEA_STAGED_COUNTER].data,
        .batch = sizes->batch,
        .heads = sizes->heads,
        .kv_heads = sizes->kv_heads,
        .q_len = sizes->q_len,
        .kv_len = sizes->kv_len,
        .head_dim = sizes->head_dim,
        .padded_dim = staged->geometry.padded_dim,
        .padded_keys = (int32_t)parts[VEA_STAGED_V].shape[3],
        .mask = (int32_t)staged->causal,
        .log2_scale = (float)staged->scale * (float)M_LOG2E,
    };
}
