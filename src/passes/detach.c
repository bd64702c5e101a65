/* Readies a graph to run from C, where no host supplies ops or a generator. */
#include "graph/build.h"
#include "passes/passes.h"

/* The stream that kernels/cpu/cpu_draws.h generates fastest has this many threads. */
enum { CPU_DRAW_THREADS = 8 };

static int detach(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    (void)operands;
    const bool is_gpu = *(const bool *)state;
    if (node->op == FW_EXTERNAL || node->attributes.by_value ||
        (node->dtype == FW_OPAQUE && node->op != FW_SEED))
        fw_throw(FW_INVALID, "node %%%d (%s) needs the Python host", number, fw_ops[node->op].name);
    if (fw_is_draw(node->op)) {
        node->attributes.width = is_gpu ? FW_VECTOR_BYTES / fw_dtypes[node->dtype].bytes : 1;
        node->attributes.threads = is_gpu ? 1 : CPU_DRAW_THREADS;
    }
    return fw_graph_add(graph, *node);
}

const fw_graph *fw_detach_from_host(fw_arena *arena, const fw_graph *graph, bool is_gpu) {
    return fw_rebuild(arena, graph, detach, &is_gpu, NULL);
}

/* For each node, whether it is a matmul of half precision whose sums something reads unrounded. */
static bool *find_unrounded(fw_arena *arena, const fw_graph *graph, bool *any) {
    bool *is_unrounded = FW_NEW(arena, bool, graph->nodes.count);
    const int *uses = fw_count_uses(arena, graph);
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        for (int i = 0; uses[number] && node->op != FW_CAST && i < node->operand_count; i++) {
            const fw_node *read = fw_node_at(graph, node->operands[i]);
            if (read->op == FW_MATMUL && fw_node_at(graph, read->operands[0])->dtype != read->dtype)
                *any = is_unrounded[node->operands[i]] = true;
        }
    }
    return is_unrounded;
}

static int widen_factors(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    const bool *is_unrounded = state;
    for (int i = 0; is_unrounded[number] && i < node->operand_count; i++)
        operands[i] = fw_add_cast(graph, operands[i], node->dtype);
    return fw_graph_add(graph, *node);
}

const fw_graph *fw_widen_unrounded_products(fw_arena *arena, const fw_graph *graph) {
    bool any = false, *is_unrounded = find_unrounded(arena, graph, &any);
    return any ? fw_rebuild(arena, graph, widen_factors, is_unrounded, NULL) : graph;
}
