/* FNV-1a hashing, and a table that numbers distinct byte strings. */
#ifndef FW_BASE_HASH_H
#define FW_BASE_HASH_H

#include <stdint.h>

#include "base/arena.h"

#define FW_HASH_START UINT64_C(0xcbf29ce484222325)

uint64_t fw_hash(uint64_t hash, const void *bytes, size_t length);

typedef struct fw_table {
    fw_arena *arena;
    struct fw_table_slot *slots;
    int count, capacity;
} fw_table;

/* The value stored under the key, or -1. Keys are compared as bytes, so they must have no padding.
 */
int fw_table_find(const fw_table *table, const void *key, size_t length);
/* Stores a copy of a key that is not in the table yet. */
void fw_table_add(fw_table *table, const void *key, size_t length, int value);

#endif
