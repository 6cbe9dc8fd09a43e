#include "tensor/blocks.h"

#include "cpu/tasks.h"
#include "fail.h"
#include "tensor/convert.h"
#include "tensor/view.h"

enum { SMALLEST_PART = 64 * VEA_BLOCK };

vea_status vea_flatten(const vea_tensor *tensor, const char *name, vea_tensor *flat) {
    VEA_TRY(vea_tensor_check(tensor, name));
    if (tensor->device.kind != VEA_CPU)
        return vea_fail(VEA_INVALID, "%s must be on the CPU", name);
    vea_tensor merged = {
        .data = tensor->data, .dtype = tensor->dtype, .rank = 1, .shape = {1}, .stride = {1}};
    if (vea_tensor_count(tensor) == 0)
        merged.shape[0] = 0;
    for (int32_t dim = 0; dim < tensor->rank && merged.shape[0] > 0; dim++) {
        const int64_t size = tensor->shape[dim], stride = tensor->stride[dim];
        if (size == 1)
            continue;
        if (merged.shape[merged.rank - 1] != 1 && merged.stride[merged.rank - 1] != size * stride)
            merged.shape[merged.rank++] = 1;
        merged.shape[merged.rank - 1] *= size;
        merged.stride[merged.rank - 1] = stride;
    }
    *flat = merged;
    return VEA_OK;
}

/* Converts between a block of the tensor and adjacent values, a row at a time. */
static void move_block(const vea_tensor *flat, int64_t first, int64_t count, vea_dtype dtype, char *values,
                       bool reads) {
    const int32_t last = flat->rank - 1;
    const int64_t length = flat->shape[last], stride = flat->stride[last];
    const int64_t size = vea_dtype_size(flat->dtype), value_size = vea_dtype_size(dtype);
    /* Dividing is slow, so an element is located anew only where the last two dimensions end. */
    for (int64_t done = 0; done < count;) {
        int64_t column = (first + done) % length, row = (first + done) / length, offset = 0;
        int64_t rows = last > 0 ? flat->shape[last - 1] - row % flat->shape[last - 1] : 1;
        for (int32_t dim = last - 1; dim >= 0; row /= flat->shape[dim--])
            offset += row % flat->shape[dim] * flat->stride[dim];
        for (; rows > 0 && done < count; rows--, column = 0) {
            const int64_t run = length - column < count - done ? length - column : count - done;
            char *own = (char *)flat->data + (offset + column * stride) * size;
            if (reads)
                vea_convert(dtype, values + done * value_size, 1, flat->dtype, own, stride, run);
            else
                vea_convert(flat->dtype, own, stride, dtype, values + done * value_size, 1, run);
            done += run;
            offset += flat->stride[last > 0 ? last - 1 : 0];
        }
    }
}

void vea_read_block(const vea_tensor *flat, int64_t first, int64_t count, vea_dtype dtype, void *values) {
    move_block(flat, first, count, dtype, values, true);
}

void vea_write_block(const vea_tensor *flat, int64_t first, int64_t count, vea_dtype dtype,
                     const void *values) {
    move_block(flat, first, count, dtype, (char *)values, false);
}

static int64_t larger(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static bool visit_part(int32_t part, int64_t part_size, int64_t block, int64_t count,
                       vea_block_visitor *visit, void *context) {
    const int64_t end = (part + 1) * part_size < count ? (part + 1) * part_size : count;
    for (int64_t first = part * part_size; first < end; first += block) {
        if (vea_interrupt_requested())
            return false;
        visit(context, part, first, end - first < block ? end - first : block);
    }
    return true;
}

vea_status vea_visit_blocks(int64_t count, int64_t weight, vea_block_visitor *visit, void *context) {
    weight = larger(weight, 1);
    const int64_t block = vea_pieces(VEA_BLOCK, weight);
    const int64_t least = larger(vea_pieces(SMALLEST_PART, weight), vea_pieces(count, VEA_MAX_PARTS));
    const int64_t part_size = vea_pieces(least, block) * block;
    const int32_t parts = (int32_t)vea_pieces(count, part_size);
    bool finished = true;
    if (parts == 1) {
        finished = visit_part(0, part_size, block, count, visit, context);
    } else {
#pragma omp parallel for schedule(dynamic) reduction(&& : finished)
        for (int32_t part = 0; part < parts; part++)
            finished = finished && visit_part(part, part_size, block, count, visit, context);
    }
    return finished ? VEA_OK : vea_fail(VEA_INTERRUPTED, "interrupted");
}
