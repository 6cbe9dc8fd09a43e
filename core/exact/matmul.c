/* Products of matrices, by the subtiles of FP64 attention. */
#include "exact/blocks.h"
#include "fail.h"
#include "tensor/convert.h"
#include "tensor/view.h"

/* A task's part of the result is a subtile of rows by PIECE columns, summed PIECE terms at a time. */
enum { PIECE = 256 };

typedef struct matmul_job {
    const vea_tensor *target, *left, *right; /* the last is f64 */
    int64_t subtiles, pieces;
} matmul_job;

static char *element_at(const vea_tensor *tensor, int64_t matrix, int64_t row, int64_t column) {
    int64_t offset = row * tensor->stride[tensor->rank - 2] + column * tensor->stride[tensor->rank - 1];
    for (int32_t dim = tensor->rank - 3; dim >= 0; dim--) {
        offset += matrix % tensor->shape[dim] * tensor->stride[dim];
        matrix /= tensor->shape[dim];
    }
    return (char *)tensor->data + offset * vea_dtype_size(tensor->dtype);
}

static int64_t left_of(int64_t count, int64_t first, int64_t most) {
    return count - first < most ? count - first : most;
}

static void multiply_piece(const void *context, int64_t task, void *scratch) {
    const matmul_job *job = context;
    const vea_tensor *target = job->target, *left = job->left, *right = job->right;
    const int32_t last = target->rank - 1;
    const int64_t row = task % job->subtiles * VEA_SUBTILE_ROWS,
                  column = task / job->subtiles % job->pieces * PIECE;
    const int64_t matrix = task / job->subtiles / job->pieces, depth = left->shape[last];
    const int64_t rows = left_of(target->shape[last - 1], row, VEA_SUBTILE_ROWS);
    vea_subtile_line *sums = scratch, *subtile = sums + PIECE, ones;
    memset(scratch, 0, sizeof *sums * 2 * PIECE);
    for (int32_t lane = 0; lane < VEA_SUBTILE_ROWS; lane++)
        ones[lane] = 1;
    vea_subtile_product product = {.result = sums,
                                   .rescale = ones,
                                   .subtile = subtile,
                                   .count = left_of(target->shape[last], column, PIECE),
                                   .count_stride = right->stride[last],
                                   .depth_stride = right->stride[last - 1]};
    for (int64_t first = 0; first < depth && !vea_interrupt_requested(); first += PIECE) {
        product.depth = left_of(depth, first, PIECE);
        product.matrix = (const double *)element_at(right, matrix, first, column);
        for (int32_t lane = 0; lane < rows; lane++)
            vea_convert(VEA_F64, &subtile[0][lane], VEA_SUBTILE_ROWS, left->dtype,
                        element_at(left, matrix, row + lane, first), left->stride[last], product.depth);
        vea_subtile_multiply(&product);
    }
    for (int32_t lane = 0; lane < rows; lane++)
        vea_convert(target->dtype, element_at(target, matrix, row + lane, column), target->stride[last],
                    VEA_F64, &sums[0][lane], VEA_SUBTILE_ROWS, product.count);
}

static bool shapes_fit(const vea_tensor *target, const vea_tensor *left, const vea_tensor *right) {
    const int32_t last = target->rank - 1;
    if (last < 1 || left->rank != target->rank || right->rank != target->rank)
        return false;
    for (int32_t dim = 0; dim < last - 1; dim++)
        if (left->shape[dim] != target->shape[dim] || right->shape[dim] != target->shape[dim])
            return false;
    return left->shape[last - 1] == target->shape[last - 1] && left->shape[last] == right->shape[last - 1] &&
           right->shape[last] == target->shape[last];
}

static vea_status check(const vea_tensor *target, const vea_tensor *left, const vea_tensor *right) {
    VEA_TRY(vea_tensor_check_writable(target, "the result"));
    VEA_TRY(vea_tensor_check(left, "the left matrix"));
    VEA_TRY(vea_tensor_check(right, "the right matrix"));
    if (target->device.kind != VEA_CPU || left->device.kind != VEA_CPU || right->device.kind != VEA_CPU)
        return vea_fail(VEA_INVALID, "the matrices must be on the CPU");
    if (!shapes_fit(target, left, right))
        return vea_fail(VEA_INVALID, "%s times %s does not give %s", vea_shape_text(left).text,
                        vea_shape_text(right).text, vea_shape_text(target).text);
    if (vea_tensor_overlaps(left, target) || vea_tensor_overlaps(right, target))
        return vea_fail(VEA_INVALID, "the result overlaps an operand");
    return VEA_OK;
}

vea_status vea_tensor_matmul(const vea_tensor *target, const vea_tensor *left, const vea_tensor *right) {
    VEA_TRY(check(target, left, right));
    if (vea_tensor_count(target) == 0)
        return VEA_OK;
    vea_tensor converted = {0};
    if (right->dtype != VEA_F64)
        VEA_TRY(vea_tensor_to(right, VEA_F64, right->device, &converted));
    const int64_t rows = target->shape[target->rank - 2], columns = target->shape[target->rank - 1];
    const matmul_job job = {target, left, right->dtype == VEA_F64 ? right : &converted,
                            vea_pieces(rows, VEA_SUBTILE_ROWS), vea_pieces(columns, PIECE)};
    const int64_t tasks = vea_tensor_count(target) / rows / columns * job.subtiles * job.pieces;
    const vea_status status =
        vea_run_tasks(multiply_piece, &job, tasks, sizeof(vea_subtile_line) * 2 * PIECE);
    vea_tensor_release(&converted);
    return status;
}
