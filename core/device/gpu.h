/* Loading, launching and timing kernels. cuda/ does it; none/ says that the build has no CUDA. */
#ifndef VEA_DEVICE_GPU_H
#define VEA_DEVICE_GPU_H

#include "floats.h"
#include "vea.h"

/* Compiled device code, in memory or in a file. It is loaded at first use and stays. */
typedef struct vea_image {
    const void *bytes;
    const char *path;
    void *library;
} vea_image;

/* Weak, because a build embeds only the kernels of its VEA_GPUS. */
#define VEA_EMBEDDED_IMAGE(name) \
    extern const unsigned char vea_fatbin_##name[] __attribute__((weak)); \
    static vea_image name##_image = {.bytes = vea_fatbin_##name}

typedef struct vea_kernel_call {
    vea_image *image;
    const char *entry;
    int32_t gpu;
    void *stream;
    int64_t grid[3]; /* 0 counts as 1, here and in `block` */
    int32_t block[3];
    int32_t shared_bytes;
    bool starts_early; /* before the stream's last kernel is done, for which this one waits by itself */
    const void *arguments[3];
} vea_kernel_call;

/* Neither waits nor allocates. */
vea_status vea_gpu_launch(const vea_kernel_call *call);

vea_status vea_gpu_attributes(const vea_kernel_call *call, vea_attributes *attributes);

/* The part of vea_gpu_query that is cheap enough for every launch. Fails if the build left this GPU out. */
vea_status vea_gpu_traits(int32_t gpu, int32_t *architecture, int32_t *multiprocessors);

/* Waits. */
vea_status vea_gpu_fill(int32_t gpu, void *memory, int byte, size_t bytes);

/* Enqueues zeros. */
vea_status vea_gpu_clear(int32_t gpu, void *memory, size_t bytes, void *stream);

/* Fails unless a caller's pointer is memory of this GPU. */
vea_status vea_gpu_check_pointer(int32_t gpu, const void *memory, const char *name);

/* A tensor as the tensor memory accelerator sees it, with the fastest axis first. It copies boxes, and fills
 * what lies outside with zeros. */
typedef struct vea_boxed_tensor {
    const void *data;
    int32_t element_bytes;       /* 1 or 2 */
    int64_t shape[4], stride[4]; /* in elements; the first stride is 1 */
    int32_t box[4];              /* its rows have 64 or 128 bytes, and are swizzled */
} vea_boxed_tensor;

/* 16-bit values whose rows are aligned. `shape` and `box` start with the channels. */
static inline vea_boxed_tensor vea_box_floats(const vea_floats *floats, const int64_t shape[4],
                                              const int32_t box[3]) {
    vea_boxed_tensor tensor = {floats->data, 2, {shape[0]}, {1}, {box[0], box[1], box[2], 1}};
    for (int32_t axis = 1; axis < 4; axis++) {
        tensor.shape[axis] = shape[axis];
        tensor.stride[axis] = shape[axis] > 1 ? floats->stride[3 - axis] : box[0];
    }
    return tensor;
}

vea_status vea_gpu_tensor_map(int32_t gpu, const vea_boxed_tensor *tensor, void *map);

/* Work that can be replayed and timed. */
typedef struct vea_stopwatch vea_stopwatch;
typedef vea_status vea_enqueue(const void *context, void *stream);

/* Records `repeats` calls of `enqueue` as one graph, so that the host's launch rate is not what is timed.
 * The graph runs on a stream that waits for no other. */
vea_status vea_stopwatch_new(int32_t gpu, vea_enqueue *enqueue, const void *context, int32_t repeats,
                             vea_stopwatch **stopwatch);

/* Overwrites `flush` (optional), then replays the work between two events. */
vea_status vea_stopwatch_sample(vea_stopwatch *stopwatch, void *flush, size_t flush_bytes,
                                double *microseconds);
void vea_stopwatch_free(vea_stopwatch *stopwatch);

#endif
