#include "recipe/batch.h"

#include <stdlib.h>

#include "device/memory.h"
#include "exact/blocks.h"
#include "fail.h"
#include "mask/mask.h"
#include "recipe/planes.h"
#include "recipe/recent.h"
#include "recipe/workspace.h"
#include "system/memory.h"
#include "tensor/argument.h"

enum { Q, K, V };

/* A batch ends once it has both this much workspace and enough rows for every thread. */
enum {
    CPU_BYTES = 1 << 20,
    GPU_BYTES = 1 << 28,
    ROWS_PER_TASK = 1024,
    TASKS_PER_THREAD = 4,
    MOST_HEADS = 512
};

/* The GPU holds about so many keys of a head: enough that a slab's launches cost little beside its work. */
enum { GPU_SLAB_KEYS = 2048 };

typedef struct kv_head {
    vea_sequence sequence;
    int32_t index;
} kv_head;

static int32_t slab_rows_of(const vea_recipe_setting *setting, int32_t operand) {
    const int32_t tile_keys = setting->job.arithmetic.tile_keys;
    if (setting->device.kind == VEA_CPU)
        return operand == Q ? VEA_SUBTILE_ROWS : tile_keys;
    return operand == Q ? VEA_MAX_AXIS : (int32_t)vea_pieces(GPU_SLAB_KEYS, tile_keys) * tile_keys;
}

static void carve_rounding(vea_plane *plane, bool is_stored, vea_device device, vea_carver *carver) {
    vea_carve_tables(plane, is_stored || vea_rounds_by_block(&plane->rounder), device, carver);
    if (device.kind == VEA_CPU)
        return;
    plane->pitch *= (int32_t)vea_pieces(plane->columns, plane->pitch);
    plane->values = vea_carve(carver, (double)vea_held_size(plane), sizeof(double));
}

/* A step of decoding has a few rows, whose keys come from a cache. */
static int32_t what_to_restore(const vea_arithmetic *arithmetic, const vea_sequence *sequence,
                               int32_t operand) {
    const bool is_step = sequence->rows < VEA_SUBTILE_ROWS && sequence->keys > sequence->rows;
    const bool meets_rounded_keys =
        arithmetic->q_mean_keys == VEA_KEYS_BY_SHAPE ? is_step : arithmetic->q_mean_keys == VEA_ROUNDED_KEYS;
    if (operand == V)
        return arithmetic->rotate_v ? VEA_ROTATES_BACK : VEA_RESTORES_NOTHING;
    const bool restores = operand == Q ? arithmetic->smooth_q && meets_rounded_keys : arithmetic->rope.is_on;
    return restores ? VEA_RESTORES_MEAN : VEA_RESTORES_NOTHING;
}

/* A cache rounded each block when it was whole, so the keys that have since left a window still count. */
static void keep_exact_keys(const vea_recipe_setting *setting, int64_t head, vea_plane *plane,
                            vea_carver *carver) {
    const vea_exact_keys *exact = &setting->job.arithmetic.exact;
    plane->reach.from = exact->block ? plane->reach.from / exact->block * exact->block : 0;
    plane->exact_rows = exact->first;
    plane->first_random_row = head * VEA_MAX_AXIS; /* which stays as the sequence grows */
    plane->unrounded = vea_carve(carver, (double)plane->rows * plane->columns, sizeof(double));
    if (setting->device.kind != VEA_CPU)
        plane->unrounded_values = vea_carve(carver, (double)vea_held_size(plane), sizeof(double));
}

