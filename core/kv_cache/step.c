/* A step of a cache: its checks, its shape on the device, and its launches. */
#include "cpu/tasks.h"
#include "device/gpu.h"
#include "device/source.h"
#include "kv_cache/launch.h"
#include "kv_cache/layout.h"
#include "kv_cache/model.h"
#include "tensor/argument.h"
#include "tensor/borrowed.h"

#include "decode/append.h"

VEA_EMBEDDED_IMAGE(decode);

enum { MODELLED_MULTIPROCESSORS = 132 }; /* an H100's or an H200's */

static vea_status check_rows(const vea_kv_cache *cache, const char *name, const vea_tensor *tensor,
                             vea_dtype dtype, const int64_t shape[4], bool in_runs) {
    VEA_TRY(vea_check_tensor(name, tensor, dtype, 4, shape));
    if (!vea_on_device(tensor, cache->device))
        return vea_fail(VEA_INVALID, "%s must be on the cache's device", name);
    if (shape[3] > 1 && tensor->stride[3] != 1)
        return vea_fail(VEA_INVALID, "the channels of %s must be adjacent", name);
    const vea_tensor stored = vea_view_stored(*tensor);
    return !in_runs || cache->device.kind == VEA_CPU || vea_is_read_in_runs(&stored)
               ? VEA_OK
               : vea_fail(VEA_INVALID, "the rows of %s must start at multiples of 16 bytes", name);
}

static vea_status take_tokens(const vea_kv_cache *cache, const vea_kv_step *step, vea_kv_step_job *job) {
    int64_t shape[4] = {cache->batch, cache->kv_heads, job->tokens, cache->head_dim};
    const bool in_runs = job->on_tensor_cores && vea_given(&step->q);
    VEA_TRY(check_rows(cache, "k", &step->k, cache->dtype, shape, in_runs));
    shape[3] = cache->v_dim;
    VEA_TRY(check_rows(cache, "v", &step->v, cache->dtype, shape, in_runs));
    job->fresh[0] = vea_floats_of(&step->k, VEA_BHND);
    job->fresh[1] = vea_floats_of(&step->v, VEA_BHND);
    job->most_filled = vea_min(vea_kv_pages_of(job->tokens), vea_kv_most_pages(&job->books.pages));
    const int64_t fillable = (int64_t)2 * cache->batch * cache->kv_heads * job->most_filled;
    const int32_t most_teams = job->tokens <= VEA_RECENT ? MODELLED_MULTIPROCESSORS : 1 << 14;
    job->teams = fillable < most_teams ? (int32_t)fillable : most_teams;
    job->keep_teams = cache->batch * vea_min(job->tokens, 2 * VEA_PAGE);
    job->all_or_nothing = step->all_or_nothing;
    return VEA_OK;
}

static vea_status take_logits(const vea_kv_step *step, vea_kv_step_job *job) {
    if (!(step->scale >= 0 && step->scale < 0x1p120))
        return vea_fail(VEA_INVALID, "scale must be finite and not negative, not %g", step->scale);
    if (!(step->softcap == 0 || (step->softcap > 0x1p-60 && step->softcap < 0x1p120)))
        return vea_fail(VEA_INVALID, "softcap must be finite and positive, not %g", step->softcap);
    job->slope = (float)(step->scale * M_LOG2E * (step->softcap > 0 ? 2 / step->softcap : 1));
    job->cap = (float)(step->softcap * M_LOG2E);
    return VEA_OK;
}

