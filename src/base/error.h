/* Errors: a thread-local message, and a non-local exit for code whose memory an arena owns. */
#ifndef FW_BASE_ERROR_H
#define FW_BASE_ERROR_H

#include "fusewright.h"

#define FW_PRINTF(format_position) \
    __attribute__((format(printf, (format_position), (format_position) + 1)))

enum { FW_MESSAGE_CAPACITY = 4096 };

/* Records the message and returns `status`. The arguments may include fw_last_error(). */
fw_status fw_fail(fw_status status, const char *format, ...) FW_PRINTF(2);

/* Runs `body` in the C locale, so that numbers read and print alike everywhere, and returns the
 * status that it threw, if any. */
fw_status fw_try(void (*body)(void *), void *state);

/* Leaves the innermost fw_try. The caller must hold nothing but arena memory. */
_Noreturn void fw_throw(fw_status status, const char *format, ...) FW_PRINTF(2);

/* Throws a status that is not FW_OK, with its message. */
static inline void fw_must(fw_status status) {
    if (status != FW_OK)
        fw_throw(status, "%s", fw_last_error());
}

#endif
