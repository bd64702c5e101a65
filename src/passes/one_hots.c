/* The gradient of a cross-entropy sums each row of its labels, scaled and as one-hot vectors. That
 * sum is the scale, and without it the gradient needs no sweep of a row before it maps one. */
#include "graph/build.h"
#include "lower/layout.h"
#include "passes/passes.h"

/* With fewer, a row stays on chip in any case. */
enum { FEWEST_CLASSES = 256 };

static const fw_node *operand_of(const fw_graph *graph, const fw_node *node, int place) {
    return fw_node_at(graph, node->operands[place]);
}

static bool is_still_along(const fw_node *node, int axis) {
    return node->op == FW_VIEW && node->shape.rank && fw_size_is(node->attributes.strides[axis], 0);
}

static bool counts_along(const fw_graph *graph, const fw_node *view, int axis) {
    bool does = view->op == FW_VIEW && operand_of(graph, view, 0)->op == FW_IOTA &&
                fw_size_is(view->attributes.offset, 0);
    for (int i = 0; does && i < view->shape.rank; i++)
        does = fw_size_is(view->attributes.strides[i], i == axis);
    return does;
}

/* Whether it holds at exactly one place along the axis. */
static bool is_one_hot(const fw_graph *graph, const fw_node *test, int axis) {
    if (test->op != FW_EQ || operand_of(graph, test, 0)->op != FW_CHECKED)
        return false;
    const fw_node *label = operand_of(graph, test, 0), *bound = operand_of(graph, label, 1);
    return bound->op == FW_CONSTANT && bound->attributes.value.integer >= FEWEST_CLASSES &&
           fw_size_is(test->shape.extents[axis], bound->attributes.value.integer) &&
           is_still_along(operand_of(graph, label, 0), axis) &&
           counts_along(graph, operand_of(graph, test, 1), axis);
}

static bool is_zero(const fw_graph *graph, const fw_node *node) {
    while (node->op == FW_CAST || node->op == FW_VIEW)
        node = operand_of(graph, node, 0);
    return node->op == FW_CONSTANT && node->attributes.value.real == 0;
}

/* Whether it is zero but at one place along the axis. */
static bool has_one_term(const fw_graph *graph, int number, int axis) {
    const fw_node *node = fw_under_casts(graph, number);
    if (node->op == FW_MUL)
        return is_still_along(fw_under_casts(graph, node->operands[1]), axis) &&
               has_one_term(graph, node->operands[0], axis);
    return node->op == FW_WHERE && is_zero(graph, operand_of(graph, node, 2)) &&
           !operand_of(graph, node, 1)->shape.rank &&
           is_one_hot(graph, operand_of(graph, node, 0), axis);
}

static bool sums_one_hot(const fw_graph *graph, const fw_node *sum) {
    const uint64_t axes = (uint64_t)sum->attributes.axes;
    return sum->op == FW_SUM && sum->dtype == FW_F32 && __builtin_popcountll(axes) == 1 &&
           has_one_term(graph, sum->operands[0], __builtin_ctzll(axes));
}

/* The node's value at each row's label, or at any other place, in the shape of the sum. */
static int value_at(fw_graph *graph, const fw_node *sum, int number, bool is_label) {
    const fw_node node = *fw_node_at(graph, number);
    fw_size strides[FW_MAX_RANK] = {{0}};
    if (!node.shape.rank)
        return number;
    for (int axis = 0, kept = 0; node.op == FW_VIEW && axis < node.shape.rank; axis++)
        if (!(sum->attributes.axes >> axis & 1))
            strides[kept++] = node.attributes.strides[axis];
    if (node.op == FW_VIEW)
        return fw_add_view(graph, *node.operands, &sum->shape, strides, node.attributes.offset);
    int operands[3] = {0};
    for (int i = 0; i < node.operand_count; i++) {
        /* The label stands in for the place, and so is still checked. */
        const bool is_place = node.op == FW_EQ && i == 1;
        operands[i] = value_at(graph, sum,
                               is_place ? *operand_of(graph, &node, 0)->operands : node.operands[i],
                               is_label);
    }
    return fw_graph_add(graph, (fw_node){.op = node.op == FW_EQ && !is_label ? FW_NE : node.op,
                                         .dtype = node.dtype,
                                         .shape = sum->shape,
                                         .operand_count = node.operand_count,
                                         .origin = node.origin,
                                         .operands = operands});
}

static int rewrite(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    (void)state, (void)number;
    if (!sums_one_hot(graph, node))
        return fw_graph_add(graph, *node);
    /* The other terms are zeros, or NaN if a scale is not finite. */
    const int own = value_at(graph, node, *operands, true);
    return fw_add_like(graph, node, FW_ADD, own, value_at(graph, node, *operands, false));
}

const fw_graph *fw_sum_one_hots(fw_arena *arena, const fw_graph *graph) {
    for (int number = 0; number < graph->nodes.count; number++)
        if (sums_one_hot(graph, fw_node_at(graph, number)))
            return fw_rebuild(arena, graph, rewrite, NULL, NULL);
    return graph;
}
