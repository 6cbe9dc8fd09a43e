/* Appending: finding pages for the new tokens, and then storing them. Both C and CUDA read this file. */
#ifndef VEA_KERNELS_DECODE_APPEND_H
#define VEA_KERNELS_DECODE_APPEND_H

#include "decode/step.h"

/* The first page that an append writes to. */
VEA_TEAM int32_t vea_kv_first_written(const vea_kv_pages *pages, vea_kv_growth growth) {
    return vea_max(growth.from / VEA_PAGE, vea_kv_first_kept(pages, growth.to));
}

/* Whether a caller's table lists every page that an append writes to, and the copies that it needs. */
VEA_TEAM bool vea_kv_is_listed(const vea_kv_pages *pages, int32_t sequence, vea_kv_growth growth) {
    const int32_t end = growth.to > growth.from ? vea_kv_pages_of(growth.to) : 0;
    for (int32_t index = vea_kv_first_written(pages, growth); index < end; index++) {
        const int32_t page = vea_kv_page_at(pages, sequence, index);
        const bool has_copy = index >= end - 2 || index * VEA_PAGE < growth.from;
        if ((has_copy ? vea_kv_copy_of(pages, page) : page) == VEA_NO_PAGE)
            return false;
    }
    return true;
}

/* Those that it takes, less those that its window frees. */
VEA_TEAM int32_t vea_kv_pages_needed(const vea_kv_books *books, int32_t sequence, vea_kv_growth growth) {
    const int32_t held = vea_kv_pages_of(growth.from), first = vea_kv_first_kept(&books->pages, growth.to);
    int32_t needed = vea_kv_pages_of(growth.to) - vea_max(held, first);
    for (int32_t index = first ? books->ledger.accounts[sequence].first_page : 0;
         index < vea_min(first, held); index++)
        needed -= vea_kv_is_sole_owner(books, sequence, index);
    return needed;
}

/* When the pool runs short, the first sequences get what there is. */
VEA_TEAM void vea_kv_ration(const vea_kv_step_job *job) {
    const vea_kv_pages *pages = &job->books.pages;
    int32_t left = pages->page_count - job->books.ledger.totals->used;
    for (int32_t b = 0; b < pages->batch; b++)
        left -= vea_min(job->growth[b].pages_needed, 0);
    for (int32_t b = 0; b < pages->batch; b++) {
        if (job->growth[b].pages_needed > left) {
            job->growth[b].to = VEA_KV_REFUSED;
            vea_kv_refuse(&job->books, b, VEA_KV_POOL_FULL);
        } else {
            left -= vea_max(job->growth[b].pages_needed, 0);
        }
    }
}

VEA_TEAM void vea_kv_hand_out_pages(const vea_kv_step_job *job) {
    const vea_kv_books *books = &job->books;
    const vea_kv_pages *pages = &books->pages;
    const vea_kv_totals *totals = books->ledger.totals;
    VEA_ONCE {
        if (totals->used + totals->needed > pages->page_count)
            vea_kv_ration(job);
    }
    VEA_BARRIER();
    VEA_EACH(b, pages->batch) {
        vea_kv_growth *growth = &job->growth[b];
        vea_kv_account *account = &books->ledger.accounts[b];
        if (job->all_or_nothing && totals->refused)
            growth->to = VEA_KV_REFUSED;
        for (; account->first_page < vea_kv_first_kept(pages, growth->to); account->first_page++) {
            if (account->first_page < vea_kv_pages_of(growth->from))
                vea_kv_release(&books->ledger, *vea_kv_entry(pages, b, account->first_page));
            *vea_kv_entry(pages, b, account->first_page) = VEA_NO_PAGE;
        }
    }
    VEA_BARRIER();
    VEA_EACH(b, pages->batch) {
        vea_kv_account *account = &books->ledger.accounts[b];
        const int32_t end = vea_kv_pages_of(job->growth[b].to);
        for (int32_t index = vea_max(vea_kv_pages_of(job->growth[b].from), account->first_page); index < end;
             index++)
            vea_kv_give_copy(books, b, index, vea_kv_take(books, b, index));
        account->first_copy = vea_max(vea_max(account->first_copy, end - 2), account->first_page);
    }
}

