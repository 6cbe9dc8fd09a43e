/* A tile's P times V as a chain of vea_wgmma_f32, on vectors. */
#ifndef VEA_MODEL_VECTOR_WGMMA_H
#define VEA_MODEL_VECTOR_WGMMA_H

#include "model/vector/aligned_sum.h"

enum { WGMMA_ANCHOR_EXPONENT = 23 - VEA_WGMMA_KEPT_BITS }; /* above the largest term's */

/* One instruction, for one channel of a subtile. `pv` is its accumulator. */
VECTOR_INLINE void wgmma_step(float *pv, const vea_probability_step *p, const vea_value_step *v, bool has_c) {
    alignas(VECTOR_BYTES) uint8_t tops[VEA_SUBTILE_VECTORS * LANES];
    find_top_exponents(p, v, UINT32_MAX, subtile_rows(false), tops);

    const floats zero = {0};
    floats above[VEA_SUBTILE_VECTORS], below[VEA_SUBTILE_VECTORS];
    FOR_EIGHT(i, {
        const floats c = has_c ? load_floats(pv + i * LANES) : zero;
        const words top = (words)load_bytes_as_ints(tops + i * LANES);
        const floats anchor =
            max_floats((floats)((ints)c & 0x7f800000) * (float)(1 << WGMMA_ANCHOR_EXPONENT),
                       (floats)((top + (127 + WGMMA_ANCHOR_EXPONENT - 2 * EXPONENT_BIAS)) << 23));
        above[i] = max_floats(zero, c) + anchor;
        below[i] = min_floats(zero, c) - anchor;
    })
    ADD_PRODUCTS(float, above, p, v, ~v->negative)
    ADD_PRODUCTS(float, below, p, v, v->negative)
    FOR_EIGHT(i, store_floats(pv + i * LANES,
                              (floats)((words)(above[i] + below[i]) & UINT32_MAX << WGMMA_ANCHOR_EXPONENT)))
}

/* Sets `pv` from `p`, and `row_sums` as for a channel of ones. Call it rounding toward zero. */
VECTOR_TARGET __attribute__((noinline)) static void wgmma_chain(vea_q_tile *q_tile,
                                                                vea_workspace *workspace) {
    const int32_t channels = q_tile->launch->v_dim + q_tile->probes;
    uint8_t ones[VEA_STEP_KEYS];
    memset(ones, VEA_E4M3_ONE, sizeof ones);
    for (int32_t key = 0; key < q_tile->tile_keys; key += VEA_STEP_KEYS) {
        for (int32_t channel = 0; channel <= channels; channel++)
            arrange_values(&workspace->values[channel], channel < channels ? q_tile->v[channel] + key : ones,
                           VEA_E4M3_LEAST_EXPONENT, false);
        for (int32_t row = 0; row < q_tile->rows; row += subtile_rows(false)) {
            if (!vea_q_tile_kind(q_tile, row) && !vea_q_tile_kind(q_tile, row + subtile_rows(false) - 1))
                continue;
            arrange_probabilities(q_tile, workspace, key, row, VEA_E4M3_LEAST_EXPONENT, false);
            for (int32_t channel = 0; channel <= channels; channel++)
                wgmma_step((channel < channels ? q_tile->pv[channel] : workspace->row_sums) + row,
                           &workspace->probabilities, &workspace->values[channel], key > 0);
        }
    }
}

#endif
