#include "passes/cell_loops.h"

#include <math.h>

#include "base/integer.h"
#include "lower/group.h"

/* The stages' weights are padded with zeros to one shape. Past this multiple, the steps are faster
 * as they are. */
static const double most_padding = 1.5;

fw_shape fw_body_shape(const fw_cell *cell) {
    const fw_size turns = fw_fixed((int64_t)cell->steps * cell->stage_count);
    return (fw_shape){3, {turns, cell->samples, fw_fixed(cell->width)}};
}

static int add_number(const fw_cell *cell, fw_dtype dtype, double value) {
    return fw_add_constant(cell->graph, &(fw_node){.dtype = dtype, .origin = cell->origin}, value);
}

static int add_zeros(const fw_cell *cell, fw_shape shape) {
    return fw_add_view(cell->graph, add_number(cell, FW_F32, 0), &shape, NULL, fw_fixed(0));
}

static int add_carried(const fw_cell *cell, int place) {
    return fw_graph_add(cell->graph, (fw_node){FW_CARRIED,
                                               FW_F32,
                                               fw_body_shape(cell),
                                               {.value.integer = place},
                                               .origin = cell->origin});
}

/* A place that zero weights multiply holds zero too, or an infinity there would give NaN. */
int fw_slot_of_state(const fw_cell *cell, const fw_stage *stage, int state) {
    return state < stage->mixed_states ? state : state - stage->mixed_states + cell->mixed_states;
}

int fw_add_state(const fw_cell *cell, const fw_stage *stage, int state) {
    return add_carried(cell, (cell->gates ? cell->gates : FW_MOST_GATES) +
                                 fw_slot_of_state(cell, stage, state));
}

/* Where the terms are one sum, the first stands for all. */
int fw_add_term(const fw_cell *cell, const fw_stage *stage, int term) {
    return stage->mixed_states > 1 && term ? add_zeros(cell, fw_body_shape(cell))
                                           : add_carried(cell, term);
}

enum { STAGE_AXIS = 1, UNIT_AXIS = 3 };

static fw_shape shape_by_stages(const fw_cell *cell) {
    const fw_size stages = fw_fixed(cell->stage_count);
    return (fw_shape){4, {fw_fixed(cell->steps), stages, cell->samples, fw_fixed(cell->width)}};
}

static int view_by_stages(const fw_cell *cell, int node, const fw_size strides[4]) {
    const fw_shape apart = shape_by_stages(cell), body = fw_body_shape(cell);
    const int view = fw_add_view(cell->graph, node, &apart, strides, fw_fixed(0));
    return fw_add_reshape(cell->graph, view, &body);
}

static int is_at(const fw_cell *cell, int axis, int64_t place) {
    const fw_shape shape = {1, {shape_by_stages(cell).extents[axis]}};
    const fw_node iota = {FW_IOTA, FW_I64, shape, .origin = cell->origin};
    fw_size strides[4] = {{0}};
    strides[axis] = fw_fixed(1);
    const int places = view_by_stages(cell, fw_graph_add(cell->graph, iota), strides);
    return fw_add_pointwise(cell->graph, FW_EQ, FW_BOOL,
                            (int[]){places, add_number(cell, FW_I64, (double)place)});
}

int fw_repeat_for_stages(const fw_cell *cell, int stacked) {
    if (cell->stage_count == 1 || stacked == FW_NO_NODE ||
        !fw_node_at(cell->graph, stacked)->shape.rank)
        return stacked;
    const fw_size width = fw_fixed(cell->width);
    return view_by_stages(
        cell, stacked,
        (fw_size[]){fw_size_multiply(cell->samples, width), {0}, width, fw_fixed(1)});
}

static fw_dtype dtype_of(const fw_cell *cell, int node) {
    return fw_node_at(cell->graph, node)->dtype;
}

static bool can_reduce(const fw_cell *cell, int node) {
    return dtype_of(cell, node) == FW_F32 || dtype_of(cell, node) == FW_F64;
}

static int apply(const fw_cell *cell, fw_op op, int a, int b) {
    return fw_add_pointwise(cell->graph, op, dtype_of(cell, a), (int[]){a, b});
}

static int fold(const fw_cell *cell, fw_op across, const int *pieces, int count) {
    int result = pieces[0];
    for (int i = 1; i < count; i++)
        result = apply(cell, across == FW_SUM_UNITS ? FW_ADD : FW_MAXIMUM, result, pieces[i]);
    return apply(cell, across, result, 0);
}

