/* `reference` and `pipelined`: one arithmetic on mma.sync, in a plain and a pipelined kernel. */
#include "cpu/tasks.h"
#include "fail.h"
#include "mma_sync/shape.h"
#include "variants/variant.h"

VEA_EMBEDDED_IMAGE(reference);
VEA_EMBEDDED_IMAGE(pipelined);

static int64_t count_blocks(const vea_geometry *geometry, const vea_launch *launch) {
    return vea_pieces(launch->q_len, geometry->block_rows) * launch->heads * launch->batch;
}

static vea_status launch_reference(vea_kernel_call *call, const vea_geometry *geometry,
                                   const vea_launch *launch) {
    call->grid[0] = count_blocks(geometry, launch);
    return vea_gpu_launch(call);
}

/* A problem that would leave most SMs idle gets a thread block for each owner. */
static vea_status launch_pipelined(vea_kernel_call *call, const vea_geometry *geometry,
                                   const vea_launch *launch) {
    const int32_t owners = geometry->block_rows / geometry->warp_rows;
    int32_t architecture, multiprocessors;
    VEA_TRY(vea_gpu_traits(call->gpu, &architecture, &multiprocessors));
    call->grid[0] = count_blocks(geometry, launch);
    call->grid[1] = call->grid[0] * owners <= multiprocessors ? owners : 1;
    return vea_gpu_launch(call);
}

// clang-format off
#define KERNEL_SET(name, dim, thread_count, shared, slots, roles) { \
    .geometry = { \
        .padded_dim = (dim), .block_rows = MMA_SYNC_BLOCK_ROWS, .warp_rows = MMA_SYNC_OWNER_ROWS, \
        .tile_keys = MMA_SYNC_TILE_KEYS, .d_parts = 4, .dequantized_tiles = MMA_SYNC_DEQUANTIZED_TILES, \
        .pv_dtype = VEA_F16, \
        .q_groups = {[VEA_PER_WARP] = {MMA_SYNC_OWNER_ROWS, 1, 1}}, \
        .k_groups = {[VEA_PER_WARP] = {MMA_SYNC_TILE_KEYS, 1, 1}}, \
        .clock_slots = (slots), .clock_roles = "qk,qk,qk,qk,pv,pv,pv,pv," roles}, \
    .padded_v_dim = (dim), .threads = (thread_count), .shared_bytes = (shared), \
    .images = {&name##_image, &name##_image, &name##_image}, \
    .entries = {"vea_" #name "_" #dim, "vea_" #name "_" #dim "_clocks", "vea_" #name "_" #dim "_capture"}}

/* P reaches 448 and a tile has 64 keys, so V up to 2.25 keeps an FP16 partial sum at or under 64512. */
#define VARIANT(variant_name, text) { \
    VEA_DESCRIBE(#variant_name, text, "prototype", 128, 0, 1, \
                 .v_range = 2.25, .q_clip = 1, .k_clip = 1, .smooth_k = true, .granularity = VEA_PER_WARP), \
    .arithmetic = &vea_mma_sync_arithmetic, .launcher = launch_##variant_name, .sets = variant_name##_sets, \
    .architectures = vea_every_architecture, .bits_checked = true}
// clang-format on

static const vea_kernel_set reference_sets[] = {
    KERNEL_SET(reference, 64, REFERENCE_THREADS, 0, 9, "load"),
    KERNEL_SET(reference, 128, REFERENCE_THREADS, 0, 9, "load"),
};

static const vea_kernel_set pipelined_sets[] = {
    KERNEL_SET(pipelined, 64, PIPELINED_THREADS, PIPELINED_SHARED_BYTES(64), 10, "load k,load v"),
    KERNEL_SET(pipelined, 128, PIPELINED_THREADS, PIPELINED_SHARED_BYTES(128), 10, "load k,load v"),
};

const vea_variant vea_reference = VARIANT(reference, "mma.sync, FP16 partial sums; plain, and easy to read");
const vea_variant vea_pipelined = VARIANT(pipelined, "the same bits as reference, with a warp for each role");
