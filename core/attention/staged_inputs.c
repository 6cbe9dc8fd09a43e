#include "attention/staged_inputs.h"

#include "attention/checks.h"
#include "attention/plan.h"
#include "device/tile_map.h"
#include "fail.h"
#include "mask/pattern.h"
#include "quantize/gpu.h"
#include "tensor/borrowed.h"

/* Each part from `first` on but V, beside the caller's tensor for it, as views of one shape. */
static vea_status copy_all_but_v(const vea_staged *staged, const vea_inputs *inputs, vea_part first,
                                 bool staging) {
    for (vea_part part = first; part < VEA_INPUT_PARTS; part++) {
        if (part == VEA_PART_V || !vea_given(&staged->parts[part]))
            continue;
        const bool rows = part <= VEA_PART_K;
        const vea_tensor *given = vea_input_part(inputs, part);
        const vea_tensor theirs = rows ? vea_view_by_head(*given, inputs->layout) : *given;
        const vea_tensor ours = rows ? vea_view_slice(staged->parts[part], 3, 0, staged->plan.sizes.head_dim)
                                     : vea_view_as(staged->parts[part], theirs.rank, theirs.shape);
        VEA_TRY(staging ? vea_tensor_copy(&ours, &theirs) : vea_tensor_copy(&theirs, &ours));
    }
    return VEA_OK;
}

/* A view by head, of the tensor itself if it is on the device. Release `view` even after a failure. */
static vea_status bring(const vea_tensor *tensor, vea_layout layout, vea_device device, vea_tensor *view) {
    vea_tensor there = *tensor;
    if (vea_on_device(tensor, device))
        vea_tensor_retain(&there);
    else
        VEA_TRY(vea_tensor_to(tensor, tensor->dtype, device, &there));
    *view = vea_view_by_head(there, layout);
    return VEA_OK;
}

static vea_status stage_v(const vea_inputs *inputs, const vea_staged *staged) {
    const vea_tensor absent = {0};
    const vea_launch launch = vea_staged_launch(staged, &absent, &absent);
    vea_tensor v = {0};
    vea_status status = bring(&inputs->v, inputs->layout, staged->device, &v);
    if (status == VEA_OK)
        status = vea_sort_tiles_on_gpu(&launch, staged->device.index, NULL);
    if (status == VEA_OK)
        status = vea_move_v_on_gpu(&launch, &v, inputs->v_packed ? VEA_FROM_PACKED_V : VEA_FROM_V,
                                   staged->plan.geometry.tile_keys);
    vea_tensor_release(&v);
    return status;
}

vea_status vea_stage(const vea_variant *variant, const vea_inputs *inputs, vea_device device, int32_t splits,
                     vea_staged_inputs *copy) {
    *copy = (vea_staged_inputs){0};
    vea_staged *staged = &copy->staged;
    const bool for_model = device.kind == VEA_CPU;
    VEA_TRY(vea_plan_of_inputs(variant, inputs, &staged->plan));
    if (!for_model)
        VEA_TRY(vea_variant_supports(variant, device.index, NULL));
    VEA_TRY(vea_pattern_check_values(inputs->pattern, &staged->plan.sizes));
    VEA_TRY(vea_pattern_for_kernels(inputs->pattern, device, &copy->pattern));
    VEA_TRY(vea_staged_start(staged, variant, &copy->pattern, device, splits));

    /* A model reads Q, K and V where they are, if that is the host. */
    const vea_part first = for_model ? VEA_PART_Q_SCALE : VEA_PART_Q;
    for (vea_part part = 0; part < first; part++)
        VEA_TRY(bring(vea_input_part(inputs, part), inputs->layout, device, &staged->parts[part]));
    staged->v_packed = inputs->v_packed;
    for (vea_part part = first; part <= VEA_PART_KEY_OFFSET; part++)
        if (vea_given(vea_input_part(inputs, part)))
            vea_staged_describe(staged, part);
    vea_staged_describe_scratch(staged);
    VEA_TRY(vea_staged_allocate(staged));
    VEA_TRY(copy_all_but_v(staged, inputs, first, true));
    return for_model ? VEA_OK : stage_v(inputs, staged);
}

void vea_staged_inputs_release(vea_staged_inputs *copy) {
    vea_staged_release(&copy->staged);
    vea_pattern_release(&copy->pattern);
}

vea_status vea_unstage(const vea_staged *staged, const vea_inputs *inputs) {
    const vea_tensor absent = {0}, v = vea_view_by_head(inputs->v, inputs->layout);
    const vea_launch launch = vea_staged_launch(staged, &absent, &absent);
    VEA_TRY(copy_all_but_v(staged, inputs, VEA_PART_Q, false));
    return vea_move_v_on_gpu(&launch, &v, VEA_TO_V, staged->plan.geometry.tile_keys);
}
