/* The steps are walked side by side, back from the states that their products read. What no step's
 * product leads to is stacked ahead of the loop. A cell multiplies one state for several gates,
 * and its gradient several states for one sum. */
#include "passes/cells.h"

#include <string.h>

#include "base/integer.h"
#include "lower/group.h"
#include "lower/layout.h"

enum { BEFORE_THE_LOOP = -1, MOST_VALUES = 256 };

/* Some columns of each sample. Column c of sample s is element offset + s * pitch + c of the node.
 */
typedef struct slice {
    int node;
    fw_size offset, pitch;
} slice;

/* A value in the cell, with a slice for each step. */
typedef struct value {
    const slice *slices;
    int node;
} value;

/* A state times a square of a matmul's right operand. */
typedef struct term {
    int weights, state;
    int64_t row, column;
} term;

typedef struct matcher {
    fw_stacker stacker;
    fw_graph *graph;
    int *last_step; /* for each node, whose product it depends on */
    int steps, depth, known_nodes, origin;
    fw_size samples;
    int64_t width;
    term terms[FW_MOST_GATES];
    const slice *states[FW_MOST_STATES]; /* before each step, and after the last */
    int term_count, state_count;
    bool is_settled; /* all terms and states are known, and in their order */
    bool is_one_sum; /* the terms are one gate, and not a gate each */
    FW_LIST(value) values;
} matcher;

static bool same(slice a, slice b) {
    return a.node == b.node && fw_size_equal(a.offset, b.offset) && fw_size_equal(a.pitch, b.pitch);
}

static bool all_same(const matcher *in, const slice *a, const slice *b) {
    for (int step = in->steps - 1; step >= 0; step--)
        if (!same(a[step], b[step]))
            return false;
    return true;
}

static slice slice_of(const matcher *in, int node, fw_size offset, fw_size pitch) {
    return (slice){node, offset, fw_size_is(in->samples, 1) ? fw_fixed(0) : pitch};
}

/* The node's columns, if it has a row for each sample and the slice lies within those; or 0. */
static int64_t columns_round(const matcher *in, slice at, int64_t width) {
    const fw_shape *shape = &fw_node_at(in->graph, at.node)->shape;
    const fw_size columns = shape->rank ? shape->extents[shape->rank - 1] : fw_fixed(0);
    const bool has_rows =
        fw_size_equal(fw_shape_elements(shape), fw_size_multiply(in->samples, columns)) &&
        same(at, slice_of(in, at.node, fw_fixed(at.offset.fixed), columns));
    return has_rows && at.offset.fixed + width <= fw_if_fixed(columns) ? columns.fixed : 0;
}

static slice under_view(const matcher *in, slice at, const fw_node *view) {
    fw_size pitch = fw_fixed(0);
    int row_axes = 0;
    for (int axis = 0; axis + 1 < view->shape.rank; axis++)
        if (!fw_size_is(view->shape.extents[axis], 1)) {
            pitch = view->attributes.strides[axis];
            row_axes++;
        }
    if (row_axes > 1 || !fw_size_is(view->attributes.strides[view->shape.rank - 1], 1))
        return at;
    return slice_of(in, view->operands[0], fw_size_add(view->attributes.offset, at.offset), pitch);
}

static slice under_insert(const matcher *in, slice at, int64_t width, const fw_node *insert) {
    const int64_t last = insert->shape.rank - 1, first = at.offset.fixed;
    const fw_size start = insert->attributes.starts[last];
    const fw_size length = fw_node_at(in->graph, insert->operands[1])->shape.extents[last];
    if (start.varying || length.varying)
        return at;
    if (first + width <= start.fixed || first >= start.fixed + length.fixed)
        return (slice){insert->operands[0], at.offset, at.pitch};
    const slice piece = slice_of(in, insert->operands[1], fw_fixed(first - start.fixed), length);
    return first >= start.fixed && columns_round(in, piece, width) ? piece : at;
}

