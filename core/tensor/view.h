/* Questions about a tensor's shape and strides. None of them reads an element. */
#ifndef VEA_TENSOR_VIEW_H
#define VEA_TENSOR_VIEW_H

#include "vea.h"

static const vea_device vea_host = {VEA_CPU, 0};

static inline bool vea_on_device(const vea_tensor *tensor, vea_device device) {
    return tensor->device.kind == device.kind &&
           (device.kind == VEA_CPU || tensor->device.index == device.index);
}

int64_t vea_tensor_count(const vea_tensor *tensor);

bool vea_tensor_is_contiguous(const vea_tensor *tensor);

bool vea_same_shape(const vea_tensor *a, const vea_tensor *b);

/* Whether some element of one may share memory with one of the other: whether their spans meet. */
bool vea_tensor_overlaps(const vea_tensor *a, const vea_tensor *b);

/* Refuses a struct that cannot be a tensor: its dtype, device, rank, shape, strides, pointer or alignment. */
vea_status vea_tensor_check(const vea_tensor *tensor, const char *name);

/* The same, and refuses one whose elements may share memory with each other. */
vea_status vea_tensor_check_writable(const vea_tensor *tensor, const char *name);

/* A contiguous tensor with no memory yet. Refuses a shape that cannot be. */
vea_status vea_tensor_layout(vea_dtype dtype, vea_device device, int32_t rank, const int64_t *shape,
                             vea_tensor *out);

/* `source` with the shape of `like`. The view takes no reference. */
vea_status vea_tensor_broadcast(const vea_tensor *source, const vea_tensor *like, vea_tensor *view);

typedef struct vea_shape_string {
    char text[VEA_MAX_RANK * 22 + 4];
} vea_shape_string;

/* "[1, 8, 128]", as in vea_fail(..., "%s", vea_shape_text(tensor).text). */
vea_shape_string vea_shape_text(const vea_tensor *tensor);

/* `source` as a contiguous tensor of that dtype and device: one more reference if it is so already, or
 * else a copy. Release `out` either way. */
vea_status vea_tensor_to(const vea_tensor *source, vea_dtype dtype, vea_device device, vea_tensor *out);

#endif