int fw_reduce_units(const fw_cell *cell, fw_op op, const int *pieces, int count) {
    if (!can_reduce(cell, pieces[0]))
        return FW_NO_NODE;
    if (op == FW_SUM || op == FW_AMAX || op == FW_PEAK)
        return fold(cell, op == FW_SUM ? FW_SUM_UNITS : FW_MAX_UNITS, pieces, count);
    if (op == FW_CENTER)
        return apply(cell, FW_DIV, fold(cell, FW_SUM_UNITS, pieces, count),
                     add_number(cell, dtype_of(cell, pieces[0]), (double)(count * cell->width)));
    if (op != FW_SPREAD && op != FW_SUM_EXP)
        return FW_NO_NODE;
    const int shift = fw_reduce_units(cell, op == FW_SPREAD ? FW_CENTER : FW_PEAK, pieces, count);
    int terms[FW_MOST_GATES] = {0};
    for (int i = 0; i < count; i++) {
        const int gap = apply(cell, FW_SUB, pieces[i], shift);
        terms[i] = apply(cell, op == FW_SPREAD ? FW_MUL : FW_EXP, gap, gap);
    }
    return fold(cell, FW_SUM_UNITS, terms, count);
}

int fw_pick_unit(const fw_cell *cell, int node, int64_t unit) {
    if (!can_reduce(cell, node))
        return FW_NO_NODE;
    const fw_dtype dtype = dtype_of(cell, node);
    const int choices[] = {is_at(cell, UNIT_AXIS, unit), node, add_number(cell, dtype, -INFINITY)};
    return apply(cell, FW_MAX_UNITS, fw_add_pointwise(cell->graph, FW_WHERE, dtype, choices), 0);
}

/* Whether the next stage's bodies read the terms only once all are added up. Each node is given the
 * set of terms that it is an unfinished sum of, or -1 if it does anything else with such a sum. */
static bool adds_up_terms(fw_arena *arena, const fw_graph *graph, const fw_stage *stage,
                          const fw_stage *next) {
    const int count = graph->nodes.count, all = (1 << stage->term_count) - 1;
    int *terms = FW_NEW(arena, int, count);
    for (int number = 0; number < count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        const bool reads = fw_is_pointwise(node->op) || fw_reduces_units(node->op);
        int *own = &terms[number];
        if (node->op == FW_CARRIED && node->attributes.value.integer < FW_MOST_GATES)
            *own = 1 << node->attributes.value.integer;
        for (int i = 0; reads && i < node->operand_count; i++) {
            const int its = terms[node->operands[i]];
            *own = its && (node->op != FW_ADD || (*own & its)) ? -1 : *own | its;
        }
        *own = *own == all ? 0 : *own;
    }
    for (int state = 0; state < next->state_count; state++)
        if (terms[next->bodies[state]])
            return false;
    return true;
}

/* The states that are multiplied go first. */
static void order_states(fw_stage *stage) {
    bool is_taken[FW_MOST_STATES] = {0};
    const fw_stage found = *stage;
    int count = 0;
    for (int i = 0; i < found.term_count; i++) {
        const int state = found.terms[i].state;
        if (!is_taken[state])
            stage->states[count++] = found.states[state];
        is_taken[state] = true;
        stage->terms[i].state = count - 1;
    }
    stage->mixed_states = count;
    for (int state = 0; state < found.state_count; state++)
        if (!is_taken[state])
            stage->states[count++] = found.states[state];
}

static int count_slots(const fw_cell *cell) {
    int64_t slots = 0;
    for (const fw_stage *stage = cell->stages; stage < cell->stages + cell->stage_count; stage++)
        slots = fw_max(slots, fw_slot_of_state(cell, stage, stage->state_count));
    return (int)slots;
}

bool fw_settle_cell(fw_arena *arena, fw_cell *cell) {
    int terms = 0;
    for (int number = 0; number < cell->stage_count; number++) {
        fw_stage *stage = &cell->stages[number];
        const fw_stage *next = &cell->stages[(number + 1) % cell->stage_count];
        order_states(stage);
        const bool is_one_sum = stage->mixed_states > 1;
        if (!stage->term_count || (is_one_sum && (stage->mixed_states < stage->term_count ||
                                                  !adds_up_terms(arena, cell->graph, stage, next))))
            return false;
        cell->gates = (int)fw_max(cell->gates, is_one_sum ? 1 : stage->term_count);
        cell->mixed_states = (int)fw_max(cell->mixed_states, stage->mixed_states);
        terms += stage->term_count;
    }
    return count_slots(cell) <= FW_MOST_STATES &&
           cell->stage_count * cell->mixed_states * cell->gates <= most_padding * terms;
}

