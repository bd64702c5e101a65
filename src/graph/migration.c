#include "graph/migration.h"

#include "graph/build.h"

/* The host's side of a choice leads by first operands to its external node. */
static void note_offer(fw_migration *migration, const fw_graph *graph, int side) {
    while (fw_node_at(graph, side)->op != FW_EXTERNAL && fw_node_at(graph, side)->operand_count)
        side = fw_node_at(graph, side)->operands[0];
    if (fw_node_at(graph, side)->op == FW_EXTERNAL)
        FW_PUSH(graph->arena, migration->offered, side);
}

int fw_migrate_node(fw_migration *migration, fw_graph *graph, fw_node node, fw_retired retired) {
    if (retired != FW_NOT_RETIRED && node.operand_count != 2)
        fw_throw(FW_INVALID, "a choice or a product has two operands");
    if (retired == FW_RETIRED_PRODUCT)
        return fw_add_matmul(graph, node.operands, node.origin);
    if (retired == FW_RETIRED_CHOICE) {
        note_offer(migration, graph, node.operands[1]);
        return node.operands[0];
    }
    const fw_node *made = node.operand_count == 1 ? fw_node_at(graph, node.operands[0]) : NULL;
    const bool is_of_product = node.op == FW_RESULT && made && made->op != FW_EXTERNAL &&
                               made->dtype == node.dtype &&
                               fw_shape_equal(&made->shape, &node.shape);
    return is_of_product ? node.operands[0] : fw_graph_add(graph, node);
}

typedef struct dropping {
    const bool *is_offered;
    int externals;
} dropping;

static int drop_offers(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    dropping *in = state;
    bool goes = in->is_offered[number];
    for (int i = 0; i < node->operand_count; i++)
        goes |= operands[i] == FW_DROPPED;
    if (goes && node->op == FW_WRITE)
        fw_throw(FW_INVALID, "a write uses the host's side of a choice");
    if (!goes && node->op == FW_EXTERNAL)
        node->attributes.value.integer = in->externals++;
    return goes ? FW_DROPPED : fw_graph_add(graph, *node);
}

fw_graph *fw_finish_migration(const fw_migration *migration, fw_graph *graph) {
    if (!migration->offered.count)
        return graph;
    bool *is_offered = FW_NEW(graph->arena, bool, graph->nodes.count);
    for (int i = 0; i < migration->offered.count; i++)
        is_offered[migration->offered.items[i]] = true;
    return fw_rebuild(graph->arena, graph, drop_offers, &(dropping){is_offered, 0}, NULL);
}
