/* Part of vea.h: a paged KV cache of 4, 8 or 16 bits, and attention over it. docs/cache.md has the format.
 *
 * The lengths live in the cache's memory, and no call but vea_kv_check and vea_kv_page waits or allocates. So
 * a CUDA graph can hold the others. On the CPU they run the model of the kernels. What only the device can
 * find wrong is refused there, and vea_kv_check names it later. */

enum { VEA_KV_PAGE_TOKENS = 128 };

/* Fill in the first part and call vea_kv_place, and the cache hands out its own pages.
 *
 * A serving engine fills in the second part itself, and leaves `ledger` NULL. Before an append, its table
 * lists the pages that the new tokens reach, and `copy_of` gives the last two pages of each sequence an exact
 * copy. All is found by the page, so a sequence may change its row of the table from one step to the next. */
typedef struct vea_kv_cache {
    vea_device device;
    vea_dtype dtype; /* bf16, f16 or f32: of the tokens, the queries and the results */
    int32_t batch, kv_heads, head_dim, v_dim, k_bits, v_bits;
    int32_t max_tokens; /* of one sequence */
    bool windowed;      /* a query sees `window` earlier keys */
    int32_t window;

    int32_t pages, copies;
    void *k_pool, *v_pool, *k_copies, *v_copies; /* of vea_kv_sizes' bytes each, aligned to 16 */
    int32_t *table;                              /* [batch][the pages of max_tokens] */
    int32_t *lengths;                            /* [batch] */
    int32_t *copy_of;                            /* [pages] */
    int32_t *fault;                              /* optional: one zero, for vea_kv_check */
    void *ledger;
} vea_kv_cache;

/* How bits are chosen by measurement: a layer takes the first widths, of K and of V, at which its last
 * queries are within the bound in every head, as rel-L1 against a cache of 16 bits. */
enum { VEA_KV_WIDTHS = 5 };

typedef struct vea_kv_auto_rule {
    int32_t widths[VEA_KV_WIDTHS][2];
    int32_t queries;
    double bound;
} vea_kv_auto_rule;

const vea_kv_auto_rule *vea_kv_auto(void);

/* The bytes of one page and of one copy, with all their KV heads. */
typedef struct vea_kv_sizes {
    size_t k_page, v_page, k_copy, v_copy;
} vea_kv_sizes;

vea_status vea_kv_sizes_of(const vea_kv_cache *cache, vea_kv_sizes *sizes);

/* Lays the cache out in zeroed memory, aligned to 16 bytes. With NULL for memory->data, this only sets
 * memory->bytes. The pool holds any sequences with `total_tokens` between them, or for 0 all at their
 * longest, and has at least `cache->pages`. */
vea_status vea_kv_place(vea_kv_cache *cache, int64_t total_tokens, vea_buffer *memory);

/* Appends k and v, if they are given, and attends with q, if that is. The tensors are [batch, heads or KV
 * heads, n, size] on the cache's device, with adjacent channels. Where the dtype has 16 bits and the sizes
 * are multiples of 8, the rows of q, k and v start at multiples of 16 bytes. */
typedef struct vea_kv_step {
    vea_tensor q, k, v;
    vea_tensor lens;  /* optional, contiguous i32 [batch]: only so many of the n rows count */
    vea_tensor sinks; /* optional, contiguous f32 [heads] */
    vea_tensor out;   /* bf16, f16 or f32. NaN for a sequence that was refused */
    vea_tensor lse;   /* optional, contiguous f32 [batch, heads, n] */
    double scale, softcap;
    int32_t splits;      /* of each head's keys. VEA_SPLITS_AUTO or 0 share the batch's keys evenly */
    bool all_or_nothing; /* with a ledger: one sequence that does not fit refuses the others too */
    void *stream;
    vea_buffer workspace;
} vea_kv_step;

/* The workspace follows from the shapes and `splits`. It holds nothing from one step to the next. */
vea_status vea_kv_step_workspace(const vea_kv_cache *cache, const vea_kv_step *step, size_t *bytes);
vea_status vea_kv_run_step(const vea_kv_cache *cache, const vea_kv_step *step);

/* Fills contiguous f32 [batch, KV heads, any length, size] with the values that attention reads. */
vea_status vea_kv_values(const vea_kv_cache *cache, const vea_tensor *k, const vea_tensor *v, void *stream);

/* Waits, and fails with the cause of the first refusal since the last check. `room` (optional) gets a count
 * of tokens that every sequence can surely still take. */
vea_status vea_kv_check(const vea_kv_cache *cache, void *stream, int32_t *room);

/* Makes CPU tensors of K's or V's part of a full page. A value is (code + centre) * step. */
typedef struct vea_kv_codes {
    vea_tensor codes;   /* i32 [token, channel]. Where the page holds 16-bit floats, their bits */
    vea_tensor steps;   /* f32 [channel] of K and [token] of V; absent for such floats */
    vea_tensor centres; /* i32, likewise */
} vea_kv_codes;

vea_status vea_kv_page(const vea_kv_cache *cache, int32_t sequence, int32_t head, int32_t index, bool of_v,
                       vea_kv_codes *codes);

/* ---- These need a ledger. A crop and a reorder take contiguous i32 [batch], and happen whole or not at all.
 * ---- */

vea_status vea_kv_crop(const vea_kv_cache *cache, const vea_tensor *lengths, void *stream);

/* Sequence i becomes what indices[i] was. */
vea_status vea_kv_reorder(const vea_kv_cache *cache, const vea_tensor *indices, void *stream);

/* Fills a new cache, which may have other bits, more pages, longer sequences and another batch size.
 * Sequences past that size must be empty. */
vea_status vea_kv_convert(const vea_kv_cache *to, const vea_kv_cache *from, void *stream);
