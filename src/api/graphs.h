/* What the functions that build a graph share. */
#ifndef FW_API_GRAPHS_H
#define FW_API_GRAPHS_H

#include "graph/build.h"

/* The arguments of any step. */
typedef struct fw_request {
    fw_graph *graph;
    const char *name; /* of an op or a port */
    fw_array arrays[3];
    int array_count;
    fw_dtype dtype;
    int rank, axes[2];
    const int64_t *shape;
    double value;
    const fw_sliding *sliding;
} fw_request;

/* Runs a step, which may throw, unless an earlier one has failed. Its arrays are valid. */
fw_array fw_take_step(const char *function, int (*step)(const fw_request *), fw_request request);
/* That of the first step that failed, whose message becomes the last error. */
fw_status fw_graph_status(const fw_graph *graph);

/* These throw. */
fw_op fw_op_named(const char *name, bool (*is_allowed)(fw_op));
fw_shape fw_shape_given(const fw_request *request);
int fw_axis_given(const fw_shape *shape, int axis);

/* A copy, since adding a node may move the others. */
static inline fw_node fw_array_given(const fw_request *request, int position) {
    return *fw_node_at(request->graph, request->arrays[position]);
}

#endif