/* Follows views and inserts to where the columns come from. */
static slice resolve(const matcher *in, slice at, int64_t width) {
    for (slice next = at;; at = next) {
        const fw_node *node = fw_node_at(in->graph, at.node);
        if (fw_is_reshape(in->graph, node))
            next.node = node->operands[0];
        else if (node->op == FW_VIEW && columns_round(in, at, width))
            next = under_view(in, at, node);
        else if (node->op == FW_INSERT && columns_round(in, at, width))
            next = under_insert(in, at, width, node);
        if (next.node == at.node)
            return at;
    }
}

/* Of each step's node: the same elements of an operand, or with a pitch those from `column` on. */
static slice *operand_slices(const matcher *in, const slice *slices, int place, int64_t pitch,
                             int64_t column, int64_t width) {
    slice *made = FW_NEW(in->stacker.arena, slice, in->steps + 1);
    for (int step = 0; step < in->steps; step++) {
        slice own = pitch ? slice_of(in, 0, fw_fixed(column), fw_fixed(pitch)) : slices[step];
        own.node = fw_node_at(in->graph, slices[step].node)->operands[place];
        made[step] = fw_node_at(in->graph, own.node)->shape.rank ? resolve(in, own, width)
                                                                 : (slice){.node = own.node};
    }
    return made;
}

static bool are_ready(const matcher *in, const slice *slices) {
    for (int step = 0; step < in->steps; step++)
        if (in->last_step[slices[step].node] != BEFORE_THE_LOOP)
            return false;
    return true;
}

static fw_shape body_shape(const matcher *in, int64_t width) {
    return (fw_shape){3, {fw_fixed(in->steps), in->samples, fw_fixed(width)}};
}

static int stack_slices(matcher *in, const slice *slices, int64_t width) {
    int *nodes = FW_NEW(in->stacker.arena, int, in->steps);
    fw_size *offsets = FW_NEW(in->stacker.arena, fw_size, in->steps);
    const bool is_scalar = !fw_node_at(in->graph, slices->node)->shape.rank;
    for (int step = 0; step < in->steps; step++) {
        nodes[step] = slices[step].node;
        offsets[step] = slices[step].offset;
        if (!fw_size_equal(slices[step].pitch, slices->pitch))
            return FW_NO_NODE;
    }
    if (is_scalar && memcmp(nodes, nodes + 1, (size_t)(in->steps - 1) * sizeof *nodes) == 0)
        return nodes[0];
    return fw_stack_views(&in->stacker, nodes, offsets,
                          (fw_shape){2, {in->samples, fw_fixed(width)}},
                          (fw_size[]){slices->pitch, fw_fixed(!is_scalar)});
}

static int add_carried(const matcher *in, int place) {
    return fw_graph_add(in->graph, (fw_node){FW_CARRIED,
                                             FW_F32,
                                             body_shape(in, in->width),
                                             {.value.integer = place},
                                             .origin = in->origin});
}

/* Whether the slice is the first `count` states' columns of a node that has no others. */
static bool is_whole(const matcher *in, slice at, int count) {
    const fw_size columns = fw_fixed(count * in->width);
    return same(at, slice_of(in, at.node, fw_fixed(0), columns)) &&
           fw_size_equal(fw_node_elements(in->graph, at.node),
                         fw_size_multiply(in->samples, columns));
}

/* What the last step has in the place of a node of the step before, or that node if nothing. */
static int one_step_on(const matcher *in, int node) {
    int place = 0;
    for (int number = 0; number < node; number++)
        place += in->last_step[number] == in->steps - 2;
    for (int number = 0; number < in->known_nodes; number++)
        if (in->last_step[number] == in->steps - 1 && !place--)
            return fw_node_at(in->graph, number)->op == fw_node_at(in->graph, node)->op ? number
                                                                                        : node;
    return node;
}

/* The number of the state that these are before each step, or -1. One that a product reads may be
 * a part of its nodes. */
static int find_state(matcher *in, slice *slices, bool is_multiplied) {
    for (int state = 0; state < in->state_count; state++)
        if (all_same(in, in->states[state], slices))
            return state;
    for (int step = 0; step <= in->steps; step++) {
        if (step == in->steps) {
            slices[step] = slices[step - 1];
            slices[step].node = one_step_on(in, slices[step].node);
        }
        if (in->state_count == FW_MOST_STATES || in->last_step[slices[step].node] != step - 1 ||
            fw_node_at(in->graph, slices[step].node)->dtype != FW_F32 ||
            (step && !is_multiplied && !is_whole(in, slices[step], 1)))
            return -1;
    }
    in->states[in->state_count] = slices;
    return in->state_count++;
}

