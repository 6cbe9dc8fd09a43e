/* A variant's descriptor. A new variant is its kernels, one of these, and a line in registry.c. */
#ifndef VEA_VARIANTS_VARIANT_H
#define VEA_VARIANTS_VARIANT_H

#include "contract.h"
#include "device/gpu.h"
#include "model/model.h"

/* The kernels for the head sizes up to geometry.padded_dim, and V's up to padded_v_dim. */
typedef struct vea_kernel_set {
    vea_geometry geometry;
    int32_t padded_v_dim;
    int32_t threads, shared_bytes;
    vea_image *images[VEA_BUILD_COUNT];
    const char *entries[VEA_BUILD_COUNT];
} vea_kernel_set;

/* Completes a call with its grid and any argument after the first, and launches it. */
typedef vea_status vea_launcher(vea_kernel_call *call, const vea_geometry *geometry,
                                const vea_launch *launch);

struct vea_variant {
    vea_variant_info info;
    const vea_arithmetic *arithmetic; /* NULL for a kernel with no CPU model */
    vea_launcher *launcher;
    size_t (*workspace_bytes)(const vea_launch *launch); /* optional; it may read only the sizes */
    const vea_kernel_set *sets;                          /* by rising head size, up to info.max_head_dim */
    const int32_t *architectures;                        /* ends in 0 */
    bool bits_checked;                                   /* on Hopper */
    bool codes_q;                                        /* its kernels can follow a vea_q_recipe */
    bool starts_early; /* they wait for the launch before them by themselves */
};

/* A variant's `info`. What follows `splits` initialises its default quantizer options. */
#define VEA_DESCRIBE(own_name, own_summary, model, largest_head, own_features, splits, ...) \
    .info = {(own_name), \
             (own_summary), \
             (model), \
             (largest_head), \
             (own_features), \
             (splits), \
             &(const vea_quantize_options){__VA_ARGS__}}

/* Those that staging and the quantizer are compiled for, so no variant runs on more. */
extern const int32_t vea_every_architecture[];

extern const vea_variant vea_reference, vea_pipelined, vea_hopper, vea_hopper_qk16;

/* Refuses the first of these vea_feature bits that the variant lacks, and a variant that is NULL. */
vea_status vea_variant_takes(const vea_variant *variant, uint32_t features);

/* Refuses a variant that has no CPU model. */
vea_status vea_variant_has_model(const vea_variant *variant);

vea_status vea_check_out_dtype(const vea_variant *variant, vea_dtype dtype);

vea_status vea_variant_kernels(const vea_variant *variant, int32_t head_dim, int32_t v_dim,
                               const vea_kernel_set **set);

/* vea_resolve_splits. */
vea_status vea_count_splits(const vea_variant *variant, const vea_mask *mask, int32_t padded_v_dim,
                            int32_t splits, int32_t *parts);

/* Whether its kernel can start beside the quantizer's last. A bias puts another kernel between them. */
static inline bool vea_starts_early(const vea_variant *variant, const vea_launch *launch) {
    return variant->starts_early && !launch->mask.bias.data;
}

vea_build vea_build_for(const vea_capture *capture);

/* Launches the build that the launch's capture calls for, on tiles that are sorted. Neither waits nor
 * allocates. `after_quantizer`: the stream's last kernel is vea's own, so this one may start as it ends. */
vea_status vea_variant_launch(const vea_variant *variant, const vea_launch *launch, int32_t gpu, void *stream,
                              bool after_quantizer);

#endif
