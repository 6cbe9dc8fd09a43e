// QK and the online softmax for an M-tile of 16 rows. core/model/mma_sync.c states the arithmetic.
#pragma once

#include "common/epilogue.cuh"
#include "common/recorder.cuh"
#include "mma_sync/block.cuh"

namespace vea::mma_sync {

constexpr float SCORE_FLOOR = -5e6f;
constexpr float P_OFFSET = 8.807f; // puts the largest probability just under e4m3's 448

__device__ __forceinline__ void mma_s8(int (&c)[4], const uint4 &a, uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, "
        "%1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

template <int Dim> struct Softmax {
    static constexpr int GROUPS = TILE_KEYS / 8;
    using Scores = int[GROUPS][4]; // [n][2 * s + b] is row 8 * s, column 8 * n + b, from this lane's corner

    uint4 q[Dim / 32];
    float m[2], d[2];

    __device__ void start(const Block &block, int first_row) {
        const vea_launch &launch = block.launch;
        const uint32_t *rows[2];
#pragma unroll
        for (int s = 0; s < 2; s++) {
            // A row past the last query repeats that one; nothing of it is stored.
            const int row = min(first_row + 8 * s + lane_row(), launch.q_len - 1);
            rows[s] = reinterpret_cast<const uint32_t *>(launch.q +
                                                         (block.flat_head() * launch.q_len + row) * Dim) +
                      lane() % 4;
            m[s] = SCORE_FLOOR;
            d[s] = 1;
        }
#pragma unroll
        for (int step = 0; step < Dim / 32; step++)
            q[step] = {__ldg(rows[0] + 8 * step), __ldg(rows[1] + 8 * step), __ldg(rows[0] + 8 * step + 4),
                       __ldg(rows[1] + 8 * step + 4)};
    }

    // A wait in `fence`, though it returns at once, keeps ptxas from loading the whole tile first.
    template <typename Fence>
    __device__ void multiply(const KTile<Dim> &k, Scores &scores, Fence fence) const {
#pragma unroll
        for (int n = 0; n < GROUPS; n++) {
            if (n == GROUPS / 2)
                fence();
            scores[n][0] = scores[n][1] = scores[n][2] = scores[n][3] = 0;
#pragma unroll
            for (int step = 0; step < Dim / 32; step += 2) {
                const uint4 b = k.fragments(8 * n, 2 * step);
                mma_s8(scores[n], q[step], b.x, b.y);
                mma_s8(scores[n], q[step + 1], b.z, b.w);
            }
        }
    }

    // Most tiles are not at an edge: they hide no key and are not among the last two.
    template <Build B>
    __device__ Weights weigh(const Scores &scores, const Block &block, const Recorder<B> &record,
                             int first_row, int tile, float dq) {
        const bool edge = tile + MMA_SYNC_DEQUANTIZED_TILES >= block.tiles ||
                          (tile + 1) * TILE_KEYS > block.visible_keys(first_row);
        return edge ? weigh<true>(scores, block, record, first_row, tile, dq)
                    : weigh<false>(scores, block, record, first_row, tile, dq);
    }

    template <bool Edge, Build B>
    __device__ Weights weigh(const Scores &scores, const Block &block, const Recorder<B> &record,
                             int first_row, int tile, float dq) {
        const vea_capture &capture = block.launch.capture;
        const bool dequantize = Edge && tile + MMA_SYNC_DEQUANTIZED_TILES >= block.tiles;
        const float c = dequantize ? block.launch.log2_scale : __fmul_rn(block.launch.log2_scale, dq);
        uint32_t words[2][GROUPS / 2];
        float rescale[2];
#pragma unroll
        for (int s = 0; s < 2; s++) {
            const int row = first_row + 8 * s + lane_row();
            const int visible = Edge ? block.visible_keys(row) - tile * TILE_KEYS : TILE_KEYS;
            const auto hidden = [&](int j) { return Edge && j / 2 * 8 + j % 2 >= visible - lane_column(); };
            const int64_t place = record.place(tile, row);

            float x[2 * GROUPS], top = SCORE_FLOOR;
#pragma unroll
            for (int j = 0; j < 2 * GROUPS; j++) {
                const float score = __int2float_rn(scores[j / 2][2 * s + j % 2]);
                x[j] = hidden(j) ? minus_infinity() : Edge ? __fmul_rn(score, dequantize ? dq : 1) : score;
                top = fmaxf(top, x[j]);
            }
#pragma unroll
            for (int n = 0; n < GROUPS; n++)
                record.two(capture.qk, place, TILE_KEYS, 8 * n + lane_column(), x[2 * n], x[2 * n + 1]);

            const float old_m = m[s], candidate = __fmaf_rn(quad_max(top), c, -P_OFFSET);
            m[s] = visible > 0 ? fmaxf(old_m, candidate) : old_m;
            rescale[s] = ex2(__fsub_rn(old_m, m[s]));
#pragma unroll
            for (int group = 0; group < GROUPS / 2; group++) {
                float e[4];
#pragma unroll
                for (int i = 0; i < 4; i++)
                    e[i] = hidden(4 * group + i) ? 0 : ex2(__fmaf_rn(x[4 * group + i], c, -m[s]));
                const float sum = __fadd_rn(__fadd_rn(__fadd_rn(e[0], e[1]), e[2]), e[3]);
                d[s] = group == 0 ? __fmaf_rn(d[s], rescale[s], sum) : __fadd_rn(d[s], sum);
                words[s][group] = to_e4m3x4(e[0], e[1], e[2], e[3]);
                record.p_word(place, TILE_KEYS, 16 * group + lane_column(), words[s][group]);
            }
            record.one(capture.m, place, 1, lane() % 4, m[s]);
            record.one(capture.rescale, place, 1, lane() % 4, rescale[s]);
            record.one(capture.d, place, 4, lane() % 4, d[s]);
        }
        return {{{words[0][0], words[1][0], words[0][1], words[1][1]},
                 {words[0][2], words[1][2], words[0][3], words[1][3]}},
                {rescale[0], rescale[1]}};
    }

    // Stores lse, and gives the reciprocals of this lane's two denominators.
    template <Build B>
    __device__ float2 finish(const Block &block, const Recorder<B> &record, int first_row) const {
        const Epilogue epilogue{block.launch, block.batch, block.head};
        float reciprocal[2];
#pragma unroll
        for (int s = 0; s < 2; s++) {
            const int row = first_row + 8 * s + lane_row();
            const float total = quad_sum(d[s]);
            reciprocal[s] = rcp(total);
            if (lane() % 4 == 0) {
                record.reciprocal(row, reciprocal[s]);
                epilogue.store_lse(row, total, m[s], epilogue.channels(0).scale.x,
                                   block.visible_keys(row) > 0);
            }
        }
        return {reciprocal[0], reciprocal[1]};
    }
};

__device__ __forceinline__ float owner_q_scale(const Block &block, int owner) {
    const vea_row_scales &scales = block.launch.q_scale;
    return __ldg(scales.data + block.flat_head() * scales.count +
                 min(block.index * OWNERS + owner, scales.count - 1));
}

} // namespace vea::mma_sync