/* The columns of a matmul's left operand that come from earlier steps: all, or pieces of a cat. */
static int64_t find_state_columns(const matcher *in, int left, int64_t *first) {
    const int64_t depth = fw_if_fixed(fw_node_at(in->graph, left)->shape.extents[2]);
    const slice all = resolve(in, slice_of(in, left, fw_fixed(0), fw_fixed(depth)), depth);
    int64_t start = depth, end = 0;
    int number = all.node;
    for (const fw_node *next; depth && columns_round(in, all, depth) == depth &&
                              (next = fw_node_at(in->graph, number))->op == FW_INSERT;
         number = next->operands[0]) {
        const int64_t last = next->shape.rank - 1, from = next->attributes.starts[last].fixed;
        if (in->last_step[next->operands[1]] == BEFORE_THE_LOOP)
            continue;
        start = fw_min(start, from);
        end = fw_max(
            end, from + fw_if_fixed(fw_node_at(in->graph, next->operands[1])->shape.extents[last]));
    }
    const bool is_all = in->last_step[number] != BEFORE_THE_LOOP || end <= start;
    *first = is_all ? 0 : start;
    return is_all ? depth : end - start;
}

static int view_weights(const matcher *in, int weights, int64_t row, int64_t column,
                        fw_shape shape) {
    const fw_operand given = fw_viewed_operand(in->graph, weights);
    fw_size strides[FW_MAX_RANK] = {{0}, given.strides[1]};
    strides[shape.rank - 1] = given.strides[2];
    const fw_size corner = fw_size_add(fw_size_multiply(given.strides[1], fw_fixed(row)),
                                       fw_size_multiply(given.strides[2], fw_fixed(column)));
    return fw_add_view(in->graph, given.node, &shape, strides, fw_size_add(given.offset, corner));
}

static int add_terms(const matcher *in, int a, int b) {
    return a == FW_NO_NODE || b == FW_NO_NODE
               ? FW_NO_NODE
               : fw_add_pointwise(in->graph, FW_ADD, FW_F32, (int[]){a, b});
}

/* The products' share from some columns of their left operands, which hold no state. */
static int multiply_ahead(matcher *in, const slice *slices, fw_node matmul, int64_t first,
                          int64_t count) {
    const fw_size depth = fw_node_at(in->graph, matmul.operands[0])->shape.extents[2];
    const fw_size columns = matmul.shape.extents[2], one = fw_fixed(1);
    const slice *lefts = operand_slices(in, slices, 0, depth.fixed, first, count);
    const int stacked = are_ready(in, lefts) ? stack_slices(in, lefts, count) : FW_NO_NODE;
    if (stacked == FW_NO_NODE || !fw_node_at(in->graph, stacked)->shape.rank)
        return FW_NO_NODE;
    fw_take_all_rows(&in->stacker, &matmul);
    const int operands[] = {
        fw_add_reshape(in->graph, stacked,
                       &(fw_shape){3, {one, matmul.shape.extents[1], fw_fixed(count)}}),
        view_weights(in, matmul.operands[1], first, 0,
                     (fw_shape){3, {one, fw_fixed(count), columns}})};
    matmul.operands = operands;
    matmul.operand_count = 2;
    const fw_shape shape = body_shape(in, in->width);
    return fw_add_view(in->graph, fw_graph_add(in->graph, matmul), &shape,
                       (fw_size[]){fw_size_multiply(in->samples, columns), columns, one},
                       slices->offset);
}

