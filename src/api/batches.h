/* The batch size, which is symbol 0 of a graph in which nothing else varies. */
#ifndef FW_API_BATCHES_H
#define FW_API_BATCHES_H

#include "graph/graph.h"

/* Both ends are included. */
typedef struct fw_batches {
    int64_t low, high;
} fw_batches;

static inline fw_batches fw_batches_of(const fw_ranges *ranges) {
    return (fw_batches){ranges->low.of[0], ranges->high.of[0]};
}

/* Throws unless the graph is linear in it, and has no other symbol. */
static inline fw_batches fw_batches_of_graph(const fw_graph *graph) {
    if (graph->is_polynomial)
        fw_throw(FW_INVALID, "in a model, each extent and stride is a count or a multiple of the "
                             "batch size, and one axis of an array at most has the batch size");
    return fw_batches_of(&graph->ranges);
}

static inline fw_sizes fw_batch_alone(int64_t batch) {
    return (fw_sizes){{batch}};
}

#endif
