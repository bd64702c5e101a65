/* A twin of a node has the same values with the channels last. */
#ifndef FW_PASSES_TWINS_H
#define FW_PASSES_TWINS_H

#include "graph/graph.h"

/* The node's first axis is the batch. So many after that are its channels, and the rest are space.
 */
typedef struct fw_twin {
    int node, channel_axes; /* none if there are no channel axes */
} fw_twin;

/* A view of the node with its second axis last, or with `undoes` the other way. A view of a view is
 * made as one. */
int fw_move_channels(fw_graph *graph, int node, bool undoes);
/* The twin as a view of the node, and the node as a view of its twin. */
int fw_view_as_twin(fw_graph *graph, int node, int channel_axes);
int fw_view_of_twin(fw_graph *graph, fw_twin twin);

/* A pointwise op, an insert or a pool, on operands that are twins. */
int fw_add_twin(fw_graph *graph, const fw_node *node, int channel_axes, const int *operands);
/* A reduction of the twin's node, from the twin; or -1 if it gives positions. */
int fw_reduce_twin(fw_graph *graph, const fw_node *reduction, fw_twin twin);
/* A view of the twin's node, as a view of the twin; or -1 if an axis of it runs through both
 * channels and space. Sets how many channel axes it has, which is 0 unless they come before space.
 */
int fw_view_through_twin(fw_graph *graph, const fw_node *view, fw_twin twin, int *channel_axes);

#endif
