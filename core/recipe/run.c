/* The calls that run a recipe: they check the request, bring the problem to the device, and make the results.
 */
#include "attention/checks.h"
#include "attention/problem_copy.h"
#include "fail.h"
#include "mask/pattern.h"
#include "recipe/arithmetic.h"
#include "recipe/cpu.h"
#include "recipe/gpu.h"
#include "recipe/planes.h"
#include "tensor/argument.h"
#include "tensor/borrowed.h"
#include "tensor/view.h"

_Static_assert((int)VEA_RECORDED_RECIPROCAL == VEA_RECIPROCAL,
               "the kernels' copy of the checkpoints' numbers");

typedef struct run {
    vea_recipe_setting setting;
    vea_sizes sizes;
    vea_problem_copy moved;
    vea_pattern on_host;
    vea_codebooks codebooks;
    vea_tensor codebooks_on_gpu;
    int64_t tiles[VEA_NEEDED + 1];
} run;

static void release(run *state) {
    vea_problem_copy_release(&state->moved);
    vea_pattern_release(&state->on_host);
    vea_tensor_release(&state->codebooks_on_gpu);
}

/* Points the rounders to a copy of their codebooks on the GPU. */
static vea_status send_codebooks(run *state, vea_device gpu) {
    vea_arithmetic *arithmetic = &state->setting.job.arithmetic;
    vea_rounder *rounders[] = {&arithmetic->q, &arithmetic->k, &arithmetic->p, &arithmetic->v,
                               &arithmetic->output};
    const vea_tensor all = {.data = &state->codebooks,
                            .dtype = VEA_U8,
                            .rank = 1,
                            .shape = {sizeof state->codebooks},
                            .stride = {1}};
    for (size_t i = 0; i < sizeof rounders / sizeof(vea_rounder *); i++) {
        if (!rounders[i]->levels)
            continue;
        if (!state->codebooks_on_gpu.data)
            VEA_TRY(vea_tensor_to(&all, VEA_U8, gpu, &state->codebooks_on_gpu));
        const ptrdiff_t offset = (const char *)rounders[i]->levels - (const char *)all.data;
        rounders[i]->levels = (const double *)((const char *)state->codebooks_on_gpu.data + offset);
    }
    return VEA_OK;
}

static vea_status fit_rope(vea_rope *rope, int32_t head_dim) {
    rope->dims = rope->is_on && rope->dims == 0 ? head_dim : rope->dims;
    if (rope->dims > head_dim || rope->dims % 2)
        return vea_fail(VEA_INVALID, "before_rope: dims must be even and at most the head size, %d, not %d",
                        head_dim, rope->dims);
    return VEA_OK;
}

static vea_status start(run *state, const vea_field *recipe, const vea_problem *problem, vea_device device) {
    vea_recipe_setting *setting = &state->setting;
    VEA_TRY(vea_arithmetic_of(recipe, &state->codebooks, &setting->job.arithmetic));
    VEA_TRY(vea_problem_sizes(problem, &state->sizes));
    VEA_TRY(fit_rope(&setting->job.arithmetic.rope, state->sizes.head_dim));
    if (device.kind != VEA_CPU) {
        VEA_TRY(vea_gpu_takes(&setting->job.arithmetic, device.index));
        VEA_TRY(send_codebooks(state, device));
    }
    VEA_TRY(vea_pattern_to(problem->pattern, vea_host, &state->on_host));
    VEA_TRY(vea_pattern_check_values(&state->on_host, &state->sizes));
    VEA_TRY(vea_copy_problem(problem, device, VEA_FOR_FP64, &state->moved));
    const vea_problem *moved = &state->moved.problem;
    setting->device = device;
    setting->tiles = state->tiles;
    setting->job.mask = vea_mask_of(&state->moved.pattern, &state->sizes);
    setting->host_mask = vea_mask_of(&state->on_host, &state->sizes);
    setting->operands[0] = vea_view_by_head(moved->q, moved->layout);
    setting->operands[1] = vea_view_by_head(moved->k, moved->layout);
    setting->operands[2] = vea_view_by_head(moved->v, moved->layout);
    return VEA_OK;
}