/* One team fills `growth`, and the table. Up to 64 new tokens, it changes nothing that attention reads. */
VEA_TEAM void vea_kv_plan_append(const vea_kv_step_job *job) {
    const vea_kv_pages *pages = &job->books.pages;
    vea_kv_totals *totals = job->books.ledger.totals;
    VEA_ONCE {
        job->filling[0] = 0;
        if (totals)
            totals->needed = totals->refused = 0;
    }
    VEA_BARRIER();
    VEA_EACH(b, pages->batch) {
        const int32_t length = pages->lengths[b], tokens = vea_kv_tokens_of(job, b);
        vea_kv_cause cause = vea_kv_check_step(job, length, tokens);
        vea_kv_growth growth = {
            length, cause ? VEA_KV_REFUSED : length + tokens, 0, {VEA_NO_PAGE, VEA_NO_PAGE}};
        if (!cause && totals)
            growth.pages_needed = vea_kv_pages_needed(&job->books, b, growth);
        else if (!cause && !vea_kv_is_listed(pages, b, growth))
            cause = VEA_KV_BAD_TABLE, growth.to = VEA_KV_REFUSED;
        if (growth.pages_needed)
            VEA_FETCH_ADD(&totals->needed, growth.pages_needed);
        if (cause && totals)
            totals->refused = 1;
        if (cause)
            vea_kv_note(pages, b, cause);
        job->growth[b] = growth;
    }
    VEA_BARRIER();
    if (totals)
        vea_kv_hand_out_pages(job);
    VEA_EACH(b, pages->batch) {
        vea_kv_growth *growth = &job->growth[b];
        const int32_t last = growth->to > vea_max(growth->from, 0) ? (growth->to - 1) / VEA_PAGE : -1;
        for (int32_t i = 0; i < 2 && last - i >= vea_max(vea_kv_first_written(pages, *growth), 0); i++)
            growth->copies[i] = vea_kv_copy_of(pages, vea_kv_page_at(pages, b, last - i));
        if (growth->to / VEA_PAGE > vea_max(growth->from, 0) / VEA_PAGE)
            job->filling[1 + VEA_FETCH_ADD(job->filling, 1)] = b;
    }
}

/* At most so many pages fill. */
VEA_TEAM int64_t vea_kv_count_filled(const vea_kv_step_job *job) {
    return job->most_filled ? (int64_t)job->filling[0] * job->most_filled : 0;
}

/* The teams share them, by head and by side. Older tokens come from the page's copy. */
VEA_TEAM void vea_kv_pack_filled(const vea_kv_step_job *job, int32_t team, int64_t count) {
    const vea_kv_pages *pages = &job->books.pages;
    for (int64_t work = team; work < count * pages->kv_heads * 2; work += job->teams) {
        const int32_t side = (int32_t)(work % 2), unit = (int32_t)(work / 2), head = unit % pages->kv_heads;
        const int32_t nth = unit / pages->kv_heads, sequence = job->filling[1 + nth / job->most_filled];
        const vea_kv_growth growth = job->growth[sequence];
        const int32_t index = vea_kv_first_written(pages, growth) + nth % job->most_filled;
        if (index >= growth.to / VEA_PAGE)
            continue;
        const int32_t page = vea_kv_page_at(pages, sequence, index), start = index * VEA_PAGE;
        vea_kv_source source = vea_kv_stored(pages, side, page, vea_kv_copy_of(pages, page), head, index);
        source.stored = vea_max(growth.from - start, 0);
        source.fresh = vea_kv_row_of(&job->fresh[side], sequence, head, vea_max(start - growth.from, 0));
        source.fresh_stride = job->fresh[side].stride[2] * vea_kv_type_bytes(pages->type);
        vea_kv_pack(&source, source.side, (char *)source.page);
    }
}

typedef struct __attribute__((aligned(16))) vea_kv_run {
    uint16_t halves[VEA_RUN];
} vea_kv_run;

/* A team takes one new token of a sequence, counted from its last, to the exact copy of its page. Past 128
 * new tokens, that may be the copy from which the first page is coded, so that must be done before. */
VEA_TEAM void vea_kv_keep_exact(const vea_kv_step_job *job, int32_t team) {
    const vea_kv_pages *pages = &job->books.pages;
    if (team >= job->keep_teams)
        return;
    const int32_t sequence = team % pages->batch;
    const vea_kv_growth growth = job->growth[sequence];
    const int32_t position = growth.to - 1 - team / pages->batch,
                  back = (growth.to - 1) / VEA_PAGE - position / VEA_PAGE;
    const int32_t copy = back == 0 ? growth.copies[0] : back == 1 ? growth.copies[1] : VEA_NO_PAGE;
    if (position < growth.from || copy == VEA_NO_PAGE)
        return;
    const int32_t runs = vea_max(pages->sides[0].row_bytes, pages->sides[1].row_bytes) / 16;
    VEA_EACH(i, 2 * pages->kv_heads * runs) {
        const int32_t side = i / runs % 2, head = i / runs / 2, first = i % runs * 8;
        const int32_t left = pages->sides[side].dim * vea_kv_type_bytes(pages->type) / 2 - first;
        const uint16_t *from =
            (const uint16_t *)vea_kv_row_of(&job->fresh[side], sequence, head, position - growth.from);
        uint16_t *to = (uint16_t *)(vea_kv_copy_bytes(pages, side, copy, head) +
                                    position % VEA_PAGE * pages->sides[side].row_bytes);
        if (left >= 8 && (uintptr_t)from % 16 == 0)
            *(vea_kv_run *)(to + first) = *(const vea_kv_run *)(from + first);
        else
            for (int32_t j = first; j < first + vea_min(left, 8); j++)
                to[j] = from[j];
    }
    VEA_ONCE {
        if (position == growth.to - 1)
            pages->lengths[sequence] = growth.to;
    }
}

#endif
