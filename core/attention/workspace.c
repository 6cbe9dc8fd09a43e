#include "attention/workspace.h"

#include "cpu/tasks.h"
#include "device/source.h"
#include "fail.h"
#include "tensor/borrowed.h"
#include "variants/variant.h"

enum { ALIGNMENT = 256 };

static void leave_with_caller(vea_staged *staged, vea_part part, const vea_tensor *tensor,
                              vea_layout layout) {
    staged->unstaged[part] = vea_floats_of(tensor, layout);
    staged->parts[part] = (vea_tensor){0};
}

/* A kernel makes Q's codes itself only in the usual cases. It has no way to a key's or a row's offset, to a
 * scale that several warps share, or to the bound on the logits that a bias needs beforehand. */
static bool kernel_codes_q(const vea_staged *staged, const vea_problem *problem) {
    const vea_quantize_plan *plan = &staged->plan;
    const int32_t most_pooled = vea_given(&staged->parts[VEA_PART_Q_FACTORS]) ? 1 : plan->geometry.warp_rows;
    return staged->variant->codes_q && staged->device.kind != VEA_CPU && !plan->options.smooth_q &&
           plan->options.q_clip >= 1 && !vea_given(&staged->parts[VEA_PART_LSE_OFFSET]) &&
           !staged->mask.bias.data && plan->q_groups.span <= most_pooled &&
           vea_is_read_in_runs(&problem->q) && problem->q.shape[3] % 8 == 0;
}

void vea_choose_parts(vea_staged *staged, const vea_problem *problem, bool wants_lse) {
    vea_tensor *parts = staged->parts;
    vea_staged_describe_quantized(staged);
    vea_staged_describe_scratch(staged);
    if (!wants_lse && !staged->mask.sinks && staged->mask.softcap == 0)
        parts[VEA_PART_LSE_OFFSET] = (vea_tensor){0};
    if (staged->plan.keeps_qk) {
        const vea_tensor *const given[] = {&problem->q, &problem->k};
        for (vea_part part = 0; part <= VEA_PART_K; part++)
            if (staged->device.kind == VEA_CPU || vea_is_read_in_runs(given[part]))
                leave_with_caller(staged, part, given[part], problem->layout);
        parts[VEA_PART_Q_SCALE] = parts[VEA_PART_K_SCALE] = (vea_tensor){0};
    } else if (kernel_codes_q(staged, problem)) {
        leave_with_caller(staged, VEA_PART_Q, &problem->q, problem->layout);
        parts[VEA_PART_Q_SCALE] = (vea_tensor){0};
    }
}

vea_operands vea_problem_operands(const vea_problem *problem) {
    return (vea_operands){.q = vea_view_by_head(problem->q, problem->layout),
                          .k = vea_view_by_head(problem->k, problem->layout),
                          .v = vea_view_by_head(problem->v, problem->layout)};
}

vea_operands vea_call_operands(const vea_staged *staged, const vea_problem *problem) {
    vea_operands operands =
        staged->plan.keeps_qk ? vea_problem_operands(problem) : vea_staged_operands(staged);
    operands.v = staged->parts[VEA_PART_V];
    return operands;
}

static bool is_in(const vea_staged *staged, vea_share share, vea_part part) {
    const uint32_t of_kv = 1U << VEA_PART_V | 1U << VEA_PART_K_SCALE | 1U << VEA_PART_V_SCALE |
                           1U << VEA_PART_V_MEAN | 1U << VEA_PART_V_TILE_SCALE | 1U << VEA_PART_K_MEAN |
                           1U << VEA_PART_Q_FACTORS | (staged->plan.keeps_qk ? 0 : 1U << VEA_PART_K);
    return vea_given(&staged->parts[part]) && share & (of_kv >> part & 1 ? VEA_KV_SHARE : VEA_CALL_SHARE);
}

static size_t bytes_of(const vea_tensor *part) {
    return (size_t)vea_pieces(vea_tensor_count(part) * vea_dtype_size(part->dtype), ALIGNMENT) * ALIGNMENT;
}

size_t vea_share_bytes(const vea_staged *staged, vea_share share) {
    size_t bytes = 0;
    for (vea_part part = 0; part < VEA_PART_COUNT; part++)
        bytes += is_in(staged, share, part) ? bytes_of(&staged->parts[part]) : 0;
    return bytes;
}

vea_status vea_check_buffer(vea_device device, const char *name, vea_buffer buffer, size_t needed) {
    const int alignment = device.kind == VEA_CPU ? sizeof(float) : ALIGNMENT;
    if (!buffer.data || buffer.bytes < needed || (uintptr_t)buffer.data % alignment)
        return vea_fail(VEA_INVALID, "%s has %zu bytes, and must have %zu, aligned to %d", name,
                        buffer.data ? buffer.bytes : 0, needed, alignment);
    return device.kind == VEA_CPU ? VEA_OK : vea_gpu_check_pointer(device.index, buffer.data, name);
}

void *vea_lay_out(vea_staged *staged, vea_share share, void *memory) {
    char *next = memory;
    for (vea_part part = 0; part < VEA_PART_COUNT; part++) {
        if (is_in(staged, share, part)) {
            staged->parts[part].data = next;
            next += bytes_of(&staged->parts[part]);
        }
    }
    return next;
}
