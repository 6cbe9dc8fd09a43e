/* How attention over a cache is cut up. Both C and CUDA read this file.
 *
 * A KV head's keys come as *items*: its coded pages, and then its exact tokens in blocks of 32, with the
 * sequence's first token in front. Every item of every head is a *slot* on one line, or two if it is a wide
 * page. The workers take equal stretches of it, so all finish together whatever the lengths. Where a stretch
 * meets a head, it leaves a *part* to merge. With `splits`, a head has that many slots, and each is a
 * stretch. */
#ifndef VEA_KERNELS_DECODE_SCHEDULE_H
#define VEA_KERNELS_DECODE_SCHEDULE_H

#include "decode/step.h"

typedef struct vea_kv_keys {
    int32_t stored, length, queries;
    int32_t first_page, pages; /* the coded ones that some query sees */
    int32_t exact_from, exact; /* how many are exact, and the position that the first would have in a row */
    int32_t items, slots;
    bool has_first;
    vea_kv_cause cause;
} vea_kv_keys;

VEA_TEAM vea_kv_keys vea_kv_keys_of(const vea_kv_step_job *job, int32_t sequence) {
    const int32_t stored = job->books.pages.lengths[sequence], tokens = vea_kv_tokens_of(job, sequence);
    vea_kv_keys keys;
    keys.cause = vea_kv_check_step(job, stored, tokens);
    keys.stored = keys.cause || !tokens ? 0 : stored;
    keys.queries = keys.cause ? 0 : tokens;
    keys.length = keys.stored + (job->fresh[0].data ? keys.queries : 0);
    const int32_t first_key = vea_kv_first_key(&job->books.pages, keys.length - keys.queries);
    const int32_t coded = vea_min(vea_kv_coded_pages(keys.length), keys.stored / VEA_PAGE);
    keys.first_page = vea_min(first_key / VEA_PAGE, coded);
    keys.pages = coded - keys.first_page;
    keys.has_first = coded > 0 && first_key == 0;
    keys.exact_from = vea_max(coded * VEA_PAGE, first_key) - keys.has_first;
    keys.exact = keys.length - keys.exact_from;
    keys.items = keys.pages + vea_ceil_div(keys.exact, VEA_BLOCK);
    keys.slots = job->splits ? job->splits : vea_max(keys.items + job->has_wide_pages * keys.pages, 1);
    return keys;
}

VEA_TEAM int32_t vea_kv_item_at(const vea_kv_step_job *job, const vea_kv_keys *keys, int32_t slot) {
    if (job->splits)
        return (int32_t)((int64_t)slot * keys->items / job->splits);
    return vea_min(slot - job->has_wide_pages * vea_min((slot + 1) >> 1, keys->pages), keys->items);
}

VEA_TEAM int32_t vea_kv_exact_position(const vea_kv_keys *keys, int32_t nth) {
    return keys->has_first && nth == 0 ? 0 : keys->exact_from + nth;
}

/* The position of a row's query, which is the last key that it sees. */
VEA_TEAM int32_t vea_kv_position_of(const vea_kv_step_job *job, const vea_kv_keys *keys, int32_t row) {
    return keys->length - keys->queries + row / job->group;
}

/* Narrows [from, to) to the items of which a block of rows sees something. */
VEA_TEAM void vea_kv_narrow_items(const vea_kv_step_job *job, const vea_kv_keys *keys, int32_t row_block,
                                  int32_t *from, int32_t *to) {
    if (job->row_blocks == 1)
        return;
    const int32_t first_row = row_block * job->block_rows;
    const int32_t last_row = vea_min(first_row + job->block_rows, keys->queries * job->group) - 1;
    const int32_t ends[2] = {vea_kv_first_key(&job->books.pages, vea_kv_position_of(job, keys, first_row)),
                             vea_kv_position_of(job, keys, last_row)};
    int32_t items[2];
    for (int32_t i = 0; i < 2; i++)
        items[i] = ends[i] / VEA_PAGE < keys->first_page + keys->pages
                       ? ends[i] / VEA_PAGE - keys->first_page
                       : keys->pages + (ends[i] - keys->exact_from) / VEA_BLOCK;
    if (keys->has_first && ends[0] == 0)
        items[1] = vea_max(items[1], keys->pages);
    *from = vea_max(*from, items[0]);
    *to = last_row < first_row || ends[1] < 0 ? 0 : vea_min(*to, items[1] + 1);
}

/* Finds the K and V of an exact token, or past the end the last one's. If the table has lost it, this gives
 * false, and other bytes of the pools. */
VEA_TEAM bool vea_kv_find_exact(const vea_kv_step_job *job, const vea_kv_keys *keys, int32_t sequence,
                                int32_t head, int32_t nth, const char *rows[2]) {
    const vea_kv_pages *pages = &job->books.pages;
    const int32_t position = vea_kv_exact_position(keys, vea_min(nth, keys->exact - 1));
    if (position >= keys->stored) {
        for (int32_t side = 0; side < 2; side++)
            rows[side] = vea_kv_row_of(&job->fresh[side], sequence, head, position - keys->stored);
        return true;
    }
    const bool is_first = keys->has_first && nth == 0;
    const int32_t page = vea_kv_page_at(pages, sequence, position / VEA_PAGE);
    const int32_t place = is_first ? page : vea_kv_copy_of(pages, page);
    for (int32_t side = 0; side < 2; side++)
        rows[side] =
            is_first ? vea_kv_page_bytes(pages, side, vea_max(place, 0), head) + pages->sides[side].first_at
                     : vea_kv_copy_bytes(pages, side, vea_max(place, 0), head) +
                           position % VEA_PAGE * pages->sides[side].row_bytes;
    return place != VEA_NO_PAGE;
}

/* The parts of the head whose slots start there. A part's number is its worker's plus its head's. */
VEA_TEAM vea_kv_span vea_kv_span_of(const vea_kv_keys *keys, int32_t unit, int32_t start, int32_t stretch) {
    const int32_t first = start / stretch, last = (start + keys->slots - 1) / stretch;
    const vea_kv_span span = {first + unit, last - first + 1, keys->cause ? VEA_KV_REFUSED : keys->queries};
    return span;
}

VEA_TEAM float *vea_kv_part(const vea_kv_step_job *job, int32_t part, int32_t row) {
    return job->parts + (uint32_t)((part * job->rows + row) * job->part_floats);
}

VEA_TEAM void vea_kv_note_lost(const vea_kv_step_job *job, int32_t sequence) {
    vea_kv_note(&job->books.pages, sequence, job->books.ledger.totals ? VEA_KV_GIVEN_BACK : VEA_KV_BAD_TABLE);
}

/* For the merge, once attention and the plan are done. */
VEA_TEAM bool vea_kv_is_refused(const vea_kv_step_job *job, int32_t sequence, vea_kv_span span) {
    return (job->fresh[0].data && job->growth[sequence].to == VEA_KV_REFUSED) ||
           span.queries == VEA_KV_REFUSED;
}

/* A sink starts the merge, with its logit as m and this as d. */
VEA_TEAM float vea_kv_sink_weight(float sink) {
    return sink != sink ? sink : sink > -1e38F ? 1 : 0;
}

VEA_TEAM float *vea_kv_lse_of(const vea_kv_step_job *job, int32_t sequence, int32_t head, int32_t query) {
    return job->lse + ((int64_t)sequence * job->books.pages.kv_heads * job->group + head) * job->tokens +
           query;
}

#endif
