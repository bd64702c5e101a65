/* An entry is a header, then the whole key, the code and the notes. It is named by the key's hash,
 * so a collision is only a miss. */
#include "jit/cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/hash.h"

enum { USUAL_MEBIBYTES = 1024, NAME_BYTES = 32 };

typedef struct header {
    char magic[8]; /* ends in the format's version */
    uint64_t key_length, code_length, notes_length;
    uint64_t checksum;
} header;

void fw_binary_free(fw_binary *binary) {
    free(binary->code.data);
    free(binary->notes.data);
    *binary = (fw_binary){{0}, {0}};
}

static const char *setting(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

fw_status fw_cache_folder(fw_path *folder) {
    const char *own = setting("FUSEWRIGHT_CACHE"), *caches = setting("XDG_CACHE_HOME");
    const char *home = setting("HOME");
    if (!own && !caches && !home)
        return fw_fail(FW_UNAVAILABLE, "none of FUSEWRIGHT_CACHE, XDG_CACHE_HOME and HOME is set");
    *folder = own      ? fw_path_join(own, "")
              : caches ? fw_path_join(caches, "fusewright/")
                       : fw_path_join(home, ".cache/fusewright/");
    for (char *slash = strchr(folder->text, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        mkdir(folder->text, S_IRWXU);
        *slash = '/';
    }
    struct stat status;
    if (stat(folder->text, &status) != 0)
        return fw_fail(FW_UNAVAILABLE, "cannot make %s: %s", folder->text, strerror(errno));
    /* Entries are executed, so nobody else may be able to plant one. */
    if (status.st_uid != geteuid() || status.st_mode & (S_IWGRP | S_IWOTH))
        return fw_fail(FW_UNAVAILABLE, "other users can write to %s", folder->text);
    return FW_OK;
}

static fw_path entry_path(const fw_path *folder, const char *key) {
    char name[NAME_BYTES];
    (void)snprintf(name, sizeof name, "%016" PRIx64 ".kernel",
                   fw_hash(FW_HASH_START, key, strlen(key)));
    return fw_path_join(folder->text, name);
}

static header header_of(const char *key, const fw_binary *binary) {
    uint64_t checksum = fw_hash(FW_HASH_START, binary->code.data, binary->code.length);
    return (header){{'f', 'w', 'c', 'a', 'c', 'h', 'e', '1'},
                    strlen(key),
                    binary->code.length,
                    binary->notes.length,
                    fw_hash(checksum, binary->notes.data, binary->notes.length)};
}

static bool unpack(const fw_bytes *entry, const char *key, fw_binary *binary) {
    header stored;
    size_t key_length = strlen(key);
    if (entry->length < sizeof stored + key_length)
        return false;
    memcpy(&stored, entry->data, sizeof stored);
    const char *code = entry->data + sizeof stored + key_length;
    size_t rest = entry->length - sizeof stored - key_length;
    if (memcmp(entry->data + sizeof stored, key, key_length) != 0 || stored.code_length > rest ||
        !fw_bytes_allocate(&binary->code, stored.code_length) ||
        !fw_bytes_allocate(&binary->notes, rest - stored.code_length))
        return false;
    memcpy(binary->code.data, code, binary->code.length);
    memcpy(binary->notes.data, code + binary->code.length, binary->notes.length);
    header expected = header_of(key, binary);
    return memcmp(&stored, &expected, sizeof stored) == 0;
}

bool fw_cache_find(const char *key, fw_binary *binary) {
    fw_path folder;
    fw_bytes entry;
    if (fw_cache_folder(&folder) != FW_OK)
        return false;
    fw_path path = entry_path(&folder, key);
    if (!fw_read_file(path.text, &entry))
        return false;
    bool found = unpack(&entry, key, binary);
    free(entry.data);
    if (found)
        utimensat(AT_FDCWD, path.text, NULL, 0);
    else
        fw_binary_free(binary);
    return found;
}

typedef struct listed {
    char name[NAME_BYTES];
    int64_t bytes;
    struct timespec used;
} listed;

typedef struct trimming {
    DIR *folder;
    fw_arena arena;
} trimming;

static int by_last_use(const void *one, const void *other) {
    const struct timespec *a = &((const listed *)one)->used, *b = &((const listed *)other)->used;
    return a->tv_sec != b->tv_sec ? (a->tv_sec > b->tv_sec) - (a->tv_sec < b->tv_sec)
                                  : (a->tv_nsec > b->tv_nsec) - (a->tv_nsec < b->tv_nsec);
}

static double most_bytes(void) {
    const char *chosen = setting("FUSEWRIGHT_CACHE_MIB");
    char *end = NULL;
    double mebibytes = chosen ? strtod(chosen, &end) : 0;
    return (chosen && !*end && mebibytes >= 0 ? mebibytes : USUAL_MEBIBYTES) * (1 << 20);
}

/* Removes the entries that were used longest ago. The folder may hold other files, which stay. */
static void remove_oldest(void *state) {
    trimming *in = state;
    FW_LIST(listed) entries = {0};
    int64_t total = 0;
    for (const struct dirent *file; (file = readdir(in->folder));) {
        struct stat status;
        const size_t digits = strspn(file->d_name, "0123456789abcdef");
        if (digits != 16 || strcmp(file->d_name + digits, ".kernel") != 0 ||
            fstatat(dirfd(in->folder), file->d_name, &status, AT_SYMLINK_NOFOLLOW) != 0)
            continue;
        listed entry = {.bytes = status.st_size, .used = status.st_mtim};
        memcpy(entry.name, file->d_name, strlen(file->d_name));
        FW_PUSH(&in->arena, entries, entry);
        total += entry.bytes;
    }
    const double most = most_bytes();
    if (!entries.count || (double)total <= most)
        return;
    qsort(entries.items, (size_t)entries.count, sizeof *entries.items, by_last_use);
    for (int i = 0; i < entries.count && (double)total > most; total -= entries.items[i++].bytes)
        unlinkat(dirfd(in->folder), entries.items[i].name, 0);
}

static void trim(const fw_path *folder) {
    trimming in = {opendir(folder->text), {0}};
    if (!in.folder)
        return;
    fw_try(remove_oldest, &in);
    closedir(in.folder);
    fw_arena_clear(&in.arena);
}

void fw_cache_store(const char *key, const fw_binary *binary) {
    fw_path folder;
    if (fw_cache_folder(&folder) != FW_OK)
        return;
    fw_path draft = fw_path_join(folder.text, "draft-XXXXXX"), path = entry_path(&folder, key);
    int descriptor = mkostemp(draft.text, O_CLOEXEC);
    if (descriptor < 0)
        return;
    header head = header_of(key, binary);
    bool written = fw_write_all(descriptor, &head, sizeof head) &&
                   fw_write_all(descriptor, key, head.key_length) &&
                   fw_write_all(descriptor, binary->code.data, binary->code.length) &&
                   fw_write_all(descriptor, binary->notes.data, binary->notes.length);
    if (close(descriptor) != 0 || !written || rename(draft.text, path.text) != 0)
        unlink(draft.text);
    trim(&folder);
}