static vea_plane operand_plane(const vea_recipe_batch *batch, const vea_sequence *sequence, int32_t operand,
                               int32_t head, vea_carver *carver) {
    const vea_recipe_setting *setting = batch->setting;
    const vea_arithmetic *arithmetic = &setting->job.arithmetic;
    const vea_tensor *tensor = &setting->operands[operand];
    const int32_t first = operand == Q ? sequence->first_row : sequence->first_key;
    const int32_t columns = (int32_t)tensor->shape[3];
    const int64_t offset =
        sequence->batch * tensor->stride[0] + head * tensor->stride[1] + first * tensor->stride[2];
    vea_plane plane = {
        .source = {(char *)tensor->data + offset * vea_dtype_size(tensor->dtype), tensor->stride[2],
                   tensor->stride[3], tensor->dtype},
        .rows = operand == Q ? sequence->rows : sequence->keys,
        .columns = columns,
        .reach = operand == Q ? (vea_span){0, sequence->rows} : vea_whole_band(&setting->host_mask, sequence),
        .first_row = (sequence->batch * tensor->shape[1] + head) * tensor->shape[2] + first,
        .nonfinite = batch->nonfinite ? batch->nonfinite + operand : NULL,
        .mean_rows = operand == Q ? arithmetic->q_mean_rows : INT32_MAX,
        .rotates = operand == V ? arithmetic->rotate_v : arithmetic->rotate,
        .restores = what_to_restore(arithmetic, sequence, operand),
        .rounder = operand == Q   ? arithmetic->q
                   : operand == K ? arithmetic->k
                                  : arithmetic->v,
        .slab_rows = slab_rows_of(setting, operand),
        .pitch = operand == V ? VEA_RECIPE_CHUNK : VEA_RECIPE_DEPTH,
    };
    if (operand == Q ? arithmetic->smooth_q : operand == K ? arithmetic->smooth_k : arithmetic->smooth_v)
        plane.means = vea_carve(carver, (double)vea_mean_count(&plane) * columns, sizeof(double));
    if (operand != V && arithmetic->balance) {
        plane.squares = vea_carve(carver, columns, sizeof(double));
        plane.factors = vea_carve(carver, columns, sizeof(double));
    }
    plane.first_random_row = plane.first_row;
    if (operand == K)
        plane.rope = arithmetic->rope;
    if (plane.rounder.is_function && setting->given[operand])
        plane.given = setting->given[operand] + vea_place_of(&plane, 0, 0);
    const bool has_exact_keys = operand != Q && arithmetic->exact.is_on;
    carve_rounding(&plane, has_exact_keys || plane.restores || plane.given, setting->device, carver);
    if (has_exact_keys)
        keep_exact_keys(setting, sequence->index * tensor->shape[1] + head, &plane, carver);
    return plane;
}

/* The plane as the attention meets it: a mean that was restored is no longer owed. */
static vea_plane as_attended(vea_plane plane) {
    plane.means = plane.restores == VEA_RESTORES_MEAN ? NULL : plane.means;
    return plane;
}

static double *carve_survey(const vea_arithmetic *arithmetic, const vea_sequence *sequence,
                            const vea_blocks *blocks, vea_carver *carver) {
    if (!vea_needs_survey(blocks))
        return NULL;
    return vea_carve(carver,
                     (double)vea_row_groups(blocks, sequence->rows) *
                         vea_tile_count(arithmetic, sequence->keys) *
                         vea_column_blocks(blocks, arithmetic->tile_keys),
                     sizeof(double));
}

