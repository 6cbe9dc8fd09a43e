#include "recipe/arithmetic.h"

#include "exact/blocks.h"
#include "fail.h"
#include "recipe/fields.h"
#include "recipe/roundings.h"
#include "tensor/argument.h"

enum { DEFAULT_TILE_KEYS = 128, MOST_TILE_KEYS = 65536, DEFAULT_STEP = 32, DEFAULT_SKIP_ROWS = 64 };

static const char *const recipe_fields[] = {
    "q",         "k",        "p",       "v",           "accumulate", "output", "smooth_q",    "smooth_q_keys",
    "smooth_k",  "smooth_v", "balance", "rotate",      "rotate_v",   "exact",  "before_rope", "skip",
    "tile_keys", "maximum",  "exp",     "denominator", NULL};

static vea_status take_roundings(const vea_table *recipe, vea_codebooks *books, vea_arithmetic *arithmetic) {
    const struct {
        const char *name;
        vea_rounded what;
        vea_codebook *codebook;
        vea_rounder *rounder;
    } stages[] = {{"q", VEA_ROUNDS_ROWS, &books->q, &arithmetic->q},
                  {"k", VEA_ROUNDS_ROWS, &books->k, &arithmetic->k},
                  {"p", VEA_ROUNDS_P, &books->p, &arithmetic->p},
                  {"v", VEA_ROUNDS_V, &books->v, &arithmetic->v},
                  {"accumulate", VEA_ROUNDS_SUMS, &books->accumulator, &arithmetic->accumulator},
                  {"output", VEA_ROUNDS_OUTPUT, &books->output, &arithmetic->output}};
    for (size_t i = 0; i < sizeof stages / sizeof *stages; i++)
        VEA_TRY(vea_rounder_of(vea_find_part(recipe, stages[i].name), stages[i].what, stages[i].name,
                               stages[i].codebook, stages[i].rounder));
    return VEA_OK;
}

static vea_status take_steps(const vea_field *accumulate, vea_arithmetic *arithmetic) {
    const int32_t tile_keys = arithmetic->tile_keys;
    arithmetic->step = accumulate ? vea_min(DEFAULT_STEP, tile_keys) : tile_keys;
    arithmetic->flush = tile_keys;
    if (!accumulate || accumulate->kind != VEA_FIELD_TABLE)
        return VEA_OK;
    vea_table table;
    VEA_TRY(vea_open_table(accumulate, "accumulate", vea_accumulate_fields, &table));
    VEA_TRY(vea_read_integer(&table, "step", 1, VEA_MAX_AXIS, &arithmetic->step));
    VEA_TRY(vea_read_integer(&table, "flush", 0, VEA_MAX_AXIS, &arithmetic->flush));
    if (arithmetic->step > tile_keys)
        return vea_fail(VEA_INVALID, "accumulate: step must be from 1 to the tile's %d keys, not %d",
                        tile_keys, arithmetic->step);
    if (arithmetic->flush % arithmetic->step != 0 && arithmetic->flush % tile_keys != 0)
        return vea_fail(VEA_INVALID,
                        "accumulate: flush = %d must be a multiple of the step, %d, or of the tile, %d",
                        arithmetic->flush, arithmetic->step, tile_keys);
    return VEA_OK;
}

static vea_status take_exponential(const vea_table *recipe, vea_arithmetic *arithmetic) {
    const vea_field *field = vea_find_part(recipe, "exp");
    const char *name = !field ? "exact" : field->kind == VEA_FIELD_TEXT ? field->text : "";
    if (strcmp(name, "exact") == 0)
        return VEA_OK;
    if (strcmp(name, "linear") == 0) {
        /* An e4m3's bits taken for its logarithm, with the largest P at 448 = 1.75 * 2^8. */
        arithmetic->terms = 2;
        arithmetic->shift = 0.75;
        arithmetic->polynomial[0] = arithmetic->polynomial[1] = 1 / 1.75;
        return VEA_OK;
    }
    arithmetic->terms = vea_read_numbers(field, 1, VEA_RECIPE_TERMS, arithmetic->polynomial);
    if (arithmetic->terms == 0)
        return vea_refuse_field(recipe, "exp", "\"exact\", \"linear\", or from 1 to 32 finite coefficients");
    if (arithmetic->polynomial[0] <= 0)
        return vea_fail(VEA_INVALID,
                        "exp: the first coefficient, which is the value of 2^0, must be positive");
    return VEA_OK;
}

static vea_status take_softmax(const vea_table *recipe, vea_arithmetic *arithmetic) {
    VEA_TRY(vea_read_integer(recipe, "tile_keys", 1, MOST_TILE_KEYS, &arithmetic->tile_keys));
    VEA_TRY(vea_read_choice(recipe, "maximum", (const char *[]){"running", "tile", NULL},
                            &arithmetic->tile_maximum));
    VEA_TRY(vea_read_choice(recipe, "denominator", (const char *[]){"exact", "rounded", NULL},
                            &arithmetic->rounded_denominator));
    VEA_TRY(take_steps(vea_find_part(recipe, "accumulate"), arithmetic));
    return take_exponential(recipe, arithmetic);
}

