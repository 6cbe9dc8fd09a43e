// Brings a 16-bit bias to the scores. Each warp has TMA fetch its own rows, a tile ahead, into the pieces of
// shared memory that its output will pass through later. A piece holds half a tile. Where a warp has only
// one, the first half moves on to registers before QK, and the second lands meanwhile.
#pragma once

#include "common/matrices.cuh"
#include "sm90/masking.cuh"

namespace vea::hopper {

// True in one lane, once the whole warp is here.
__device__ __forceinline__ bool is_elected() {
    uint32_t elected;
    asm volatile("{ .reg .pred is; elect.sync _|is, 0xffffffff; selp.u32 %0, 1, 0, is; }"
                 : "=r"(elected)::"memory");
    return elected;
}

// These leave a float in the register of the score, whatever its type. Left to choose, ptxas takes another,
// and spills.
#define VEA_IN_PLACE(score, text, ...) \
    if constexpr (std::is_same_v<T, float>) \
        asm volatile(text : "+f"(score) : __VA_ARGS__); \
    else \
        asm volatile(text : "+r"(score) : __VA_ARGS__)

template <typename T> __device__ __forceinline__ void scale_in_place(T &score, float slope) {
    if constexpr (std::is_same_v<T, int>)
        asm volatile("cvt.rn.f32.s32 %0, %0;" : "+r"(score));
    VEA_IN_PLACE(score, "mul.rn.f32 %0, %0, %1;", "f"(slope));
}

template <typename T> __device__ __forceinline__ void add_in_place(T &logit, float nats) {
    VEA_IN_PLACE(logit, "fma.rn.f32 %0, %1, %2, %0;", "f"(nats), "f"(CODES_PER_NAT));
}

template <typename T> __device__ __forceinline__ void hide_in_place(T &logit, uint32_t is_visible) {
    VEA_IN_PLACE(logit, "{ .reg .pred is; setp.ne.u32 is, %1, 0; selp.b32 %0, %0, 0xff800000, is; }",
                 "r"(is_visible));
}
#undef VEA_IN_PLACE

template <typename S> struct BiasStream {
    static_assert(2 * PIECE == TILE_KEYS);
    static constexpr bool HOLDS_TILE = S::WARP_PIECES == 2;

    using Half = uint4[PIECE / 16]; // two biases in each word, in the order of the scores

    const Block<S> &block;
    const hopper_bias &plan = block.plan.bias;

    __device__ static uint32_t warp() {
        return fresh_thread() / 32 - 4;
    }

    __device__ OutPiece &piece(int half, uint32_t own = warp()) const {
        return block.shared.out[own][HOLDS_TILE ? half : 0];
    }

    __device__ Barrier &landed(uint32_t own = warp()) const {
        return block.shared.bias_landed[own];
    }

    // Fills the warp's pieces with the biases from this key on. The warp is done with what they hold.
    __device__ __forceinline__ void fetch(int key, bool prefetches) const {
        const uint32_t own = uniform(warp());
        Box box{plan.map, key,
                (block.place().first_row + static_cast<int>(own % 4) * WARP_ROWS) & plan.row_mask,
                block.place().head & plan.head_mask, block.job().place.sequence.batch & plan.batch_mask};
        if (is_elected()) {
            expect_bytes(landed(own), S::WARP_PIECES * plan.box_bytes);
            box.fetch(&piece(0, own), landed(own));
            box.column += PIECE;
            if (HOLDS_TILE)
                box.fetch(&piece(1, own), landed(own));
            else if (prefetches)
                box.prefetch();
            landed(own).arrive();
        }
    }

    // The same for a bias that TMA cannot read. It waits for the values, and so runs while the scores take no
    // registers.
    __device__ __forceinline__ void copy(int key, int half) const {
        const vea_floats &bias = block.launch.mask.bias;
        const int lane = fresh_thread() % 32,
                  first_row = min(static_cast<int>(warp() % 4) * WARP_ROWS, block.place().rows - 1);
        const int later_rows = block.place().rows - 1 - first_row;
        const uint16_t *rows = static_cast<const uint16_t *>(bias.data) + bias_offset(block, first_row, 0);
        const auto column = [&](int b) {
            return rows + min(key + half * PIECE + 2 * lane + b, block.launch.kv_len - 1) * bias.stride[3];
        };
        const uint16_t *even = column(0), *odd = column(1);
        uint32_t words[WARP_ROWS];
        int64_t at = 0;
#pragma unroll
        for (int row = 0; row < WARP_ROWS; row++) {
            words[row] = __ldg(even + at) | __ldg(odd + at) << 16;
            at += row < later_rows ? bias.stride[2] : 0;
        }
        OutPiece &target = piece(half);
        __syncwarp();
#pragma unroll
        for (int row = 0; row < WARP_ROWS; row++)
            *reinterpret_cast<uint32_t *>(target.at(row, 4 * lane)) = words[row];
        __syncwarp();
    }

    __device__ __forceinline__ void read(int half, Half &words) const {
        const uint32_t lane = fresh_thread() % 32,
                       row = shared_address(piece(half).at(lane % 16 & plan.row_mask, lane & 16));
#pragma unroll
        for (int n = 0; n < PIECE / 16; n++)
            words[n] = load_matrices(row ^ 32 * n);
    }

    // Each tile takes the barrier through two phases, so no one need count them.
    __device__ void wait(int phase) const {
        if (plan.box_bytes)
            landed().wait(phase);
    }

    // `words` gets the first half, where that must make room.
    __device__ __forceinline__ void before_scores(int tile, bool is_fetched, Half &words) const {
        const int key = tile * TILE_KEYS;
        if (!is_fetched)
            wait_for_stored_boxes();
        if (!plan.box_bytes) {
            prefetch_bias(block, tile + 1);
            copy(key, 0);
            if (!HOLDS_TILE)
                read(0, words);
            copy(key, 1);
            return;
        }
        if (!is_fetched) {
            show_to_async_proxy();
            fetch(key, true);
        }
        if (!HOLDS_TILE) {
            wait(0);
            read(0, words);
            fetch(key + PIECE, false);
        }
    }

    __device__ __forceinline__ void add_half(Scores<Score<S>> &x, int half, Half &words) const {
        const auto add_as = [&](auto widen) {
            if (HOLDS_TILE || half == 1)
                read(half, words);
#pragma unroll
            for (int i = 0; i < LANE_KEYS / 2; i++) {
                const uint4 &four = words[i / 4];
                const float2 nats = widen(i % 4 == 0   ? four.x
                                          : i % 4 == 1 ? four.y
                                          : i % 4 == 2 ? four.z
                                                       : four.w);
                add_in_place(x[half * LANE_KEYS + 2 * i], nats.x);
                add_in_place(x[half * LANE_KEYS + 2 * i + 1], nats.y);
            }
        };
        if (block.launch.mask.bias.type == VEA_FLOATS_BF16)
            add_as([](uint32_t word) { return from_bf16x2(word); });
        else
            add_as([](uint32_t word) { return from_f16x2(word); });
    }

    // Turns the scores into logits.
    __device__ __forceinline__ void after_scores(Scores<Score<S>> &x, const float (&slope)[2],
                                                 Half &words) const {
#pragma unroll
        for (int i = 0; i < 2 * LANE_KEYS; i++)
            scale_in_place(x[i], slope[i / 2 % 2]);
        if (HOLDS_TILE)
            wait(0);
        add_half(x, 0, words);
        if (!HOLDS_TILE)
            wait(1);
        else if (plan.box_bytes && is_elected())
            landed().arrive();
        add_half(x, 1, words);
    }
};

} // namespace vea::hopper
