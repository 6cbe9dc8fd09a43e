#include "files/mapping.h"

#include "fail.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* The signal handler iterators these without a lock, so they are used again and never freed. */
struct vea_mapping {
    vea_mapping *next;
    uint8_t *_Atomic bytes; /* NULL while the slot is free */
    _Atomic size_t size;
    atomic_int references;
    atomic_bool cut_short;
    struct stat status;
    char *path;
};

enum { FILLER_BYTES = 1 << 22 };

static vea_mapping *_Atomic mappings;
static pthread_mutex_t mappings_lock = PTHREAD_MUTEX_INITIALIZER;
static struct sigaction earlier_action;
static int filler = -1; /* a file of all-ones bytes, which any number of lost pages can share */

static bool replace_lost_pages(const uint8_t *address) {
    for (vea_mapping *mapping = mappings; mapping; mapping = mapping->next) {
        uint8_t *bytes = mapping->bytes;
        const size_t offset = (uintptr_t)address - (uintptr_t)bytes, size = mapping->size;
        if (!bytes || offset >= size)
            continue;
        mapping->cut_short = true;
        const size_t from = offset / FILLER_BYTES * FILLER_BYTES;
        const size_t length = size - from < FILLER_BYTES ? size - from : FILLER_BYTES;
        return mmap(bytes + from, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE,
                    filler, 0) != MAP_FAILED;
    }
    return false;
}

static void on_bus_error(int number, siginfo_t *details, void *context) {
    const int saved_errno = errno;
    const bool mended = details->si_code == BUS_ADRERR && replace_lost_pages(details->si_addr);
    errno = saved_errno;
    if (mended)
        return;
    if (earlier_action.sa_flags & SA_SIGINFO) {
        earlier_action.sa_sigaction(number, details, context);
    } else {
        sigaction(SIGBUS, &earlier_action, NULL);
        raise(SIGBUS);
    }
}

static bool guard_against_truncation(void) {
    if (filler >= 0)
        return true;
    const int descriptor = memfd_create("vea-filler", MFD_CLOEXEC);
    uint8_t ones[4096];
    memset(ones, 0xff, sizeof ones);
    for (size_t done = 0; done < FILLER_BYTES; done += sizeof ones) {
        if (descriptor < 0)
            return false;
        if (write(descriptor, ones, sizeof ones) != sizeof ones) {
            close(descriptor);
            return false;
        }
    }
    filler = descriptor;
    const struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO};
    return sigaction(SIGBUS, &action, &earlier_action) == 0;
}

static vea_mapping *free_slot(void) {
    for (vea_mapping *slot = mappings; slot; slot = slot->next)
        if (!slot->bytes)
            return slot;
    vea_mapping *slot = calloc(1, sizeof *slot);
    if (slot) {
        slot->next = mappings;
        mappings = slot;
    }
    return slot;
}

static vea_status map_into_slot(const char *path, int descriptor, const struct stat *status,
                                vea_mapping **mapping) {
    const size_t size = (size_t)status->st_size;
    vea_mapping *slot = guard_against_truncation() ? free_slot() : NULL;
    char *full_path = slot ? realpath(path, NULL) : NULL;
    if (slot && !full_path)
        full_path = strdup(path); /* deleted since it was opened */
    void *bytes = full_path
                      ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor, 0)
                      : MAP_FAILED;
    if (bytes == MAP_FAILED) {
        const int cause = errno;
        free(full_path);
        return vea_fail(cause == ENOMEM ? VEA_OUT_OF_MEMORY : VEA_IO_ERROR,
                        "cannot map the %zu bytes of %s: %s", size, path, strerror(cause));
    }
    slot->size = size;
    slot->references = 1;
    slot->cut_short = false;
    slot->status = *status;
    slot->path = full_path;
    slot->bytes = bytes;
    *mapping = slot;
    return VEA_OK;
}

vea_status vea_mapping_new(const char *path, int descriptor, const struct stat *status,
                           vea_mapping **mapping) {
    pthread_mutex_lock(&mappings_lock);
    const vea_status result = map_into_slot(path, descriptor, status, mapping);
    pthread_mutex_unlock(&mappings_lock);
    return result;
}

void vea_mapping_retain(vea_mapping *mapping) {
    mapping->references++;
}

void vea_mapping_release(vea_mapping *mapping) {
    if (--mapping->references > 0)
        return;
    pthread_mutex_lock(&mappings_lock);
    munmap(atomic_exchange(&mapping->bytes, NULL), mapping->size);
    free(mapping->path);
    pthread_mutex_unlock(&mappings_lock);
}

uint8_t *vea_mapping_bytes(const vea_mapping *mapping) {
    return mapping->bytes;
}

const char *vea_mapping_path(const vea_mapping *mapping) {
    return mapping->path;
}

static bool written_since(const struct stat *then, const struct stat *now) {
    return now->st_dev == then->st_dev && now->st_ino == then->st_ino &&
           (now->st_size != then->st_size || now->st_mtim.tv_sec != then->st_mtim.tv_sec ||
            now->st_mtim.tv_nsec != then->st_mtim.tv_nsec);
}

vea_status vea_mapping_check(const vea_mapping *mapping) {
    struct stat now;
    if (mapping->cut_short || (stat(mapping->path, &now) == 0 && written_since(&mapping->status, &now)))
        return vea_fail(VEA_IO_ERROR,
                        "%s was changed or truncated after it was loaded, and its tensors are mapped from "
                        "it: load it again, and clone what must outlast a change",
                        mapping->path);
    return VEA_OK;
}
