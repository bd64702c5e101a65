#include "base/hash.h"

#include <string.h>

typedef struct fw_table_slot {
    const void *key;
    size_t length;
    uint64_t hash;
    int value;
} fw_table_slot;

uint64_t fw_hash(uint64_t hash, const void *bytes, size_t length) {
    const unsigned char *byte = bytes;
    for (size_t i = 0; i < length; i++)
        hash = (hash ^ byte[i]) * UINT64_C(0x100000001b3);
    return hash;
}

static fw_table_slot *slot_for(const fw_table *table, const void *key, size_t length,
                               uint64_t hash) {
    for (uint64_t probe = hash >> 20;; probe++) {
        fw_table_slot *slot = &table->slots[probe & (uint64_t)(table->capacity - 1)];
        if (!slot->key ||
            (slot->hash == hash && slot->length == length && memcmp(slot->key, key, length) == 0))
            return slot;
    }
}

int fw_table_find(const fw_table *table, const void *key, size_t length) {
    if (!table->count)
        return -1;
    const fw_table_slot *slot = slot_for(table, key, length, fw_hash(FW_HASH_START, key, length));
    return slot->key ? slot->value : -1;
}

void fw_table_add(fw_table *table, const void *key, size_t length, int value) {
    if (2 * table->count >= table->capacity) {
        fw_table old = *table;
        table->capacity = old.capacity ? 2 * old.capacity : 64;
        table->slots = FW_NEW(table->arena, fw_table_slot, table->capacity);
        for (const fw_table_slot *slot = old.slots; old.count; slot++)
            if (slot->key) {
                *slot_for(table, slot->key, slot->length, slot->hash) = *slot;
                old.count--;
            }
    }
    uint64_t hash = fw_hash(FW_HASH_START, key, length);
    *slot_for(table, key, length, hash) =
        (fw_table_slot){fw_duplicate(table->arena, key, length), length, hash, value};
    table->count++;
}
