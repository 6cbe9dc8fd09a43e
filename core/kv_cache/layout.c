#include "kv_cache/layout.h"

#include "cpu/tasks.h"
#include "tensor/argument.h"

_Static_assert((int)VEA_KV_PAGE_TOKENS == VEA_PAGE, "vea.h states the page's size");

enum { LARGEST_DIM = 256, MOST_PAGES = 1 << 30 };

static vea_status check_count(const char *name, int64_t count, int64_t least, int64_t most) {
    return count >= least && count <= most
               ? VEA_OK
               : vea_fail(VEA_INVALID, "a cache's %s must be from %lld to %lld, not %lld", name,
                          (long long)least, (long long)most, (long long)count);
}

static vea_status describe_side(const vea_kv_cache *cache, bool is_k, vea_kv_side *side) {
    const int32_t bits = is_k ? cache->k_bits : cache->v_bits, dim = is_k ? cache->head_dim : cache->v_dim;
    VEA_TRY(check_count(is_k ? "head_dim" : "v_dim", dim, 1, LARGEST_DIM));
    if (bits != 4 && bits != 8 && bits != 16)
        return vea_fail(VEA_INVALID, "a cache's bits must be 4, 8 or 16, not %d", bits);
    const int32_t blocks = vea_ceil_div(dim, VEA_BLOCK), channels = blocks * VEA_BLOCK;
    *side = (vea_kv_side){.pool = is_k ? cache->k_pool : cache->v_pool,
                          .copies = is_k ? cache->k_copies : cache->v_copies,
                          .bits = bits,
                          .dim = dim,
                          .blocks = blocks,
                          .inner_blocks = is_k ? blocks : VEA_PAGE_BLOCKS,
                          .row_bytes = channels * vea_dtype_size(cache->dtype),
                          .by_channel = is_k,
                          .is_plain = bits == 16 && cache->dtype != VEA_F32};
    side->codes_at = side->is_plain ? 0 : (is_k ? channels : VEA_PAGE) * (int32_t)sizeof(vea_kv_range);
    side->first_at = side->codes_at + VEA_PAGE * channels * bits / 8;
    side->page_bytes = vea_ceil_div(side->first_at + side->row_bytes, 128) * 128;
    return VEA_OK;
}

static vea_status describe(const vea_kv_cache *cache, vea_kv_pages *pages) {
    VEA_CHECK_GIVEN(cache);
    if (cache->dtype != VEA_BF16 && cache->dtype != VEA_F16 && cache->dtype != VEA_F32)
        return vea_fail(VEA_INVALID, "a cache's dtype must be bf16, f16 or f32");
    if (cache->device.kind != VEA_CPU && cache->device.kind != VEA_CUDA)
        return vea_fail(VEA_INVALID, "a cache's device must be the CPU or a GPU");
    VEA_TRY(check_count("batch", cache->batch, 1, 1 << 20));
    VEA_TRY(check_count("kv_heads", cache->kv_heads, 1, 1 << 16));
    VEA_TRY(check_count("max_tokens", cache->max_tokens, 1, VEA_KV_LONGEST));
    VEA_TRY(check_count("window", cache->windowed ? cache->window : 0, 0, INT32_MAX));
    *pages = (vea_kv_pages){.table = cache->table,
                            .lengths = cache->lengths,
                            .copy_of = cache->copy_of,
                            .fault = cache->fault,
                            .type = (int32_t)cache->dtype,
                            .batch = cache->batch,
                            .kv_heads = cache->kv_heads,
                            .max_tokens = cache->max_tokens,
                            .width = vea_kv_pages_of(cache->max_tokens),
                            .window = cache->windowed ? vea_min(cache->window, VEA_NO_WINDOW) : VEA_NO_WINDOW,
                            .page_count = cache->pages,
                            .copy_count = cache->copies};
    VEA_TRY(check_count("pages, over all sequences and KV heads,",
                        (int64_t)pages->batch * pages->kv_heads * pages->width, 1, MOST_PAGES));
    VEA_TRY(describe_side(cache, true, &pages->sides[0]));
    return describe_side(cache, false, &pages->sides[1]);
}

static vea_kv_sizes sizes_of(const vea_kv_pages *pages) {
    const size_t heads = (size_t)pages->kv_heads;
    return (vea_kv_sizes){heads * pages->sides[0].page_bytes, heads * pages->sides[1].page_bytes,
                          heads * VEA_PAGE * pages->sides[0].row_bytes,
                          heads * VEA_PAGE * pages->sides[1].row_bytes};
}

