#include "recipe/formats.h"

#include <float.h>

#include "cpu/sort.h"
#include "fail.h"

enum { MOST_EXPONENT_BITS = 9, MOST_FRACTION_BITS = 40, MOST_INTEGER_BITS = 32 };

typedef struct named_format {
    const char *name;
    int32_t exponent_bits, fraction_bits;
    double largest;
    vea_dtype dtype;
    bool needs_no_scale;
} named_format;

/* The formats that keep some codes for infinity or NaN. In any other eXmY, every code is finite. */
static const named_format named_formats[] = {
    {"f32", 8, 23, FLT_MAX, VEA_F32, true}, {"bf16", 8, 7, 0x1.fep127, VEA_BF16, true},
    {"f16", 5, 10, 65504, VEA_F16, true},   {"e5m2", 5, 2, 57344, VEA_E5M2, false},
    {"e4m3", 4, 3, 448, VEA_E4M3, false},
};

/* QLoRA's NormalFloat (Dettmers et al., arXiv:2305.14314), with the values that bitsandbytes uses. */
static const double nf4[] = {-1.0,
                             -0.6961928009986877,
                             -0.5250730514526367,
                             -0.39491748809814453,
                             -0.28444138169288635,
                             -0.18477343022823334,
                             -0.09105003625154495,
                             0.0,
                             0.07958029955625534,
                             0.16093020141124725,
                             0.24611230194568634,
                             0.33791524171829224,
                             0.44070982933044434,
                             0.5626170039176941,
                             0.7229568362236023,
                             1.0};

/* Reads a number with no sign and no leading zero, or gives -1. */
static int32_t read_number(const char **text) {
    const char *start = *text;
    int32_t number = 0;
    while (**text >= '0' && **text <= '9' && *text - start < 4)
        number = 10 * number + *(*text)++ - '0';
    return *text == start || (*start == '0' && *text - start > 1) ? -1 : number;
}

static vea_format_traits float_format(int32_t exponent_bits, int32_t fraction_bits, double largest) {
    const int32_t bias = (1 << (exponent_bits - 1)) - 1;
    if (largest == 0)
        largest = ldexp(2 - ldexp(1, -fraction_bits), bias + 1);
    return (vea_format_traits){
        .values = {ldexp(1, -fraction_bits), ldexp(1, 1 - bias - fraction_bits), -largest, largest},
        .bits = 1 + exponent_bits + fraction_bits,
        .precision = 1 + fraction_bits};
}

bool vea_find_float_format(const char *name, vea_format_traits *found) {
    for (size_t i = 0; i < sizeof named_formats / sizeof *named_formats; i++) {
        const named_format *named = &named_formats[i];
        if (strcmp(name, named->name) == 0) {
            *found = float_format(named->exponent_bits, named->fraction_bits, named->largest);
            found->dtype = named->dtype;
            found->needs_no_scale = named->needs_no_scale;
            return true;
        }
    }
    if (*name++ != 'e')
        return false;
    const int32_t exponent_bits = read_number(&name);
    if (exponent_bits < 1 || exponent_bits > MOST_EXPONENT_BITS || *name++ != 'm')
        return false;
    const int32_t fraction_bits = read_number(&name);
    if (fraction_bits < 0 || fraction_bits > MOST_FRACTION_BITS || *name)
        return false;
    *found = float_format(exponent_bits, fraction_bits, 0);
    return true;
}

static bool find_integer(const char *name, vea_format_traits *found) {
    const int32_t sign_bits = *name != 'u';
    if (strncmp(name + 1 - sign_bits, "int", 3) != 0)
        return false;
    name += 4 - sign_bits;
    const int32_t bits = read_number(&name);
    if (bits <= sign_bits || bits > MOST_INTEGER_BITS || *name)
        return false;
    const double largest = ldexp(1, bits - sign_bits) - 1;
    *found = (vea_format_traits){.values = {0, 1, sign_bits ? -largest : 0, largest},
                                 .bits = bits,
                                 .precision = bits - sign_bits,
                                 .is_unsigned = !sign_bits};
    return true;
}

vea_status vea_codebook_format(vea_codebook *codebook, int32_t count, const char *prefix,
                               vea_format_traits *found) {
    double *levels = codebook->levels;
    vea_sort(levels, count);
    for (int32_t i = 1; i < count; i++) {
        if (levels[i] == levels[i - 1])
            return vea_fail(VEA_INVALID, "%sthe codebook has %g twice", prefix, levels[i]);
    }
    const double largest = fmax(-levels[0], levels[count - 1]);
    if (largest < 0x1p-100 || largest > 0x1p100)
        return vea_fail(VEA_INVALID, "%sa codebook's largest magnitude must be from 2^-100 to 2^100, not %g",
                        prefix, largest);
    *found = (vea_format_traits){.values = {.lowest = levels[0], .largest = levels[count - 1]},
                                 .bits = (int32_t)ceil(log2(count)),
                                 .precision = FLT_MANT_DIG,
                                 .level_count = count};
    return VEA_OK;
}

vea_status vea_find_format(const char *name, const char *prefix, vea_codebook *codebook,
                           vea_format_traits *found) {
    if (strcmp(name, "nf4") == 0) {
        memcpy(codebook->levels, nf4, sizeof nf4);
        return vea_codebook_format(codebook, sizeof nf4 / sizeof *nf4, prefix, found);
    }
    if (vea_find_float_format(name, found) || find_integer(name, found))
        return VEA_OK;
    return vea_fail(
        VEA_INVALID,
        "%sunknown format \"%.*s\" (choose from f32, bf16, f16, eXmY up to e%dm%d, int2 to int%d, "
        "uint1 to uint%d, nf4, mxfp8, mxfp4, nvfp4, q4_0, q8_0, page4, page8)",
        prefix, (int)strcspn(name, "\r\n"), name, MOST_EXPONENT_BITS, MOST_FRACTION_BITS, MOST_INTEGER_BITS,
        MOST_INTEGER_BITS);
}
