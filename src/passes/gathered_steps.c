/* A loop's results reach the rest of the graph a step at a time: by a chain of inserts, or as the
 * gradients of its weights do, by a chain of adds. This takes runs of those steps at once. */
#include "lower/layout.h"
#include "passes/stacks.h"

/* Its links are inserts, or the terms of a sum. */
typedef struct chain {
    fw_arena *arena;
    fw_graph *graph;
    const int *links;
    bool is_sum;
} chain;

static fw_node link_at(const chain *in, int step) {
    return *fw_node_at(in->graph, in->links[step]);
}

/* 1 or -1 if an insert's piece lies next after or before another's, and is of its shape; or 0. */
static int direction_of(const fw_graph *graph, const fw_node *insert, const fw_node *other) {
    if (insert->op != FW_INSERT || other->op != FW_INSERT)
        return 0;
    const int axis = fw_joined_axis(graph, insert);
    const fw_shape *piece = &fw_node_at(graph, insert->operands[1])->shape;
    if (axis < 0 || !fw_shape_equal(piece, &fw_node_at(graph, other->operands[1])->shape))
        return 0;
    const fw_size own = insert->attributes.starts[axis], its = other->attributes.starts[axis];
    return fw_size_equal(fw_size_subtract(own, its), piece->extents[axis]) -
           fw_size_equal(fw_size_subtract(its, own), piece->extents[axis]);
}

/* The stack's first axis goes ahead of `axis` of its pieces, and the two become one. */
static int join_along(fw_graph *graph, int stacked, fw_shape piece, int axis) {
    const fw_shape whole = fw_node_at(graph, stacked)->shape;
    fw_shape apart = whole;
    fw_size dense[FW_MAX_RANK], strides[FW_MAX_RANK];
    fw_shape_strides(&whole, dense);
    for (int place = 0; place < apart.rank; place++) {
        const int from = place < axis ? place + 1 : place == axis ? 0 : place;
        apart.extents[place] = whole.extents[from];
        strides[place] = dense[from];
    }
    piece.extents[axis] = fw_size_multiply(piece.extents[axis], whole.extents[0]);
    return fw_add_reshape(graph, fw_add_view(graph, stacked, &apart, strides, fw_fixed(0)), &piece);
}

/* One insert into `base` for a run of them. */
static int join_inserts(const chain *in, fw_run run, int base) {
    const fw_node first = link_at(in, run.first), second = link_at(in, run.first + 1);
    const int direction = direction_of(in->graph, &second, &first);
    int *pieces = FW_NEW(in->arena, int, run.count);
    for (int i = 0; i < run.count; i++) {
        const fw_node own = link_at(in, run.first + i), before = link_at(in, run.first + i - !!i);
        if (!direction || (i && direction_of(in->graph, &own, &before) != direction) ||
            (in->is_sum && own.operands[0] != base))
            return FW_NO_NODE;
        pieces[direction > 0 ? i : run.count - 1 - i] = own.operands[1];
    }
    const int stacked = fw_stack(&(fw_stacker){in->arena, in->graph, .steps = run.count}, pieces);
    if (stacked == FW_NO_NODE)
        return FW_NO_NODE;
    fw_node insert = direction > 0 ? first : link_at(in, run.first + run.count - 1);
    const int operands[] = {base,
                            join_along(in->graph, stacked, fw_node_at(in->graph, pieces[0])->shape,
                                       fw_joined_axis(in->graph, &insert))};
    insert.operands = operands;
    return fw_shape_equal(&fw_node_at(in->graph, operands[1])->shape, &insert.shape)
               ? operands[1]
               : fw_graph_add(in->graph, insert);
}

static int transposed(fw_graph *graph, int matrices) {
    fw_shape shape = fw_node_at(graph, matrices)->shape;
    const fw_size rows = shape.extents[1], columns = shape.extents[2];
    shape.extents[1] = columns;
    shape.extents[2] = rows;
    const fw_size strides[] = {fw_size_multiply(rows, columns), fw_fixed(1), columns};
    return fw_add_view(graph, matrices, &shape, strides, fw_fixed(0));
}

