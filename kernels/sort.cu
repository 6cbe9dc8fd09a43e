// Fills a vea_tile_map: packs the mask tensors into bits, sorts the tiles, and bounds the logits.
#include "common/mask.cuh"
#include "sort_job.h"

namespace vea::sort {

constexpr int WARPS = VEA_SORT_THREADS / 32;

// Of one tile of one row: lane j holds bit j of each word.
template <typename Test> __device__ __forceinline__ void store_bits(uint32_t *words, Test test) {
    const uint4 bits = {__ballot_sync(ALL_LANES, test(0)), __ballot_sync(ALL_LANES, test(1)),
                        __ballot_sync(ALL_LANES, test(2)), __ballot_sync(ALL_LANES, test(3))};
    if (threadIdx.x % 32 == 0)
        *reinterpret_cast<uint4 *>(words) = bits;
}

__device__ void pack(const vea_launch &launch, const vea_pack_job &job) {
    const vea_mask &mask = launch.mask;
    const vea_tile_map &map = launch.tile_map;
    // Neighbouring warps take neighbouring tiles, whose elements are adjacent.
    const int64_t warp = int64_t{blockIdx.x} * WARPS + threadIdx.x / 32;
    const int64_t row_runs = (job.shape[3] + VEA_PACK_ROWS - 1) / VEA_PACK_ROWS,
                  row_run = warp / job.shape[2];
    const int tile = warp - row_run * job.shape[2], flat_head = row_run / row_runs;
    const int first_row = (row_run - flat_head * row_runs) * VEA_PACK_ROWS;
    const int batch = flat_head / job.shape[1], head = flat_head % job.shape[1];
    if (batch >= job.shape[0])
        return;
    const auto key_of = [&](int l) {
        return min(tile * VEA_MAP_KEYS + key_of_bit(threadIdx.x % 32, l), mask.kv_len - 1);
    };
    const auto row_of = [&](int r) { return min(first_row + r, job.shape[3] - 1); };
    const auto words_of = [&](const vea_bits &bits, int r) {
        return bits.data + offset_in(bits.stride, batch, head, tile, row_of(r));
    };

    if (job.source != VEA_PACK_BIAS) {
        const bool by_blocks = job.source == VEA_PACK_BLOCK_MASK;
        const vea_flags &source = by_blocks ? mask.block_mask : mask.dense;
        uint8_t flags[VEA_PACK_ROWS][4];
#pragma unroll
        for (int l = 0; l < 4; l++) {
            const int column = by_blocks ? key_of(l) / mask.block_keys : key_of(l);
#pragma unroll
            for (int r = 0; r < VEA_PACK_ROWS; r++)
                flags[r][l] = __ldg(source.data + offset_in(source.stride, batch, head, row_of(r), column));
        }
#pragma unroll
        for (int r = 0; r < VEA_PACK_ROWS; r++)
            store_bits(words_of(by_blocks ? map.block_mask : map.mask, r),
                       [&](int l) { return flags[r][l] != 0; });
        return;
    }

    float biases[VEA_PACK_ROWS][4];
#pragma unroll
    for (int i = 0; i < 4 * VEA_PACK_ROWS; i++)
        biases[i / 4][i % 4] =
            read_float(mask.bias, offset_in(mask.bias.stride, batch, head, row_of(i / 4), key_of(i % 4)));
    uint32_t faint = 0;
#pragma unroll
    for (int r = 0; r < VEA_PACK_ROWS; r++) {
        const float(&x)[4] = biases[r];
        uint32_t *words = words_of(map.bias, r);
        store_bits(words + VEA_FINITE_PLANE * map.bias_plane,
                   [&](int l) { return x[l] != minus_infinity(); });
        store_bits(words + VEA_NOT_FAINT_PLANE * map.bias_plane,
                   [&](int l) { return !(x[l] <= VEA_FAINT_BIAS); });
        store_bits(words + VEA_FIRM_PLANE * map.bias_plane, [&](int l) { return x[l] >= VEA_FIRM_BIAS; });
        store_bits(words + VEA_NONZERO_PLANE * map.bias_plane, [&](int l) { return x[l] != 0; });
#pragma unroll
        for (int l = 0; l < 4; l++)
            if (x[l] <= VEA_FAINT_BIAS && x[l] != minus_infinity())
                faint = max(faint, ~__float_as_uint(-x[l]));
    }
    faint = __reduce_max_sync(ALL_LANES, faint);
    uint32_t *top = &map.reaches[batch * launch.heads + head].faint;
    if (threadIdx.x % 32 == 0 && faint && faint > __ldcg(top))
        atomicMax(top, faint);
}

// What a lane's two rows come to in one tile.
struct Tally {
    bool any_visible = false, hides = false, biased = false;

    __device__ void add(const Words<4> &seen, const Words<4> &nonzero) {
        any_visible |= seen.any();
        hides |= !seen.all();
        biased |= (seen & nonzero).any();
    }