int fw_view_weights(fw_graph *graph, int weights, int64_t row, int64_t column, fw_shape shape) {
    const fw_operand given = fw_viewed_operand(graph, weights);
    fw_size strides[FW_MAX_RANK] = {{0}, given.strides[1]};
    strides[shape.rank - 1] = given.strides[2];
    const fw_size corner = fw_size_add(fw_size_multiply(given.strides[1], fw_fixed(row)),
                                       fw_size_multiply(given.strides[2], fw_fixed(column)));
    return fw_add_view(graph, given.node, &shape, strides, fw_size_add(given.offset, corner));
}

/* Puts a part at `place` of an axis and, with weights, at a gate. */
static int insert_part(const fw_cell *cell, int whole, int part, int axis, int place, int gate) {
    const int operands[] = {whole, part};
    fw_node insert = {FW_INSERT,          FW_F32,       fw_node_at(cell->graph, whole)->shape,
                      .operand_count = 2, cell->origin, operands};
    if (fw_shape_equal(&insert.shape, &fw_node_at(cell->graph, part)->shape))
        return part;
    insert.attributes.starts[axis] = fw_fixed(place);
    insert.attributes.starts[2] = fw_fixed(gate);
    return fw_graph_add(cell->graph, insert);
}

static int join_weights(const fw_cell *cell) {
    const fw_size one = fw_fixed(1), width = fw_fixed(cell->width);
    const fw_size lines = fw_fixed((int64_t)cell->stage_count * cell->mixed_states);
    int whole = add_zeros(cell, (fw_shape){4, {lines, width, fw_fixed(cell->gates), width}});
    for (int number = 0; number < cell->stage_count; number++) {
        const fw_stage *stage = &cell->stages[number];
        for (int i = 0; i < stage->term_count; i++) {
            const fw_cell_term term = stage->terms[i];
            const int part = fw_view_weights(cell->graph, term.weights, term.row, term.column,
                                             (fw_shape){4, {one, width, one, width}});
            whole = insert_part(cell, whole, part, 0, number * cell->mixed_states + term.state,
                                stage->mixed_states > 1 ? 0 : i);
        }
    }
    return whole;
}

static int join_starts(const fw_cell *cell, int slots) {
    const fw_size width = fw_fixed(cell->width);
    int whole = add_zeros(cell, (fw_shape){3, {cell->samples, fw_fixed(slots), width}});
    for (int state = 0; state < cell->stages->state_count; state++) {
        const fw_slice start = cell->stages->states[state][0];
        const int part = fw_add_view(
            cell->graph, start.node, &(fw_shape){3, {cell->samples, fw_fixed(1), width}},
            (fw_size[]){start.pitch, {0}, fw_fixed(!start.is_broadcast)}, start.offset);
        whole = insert_part(cell, whole, part, 1, fw_slot_of_state(cell, cell->stages, state), 0);
    }
    return whole;
}

static int join_bodies(const fw_cell *cell, int slot) {
    int joined = FW_NO_NODE;
    for (int number = 0; number < cell->stage_count; number++) {
        const fw_stage *next = &cell->stages[(number + 1) % cell->stage_count];
        int body = add_zeros(cell, fw_body_shape(cell));
        for (int state = 0; state < next->state_count; state++)
            body = fw_slot_of_state(cell, next, state) == slot ? next->bodies[state] : body;
        joined = number ? fw_add_pointwise(cell->graph, FW_WHERE, FW_F32,
                                           (int[]){is_at(cell, STAGE_AXIS, number), body, joined})
                        : body;
    }
    return joined;
}

int fw_add_cell_loop(const fw_cell *cell) {
    const int slots = count_slots(cell);
    int operands[FW_LOOP_BODY + FW_MOST_STATES];
    operands[FW_LOOP_WEIGHTS] = join_weights(cell);
    operands[FW_LOOP_STARTS] = join_starts(cell, slots);
    for (int slot = 0; slot < slots; slot++)
        operands[FW_LOOP_BODY + slot] = join_bodies(cell, slot);
    const fw_shape body = fw_body_shape(cell);
    const fw_shape shape = {4, {body.extents[0], cell->samples, fw_fixed(slots), body.extents[2]}};
    return fw_graph_add(cell->graph, (fw_node){FW_LOOP,
                                               FW_F32,
                                               shape,
                                               {.later_stages = cell->stage_count - 1},
                                               FW_LOOP_BODY + slots,
                                               cell->origin,
                                               operands});
}
