/* Bringing a problem to the device that will read it. */
#ifndef VEA_ATTENTION_PROBLEM_COPY_H
#define VEA_ATTENTION_PROBLEM_COPY_H

#include "vea.h"

/* `problem` points at `pattern`, so the struct must stay where it is. */
typedef struct vea_problem_copy {
    vea_problem problem;
    vea_pattern pattern;
} vea_problem_copy;

/* On a GPU neither reads FP8, and the quantizers and variants no f64. Such tensors become f32. */
typedef enum vea_reader { VEA_FOR_VARIANTS, VEA_FOR_FP64 } vea_reader;

/* Tensors that are readable where they are are shared. Release `copy` even after a failure. */
vea_status vea_copy_problem(const vea_problem *problem, vea_device device, vea_reader reader,
                            vea_problem_copy *copy);
void vea_problem_copy_release(vea_problem_copy *copy);

static inline bool vea_gpu_quantizer_reads(vea_dtype dtype) {
    return dtype == VEA_F32 || dtype == VEA_F16 || dtype == VEA_BF16;
}

#endif
