#include "attention/plan.h"

#include <math.h>
#include <string.h>

#include "fail.h"
#include "mask/pattern.h"
#include "tensor/argument.h"
#include "tensor/borrowed.h"
#include "variants/variant.h"

static const vea_groups single_rows = {1, 1, 1};

const char *vea_granularity_name(vea_granularity granularity) {
    static const char *const names[VEA_PER_ROW + 1] = {"auto", "block", "warp",
                                                       "thread", [VEA_PER_ROW] = "row"};
    return (uint32_t)granularity <= VEA_PER_ROW ? names[granularity] : NULL;
}

int64_t vea_group_count(const vea_mask *mask, vea_groups groups, int32_t rows) {
    return (int64_t)vea_piece_count(mask, rows, groups.span) * groups.ways;
}

static vea_groups q_groups_at(const vea_geometry *geometry, vea_granularity granularity) {
    return granularity == VEA_PER_ROW ? single_rows : geometry->q_groups[granularity];
}

static vea_status check_granularity(const vea_variant *variant, const vea_geometry *geometry,
                                    vea_granularity granularity, bool of_q) {
    if ((uint32_t)granularity >= VEA_GRANULARITY_COUNT && !(of_q && granularity == VEA_PER_ROW))
        return vea_fail(VEA_INVALID, "there is no granularity %d", (int)granularity);
    if (granularity != VEA_GRANULARITY_AUTO && q_groups_at(geometry, granularity).span == 0)
        return vea_fail(VEA_UNSUPPORTED,
                        "'%s' does not take %sgranularity '%s': quantize with its default, '%s'",
                        variant->info.name, of_q ? "q_" : "", vea_granularity_name(granularity),
                        vea_granularity_name(variant->info.defaults->granularity));
    return VEA_OK;
}

static vea_status start_plan(const vea_variant *variant, const vea_pattern *pattern, uint32_t features,
                             vea_granularity granularity, vea_granularity q_granularity,
                             vea_quantize_plan *plan) {
    const vea_kernel_set *set = NULL;
    const bool own_q = q_granularity != VEA_GRANULARITY_AUTO && q_granularity != granularity;
    VEA_TRY(vea_variant_takes(variant,
                              vea_pattern_features(pattern, &plan->sizes) | features |
                                  (own_q && q_granularity == VEA_PER_ROW ? VEA_FEATURE_Q_GRANULARITY : 0)));
    VEA_TRY(vea_variant_kernels(variant, plan->sizes.head_dim, plan->sizes.v_dim, &set));
    plan->geometry = set->geometry;
    plan->padded_v_dim = set->padded_v_dim;
    VEA_TRY(check_granularity(variant, &plan->geometry, granularity, false));
    return check_granularity(variant, &plan->geometry, q_granularity, true);
}

static vea_status settle_groups(const vea_variant *variant, vea_granularity granularity,
                                vea_granularity q_granularity, vea_quantize_plan *plan) {
    plan->options.granularity = granularity;
    plan->options.q_granularity = q_granularity;
    plan->k_groups = plan->geometry.k_groups[granularity];
    plan->q_groups = q_groups_at(&plan->geometry, q_granularity);
    return vea_variant_takes(variant, q_granularity != granularity ? VEA_FEATURE_Q_GRANULARITY : 0);
}

/* ---- From a problem ---- */

static vea_status check_factor(const char *name, double value) {
    if (isnormal((float)value) && value > 0)
        return VEA_OK;
    return vea_fail(VEA_INVALID, "%s is %g, and must be positive and within FP32's range", name, value);
}

static vea_status check_options(const vea_variant *variant, const vea_quantize_options *options) {
    VEA_TRY(check_factor("v_range", options->v_range));
    VEA_TRY(check_factor("q_clip", options->q_clip));
    VEA_TRY(check_factor("k_clip", options->k_clip));
    if (variant->info.features & VEA_FEATURE_WIDE_QK && (options->q_clip != 1 || options->k_clip != 1))
        return vea_fail(VEA_UNSUPPORTED, "'%s' does not take %s: its Q and K are not integers",
                        variant->info.name, options->q_clip != 1 ? "q_clip" : "k_clip");
    return VEA_OK;
}

