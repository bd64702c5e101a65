#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

fw_text fw_text_new(fw_arena *arena) {
    return (fw_text){.arena = arena, .bytes = fw_allocate(arena, 1), .capacity = 1};
}

static void append(fw_text *text, const char *format, va_list arguments) {
    va_list measured;
    va_copy(measured, arguments);
    size_t added = (size_t)vsnprintf(NULL, 0, format, measured);
    va_end(measured);
    size_t needed = text->length + added + 1;
    if (needed > text->capacity) {
        text->capacity = text->length ? 2 * needed : needed;
        text->bytes = memcpy(fw_allocate(text->arena, text->capacity), text->bytes, text->length);
    }
    (void)vsnprintf(text->bytes + text->length, added + 1, format, arguments);
    text->length += added;
}

void fw_append(fw_text *text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    append(text, format, arguments);
    va_end(arguments);
}

char *fw_format(fw_arena *arena, const char *format, ...) {
    fw_text text = fw_text_new(arena);
    va_list arguments;
    va_start(arguments, format);
    append(&text, format, arguments);
    va_end(arguments);
    return text.bytes;
}
