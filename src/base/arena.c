#include "base/arena.h"

#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

enum { BLOCK_BYTES = 64 * 1024 };

typedef struct fw_arena_block {
    struct fw_arena_block *older;
    size_t used, capacity;
    alignas(max_align_t) unsigned char bytes[];
} fw_arena_block;

void *fw_allocate(fw_arena *arena, size_t bytes) {
    bytes = (bytes + alignof(max_align_t) - 1) / alignof(max_align_t) * alignof(max_align_t);
    fw_arena_block *block = arena->newest;
    if (!block || block->capacity - block->used < bytes) {
        size_t capacity = bytes > BLOCK_BYTES ? bytes : BLOCK_BYTES;
        /* A large block's pages take no memory until they are used. */
        block = calloc(1, sizeof *block + capacity);
        if (!block)
            fw_throw(FW_OUT_OF_MEMORY, "out of memory: %zu bytes are needed", capacity);
        *block = (fw_arena_block){.older = arena->newest, .capacity = capacity};
        arena->newest = block;
    }
    void *memory = block->bytes + block->used;
    block->used += bytes;
    return memory;
}

void *fw_duplicate(fw_arena *arena, const void *source, size_t bytes) {
    void *copy = fw_allocate(arena, bytes);
    return bytes ? memcpy(copy, source, bytes) : copy;
}

char *fw_duplicate_text(fw_arena *arena, const char *text) {
    return fw_duplicate(arena, text, strlen(text) + 1);
}

void fw_arena_clear(fw_arena *arena) {
    while (arena->newest) {
        fw_arena_block *older = arena->newest->older;
        free(arena->newest);
        arena->newest = older;
    }
}

void *fw_grow(fw_arena *arena, void *items, int count, int *capacity, size_t item_bytes) {
    if (count < *capacity)
        return items;
    *capacity = *capacity ? 2 * *capacity : 8;
    void *larger = fw_allocate(arena, (size_t)*capacity * item_bytes);
    return count ? memcpy(larger, items, (size_t)count * item_bytes) : larger;
}

int fw_ints_find(const fw_ints *list, int value) {
    for (int i = 0; i < list->count; i++)
        if (list->items[i] == value)
            return i;
    return -1;
}

int fw_ints_include(fw_arena *arena, fw_ints *list, int value) {
    int position = fw_ints_find(list, value);
    if (position >= 0)
        return position;
    FW_PUSH(arena, *list, value);
    return list->count - 1;
}
