/* Numbers from the environment, with which tests reach every path. */
#ifndef VEA_SYSTEM_SETTING_H
#define VEA_SYSTEM_SETTING_H

#include <stdlib.h>

#include "fail.h"

/* Leaves `value` as it is unless the variable is set. */
static inline vea_status vea_read_setting(const char *name, int32_t most, int32_t *value) {
    const char *text = getenv(name);
    if (!text || !*text)
        return VEA_OK;
    char *end;
    const long number = strtol(text, &end, 10);
    if (*end || number < 0 || number > most)
        return vea_fail(VEA_INVALID, "%s must be a whole number from 0 to %d", name, most);
    *value = (int32_t)number;
    return VEA_OK;
}

#endif
