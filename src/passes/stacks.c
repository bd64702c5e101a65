#include "passes/stacks.h"

#include <string.h>

#include "lower/layout.h"

enum { SHORTEST_RUN = 4, MOST_ODD_STEPS = 8 };

static bool are_equal(const fw_stacker *in, const int *nodes) {
    return memcmp(nodes, nodes + 1, (size_t)(in->steps - 1) * sizeof *nodes) == 0;
}

static void shift(fw_size *sizes, fw_size first) {
    memmove(sizes + 1, sizes, (FW_MAX_RANK - 1) * sizeof *sizes);
    sizes[0] = first;
}

static fw_shape with_steps(const fw_stacker *in, fw_shape shape) {
    shift(shape.extents, fw_fixed(in->steps));
    shape.rank++;
    return shape;
}

static const int *operands_of(const fw_stacker *in, const int *nodes, int place) {
    int *operands = FW_NEW(in->arena, int, in->steps);
    for (int step = 0; step < in->steps; step++)
        operands[step] = fw_node_at(in->graph, nodes[step])->operands[place];
    return operands;
}

int fw_stack_views(fw_stacker *in, const int *nodes, const fw_size *offsets, fw_shape shape,
                   const fw_size *strides) {
    fw_size all[FW_MAX_RANK], apart = fw_size_subtract(offsets[1], offsets[0]);
    for (int step = 2; step < in->steps; step++)
        if (!fw_size_equal(fw_size_subtract(offsets[step], offsets[step - 1]), apart))
            return FW_NO_NODE;
    const bool is_one = are_equal(in, nodes);
    const int whole = is_one ? nodes[0] : fw_stack(in, nodes);
    if (!is_one)
        apart = fw_size_add(apart, fw_node_elements(in->graph, nodes[0]));
    if (whole == FW_NO_NODE || (apart.fixed && apart.varying && !in->graph->is_polynomial))
        return FW_NO_NODE;
    memcpy(all, strides, (size_t)shape.rank * sizeof *all);
    shift(all, apart);
    shape = with_steps(in, shape);
    return fw_add_view(in->graph, whole, &shape, all, offsets[0]);
}

/* Whether they differ in nothing but their operands, and a view's offset. */
static bool are_alike(const fw_stacker *in, const int *nodes) {
    const fw_node *first = fw_node_at(in->graph, nodes[0]);
    for (int step = 1; step < in->steps; step++) {
        const fw_node *next = fw_node_at(in->graph, nodes[step]);
        fw_attributes attributes = next->attributes;
        if (next->op == FW_VIEW)
            attributes.offset = first->attributes.offset;
        if (next->op != first->op || next->dtype != first->dtype ||
            next->operand_count != first->operand_count ||
            !fw_shape_equal(&next->shape, &first->shape) ||
            /* NOLINTNEXTLINE(*-suspicious-memory-comparison,cert-*): nodes intern as bytes */
            memcmp(&attributes, &first->attributes, sizeof attributes) != 0)
            return false;
    }
    return true;
}

static int broadcast(fw_stacker *in, const int *nodes, fw_shape shape) {
    fw_size strides[FW_MAX_RANK] = {{0}};
    if (fw_node_at(in->graph, nodes[0])->shape.rank)
        fw_shape_strides(&shape, strides);
    return fw_stack_views(in, nodes, FW_NEW(in->arena, fw_size, in->steps), shape, strides);
}

static int stack_views(fw_stacker *in, const int *nodes, const fw_node *first) {
    fw_size *offsets = FW_NEW(in->arena, fw_size, in->steps);
    for (int step = 0; step < in->steps; step++)
        offsets[step] = fw_node_at(in->graph, nodes[step])->attributes.offset;
    return fw_stack_views(in, operands_of(in, nodes, 0), offsets, first->shape,
                          first->attributes.strides);
}

void fw_take_all_rows(const fw_stacker *in, fw_node *matmul) {
    matmul->shape.extents[1] = fw_size_multiply(matmul->shape.extents[1], fw_fixed(in->steps));
    matmul->attributes.allows_tf32 = matmul->attributes.library_allows_tf32 = false;
}

