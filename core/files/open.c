/* Opening a file, in the format that its first bytes show. */
#include "fail.h"
#include "files/formats.h"
#include "files/zip.h"
#include "system/file_kind.h"

#include <inttypes.h>
#include <string.h>
#include <strings.h>

static vea_status refuse_pickle(const vea_file *file) {
    char quoted[1024], *end = quoted; /* for a shell, between single quotes */
    for (const char *letter = file->path; *letter && end < quoted + sizeof quoted - 5; letter++) {
        if (*letter == '\'')
            end = stpcpy(end, "'\\'");
        *end++ = *letter;
    }
    *end = '\0';
    return vea_fail(VEA_UNSUPPORTED,
                    "%s is a pickle, as torch.save writes, and loading one can run any code. This line "
                    "converts it to safetensors:\n"
                    "python3 -c 'import os, sys, torch, safetensors.torch; p = sys.argv[1]; "
                    "d = torch.load(p, map_location=\"cpu\", weights_only=True); "
                    "d = d if isinstance(d, dict) else dict(enumerate([d] if torch.is_tensor(d) else d)); "
                    "safetensors.torch.save_file({str(k): v.detach().contiguous().clone() for k, v in "
                    "d.items() if torch.is_tensor(v)}, os.path.splitext(p)[0] + \".safetensors\")' '%s'",
                    file->path, quoted);
}

static vea_status parse_archive(vea_file *file) {
    bool is_pickle = false;
    VEA_TRY(vea_npz_parse(file, &is_pickle));
    return is_pickle ? refuse_pickle(file) : VEA_OK;
}

static bool starts_with(const uint8_t *start, const char *magic) {
    return memcmp(start, magic, strlen(magic)) == 0;
}

/* Files that people take for tensors, by how they start. Letter case counts for none. */
static const struct {
    const char *start, *what;
} mistaken_files[] = {
    {"version https://git-lfs", "a Git LFS pointer: `git lfs pull` fetches the data"},
    {"GGUF", "a GGUF file, which holds a model's weights: record the model's attention with vea_torch"},
    {"\x1f\x8b", "compressed with gzip: `gunzip` unpacks it"},
    {"\x28\xb5\x2f\xfd", "compressed with zstd: `unzstd` unpacks it"},
    {"\x89HDF", "an HDF5 file: save its arrays with numpy.savez"},
    {"<!doctype", "an HTML page, as a failed download leaves: fetch the file itself"},
    {"<html", "an HTML page, as a failed download leaves: fetch the file itself"},
    {"<?xml", "an XML page, as a failed download leaves: fetch the file itself"},
};

