/* A run goes through its KV heads in *batches*, whose tables fit in a small workspace. */
#ifndef VEA_RECIPE_BATCH_H
#define VEA_RECIPE_BATCH_H

#include "recipe/job.h"
#include "vea.h"

/* What a run works from, all of it on its device but for host_mask. */
typedef struct vea_recipe_setting {
    vea_recipe_job job; /* with no heads yet */
    vea_mask host_mask;
    vea_device device;
    vea_tensor operands[3]; /* Q, K and V, as [batch, head, row, channel] */
    const double *given[3]; /* what the caller's functions made of them */
    bool allows_nonfinite;
    int64_t *tiles; /* with `skip`: counts the tiles in each state, on the host */
} vea_recipe_setting;

/* The three arrays are on the host, each right after the other, and point into the workspace. */
typedef struct vea_recipe_batch {
    const vea_recipe_setting *setting;
    int32_t group, kv_heads;
    int32_t plane_count, head_count;
    vea_plane *planes;
    vea_plane *outputs; /* one for each head */
    vea_recipe_head *heads;
    void *copies;        /* on a GPU: room for the arrays */
    uint64_t *nonfinite; /* of Q, K and V */
} vea_recipe_batch;

typedef vea_status vea_batch_work(const vea_recipe_batch *batch, const void *context);

/* Lends each batch that job.work meets to `work`, and refuses what that found to be not finite. */
vea_status vea_for_each_batch(const vea_recipe_setting *setting, vea_batch_work *work, const void *context);

#endif