static void complete_head(const vea_recipe_setting *setting, vea_recipe_head *head, vea_carver *carver) {
    const vea_arithmetic *arithmetic = &setting->job.arithmetic;
    const vea_window *work = &setting->job.work;
    const vea_sequence *sequence = &head->sequence;
    head->rows.from = vea_clamp(work->row_from - sequence->first_row, 0, sequence->rows);
    head->rows.to = vea_clamp(work->row_from + work->rows - sequence->first_row, 0, sequence->rows);
    if (head->head < work->head_from || head->head >= work->head_from + work->heads)
        head->rows.to = head->rows.from;
    if (head->rows.to == head->rows.from)
        return;
    if (vea_surveys_p(&arithmetic->p)) {
        head->p_inner = carve_survey(arithmetic, sequence, &arithmetic->p.inner, carver);
        head->p_outer = carve_survey(arithmetic, sequence, &arithmetic->p.outer, carver);
    }
    if (arithmetic->skip_rows)
        head->tile_states = vea_carve(carver,
                                      (double)vea_pieces(sequence->rows, arithmetic->skip_rows) *
                                          vea_tile_count(arithmetic, sequence->keys),
                                      sizeof(double));
    if (arithmetic->exact.is_on)
        head->rounded_keys = vea_carve(carver, sequence->rows, sizeof(int32_t));
    if (setting->device.kind == VEA_CPU)
        return;
    if (arithmetic->smooth_q && !head->q.restores)
        head->key_offsets = vea_carve(carver, (double)vea_mean_count(&head->q) * vea_most_slab_rows(&head->k),
                                      sizeof(double));
    head->sums =
        vea_carve(carver, (head->rows.to - head->rows.from + 2.0 * VEA_RECIPE_WARP_ROWS) * 2 * head->v.pitch,
                  sizeof(double));
    head->states = vea_carve(carver, sequence->rows + VEA_RECIPE_WARP_ROWS, sizeof(vea_row_state));
}

/* The output is rounded where it lies. */
static vea_plane output_plane(const vea_recipe_setting *setting, const vea_recipe_head *head,
                              vea_carver *carver) {
    const vea_recipe_job *job = &setting->job;
    const int32_t rows = head->rows.to - head->rows.from;
    vea_plane plane = {.columns = head->v.columns, .slab_rows = 1, .pitch = 4};
    if (rows == 0 || !job->out || !job->arithmetic.output.is_on)
        return plane;
    plane.source = plane.target =
        (vea_matrix){vea_out_row(job, head, head->rows.from), job->out_stride[2], 1, VEA_F64};
    plane.rows = plane.reach.to = rows;
    plane.first_row = plane.first_random_row = head->q.first_row + head->rows.from;
    plane.rounder = job->arithmetic.output;
    plane.slab_rows = setting->device.kind == VEA_CPU ? vea_slab_rows_for(&plane) : rows;
    carve_rounding(&plane, false, setting->device, carver);
    return plane;
}

/* Fills the batch's arrays at one of its KV heads. */
static void lay_out(const vea_recipe_batch *batch, const kv_head *unit, int32_t place, vea_carver *carver) {
    vea_plane *planes = batch->planes + (int64_t)place * (VEA_FIRST_Q_PLANE + batch->group);
    planes[VEA_K_PLANE] = operand_plane(batch, &unit->sequence, K, unit->index, carver);
    planes[VEA_V_PLANE] = operand_plane(batch, &unit->sequence, V, unit->index, carver);
    if (vea_has_mask_tensor(&batch->setting->host_mask))
        planes[VEA_K_PLANE].live = planes[VEA_V_PLANE].live = vea_carve(carver, unit->sequence.keys, 1);
    for (int32_t member = 0; member < batch->group; member++) {
        const int32_t index = unit->index * batch->group + member, at = place * batch->group + member;
        planes[VEA_FIRST_Q_PLANE + member] = operand_plane(batch, &unit->sequence, Q, index, carver);
        batch->heads[at] = (vea_recipe_head){.sequence = unit->sequence,
                                             .head = index,
                                             .q = as_attended(planes[VEA_FIRST_Q_PLANE + member]),
                                             .k = as_attended(planes[VEA_K_PLANE]),
                                             .v = planes[VEA_V_PLANE]};
        complete_head(batch->setting, &batch->heads[at], carver);
        batch->outputs[at] = output_plane(batch->setting, &batch->heads[at], carver);
    }
}

static size_t array_bytes(int64_t kv_heads, int64_t group) {
    return kv_heads * ((VEA_FIRST_Q_PLANE + 2 * group) * sizeof(vea_plane) + group * sizeof(vea_recipe_head));
}

static void place_arrays(vea_recipe_batch *batch, int32_t kv_heads) {
    batch->head_count = kv_heads * batch->group;
    batch->plane_count = kv_heads * VEA_FIRST_Q_PLANE + batch->head_count;
    batch->outputs = batch->planes + batch->plane_count;
    batch->heads = (vea_recipe_head *)(batch->outputs + batch->head_count);
}

