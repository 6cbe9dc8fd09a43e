// Makes NaN of the results that rest on lengths or offsets that do not fit. On a stream the host cannot
// refuse them, and the attention kernels only clamp them, which would give a plausible wrong result.
#include "contract.h"

static __device__ bool length_is_bad(const int32_t *lengths, int32_t batch, int32_t most) {
    return lengths && (lengths[batch] < 0 || lengths[batch] > most);
}

// Each thread of the block looks at its share of the offsets.
static __device__ bool sees_bad_offset(const int32_t *offsets, int32_t sequences, int32_t length) {
    if (!offsets)
        return false;
    bool is_bad = offsets[0] != 0 || offsets[sequences] != length;
    for (int32_t index = threadIdx.x; index < sequences; index += blockDim.x)
        is_bad |= offsets[index + 1] < offsets[index];
    return is_bad;
}

// A block for each batch entry. Bad offsets let sequences overlap, so they spoil all that are packed.
extern "C" __global__ void vea_mark_bad_lengths(const __grid_constant__ vea_launch launch) {
    const vea_mask &mask = launch.mask;
    const int32_t batch = blockIdx.x;
    const bool is_bad = length_is_bad(mask.kv_lens, batch, mask.kv_len) ||
                        length_is_bad(mask.q_lens, batch, mask.q_len) ||
                        sees_bad_offset(mask.cu_seqlens_q, mask.sequences, mask.q_len) ||
                        sees_bad_offset(mask.cu_seqlens_k, mask.sequences, mask.kv_len);
    if (!__syncthreads_or(is_bad))
        return;

    // All-ones bits are a NaN in each float type.
    const int32_t halves = launch.out_type == VEA_FLOATS_F32 ? 2 : 1;
    const int64_t rows = int64_t{launch.heads} * launch.q_len;
    for (int64_t index = threadIdx.x; index < rows; index += blockDim.x) {
        const int64_t head = index / launch.q_len, row = index % launch.q_len;
        uint16_t *out = launch.out + halves * (batch * launch.out_stride[0] + head * launch.out_stride[1] +
                                               row * launch.out_stride[2]);
        for (int32_t half = 0; half < halves * launch.v_dim; half++)
            out[half] = 0xffff;
        if (launch.lse)
            launch.lse[batch * rows + index] = __uint_as_float(0xffffffff);
    }
}