/* A sum of products is one product, with all their depths. */
static int deepen(const chain *in, fw_run run) {
    fw_node matmul = link_at(in, run.first);
    int *factors = FW_NEW(in->arena, int, 2 * (size_t)run.count), operands[2];
    for (int i = 0; i < run.count; i++) {
        const fw_node product = link_at(in, run.first + i);
        if (product.op != FW_MATMUL || product.operand_count != 2 || product.attributes.groups ||
            !fw_size_is(product.shape.extents[0], 1))
            return FW_NO_NODE;
        factors[i] = transposed(in->graph, product.operands[0]);
        factors[run.count + i] = product.operands[1];
    }
    fw_stacker stacker = {in->arena, in->graph, .steps = run.count};
    for (int side = 0; side < 2; side++) {
        const int *own = factors + (ptrdiff_t)side * run.count;
        const int stacked = fw_stack(&stacker, own);
        if (stacked == FW_NO_NODE)
            return FW_NO_NODE;
        fw_shape rows = fw_node_at(in->graph, own[0])->shape;
        rows.extents[1] = fw_size_multiply(rows.extents[1], fw_fixed(run.count));
        operands[side] = fw_add_reshape(in->graph, stacked, &rows);
    }
    operands[0] = transposed(in->graph, operands[0]);
    matmul.operands = operands;
    matmul.attributes.allows_tf32 = matmul.attributes.library_allows_tf32 = false;
    return fw_graph_add(in->graph, matmul);
}

static bool is_zero(const fw_graph *graph, int number) {
    const fw_node *node = fw_node_at(graph, number);
    while (node->op == FW_VIEW)
        node = fw_node_at(graph, node->operands[0]);
    return node->op == FW_CONSTANT && node->attributes.value.real == 0;
}

/* The operands of a run of terms that are the same view of different nodes; or NULL. */
static const int *under_views(const chain *in, fw_run run) {
    fw_node view = link_at(in, run.first);
    int *viewed = FW_NEW(in->arena, int, run.count);
    for (int i = 0; i < run.count; i++) {
        const fw_node own = link_at(in, run.first + i);
        if (own.op != FW_VIEW)
            return NULL;
        viewed[i] = own.operands[0];
        view.operands = own.operands;
        if (!fw_shape_equal(&fw_node_at(in->graph, viewed[i])->shape,
                            &fw_node_at(in->graph, viewed[0])->shape) ||
            fw_graph_add(in->graph, view) != in->links[run.first + i])
            return NULL;
    }
    return viewed;
}

/* Of products, or of pieces among zeros, as the gradients of slices are. */
static int merge_terms(const chain *in, fw_run run) {
    const fw_node first = link_at(in, run.first);
    const int *viewed = under_views(in, run);
    if (!viewed)
        return first.op == FW_INSERT && is_zero(in->graph, first.operands[0])
                   ? join_inserts(in, run, first.operands[0])
                   : deepen(in, run);
    const int sum =
        merge_terms(&(chain){in->arena, in->graph, viewed, true}, (fw_run){0, run.count});
    return sum == FW_NO_NODE ? sum
                             : fw_add_view(in->graph, sum, &first.shape, first.attributes.strides,
                                           first.attributes.offset);
}

static int sum_terms(const chain *in, fw_run run) {
    const fw_node first = link_at(in, run.first);
    int sum = merge_terms(in, run);
    if (sum != FW_NO_NODE)
        return sum;
    sum = fw_stack(&(fw_stacker){in->arena, in->graph, .steps = run.count}, in->links + run.first);
    return sum == FW_NO_NODE ? sum : fw_add_reduction(in->graph, FW_SUM, sum, 1, first.origin);
}

