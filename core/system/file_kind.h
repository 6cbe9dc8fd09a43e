#ifndef VEA_SYSTEM_FILE_KIND_H
#define VEA_SYSTEM_FILE_KIND_H

#include "vea.h"

/* In any letter case. `extension` has no dot. */
bool vea_has_extension(const char *path, const char *extension);

/* A kind as a message names it, such as "a recording". */
const char *vea_kind_phrase(const char *kind);

/* The kind of a safetensors file whose metadata has this `format`, which may be NULL. */
const char *vea_safetensors_kind(const char *format);

#endif
