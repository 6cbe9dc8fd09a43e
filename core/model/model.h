/* The CPU models: each gives the bits of the kernels that share its arithmetic. */
#ifndef VEA_MODEL_H
#define VEA_MODEL_H

#include "contract.h"
#include "vea.h"

/* Any strided views, as [batch, head, row, channel]; a packed V as [batch, head, channel, position]. */
typedef struct vea_operands {
    vea_tensor q, k, v;
    bool v_packed;
} vea_operands;

typedef struct vea_arithmetic vea_arithmetic;

extern const vea_arithmetic vea_mma_sync_arithmetic; /* `reference` and `pipelined` */
extern const vea_arithmetic vea_hopper_arithmetic;   /* `hopper` and `hopper_qk16` */
extern const vea_arithmetic vea_full_arithmetic;     /* the guard's FP32 */

/* Computes the batch entries, heads and rows of `work`, and fills the wanted checkpoints. All pointers are
 * the host's. Unlike a kernel, a model reads `operands` in place of the launch's q, k and v, and its `out`
 * and `lse` cover `work` alone and start at its corner. With `launch->guard`, it computes the blocks that the
 * guard gives it, and checks them. */
vea_status vea_model_run(const vea_arithmetic *arithmetic, const vea_launch *launch,
                         const vea_operands *operands, const vea_window *work);

/* Fills the guard's blocks for the heads of `work`. It reads `floats` in place of the job's q, k and v. */
vea_status vea_model_screen(const vea_launch *launch, const vea_screen_job *limits,
                            const vea_operands *floats, const vea_window *work);

/* vea_visited_tiles. It reads `operands` and the launch's scales only if there is a bias. */
vea_status vea_model_visits(const vea_arithmetic *arithmetic, const vea_launch *launch,
                            const vea_operands *operands, const vea_selection *resolved, vea_tensor *kinds);

#endif
