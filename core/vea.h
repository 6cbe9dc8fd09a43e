/* vea's C interface. The same text is the FFI declaration that Lua reads, so its parts use enums and
 * plain declarations only.
 *
 * A call that can fail returns a vea_status and leaves a message for vea_last_error(). The core never
 * prints or exits.
 *
 * Zero every struct before filling it. A program is compiled with the headers of the library that it loads.
 */
#ifndef VEA_H
#define VEA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "vea/status.h"

#include "vea/tensor.h"

#include "vea/problem.h"

#include "vea/variant.h"

#include "vea/attention.h"
#include "vea/device.h"
#include "vea/files.h"
#include "vea/output.h"

#include "vea/kv_cache.h"
#include "vea/numerics.h"
#include "vea/recipe.h"
#include "vea/user_kernel.h"

#include "vea/analysis.h"

#ifdef __cplusplus
}
#endif

#endif
