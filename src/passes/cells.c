/* The steps are walked side by side, back from the states that their products read. What no step's
 * product leads to is stacked ahead of the loop. A cell multiplies one state for several gates,
 * and its gradient several states for one sum. */
#include "passes/cells.h"

#include <string.h>

#include "base/integer.h"
#include "lower/layout.h"
#include "passes/cell_loops.h"

enum { BEFORE_THE_LOOP = -1, MOST_VALUES = 512 };

/* A value in a stage of the cell, with a slice for each step. */
typedef struct value {
    const fw_slice *slices;
    int stage, node;
} value;

typedef struct matcher {
    fw_stacker stacker;
    fw_slicer slicer;
    fw_cell cell;
    fw_graph *graph;
    const int *last_turn; /* for each node, the last stage of any step whose product it needs */
    int steps, depth, known_nodes;
    int stage; /* in hand */
    FW_LIST(value) values;
} matcher;

static bool all_same(const matcher *in, const fw_slice *a, const fw_slice *b) {
    for (int step = in->steps - 1; step >= 0; step--)
        if (!fw_slice_equal(a[step], b[step]))
            return false;
    return true;
}

static fw_slice *new_slices(const matcher *in) {
    return FW_NEW(in->stacker.arena, fw_slice, in->steps + 1);
}

/* Of each step's node: the same elements of an operand, or with a pitch those from `column` on. */
static fw_slice *operand_slices(const matcher *in, const fw_slice *slices, int place, int64_t pitch,
                                int64_t column, int64_t width) {
    fw_slice *made = new_slices(in);
    for (int step = 0; step < in->steps; step++) {
        fw_slice own =
            pitch ? fw_slice_of(&in->slicer, 0, fw_fixed(column), fw_fixed(pitch)) : slices[step];
        own.node = fw_node_at(in->graph, slices[step].node)->operands[place];
        if (!fw_node_at(in->graph, own.node)->shape.rank)
            own = (fw_slice){own.node, .is_broadcast = true};
        made[step] = fw_resolve_slice(&in->slicer, own, width);
    }
    return made;
}

static bool are_ready(const matcher *in, const fw_slice *slices) {
    for (int step = 0; step < in->steps; step++)
        if (in->last_turn[slices[step].node] != BEFORE_THE_LOOP)
            return false;
    return true;
}

static int stack_slices(matcher *in, const fw_slice *slices, int64_t width) {
    int *nodes = FW_NEW(in->stacker.arena, int, in->steps);
    fw_size *offsets = FW_NEW(in->stacker.arena, fw_size, in->steps);
    const bool is_scalar = !fw_node_at(in->graph, slices->node)->shape.rank;
    for (int step = 0; step < in->steps; step++) {
        nodes[step] = slices[step].node;
        offsets[step] = slices[step].offset;
        if (!fw_size_equal(slices[step].pitch, slices->pitch) ||
            slices[step].is_broadcast != slices->is_broadcast)
            return FW_NO_NODE;
    }
    if (is_scalar && memcmp(nodes, nodes + 1, (size_t)(in->steps - 1) * sizeof *nodes) == 0)
        return nodes[0];
    return fw_stack_views(&in->stacker, nodes, offsets,
                          (fw_shape){2, {in->cell.samples, fw_fixed(width)}},
                          (fw_size[]){slices->pitch, fw_fixed(!slices->is_broadcast)});
}

/* What the next step has in the place of a node, or FW_NO_NODE. */
static int one_step_on(const matcher *in, int node) {
    const int turn = in->last_turn[node];
    int place = 0;
    for (int number = 0; number < node; number++)
        place += in->last_turn[number] == turn;
    for (int number = 0; number < in->known_nodes; number++)
        if (in->last_turn[number] == turn + in->cell.stage_count && !place--)
            return fw_node_at(in->graph, number)->op == fw_node_at(in->graph, node)->op
                       ? number
                       : FW_NO_NODE;
    return FW_NO_NODE;
}

/* The number of the state that these are before the stage in hand, or -1. Between steps, only one
 * that a product reads may be a part of its nodes. */
