#include "recipe/roundings.h"

#include <float.h>

#include "fail.h"
#include "recipe/fields.h"
#include "tensor/argument.h"

enum { MOST_WAYS = 64, BITS_OF_AN_OUTLIER = 32 }; /* a 16-bit value and a 16-bit place */

static const char *const rounding_fields[] = {"format",   "block",    "scale", "zero",
                                              "outliers", "outer",    "range", "interleave",
                                              "measure",  "rounding", "seed",  NULL};
const char *const vea_accumulate_fields[] = {"format", "scale", "rounding", "seed", "step", "flush", NULL};

/* A format with its blocks and scales. The blocks for tensor cores run along the axis that the product sums
 * over, which for V is another. */
typedef struct standard {
    const char *name, *format, *scale;
    int32_t block[2], block_of_v[2], fit;
    bool has_outer;
} standard;

static const standard standards[] = {
    {"mxfp8", "e4m3", "e8m0", {1, 32}, {32, 1}, VEA_FIT_LARGEST, false},
    {"mxfp4", "e2m1", "e8m0", {1, 32}, {32, 1}, VEA_FIT_LARGEST, false},
    {"nvfp4", "e2m1", "e4m3", {1, 16}, {16, 1}, VEA_FIT_LARGEST, true},
    {"q4_0", "int4", "f16", {1, 32}, {1, 32}, VEA_FIT_Q4_0, false},
    {"q8_0", "int8", "f16", {1, 32}, {1, 32}, VEA_FIT_Q8_0, false},
    {"page4", "uint4", "bf16", {128, 1}, {1, 0}, VEA_FIT_PAGE, false},
    {"page8", "uint8", "bf16", {128, 1}, {1, 0}, VEA_FIT_PAGE, false},
};

/* A rounding that is being read. */
typedef struct reading {
    vea_table table;
    vea_rounded what;
    const standard *standard; /* or NULL */
    vea_format_traits format;
    vea_rounder *rounder;
} reading;

/* The first of some names, which end with NULL, that the rounding has. */
static const char *first_given(const reading *state, const char *const *names) {
    while (*names && !vea_find_part(&state->table, *names))
        names++;
    return *names;
}

static vea_status take_standard(reading *state, const standard *known) {
    const bool has_own_rule = known->fit != VEA_FIT_LARGEST;
    for (const char *const *name = rounding_fields + 1; *name; name++) {
        if (vea_find_field(&state->table, *name) &&
            (has_own_rule || !strcmp(*name, "block") || !strcmp(*name, "scale")))
            return vea_fail(VEA_INVALID,
                            "%s\"%s\" fixes the block and the scale; to choose %s, write format = \"%s\"",
                            state->table.prefix, known->name, *name, known->format);
    }
    const int32_t *block = state->what == VEA_ROUNDS_V ? known->block_of_v : known->block;
    state->standard = known;
    state->rounder->inner.rows = block[0];
    state->rounder->inner.columns = block[1];
    state->rounder->has_outer = known->has_outer;
    state->rounder->fit = known->fit;
    return VEA_OK;
}

static vea_status take_format(reading *state, vea_codebook *codebook) {
    const vea_field *field = vea_find_field(&state->table, "format");
    if (field && field->kind == VEA_FIELD_TEXT) {
        for (size_t i = 0; i < sizeof standards / sizeof *standards; i++) {
            if (strcmp(field->text, standards[i].name) == 0)
                VEA_TRY(take_standard(state, &standards[i]));
        }
        return vea_find_format(state->standard ? state->standard->format : field->text, state->table.prefix,
                               codebook, &state->format);
    }
    const int32_t count = field ? vea_read_numbers(field, 2, VEA_MOST_LEVELS, codebook->levels) : 0;
    if (count == 0)
        return vea_refuse_field(&state->table, "format",
                                "a string, or a codebook of 2 to 256 finite numbers");
    return vea_codebook_format(codebook, count, state->table.prefix, &state->format);
}

static vea_status take_mode(const reading *state) {
    static const char *const modes[] = {
        [VEA_TO_NEAREST] = "nearest", [VEA_TO_ZERO] = "zero", [VEA_STOCHASTIC] = "stochastic", NULL};
    double seed = 0;
    VEA_TRY(vea_read_choice(&state->table, "rounding", modes, &state->rounder->mode));
    if (vea_read_number(&state->table, "seed", 0, 0x1p53, &seed) != VEA_OK || seed != floor(seed))
        return vea_refuse_field(&state->table, "seed", "an integer from 0 to 2^53");
    if (vea_find_field(&state->table, "seed") && state->rounder->mode != VEA_STOCHASTIC)
        return vea_fail(VEA_INVALID, "%sa seed needs rounding = \"stochastic\"", state->table.prefix);
    state->rounder->seed = vea_scramble((uint64_t)seed);
    return VEA_OK;
}