/* Opens a part of the recipe whose fields all have defaults, so that `true` stands for an empty table. */
static vea_status open_part(const vea_field *part, const char *const *names, vea_table *table) {
    static const vea_field empty = {.kind = VEA_FIELD_TABLE};
    return vea_open_table(part->kind == VEA_FIELD_BOOLEAN ? &empty : part, part->name, names, table);
}

/* The keys that are rounded together: those of K's block, or of V's if K is not rounded. 0 is all. */
static int32_t keys_in_block(const vea_arithmetic *arithmetic) {
    const vea_rounder *rounder = vea_is_rounded(&arithmetic->k) ? &arithmetic->k : &arithmetic->v;
    return rounder->scale == VEA_NO_SCALE ? 1 : rounder->inner.rows;
}

static vea_status take_exact(const vea_field *part, vea_arithmetic *arithmetic) {
    vea_exact_keys *exact = &arithmetic->exact;
    vea_table table;
    if (!part)
        return VEA_OK;
    *exact = (vea_exact_keys){.is_on = true, .block = keys_in_block(arithmetic)};
    VEA_TRY(vea_open_table(part, "exact", (const char *[]){"first", "recent", NULL}, &table));
    VEA_TRY(vea_read_integer(&table, "first", 0, VEA_MAX_AXIS, &exact->first));
    VEA_TRY(vea_read_integer(&table, "recent", 0, VEA_MAX_AXIS, &exact->recent));
    if (exact->block == 0 && exact->recent > 0)
        return vea_fail(VEA_INVALID, "exact: one block holds all the keys, so with recent none would ever be "
                                     "rounded: give the block its rows, such as block = { 128, 1 }");
    return VEA_OK;
}

static vea_status take_rope(const vea_field *part, vea_rope *rope) {
    double theta = 10000;
    vea_table table;
    if (!part)
        return VEA_OK;
    VEA_TRY(open_part(part, (const char *[]){"theta", "dims", "interleaved", NULL}, &table));
    VEA_TRY(vea_read_number(&table, "theta", 1, 1e30, &theta));
    VEA_TRY(vea_read_integer(&table, "dims", 2, VEA_MAX_AXIS, &rope->dims));
    VEA_TRY(vea_read_switch(&table, "interleaved", &rope->interleaved));
    rope->is_on = true;
    rope->log_theta = log(theta);
    return rope->dims % 2 ? vea_refuse_field(&table, "dims", "even") : VEA_OK;
}

static vea_status take_skip(const vea_field *part, vea_arithmetic *arithmetic) {
    vea_table table;
    if (!part)
        return VEA_OK;
    arithmetic->skip_threshold = 1e-3;
    arithmetic->skip_rows = DEFAULT_SKIP_ROWS;
    VEA_TRY(open_part(part, (const char *[]){"threshold", "rows", NULL}, &table));
    VEA_TRY(vea_read_number(&table, "threshold", 0, 1, &arithmetic->skip_threshold));
    return vea_read_integer(&table, "rows", 1, VEA_MAX_AXIS, &arithmetic->skip_rows);
}

static vea_status take_smooth_q(const vea_table *recipe, vea_arithmetic *arithmetic) {
    static const char *const sources[] = {[VEA_KEYS_BY_SHAPE] = "auto",
                                          [VEA_ROUNDED_KEYS] = "rounded",
                                          [VEA_UNROUNDED_KEYS] = "unrounded",
                                          NULL};
    const vea_field *field = vea_find_part(recipe, "smooth_q");
    arithmetic->smooth_q = field != NULL;
    if (field && field->kind != VEA_FIELD_BOOLEAN &&
        (vea_read_integer(recipe, "smooth_q", 1, VEA_MAX_AXIS, &arithmetic->q_mean_rows) != VEA_OK ||
         arithmetic->q_mean_rows % VEA_SUBTILE_ROWS))
        return vea_refuse_field(recipe, "smooth_q", "true, or the rows that share a mean: a multiple of 16");

    /* A cache no longer has the unrounded keys, and a recipe that rounds K but not Q is a cache's format. */
    const bool is_cache = arithmetic->exact.is_on || arithmetic->rope.is_on;
    VEA_TRY(vea_read_choice(recipe, "smooth_q_keys", sources, &arithmetic->q_mean_keys));
    if (field && is_cache && arithmetic->q_mean_keys == VEA_UNROUNDED_KEYS)
        return vea_fail(VEA_INVALID, "with exact or before_rope the keys come from a cache, so smooth_q_keys "
                                     "must be \"rounded\"");
    if (arithmetic->q_mean_keys == VEA_KEYS_BY_SHAPE)
        arithmetic->q_mean_keys = is_cache                          ? VEA_ROUNDED_KEYS
                                  : !vea_is_rounded(&arithmetic->k) ? VEA_UNROUNDED_KEYS
                                  : !vea_is_rounded(&arithmetic->q) ? VEA_ROUNDED_KEYS
                                                                    : VEA_KEYS_BY_SHAPE;
    return VEA_OK;
}