static const char *mistaken_for_tensors(const char *start) {
    start += strncmp(start, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    start += strspn(start, " \t\r\n");
    for (size_t i = 0; i < sizeof mistaken_files / sizeof *mistaken_files; i++)
        if (strncasecmp(start, mistaken_files[i].start, strlen(mistaken_files[i].start)) == 0)
            return mistaken_files[i].what;
    const bool is_json = start[0] == '{' && start[1 + strspn(start + 1, " \t\r\n")] == '"';
    return is_json ? "JSON text, such as the index of a model's shards: name a .safetensors file" : NULL;
}

static vea_status parse_by_contents(vea_file *file) {
    enum { START_BYTES = 64 };
    uint8_t start[START_BYTES + 1] = {0};
    vea_reader reader = vea_file_reader(file, 0);
    if (file->info.bytes == 0)
        return vea_file_refuse(file, "the file is empty");
    VEA_TRY(
        reader.next(&reader, start, file->info.bytes < START_BYTES ? (size_t)file->info.bytes : START_BYTES));

    /* safetensors has no magic number, and its header's length can look like anyone's. So it goes first. */
    if (memcmp(start + 4, "\0\0\0\0{", 5) == 0)
        return vea_safetensors_parse(file);
    if (starts_with(start, VEA_NPY_MAGIC))
        return vea_npy_parse(file);
    if (starts_with(start, "PK\3\4") || starts_with(start, "PK\5\6"))
        return parse_archive(file);
    if (start[0] == 0x80 && start[1] >= 2 && start[1] <= 5 && (start[2] || start[3]))
        return refuse_pickle(file);
    const char *what = mistaken_for_tensors((const char *)start);
    if (what)
        return vea_file_refuse(file, "it is %s", what);
    if (vea_has_extension(file->path, "safetensors"))
        return vea_safetensors_parse(file);
    if (vea_has_extension(file->path, "npy"))
        return vea_npy_parse(file);
    if (vea_has_extension(file->path, "npz"))
        return parse_archive(file);
    if (vea_has_extension(file->path, "pt") || vea_has_extension(file->path, "pth") ||
        vea_has_extension(file->path, "pkl"))
        return refuse_pickle(file);
    return vea_file_refuse(file, "unknown format: it is not a safetensors, .npy or .npz file. A raw dump "
                                 "needs its dtype and shape: see vea.load_raw");
}

static vea_status hand_over(vea_status status, vea_file *opened, vea_file **file) {
    if (status != VEA_OK) {
        vea_file_close(opened);
        return status;
    }
    opened->info.metadata = opened->metadata;
    *file = opened;
    return VEA_OK;
}

vea_status vea_file_open(const char *path, vea_file **file) {
    vea_file *opened = NULL;
    VEA_TRY(vea_file_new(path, &opened));
    return hand_over(parse_by_contents(opened), opened, file);
}

static vea_status describe_raw(vea_file *file, const vea_file_entry *layout, int64_t offset) {
    const vea_stored_type *type = vea_stored_type_of_dtype(layout->dtype);
    if (!type || layout->rank < 0 || layout->rank > VEA_MAX_RANK)
        return vea_file_refuse(file, "a raw dump needs a dtype, and a rank of at most %d", VEA_MAX_RANK);
    if (offset < 0 || offset > file->info.bytes)
        return vea_file_refuse(file, "the offset %" PRId64 " lies outside its %" PRId64 " bytes", offset,
                               file->info.bytes);
    VEA_TRY(vea_file_reserve_members(file, 1));
    vea_member *member = file->members;
    vea_file_entry *entry = &member->entry;
    *entry = (vea_file_entry){.name = "tensor",
                              .rank = layout->rank,
                              .column_major = layout->column_major,
                              .big_endian = layout->big_endian};
    int64_t *implied = NULL;
    for (int32_t axis = 0; axis < entry->rank; axis++) {
        if (layout->shape[axis] < (implied ? 0 : -1))
            return vea_file_refuse(file, "a shape's sizes cannot be negative, but for one that is -1");
        entry->shape[axis] = layout->shape[axis] < 0 ? 1 : layout->shape[axis];
        implied = layout->shape[axis] < 0 ? &entry->shape[axis] : implied;
    }
    VEA_TRY(vea_member_set_type(file, member, type, type->bits));
    const int64_t present = file->info.bytes - offset;
    if (implied && entry->bytes > 0 && present % entry->bytes == 0) {
        *implied = present / entry->bytes;
        VEA_TRY(vea_member_set_type(file, member, type, type->bits));
    }
    if (entry->bytes != present)
        return vea_file_refuse(
            file, "that shape of %s takes %s%" PRId64 " bytes, but the file has %" PRId64 "%s", type->name,
            implied ? "a multiple of " : "", entry->bytes, present, offset ? " after the offset" : "");
    member->offset = offset;
    file->info.format = VEA_RAW;
    file->info.entry_count = 1;
    return VEA_OK;
}

vea_status vea_file_open_raw(const char *path, const vea_file_entry *layout, int64_t offset,
                             vea_file **file) {
    vea_file *opened = NULL;
    VEA_TRY(vea_file_new(path, &opened));
    return hand_over(describe_raw(opened, layout, offset), opened, file);
}

void vea_file_close(vea_file *file) {
    if (file) {
        vea_zip_close(file);
        vea_file_free(file);
    }
}

const vea_file_info *vea_file_describe(const vea_file *file) {
    return &file->info;
}

const vea_file_entry *vea_file_entry_at(const vea_file *file, int32_t index) {
    return index >= 0 && index < file->info.entry_count ? &file->members[index].entry : NULL;
}
