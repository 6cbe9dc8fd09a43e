#include "attention/moved.h"

#include "fail.h"
#include "mask/pattern.h"
#include "tensor/borrowed.h"

static vea_status move_floats(const vea_tensor *tensor, vea_device device, vea_reader reader,
                              vea_tensor *moved) {
    const bool readable = device.kind == VEA_CPU || vea_gpu_quantizer_reads(tensor->dtype) ||
                          (reader == VEA_FOR_FP64 && tensor->dtype == VEA_F64);
    if (!readable || !vea_on_device(tensor, device))
        return vea_tensor_to(tensor, readable ? tensor->dtype : VEA_F32, device, moved);
    *moved = *tensor;
    vea_tensor_retain(moved);
    return VEA_OK;
}

vea_status vea_move_problem(const vea_problem *problem, vea_device device, vea_reader reader,
                            vea_moved_problem *moved) {
    *moved = (vea_moved_problem){.problem = {.layout = problem->layout, .pattern = &moved->pattern}};
    VEA_TRY(move_floats(&problem->q, device, reader, &moved->problem.q));
    VEA_TRY(move_floats(&problem->k, device, reader, &moved->problem.k));
    VEA_TRY(move_floats(&problem->v, device, reader, &moved->problem.v));
    return (reader == VEA_FOR_FP64 ? vea_pattern_to : vea_pattern_for_kernels)(problem->pattern, device,
                                                                               &moved->pattern);
}

void vea_moved_problem_release(vea_moved_problem *moved) {
    vea_tensor_release(&moved->problem.q);
    vea_tensor_release(&moved->problem.k);
    vea_tensor_release(&moved->problem.v);
    vea_pattern_release(&moved->pattern);
}