vea_status vea_arithmetic_of(const vea_field *fields, vea_codebooks *codebooks, vea_arithmetic *arithmetic) {
    vea_table recipe;
    *arithmetic = (vea_arithmetic){.q_mean_rows = VEA_MAX_AXIS, .tile_keys = DEFAULT_TILE_KEYS};
    VEA_TRY(vea_open_table(fields, NULL, recipe_fields, &recipe));
    VEA_TRY(take_roundings(&recipe, codebooks, arithmetic));
    VEA_TRY(take_softmax(&recipe, arithmetic));
    VEA_TRY(vea_read_switch(&recipe, "smooth_k", &arithmetic->smooth_k));
    VEA_TRY(vea_read_switch(&recipe, "smooth_v", &arithmetic->smooth_v));
    VEA_TRY(vea_read_switch(&recipe, "balance", &arithmetic->balance));
    VEA_TRY(vea_read_switch(&recipe, "rotate", &arithmetic->rotate));
    VEA_TRY(vea_read_switch(&recipe, "rotate_v", &arithmetic->rotate_v));
    VEA_TRY(take_exact(vea_find_part(&recipe, "exact"), arithmetic));
    VEA_TRY(take_rope(vea_find_part(&recipe, "before_rope"), &arithmetic->rope));
    VEA_TRY(take_skip(vea_find_part(&recipe, "skip"), arithmetic));
    return take_smooth_q(&recipe, arithmetic);
}

void vea_leave_exact(vea_arithmetic *arithmetic, uint32_t stages) {
    const vea_rounder off = {0};
    arithmetic->q = stages & VEA_RECIPE_Q ? off : arithmetic->q;
    arithmetic->k = stages & VEA_RECIPE_K ? off : arithmetic->k;
    arithmetic->p = stages & VEA_RECIPE_P ? off : arithmetic->p;
    arithmetic->v = stages & VEA_RECIPE_V ? off : arithmetic->v;
    arithmetic->output = stages & VEA_RECIPE_OUTPUT ? off : arithmetic->output;
    arithmetic->terms = stages & VEA_RECIPE_P ? 0 : arithmetic->terms;
    arithmetic->skip_rows = stages & VEA_RECIPE_SKIP ? 0 : arithmetic->skip_rows;
    if (stages & VEA_RECIPE_ACCUMULATE) {
        arithmetic->accumulator = off;
        arithmetic->step = arithmetic->flush = arithmetic->tile_keys;
    }
}

/* Whether a scale takes in rows beyond each so many.  */
static bool reaches_past(const vea_rounder *rounder, int32_t rows) {
    const vea_blocks *widest = rounder->has_outer ? &rounder->outer : &rounder->inner;
    return rounder->scale != VEA_NO_SCALE && (widest->rows == 0 || rows == 0 || rows % widest->rows != 0);
}

/* See vea_recipe_info. */
static const char *field_that_looks_ahead(const vea_arithmetic *arithmetic) {
    const int32_t block = arithmetic->exact.is_on ? arithmetic->exact.block : 1;
    const struct {
        const char *name;
        bool looks_ahead;
    } fields[] = {{"q", reaches_past(&arithmetic->q, 1)},
                  {"k", reaches_past(&arithmetic->k, block)},
                  {"p", vea_surveys_p(&arithmetic->p)},
                  {"v", reaches_past(&arithmetic->v, block)},
                  {"output", reaches_past(&arithmetic->output, 1)},
                  {"smooth_q", arithmetic->smooth_q},
                  {"smooth_k", arithmetic->smooth_k},
                  {"smooth_v", arithmetic->smooth_v},
                  {"balance", arithmetic->balance},
                  {"skip", arithmetic->skip_rows > 1}};
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++) {
        if (fields[i].looks_ahead)
            return fields[i].name;
    }
    return NULL;
}

vea_status vea_recipe_describe(const vea_field *recipe, int32_t head_dim, vea_recipe_info *info) {
    vea_codebooks codebooks;
    vea_arithmetic arithmetic;
    VEA_CHECK_GIVEN(info);
    if (head_dim < 1)
        return vea_fail(VEA_INVALID, "head_dim must be at least 1, not %d", head_dim);
    VEA_TRY(vea_arithmetic_of(recipe, &codebooks, &arithmetic));
    *info = (vea_recipe_info){.q = vea_describe_rounder(&arithmetic.q, head_dim),
                              .k = vea_describe_rounder(&arithmetic.k, head_dim),
                              .p = vea_describe_rounder(&arithmetic.p, arithmetic.tile_keys),
                              .v = vea_describe_rounder(&arithmetic.v, head_dim),
                              .tile_keys = arithmetic.tile_keys,
                              .looks_ahead = field_that_looks_ahead(&arithmetic)};
    return VEA_OK;
}
