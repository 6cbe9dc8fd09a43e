#include "system/atomic_file.h"

#include "fail.h"
#include "system/overwrite.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

struct vea_atomic_file {
    FILE *stream;
    enum { UNNAMED, NAMED, DIRECT } kind; /* an unnamed file leaves nothing behind after a kill */
    char contents[32];                    /* their kind; empty for a private file */
    char path[PATH_MAX], folder[PATH_MAX], temporary[PATH_MAX + 32];
};

static vea_status cannot_write(const char *path) {
    const char *slash = strrchr(path, '/');
    if (errno == ENOENT && slash)
        return vea_fail(VEA_IO_ERROR, "cannot write %s: %s: there is no folder %.*s", path, strerror(errno),
                        (int)(slash - path), path);
    return vea_fail(VEA_IO_ERROR, "cannot write %s: %s", path, strerror(errno));
}

static bool names_a_descriptor(const char *path) {
    return strncmp(path, "/dev/std", 8) == 0 || strncmp(path, "/dev/fd/", 8) == 0 ||
           strncmp(path, "/proc/self/fd/", 14) == 0;
}

static int open_temporary(vea_atomic_file *file) {
    snprintf(file->folder, sizeof file->folder, "%.*s", (int)(strrchr(file->path, '/') - file->path) + 1,
             file->path);
    unsigned long long unique = (unsigned long long)getpid();
    if (getrandom(&unique, sizeof unique, 0) < 0)
        unique ^= (uintptr_t)file;
    snprintf(file->temporary, sizeof file->temporary, "%s.vea-%016llx.part", file->folder, unique);
    if (access("/proc/self/fd", F_OK) == 0) {
        const int descriptor = open(file->folder, O_TMPFILE | O_RDWR | O_CLOEXEC, 0666);
        if (descriptor >= 0)
            return descriptor;
    }
    file->kind = NAMED;
    return open(file->temporary, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0666);
}

static int open_descriptor(vea_atomic_file *file, const char *path) {
    struct stat old;
    const bool exists = stat(path, &old) == 0;
    if (!exists && (errno != ENOENT || !*path))
        return -1;
    if (names_a_descriptor(path) || (exists && !S_ISREG(old.st_mode))) {
        file->kind = DIRECT;
        fflush(stdout);
        return strcmp(path, "/dev/stdout") == 0 ? fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0)
                                                : open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
    }
    if ((exists && access(path, W_OK) != 0) || !vea_resolve_path(path, file->path))
        return -1;
    const int descriptor = open_temporary(file);
    if (descriptor >= 0 && exists)
        fchmod(descriptor, old.st_mode & 0777);
    return descriptor;
}

vea_status vea_atomic_open(const char *path, const char *kind, vea_atomic_file **file) {
    *file = NULL;
    vea_atomic_file *opened = calloc(1, sizeof *opened);
    if (!opened)
        return cannot_write(path);
    snprintf(opened->path, sizeof opened->path, "%s", path);
    snprintf(opened->contents, sizeof opened->contents, "%s", kind ? kind : "");
    const int descriptor = open_descriptor(opened, path);
    opened->stream = descriptor < 0 ? NULL : fdopen(descriptor, opened->kind == DIRECT ? "wb" : "w+b");
    if (!opened->stream) {
        const vea_status status = cannot_write(path);
        if (descriptor >= 0)
            close(descriptor);
        free(opened);
        return status;
    }
    const vea_status status = opened->kind == DIRECT ? VEA_OK : vea_may_replace(path, kind);
    if (status != VEA_OK)
        return vea_atomic_close(opened, status);
    *file = opened;
    return VEA_OK;
}

vea_status vea_output_check(const char *path, const char *kind) {
    struct stat old;
    if (stat(path, &old) == 0 && S_ISFIFO(old.st_mode))
        return VEA_OK; /* its reader would notice an open */
    vea_atomic_file *file = NULL;
    VEA_TRY(vea_atomic_open(path, kind, &file));
    vea_atomic_close(file, VEA_INTERRUPTED);
    return VEA_OK;
}

FILE *vea_atomic_stream(vea_atomic_file *file) {
    return file->stream;
}

vea_status vea_atomic_write(vea_atomic_file *file, const void *bytes, size_t size) {
    return size == 0 || fwrite(bytes, 1, size, file->stream) == size ? VEA_OK : cannot_write(file->path);
}

static bool put_in_place(vea_atomic_file *file) {
    if (fflush(file->stream) != 0 || ferror(file->stream))
        return false;
    if (file->kind == DIRECT)
        return true;
    if (fsync(fileno(file->stream)) != 0)
        return false;
    if (file->kind == UNNAMED) {
        char own_path[64];
        snprintf(own_path, sizeof own_path, "/proc/self/fd/%d", fileno(file->stream));
        if (linkat(AT_FDCWD, own_path, AT_FDCWD, file->temporary, AT_SYMLINK_FOLLOW) != 0)
            return false;
        file->kind = NAMED;
    }
    return rename(file->temporary, file->path) == 0;
}

vea_status vea_atomic_close(vea_atomic_file *file, vea_status status) {
    if (!file)
        return status;
    if (status == VEA_OK && file->kind != DIRECT) /* again, since a long write gives others time */
        status = vea_may_replace(file->path, file->contents[0] ? file->contents : NULL);
    if (status == VEA_OK && !put_in_place(file))
        status = cannot_write(file->path);
    fclose(file->stream);
    if (status != VEA_OK && file->kind == NAMED)
        unlink(file->temporary);
    free(file);
    return status;
}