    __device__ int kind() const {
        const uint32_t flags = __reduce_or_sync(ALL_LANES, any_visible | hides << 1 | biased << 2);
        return flags & 4      ? VEA_BIASED_TILE
               : !(flags & 1) ? VEA_SKIPPED_TILE
               : flags & 2    ? VEA_PARTIAL_TILE
                              : VEA_FULL_TILE;
    }
};

// Each lane marks four adjacent keys.
__device__ __forceinline__ void mark_live(uint8_t *live, Words<4> columns) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int l = 0; l < 4; l++)
        columns.words[l] = __reduce_or_sync(ALL_LANES, columns.words[l]) >> lane / 2 * 2;
    const uint32_t first = lane % 2 ? columns.words[2] : columns.words[0];
    const uint32_t second = lane % 2 ? columns.words[3] : columns.words[1];
    const uint32_t flags = (first & 1) | (first & 2) << 7 | (second & 1) << 16 | (second & 2) << 23;
    if (uint32_t *word = reinterpret_cast<uint32_t *>(live) + lane; flags & ~__ldcg(word))
        atomicOr(word, flags);
}

// A thread block takes a block of rows, a warp one tile at a time, and a lane two of its rows.
__device__ void sort_block(const vea_launch &launch) {
    __shared__ uint32_t seeing_rows[2], firm_rows[2];
    const vea_tile_map &map = launch.tile_map;
    const int flat_head = blockIdx.x / map.blocks, batch = flat_head / map.heads,
              head = flat_head % map.heads;
    const int first_row = blockIdx.x % map.blocks * VEA_MAP_ROWS, lane = threadIdx.x % 32;
    const vea_sequence sequence = vea_sequence_at(&launch.mask, batch);
    const int last_row = min(first_row + VEA_MAP_ROWS, sequence.rows) - 1;
    const vea_span reach = vea_tiles_of(vea_band(&launch.mask, &sequence, first_row, last_row), VEA_MAP_KEYS);
    uint8_t *live = const_cast<uint8_t *>(live_keys(launch, batch, vea_kv_head(&launch, head)));
    if (threadIdx.x < 2)
        seeing_rows[threadIdx.x] = firm_rows[threadIdx.x] = 0;
    __syncthreads();

    bool any_visible[2] = {}, firm[2] = {};
    const auto sort_tile = [&](int tile) {
        Tally strict, lenient;
        Words<4> columns = {};
#pragma unroll
        for (int s = 0; s < 2; s++) {
            const int row = first_row + 32 * s + lane;
            if (row >= sequence.rows)
                continue;
            const auto plane = [&](int which, uint32_t without) {
                return map.bias.data ? Words<4>::at(map.bias, which * map.bias_plane, batch, head, tile, row)
                                     : Words<4>{without, without, without, without};
            };
            const Words<4> seen = seen_keys<4>(launch, vea_band(&launch.mask, &sequence, row, row), batch,
                                               head, row, tile, 0, VEA_FINITE_PLANE);
            const Words<4> nonzero = plane(VEA_NONZERO_PLANE, 0);
            strict.add(seen, nonzero);
            lenient.add(seen & plane(VEA_NOT_FAINT_PLANE, ~0u), nonzero);
            any_visible[s] |= seen.any();
            firm[s] |= (seen & plane(VEA_FIRM_PLANE, ~0u)).any();
#pragma unroll
            for (int l = 0; l < 4; l++)
                columns.words[l] |= seen.words[l];
        }
        const int kind = strict.kind(), kinds = kind == VEA_SKIPPED_TILE ? 0 : kind | lenient.kind() << 2;
        if (lane == 0)
            map.kinds[int64_t{blockIdx.x} * map.tiles + tile] = kinds;
        if (kinds)
            mark_live(live + tile * VEA_MAP_KEYS, columns);
    };

    // Each lane first settles one tile, if the band and a single flag of the block mask can.
    const vea_mask &mask = launch.mask;
    const bool has_one_flag =
        mask.block_mask.data && !map.block_mask.data && mask.block_rows % VEA_MAP_ROWS == 0;
    const bool flag_says_all = has_one_flag && !mask.dense.data && !mask.bias.data;
    const vea_span of_all_rows{vea_band(&mask, &sequence, last_row, last_row).from,
                               vea_band(&mask, &sequence, first_row, first_row).to};
    for (int first = threadIdx.x / 32; first < map.tiles; first += 32 * WARPS) {
        const int tile = first + lane * WARPS, key = tile * VEA_MAP_KEYS;
        const bool may_count = tile >= reach.from && tile < reach.to &&
                               (!has_one_flag || block_mask_keeps(mask, batch, head, first_row, key));
        const bool is_full = may_count && flag_says_all && last_row >= first_row && key >= of_all_rows.from &&
                             key + VEA_MAP_KEYS <= of_all_rows.to;
        if (tile < map.tiles && (is_full || !may_count))
            map.kinds[int64_t{blockIdx.x} * map.tiles + tile] =
                is_full ? VEA_FULL_TILE * 5 : VEA_SKIPPED_TILE;
        for (uint32_t left = __ballot_sync(ALL_LANES, is_full); left; left &= left - 1) {
            reinterpret_cast<uint32_t *>(live + (first + (__ffs(left) - 1) * WARPS) * VEA_MAP_KEYS)[lane] =
                0x01010101;
            any_visible[0] = firm[0] = first_row + lane <= last_row;
            any_visible[1] = firm[1] = first_row + 32 + lane <= last_row;
        }
        for (uint32_t left = __ballot_sync(ALL_LANES, may_count && !is_full); left; left &= left - 1)
            sort_tile(first + (__ffs(left) - 1) * WARPS);
    }

#pragma unroll
    for (int s = 0; s < 2; s++) {
        const uint32_t seeing = __ballot_sync(ALL_LANES, any_visible[s]),
                       firmly = __ballot_sync(ALL_LANES, firm[s]);
        if (lane == 0) {
            atomicOr(&seeing_rows[s], seeing);
            atomicOr(&firm_rows[s], firmly);
        }
    }
    __syncthreads();
    if (threadIdx.x == 0)
        map.of_blocks[blockIdx.x] = {uint64_t{seeing_rows[1]} << 32 | seeing_rows[0],
                                     seeing_rows[0] == firm_rows[0] && seeing_rows[1] == firm_rows[1]};
}

