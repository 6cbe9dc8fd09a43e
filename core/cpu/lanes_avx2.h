/* Vector code is written once, against the names of this file and of cpu/lanes.h. Here they mean AVX2. */
#ifndef VEA_CPU_LANES_AVX2_H
#define VEA_CPU_LANES_AVX2_H

#include <immintrin.h>

#define VECTOR_BYTES 32
#define VECTOR_TARGET VEA_FOR_AVX2
#define VECTOR_NAME(name) name##_avx2
#define INTRINSIC(name) _mm256_##name
typedef __m256i raw_integers;

#include "cpu/lanes.h"

VECTOR_INLINE ints look_up_64(const int32_t *table, ints index) {
    return (ints)_mm256_i32gather_epi32(table, (__m256i)index, 4);
}

VECTOR_INLINE ints lane_numbers(void) {
    return (ints){0, 1, 2, 3, 4, 5, 6, 7};
}

VECTOR_INLINE floats gather_floats(const float *from, words index) {
    return _mm256_i32gather_ps(from, (__m256i)index, 4);
}

/* Lane i's sign is bit i. */
VECTOR_INLINE uint32_t sign_bits(floats x) {
    return (uint32_t)_mm256_movemask_ps(x);
}

VECTOR_INLINE ints load_bytes_as_ints(const uint8_t *from) {
    return (ints)_mm256_cvtepu8_epi32(_mm_loadu_si64(from));
}

VECTOR_INLINE longs load_bytes_as_longs(const uint8_t *from) {
    return (longs)_mm256_cvtepu8_epi64(_mm_loadu_si32(from));
}

/* Each lane is from 0 to 255. */
VECTOR_INLINE void store_ints_as_bytes(uint8_t *to, ints x) {
    const __m128i narrow =
        _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    _mm_storeu_si64(to, _mm_packus_epi16(narrow, narrow));
}

VECTOR_INLINE void store_floats_as_doubles(double *to, floats x) {
    store_doubles(to, _mm256_cvtps_pd(_mm256_castps256_ps128(x)));
    store_doubles(to + DOUBLE_LANES, _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)));
}

VECTOR_INLINE floats narrow_doubles(doubles low, doubles high) {
    return _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low));
}

/* Each lane of `a` and `b` holds two signed 16-bit integers. */
VECTOR_INLINE ints add_dot_16(ints sum, ints a, ints b) {
    return (ints)((words)sum + (words)_mm256_madd_epi16((__m256i)a, (__m256i)b));
}

/* Dot products of 8-bit integers. Each lane holds 4 bytes of operands, and those of `keys` are biased. */
typedef int16_t dot_operand;
enum { DOT_BIAS = 0 };

VECTOR_INLINE ints add_dot(ints sum, ints keys, ints queries) {
    return add_dot_16(sum, keys, queries);
}

#endif
