// Takes planes from their sources to rounded FP64 values. In each kernel blockIdx.y chooses the item.
#include "recipe/reading.cuh"
#include "recipe/stored.h"

namespace vea::recipe {

__device__ __forceinline__ int64_t first_thread() {
    return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

__device__ __forceinline__ int64_t all_threads() {
    return int64_t{gridDim.x} * blockDim.x;
}

__device__ double read_turned_back(const vea_plane &plane, int row, int column) {
    if (column >= plane.rope.dims)
        return read_source(plane, row, column);
    const int pair = vea_rope_pair(&plane.rope, column), of_first = vea_rope_channel(&plane.rope, pair, 0);
    double first = read_source(plane, row, of_first),
           second = read_source(plane, row, vea_rope_channel(&plane.rope, pair, 1));
    vea_turn_pair(&plane.rope, -row, pair, &first, &second);
    return column == of_first ? first : second;
}

__device__ __forceinline__ double read_centred(const vea_plane &plane, int row, int column) {
    const double value = read_turned_back(plane, row, column);
    return plane.means ? value - vea_means_of(&plane, row)[column] : value;
}

// The mean of `value(row)` over the live rows of a range, by one warp. Its lanes read 32 rows at once, and
// each then adds them all, in their order.
template <typename Value> __device__ double average(const vea_plane &plane, int from, int to, Value value) {
    double sum = 0;
    int live = 0;
    for (int first = from; first < to; first += 32) {
        const int row = first + threadIdx.x % 32;
        const bool counts = row < to && vea_row_is_live(&plane, row);
        const double own = counts ? value(row) : 0;
        live += __popc(__ballot_sync(ALL_LANES, counts));
#pragma unroll 8
        for (int lane = 0; lane < 32; lane++)
            sum += __shfl_sync(ALL_LANES, own, lane);
    }
    return live ? sum / live : 0;
}

// One slab of a plane.
struct Slab {
    const vea_plane plane;
    const vea_span rows;
    const int inner_origin; // the row that the inner table starts at

    __device__ Slab(const vea_plane &plane, int index)
        : plane(plane), rows(vea_slab_span(&plane, index)),
          inner_origin(vea_blocks_fit_slabs(&plane) ? rows.from : 0) {}

    __device__ double &at(int row, int column) const {
        return plane.values[vea_held_at(&plane, row - rows.from, column)];
    }

    // Copies a row of a stored plane, by one warp.
    __device__ void fetch(int row) const {
        for (int column = threadIdx.x % 32; column < plane.columns; column += 32) {
            at(row, column) = vea_row_in(&plane, plane.stored, row)[column];
            if (plane.unrounded)
                plane.unrounded_values[vea_held_at(&plane, row - rows.from, column)] =
                    vea_row_in(&plane, plane.unrounded, row)[column];
        }
    }

    // vea_butterflies_f64, by one warp.
    __device__ void transform(int row) const {
        for (int apart = 1; apart < plane.columns; apart *= 2) {
            for (int pair = threadIdx.x % 32; pair < plane.columns / (2 * apart) * apart; pair += 32) {
                const int column = pair / apart * 2 * apart + pair % apart;
                double &first = at(row, column), &second = at(row, column + apart);
                const double low = first, high = second;
                first = low + high;
                second = low - high;
            }
            __syncwarp();
        }
    }

    // Raises a table to the magnitudes of a row, by one warp. Lanes that share a block combine theirs first.
    __device__ void measure(const vea_blocks &blocks, double *table, int origin, int row) const {
        const int width = vea_block_width(&blocks, plane.columns);
        const int lanes = width == plane.columns ? 32 : min(width & -width, 32);
        for (int first = 0; first < plane.columns; first += 32) {
            const int column = first + threadIdx.x % 32;
            const bool inside = column < plane.columns;
            const double largest = largest_among(lanes, inside ? vea_magnitude(at(row, column)) : 0);
            if (inside && column % lanes == 0)
                raise_to(table + vea_block_of(&blocks, plane.columns, row - origin, column), largest);
        }
    }

    __device__ double scale_at(int row, int column) const {
        const vea_rounder &rounder = plane.rounder;
        if (!plane.inner)
            return 1;
        const double largest =
            plane.inner[vea_block_of(&rounder.inner, plane.columns, row - inner_origin, column)];
        const double outer =
            plane.outer ? vea_outer_scale(
                              &rounder, plane.outer[vea_block_of(&rounder.outer, plane.columns, row, column)])
                        : 1;
        return vea_block_scale(&rounder, rounder.scale, largest, outer);
    }
};

__device__ void clear(double *values, int64_t count) {
    for (int64_t index = first_thread(); index < count; index += all_threads())
        values[index] = 0;
}

} // namespace vea::recipe

using namespace vea::recipe;

// The host gives every kernel a number, which not all of them need.
#define PLANE_KERNEL extern "C" __global__ __launch_bounds__(VEA_RECIPE_PLANE_THREADS) void

// In these two a warp takes a column.
PLANE_KERNEL vea_recipe_means(const vea_plane *planes, int) {
    const vea_plane plane = planes[blockIdx.y];
    const int64_t count = plane.means ? int64_t{vea_mean_count(&plane)} * plane.columns : 0;
    for (int64_t index = first_thread() / 32; index < count; index += all_threads() / 32) {
        const int from = static_cast<int>(index / plane.columns) * plane.mean_rows;
        const int column = static_cast<int>(index % plane.columns);
        const double mean = average(plane, from, from + min(plane.mean_rows, plane.rows - from),
                                    [&](int row) { return read_turned_back(plane, row, column); });
        if (threadIdx.x % 32 == 0)
            plane.means[index] = mean;
    }
}

PLANE_KERNEL vea_recipe_squares(const vea_plane *planes, int) {
    const vea_plane plane = planes[blockIdx.y];
    for (int column = first_thread() / 32; plane.squares && column < plane.columns;
         column += all_threads() / 32) {
        const double mean = average(plane, 0, plane.rows, [&](int row) {
            const double value = read_centred(plane, row, column);
            return value * value;
        });
        if (threadIdx.x % 32 == 0)
            plane.squares[column] = mean;
    }
}

// The items are KV heads.
PLANE_KERNEL vea_recipe_balance(const vea_plane *planes, int group) {
    planes += int64_t{blockIdx.y} * (VEA_FIRST_Q_PLANE + group);
    for (int64_t column = first_thread(); column < planes->columns; column += all_threads())
        vea_balance_channel(planes, group, static_cast<int>(column));
}

// The steps of stored.h. A thread takes a row, or a warp a block.
PLANE_KERNEL vea_recipe_store(const vea_plane *planes, int) {
    const vea_plane &plane = planes[blockIdx.y];
    for (int64_t index = first_thread(); plane.stored && index < plane.rows; index += all_threads()) {
        const int row = static_cast<int>(index);
        if (!vea_row_is_live(&plane, row))
            continue;
        double *values = vea_row_in(&plane, plane.stored, row);
        for (int column = 0; column < plane.columns; column++)
            values[column] = read_centred(plane, row, column);
        vea_mix_row(&plane, values);
        vea_store_row(&plane, row);
    }
}

PLANE_KERNEL vea_recipe_measure_outer(const vea_plane *planes, int) {
    const vea_plane plane = planes[blockIdx.y];
    for (int64_t block = first_thread() / 32; block < vea_outer_blocks_to_measure(&plane);
         block += all_threads() / 32)
        vea_measure_outer_block(&plane, block, threadIdx.x % 32, 32);
}

PLANE_KERNEL vea_recipe_round_blocks(const vea_plane *planes, int) {
    const vea_plane plane = planes[blockIdx.y];
    for (int64_t block = first_thread() / 32; block < vea_blocks_to_round(&plane);
         block += all_threads() / 32)
        vea_round_stored_block(&plane, block, threadIdx.x % 32, 32);
}

PLANE_KERNEL vea_recipe_restore(const vea_plane *planes, int) {
    const vea_plane &plane = planes[blockIdx.y];
    for (int64_t row = first_thread(); plane.restores && row < plane.rows; row += all_threads()) {
        if (vea_row_is_live(&plane, static_cast<int>(row)))
            vea_restore_row(&plane, static_cast<int>(row));
    }
}

// Takes away what the last slab left.
PLANE_KERNEL vea_recipe_clear(const vea_plane *planes, int index) {
    const Slab slab(planes[blockIdx.y], index);
    const vea_plane &plane = slab.plane;
    if (slab.rows.from == slab.rows.to)
        return;
    clear(plane.values, vea_held_size(&plane));
    if (plane.unrounded_values)
        clear(plane.unrounded_values, vea_held_size(&plane));
    if (plane.inner && vea_blocks_fit_slabs(&plane))
        clear(plane.inner, vea_table_size(&plane, &plane.rounder.inner, vea_most_slab_rows(&plane)));
}

// Reads, centres, balances, rotates and measures. A warp takes a row.
PLANE_KERNEL vea_recipe_hold(const vea_plane *planes, int index) {
    const Slab slab(planes[blockIdx.y], index);
    const vea_plane &plane = slab.plane;
    for (int row = slab.rows.from + first_thread() / 32; row < slab.rows.to; row += all_threads() / 32) {
        if (!vea_row_is_live(&plane, row))
            continue;
        if (plane.stored) {
            slab.fetch(row);
            continue;
        }
        for (int column = threadIdx.x % 32; column < plane.columns; column += 32) {
            double value = read_centred(plane, row, column);
            value = plane.factors ? value * plane.factors[column] : value;
            slab.at(row, column) = plane.rotates ? value * vea_rotation_factor(plane.columns, column) : value;
        }
        __syncwarp();
        if (plane.rotates)
            slab.transform(row);
        if (plane.inner)
            slab.measure(plane.rounder.inner, plane.inner, slab.inner_origin, row);
        if (plane.outer)
            slab.measure(plane.rounder.outer, plane.outer, 0, row);
    }
}

PLANE_KERNEL vea_recipe_round(const vea_plane *planes, int index) {
    const Slab slab(planes[blockIdx.y], index);
    const vea_plane &plane = slab.plane;
    double *target = static_cast<double *>(plane.target.data);
    if (!plane.rounder.is_on)
        return;
    for (int row = slab.rows.from + first_thread() / 32; row < slab.rows.to; row += all_threads() / 32) {
        for (int column = threadIdx.x % 32; column < plane.columns; column += 32) {
            double &value = slab.at(row, column);
            if (!plane.stored)
                value = vea_round(&plane.rounder, plane.rounder.mode, value, slab.scale_at(row, column),
                                  vea_place_of(&plane, row, column));
            if (target)
                target[row * plane.target.row_stride + column] = value;
        }
    }
}

PLANE_KERNEL vea_recipe_key_offsets(const vea_recipe_head *heads, int slab) {
    const vea_recipe_head &head = heads[blockIdx.y];
    const vea_plane k = head.k;
    const vea_span keys = vea_slab_span(&k, slab);
    const int pitch = vea_most_slab_rows(&k);
    const int64_t count = head.key_offsets ? int64_t{vea_mean_count(&head.q)} * pitch : 0;
    for (int64_t index = first_thread(); index < count; index += all_threads()) {
        const double *means = head.q.means + index / pitch * k.columns;
        const int key = keys.from + static_cast<int>(index % pitch);
        const int channels = key < keys.to && vea_row_is_live(&k, key) ? k.columns : 0;
        double sum = 0;
        for (int channel = 0; channel < channels; channel++)
            sum = fma(means[channel], read_centred(k, key, channel), sum);
        head.key_offsets[index] = sum;
    }
}
