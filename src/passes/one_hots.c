/* The gradient of a cross-entropy sums each row of its labels, scaled and as one-hot vectors. That
 * sum is the scale, and without it the gradient needs no sweep of a row before it maps one. */
#include "graph/build.h"
#include "passes/passes.h"

/* With fewer, a row stays on chip in any case. */
enum { FEWEST_CLASSES = 256 };

static const fw_node *operand_of(const fw_graph *graph, const fw_node *node, int place) {
    return fw_node_at(graph, node->operands[place]);
}

static bool is_still_along(const fw_node *node, int axis) {
    return node->op == FW_VIEW && fw_size_is(node->attributes.strides[axis], 0);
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

static bool sums_one_hot(const fw_graph *graph, const fw_node *sum) {
    if (sum->op != FW_SUM || sum->dtype != FW_F32 ||
        __builtin_popcountll((uint64_t)sum->attributes.axes) != 1 ||
        operand_of(graph, sum, 0)->op != FW_MUL)
        return false;
    const int axis = __builtin_ctzll((uint64_t)sum->attributes.axes);
    const fw_node *terms = operand_of(graph, sum, 0), *choice = operand_of(graph, terms, 0);
    if (choice->op != FW_WHERE)
        return false;
    const fw_node *other = fw_node_at(graph, fw_under_views(graph, choice->operands[2]));
    return other->op == FW_CONSTANT && other->attributes.value.real == 0 &&
           operand_of(graph, choice, 1)->op == FW_CONSTANT &&
           is_one_hot(graph, operand_of(graph, choice, 0), axis) &&
           operand_of(graph, terms, 1)->shape.rank &&
           is_still_along(operand_of(graph, terms, 1), axis);
}

static int rewrite(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    (void)state, (void)number, (void)operands;
    if (!sums_one_hot(graph, node))
        return fw_graph_add(graph, *node);
    const fw_node terms = *operand_of(graph, node, 0), scale = *operand_of(graph, &terms, 1);
    fw_size strides[FW_MAX_RANK] = {{0}};
    for (int axis = 0, kept = 0; axis < scale.shape.rank; axis++)
        if (!(node->attributes.axes >> axis & 1))
            strides[kept++] = scale.attributes.strides[axis];
    const int hit = operand_of(graph, &terms, 0)->operands[1];
    return fw_add_like(
        graph, node, FW_MUL, hit,
        fw_add_view(graph, *scale.operands, &node->shape, strides, scale.attributes.offset));
}

const fw_graph *fw_sum_one_hots(fw_arena *arena, const fw_graph *graph) {
    for (int number = 0; number < graph->nodes.count; number++)
        if (sums_one_hot(graph, fw_node_at(graph, number)))
            return fw_rebuild(arena, graph, rewrite, NULL, NULL);
    return graph;
}
