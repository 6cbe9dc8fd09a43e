/* Into how many parts a sequence's keys are split, and the tiles of each. */
#include <math.h>

#include "cpu/tasks.h"
#include "fail.h"
#include "mask/pattern.h"
#include "sm90/shape.h"
#include "tensor/view.h"
#include "variants/variant.h"

/* Splitting decides the bits, so it goes by a model of an H100 or H200 whatever the GPU is. */
enum { MULTIPROCESSORS = 132 };

/* The waves that so many jobs of `job_blocks` blocks take. Where SMs would be idle a job gets fewer blocks,
 * and its tiles go faster. */
static double count_waves(int64_t jobs, int64_t job_blocks) {
    const int64_t rest_blocks = vea_pieces(jobs % MULTIPROCESSORS * job_blocks, MULTIPROCESSORS),
                  whole = jobs / MULTIPROCESSORS;
    return (double)whole + (rest_blocks ? ((double)rest_blocks + 1.5) / ((double)job_blocks + 1.5) : 0);
}

/* The count with the least time, whose unit is one tile's. */
static int32_t automatic_splits(const vea_mask *mask, int32_t padded_v_dim) {
    enum { JOB_COST = 2, MERGE_COST = 4 };
    const double merged_rows_a_unit = 310, merged_bytes_a_unit = 2e6;
    const int64_t rows = vea_pieces(mask->q_len, mask->cu_seqlens_q ? mask->sequences : 1);
    const int64_t keys = vea_pieces(mask->kv_len, mask->cu_seqlens_q ? mask->sequences : 1);
    const int64_t tiles =
        vea_pieces((int64_t)fmin((double)keys, (double)rows + mask->left + mask->right), HOPPER_TILE_KEYS);
    if (!mask->from_end || 2 * rows > keys) /* such jobs are many, or differ in length */
        return 1;
    const int64_t groups = (int64_t)mask->sequences * mask->kv_heads;
    const int64_t blocks = vea_pieces(rows * (mask->heads / mask->kv_heads), HOPPER_BLOCK_ROWS);
    const int64_t jobs = groups * vea_pieces(blocks, HOPPER_JOB_BLOCKS);
    const int64_t job_blocks = blocks < HOPPER_JOB_BLOCKS ? blocks : HOPPER_JOB_BLOCKS;
    const double all_rows = (double)mask->batch * mask->heads * mask->q_len;
    const double merge_cost = MERGE_COST + all_rows / merged_rows_a_unit,
                 part_cost = 4 * all_rows * padded_v_dim / merged_bytes_a_unit;
    int32_t best = 1;
    double least = INFINITY;
    for (int32_t parts = 1;
         parts <= tiles && parts <= MULTIPROCESSORS && jobs * (parts - 1) < 4 * MULTIPROCESSORS; parts++) {
        const double cost =
            count_waves(jobs * parts, job_blocks) * (double)(vea_pieces(tiles, parts) + JOB_COST) +
            (parts > 1 ? merge_cost + parts * part_cost : 0);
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