static vea_status take_scale(const reading *state) {
    const bool is_result = state->what == VEA_ROUNDS_SUMS || state->what == VEA_ROUNDS_OUTPUT;
    const char *name = state->standard                             ? state->standard->scale
                       : state->format.needs_no_scale || is_result ? "none"
                                                                   : "f32";
    vea_rounder *rounder = state->rounder;
    vea_format_traits format;
    VEA_TRY(vea_read_text(&state->table, "scale", &name));
    if (strcmp(name, "none") == 0) {
        const char *needs_one = first_given(state, (const char *[]){"block", "outer", "interleave", "range",
                                                                    "zero", "outliers", "measure", NULL});
        return !needs_one
                   ? VEA_OK
                   : vea_fail(VEA_INVALID, "%s%s describes a scale, but scale is \"none\"%s",
                              state->table.prefix, needs_one,
                              vea_find_field(&state->table, "scale") ? "" : " here unless it is given");
    }
    if (!vea_find_float_format(name, &format))
        return vea_refuse_field(&state->table, "scale", "f32, e8m0, none, or a float format such as e4m3");
    const bool is_power = strcmp(name, "e8m0") == 0;
    rounder->scale = is_power ? VEA_POWER_SCALE : format.dtype == VEA_F32 ? VEA_F32_SCALE : VEA_NARROW_SCALE;
    rounder->scale_format = format.values;
    rounder->scale_bits = format.bits - is_power; /* which has no sign */
    if (state->format.precision <= FLT_MANT_DIG)
        rounder->dropped = (UINT64_C(1) << VEA_BITS_BEYOND_F32) - 1;
    return VEA_OK;
}

static bool holds_whole(int32_t outer, int32_t inner) {
    return outer == 0 || (inner != 0 && outer % inner == 0);
}

static vea_status take_blocks(const reading *state) {
    const vea_table *table = &state->table;
    vea_rounder *rounder = state->rounder;
    vea_blocks *inner = &rounder->inner, *outer = &rounder->outer;
    VEA_TRY(vea_read_pair(table, "block", "{ rows, columns }", &inner->rows, &inner->columns));
    VEA_TRY(vea_read_pair(table, "outer", "{ rows, columns }", &outer->rows, &outer->columns));
    VEA_TRY(vea_read_pair(table, "interleave", "{ ways, run }", &inner->ways, &inner->run));
    rounder->has_outer |= vea_find_field(table, "outer") != NULL;
    if (rounder->has_outer && rounder->scale != VEA_NARROW_SCALE)
        return vea_fail(VEA_INVALID,
                        "%souter fits the scales into a narrow format, so it needs a scale such as \"e4m3\"",
                        table->prefix);
    if (!holds_whole(outer->rows, inner->rows) || !holds_whole(outer->columns, inner->columns))
        return vea_fail(VEA_INVALID, "%souter = { %d, %d } must hold whole blocks of { %d, %d }",
                        table->prefix, outer->rows, outer->columns, inner->rows, inner->columns);
    if (inner->ways < 1 || inner->ways > MOST_WAYS || inner->run < 1 ||
        inner->rows % ((int64_t)inner->ways * inner->run) != 0)
        return vea_fail(
            VEA_INVALID,
            "%sinterleave = { %d, %d } must be up to %d ways and a run, whose product divides the "
            "block's %d rows",
            table->prefix, inner->ways, inner->run, MOST_WAYS, inner->rows);
    return VEA_OK;
}

/* How a block's values are fitted to the format. */
static vea_status take_fit(const reading *state) {
    const vea_table *table = &state->table;
    const vea_format *format = &state->format.values;
    vea_rounder *rounder = state->rounder;
    int32_t by_rms = false;
    int32_t has_zero = state->format.is_unsigned && !state->standard && rounder->scale != VEA_NO_SCALE &&
                       state->what != VEA_ROUNDS_P;
    VEA_TRY(vea_read_switch(table, "zero", &has_zero));
    VEA_TRY(vea_read_choice(table, "measure", (const char *[]){"largest", "rms", NULL}, &by_rms));
    if (vea_find_part(table, "outliers"))
        VEA_TRY(vea_read_number(table, "outliers", 0, 1, &rounder->outliers));
    rounder->fit = has_zero ? VEA_FIT_ENDS : by_rms ? VEA_FIT_RMS : rounder->fit;
    rounder->range = has_zero ? format->largest - format->lowest
                     : by_rms ? 1
                              : fmax(format->largest, -format->lowest);
    VEA_TRY(vea_read_number(table, "range", 0x1p-100, 0x1p130, &rounder->range));

    const char *conflict = by_rms               ? "measure = \"rms\""
                           : rounder->has_outer ? "outer"
                           : rounder->scale == VEA_POWER_SCALE
                               ? "an e8m0 scale"
                               : first_given(state, (const char *[]){"range", NULL});
    if (has_zero && conflict)
        return vea_fail(VEA_INVALID, "%sa zero point does not go with %s: write zero = false", table->prefix,
                        conflict);
    if (rounder->has_outer && (by_rms || rounder->outliers > 0))
        return vea_fail(VEA_INVALID, "%souter follows the largest magnitudes, so it does not go with %s",
                        table->prefix, by_rms ? "measure = \"rms\"" : "outliers");
    return VEA_OK;
}

