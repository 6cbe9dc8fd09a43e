/* A batch's memory. Getting and freeing it on a GPU takes as long as a small run, so one small piece is kept.
 */
#ifndef VEA_RECIPE_WORKSPACE_H
#define VEA_RECIPE_WORKSPACE_H

#include "vea.h"

#include "recipe/workspace.ffi.h"

typedef struct vea_recipe_workspace {
    void *data;
    size_t bytes;
    vea_device device;
} vea_recipe_workspace;

/* Its first `bytes` are zeros. */
vea_status vea_borrow_workspace(vea_device device, size_t bytes, vea_recipe_workspace *workspace);
void vea_return_workspace(const vea_recipe_workspace *workspace);

#endif
