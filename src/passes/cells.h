/* Finds the cell of a loop that the model has unrolled. */
#ifndef FW_PASSES_CELLS_H
#define FW_PASSES_CELLS_H

#include "passes/stacks.h"

/* A node that is some of a loop's states after a step, side by side. */
typedef struct fw_held_states {
    int node, step, first, count; /* the step is the loop's, which counts each stage */
} fw_held_states;

typedef struct fw_cell_match {
    int loop; /* or FW_NO_NODE */
    FW_LIST(fw_held_states) holders;
} fw_cell_match;

/* `products` are matmuls of the same weights, one for each step. If each multiplies states that
 * the step before made, adds the loop that gives all the states. Throws. */
fw_cell_match fw_match_cell(fw_arena *arena, fw_graph *graph, const int *products, int steps);

#endif
