#include "attention/staged.h"

#include <math.h>

#include "attention/plan.h"
#include "cpu/tasks.h"
#include "device/source.h"
#include "device/tile_map.h"
#include "fail.h"
#include "mask/pattern.h"
#include "quantize/gpu.h"
#include "tensor/borrowed.h"
#include "variants/variant.h"

vea_status vea_staged_start(vea_staged *staged, const vea_variant *variant, const vea_pattern *pattern,
                            vea_device device, int32_t splits) {
    staged->variant = variant;
    staged->device = device;
    staged->mask = vea_mask_of(pattern, &staged->plan.sizes);
    return vea_count_splits(variant, &staged->mask, staged->plan.padded_v_dim, splits, &staged->splits);
}

/* In place, since copies of whole tensors would take a third of a call's planning. */
static void describe(vea_tensor *tensor, vea_dtype dtype, vea_device device, int32_t rank,
                     const int64_t *shape) {
    tensor->data = NULL;
    tensor->storage = NULL;
    tensor->dtype = dtype;
    tensor->device = device;
    tensor->rank = rank;
    for (int64_t axis = rank - 1, stride = 1; axis >= 0; stride *= shape[axis--]) {
        tensor->shape[axis] = shape[axis];
        tensor->stride[axis] = stride;
    }
}

void vea_staged_describe(vea_staged *staged, vea_part part) {
    const vea_quantize_plan *plan = &staged->plan;
    const vea_sizes *sizes = &plan->sizes;
    const vea_mask *mask = &staged->mask;
    const bool on_host = staged->device.kind == VEA_CPU;
    const int64_t batch = sizes->batch, sequences = sizes->sequences, heads = sizes->heads,
                  kv_heads = sizes->kv_heads, tile = plan->geometry.tile_keys;
    const int64_t dim = on_host ? sizes->head_dim : plan->geometry.padded_dim;
    const int64_t tiles = vea_piece_count(mask, sizes->kv_len, (int32_t)tile);
#define DESCRIBE(type, ...) \
    describe(&staged->parts[part], (type), staged->device, \
             sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), (int64_t[]){__VA_ARGS__}); \
    return
    switch (part) {
    case VEA_PART_Q:
        DESCRIBE(plan->qk_dtype, batch, heads, sizes->q_len, dim);
    case VEA_PART_K:
        DESCRIBE(plan->qk_dtype, batch, kv_heads, sizes->kv_len, dim);
    case VEA_PART_V:
        DESCRIBE(VEA_E4M3, batch, kv_heads, on_host ? sizes->kv_len : plan->padded_v_dim,
                 on_host ? sizes->v_dim : tiles * tile);
    case VEA_PART_Q_SCALE:
        DESCRIBE(VEA_F32, batch, heads, vea_group_count(mask, plan->q_groups, sizes->q_len));
    case VEA_PART_K_SCALE:
        DESCRIBE(VEA_F32, batch, kv_heads, vea_group_count(mask, plan->k_groups, sizes->kv_len));
    case VEA_PART_V_TILE_SCALE:
        DESCRIBE(VEA_F32, batch, kv_heads, vea_piece_count(mask, sizes->kv_len, plan->k_groups.span));
    case VEA_PART_V_SCALE:
    case VEA_PART_V_MEAN:
        DESCRIBE(VEA_F32, sequences, kv_heads, sizes->v_dim);
    case VEA_PART_LSE_OFFSET:
        DESCRIBE(VEA_F32, batch, heads, sizes->q_len);
    case VEA_PART_KEY_OFFSET:
        DESCRIBE(VEA_F32, batch, heads, sizes->kv_len);
    case VEA_PART_Q_MEAN:
        DESCRIBE(VEA_F32, sequences, heads, sizes->head_dim);
    case VEA_PART_BALANCE:
        DESCRIBE(VEA_F32, sequences, kv_heads, sizes->head_dim);
    case VEA_PART_K_MEAN:
    case VEA_PART_Q_FACTORS:
        DESCRIBE(VEA_F32, sequences, kv_heads, plan->geometry.padded_dim);
    case VEA_PART_STATISTICS:
        DESCRIBE(VEA_U8, vea_statistics_bytes(mask, plan));
    case VEA_PART_TILE_MAP:
        DESCRIBE(VEA_U8, vea_tile_map_lay_out(mask, NULL, &(vea_tile_map){0}));
    case VEA_PART_GUARD:
        DESCRIBE(VEA_U8, vea_guard_bytes(mask, sizes->v_dim));
    case VEA_PART_SPLITS:
        DESCRIBE(VEA_F32, staged->splits, batch, heads, sizes->q_len, plan->padded_v_dim + VEA_PART_EXTRA);
    case VEA_PART_WORKSPACE: {
        const vea_launch launch = vea_staged_launch(staged, &(vea_tensor){0}, &(vea_tensor){0});
        DESCRIBE(VEA_U8, (int64_t)staged->variant->workspace_bytes(&launch) + 1); /* a part is never empty */
    }
    default:
        DESCRIBE(VEA_U32, 1);
    }
#undef DESCRIBE
}

void vea_staged_describe_quantized(vea_staged *staged) {
    const vea_quantize_plan *plan = &staged->plan;
    const vea_quantize_options *options = &plan->options;
    const bool centres_k = options->smooth_k && !plan->keeps_qk;
    const bool wanted[VEA_PART_STATISTICS + 1] = {
        [VEA_PART_V_MEAN] = options->smooth_v,
        [VEA_PART_LSE_OFFSET] = centres_k,
        [VEA_PART_V_TILE_SCALE] = plan->scales_v_tiles,
        [VEA_PART_KEY_OFFSET] = options->smooth_q,
        [VEA_PART_Q_MEAN] = options->smooth_q,
        [VEA_PART_BALANCE] = options->balance,
        [VEA_PART_K_MEAN] = centres_k,
        [VEA_PART_Q_FACTORS] = options->balance || options->rotate,
        [VEA_PART_STATISTICS] = staged->device.kind != VEA_CPU && !plan->kv_is_kept,
    };
    for (vea_part part = 0; part <= VEA_PART_STATISTICS; part++)
        if (part <= VEA_PART_V_SCALE || wanted[part])
            vea_staged_describe(staged, part);
}

