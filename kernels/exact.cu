// FP64 attention, streamed over the keys with an online softmax, on the FP64 tensor cores. A warp has 8 rows.
#include "common/fp64.cuh"
#include "common/mask.cuh"
#include "exact_job.h"

namespace vea::exact {

constexpr int KEYS = 32, CHANNELS = VEA_EXACT_CHANNELS;
constexpr int K_PITCH = CHANNELS + 4, V_PITCH = CHANNELS + 2; // free of bank conflicts, each as it is read

struct Head {
    const vea_sequence &sequence;
    int kv_head;

    // Zero outside the channels, and at the keys whose bits are not set in `seen`.
    __device__ void load(double *tile, int pitch, const vea_floats &source, int channels, int first_key,
                         int first_channel, uint32_t seen) const {
        constexpr int STEP = VEA_EXACT_THREADS / CHANNELS;
        const int column = threadIdx.x % CHANNELS, channel = first_channel + column;
        double values[KEYS / STEP];
#pragma unroll
        for (int i = 0; i < KEYS / STEP; i++) {
            const int key = threadIdx.x / CHANNELS + i * STEP, at = sequence.first_key + first_key + key;
            values[i] =
                seen >> key & 1 && channel < channels
                    ? read_double(source, offset_in(source.stride, sequence.batch, kv_head, at, channel))
                    : 0;
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < KEYS / STEP; i++)
            tile[(threadIdx.x / CHANNELS + i * STEP) * pitch + column] = values[i];
        __syncthreads();
    }
};

// The keys of a tile that some row of the block sees, from each thread's own.
__device__ uint32_t seen_by_block(uint32_t own) {
    __shared__ uint32_t by_warp[VEA_EXACT_THREADS / 32];
    own = __reduce_or_sync(ALL_LANES, own);
    __syncthreads();
    if (threadIdx.x % 32 == 0)
        by_warp[threadIdx.x / 32] = own;
    __syncthreads();
    return __reduce_or_sync(ALL_LANES, by_warp[threadIdx.x % (VEA_EXACT_THREADS / 32)]);
}

template <typename Combine> __device__ __forceinline__ double across_quad(double x, Combine combine) {
    x = combine(x, __shfl_xor_sync(ALL_LANES, x, 1));
    return combine(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

} // namespace vea::exact

extern "C" __global__
__launch_bounds__(VEA_EXACT_THREADS) void vea_exact_attention(const __grid_constant__ vea_exact_job job) {
    using namespace vea;
    using namespace vea::exact;
    __shared__ double tile[KEYS * K_PITCH];
    const vea_window &work = job.work;
    const vea_mask &mask = job.mask;
    const int flat_head = blockIdx.x / job.blocks, piece = job.first_block + blockIdx.x % job.blocks;
    const int b = flat_head / work.heads, h = flat_head % work.heads, own_head = work.head_from + h;
    const vea_sequence sequence = vea_sequence_at(
        &mask, vea_sequence_of_piece(&mask, mask.cu_seqlens_q, work.batch_from + b, piece, VEA_EXACT_ROWS));
    const int first =
        (piece - vea_first_piece(&mask, sequence.index, sequence.first_row, VEA_EXACT_ROWS)) * VEA_EXACT_ROWS;
    const int row = first + threadIdx.x / 4, r = sequence.first_row + row - work.row_from;
    const bool wanted = r >= 0 && r < work.rows && (row < sequence.rows || !mask.cu_seqlens_q);
    if (!__syncthreads_or(wanted))
        return;
    const int g = threadIdx.x % 32 / 4, l = threadIdx.x % 4, first_channel = blockIdx.y * CHANNELS;
    const Head head{sequence, own_head / (mask.heads / mask.kv_heads)};
    const RowMask own(mask, sequence, own_head, wanted ? row : -1);
    const vea_span reach = vea_band(&mask, &sequence, first, first + VEA_EXACT_ROWS - 1);

    double q[CHANNELS / 4], m = minus_infinity(), total = 0;
    double2 out[CHANNELS / 8] = {};
    bool holds_q = false, has_visible_key = false;
    for (int first_key = reach.from / KEYS * KEYS; first_key < reach.to; first_key += KEYS) {
        uint32_t own_keys = 0;
#pragma unroll
        for (int j = 0; j < KEYS / 4; j++)
            own_keys |= uint32_t{own.bias(first_key + key_of_bit(j, l)) != minus_infinity()}
                        << key_of_bit(j, l);
        const uint32_t seen = seen_by_block(own_keys);
        if (!seen)
            continue;
        has_visible_key |= own_keys != 0;

        double2 scores[KEYS / 8] = {};
        for (int chunk = 0; chunk < job.head_dim; chunk += CHANNELS) {
            if (!holds_q) {
#pragma unroll
                for (int step = 0; step < CHANNELS / 4; step++) {
                    const int channel = chunk + 4 * step + l;
                    q[step] = channel < job.head_dim && row < sequence.rows
                                  ? read_double(job.q, offset_in(job.q.stride, sequence.batch, own_head,
                                                                 sequence.first_row + row, channel))
                                  : 0;
                }
            }
            holds_q = job.head_dim <= CHANNELS;
            head.load(tile, K_PITCH, job.k, job.head_dim, first_key, chunk, seen);
#pragma unroll
            for (int i = 0; i < CHANNELS / 4 * (KEYS / 8); i++) {
                const int step = i / (KEYS / 8), n = i % (KEYS / 8);
                mma(scores[n], q[step], tile[(8 * n + g) * K_PITCH + 4 * step + l]);
            }
        }

        double p[KEYS / 4], top = m;
#pragma unroll
        for (int j = 0; j < KEYS / 4; j++) {
            const double bias = !(own_keys >> key_of_bit(j, l) & 1) ? minus_infinity()
                                : mask.bias.data                    ? own.bias(first_key + key_of_bit(j, l))
                                                                    : 0;
            p[j] =
                logit(__dmul_rn(j % 2 ? scores[j / 2].y : scores[j / 2].x, mask.scale), mask.softcap, bias);
            top = fmax(top, p[j]);
        }
        top = across_quad(top, [](double x, double y) { return fmax(x, y); });
        const double reference = top == minus_infinity() ? 0 : top, rescale = exp(m - reference);
        m = top;
        total *= rescale;
#pragma unroll
        for (int j = 0; j < KEYS / 4; j++)
            total += p[j] = exp(p[j] - reference);
#pragma unroll
        for (int n = 0; n < CHANNELS / 8; n++)
            out[n] = {out[n].x * rescale, out[n].y * rescale};

        // A lane's own scores serve as its part of P, so the keys of a step are two apart.
        head.load(tile, V_PITCH, job.v, job.v_dim, first_key, first_channel, seen);
#pragma unroll
        for (int i = 0; i < KEYS / 4 * (CHANNELS / 8); i++) {
            const int j = i / (CHANNELS / 8), n = i % (CHANNELS / 8);
            mma(out[n], p[j], tile[(j / 2 * 8 + 2 * l + j % 2) * V_PITCH + 8 * n + g]);
        }
    }

    total = across_quad(total, [](double x, double y) { return x + y; });
    has_visible_key = across_quad(has_visible_key, [](double x, double y) { return x + y; }) > 0;
    if (!wanted)
        return;
    double kept;
    const double lse =
        lse_with_sink(mask, own_head, has_visible_key ? m + log(total) : minus_infinity(), kept);
    double *out_row = job.out + b * job.out_stride[0] + h * job.out_stride[1] + r * job.out_stride[2];
#pragma unroll
    for (int j = 0; j < CHANNELS / 4; j++)
        if (const int channel = first_channel + j / 2 * 8 + 2 * l + j % 2; channel < job.v_dim)
            out_row[channel] = has_visible_key ? (j % 2 ? out[j / 2].y : out[j / 2].x) / total * kept : 0;
    if (l == 0 && blockIdx.y == 0)
        job.lse[int64_t{flat_head} * work.rows + r] = row < sequence.rows ? lse : minus_infinity();
}
