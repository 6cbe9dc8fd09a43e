/* vea_subtile_multiply on vectors. */
#ifndef VEA_EXACT_MULTIPLY_H
#define VEA_EXACT_MULTIPLY_H

#include "exact/blocks.h"

/* Two vectors of rows by this many lines of the result stay in registers, and keep both FMA units busy. The
 * smaller group ends a count that is a power of two. */
enum { LINES_AT_ONCE = DOUBLE_LANES == 4 ? 6 : 8, FEWER_LINES = 4 };

VECTOR_INLINE void multiply_lines(const vea_subtile_product *product, int64_t first, int32_t lines,
                                  int32_t row) {
    const doubles zero = {0};
    doubles sums[LINES_AT_ONCE][2];
    UNROLLED
    for (int32_t line = 0; line < lines; line++) {
        UNROLLED
        for (int32_t half = 0; half < 2; half++) {
            const int32_t at = row + half * DOUBLE_LANES;
            sums[line][half] = product->rescale ? load_doubles(&product->result[first + line][at]) *
                                                      load_doubles(&product->rescale[at])
                                                : zero;
        }
    }
    const double *matrix = product->matrix + first * product->count_stride;
    for (int64_t i = 0; i < product->depth; i++, matrix += product->depth_stride) {
        const doubles low = load_doubles(&product->subtile[i][row]);
        const doubles high = load_doubles(&product->subtile[i][row + DOUBLE_LANES]);
        UNROLLED
        for (int32_t line = 0; line < lines; line++) {
            const doubles factor = all_doubles(matrix[line * product->count_stride]);
            sums[line][0] = fma_doubles(low, factor, sums[line][0]);
            sums[line][1] = fma_doubles(high, factor, sums[line][1]);
        }
    }
    UNROLLED
    for (int32_t line = 0; line < lines; line++) {
        store_doubles(&product->result[first + line][row], sums[line][0]);
        store_doubles(&product->result[first + line][row + DOUBLE_LANES], sums[line][1]);
    }
}

VECTOR_TARGET void VECTOR_NAME(vea_subtile_multiply)(const vea_subtile_product *product) {
    const vea_subtile_product local = *product; /* which no store can change, so it stays in registers */
    for (int64_t line = 0; line < local.count;) {
        const int64_t left = local.count - line;
        const bool whole_group = left >= LINES_AT_ONCE + FEWER_LINES || left == LINES_AT_ONCE;
        const int32_t lines = whole_group ? LINES_AT_ONCE : left >= FEWER_LINES ? FEWER_LINES : 1;
        for (int32_t row = 0; row < VEA_SUBTILE_ROWS; row += 2 * DOUBLE_LANES) {
            if (whole_group)
                multiply_lines(&local, line, LINES_AT_ONCE, row);
            else if (lines == FEWER_LINES)
                multiply_lines(&local, line, FEWER_LINES, row);
            else
                multiply_lines(&local, line, 1, row);
        }
        line += lines;
    }
}

#endif
