#include "attention/granularity.h"

#include <math.h>
#include <string.h>

#include "attention/variant.h"
#include "attention/views.h"
#include "fail.h"

static const char *const names[VEA_GRANULARITY_COUNT] = {"auto", "block", "warp", "thread"};

static vea_status check_granularity(const vea_variant *variant, const vea_geometry *geometry,
                                    vea_granularity granularity) {
    if ((uint32_t)granularity >= VEA_GRANULARITY_COUNT)
        return vea_fail(VEA_INVALID, "there is no granularity %d", (int)granularity);
    if (granularity != VEA_GRANULARITY_AUTO && geometry->q_groups[granularity].span == 0)
        return vea_fail(VEA_UNSUPPORTED,
                        "'%s' does not take granularity '%s': quantize with its default, '%s'",
                        variant->info.name, names[granularity], names[variant->info.defaults.granularity]);
    return VEA_OK;
}

static vea_status check_factor(const char *name, double value) {
    if (isnormal((float)value) && value > 0)
        return VEA_OK;
    return vea_fail(VEA_INVALID, "%s is %g, and must be positive and within FP32's range", name, value);
}

vea_status vea_plan_quantization(const vea_variant *variant, const vea_problem *problem,
                                 const vea_quantize_options *options, vea_quantize_plan *plan) {
    vea_geometry geometry;
    VEA_TRY(vea_problem_sizes(problem, &plan->sizes));
    VEA_TRY(vea_variant_geometry(variant, plan->sizes.head_dim, &geometry));
    plan->options = options ? *options : variant->info.defaults;
    VEA_TRY(check_factor("v_range", plan->options.v_range));
    VEA_TRY(check_factor("q_clip", plan->options.q_clip));
    VEA_TRY(check_factor("k_clip", plan->options.k_clip));
    VEA_TRY(check_granularity(variant, &geometry, plan->options.granularity));
    if (plan->options.granularity == VEA_GRANULARITY_AUTO)
        plan->options.granularity = variant->info.defaults.granularity;
    plan->q_groups = geometry.q_groups[plan->options.granularity];
    plan->k_groups = geometry.k_groups[plan->options.granularity];
    return VEA_OK;
}

/* Do the scales have the count that `wanted` needs and, where it is known how they were `made`, its rows? */
static bool scales_suit(const vea_tensor *scales, int64_t heads, int32_t rows, vea_groups made,
                        vea_groups wanted) {
    if (wanted.span == 0 || vea_tensor_count(scales) != heads * vea_group_count(wanted, rows))
        return false;
    const bool one_group = made.ways == 1 && wanted.ways == 1 && rows <= made.span && rows <= wanted.span;
    return made.span == 0 || one_group || memcmp(&made, &wanted, sizeof made) == 0;
}

vea_status vea_match_granularity(const vea_variant *variant, const vea_inputs *inputs, const vea_sizes *sizes,
                                 const vea_geometry *geometry, vea_granularity *granularity) {
    VEA_TRY(check_granularity(variant, geometry, inputs->granularity));
    const int64_t heads = (int64_t)sizes->batch * sizes->heads,
                  kv_heads = (int64_t)sizes->batch * sizes->kv_heads;
    for (vea_granularity candidate = VEA_PER_BLOCK; candidate < VEA_GRANULARITY_COUNT; candidate++) {
        *granularity = candidate;
        if ((inputs->granularity == VEA_GRANULARITY_AUTO || inputs->granularity == candidate) &&
            scales_suit(&inputs->q_scale, heads, sizes->q_len, inputs->q_groups,
                        geometry->q_groups[candidate]) &&
            scales_suit(&inputs->k_scale, kv_heads, sizes->kv_len, inputs->k_groups,
                        geometry->k_groups[candidate]))
            return VEA_OK;
    }
    const vea_granularity expected =
        inputs->granularity ? inputs->granularity : variant->info.defaults.granularity;
    return vea_fail(VEA_INVALID,
                    "the groups of q_scale and k_scale (%lld and %lld a head) do not suit '%s', which takes "
                    "%lld and %lld a head at granularity '%s': quantize the problem for this variant",
                    (long long)(vea_tensor_count(&inputs->q_scale) / heads),
                    (long long)(vea_tensor_count(&inputs->k_scale) / kv_heads), variant->info.name,
                    (long long)vea_group_count(geometry->q_groups[expected], sizes->q_len),
                    (long long)vea_group_count(geometry->k_groups[expected], sizes->kv_len), names[expected]);
}

vea_status vea_inputs_granularity(const vea_variant *variant, const vea_inputs *inputs,
                                  vea_granularity *granularity) {
    vea_sizes sizes;
    vea_geometry geometry;
    VEA_TRY(vea_inputs_sizes(inputs, &sizes));
    VEA_TRY(vea_variant_geometry(variant, sizes.head_dim, &geometry));
    return vea_match_granularity(variant, inputs, &sizes, &geometry, granularity);
}
