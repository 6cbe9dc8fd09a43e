/* Reading a zip archive. No library serves. libzip 1.7 never tells where a stored member's bytes lie, so they
 * could not be mapped, and Debian 12 has no static build of it for this program, which must run alone. That
 * release's minizip ignores the zip64 sizes of members. */
#ifndef VEA_FILES_ZIP_H
#define VEA_FILES_ZIP_H

#include "files/file.h"

/* Lists the members, by their file names, with their places and unpacked sizes. */
vea_status vea_zip_list(vea_file *file);

/* A reader at the member's first byte, which checks the CRC when it gives the last. A file has one such
 * reader at a time. */
vea_status vea_zip_open_member(vea_file *file, const vea_member *member, vea_reader *reader);
void vea_zip_close(vea_file *file);

#endif
