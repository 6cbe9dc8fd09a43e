/* Inputs in the one form that the kernel contract describes, on the device that will run them. */
#ifndef VEA_ATTENTION_STAGED_H
#define VEA_ATTENTION_STAGED_H

#include "model/model.h"
#include "quantize/plan.h"

typedef struct vea_staged {
    const vea_variant *variant;
    vea_quantize_plan plan;
    vea_device device;
    vea_mask mask;
    int32_t splits;
    /* Contiguous; the optional ones may be absent. On the host Q, K and V are instead the views that
     * vea_operands describes. */
    vea_tensor parts[VEA_PART_COUNT];
    bool v_packed;
    vea_floats unstaged[2]; /* Q and K, where the part is absent since the kernel reads the caller's */
} vea_staged;

/* Fills in all but the parts, for a plan that is already there and a pattern that is on the device. */
vea_status vea_staged_start(vea_staged *staged, const vea_variant *variant, const vea_pattern *pattern,
                            vea_device device, int32_t splits);

/* Gives a part its dtype and shape, with no memory behind it yet. */
void vea_staged_describe(vea_staged *staged, vea_part part);

/* The same for all that quantizing fills. */
void vea_staged_describe_quantized(vea_staged *staged);

/* The same for what a launch works in. */
void vea_staged_describe_scratch(vea_staged *staged);

/* Gives zeroed memory to the parts that have none. Release `staged` even after a failure. */
vea_status vea_staged_allocate(vea_staged *staged);
void vea_staged_release(vea_staged *staged);

/* `out` is [batch, head, row, channel]; it and `lse` may be absent. Nothing is captured. */
vea_launch vea_staged_launch(const vea_staged *staged, const vea_tensor *out, const vea_tensor *lse);

static inline vea_operands vea_staged_operands(const vea_staged *staged) {
    return (vea_operands){staged->parts[VEA_PART_Q], staged->parts[VEA_PART_K], staged->parts[VEA_PART_V],
                          staged->v_packed};
}

#endif
