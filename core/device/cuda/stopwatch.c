/* Timing a graph of launches between two events. */
#include <stdlib.h>

#include "device/cuda/visit.h"
#include "device/gpu.h"

struct vea_stopwatch {
    int32_t gpu;
    cudaStream_t stream;
    cudaEvent_t start, stop;
    cudaGraph_t graph;
    cudaGraphExec_t work;
};

static vea_status timing(cudaError_t error) {
    return vea_cuda_status(error, "timing");
}

/* The events are nodes of the graph, so the time that the host takes to start it is left out. */
static vea_status enqueue_timed(const vea_stopwatch *stopwatch, vea_enqueue *enqueue, const void *context,
                                int32_t repeats) {
    VEA_TRY(timing(cudaEventRecordWithFlags(stopwatch->start, stopwatch->stream, cudaEventRecordExternal)));
    for (int32_t repeat = 0; repeat < repeats; repeat++)
        VEA_TRY(enqueue(context, stopwatch->stream));
    return timing(cudaEventRecordWithFlags(stopwatch->stop, stopwatch->stream, cudaEventRecordExternal));
}

static vea_status record(vea_stopwatch *stopwatch, vea_enqueue *enqueue, const void *context,
                         int32_t repeats) {
    VEA_ON_GPU(stopwatch->gpu);
    /* While a blocking stream is captured, no thread of the process can use the default stream. */
    VEA_TRY(timing(cudaStreamCreateWithFlags(&stopwatch->stream, cudaStreamNonBlocking)));
    VEA_TRY(timing(cudaEventCreate(&stopwatch->start)));
    VEA_TRY(timing(cudaEventCreate(&stopwatch->stop)));
    VEA_TRY(timing(cudaStreamBeginCapture(stopwatch->stream, cudaStreamCaptureModeRelaxed)));
    const vea_status enqueued = enqueue_timed(stopwatch, enqueue, context, repeats);
    const cudaError_t ended = cudaStreamEndCapture(stopwatch->stream, &stopwatch->graph);
    VEA_TRY(enqueued);
    VEA_TRY(timing(ended));
    return timing(cudaGraphInstantiate(&stopwatch->work, stopwatch->graph, 0));
}

vea_status vea_stopwatch_new(int32_t gpu, vea_enqueue *enqueue, const void *context, int32_t repeats,
                             vea_stopwatch **stopwatch) {
    *stopwatch = calloc(1, sizeof **stopwatch);
    if (!*stopwatch)
        return vea_fail(VEA_OUT_OF_MEMORY, "out of memory for a stopwatch");
    (*stopwatch)->gpu = gpu;
    const vea_status status = record(*stopwatch, enqueue, context, repeats);
    if (status != VEA_OK) {
        vea_stopwatch_free(*stopwatch);
        *stopwatch = NULL;
    }
    return status;
}

vea_status vea_stopwatch_sample(vea_stopwatch *stopwatch, void *flush, size_t flush_bytes,
                                double *microseconds) {
    VEA_ON_GPU(stopwatch->gpu);
    float milliseconds;
    if (flush)
        VEA_TRY(timing(cudaMemsetAsync(flush, 0, flush_bytes, stopwatch->stream)));
    VEA_TRY(timing(cudaGraphLaunch(stopwatch->work, stopwatch->stream)));
    VEA_TRY(timing(cudaStreamSynchronize(stopwatch->stream)));
    VEA_TRY(timing(cudaEventElapsedTime(&milliseconds, stopwatch->start, stopwatch->stop)));
    *microseconds = 1e3 * milliseconds;
    return VEA_OK;
}

static void destroy(const vea_stopwatch *stopwatch) {
    if (stopwatch->work)
        (void)cudaGraphExecDestroy(stopwatch->work);
    if (stopwatch->graph)
        (void)cudaGraphDestroy(stopwatch->graph);
    if (stopwatch->start)
        (void)cudaEventDestroy(stopwatch->start);
    if (stopwatch->stop)
        (void)cudaEventDestroy(stopwatch->stop);
    if (stopwatch->stream)
        (void)cudaStreamDestroy(stopwatch->stream);
}

void vea_stopwatch_free(vea_stopwatch *stopwatch) {
    VEA_VISIT(visit);
    if (vea_cuda_visit_begin(stopwatch->gpu, &visit) == cudaSuccess)
        destroy(stopwatch);
    free(stopwatch);
}
