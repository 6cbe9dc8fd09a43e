// wgmma, and its operands in shared memory.
#pragma once

#include "common/tma.cuh"
#include "sm90/shape.h"

namespace vea::hopper {

// Rows of bytes in shared memory, swizzled as TMA writes them and as wgmma reads them.
template <int Rows, int Width> struct alignas(1024) Subtile {
    static_assert(Width == 64 || Width == 128);
    uint8_t bytes[Rows][Width];

    // Describes the operand that starts at this row and byte.
    __device__ uint64_t operand(int row, int byte) const {
        constexpr uint32_t SWIZZLE = Width == 128 ? 1 : 2, EIGHT_ROWS = 8 * Width / 16;
        const uint32_t start = shared_address(this) / 16 + (row * Width + byte) / 16;
        return uint64_t{SWIZZLE << 30 | EIGHT_ROWS} << 32 | start;
    }

    // Where a byte of a row lies.
    __device__ uint8_t *at(int row, int byte) {
        return &bytes[row][byte ^ (Width == 128 ? row % 8 : row / 2 % 4) * 16];
    }
};

__device__ __forceinline__ void wgmma_begin() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Keeps the compiler from moving the work on a value across this point.
__device__ __forceinline__ void pin(int &value) {
    asm volatile("" : "+r"(value)::"memory");
}

__device__ __forceinline__ void pin(float &value) {
    asm volatile("" : "+f"(value)::"memory");
}

__device__ __forceinline__ void pin(uint4 &value) {
    asm volatile("" : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)::"memory");
}

template <typename T, int N> __device__ __forceinline__ void pin(T (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++)
        pin(values[i]);
}

// So many `Later` groups may go on.
template <int Later = 0, typename T, int N> __device__ __forceinline__ void wgmma_wait(T (&results)[N]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Later) : "memory");
    pin(results);
}

// clang-format off
#define VEA_4(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3])
#define VEA_16(c, i) VEA_4(c, i), VEA_4(c, i + 4), VEA_4(c, i + 8), VEA_4(c, i + 12)
#define VEA_32(c) VEA_16(c, 0), VEA_16(c, 16)
#define VEA_36(c) VEA_32(c), VEA_4(c, 32)
#define VEA_64(c) VEA_32(c), VEA_16(c, 32), VEA_16(c, 48)
#define VEA_FIRST_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define VEA_FIRST_64 VEA_FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, " \
    "%46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// A first step only writes `d`, and says so, or its registers would stay taken from one tile to the next.
#define VEA_WGMMA(text, registers, type, ...) \
    if (first) \
        asm volatile(text : registers("=" type) : __VA_ARGS__, "n"(0)); \
    else \
        asm volatile(text : registers("+" type) : __VA_ARGS__, "n"(1))

enum class Input { INT8, F16, BF16 };

// One step of 32 bytes of channels: 64 rows of Q by 128 keys.
template <Input In, typename T>
__device__ __forceinline__ void wgmma(T (&d)[64], uint64_t q, uint64_t k, bool first) {
    if constexpr (In == Input::INT8) {
        VEA_WGMMA("wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" VEA_FIRST_64 "}, %64, %65, %66;",
                  VEA_64, "r", "l"(q), "l"(k));
    } else if constexpr (In == Input::F16) {
        VEA_WGMMA("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" VEA_FIRST_64 "}, "
                  "%64, %65, %66, 1, 1, 0, 0;", VEA_64, "f", "l"(q), "l"(k));
    } else {
        VEA_WGMMA("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" VEA_FIRST_64 "}, "
                  "%64, %65, %66, 1, 1, 0, 0;", VEA_64, "f", "l"(q), "l"(k));
    }
}

// One step of 32 keys: 64 rows of P by 64 or 72 channels.
__device__ __forceinline__ void wgmma(float (&d)[32], const uint4 &p, uint64_t v, bool first) {
    VEA_WGMMA("wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 {" VEA_FIRST_32 "}, "
              "{%32, %33, %34, %35}, %36, %37, 1, 1;",
              VEA_32, "f", "r"(p.x), "r"(p.y), "r"(p.z), "r"(p.w), "l"(v));
}

__device__ __forceinline__ void wgmma(float (&d)[36], const uint4 &p, uint64_t v, bool first) {
    VEA_WGMMA("wgmma.mma_async.sync.aligned.m64n72k32.f32.e4m3.e4m3 {" VEA_FIRST_32 ", %32, %33, %34, %35}, "
              "{%36, %37, %38, %39}, %40, %41, 1, 1;",
              VEA_36, "f", "r"(p.x), "r"(p.y), "r"(p.z), "r"(p.w), "l"(v));
}
// clang-format on

} // namespace vea::hopper
