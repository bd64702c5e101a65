/* Memory that is freed all at once. Allocation throws when it fails: see base/error.h. */
#ifndef FW_BASE_ARENA_H
#define FW_BASE_ARENA_H

#include <stddef.h>

typedef struct fw_arena {
    struct fw_arena_block *newest;
} fw_arena;

/* Zeroed, and aligned for any type. */
void *fw_allocate(fw_arena *arena, size_t bytes);
void *fw_duplicate(fw_arena *arena, const void *source, size_t bytes);
char *fw_duplicate_text(fw_arena *arena, const char *text);
void fw_arena_clear(fw_arena *arena);

#define FW_NEW(arena, type, count) ((type *)fw_allocate((arena), sizeof(type) * (size_t)(count)))

/* A growing array. A push may move the items. */
#define FW_LIST(type)        \
    struct {                 \
        type *items;         \
        int count, capacity; \
    }

void *fw_grow(fw_arena *arena, void *items, int count, int *capacity, size_t item_bytes);

#define FW_PUSH(arena, list, item)                                                                \
    do {                                                                                          \
        (list).items =                                                                            \
            fw_grow((arena), (list).items, (list).count, &(list).capacity, sizeof *(list).items); \
        (list).items[(list).count] = (item);                                                      \
        (list).count++;                                                                           \
    } while (0)

typedef FW_LIST(int) fw_ints;

/* The position of `value`, or -1. */
int fw_ints_find(const fw_ints *list, int value);
/* The position of `value`, which is appended if absent. */
int fw_ints_include(fw_arena *arena, fw_ints *list, int value);

#define FW_COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

#endif
