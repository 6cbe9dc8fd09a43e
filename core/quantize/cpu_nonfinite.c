/* Finding the first NaN or infinity in a problem. */
#include <inttypes.h>
#include <math.h>

#include "cpu/rows.h"
#include "cpu/tasks.h"
#include "fail.h"
#include "mask/pattern.h"
#include "mask/survey.h"
#include "quantize/cpu.h"
#include "tensor/convert.h"

enum { TASK_ROWS = 1024 };

typedef struct finding {
    int64_t row; /* counted through the first three axes */
    int64_t at[4];
    double value;
} finding;

typedef struct tensor_search {
    const vea_problem *problem;
    const vea_mask *mask;
    const uint8_t *live;
    const vea_tensor *tensor;
    int64_t rows;
    finding *first;
} tensor_search;

static bool is_hidden(const tensor_search *search, const int64_t at[3]) {
    const vea_mask *mask = search->mask;
    const int64_t head = at[vea_head_axis(search->problem->layout)],
                  row = at[vea_row_axis(search->problem->layout)];
    if (search->tensor == &search->problem->q)
        return mask->q_lens && row >= mask->q_lens[at[0]];
    return !search->live[(at[0] * mask->kv_heads + head) * mask->kv_len + row];
}

static void search_rows(const void *context, int64_t index, void *scratch) {
    const tensor_search *search = context;
    const vea_tensor *tensor = search->tensor;
    const int64_t *shape = tensor->shape;
    double *values = scratch;
    for (int64_t row = index * TASK_ROWS; row < (index + 1) * TASK_ROWS && row < search->rows; row++) {
        const int64_t at[] = {row / shape[2] / shape[1], row / shape[2] % shape[1], row % shape[2]};
        if (is_hidden(search, at))
            continue;
        vea_load_f64(tensor->dtype, vea_row_at(tensor, VEA_BHND, at[0], at[1], at[2]), tensor->stride[3],
                     shape[3], values);
        for (int64_t channel = 0; channel < shape[3]; channel++) {
            if (isfinite(values[channel]))
                continue;
#pragma omp critical(vea_first_nonfinite)
            if (row < search->first->row)
                *search->first = (finding){row, {at[0], at[1], at[2], channel}, values[channel]};
            return;
        }
    }
}

static vea_status refuse_in(tensor_search search, const vea_tensor *tensor, const char *name) {
    const int64_t rows = tensor->shape[0] * tensor->shape[1] * tensor->shape[2];
    finding first = {.row = rows};
    search.tensor = tensor;
    search.rows = rows;
    search.first = &first;
    VEA_TRY(
        vea_run_tasks(search_rows, &search, vea_pieces(rows, TASK_ROWS), tensor->shape[3] * sizeof(double)));
    if (first.row == rows)
        return VEA_OK;
    return vea_fail(VEA_INVALID,
                    "%s has a non-finite value, %s, at [%" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64
                    "]; only finite inputs can be quantized",
                    name,
                    isnan(first.value) ? "NaN"
                    : first.value > 0  ? "inf"
                                       : "-inf",
                    first.at[0], first.at[1], first.at[2], first.at[3]);
}

vea_status vea_refuse_nonfinite(const vea_problem *problem, const vea_sizes *sizes) {
    const vea_mask mask = vea_mask_of(problem->pattern, sizes);
    vea_tensor live;
    VEA_TRY(vea_mask_live_keys(&mask, &live));
    const tensor_search search = {.problem = problem, .mask = &mask, .live = live.data};
    vea_status status = refuse_in(search, &problem->q, "q");
    if (status == VEA_OK)
        status = refuse_in(search, &problem->k, "k");
    if (status == VEA_OK)
        status = refuse_in(search, &problem->v, "v");
    vea_tensor_release(&live);
    return status;
}
