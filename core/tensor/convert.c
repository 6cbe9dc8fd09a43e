#include "tensor/convert.h"

#include "cpu/eights.h"
#include "cpu/paths.h"
#include "tensor/scalar.h"

#include <math.h>

enum { BATCH = 512 };

#define EACH(target_type, source_type, convert) \
    _Pragma("omp simd") for (int64_t i = 0; i < count; i++) { \
        ((target_type *)target)[i] = (target_type)convert(((const source_type *)source)[i]); \
    } \
    break

VEA_ALWAYS_INLINE double to_integer(double value, double lowest, double highest) {
    const double number = value == value ? value : 0;
    return rint(number < lowest ? lowest : number > highest ? highest : number);
}

#define TO_I8(value) to_integer(value, INT8_MIN, INT8_MAX)
#define TO_U8(value) to_integer(value, 0, UINT8_MAX)
#define TO_U16(value) to_integer(value, 0, UINT16_MAX)
#define TO_I32(value) to_integer(value, INT32_MIN, INT32_MAX)
#define TO_U32(value) to_integer(value, 0, UINT32_MAX)

VEA_ALWAYS_INLINE int64_t to_i64(double value) {
    return value >= 0x1p63 ? INT64_MAX : (int64_t)to_integer(value, -0x1p63, 0x1p63);
}

/* Keeps a trace of the bits that FP64 has no room for, so that a later rounding is the only one. */
VEA_ALWAYS_INLINE int64_t with_sticky_bit(int64_t value) {
    const int64_t low_bits = 0x7ff, exact = INT64_C(1) << 53;
    const bool loses_bits = (value > exact || value < -exact) && (value & low_bits);
    return loses_bits ? (value & ~low_bits) | (low_bits + 1) : value;
}

static bool is_narrow_float(vea_dtype dtype) {
    return dtype == VEA_F16 || dtype == VEA_BF16 || dtype == VEA_E4M3 || dtype == VEA_E5M2;
}

/* The commonest conversions, eight at a time. They compare nothing, which a narrower processor would do one
 * by one. */
#define EIGHTS(target_type, source_type, kind, result) \
    VEA_EACH_EIGHT(i, count, { \
        const vea_eight_##kind x = VEA_LOAD(kind, (const source_type *)source + i); \
        VEA_STORE((target_type *)target + i, result); \
    }); \
    break
#define IS_NAN(bits) ((vea_eight_ints)(VEA_F32_INFINITY - ((bits)&VEA_F32_MAGNITUDE)) >> 31)
#define INSTEAD_OF_NAN(bits, nan, others) VEA_CHOOSE(IS_NAN(bits), (vea_eight_words){0} + (nan), others)

VEA_ALWAYS_INLINE void narrow_to_f32_body(void *target, vea_dtype dtype, const void *source, int64_t count) {
    switch (dtype) {
    case VEA_F16:
        EACH(float, uint16_t, vea_f16_to_f32);
    case VEA_BF16:
        EIGHTS(float, uint16_t, halves, VEA_AS(words, x) << 16);
    case VEA_E4M3:
        EACH(float, uint8_t, vea_e4m3_to_f32);
    default:
        EACH(float, uint8_t, vea_e5m2_to_f32);
    }
}

VEA_ALWAYS_INLINE void f32_to_narrow_body(void *target, vea_dtype dtype, const void *source, int64_t count) {
    switch (dtype) {
    case VEA_F16:
        EACH(uint16_t, float, vea_f32_to_f16);
    case VEA_BF16:
        EIGHTS(uint16_t, float, words,
               VEA_AS(halves, INSTEAD_OF_NAN(x, 0x7fff, (x + 0x7fff + (x >> 16 & 1)) >> 16)));
    case VEA_E4M3:
        EACH(uint8_t, float, vea_f32_to_e4m3);
    default:
        EACH(uint8_t, float, vea_f32_to_e5m2);
    }
}

/* `rounds_again`: the result goes on to a narrower float. */
VEA_ALWAYS_INLINE void to_f64_body(void *target, vea_dtype dtype, const void *source, int64_t count,
                                   bool rounds_again) {
    switch (dtype) {
    case VEA_F32:
        EIGHTS(double, float, words, VEA_AS(doubles, (vea_eight_floats)INSTEAD_OF_NAN(x, VEA_F32_NAN, x)));
    case VEA_I8:
        EACH(double, int8_t, +);
    case VEA_U8:
        EACH(double, uint8_t, +);
    case VEA_U16:
        EACH(double, uint16_t, +);
    case VEA_I32:
        EACH(double, int32_t, +);
    case VEA_U32:
        EACH(double, uint32_t, +);
    default:
        if (rounds_again) {
            EACH(double, int64_t, with_sticky_bit);
        }
        EACH(double, int64_t, +);
    }
}

/* For a narrow float it gives the FP32 from which that is rounded. */
VEA_ALWAYS_INLINE void from_f64_body(void *target, vea_dtype dtype, const void *source, int64_t count) {
    switch (dtype) {
    case VEA_F32:
        EIGHTS(float, double, doubles, VEA_AS(floats, x));
    case VEA_I8:
        EACH(int8_t, double, TO_I8);
    case VEA_U8:
        EACH(uint8_t, double, TO_U8);
    case VEA_U16:
        EACH(uint16_t, double, TO_U16);
    case VEA_I32:
        EACH(int32_t, double, TO_I32);
    case VEA_U32:
        EACH(uint32_t, double, TO_U32);
    case VEA_I64:
        EACH(int64_t, double, to_i64);
    default:
        EACH(float, double, vea_f64_to_odd_f32);
    }
}