static void lay_out_all(vea_recipe_batch *batch, const kv_head *units, vea_carver *carver) {
    place_arrays(batch, batch->kv_heads);
    if (batch->setting->device.kind != VEA_CPU)
        batch->copies = vea_carve(carver, 1, array_bytes(batch->kv_heads, batch->group));
    batch->nonfinite = vea_carve(carver, 3, sizeof(uint64_t));
    for (int32_t place = 0; place < batch->kv_heads; place++)
        lay_out(batch, &units[place], place, carver);
}

static vea_status move_bytes(vea_device device, void *target, const void *source, size_t bytes) {
    if (device.kind != VEA_CPU)
        return vea_gpu_transfer(device.index, target, source, bytes);
    memcpy(target, source, bytes);
    return VEA_OK;
}

static vea_status find_live_keys(const vea_recipe_setting *setting, const kv_head *unit, const vea_plane *k) {
    uint8_t *live;
    if (!k->live || k->rows == 0)
        return VEA_OK;
    VEA_TRY(vea_host_alloc(k->rows, "the keys that are seen", &live));
    vea_mask mask = setting->host_mask;
    if (setting->job.arithmetic.exact.is_on) /* see keep_exact_keys */
        mask.left = mask.q_len > mask.kv_len ? mask.q_len : mask.kv_len;
    vea_find_live_keys(&mask, &unit->sequence, unit->index, (vea_span){0, k->rows}, live);
    const vea_status status = move_bytes(setting->device, (void *)k->live, live, k->rows);
    free(live);
    return status;
}

static vea_status find_rounded_keys(const vea_recipe_setting *setting, const vea_recipe_head *head) {
    const size_t bytes = head->sequence.rows * sizeof(int32_t);
    int32_t *counts;
    if (!head->rounded_keys)
        return VEA_OK;
    VEA_TRY(vea_host_alloc(bytes, "the keys that are rounded", &counts));
    vea_status status =
        vea_count_rounded_keys(&setting->job.arithmetic.exact, &setting->host_mask, head, counts);
    if (status == VEA_OK)
        status = move_bytes(setting->device, head->rounded_keys, counts, bytes);
    free(counts);
    return status;
}

/* Of the blocks that hold the wanted rows. */
static vea_status count_tiles(const vea_recipe_setting *setting, const vea_recipe_head *head) {
    const vea_arithmetic *arithmetic = &setting->job.arithmetic;
    double *states;
    if (!head->tile_states || head->sequence.keys == 0)
        return VEA_OK;
    const double *first = vea_tile_state(arithmetic, head, head->rows.from, 0);
    const int64_t count =
        vea_tile_state(arithmetic, head, head->rows.to - 1, vea_tile_count(arithmetic, head->sequence.keys)) -
        first;
    VEA_TRY(vea_host_alloc(count * sizeof *states, "the skipped tiles", &states));
    const vea_status status = move_bytes(setting->device, states, first, count * sizeof *states);
    for (int64_t i = 0; i < count && status == VEA_OK; i++)
        setting->tiles[(int32_t)states[i]]++;
    free(states);
    return status;
}

static vea_status refuse_nonfinite(const vea_recipe_batch *batch) {
    uint64_t found[3];
    VEA_TRY(move_bytes(batch->setting->device, found, batch->nonfinite, sizeof found));
    for (int32_t operand = Q; operand <= V; operand++) {
        const int64_t *shape = batch->setting->operands[operand].shape;
        const uint64_t place = ~found[operand], row = place / shape[3], head = row / shape[2];
        if (found[operand])
            return vea_fail(VEA_INVALID, "%c has a NaN or infinity at batch %d, head %d, row %d, channel %d",
                            "qkv"[operand], (int)(head / shape[1]), (int)(head % shape[1]),
                            (int)(row % shape[2]), (int)(place % shape[3]));
    }
    return VEA_OK;
}

