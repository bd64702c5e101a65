#include "jit/files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"

enum { MAX_FILE_BYTES = 256 << 20 };

fw_path fw_path_join(const char *folder, const char *name) {
    fw_path path;
    if (snprintf(path.text, sizeof path.text, "%s/%s", folder, name) >= (int)sizeof path.text)
        path.text[0] = 0;
    return path;
}

bool fw_bytes_allocate(fw_bytes *bytes, size_t length) {
    *bytes = (fw_bytes){calloc(length + 1, 1), length};
    return bytes->data;
}

bool fw_read_file(const char *path, fw_bytes *bytes) {
    *bytes = (fw_bytes){0};
    FILE *file = fopen(path, "rbe");
    if (!file)
        return false;
    struct stat status;
    bool read = fstat(fileno(file), &status) == 0 && status.st_size <= MAX_FILE_BYTES &&
                fw_bytes_allocate(bytes, (size_t)status.st_size) &&
                fread(bytes->data, 1, bytes->length, file) == bytes->length;
    (void)fclose(file);
    if (!read) {
        free(bytes->data);
        *bytes = (fw_bytes){0};
    }
    return read;
}

bool fw_write_all(int descriptor, const void *data, size_t length) {
    for (const char *next = data; length;) {
        ssize_t written = write(descriptor, next, length);
        if (written < 0 && errno != EINTR)
            return false;
        next += written > 0 ? written : 0;
        length -= written > 0 ? (size_t)written : 0;
    }
    return true;
}

bool fw_write_file(const char *path, const void *data, size_t length) {
    int descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRWXU);
    if (descriptor < 0)
        return false;
    bool written = fw_write_all(descriptor, data, length);
    return close(descriptor) == 0 && written;
}

bool fw_replace_file(const char *path, const void *data, size_t length) {
    fw_path draft;
    if (snprintf(draft.text, sizeof draft.text, "%s.%d.part", path, (int)getpid()) >= PATH_MAX)
        draft.text[0] = 0;
    int descriptor =
        open(draft.text, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, DEFFILEMODE);
    if (descriptor < 0)
        return false;
    bool written = fw_write_all(descriptor, data, length) && fsync(descriptor) == 0;
    if (close(descriptor) == 0 && written && rename(draft.text, path) == 0)
        return true;
    int cause = errno;
    unlink(draft.text);
    errno = cause;
    return false;
}

fw_status fw_make_scratch(const char *parent, fw_path *folder) {
    const char *places[] = {parent ? parent : getenv("TMPDIR"), parent ? parent : "/tmp"};
    for (size_t i = 0; i < sizeof places / sizeof *places; i++) {
        if (!places[i] || !*places[i])
            continue;
        *folder = fw_path_join(places[i], "fusewright-XXXXXX");
        if (mkdtemp(folder->text))
            return FW_OK;
    }
    return fw_fail(FW_UNAVAILABLE, "cannot make a temporary folder in %s: %s", places[1],
                   strerror(errno));
}

void fw_remove_scratch(const fw_path *folder) {
    DIR *entries = opendir(folder->text);
    if (entries) {
        for (const struct dirent *entry; (entry = readdir(entries));)
            unlinkat(dirfd(entries), entry->d_name, 0);
        closedir(entries);
    }
    rmdir(folder->text);
}
