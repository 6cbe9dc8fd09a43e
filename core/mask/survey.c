#include "mask/survey.h"

#include <string.h>

#include "cpu/tasks.h"
#include "fail.h"
#include "mask/pattern.h"
#include "tensor/argument.h"
#include "tensor/view.h"

typedef vea_status mask_work(const vea_mask *mask, void *context);

static vea_status with_mask(const vea_pattern *pattern, const vea_sizes *sizes, mask_work *work,
                            void *context) {
    VEA_TRY(vea_pattern_check_values(pattern, sizes));
    vea_pattern on_host;
    vea_status status = vea_pattern_to(pattern, vea_host, &on_host);
    if (status == VEA_OK) {
        const vea_mask mask = vea_mask_of(&on_host, sizes);
        status = work(&mask, context);
    }
    vea_pattern_release(&on_host);
    return status;
}

static vea_status fill_or_release(vea_task *task, const void *context, int64_t count, vea_tensor *tensor) {
    const vea_status status = vea_run_tasks(task, context, count, 0);
    if (status != VEA_OK)
        vea_tensor_release(tensor);
    return status;
}

/* ---- Tiles ---- */

typedef struct sorting {
    const vea_mask *mask;
    int32_t block_rows, blocks;
    const vea_selection *part;
    vea_block_sorter *sorter;
    const void *context;
    const vea_tensor *kinds;
} sorting;

static void sort_block(const void *context, int64_t index, void *scratch) {
    (void)scratch;
    const sorting *job = context;
    const vea_selection *part = job->part;
    const int64_t *shape = job->kinds->shape, flat_head = index / job->blocks;
    const vea_row_block block =
        vea_row_block_at(job->mask, part->batch.from + (int32_t)(flat_head / shape[1]), part->rows,
                         job->block_rows, (int32_t)(index % job->blocks));
    if (block.rows.from == block.rows.to)
        return;
    const vea_head_mask head = {job->mask, block.sequence, part->heads.from + (int32_t)(flat_head % shape[1]),
                                false};
    const int32_t first = block.rows.from / job->block_rows * job->block_rows;
    const int64_t at = flat_head * shape[2] + block.sequence.first_row + block.rows.from - part->rows.from;
    uint8_t *kinds = (uint8_t *)job->kinds->data + at * shape[3];
    job->sorter(job->context, &head, (vea_span){first, first + job->block_rows},
                (vea_span){part->tiles.from, part->tiles.to}, kinds);
    for (int32_t row = 1; row < block.rows.to - block.rows.from; row++)
        memcpy(kinds + row * shape[3], kinds, shape[3]);
}

vea_status vea_sort_blocks(const vea_mask *mask, int32_t block_rows, const vea_selection *resolved,
                           vea_block_sorter *sorter, const void *context, vea_tensor *kinds) {
    const vea_range ranges[] = {resolved->batch, resolved->heads, resolved->rows, resolved->tiles};
    int64_t shape[4];
    for (int32_t axis = 0; axis < 4; axis++)
        shape[axis] = ranges[axis].to - ranges[axis].from;
    VEA_TRY(vea_tensor_new(VEA_U8, vea_host, 4, shape, kinds));
    const sorting job = {mask,     block_rows, vea_row_block_count(mask, resolved->rows, block_rows),
                         resolved, sorter,     context,
                         kinds};
    return fill_or_release(sort_block, &job, shape[0] * shape[1] * job.blocks, kinds);
}

typedef struct tiling {
    const vea_sizes *sizes;
    int32_t block_rows, tile_keys;
    vea_selection part;
    vea_tensor *kinds;
} tiling;

static void sort_plainly(const void *context, const vea_head_mask *head, vea_span rows, vea_span tiles,
                         uint8_t *kinds) {
    const int32_t keys = ((const tiling *)context)->tile_keys;
    for (int32_t tile = tiles.from; tile < tiles.to; tile++)
        kinds[tile - tiles.from] =
            vea_mask_tile(head, rows, (vea_span){tile * keys, (tile + 1) * keys}, NULL);
}

static vea_status sort_tiles(const vea_mask *mask, void *context) {
    tiling *job = context;
    VEA_TRY(vea_selection_resolve(&job->part, job->sizes, (int32_t)vea_pieces(mask->kv_len, job->tile_keys)));
    return vea_sort_blocks(mask, job->block_rows, &job->part, sort_plainly, job, job->kinds);
}