static vea_status run_batch(vea_recipe_batch *batch, const kv_head *units, vea_batch_work *work,
                            const void *context) {
    vea_carver carver = {0};
    vea_recipe_workspace workspace;
    lay_out_all(batch, units, &carver);
    VEA_TRY(vea_borrow_workspace(batch->setting->device, carver.used, &workspace));
    lay_out_all(batch, units, &(vea_carver){.memory = workspace.data});
    vea_status status = VEA_OK;
    for (int32_t place = 0; place < batch->kv_heads && status == VEA_OK; place++)
        status = find_live_keys(batch->setting, &units[place], &batch->heads[place * batch->group].k);
    for (int32_t i = 0; i < batch->head_count && status == VEA_OK; i++)
        status = find_rounded_keys(batch->setting, &batch->heads[i]);
    if (status == VEA_OK)
        status = work(batch, context);
    for (int32_t i = 0; i < batch->head_count && status == VEA_OK; i++)
        status = count_tiles(batch->setting, &batch->heads[i]);
    if (status == VEA_OK && !batch->setting->allows_nonfinite)
        status = refuse_nonfinite(batch);
    vea_return_workspace(&workspace);
    batch->kv_heads = 0;
    return status;
}

static bool is_wanted(const vea_window *work, const vea_sequence *sequence) {
    return sequence->batch >= work->batch_from && sequence->batch < work->batch_from + work->batches &&
           sequence->rows > 0 && sequence->first_row < work->row_from + work->rows &&
           sequence->first_row + sequence->rows > work->row_from;
}

static vea_status run_batches(vea_recipe_batch *batch, int32_t capacity, vea_batch_work *work,
                              const void *context) {
    const vea_recipe_setting *setting = batch->setting;
    const vea_window *wanted = &setting->job.work;
    const bool on_cpu = setting->device.kind == VEA_CPU;
    const int32_t last = (wanted->head_from + wanted->heads - 1) / batch->group;
    kv_head units[MOST_HEADS] = {0};
    vea_carver need = {0};
    int64_t tasks = 0;
    for (int32_t index = 0; index < setting->host_mask.sequences; index++) {
        const vea_sequence sequence = vea_sequence_at(&setting->host_mask, index);
        for (int32_t kv = wanted->head_from / batch->group; kv <= last && is_wanted(wanted, &sequence);
             kv++) {
            units[batch->kv_heads] = (kv_head){sequence, kv};
            lay_out(batch, &units[batch->kv_heads++], 0, &need);
            tasks += batch->group * vea_pieces(vea_min(sequence.rows, wanted->rows), ROWS_PER_TASK);
            const bool is_full =
                on_cpu ? need.used >= CPU_BYTES && tasks >= (int64_t)TASKS_PER_THREAD * vea_cpu_threads()
                       : need.used >= GPU_BYTES;
            if (is_full || batch->kv_heads == capacity) {
                VEA_TRY(run_batch(batch, units, work, context));
                need.used = tasks = 0;
            }
        }
    }
    return batch->kv_heads ? run_batch(batch, units, work, context) : VEA_OK;
}

vea_status vea_for_each_batch(const vea_recipe_setting *setting, vea_batch_work *work, const void *context) {
    const vea_mask *mask = &setting->host_mask;
    vea_recipe_batch batch = {.setting = setting, .group = mask->heads / mask->kv_heads};
    const int64_t in_all = (int64_t)mask->sequences * mask->kv_heads,
                  fitting = vea_pieces(MOST_HEADS, batch.group);
    const int32_t capacity = (int32_t)(in_all < fitting ? in_all : fitting);
    VEA_TRY(vea_host_alloc(array_bytes(capacity, batch.group), "the heads of a recipe's run", &batch.planes));
    place_arrays(&batch, 1);
    const vea_status status = run_batches(&batch, capacity, work, context);
    free(batch.planes);
    return status;
}
