#include "recipe/recent.h"

#include "fail.h"
#include "mask/mask.h"

/* One past a row's last visible key, or 0. A key that a huge negative bias hides is not visible. */
static int32_t end_of_row(const vea_head_mask *head, int32_t row) {
    enum { RUN = 128 };
    const vea_span band = vea_band(head->mask, &head->sequence, row, row);
    if (!vea_has_mask_tensor(head->mask))
        return band.from < band.to ? band.to : 0;
    for (int32_t to = band.to; to > band.from; to -= RUN) {
        const int32_t from = to - RUN > band.from ? to - RUN : band.from;
        double biases[RUN];
        vea_mask_row(head, row, (vea_span){from, to}, biases);
        for (int32_t key = to - 1; key >= from; key--) {
            if (biases[key - from] > VEA_FAINT_BIAS)
                return key + 1;
        }
    }
    return 0;
}

vea_status vea_count_rounded_keys(const vea_exact_keys *exact, const vea_mask *mask,
                                  const vea_recipe_head *head, int32_t *counts) {
    const vea_head_mask of_head = {.mask = mask, .sequence = head->sequence, .head = head->head};
    int32_t earlier_end = 0;
    for (int32_t row = 0; row < head->sequence.rows; row++) {
        const int32_t end = end_of_row(&of_head, row), old = end > exact->recent ? end - exact->recent : 0;
        counts[row] = exact->block ? old / exact->block * exact->block : head->sequence.keys;
        if (exact->block == 0 && end && earlier_end && end != earlier_end)
            return vea_fail(
                VEA_INVALID,
                "exact: one block holds all the keys, so only the rows that see the last "
                "key would read any rounded: give the block its rows, such as block = { 128, 1 }");
        earlier_end = end ? end : earlier_end;
    }
    return VEA_OK;
}
