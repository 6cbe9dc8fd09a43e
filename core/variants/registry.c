/* The table of variants: the built-in ones, then users' kernels. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fail.h"
#include "tensor/argument.h"
#include "variants/user_kernel.h"

static const vea_variant *const built_in[] = {&vea_reference, &vea_pipelined, &vea_hopper, &vea_hopper_qk16};
enum { BUILT_IN_COUNT = sizeof built_in / sizeof built_in[0] };

/* Never freed: a caller may hold a variant for good, even after another has taken its name. */
typedef struct user_entry {
    const vea_variant *variant;
    struct user_entry *next, *replaced;
} user_entry;

static user_entry *user_entries;
static pthread_mutex_t user_lock = PTHREAD_MUTEX_INITIALIZER;

const vea_variant *vea_variant_at(int32_t index) {
    if (index < BUILT_IN_COUNT)
        return index < 0 ? NULL : built_in[index];
    pthread_mutex_lock(&user_lock);
    const user_entry *user = user_entries;
    for (int32_t at = BUILT_IN_COUNT; user && at < index; at++)
        user = user->next;
    pthread_mutex_unlock(&user_lock);
    return user ? user->variant : NULL;
}

int32_t vea_variant_count(void) {
    int32_t count = 0;
    while (vea_variant_at(count))
        count++;
    return count;
}

const vea_variant *vea_variant_default(void) {
    return &vea_hopper;
}

vea_status vea_variant_find(const char *name, const vea_variant **variant) {
    char known[256] = "";
    for (int32_t index = 0; (*variant = vea_variant_at(index)); index++) {
        if (name && strcmp((*variant)->info.name, name) == 0)
            return VEA_OK;
        const size_t used = strlen(known);
        (void)snprintf(known + used, sizeof known - used, "%s%s", used ? ", " : "", (*variant)->info.name);
    }
    return vea_fail(VEA_INVALID, "unknown variant '%s' (the variants are %s)", name ? name : "", known);
}

static vea_status check_name(const vea_user_kernel *kernel) {
    if (!kernel->name || !kernel->name[0] || !kernel->entry || !kernel->like || !kernel->clock_roles)
        return vea_fail(VEA_INVALID,
                        "a kernel needs a name, an entry point, clock roles and a variant that it is like");
    for (int32_t index = 0; index < BUILT_IN_COUNT; index++)
        if (strcmp(built_in[index]->info.name, kernel->name) == 0)
            return vea_fail(VEA_INVALID, "'%s' is a built-in variant: give the kernel another name",
                            kernel->name);
    return VEA_OK;
}

vea_status vea_variant_register(const vea_user_kernel *kernel, const vea_variant **variant) {
    VEA_CHECK_GIVEN(kernel);
    VEA_TRY(check_name(kernel));
    user_entry *user = calloc(1, sizeof *user);
    const vea_status status =
        user ? vea_describe_user_kernel(kernel, &user->variant)
             : vea_fail(VEA_OUT_OF_MEMORY, "out of memory for kernel '%s'", kernel->name);
    if (!user || status != VEA_OK) {
        free(user);
        return status;
    }
    pthread_mutex_lock(&user_lock);
    user_entry **place = &user_entries;
    while (*place && strcmp((*place)->variant->info.name, kernel->name) != 0)
        place = &(*place)->next;
    user->replaced = *place;
    user->next = *place ? (*place)->next : NULL;
    *place = user;
    pthread_mutex_unlock(&user_lock);
    *variant = user->variant;
    return VEA_OK;
}
