/* `hopper` and `hopper_qk16`: wgmma, TMA and persistent blocks. */
#include "variants/hopper.h"

#include "cpu/tasks.h"
#include "device/source.h"
#include "fail.h"
#include "variants/variant.h"

VEA_EMBEDDED_IMAGE(hopper);
VEA_EMBEDDED_IMAGE(hopper_qk16);
VEA_EMBEDDED_IMAGE(merge);

enum { SECTION_BYTES = 16 << 20 }; /* of K and V; well inside the half of the L2 that an SM has close by */

static const int32_t architectures[] = {90, 0};

/* Q or K, which is INT8 and staged, or else `wide`. */
static vea_status map_rows(int32_t gpu, const vea_launch *launch, const int8_t *codes, const vea_floats *wide,
                           const int64_t counts[2], const int32_t box[2], vea_tensor_map *map) {
    const int64_t dim = launch->padded_dim, rows = counts[0], heads = counts[1];
    const vea_boxed_tensor tensor =
        codes ? (vea_boxed_tensor){.data = codes,
                                   .element_bytes = 1,
                                   .shape = {dim, rows, heads, launch->batch},
                                   .stride = {1, dim, rows * dim, heads * rows * dim},
                                   .box = {HOPPER_SUBTILE_BYTES(dim), box[0], box[1], 1}}
              : vea_box_floats(wide, (int64_t[]){launch->head_dim, rows, heads, launch->batch},
                               (int32_t[]){HOPPER_BOX_CHANNELS, box[0], box[1]});
    return vea_gpu_tensor_map(gpu, &tensor, map);
}

static vea_floats output_of(const vea_launch *launch) {
    const int64_t *stride = launch->out_stride;
    return (vea_floats){launch->out, {stride[0], stride[1], stride[2], 1}, launch->out_type};
}

bool vea_hopper_can_map_output(const vea_launch *launch) {
    const vea_floats out = output_of(launch);
    return vea_floats_have_runs(&out, (int64_t[]){launch->batch, launch->heads, launch->q_len}) &&
           launch->v_dim % 8 == 0;
}

vea_status vea_hopper_map_output(int32_t gpu, const vea_launch *launch, vea_tensor_map *map) {
    const vea_floats floats = output_of(launch);
    const vea_boxed_tensor out =
        vea_box_floats(&floats, (int64_t[]){launch->v_dim, launch->q_len, launch->heads, launch->batch},
                       (int32_t[]){HOPPER_BOX_CHANNELS, HOPPER_WARP_ROWS, 1});
    return vea_gpu_tensor_map(gpu, &out, map);
}

static vea_status map_bias(int32_t gpu, const vea_launch *launch, hopper_bias *mapped) {
    const vea_floats *bias = &launch->mask.bias;
    const int64_t *stride = bias->stride;
    *mapped = (hopper_bias){.streams = bias->data && bias->type != VEA_FLOATS_F32 &&
                                       launch->mask.softcap == 0 && !launch->key_offset,
                            .row_mask = stride[2] ? -1 : 0,
                            .head_mask = stride[1] ? -1 : 0,
                            .batch_mask = stride[0] ? -1 : 0};
    const int64_t counts[] = {stride[0] ? launch->batch : 1, stride[1] ? launch->heads : 1,
                              stride[2] ? launch->q_len : 1};
    if (!mapped->streams || !vea_floats_have_runs(bias, counts))
        return VEA_OK;
    const int32_t rows = stride[2] ? HOPPER_WARP_ROWS : 1;
    const vea_boxed_tensor tensor =
        vea_box_floats(bias, (int64_t[]){launch->kv_len, counts[2], counts[1], counts[0]},
                       (int32_t[]){HOPPER_BOX_CHANNELS, rows, 1});
    mapped->box_bytes = rows * HOPPER_BOX_CHANNELS * sizeof(uint16_t);
    return vea_gpu_tensor_map(gpu, &tensor, &mapped->map);
}

