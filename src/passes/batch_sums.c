/* A reduction of all of a network's result becomes one over each sample, which stays on chip, and
 * one over the batch. */
#include "graph/build.h"
#include "passes/passes.h"

fw_size *fw_find_samples(fw_arena *arena, const fw_graph *graph) {
    fw_size *samples = FW_NEW(arena, fw_size, graph->nodes.count);
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        if (fw_is_layer(node))
            samples[number] = node->shape.extents[1];
        else if (fw_ops[node->op].class != FW_CLASS_HOST && !fw_is_always_loaded(node->op))
            for (int i = 0; i < node->operand_count && fw_size_is(samples[number], 0); i++)
                samples[number] = samples[node->operands[i]];
    }
    return samples;
}

static bool can_be_repeated(fw_op op) {
    return op == FW_SUM || op == FW_PROD || op == FW_AMAX || op == FW_AMIN || op == FW_LOGSUMEXP;
}

static int split(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    fw_size samples = ((const fw_size *)state)[number], width;
    if (!can_be_repeated(node->op) || fw_size_is(samples, 0) || fw_size_is(samples, 1) ||
        !fw_size_is(fw_shape_elements(&node->shape), 1) ||
        !fw_size_divide(fw_node_elements(graph, operands[0]), samples, &width) || width.varying ||
        width.fixed < 2 || width.fixed > FW_MOST_SAMPLE_ELEMENTS)
        return fw_graph_add(graph, *node);
    int rows = fw_add_reshape(graph, operands[0], &(fw_shape){2, {samples, width}});
    int each = fw_add_reduction(graph, node->op, rows, 1 << 1, node->origin);
    int all = fw_add_reduction(graph, node->op, each, 1 << 0, node->origin);
    return node->shape.rank ? fw_add_reshape(graph, all, &node->shape) : all;
}

fw_graph *fw_split_batch_sums(fw_arena *arena, const fw_graph *graph, fw_ints *followed) {
    return fw_rebuild(arena, graph, split, fw_find_samples(arena, graph), followed);
}
