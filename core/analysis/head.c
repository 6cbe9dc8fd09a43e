#include "analysis/head.h"

#include <string.h>

#include "attention/plan.h"
#include "cpu/rows.h"
#include "cpu/tasks.h"
#include "fail.h"
#include "mask/pattern.h"
#include "tensor/argument.h"
#include "tensor/borrowed.h"

/* Where a head lies in its subject's tensors. */
typedef struct head_place {
    vea_sizes sizes;
    int32_t batch, head, kv_head;
} head_place;

static vea_range only(int32_t index) {
    return (vea_range){index, index + 1};
}

/* One head of q, k or v; packed V has its heads on the same axis. */
static vea_status take_rows(vea_tensor view, vea_layout layout, int32_t batch, int32_t head,
                            vea_tensor *part) {
    view = vea_view_slice(vea_view_slice(view, 0, batch, batch + 1), vea_head_axis(layout), head, head + 1);
    if (view.device.kind != VEA_CPU)
        return vea_tensor_to(&view, view.dtype, vea_host, part);
    vea_tensor_retain(&view);
    *part = view;
    return VEA_OK;
}

/* One head of a tensor that is [entries, heads, count], or flat. */
static vea_status take_scales(vea_tensor view, int32_t entries, vea_range wanted, int32_t heads, int32_t head,
                              vea_tensor *part) {
    if (!vea_given(&view))
        return VEA_OK;
    if (view.rank == 1) {
        const int64_t count = view.shape[0] / entries / heads, stride = view.stride[0];
        view.rank = 3;
        view.shape[2] = count;
        memcpy(view.stride, (int64_t[]){heads * count * stride, count * stride, stride}, 3 * sizeof stride);
    }
    view = vea_view_slice(vea_view_slice(view, 0, wanted.from, wanted.to), 1, head, head + 1);
    return vea_tensor_to(&view, view.dtype, vea_host, part);
}

static vea_status take_all_scales(const vea_inputs *whole, const head_place *at, vea_inputs *part) {
    const vea_sizes *sizes = &at->sizes;
    const struct {
        const vea_tensor *source;
        vea_tensor *target;
        bool of_queries, by_sequence;
    } scales[] = {
        {&whole->q_scale, &part->q_scale, true, false},
        {&whole->lse_offset, &part->lse_offset, true, false},
        {&whole->key_offset, &part->key_offset, true, false},
        {&whole->q_mean, &part->q_mean, true, true},
        {&whole->k_scale, &part->k_scale, false, false},
        {&whole->v_tile_scale, &part->v_tile_scale, false, false},
        {&whole->v_scale, &part->v_scale, false, true},
        {&whole->v_mean, &part->v_mean, false, true},
        {&whole->balance, &part->balance, false, true},
    };
    for (size_t i = 0; i < sizeof scales / sizeof scales[0]; i++) {
        const bool takes_all = scales[i].by_sequence && vea_given(&whole->pattern->cu_seqlens_q);
        VEA_TRY(take_scales(*scales[i].source, takes_all ? sizes->sequences : sizes->batch,
                            takes_all ? (vea_range){0, sizes->sequences} : only(at->batch),
                            scales[i].of_queries ? sizes->heads : sizes->kv_heads,
                            scales[i].of_queries ? at->head : at->kv_head, scales[i].target));
    }
    return VEA_OK;
}

static vea_status find_groups(const vea_inputs *whole, vea_head *head) {
    vea_inputs *part = &head->inputs;
    vea_quantize_plan plan;
    VEA_TRY(vea_plan_of_inputs(head->variant, whole, &plan));
    VEA_TRY(vea_inputs_granularity(head->variant, whole, &part->granularity, &part->q_granularity));
    head->q_scale = vea_row_scales_of(&part->q_scale, plan.q_groups);
    head->k_scale = vea_row_scales_of(&part->k_scale, plan.k_groups);
    head->v_tile_scale = vea_row_scales_of(&part->v_tile_scale, (vea_groups){plan.k_groups.span, 1, 1});
    return VEA_OK;
}

static vea_status take_inputs(const vea_inputs *whole, const head_place *at, vea_head *head) {
    vea_inputs *part = &head->inputs;
    if (!head->variant)
        return vea_fail(VEA_INVALID, "a subject with inputs needs a variant");
    *part = (vea_inputs){.rotated = whole->rotated,
                         .fast_cap = whole->fast_cap,
                         .v_packed = whole->v_packed,
                         .layout = whole->layout,
                         .q_groups = whole->q_groups,
                         .k_groups = whole->k_groups,
                         .pattern = &head->pattern};
    VEA_TRY(take_rows(whole->q, whole->layout, at->batch, at->head, &part->q));
    VEA_TRY(take_rows(whole->k, whole->layout, at->batch, at->kv_head, &part->k));
    VEA_TRY(take_rows(whole->v, whole->layout, at->batch, at->kv_head, &part->v));
    VEA_TRY(take_all_scales(whole, at, part));
    return find_groups(whole, head);
}