static vea_status map_tensors(int32_t gpu, const vea_launch *launch, hopper_plan *plan) {
    const int64_t keys = launch->padded_keys, dim = launch->padded_v_dim;
    VEA_TRY(map_rows(gpu, launch, launch->q, &launch->wide_q, (int64_t[]){launch->q_len, launch->heads},
                     (int32_t[]){plan->q_box_rows, plan->block_heads}, &plan->q));
    VEA_TRY(map_rows(gpu, launch, launch->k, &launch->wide_k, (int64_t[]){launch->kv_len, launch->kv_heads},
                     (int32_t[]){HOPPER_TILE_KEYS, 1}, &plan->k));
    const vea_boxed_tensor v = {.data = launch->v,
                                .element_bytes = 1,
                                .shape = {keys, dim, launch->kv_heads, launch->batch},
                                .stride = {1, keys, dim * keys, launch->kv_heads * dim * keys},
                                .box = {HOPPER_TILE_KEYS, (int32_t)dim, 1, 1}};
    VEA_TRY(vea_gpu_tensor_map(gpu, &v, &plan->v));
    VEA_TRY(map_bias(gpu, launch, &plan->bias));
    plan->plain_output =
        vea_hopper_can_map_output(launch) && !launch->v_mean && launch->splits == 1 && plan->block_heads == 1;
    return plan->plain_output ? vea_hopper_map_output(gpu, launch, &plan->out) : VEA_OK;
}

/* Heads share jobs only if they visit the same tiles, and a block only if nothing ties its rows to their
 * usual threads. */
static void share_heads(const vea_launch *launch, hopper_plan *plan) {
    const vea_mask *mask = &launch->mask;
    const bool alone = mask->cu_seqlens_q || vea_varies_along(mask, 1);
    /* The screen treats a KV head's heads alike, but the guard's later reasons may part them. */
    const bool parts_heads =
        launch->guard.needs || launch->guard.skips & VEA_SMALL_QK16_RESULT ||
        (launch->guard.blocks && launch->q_len >= VEA_FEW_ROWS); /* judged by the block */
    plan->group_heads = alone ? 1 : launch->heads / launch->kv_heads;
    plan->pooled_rows = vea_hopper_pooled_rows(launch);
    plan->block_heads = 1;
    for (int32_t heads = 2; heads <= HOPPER_BLOCK_ROWS / launch->q_len; heads++)
        if (plan->group_heads % heads == 0 && plan->pooled_rows == 1 && !mask->bias.data &&
            !launch->capture.clocks && !parts_heads)
            plan->block_heads = heads;
    plan->head_multiplier = plan->block_heads > 1 ? (int32_t)vea_pieces(1 << 16, launch->q_len) : 0;
    plan->q_box_rows = plan->block_heads > 1 ? launch->q_len : HOPPER_BLOCK_ROWS;
}

static bool needs_full_jobs(const vea_launch *launch) {
    return launch->mask.cu_seqlens_q || launch->mask.block_mask.data || launch->capture.clocks;
}

/* A group's `blocks` spread over its share of the SMs. */
static int32_t blocks_of_job(const vea_launch *launch, int32_t consumers, int64_t blocks,
                             int64_t multiprocessors) {
    if (needs_full_jobs(launch) || blocks > consumers * multiprocessors)
        return consumers;
    return (int32_t)vea_pieces(blocks, multiprocessors);
}

