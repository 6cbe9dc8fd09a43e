/* Part of vea.h: adding a user's kernel to the variants. */

typedef enum vea_launch_kind {
    VEA_LAUNCH_GRID = 0, /* on a grid of (row blocks, heads, batch) */
    VEA_LAUNCH_OWN,      /* by libraries that are compiled with kernels/own_launch.cuh */
    VEA_LAUNCH_LIKE      /* as `like` is, whose entry points the images have; the sizes below are unused */
} vea_launch_kind;

/* A kernel compiled against kernels/contract.h. With other blocks or tiles than those of `like`, it has no
 * CPU model. */
typedef struct vea_user_kernel {
    const char *name;
    const char *entry; /* the extern "C" name */
    const char *clock_roles;
    const char *image_paths[VEA_BUILD_COUNT];   /* cubins or fatbins, read at first use */
    const char *library_paths[VEA_BUILD_COUNT]; /* with VEA_LAUNCH_OWN; they are loaded at once */
    const vea_variant *like;  /* gives the scale groups, tile size, quantizer defaults and CPU model */
    uint32_t features;        /* vea_feature bits, of those that `like` has */
    int32_t contract_version; /* the VEA_CONTRACT_VERSION that it was compiled with */
    vea_launch_kind launch;
    int32_t padded_dim; /* it takes head sizes up to this */
    int32_t block_rows;
    int32_t tile_keys; /* 32, 64 or 128; 0 for that of `like` */
    int32_t warp_rows; /* the rows that a warp holds: a multiple of 16 that divides block_rows */
    int32_t threads, shared_bytes, clock_slots;
} vea_user_kernel;

/* Adds a variant, or takes over the name of an earlier user's kernel. */
vea_status vea_variant_register(const vea_user_kernel *kernel, const vea_variant **variant);
