/* Checking what is to be written, and handing it to its format. */
#include "fail.h"
#include "files/formats.h"
#include "files/text.h"
#include "system/atomic_file.h"
#include "system/file_kind.h"
#include "system/overwrite.h"
#include "tensor/view.h"

#include <stdio.h>
#include <string.h>

static vea_status check_tensor(const vea_named_tensor *named) {
    if (!named->name || !vea_is_utf8(named->name))
        return vea_fail(VEA_INVALID, "a tensor's name is not valid UTF-8");
    return vea_tensor_check(&named->tensor, named->name);
}

static vea_status check_contents(const vea_file_contents *contents) {
    const bool has_names = contents->format == VEA_SAFETENSORS || contents->format == VEA_NPZ;
    const int64_t count = (int64_t)contents->tensor_count + contents->metadata_count;
    if (!has_names && contents->tensor_count != 1)
        return vea_fail(VEA_INVALID, "this format holds one tensor, not %d: use .npz or .safetensors",
                        contents->tensor_count);
    if (!has_names && contents->metadata_count > 0)
        return vea_fail(VEA_INVALID, "this format holds no metadata: use .npz or .safetensors");
    if (contents->compress && contents->format != VEA_NPZ)
        return vea_fail(VEA_INVALID, "only a .npz file can be compressed");
    if (count > VEA_FILE_MAX_TENSORS)
        return vea_fail(VEA_INVALID, "a file holds at most %d tensors and metadata values, not %lld",
                        VEA_FILE_MAX_TENSORS, (long long)count);
    for (int32_t i = 0; i < contents->tensor_count; i++)
        VEA_TRY(check_tensor(&contents->tensors[i]));
    for (int32_t i = 0; i < contents->metadata_count; i++)
        if (!vea_is_utf8(contents->metadata[i].key) || !vea_is_utf8(contents->metadata[i].value))
            return vea_fail(VEA_INVALID, "the metadata is not valid UTF-8");
    return VEA_OK;
}

static vea_status put_in_file(vea_writer *writer, const void *bytes, size_t count) {
    return fwrite(bytes, 1, count, writer->handle) == count ? VEA_OK : vea_write_failed(writer->path);
}

static vea_status write_stream(vea_writer *writer, const vea_file_contents *contents) {
    switch (contents->format) {
    case VEA_SAFETENSORS:
        return vea_safetensors_write(writer, contents);
    case VEA_NPY:
        return vea_npy_write(writer, &contents->tensors[0].tensor);
    case VEA_NPZ:
        return vea_npz_write(writer->handle, writer->path, contents);
    case VEA_RAW:
        return vea_write_elements(writer, &contents->tensors[0].tensor);
    default:
        return vea_fail(VEA_INVALID, "there is no file format %d", (int)contents->format);
    }
}

static const char *kind_of(const vea_file_contents *contents) {
    if (contents->format != VEA_SAFETENSORS)
        return contents->format == VEA_NPY ? "npy" : contents->format == VEA_NPZ ? "npz" : "raw";
    for (int32_t i = 0; i < contents->metadata_count; i++)
        if (strcmp(contents->metadata[i].key, "format") == 0)
            return vea_safetensors_kind(contents->metadata[i].value);
    return vea_safetensors_kind(NULL);
}

/* PyTorch and MLX name a layer's matrix so. */
static bool names_a_weight(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot && strcmp(dot, ".weight") == 0;
}

/* Many checkpoints do not say what they are, and pass for plain tensors. Only their names tell. */
static vea_status check_keeps_weights(const char *path, const vea_file_contents *contents) {
    bool writes_weights = strcmp(kind_of(contents), "weights") == 0;
    for (int32_t i = 0; i < contents->tensor_count; i++)
        writes_weights |= names_a_weight(contents->tensors[i].name);
    vea_file *old = NULL;
    if (writes_weights || !vea_file_kind(path) || vea_file_open(path, &old) != VEA_OK)
        return VEA_OK;
    bool has_weights = false;
    for (int32_t i = 0; i < vea_file_describe(old)->entry_count; i++)
        has_weights |= names_a_weight(vea_file_entry_at(old, i)->name);
    vea_file_close(old);
    return has_weights ? vea_refuse_kind(path, "weights", kind_of(contents)) : VEA_OK;
}

vea_status vea_file_write(const char *path, const vea_file_contents *contents) {
    VEA_TRY(check_contents(contents));
    VEA_TRY(check_keeps_weights(path, contents));
    vea_atomic_file *file = NULL;
    VEA_TRY(vea_atomic_open(path, kind_of(contents), &file));
    vea_writer writer = {.put = put_in_file, .handle = vea_atomic_stream(file), .path = path};
    return vea_atomic_close(file, write_stream(&writer, contents));
}
