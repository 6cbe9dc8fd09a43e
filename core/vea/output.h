/* Part of vea.h: writing files. Every file that vea writes is opened here, under one rule: it never replaces
 * an input of the command, another of its outputs, the file of a running sweep, or a file of another kind.
 * Files are compared, and not the spelling of their paths. A device or a pipe is exempt.
 *
 * A `kind` is a name from core/system/file_kind.c, such as "recording" or "csv". NULL is for vea's private
 * files, such as its cache, and replaces any kind. */

/* What a regular file holds, judged by its contents: a kind, or "other". NULL if it is absent or empty. */
const char *vea_file_kind(const char *path);

/* Whether two paths lead to one file, which need not exist yet. */
bool vea_same_file(const char *path, const char *other_path);

/* Whether the file could be written now. Call it before the work starts. */
vea_status vea_output_check(const char *path, const char *kind);

/* A command names its inputs, and then its outputs. Both last as long as the process, and are not for
 * several threads at once. An output is checked as above, and refused if another `flag` has the same file. */
vea_status vea_declare_input(const char *path);
vea_status vea_declare_output(const char *path, const char *kind, const char *flag);

/* A file that is written so that a failure, a full disk or a kill leaves the old one whole. */
typedef struct vea_atomic_file vea_atomic_file;

/* Follows a symbolic link and keeps an old file's permissions. A device or pipe is written directly. */
vea_status vea_atomic_open(const char *path, const char *kind, vea_atomic_file **file);

vea_status vea_atomic_write(vea_atomic_file *file, const void *bytes, size_t size);

/* Puts the file in place if `status` is VEA_OK, and otherwise drops it. Frees `file`, which may be NULL,
 * and returns the first failure. */
vea_status vea_atomic_close(vea_atomic_file *file, vea_status status);