static vea_status take_queries(const vea_kv_cache *cache, const vea_kv_step *step, vea_kv_step_job *job) {
    const int64_t heads = step->q.shape[1];
    int64_t shape[4] = {cache->batch, heads, job->tokens, cache->head_dim};
    VEA_TRY(check_rows(cache, "q", &step->q, cache->dtype, shape, job->on_tensor_cores));
    if (heads % cache->kv_heads)
        return vea_fail(VEA_INVALID, "q's %lld heads are no multiple of the cache's %d KV heads",
                        (long long)heads, cache->kv_heads);
    if ((double)cache->batch * (double)heads * job->tokens > 0x1p25)
        return vea_fail(VEA_UNSUPPORTED, "q has over 2^25 rows: give it in pieces");
    shape[3] = cache->v_dim;
    const bool is_narrow = step->out.dtype == VEA_BF16 || step->out.dtype == VEA_F16;
    VEA_TRY(check_rows(cache, "out", &step->out, is_narrow ? step->out.dtype : VEA_F32, shape, false));
    VEA_TRY(vea_tensor_check_writable(&step->out, "out"));
    if (vea_given(&step->k)) { /* they are stored while the result is written */
        VEA_TRY(vea_check_apart("out", &step->out, "k", &step->k));
        VEA_TRY(vea_check_apart("out", &step->out, "v", &step->v));
    }
    if (vea_given(&step->lse))
        VEA_TRY(vea_kv_check_contiguous("lse", &step->lse, VEA_F32, 3, shape, cache->device));
    if (vea_given(&step->sinks))
        VEA_TRY(vea_kv_check_contiguous("sinks", &step->sinks, VEA_F32, 1, &heads, cache->device));
    if (step->splits < VEA_SPLITS_AUTO || step->splits > VEA_MAX_SPLITS)
        return vea_fail(VEA_INVALID, "splits must be auto or from 1 to %d, not %d", VEA_MAX_SPLITS,
                        step->splits);
    job->q = vea_floats_of(&step->q, VEA_BHND);
    job->out = vea_floats_of(&step->out, VEA_BHND);
    job->lse = vea_given(&step->lse) ? step->lse.data : NULL;
    job->sinks = vea_given(&step->sinks) ? step->sinks.data : NULL;
    job->group = (int32_t)(heads / cache->kv_heads);
    job->rows = job->group * job->tokens;
    job->splits = vea_max(step->splits, 0);
    return take_logits(step, job);
}

/* The kernels are for 2, 4 and 8 blocks of channels. */
static int32_t channel_blocks(const vea_kv_step_job *job) {
    const int32_t blocks = vea_max(job->books.pages.sides[0].blocks, job->books.pages.sides[1].blocks);
    return blocks > 4 ? 8 : blocks > 2 ? 4 : 2;
}

/* There are as many warps as the GPU holds at once, less one thread block for the planning of an append. */
static vea_status cut_up(vea_kv_step_job *job, int32_t multiprocessors) {
    const vea_kv_pages *pages = &job->books.pages;
    const int32_t units = pages->batch * pages->kv_heads;
    const int64_t most_slots =
        (int64_t)units *
        (job->splits ? job->splits : pages->width + vea_ceil_div(job->tokens + 2 * VEA_PAGE, VEA_BLOCK));
    const int32_t resident = VEA_DECODE_BLOCKS / (channel_blocks(job) > 4 ? 2 : 1);
    const int32_t warps = (multiprocessors * resident - 1) * VEA_DECODE_WARPS;
    /* Twice the rows in a warp save work for each page, but leave twice as much to merge. */
    const bool is_tall =
        job->rows > VEA_DECODE_ROWS && channel_blocks(job) <= 4 && (job->splits || most_slots > 4 * warps);
    job->block_rows = is_tall ? 2 * VEA_DECODE_ROWS : VEA_DECODE_ROWS;
    job->row_blocks = vea_ceil_div(job->rows, job->block_rows);
    job->has_wide_pages = channel_blocks(job) > 2 && pages->sides[0].bits + pages->sides[1].bits > 16;
    if (most_slots * (job->splits ? job->row_blocks : 1 + job->has_wide_pages) > VEA_MAX_AXIS)
        return vea_fail(VEA_UNSUPPORTED, "the step has over 2^30 parts: use fewer splits or a smaller batch");
    const int32_t workers = job->splits ? (int32_t)most_slots : vea_max(warps / job->row_blocks, 1);
    job->workers = vea_min(workers, (int32_t)most_slots);
    job->ways = 1;
    while (job->ways < VEA_MOST_WAYS && job->ways * VEA_MERGED_AT_ONCE <= workers / units)
        job->ways *= 2;
    const int32_t channels = pages->sides[1].blocks * VEA_BLOCK;
    job->merge_teams =
        (int32_t)vea_pieces((int64_t)units * job->rows * job->ways * (channels / 4), VEA_FINISH_THREADS);
    job->part_floats = channels + 4;
    if ((int64_t)(job->workers + units) * job->rows * job->part_floats > INT32_MAX)
        return vea_fail(VEA_UNSUPPORTED,
                        "the step needs over 8 GiB to work in: give it in pieces, or use fewer splits");
    job->plans = job->fresh[0].data && job->tokens <= VEA_RECENT;
    return VEA_OK;
}