/* Jobs of one length end in waves. If those are few, a last one that leaves SMs idle is worth spreading. */
static void cut_last_jobs(const vea_launch *launch, int32_t multiprocessors, hopper_plan *plan) {
    enum { MOST_WAVES = 8 };
    const vea_mask *mask = &launch->mask;
    const bool are_alike = mask->right > 0 ? mask->left >= launch->kv_len
                                           : mask->from_end && launch->q_len <= launch->kv_len / 4;
    const int32_t rest = (int32_t)(plan->jobs % multiprocessors);
    const bool cuts =
        rest && are_alike && plan->jobs / multiprocessors < MOST_WAVES && !needs_full_jobs(launch);
    const int32_t shares = cuts ? vea_min(multiprocessors / rest, plan->job_blocks) : 1;
    plan->whole_jobs = plan->jobs - (shares > 1 ? rest : 0);
    plan->cut_jobs = vea_hopper_divisor(rest ? rest : 1);
    plan->first_cut_blocks = plan->job_blocks + 1 - shares;
    plan->jobs += (shares - 1) * rest;
}

static vea_status plan_jobs(const vea_launch *launch, int32_t multiprocessors, hopper_plan *plan) {
    const int32_t consumers = HOPPER_CONSUMERS(launch->padded_dim, vea_has_wide_qk(launch));
    const int64_t groups = (int64_t)launch->batch * launch->heads / plan->group_heads;
    const int64_t blocks =
        vea_pieces(launch->q_len, HOPPER_BLOCK_ROWS) * (plan->group_heads / plan->block_heads);
    plan->job_blocks = blocks_of_job(launch, consumers, blocks, multiprocessors / (groups * launch->splits));
    const int64_t row_jobs = launch->mask.cu_seqlens_q ? vea_piece_count(&launch->mask, launch->q_len,
                                                                         consumers * HOPPER_BLOCK_ROWS)
                                                       : vea_pieces(blocks, plan->job_blocks);
    if ((double)groups * (double)row_jobs * launch->splits > INT32_MAX)
        return vea_fail(VEA_UNSUPPORTED, "over 2^31 blocks of queries: split the batch");
    const int64_t key_bytes = launch->padded_dim * (vea_has_wide_qk(launch) ? 2 : 1) + launch->padded_v_dim;
    const int64_t groups_a_kv_head = launch->heads / launch->kv_heads / plan->group_heads;
    const int64_t group_jobs = row_jobs * launch->splits;
    const int64_t in_l2 = vea_pieces(SECTION_BYTES, launch->padded_keys * key_bytes) * groups_a_kv_head;
    int64_t section_groups = vea_pieces(groups, vea_pieces(groups, in_l2)),
            last_section = (groups - 1) / section_groups;
    if (launch->progress.overlaps) {
        /* The first heads are ready first. The last section is longer, so that its short jobs can even out
         * the end. With no causal mask, it pays to count only the SMs that the quantizer leaves. */
        const int32_t at_once = launch->mask.right > 0 ? multiprocessors * 4 / 5 : multiprocessors;
        const int64_t in_wave = vea_pieces(at_once, group_jobs * groups_a_kv_head) * groups_a_kv_head;
        if (in_wave < section_groups) {
            section_groups = in_wave;
            last_section = groups / in_wave > 2 ? groups / in_wave - 2 : 0;
        }
    }
    plan->jobs = (uint32_t)(groups * group_jobs);
    plan->last_section = (uint32_t)last_section;
    plan->section_jobs = vea_hopper_divisor(section_groups * group_jobs);
    plan->section_groups = vea_hopper_divisor(section_groups);
    plan->last_groups = vea_hopper_divisor(groups - last_section * section_groups);
    plan->row_jobs = vea_hopper_divisor(row_jobs);
    plan->group_blocks = vea_hopper_divisor(plan->group_heads / plan->block_heads);
    plan->heads = vea_hopper_divisor(launch->heads);
    const int64_t *bias_stride = launch->mask.bias.stride;
    plan->batches_together =
        vea_hopper_divisor(!bias_stride[0] && bias_stride[1] && bias_stride[2] ? launch->batch : 1);
    plan->kv_group = vea_hopper_divisor(launch->heads / launch->kv_heads);
    return VEA_OK;
}

