/* Who owns which page, in a cache that hands out its own. Both C and CUDA read this file, and one team runs
 * each call. A ledger of zeros is that of an empty cache.
 *
 * Sequences share coded pages. The last two pages of a sequence, which have exact copies, are its own. */
#ifndef VEA_KERNELS_DECODE_LEDGER_H
#define VEA_KERNELS_DECODE_LEDGER_H

#include "decode/tokens.h"

/* What a crop or a reorder leaves for vea_kv_move_page. With no `from_copy`, the codes fill the copy. */
typedef struct vea_kv_move {
    int32_t index, from_page, from_copy, to_page;
} vea_kv_move;

typedef struct vea_kv_account {
    int32_t first_page; /* a window gave back those before it */
    int32_t first_copy; /* the pages from this one on have copies */
    int32_t home;       /* plus the sequence's number: which pair of copies is its own */
} vea_kv_account;

/* What lasts for one call. */
typedef struct vea_kv_scratch {
    vea_kv_account old;
    int32_t old_length, heir, spare_home, move_count;
    vea_kv_move moves[2];
} vea_kv_scratch;

typedef struct vea_kv_totals {
    int32_t used, needed, refused, spare_homes;
} vea_kv_totals;

typedef struct vea_kv_ledger {
    vea_kv_totals *totals;    /* NULL where the caller hands out the pages */
    int32_t *owners;          /* [page] */
    int32_t *free_pages;      /* a stack from `used` up, whose entry i holds its page minus i */
    vea_kv_account *accounts; /* [batch] */
    vea_kv_scratch *scratch;  /* [batch] */
    int32_t *old_table;
} vea_kv_ledger;

typedef struct vea_kv_books {
    vea_kv_pages pages;
    vea_kv_ledger ledger;
} vea_kv_books;

/* A barrier must stand between those who take pages and those who release them. */
VEA_TEAM int32_t vea_kv_take(const vea_kv_books *books, int32_t sequence, int32_t index) {
    const vea_kv_ledger *ledger = &books->ledger;
    const int32_t top = VEA_FETCH_ADD(&ledger->totals->used, 1), page = ledger->free_pages[top] + top;
    ledger->owners[page] = 1;
    *vea_kv_entry(&books->pages, sequence, index) = page;
    return page;
}

VEA_TEAM void vea_kv_release(const vea_kv_ledger *ledger, int32_t page) {
    if (VEA_FETCH_ADD(&ledger->owners[page], -1) == 1) {
        const int32_t top = VEA_FETCH_ADD(&ledger->totals->used, -1) - 1;
        ledger->free_pages[top] = page - top;
    }
}

VEA_TEAM int32_t vea_kv_copy_at_home(int32_t home, int32_t index) {
    return 2 * home + index % 2;
}

VEA_TEAM void vea_kv_give_copy(const vea_kv_books *books, int32_t sequence, int32_t index, int32_t page) {
    books->pages.copy_of[page] = vea_kv_copy_at_home(books->ledger.accounts[sequence].home + sequence, index);
}

VEA_TEAM bool vea_kv_is_sole_owner(const vea_kv_books *books, int32_t sequence, int32_t index) {
    return books->ledger.owners[*vea_kv_entry(&books->pages, sequence, index)] == 1;
}

/* ---- A crop and a reorder happen whole, or not at all ---- */

typedef struct vea_kv_change_job {
    vea_kv_books books;
    const int32_t *numbers; /* [batch]: the lengths, or the indices */
} vea_kv_change_job;

VEA_TEAM void vea_kv_begin(const vea_kv_books *books) {
    const vea_kv_ledger *ledger = &books->ledger;
    VEA_ONCE {
        ledger->totals->needed = ledger->totals->refused = ledger->totals->spare_homes = 0;
    }
    VEA_EACH(b, books->pages.batch) {
        vea_kv_scratch *scratch = &ledger->scratch[b];
        scratch->old = ledger->accounts[b];
        scratch->old_length = books->pages.lengths[b];
        scratch->heir = -1;
        scratch->move_count = 0;
    }
    VEA_BARRIER();
}

VEA_TEAM void vea_kv_refuse(const vea_kv_books *books, int32_t sequence, vea_kv_cause cause) {
    vea_kv_note(&books->pages, sequence, cause);
    books->ledger.totals->refused = 1;
}

