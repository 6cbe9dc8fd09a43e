#include "attention/problem_copy.h"

#include "fail.h"
#include "mask/pattern.h"
#include "tensor/borrowed.h"

static vea_status copy_floats(const vea_tensor *tensor, vea_device device, vea_reader reader,
                              vea_tensor *copy) {
    const bool readable = device.kind == VEA_CPU || vea_gpu_quantizer_reads(tensor->dtype) ||
                          (reader == VEA_FOR_FP64 && tensor->dtype == VEA_F64);
    if (!readable || !vea_on_device(tensor, device))
        return vea_tensor_to(tensor, readable ? tensor->dtype : VEA_F32, device, copy);
    *copy = *tensor;
    vea_tensor_retain(copy);
    return VEA_OK;
}

vea_status vea_copy_problem(const vea_problem *problem, vea_device device, vea_reader reader,
                            vea_problem_copy *copy) {
    *copy = (vea_problem_copy){.problem = {.layout = problem->layout, .pattern = &copy->pattern}};
    VEA_TRY(copy_floats(&problem->q, device, reader, &copy->problem.q));
    VEA_TRY(copy_floats(&problem->k, device, reader, &copy->problem.k));
    VEA_TRY(copy_floats(&problem->v, device, reader, &copy->problem.v));
    return (reader == VEA_FOR_FP64 ? vea_pattern_to : vea_pattern_for_kernels)(problem->pattern, device,
                                                                               &copy->pattern);
}

void vea_problem_copy_release(vea_problem_copy *copy) {
    vea_tensor_release(&copy->problem.q);
    vea_tensor_release(&copy->problem.k);
    vea_tensor_release(&copy->problem.v);
    vea_pattern_release(&copy->pattern);
}
