#include "attention/guard.h"

#include <math.h>

#include "attention/plan.h"
#include "attention/workspace.h"
#include "device/source.h"
#include "fail.h"
#include "guard/full_shape.h"
#include "quantize/cpu.h"
#include "quantize/gpu.h"
#include "tensor/borrowed.h"
#include "variants/variant.h"

static const double int8_top = 127;
static const double f16_top = 0x1p19; /* scaled up to 2^15, its steps are 16 */

static vea_status plan_second(const vea_staged *first, const vea_problem *problem,
                              const vea_quantize_options *options, bool wants_lse, vea_staged *second) {
    vea_quantize_options own = *vea_hopper_qk16.info.defaults;
    own.smooth_k = options->smooth_k;
    VEA_TRY(vea_plan_checked(&vea_hopper_qk16, problem, &first->plan.sizes, &own, &second->plan));
    VEA_TRY(vea_staged_start(second, &vea_hopper_qk16, problem->pattern, first->device, first->splits));
    vea_choose_parts(second, problem, wants_lse);
    const vea_part of_first[] = {VEA_PART_V, VEA_PART_V_SCALE, VEA_PART_V_TILE_SCALE, VEA_PART_TILE_MAP,
                                 VEA_PART_SPLITS};
    for (size_t index = 0; index < sizeof of_first / sizeof of_first[0]; index++)
        second->parts[of_first[index]] = (vea_tensor){0};
    if (second->plan.keeps_qk)
        second->parts[VEA_PART_STATISTICS] = (vea_tensor){0};
    return VEA_OK;
}

vea_status vea_plan_guard(const vea_staged *first, const vea_problem *problem,
                          const vea_quantize_options *options, bool wants_lse, vea_guard_plan *guard) {
    *guard = (vea_guard_plan){.second = {.plan = first->plan, .device = first->device, .mask = first->mask}};
    if (!options->guard)
        return VEA_OK;
    VEA_TRY(vea_variant_takes(first->variant, VEA_FEATURE_GUARD));
    const bool has_int8 = first->plan.qk_dtype == VEA_I8;
    const int32_t head_dim = first->plan.sizes.head_dim;
    if (has_int8)
        VEA_TRY(plan_second(first, problem, options, wants_lse, &guard->second));
    vea_staged_describe(&guard->second, VEA_PART_GUARD);
    /* These options can bring large logits within INT8's reach, which the sample would not show. */
    const bool changes_qk = options->balance || options->rotate || options->smooth_q;
    guard->problem = problem;
    guard->v_range = (float)options->v_range;
    guard->fills_range = !options->one_pass;
    guard->screen = (vea_screen_job){
        .q = vea_floats_of(&problem->q, problem->layout),
        .k = vea_floats_of(&problem->k, problem->layout),
        .v = vea_floats_of(&problem->v, problem->layout),
        .sampled_limit = has_int8 && !changes_qk ? vea_guard_sampled_limit(head_dim) : INFINITY,
        .smooth_k = options->smooth_k,
        .smooth_v = options->smooth_v};
    guard->most_wide_slope = vea_has_16_bit_qk(problem) ? INFINITY : vea_guard_most_slope(head_dim, f16_top);
    return VEA_OK;
}

/* The first launch, with the second's Q and K. */
static vea_launch second_launch(const vea_staged *second, const vea_launch *first) {
    vea_launch launch = vea_staged_launch(second, &(vea_tensor){0}, &(vea_tensor){0});
    launch.v = first->v;
    launch.v_scale = first->v_scale;
    launch.v_mean = first->v_mean;
    launch.v_tile_scale = first->v_tile_scale;
    launch.tile_map = first->tile_map;
    launch.parts = first->parts;
    launch.capture = first->capture;
    launch.lse = first->lse;
    launch.out = first->out;
    launch.out_type = first->out_type;
    for (int32_t axis = 0; axis < 3; axis++)
        launch.out_stride[axis] = first->out_stride[axis];
    return launch;
}