/* Checks the step and describes it. `overlaps` says whether a kernel can start while the last one runs. */
static vea_status describe(const vea_kv_cache *cache, const vea_kv_step *step, vea_kv_step_job *job,
                           bool *overlaps, vea_carver *workspace) {
    VEA_CHECK_GIVEN(step);
    *job = (vea_kv_step_job){0};
    VEA_TRY(vea_kv_open(cache, &job->books));
    int32_t architecture = 0, multiprocessors = MODELLED_MULTIPROCESSORS;
    if (cache->device.kind == VEA_CUDA)
        VEA_TRY(vea_gpu_traits(cache->device.index, &architecture, &multiprocessors));
    *overlaps = architecture == 90; /* later GPUs run sm_80's PTX, which cannot wait */

    const bool attends = vea_given(&step->q);
    const vea_tensor *first = attends ? &step->q : &step->k;
    if (vea_given(&step->k) != vea_given(&step->v))
        return vea_fail(VEA_INVALID, "k and v must be given together");
    VEA_TRY(vea_check_floats(attends ? "q" : "k", first));
    if (first->rank != 4 || first->shape[2] > VEA_KV_LONGEST)
        return vea_fail(VEA_INVALID, "%s must be [batch, heads, up to 2^28 tokens, size], not %s",
                        attends ? "q" : "k", vea_shape_text(first).text);
    job->tokens = (int32_t)first->shape[2];
    job->on_tensor_cores =
        cache->dtype != VEA_F32 && cache->head_dim % VEA_RUN == 0 && cache->v_dim % VEA_RUN == 0;
    if (vea_given(&step->lens)) {
        VEA_TRY(vea_kv_check_contiguous("lens", &step->lens, VEA_I32, 1, &(int64_t){cache->batch},
                                        cache->device));
        job->lens = step->lens.data;
    }
    if (vea_given(&step->k))
        VEA_TRY(take_tokens(cache, step, job));
    if (attends) {
        VEA_TRY(take_queries(cache, step, job));
        VEA_TRY(cut_up(job, multiprocessors));
    }
    const size_t units = (size_t)cache->batch * cache->kv_heads;
    job->growth = vea_carve(workspace, cache->batch, sizeof *job->growth);
    job->filling = vea_carve(workspace, 1 + cache->batch, sizeof *job->filling);
    job->spans = vea_carve(workspace, (double)units, sizeof *job->spans);
    job->parts =
        vea_carve(workspace, (double)(job->workers + units) * job->rows, job->part_floats * sizeof(float));
    return VEA_OK;
}

vea_status vea_kv_step_workspace(const vea_kv_cache *cache, const vea_kv_step *step, size_t *bytes) {
    vea_kv_step_job job;
    vea_carver workspace = {0};
    bool overlaps;
    VEA_CHECK_GIVEN(bytes);
    VEA_TRY(describe(cache, step, &job, &overlaps, &workspace));
    *bytes = workspace.used;
    return VEA_OK;
}

