#include "recipe/formats.h"

#include <float.h>

#include "fail.h"
#include "tensor/argument.h"

enum { MOST_EXPONENT_BITS = 9, MOST_FRACTION_BITS = 40, MOST_INTEGER_BITS = 32, MOST_WAYS = 64 };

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

typedef struct standard {
    const char *name, *format, *scale;
    int32_t block;
    bool has_outer;
} standard;

static const standard standards[] = {
    {"mxfp8", "e4m3", "e8m0", 32, false},
    {"mxfp4", "e2m1", "e8m0", 32, false},
    {"nvfp4", "e2m1", "e4m3", 16, true},
};

typedef struct format_traits {
    vea_format values;
    int32_t bits, precision;
    vea_dtype dtype;
    bool needs_no_scale;
} format_traits;

/* Reads a number with no sign and no leading zero, or gives -1. */
static int32_t read_number(const char **text) {
    const char *start = *text;
    int32_t number = 0;
    while (**text >= '0' && **text <= '9' && *text - start < 4)
        number = 10 * number + *(*text)++ - '0';
    return *text == start || (*start == '0' && *text - start > 1) ? -1 : number;
}

static format_traits float_format(int32_t exponent_bits, int32_t fraction_bits, double largest) {
    const int32_t bias = (1 << (exponent_bits - 1)) - 1;
    if (largest == 0)
        largest = ldexp(2 - ldexp(1, -fraction_bits), bias + 1);
    return (format_traits){
        .values = {ldexp(1, -fraction_bits), ldexp(1, 1 - bias - fraction_bits), -largest, largest},
        .bits = 1 + exponent_bits + fraction_bits,
        .precision = 1 + fraction_bits};
}

