/* Turning a file's member into a tensor: read at once, mapped, or converted from the mapping as it is used.
 */
#include "fail.h"
#include "files/formats.h"
#include "tensor/storage.h"
#include "tensor/view.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { PIECE_ELEMENTS = 1 << 14 };

struct vea_file_link {
    vea_mapping *mapping;
    /* The rest serves only elements that cannot be used where they lie. */
    const vea_stored_type *type;
    bool big_endian;
    const uint8_t *stored;
    int64_t count;
    uint8_t *converted; /* takes up memory only where it has been written */
    bool piece_is_ready[];
};

static size_t converted_bytes(const vea_file_link *link) {
    return (size_t)link->count * (size_t)vea_dtype_size(link->type->dtype);
}

static void release_link(void *context) {
    vea_file_link *link = context;
    if (link->converted)
        munmap(link->converted, converted_bytes(link));
    vea_mapping_release(link->mapping);
    free(link);
}

static vea_status refuse_large_value(const char *path) {
    return vea_fail(VEA_UNSUPPORTED,
                    "%s holds a u64 of 2^63 or more, which no dtype of vea's can hold; "
                    "loading it with the dtype i64 keeps its bits",
                    path);
}

static vea_status convert_range(vea_file_link *link, int64_t first, int64_t last) {
    const int64_t stored_size = link->type->bits / 8, size = vea_dtype_size(link->type->dtype);
    for (int64_t piece = first / PIECE_ELEMENTS; piece <= last / PIECE_ELEMENTS; piece++) {
        if (link->piece_is_ready[piece])
            continue;
        if (vea_interrupt_requested())
            return vea_fail(VEA_INTERRUPTED, "interrupted");
        const int64_t from = piece * PIECE_ELEMENTS, left = link->count - from;
        if (!vea_convert_stored(link->type, link->big_endian, link->stored + from * stored_size,
                                (size_t)(left < PIECE_ELEMENTS ? left : PIECE_ELEMENTS),
                                link->converted + from * size))
            return refuse_large_value(vea_mapping_path(link->mapping));
        link->piece_is_ready[piece] = true;
    }
    return VEA_OK;
}

/* Splits the view along its widest stride until no whole piece can lie between its elements. */
static vea_status convert_view(vea_file_link *link, const vea_tensor *view) {
    const int64_t size = vea_dtype_size(view->dtype), own_size = vea_dtype_size(link->type->dtype);
    int64_t span = size, widest_step = 0;
    int32_t widest = 0;
    for (int32_t axis = 0; axis < view->rank; axis++) {
        if (view->shape[axis] == 0)
            return VEA_OK;
        span += (view->shape[axis] - 1) * view->stride[axis] * size;
        if (view->shape[axis] > 1 && view->stride[axis] * size > widest_step) {
            widest_step = view->stride[axis] * size;
            widest = axis;
        }
    }
    const int64_t from = (const uint8_t *)view->data - link->converted;
    if (widest_step <= PIECE_ELEMENTS * own_size)
        return convert_range(link, from / own_size, (from + span - 1) / own_size);
    vea_tensor part = *view;
    part.shape[widest] = 1;
    for (int64_t index = 0; index < view->shape[widest]; index++) {
        part.data = link->converted + from + index * widest_step;
        VEA_TRY(convert_view(link, &part));
    }
    return VEA_OK;
}

vea_status vea_file_prepare(vea_file_link *link, const vea_tensor *view) {
    if (link->converted)
        VEA_TRY(convert_view(link, view));
    return vea_mapping_check(link->mapping);
}

static bool usable_in_place(const vea_member *member, const vea_stored_type *type) {
    return type->conversion == VEA_SAME_BITS && !member->entry.big_endian &&
           (member->offset + member->header_bytes) % (type->bits / 8) == 0;
}