static int find_state(matcher *in, fw_slice *slices, bool is_multiplied) {
    fw_stage *stage = &in->cell.stages[in->stage];
    for (int state = 0; state < stage->state_count; state++)
        if (all_same(in, stage->states[state], slices))
            return state;
    for (int step = 0; step < in->steps + !in->stage; step++) {
        if (step == in->steps) {
            slices[step] = slices[step - 1];
            slices[step].node = one_step_on(in, slices[step].node);
        }
        const fw_slice own = slices[step];
        const bool must_be_whole = step && !in->stage && !is_multiplied;
        if (stage->state_count == FW_MOST_STATES || own.node == FW_NO_NODE ||
            in->last_turn[own.node] >= step * in->cell.stage_count + in->stage ||
            fw_node_at(in->graph, own.node)->dtype != FW_F32 ||
            (must_be_whole && !fw_is_whole_node(&in->slicer, own, in->cell.width)))
            return -1;
    }
    stage->states[stage->state_count] = slices;
    return stage->state_count++;
}

/* The columns of a matmul's left operand that come from earlier steps: all, or pieces of a cat. */
static int64_t find_state_columns(const matcher *in, int left, int64_t *first) {
    const int64_t depth = fw_if_fixed(fw_node_at(in->graph, left)->shape.extents[2]);
    const fw_slice all = fw_resolve_slice(
        &in->slicer, fw_slice_of(&in->slicer, left, fw_fixed(0), fw_fixed(depth)), depth);
    int64_t start = depth, end = 0;
    int number = all.node;
    for (const fw_node *next; depth && fw_columns_round(&in->slicer, all, depth) == depth &&
                              (next = fw_node_at(in->graph, number))->op == FW_INSERT;
         number = next->operands[0]) {
        const int64_t last = next->shape.rank - 1, from = next->attributes.starts[last].fixed;
        if (in->last_turn[next->operands[1]] == BEFORE_THE_LOOP)
            continue;
        start = fw_min(start, from);
        end = fw_max(
            end, from + fw_if_fixed(fw_node_at(in->graph, next->operands[1])->shape.extents[last]));
    }
    const bool is_all = in->last_turn[number] != BEFORE_THE_LOOP || end <= start;
    *first = is_all ? 0 : start;
    return is_all ? depth : end - start;
}

static int add_terms(const matcher *in, int a, int b) {
    return a == FW_NO_NODE || b == FW_NO_NODE
               ? FW_NO_NODE
               : fw_add_pointwise(in->graph, FW_ADD, FW_F32, (int[]){a, b});
}

/* The products' share from some columns of their left operands, which hold no state. */
static int multiply_ahead(matcher *in, const fw_slice *slices, fw_node matmul, int64_t first,
                          int64_t count) {
    const fw_size depth = fw_node_at(in->graph, matmul.operands[0])->shape.extents[2];
    const fw_size columns = matmul.shape.extents[2], one = fw_fixed(1);
    const fw_slice *lefts = operand_slices(in, slices, 0, depth.fixed, first, count);
    const int stacked = are_ready(in, lefts) ? stack_slices(in, lefts, count) : FW_NO_NODE;
    if (stacked == FW_NO_NODE || !fw_node_at(in->graph, stacked)->shape.rank)
        return FW_NO_NODE;
    fw_take_all_rows(&in->stacker, &matmul);
    const int operands[] = {
        fw_add_reshape(in->graph, stacked,
                       &(fw_shape){3, {one, matmul.shape.extents[1], fw_fixed(count)}}),
        fw_view_weights(in->graph, matmul.operands[1], first, 0,
                        (fw_shape){3, {one, fw_fixed(count), columns}})};
    matmul.operands = operands;
    matmul.operand_count = 2;
    const fw_shape shape = {3, {fw_fixed(in->steps), in->cell.samples, fw_fixed(in->cell.width)}};
    const fw_size strides[] = {fw_size_multiply(in->cell.samples, columns), columns, one};
    return fw_repeat_for_stages(&in->cell, fw_add_view(in->graph, fw_graph_add(in->graph, matmul),
                                                       &shape, strides, slices->offset));
}

