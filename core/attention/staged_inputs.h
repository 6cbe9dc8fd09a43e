/* Copying a caller's inputs into the staged form, and back. */
#ifndef VEA_ATTENTION_STAGED_INPUTS_H
#define VEA_ATTENTION_STAGED_INPUTS_H

#include "attention/staged.h"

/* Staged inputs with the copy of the pattern that their mask reads. */
typedef struct vea_staged_inputs {
    vea_staged staged;
    vea_pattern pattern;
} vea_staged_inputs;

/* Checks the inputs and copies them. Release `copy` even after a failure. */
vea_status vea_stage(const vea_variant *variant, const vea_inputs *inputs, vea_device device, int32_t splits,
                     vea_staged_inputs *copy);
void vea_staged_inputs_release(vea_staged_inputs *copy);

/* The way back from a GPU: fills the tensors of `inputs`, which are zeros of the logical shapes. */
vea_status vea_unstage(const vea_staged *staged, const vea_inputs *inputs);

#endif
