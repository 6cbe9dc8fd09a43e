#include "recipe/fields.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "cpu/tasks.h"
#include "fail.h"
#include "tensor/argument.h"

enum { LONGEST_NAME = 32, MOST_SHOWN_ITEMS = 4 };

typedef struct text {
    char letters[320];
} text;

__attribute__((format(printf, 2, 3))) static void append(text *words, const char *format, ...) {
    const size_t length = strlen(words->letters);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(words->letters + length, sizeof words->letters - length, format, arguments);
    va_end(arguments);
}

/* Control characters would break the message's line. */
static void append_quoted(text *words, const char *source) {
    append(words, "\"");
    for (int32_t i = 0; source[i] && i < LONGEST_NAME; i++)
        append(words, "%c", source[i] >= ' ' && source[i] <= '~' ? source[i] : '?');
    append(words, "\"");
}

static void append_item(text *words, const vea_field *field) {
    if (field->kind == VEA_FIELD_TEXT)
        append_quoted(words, field->text);
    else if (field->kind == VEA_FIELD_NUMBER)
        append(words, "%.16g", field->number);
    else
        append(words, "%.60s",
               field->kind == VEA_FIELD_BOOLEAN    ? (field->number ? "true" : "false")
               : field->kind == VEA_FIELD_FUNCTION ? "a function"
               : field->kind == VEA_FIELD_OTHER    ? field->text
                                                   : "a table");
}

static text shown(const vea_field *field) {
    text words = {""};
    if (field->kind != VEA_FIELD_LIST) {
        append_item(&words, field);
        return words;
    }
    append(&words, "[");
    for (int32_t i = 0; i < vea_min(field->count, MOST_SHOWN_ITEMS); i++) {
        append(&words, "%s", i ? ", " : "");
        append_item(&words, &field->items[i]);
    }
    append(&words, "%s]", field->count > MOST_SHOWN_ITEMS ? ", ..." : "");
    return words;
}

