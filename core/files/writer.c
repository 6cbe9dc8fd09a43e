#include "files/writer.h"

#include "fail.h"
#include "tensor/view.h"

#include <errno.h>
#include <string.h>

enum { PIECE_BYTES = 1 << 24 };

vea_status vea_write_failed(const char *path) {
    return vea_fail(VEA_IO_ERROR, "cannot write %s: %s", path, strerror(errno));
}

int64_t vea_written_bytes(const vea_tensor *tensor) {
    return vea_tensor_count(tensor) * vea_dtype_size(tensor->dtype);
}

static vea_status write_piece(vea_writer *writer, const vea_tensor *piece) {
    if (vea_interrupt_requested())
        return vea_fail(VEA_INTERRUPTED, "interrupted");
    vea_tensor adjacent = {0};
    VEA_TRY(vea_tensor_to(piece, piece->dtype, vea_host, &adjacent));
    const vea_status status = writer->put(writer, adjacent.data, (size_t)vea_written_bytes(piece));
    vea_tensor_release(&adjacent);
    return status;
}

vea_status vea_write_elements(vea_writer *writer, const vea_tensor *tensor) {
    const int64_t bytes = vea_written_bytes(tensor);
    if (bytes <= PIECE_BYTES)
        return bytes > 0 ? write_piece(writer, tensor) : VEA_OK;
    int32_t axis = 0;
    while (tensor->shape[axis] == 1)
        axis++;
    vea_tensor half = *tensor;
    half.shape[axis] /= 2;
    VEA_TRY(vea_write_elements(writer, &half));
    half.data = (char *)half.data + half.shape[axis] * half.stride[axis] * vea_dtype_size(half.dtype);
    half.shape[axis] = tensor->shape[axis] - half.shape[axis];
    return vea_write_elements(writer, &half);
}
