/* Marks the values that go to memory, though they could be computed where they are used. */
#include "base/integer.h"
#include "graph/build.h"
#include "lower/layout.h"
#include "passes/partitioner.h"

enum {
    /* An expression is cut where it grows past these, which bounds recursion and compile time. */
    MAX_EXPRESSION_SIZE = 256,
    MAX_EXPRESSION_BUFFERS = 24,
    /* So is one with this many library calls, if it is broadcast this often to this many elements.
     */
    CALLS_WORTH_STORING = 4,
    BROADCAST_WORTH_STORING = 16,
    ELEMENTS_WORTH_STORING = 1 << 20,
    PRODUCTS_BETWEEN_USES = 4,
    LOADS_WORTH_STORING = 4,
    GATHERS_WORTH_STORING = 8,
    JOINS_WORTH_STORING = 3
};

static int count_calls(const fw_program *program) {
    int calls = 0;
    for (int i = 0; i < program->values.count; i++) {
        const fw_value *value = fw_value_at(program, i);
        calls += value->kind == FW_VALUE_APPLY && fw_ops[value->op].class == FW_CLASS_LIBRARY;
    }
    return calls;
}

static void cut_if_costly_to_broadcast(fw_partitioner *in, const fw_node *view) {
    int operand = view->operands[0];
    fw_sizes sizes = in->schedule.ranges.low;
    int64_t elements = fw_size_at(fw_shape_elements(&view->shape), sizes);
    /* A copy under overlapping windows is there to be stored. */
    if (fw_node_at(in->graph, operand)->op == FW_COPY && !in->facts[operand].in_epilogue)
        in->facts[operand].cut |=
            elements > fw_size_at(fw_node_elements(in->graph, operand), sizes);
    if (elements < ELEMENTS_WORTH_STORING || in->facts[operand].in_epilogue ||
        !fw_is_pointwise(fw_node_at(in->graph, operand)->op) ||
        fw_size_at(fw_node_elements(in->graph, operand), sizes) >
            elements / BROADCAST_WORTH_STORING)
        return;
    const fw_program *program = fw_probe(in, operand);
    /* What follows a reduction is computed once a row already. */
    if (count_calls(program) >= CALLS_WORTH_STORING && !program->wanted.count)
        in->facts[operand].cut = true;
}

/* Each load under a transposing view is uncoalesced, so a pool's many are done before it. */
static void cut_if_costly_to_transpose(fw_partitioner *in, const fw_node *view) {
    const int operand = fw_under_reshapes(in->graph, view->operands[0]);
    const fw_size elements = fw_shape_elements(&view->shape);
    if (!view->shape.rank ||
        fw_size_at(elements, in->schedule.ranges.low) < ELEMENTS_WORTH_STORING / 8 ||
        fw_if_fixed(view->attributes.strides[view->shape.rank - 1]) < FW_WARP ||
        fw_size_is(view->shape.extents[view->shape.rank - 1], 1) ||
        !fw_size_equal(elements, fw_node_elements(in->graph, operand)) ||
        in->facts[operand].in_epilogue || !fw_is_pointwise(fw_node_at(in->graph, operand)->op))
        return;
    const fw_program *program = fw_probe(in, operand);
    int loads = 0;
    for (int i = 0; i < program->values.count; i++)
        loads += fw_value_at(program, i)->kind == FW_VALUE_LOAD;
    if (loads >= LOADS_WORTH_STORING && loads > 2 * program->loaded.count)
        in->facts[operand].cut = in->facts[operand].stays_alone = true;
}

/* A costly value that many layers use, such as a rotary embedding's sine, is computed once. It is
 * stored in its turn, and so before the first product whose epilogue could use it. */
static void cut_what_layers_share(fw_partitioner *in, bool *needed) {
    const fw_graph *graph = in->graph;
    const int count = graph->nodes.count, *uses = fw_count_uses(in->arena, graph);
    /* The products ahead of a node; and of the first and the last that use it, through any views.
     */
    int *ahead = FW_NEW(in->arena, int, count + 1);
    int *first = FW_NEW(in->arena, int, count), *last = FW_NEW(in->arena, int, count);
    for (int number = 0; number < count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        ahead[number + 1] = ahead[number] + (fw_is_product(node->op) || node->op == FW_EXTERNAL);
        for (int i = 0; uses[number] && node->op != FW_VIEW && i < node->operand_count; i++) {
            const int used = fw_under_views(graph, node->operands[i]);
            last[used] = ahead[number] + 1;
            first[used] = first[used] ? first[used] : last[used];
        }
    }
    for (int number = 0; number < count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        if (last[number] - first[number] >= PRODUCTS_BETWEEN_USES && fw_is_pointwise(node->op) &&
            !in->facts[number].in_epilogue && !fw_is_empty(in, number) &&
            fw_size_at(fw_shape_elements(&node->shape), in->schedule.ranges.low) <=
                ELEMENTS_WORTH_STORING &&
            count_calls(fw_probe(in, number))) {
            in->facts[number].cut = needed[number] = true;
        }
    }
}

/* A cross-entropy picks one element of each row that it reduces. The rows' kernel should fetch it,
 * and not the few threads that add up the losses. */
static void cut_picks_from_reduced_rows(fw_partitioner *in) {
    const fw_graph *graph = in->graph;
    fw_size *rows = FW_NEW(in->arena, fw_size, graph->nodes.count);
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        if (node->op == FW_PEAK) {
            rows[fw_under_widenings(graph, node->operands[0])] = fw_node_elements(graph, number);
        } else if (node->op == FW_GATHER) {
            in->facts[number].cut |=
                fw_size_equal(rows[node->operands[0]], fw_node_elements(graph, number));
        }
    }
}

