/* Copying a cache into an empty one that is larger, or has other bits. Both C and CUDA read this file. Pages
 * keep their numbers, so those that were shared still are. */
#ifndef VEA_KERNELS_DECODE_CONVERT_H
#define VEA_KERNELS_DECODE_CONVERT_H

#include "decode/ledger.h"

typedef struct vea_kv_convert_job {
    vea_kv_books from, to;
} vea_kv_convert_job;

VEA_TEAM int32_t vea_kv_converted_batch(const vea_kv_convert_job *job) {
    return vea_min(job->from.pages.batch, job->to.pages.batch);
}

VEA_TEAM void vea_kv_convert_ledger(const vea_kv_convert_job *job) {
    const vea_kv_books *from = &job->from, *to = &job->to;
    VEA_ONCE {
        *to->ledger.totals = *from->ledger.totals;
    }
    VEA_EACH(page, from->pages.page_count) {
        to->ledger.owners[page] = from->ledger.owners[page];
        to->ledger.free_pages[page] = from->ledger.free_pages[page];
    }
    VEA_EACH(b, vea_kv_converted_batch(job)) {
        to->pages.lengths[b] = from->pages.lengths[b];
        to->ledger.accounts[b] = from->ledger.accounts[b];
        to->ledger.accounts[b].home = 0;
    }
    VEA_EACH(entry, vea_kv_converted_batch(job) * from->pages.width) {
        *vea_kv_entry(&to->pages, entry / from->pages.width, entry % from->pages.width) =
            from->pages.table[entry];
    }
}

/* The owners of a shared page all write the same bytes. */
VEA_TEAM void vea_kv_convert_page(const vea_kv_convert_job *job, int64_t team) {
    const vea_kv_pages *from = &job->from.pages, *to = &job->to.pages;
    const int32_t head = (int32_t)(team % from->kv_heads), entry = (int32_t)(team / from->kv_heads);
    const int32_t sequence = entry / from->width, index = entry % from->width;
    const vea_kv_account account = job->from.ledger.accounts[sequence];
    const int32_t tokens = vea_min(from->lengths[sequence] - index * VEA_PAGE, VEA_PAGE);
    if (index < account.first_page || tokens <= 0)
        return;
    const int32_t page = from->table[entry];
    const int32_t copy = index >= account.first_copy ? from->copy_of[page] : VEA_NO_PAGE;
    const int32_t new_copy = to->copy_of[page] = vea_kv_copy_at_home(sequence, index);
    for (int32_t side = 0; side < 2; side++) {
        const vea_kv_source source = vea_kv_stored(from, side, page, copy, head, index);
        char *target = vea_kv_page_bytes(to, side, page, head);
        if (copy != VEA_NO_PAGE)
            vea_kv_write_rows(&source, 0, tokens, vea_kv_copy_bytes(to, side, new_copy, head));
        if (from->sides[side].bits == to->sides[side].bits)
            vea_kv_copy_page(&source, target);
        else if (tokens == VEA_PAGE)
            vea_kv_pack(&source, &to->sides[side], target);
    }
}

/* One team copies the ledger, and there is one for each entry of the old table and each head. */
VEA_TEAM void vea_kv_convert_part(const vea_kv_convert_job *job, int64_t team) {
    if (team == 0)
        vea_kv_convert_ledger(job);
    else
        vea_kv_convert_page(job, team - 1);
}

#endif