/* With the same weights, the steps are further rows. */
static int stack_matmuls(fw_stacker *in, const int *nodes, fw_node matmul) {
    const fw_shape result = with_steps(in, matmul.shape);
    int operands[3] = {0, matmul.operands[1]};
    if (!fw_size_is(matmul.shape.extents[0], 1) || !are_equal(in, operands_of(in, nodes, 1)))
        return FW_NO_NODE;
    fw_take_all_rows(in, &matmul);
    for (int place = 0; place < matmul.operand_count; place += 2) {
        const int *own = operands_of(in, nodes, place);
        const fw_node first = *fw_node_at(in->graph, own[0]);
        fw_shape rows = first.shape;
        rows.extents[1] = matmul.shape.extents[1];
        const bool is_one_row =
            are_equal(in, own) && first.op == FW_VIEW && fw_size_is(first.attributes.strides[1], 0);
        const int stacked = is_one_row ? first.operands[0] : fw_stack(in, own);
        if (stacked == FW_NO_NODE)
            return FW_NO_NODE;
        operands[place] = is_one_row
                              ? fw_add_view(in->graph, stacked, &rows, first.attributes.strides,
                                            first.attributes.offset)
                              : fw_add_reshape(in->graph, stacked, &rows);
    }
    matmul.operands = operands;
    return fw_add_reshape(in->graph, fw_graph_add(in->graph, matmul), &result);
}

static int stack_operand(fw_stacker *in, const fw_node *user, const int *nodes, int place) {
    const bool is_scalar =
        fw_is_pointwise(user->op) && !fw_node_at(in->graph, nodes[0])->shape.rank;
    if (user->op == FW_GATHER && !place)
        return are_equal(in, nodes) ? nodes[0] : FW_NO_NODE;
    if (is_scalar)
        return are_equal(in, nodes) ? nodes[0] : broadcast(in, nodes, user->shape);
    return fw_stack(in, nodes);
}

static int stack_anew(fw_stacker *in, const int *nodes) {
    fw_node node = *fw_node_at(in->graph, nodes[0]);
    if (node.shape.rank == FW_MAX_RANK || !are_alike(in, nodes))
        return FW_NO_NODE;
    if (node.op == FW_VIEW)
        return stack_views(in, nodes, &node);
    if (are_equal(in, nodes))
        return broadcast(in, nodes, node.shape);
    if (node.op == FW_MATMUL)
        return stack_matmuls(in, nodes, node);
    if (!fw_is_pointwise(node.op) && !fw_sweeps(node.op) && node.op != FW_INSERT &&
        node.op != FW_GATHER)
        return FW_NO_NODE;
    int operands[3];
    for (int place = 0; place < node.operand_count; place++)
        if ((operands[place] = stack_operand(in, &node, operands_of(in, nodes, place), place)) ==
            FW_NO_NODE)
            return FW_NO_NODE;
    node.operands = operands;
    node.shape = with_steps(in, node.shape);
    node.attributes.axes <<= 1;
    shift(node.attributes.starts, fw_fixed(0));
    return fw_graph_add(in->graph, node);
}

int fw_stack(fw_stacker *in, const int *nodes) {
    for (int i = 0; i < in->known.count; i++)
        if (memcmp(in->known.items[i].nodes, nodes, (size_t)in->steps * sizeof *nodes) == 0)
            return in->known.items[i].node;
    const int node = ++in->depth > FW_DEEPEST_STEP ? FW_NO_NODE : stack_anew(in, nodes);
    in->depth--;
    FW_PUSH(in->arena, in->known, ((fw_stacked){nodes, node}));
    return node;
}

fw_run fw_next_run(int from, int steps, fw_run_test holds, void *state) {
    for (int first = from; first <= from + MOST_ODD_STEPS && first + SHORTEST_RUN <= steps;
         first++) {
        if (!holds(state, (fw_run){first, SHORTEST_RUN}))
            continue;
        int good = SHORTEST_RUN, bad = steps - first + 1;
        for (int count = bad - 1; count > good; count = (good + bad) / 2)
            *(holds(state, (fw_run){first, count}) ? &good : &bad) = count;
        return (fw_run){first, good};
    }
    return (fw_run){steps, 0};
}