vea_status vea_plan_checked(const vea_variant *variant, const vea_problem *problem, const vea_sizes *sizes,
                            const vea_quantize_options *options, vea_quantize_plan *plan) {
    *plan = (vea_quantize_plan){.sizes = *sizes};
    VEA_TRY(vea_variant_takes(variant, 0));
    options = options ? options : variant->info.defaults;
    VEA_CHECK_GIVEN(options);
    plan->options = *options;
    const vea_granularity granularity =
        options->granularity ? options->granularity : variant->info.defaults->granularity;
    const uint32_t features =
        (options->balance ? VEA_FEATURE_BALANCE : 0) | (options->rotate ? VEA_FEATURE_ROTATE : 0) |
        (options->smooth_q ? VEA_FEATURE_SMOOTH_Q : 0) | (options->one_pass ? VEA_FEATURE_ONE_PASS : 0) |
        (options->guard ? VEA_FEATURE_GUARD : 0);
    VEA_TRY(start_plan(variant, problem->pattern, features, granularity, options->q_granularity, plan));
    VEA_TRY(check_options(variant, options));
    const bool is_wide = variant->info.features & VEA_FEATURE_WIDE_QK;
    plan->keeps_qk = is_wide && vea_has_16_bit_qk(problem);
    plan->scales_v_tiles = is_wide || options->one_pass;
    plan->fast_cap = variant->info.features & VEA_FEATURE_FAST_CAP && problem->pattern->softcap > 0;
    plan->qk_dtype = !is_wide ? VEA_I8 : plan->keeps_qk ? problem->q.dtype : VEA_F16;
    /* A model that needs balancing gains from a scale for each row too: a third of Pythia-160m's KL. */
    const vea_granularity usual_of_q = options->balance ? VEA_PER_ROW : granularity;
    return settle_groups(variant, granularity, options->q_granularity ? options->q_granularity : usual_of_q,
                         plan);
}

vea_status vea_plan_quantization(const vea_variant *variant, const vea_problem *problem,
                                 const vea_quantize_options *options, vea_quantize_plan *plan) {
    vea_sizes sizes;
    VEA_TRY(vea_problem_sizes(problem, &sizes));
    return vea_plan_checked(variant, problem, &sizes, options, plan);
}

/* ---- From inputs ---- */

/* Do the scales have the count that `wanted` needs and, where it is known how they were `made`, its rows? */
static bool scales_suit(const vea_tensor *scales, const vea_mask *mask, int32_t heads, int32_t rows,
                        vea_groups made, vea_groups wanted) {
    if (wanted.span == 0 ||
        vea_tensor_count(scales) != (int64_t)mask->batch * heads * vea_group_count(mask, wanted, rows))
        return false;
    const bool one_group = made.ways == 1 && wanted.ways == 1 && rows <= made.span && rows <= wanted.span;
    return made.span == 0 || one_group || memcmp(&made, &wanted, sizeof made) == 0;
}

static vea_status refuse_scales(const vea_variant *variant, const vea_inputs *inputs, const vea_mask *mask,
                                const vea_geometry *geometry) {
    const vea_granularity of_k =
        inputs->granularity ? inputs->granularity : variant->info.defaults->granularity;
    const vea_granularity of_q = inputs->q_granularity ? inputs->q_granularity : of_k;
    return vea_fail(
        VEA_INVALID,
        "the groups of q_scale and k_scale (%lld and %lld a head) do not suit '%s', which takes "
        "%lld and %lld a head at granularity '%s': quantize the problem for this variant",
        (long long)(vea_tensor_count(&inputs->q_scale) / mask->batch / mask->heads),
        (long long)(vea_tensor_count(&inputs->k_scale) / mask->batch / mask->kv_heads), variant->info.name,
        (long long)vea_group_count(mask, q_groups_at(geometry, of_q), mask->q_len),
        (long long)vea_group_count(mask, geometry->k_groups[of_k], mask->kv_len), vea_granularity_name(of_k));
}

