/* Conversions between FP32 and the narrow float formats. They round to nearest even, give CUDA's NaN
 * (all ones but the sign), and have no branches, so that loops over them vectorise. */
#ifndef VEA_TENSOR_SCALAR_H
#define VEA_TENSOR_SCALAR_H

#include <stdint.h>
#include <string.h>

#define VEA_SCALAR static inline __attribute__((always_inline))

enum { VEA_F32_MAGNITUDE = 0x7fffffff, VEA_F32_INFINITY = 0x7f800000, VEA_F32_NAN = 0x7fc00000 };

/* Not memcpy: ASan would keep both sides in memory, and mark them at each use. */
typedef union vea_f32_word {
    float value;
    uint32_t bits;
} vea_f32_word;

VEA_SCALAR uint32_t vea_f32_bits(float value) {
    return (vea_f32_word){.value = value}.bits;
}

VEA_SCALAR float vea_f32_from_bits(uint32_t bits) {
    return (vea_f32_word){.bits = bits}.value;
}

/* A format with a narrower exponent than FP32's. Codes are without their sign. */
typedef struct vea_float_format {
    int width, fraction_bits, bias;
    int32_t overflow_code; /* what too large a value becomes; every code above it is NaN */
    int has_infinity;
} vea_float_format;

#define VEA_FORMAT_F16 ((vea_float_format){16, 10, 15, 0x7c00, 1})
#define VEA_FORMAT_E4M3 ((vea_float_format){8, 3, 7, 0x7e, 0})
#define VEA_FORMAT_E5M2 ((vea_float_format){8, 2, 15, 0x7c, 1})

VEA_SCALAR float vea_power_of_two(int exponent) {
    return vea_f32_from_bits((uint32_t)(127 + exponent) << 23);
}

VEA_SCALAR uint32_t vea_narrow(float value, vea_float_format format) {
    const uint32_t bits = vea_f32_bits(value), magnitude = bits & VEA_F32_MAGNITUDE;
    const int dropped = 23 - format.fraction_bits;
    const uint32_t rounded = magnitude + (1U << (dropped - 1)) - 1 + ((magnitude >> dropped) & 1);
    const int32_t normal = (int32_t)(rounded >> dropped) - ((127 - format.bias) << format.fraction_bits);
    /* Adding a number whose last place is the smallest subnormal makes the adder do the rounding. */
    const float anchor = vea_power_of_two(dropped + 1 - format.bias);
    const int32_t subnormal =
        (int32_t)(vea_f32_bits(vea_f32_from_bits(magnitude) + anchor) - vea_f32_bits(anchor));
    const int32_t code = (int32_t)magnitude < ((128 - format.bias) << 23) ? subnormal : normal;
    const uint32_t sign = (bits >> 31) << (format.width - 1), nan = (1U << (format.width - 1)) - 1;
    const uint32_t limited = (uint32_t)(code < format.overflow_code ? code : format.overflow_code);
    return (int32_t)magnitude > VEA_F32_INFINITY ? nan : sign | limited;
}

VEA_SCALAR float vea_widen(uint32_t bits, vea_float_format format) {
    const int32_t code = (int32_t)(bits & ((1U << (format.width - 1)) - 1));
    const uint32_t normal = (uint32_t)(code + ((127 - format.bias) << format.fraction_bits))
                            << (23 - format.fraction_bits);
    const float subnormal = (float)code * vea_power_of_two(1 - format.bias - format.fraction_bits);
    uint32_t magnitude = code < (1 << format.fraction_bits) ? vea_f32_bits(subnormal) : normal;
    magnitude = format.has_infinity && code == format.overflow_code ? VEA_F32_INFINITY : magnitude;
    magnitude = code > format.overflow_code ? VEA_F32_NAN : magnitude;
    return vea_f32_from_bits(magnitude | (bits >> (format.width - 1)) << 31);
}

VEA_SCALAR uint16_t vea_f32_to_f16(float value) {
    return (uint16_t)vea_narrow(value, VEA_FORMAT_F16);
}

VEA_SCALAR float vea_f16_to_f32(uint16_t bits) {
    return vea_widen(bits, VEA_FORMAT_F16);
}

/* Saturates at 448, infinities too. */
VEA_SCALAR uint8_t vea_f32_to_e4m3(float value) {
    return (uint8_t)vea_narrow(value, VEA_FORMAT_E4M3);
}

VEA_SCALAR float vea_e4m3_to_f32(uint8_t bits) {
    return vea_widen(bits, VEA_FORMAT_E4M3);
}

VEA_SCALAR uint8_t vea_f32_to_e5m2(float value) {
    return (uint8_t)vea_narrow(value, VEA_FORMAT_E5M2);
}

VEA_SCALAR float vea_e5m2_to_f32(uint8_t bits) {
    return vea_widen(bits, VEA_FORMAT_E5M2);
}

VEA_SCALAR uint16_t vea_f32_to_bf16(float value) {
    const uint32_t bits = vea_f32_bits(value), rounded = bits + 0x7fff + ((bits >> 16) & 1);
    return (uint16_t)((int32_t)(bits & VEA_F32_MAGNITUDE) > VEA_F32_INFINITY ? 0x7fff : rounded >> 16);
}

VEA_SCALAR float vea_bf16_to_f32(uint16_t bits) {
    return vea_f32_from_bits((uint32_t)bits << 16);
}

/* LuaJIT keeps its types and pointers in the payloads of NaNs, and does not check what the FFI loads. So
 * every float that Lua will read must pass through here. */
VEA_SCALAR double vea_plain_nan(double value) {
    return value == value ? value : __builtin_nan("");
}

/* Rounds to odd, so that one more rounding to a narrower format equals a single one from FP64. */
VEA_SCALAR float vea_f64_to_odd_f32(double value) {
    const float nearest = (float)value;
    const uint32_t went_up = __builtin_fabs((double)nearest) > __builtin_fabs(value);
    const uint32_t inexact = (double)nearest != value;
    return vea_f32_from_bits((vea_f32_bits(nearest) - went_up) | inexact);
}

VEA_SCALAR uint16_t vea_f64_to_f16(double value) {
    return vea_f32_to_f16(vea_f64_to_odd_f32(value));
}

#endif
