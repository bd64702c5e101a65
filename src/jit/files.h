/* Whole files, and private scratch folders. */
#ifndef FW_JIT_FILES_H
#define FW_JIT_FILES_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

#include "fusewright.h"

/* From malloc, with a NUL after the last byte. */
typedef struct fw_bytes {
    char *data;
    size_t length;
} fw_bytes;

typedef struct fw_path {
    char text[PATH_MAX];
} fw_path;

/* These return false with errno set. A path that is too long comes out empty, so using it fails. */
fw_path fw_path_join(const char *folder, const char *name);
bool fw_bytes_allocate(fw_bytes *bytes, size_t length);
bool fw_read_file(const char *path, fw_bytes *bytes);
bool fw_write_all(int descriptor, const void *data, size_t length);
bool fw_write_file(const char *path, const void *data, size_t length);
/* A reader finds the old file or the new one, whatever happens. */
bool fw_replace_file(const char *path, const void *data, size_t length);

/* Makes a new folder in `parent`, or in the system's place for temporary files if that is NULL. */
fw_status fw_make_scratch(const char *parent, fw_path *folder);
void fw_remove_scratch(const fw_path *folder);

#endif
