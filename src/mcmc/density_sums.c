/* Puts a log density's reductions into the forms that a routine takes. */
#include <math.h>

#include "graph/build.h"
#include "mcmc/density.h"

/* A view in the shape of a reduction's operand, of something laid out along its kept axes, or along
 * its reduced ones. */
static int spread_over(fw_graph *graph, const fw_node *reduction, int source, bool is_reduced) {
    fw_shape shape = fw_node_at(graph, reduction->operands[0])->shape;
    fw_size strides[FW_MAX_RANK] = {{0}};
    for (int64_t axis = shape.rank - 1, stride = 1; axis >= 0; axis--)
        if ((reduction->attributes.axes >> axis & 1) == is_reduced) {
            strides[axis] = fw_fixed(stride);
            stride *= shape.extents[axis].fixed;
        }
    return fw_add_view(graph, source, &shape, strides, fw_fixed(0));
}

static int reduce_as(fw_graph *graph, const fw_node *reduction, fw_op op, int terms) {
    return fw_add_reduction(graph, op, terms, reduction->attributes.axes, reduction->origin);
}

static int less(fw_graph *graph, const fw_node *reduction, int shift) {
    const int operands[] = {reduction->operands[0], spread_over(graph, reduction, shift, false)};
    return fw_add_pointwise(graph, FW_SUB, reduction->dtype, operands);
}

static int sum_of_exponentials(fw_graph *graph, const fw_node *reduction, int shift) {
    int shifted = less(graph, reduction, shift);
    return reduce_as(graph, reduction, FW_SUM,
                     fw_add_pointwise(graph, FW_EXP, reduction->dtype, &shifted));
}

static int log_sum_exp(fw_graph *graph, const fw_node *node) {
    int peak = reduce_as(graph, node, FW_AMAX, node->operands[0]);
    const int sizes[] = {fw_add_like(graph, node, FW_ABS, peak, 0),
                         fw_add_constant(graph, node, INFINITY)};
    const int choice[] = {fw_add_pointwise(graph, FW_LT, FW_BOOL, sizes), peak,
                          fw_add_constant(graph, node, 0)};
    int shift = fw_add_pointwise(graph, FW_WHERE, node->dtype, choice);
    int sum = sum_of_exponentials(graph, node, shift);
    return fw_add_like(graph, node, FW_ADD, fw_add_like(graph, node, FW_LOG, sum, 0), shift);
}

static int center(fw_graph *graph, const fw_node *node) {
    int count = fw_add_constant(graph, node, (double)fw_reduced_length(graph, node).fixed);
    return fw_add_like(graph, node, FW_DIV, reduce_as(graph, node, FW_SUM, node->operands[0]),
                       count);
}

static int first_position(fw_graph *graph, const fw_node *node, fw_op extreme) {
    fw_size length = fw_reduced_length(graph, node);
    int best = reduce_as(graph, node, extreme, node->operands[0]);
    const int compared[] = {node->operands[0], spread_over(graph, node, best, false)};
    int positions = fw_graph_add(
        graph,
        (fw_node){.op = FW_IOTA, .dtype = FW_I64, .shape = {1, {length}}, .origin = node->origin});
    const int choice[] = {fw_add_pointwise(graph, FW_EQ, FW_BOOL, compared),
                          spread_over(graph, node, positions, true),
                          fw_add_constant(graph, node, (double)length.fixed - 1)};
    return reduce_as(graph, node, FW_AMIN, fw_add_pointwise(graph, FW_WHERE, FW_I64, choice));
}

static int make_plain(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    (void)state;
    (void)number;
    switch (node->op) {
    case FW_LOGSUMEXP:
        return log_sum_exp(graph, node);
    case FW_PEAK:
        return reduce_as(graph, node, FW_AMAX, operands[0]);
    case FW_SUM_EXP:
        return sum_of_exponentials(graph, node, reduce_as(graph, node, FW_AMAX, operands[0]));
    case FW_CENTER:
        return center(graph, node);
    case FW_SPREAD: {
        int gap = less(graph, node, center(graph, node));
        return reduce_as(graph, node, FW_SUM,
                         fw_add_pointwise(graph, FW_MUL, node->dtype, (int[]){gap, gap}));
    }
    case FW_ARGMAX:
        return first_position(graph, node, FW_AMAX);
    case FW_ARGMIN:
        return first_position(graph, node, FW_AMIN);
    default:
        return fw_graph_add(graph, *node);
    }
}

fw_graph *fw_make_reductions_plain(fw_arena *arena, const fw_graph *graph) {
    return fw_rebuild(arena, graph, make_plain, NULL, NULL);
}
