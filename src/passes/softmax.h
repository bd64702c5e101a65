/* Recognises a softmax along the rows of a stack of matrices. */
#ifndef FW_PASSES_SOFTMAX_H
#define FW_PASSES_SOFTMAX_H

#include "graph/graph.h"

enum { FW_ABSENT = -1 };

typedef struct fw_stack {
    fw_arena *arena;
    const fw_graph *graph;
    fw_ranges ranges;
    const fw_size *extents; /* matrices, rows and columns */
} fw_stack;

/* Its nodes. Weights that are no softmax are their own logits, and have no reductions. */
typedef struct fw_softmax {
    fw_weighting weighting;
    int logits, peak, total;
    int result; /* before any rounding */
} fw_softmax;

fw_softmax fw_find_softmax(const fw_stack *stack, int weights);

/* What a view spreads along each row, or FW_ABSENT. */
int fw_spread_by(const fw_stack *in, int number);

/* The terms, if the node applies `op` to each row of those, or else FW_ABSENT. */
int fw_terms_of_rows(const fw_stack *stack, int number, fw_op op);

/* What reshapes and casts between floats show. */
int fw_under_roundings(const fw_graph *graph, int number);

#endif
