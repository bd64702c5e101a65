/* The two compilers of generated source: NVRTC, and the system's C compiler. */
#ifndef FW_JIT_COMPILERS_H
#define FW_JIT_COMPILERS_H

#include "jit/cache.h"

/* Everything but the source that decides what a compiler makes. The first line is for people. */
typedef struct fw_identity {
    char text[2 * PATH_MAX];
} fw_identity;

fw_status fw_nvrtc_identify(int architecture, fw_identity *identity);
fw_status fw_nvrtc_compile(int architecture, const char *source, fw_binary *binary);

enum { FW_MOST_CC_FLAGS = 32 };

/* Lists one attempt's flags, up to a NULL. Returns false past the last attempt. */
bool fw_cc_flags(int attempt, const char **flags);
/* Code for the native processor must not be run on another kind. */
uint64_t fw_hash_processor(void);
fw_status fw_cc_identify(fw_identity *identity);
fw_status fw_cc_compile(const char *source, fw_binary *binary);

#endif
