/* Everything about a problem or its inputs that can be checked without reading their values. */
#include "attention/checks.h"

#include "cpu/rows.h"
#include "cpu/tasks.h"
#include "fail.h"
#include "mask/pattern.h"
#include "tensor/argument.h"
#include "tensor/borrowed.h"

// clang-format off
#define FIELD(name) {#name, offsetof(vea_inputs, name)}
// clang-format on

static const struct {
    const char *name;
    size_t offset;
} fields[VEA_INPUT_PARTS] = {FIELD(q),          FIELD(k),          FIELD(v),
                             FIELD(q_scale),    FIELD(k_scale),    FIELD(v_scale),
                             FIELD(v_mean),     FIELD(lse_offset), FIELD(v_tile_scale),
                             FIELD(key_offset), FIELD(q_mean),     FIELD(balance)};

const vea_tensor *vea_input_part(const vea_inputs *inputs, vea_part part) {
    return (const vea_tensor *)((const char *)inputs + fields[part].offset);
}

const char *vea_input_name(vea_part part) {
    return fields[part].name;
}

void vea_inputs_release(vea_inputs *inputs) {
    for (vea_part part = 0; part < VEA_INPUT_PARTS; part++)
        vea_tensor_release((vea_tensor *)vea_input_part(inputs, part));
}

void vea_rows_shape(vea_layout layout, int64_t batch, int64_t heads, int64_t rows, int64_t head_dim,
                    int64_t shape[4]) {
    shape[0] = batch;
    shape[1] = layout == VEA_BNHD ? rows : heads;
    shape[2] = layout == VEA_BNHD ? heads : rows;
    shape[3] = head_dim;
}

static vea_status check_beside_q(const char *name, const vea_tensor *tensor, const vea_tensor *q) {
    if (vea_on_device(tensor, q->device))
        return VEA_OK;
    return vea_fail(VEA_INVALID, "%s is on another device (%s) than q (%s): move them to one device", name,
                    tensor->device.kind == VEA_CPU ? "cpu" : "cuda",
                    q->device.kind == VEA_CPU ? "cpu" : "cuda");
}

/* What problems and inputs have in common. The views and dtypes of q, k and v are already checked. */
static vea_status check_attention(const vea_problem *problem, bool v_packed, vea_sizes *sizes) {
    const vea_layout layout = problem->layout;
    if ((uint32_t)layout > VEA_BNHD)
        return vea_fail(VEA_INVALID, "unknown layout");
    const vea_tensor *flat = problem->q.rank != 4 ? &problem->q : problem->k.rank != 4 ? &problem->k : NULL;
    if (flat)
        return vea_fail(VEA_INVALID, "%s has shape %s, and must have 4 dimensions: %s",
                        flat == &problem->q ? "q" : "k", vea_shape_text(flat).text,
                        layout == VEA_BNHD ? "[batch, rows, heads, head size]"
                                           : "[batch, heads, rows, head size]");

    const int64_t *q = problem->q.shape, *k = problem->k.shape;
    const int32_t head_axis = vea_head_axis(layout), row_axis = vea_row_axis(layout);
    const int64_t v_dim = problem->v.rank == 4 ? problem->v.shape[v_packed ? row_axis : 3] : q[3];
    *sizes =
        (vea_sizes){(int32_t)q[0],        (int32_t)q[head_axis], (int32_t)k[head_axis], (int32_t)q[row_axis],
                    (int32_t)k[row_axis], (int32_t)q[3],         (int32_t)v_dim,        (int32_t)q[0]};
    if (k[0] != q[0] || k[3] != q[3])
        return vea_fail(VEA_INVALID, "q has shape %s and k has shape %s: their %s must be equal",
                        vea_shape_text(&problem->q).text, vea_shape_text(&problem->k).text,
                        k[0] != q[0] ? "batch" : "head size");
    if (sizes->heads % sizes->kv_heads)
        return vea_fail(VEA_INVALID,
                        "%d query heads cannot share %d KV heads: heads must be a multiple of kv_heads",
                        sizes->heads, sizes->kv_heads);
    if ((int64_t)sizes->batch * sizes->heads > VEA_MAX_AXIS)
        return vea_fail(VEA_UNSUPPORTED, "batch times heads is over 2^30: split the batch");

    int64_t v_shape[4];
    if (v_packed)
        vea_rows_shape(layout, sizes->batch, sizes->kv_heads, v_dim,
                       vea_pieces(sizes->kv_len, VEA_PACKED_KEY_UNIT) * VEA_PACKED_KEY_UNIT, v_shape);
    else
        vea_rows_shape(layout, sizes->batch, sizes->kv_heads, sizes->kv_len, v_dim, v_shape);
    VEA_TRY(vea_check_shape(v_packed ? "packed v" : "v", &problem->v, 4, v_shape));
    VEA_TRY(check_beside_q("k", &problem->k, &problem->q));
    VEA_TRY(check_beside_q("v", &problem->v, &problem->q));
    return vea_pattern_check(problem->pattern, sizes);
}

