/* Machine code to a callable function, once for the process.
 *
 * Nothing is unloaded: a user's CUDA graph may launch a kernel long after its plan is gone. */
#ifndef FW_RUNTIME_LOADER_H
#define FW_RUNTIME_LOADER_H

#include "jit/jit.h"

/* `context` is a CUDA context, or NULL for the CPU. */
void *fw_find_loaded(void *context, const char *key);
fw_status fw_load(void *context, const fw_build *build, const fw_kernel *kernel, void **function);
/* Loads a kernel, and compiles it if need be; with no `function`, only compiles it. The caller
 * frees `build->binary`, whatever the outcome. This may throw. */
fw_status fw_load_one(fw_arena *arena, const fw_target *target, void *context,
                      const fw_kernel *kernel, fw_build *build, void **function);

#endif
