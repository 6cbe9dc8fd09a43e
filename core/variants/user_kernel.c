#include "variants/user_kernel.h"

#include <dlfcn.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "fail.h"

enum { MAX_THREADS = 1024, MAX_SETS = 8, MIN_TILE_KEYS = 32, MAX_TILE_KEYS = 128 };

/* vea_enter_launcher, of kernels/own_launch.cuh. */
typedef const char *own_launcher(const vea_launch *launch, int gpu, void *stream);

typedef struct user_variant {
    vea_variant variant;
    vea_quantize_options defaults;
    vea_kernel_set sets[MAX_SETS];
    vea_image images[VEA_BUILD_COUNT];
    own_launcher *launchers[VEA_BUILD_COUNT];
    char text[]; /* all of its strings */
} user_variant;

static vea_status launch_on_grid(vea_kernel_call *call, const vea_geometry *geometry,
                                 const vea_launch *launch) {
    call->grid[0] = vea_piece_count(&launch->mask, launch->q_len, geometry->block_rows);
    call->grid[1] = launch->heads;
    call->grid[2] = launch->batch;
    return vea_gpu_launch(call);
}

static vea_status launch_own(vea_kernel_call *call, const vea_geometry *geometry, const vea_launch *launch) {
    const user_variant *user =
        (const void *)((const char *)geometry - offsetof(user_variant, sets[0].geometry));
    const char *error = user->launchers[call->image - user->images](launch, call->gpu, call->stream);
    return error ? vea_fail(VEA_DEVICE_ERROR, "the vea_launcher of '%s' failed: %s", user->variant.info.name,
                            error)
                 : VEA_OK;
}

static vea_status check_contract(const vea_user_kernel *kernel) {
    if (kernel->contract_version != VEA_CONTRACT_VERSION)
        return vea_fail(VEA_UNSUPPORTED,
                        "kernel '%s' was compiled for version %d of the contract, and this vea has version "
                        "%d: compile it again",
                        kernel->name, kernel->contract_version, VEA_CONTRACT_VERSION);
    if (kernel->features & VEA_FEATURE_GUARD)
        return vea_fail(VEA_UNSUPPORTED, "kernel '%s' states guard, which only built-in variants have",
                        kernel->name);
    const uint32_t extra = kernel->features & ~kernel->like->info.features;
    const char *name = vea_feature_name(extra & -extra);
    if (extra)
        return vea_fail(VEA_UNSUPPORTED,
                        "kernel '%s' states %s, which '%s' lacks: make it like a variant that has it",
                        kernel->name, name ? name : "an unknown feature", kernel->like->info.name);
    if ((uint32_t)kernel->launch > VEA_LAUNCH_LIKE)
        return vea_fail(VEA_INVALID, "there is no kind of launch %d", (int)kernel->launch);
    if (kernel->launch == VEA_LAUNCH_LIKE && kernel->like->launcher == launch_own)
        return vea_fail(VEA_UNSUPPORTED, "'%s' launches only its own kernels", kernel->like->info.name);
    for (int32_t build = 0; build < VEA_BUILD_COUNT; build++)
        if (!kernel->image_paths[build] ||
            (kernel->launch == VEA_LAUNCH_OWN && !kernel->library_paths[build]))
            return vea_fail(VEA_INVALID, "kernel '%s' lacks one of its three builds", kernel->name);
    return VEA_OK;
}

static vea_status check_sizes(const vea_user_kernel *kernel) {
    const int32_t keys = kernel->tile_keys;
    if (kernel->threads < 1 || kernel->threads > MAX_THREADS)
        return vea_fail(VEA_INVALID, "a block has 1 to %d threads, not %d", MAX_THREADS, kernel->threads);
    if (kernel->block_rows < 1 || kernel->clock_slots < 1 || kernel->shared_bytes < 0)
        return vea_fail(VEA_INVALID,
                        "block_rows and clock_slots must be positive, and shared_bytes not negative");
    if (kernel->warp_rows < 1 || kernel->warp_rows % 16 || kernel->block_rows % kernel->warp_rows)
        return vea_fail(VEA_INVALID, "warp_rows is %d, and must be a multiple of 16 that divides block_rows",
                        kernel->warp_rows);
    if (keys && (keys < MIN_TILE_KEYS || keys > MAX_TILE_KEYS || keys & (keys - 1)))
        return vea_fail(VEA_INVALID, "tile_keys is %d, and must be 32, 64 or 128", keys);
    if (keys && keys != MAX_TILE_KEYS && kernel->features & VEA_FEATURE_PACKED)
        return vea_fail(VEA_UNSUPPORTED, "packed sequences are staged in tiles of 128 keys, not %d", keys);
    return VEA_OK;
}

static const char *keep_string(char **free_text, const char *text) {
    const char *kept = *free_text;
    *free_text = stpcpy(*free_text, text) + 1;
    return kept;
}