// The largest magnitude of 16-bit values, which are aligned as a tensor map needs them. It passes over a NaN.
__device__ float largest_in_row(const vea_floats &source, int64_t offset, int channels) {
    float largest = 0;
    int channel = 0;
#pragma unroll 4
    for (; channel + 8 <= channels; channel += 8) {
        const uint4 run =
            *reinterpret_cast<const uint4 *>(static_cast<const uint16_t *>(source.data) + offset + channel);
        const uint32_t words[] = {run.x, run.y, run.z, run.w};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float2 pair = source.type == VEA_FLOATS_F16 ? from_f16x2(words[i]) : from_bf16x2(words[i]);
            largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
        }
    }
    for (; channel < channels; channel++)
        largest = fmaxf(largest, fabsf(read_float(source, offset + channel)));
    return largest;
}

// A thread takes a row of Q or K.
__device__ void measure_reach(const vea_launch &launch) {
    const auto pieces = [](int rows) { return (rows + VEA_REACH_ROWS - 1) / VEA_REACH_ROWS; };
    const uint32_t q_blocks = launch.heads * pieces(launch.q_len),
                   blocks = q_blocks + launch.kv_heads * pieces(launch.kv_len);
    const int batch = blockIdx.x / blocks;
    const bool is_q = blockIdx.x % blocks < q_blocks;
    const int within = blockIdx.x % blocks - (is_q ? 0 : q_blocks),
              per_head = pieces(is_q ? launch.q_len : launch.kv_len);
    const int head = within / per_head, row = within % per_head * VEA_REACH_ROWS + threadIdx.x;
    const vea_sequence sequence = vea_sequence_at(&launch.mask, batch);
    const vea_row_scales &scales = is_q ? launch.q_scale : launch.k_scale;
    const vea_floats &source = is_q ? launch.wide_q : launch.wide_k;
    float reach = 0;
    if (is_q ? row < sequence.rows : row < sequence.keys && live_keys(launch, batch, head)[row]) {
        const int64_t flat_head = int64_t{batch} * (is_q ? launch.heads : launch.kv_heads) + head;
        const float largest =
            vea_has_wide_qk(&launch)
                ? largest_in_row(source, row_offset(source, batch, head, row), launch.head_dim)
                : 128;
        reach = fmaxf(0, __fmul_rn(largest, scales.data ? vea_row_scale(&scales, flat_head, row) : 1));
    }
    const uint32_t bits = __float_as_uint(largest_in_warp(reach));
    vea_head_reach &own =
        launch.tile_map
            .reaches[batch * launch.heads + (is_q ? head : head * (launch.heads / launch.kv_heads))];
    if (threadIdx.x % 32 == 0)
        atomicMax(&(is_q ? own.q : own.k)[vea_has_wide_qk(&launch)], bits);
}

} // namespace vea::sort

#define KERNEL extern "C" __global__ __launch_bounds__(VEA_SORT_THREADS) void

KERNEL vea_pack_bits(const __grid_constant__ vea_launch launch, const __grid_constant__ vea_pack_job job) {
    vea::sort::pack(launch, job);
}

KERNEL vea_sort_tiles(const __grid_constant__ vea_launch launch) {
    vea::sort::sort_block(launch);
}

KERNEL vea_measure_reach(const __grid_constant__ vea_launch launch) {
    vea::sort::measure_reach(launch);
}
