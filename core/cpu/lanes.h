/* Vector types, and the operations that read the same at every width. Include cpu/lanes_avx2.h or
 * cpu/lanes_avx512.h, not this file. C's operators work on the types, and a cast keeps the bits. */
#ifndef VEA_CPU_LANES_H
#define VEA_CPU_LANES_H

#include <string.h>

#include "cpu/paths.h"

#define VECTOR_INLINE VECTOR_TARGET VEA_ALWAYS_INLINE
#define UNROLLED _Pragma("GCC unroll 32")

/* An unrolled loop whose `i` is a constant. With a variable index the sanitizers keep an array of
 * accumulators in memory and check each use, which doubles their time. */
#define WITH_INDEX(i, value, ...) \
    { \
        enum { i = (value) }; \
        __VA_ARGS__; \
    }
#define FOR_TWO(i, first, ...) WITH_INDEX(i, first, __VA_ARGS__) WITH_INDEX(i, (first) + 1, __VA_ARGS__)
#define FOR_FOUR(i, first, ...) FOR_TWO(i, first, __VA_ARGS__) FOR_TWO(i, (first) + 2, __VA_ARGS__)
#define FOR_EIGHT(i, ...) FOR_FOUR(i, 0, __VA_ARGS__) FOR_FOUR(i, 4, __VA_ARGS__)
#define FOR_SIXTEEN(i, ...) FOR_EIGHT(i, __VA_ARGS__) FOR_FOUR(i, 8, __VA_ARGS__) FOR_FOUR(i, 12, __VA_ARGS__)

enum { LANES = VECTOR_BYTES / 4, DOUBLE_LANES = VECTOR_BYTES / 8 };

typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef double doubles __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t ints __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t longs __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t narrow_ints __attribute__((vector_size(VECTOR_BYTES / 2)));
typedef uint8_t bytes __attribute__((vector_size(VECTOR_BYTES)));

#define DEFINE_LOAD_AND_STORE(type) \
    VECTOR_INLINE type load_##type(const void *from) { \
        type x; \
        memcpy(&x, from, sizeof x); \
        return x; \
    } \
    VECTOR_INLINE void store_##type(void *to, type x) { \
        memcpy(to, &x, sizeof x); \
    }

DEFINE_LOAD_AND_STORE(floats)
DEFINE_LOAD_AND_STORE(doubles)
DEFINE_LOAD_AND_STORE(ints)
DEFINE_LOAD_AND_STORE(narrow_ints)
DEFINE_LOAD_AND_STORE(bytes)

VECTOR_INLINE floats all_floats(float x) {
    return INTRINSIC(set1_ps)(x);
}

VECTOR_INLINE doubles all_doubles(double x) {
    return INTRINSIC(set1_pd)(x);
}

/* The four bytes at `from`, in every lane. */
VECTOR_INLINE ints repeat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return (ints)INTRINSIC(set1_epi32)(word);
}

/* Integers are added and multiplied as `words`, since UBSan takes a signed vector apart lane by lane. */
VECTOR_INLINE ints plus(ints a, int32_t b) {
    return (ints)((words)a + (uint32_t)b);
}

VECTOR_INLINE floats fma_floats(floats a, floats b, floats c) {
    return INTRINSIC(fmadd_ps)(a, b, c);
}

VECTOR_INLINE doubles fma_doubles(doubles a, doubles b, doubles c) {
    return INTRINSIC(fmadd_pd)(a, b, c);
}

/* Where `x` is NaN these give `bound`, as fmaxf and fminf do. */
VECTOR_INLINE floats max_floats(floats x, floats bound) {
    return INTRINSIC(max_ps)(x, bound);
}

VECTOR_INLINE floats min_floats(floats x, floats bound) {
    return INTRINSIC(min_ps)(x, bound);
}

VECTOR_INLINE doubles max_doubles(doubles x, doubles bound) {
    return INTRINSIC(max_pd)(x, bound);
}

VECTOR_INLINE doubles min_doubles(doubles x, doubles bound) {
    return INTRINSIC(min_pd)(x, bound);
}

VECTOR_INLINE ints max_ints(ints a, ints b) {
    return (ints)INTRINSIC(max_epi32)((raw_integers)a, (raw_integers)b);
}

VECTOR_INLINE bytes max_bytes(bytes a, bytes b) {
    return (bytes)INTRINSIC(max_epu8)((raw_integers)a, (raw_integers)b);
}

/* The upper halves of the products of unsigned 16-bit lanes. */
VECTOR_INLINE words high_products_16(words a, words b) {
    return (words)INTRINSIC(mulhi_epu16)((raw_integers)a, (raw_integers)b);
}

/* `where` is a comparison's result. */
VECTOR_INLINE floats choose_floats(ints where, floats yes, floats no) {
    return (floats)((where & (ints)yes) | (~where & (ints)no));
}

/* To nearest even, whatever the rounding mode. */
VECTOR_INLINE floats round_to_f16(floats x) {
    return INTRINSIC(cvtph_ps)(INTRINSIC(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT));
}

/* Runs `work` under an _MM_ROUND_ mode. It must be noinline: compilers do not know that arithmetic has to
 * stay between the two switches. */
#define WITH_ROUNDING(mode, work) \
    (_MM_SET_ROUNDING_MODE(mode), (work), _MM_SET_ROUNDING_MODE(_MM_ROUND_NEAREST))

#endif