static bool find_float(const char *name, format_traits *found) {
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

static bool find_integer(const char *name, format_traits *found) {
    const int32_t sign_bits = *name != 'u';
    if (strncmp(name + 1 - sign_bits, "int", 3) != 0)
        return false;
    name += 4 - sign_bits;
    const int32_t bits = read_number(&name);
    if (bits <= sign_bits || bits > MOST_INTEGER_BITS || *name)
        return false;
    const double largest = ldexp(1, bits - sign_bits) - 1;
    *found = (format_traits){
        .values = {0, 1, sign_bits ? -largest : 0, largest}, .bits = bits, .precision = bits - sign_bits};
    return true;
}

static bool fits_f32(const format_traits *format) {
    return format->precision <= FLT_MANT_DIG && format->values.largest <= FLT_MAX;
}

/* Puts a standard's fields in place of its name. */
static vea_status spell_out(vea_rounding *rounding, vea_rounded what, const char *label) {
    for (size_t i = 0; i < sizeof standards / sizeof *standards; i++) {
        const standard *known = &standards[i];
        if (strcmp(rounding->format, known->name) != 0)
            continue;
        if (rounding->has_block || rounding->scale)
            return vea_fail(VEA_INVALID,
                            "%s: \"%s\" fixes the block and the scale; to choose them, write format = \"%s\"",
                            label, known->name, known->format);
        rounding->format = known->format;
        rounding->scale = known->scale;
        rounding->has_block = true;
        rounding->block[0] = what == VEA_ALONG_COLUMNS ? known->block : 1;
        rounding->block[1] = what == VEA_ALONG_COLUMNS ? 1 : known->block;
        if (known->has_outer && !rounding->has_outer) {
            rounding->has_outer = true;
            rounding->outer[0] = rounding->outer[1] = 0;
        }
    }
    return VEA_OK;
}

static vea_status choose_mode(const vea_rounding *rounding, const char *label, vea_rounder *rounder) {
    static const char *const names[] = {
        [VEA_TO_NEAREST] = "nearest", [VEA_TO_ZERO] = "zero", [VEA_STOCHASTIC] = "stochastic"};
    while (rounding->rounding && strcmp(rounding->rounding, names[rounder->mode]) != 0) {
        if (++rounder->mode > VEA_STOCHASTIC)
            return vea_fail(VEA_INVALID,
                            "%s: rounding must be \"nearest\", \"zero\" or \"stochastic\", not \"%.40s\"",
                            label, rounding->rounding);
    }
    if (rounding->has_seed && rounder->mode != VEA_STOCHASTIC)
        return vea_fail(VEA_INVALID, "%s: a seed needs rounding = \"stochastic\"", label);
    rounder->seed = vea_scramble(rounding->has_seed ? rounding->seed : 0);
    return VEA_OK;
}

static vea_status choose_scale(const char *name, const char *label, vea_rounder *rounder, int32_t *bits) {
    format_traits format = {0};
    if (strcmp(name, "none") == 0) {
        rounder->scale = VEA_NO_SCALE;
    } else if (find_float(name, &format)) {
        const bool is_power = strcmp(name, "e8m0") == 0;
        rounder->scale = is_power                  ? VEA_POWER_SCALE
                         : format.dtype == VEA_F32 ? VEA_F32_SCALE
                                                   : VEA_NARROW_SCALE;
        rounder->scale_format = format.values;
        format.bits -= is_power; /* it has no sign */
    } else {
        return vea_fail(
            VEA_INVALID,
            "%s: unknown scale \"%.40s\" (choose from f32, e8m0, none, or a float format such as e4m3)",
            label, name);
    }
    *bits = format.bits;
    return VEA_OK;
}

static vea_status take_blocks(const int32_t *sizes, const char *label, const char *name, vea_blocks *blocks) {
    *blocks = (vea_blocks){sizes ? sizes[0] : 0, sizes ? sizes[1] : 0, 1, 1};
    if ((uint32_t)blocks->rows > VEA_MAX_AXIS || (uint32_t)blocks->columns > VEA_MAX_AXIS)
        return vea_fail(VEA_INVALID, "%s: the sizes of %s must be from 0 to 2^30", label, name);
    return VEA_OK;
}

static bool holds_whole(int32_t outer, int32_t inner) {
    return outer == 0 || (inner != 0 && outer % inner == 0);
}

static vea_status choose_blocks(const vea_rounding *rounding, const char *label, vea_rounder *rounder) {
    vea_blocks *inner = &rounder->inner, *outer = &rounder->outer;
    VEA_TRY(take_blocks(rounding->has_block ? rounding->block : NULL, label, "block", inner));
    VEA_TRY(take_blocks(rounding->has_outer ? rounding->outer : NULL, label, "outer", outer));
    rounder->has_outer = rounding->has_outer;
    if (rounding->has_outer && rounder->scale != VEA_NARROW_SCALE)
        return vea_fail(
            VEA_INVALID,
            "%s: outer fits the scales into a narrow format, so it needs a scale such as \"e4m3\"", label);
    if (!holds_whole(outer->rows, inner->rows) || !holds_whole(outer->columns, inner->columns))
        return vea_fail(VEA_INVALID, "%s: outer = { %d, %d } must hold whole blocks of { %d, %d }", label,
                        outer->rows, outer->columns, inner->rows, inner->columns);
    if (!rounding->has_interleave)
        return VEA_OK;
    inner->ways = rounding->interleave[0];
    inner->run = rounding->interleave[1];
    if (inner->ways < 1 || inner->ways > MOST_WAYS || inner->run < 1 ||
        inner->rows % ((int64_t)inner->ways * inner->run) != 0)
        return vea_fail(
            VEA_INVALID,
            "%s: interleave = { %d, %d } must be up to %d ways and a run, whose product divides the "
            "block's %d rows",
            label, inner->ways, inner->run, MOST_WAYS, inner->rows);
    return VEA_OK;
}

/* The name of a field that only a scale gives a meaning, if one is set. */
static const char *field_of_scales(const vea_rounding *rounding) {
    return rounding->has_block        ? "block"
           : rounding->has_outer      ? "outer"
           : rounding->has_interleave ? "interleave"
           : rounding->range != 0     ? "range"
                                      : NULL;
}

static vea_status look_up(const vea_rounding *given, vea_rounded what, const char *label,
                          vea_rounder *rounder, vea_rounding_info *info) {
    VEA_CHECK_GIVEN(given);
    vea_rounding rounding = *given;
    format_traits format;
    if (!rounding.format)
        return vea_fail(VEA_INVALID, "%s has no format", label);
    VEA_TRY(spell_out(&rounding, what, label));
    if (!find_float(rounding.format, &format) && !find_integer(rounding.format, &format))
        return vea_fail(
            VEA_INVALID,
            "%s: unknown format \"%.40s\" (choose from f32, bf16, f16, eXmY up to e%dm%d, int2 to int%d, "
            "uint1 to uint%d, mxfp8, mxfp4, nvfp4)",
            label, rounding.format, MOST_EXPONENT_BITS, MOST_FRACTION_BITS, MOST_INTEGER_BITS,
            MOST_INTEGER_BITS);
    *rounder = (vea_rounder){.is_on = true, .format = format.values};
    VEA_TRY(choose_mode(&rounding, label, rounder));
    const char *default_scale = format.needs_no_scale || what == VEA_A_RESULT ? "none" : "f32";
    VEA_TRY(choose_scale(rounding.scale ? rounding.scale : default_scale, label, rounder, &info->scale_bits));

    const bool is_scaled = rounder->scale != VEA_NO_SCALE;
    if (!is_scaled && field_of_scales(&rounding))
        return vea_fail(VEA_INVALID, "%s: %s describes a scale, but scale is \"none\"%s", label,
                        field_of_scales(&rounding), rounding.scale ? "" : " here unless it is given");
    VEA_TRY(choose_blocks(&rounding, label, rounder));
    rounder->range = rounding.range != 0 ? rounding.range : format.values.largest;
    if (rounding.range != 0 && !(rounding.range >= 0x1p-100 && rounding.range <= 0x1p130))
        return vea_fail(VEA_INVALID, "%s: range must be from 2^-100 to 2^130, not %g", label, rounding.range);
    if (is_scaled && format.precision <= FLT_MANT_DIG)
        rounder->dropped = (UINT64_C(1) << VEA_BITS_BEYOND_F32) - 1;

    info->bits = format.bits;
    info->block[0] = rounder->inner.rows;
    info->block[1] = rounder->inner.columns;
    info->largest = format.values.largest;
    info->dtype = format.dtype && !is_scaled ? format.dtype : fits_f32(&format) ? VEA_F32 : VEA_F64;
    rounder->dtype = info->dtype;
    return VEA_OK;
}

vea_status vea_rounder_of(const vea_rounding *rounding, vea_rounded what, const char *label,
                          vea_rounder *rounder) {
    vea_rounding_info unused;
    *rounder = (vea_rounder){0};
    return rounding ? look_up(rounding, what, label, rounder, &unused) : VEA_OK;
}

vea_status vea_rounding_describe(const vea_rounding *rounding, const char *label, vea_rounding_info *info) {
    vea_rounder unused;
    return look_up(rounding, VEA_ALONG_ROWS, label ? label : "the rounding", &unused, info);
}