VEA_TEAM bool vea_kv_goes_ahead(const vea_kv_books *books) {
    const vea_kv_totals *totals = books->ledger.totals;
    VEA_BARRIER();
    const bool fits = totals->used + totals->needed <= books->pages.page_count, refused = totals->refused;
    VEA_BARRIER();
    if (!fits && !refused)
        vea_kv_note(&books->pages, 0, VEA_KV_POOL_FULL);
    return fits && !refused;
}

VEA_TEAM bool vea_kv_held(const vea_kv_scratch *scratch, int32_t index) {
    return index >= scratch->old.first_page && index < vea_kv_pages_of(scratch->old_length);
}

/* Whether a crop to `length` makes a page's copy from its codes: where the copy is gone, and after a deep
 * crop where the codes were being read. */
VEA_TEAM bool vea_kv_is_decoded(const vea_kv_scratch *scratch, int32_t length, int32_t index) {
    const bool is_deep = scratch->old_length - length > VEA_RECENT;
    const int32_t end = is_deep ? vea_kv_coded_pages(scratch->old_length) : 0;
    return index >= scratch->old.first_page && index < vea_max(end, scratch->old.first_copy);
}

VEA_TEAM void vea_kv_crop_pages(const vea_kv_books *books, const int32_t *lengths) {
    const vea_kv_pages *pages = &books->pages;
    const vea_kv_ledger *ledger = &books->ledger;
    vea_kv_begin(books);
    VEA_EACH(b, pages->batch) {
        const vea_kv_scratch *scratch = &ledger->scratch[b];
        const int32_t length = lengths[b];
        if (length < 0 || length > scratch->old_length)
            vea_kv_refuse(books, b, VEA_KV_BAD_CROP);
        else if (length > 0 && vea_kv_first_key(pages, length - 1) / VEA_PAGE < scratch->old.first_page)
            vea_kv_refuse(books, b, VEA_KV_GIVEN_BACK);
    }
    if (!vea_kv_goes_ahead(books))
        return;
    VEA_EACH(entry, pages->batch * pages->width) {
        const int32_t b = entry / pages->width, index = entry % pages->width;
        if (!vea_kv_held(&ledger->scratch[b], index) || index < vea_kv_coded_pages(lengths[b]))
            continue;
        const bool stays = index < vea_kv_pages_of(lengths[b]);
        if (stays != vea_kv_is_sole_owner(books, b, index))
            VEA_FETCH_ADD(&ledger->totals->needed, stays ? 1 : -1);
    }
    if (!vea_kv_goes_ahead(books))
        return;
    VEA_EACH(entry, pages->batch * pages->width) {
        const int32_t b = entry / pages->width, index = entry % pages->width;
        if (vea_kv_held(&ledger->scratch[b], index) && index >= vea_kv_pages_of(lengths[b]))
            vea_kv_release(ledger, pages->table[entry]);
    }
    VEA_BARRIER();
    VEA_EACH(b, pages->batch) {
        vea_kv_scratch *scratch = &ledger->scratch[b];
        const int32_t length = lengths[b];
        for (int32_t index = vea_kv_coded_pages(length); index < vea_kv_pages_of(length); index++) {
            if (!vea_kv_is_decoded(scratch, length, index))
                continue;
            const int32_t old = *vea_kv_entry(pages, b, index);
            const int32_t page = ledger->owners[old] == 1 ? old : vea_kv_take(books, b, index);
            const vea_kv_move move = {index, old, VEA_NO_PAGE, page};
            scratch->moves[scratch->move_count++] = move;
            vea_kv_give_copy(books, b, index, page);
        }
        vea_kv_account *account = &ledger->accounts[b];
        account->first_page = length ? account->first_page : 0;
        account->first_copy =
            vea_max(vea_min(account->first_copy, vea_kv_coded_pages(length)), account->first_page);
        pages->lengths[b] = length;
    }
    VEA_BARRIER();
    VEA_EACH(i, 2 * pages->batch) {
        const vea_kv_move *move = &ledger->scratch[i / 2].moves[i % 2];
        if (i % 2 < ledger->scratch[i / 2].move_count && move->from_page != move->to_page)
            vea_kv_release(ledger, move->from_page);
    }
}

