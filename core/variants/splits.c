/* Into how many parts a sequence's keys are split, and the tiles of each. */
#include <math.h>

#include "cpu/tasks.h"
#include "fail.h"
#include "mask/pattern.h"
#include "tensor/view.h"
#include "variants/variant.h"

/* The count with the least time, by a model of an H100 or H200 whose unit is one tile's time. Its constants
 * are part of the arithmetic, since the count decides the bits. */
static int32_t automatic_splits(const vea_mask *mask, int32_t padded_v_dim) {
    enum {
        MULTIPROCESSORS = 132,
        BLOCK_ROWS = 64,
        JOB_BLOCKS = 3,
        TILE_KEYS = 128,
        JOB_COST = 2,
        MERGE_COST = 4
    };
    const double merged_bytes_a_unit = 1e6;
    const int64_t rows = vea_pieces(mask->q_len, mask->cu_seqlens_q ? mask->sequences : 1);
    const int64_t keys = vea_pieces(mask->kv_len, mask->cu_seqlens_q ? mask->sequences : 1);
    const int64_t tiles =
        vea_pieces((int64_t)fmin((double)keys, (double)rows + mask->left + mask->right), TILE_KEYS);
    if (!mask->from_end || 2 * rows > keys) /* such jobs are many, or differ in length */
        return 1;
    const int64_t groups = (int64_t)mask->sequences * mask->kv_heads;
    const int64_t blocks = vea_pieces(rows * (mask->heads / mask->kv_heads), BLOCK_ROWS);
    const int64_t jobs = groups * vea_pieces(blocks, JOB_BLOCKS);
    const double part_cost =
        4.0 * mask->batch * mask->heads * mask->q_len * padded_v_dim / merged_bytes_a_unit;
    int32_t best = 1;
    double least = INFINITY;
    for (int32_t parts = 1;
         parts <= tiles && parts <= MULTIPROCESSORS && jobs * (parts - 1) < 4 * MULTIPROCESSORS; parts++) {
        /* Where SMs would be idle a job gets fewer blocks, and its tiles go faster. */
        const double most = fmin((double)blocks, JOB_BLOCKS);
        const double pace =
            (fmin((double)vea_pieces(groups * blocks * parts, MULTIPROCESSORS), most) + 1.5) / (most + 1.5);
        const double cost = pace * (double)(vea_pieces(jobs * parts, MULTIPROCESSORS) *
                                            (vea_pieces(tiles, parts) + JOB_COST)) +
                            (parts > 1 ? MERGE_COST + parts * part_cost : 0);
        best = cost < least ? parts : best;
        least = fmin(cost, least);
    }
    return best;
}

vea_status vea_count_splits(const vea_variant *variant, const vea_mask *mask, int32_t padded_v_dim,
                            int32_t splits, int32_t *parts) {
    if (splits < VEA_SPLITS_AUTO || splits > VEA_MAX_SPLITS)
        return vea_fail(VEA_INVALID, "splits is %d, and must be from 1 to %d, or automatic", splits,
                        VEA_MAX_SPLITS);
    VEA_TRY(vea_variant_takes(variant, splits > 1 ? VEA_FEATURE_SPLITS : 0));
    *parts = splits ? splits : variant->info.default_splits;
    if (*parts == VEA_SPLITS_AUTO)
        *parts = variant->info.features & VEA_FEATURE_SPLITS ? automatic_splits(mask, padded_v_dim) : 1;
    return VEA_OK;
}

vea_status vea_resolve_splits(const vea_variant *variant, const vea_pattern *pattern, const vea_sizes *sizes,
                              int32_t splits, int32_t *parts) {
    const vea_kernel_set *set = NULL;
    VEA_TRY(vea_pattern_check_values(pattern, sizes));
    VEA_TRY(vea_variant_kernels(variant, sizes->head_dim, sizes->v_dim, &set));
    const vea_mask mask = vea_mask_of(pattern, sizes);
    return vea_count_splits(variant, &mask, set->padded_v_dim, splits, parts);
}

vea_status vea_split_tiles(const vea_variant *variant, const vea_pattern *pattern, const vea_sizes *sizes,
                           int32_t sequence, int32_t parts, int32_t part, vea_range *tiles) {
    VEA_TRY(vea_variant_takes(variant, 0));
    VEA_TRY(vea_pattern_check_values(pattern, sizes));
    if (sequence < 0 || sequence >= sizes->sequences || part < 0 || part >= parts || parts > VEA_MAX_SPLITS)
        return vea_fail(VEA_INVALID, "there is no part %d of %d in sequence %d", part, parts, sequence);
    vea_pattern on_host;
    const vea_status status = vea_pattern_to(pattern, vea_host, &on_host);
    if (status == VEA_OK) {
        const vea_mask mask = vea_mask_of(&on_host, sizes);
        const vea_sequence own = vea_sequence_at(&mask, sequence);
        const vea_span span = vea_part_tiles(&mask, &own, variant->sets->geometry.tile_keys, parts, part);
        *tiles = (vea_range){span.from, span.to};
    }
    vea_pattern_release(&on_host);
    return status;
}
