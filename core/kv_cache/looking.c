/* Looking at a cache: its values, a page's codes, and what it has refused. */
#include <stdlib.h>

#include "device/memory.h"
#include "kv_cache/launch.h"
#include "kv_cache/layout.h"
#include "system/memory.h"
#include "tensor/argument.h"
#include "tensor/view.h"

static void read_page(const void *job, int64_t team, void *scratch) {
    (void)scratch;
    vea_kv_read_page(job, team);
}

vea_status vea_kv_values(const vea_kv_cache *cache, const vea_tensor *k, const vea_tensor *v, void *stream) {
    vea_kv_books books;
    VEA_TRY(vea_kv_open(cache, &books));
    VEA_CHECK_GIVEN(k);
    int64_t shape[4] = {cache->batch, cache->kv_heads, k->shape[2], cache->head_dim};
    VEA_TRY(vea_kv_check_contiguous("k", k, VEA_F32, 4, shape, cache->device));
    shape[3] = cache->v_dim;
    VEA_TRY(vea_kv_check_contiguous("v", v, VEA_F32, 4, shape, cache->device));
    if (shape[2] > cache->max_tokens)
        return vea_fail(VEA_INVALID, "k and v are longer than the cache's max_tokens");
    const vea_kv_read_job job = {books.pages, {k->data, v->data}, (int32_t)shape[2]};
    return vea_kv_launch(&(vea_kv_work){"vea_kv_read", read_page, false}, &job,
                         shape[0] * shape[1] * vea_kv_pages_of(job.length), cache->device, stream);
}

static vea_status transfer(const vea_kv_cache *cache, void *target, const void *source, size_t bytes) {
    if (cache->device.kind == VEA_CUDA)
        return vea_gpu_transfer(cache->device.index, target, source, bytes);
    memcpy(target, source, bytes);
    return VEA_OK;
}

static vea_status name_refusal(const vea_kv_cache *cache, int32_t fault) {
    const int32_t sequence = fault / VEA_KV_CAUSES;
    switch (fault % VEA_KV_CAUSES) {
    case VEA_KV_TOO_LONG:
        return vea_fail(VEA_INVALID, "an append did not fit: sequence %d would pass max_tokens, %d", sequence,
                        cache->max_tokens);
    case VEA_KV_POOL_FULL:
        return vea_fail(VEA_INVALID,
                        "a change did not fit: the cache's pool of %d pages is full (raise total_tokens)",
                        cache->pages);
    case VEA_KV_BAD_LENS:
        return vea_fail(VEA_INVALID, "lens[%d] is negative, or more than the tokens that were given",
                        sequence);
    case VEA_KV_BAD_CROP:
        return vea_fail(VEA_INVALID,
                        "cannot crop sequence %d to a length that is negative or more than it has", sequence);
    case VEA_KV_BAD_INDEX:
        return vea_fail(VEA_INVALID, "cannot reorder: indices[%d] is none of the %d sequences", sequence,
                        cache->batch);
    case VEA_KV_GIVEN_BACK:
        return vea_fail(VEA_INVALID, "sequence %d needs keys that its window of %d has given back", sequence,
                        cache->window);
    default:
        return vea_fail(VEA_INVALID, "sequence %d has a length, a page or a copy that is outside the cache",
                        sequence);
    }
}

static vea_status find_room(const vea_kv_cache *cache, const vea_kv_books *books, int32_t *lengths,
                            int32_t *room) {
    VEA_TRY(transfer(cache, lengths, cache->lengths, cache->batch * sizeof *lengths));
    *room = cache->max_tokens;
    for (int32_t b = 0; b < cache->batch; b++)
        *room = vea_min(*room, cache->max_tokens - vea_max(lengths[b], 0));
    if (cache->ledger && cache->pages / cache->batch < vea_kv_most_pages(&books->pages)) {
        vea_kv_totals totals;
        VEA_TRY(transfer(cache, &totals, books->ledger.totals, sizeof totals));
        *room = vea_min(*room, (cache->pages - totals.used) / cache->batch * VEA_PAGE);
    }
    return VEA_OK;
}