static vea_status merge_parts(const vea_kernel_call *attention, const vea_launch *launch) {
    const int64_t rows = (int64_t)launch->batch * launch->heads * launch->q_len;
    return vea_gpu_launch(&(vea_kernel_call){.image = &merge_image,
                                             .entry = "vea_merge_parts",
                                             .gpu = attention->gpu,
                                             .stream = attention->stream,
                                             .grid = {vea_pieces(rows, HOPPER_MERGE_THREADS / 32)},
                                             .block = {HOPPER_MERGE_THREADS},
                                             .starts_early = true,
                                             .arguments = {launch}});
}

/* A user's copy of the kernel has no quick loops for a cap or a bias, nor have the builds that capture. */
static const char *entry_for(const vea_kernel_call *call, const vea_launch *launch, const hopper_plan *plan) {
    static const char *const with_logits[][4] = {
        {"vea_hopper_64_logits", "vea_hopper_128_logits", "vea_hopper_192_logits", "vea_hopper_256_logits"},
        {"vea_hopper_qk16_64_logits", "vea_hopper_qk16_128_logits", "vea_hopper_qk16_192_logits",
         "vea_hopper_qk16_256_logits"}};
    const bool is_built_in = call->image == &hopper_image || call->image == &hopper_qk16_image;
    if (!(launch->fast_cap || plan->bias.streams) || !is_built_in ||
        vea_build_for(&launch->capture) != VEA_BUILD_PLAIN)
        return call->entry;
    return with_logits[vea_has_wide_qk(launch)][launch->padded_dim / 64 - 1];
}

static vea_status launch_persistent(vea_kernel_call *call, const vea_geometry *geometry,
                                    const vea_launch *launch) {
    (void)geometry;
    const float codes_per_nat = 11.5415603F;
    hopper_plan plan = {.cap = (float)launch->mask.softcap * codes_per_nat};
    plan.only_divides =
        !launch->lse && !launch->mask.sinks && !launch->tile_map.kinds && !launch->capture.reciprocal;
    plan.inverse_cap = plan.cap > 0 ? 1 / plan.cap : 0;
    int32_t architecture, multiprocessors;
    VEA_TRY(vea_gpu_traits(call->gpu, &architecture, &multiprocessors));
    share_heads(launch, &plan);
    VEA_TRY(plan_jobs(launch, multiprocessors, &plan));
    cut_last_jobs(launch, multiprocessors, &plan);
    VEA_TRY(map_tensors(call->gpu, launch, &plan));
    vea_kernel_call planned = *call;
    planned.grid[0] = vea_min((int32_t)plan.jobs, multiprocessors);
    plan.dealt_jobs = launch->progress.overlaps ? 0 : (uint32_t)planned.grid[0];
    planned.arguments[1] = &plan;
    planned.entry = entry_for(call, launch, &plan);
    VEA_TRY(vea_gpu_launch(&planned));
    return launch->splits > 1 ? merge_parts(call, launch) : VEA_OK;
}

// clang-format off
#define INT8_GROUPS \
    .q_groups = {[VEA_PER_BLOCK] = {HOPPER_BLOCK_ROWS, 1, 1}, [VEA_PER_WARP] = {HOPPER_WARP_ROWS, 1, 1}, \
                 [VEA_PER_THREAD] = {HOPPER_WARP_ROWS, 8, 1}}, \
    .k_groups = {[VEA_PER_BLOCK] = {HOPPER_TILE_KEYS, 1, 1}, [VEA_PER_WARP] = {HOPPER_TILE_KEYS, 1, 1}, \
                 [VEA_PER_THREAD] = {HOPPER_TILE_KEYS, 4, 2}}

/* Q's scales are powers of two, which cost no precision, so each row has its own. */
#define WIDE_GROUPS \
    .q_groups = {[VEA_PER_BLOCK] = {1, 1, 1}}, .k_groups = {[VEA_PER_BLOCK] = {HOPPER_TILE_KEYS, 1, 1}}

