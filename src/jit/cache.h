/* The kernel cache on disk. It never fails: whatever goes wrong is a miss. */
#ifndef FW_JIT_CACHE_H
#define FW_JIT_CACHE_H

#include "jit/files.h"

typedef struct fw_binary {
    fw_bytes code;
    fw_bytes notes; /* what the compiler said */
} fw_binary;

void fw_binary_free(fw_binary *binary);

/* Finds the folder, making it if need be. Fails if there is none that only this user can write. */
fw_status fw_cache_folder(fw_path *folder);

bool fw_cache_find(const char *key, fw_binary *binary);
void fw_cache_store(const char *key, const fw_binary *binary);

#endif
