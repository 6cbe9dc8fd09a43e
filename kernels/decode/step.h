/* One step of a cache: what its kernels and their model are given. Both C and CUDA read this file.
 *
 * Attention reads the cache as it was, and the new tokens where the caller has them. So it does not wait for
 * the append. A second kernel merges its parts, and stores the tokens. */
#ifndef VEA_KERNELS_DECODE_STEP_H
#define VEA_KERNELS_DECODE_STEP_H

#include "decode/ledger.h"

enum {
    VEA_DECODE_WARPS = 2,  /* of a block of the attention kernel, so that it fits on every GPU */
    VEA_DECODE_BLOCKS = 4, /* on one of Hopper's multiprocessors; half as many for the widest heads */
    VEA_DECODE_ROWS = 8,   /* an mma's 16 rows are their high and low halves */
    VEA_FINISH_THREADS = 256,
    VEA_FINISH_BLOCKS = 4, /* on one multiprocessor */
    VEA_MOST_WAYS = 32,
    VEA_MERGED_AT_ONCE = 6,
    VEA_KV_REFUSED = -1
};

/* A warp's shared memory, in a kernel for so many blocks of channels and rows. Its two stages each hold a
 * chunk of codes and a page's ranges. rows.cuh has the struct. */
#define VEA_DECODE_CHUNK(blocks) (((blocks) > 4 ? (blocks) : 4) * 2048)
#define VEA_DECODE_STAGE(blocks) (VEA_DECODE_CHUNK(blocks) / 16 * 17)
#define VEA_DECODE_SHARED(blocks, rows) \
    (2 * VEA_DECODE_STAGE(blocks) + 128 + (rows)*4 * ((blocks)*VEA_BLOCK + 4))

/* A sequence's length before and after an append. `to` may be VEA_KV_REFUSED. */
typedef struct vea_kv_growth {
    int32_t from, to, pages_needed;
    int32_t copies[2]; /* of its last page and the one before, if the append writes to them */
} vea_kv_growth;

/* The parts of one KV head's rows, and how many of the queries count. */
typedef struct vea_kv_span {
    int32_t first, count, queries;
} vea_kv_span;

typedef struct vea_kv_step_job {
    vea_kv_books books;
    vea_floats q, fresh[2], out; /* `data` is NULL in those that the step lacks */
    const int32_t *lens;
    const float *sinks;
    float *lse;

    vea_kv_growth *growth; /* [batch]. These four are the workspace */
    int32_t *filling;      /* a count, and then the sequences in which a page fills */
    vea_kv_span *spans;    /* [batch][KV head] */
    float *parts;          /* [part][row][part_floats]: the sums, then m and d */

    float slope, cap; /* a logit, to base 2, is slope * score, or cap * tanh(slope * score * ln(2) / 2) */
    int32_t tokens, group;
    int32_t rows;                   /* of a KV head: query * group + head */
    int32_t block_rows, row_blocks; /* a warp takes one block of rows */
    int32_t workers, splits;        /* a worker is one warp for each block; 0 splits share the work evenly */
    int32_t part_floats, ways;      /* so many threads share a row's parts */
    int32_t most_filled;            /* pages of one sequence */
    /* The second kernel's first teams merge, and its last keep exact tokens. Then all code full pages. */
    int32_t teams, merge_teams, keep_teams;
    bool on_tensor_cores; /* exact tokens, if they have 16 bits and come in whole runs */
    bool has_wide_pages;  /* a page takes over twice as long as a block of exact tokens */
    bool all_or_nothing, plans;
} vea_kv_step_job;

VEA_TEAM int32_t vea_kv_tokens_of(const vea_kv_step_job *job, int32_t sequence) {
    return job->lens ? job->lens[sequence] : job->tokens;
}

VEA_TEAM vea_kv_cause vea_kv_check_step(const vea_kv_step_job *job, int32_t length, int32_t tokens) {
    const int32_t max_tokens = job->books.pages.max_tokens;
    return tokens < 0 || tokens > job->tokens                   ? VEA_KV_BAD_LENS
           : length < 0 || length > max_tokens                  ? VEA_KV_BAD_TABLE
           : job->fresh[0].data && length + tokens > max_tokens ? VEA_KV_TOO_LONG
                                                                : VEA_KV_FINE;
}

#endif