#define KERNEL_SET(name, dim, v_dim, wide, ...) { \
    .geometry = { \
        .padded_dim = (dim), .block_rows = HOPPER_BLOCK_ROWS, .warp_rows = HOPPER_WARP_ROWS, \
        .tile_keys = HOPPER_TILE_KEYS, .d_parts = 1, .pv_dtype = VEA_F32, __VA_ARGS__, \
        .clock_slots = 3 * HOPPER_CONSUMERS(dim, wide) + 1, \
        .clock_roles = HOPPER_CONSUMERS(dim, wide) == 3 ? "qk,qk,qk,softmax,softmax,softmax,pv,pv,pv,load" \
                                                        : "qk,qk,softmax,softmax,pv,pv,load"}, \
    .padded_v_dim = (v_dim), .threads = HOPPER_THREADS(dim, wide), .shared_bytes = HOPPER_SHARED_BYTES, \
    .images = {&name##_image, &name##_image, &name##_image}, \
    .entries = {"vea_" #name "_" #dim, "vea_" #name "_" #dim "_clocks", "vea_" #name "_" #dim "_capture"}}

#define KERNEL_SETS(name, ...) { \
    KERNEL_SET(name, 64, 64, __VA_ARGS__), KERNEL_SET(name, 128, 128, __VA_ARGS__), \
    KERNEL_SET(name, 192, 128, __VA_ARGS__), KERNEL_SET(name, 256, 256, __VA_ARGS__)}
// clang-format on

static const vea_kernel_set int8_sets[] = KERNEL_SETS(hopper, false, INT8_GROUPS);
static const vea_kernel_set wide_sets[] = KERNEL_SETS(hopper_qk16, true, WIDE_GROUPS);

enum {
    EVERY_PROBLEM = VEA_FEATURE_WINDOW | VEA_FEATURE_MASK | VEA_FEATURE_BIAS | VEA_FEATURE_BLOCK_MASK |
                    VEA_FEATURE_Q_LENS | VEA_FEATURE_PACKED | VEA_FEATURE_SOFTCAP | VEA_FEATURE_SINKS |
                    VEA_FEATURE_V_DIM | VEA_FEATURE_Q_GRANULARITY | VEA_FEATURE_OUT_DTYPE |
                    VEA_FEATURE_SPLITS | VEA_FEATURE_ONE_PASS | VEA_FEATURE_GUARD | VEA_FEATURE_FAST_CAP
};

const vea_variant vea_hopper = {
    VEA_DESCRIBE("hopper", "wgmma, FP32 partial sums; the fastest, and right on the hard cases", "hopper",
                 256, EVERY_PROBLEM | VEA_FEATURE_BALANCE | VEA_FEATURE_ROTATE | VEA_FEATURE_SMOOTH_Q, 1,
                 .v_range = 448, .q_clip = 1, .k_clip = 1, .smooth_k = true, .one_pass = true, .guard = true,
                 .granularity = VEA_PER_THREAD),
    .arithmetic = &vea_hopper_arithmetic,
    .launcher = launch_persistent,
    .sets = int8_sets,
    .architectures = architectures,
    .bits_checked = true,
    .codes_q = true,
    .starts_early = true,
};

const vea_variant vea_hopper_qk16 = {
    VEA_DESCRIBE("hopper_qk16", "hopper with 16-bit Q and K; the most accurate", "hopper_qk16", 256,
                 EVERY_PROBLEM | VEA_FEATURE_WIDE_QK, VEA_SPLITS_AUTO, .v_range = 448, .q_clip = 1,
                 .k_clip = 1, .smooth_k = true, .one_pass = true, .guard = true,
                 .granularity = VEA_PER_BLOCK),
    .arithmetic = &vea_hopper_arithmetic,
    .launcher = launch_persistent,
    .sets = wide_sets,
    .architectures = architectures,
    .bits_checked = true,
    .starts_early = true,
};
