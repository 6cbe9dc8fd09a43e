/* Reading the fields that a user wrote. Each reader leaves its result alone if the field is absent. */
#ifndef VEA_RECIPE_FIELDS_H
#define VEA_RECIPE_FIELDS_H

#include "vea.h"

typedef struct vea_table {
    const vea_field *field;
    char prefix[24]; /* starts each message, such as "k: " */
} vea_table;

/* Refuses anything but a table whose names are all among `names`, which ends with NULL. With a `label` the
 * table is a part of a recipe. */
vea_status vea_open_table(const vea_field *field, const char *label, const char *const *names,
                          vea_table *table);

/* NULL if it is absent. */
const vea_field *vea_find_field(const vea_table *table, const char *name);

/* NULL if it is absent or false, which removes a field of a base. */
const vea_field *vea_find_part(const vea_table *table, const char *name);

/* Fails with "NAME must be WANTED, not VALUE". */
vea_status vea_refuse_value(const char *name, const vea_field *value, const char *wanted);
vea_status vea_refuse_field(const vea_table *table, const char *name, const char *wanted);

vea_status vea_read_switch(const vea_table *table, const char *name, int32_t *value);
vea_status vea_read_text(const vea_table *table, const char *name, const char **value);
vea_status vea_read_number(const vea_table *table, const char *name, double least, double most,
                           double *value);
vea_status vea_read_integer(const vea_table *table, const char *name, int32_t least, int32_t most,
                            int32_t *value);

/* Gives the place of the field's text among `choices`, which ends with NULL. */
vea_status vea_read_choice(const vea_table *table, const char *name, const char *const *choices,
                           int32_t *value);

/* Two integers from 0 to 2^30. `form` names them for the message. */
vea_status vea_read_pair(const vea_table *table, const char *name, const char *form, int32_t *first,
                         int32_t *second);

/* Copies a list of `least` to `most` finite numbers and gives their count, or gives 0 for anything else. */
int32_t vea_read_numbers(const vea_field *field, int32_t least, int32_t most, double *numbers);

#endif
