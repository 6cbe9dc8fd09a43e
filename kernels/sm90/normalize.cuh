// From a row's totals to its `lse` and the factors of its output, for the kernel and for the merging of
// parts.
#pragma once

#include "common/mask.cuh"
#include "common/recorder.cuh"

namespace vea::hopper {

// The rows that a sequence writes: its own, and its padding.
__device__ __forceinline__ int written_rows(const vea_launch &launch, const vea_sequence &sequence) {
    return launch.mask.cu_seqlens_q ? sequence.rows : launch.q_len;
}

// Among all the rows of all heads.
__device__ __forceinline__ int64_t flat_row(const vea_launch &launch, const vea_sequence &sequence, int head,
                                            int row) {
    return int64_t{sequence.batch * launch.heads + head} * launch.q_len + sequence.first_row + row;
}

// In elements.
__device__ __forceinline__ int64_t out_offset(const vea_launch &launch, const vea_sequence &sequence,
                                              int head, int row) {
    return sequence.batch * launch.out_stride[0] + head * launch.out_stride[1] +
           (sequence.first_row + row) * launch.out_stride[2];
}

// Its totals, and after them its d and its m. Four places after d comes its RowEvidence.
__device__ __forceinline__ float *part_of(const vea_launch &launch, int part, int64_t flat_row) {
    return launch.parts + (int64_t{part} * launch.batch * launch.heads * launch.q_len + flat_row) *
                              (launch.padded_v_dim + VEA_PART_EXTRA);
}

struct RowNormalizer {
    float reciprocal = 0, keys_share = 1; // a sink takes the rest of the weight
    bool has_visible_key = false;

    // `at` is the row's flat_row. A NaN in K or V marks v_scale alone, so any of the head's v_scale comes in
    // to pass that on to `lse`, which the thread that `stores` writes.
    __device__ static RowNormalizer of(const vea_launch &launch, int head, int64_t at, bool has_visible_key,
                                       float total, float m, float v_scale, bool stores) {
        RowNormalizer normalizer{rcp(total), 1, has_visible_key};
        if (!launch.lse && !launch.mask.sinks)
            return normalizer;
        const float offset =
            launch.lse_offset && launch.mask.softcap == 0 ? launch.lse_offset[at] : 0; // a cap has had it
        float lse = minus_infinity();
        if (launch.mask.sinks) {
            lse = launch.mask.sinks[head];
            const float sink = lower(__fmul_rn(__fsub_rn(lse, offset), 1.44269504f), 0x1p127f),
                        top = fmaxf(m, sink);
            const float weight = ex2(__fsub_rn(m, top)), own = __fmul_rn(total, weight);
            total = __fadd_rn(own, ex2(__fsub_rn(sink, top)));
            normalizer.reciprocal = __fmul_rn(rcp(total), weight);
            normalizer.keys_share = __fmul_rn(own, rcp(total));
            m = top;
        }
        if (has_visible_key)
            lse = __fadd_rn(__fmaf_rn(__fadd_rn(log2f(total), m), 0.693147180559945f, __fmul_rn(v_scale, 0)),
                            offset);
        if (stores && launch.lse)
            launch.lse[at] = lse;
        return normalizer;
    }

    // A row past its batch entry's q_lens.
    __device__ static RowNormalizer padded(const vea_launch &launch, int64_t at, bool stores) {
        if (stores && launch.lse)
            launch.lse[at] = minus_infinity();
        return {};
    }

    // Before it is cleared in a row that sees no key.
    __device__ float value(float total, float v_scale, float v_mean) const {
        return __fmaf_rn(v_mean, keys_share, __fmul_rn(__fmul_rn(total, reciprocal), v_scale));
    }
};

// One element of any type.
__device__ __forceinline__ void store_out(const vea_launch &launch, int64_t offset, float value) {
    if (launch.out_type == VEA_FLOATS_F32)
        reinterpret_cast<float *>(launch.out)[offset] = value;
    else
        launch.out[offset] = launch.out_type == VEA_FLOATS_F16 ? to_f16x2(value, 0) : to_bf16x2(value, 0);
}

} // namespace vea::hopper