static int32_t edit_distance(const char *typed, const char *name) {
    const int32_t length = (int32_t)strnlen(name, LONGEST_NAME);
    int32_t row[LONGEST_NAME + 1];
    for (int32_t j = 0; j <= LONGEST_NAME; j++)
        row[j] = j;
    for (int32_t i = 0; typed[i] && i < LONGEST_NAME; i++) {
        int32_t diagonal = row[0]++;
        for (int32_t j = 1; j <= length; j++) {
            const int32_t replaced = diagonal + (typed[i] != name[j - 1]);
            diagonal = row[j];
            row[j] = vea_min(replaced, vea_min(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

static int32_t place_among(const char *name, const char *const *names) {
    for (int32_t place = 0; names[place]; place++) {
        if (strcmp(name, names[place]) == 0)
            return place;
    }
    return -1;
}

static vea_status refuse_name(const vea_table *table, const char *name, const char *const *names) {
    const char *nearest = "";
    text words = {""};
    for (const char *const *known = names; *known; known++)
        nearest = !*nearest || edit_distance(name, *known) < edit_distance(name, nearest) ? *known : nearest;
    append_quoted(&words, name);
    if (2 * edit_distance(name, nearest) <= (int32_t)strlen(nearest))
        append(&words, "; did you mean \"%s\"?", nearest);
    for (const char *const *known = names; *known; known++)
        append(&words, "%s%s", known == names ? " (choose from " : ", ", *known);
    return vea_fail(VEA_INVALID, "%sunknown field %s)", table->prefix, words.letters);
}

vea_status vea_refuse_value(const char *name, const vea_field *value, const char *wanted) {
    return vea_fail(VEA_INVALID, "%s must be %s, %s%s", name, wanted, value ? "not " : "and is missing",
                    value ? shown(value).letters : "");
}

vea_status vea_open_table(const vea_field *field, const char *label, const char *const *names,
                          vea_table *table) {
    VEA_CHECK_GIVEN(field);
    *table = (vea_table){.field = field};
    if (label)
        snprintf(table->prefix, sizeof table->prefix, "%s: ", label);
    if (field->kind != VEA_FIELD_TABLE)
        return vea_fail(VEA_INVALID, "%s must be a table of fields such as %s, not %s",
                        label ? label : "a recipe", names[0], shown(field).letters);
    for (int32_t i = 0; i < field->count; i++) {
        if (place_among(field->items[i].name, names) < 0)
            return refuse_name(table, field->items[i].name, names);
    }
    return VEA_OK;
}

const vea_field *vea_find_field(const vea_table *table, const char *name) {
    for (int32_t i = 0; i < table->field->count; i++) {
        if (strcmp(table->field->items[i].name, name) == 0)
            return &table->field->items[i];
    }
    return NULL;
}

const vea_field *vea_find_part(const vea_table *table, const char *name) {
    const vea_field *field = vea_find_field(table, name);
    return field && field->kind == VEA_FIELD_BOOLEAN && field->number == 0 ? NULL : field;
}

vea_status vea_refuse_field(const vea_table *table, const char *name, const char *wanted) {
    text path = {""};
    append(&path, "%s%s", table->prefix, name);
    return vea_refuse_value(path.letters, vea_find_field(table, name), wanted);
}

vea_status vea_read_switch(const vea_table *table, const char *name, int32_t *value) {
    const vea_field *field = vea_find_field(table, name);
    if (field && field->kind != VEA_FIELD_BOOLEAN)
        return vea_refuse_field(table, name, "true or false");
    *value = field ? field->number != 0 : *value;
    return VEA_OK;
}

vea_status vea_read_text(const vea_table *table, const char *name, const char **value) {
    const vea_field *field = vea_find_field(table, name);
    if (field && field->kind != VEA_FIELD_TEXT)
        return vea_refuse_field(table, name, "a string");
    *value = field ? field->text : *value;
    return VEA_OK;
}

static bool lies_within(const vea_field *field, double least, double most) {
    return field->kind == VEA_FIELD_NUMBER && field->number >= least && field->number <= most;
}

static bool is_integer(const vea_field *field, int32_t least, int32_t most) {
    return lies_within(field, least, most) && field->number == floor(field->number);
}

vea_status vea_read_number(const vea_table *table, const char *name, double least, double most,
                           double *value) {
    const vea_field *field = vea_find_field(table, name);
    if (field && !lies_within(field, least, most)) {
        text wanted = {""};
        append(&wanted, "a number from %g to %g", least, most);
        return vea_refuse_field(table, name, wanted.letters);
    }
    *value = field ? field->number : *value;
    return VEA_OK;
}

vea_status vea_read_integer(const vea_table *table, const char *name, int32_t least, int32_t most,
                            int32_t *value) {
    const vea_field *field = vea_find_field(table, name);
    if (field && !is_integer(field, least, most)) {
        text wanted = {""};
        append(&wanted, "an integer from %d to %d", least, most);
        return vea_refuse_field(table, name, wanted.letters);
    }
    *value = field ? (int32_t)field->number : *value;
    return VEA_OK;
}

vea_status vea_read_choice(const vea_table *table, const char *name, const char *const *choices,
                           int32_t *value) {
    const vea_field *field = vea_find_field(table, name);
    const int32_t place = !field                          ? *value
                          : field->kind == VEA_FIELD_TEXT ? place_among(field->text, choices)
                                                          : -1;
    if (field && place < 0) {
        text wanted = {""};
        for (const char *const *choice = choices; *choice; choice++)
            append(&wanted, "%s\"%s\"", choice == choices ? "" : choice[1] ? ", " : " or ", *choice);
        return vea_refuse_field(table, name, wanted.letters);
    }
    *value = place;
    return VEA_OK;
}

vea_status vea_read_pair(const vea_table *table, const char *name, const char *form, int32_t *first,
                         int32_t *second) {
    const vea_field *field = vea_find_field(table, name);
    if (!field)
        return VEA_OK;
    if (field->kind != VEA_FIELD_LIST || field->count != 2 ||
        !is_integer(&field->items[0], 0, VEA_MAX_AXIS) || !is_integer(&field->items[1], 0, VEA_MAX_AXIS)) {
        text wanted = {""};
        append(&wanted, "two integers from 0 to 2^30, %s", form);
        return vea_refuse_field(table, name, wanted.letters);
    }
    *first = (int32_t)field->items[0].number;
    *second = (int32_t)field->items[1].number;
    return VEA_OK;
}

int32_t vea_read_numbers(const vea_field *field, int32_t least, int32_t most, double *numbers) {
    if (field->kind != VEA_FIELD_LIST || field->count < least || field->count > most)
        return 0;
    for (int32_t i = 0; i < field->count; i++) {
        if (field->items[i].kind != VEA_FIELD_NUMBER || !isfinite(field->items[i].number))
            return 0;
        numbers[i] = field->items[i].number;
    }
    return field->count;
}
