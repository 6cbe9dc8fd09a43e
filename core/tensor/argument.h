/* Checks of a caller's arguments, with messages that name them. */
#ifndef VEA_TENSOR_ARGUMENT_H
#define VEA_TENSOR_ARGUMENT_H

#include "fail.h"
#include "vea.h"

enum { VEA_MAX_AXIS = 1 << 30 }; /* leaves room in 32 bits for padding and for a row plus a key */

#define VEA_CHECK_GIVEN(pointer) VEA_TRY((pointer) ? VEA_OK : vea_fail(VEA_INVALID, #pointer " is NULL"))

/* A sound view that is not empty, and then: of floats; of this dtype; of this dtype and shape. */
vea_status vea_check_floats(const char *name, const vea_tensor *tensor);
vea_status vea_check_typed(const char *name, const vea_tensor *tensor, vea_dtype dtype);
vea_status vea_check_tensor(const char *name, const vea_tensor *tensor, vea_dtype dtype, int32_t rank,
                            const int64_t *shape);

vea_status vea_check_shape(const char *name, const vea_tensor *tensor, int32_t rank, const int64_t *shape);

/* A tensor that will be written: it must share no memory with `input`, nor with itself. */
vea_status vea_check_apart(const char *name, const vea_tensor *output, const char *input_name,
                           const vea_tensor *input);

#endif