/* The one set of a kernel that is not launched as `like` is. */
static vea_status describe_own_set(const vea_user_kernel *kernel, user_variant *user, char **free_text) {
    const vea_kernel_set *like = NULL;
    vea_variant *variant = &user->variant;
    VEA_TRY(check_sizes(kernel));
    VEA_TRY(vea_variant_kernels(kernel->like, kernel->padded_dim, kernel->padded_dim, &like));
    if (like->geometry.padded_dim != kernel->padded_dim)
        return vea_fail(VEA_INVALID, "'%s' computes head size %d as %d, and a kernel like it must too",
                        kernel->like->info.name, kernel->padded_dim, like->geometry.padded_dim);
    vea_kernel_set *set = user->sets;
    *set =
        (vea_kernel_set){like->geometry, kernel->padded_dim, kernel->threads, kernel->shared_bytes, {0}, {0}};
    set->geometry.block_rows = kernel->block_rows;
    set->geometry.tile_keys = kernel->tile_keys ? kernel->tile_keys : like->geometry.tile_keys;
    set->geometry.warp_rows = kernel->warp_rows;
    set->geometry.clock_slots = kernel->clock_slots;
    set->geometry.clock_roles = keep_string(free_text, kernel->clock_roles);
    set->entries[0] = set->entries[1] = set->entries[2] = keep_string(free_text, kernel->entry);

    if (kernel->block_rows != like->geometry.block_rows ||
        set->geometry.tile_keys != like->geometry.tile_keys) {
        variant->arithmetic = NULL;
        variant->info.arithmetic = NULL;
    }
    variant->info.max_head_dim = kernel->padded_dim;
    variant->launcher = kernel->launch == VEA_LAUNCH_OWN ? launch_own : launch_on_grid;
    variant->workspace_bytes = NULL;
    variant->architectures = vea_every_architecture;
    variant->codes_q = variant->starts_early = false;
    return VEA_OK;
}

/* A library stays loaded, as its variant stays. */
static vea_status load_launchers(const vea_user_kernel *kernel, user_variant *user) {
    for (int32_t build = 0; build < VEA_BUILD_COUNT; build++) {
        void *library = dlopen(kernel->library_paths[build], RTLD_NOW | RTLD_LOCAL);
        user->launchers[build] = library ? (own_launcher *)dlsym(library, "vea_enter_launcher") : NULL;
        if (!user->launchers[build])
            return vea_fail(VEA_IO_ERROR, "cannot load the launcher of '%s': %s", kernel->name, dlerror());
        if (build == VEA_BUILD_PLAIN)
            user->variant.workspace_bytes =
                (size_t(*)(const vea_launch *))dlsym(library, "vea_workspace_bytes");
    }
    return VEA_OK;
}

static vea_status describe(const vea_user_kernel *kernel, user_variant *user) {
    char *free_text = user->text;
    vea_variant *variant = &user->variant;
    *variant = *kernel->like;
    variant->sets = user->sets;
    variant->bits_checked = false;
    variant->info.name = keep_string(&free_text, kernel->name);
    variant->info.summary = "a user's kernel";
    const bool is_wide = kernel->like->info.features & VEA_FEATURE_WIDE_QK;
    variant->info.features = kernel->features | (is_wide ? VEA_FEATURE_WIDE_QK | VEA_FEATURE_ONE_PASS : 0);
    user->defaults = *kernel->like->info.defaults;
    user->defaults.one_pass &= (variant->info.features & VEA_FEATURE_ONE_PASS) != 0;
    user->defaults.guard = false;
    variant->info.defaults = &user->defaults;
    if (!(kernel->features & VEA_FEATURE_SPLITS))
        variant->info.default_splits = 1;
    if (kernel->launch != VEA_LAUNCH_LIKE)
        VEA_TRY(describe_own_set(kernel, user, &free_text));
    for (int32_t build = 0; build < VEA_BUILD_COUNT; build++)
        user->images[build].path = keep_string(&free_text, kernel->image_paths[build]);
    for (int32_t index = 0; index < MAX_SETS; index++) {
        vea_kernel_set *set = &user->sets[index];
        if (kernel->launch == VEA_LAUNCH_LIKE)
            *set = kernel->like->sets[index];
        for (int32_t build = 0; build < VEA_BUILD_COUNT; build++)
            set->images[build] = &user->images[build];
        if (set->padded_v_dim == variant->info.max_head_dim)
            break;
    }
    return kernel->launch == VEA_LAUNCH_OWN ? load_launchers(kernel, user) : VEA_OK;
}

vea_status vea_describe_user_kernel(const vea_user_kernel *kernel, const vea_variant **variant) {
    VEA_TRY(check_contract(kernel));
    size_t text_bytes = strlen(kernel->name) + strlen(kernel->entry) + strlen(kernel->clock_roles) + 3;
    for (int32_t build = 0; build < VEA_BUILD_COUNT; build++)
        text_bytes += strlen(kernel->image_paths[build]) + 1;
    user_variant *user = calloc(1, sizeof *user + text_bytes);
    if (!user)
        return vea_fail(VEA_OUT_OF_MEMORY, "out of memory for kernel '%s'", kernel->name);
    const vea_status status = describe(kernel, user);
    if (status == VEA_OK)
        *variant = &user->variant;
    else
        free(user);
    return status;
}
