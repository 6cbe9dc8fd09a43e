/* From a caller's cache to the form that the kernels and the model read. */
#ifndef VEA_KV_CACHE_LAYOUT_H
#define VEA_KV_CACHE_LAYOUT_H

#include "kv_cache/pack.h"
#include "system/carver.h"
#include "vea.h"

#include "decode/ledger.h"

enum { VEA_KV_LONGEST = 1 << 28 }; /* leaves room in 32 bits for a window and for new tokens */

/* Checks all that the host can see. */
vea_status vea_kv_open(const vea_kv_cache *cache, vea_kv_books *books);

/* The most pages that a sequence holds at once. */
int32_t vea_kv_most_pages(const vea_kv_pages *pages);

#endif
