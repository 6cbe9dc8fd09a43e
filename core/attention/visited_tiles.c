/* Which tiles a run visits. */
#include "attention/plan.h"
#include "attention/staged_inputs.h"
#include "cpu/tasks.h"
#include "fail.h"
#include "mask/pattern.h"
#include "tensor/argument.h"
#include "tensor/borrowed.h"
#include "variants/variant.h"

/* Only a bias makes the tiles depend on Q and K. Release `copy` even after a failure. */
static vea_status stage_for_visits(const vea_variant *variant, const vea_inputs *inputs,
                                   vea_staged_inputs *copy) {
    VEA_TRY(vea_plan_of_inputs(variant, inputs, &copy->staged.plan));
    if (vea_given(&inputs->pattern->bias))
        return vea_stage(variant, inputs, vea_host, 1, copy);
    VEA_TRY(vea_pattern_check_values(inputs->pattern, &copy->staged.plan.sizes));
    VEA_TRY(vea_pattern_for_kernels(inputs->pattern, vea_host, &copy->pattern));
    return vea_staged_start(&copy->staged, variant, &copy->pattern, vea_host, 1);
}

vea_status vea_visited_tiles(const vea_variant *variant, const vea_inputs *inputs, const vea_selection *part,
                             vea_tensor *kinds) {
    vea_staged_inputs copy = {0};
    const vea_quantize_plan *plan = &copy.staged.plan;
    vea_selection resolved = part ? *part : (vea_selection){0};
    *kinds = (vea_tensor){0};
    vea_status status = stage_for_visits(variant, inputs, &copy);
    if (status == VEA_OK)
        status = vea_selection_resolve(&resolved, &plan->sizes,
                                       (int32_t)vea_pieces(plan->sizes.kv_len, plan->geometry.tile_keys));
    if (status == VEA_OK && !variant->arithmetic) {
        status = vea_pattern_tiles(inputs->pattern, &plan->sizes, plan->geometry.block_rows,
                                   plan->geometry.tile_keys, part, kinds);
    } else if (status == VEA_OK) {
        const vea_tensor absent = {0};
        const vea_launch launch = vea_staged_launch(&copy.staged, &absent, &absent);
        const vea_operands operands = vea_staged_operands(&copy.staged);
        status = vea_model_visits(variant->arithmetic, &launch, &operands, &resolved, kinds);
    }
    vea_staged_inputs_release(&copy);
    return status;
}
