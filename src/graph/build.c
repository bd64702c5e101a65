#include "graph/build.h"

#include <string.h>

/* Its operands are those of the new graph, and are also given in `operands`. */
static fw_node renamed_node(fw_arena *arena, const fw_node *old, const int *renamed,
                            int **operands) {
    fw_node node = *old;
    node.operands = *operands = FW_NEW(arena, int, node.operand_count);
    for (int i = 0; i < node.operand_count; i++)
        (*operands)[i] = renamed[old->operands[i]];
    return node;
}

static void add_outputs(fw_graph *rebuilt, const fw_graph *graph, const int *renamed) {
    for (int i = 0; i < graph->outputs.count; i++)
        fw_graph_add_output(rebuilt, renamed[graph->outputs.items[i]]);
}

fw_graph *fw_reorder(fw_arena *arena, const fw_graph *graph, const bool *goes_first) {
    fw_graph *rebuilt = fw_graph_new(arena);
    int *renamed = FW_NEW(arena, int, graph->nodes.count), *operands = NULL;
    for (int round = 0; round < 2; round++)
        for (int number = 0; number < graph->nodes.count; number++)
            if (goes_first[number] == !round)
                renamed[number] = fw_graph_add(
                    rebuilt, renamed_node(arena, fw_node_at(graph, number), renamed, &operands));
    add_outputs(rebuilt, graph, renamed);
    return rebuilt;
}

fw_graph *fw_rebuild(fw_arena *arena, const fw_graph *graph, fw_rewrite rewrite, void *state,
                     fw_ints *followed) {
    fw_graph *rebuilt = fw_graph_new(arena);
    fw_graph_reserve(rebuilt, 2 * graph->nodes.count);
    int *renamed = FW_NEW(arena, int, graph->nodes.count), *operands = NULL;
    for (int number = 0; number < graph->nodes.count; number++) {
        fw_node node = renamed_node(arena, fw_node_at(graph, number), renamed, &operands);
        renamed[number] = rewrite(state, rebuilt, number, &node, operands);
    }
    add_outputs(rebuilt, graph, renamed);
    for (int i = 0; followed && i < followed->count; i++)
        if (followed->items[i] != FW_DROPPED)
            followed->items[i] = renamed[followed->items[i]];
    return rebuilt;
}

int *fw_count_uses(fw_arena *arena, const fw_graph *graph) {
    int *uses = FW_NEW(arena, int, graph->nodes.count);
    for (int i = 0; i < graph->outputs.count; i++)
        uses[graph->outputs.items[i]]++;
    for (int number = graph->nodes.count - 1; number >= 0; number--) {
        const fw_node *node = fw_node_at(graph, number);
        if (uses[number] || node->op == FW_WRITE || node->op == FW_EXTERNAL)
            for (int i = 0; i < node->operand_count; i++)
                uses[node->operands[i]]++;
    }
    return uses;
}

int fw_add_like(fw_graph *graph, const fw_node *model, fw_op op, int a, int b) {
    const int operands[] = {a, b};
    return fw_graph_add(graph, (fw_node){.op = op,
                                         .dtype = model->dtype,
                                         .shape = model->shape,
                                         .operand_count = fw_ops[op].arity,
                                         .origin = model->origin,
                                         .operands = operands});
}

int fw_add_constant(fw_graph *graph, const fw_node *model, double value) {
    fw_node constant = {.op = FW_CONSTANT, .dtype = model->dtype, .origin = model->origin};
    if (fw_dtypes[model->dtype].floating)
        constant.attributes.value.real = value;
    else
        constant.attributes.value.integer = (int64_t)value;
    return fw_graph_add(graph, constant);
}

int fw_add_pointwise(fw_graph *graph, fw_op op, fw_dtype dtype, const int *operands) {
    const fw_node *model = fw_node_at(graph, operands[0]);
    for (int i = 1; i < fw_ops[op].arity; i++)
        if (fw_node_at(graph, operands[i])->shape.rank > model->shape.rank)
            model = fw_node_at(graph, operands[i]);
    return fw_graph_add(graph, (fw_node){.op = op,
                                         .dtype = dtype,
                                         .shape = model->shape,
                                         .operand_count = fw_ops[op].arity,
                                         .origin = model->origin,
                                         .operands = operands});
}

int fw_add_view(fw_graph *graph, int operand, const fw_shape *shape, const fw_size *strides,
                fw_size offset) {
    fw_node view = {.op = FW_VIEW,
                    .dtype = fw_node_at(graph, operand)->dtype,
                    .shape = *shape,
                    .attributes.offset = offset,
                    .operand_count = 1,
                    .origin = FW_NO_ORIGIN,
                    .operands = &operand};
    if (strides)
        memcpy(view.attributes.strides, strides, (size_t)shape->rank * sizeof *strides);
    return fw_graph_add(graph, view);
}

int fw_add_reshape(fw_graph *graph, int operand, const fw_shape *shape) {
    fw_size strides[FW_MAX_RANK];
    fw_shape_strides(shape, strides);
    return fw_add_view(graph, operand, shape, strides, fw_fixed(0));
}

int fw_add_reduction(fw_graph *graph, fw_op op, int operand, int64_t axes, int origin) {
    const fw_node *whole = fw_node_at(graph, operand);
    fw_node reduction = {.op = op,
                         .dtype = whole->dtype,
                         .attributes.axes = axes,
                         .operand_count = 1,
                         .origin = origin,
                         .operands = &operand};
    for (int axis = 0; axis < whole->shape.rank; axis++)
        if (!(axes >> axis & 1))
            reduction.shape.extents[reduction.shape.rank++] = whole->shape.extents[axis];
    return fw_graph_add(graph, reduction);
}

int fw_add_cast(fw_graph *graph, int operand, fw_dtype dtype) {
    return fw_node_at(graph, operand)->dtype == dtype
               ? operand
               : fw_add_pointwise(graph, FW_CAST, dtype, &operand);
}

int fw_add_matmul(fw_graph *graph, const int factors[2], int origin) {
    const fw_node left = *fw_node_at(graph, factors[0]);
    const fw_size *extents = left.shape.extents;
    const fw_node matmul = {
        .op = FW_MATMUL,
        .dtype = fw_dtypes[left.dtype].held_as,
        .shape = {3, {extents[0], extents[1], fw_node_at(graph, factors[1])->shape.extents[2]}},
        .operand_count = 2,
        .origin = origin,
        .operands = factors};
    return fw_add_cast(graph, fw_graph_add(graph, matmul), left.dtype);
}

int fw_add_prompt_copy(fw_graph *graph, int node) {
    const fw_node model = *fw_node_at(graph, node);
    return fw_graph_add(graph, (fw_node){FW_COPY,
                                         model.dtype,
                                         model.shape,
                                         {.value.integer = FW_PROMPT},
                                         1,
                                         model.origin,
                                         &node});
}

static int keep_if_used(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    (void)operands;
    const int *uses = state;
    return uses[number] || fw_stays_unused(node->op) ? fw_graph_add(graph, *node) : FW_DROPPED;
}

fw_graph *fw_drop_unused(fw_arena *arena, const fw_graph *graph) {
    return fw_rebuild(arena, graph, keep_if_used, fw_count_uses(arena, graph), NULL);
}
