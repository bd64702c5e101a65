/* The passes from a captured log density to what a sampler's kernel evaluates. All throw.
 *
 * A density is a graph with no batch axis. Its first input is the point, and the others are data.
 * Its outputs are those that abi.h lists, of which the gradient is optional. */
#ifndef FW_PASSES_DENSITY_H
#define FW_PASSES_DENSITY_H

#include "mcmc/routine.h"

typedef struct fw_density {
    /* All that depends on the data alone. It has the captured graph's inputs, and runs once. */
    fw_graph *prologue;
    /* Its inputs are the point, and then the prologue's outputs. */
    fw_graph *graph;
} fw_density;

/* The node that a chain cannot evaluate: its origin, and its number if it is external, or -1. */
typedef struct fw_obstacle {
    int origin, external;
} fw_obstacle;

/* With `transposes`, data is laid out with its longest axis innermost, for a GPU's lanes. */
fw_density fw_split_density(fw_arena *arena, const fw_graph *graph, bool transposes,
                            fw_obstacle *obstacle);

/* Leaves only sums, products and extremes. */
fw_graph *fw_make_reductions_plain(fw_arena *arena, const fw_graph *graph);

/* Takes the long sums in a log density, and what follows them, in float64. An acceptance ratio is
 * the small difference of two such sums. So too the arithmetic on either side of what the density
 * computes in float64 itself; or `wholly` all that depends on the point. */
fw_graph *fw_widen_density(fw_arena *arena, const fw_graph *graph, bool wholly);

#endif
