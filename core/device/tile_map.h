/* Sorting a problem's mask tensors into tiles, on a GPU. The calls neither wait nor allocate, and do nothing
 * for a launch that has no use for them. */
#ifndef VEA_DEVICE_TILE_MAP_H
#define VEA_DEVICE_TILE_MAP_H

#include "contract.h"
#include "vea.h"

/* Lays the map out over `memory`, which may be NULL, and gives its bytes. */
int64_t vea_tile_map_lay_out(const vea_mask *mask, void *memory, vea_tile_map *map);

/* Fills all of the launch's map but the reach of Q and K. */
vea_status vea_sort_tiles_on_gpu(const vea_launch *launch, int32_t gpu, void *stream);

/* Fills that, once Q and K are quantized. */
vea_status vea_measure_reach_on_gpu(const vea_launch *launch, int32_t gpu, void *stream);

#endif
