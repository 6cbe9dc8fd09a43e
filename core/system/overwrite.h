/* The rule of what a write may replace; core/vea/output.h states it. */
#ifndef VEA_SYSTEM_OVERWRITE_H
#define VEA_SYSTEM_OVERWRITE_H

#include "vea.h"

#include <limits.h>

/* The absolute path, free of links, of the file that a write would make or replace. Sets errno on failure. */
bool vea_resolve_path(const char *path, char resolved[PATH_MAX]);

/* Refuses to replace what the rule protects. `path` is absent or a regular file. */
vea_status vea_may_replace(const char *path, const char *kind);

/* Fails because the file holds the kind `held`. */
vea_status vea_refuse_kind(const char *path, const char *held, const char *kind);

#endif
