/* A scatter changes its base's buffer, so that it costs only what it touches. This pass makes that
 * safe. Each node that reads the old values becomes a further operand of the scatter, and so is
 * stored before it. Where that cannot be, the scatter gets a copy of its base.
 *
 * It may change an input only if the graph writes its result back there. That write then has
 * nothing left to do. */
#include "graph/build.h"
#include "lower/attention.h"
#include "lower/layout.h"
#include "passes/passes.h"

typedef struct survey {
    const fw_graph *graph;
    fw_ints *readers; /* for a node: those that read it, or a view of it; views are not listed */
    bool *is_output;  /* it or a view of it is */
    int *write_counts;
    bool *may_change_input; /* for a scatter */
    const bool *is_logit;   /* and so cannot be stored */
} survey;

int fw_scatter_of_write(const fw_graph *graph, const fw_node *write) {
    fw_node window = *write;
    window.op = FW_VIEW;
    const int value = fw_under_reshapes(graph, write->operands[1]);
    return fw_node_at(graph, value)->op == FW_SCATTER && fw_is_reshape(graph, &window) &&
                   fw_buffer_owner(graph, value) == write->operands[0]
               ? value
               : -1;
}

static void list_readers(fw_arena *arena, const survey *in) {
    const fw_graph *graph = in->graph;
    const int *uses = fw_count_uses(arena, graph);
    for (int i = 0; i < graph->outputs.count; i++)
        in->is_output[fw_under_views(graph, graph->outputs.items[i])] = true;
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        const bool is_write = node->op == FW_WRITE;
        if (is_write)
            in->write_counts[node->operands[0]]++;
        if (node->op == FW_VIEW || !(uses[number] || is_write || node->op == FW_EXTERNAL))
            continue;
        for (int i = is_write; i < node->operand_count; i++)
            FW_PUSH(arena, in->readers[fw_under_views(graph, node->operands[i])], number);
    }
}

/* Whether all other readers of the base can run first. Writes always come last. */
static bool can_overwrite(const survey *in, int scatter) {
    const int base = fw_node_at(in->graph, scatter)->operands[FW_SCATTER_BASE];
    const fw_ints *readers = &in->readers[base];
    bool can = !in->is_output[base];
    for (int i = 0; i < readers->count; i++) {
        const fw_op op = fw_node_at(in->graph, readers->items[i])->op;
        can &= readers->items[i] == scatter ||
               (readers->items[i] < scatter && op != FW_WRITE && op != FW_SCATTER &&
                op != FW_PATCHES && !in->is_logit[readers->items[i]]);
    }
    return can;
}

/* An input is changed in place by all the scatters on the way to its write, or by none. */
static void find_changes_of_inputs(const survey *in) {
    for (int number = 0; number < in->graph->nodes.count; number++) {
        const fw_node *write = fw_node_at(in->graph, number);
        int scatter = write->op == FW_WRITE ? fw_scatter_of_write(in->graph, write) : -1;
        if (scatter < 0 || in->write_counts[write->operands[0]] > 1 || in->is_output[scatter])
            continue;
        bool can = can_overwrite(in, scatter);
        for (int base; can && (base = fw_node_at(in->graph, scatter)->operands[FW_SCATTER_BASE]) !=
                                  write->operands[0];)
            can = can_overwrite(in, scatter = base);
        in->may_change_input[scatter] = can;
    }
}

typedef struct rewriting {
    const survey *survey;
    int *renamed;
} rewriting;

static int copy_of(fw_graph *graph, const fw_node *scatter, int operand) {
    fw_node model = *fw_node_at(graph, operand);
    model.origin = scatter->origin;
    return fw_add_like(graph, &model, FW_COPY, operand, 0);
}

static int add_scatter(const rewriting *in, fw_graph *graph, int number, fw_node *node) {
    const fw_graph *old = in->survey->graph;
    const int base = fw_node_at(old, number)->operands[FW_SCATTER_BASE];
    const fw_op op = fw_node_at(old, base)->op;
    const bool overwrites = op == FW_INPUT ? in->survey->may_change_input[number]
                                           : op == FW_SCATTER && can_overwrite(in->survey, number);
    fw_ints operands = {0};
    for (int i = 0; i < FW_SCATTER_OPERANDS; i++) {
        /* Values or positions that are elements of the base must be read before it changes. */
        const bool is_base = fw_under_views(old, fw_node_at(old, number)->operands[i]) == base;
        const bool copies = i == FW_SCATTER_BASE ? !overwrites : overwrites && is_base;
        FW_PUSH(graph->arena, operands,
                copies ? copy_of(graph, node, node->operands[i]) : node->operands[i]);
    }
    for (int i = FW_SCATTER_VALUES; overwrites && i < FW_SCATTER_OPERANDS; i++) {
        const int operand = operands.items[i];
        if (operand != node->operands[i])
            FW_PUSH(graph->arena, operands, operand);
    }
    /* A step of the host's runs in its turn, which is earlier. */
    const fw_ints *readers = &in->survey->readers[base];
    for (int i = 0; overwrites && i < readers->count; i++)
        if (readers->items[i] != number && fw_node_at(old, readers->items[i])->op != FW_EXTERNAL)
            FW_PUSH(graph->arena, operands, in->renamed[readers->items[i]]);
    node->operands = operands.items;
    node->operand_count = operands.count;
    return fw_graph_add(graph, *node);
}

static int rewrite(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    (void)operands;
    const rewriting *in = state;
    return in->renamed[number] = node->op == FW_SCATTER ? add_scatter(in, graph, number, node)
                                                        : fw_graph_add(graph, *node);
}

const fw_graph *fw_order_scatters(fw_arena *arena, const fw_graph *graph, fw_ints *followed) {
    const int count = graph->nodes.count;
    bool any = false;
    for (int number = 0; number < count; number++)
        any |= fw_node_at(graph, number)->op == FW_SCATTER;
    if (!any)
        return graph;
    const survey found = {graph,
                          FW_NEW(arena, fw_ints, count),
                          FW_NEW(arena, bool, count),
                          FW_NEW(arena, int, count),
                          FW_NEW(arena, bool, count),
                          fw_find_logits(arena, graph)};
    list_readers(arena, &found);
    find_changes_of_inputs(&found);
    return fw_rebuild(arena, graph, rewrite, &(rewriting){&found, FW_NEW(arena, int, count)},
                      followed);
}
