// A warp's small matrices of 16-bit values: moving them between registers and shared memory, and multiplying
// them.
#pragma once

#include "common/barrier.cuh"

namespace vea {

// Four matrices of 8 rows of 16 bytes. Every lane gives the shared address of one row, and a quad gets a row
// of each matrix or, if Turned, a column.
template <bool Turned = false> __device__ __forceinline__ uint4 load_matrices(uint32_t row) {
    uint4 words;
#define VEA_LOAD(form) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w) \
                 : "r"(row) \
                 : "memory")
    if (Turned)
        VEA_LOAD(".trans");
    else
        VEA_LOAD("");
#undef VEA_LOAD
    return words;
}

// The inverse, which only Hopper and later have.
__device__ __forceinline__ void store_matrices(void *row, uint4 words) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
        "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
        : "memory");
}

// Adds a product of 16 rows by 8 columns, over 16 terms, to a lane's four sums.
template <bool F16> __device__ __forceinline__ void add_matrix_product(float *sums, uint4 a, uint2 b) {
#define VEA_MMA(type) \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
    if (F16)
        VEA_MMA("f16");
    else
        VEA_MMA("bf16");
#undef VEA_MMA
}

} // namespace vea