vea_status vea_kv_check(const vea_kv_cache *cache, void *stream, int32_t *room) {
    vea_kv_books books;
    VEA_TRY(vea_kv_open(cache, &books));
    if (cache->device.kind == VEA_CUDA)
        VEA_TRY(vea_gpu_synchronize(cache->device.index, stream));
    int32_t fault = 0, *lengths;
    if (cache->fault)
        VEA_TRY(transfer(cache, &fault, cache->fault, sizeof fault));
    if (fault) {
        VEA_TRY(transfer(cache, cache->fault, &(int32_t){0}, sizeof fault));
        return name_refusal(cache, fault);
    }
    if (!room)
        return VEA_OK;
    VEA_TRY(vea_host_alloc(cache->batch * sizeof *lengths, "a cache's lengths", &lengths));
    const vea_status status = find_room(cache, &books, lengths, room);
    free(lengths);
    return status;
}

static vea_status unpack(const vea_kv_side *side, const char *page, vea_kv_codes *unpacked) {
    const int64_t groups = side->by_channel ? side->dim : VEA_PAGE;
    VEA_TRY(vea_tensor_new(VEA_I32, vea_host, 2, (int64_t[]){VEA_PAGE, side->dim}, &unpacked->codes));
    for (int32_t i = 0; i < VEA_PAGE * side->dim; i++) {
        const int32_t token = i / side->dim, channel = i % side->dim;
        const int32_t inner = side->by_channel ? channel : token, outer = side->by_channel ? token : channel;
        ((int32_t *)unpacked->codes.data)[i] =
            vea_kv_code_in_run(page + vea_kv_run_at(side, inner, outer), side->bits, inner);
    }
    if (side->is_plain)
        return VEA_OK;
    VEA_TRY(vea_tensor_new(VEA_F32, vea_host, 1, &groups, &unpacked->steps));
    VEA_TRY(vea_tensor_new(VEA_I32, vea_host, 1, &groups, &unpacked->centres));
    for (int32_t i = 0; i < groups; i++) {
        ((float *)unpacked->steps.data)[i] = vea_bf16_to_f32(((const vea_kv_range *)page)[i].step);
        ((int32_t *)unpacked->centres.data)[i] = ((const vea_kv_range *)page)[i].centre;
    }
    return VEA_OK;
}

vea_status vea_kv_page(const vea_kv_cache *cache, int32_t sequence, int32_t head, int32_t index, bool of_v,
                       vea_kv_codes *codes) {
    vea_kv_books books;
    VEA_TRY(vea_kv_open(cache, &books));
    VEA_CHECK_GIVEN(codes);
    *codes = (vea_kv_codes){0};
    if (sequence < 0 || sequence >= cache->batch || head < 0 || head >= cache->kv_heads)
        return vea_fail(VEA_INVALID, "the cache has %d sequences and %d KV heads, counted from 0",
                        cache->batch, cache->kv_heads);
    int32_t length, page;
    VEA_TRY(transfer(cache, &length, cache->lengths + sequence, sizeof length));
    if (index < 0 || index >= vea_min(length, cache->max_tokens) / VEA_PAGE)
        return vea_fail(VEA_INVALID, "sequence %d has %d full pages, so none has the number %d", sequence,
                        length / VEA_PAGE, index);
    VEA_TRY(transfer(cache, &page, vea_kv_entry(&books.pages, sequence, index), sizeof page));
    if (page < 0 || page >= cache->pages)
        return vea_fail(VEA_INVALID, "sequence %d has given its page %d back", sequence, index);

    const vea_kv_side *side = &books.pages.sides[of_v];
    char *bytes;
    VEA_TRY(vea_host_alloc((size_t)side->page_bytes, "a page", &bytes));
    vea_status status =
        transfer(cache, bytes, vea_kv_page_bytes(&books.pages, of_v, page, head), (size_t)side->page_bytes);
    status = status == VEA_OK ? unpack(side, bytes, codes) : status;
    free(bytes);
    return status;
}