vea_status vea_pattern_tiles(const vea_pattern *pattern, const vea_sizes *sizes, int32_t block_rows,
                             int32_t tile_keys, const vea_selection *part, vea_tensor *kinds) {
    enum { LARGEST = 1 << 20 };
    static const vea_selection whole;
    *kinds = (vea_tensor){0};
    if (block_rows < 1 || tile_keys < 1 || block_rows > LARGEST || tile_keys > LARGEST)
        return vea_fail(VEA_INVALID, "a tile has from 1 to 2^20 rows and keys, not %d by %d", block_rows,
                        tile_keys);
    return with_mask(pattern, sizes, sort_tiles,
                     &(tiling){sizes, block_rows, tile_keys, part ? *part : whole, kinds});
}

/* ---- Live keys ---- */

typedef struct live_search {
    const vea_mask *mask;
    uint8_t *live;
} live_search;

static void find_in_head(const void *context, int64_t index, void *scratch) {
    (void)scratch;
    const live_search *job = context;
    const vea_mask *mask = job->mask;
    const vea_sequence sequence = vea_sequence_at(mask, (int32_t)(index / mask->kv_heads));
    const int32_t kv_head = (int32_t)(index % mask->kv_heads);
    const int64_t flat_head = (int64_t)sequence.batch * mask->kv_heads + kv_head;
    vea_find_live_keys(mask, &sequence, kv_head, (vea_span){0, sequence.keys},
                       job->live + flat_head * mask->kv_len + sequence.first_key);
}

vea_status vea_mask_live_keys(const vea_mask *mask, vea_tensor *live) {
    VEA_TRY(
        vea_tensor_new(VEA_U8, vea_host, 3, (int64_t[]){mask->batch, mask->kv_heads, mask->kv_len}, live));
    return fill_or_release(find_in_head, &(live_search){mask, live->data},
                           (int64_t)mask->sequences * mask->kv_heads, live);
}

static vea_status find_live(const vea_mask *mask, void *live) {
    return vea_mask_live_keys(mask, live);
}

vea_status vea_pattern_live_keys(const vea_pattern *pattern, const vea_sizes *sizes, vea_tensor *live) {
    *live = (vea_tensor){0};
    return with_mask(pattern, sizes, find_live, live);
}

/* ---- Scores ---- */

static double count_row(const vea_head_mask *head, int32_t row) {
    enum { RUN = 1024 };
    const vea_mask *mask = head->mask;
    const vea_span band = vea_keys_in_reach(head, (vea_span){row, row + 1});
    if (!vea_has_mask_tensor(mask)) {
        const bool on_diagonal = mask->right == 0 && band.to > band.from &&
                                 band.to > vea_band(mask, &head->sequence, row - 1, row - 1).to;
        return band.to - band.from - (on_diagonal ? 0.5 : 0);
    }
    double biases[RUN];
    int64_t seen = 0;
    for (int32_t first = band.from; first < band.to; first += RUN) {
        const int32_t count = vea_min(RUN, band.to - first);
        vea_mask_row(head, row, (vea_span){first, first + count}, biases);
        for (int32_t i = 0; i < count; i++)
            seen += biases[i] != -INFINITY;
    }
    return (double)seen;
}

/* Whether a row sees just what the one before it does. */
static bool repeats_row(const vea_head_mask *head, int32_t row) {
    const vea_mask *mask = head->mask;
    if (row == 0 || !vea_has_mask_tensor(mask) || mask->dense.stride[2] || mask->bias.stride[2] ||
        (mask->block_mask.stride[2] && row % mask->block_rows == 0))
        return false;
    const vea_span own = vea_band(mask, &head->sequence, row, row);
    const vea_span before = vea_band(mask, &head->sequence, row - 1, row - 1);
    return own.from == before.from && own.to == before.to;
}

static vea_status count_scores(const vea_mask *mask, void *context) {
    const int32_t heads = vea_varies_along(mask, 1) ? mask->heads : 1;
    double scores = 0;
    for (int64_t index = 0; index < (int64_t)mask->sequences * heads; index++) {
        const vea_head_mask head = vea_head_mask_of(mask, (int32_t)(index / heads), (int32_t)(index % heads));
        double in_row = 0;
        for (int32_t row = 0; row < head.sequence.rows; row++)
            scores += in_row = repeats_row(&head, row) ? in_row : count_row(&head, row);
        if (vea_interrupt_requested())
            return vea_fail(VEA_INTERRUPTED, "interrupted");
    }
    *(double *)context = scores * mask->heads / heads;
    return VEA_OK;
}

vea_status vea_count_scores(const vea_pattern *pattern, const vea_sizes *sizes, double *scores) {
    return with_mask(pattern, sizes, count_scores, scores);
}
