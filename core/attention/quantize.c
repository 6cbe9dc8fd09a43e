/* Quantizing into new inputs. */
#include <math.h>

#include "attention/checks.h"
#include "attention/plan.h"
#include "attention/problem_copy.h"
#include "attention/staged_inputs.h"
#include "device/tile_map.h"
#include "fail.h"
#include "quantize/cpu.h"
#include "quantize/gpu.h"
#include "tensor/argument.h"
#include "tensor/borrowed.h"

/* Q, K and V are new in the problem's layout. The others are the staged parts themselves. */
static vea_status new_operands(const vea_problem *problem, vea_staged *staged, vea_inputs *inputs) {
    const vea_tensor *const floats[] = {&problem->q, &problem->k, &problem->v};
    for (vea_part part = 0; part <= VEA_PART_V; part++) {
        vea_tensor *codes = (vea_tensor *)vea_input_part(inputs, part);
        VEA_TRY(vea_tensor_new(staged->parts[part].dtype, staged->device, 4, floats[part]->shape, codes));
        if (staged->device.kind == VEA_CPU) {
            staged->parts[part] = vea_view_by_head(*codes, problem->layout);
            vea_tensor_retain(codes);
        }
    }
    return VEA_OK;
}

static vea_status quantize_on_gpu(const vea_problem *problem, const vea_staged *staged,
                                  const vea_inputs *inputs) {
    const vea_tensor absent = {0};
    const vea_launch launch = vea_staged_launch(staged, &absent, &absent);
    VEA_TRY(vea_sort_tiles_on_gpu(&launch, staged->device.index, NULL));
    VEA_TRY(vea_quantize_on_gpu(problem, &staged->plan, staged->parts, &launch, NULL, NULL, NULL));
    return vea_unstage(staged, inputs);
}

static vea_status quantize(const vea_variant *variant, const vea_problem *problem, vea_staged *staged,
                           vea_inputs *inputs) {
    VEA_TRY(vea_staged_start(staged, variant, problem->pattern, problem->q.device, 1));
    vea_staged_describe_quantized(staged);
    vea_staged_describe_scratch(staged);
    VEA_TRY(new_operands(problem, staged, inputs));
    VEA_TRY(vea_staged_allocate(staged));
    for (vea_part part = VEA_PART_Q_SCALE; part < VEA_INPUT_PARTS; part++) {
        *(vea_tensor *)vea_input_part(inputs, part) = staged->parts[part];
        vea_tensor_retain(&staged->parts[part]);
    }
    return staged->device.kind == VEA_CPU ? vea_quantize_on_cpu(problem, &staged->plan, staged->parts)
                                          : quantize_on_gpu(problem, staged, inputs);
}

static vea_status all_finite(const vea_tensor *scales, bool *finite) {
    vea_tensor on_cpu = {0};
    const vea_status status = vea_tensor_to(scales, VEA_F32, vea_host, &on_cpu);
    const int64_t count = status == VEA_OK ? vea_tensor_count(scales) : 0;
    for (int64_t index = 0; index < count; index++)
        *finite &= isfinite(((const float *)on_cpu.data)[index]) != 0;
    vea_tensor_release(&on_cpu);
    return status;
}

/* Any non-finite input shows in the scales, so the inputs themselves are searched only then. */
static vea_status refuse_nonfinite(const vea_problem *problem, const vea_sizes *sizes,
                                   const vea_inputs *inputs) {
    bool finite = true;
    for (vea_part part = VEA_PART_Q_SCALE; part <= VEA_PART_V_SCALE; part++)
        VEA_TRY(all_finite(vea_input_part(inputs, part), &finite));
    if (vea_given(&inputs->v_tile_scale))
        VEA_TRY(all_finite(&inputs->v_tile_scale, &finite));
    if (finite)
        return VEA_OK;
    vea_problem_copy on_cpu;
    vea_status status = vea_copy_problem(problem, vea_host, VEA_FOR_VARIANTS, &on_cpu);
    if (status == VEA_OK)
        status = vea_refuse_nonfinite(&on_cpu.problem, sizes);
    vea_problem_copy_release(&on_cpu);
    VEA_TRY(status);
    return vea_fail(VEA_INVALID,
                    "quantizing overflows FP32: q, k or v is too large, or a clip or v_range too extreme");
}

vea_status vea_quantize(const vea_variant *variant, const vea_problem *problem,
                        const vea_quantize_options *options, vea_inputs *inputs) {
    VEA_CHECK_GIVEN(inputs);
    *inputs = (vea_inputs){0};
    vea_staged staged = {0};
    const vea_quantize_plan *plan = &staged.plan;
    VEA_TRY(vea_plan_quantization(variant, problem, options, &staged.plan));
    VEA_TRY(vea_pattern_check_values(problem->pattern, &plan->sizes));
    *inputs = (vea_inputs){.rotated = plan->options.rotate,
                           .fast_cap = plan->fast_cap,
                           .layout = problem->layout,
                           .granularity = plan->options.granularity,
                           .q_groups = plan->q_groups,
                           .k_groups = plan->k_groups,
                           .pattern = problem->pattern};
    if (plan->options.q_granularity != plan->options.granularity)
        inputs->q_granularity = plan->options.q_granularity;
    vea_problem_copy readable;
    vea_status status = vea_copy_problem(problem, problem->q.device, VEA_FOR_VARIANTS, &readable);
    if (status == VEA_OK)
        status = quantize(variant, &readable.problem, &staged, inputs);
    vea_staged_release(&staged);
    vea_problem_copy_release(&readable);
    if (status == VEA_OK)
        status = refuse_nonfinite(problem, &plan->sizes, inputs);
    if (status != VEA_OK)
        vea_inputs_release(inputs);
    return status;
}
