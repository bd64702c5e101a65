/* A routine as a function, the same for CUDA and for C. kernels/common/routine.h has its macros. */
#ifndef FW_EMIT_ROUTINE_H
#define FW_EMIT_ROUTINE_H

#include "emit/preamble.h"
#include "mcmc/routine.h"

/* What one call costs a chain. Work is in simple ops. */
typedef struct fw_routine_cost {
    double shared_work; /* in loops that the chain's lanes share */
    double own_work;    /* that each lane repeats */
    double merges;      /* of one value across the lanes */
    int64_t scratch_bytes;
    int64_t warp_bytes;      /* of a team's: for each warp's own sums of a scatter */
    int64_t lone_data_bytes; /* read outside any loop */
} fw_routine_cost;

/* Emits `name(a, scratch, point, ...)`, with an array for each result. */
fw_routine_cost fw_emit_routine(fw_text *source, const fw_routine *routine, const char *name,
                                bool has_team);

void fw_routine_needs(const fw_routine *routine, fw_needs *needs);

#endif
