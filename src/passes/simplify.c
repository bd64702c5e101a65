#include <math.h>

#include "lower/layout.h"
#include "passes/passes.h"

static int add_like(fw_graph *graph, const fw_node *model, fw_op op, int a, int b) {
    const int operands[] = {a, b};
    return fw_graph_add(graph, (fw_node){.op = op,
                                         .dtype = model->dtype,
                                         .shape = model->shape,
                                         .operand_count = fw_ops[op].arity,
                                         .origin = model->origin,
                                         .operands = operands});
}

static int add_constant(fw_graph *graph, const fw_node *model, double value) {
    fw_node constant = {.op = FW_CONSTANT, .dtype = model->dtype, .origin = model->origin};
    if (fw_dtypes[model->dtype].floating)
        constant.attributes.value.real = value;
    else
        constant.attributes.value.integer = (int64_t)value;
    return fw_graph_add(graph, constant);
}

static int skip_reshapes(const fw_graph *graph, int node) {
    while (fw_is_reshape(graph, fw_node_at(graph, node)))
        node = fw_node_at(graph, node)->operands[0];
    return node;
}

/* A small constant power is cheaper, and rounds less, as products and roots. Returns -1 if not. */
static int expand_power(fw_graph *graph, const fw_node *node) {
    int base = node->operands[0];
    const fw_node *exponent = fw_node_at(graph, node->operands[1]);
    if (exponent->op != FW_CONSTANT || !fw_dtypes[node->dtype].floating ||
        !fw_shape_equal(&fw_node_at(graph, base)->shape, &node->shape))
        return -1;
    double power = exponent->attributes.value.real, size = fabs(power);
    if (size == 0.5)
        return add_like(graph, node, power > 0 ? FW_SQRT : FW_RSQRT, base, 0);
    if (size != 1 && size != 2 && power != 3 && power != 4)
        return -1;
    int result = size == 1 ? base : add_like(graph, node, FW_MUL, base, base);
    if (power > 2)
        result = add_like(graph, node, FW_MUL, result, power == 3 ? base : result);
    return power > 0 ? result : add_like(graph, node, FW_DIV, add_constant(graph, node, 1), result);
}

static double result_of_nothing(fw_op op) {
    switch (op) {
    case FW_PROD:
        return 1;
    case FW_LOGSUMEXP:
    case FW_PEAK:
        return -INFINITY;
    case FW_CENTER:
        return NAN;
    default:
        return 0;
    }
}

static int rewrite(fw_graph *graph, const fw_node *node, int *operands) {
    if (node->op == FW_VIEW || node->op == FW_EXTERNAL)
        for (int i = 0; i < node->operand_count; i++)
            operands[i] = skip_reshapes(graph, operands[i]);
    if (node->op == FW_CAST || fw_is_reshape(graph, node)) {
        const fw_node *operand = fw_node_at(graph, operands[0]);
        if (operand->dtype == node->dtype && fw_shape_equal(&operand->shape, &node->shape))
            return operands[0];
    }
    /* An input may change before it is read, so the partitioner needs a node that it can store. */
    if (node->op == FW_WRITE && fw_node_at(graph, operands[1])->op == FW_INPUT)
        operands[1] = add_like(graph, node, FW_COPY, operands[1], 0);
    if (node->op == FW_INSERT && fw_size_is(fw_node_elements(graph, operands[1]), 0))
        return operands[0];
    if (fw_is_reduce(node->op) && fw_size_is(fw_reduced_length(graph, node), 0))
        return add_like(graph, node, FW_VIEW,
                        add_constant(graph, node, result_of_nothing(node->op)), 0);
    int expanded = node->op == FW_POW ? expand_power(graph, node) : -1;
    return expanded >= 0 ? expanded : fw_graph_add(graph, *node);
}

fw_graph *fw_simplify(fw_arena *arena, const fw_graph *graph) {
    fw_graph *simpler = fw_graph_new(arena);
    int *renamed = FW_NEW(arena, int, graph->nodes.count);
    for (int number = 0; number < graph->nodes.count; number++) {
        fw_node node = *fw_node_at(graph, number);
        int *operands = FW_NEW(arena, int, node.operand_count);
        for (int i = 0; i < node.operand_count; i++)
            operands[i] = renamed[node.operands[i]];
        node.operands = operands;
        renamed[number] = rewrite(simpler, &node, operands);
    }
    for (int i = 0; i < graph->outputs.count; i++) {
        int output = skip_reshapes(simpler, renamed[graph->outputs.items[i]]);
        fw_node node = *fw_node_at(simpler, output);
        node.origin = fw_node_at(graph, graph->outputs.items[i])->origin;
        if (node.op == FW_INPUT || fw_ints_find(&simpler->outputs, output) >= 0)
            output = add_like(simpler, &node, FW_COPY, output, 0);
        fw_graph_add_output(simpler, output);
    }
    return simpler;
}
