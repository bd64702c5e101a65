/* Chooses what a float32 density computes in float64. */
#include "graph/build.h"
#include "mcmc/density.h"

typedef struct widener {
    const fw_graph *narrow;
    bool *is_wide;
} widener;

static int widen(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    const widener *in = state;
    for (int i = 0; i < node->operand_count; i++) {
        const int operand = fw_node_at(in->narrow, number)->operands[i];
        const fw_dtype own = fw_node_at(in->narrow, operand)->dtype;
        const fw_dtype dtype = in->is_wide[number] && fw_dtypes[own].floating ? FW_F64 : own;
        if (fw_node_at(graph, operands[i])->dtype != dtype)
            operands[i] = fw_add_pointwise(graph, FW_CAST, dtype, &operands[i]);
    }
    node->dtype = in->is_wide[number] ? FW_F64 : node->dtype;
    return fw_graph_add(graph, *node);
}

static bool is_plain_arithmetic(const fw_node *node) {
    const fw_op op = node->op;
    return node->dtype == FW_F32 &&
           (op == FW_ADD || op == FW_SUB || op == FW_NEG || op == FW_MUL || op == FW_FMA ||
            op == FW_WHERE || op == FW_SUM || op == FW_VIEW || op == FW_COPY);
}

static bool casts(const fw_graph *graph, const fw_node *node, fw_dtype from, fw_dtype to) {
    return node->op == FW_CAST && node->dtype == to &&
           fw_node_at(graph, node->operands[0])->dtype == from;
}

static bool has_any(const bool *is_marked, const fw_node *node) {
    for (int i = 0; i < node->operand_count; i++)
        if (is_marked[node->operands[i]])
            return true;
    return false;
}

static void mark_long_sums(fw_arena *arena, const fw_graph *graph, bool *is_wide) {
    fw_graph density_alone = *graph;
    density_alone.outputs.count = FW_LOG_DENSITY + 1;
    const int *uses = fw_count_uses(arena, &density_alone);
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        if (uses[number] && node->dtype == FW_F32 &&
            fw_node_elements(graph, number).fixed <= FW_MOST_UNROLLED)
            is_wide[number] =
                has_any(is_wide, node) ||
                (node->op == FW_SUM && fw_reduced_length(graph, node).fixed > FW_MOST_UNROLLED);
    }
}

/* As in lgamma(r + y) - lgamma(r), where rounding the sum or either term leaves only noise once r
 * is large. */
static void mark_around_float64(fw_arena *arena, const fw_graph *graph, const bool *varies,
                                bool *is_wide) {
    const int count = graph->nodes.count;
    bool *follows = FW_NEW(arena, bool, count), *leads = FW_NEW(arena, bool, count);
    for (int number = 0; number < count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        follows[number] = (varies[number] && casts(graph, node, FW_F64, FW_F32)) ||
                          (is_plain_arithmetic(node) && has_any(follows, node));
        leads[number] = casts(graph, node, FW_F32, FW_F64);
    }
    for (int number = count - 1; number >= 0; number--) {
        const fw_node *node = fw_node_at(graph, number);
        for (int i = 0; leads[number] && i < node->operand_count; i++)
            leads[node->operands[i]] |= is_plain_arithmetic(fw_node_at(graph, node->operands[i]));
        is_wide[number] |= leads[number] || follows[number];
    }
}

fw_graph *fw_widen_density(fw_arena *arena, const fw_graph *graph, bool wholly) {
    widener in = {graph, FW_NEW(arena, bool, graph->nodes.count)};
    bool *varies = FW_NEW(arena, bool, graph->nodes.count);
    varies[graph->inputs.items[0]] = true;
    mark_long_sums(arena, graph, in.is_wide);
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        if (has_any(varies, node)) {
            varies[number] = true;
            in.is_wide[number] |= wholly && node->dtype == FW_F32;
        }
    }
    mark_around_float64(arena, graph, varies, in.is_wide);
    return fw_rebuild(arena, graph, widen, &in, NULL);
}
