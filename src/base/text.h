/* A string builder on an arena. */
#ifndef FW_BASE_TEXT_H
#define FW_BASE_TEXT_H

#include "base/arena.h"
#include "base/error.h"

typedef struct fw_text {
    fw_arena *arena;
    char *bytes; /* always terminated */
    size_t length, capacity;
} fw_text;

fw_text fw_text_new(fw_arena *arena);
void fw_append(fw_text *text, const char *format, ...) FW_PRINTF(2);
char *fw_format(fw_arena *arena, const char *format, ...) FW_PRINTF(2);

#endif
