/* A CPU plan's convolutions, and its products with constant weights, as oneDNN's primitives. Those
 * read weights that were reordered once, where BLAS reorders them at each call. */
#ifndef FW_RUNTIME_PRIMITIVES_H
#define FW_RUNTIME_PRIMITIVES_H

#include "runtime/onednn.h"
#include "runtime/plan.h"

/* It starts zeroed, in the plan's arena. */
typedef struct fw_primitives {
    fw_packed_weights *packed;
    const char **constants; /* for each buffer that never changes, its address */
    /* Each step's last. A run takes it out, and so another thread's makes its own. */
    _Atomic(fw_primitive *) *of_steps;
} fw_primitives;

/* `primitives` may be NULL. */
bool fw_has_primitive(const fw_primitives *primitives, const fw_plan_step *step);

/* Readies a step that has a primitive, and with `buffers` runs it. Those are the addresses of its
 * two operands and its result. */
fw_status fw_use_primitive(const fw_primitives *primitives, const fw_plan *plan,
                           const fw_plan_step *step, fw_sizes sizes, void *const *buffers);

void fw_destroy_primitives(const fw_primitives *primitives, const fw_plan *plan);

#endif
