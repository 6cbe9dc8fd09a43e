#include "files/file.h"

#include "fail.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct allocation {
    struct allocation *next;
    max_align_t memory[];
} allocation;

vea_status vea_file_refuse(const vea_file *file, const char *format, ...) {
    char cause[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    for (char *letter = cause; *letter; letter++)
        if ((unsigned char)*letter < ' ' || *letter == 0x7f)
            *letter = '?';
    return vea_fail(VEA_INVALID, "%s: %s", file->path, cause);
}

vea_status vea_file_allocate(vea_file *file, size_t bytes, void **memory) {
    allocation *fresh = calloc(1, sizeof *fresh + bytes);
    if (!fresh)
        return vea_fail(VEA_OUT_OF_MEMORY, "%s: no memory for %zu bytes of its header", file->path, bytes);
    fresh->next = file->allocations;
    file->allocations = fresh;
    *memory = fresh->memory;
    return VEA_OK;
}

vea_status vea_file_keep_text(vea_file *file, const char *text, const char **copy) {
    void *memory = NULL;
    VEA_TRY(vea_file_allocate(file, strlen(text) + 1, &memory));
    *copy = memcpy(memory, text, strlen(text) + 1);
    return VEA_OK;
}

static vea_status open_regular_file(vea_file *file) {
    file->descriptor = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a FIFO would block */
    if (file->descriptor < 0 || fstat(file->descriptor, &file->status) != 0)
        return vea_fail(VEA_IO_ERROR, "cannot open %s: %s", file->path, strerror(errno));
    if (!S_ISREG(file->status.st_mode))
        return vea_fail(VEA_IO_ERROR, "cannot open %s: it is %s, not a file", file->path,
                        S_ISDIR(file->status.st_mode) ? "a directory" : "a pipe or device");
    file->info.bytes = file->status.st_size;
    return VEA_OK;
}

vea_status vea_file_new(const char *path, vea_file **file) {
    const size_t path_bytes = strlen(path) + 1;
    vea_file *fresh = calloc(1, sizeof *fresh + path_bytes);
    if (!fresh)
        return vea_fail(VEA_OUT_OF_MEMORY, "no memory to open %s", path);
    fresh->path = memcpy(fresh + 1, path, path_bytes);
    const vea_status status = open_regular_file(fresh);
    if (status == VEA_OK)
        *file = fresh;
    else
        vea_file_free(fresh);
    return status;
}

void vea_file_free(vea_file *file) {
    for (allocation *next = file->allocations; next;) {
        allocation *current = next;
        next = next->next;
        free(current);
    }
    if (file->mapping)
        vea_mapping_release(file->mapping);
    if (file->descriptor >= 0)
        close(file->descriptor);
    free(file);
}

static vea_status next_from_file(vea_reader *reader, void *target, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        const ssize_t got =
            pread(reader->file->descriptor, (char *)target + done, bytes - done, (off_t)reader->position);
        if (got == 0)
            return vea_file_refuse(reader->file, "the file is truncated: it ends at byte %" PRId64,
                                   reader->position);
        if (got < 0 && errno != EINTR)
            return vea_fail(VEA_IO_ERROR, "cannot read %s: %s", reader->file->path, strerror(errno));
        if (got > 0) {
            done += (size_t)got;
            reader->position += got;
        }
    }
    return VEA_OK;
}

vea_reader vea_file_reader(vea_file *file, int64_t position) {
    return (vea_reader){.next = next_from_file, .file = file, .position = position};
}

vea_status vea_file_reserve_members(vea_file *file, uint64_t count) {
    if (count > VEA_FILE_MAX_TENSORS)
        return vea_file_refuse(file, "it lists %" PRIu64 " tensors, and the limit is %d", count,
                               VEA_FILE_MAX_TENSORS);
    return vea_file_allocate(file, count * sizeof *file->members, (void **)&file->members);
}

vea_status vea_file_count_header(vea_file *file, uint64_t bytes) {
    if (bytes > (uint64_t)(VEA_FILE_MAX_HEADER_BYTES - file->header_bytes))
        return vea_file_refuse(file, "its header is too large: %" PRIu64 " bytes, and the limit is %d",
                               bytes + (uint64_t)file->header_bytes, VEA_FILE_MAX_HEADER_BYTES);
    file->header_bytes += (int64_t)bytes;
    return VEA_OK;
}

vea_status vea_member_set_type(const vea_file *file, vea_member *member, const vea_stored_type *type,
                               int64_t element_bits) {
    vea_file_entry *entry = &member->entry;
    int64_t product = 1; /* of the sizes but zeros: an empty tensor's strides must fit too */
    bool empty = false, overflow = false;
    for (int32_t axis = 0; axis < entry->rank; axis++) {
        empty |= entry->shape[axis] == 0;
        if (entry->shape[axis] != 0)
            overflow |= __builtin_mul_overflow(product, entry->shape[axis], &product);
    }
    int64_t bits = 0;
    if (overflow || product > INT64_C(1) << 53 || __builtin_mul_overflow(product, element_bits, &bits))
        return vea_file_refuse(file, "the shape of \"%.200s\" is too large: its size overflows", entry->name);
    if (!empty && bits % 8 != 0)
        return vea_file_refuse(file, "the elements of \"%.200s\" do not fill whole bytes", entry->name);
    member->count = empty ? 0 : product;
    member->type = type;
    entry->bytes = empty ? 0 : bits / 8;
    if (type) {
        entry->stored_type = type->name;
        entry->dtype = type->dtype;
        entry->element_bytes = type->bits / 8;
    }
    return VEA_OK;
}

static int by_name(const void *left, const void *right) {
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

static int by_place(const void *left, const void *right) {
    const vea_member *a = left, *b = right;
    if (a->extent_from != b->extent_from)
        return a->extent_from < b->extent_from ? -1 : 1;
    if (a->extent_to != b->extent_to)
        return a->extent_to < b->extent_to ? -1 : 1;
    return strcmp(a->entry.name, b->entry.name);
}

vea_status vea_file_check_members(vea_file *file) {
    const size_t count = (size_t)file->info.entry_count;
    const char **names = NULL;
    VEA_TRY(vea_file_allocate(file, count * sizeof *names, (void **)&names));
    for (size_t i = 0; i < count; i++)
        names[i] = file->members[i].entry.name;
    qsort(names, count, sizeof *names, by_name);
    for (size_t i = 1; i < count; i++)
        if (strcmp(names[i - 1], names[i]) == 0)
            return vea_file_refuse(file, "duplicate name: \"%.200s\" stands twice", names[i]);

    qsort(file->members, count, sizeof *file->members, by_place);
    const vea_member *previous = NULL;
    for (const vea_member *member = file->members; member < file->members + count; member++) {
        if (member->extent_from == member->extent_to)
            continue;
        if (previous && member->extent_from < previous->extent_to)
            return vea_file_refuse(file, "the bytes of \"%.200s\" and \"%.200s\" overlap",
                                   previous->entry.name, member->entry.name);
        previous = member;
    }
    return VEA_OK;
}
