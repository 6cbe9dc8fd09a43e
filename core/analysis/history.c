#include "analysis/history.h"

#include "fail.h"

enum { MAX_STEP_KEYS = 1 << 16 };

vea_status vea_history_make(vea_history *history, const vea_head *head, double lse) {
    const vea_range steps = history->steps;
    if (history->step_keys < 1 || history->step_keys > MAX_STEP_KEYS || steps.from < 0 ||
        steps.to < steps.from)
        return vea_fail(VEA_INVALID, "a history cannot have the steps %d to %d, of %d keys each", steps.from,
                        steps.to, history->step_keys);
    const int64_t shape[] = {(int64_t)steps.to - steps.from + 1, head->rows.to - head->rows.from,
                             head->sizes.v_dim};
    VEA_TRY(vea_tensor_new(VEA_F64, vea_host, 3, shape, &history->out));
    return vea_history_per_row(history, lse, &history->lse);
}

vea_status vea_history_per_row(const vea_history *history, double value, vea_tensor *tensor) {
    VEA_TRY(vea_tensor_new(VEA_F64, history->out.device, 2, history->out.shape, tensor));
    for (int64_t i = vea_tensor_count(tensor) - 1; i >= 0; i--)
        ((double *)tensor->data)[i] = value;
    return VEA_OK;
}

void vea_history_release(vea_history *history) {
    vea_tensor_release(&history->out);
    vea_tensor_release(&history->lse);
}

void vea_history_iterator(const vea_history *history, const vea_iterator *iterator, vea_history_steps steps,
                          void *state) {
    const int64_t rows = history->lse.shape[1], first = iterator->first_row - iterator->head->rows.from;
    const vea_range wanted = history->steps;
    for (int32_t step = 0; step < iterator->tiles.to || step < wanted.to; step++) {
        steps.advance(state, step);
        if (step >= wanted.from && step < wanted.to)
            steps.record(state, (step - wanted.from) * rows + first, false);
    }
    steps.record(state, (wanted.to - wanted.from) * rows + first, true);
}