/* Takes what the caller's functions made. */
static vea_status take_functions(vea_recipe_setting *setting, const vea_recipe_options *options) {
    const vea_tensor *given[] = {&options->q, &options->k, &options->v};
    static const char *const names[] = {"the rounded q", "the rounded k", "the rounded v"};
    const vea_arithmetic *arithmetic = &setting->job.arithmetic;
    const vea_rounder *rounders[] = {&arithmetic->q, &arithmetic->k, &arithmetic->v};
    for (int32_t operand = 0; operand < 3; operand++) {
        const vea_tensor *tensor = given[operand];
        if (rounders[operand]->is_function != vea_given(tensor))
            return vea_fail(VEA_INVALID, "%s must be given if that stage is a function, and only then",
                            names[operand]);
        if (!vea_given(tensor))
            continue;
        VEA_TRY(vea_check_typed(names[operand], tensor, VEA_F64));
        VEA_TRY(vea_check_shape(names[operand], tensor, 4, setting->operands[operand].shape));
        if (!vea_tensor_is_contiguous(tensor) || !vea_on_device(tensor, options->device))
            return vea_fail(VEA_INVALID, "%s must be contiguous, and on the device that runs",
                            names[operand]);
        setting->given[operand] = tensor->data;
    }
    if (arithmetic->p.is_function != (options->p_function != NULL))
        return vea_fail(VEA_INVALID, "p_function must be given if p is a function, and only then");
    return VEA_OK;
}

static bool is_whole(vea_range range) {
    return range.from == 0 && range.to == 0;
}

static vea_status select_parts(const run *state, const vea_recipe_options *options, vea_run_result *result) {
    const int32_t tiles = vea_tile_count(&state->setting.job.arithmetic, state->sizes.kv_len);
    vea_selection *computed = &result->computed, *captured = &result->captured;
    *computed = options->only;
    computed->tiles = (vea_range){0};
    VEA_TRY(vea_selection_resolve(computed, &state->sizes, tiles));
    *captured = options->capture_selection;
    vea_range *inner[] = {&captured->batch, &captured->heads, &captured->rows};
    const vea_range outer[] = {computed->batch, computed->heads, computed->rows};
    for (int32_t axis = 0; axis < 3; axis++) {
        if (is_whole(*inner[axis]))
            *inner[axis] = outer[axis];
        if (inner[axis]->from < outer[axis].from || inner[axis]->to > outer[axis].to)
            return vea_fail(VEA_INVALID, "the capture's selection must lie within the part that is computed");
    }
    if (options->capture >> VEA_RECORDED_COUNT)
        return vea_fail(VEA_UNSUPPORTED, "a recipe has no kernel of its own, and so no clocks");
    return vea_selection_resolve(captured, &state->sizes, tiles);
}

static vea_window window_of(const vea_selection *part) {
    return (vea_window){part->batch.from, part->batch.to - part->batch.from,
                        part->heads.from, part->heads.to - part->heads.from,
                        part->rows.from,  part->rows.to - part->rows.from,
                        part->tiles.from, part->tiles.to - part->tiles.from};
}

static vea_status fill(const vea_tensor *tensor, double value) {
    return vea_tensor_copy(tensor, &(vea_tensor){.data = &value, .dtype = VEA_F64});
}

static vea_status make_checkpoints(run *state, uint32_t wanted, vea_run_result *result) {
    vea_recipe_job *job = &state->setting.job;
    const vea_window part = window_of(&result->captured);
    const int64_t keys = job->arithmetic.tile_keys, channels = state->sizes.v_dim;
    const int64_t columns[VEA_RECORDED_COUNT] = {
        [VEA_QK] = keys, [VEA_D] = 1, [VEA_P] = keys, [VEA_PV] = channels, [VEA_RO] = channels};
    for (int32_t name = 0; name < VEA_RECORDED_COUNT; name++) {
        if (!(wanted >> name & 1))
            continue;
        const bool by_tile = name != VEA_RECIPROCAL;
        const int64_t shape[] = {part.batches, part.heads, by_tile ? part.tiles : part.rows, part.rows,
                                 columns[name]};
        vea_tensor *tensor = &result->checkpoints[name];
        VEA_TRY(vea_tensor_new(VEA_F64, state->setting.device,
                               columns[name] ? 5
                               : by_tile     ? 4
                                             : 3,
                               shape, tensor));
        if (by_tile)
            VEA_TRY(fill(tensor, NAN));
        job->checkpoints[name] = tensor->data;
        job->captured = part;
    }
    return VEA_OK;
}

/* The output's scales may take in rows that are not wanted. */
static vea_selection needed_for(const run *state, vea_selection wanted) {
    const vea_rounder *output = &state->setting.job.arithmetic.output;
    if (output->scale != VEA_NO_SCALE &&
        (output->inner.rows != 1 || (output->has_outer && output->outer.rows != 1)))
        wanted.rows = (vea_range){0, state->sizes.q_len};
    return wanted;
}

