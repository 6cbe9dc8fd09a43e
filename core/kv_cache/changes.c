/* Cropping, reordering and converting a cache that hands out its own pages. */
#include "kv_cache/launch.h"
#include "kv_cache/layout.h"
#include "tensor/argument.h"

#include "decode/convert.h"

static vea_status open_with_ledger(const vea_kv_cache *cache, vea_kv_books *books) {
    VEA_TRY(vea_kv_open(cache, books));
    return cache->ledger ? VEA_OK : vea_fail(VEA_INVALID, "this call needs a cache from vea_kv_place");
}

static void crop(const void *context, int64_t team, void *scratch) {
    const vea_kv_change_job *job = context;
    (void)team, (void)scratch;
    vea_kv_crop_pages(&job->books, job->numbers);
}

static void reorder(const void *context, int64_t team, void *scratch) {
    const vea_kv_change_job *job = context;
    (void)team, (void)scratch;
    vea_kv_reorder_pages(&job->books, job->numbers);
}

static void move_pages(const void *job, int64_t team, void *scratch) {
    (void)scratch;
    vea_kv_move_page(&((const vea_kv_change_job *)job)->books, team);
}

static vea_status change(const vea_kv_cache *cache, const vea_kv_work *work, const char *name,
                         const vea_tensor *numbers, void *stream) {
    vea_kv_change_job job;
    VEA_TRY(open_with_ledger(cache, &job.books));
    VEA_TRY(vea_kv_check_contiguous(name, numbers, VEA_I32, 1, &(int64_t){cache->batch}, cache->device));
    job.numbers = numbers->data;
    VEA_TRY(vea_kv_launch(work, &job, 1, cache->device, stream));
    return vea_kv_launch(&(vea_kv_work){"vea_kv_move_pages", move_pages, false}, &job,
                         (int64_t)2 * cache->batch * cache->kv_heads, cache->device, stream);
}

vea_status vea_kv_crop(const vea_kv_cache *cache, const vea_tensor *lengths, void *stream) {
    return change(cache, &(vea_kv_work){"vea_kv_crop", crop, false}, "lengths", lengths, stream);
}

vea_status vea_kv_reorder(const vea_kv_cache *cache, const vea_tensor *indices, void *stream) {
    return change(cache, &(vea_kv_work){"vea_kv_reorder", reorder, false}, "indices", indices, stream);
}

static void convert(const void *job, int64_t team, void *scratch) {
    (void)scratch;
    vea_kv_convert_part(job, team);
}

vea_status vea_kv_convert(const vea_kv_cache *to, const vea_kv_cache *from, void *stream) {
    vea_kv_convert_job job;
    VEA_TRY(open_with_ledger(from, &job.from));
    VEA_TRY(open_with_ledger(to, &job.to));
    if (to->device.kind != from->device.kind || to->device.index != from->device.index ||
        to->dtype != from->dtype || to->kv_heads != from->kv_heads || to->head_dim != from->head_dim ||
        to->v_dim != from->v_dim || job.to.pages.window != job.from.pages.window)
        return vea_fail(VEA_INVALID,
                        "a cache keeps its device, dtype, heads, head sizes and window when it is converted");
    if (to->max_tokens < from->max_tokens || to->pages < from->pages)
        return vea_fail(VEA_INVALID, "a cache's max_tokens and pool cannot shrink when it is converted");
    const int64_t entries = (int64_t)vea_kv_converted_batch(&job) * job.from.pages.width;
    return vea_kv_launch(&(vea_kv_work){"vea_kv_convert", convert, false}, &job, 1 + entries * from->kv_heads,
                         from->device, stream);
}
