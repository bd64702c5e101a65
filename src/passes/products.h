/* The passes that decide who computes each matmul and convolution, and with what epilogue. All
 * throw. */
#ifndef FW_PASSES_PRODUCTS_H
#define FW_PASSES_PRODUCTS_H

#include "passes/library_calls.h"

/* What these passes work with. Trials live in `scratch`, which any of them may clear. */
typedef struct fw_pass_context {
    fw_arena *arena, *scratch;
    const fw_planning *planning;
} fw_pass_context;

/* Who computes one product of the captured graph. */
typedef struct fw_assignment {
    int product;
    /* A library or the row network. NULL leaves the product to the kernel with the best epilogue.
     */
    const fw_skeleton *skeleton;
    const char *reason; /* for a user, why a library has it */
} fw_assignment;

typedef FW_LIST(fw_assignment) fw_assignments;

typedef struct fw_found_group {
    fw_group group; /* its skeleton is NULL if none takes it */
    fw_group whole; /* all that could follow the product, cost aside */
    fw_bid bid;
    int sole_user; /* the node outside that its epilogue might go on with, or -1 */
} fw_found_group;

typedef FW_LIST(fw_found_group) fw_found_groups;

/* A graph on its way through the passes, with its products' groups. */
typedef struct fw_grouping {
    const fw_graph *graph;
    fw_ints products; /* for each assignment, its node in this graph */
    fw_found_groups groups;
    fw_library_calls calls;
    const fw_skeleton *network; /* if any product is a layer, the skeleton that it was given to */
    /* For each node, if the graph has any cats: its home; and the nodes that fill a cat, if nothing
     * is to copy them there. */
    fw_home *homes;
    fw_ints *parts;
} fw_grouping;

/* assign.c */

/* One for each product, with no skeleton yet. */
fw_assignments fw_list_products(fw_arena *arena, const fw_graph *graph);
/* Makes external nodes of the library's products, and marks the row network's. Any addend that no
 * library takes becomes an `add`. The new graph is in `scratch`. */
fw_grouping fw_apply_assignments(const fw_pass_context *context, const fw_graph *graph,
                                 const fw_assignments *assignments);
/* Gives the library and the row network the products that they do faster than the groups that were
 * found. Returns whether it gave any. */
bool fw_assign_products(const fw_pass_context *context, const fw_grouping *grouping,
                        fw_assignments *assignments);

/* epilogues.c */

/* Finds the cheapest group of each product that is used. */
void fw_find_epilogues(const fw_pass_context *context, fw_grouping *grouping);

/* epilogue_pools.c */

/* Cuts a reduction that follows a group into a pool, which joins the epilogue, and the rest. */
void fw_pool_reductions(const fw_pass_context *context, fw_grouping *grouping);
/* The same for a cross-entropy's softmax, whose logits are stored as well. */
void fw_pool_softmaxes(const fw_pass_context *context, fw_grouping *grouping);
/* Rewrites the pools that no epilogue takes as views, pointwise ops and reductions. */
void fw_expand_pools(const fw_pass_context *context, fw_grouping *grouping);

/* statistics.c */

/* Whether a reduction keeps the columns, and combines runs of rows. If so, it sets their sizes. */
bool fw_reduces_runs(const fw_graph *graph, const fw_node *reduction, int64_t columns,
                     fw_statistics *found);
/* No pass after it may find the groups again, since those would have none. */
void fw_find_statistics(const fw_pass_context *context, fw_grouping *grouping);

/* cats.c */

/* Gives the pieces of large cats their homes, and moves the groups' operands there. */
void fw_place_pieces(const fw_pass_context *context, fw_grouping *grouping);

#endif
