/* vea_exact: checks the request, brings what it needs to the device, and hands it on. */
#include "device/exact.h"
#include "attention/checks.h"
#include "attention/problem_copy.h"
#include "cpu/rows.h"
#include "exact/cpu.h"
#include "fail.h"
#include "mask/pattern.h"
#include "tensor/borrowed.h"

/* Drops the batch entries and the groups of heads outside the selection, so that they are never copied. */
static void keep_selected(vea_problem *problem, vea_pattern *pattern, vea_sizes *sizes, vea_selection *only) {
    const int32_t group = sizes->heads / sizes->kv_heads, head_axis = vea_head_axis(problem->layout);
    const int32_t kv_from = only->heads.from / group, kv_to = (only->heads.to - 1) / group + 1;
    problem->q = vea_view_slice(problem->q, head_axis, kv_from * group, kv_to * group);
    problem->k = vea_view_slice(problem->k, head_axis, kv_from, kv_to);
    problem->v = vea_view_slice(problem->v, head_axis, kv_from, kv_to);
    problem->q = vea_view_slice(problem->q, 0, only->batch.from, only->batch.to);
    problem->k = vea_view_slice(problem->k, 0, only->batch.from, only->batch.to);
    problem->v = vea_view_slice(problem->v, 0, only->batch.from, only->batch.to);
    *pattern = vea_pattern_part(problem->pattern, only->batch, (vea_range){kv_from * group, kv_to * group});
    problem->pattern = pattern;

    sizes->batch = only->batch.to - only->batch.from;
    sizes->sequences = vea_given(&pattern->cu_seqlens_q) ? sizes->sequences : sizes->batch;
    sizes->kv_heads = kv_to - kv_from;
    sizes->heads = sizes->kv_heads * group;
    only->batch = (vea_range){0, sizes->batch};
    only->heads = (vea_range){only->heads.from - kv_from * group, only->heads.to - kv_from * group};
}

/* Release `copy`, `out` and `lse` even after a failure. */
static vea_status compute(const vea_problem *whole, vea_selection only, vea_device device,
                          vea_problem_copy *copy, vea_tensor *out, vea_tensor *lse) {
    vea_sizes sizes = {0};
    VEA_TRY(vea_problem_sizes(whole, &sizes));
    VEA_TRY(vea_pattern_check_values(whole->pattern, &sizes));
    only.tiles = (vea_range){0};
    VEA_TRY(vea_selection_resolve(&only, &sizes, 1));
    vea_problem problem = *whole;
    vea_pattern pattern;
    keep_selected(&problem, &pattern, &sizes, &only);

    const int64_t heads = only.heads.to - only.heads.from, rows = only.rows.to - only.rows.from;
    int64_t shape[4];
    vea_rows_shape(problem.layout, sizes.batch, heads, rows, sizes.v_dim, shape);
    VEA_TRY(vea_tensor_new(VEA_F64, device, 4, shape, out));
    VEA_TRY(vea_tensor_new(VEA_F64, device, 3, (int64_t[]){sizes.batch, heads, rows}, lse));
    VEA_TRY(vea_copy_problem(&problem, device, VEA_FOR_FP64, copy));
    const vea_mask mask = vea_mask_of(&copy->pattern, &sizes);
    return (device.kind == VEA_CPU ? vea_exact_on_cpu : vea_exact_on_gpu)(&copy->problem, &mask, &only, out,
                                                                          lse);
}

vea_status vea_exact(const vea_problem *problem, const vea_selection *only, vea_device device,
                     vea_tensor *out, vea_tensor *lse) {
    vea_problem_copy copy = {0};
    *out = *lse = (vea_tensor){0};
    const vea_status status = compute(problem, only ? *only : (vea_selection){0}, device, &copy, out, lse);
    vea_problem_copy_release(&copy);
    if (status != VEA_OK) {
        vea_tensor_release(out);
        vea_tensor_release(lse);
    }
    return status;
}