vea_status vea_problem_sizes(const vea_problem *problem, vea_sizes *sizes) {
    VEA_CHECK_GIVEN(problem);
    VEA_TRY(vea_check_floats("q", &problem->q));
    VEA_TRY(vea_check_floats("k", &problem->k));
    VEA_TRY(vea_check_floats("v", &problem->v));
    return check_attention(problem, false, sizes);
}

/* f32 of that shape, or flat with as many. A last size of 0 is any: the variant decides. */
static vea_status check_per_head(const char *name, const vea_tensor *tensor, const vea_tensor *q,
                                 const int64_t wanted[3]) {
    VEA_TRY(vea_check_typed(name, tensor, VEA_F32));
    VEA_TRY(check_beside_q(name, tensor, q));
    const int64_t heads = wanted[0] * wanted[1];
    const int64_t last = wanted[2]           ? wanted[2]
                         : tensor->rank == 3 ? tensor->shape[2]
                                             : vea_pieces(vea_tensor_count(tensor), heads);
    if (tensor->rank == 1 && tensor->shape[0] == heads * last)
        return VEA_OK;
    return vea_check_shape(name, tensor, 3, (int64_t[]){wanted[0], wanted[1], last});
}

vea_status vea_inputs_sizes(const vea_inputs *inputs, vea_sizes *sizes) {
    VEA_CHECK_GIVEN(inputs);
    const vea_tensor *q = &inputs->q;
    const bool is_wide = (q->dtype == VEA_F16 || q->dtype == VEA_BF16) && inputs->k.dtype != VEA_I8;
    VEA_TRY(vea_check_typed("q", q, is_wide ? q->dtype : VEA_I8));
    VEA_TRY(vea_check_typed("k", &inputs->k, q->dtype));
    VEA_TRY(vea_check_typed("v", &inputs->v, VEA_E4M3));
    const vea_problem common = {*q, inputs->k, inputs->v, inputs->layout, inputs->pattern};
    VEA_TRY(check_attention(&common, inputs->v_packed, sizes));
    VEA_TRY(vea_check_typed("k_scale", &inputs->k_scale, VEA_F32));
    if (inputs->v_packed && vea_given(&inputs->pattern->cu_seqlens_k))
        return vea_fail(VEA_UNSUPPORTED, "packed sequences (cu_seqlens) cannot be combined with v_packed");
    const int64_t batch = sizes->batch, sequences = sizes->sequences, heads = sizes->heads,
                  kv_heads = sizes->kv_heads;
    const int64_t shapes[VEA_INPUT_PARTS][3] = {
        [VEA_PART_Q_SCALE] = {batch, heads, 0},
        [VEA_PART_K_SCALE] = {batch, kv_heads, 0},
        [VEA_PART_V_SCALE] = {sequences, kv_heads, sizes->v_dim},
        [VEA_PART_V_MEAN] = {sequences, kv_heads, sizes->v_dim},
        [VEA_PART_LSE_OFFSET] = {batch, heads, sizes->q_len},
        [VEA_PART_V_TILE_SCALE] = {batch, kv_heads, 0},
        [VEA_PART_KEY_OFFSET] = {batch, heads, sizes->kv_len},
        [VEA_PART_Q_MEAN] = {sequences, heads, sizes->head_dim},
        [VEA_PART_BALANCE] = {sequences, kv_heads, sizes->head_dim},
    };
    for (vea_part part = VEA_PART_Q_SCALE; part < VEA_INPUT_PARTS; part++)
        if (part <= VEA_PART_V_SCALE || vea_given(vea_input_part(inputs, part)))
            VEA_TRY(check_per_head(fields[part].name, vea_input_part(inputs, part), q, shapes[part]));
    return VEA_OK;
}
