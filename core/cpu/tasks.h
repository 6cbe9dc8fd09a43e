/* Spreading independent tasks over the threads. */
#ifndef VEA_CPU_TASKS_H
#define VEA_CPU_TASKS_H

#include "min_max.h"
#include "vea.h"

/* `scratch` is the thread's own, aligned to 64 bytes, and holds what its last task left there. A long task
 * should return early once vea_interrupt_requested(). */
typedef void vea_task(const void *context, int64_t index, void *scratch);

/* Runs the tasks 0 to count - 1, handed out in that order. They run with IEEE's default rounding and with
 * subnormals, whatever the calling program has set. */
vea_status vea_run_tasks(vea_task *task, const void *context, int64_t count, size_t scratch_bytes);

static inline int64_t vea_pieces(int64_t count, int64_t piece) {
    return (count + piece - 1) / piece;
}

#endif