/* One of those who become a sequence is its heir, and takes it over as it is. The others copy its last pages,
 * into the copies of a sequence that nobody becomes. So nothing that is read is also written. */
VEA_TEAM void vea_kv_reorder_pages(const vea_kv_books *books, const int32_t *indices) {
    const vea_kv_pages *pages = &books->pages;
    const vea_kv_ledger *ledger = &books->ledger;
    vea_kv_scratch *scratch = ledger->scratch;
    vea_kv_begin(books);
    VEA_EACH(b, pages->batch) {
        if (indices[b] < 0 || indices[b] >= pages->batch)
            vea_kv_refuse(books, b, VEA_KV_BAD_INDEX);
        else
            scratch[indices[b]].heir = b;
    }
    if (!vea_kv_goes_ahead(books))
        return;
    VEA_EACH(entry, pages->batch * pages->width) {
        const int32_t b = entry / pages->width, index = entry % pages->width;
        const vea_kv_scratch *source = &scratch[indices[b]];
        ledger->old_table[entry] = pages->table[entry];
        if (source->heir != b && vea_kv_held(source, index) && index >= source->old.first_copy)
            VEA_FETCH_ADD(&ledger->totals->needed, 1);
        if (scratch[b].heir < 0 && vea_kv_held(&scratch[b], index) && vea_kv_is_sole_owner(books, b, index))
            VEA_FETCH_ADD(&ledger->totals->needed, -1);
    }
    if (!vea_kv_goes_ahead(books))
        return;
    VEA_EACH(entry, pages->batch * pages->width) {
        const int32_t b = entry / pages->width, index = entry % pages->width;
        const vea_kv_scratch *source = &scratch[indices[b]];
        if (scratch[b].heir < 0 && index == 0)
            scratch[VEA_FETCH_ADD(&ledger->totals->spare_homes, 1)].spare_home = scratch[b].old.home + b;
        if (scratch[b].heir < 0 && vea_kv_held(&scratch[b], index))
            vea_kv_release(ledger, ledger->old_table[entry]);
        pages->table[entry] = ledger->old_table[indices[b] * pages->width + index];
        if (source->heir != b && vea_kv_held(source, index) && index < source->old.first_copy)
            VEA_FETCH_ADD(&ledger->owners[pages->table[entry]], 1);
    }
    VEA_BARRIER();
    VEA_EACH(b, pages->batch) {
        const vea_kv_scratch *source = &scratch[indices[b]];
        const bool is_heir = source->heir == b;
        const int32_t home = is_heir
                                 ? source->old.home + indices[b]
                                 : scratch[VEA_FETCH_ADD(&ledger->totals->spare_homes, -1) - 1].spare_home;
        ledger->accounts[b] = source->old;
        ledger->accounts[b].home = home - b;
        pages->lengths[b] = source->old_length;
        for (int32_t index = source->old.first_copy; !is_heir && vea_kv_held(source, index); index++) {
            const int32_t old = *vea_kv_entry(pages, b, index);
            const vea_kv_move move = {index, old, pages->copy_of[old], vea_kv_take(books, b, index)};
            scratch[b].moves[scratch[b].move_count++] = move;
            vea_kv_give_copy(books, b, index, move.to_page);
        }
    }
}

/* After either of those, there are two teams for each sequence and head. */
VEA_TEAM void vea_kv_move_page(const vea_kv_books *books, int64_t team) {
    const vea_kv_pages *pages = &books->pages;
    const int32_t head = (int32_t)(team / 2 % pages->kv_heads);
    const vea_kv_scratch *scratch = &books->ledger.scratch[team / 2 / pages->kv_heads];
    if (team % 2 >= scratch->move_count)
        return;
    const vea_kv_move move = scratch->moves[team % 2];
    for (int32_t side = 0; side < 2; side++) {
        const vea_kv_source source =
            vea_kv_stored(pages, side, move.from_page, move.from_copy, head, move.index);
        vea_kv_write_rows(&source, 0, VEA_PAGE,
                          vea_kv_copy_bytes(pages, side, pages->copy_of[move.to_page], head));
        if (move.to_page != move.from_page)
            vea_kv_copy_page(&source, vea_kv_page_bytes(pages, side, move.to_page, head));
    }
}

#endif
