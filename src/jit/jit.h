/* Source to machine code, through the cache, several kernels at a time. */
#ifndef FW_JIT_JIT_H
#define FW_JIT_JIT_H

#include "base/error.h"
#include "base/text.h"
#include "jit/compilers.h"
#include "target/target.h"

typedef struct fw_build {
    const char *key; /* from fw_build_key */
    const char *source;
    fw_binary binary; /* the caller frees it, whatever the outcome */
    bool compiled;    /* rather than found in the cache */
} fw_build;

fw_status fw_identify(const fw_target *target, fw_identity *identity);
const char *fw_build_key(fw_arena *arena, const fw_identity *identity, const char *source);
fw_status fw_build_all(const fw_target *target, fw_build *builds, int count);

#endif