static vea_status attend_on_gpu(const vea_kv_step_job *job, int32_t gpu, void *stream, bool overlaps) {
    static const char *const kernels[][2] = {{"vea_decode_64_8", "vea_decode_64_16"},
                                             {"vea_decode_128_8", "vea_decode_128_16"},
                                             {"vea_decode_256_8"}};
    const int32_t blocks = channel_blocks(job);
    return vea_gpu_launch(&(vea_kernel_call){
        .image = &decode_image,
        .entry = kernels[blocks / 4][job->block_rows / VEA_DECODE_ROWS - 1],
        .gpu = gpu,
        .stream = stream,
        .grid = {job->plans + vea_ceil_div(job->workers * job->row_blocks, VEA_DECODE_WARPS)},
        .block = {32 * VEA_DECODE_WARPS},
        .shared_bytes = VEA_DECODE_WARPS * VEA_DECODE_SHARED(blocks, job->block_rows),
        .starts_early = overlaps,
        .arguments = {job}});
}

static void plan(const void *job, int64_t team, void *scratch) {
    (void)team, (void)scratch;
    vea_kv_plan_append(job);
}

/* The model merges by the head, not by the thread block. */
static void finish(const void *context, int64_t team, void *scratch) {
    const vea_kv_step_job *job = context;
    (void)scratch;
    if (team < job->merge_teams)
        vea_kv_model_merge(job, (int32_t)team);
    vea_kv_keep_exact(job, job->teams - 1 - (int32_t)team);
    vea_kv_pack_filled(job, (int32_t)team, vea_kv_count_filled(job));
}

/* A team does two things only where a second wave of teams would take longer. */
static vea_status launch_finish(vea_kv_step_job *job, vea_device device, void *stream, bool overlaps) {
    const int32_t apart =
        vea_min(job->merge_teams + job->keep_teams, VEA_FINISH_BLOCKS * MODELLED_MULTIPROCESSORS);
    job->teams = vea_max(vea_max(job->teams, apart), vea_max(job->merge_teams, job->keep_teams));
    return vea_kv_launch(&(vea_kv_work){"vea_kv_finish", finish, overlaps}, job, job->teams, device, stream);
}

vea_status vea_kv_run_step(const vea_kv_cache *cache, const vea_kv_step *step) {
    VEA_CHECK_GIVEN(step);
    vea_kv_step_job job;
    vea_carver workspace = {step->workspace.data, 0};
    bool overlaps;
    VEA_TRY(describe(cache, step, &job, &overlaps, &workspace));
    if (!workspace.memory || (uintptr_t)workspace.memory % 16 || step->workspace.bytes < workspace.used)
        return vea_fail(VEA_INVALID, "the step needs a workspace of %zu bytes, aligned to 16",
                        workspace.used);

    const bool on_gpu = cache->device.kind == VEA_CUDA, attends = job.q.data;
    if (attends)
        VEA_TRY(on_gpu ? attend_on_gpu(&job, cache->device.index, step->stream, overlaps)
                       : vea_kv_model_attend(&job));
    if (job.fresh[0].data && !(on_gpu && job.plans))
        VEA_TRY(vea_kv_launch(&(vea_kv_work){"vea_kv_plan", plan, overlaps}, &job, 1, cache->device,
                              step->stream));
    if (attends && !on_gpu)
        job.merge_teams = cache->batch * cache->kv_heads;
    if (job.fresh[0].data && job.tokens > VEA_PAGE) {
        /* Two launches, in the order that vea_kv_keep_exact needs: merge and code, then keep. */
        vea_kv_step_job first = job;
        first.keep_teams = 0;
        VEA_TRY(launch_finish(&first, cache->device, step->stream, overlaps));
        job.teams = job.merge_teams = job.most_filled = 0;
    }
    return launch_finish(&job, cache->device, step->stream, overlaps);
}
