#include "attention/guard_gpu.h"

#include "cpu/tasks.h"
#include "fail.h"
#include "guard/full_shape.h"
#include "quantize/gpu_sample.h"
#include "variants/variant.h"

VEA_EMBEDDED_IMAGE(full);
VEA_EMBEDDED_IMAGE(merged);

/* After the short kernel there is mostly no work, and more teams would wait 1.4 us for SMs. With this many
 * blocks that no longer matters. */
enum { MANY_BLOCKS = 4096 };

/* An odd count, or the same block of every head would fall to the same few teams. */
static int32_t count_teams(int64_t blocks, int32_t multiprocessors, bool follows_short) {
    /* Clusters cannot fill every SM. */
    const int32_t most = VEA_FULL_BLOCKS_AN_SM * multiprocessors / (VEA_FULL_TEAM + 1);
    return (follows_short && blocks < MANY_BLOCKS ? 2 * most / 5 : most) | 1;
}

vea_status vea_launch_full(const vea_guarded_launches *launches, int32_t gpu, void *stream,
                           bool starts_early) {
    int32_t architecture, multiprocessors;
    VEA_TRY(vea_gpu_traits(gpu, &architecture, &multiprocessors));
    vea_launch launch = launches->qk16;
    launch.lse_offset = NULL;
    const int64_t blocks = vea_guard_block_count(&launch.mask);
    const int64_t teams = count_teams(blocks, multiprocessors, launch.guard.verdicts > 0);
    const int32_t type = vea_full_type(&launches->screen);
    return vea_gpu_launch(&(vea_kernel_call){.image = &full_image,
                                             .entry = type == VEA_FLOATS_BF16  ? "vea_full_bf16"
                                                      : type == VEA_FLOATS_F16 ? "vea_full_f16"
                                                                               : "vea_full_f32",
                                             .gpu = gpu,
                                             .stream = stream,
                                             .grid = {VEA_FULL_TEAM * (blocks < teams ? blocks : teams)},
                                             .block = {VEA_FULL_THREADS},
                                             .shared_bytes = VEA_FULL_SHARED_BYTES,
                                             .starts_early = starts_early,
                                             .arguments = {&launch, &launches->screen}});
}

/* A kernel checks its own blocks, unless it leaves them in parts. */
static vea_status launch_checked(const vea_variant *variant, const vea_launch *launch, int32_t gpu,
                                 void *stream, bool after_quantizer) {
    VEA_TRY(vea_variant_launch(variant, launch, gpu, stream, after_quantizer));
    if (launch->splits == 1)
        return VEA_OK;
    return vea_gpu_launch(&(vea_kernel_call){.image = &merged_image,
                                             .entry = "vea_check_merged",
                                             .gpu = gpu,
                                             .stream = stream,
                                             .grid = {vea_guard_block_count(&launch->mask)},
                                             .block = {2 * VEA_GUARD_ROWS},
                                             .starts_early = true,
                                             .arguments = {launch}});
}

static vea_status launch_each(vea_guarded_launches *launches, int32_t gpu, void *stream,
                              bool after_quantizer) {
    if (launches->has_int8) {
        VEA_TRY(launch_checked(&vea_hopper, &launches->int8, gpu, stream, after_quantizer));
        /* Heads that the screen has flagged need only the quantizer's V, and so start beside it too. */
        launches->qk16.progress = launches->int8.progress;
    }
    VEA_TRY(launch_checked(&vea_hopper_qk16, &launches->qk16, gpu, stream, after_quantizer));
    return vea_launch_full(launches, gpu, stream, true);
}

vea_status vea_launch_guarded(const vea_guarded_launches *launches, int32_t gpu, void *stream,
                              bool after_quantizer) {
    vea_guarded_launches own = *launches;
    own.int8.capture = own.qk16.capture = (vea_capture){0};
    vea_assign_blocks(&own, false);
    VEA_TRY(launch_each(&own, gpu, stream, after_quantizer));
    if (vea_build_for(&launches->qk16.capture) == VEA_BUILD_PLAIN)
        return VEA_OK;
    own = *launches;
    vea_assign_blocks(&own, true);
    return launch_each(&own, gpu, stream, false);
}

bool vea_is_all_full(const vea_launch *launch) {
    const bool may_have_empty_blocks = launch->mask.q_lens || launch->mask.cu_seqlens_q;
    return vea_has_few_numbers(launch->q_len, launch->kv_len, launch->v_dim) && !may_have_empty_blocks;
}

vea_status vea_launch_all_full(const vea_guarded_launches *launches, int32_t gpu, void *stream) {
    vea_guarded_launches own = *launches;
    VEA_TRY(vea_sample_on_gpu(vea_first_launch(&own), &own.screen, NULL, gpu, stream));
    own.qk16.guard.found = &own.qk16.guard.blocks->reasons; /* the first block's are those of all */
    /* Beside the sample's kernel some clusters would find no room, and run after all the others. */
    return vea_launch_full(&own, gpu, stream, false);
}
