#include "runtime/loader.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/cuda.h"

typedef struct loaded {
    struct loaded *older;
    void *context, *function;
    uint64_t hash;
    char key[];
} loaded;

static _Atomic(loaded *) newest;

void *fw_find_loaded(void *context, const char *key) {
    uint64_t hash = fw_hash(FW_HASH_START, key, strlen(key));
    for (const loaded *entry = newest; entry; entry = entry->older)
        if (entry->hash == hash && entry->context == context && strcmp(entry->key, key) == 0)
            return entry->function;
    return NULL;
}

/* Maps a private copy, so that damage to the cache cannot reach running code. */
static fw_status load_copy(const char *parent, const fw_bytes *code, const char *name,
                           void **function) {
    static atomic_uint copies;
    fw_path folder;
    fw_status status = fw_make_scratch(parent, &folder);
    if (status != FW_OK)
        return status;
    /* dlopen goes by name, and a folder's name may come round again. */
    char file[32];
    (void)snprintf(file, sizeof file, "kernel%u.so", copies++);
    fw_path path = fw_path_join(folder.text, file);
    if (fw_write_file(path.text, code->data, code->length)) {
        void *library = dlopen(path.text, RTLD_NOW | RTLD_LOCAL);
        *function = library ? dlsym(library, name) : NULL;
        if (!*function)
            status = fw_fail(FW_UNAVAILABLE, "cannot load a kernel: %s", dlerror());
    } else {
        status = fw_fail(FW_UNAVAILABLE, "cannot write %s: %s", path.text, strerror(errno));
    }
    fw_remove_scratch(&folder);
    return status;
}

static fw_status load_for_cpu(const fw_bytes *code, const char *name, void **function) {
    fw_status status = load_copy(NULL, code, name, function);
    fw_path cache;
    /* The temporary folder may be mounted noexec. */
    if (status != FW_OK && fw_cache_folder(&cache) == FW_OK)
        status = load_copy(cache.text, code, name, function);
    return status;
}

static fw_status load_for_gpu(void *context, const fw_bytes *code, const fw_kernel *kernel,
                              void **function) {
    bool entered = false;
    fw_status status = fw_cuda_enter(context, &entered);
    if (status == FW_OK)
        status = fw_cuda_load(code->data, kernel, function);
    if (entered)
        fw_cuda_leave();
    return status;
}

fw_status fw_load(void *context, const fw_build *build, const fw_kernel *kernel, void **function) {
    if ((*function = fw_find_loaded(context, build->key)))
        return FW_OK;
    size_t key_bytes = strlen(build->key) + 1;
    loaded *entry = malloc(sizeof *entry + key_bytes);
    if (!entry)
        return fw_fail(FW_OUT_OF_MEMORY, "out of memory while loading a kernel");
    fw_status status = context ? load_for_gpu(context, &build->binary.code, kernel, function)
                               : load_for_cpu(&build->binary.code, kernel->name, function);
    if (status != FW_OK) {
        free(entry);
        return status;
    }
    *entry =
        (loaded){newest, context, *function, fw_hash(FW_HASH_START, build->key, key_bytes - 1)};
    memcpy(entry->key, build->key, key_bytes);
    while (!atomic_compare_exchange_weak(&newest, &entry->older, entry))
        continue;
    return FW_OK;
}

fw_status fw_load_one(fw_arena *arena, const fw_target *target, void *context,
                      const fw_kernel *kernel, fw_build *build, void **function) {
    fw_identity identity;
    fw_must(fw_identify(target, &identity));
    build->source = kernel->source;
    build->key = fw_build_key(arena, &identity, kernel->source);
    if (!function || !fw_find_loaded(context, build->key))
        fw_must(fw_build_all(target, build, 1));
    return function ? fw_load(context, build, kernel, function) : FW_OK;
}