/* Where the terms are one sum, the first stands for all. */
static int find_term(matcher *in, term wanted) {
    int number = 0;
    while (number < in->term_count &&
           (in->terms[number].weights != wanted.weights || in->terms[number].row != wanted.row ||
            in->terms[number].column != wanted.column))
        number++;
    if (number == FW_MOST_GATES || wanted.state < 0 ||
        (number < in->term_count && in->terms[number].state != wanted.state))
        return FW_NO_NODE;
    in->terms[number] = wanted;
    in->term_count = (int)fw_max(in->term_count, number + 1);
    const fw_node zero = {.dtype = FW_F32, .origin = in->origin};
    const fw_shape shape = body_shape(in, in->width);
    return in->is_one_sum && number ? fw_add_view(in->graph, fw_add_constant(in->graph, &zero, 0),
                                                  &shape, NULL, fw_fixed(0))
                                    : add_carried(in, number);
}

static int match_value(matcher *in, slice *slices);

static int match_product(matcher *in, const slice *slices, fw_node matmul) {
    const fw_node left = *fw_node_at(in->graph, matmul.operands[0]);
    const int64_t depth = fw_if_fixed(left.shape.extents[2]);
    int64_t first;
    const int64_t carried = find_state_columns(in, matmul.operands[0], &first);
    bool fits = left.dtype == FW_F32 && fw_size_is(matmul.shape.extents[0], 1) &&
                in->last_step[matmul.operands[1]] == BEFORE_THE_LOOP && carried &&
                carried % in->width == 0;
    for (int step = 0; fits && step < in->steps; step++)
        fits = fw_node_at(in->graph, slices[step].node)->operands[1] == matmul.operands[1] &&
               fw_size_equal(slices[step].offset, slices->offset) &&
               columns_round(in, slices[step], in->width);
    int sum = FW_NO_NODE;
    for (int64_t row = first; fits && row < first + carried; row += in->width) {
        const int state =
            find_state(in, operand_slices(in, slices, 0, depth, row, in->width), true);
        const int next =
            find_term(in, (term){matmul.operands[1], state, row, slices->offset.fixed});
        sum = row == first ? next : add_terms(in, sum, next);
        fits = sum != FW_NO_NODE;
    }
    if (!fits)
        return FW_NO_NODE;
    if (first)
        sum = add_terms(in, sum, multiply_ahead(in, slices, matmul, 0, first));
    if (first + carried < depth)
        sum = add_terms(
            in, sum, multiply_ahead(in, slices, matmul, first + carried, depth - first - carried));
    if (matmul.operand_count == 2)
        return sum;
    const int addend = match_value(in, operand_slices(in, slices, 2, 0, 0, in->width));
    return add_terms(in, sum,
                     addend == FW_NO_NODE ? addend : fw_add_cast(in->graph, addend, FW_F32));
}

static int count_gates(const matcher *in) {
    return in->is_one_sum ? 1 : in->term_count;
}

static int match_anew(matcher *in, slice *slices) {
    if (are_ready(in, slices))
        return stack_slices(in, slices, in->width);
    const int state = find_state(in, slices, false);
    if (state >= 0)
        return add_carried(in, (in->is_settled ? count_gates(in) : FW_MOST_GATES) + state);
    fw_node node = *fw_node_at(in->graph, slices[in->steps - 1].node);
    for (int step = 0; step < in->steps; step++) {
        const fw_node *own = fw_node_at(in->graph, slices[step].node);
        if (own->op != node.op || own->dtype != node.dtype || !own->shape.rank ||
            own->operand_count != node.operand_count)
            return FW_NO_NODE;
    }
    if (node.op == FW_MATMUL)
        return match_product(in, slices, node);
    if (!fw_is_pointwise(node.op))
        return FW_NO_NODE;
    int operands[3];
    for (int place = 0; place < node.operand_count; place++)
        if ((operands[place] =
                 match_value(in, operand_slices(in, slices, place, 0, 0, in->width))) == FW_NO_NODE)
            return FW_NO_NODE;
    node.shape = body_shape(in, in->width);
    node.operands = operands;
    return fw_graph_add(in->graph, node);
}

static int match_value(matcher *in, slice *slices) {
    for (int i = 0; i < in->values.count; i++)
        if (all_same(in, in->values.items[i].slices, slices))
            return in->values.items[i].node;
    const bool is_large = ++in->depth > FW_DEEPEST_STEP || in->values.count > MOST_VALUES;
    const int node = is_large ? FW_NO_NODE : match_anew(in, slices);
    in->depth--;
    FW_PUSH(in->stacker.arena, in->values, ((value){slices, node}));
    return node;
}