void vea_staged_describe_scratch(vea_staged *staged) {
    if (staged->device.kind == VEA_CPU)
        return;
    vea_staged_describe(staged, VEA_PART_COUNTER);
    if (vea_has_mask_tensor(&staged->mask))
        vea_staged_describe(staged, VEA_PART_TILE_MAP);
    if (staged->splits > 1)
        vea_staged_describe(staged, VEA_PART_SPLITS);
    if (staged->variant->workspace_bytes)
        vea_staged_describe(staged, VEA_PART_WORKSPACE);
}

vea_status vea_staged_allocate(vea_staged *staged) {
    for (vea_tensor *part = staged->parts; part < staged->parts + VEA_PART_COUNT; part++) {
        const vea_tensor wanted = *part;
        if (vea_given(&wanted) && !wanted.data)
            VEA_TRY(vea_tensor_new(wanted.dtype, wanted.device, wanted.rank, wanted.shape, part));
    }
    return VEA_OK;
}

void vea_staged_release(vea_staged *staged) {
    for (int32_t part = 0; part < VEA_PART_COUNT; part++)
        vea_tensor_release(&staged->parts[part]);
}

static vea_floats wide_operand(const vea_staged *staged, vea_part part) {
    const vea_tensor *tensor = &staged->parts[part];
    if (!vea_given(tensor))
        return staged->unstaged[part];
    return tensor->dtype == VEA_I8 ? (vea_floats){0} : vea_floats_of(tensor, VEA_BHND);
}

static int32_t causal_kind(const vea_mask *mask) {
    return mask->right > 0 ? VEA_MASK_NONE : mask->from_end ? VEA_MASK_BOTTOM_RIGHT : VEA_MASK_TOP_LEFT;
}

/* The approximate tanh is off by up to 2^-16.4 of its result. Under a larger cap, that could show in P. */
static bool takes_fast_cap(const vea_staged *staged) {
    const double cap = staged->mask.softcap;
    return staged->plan.fast_cap && cap >= 1 && cap <= 512 && !vea_given(&staged->parts[VEA_PART_KEY_OFFSET]);
}

vea_launch vea_staged_launch(const vea_staged *staged, const vea_tensor *out, const vea_tensor *lse) {
    const vea_tensor *parts = staged->parts;
    const vea_quantize_plan *plan = &staged->plan;
    const vea_sizes *sizes = &plan->sizes;
    const bool is_wide = plan->qk_dtype != VEA_I8;
    const int32_t tile = plan->geometry.tile_keys;
    vea_launch launch = {
        .q = is_wide ? NULL : parts[VEA_PART_Q].data,
        .k = is_wide ? NULL : parts[VEA_PART_K].data,
        .v = parts[VEA_PART_V].data,
        .q_scale = vea_row_scales_of(&parts[VEA_PART_Q_SCALE], plan->q_groups),
        .k_scale = vea_row_scales_of(&parts[VEA_PART_K_SCALE], plan->k_groups),
        .v_scale = parts[VEA_PART_V_SCALE].data,
        .v_mean = parts[VEA_PART_V_MEAN].data,
        .lse_offset = parts[VEA_PART_LSE_OFFSET].data,
        .kv_lens = staged->mask.kv_lens,
        .out = out->data,
        .out_stride = {out->stride[0], out->stride[1], out->stride[2]},
        .lse = vea_given(lse) ? lse->data : NULL,
        .counter = parts[VEA_PART_COUNTER].data,
        .batch = sizes->batch,
        .heads = sizes->heads,
        .kv_heads = sizes->kv_heads,
        .q_len = sizes->q_len,
        .kv_len = sizes->kv_len,
        .head_dim = sizes->head_dim,
        .padded_dim = plan->geometry.padded_dim,
        .padded_keys = vea_piece_count(&staged->mask, sizes->kv_len, tile) * tile,
        .causal = causal_kind(&staged->mask),
        .log2_scale = (float)staged->mask.scale * (float)M_LOG2E,
        .mask = staged->mask,
        .v_dim = sizes->v_dim,
        .padded_v_dim = plan->padded_v_dim,
        .out_type = (int32_t)out->dtype,
        .splits = staged->splits,
        .wide_q = wide_operand(staged, VEA_PART_Q),
        .wide_k = wide_operand(staged, VEA_PART_K),
        .q_recipe = {.factors = parts[VEA_PART_Q_FACTORS].data,
                     .clip = (float)plan->options.q_clip,
                     .rotate = plan->options.rotate},
        .v_tile_scale = parts[VEA_PART_V_TILE_SCALE].data,
        .key_offset = parts[VEA_PART_KEY_OFFSET].data,
        .fast_cap = takes_fast_cap(staged),
        .parts = parts[VEA_PART_SPLITS].data,
        .workspace = parts[VEA_PART_WORKSPACE].data,
    };
    launch.k_scale.count = (int32_t)vea_group_count(&staged->mask, plan->k_groups, sizes->kv_len);
    if (vea_given(&parts[VEA_PART_TILE_MAP]))
        vea_tile_map_lay_out(&staged->mask, parts[VEA_PART_TILE_MAP].data, &launch.tile_map);
    return launch;
}