static vea_status compute(run *state, const vea_problem *problem, const vea_recipe_options *options,
                          vea_run_result *result) {
    vea_recipe_job *job = &state->setting.job;
    vea_leave_exact(&job->arithmetic, options->left_exact);
    VEA_TRY(take_functions(&state->setting, options));
    VEA_TRY(select_parts(state, options, result));
    const vea_selection needed = needed_for(state, result->computed);
    const vea_window work = job->work = window_of(&needed);
    int64_t shape[4];
    vea_rows_shape(problem->layout, work.batches, work.heads, work.rows, state->sizes.v_dim, shape);
    VEA_TRY(vea_tensor_new(VEA_F64, options->device, 4, shape, &result->out));
    VEA_TRY(vea_tensor_new(VEA_F64, options->device, 3, (int64_t[]){work.batches, work.heads, work.rows},
                           &result->lse));
    if (job->mask.q_lens)
        VEA_TRY(fill(&result->lse, -INFINITY));
    VEA_TRY(make_checkpoints(state, options->capture, result));

    const vea_tensor out = vea_view_by_head(result->out, problem->layout);
    job->out = out.data;
    job->lse = result->lse.data;
    memcpy(job->out_stride, out.stride, sizeof job->out_stride);
    state->setting.allows_nonfinite = options->allows_nonfinite;
    VEA_TRY(vea_for_each_batch(
        &state->setting, options->device.kind == VEA_CPU ? vea_recipe_on_cpu : vea_recipe_on_gpu, options));
    const int64_t from = result->computed.rows.from - work.row_from,
                  to = result->computed.rows.to - work.row_from;
    result->out = vea_view_by_head(vea_view_slice(out, 2, from, to), problem->layout);
    result->lse = vea_view_slice(result->lse, 2, from, to);
    const int64_t skipped = state->tiles[VEA_NEGLIGIBLE];
    if (options->skipped)
        *options->skipped = skipped ? (double)skipped / (double)(skipped + state->tiles[VEA_NEEDED]) : 0;
    return VEA_OK;
}

/* The values are rounded already, so this changes none. */
static vea_status narrow(vea_tensor *out, vea_dtype dtype) {
    vea_tensor narrowed;
    VEA_TRY(vea_tensor_to(out, dtype, out->device, &narrowed));
    vea_tensor_release(out);
    *out = narrowed;
    return VEA_OK;
}

vea_status vea_recipe_run(const vea_field *recipe, const vea_problem *problem,
                          const vea_recipe_options *options, vea_run_result *result) {
    run state = {0};
    *result = (vea_run_result){0};
    VEA_CHECK_GIVEN(options);
    vea_status status = start(&state, recipe, problem, options->device);
    if (status == VEA_OK)
        status = compute(&state, problem, options, result);
    if (status == VEA_OK && state.setting.job.arithmetic.output.is_on)
        status = narrow(&result->out, state.setting.job.arithmetic.output.dtype);
    release(&state);
    if (status != VEA_OK)
        vea_run_result_release(result);
    return status;
}

vea_status vea_recipe_supports(const vea_field *recipe, int32_t gpu) {
    vea_codebooks codebooks;
    vea_arithmetic arithmetic;
    VEA_TRY(vea_arithmetic_of(recipe, &codebooks, &arithmetic));
    return vea_gpu_takes(&arithmetic, gpu);
}

/* The context is the three tensors to fill. */
static vea_status write_operands(const vea_recipe_batch *batch, const void *context) {
    const vea_tensor *const *targets = context;
    for (int32_t index = 0; index < batch->plane_count; index++) {
        const int32_t role = index % (VEA_FIRST_Q_PLANE + batch->group);
        const vea_tensor *target = targets[role == VEA_K_PLANE ? 1 : role == VEA_V_PLANE ? 2 : 0];
        vea_plane *plane = &batch->planes[index];
        plane->stored = NULL; /* so that nothing is restored */
        plane->target =
            (vea_matrix){(double *)target->data + vea_place_of(plane, 0, 0), plane->columns, 1, VEA_F64};
    }
    VEA_TRY(vea_prepare_on_cpu(batch));
    return vea_planes_write(batch->planes, batch->plane_count);
}

vea_status vea_recipe_operands(const vea_field *recipe, const vea_problem *problem, bool allows_nonfinite,
                               vea_tensor *q, vea_tensor *k, vea_tensor *v) {
    run state = {0};
    vea_tensor *const targets[] = {q, k, v};
    *q = *k = *v = (vea_tensor){0};
    vea_status status = start(&state, recipe, problem, vea_host);
    vea_leave_exact(&state.setting.job.arithmetic, UINT32_MAX);
    state.setting.allows_nonfinite = allows_nonfinite;
    for (int32_t operand = 0; operand < 3 && status == VEA_OK; operand++)
        status =
            vea_tensor_new(VEA_F64, vea_host, 4, state.setting.operands[operand].shape, targets[operand]);
    state.setting.job.work =
        (vea_window){.batches = state.sizes.batch, .heads = state.sizes.heads, .rows = state.sizes.q_len};
    if (status == VEA_OK)
        status = vea_for_each_batch(&state.setting, write_operands, targets);
    release(&state);
    for (int32_t operand = 0; operand < 3 && status != VEA_OK; operand++)
        vea_tensor_release(targets[operand]);
    return status;
}