/* Unless the inputs say otherwise, Q has K's granularity, or else a scale for each row. */
static vea_status match_granularity(const vea_variant *variant, const vea_inputs *inputs,
                                    vea_quantize_plan *plan) {
    const vea_mask mask = vea_mask_of(inputs->pattern, &plan->sizes);
    const vea_geometry *geometry = &plan->geometry;
    const int32_t rounds = variant->info.features & VEA_FEATURE_Q_GRANULARITY ? 2 : 1;
    for (int32_t round = 0; round < rounds; round++) {
        for (vea_granularity of_k = VEA_PER_BLOCK; of_k < VEA_GRANULARITY_COUNT; of_k++) {
            const vea_granularity of_q = inputs->q_granularity ? inputs->q_granularity
                                         : round               ? VEA_PER_ROW
                                                               : of_k;
            if ((inputs->granularity == VEA_GRANULARITY_AUTO || inputs->granularity == of_k) &&
                scales_suit(&inputs->q_scale, &mask, mask.heads, mask.q_len, inputs->q_groups,
                            q_groups_at(geometry, of_q)) &&
                scales_suit(&inputs->k_scale, &mask, mask.kv_heads, mask.kv_len, inputs->k_groups,
                            geometry->k_groups[of_k]))
                return settle_groups(variant, of_k, of_q, plan);
        }
    }
    return refuse_scales(variant, inputs, &mask, geometry);
}

vea_status vea_plan_of_inputs(const vea_variant *variant, const vea_inputs *inputs, vea_quantize_plan *plan) {
    *plan = (vea_quantize_plan){0};
    VEA_TRY(vea_inputs_sizes(inputs, &plan->sizes));
    VEA_TRY(vea_variant_takes(variant, 0));
    plan->qk_dtype = inputs->q.dtype;
    plan->fast_cap = inputs->fast_cap && inputs->pattern->softcap > 0;
    const bool is_wide = variant->info.features & VEA_FEATURE_WIDE_QK;
    if (is_wide == (plan->qk_dtype == VEA_I8))
        return vea_fail(VEA_INVALID,
                        "q has dtype %s, and must be %s for '%s': quantize the problem for this variant",
                        vea_dtype_name(plan->qk_dtype), is_wide ? "f16 or bf16" : "i8", variant->info.name);
    const uint32_t features = (vea_given(&inputs->key_offset) ? VEA_FEATURE_SMOOTH_Q : 0) |
                              (vea_given(&inputs->v_tile_scale) ? VEA_FEATURE_ONE_PASS : 0) |
                              (plan->fast_cap ? VEA_FEATURE_FAST_CAP : 0);
    VEA_TRY(start_plan(variant, inputs->pattern, features, inputs->granularity, inputs->q_granularity, plan));
    VEA_TRY(match_granularity(variant, inputs, plan));
    const int64_t tiles = vea_tensor_count(&inputs->k_scale) / plan->k_groups.ways;
    if (vea_given(&inputs->v_tile_scale) && vea_tensor_count(&inputs->v_tile_scale) != tiles)
        return vea_fail(VEA_INVALID, "v_tile_scale has %lld scales, and must have %lld: one for each %d keys",
                        (long long)vea_tensor_count(&inputs->v_tile_scale), (long long)tiles,
                        plan->k_groups.span);
    return VEA_OK;
}

vea_status vea_inputs_granularity(const vea_variant *variant, const vea_inputs *inputs,
                                  vea_granularity *granularity, vea_granularity *q_granularity) {
    vea_quantize_plan plan;
    VEA_TRY(vea_plan_of_inputs(variant, inputs, &plan));
    *granularity = plan.options.granularity;
    *q_granularity = plan.options.q_granularity;
    return VEA_OK;
}
