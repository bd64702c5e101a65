/* Machine code to callable functions, once for the process.
 *
 * Nothing is unloaded: a user's CUDA graph may launch a kernel long after its plan is gone. */
#ifndef FW_RUNTIME_LOADER_H
#define FW_RUNTIME_LOADER_H

#include "jit/jit.h"
#include "skeletons/kernel.h"

/* `context` is a CUDA context, or NULL for the CPU. */
bool fw_is_loaded(void *context, const char *key);
/* Gives each launch its function. The build needs its binary only if its key is not loaded yet. */
fw_status fw_load(void *context, const fw_build *build, fw_launch *launches, int count);
/* Loads one launch's kernel, and compiles it if need be; with no `launch`, only compiles it. The
 * caller sets `build->source`, and frees `build->binary` whatever the outcome. This may throw. */
fw_status fw_load_one(fw_arena *arena, const fw_target *target, void *context, fw_build *build,
                      fw_launch *launch);

#endif
