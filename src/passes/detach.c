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