vea_guarded_launches vea_guard_launches(const vea_guard_plan *guard, const vea_launch *first) {
    const bool has_int8 = !vea_has_wide_qk(first);
    vea_guarded_launches launches = {.has_int8 = has_int8,
                                     .int8 = *first,
                                     .qk16 = has_int8 ? second_launch(&guard->second, first) : *first,
                                     .screen = guard->screen};
    vea_guard_block *blocks = guard->second.parts[VEA_PART_GUARD].data;
    launches.screen.second_counter = guard->second.parts[VEA_PART_COUNTER].data;
    const int64_t count = vea_guard_block_count(&first->mask);
    uint32_t *found = (uint32_t *)(blocks + count);
    launches.int8.guard = launches.qk16.guard = (vea_guard){.blocks = blocks,
                                                            .found = found,
                                                            .v_sizes = (float *)(found + 1 + count),
                                                            .v_range = guard->v_range,
                                                            .fills_range = guard->fills_range};
    launches.int8.guard.most_slope = vea_guard_most_slope(first->head_dim, int8_top);
    launches.qk16.guard.most_slope = guard->most_wide_slope;
    vea_assign_blocks(&launches, false);
    return launches;
}

static bool has_second_codes(const vea_guard_plan *guard) {
    return vea_given(&guard->second.parts[VEA_PART_Q]) || vea_given(&guard->second.parts[VEA_PART_K]);
}

vea_status vea_quantize_second_on_gpu(const vea_guard_plan *guard, const vea_guarded_launches *launches,
                                      void *stream) {
    const vea_staged *second = &guard->second;
    if (!has_second_codes(guard))
        return VEA_OK;
    vea_launch launch = vea_staged_launch(second, &(vea_tensor){0}, &(vea_tensor){0});
    launch.tile_map = launches->qk16.tile_map;
    return vea_quantize_on_gpu(guard->problem, &second->plan, second->parts, &launch, stream, NULL, NULL);
}

/* ---- On the CPU ---- */

typedef struct guarded_operands {
    vea_operands int8, qk16, floats;
} guarded_operands;

static vea_launch full_launch(const vea_guarded_launches *launches) {
    vea_launch launch = launches->qk16;
    launch.wide_k.type = vea_full_type(&launches->screen);
    launch.q_scale.data = launch.k_scale.data = launch.lse_offset = NULL;
    launch.v_scale = launch.v_mean = launch.v_tile_scale = NULL;
    launch.splits = 1;
    launch.guard.needs = VEA_FULL_REASONS;
    launch.guard.skips = 0;
    return launch;
}

static vea_status run_each_precision(const vea_guarded_launches *launches, const guarded_operands *operands,
                                     const vea_window *work) {
    if (launches->has_int8)
        VEA_TRY(vea_model_run(&vea_hopper_arithmetic, &launches->int8, &operands->int8, work));
    VEA_TRY(vea_model_run(&vea_hopper_arithmetic, &launches->qk16, &operands->qk16, work));
    const vea_launch full = full_launch(launches);
    return vea_model_run(&vea_full_arithmetic, &full, &operands->floats, work);
}

vea_status vea_run_model(const vea_staged *first, const vea_guard_plan *guard, const vea_launch *launch,
                         const vea_operands *operands, const vea_window *work) {
    VEA_TRY(vea_variant_has_model(first->variant));
    if (!guard->problem)
        return vea_model_run(first->variant->arithmetic, launch, operands, work);
    if (has_second_codes(guard))
        VEA_TRY(vea_quantize_on_cpu(guard->problem, &guard->second.plan, guard->second.parts));
    guarded_operands all = {*operands, *operands, vea_problem_operands(guard->problem)};
    if (guard->second.variant) {
        const vea_operands own = vea_call_operands(&guard->second, guard->problem);
        all.qk16.q = own.q;
        all.qk16.k = own.k;
    }
    /* A block's checkpoints must be those of its last precision, so nothing is captured until that is known.
     */
    vea_launch uncaptured = *launch;
    uncaptured.capture = (vea_capture){0};
    vea_guarded_launches launches = vea_guard_launches(guard, &uncaptured);
    VEA_TRY(vea_model_screen(&launches.qk16, &launches.screen, &all.floats, work));
    VEA_TRY(run_each_precision(&launches, &all, work));
    const vea_capture *capture = &launch->capture;
    if (!(capture->qk || capture->m || capture->rescale || capture->d || capture->p || capture->pv ||
          capture->ro || capture->reciprocal))
        return VEA_OK;
    launches = vea_guard_launches(guard, launch);
    vea_assign_blocks(&launches, true);
    return run_each_precision(&launches, &all, work);
}
