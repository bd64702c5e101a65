/* Arrays that are built a piece at a time, as a loop over time builds them: by a stack, by writes
 * in place, or in the gradient by adding one slice after another. */
#ifndef FW_MCMC_PATCHES_H
#define FW_MCMC_PATCHES_H

#include "graph/graph.h"

/* A node that equals its base but within a box. */
typedef struct fw_patch {
    int base;
    int insert; /* the node whose piece fills that box */
    int count;  /* of the patches down to a node that is none; 0 if this is none */
} fw_patch;

/* One for each node. */
const fw_patch *fw_find_patches(fw_arena *arena, const fw_graph *graph);

/* The first node, down through the bases, that is not a patch which misses this flat place. */
int fw_under_missing_patches(const fw_graph *graph, const fw_patch *patches, int node,
                             int64_t place);

#endif
