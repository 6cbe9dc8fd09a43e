#include "attention/guard_gpu.h"

#include "fail.h"

vea_status vea_screen_on_gpu(const vea_guarded_launches *launches, int32_t gpu, void *stream) {
    (void)launches, (void)gpu, (void)stream;
    return vea_fail(VEA_UNSUPPORTED, "this build has no kernels for the guard");
}

vea_status vea_launch_guarded(const vea_guarded_launches *launches, int32_t gpu, void *stream,
                              bool after_quantizer) {
    (void)after_quantizer;
    return vea_screen_on_gpu(launches, gpu, stream);
}
