/* Shared libraries that are opened at run time, so that building needs none of them. */
#ifndef FW_JIT_LIBRARY_H
#define FW_JIT_LIBRARY_H

#include <stdbool.h>

typedef struct fw_symbol {
    const char *name;
    void *function_pointer; /* where to store its address */
} fw_symbol;

/* Opens the first of `names` (NULLs are skipped) that has all the symbols. One that the process
 * has loaded already comes first. */
bool fw_open_library(const char *const *names, int name_count, const fw_symbol *symbols,
                     int symbol_count);

#endif
