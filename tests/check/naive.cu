// A thread for each row, in FP32: blocks and tiles of its own, so no model, and a feature.
// vea: like = hopper, block_rows = 32, tile_keys = 32, threads = 32, features = "window"
#include <cuda_fp8.h>

#include "user.cuh"

using namespace vea::user;

extern "C" __global__ void naive(const __grid_constant__ vea_launch launch) {
    const Block block(launch);
    const int row = block.first_row + threadIdx.x;
    if (row >= launch.q_len)
        return;
    const vea_span keys = block.band(row);
    const int8_t *q = launch.q + (block.flat_head * launch.q_len + row) * DIM;
    const auto *v =
        reinterpret_cast<const __nv_fp8_e4m3 *>(launch.v) + block.flat_kv_head * DIM * launch.padded_keys;
    float m = -INFINITY, sum = 0, totals[DIM] = {};
    for (int key = keys.from; key < keys.to; key++) {
        int score = 0;
        for (int channel = 0; channel < DIM; channel++)
            score += q[channel] * launch.k[(block.flat_kv_head * launch.kv_len + key) * DIM + channel];
        const float logit = score * (block.q_scale(row) * block.k_scale(key)) * launch.log2_scale;
        const float top = fmaxf(m, logit), rescale = exp2f(m - top), p = exp2f(logit - top);
        for (int channel = 0; channel < DIM; channel++)
            totals[channel] = totals[channel] * rescale +
                              p * float(v[channel * launch.padded_keys + vea_packed_position(key)]);
        sum = sum * rescale + p;
        m = top;
    }
    for (int channel = 0; channel < DIM; channel += 2)
        block.store_out(row, channel, {totals[channel], totals[channel + 1]}, 1 / sum);
    block.store_lse(row, sum, m);
}
