#ifndef FW_PASSES_UNFOLD_H
#define FW_PASSES_UNFOLD_H

#include "graph/graph.h"

/* For a convolution that is not transposed and has no bias: a matmul, of which the convolution is a
 * view with the strides `steps`. This adds its `operands` to the graph, and not the matmul itself.
 */
fw_node fw_unfold_convolution(fw_graph *graph, const fw_node *convolution, int operands[2],
                              fw_size steps[FW_MAX_RANK]);

#endif
