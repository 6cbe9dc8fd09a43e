// What a consumer stores when its block is done: its rows of `out` and `lse`, or its part of their totals.
#pragma once

#include "common/epilogue.cuh"
#include "common/matrices.cuh"
#include "sm90/normalize.cuh"
#include "sm90/softmax.cuh"

namespace vea::hopper {

template <typename S> struct BlockEpilogue {
    static constexpr int GROUPS = S::V_DIM / 8; // of channels, of which a lane holds two each

    using Pieces = OutPiece[S::WARP_PIECES];

    const vea_launch &launch;
    const hopper_plan &plan;
    const typename S::Memory::Job &job;
    const BlockPlace &block;
    const float (&ro)[S::V_DIM / 2];
    const float v_unit;
    const uint32_t thread = fresh_thread();

    __device__ int lane() const {
        return thread % 32;
    }

    __device__ RowPlace row(int row_in_warp) const {
        return RowPlace::of<S>(plan, thread / 32 % 4 * WARP_ROWS + row_in_warp);
    }

    __device__ float2 of_channels(const float *values, int group) const {
        return *reinterpret_cast<const float2 *>(&values[8 * group + 2 * (lane() % 4)]);
    }

    // Few calls have them, so they take no shared memory. Volatile, or they would wait in registers.
    __device__ float2 means(int group) const {
        if (!launch.v_mean)
            return {Epilogue::NO_MEAN, Epilogue::NO_MEAN};
        const int64_t kv_head = job.place.sequence.index * launch.kv_heads + job.place.kv_head;
        const volatile float *of_head = launch.v_mean + kv_head * launch.v_dim;
        const int channel = 8 * group + 2 * (fresh_thread() % 4), last = launch.v_dim - 1;
        return {of_head[min(channel, last)], of_head[min(channel + 1, last)]};
    }

    __device__ float2 values(const RowNormalizer &normalizer, int s, int group) const {
        const float2 scale = of_channels(job.v_scale, group), mean = means(group);
        return normalizer.has_visible_key
                   ? float2{normalizer.value(ro[4 * group + 2 * s], scale.x, mean.x),
                            normalizer.value(ro[4 * group + 2 * s + 1], scale.y, mean.y)}
                   : float2{0, 0};
    }

    __device__ void store_part(float d, float m, const RowEvidence &evidence) const {
#pragma unroll
        for (int s = 0; s < 2; s++) {
            const RowPlace own = row(8 * s + lane() / 4);
            if (own.row >= block.rows)
                continue;
            float2 *pairs =
                reinterpret_cast<float2 *>(part_of(launch, job.place.part, own.flat_row(launch, block)));
#pragma unroll
            for (int group = 0; group < GROUPS; group++)
                pairs[4 * group + lane() % 4] = {__fmul_rn(ro[4 * group + 2 * s], v_unit),
                                                 __fmul_rn(ro[4 * group + 2 * s + 1], v_unit)};
            if (lane() % 4 == s) {
                pairs[4 * GROUPS] = {d, m};
                reinterpret_cast<RowEvidence &>(pairs[4 * GROUPS + 2]) = evidence;
            }
        }
    }

    __device__ void store_floats(const RowNormalizer (&normalizer)[2]) const {
#pragma unroll
        for (int s = 0; s < 2; s++) {
            const RowPlace own = row(8 * s + lane() / 4);
            const int room = own.row < block.written_rows ? launch.v_dim - 2 * (lane() % 4) : 0;
            float *target = reinterpret_cast<float *>(launch.out) + own.out(launch, block) + 2 * (lane() % 4);
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                const float2 pair = values(normalizer[s], s, group);
                if (8 * group < room)
                    target[8 * group] = pair.x;
                if (8 * group + 1 < room)
                    target[8 * group + 1] = pair.y;
            }
        }
    }

    // 16-bit output passes through shared memory, which gathers each row's channels into whole cache lines.
    // `word(s, group)` gives two channels of a row.
    template <typename Word> __device__ void turn(OutPiece &piece, int first_channel, Word word) const {
#pragma unroll
        for (int n = 0; n < PIECE / 8; n += 2) {
            const int group = first_channel / 8 + n;
            store_matrices(piece.at(lane() % 16, 16 * (n + lane() / 16)),
                           {word(0, group), word(1, group), word(0, group + 1), word(1, group + 1)});
        }
    }

    // By TMA, which works while the next job starts.
    template <bool F16> __device__ void store_plainly(const float (&reciprocal)[2], Pieces &pieces) const {
        const auto word = [&](int s, int group) {
            const float2 scale = of_channels(job.v_scale, group);
            const float a = __fmul_rn(__fmul_rn(ro[4 * group + 2 * s], reciprocal[s]), scale.x);
            const float b = __fmul_rn(__fmul_rn(ro[4 * group + 2 * s + 1], reciprocal[s]), scale.y);
            return F16 ? to_f16x2(a, b) : to_bf16x2(a, b);
        };
        const vea_sequence &sequence = job.place.sequence;
        const int first_row = uniform(sequence.first_row + block.first_row + thread / 32 % 4 * WARP_ROWS);
#pragma unroll
        for (int first = 0; first < S::V_DIM; first += S::OUT_PIECES * PIECE) {
            wait_for_stored_boxes();
#pragma unroll
            for (int piece = 0; piece < S::OUT_PIECES; piece++)
                turn(pieces[piece], first + piece * PIECE, word);
            show_to_async_proxy();
            __syncwarp();
#pragma unroll
            for (int piece = 0; piece < S::OUT_PIECES && lane() == 0; piece++)
                Box{plan.out, first + piece * PIECE, first_row, block.head, sequence.batch}.store(
                    &pieces[piece]);
        }
    }