/* One of the two is FP64, or they are FP32 and a narrow float. */
VEA_ALWAYS_INLINE void convert_step_body(vea_dtype to, void *target, vea_dtype from, const void *source,
                                         int64_t count, bool rounds_again) {
    if (is_narrow_float(from))
        narrow_to_f32_body(target, from, source, count);
    else if (from == VEA_F64)
        from_f64_body(target, to, source, count);
    else if (to == VEA_F64)
        to_f64_body(target, from, source, count, rounds_again);
    else
        f32_to_narrow_body(target, to, source, count);
}

VEA_ON_EVERY_PATH(convert_step, convert_step_body,
                  (vea_dtype to, void *target, vea_dtype from, const void *source, int64_t count,
                   bool rounds_again),
                  (to, target, from, source, count, rounds_again))

static bool is_one_step(vea_dtype to, vea_dtype from) {
    return is_narrow_float(from) ? to == VEA_F32
           : is_narrow_float(to) ? from == VEA_F32
                                 : from == VEA_F64 || to == VEA_F64;
}

/* Narrow floats go by way of FP32, and all else by way of FP64; each step but the last is exact or sticky. */
static void convert_batch(vea_dtype to, void *target, vea_dtype from, const void *source, int64_t count) {
    float singles[BATCH];
    double doubles[BATCH];
    if (is_narrow_float(from) && to != VEA_F32) {
        convert_step(VEA_F32, singles, from, source, count, false);
        from = VEA_F32, source = singles;
    }
    if (from != VEA_F64 && !is_one_step(to, from)) {
        convert_step(VEA_F64, doubles, from, source, count, true);
        from = VEA_F64, source = doubles;
    }
    if (!is_one_step(to, from)) {
        convert_step(to, singles, from, source, count, false);
        from = VEA_F32, source = singles;
    }
    convert_step(to, target, from, source, count, false);
}

VEA_ALWAYS_INLINE void move_each(char *target, int64_t target_stride, const char *source,
                                 int64_t source_stride, int64_t count, int64_t size) {
    for (int64_t i = 0; i < count; i++)
        memcpy(target + i * target_stride * size, source + i * source_stride * size, (size_t)size);
}

/* Fills `bytes` with the element that stands first in them. */
static void repeat(char *target, int64_t bytes, int64_t size) {
    for (int64_t done = size; done < bytes; done *= 2)
        memcpy(target + done, target, (size_t)(done < bytes - done ? done : bytes - done));
}

static void move(void *target, int64_t target_stride, const void *source, int64_t source_stride,
                 int64_t count, int64_t size) {
    if (target_stride == 1 && source_stride == 1)
        memcpy(target, source, (size_t)(count * size));
    else if (target_stride == 1 && source_stride == 0)
        repeat(memcpy(target, source, (size_t)size), count * size, size);
    else if (size == 1)
        move_each(target, target_stride, source, source_stride, count, 1);
    else if (size == 2)
        move_each(target, target_stride, source, source_stride, count, 2);
    else if (size == 4)
        move_each(target, target_stride, source, source_stride, count, 4);
    else
        move_each(target, target_stride, source, source_stride, count, 8);
}

/* Not inlined, since ASan marks the buffers at each call. */
__attribute__((noinline)) static void convert_in_batches(vea_dtype target_dtype, void *target,
                                                         int64_t target_stride, vea_dtype source_dtype,
                                                         const void *source, int64_t source_stride,
                                                         int64_t count) {
    const int64_t target_size = vea_dtype_size(target_dtype), source_size = vea_dtype_size(source_dtype);
    _Alignas(64) char gathered[BATCH * sizeof(double)], converted[BATCH * sizeof(double)];
    for (int64_t first = 0; first < count; first += BATCH) {
        const int64_t length = count - first < BATCH ? count - first : BATCH;
        const char *from = (const char *)source + first * source_stride * source_size;
        char *to = (char *)target + first * target_stride * target_size;
        if (source_stride != 1)
            move(gathered, 1, from, source_stride, length, source_size);
        convert_batch(target_dtype, target_stride == 1 ? to : converted, source_dtype,
                      source_stride == 1 ? from : gathered, length);
        if (target_stride != 1)
            move(to, target_stride, converted, 1, length, target_size);
    }
}

void vea_convert(vea_dtype target_dtype, void *target, int64_t target_stride, vea_dtype source_dtype,
                 const void *source, int64_t source_stride, int64_t count) {
    if (count <= 0)
        return;
    if (target_dtype == source_dtype)
        move(target, target_stride, source, source_stride, count, vea_dtype_size(source_dtype));
    else if (target_stride == 1 && source_stride == 1 && is_one_step(target_dtype, source_dtype))
        convert_step(target_dtype, target, source_dtype, source, count, false);
    else if (target_stride == 1 && source_stride == 0) {
        convert_batch(target_dtype, target, source_dtype, source, 1);
        repeat(target, count * vea_dtype_size(target_dtype), vea_dtype_size(target_dtype));
    } else
        convert_in_batches(target_dtype, target, target_stride, source_dtype, source, source_stride, count);
}
