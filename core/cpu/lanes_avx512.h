/* The names of cpu/lanes_avx2.h, for AVX-512 with VNNI. */
#ifndef VEA_CPU_LANES_AVX512_H
#define VEA_CPU_LANES_AVX512_H

#include <immintrin.h>

#define VECTOR_BYTES 64
#define VECTOR_TARGET VEA_FOR_AVX512
#define VECTOR_NAME(name) name##_avx512
#define INTRINSIC(name) _mm512_##name
typedef __m512i raw_integers;

#include "cpu/lanes.h"

VECTOR_INLINE ints look_up_64(const int32_t *table, ints index) {
    const __m512i low =
        _mm512_permutex2var_epi32((__m512i)load_ints(table), (__m512i)index, (__m512i)load_ints(table + 16));
    const __m512i high = _mm512_permutex2var_epi32((__m512i)load_ints(table + 32), (__m512i)index,
                                                   (__m512i)load_ints(table + 48));
    return (ints)_mm512_mask_blend_epi32(_mm512_test_epi32_mask((__m512i)index, _mm512_set1_epi32(32)), low,
                                         high);
}

VECTOR_INLINE ints lane_numbers(void) {
    return (ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
}

VECTOR_INLINE floats gather_floats(const float *from, words index) {
    return _mm512_i32gather_ps((__m512i)index, from, 4);
}

VECTOR_INLINE uint32_t sign_bits(floats x) {
    return _mm512_movepi32_mask((__m512i)x);
}

VECTOR_INLINE ints load_bytes_as_ints(const uint8_t *from) {
    return (ints)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)from));
}

VECTOR_INLINE longs load_bytes_as_longs(const uint8_t *from) {
    return (longs)_mm512_cvtepu8_epi64(_mm_loadu_si64(from));
}

VECTOR_INLINE void store_ints_as_bytes(uint8_t *to, ints x) {
    _mm_storeu_si128((__m128i *)to, _mm512_cvtepi32_epi8((__m512i)x));
}

VECTOR_INLINE void store_floats_as_doubles(double *to, floats x) {
    store_doubles(to, _mm512_cvtps_pd(_mm512_castps512_ps256(x)));
    store_doubles(to + DOUBLE_LANES, _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1)));
}

VECTOR_INLINE floats narrow_doubles(doubles low, doubles high) {
    return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(low)), _mm512_cvtpd_ps(high), 1);
}

VECTOR_INLINE ints add_dot_16(ints sum, ints a, ints b) {
    return (ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}

/* VNNI's first operand is unsigned. */
typedef uint8_t dot_operand;
enum { DOT_BIAS = 128 };

VECTOR_INLINE ints add_dot(ints sum, ints keys, ints queries) {
    return (ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)keys, (__m512i)queries);
}

#endif
