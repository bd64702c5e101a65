/* Rewrites of one reduction as a pool, and of one pool as plainer nodes. All throw. */
#ifndef FW_PASSES_POOLS_H
#define FW_PASSES_POOLS_H

#include "lower/group.h"
#include "target/target.h"

/* The pool that does as much of a reduction over the space of a level's result as pays, then what
 * is left of the reduction, which keeps `fewest_elements` at least. Returns -1 if no pool pays. */
int fw_split_reduction(fw_graph *graph, const fw_node *reduction, const fw_level *level,
                       fw_order order, fw_ranges ranges, int64_t fewest_elements);

/* The same for a reduction over the columns of a matmul's result. */
int fw_split_row_reduction(fw_graph *graph, const fw_node *reduction, const fw_level *level,
                           fw_ranges ranges);

/* A `peak` or a `sum_exp` of such columns, from a softmax_pool. Returns -1 if it reduces others. */
int fw_split_row_softmax(fw_graph *graph, const fw_node *reduction, const fw_level *level,
                         fw_ranges ranges);

/* A pool as views and pointwise ops, or as a view and a reduction. With `is_stored`, its
 * operand is in memory in any case. */
int fw_expand_pool(fw_graph *graph, const fw_node *pool, const fw_target *target, bool is_stored);

#endif
