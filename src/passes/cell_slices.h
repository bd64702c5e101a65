/* Follows some columns of each sample back through the views and joins of an unrolled step. */
#ifndef FW_PASSES_CELL_SLICES_H
#define FW_PASSES_CELL_SLICES_H

#include "graph/graph.h"

/* Column c of sample s is element offset + s * pitch + c of the node. A broadcast slice leaves out
 * the c. */
typedef struct fw_slice {
    int node;
    fw_size offset, pitch;
    bool is_broadcast;
} fw_slice;

typedef struct fw_slicer {
    const fw_graph *graph;
    fw_size samples;
} fw_slicer;

fw_slice fw_slice_of(const fw_slicer *in, int node, fw_size offset, fw_size pitch);
bool fw_slice_equal(fw_slice a, fw_slice b);

static inline fw_slice fw_one_column(fw_slice broadcast) {
    broadcast.is_broadcast = false;
    return broadcast;
}

/* The node's columns, if it has a row for each sample and the slice lies within those; or 0. */
int64_t fw_columns_round(const fw_slicer *in, fw_slice at, int64_t width);

/* Whether the node has these columns and no others. */
bool fw_is_whole_node(const fw_slicer *in, fw_slice at, int64_t width);

/* Where the columns come from. */
fw_slice fw_resolve_slice(const fw_slicer *in, fw_slice at, int64_t width);

/* For a slice of a view: the one value of each sample that it repeats, or else the slice. */
fw_slice fw_under_broadcast(const fw_slicer *in, fw_slice at, int64_t width);

#endif