static vea_status map_member(vea_file *file, const vea_member *member, const vea_stored_type *type,
                             vea_tensor *tensor, vea_file_link **made) {
    VEA_TRY(vea_tensor_layout(type->dtype, vea_host, member->entry.rank, member->entry.shape, tensor));
    if (!file->mapping)
        VEA_TRY(vea_mapping_new(file->path, file->descriptor, &file->status, &file->mapping));
    const bool in_place = usable_in_place(member, type);
    vea_file_link *link =
        calloc(1, sizeof *link + (in_place ? 0 : (size_t)member->count / PIECE_ELEMENTS + 1));
    if (!link)
        return vea_fail(VEA_OUT_OF_MEMORY, "no memory to map %s", file->path);
    vea_mapping_retain(file->mapping);
    uint8_t *data = vea_mapping_bytes(file->mapping) + member->offset + member->header_bytes;
    *link = (vea_file_link){file->mapping, type, member->entry.big_endian, data, member->count, NULL};
    if (!in_place) {
        const size_t bytes = converted_bytes(link);
        data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (data == MAP_FAILED) {
            release_link(link);
            return vea_fail(VEA_OUT_OF_MEMORY, "no memory for the %zu bytes of a tensor of %s", bytes,
                            file->path);
        }
        link->converted = data;
    }
    VEA_TRY(vea_storage_adopt(release_link, link, converted_bytes(link), &tensor->storage));
    tensor->data = data;
    if (made)
        *made = link;
    return VEA_OK;
}

static vea_status read_elements(vea_reader *reader, const vea_member *member, const vea_stored_type *type,
                                uint8_t *target) {
    uint8_t stored[PIECE_ELEMENTS * sizeof(uint64_t)];
    for (int64_t from = 0; from < member->count; from += PIECE_ELEMENTS) {
        const int64_t left = member->count - from;
        const size_t count = (size_t)(left < PIECE_ELEMENTS ? left : PIECE_ELEMENTS);
        if (vea_interrupt_requested())
            return vea_fail(VEA_INTERRUPTED, "interrupted");
        VEA_TRY(reader->next(reader, stored, count * (size_t)type->bits / 8));
        if (!vea_convert_stored(type, member->entry.big_endian, stored, count,
                                target + from * vea_dtype_size(type->dtype)))
            return refuse_large_value(reader->file->path);
    }
    return VEA_OK;
}

static vea_status fill_from_file(vea_file *file, const vea_member *member, const vea_stored_type *type,
                                 uint8_t *target) {
    vea_reader reader = vea_file_reader(file, member->offset + member->header_bytes);
    if (file->info.format == VEA_NPZ)
        VEA_TRY(vea_npz_open_elements(file, member, &reader));
    return read_elements(&reader, member, type, target);
}

static vea_status copy_member(vea_file *file, const vea_member *member, const vea_stored_type *type,
                              vea_tensor *tensor) {
    const vea_status made =
        vea_tensor_new(type->dtype, vea_host, member->entry.rank, member->entry.shape, tensor);
    if (made != VEA_OK)
        return vea_fail(made, "%s: %s", file->path, vea_last_error());
    const vea_status status = fill_from_file(file, member, type, tensor->data);
    if (status != VEA_OK)
        vea_tensor_release(tensor);
    return status;
}

static vea_status choose_type(const vea_file *file, const vea_member *member, vea_dtype as,
                              const vea_stored_type **type) {
    const vea_file_entry *entry = &member->entry;
    *type = as == VEA_ABSENT ? member->type : vea_stored_type_of_dtype(as);
    if (!*type || (*type)->dtype == VEA_ABSENT)
        return vea_file_refuse(file, "\"%.200s\" holds %s, for which vea has no dtype", entry->name,
                               entry->stored_type);
    if ((*type)->bits != 8 * entry->element_bytes)
        return vea_file_refuse(file, "\"%.200s\" holds %s, which cannot be taken for %s: their sizes differ",
                               entry->name, entry->stored_type, (*type)->name);
    return VEA_OK;
}

vea_status vea_file_read(vea_file *file, int32_t index, vea_dtype as, vea_tensor *tensor,
                         vea_file_link **link) {
    if (link)
        *link = NULL;
    if (!vea_file_entry_at(file, index))
        return vea_file_refuse(file, "it has no tensor number %" PRId32, index);
    const vea_member *member = &file->members[index];
    const vea_stored_type *type = NULL;
    VEA_TRY(choose_type(file, member, as, &type));
    const bool mapped = file->info.bytes > VEA_FILE_MAP_ABOVE_BYTES && !member->entry.compressed &&
                        member->count > PIECE_ELEMENTS && (link || usable_in_place(member, type));
    VEA_TRY(mapped ? map_member(file, member, type, tensor, link) : copy_member(file, member, type, tensor));
    if (member->entry.column_major && member->count > 0)
        for (int32_t axis = 0; axis < tensor->rank; axis++)
            tensor->stride[axis] = axis ? tensor->stride[axis - 1] * tensor->shape[axis - 1] : 1;
    return VEA_OK;
}
