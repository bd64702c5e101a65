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

fw_status fw_cc_identify(fw_identity *identity);
fw_status fw_cc_compile(const char *source, fw_binary *binary);

#endif
