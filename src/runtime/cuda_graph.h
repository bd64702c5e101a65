/* The CUDA driver's graphs. A context is current for all of these but the first. */
#ifndef FW_RUNTIME_CUDA_GRAPH_H
#define FW_RUNTIME_CUDA_GRAPH_H

#include "skeletons/kernel.h"

/* Whether the driver is new enough for the rest. */
bool fw_cuda_has_graphs(void);

/* A stream that does not wait for the default one. */
fw_status fw_cuda_new_stream(void **stream);
void fw_cuda_destroy_stream(void *stream);

typedef struct fw_cuda_graph {
    void *nodes, *executable;
} fw_cuda_graph;

/* Until fw_cuda_end_capture, work that is given to the stream is recorded, and does not run. */
fw_status fw_cuda_begin_capture(void *stream);
/* The nodes that the next captured work would wait for. They last until then. */
fw_status fw_cuda_last_nodes(void *stream, void *const **nodes, size_t *count);
fw_status fw_cuda_follow_nodes(void *stream, void **nodes, size_t count);
/* With no `graph`, the capture is thrown away. */
fw_status fw_cuda_end_capture(void *stream, fw_cuda_graph *graph);

/* Gives a captured launch new arguments, from the graph's next launch on. */
fw_status fw_cuda_set_arguments(const fw_cuda_graph *graph, void *node, const fw_launch *launch,
                                fw_sizes sizes, void **parameters);
fw_status fw_cuda_launch_graph(const fw_cuda_graph *graph, void *stream);
/* Launches that are under way still finish. */
void fw_cuda_destroy_graph(fw_cuda_graph *graph);

#endif
