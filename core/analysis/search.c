/* Counting the elements of strided tensors that meet a condition, and finding the first. */
#include <math.h>
#include <string.h>

#include "fail.h"
#include "tensor/convert.h"
#include "tensor/view.h"

enum { MAX_OPERANDS = 3, PIECE = 256 };

/* Up to PIECE neighbours on the last axis of one operand. */
typedef struct neighbours {
    const char *data;
    int64_t stride;
    vea_dtype dtype;
} neighbours;

typedef void condition(const neighbours *operands, int32_t count, bool *met);

static void load(const neighbours *piece, int32_t count, double *values) {
    vea_load_f64(piece->dtype, piece->data, piece->stride, count, values);
}

static void bits_differ(const neighbours *operands, int32_t count, bool *met) {
    const neighbours *a = &operands[0], *b = &operands[1];
    const int64_t size = vea_dtype_size(a->dtype);
    if (a->stride == 1 && b->stride == 1 && memcmp(a->data, b->data, count * size) == 0)
        return;
    double x[PIECE], y[PIECE];
    load(a, count, x);
    load(b, count, y);
    for (int32_t i = 0; i < count; i++)
        met[i] = !(isnan(x[i]) && isnan(y[i])) &&
                 memcmp(a->data + i * a->stride * size, b->data + i * b->stride * size, size) != 0;
}

static void too_far_apart(const neighbours *operands, int32_t count, bool *met) {
    double x[PIECE], y[PIECE], tolerance[PIECE];
    load(&operands[0], count, x);
    load(&operands[1], count, y);
    load(&operands[2], count, tolerance);
    for (int32_t i = 0; i < count; i++) {
        const bool near = isfinite(x[i] - y[i]) && fabs(x[i] - y[i]) <= tolerance[i];
        met[i] = !(near || x[i] == y[i] || (isnan(x[i]) && isnan(y[i])));
    }
}

static void not_finite(const neighbours *operands, int32_t count, bool *met) {
    double x[PIECE];
    load(operands, count, x);
    for (int32_t i = 0; i < count; i++)
        met[i] = !isfinite(x[i]);
}

static void nan_or_plus_infinity(const neighbours *operands, int32_t count, bool *met) {
    double x[PIECE];
    load(operands, count, x);
    for (int32_t i = 0; i < count; i++)
        met[i] = !(x[i] < INFINITY);
}

static vea_status check_operands(const vea_tensor *const *tensors, int32_t operands) {
    for (int32_t i = 0; i < operands; i++) {
        const vea_tensor *tensor = tensors[i];
        VEA_TRY(vea_tensor_check(tensor, "a tensor to search"));
        if (tensor->device.kind != VEA_CPU || tensor->rank == 0)
            return vea_fail(VEA_INVALID, "a tensor to search must be on the CPU and have an axis");
        if (!vea_same_shape(tensor, tensors[0]))
            return vea_fail(VEA_INVALID, "the tensors to search have different shapes");
    }
    return VEA_OK;
}

static neighbours piece_at(const vea_tensor *tensor, const int64_t *at) {
    int64_t element = 0;
    for (int32_t axis = 0; axis < tensor->rank; axis++)
        element += at[axis] * tensor->stride[axis];
    return (neighbours){(const char *)tensor->data + element * vea_dtype_size(tensor->dtype),
                        tensor->stride[tensor->rank - 1], tensor->dtype};
}

static void leave_out(neighbours where, int32_t count, bool *met) {
    if (!memchr(met, true, count))
        return;
    double counts[PIECE];
    load(&where, count, counts);
    for (int32_t i = 0; i < count; i++)
        met[i] = met[i] && counts[i] != 0;
}

static vea_status search(condition *test, const vea_tensor *const *tensors, int32_t operands,
                         const vea_tensor *where, vea_matches *matches) {
    *matches = (vea_matches){0};
    VEA_TRY(check_operands(tensors, operands));
    if (where)
        VEA_TRY(check_operands((const vea_tensor *[]){tensors[0], where}, 2));
    const int64_t *shape = tensors[0]->shape;
    const int32_t last = tensors[0]->rank - 1;
    int64_t at[VEA_MAX_RANK] = {0};
    for (int64_t left = vea_tensor_count(tensors[0]); left > 0;) {
        if (vea_interrupt_requested())
            return vea_fail(VEA_INTERRUPTED, "interrupted");
        const int32_t count = (int32_t)(shape[last] - at[last] < PIECE ? shape[last] - at[last] : PIECE);
        neighbours pieces[MAX_OPERANDS];
        for (int32_t i = 0; i < operands; i++)
            pieces[i] = piece_at(tensors[i], at);
        bool met[PIECE] = {false};
        test(pieces, count, met);
        if (where)
            leave_out(piece_at(where, at), count, met);
        for (int32_t i = 0; i < count; i++) {
            if (met[i] && matches->count++ == 0) {
                memcpy(matches->first, at, sizeof at);
                matches->first[last] += i;
            }
        }
        left -= count;
        at[last] += count;
        for (int32_t axis = last; axis > 0 && at[axis] == shape[axis]; axis--) {
            at[axis] = 0;
            at[axis - 1]++;
        }
    }
    return VEA_OK;
}

vea_status vea_find_differences(const vea_tensor *a, const vea_tensor *b, const vea_tensor *tolerance,
                                const vea_tensor *where, vea_matches *matches) {
    const vea_tensor *tensors[] = {a, b, tolerance};
    if (tolerance)
        return search(too_far_apart, tensors, 3, where, matches);
    if (a->dtype != b->dtype)
        return vea_fail(VEA_INVALID, "bits can be compared only between tensors of one dtype");
    return search(bits_differ, tensors, 2, where, matches);
}

vea_status vea_find_nonfinite(const vea_tensor *tensor, bool allow_minus_infinity, const vea_tensor *where,
                              vea_matches *matches) {
    return search(allow_minus_infinity ? nan_or_plus_infinity : not_finite, &tensor, 1, where, matches);
}
