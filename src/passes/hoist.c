/* An epilogue reads nothing from a later product. A diffusion model projects its time step after
 * the convolution that it adds it to, so products that depend on no convolution are moved ahead. */
#include "graph/build.h"
#include "passes/passes.h"

static bool keeps_its_place(const fw_node *node) {
    return node->op == FW_CONVOLUTION || node->op == FW_WRITE || node->op == FW_SCATTER ||
           fw_has_hooks(node->op) || fw_is_draw(node->op) ||
           fw_ops[node->op].class == FW_CLASS_HOST;
}

const fw_graph *fw_hoist_products(fw_arena *arena, const fw_graph *graph) {
    const int count = graph->nodes.count;
    bool *stays = FW_NEW(arena, bool, count), *goes_first = FW_NEW(arena, bool, count);
    bool has_convolved = false, any = false;
    for (int number = 0; number < count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        stays[number] = keeps_its_place(node);
        for (int i = 0; i < node->operand_count; i++)
            stays[number] |= stays[node->operands[i]];
        has_convolved |= node->op == FW_CONVOLUTION;
        goes_first[number] = node->op == FW_MATMUL && !stays[number];
        any |= goes_first[number] && has_convolved;
    }
    if (!any)
        return graph;
    /* With each go its operands, and its own epilogue. The inputs keep their order. */
    for (int number = 0; number < count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        for (int i = 0; !stays[number] && i < node->operand_count; i++)
            goes_first[number] |= goes_first[node->operands[i]];
    }
    for (int number = count - 1; number >= 0; number--) {
        const fw_node *node = fw_node_at(graph, number);
        goes_first[number] |= node->op == FW_INPUT;
        for (int i = 0; goes_first[number] && i < node->operand_count; i++)
            goes_first[node->operands[i]] = true;
    }
    return fw_reorder(arena, graph, goes_first);
}
