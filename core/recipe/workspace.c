#include "recipe/workspace.h"

#include <pthread.h>
#include <stdatomic.h>

#include "device/gpu.h"
#include "device/memory.h"
#include "system/memory.h"

enum { MOST_KEPT_BYTES = 128 << 20 };

static atomic_size_t last_bytes;

size_t vea_last_workspace_bytes(void) {
    return last_bytes;
}

static void release(const vea_recipe_workspace *workspace) {
    if (workspace->device.kind != VEA_CPU)
        vea_gpu_free(workspace->device.index, workspace->data);
    else if (workspace->data)
        vea_host_unreserve(workspace->data, workspace->bytes);
}

/* Keeps one, and gives the one that was kept. */
static vea_recipe_workspace exchange(vea_recipe_workspace next) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static vea_recipe_workspace kept;
    pthread_mutex_lock(&lock);
    const vea_recipe_workspace before = kept;
    kept = next;
    pthread_mutex_unlock(&lock);
    return before;
}

vea_status vea_borrow_workspace(vea_device device, size_t bytes, vea_recipe_workspace *workspace) {
    *workspace = (vea_recipe_workspace){.bytes = bytes, .device = device};
    last_bytes = bytes;
    if (device.kind == VEA_CPU)
        return vea_host_reserve(bytes, "a recipe's scales", &workspace->data);
    const vea_recipe_workspace kept = exchange((vea_recipe_workspace){0});
    if (kept.device.index == device.index && kept.bytes >= bytes &&
        vea_gpu_fill(device.index, kept.data, 0, bytes) == VEA_OK) {
        *workspace = kept;
        return VEA_OK;
    }
    release(&kept);
    return vea_gpu_alloc(device.index, bytes, &workspace->data);
}

void vea_return_workspace(const vea_recipe_workspace *workspace) {
    const bool keeps = workspace->device.kind != VEA_CPU && workspace->bytes <= MOST_KEPT_BYTES;
    const vea_recipe_workspace spare = keeps ? exchange(*workspace) : *workspace;
    release(&spare);
}