/* The softmax has one tile of a few rows at hand. */
static vea_status check_use(const reading *state) {
    const vea_rounder *rounder = state->rounder;
    if (state->what == VEA_ROUNDS_SUMS && (rounder->scale != VEA_NO_SCALE || rounder->levels))
        return vea_fail(VEA_INVALID, "accumulate takes a format with no scale, such as \"f16\" or \"e8m13\"");
    if (state->what == VEA_ROUNDS_P && vea_rounds_by_block(rounder) && rounder->scale != VEA_NO_SCALE &&
        (rounder->inner.rows != 1 || rounder->has_outer))
        return vea_fail(VEA_INVALID,
                        "p: a zero point, a codebook, outliers and measure need blocks within a row, "
                        "such as block = { 1, 0 }, and no outer");
    return VEA_OK;
}

vea_status vea_rounder_of(const vea_field *rounding, vea_rounded what, const char *label,
                          vea_codebook *codebook, vea_rounder *rounder) {
    const bool is_operand = label && what != VEA_ROUNDS_SUMS && what != VEA_ROUNDS_OUTPUT;
    *rounder = (vea_rounder){.is_function = rounding && is_operand && rounding->kind == VEA_FIELD_FUNCTION};
    if (!rounding || rounder->is_function)
        return VEA_OK;
    /* A name or a codebook stands for a table with that format. */
    vea_field format = *rounding;
    format.name = "format";
    const vea_field table = {.kind = VEA_FIELD_TABLE, .count = 1, .items = &format};
    const bool is_format = rounding->kind == VEA_FIELD_TEXT || rounding->kind == VEA_FIELD_LIST;
    if (!is_format && rounding->kind != VEA_FIELD_TABLE)
        return vea_refuse_value(label ? label : "the rounding", rounding,
                                "a format, a codebook or a table of fields");
    reading state = {.what = what, .rounder = rounder};
    VEA_TRY(vea_open_table(is_format ? &table : rounding, label,
                           what == VEA_ROUNDS_SUMS ? vea_accumulate_fields : rounding_fields, &state.table));

    *rounder = (vea_rounder){.is_on = true, .inner = {0, 0, 1, 1}, .outer = {0, 0, 1, 1}};
    VEA_TRY(take_format(&state, codebook));
    rounder->format = state.format.values;
    rounder->bits = state.format.bits;
    rounder->level_count = state.format.level_count;
    rounder->levels = rounder->level_count ? codebook->levels : NULL;
    VEA_TRY(take_mode(&state));
    VEA_TRY(take_scale(&state));
    VEA_TRY(take_blocks(&state));
    VEA_TRY(take_fit(&state));

    const bool fits_f32 = state.format.precision <= FLT_MANT_DIG && rounder->format.largest <= FLT_MAX &&
                          !(what == VEA_ROUNDS_OUTPUT && rounder->outliers > 0);
    const vea_dtype own = rounder->scale == VEA_NO_SCALE ? state.format.dtype : 0;
    rounder->dtype = own ? (int32_t)own : fits_f32 ? VEA_F32 : VEA_F64;
    return check_use(&state);
}

vea_rounding_info vea_describe_rounder(const vea_rounder *rounder, int32_t columns) {
    if (!rounder->is_on) {
        const int32_t bits = rounder->is_function ? 0 : 64;
        return (vea_rounding_info){.element_bits = bits, .bits = bits, .dtype = VEA_F64};
    }
    const vea_blocks *blocks = &rounder->inner;
    const bool has_zero = rounder->fit == VEA_FIT_ENDS;
    /* Blocks that span all the rows grow with the sequence, so their scales count for nothing. */
    const double rows = blocks->rows ? (double)blocks->rows / blocks->ways : INFINITY;
    const double scales = vea_column_blocks(blocks, columns) / (rows * columns);
    const double size = rows * vea_block_width(blocks, columns);
    const double outliers = blocks->rows ? vea_outlier_count(rounder, size) * scales : rounder->outliers;
    const bool has_range = rounder->scale != VEA_NO_SCALE && rounder->fit == VEA_FIT_LARGEST;
    return (vea_rounding_info){.element_bits = rounder->bits,
                               .bits = rounder->bits +
                                       scales * rounder->scale_bits *
                                           (1 + (has_zero || rounder->fit == VEA_FIT_PAGE)) +
                                       outliers * BITS_OF_AN_OUTLIER,
                               .range = has_range ? rounder->range : 0,
                               .has_zero = has_zero,
                               .dtype = rounder->dtype};
}

vea_status vea_rounding_describe(const vea_field *rounding, int32_t columns, vea_rounding_info *info) {
    vea_codebook codebook;
    vea_rounder rounder;
    VEA_CHECK_GIVEN(rounding);
    VEA_CHECK_GIVEN(info);
    if (columns < 1)
        return vea_fail(VEA_INVALID, "a row needs at least one column, not %d", columns);
    VEA_TRY(vea_rounder_of(rounding, VEA_ROUNDS_ROWS, NULL, &codebook, &rounder));
    *info = vea_describe_rounder(&rounder, columns);
    return VEA_OK;
}
