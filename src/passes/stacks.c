#include "passes/stacks.h"

#include <string.h>

#include "lower/layout.h"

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

typedef struct joiner {
    fw_arena *arena;
    const fw_graph *graph;
    const int *uses;
    bool *is_base; /* of an insert that goes on with its run */
    int *renamed;
} joiner;

/* 1 or -1 if an insert's piece lies next after or before its base's, and is of its shape; or 0. */
static int direction_of(const fw_graph *graph, const fw_node *insert) {
    const fw_node *base = fw_node_at(graph, insert->operands[0]);
    const int axis = fw_joined_axis(graph, insert);
    const fw_shape *piece = &fw_node_at(graph, insert->operands[1])->shape;
    if (axis < 0 || base->op != FW_INSERT ||
        !fw_shape_equal(piece, &fw_node_at(graph, base->operands[1])->shape))
        return 0;
    const fw_size own = insert->attributes.starts[axis], its = base->attributes.starts[axis];
    return fw_size_equal(fw_size_subtract(own, its), piece->extents[axis]) -
           fw_size_equal(fw_size_subtract(its, own), piece->extents[axis]);
}

/* `run` has the inserts, from the first to the last. */
static int join_run(const joiner *in, fw_graph *graph, const int *run, int count, int direction) {
    fw_stacker stacker = {in->arena, graph, .steps = count};
    int *pieces = FW_NEW(in->arena, int, count);
    for (int i = 0; i < count; i++)
        pieces[direction > 0 ? i : count - 1 - i] =
            in->renamed[fw_node_at(in->graph, run[i])->operands[1]];
    const int stacked = fw_stack(&stacker, pieces);
    if (stacked == FW_NO_NODE)
        return FW_NO_NODE;
    fw_node insert = *fw_node_at(in->graph, run[direction > 0 ? 0 : count - 1]);
    const int axis = fw_joined_axis(in->graph, &insert);
    fw_shape apart = fw_node_at(graph, stacked)->shape,
             joined = fw_node_at(graph, pieces[0])->shape;
    fw_size dense[FW_MAX_RANK], strides[FW_MAX_RANK];
    fw_shape_strides(&apart, dense);
    for (int place = 0; place < apart.rank; place++) {
        const int from = place < axis ? place + 1 : place == axis ? 0 : place;
        apart.extents[place] = fw_node_at(graph, stacked)->shape.extents[from];
        strides[place] = dense[from];
    }
    joined.extents[axis] = fw_size_multiply(joined.extents[axis], fw_fixed(count));
    const int operands[] = {
        in->renamed[fw_node_at(in->graph, run[0])->operands[0]],
        fw_add_reshape(graph, fw_add_view(graph, stacked, &apart, strides, fw_fixed(0)), &joined)};
    insert.operands = operands;
    return fw_shape_equal(&joined, &insert.shape) ? operands[1] : fw_graph_add(graph, insert);
}

static int join(const joiner *in, fw_graph *graph, int last) {
    const int direction = direction_of(in->graph, fw_node_at(in->graph, last));
    int count = 1;
    for (const fw_node *next = fw_node_at(in->graph, last);
         direction && next->op == FW_INSERT && direction_of(in->graph, next) == direction; count++)
        next = fw_node_at(in->graph, next->operands[0]);
    int *run = FW_NEW(in->arena, int, count), joined = FW_NO_NODE;
    for (int i = count - 1, next = last; i >= 0; next = fw_node_at(in->graph, next)->operands[0])
        run[i--] = next;
    /* The first pieces may be a start, and a step that was not like the others. */
    for (int skipped = 0;
         skipped <= 2 && count - skipped >= FW_FEWEST_STEPS && joined == FW_NO_NODE; skipped++)
        joined = join_run(in, graph, run + skipped, count - skipped, direction);
    return joined;
}

static int rewrite(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    (void)operands;
    const joiner *in = state;
    const int joined = node->op == FW_INSERT && in->uses[number] && !in->is_base[number]
                           ? join(in, graph, number)
                           : FW_NO_NODE;
    return in->renamed[number] = joined == FW_NO_NODE ? fw_graph_add(graph, *node) : joined;
}

const fw_graph *fw_stack_pieces(fw_arena *arena, const fw_graph *graph) {
    joiner in = {arena, graph, fw_count_uses(arena, graph), FW_NEW(arena, bool, graph->nodes.count),
                 FW_NEW(arena, int, graph->nodes.count)};
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        if (node->op == FW_INSERT && in.uses[number] && direction_of(graph, node))
            in.is_base[node->operands[0]] = true;
    }
    return fw_rebuild(arena, graph, rewrite, &in, NULL);
}
