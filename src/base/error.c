#include "base/error.h"

#include <locale.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[FW_MESSAGE_CAPACITY];
static _Thread_local jmp_buf *escape;
static _Thread_local fw_status thrown;

const char *fw_last_error(void) {
    return message;
}

static void record(const char *format, va_list arguments) {
    char formatted[FW_MESSAGE_CAPACITY];
    (void)vsnprintf(formatted, sizeof formatted, format, arguments);
    memcpy(message, formatted, strlen(formatted) + 1);
}

fw_status fw_fail(fw_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    record(format, arguments);
    va_end(arguments);
    return status;
}

void fw_throw(fw_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    record(format, arguments);
    va_end(arguments);
    thrown = status;
    longjmp(*escape, 1);
}

static fw_status catch_thrown(void (*body)(void *), void *state) {
    jmp_buf here;
    jmp_buf *const outer = escape;
    escape = &here;
    if (setjmp(here) == 0) {
        body(state);
        thrown = FW_OK;
    }
    escape = outer;
    return thrown;
}

fw_status fw_try(void (*body)(void *), void *state) {
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain)
        return fw_fail(FW_OUT_OF_MEMORY, "out of memory");
    locale_t callers = uselocale(plain);
    fw_status status = catch_thrown(body, state);
    uselocale(callers);
    freelocale(plain);
    return status;
}
