/* The pieces of FP64 attention. They work on subtiles: 16 query rows, stored side by side, so that a subtile
 * of Q is [channel][16], one of scores [key][16], and one of the output [channel][16]. */
#ifndef VEA_EXACT_BLOCKS_H
#define VEA_EXACT_BLOCKS_H

#include <math.h>
#include <string.h>

#include "cpu/paths.h"
#include "cpu/tasks.h"
#include "exponential.h"
#include "mask/mask.h"

enum { VEA_SUBTILE_ROWS = 16 };

typedef double vea_subtile_line[VEA_SUBTILE_ROWS];

#define VEA_EACH_LANE _Pragma("omp simd") for (int32_t lane = 0; lane < VEA_SUBTILE_ROWS; lane++)

/* The doubles from one key to the next in a tile of K or V: an odd number of cache lines, so that a column
 * does not crowd into a few cache sets. */
static inline int64_t vea_tile_stride(int32_t head_dim) {
    return (vea_pieces(head_dim, 8) | 1) * 8;
}

/* result[n][row] = result[n][row] * rescale[row] + the sum over i of subtile[i][row] * matrix(n, i).
 * The terms are added in order, each by a fused multiply-add, so every path gives the same bits. */
typedef struct vea_subtile_product {
    vea_subtile_line *result;  /* `count` lines */
    const double *rescale;     /* NULL starts from zero */
    vea_subtile_line *subtile; /* `depth` lines */
    const double *matrix;      /* (n, i) is at n * count_stride + i * depth_stride */
    int64_t count, depth, count_stride, depth_stride;
} vea_subtile_product;

void vea_subtile_multiply(const vea_subtile_product *product);

void vea_subtile_multiply_avx2(const vea_subtile_product *product);
void vea_subtile_multiply_avx512(const vea_subtile_product *product);

VEA_ALWAYS_INLINE void vea_line_exp(double *restrict line, const double *restrict top) {
    VEA_EACH_LANE line[lane] = vea_exact_exp(line[lane] - top[lane]);
}

/* Turns dot products into logits, and raises `top` to them. `biases` are those of vea_mask_tile, or NULL in a
 * full tile. */
VEA_ALWAYS_INLINE void vea_subtile_logits(vea_subtile_line *restrict scores, int32_t keys,
                                          const vea_mask *mask, vea_subtile_line *restrict biases,
                                          double *restrict top) {
    static const vea_subtile_line none = {0};
    const double scale = mask->scale, softcap = mask->softcap;
    for (int32_t key = 0; key < keys; key++) {
        const double *bias = biases ? biases[key] : none;
        if (softcap > 0) {
            for (int32_t lane = 0; lane < VEA_SUBTILE_ROWS; lane++)
                scores[key][lane] = vea_logit(scores[key][lane] * scale, softcap, bias[lane]);
        } else {
            VEA_EACH_LANE scores[key][lane] = vea_logit(scores[key][lane] * scale, 0, bias[lane]);
        }
        VEA_EACH_LANE top[lane] = scores[key][lane] > top[lane] ? scores[key][lane] : top[lane];
    }
}

#endif