static int find_term(matcher *in, fw_cell_term wanted) {
    fw_stage *stage = &in->cell.stages[in->stage];
    const fw_cell_term *terms = stage->terms;
    int number = 0;
    while (number < stage->term_count &&
           (terms[number].weights != wanted.weights || terms[number].row != wanted.row ||
            terms[number].column != wanted.column))
        number++;
    if (number == FW_MOST_GATES || wanted.state < 0 ||
        (number < stage->term_count && terms[number].state != wanted.state))
        return FW_NO_NODE;
    stage->terms[number] = wanted;
    stage->term_count = (int)fw_max(stage->term_count, number + 1);
    return fw_add_term(&in->cell, stage, number);
}

static int match_value(matcher *in, fw_slice *slices);

static int match_product(matcher *in, const fw_slice *slices, fw_node matmul) {
    const fw_node left = *fw_node_at(in->graph, matmul.operands[0]);
    const int64_t depth = fw_if_fixed(left.shape.extents[2]), width = in->cell.width;
    int64_t first;
    const int64_t carried = find_state_columns(in, matmul.operands[0], &first);
    bool fits = left.dtype == FW_F32 && fw_size_is(matmul.shape.extents[0], 1) &&
                in->last_turn[matmul.operands[1]] == BEFORE_THE_LOOP && carried &&
                carried % width == 0;
    for (int step = 0; fits && step < in->steps; step++)
        fits = fw_node_at(in->graph, slices[step].node)->operands[1] == matmul.operands[1] &&
               fw_size_equal(slices[step].offset, slices->offset) &&
               fw_columns_round(&in->slicer, slices[step], width);
    int sum = FW_NO_NODE;
    for (int64_t row = first; fits && row < first + carried; row += width) {
        const int state = find_state(in, operand_slices(in, slices, 0, depth, row, width), true);
        const int next =
            find_term(in, (fw_cell_term){matmul.operands[1], state, row, slices->offset.fixed});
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
    const int addend = match_value(in, operand_slices(in, slices, 2, 0, 0, width));
    return add_terms(in, sum,
                     addend == FW_NO_NODE ? addend : fw_add_cast(in->graph, addend, FW_F32));
}

/* Of broadcast slices of one column, which is a unit of a gate or a state. */
static int match_column(matcher *in, const fw_slice *slices) {
    const int64_t width = in->cell.width, unit = slices->offset.fixed % width;
    fw_slice *runs = new_slices(in);
    for (int step = 0; step < in->steps; step++) {
        fw_slice run = fw_one_column(slices[step]);
        run.offset = fw_size_subtract(run.offset, fw_fixed(unit));
        if (!fw_size_equal(slices[step].offset, slices->offset) ||
            !fw_columns_round(&in->slicer, run, width))
            return FW_NO_NODE;
        runs[step] = fw_resolve_slice(&in->slicer, run, width);
    }
    const int whole = match_value(in, runs);
    return whole == FW_NO_NODE ? whole : fw_pick_unit(&in->cell, whole, unit);
}

static int match_broadcast(matcher *in, const fw_slice *slices) {
    fw_slice *under = new_slices(in);
    for (int step = 0; step < in->steps; step++)
        if ((under[step] = fw_under_broadcast(&in->slicer, slices[step], in->cell.width)).node ==
            slices[step].node)
            return FW_NO_NODE;
    const int64_t columns = fw_columns_round(&in->slicer, fw_one_column(under[0]), 1);
    return columns > 1 ? match_column(in, under) : match_value(in, under);
}

/* The length of the rows, if the slice is a reduction of each sample's own; or 0. */
static int64_t reduced_columns(const matcher *in, fw_slice at) {
    const fw_node *node = fw_node_at(in->graph, at.node);
    const int64_t axes = node->attributes.axes;
    const bool is_of_rows =
        axes + (axes & -axes) == INT64_C(1) << fw_node_at(in->graph, node->operands[0])->shape.rank;
    return is_of_rows && at.is_broadcast && fw_is_whole_node(&in->slicer, fw_one_column(at), 1)
               ? fw_if_fixed(fw_reduced_length(in->graph, node))
               : 0;
}

static int match_reduction(matcher *in, const fw_slice *slices, fw_node reduction) {
    const int64_t columns = reduced_columns(in, slices[0]), width = in->cell.width;
    const int count = (int)fw_min(columns / width, FW_MOST_GATES);
    bool fits = count && count * width == columns;
    for (int step = 1; fits && step < in->steps; step++)
        fits = reduced_columns(in, slices[step]) == columns;
    int pieces[FW_MOST_GATES];
    for (int i = 0; fits && i < count; i++) {
        pieces[i] = match_value(in, operand_slices(in, slices, 0, columns, i * width, width));
        fits = pieces[i] != FW_NO_NODE;
    }
    return fits ? fw_reduce_units(&in->cell, reduction.op, pieces, count) : FW_NO_NODE;
}

static int match_anew(matcher *in, fw_slice *slices) {
    const int64_t width = in->cell.width;
    if (are_ready(in, slices))
        return fw_repeat_for_stages(&in->cell, stack_slices(in, slices, width));
    const int state = find_state(in, slices, false);
    if (state >= 0)
        return fw_add_state(&in->cell, &in->cell.stages[in->stage], state);
    fw_node node = *fw_node_at(in->graph, slices[in->steps - 1].node);
    for (int step = 0; step < in->steps; step++) {
        const fw_node *own = fw_node_at(in->graph, slices[step].node);
        if (own->op != node.op || own->dtype != node.dtype ||
            own->operand_count != node.operand_count)
            return FW_NO_NODE;
    }
    if (node.op == FW_MATMUL)
        return match_product(in, slices, node);
    if (node.op == FW_VIEW)
        return match_broadcast(in, slices);
    if (fw_is_reduce(node.op))
        return match_reduction(in, slices, node);
    if (!fw_is_pointwise(node.op))
        return FW_NO_NODE;
    int operands[3];
    for (int place = 0; place < node.operand_count; place++)
        if ((operands[place] = match_value(in, operand_slices(in, slices, place, 0, 0, width))) ==
            FW_NO_NODE)
            return FW_NO_NODE;
    node.shape = fw_body_shape(&in->cell);
    node.operands = operands;
    return fw_graph_add(in->graph, node);
}

static int match_value(matcher *in, fw_slice *slices) {
    for (const value *known = in->values.items; known < in->values.items + in->values.count;
         known++)
        if (known->stage == in->stage && all_same(in, known->slices, slices))
            return known->node;
    const bool is_large = ++in->depth > FW_DEEPEST_STEP || in->values.count > MOST_VALUES;
    const int node = is_large ? FW_NO_NODE : match_anew(in, slices);
    in->depth--;
    FW_PUSH(in->stacker.arena, in->values, ((value){slices, in->stage, node}));
    return node;
}

/* A body may bring up further states of its own stage, which the stage before must then make. */
static bool match_bodies(matcher *in) {
    const int count = in->cell.stage_count;
    int made[FW_MOST_STAGES] = {0};
    in->values.count = 0;
    for (int number = 0, idle = 0; idle < count; number = in->stage, idle++) {
        fw_stage *stage = &in->cell.stages[number];
        in->stage = (number + count - 1) % count;
        for (int *state = &made[number]; *state < stage->state_count; ++*state, idle = 0) {
            fw_slice *after = new_slices(in);
            memcpy(after, stage->states[*state] + !number, (size_t)in->steps * sizeof *after);
            if ((stage->bodies[*state] = match_value(in, after)) == FW_NO_NODE)
                return false;
        }
    }
    return true;
}

/* A step's other matmuls read what the stage before made, as its own product does. */
static int *find_last_turns(fw_arena *arena, const fw_graph *graph, const int *products, int steps,
                            int stages) {
    int *last_turn = FW_NEW(arena, int, graph->nodes.count);
    for (int number = 0, step = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        last_turn[number] =
            step < steps && number == products[step] ? stages * step++ : BEFORE_THE_LOOP;
        for (int i = 0; i < node->operand_count; i++) {
            const int its = last_turn[node->operands[i]];
            const bool is_multiplied = node->op == FW_MATMUL && !i && its != BEFORE_THE_LOOP;
            last_turn[number] = (int)fw_max(last_turn[number], its + is_multiplied);
        }
    }
    return last_turn;
}

/* How many states from `first` on make up the whole of a node that a step makes, or 0. */
static int count_held(const matcher *in, int first, int step) {
    const fw_stage *stage = in->cell.stages;
    const fw_slice own = stage->states[first][step + 1];
    const int slot = fw_slot_of_state(&in->cell, stage, first);
    if (in->last_turn[own.node] < step * in->cell.stage_count)
        return 0;
    for (int more = 0; first + more < stage->state_count; more++) {
        const fw_slice due =
            fw_slice_of(&in->slicer, own.node, fw_fixed(more * in->cell.width), own.pitch);
        if (!fw_slice_equal(stage->states[first + more][step + 1], due) ||
            fw_slot_of_state(&in->cell, stage, first + more) != slot + more)
            break;
        if (fw_is_whole_node(&in->slicer, own, (more + 1) * in->cell.width))
            return more + 1;
    }
    return 0;
}

/* With a left operand whose carried columns are so many states. */
static fw_cell_match match_with(matcher in, const fw_slice *products, int multiplied) {
    fw_cell_match match = {.loop = FW_NO_NODE};
    fw_cell *cell = &in.cell;
    const int left = fw_node_at(in.graph, products[in.steps - 1].node)->operands[0];
    const int64_t depth = fw_if_fixed(fw_node_at(in.graph, left)->shape.extents[2]);
    int64_t first;
    const int64_t carried = find_state_columns(&in, left, &first);
    cell->width = carried / multiplied;
    /* A state's place comes after the gates', so the bodies are made again once those are known. */
    if (cell->width < 2 || carried % multiplied ||
        find_state(&in, operand_slices(&in, products, 0, depth, first, cell->width), true) < 0 ||
        !match_bodies(&in) || !fw_settle_cell(in.stacker.arena, cell) || !match_bodies(&in))
        return match;
    for (int state = 0; state < cell->stages->state_count; state++)
        for (int step = 0; step < in.steps; step++) {
            const fw_held_states held = {
                cell->stages->states[state][step + 1].node, (step + 1) * cell->stage_count - 1,
                fw_slot_of_state(cell, cell->stages, state), count_held(&in, state, step)};
            if (held.count)
                FW_PUSH(in.stacker.arena, match.holders, held);
        }
    match.loop = fw_add_cell_loop(cell);
    return match;
}

fw_cell_match fw_match_cell(fw_arena *arena, fw_graph *graph, const int *products, int steps) {
    const fw_node last = *fw_node_at(graph, products[steps - 1]);
    const fw_size samples = last.shape.extents[1];
    const int *turns = find_last_turns(arena, graph, products, steps, 1);
    const int stages = turns[products[steps - 1]] - turns[products[steps - 2]];
    fw_cell_match match = {.loop = FW_NO_NODE};
    if (stages < 1 || stages > FW_MOST_STAGES || fw_size_is(samples, 0))
        return match;
    const matcher in = {{arena, graph, .steps = steps},
                        {graph, samples},
                        {graph, samples, .steps = steps, last.origin, .stage_count = stages},
                        graph,
                        stages == 1 ? turns
                                    : find_last_turns(arena, graph, products, steps, stages),
                        steps,
                        .known_nodes = graph->nodes.count};
    fw_slice *slices = new_slices(&in);
    for (int step = 0; step < steps; step++) {
        slices[step].node = products[step];
        if (!fw_shape_equal(&fw_node_at(graph, products[step])->shape, &last.shape))
            return match;
    }
    for (int multiplied = 1; multiplied <= FW_MOST_GATES && match.loop == FW_NO_NODE; multiplied++)
        match = match_with(in, slices, multiplied);
    return match;
}
