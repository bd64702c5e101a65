#ifndef FW_PASSES_UNFOLD_H
#define FW_PASSES_UNFOLD_H

#include "graph/graph.h"

/* For a convolution that is not transposed and has no bias: a matmul with the same elements in the
 * same order. This adds its `operands` to the graph, and not the matmul itself. */
fw_node fw_unfold_convolution(fw_graph *graph, const fw_node *convolution, int operands[2]);

#endif
