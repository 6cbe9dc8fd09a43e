/* The descriptor of a user's kernel. */
#ifndef VEA_VARIANTS_USER_KERNEL_H
#define VEA_VARIANTS_USER_KERNEL_H

#include "variants/variant.h"

/* Checks a kernel and describes it. The descriptor is never freed: a caller may hold a variant for good. */
vea_status vea_describe_user_kernel(const vea_user_kernel *kernel, const vea_variant **variant);

#endif
