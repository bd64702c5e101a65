/* When each value of a program is computed, and which values outlive the hook that computes them.
 */
#ifndef FW_EMIT_USAGE_H
#define FW_EMIT_USAGE_H

#include "lower/program.h"

typedef struct fw_value_usage {
    uint64_t computed; /* one bit a phase */
    bool kept;         /* a later phase, or the element hook, reads it from the tile */
    int reducer;       /* for a reduction's result */
} fw_value_usage;

/* One running state. Several results may come from it. */
typedef struct fw_reducer {
    const char *name; /* with its dtype, as in "sum_f32" */
    int operand, phase;
} fw_reducer;

typedef struct fw_usage {
    fw_value_usage *values;
    FW_LIST(fw_reducer) reducers;
    int sweep_count; /* phases that visit the elements */
    int kept_bytes;  /* of element values, for each element */
    int live_bytes;  /* the most of those that are needed at once */
} fw_usage;

/* With `keeps_row`, an element value is computed once; without, in each phase that needs it. */
fw_usage fw_find_usage(fw_arena *arena, const fw_program *program, bool keeps_row);

int fw_store_phase(const fw_program *program, const fw_store *store);
/* The value to hand to the store, which rounds to half precision itself. */
int fw_stored_value(const fw_program *program, const fw_store *store);

#endif