static bool match_bodies(matcher *in, int *bodies) {
    in->values.count = 0;
    for (int state = 0; state < in->state_count; state++) {
        slice *after = FW_NEW(in->stacker.arena, slice, in->steps + 1);
        memcpy(after, in->states[state] + 1, (size_t)in->steps * sizeof *after);
        if ((bodies[state] = match_value(in, after)) == FW_NO_NODE)
            return false;
    }
    return in->term_count;
}

/* Whether the bodies read the terms only once all are added up. Each node is given the set of
 * terms that it is an unfinished sum of, or -1 if it does anything else with such a sum. */
static bool adds_up_terms(const matcher *in, const int *bodies) {
    const int count = in->graph->nodes.count, all = (1 << in->term_count) - 1;
    int *terms = FW_NEW(in->stacker.arena, int, count);
    for (int number = 0; number < count; number++) {
        const fw_node *node = fw_node_at(in->graph, number);
        int *own = &terms[number];
        if (node->op == FW_CARRIED && node->attributes.value.integer < FW_MOST_GATES)
            *own = 1 << node->attributes.value.integer;
        for (int i = 0; fw_is_pointwise(node->op) && i < node->operand_count; i++) {
            const int its = terms[node->operands[i]];
            *own = its && (node->op != FW_ADD || (*own & its)) ? -1 : *own | its;
        }
        *own = *own == all ? 0 : *own;
    }
    for (int state = 0; state < in->state_count; state++)
        if (terms[bodies[state]])
            return false;
    return true;
}

/* The states that are multiplied go first, as a loop has them. */
static bool settle(matcher *in, const int *bodies) {
    bool is_taken[FW_MOST_STATES] = {0};
    const slice *states[FW_MOST_STATES];
    int count = 0;
    for (int i = 0; i < in->term_count; i++) {
        const int state = in->terms[i].state;
        if (!is_taken[state])
            states[count++] = in->states[state];
        is_taken[state] = true;
        in->terms[i].state = count - 1;
    }
    in->is_one_sum = count > 1;
    if (in->is_one_sum && (count < in->term_count || !adds_up_terms(in, bodies)))
        return false;
    for (int state = 0; state < in->state_count; state++)
        if (!is_taken[state])
            states[count++] = in->states[state];
    for (int state = 0; state < count; state++)
        in->states[state] = states[state];
    return in->is_settled = true;
}

/* Each part has one element along `axis`. */
static int join_parts(const matcher *in, const int *parts, int count, int axis) {
    fw_node insert = *fw_node_at(in->graph, parts[0]);
    insert = (fw_node){FW_INSERT, FW_F32, insert.shape, .operand_count = 2, .origin = in->origin};
    insert.shape.extents[axis] = fw_fixed(count);
    int whole = count == 1 ? parts[0]
                           : fw_add_view(in->graph, fw_add_constant(in->graph, &insert, 0),
                                         &insert.shape, NULL, fw_fixed(0));
    for (int i = 0; count > 1 && i < count; i++) {
        const int operands[] = {whole, parts[i]};
        insert.attributes.starts[axis] = fw_fixed(i);
        insert.operands = operands;
        whole = fw_graph_add(in->graph, insert);
    }
    return whole;
}

static int add_loop(const matcher *in, int *operands) {
    const fw_size one = fw_fixed(1), width = fw_fixed(in->width);
    int parts[FW_MOST_STATES] = {0};
    for (int i = 0; i < in->term_count; i++)
        parts[i] = view_weights(in, in->terms[i].weights, in->terms[i].row, in->terms[i].column,
                                (fw_shape){4, {one, width, one, width}});
    operands[FW_LOOP_WEIGHTS] = join_parts(in, parts, in->term_count, in->is_one_sum ? 0 : 2);
    for (int i = 0; i < in->state_count; i++) {
        const slice start = in->states[i][0];
        const bool is_scalar = !fw_node_at(in->graph, start.node)->shape.rank;
        parts[i] = fw_add_view(in->graph, start.node, &(fw_shape){3, {in->samples, one, width}},
                               (fw_size[]){start.pitch, {0}, fw_fixed(!is_scalar)}, start.offset);
    }
    operands[FW_LOOP_STARTS] = join_parts(in, parts, in->state_count, 1);
    const fw_shape shape = {4,
                            {fw_fixed(in->steps), in->samples, fw_fixed(in->state_count), width}};
    return fw_graph_add(in->graph, (fw_node){FW_LOOP, FW_F32, shape,
                                             .operand_count = FW_LOOP_BODY + in->state_count,
                                             in->origin, operands});
}

