/* Filling a vea_history. */
#ifndef VEA_ANALYSIS_HISTORY_H
#define VEA_ANALYSIS_HISTORY_H

#include "analysis/iterator.h"

/* Checks the request and makes the tensors. Padded queries keep an `out` of 0, and this `lse`. */
vea_status vea_history_make(vea_history *history, const vea_head *head, double lse);

/* A tensor shaped as the history's lse, with one value throughout. */
vea_status vea_history_per_row(const vea_history *history, double value, vea_tensor *tensor);

void vea_history_release(vea_history *history);

typedef struct vea_history_steps {
    void (*advance)(void *state, int32_t step);
    /* `first` is the block's first row among lse's elements. */
    void (*record)(void *state, int64_t first, bool is_last);
} vea_history_steps;

/* Takes an iterator through all its keys, and records after each step that the history names and at the end.
 */
void vea_history_iterator(const vea_history *history, const vea_iterator *iterator, vea_history_steps steps,
                          void *state);

#endif
