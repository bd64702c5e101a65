#include <math.h>

#include "base/integer.h"
#include "graph/build.h"
#include "lower/layout.h"
#include "passes/passes.h"

/* A small constant power is cheaper, and rounds less, as products and roots. Returns -1 if not. */
static int expand_power(fw_graph *graph, const fw_node *node) {
    int base = node->operands[0];
    const fw_node *exponent = fw_node_at(graph, node->operands[1]);
    if (exponent->op != FW_CONSTANT || !fw_dtypes[node->dtype].floating ||
        !fw_shape_equal(&fw_node_at(graph, base)->shape, &node->shape))
        return -1;
    double power = exponent->attributes.value.real, size = fabs(power);
    if (size == 0.5)
        return fw_add_like(graph, node, power > 0 ? FW_SQRT : FW_RSQRT, base, 0);
    if (size != 1 && size != 2 && power != 3 && power != 4)
        return -1;
    int result = size == 1 ? base : fw_add_like(graph, node, FW_MUL, base, base);
    if (power > 2)
        result = fw_add_like(graph, node, FW_MUL, result, power == 3 ? base : result);
    return power > 0 ? result
                     : fw_add_like(graph, node, FW_DIV, fw_add_constant(graph, node, 1), result);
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

static bool is_convolution_or_its_view(const fw_graph *graph, int number) {
    const fw_node *node = fw_node_at(graph, number);
    return (node->op == FW_VIEW ? fw_node_at(graph, node->operands[0]) : node)->op ==
           FW_CONVOLUTION;
}

/* Rounding keeps order, so a convolution's bias may as well be added to each window's largest value
 * alone. Returns -1 if this is not that. */
static int pool_before_bias(fw_graph *graph, const fw_node *pool) {
    const fw_node *sum = fw_node_at(graph, pool->operands[0]);
    if (sum->op != FW_ADD || !is_convolution_or_its_view(graph, sum->operands[0]))
        return -1;
    fw_node bias = *fw_node_at(graph, sum->operands[1]), bare = *pool;
    if (bias.op != FW_VIEW || !fw_shape_equal(&bias.shape, &sum->shape))
        return -1;
    for (int axis = 0; axis < pool->shape.rank; axis++) {
        fw_window window = pool->attributes.windows[axis];
        bool kept = fw_pool_keeps(pool, sum, axis);
        /* A dilated window may hold nothing but padding. */
        if (!kept && (!fw_size_is(bias.attributes.strides[axis], 0) || window.dilation > 1))
            return -1;
    }
    bare.operands = sum->operands;
    bias.shape = pool->shape;
    int pooled = fw_graph_add(graph, bare);
    return fw_add_like(graph, pool, FW_ADD, pooled, fw_graph_add(graph, bias));
}

static bool is_filled_with(const fw_graph *graph, int number, int value) {
    const fw_node *node = fw_node_at(graph, fw_under_views(graph, number));
    return node->op == FW_CONSTANT &&
           (fw_dtypes[node->dtype].floating
                ? node->attributes.value.real == value && !signbit(node->attributes.value.real)
                : node->attributes.value.integer == value);
}

/* An exclusive scan is written as a scan with its identity put in front. The identity may as well
 * go in front of the terms, so that the scan stores the whole result. Returns -1 if this is not
 * that.
 */
static int insert_before_scan(fw_graph *graph, const fw_node *insert) {
    const fw_shape piece = fw_node_at(graph, insert->operands[1])->shape;
    fw_node scan = *fw_node_at(graph, fw_under_reshapes(graph, insert->operands[1]));
    if (!fw_is_scan(scan.op) || !fw_shape_equal(&scan.shape, &piece))
        return -1;
    const int base = insert->operands[0], axis = __builtin_ctzll((uint64_t)scan.attributes.axes),
              identity = scan.op == FW_CUMPROD;
    const fw_node *front = fw_node_at(graph, base);
    fw_shape reached = piece;
    reached.extents[axis] = fw_size_add(piece.extents[axis], insert->attributes.starts[axis]);
    /* A join starts from zeros, which do not show if its first piece fills the front. */
    fw_shape before = piece;
    before.extents[axis] = insert->attributes.starts[axis];
    bool is_joined = front->op == FW_INSERT && fw_size_is(front->attributes.starts[axis], 0) &&
                     fw_shape_equal(&fw_node_at(graph, front->operands[1])->shape, &before);
    if (!fw_shape_equal(&reached, &insert->shape) ||
        !is_filled_with(graph, is_joined ? front->operands[1] : base, identity))
        return -1;
    fw_node terms = *insert;
    const int parts[] = {base, scan.operands[0]};
    terms.operands = parts;
    const int padded = fw_graph_add(graph, terms);
    scan.shape = insert->shape;
    scan.operands = &padded;
    return fw_graph_add(graph, scan);
}

/* The node whose transpose a view undoes, or -1. */
static int undo_transpose(fw_graph *graph, const fw_node *view) {
    const fw_node *inner = fw_node_at(graph, view->operands[0]);
    if (inner->op != FW_VIEW || !fw_size_is(view->attributes.offset, 0))
        return -1;
    fw_size dense[FW_MAX_RANK];
    fw_shape_strides(&inner->shape, dense);
    fw_node both = *view;
    both.operands = inner->operands;
    both.attributes.offset = inner->attributes.offset;
    for (int axis = 0; axis < view->shape.rank; axis++) {
        if (fw_size_is(view->shape.extents[axis], 1))
            continue;
        int from = 0;
        while (from < inner->shape.rank &&
               !(fw_size_equal(dense[from], view->attributes.strides[axis]) &&
                 fw_size_equal(inner->shape.extents[from], view->shape.extents[axis])))
            from++;
        if (from == inner->shape.rank)
            return -1;
        both.attributes.strides[axis] = inner->attributes.strides[from];
    }
    if (!fw_is_reshape(graph, &both))
        return -1;
    const int source = both.operands[0];
    return fw_shape_equal(&fw_node_at(graph, source)->shape, &view->shape)
               ? source
               : fw_graph_add(graph, both);
}

/* The half-precision node whose widening a cast undoes, or -1. */
static int undo_widening(fw_graph *graph, const fw_node *cast) {
    const fw_node *inner = fw_node_at(graph, fw_under_reshapes(graph, cast->operands[0]));
    if (inner->op != FW_CAST || inner->dtype != fw_dtypes[cast->dtype].held_as)
        return -1;
    const int source = inner->operands[0];
    const fw_node *original = fw_node_at(graph, source);
    if (original->dtype != cast->dtype ||
        !fw_size_equal(fw_shape_elements(&original->shape), fw_shape_elements(&cast->shape)))
        return -1;
    return fw_shape_equal(&original->shape, &cast->shape)
               ? source
               : fw_add_reshape(graph, source, &cast->shape);
}

/* A gather reads its table from memory, so it is better to widen only what it picks. */
static int gather_before_cast(fw_graph *graph, const fw_node *gather) {
    const fw_node *table = fw_node_at(graph, gather->operands[0]);
    if (table->op != FW_CAST)
        return -1;
    const int source = fw_under_reshapes(graph, table->operands[0]);
    fw_node bare = *gather;
    bare.dtype = fw_node_at(graph, source)->dtype;
    if (fw_dtypes[bare.dtype].bytes >= fw_dtypes[gather->dtype].bytes ||
        !fw_size_equal(fw_node_elements(graph, source), fw_shape_elements(&table->shape)))
        return -1;
    return fw_add_like(graph, gather, FW_CAST,
                       fw_add_like(graph, &bare, FW_GATHER, source, gather->operands[1]), 0);
}

static int rewrite(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    (void)state;
    (void)number;
    if (node->op == FW_SCATTER || node->op == FW_GATHER)
        operands[0] = fw_under_reshapes(graph, operands[0]);
    if (node->op == FW_VIEW || node->op == FW_EXTERNAL)
        for (int i = 0; i < node->operand_count; i++)
            operands[i] = fw_under_reshapes(graph, operands[i]);
    /* Views that differ only along axes of one element then merge. */
    for (int axis = 0; node->op == FW_VIEW && axis < node->shape.rank; axis++)
        if (fw_size_is(node->shape.extents[axis], 1))
            node->attributes.strides[axis] = fw_fixed(0);
    if (node->op == FW_CAST || fw_is_reshape(graph, node)) {
        const fw_node *operand = fw_node_at(graph, operands[0]);
        if (operand->dtype == node->dtype && fw_shape_equal(&operand->shape, &node->shape))
            return operands[0];
    }
    /* An input may change before it is read, so the partitioner needs a node that it can store. */
    if (node->op == FW_WRITE && fw_node_at(graph, operands[1])->op == FW_INPUT)
        operands[1] = fw_add_like(graph, node, FW_COPY, operands[1], 0);
    /* Attention reads whole vectors. Where a view has none, the view is stored. */
    for (int i = 0; fw_is_attention(node->op) && i < fw_min(node->operand_count, FW_LOGSUMEXPS);
         i++) {
        const fw_node *owner = fw_node_at(graph, fw_buffer_owner(graph, operands[i]));
        if (owner->op == FW_INPUT && owner->attributes.alignment < FW_VECTOR_BYTES)
            operands[i] =
                fw_add_like(graph, fw_node_at(graph, operands[i]), FW_COPY, operands[i], 0);
    }
    if (node->op == FW_INSERT && fw_size_is(fw_node_elements(graph, operands[1]), 0))
        return operands[0];
    if (fw_is_scan(node->op) && fw_size_is(fw_reduced_length(graph, node), 1))
        return operands[0];
    if (fw_is_reduce(node->op) && fw_size_is(fw_reduced_length(graph, node), 0))
        return fw_add_like(graph, node, FW_VIEW,
                           fw_add_constant(graph, node, result_of_nothing(node->op)), 0);
    int better = node->op == FW_POW        ? expand_power(graph, node)
                 : node->op == FW_MAX_POOL ? pool_before_bias(graph, node)
                 : node->op == FW_INSERT   ? insert_before_scan(graph, node)
                 : node->op == FW_VIEW     ? undo_transpose(graph, node)
                 : node->op == FW_GATHER   ? gather_before_cast(graph, node)
                 : node->op == FW_CAST     ? undo_widening(graph, node)
                                           : -1;
    return better >= 0 ? better : fw_graph_add(graph, *node);
}

static void separate_outputs(fw_graph *simpler, const fw_graph *graph) {
    fw_ints taken = {0};
    for (int i = 0; i < simpler->outputs.count; i++) {
        int output = fw_under_reshapes(simpler, simpler->outputs.items[i]);
        fw_node node = *fw_node_at(simpler, output);
        node.origin = fw_node_at(graph, graph->outputs.items[i])->origin;
        if (node.op == FW_INPUT || fw_ints_find(&taken, output) >= 0)
            output = fw_add_like(simpler, &node, FW_COPY, output, 0);
        FW_PUSH(simpler->arena, taken, output);
    }
    simpler->outputs = taken;
}

fw_graph *fw_simplify(fw_arena *arena, const fw_graph *graph, fw_ints *followed) {
    fw_graph *simpler = fw_rebuild(arena, graph, rewrite, NULL, followed);
    separate_outputs(simpler, graph);
    return simpler;
}
