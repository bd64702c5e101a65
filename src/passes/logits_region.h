/* Finds what follows a Linear layer into a softmax, and can be done a chunk of rows at a time. */
#ifndef FW_PASSES_LOGITS_REGION_H
#define FW_PASSES_LOGITS_REGION_H

#include "graph/graph.h"

typedef enum fw_row_role {
    FW_OUTSIDE,
    FW_ROW_BY_ROW, /* each of its rows needs only the same row of the logits */
    FW_TURNED,     /* the transpose of such a node, as a matmul's operand */
    FW_SUMS_ROWS   /* of such a node: the gradient of the weights, or of the bias */
} fw_row_role;

typedef struct fw_row_node {
    fw_row_role role;
    int64_t width;  /* of a row */
    bool is_wanted; /* by a node outside */
} fw_row_node;

/* All that reads something as large as the logits, and what lies between. */
typedef struct fw_logits_region {
    int product;
    fw_size rows;
    int64_t classes;
    fw_row_node *nodes; /* NULL if the logits are needed whole */
    bool *goes_first;   /* what the region reads, and the nodes that stay ahead of that */
} fw_logits_region;

fw_logits_region fw_find_logits_region(fw_arena *arena, const fw_graph *graph, fw_ranges ranges,
                                       int product);

#endif
