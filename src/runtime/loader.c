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
    void *context, *module;
    uint64_t hash;
    char key[];
} loaded;

static _Atomic(loaded *) newest;

static void *find_module(void *context, const char *key) {
    uint64_t hash = fw_hash(FW_HASH_START, key, strlen(key));
    for (const loaded *entry = newest; entry; entry = entry->older)
        if (entry->hash == hash && entry->context == context && strcmp(entry->key, key) == 0)
            return entry->module;
    return NULL;
}

bool fw_is_loaded(void *context, const char *key) {
    return find_module(context, key);
}

/* Maps a private copy, so that damage to the cache cannot reach running code. */
static fw_status load_copy(const char *parent, const fw_bytes *code, void **module) {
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
        *module = dlopen(path.text, RTLD_NOW | RTLD_LOCAL);
        if (!*module)
            status = fw_fail(FW_UNAVAILABLE, "cannot load a kernel: %s", dlerror());
    } else {
        status = fw_fail(FW_UNAVAILABLE, "cannot write %s: %s", path.text, strerror(errno));
    }
    fw_remove_scratch(&folder);
    return status;
}

static fw_status load_for_cpu(const fw_bytes *code, void **module) {
    fw_status status = load_copy(NULL, code, module);
    fw_path cache;
    /* The temporary folder may be mounted noexec. */
    if (status != FW_OK && fw_cache_folder(&cache) == FW_OK)
        status = load_copy(cache.text, code, module);
    return status;
}

static fw_status load_module(void *context, const fw_build *build, void **module) {
    if ((*module = find_module(context, build->key)))
        return FW_OK;
    size_t key_bytes = strlen(build->key) + 1;
    loaded *entry = malloc(sizeof *entry + key_bytes);
    if (!entry)
        return fw_fail(FW_OUT_OF_MEMORY, "out of memory while loading a kernel");
    fw_status status = context ? fw_cuda_load(build->binary.code.data, module)
                               : load_for_cpu(&build->binary.code, module);
    if (status != FW_OK) {
        free(entry);
        return status;
    }
    *entry = (loaded){newest, context, *module, fw_hash(FW_HASH_START, build->key, key_bytes - 1)};
    memcpy(entry->key, build->key, key_bytes);
    while (!atomic_compare_exchange_weak(&newest, &entry->older, entry))
        continue;
    return FW_OK;
}

static fw_status find_on_cpu(void *module, fw_launch *launch) {
    launch->function = dlsym(module, launch->entry);
    return launch->function ? FW_OK
                            : fw_fail(FW_UNAVAILABLE, "cannot load a kernel: %s", dlerror());
}

fw_status fw_load(void *context, const fw_build *build, fw_launch *launches, int count) {
    bool entered = false;
    void *module = NULL;
    fw_status status = context ? fw_cuda_enter(context, &entered) : FW_OK;
    if (status == FW_OK)
        status = load_module(context, build, &module);
    for (int i = 0; i < count && status == FW_OK; i++)
        status = context ? fw_cuda_find(module, &launches[i]) : find_on_cpu(module, &launches[i]);
    if (entered)
        fw_cuda_leave();
    return status;
}

fw_status fw_load_one(fw_arena *arena, const fw_target *target, void *context, fw_build *build,
                      fw_launch *launch) {
    fw_identity identity;
    fw_must(fw_identify(target, &identity));
    build->key = fw_build_key(arena, &identity, build->source);
    if (!launch || !fw_is_loaded(context, build->key))
        fw_must(fw_build_all(target, build, 1));
    return launch ? fw_load(context, build, launch, 1) : FW_OK;
}