/* What the chain has come to after a run of its links, where it was `before` ahead of them. */
static int take_run(const chain *in, fw_run run, int before) {
    if (!in->is_sum && run.count > 1)
        return join_inserts(in, run, before);
    if (!in->is_sum) {
        fw_node insert = link_at(in, run.first);
        const int operands[] = {before, insert.operands[1]};
        insert.operands = operands;
        return fw_graph_add(in->graph, insert);
    }
    const int sum = run.count > 1 ? sum_terms(in, run) : in->links[run.first];
    return sum == FW_NO_NODE || before == FW_NO_NODE
               ? sum
               : fw_add_pointwise(in->graph, FW_ADD, FW_F32, (int[]){before, sum});
}

static int start_of(const chain *in) {
    return in->is_sum ? FW_NO_NODE : link_at(in, 0).operands[0];
}

static bool can_take(void *state, fw_run run) {
    return take_run(state, run, start_of(state)) != FW_NO_NODE;
}

static int take_chain(chain *in, int count) {
    int result = start_of(in);
    for (int step = 0; step < count;) {
        const fw_run run = fw_next_run(step, count, can_take, in);
        for (; step < run.first; step++)
            result = take_run(in, (fw_run){step, 1}, result);
        result = run.count ? take_run(in, run, result) : result;
        step += run.count;
    }
    return result;
}

typedef struct gatherer {
    fw_arena *arena;
    const fw_graph *graph;
    const int *uses;
    bool *is_inner; /* a later node goes on with its chain */
    int *renamed;
} gatherer;

static bool has_shape_of(const fw_graph *graph, int operand, const fw_node *node) {
    return fw_shape_equal(&fw_node_at(graph, operand)->shape, &node->shape);
}

static bool is_add(const fw_graph *graph, const fw_node *node) {
    return node->op == FW_ADD && node->dtype == FW_F32 &&
           has_shape_of(graph, node->operands[0], node) &&
           has_shape_of(graph, node->operands[1], node);
}

/* Whether it goes on with the chain of its first operand. */
static bool goes_on(const gatherer *in, const fw_node *node) {
    if (node->op != FW_INSERT && !is_add(in->graph, node))
        return false;
    const fw_node *before = fw_node_at(in->graph, node->operands[0]);
    return node->op == FW_INSERT ? direction_of(in->graph, node, before) != 0
                                 : is_add(in->graph, before) && in->uses[node->operands[0]] == 1;
}

static int gather(const gatherer *in, fw_graph *graph, int last) {
    const fw_node *node = fw_node_at(in->graph, last);
    const bool is_sum = node->op == FW_ADD;
    int count = 1 + is_sum;
    for (; goes_on(in, node); count++)
        node = fw_node_at(in->graph, node->operands[0]);
    if (count < FW_FEWEST_STEPS)
        return in->renamed[last];
    int *links = FW_NEW(in->arena, int, count);
    links[0] = in->renamed[node->operands[0]];
    for (int i = count - 1, next = last; i >= is_sum; i--) {
        node = fw_node_at(in->graph, next);
        links[i] = in->renamed[is_sum ? node->operands[1] : next];
        next = node->operands[0];
    }
    return take_chain(&(chain){in->arena, graph, links, is_sum}, count);
}

static int rewrite(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    (void)operands;
    const gatherer *in = state;
    in->renamed[number] = fw_graph_add(graph, *node);
    if (in->uses[number] && !in->is_inner[number] && goes_on(in, fw_node_at(in->graph, number)))
        in->renamed[number] = gather(in, graph, number);
    return in->renamed[number];
}

const fw_graph *fw_gather_steps(fw_arena *arena, const fw_graph *graph) {
    gatherer in = {arena, graph, fw_count_uses(arena, graph),
                   FW_NEW(arena, bool, graph->nodes.count), FW_NEW(arena, int, graph->nodes.count)};
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        if (in.uses[number] && goes_on(&in, node))
            in.is_inner[node->operands[0]] = true;
    }
    return fw_drop_unused(arena, fw_rebuild(arena, graph, rewrite, &in, NULL));
}