vea_status vea_kv_sizes_of(const vea_kv_cache *cache, vea_kv_sizes *sizes) {
    vea_kv_pages pages;
    VEA_CHECK_GIVEN(sizes);
    VEA_TRY(describe(cache, &pages));
    *sizes = sizes_of(&pages);
    return VEA_OK;
}

int32_t vea_kv_most_pages(const vea_kv_pages *pages) {
    return vea_min(pages->width, vea_kv_pages_of(pages->window + 2 * VEA_RECENT) + 1);
}

static vea_kv_ledger carve_ledger(vea_carver *carver, const vea_kv_pages *pages) {
    vea_kv_ledger ledger;
    ledger.totals = vea_carve(carver, 1, sizeof *ledger.totals);
    ledger.owners = vea_carve(carver, pages->page_count, sizeof(int32_t));
    ledger.free_pages = vea_carve(carver, pages->page_count, sizeof(int32_t));
    ledger.accounts = vea_carve(carver, pages->batch, sizeof *ledger.accounts);
    ledger.scratch = vea_carve(carver, pages->batch, sizeof *ledger.scratch);
    ledger.old_table = vea_carve(carver, (double)pages->batch * pages->width, sizeof(int32_t));
    return ledger;
}

vea_status vea_kv_place(vea_kv_cache *cache, int64_t total_tokens, vea_buffer *memory) {
    vea_kv_pages pages;
    VEA_CHECK_GIVEN(memory);
    VEA_TRY(describe(cache, &pages));
    VEA_TRY(check_count("total_tokens", total_tokens ? total_tokens : 1, 1, (int64_t)MOST_PAGES * VEA_PAGE));
    /* Each sequence but one may waste most of its last page. */
    const int64_t enough = (int64_t)pages.batch * vea_kv_most_pages(&pages);
    const int64_t asked = total_tokens ? vea_pieces(total_tokens, VEA_PAGE) + pages.batch - 1 : enough;
    cache->pages = pages.page_count = vea_max(cache->pages, (int32_t)(asked < enough ? asked : enough));
    cache->copies = 2 * pages.batch;

    const vea_kv_sizes sizes = sizes_of(&pages);
    vea_carver carver = {memory->data, 0};
    cache->lengths = vea_carve(&carver, pages.batch, sizeof(int32_t));
    cache->fault = vea_carve(&carver, 1, sizeof(int32_t));
    cache->table = vea_carve(&carver, (double)pages.batch * pages.width, sizeof(int32_t));
    cache->copy_of = vea_carve(&carver, cache->pages, sizeof(int32_t));
    cache->ledger = carve_ledger(&carver, &pages).totals;
    cache->k_copies = vea_carve(&carver, cache->copies, sizes.k_copy);
    cache->v_copies = vea_carve(&carver, cache->copies, sizes.v_copy);
    cache->k_pool = vea_carve(&carver, cache->pages, sizes.k_page);
    cache->v_pool = vea_carve(&carver, cache->pages, sizes.v_page);
    if (memory->data && memory->bytes < carver.used)
        return vea_fail(VEA_INVALID, "the cache needs %zu bytes, and has %zu", carver.used, memory->bytes);
    memory->bytes = carver.used;
    return VEA_OK;
}

vea_status vea_kv_open(const vea_kv_cache *cache, vea_kv_books *books) {
    VEA_TRY(describe(cache, &books->pages));
    VEA_TRY(check_count("pages", cache->pages, 1, MOST_PAGES / cache->kv_heads));
    VEA_TRY(check_count("copies", cache->copies, 1, MOST_PAGES / cache->kv_heads));
    const void *pools[] = {cache->k_pool, cache->v_pool, cache->k_copies, cache->v_copies};
    for (int32_t i = 0; i < 4; i++)
        if (!pools[i] || (uintptr_t)pools[i] % 16)
            return vea_fail(VEA_INVALID, "a cache's pools and copies must be given, and aligned to 16 bytes");
    if (!cache->table || !cache->lengths || !cache->copy_of)
        return vea_fail(VEA_INVALID, "a cache needs its table, lengths and copy_of");
    books->ledger = carve_ledger(&(vea_carver){cache->ledger, 0}, &books->pages);
    return VEA_OK;
}
