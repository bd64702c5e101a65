/* The passes that turn convolutions and pools into chains, or into plainer nodes. All throw. */
#ifndef FW_PASSES_CHAINS_H
#define FW_PASSES_CHAINS_H

#include "lower/chain.h"

/* Tests and benchmarks overrule the cost rule: with the longest chain that fits, with the library,
 * with the longest chain on tensor cores if they can run it (for a matmul, from the workspace),
 * with a row network, with patches, or with a matmul that streams its right operand. */
typedef enum fw_preference {
    FW_PREFER_FASTER,
    FW_PREFER_KERNELS,
    FW_PREFER_LIBRARY,
    FW_PREFER_TENSOR_CORES,
    FW_PREFER_NETWORKS,
    FW_PREFER_PATCHES,
    FW_PREFER_STREAMING
} fw_preference;

/* What the passes ask of the skeletons. Times are in seconds. */
typedef struct fw_chain_rules {
    const void *target;
    /* Of a kernel for `chain`, and a further one for the rest of `whole`. Infinite if none fits. */
    double (*time)(const void *target, const fw_graph *graph, fw_batches batches,
                   const fw_chain *chain, const fw_chain *whole);
    /* Of the library's convolution, and a kernel for the rest. */
    double (*library_time)(const void *target, const fw_graph *graph, fw_batches batches,
                           const fw_chain *whole, bool allows_tf32);
    /* Of a matmul as a layer of a row network, perhaps its only one. Infinite if it cannot be. */
    double (*layer_time)(const void *target, const fw_graph *graph, int matmul, fw_batches batches,
                         bool is_lone);
    const char *no_contraction; /* why the contraction skeleton is out of the question, or NULL */
    /* A reduction over space is taken into a chain until this many elements are left. */
    int64_t fewest_elements;
    fw_preference preference;
} fw_chain_rules;

typedef struct fw_found_chain {
    fw_chain chain;
    fw_chain whole; /* all that could follow the convolution, cost aside */
    double time;
    int sole_user; /* the one node outside that uses the chain, or -1 */
} fw_found_chain;

typedef FW_LIST(fw_found_chain) fw_found_chains;

/* The cheapest chain of each convolution that is used. Trials live in `scratch`. */
fw_found_chains fw_find_chains(fw_arena *arena, fw_arena *scratch, const fw_graph *graph,
                               fw_batches batches, const fw_chain_rules *rules);

/* The pool that does as much of a reduction over the space of a chain's result as pays, then what
 * is left of the reduction. Returns -1 if no pool pays. */
int fw_split_reduction(fw_graph *graph, const fw_node *reduction, const fw_level *level,
                       fw_order order, fw_batches batches, int64_t fewest_elements);

/* The same for a reduction over the columns of a matmul's result. */
int fw_split_row_reduction(fw_graph *graph, const fw_node *reduction, const fw_level *level,
                           fw_batches batches);

/* A pool as views and pointwise ops, or as a view and a reduction. */
int fw_expand_pool(fw_graph *graph, const fw_node *pool);

typedef struct fw_chained {
    const fw_graph *graph; /* with no choices, and no pools outside the chains */
    fw_found_chains chains;
    /* For each external node: NULL, or why it was chosen over a kernel. */
    const char **reasons;
} fw_chained;

/* Settles each choice between a kernel and the library, simplifies, and finds the chains. */
fw_chained fw_make_chains(fw_arena *arena, fw_arena *scratch, const fw_graph *graph,
                          fw_batches batches, const fw_chain_rules *rules);

#endif
