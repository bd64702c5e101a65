/* Finds the cell of a loop that the model has unrolled. */
#ifndef FW_PASSES_CELLS_H
#define FW_PASSES_CELLS_H

#include "passes/stacks.h"

typedef struct fw_cell_match {
    int loop;                          /* or FW_NO_NODE */
    const int *states[FW_MOST_STATES]; /* of each, the node that holds it after each step */
} fw_cell_match;

/* `products` are matmuls of the same weights, one for each step. If each multiplies a state that
 * the step before made, adds the loop that gives all the states. Throws. */
fw_cell_match fw_match_cell(fw_arena *arena, fw_graph *graph, const int *products, int steps);

#endif
