#include "attention/capture.h"

#include <string.h>

#include "cpu/tasks.h"
#include "device/gpu.h"
#include "fail.h"
#include "mask/mask.h"
#include "tensor/borrowed.h"

enum { NOT_VISITED = 0xff };

const char *vea_checkpoint_name(vea_checkpoint checkpoint) {
    static const char *const names[VEA_CHECKPOINT_COUNT] = {"qk", "m",  "rescale",    "d",     "p",
                                                            "pv", "ro", "reciprocal", "clocks"};
    return (uint32_t)checkpoint < VEA_CHECKPOINT_COUNT ? names[checkpoint] : NULL;
}

static vea_status new_checkpoint(vea_checkpoint which, const vea_staged *staged, const vea_capture *capture,
                                 vea_tensor *tensor) {
    const vea_window *window = &capture->window;
    const int64_t batches = window->batches, heads = window->heads, tiles = window->tiles,
                  rows = window->rows;
    const int64_t keys = capture->tile_keys, channels = staged->plan.sizes.v_dim;
    const struct {
        vea_dtype dtype;
        int32_t rank;
        int64_t shape[6];
    } kinds[VEA_CHECKPOINT_COUNT] = {
        [VEA_QK] = {VEA_F32, 5, {batches, heads, tiles, rows, keys}},
        [VEA_M] = {VEA_F32, 4, {batches, heads, tiles, rows}},
        [VEA_RESCALE] = {VEA_F32, 4, {batches, heads, tiles, rows}},
        [VEA_D] = {VEA_F32, 5, {batches, heads, tiles, rows, capture->d_parts}},
        [VEA_P] = {VEA_E4M3, 5, {batches, heads, tiles, rows, keys}},
        [VEA_PV] = {staged->plan.geometry.pv_dtype, 5, {batches, heads, tiles, rows, channels}},
        [VEA_RO] = {VEA_F32, 5, {batches, heads, tiles, rows, channels}},
        [VEA_RECIPROCAL] = {VEA_F32, 3, {batches, heads, rows}},
        [VEA_CLOCKS] = {VEA_I64, 6, {batches, heads, capture->blocks, tiles, capture->clock_slots, 2}},
    };
    const vea_device device = staged->device;
    const vea_status status =
        vea_tensor_new(kinds[which].dtype, device, kinds[which].rank, kinds[which].shape, tensor);
    if (status != VEA_OK)
        return vea_fail(status,
                        "cannot capture '%s': %s. Select less: capture = { names = {...}, head = h, rows = "
                        "{from, to}, tiles = {from, to} }",
                        vea_checkpoint_name(which), vea_last_error());
    const size_t bytes = (size_t)(vea_tensor_count(tensor) * vea_dtype_size(tensor->dtype));
    if (device.kind != VEA_CPU)
        return vea_gpu_fill(device.index, tensor->data, NOT_VISITED, bytes);
    memset(tensor->data, NOT_VISITED, bytes);
    return VEA_OK;
}

vea_status vea_capture_new(const vea_staged *staged, uint32_t wanted, const vea_selection *resolved,
                           vea_tensor checkpoints[VEA_CHECKPOINT_COUNT], vea_capture *capture) {
    if (wanted >> VEA_CHECKPOINT_COUNT)
        return vea_fail(VEA_INVALID, "capture is 0x%x, and there are only %d checkpoints", wanted,
                        VEA_CHECKPOINT_COUNT);
    if (staged->device.kind == VEA_CPU)
        wanted &= ~(1U << VEA_CLOCKS);
    const vea_geometry *geometry = &staged->plan.geometry;
    *capture = (vea_capture){
        .window = vea_window_of(resolved),
        .block_from = staged->mask.cu_seqlens_q ? 0 : resolved->rows.from / geometry->block_rows,
        .blocks = vea_row_block_count(&staged->mask, resolved->rows, geometry->block_rows),
        .clock_slots = geometry->clock_slots,
        .tile_keys = geometry->tile_keys,
        .d_parts = geometry->d_parts};
    for (vea_checkpoint which = VEA_QK; which < VEA_CHECKPOINT_COUNT; which++)
        if (wanted >> which & 1)
            VEA_TRY(new_checkpoint(which, staged, capture, &checkpoints[which]));
    capture->qk = checkpoints[VEA_QK].data;
    capture->m = checkpoints[VEA_M].data;
    capture->rescale = checkpoints[VEA_RESCALE].data;
    capture->d = checkpoints[VEA_D].data;
    capture->p = checkpoints[VEA_P].data;
    capture->pv = checkpoints[VEA_PV].data;
    capture->ro = checkpoints[VEA_RO].data;
    capture->reciprocal = checkpoints[VEA_RECIPROCAL].data;
    capture->clocks = checkpoints[VEA_CLOCKS].data;
    return VEA_OK;
}
