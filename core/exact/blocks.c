#include "exact/blocks.h"

static void multiply_plainly(const vea_subtile_product *product) {
    for (int64_t n = 0; n < product->count; n++) {
        double *sums = product->result[n];
        for (int32_t row = 0; row < VEA_SUBTILE_ROWS; row++)
            sums[row] = product->rescale ? sums[row] * product->rescale[row] : 0;
        for (int64_t i = 0; i < product->depth; i++) {
            const double factor = product->matrix[n * product->count_stride + i * product->depth_stride];
            for (int32_t row = 0; row < VEA_SUBTILE_ROWS; row++)
                sums[row] = fma(product->subtile[i][row], factor, sums[row]);
        }
    }
}

void vea_subtile_multiply(const vea_subtile_product *product) {
    static void (*const by_path[])(const vea_subtile_product *) =
        VEA_BY_PATH(multiply_plainly, vea_subtile_multiply_avx2, vea_subtile_multiply_avx512);
    by_path[vea_cpu_path_in_use()](product);
}