/* A step's other matmuls read what the step before made, as its own product does. */
static int *find_last_steps(fw_arena *arena, const fw_graph *graph, const int *products,
                            int steps) {
    int *last_step = FW_NEW(arena, int, graph->nodes.count);
    for (int number = 0, step = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        last_step[number] = step < steps && number == products[step] ? step++ : BEFORE_THE_LOOP;
        for (int i = 0; i < node->operand_count; i++) {
            const int its = last_step[node->operands[i]];
            const bool is_multiplied = node->op == FW_MATMUL && !i && its != BEFORE_THE_LOOP;
            last_step[number] = (int)fw_max(last_step[number], its + is_multiplied);
        }
    }
    return last_step;
}

/* How many states from `first` on make up the whole of a node after a step, or 0. */
static int count_held(const matcher *in, int first, int step) {
    const slice own = in->states[first][step + 1];
    for (int count = 1; first + count <= in->state_count; count++) {
        const slice due = {own.node, fw_fixed((count - 1) * in->width), own.pitch};
        if (!same(in->states[first + count - 1][step + 1], due))
            break;
        if (is_whole(in, own, count))
            return count;
    }
    return 0;
}

/* With a left operand whose carried columns are so many states. */
static fw_cell_match match_with(matcher in, const slice *products, int multiplied) {
    fw_cell_match match = {.loop = FW_NO_NODE};
    const int left = fw_node_at(in.graph, products[in.steps - 1].node)->operands[0];
    const int64_t depth = fw_if_fixed(fw_node_at(in.graph, left)->shape.extents[2]);
    int64_t first;
    const int64_t carried = find_state_columns(&in, left, &first);
    in.width = carried / multiplied;
    int operands[FW_LOOP_BODY + FW_MOST_STATES], *bodies = operands + FW_LOOP_BODY;
    /* A state's place comes after the gates', so the bodies are made again once those are known. */
    if (in.width < 2 || carried % multiplied ||
        find_state(&in, operand_slices(&in, products, 0, depth, first, in.width), true) < 0 ||
        !match_bodies(&in, bodies) || !settle(&in, bodies) || !match_bodies(&in, bodies))
        return match;
    for (int state = 0; state < in.state_count; state++)
        for (int step = 0; step < in.steps; step++) {
            const fw_held_states held = {in.states[state][step + 1].node, step, state,
                                         count_held(&in, state, step)};
            if (held.count)
                FW_PUSH(in.stacker.arena, match.holders, held);
        }
    match.loop = add_loop(&in, operands);
    return match;
}

fw_cell_match fw_match_cell(fw_arena *arena, fw_graph *graph, const int *products, int steps) {
    const fw_node last = *fw_node_at(graph, products[steps - 1]);
    const matcher in = {{arena, graph, .steps = steps},
                        graph,
                        find_last_steps(arena, graph, products, steps),
                        steps,
                        .known_nodes = graph->nodes.count,
                        .origin = last.origin,
                        .samples = last.shape.extents[1]};
    fw_cell_match match = {.loop = FW_NO_NODE};
    slice *slices = FW_NEW(arena, slice, steps);
    for (int step = 0; step < steps; step++) {
        slices[step].node = products[step];
        if (!fw_shape_equal(&fw_node_at(graph, products[step])->shape, &last.shape) ||
            fw_size_is(in.samples, 0))
            return match;
    }
    for (int multiplied = 1; multiplied <= FW_MOST_GATES && match.loop == FW_NO_NODE; multiplied++)
        match = match_with(in, slices, multiplied);
    return match;
}