static vea_status take_problem(const vea_problem *whole, const head_place *at, vea_problem *part) {
    vea_sizes own = {0};
    VEA_TRY(vea_problem_sizes(whole, &own));
    if (memcmp(&own, &at->sizes, sizeof own) != 0)
        return vea_fail(VEA_INVALID, "the problem and the inputs have different sizes");
    part->layout = whole->layout;
    VEA_TRY(take_rows(whole->q, whole->layout, at->batch, at->head, &part->q));
    VEA_TRY(take_rows(whole->k, whole->layout, at->batch, at->kv_head, &part->k));
    return take_rows(whole->v, whole->layout, at->batch, at->kv_head, &part->v);
}

static vea_status take_pattern(const vea_pattern *whole, const head_place *at, vea_head *head) {
    head->sizes = at->sizes;
    head->sizes.batch = head->sizes.heads = head->sizes.kv_heads = 1;
    head->sizes.sequences = vea_given(&whole->cu_seqlens_q) ? at->sizes.sequences : 1;
    const vea_pattern own = vea_pattern_part(whole, only(at->batch), only(at->head));
    VEA_TRY(vea_pattern_to(&own, vea_host, &head->pattern));
    head->mask = vea_mask_of(&head->pattern, &head->sizes);

    vea_sizes group = head->sizes;
    group.heads = at->sizes.heads / at->sizes.kv_heads;
    const vea_range heads = {at->kv_head * group.heads, (at->kv_head + 1) * group.heads};
    const vea_pattern of_group = vea_pattern_part(whole, only(at->batch), heads);
    return vea_pattern_live_keys(&of_group, &group, &head->live);
}

static vea_status open_head(const vea_subject *subject, vea_head *head) {
    VEA_CHECK_GIVEN(subject);
    const vea_inputs *inputs = subject->inputs;
    head_place at = {.batch = subject->batch, .head = subject->head};
    if (!inputs && !subject->problem)
        return vea_fail(VEA_INVALID, "a subject needs inputs or a problem");
    VEA_TRY(inputs ? vea_inputs_sizes(inputs, &at.sizes) : vea_problem_sizes(subject->problem, &at.sizes));
    if (at.batch < 0 || at.batch >= at.sizes.batch || at.head < 0 || at.head >= at.sizes.heads)
        return vea_fail(VEA_INVALID, "there is no head %d in batch entry %d", at.head, at.batch);
    if (subject->tiles.from < 0 || subject->tiles.to < subject->tiles.from)
        return vea_fail(VEA_INVALID, "there are no tiles %d to %d", subject->tiles.from, subject->tiles.to);
    at.kv_head = at.head / (at.sizes.heads / at.sizes.kv_heads);
    vea_selection selection = {.rows = subject->rows};
    VEA_TRY(vea_selection_resolve(&selection, &at.sizes, 1));
    head->rows = selection.rows;
    head->tiles = subject->tiles.to ? subject->tiles : (vea_range){0, INT32_MAX};
    head->variant = subject->variant;
    if (head->variant)
        VEA_TRY(vea_variant_geometry(head->variant, at.sizes.head_dim, at.sizes.v_dim, &head->geometry));
    VEA_TRY(take_pattern(inputs ? inputs->pattern : subject->problem->pattern, &at, head));
    if (inputs)
        VEA_TRY(take_inputs(inputs, &at, head));
    return subject->problem ? take_problem(subject->problem, &at, &head->problem) : VEA_OK;
}

vea_status vea_with_head(const vea_subject *subject, vea_head_work *work, void *context) {
    vea_head head = {0};
    vea_status status = open_head(subject, &head);
    if (status == VEA_OK)
        status = work(&head, context);
    vea_inputs_release(&head.inputs);
    vea_pattern_release(&head.pattern);
    vea_tensor_release(&head.live);
    vea_tensor_release(&head.problem.q);
    vea_tensor_release(&head.problem.k);
    vea_tensor_release(&head.problem.v);
    return status;
}

vea_status vea_head_check_quantized(const vea_head *head) {
    return vea_head_has_inputs(head) ? VEA_OK : vea_fail(VEA_INVALID, "this analysis needs quantized inputs");
}