    __device__ void store_halves(const RowNormalizer (&normalizer)[2], OutPiece &piece) const {
        const int chunk = lane() % 8;
#pragma unroll
        for (int first_channel = 0; first_channel < S::V_DIM; first_channel += PIECE) {
            wait_for_stored_boxes();
            turn(piece, first_channel, [&](int s, int group) {
                const float2 pair = values(normalizer[s], s, group);
                return launch.out_type == VEA_FLOATS_F16 ? to_f16x2(pair.x, pair.y)
                                                         : to_bf16x2(pair.x, pair.y);
            });
            __syncwarp();
#pragma unroll 1
            for (int r = lane() / 8; r < WARP_ROWS; r += 4) {
                const RowPlace own = row(r);
                const int first = first_channel + 8 * chunk,
                          room = own.row < block.written_rows ? launch.v_dim - first : 0;
                const uint16_t *run = reinterpret_cast<const uint16_t *>(piece.at(r, 16 * chunk));
                uint16_t *target = launch.out + own.out(launch, block) + first;
                if (room > 0 && Epilogue{launch, 0, 0}.aligned(8)) {
                    *reinterpret_cast<uint4 *>(target) = *reinterpret_cast<const uint4 *>(run);
                    continue;
                }
#pragma unroll 1
                for (int channel = 0; channel < min(room, 8); channel++)
                    target[channel] = run[channel];
            }
        }
    }

    __device__ RowNormalizer normalizer_of(int s, float d, float m) const {
        const RowPlace own = row(8 * s + lane() / 4);
        const vea_sequence &sequence = job.place.sequence;
        const bool stores = lane() % 4 < 2;
        if (own.row >= block.rows) { // a row that is not written may as well count as one that sees a key
            const bool is_written = own.row < block.written_rows;
            return is_written ? RowNormalizer::padded(launch, own.flat_row(launch, block), stores)
                              : RowNormalizer{0, 1, true};
        }
        const vea_span band = own.band(block, sequence.keys);
        const int head = block.head + own.head, at = block.first_row + own.row;
        const bool has_key =
            launch.tile_map.kinds ? has_visible_key(launch, sequence, head, at) : band.from < band.to;
        const RowNormalizer normalizer = RowNormalizer::of(launch, head, own.flat_row(launch, block), has_key,
                                                           d, m, job.v_scale[0], stores);
        if (stores)
            Recorder<S::BUILD>{launch, sequence.batch, head, 0}.reciprocal(sequence.first_row + at,
                                                                           normalizer.reciprocal);
        return normalizer;
    }

    __device__ void store_divided(float scaled, Pieces &pieces) const {
        const float reciprocal[] = {Rows::of_row(scaled, 0), Rows::of_row(scaled, 1)};
        if (launch.out_type == VEA_FLOATS_F16)
            store_plainly<true>(reciprocal, pieces);
        else
            store_plainly<false>(reciprocal, pieces);
    }

    __device__ void store_normalized(float d, float m, Pieces &pieces) const {
        const RowNormalizer mine =
            block.only_divides ? RowNormalizer{rcp(d), 1, true} : normalizer_of(lane() % 2, d, m);
        const uint32_t seeing = __ballot_sync(ALL_LANES, mine.has_visible_key);
        const float scaled = __fmul_rn(mine.reciprocal, v_unit);
        if (uniform(block.has_plain_output) && seeing == ALL_LANES)
            return store_divided(scaled, pieces);
        const RowNormalizer normalizer[] = {
            {Rows::of_row(scaled, 0), Rows::of_row(mine.keys_share, 0), (seeing >> (lane() & ~1) & 1) != 0},
            {Rows::of_row(scaled, 1), Rows::of_row(mine.keys_share, 1), (seeing >> (lane() | 1) & 1) != 0}};
        if (launch.out_type == VEA_FLOATS_F32)
            store_floats(normalizer);
        else
            store_halves(normalizer, pieces[0]);
    }

    // The arguments are of the row that the lane keeps.
    __device__ void store(float d, float m, const RowEvidence &evidence, Pieces &pieces) const {
        if constexpr (S::PLAIN_BLOCKS)
            store_divided(__fmul_rn(rcp(d), v_unit), pieces);
        else if (launch.splits > 1)
            store_part(d, m, evidence);
        else
            store_normalized(d, m, pieces);
    }
};

} // namespace vea::hopper
