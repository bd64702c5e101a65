/* Lowers a log density's graph to a routine. */
#ifndef FW_MCMC_ROUTINE_H
#define FW_MCMC_ROUTINE_H

#include "mcmc/entries.h"

/* `outputs` has a bit for each one wanted. The log density is given in f64, and the others in
 * `dtype`. The graph's reductions must be plain. `has_team` is as in kernels/common/routine.h.
 * Throws if the routine would be too large or too deep. */
fw_routine *fw_lower_routine(fw_arena *arena, const fw_graph *graph, int outputs, fw_dtype dtype,
                             bool has_team);

#endif
