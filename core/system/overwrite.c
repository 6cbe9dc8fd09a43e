#include "system/overwrite.h"

#include "fail.h"
#include "system/file_kind.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_LINKS = 40, LOCK_TRIES = 100, LOCK_PAUSE_US = 20000 };

/* A file that the command named. */
typedef struct declared_file {
    struct declared_file *next;
    char flag[PATH_MAX]; /* empty for an input */
    char path[PATH_MAX];
} declared_file;

static declared_file *declared;

static bool join(char joined[PATH_MAX], const char *folder, const char *name) {
    const bool fits = snprintf(joined, PATH_MAX, "%s/%s", name[0] == '/' ? "/" : folder, name) < PATH_MAX;
    errno = fits ? errno : ENAMETOOLONG;
    return fits;
}

bool vea_resolve_path(const char *path, char resolved[PATH_MAX]) {
    char next[PATH_MAX], folder[PATH_MAX], target[PATH_MAX];
    if (!join(next, ".", path))
        return false;
    /* realpath alone fails on a file that is yet to be made, and on a link to one. */
    for (int links = 0; links < MOST_LINKS; links++) {
        char *slash = strrchr(next, '/');
        *slash = '\0';
        if (!realpath(next, folder) || !join(resolved, folder, slash + 1))
            return false;
        const ssize_t length = readlink(resolved, target, sizeof target - 1);
        if (length < 0)
            return true;
        target[length] = '\0';
        if (!join(next, folder, target))
            return false;
    }
    errno = ELOOP;
    return false;
}

static bool same_inode(const char *path, const char *other_path) {
    struct stat one, other;
    return stat(path, &one) == 0 && stat(other_path, &other) == 0 && one.st_dev == other.st_dev &&
           one.st_ino == other.st_ino;
}

bool vea_same_file(const char *path, const char *other_path) {
    char one[PATH_MAX], other[PATH_MAX];
    if (same_inode(path, other_path))
        return true;
    return vea_resolve_path(path, one) && vea_resolve_path(other_path, other) &&
           strcmp(strrchr(one, '/'), strrchr(other, '/')) == 0 && same_inode(dirname(one), dirname(other));
}

/* A sweep locks its file. A killed one keeps the lock for a moment, so this waits up to two seconds. Some
 * cluster file systems have no locks, and fail with another error. */
static bool is_held_by_a_sweep(const char *path) {
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return false;
    int tries = 0;
    while (flock(descriptor, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK && ++tries < LOCK_TRIES)
        usleep(LOCK_PAUSE_US);
    close(descriptor);
    return tries == LOCK_TRIES;
}

vea_status vea_refuse_kind(const char *path, const char *held, const char *kind) {
    return vea_fail(VEA_IO_ERROR,
                    "cannot write %s: it holds %s, not %s. Choose another file, or remove it first", path,
                    vea_kind_phrase(held), vea_kind_phrase(kind));
}

vea_status vea_may_replace(const char *path, const char *kind) {
    if (is_held_by_a_sweep(path))
        return vea_fail(VEA_IO_ERROR, "a sweep is still writing %s: wait for it, or write to another file",
                        path);
    for (const declared_file *file = declared; file; file = file->next)
        if (!file->flag[0] && vea_same_file(path, file->path))
            return vea_fail(VEA_IO_ERROR,
                            "cannot write %s: it is an input of this command. Choose another file", path);
    const char *held = kind ? vea_file_kind(path) : NULL;
    return held && strcmp(held, kind) != 0 ? vea_refuse_kind(path, held, kind) : VEA_OK;
}

static vea_status declare(const char *path, const char *flag) {
    declared_file *file = calloc(1, sizeof *file);
    if (!file)
        return vea_fail(VEA_OUT_OF_MEMORY, "no memory to note %s", path);
    if (!vea_resolve_path(path, file->path)) {
        free(file); /* no write can reach it either */
        return VEA_OK;
    }
    snprintf(file->flag, sizeof file->flag, "%s", flag);
    file->next = declared;
    declared = file;
    return VEA_OK;
}

vea_status vea_declare_input(const char *path) {
    return declare(path, "");
}

vea_status vea_declare_output(const char *path, const char *kind, const char *flag) {
    struct stat status;
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode))
        return VEA_OK;
    for (const declared_file *file = declared; file; file = file->next)
        if (file->flag[0] && strcmp(file->flag, flag) != 0 && vea_same_file(path, file->path))
            return vea_fail(VEA_IO_ERROR, "%s and %s name the same file, %s", file->flag, flag, path);
    VEA_TRY(vea_output_check(path, kind));
    return declare(path, flag);
}
