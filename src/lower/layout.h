/* Index maps of views and reductions. */
#ifndef FW_LOWER_LAYOUT_H
#define FW_LOWER_LAYOUT_H

#include "lower/index.h"

/* The coordinates of element `flat` of a row-major array. */
void fw_coordinates(fw_indexes *indexes, const fw_shape *shape, int flat, int *coordinates);
/* The element of its operand that element `flat` of a view, or of a write, addresses. */
int fw_view_index(fw_indexes *indexes, const fw_node *view, int flat);
/* The element of its operand that a reduction reads for result `flat` at the current column. */
int fw_reduced_index(fw_indexes *indexes, const fw_graph *graph, const fw_node *reduction,
                     int flat);

/* Whether a node is a view that only changes the shape. */
bool fw_is_reshape(const fw_graph *graph, const fw_node *node);
/* Whether a node is a view that only reorders axes; if so, stores the view that undoes it. */
bool fw_invert_view(const fw_graph *graph, const fw_node *node, fw_node *inverse);
/* Whether two reductions combine the same elements of operands of one size. */
bool fw_reduce_alike(const fw_graph *graph, const fw_node *a, const fw_node *b);

#endif
