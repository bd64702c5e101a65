#include "passes/softmax.h"

#include <math.h>

#include "lower/layout.h"

static const fw_node *at(const fw_stack *in, int number) {
    return fw_node_at(in->graph, number);
}

/* An operand of the node under any reshapes, if that has the op. */
static int operand_of(const fw_stack *in, int number, fw_op op, int place) {
    const fw_node *node = number == FW_ABSENT ? NULL : at(in, fw_under_reshapes(in->graph, number));
    return node && node->op == op ? node->operands[place] : FW_ABSENT;
}

static bool is_constant(const fw_stack *in, int number, double value) {
    return number != FW_ABSENT && at(in, number)->op == FW_CONSTANT &&
           at(in, number)->attributes.value.real == value;
}

int fw_spread_by(const fw_stack *in, int number) {
    if (number == FW_ABSENT)
        return FW_ABSENT;
    fw_indexes indexes = {in->arena, in->ranges, fw_size_multiply(in->extents[0], in->extents[1]),
                          in->extents[2], .interned.arena = in->arena};
    const int row = fw_index_variable(&indexes, FW_ROW);
    const int flat =
        fw_index_add(&indexes, fw_index_variable(&indexes, FW_COLUMN), row, in->extents[2]);
    return fw_index_under_views(&indexes, in->graph, number, flat) == row
               ? fw_under_views(in->graph, number)
               : FW_ABSENT;
}

int fw_terms_of_rows(const fw_stack *stack, int number, fw_op op) {
    const int terms = operand_of(stack, number, op, 0);
    const fw_shape *shape = terms == FW_ABSENT ? NULL : &at(stack, terms)->shape;
    return shape && shape->rank &&
                   at(stack, fw_under_reshapes(stack->graph, number))->attributes.axes ==
                       INT64_C(1) << (shape->rank - 1) &&
                   fw_size_equal(shape->extents[shape->rank - 1], stack->extents[2])
               ? terms
               : FW_ABSENT;
}

int fw_under_roundings(const fw_graph *graph, int number) {
    for (;;) {
        number = fw_under_reshapes(graph, number);
        const fw_node *node = fw_node_at(graph, number);
        if (node->op != FW_CAST || !fw_dtypes[node->dtype].floating)
            return number;
        number = node->operands[0];
    }
}

/* As python/fusewright/ops/reductions.py writes one. It may have been rounded since. */
fw_softmax fw_find_softmax(const fw_stack *stack, int weights) {
    const fw_stack *in = stack;
    const int result = fw_under_roundings(in->graph, weights);
    const int is_masked = fw_spread_by(in, operand_of(in, result, FW_WHERE, 0));
    const bool is_safe = is_constant(in, operand_of(in, result, FW_WHERE, 1), 0) &&
                         is_constant(in, operand_of(in, is_masked, FW_EQ, 1), -INFINITY);
    const int product = is_safe ? operand_of(in, result, FW_WHERE, 2) : result;
    const int shifted = operand_of(in, operand_of(in, product, FW_MUL, 0), FW_EXP, 0);
    const int share = fw_spread_by(in, operand_of(in, product, FW_MUL, 1));
    const int logits = operand_of(in, shifted, FW_SUB, 0);
    const int peak = fw_spread_by(in, operand_of(in, shifted, FW_SUB, 1));
    const int total = operand_of(in, share, FW_DIV, 1);
    if (logits == FW_ABSENT || at(in, logits)->dtype != FW_F32 ||
        fw_terms_of_rows(in, peak, FW_PEAK) != logits ||
        !is_constant(in, operand_of(in, share, FW_DIV, 0), 1) ||
        fw_terms_of_rows(in, total, FW_SUM_EXP) != logits ||
        (is_safe && fw_terms_of_rows(in, operand_of(in, is_masked, FW_EQ, 0), FW_PEAK) != logits))
        return (fw_softmax){FW_AS_GIVEN, weights, FW_ABSENT, FW_ABSENT, result};
    return (fw_softmax){is_safe ? FW_SAFE_SOFTMAX : FW_SOFTMAX, logits, peak,
                        fw_under_reshapes(in->graph, total), result};
}
