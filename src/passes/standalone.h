/* The pass that readies a graph to run with no Python host. */
#ifndef FW_PASSES_STANDALONE_H
#define FW_PASSES_STANDALONE_H

#include "graph/graph.h"

/* A stack of matrices in a buffer, as BLAS can read it. Sizes are in elements. */
typedef struct fw_matrices {
    fw_size offset, stride, pitch; /* to the first, between matrices, and between lines */
    bool is_transposed;            /* the lines are columns */
} fw_matrices;

/* What a `product` node asks of BLAS. Its result is row-major. */
typedef struct fw_product {
    fw_dtype dtype;
    fw_size count, rows, inner, columns;
    fw_matrices left, right;
} fw_product;

typedef struct fw_standalone {
    fw_graph *graph;
    FW_LIST(fw_product) products; /* for each external node */
} fw_standalone;

/* Offers each product to the kernels too, and lays draws out for the device. Throws if any other
 * node needs a host. */
fw_standalone fw_make_standalone(fw_arena *arena, const fw_graph *graph, bool is_gpu);

#endif