/* A large value that takes many gathers, as a pool's gradient does, is stored if it is used again.
 * `gathers` has an upper bound for each node so far. */
static void cut_if_it_gathers_much(fw_partitioner *in, int number, int *gathers) {
    const fw_node *node = fw_node_at(in->graph, number);
    gathers[number] = node->op == FW_GATHER;
    for (int i = 0; i < node->operand_count; i++)
        gathers[number] =
            (int)fw_min(gathers[number] + gathers[node->operands[i]], GATHERS_WORTH_STORING);
    const int stored = fw_under_widenings(in->graph, number);
    if (gathers[number] < GATHERS_WORTH_STORING || in->facts[number].uses < 2 ||
        !fw_dtypes[node->dtype].floating || !fw_is_pointwise(fw_node_at(in->graph, stored)->op) ||
        fw_size_at(fw_shape_elements(&node->shape), in->schedule.ranges.low) <
            ELEMENTS_WORTH_STORING)
        return;
    const fw_program *program = fw_probe(in, stored);
    int count = 0;
    for (int i = 0; i < program->values.count; i++)
        count += fw_value_at(program, i)->kind == FW_VALUE_GATHER;
    if (count >= GATHERS_WORTH_STORING)
        in->facts[stored].cut = in->facts[stored].stays_alone = true;
    gathers[number] = in->facts[stored].cut ? 0 : count;
}

/* How many elements of each node the windows of pools read, padding included. */
static int64_t *count_windowed(const fw_partitioner *in) {
    const fw_graph *graph = in->graph;
    int64_t *read = FW_NEW(in->arena, int64_t, graph->nodes.count);
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *view = fw_node_at(graph, number);
        if (view->op != FW_VIEW || !in->facts[number].uses || fw_broadcasts(view) ||
            fw_size_equal(fw_shape_elements(&view->shape),
                          fw_node_elements(graph, view->operands[0])) ||
            view->shape.rank < 3)
            continue;
        const fw_node *shown = fw_node_at(graph, view->operands[0]);
        const bool pads =
            shown->op == FW_INSERT && fw_broadcasts(fw_node_at(graph, shown->operands[0]));
        int64_t *own =
            &read[fw_under_widenings(graph, pads ? shown->operands[1] : view->operands[0])];
        *own = fw_min(*own + fw_size_at(fw_shape_elements(&view->shape), in->schedule.ranges.low),
                      FW_MAX_ELEMENTS);
    }
    return read;
}

/* Windows that overlap would each compute it again, as those of a pool over a pool would. */
static void cut_if_costly_under_windows(fw_partitioner *in, int number, int64_t read) {
    const fw_sizes sizes = in->schedule.ranges.low;
    const fw_op op = fw_node_at(in->graph, number)->op;
    const int64_t elements = fw_size_at(fw_node_elements(in->graph, number), sizes);
    if (read < 2 * elements || elements < ELEMENTS_WORTH_STORING / 16 ||
        !(fw_is_pointwise(op) || op == FW_INSERT))
        return;
    const fw_program *program = fw_probe(in, number);
    int loads = 0;
    for (const fw_value *value = program->values.items;
         value < program->values.items + program->values.count; value++)
        loads += value->kind == FW_VALUE_LOAD &&
                 fw_size_at(fw_node_elements(in->graph, value->node), sizes) > elements / 32;
    if (loads >= LOADS_WORTH_STORING)
        in->facts[number].cut = in->facts[number].stays_alone = true;
}

/* A `cat` that is a piece of several others is made once. */
static void cut_shared_joins(fw_partitioner *in) {
    int *joins = FW_NEW(in->arena, int, in->graph->nodes.count);
    for (int number = 0; number < in->graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(in->graph, number);
        if (node->op != FW_INSERT || !in->facts[number].uses)
            continue;
        const int piece = fw_under_reshapes(in->graph, node->operands[1]);
        if (fw_node_at(in->graph, piece)->op == FW_INSERT && ++joins[piece] == JOINS_WORTH_STORING)
            in->facts[piece].cut = true;
    }
}

void fw_cut_large_expressions(fw_partitioner *in, bool *needed) {
    cut_shared_joins(in);
    cut_picks_from_reduced_rows(in);
    cut_what_layers_share(in, needed);
    /* Sizes as trees are upper bounds, so that few nodes need a probe. */
    int *sizes = FW_NEW(in->arena, int, in->graph->nodes.count);
    int *gathers = FW_NEW(in->arena, int, in->graph->nodes.count);
    const int64_t *windowed = count_windowed(in);
    for (int number = 0; number < in->graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(in->graph, number);
        sizes[number] = 1;
        if (fw_ops[node->op].class == FW_CLASS_HOST || fw_sweeps(node->op) ||
            fw_is_always_loaded(node->op) || in->facts[number].in_epilogue ||
            node->op == FW_WRITE || fw_is_empty(in, number))
            continue;
        for (int i = 0; i < node->operand_count; i++)
            sizes[number] += sizes[node->operands[i]];
        cut_if_it_gathers_much(in, number, gathers);
        cut_if_costly_under_windows(in, number, windowed[number]);
        if (node->op == FW_VIEW) {
            cut_if_costly_to_broadcast(in, node);
            cut_if_costly_to_transpose(in, node);
        }
        if (sizes[number] <= 2 * MAX_EXPRESSION_BUFFERS || fw_widens(in->graph, node))
            continue;
        const fw_program *program = fw_probe(in, number);
        in->facts[number].cut |=
            program->size > MAX_EXPRESSION_SIZE || program->loaded.count > MAX_EXPRESSION_BUFFERS;
        sizes[number] = in->facts[number].cut ? 1 : (int)fw_min(sizes[number], MAX_EXPRESSION_SIZE);
    }
}
