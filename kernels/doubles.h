/* Small operations on doubles, for code that both C and CUDA read and whose loops must vectorise. */
#ifndef VEA_KERNELS_DOUBLES_H
#define VEA_KERNELS_DOUBLES_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define VEA_SHARED __host__ __device__ __forceinline__
#define VEA_UNROLLED _Pragma("unroll")
#else
#define VEA_SHARED static inline __attribute__((always_inline))
#define VEA_UNROLLED _Pragma("GCC unroll 16")
#endif

/* Not memcpy: ASan would keep both sides in memory, and mark them at each use. */
typedef union vea_f64_word {
    double value;
    uint64_t bits;
} vea_f64_word;

VEA_SHARED uint64_t vea_f64_bits(double value) {
    vea_f64_word word;
    word.value = value;
    return word.bits;
}

VEA_SHARED double vea_f64_from_bits(uint64_t bits) {
    vea_f64_word word;
    word.bits = bits;
    return word.value;
}

/* These two give `bound` for a NaN. */
VEA_SHARED double vea_at_least(double value, double bound) {
    return value > bound ? value : bound;
}

VEA_SHARED double vea_at_most(double value, double bound) {
    return value < bound ? value : bound;
}

/* 2^floor(log2(|value|)), or 0. */
VEA_SHARED double vea_power_under(double value) {
    return vea_f64_from_bits(vea_f64_bits(value) & UINT64_C(0x7ff0000000000000));
}

#endif
