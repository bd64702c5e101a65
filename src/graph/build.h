/* What passes build new graphs with. All of it throws. */
#ifndef FW_GRAPH_BUILD_H
#define FW_GRAPH_BUILD_H

#include "graph/graph.h"

enum { FW_DROPPED = -1 };

/* Adds to `graph` what is to stand for the old graph's node `number`, and returns that or
 * FW_DROPPED. `node` is a copy of it, whose operands are `operands`, already in the new graph. */
typedef int (*fw_rewrite)(void *state, fw_graph *graph, int number, fw_node *node, int *operands);

/* Copies a graph through `rewrite`. Renames the nodes in `followed`, which may be NULL. */
fw_graph *fw_rebuild(fw_arena *arena, const fw_graph *graph, fw_rewrite rewrite, void *state,
                     fw_ints *followed);

/* Copies a graph with some nodes ahead of the rest. Their operands must be among them. */
fw_graph *fw_reorder(fw_arena *arena, const fw_graph *graph, const bool *goes_first);

/* For each node, how often an output, an effect or a node that those need names it. */
int *fw_count_uses(fw_arena *arena, const fw_graph *graph);
fw_graph *fw_drop_unused(fw_arena *arena, const fw_graph *graph);

/* These give the new node the dtype and the origin of `model`; the first gives it its shape too. */
int fw_add_like(fw_graph *graph, const fw_node *model, fw_op op, int a, int b);
int fw_add_constant(fw_graph *graph, const fw_node *model, double value);

/* This takes the shape and the origin of the first operand of the highest rank. */
int fw_add_pointwise(fw_graph *graph, fw_op op, fw_dtype dtype, const int *operands);

/* These keep the operand's dtype. NULL strides are all 0. */
int fw_add_view(fw_graph *graph, int operand, const fw_shape *shape, const fw_size *strides,
                fw_size offset);
int fw_add_reshape(fw_graph *graph, int operand, const fw_shape *shape);
int fw_add_reduction(fw_graph *graph, fw_op op, int operand, int64_t axes, int origin);

/* One that is stored, and in its turn. */
int fw_add_prompt_copy(fw_graph *graph, int node);
/* Returns the operand itself if it has the dtype. */
int fw_add_cast(fw_graph *graph, int operand, fw_dtype dtype);
/* Of two factors, rounded to their dtype. */
int fw_add_matmul(fw_graph *graph, const int factors[2], int origin);

#endif
