#include "lower/program.h"

#include <math.h>
#include <stdlib.h>

#include "base/integer.h"
#include "lower/attention.h"
#include "lower/layout.h"
#include "lower/shortcuts.h"

/* Past these a group takes in no further reduction. */
enum { MAX_NESTED_REDUCTIONS = 4, MAX_SIZE_FOR_REDUCTIONS = 1024, MAX_LOADS_FOR_REDUCTIONS = 48 };

typedef struct lowerer {
    fw_arena *arena;
    const fw_lowering *options;
    const fw_graph *graph;
    const fw_node *anchor;
    const fw_level *level, *partner;
    fw_program *program;
    fw_indexes *indexes;
    fw_table interned, lowered;
    int nested_reductions;
    fw_ints softmax_sums;
    int64_t carried_values; /* that a loop gives its body */
    bool has_scores, is_prologue, takes_shortcuts;
    int64_t adjacent_rows;
    int own_place; /* the index of the score, or of the carried values */
} lowerer;

static int lower_node(lowerer *in, int node, int flat);

static int add_value(lowerer *in, fw_value value) {
    fw_program *program = in->program;
    for (int i = 0; i < value.operand_count; i++) {
        const fw_value *operand = fw_value_at(program, value.operands[i]);
        value.phase = (int)fw_max(value.phase, operand->phase);
        value.per_element |= operand->per_element;
    }
    if (value.kind == FW_VALUE_REDUCE) {
        value.phase++;
        value.per_element = fw_is_scan(value.op);
    }
    int equal = fw_table_find(&in->interned, &value, sizeof value);
    if (equal >= 0)
        return equal;
    fw_table_add(&in->interned, &value, sizeof value, program->values.count);
    program->phase_count = (int)fw_max(program->phase_count, value.phase + 1);
    FW_PUSH(in->arena, program->values, value);
    return program->values.count - 1;
}

static int add_indexed(lowerer *in, fw_value value, int index) {
    value.index = index;
    value.per_element = fw_index_at(in->indexes, index)->uses_column;
    return add_value(in, value);
}

static int apply(lowerer *in, fw_op op, fw_dtype dtype, int a, int b, int c) {
    fw_value value = {.kind = fw_sweeps(op) ? FW_VALUE_REDUCE : FW_VALUE_APPLY,
                      .op = op,
                      .dtype = dtype,
                      .operand_count = fw_ops[op].arity,
                      .operands = {a, b, c}};
    if (in->takes_shortcuts && dtype == FW_F32)
        fw_take_shortcut(in->program, &in->softmax_sums, &value);
    if (op == FW_EXP && dtype == FW_F32 && fw_is_half_below_its_peak(in->program, a))
        value.shortcut = FW_QUICK_EXP;
    return add_value(in, value);
}

static int real(lowerer *in, fw_dtype dtype, double value) {
    return add_value(in,
                     (fw_value){.kind = FW_VALUE_CONSTANT, .dtype = dtype, .constant.real = value});
}

static int index_value(lowerer *in, int index) {
    return add_indexed(in, (fw_value){.kind = FW_VALUE_INDEX, .dtype = FW_I64}, index);
}

static void depend_on(lowerer *in, int node) {
    int step = in->options->step_of[node];
    in->program->latest_step = (int)fw_max(in->program->latest_step, step);
}

static void note_load(lowerer *in, int node) {
    fw_ints_include(in->arena, &in->program->loaded, node);
    if (in->options->step_of[node] < in->options->step)
        depend_on(in, node);
    else
        fw_ints_include(in->arena, &in->program->wanted, node);
}

static int index_at_home(lowerer *in, int node, int flat) {
    return fw_index_at_home(in->indexes, fw_home_of(in->options->homes, node),
                            fw_node_elements(in->graph, node), flat);
}

static void add_store(lowerer *in, fw_store store) {
    if (store.node != FW_STAYS_ON_CHIP)
        store.index = index_at_home(in, store.node, store.index);
    FW_PUSH(in->arena, in->program->stores, store);
}

static int load(lowerer *in, int node, int flat) {
    note_load(in, node);
    flat = index_at_home(in, node, flat);
    fw_dtype dtype = fw_node_at(in->graph, node)->dtype;
    return add_indexed(in, (fw_value){.kind = FW_VALUE_LOAD, .dtype = dtype, .node = node}, flat);
}

static int lower_gather(lowerer *in, const fw_node *node, int flat) {
    note_load(in, node->operands[0]);
    return add_value(in, (fw_value){.kind = FW_VALUE_GATHER,
                                    .dtype = node->dtype,
                                    .operand_count = 1,
                                    .operands = {lower_node(in, node->operands[1], flat)},
                                    .node = node->operands[0]});
}

static int lower_insert(lowerer *in, const fw_node *node, int flat) {
    fw_insertion found = fw_find_in_piece(in->indexes, in->graph, node, flat);
    if (found.misses)
        return lower_node(in, node->operands[0], flat);
    int inside = -1;
    for (int i = 0; i < found.doubt_count; i++) {
        fw_value test = {
            .kind = FW_VALUE_INSIDE, .dtype = FW_BOOL, .extent = found.doubts[i].extent};
        int here = add_indexed(in, test, found.doubts[i].coordinate);
        inside = inside < 0 ? here : apply(in, FW_AND, FW_BOOL, inside, here, 0);
    }
    int inserted = lower_node(in, node->operands[1], found.index);
    if (inside < 0)
        return inserted;
    int base = lower_node(in, node->operands[0], flat);
    return apply(in, FW_WHERE, node->dtype, inside, inserted, base);
}

static int sum_of_exponentials(lowerer *in, fw_dtype dtype, int x, int shift) {
    int term = apply(in, FW_EXP, dtype, apply(in, FW_SUB, dtype, x, shift, 0), 0, 0);
    return apply(in, FW_SUM, dtype, term, 0, 0);
}

static int reduce_in_two_passes(lowerer *in, fw_op op, fw_dtype dtype, int x) {
    if (op == FW_PEAK)
        return apply(in, FW_AMAX, dtype, x, 0, 0);
    if (op == FW_SUM_EXP) {
        int sum = sum_of_exponentials(in, dtype, x, reduce_in_two_passes(in, FW_PEAK, dtype, x));
        fw_ints_include(in->arena, &in->softmax_sums, sum);
        return sum;
    }
    if (op == FW_CENTER) {
        int count = index_value(in, fw_index_constant(in->indexes, in->indexes->columns));
        int total = apply(in, FW_SUM, dtype, x, 0, 0);
        return apply(in, FW_DIV, dtype, total, apply(in, FW_CAST, dtype, count, 0, 0), 0);
    }
    if (op == FW_SPREAD) {
        int gap = apply(in, FW_SUB, dtype, x, reduce_in_two_passes(in, FW_CENTER, dtype, x), 0);
        return apply(in, FW_SUM, dtype, apply(in, FW_MUL, dtype, gap, gap, 0), 0, 0);
    }
    if (op == FW_LOGSUMEXP) {
        int peak = reduce_in_two_passes(in, FW_PEAK, dtype, x);
        int size = apply(in, FW_ABS, dtype, peak, 0, 0);
        int infinite = apply(in, FW_EQ, FW_BOOL, size, real(in, dtype, INFINITY), 0);
        int shift = apply(in, FW_WHERE, dtype, infinite, real(in, dtype, 0), peak);
        int logarithm = apply(in, FW_LOG, dtype, sum_of_exponentials(in, dtype, x, shift), 0, 0);
        return apply(in, FW_ADD, dtype, logarithm, shift, 0);
    }
    return apply(in, op, dtype, x, 0, 0);
}

static int lower_reduction(lowerer *in, const fw_node *node, int flat) {
    in->nested_reductions++;
    int x = lower_node(in, node->operands[0], fw_reduced_index(in->indexes, in->graph, node, flat));
    in->nested_reductions--;
    if (in->options->two_pass)
        return reduce_in_two_passes(in, node->op, node->dtype, x);
    return apply(in, node->op, node->dtype, x, 0, 0);
}

/* The way in which the columns run through a scan, if they do so at this index. */
static fw_direction direction_at(const lowerer *in, const fw_node *scan, int flat) {
    int row = fw_index_variable(in->indexes, FW_ROW);
    int forwards = fw_reduced_index(in->indexes, in->graph, scan, row);
    if (flat == forwards)
        return FW_FORWARDS;
    fw_node flip = {.op = FW_VIEW, .shape = scan->shape};
    fw_shape_strides(&flip.shape, flip.attributes.strides);
    fw_size *stride = &flip.attributes.strides[__builtin_ctzll((uint64_t)scan->attributes.axes)];
    flip.attributes.offset =
        fw_size_multiply(*stride, fw_size_subtract(in->indexes->columns, fw_fixed(1)));
    *stride = fw_size_subtract(fw_fixed(0), *stride);
    return flat == fw_view_index(in->indexes, &flip, forwards) ? FW_BACKWARDS : FW_NO_SCAN;
}

static bool can_scan(const lowerer *in, const fw_node *node, int flat) {
    fw_direction direction = node == in->anchor ? direction_at(in, node, flat) : FW_NO_SCAN;
    return direction && (!in->program->scan || direction == in->program->scan);
}

/* In 64 bits, as PyTorch scans on a CPU: the errors of a running total would add up. */
static int lower_scan(lowerer *in, const fw_node *node, int flat) {
    in->program->scan = direction_at(in, node, flat);
    fw_dtype wide = fw_dtypes[node->dtype].floating ? FW_F64 : FW_I64;
    int term = apply(in, FW_CAST, wide, lower_node(in, node->operands[0], flat), 0, 0);
    return apply(in, FW_CAST, node->dtype, apply(in, node->op, wide, term, 0, 0), 0, 0);
}

static int lower_pointwise(lowerer *in, const fw_node *node, int flat) {
    int operands[3] = {0};
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = lower_node(in, node->operands[i], flat);
    return apply(in, node->op, node->dtype, operands[0], operands[1], operands[2]);
}

static int compute(lowerer *in, int number, int flat) {
    const fw_node *node = fw_node_at(in->graph, number);
    const bool is_partner = in->partner && number == fw_level_source(in->partner);
    const bool is_source = in->level && number == fw_level_source(in->level);
    /* The tile holds it in the product's own order. */
    if (is_source && in->level->nodes.items->order == FW_SHUFFLED)
        flat = fw_level_index(in->indexes, in->level, FW_CHANNELS_LAST);
    if (is_partner || is_source)
        return add_indexed(
            in, (fw_value){.kind = FW_VALUE_PIPE, .dtype = node->dtype, .node = is_partner}, flat);
    switch (node->op) {
    case FW_CONSTANT:
        return add_value(in, (fw_value){.kind = FW_VALUE_CONSTANT,
                                        .dtype = node->dtype,
                                        .constant.integer = node->attributes.value.integer});
    case FW_SIZE:
        return index_value(in, fw_index_constant(in->indexes, node->attributes.offset));
    case FW_SCORES:
    case FW_CARRIED:
        if (flat != in->own_place && node->op == FW_SCORES)
            fw_throw(FW_INVALID, "attention: a logit may depend on its own score alone");
        if (node->op == FW_CARRIED &&
            (flat != in->own_place ||
             (uint64_t)node->attributes.value.integer >= (uint64_t)in->carried_values))
            fw_throw(FW_INVALID,
                     "loop: a body may depend on its own unit's gates and states alone");
        return add_value(in, (fw_value){.kind = FW_VALUE_PIPE,
                                        .dtype = FW_F32,
                                        .node = (int)node->attributes.value.integer,
                                        .index = fw_index_variable(in->indexes, FW_COLUMN),
                                        .per_element = true});
    case FW_SUM_UNITS:
    case FW_MAX_UNITS:
        if (!in->carried_values || flat != in->own_place)
            fw_throw(FW_INVALID, "%s: only a loop's body may hold one, at its own place",
                     fw_ops[node->op].name);
        return apply(in, node->op == FW_SUM_UNITS ? FW_SUM : FW_AMAX, node->dtype,
                     lower_node(in, node->operands[0], flat), 0, 0);
    case FW_IOTA:
        return index_value(in, flat);
    case FW_VIEW:
        return lower_node(in, node->operands[0], fw_view_index(in->indexes, node, flat));
    case FW_COPY:
        return lower_node(in, node->operands[0], flat);
    case FW_GATHER:
        return lower_gather(in, node, flat);
    case FW_SCATTER_SUM:
    case FW_CHOLESKY:
    case FW_INVERT_LOWER:
    case FW_ELIMINATE:
        fw_throw(FW_INVALID, "%s: only a log density may hold one", fw_ops[node->op].name);
    case FW_INSERT:
        return lower_insert(in, node, flat);
    default:
        break;
    }
    if (fw_is_draw(node->op)) {
        depend_on(in, node->operands[0]);
        fw_value draw = {.kind = FW_VALUE_DRAW, .op = node->op, .dtype = node->dtype};
        draw.node = number;
        return add_indexed(in, draw, flat);
    }
    if (fw_is_scan(node->op))
        return lower_scan(in, node, flat);
    return fw_is_reduce(node->op) ? lower_reduction(in, node, flat)
                                  : lower_pointwise(in, node, flat);
}

static bool must_load(const lowerer *in, int number, int flat) {
    const fw_lowering *options = in->options;
    const fw_node *node = fw_node_at(in->graph, number);
    if ((in->level && fw_find_ordered(&in->level->nodes, number)) ||
        (in->partner && fw_find_ordered(&in->partner->nodes, number)) ||
        (in->has_scores && node->op == FW_SCORES) || (in->carried_values && node->op == FW_CARRIED))
        return false;
    if (options->step_of[number] < options->step || fw_is_always_loaded(node->op))
        return true;
    if (fw_is_scan(node->op) && !can_scan(in, node, flat))
        return true;
    if (fw_is_reduce(node->op)) {
        if (!in->anchor || fw_is_scan(in->anchor->op) ||
            fw_index_at(in->indexes, flat)->uses_column ||
            !fw_reduce_alike(in->graph, node, in->anchor))
            return true;
        if (options->prefers_memory && (in->nested_reductions >= MAX_NESTED_REDUCTIONS ||
                                        in->program->size > MAX_SIZE_FOR_REDUCTIONS ||
                                        in->program->loaded.count > MAX_LOADS_FOR_REDUCTIONS))
            return true;
    }
    return options->prefers_memory && options->step_of[number] != options->step &&
           options->prefers_memory(options->state, number, options->step);
}

static int lower_node(lowerer *in, int node, int flat) {
    if (fw_size_is(fw_node_elements(in->graph, node), 1))
        flat = fw_index_constant(in->indexes, fw_fixed(0));
    const int key[] = {node, flat};
    int value = fw_table_find(&in->lowered, key, sizeof key);
    if (value >= 0)
        return value;
    in->program->size++;
    if (must_load(in, node, flat)) {
        value = load(in, node, flat);
    } else {
        value = compute(in, node, flat);
        FW_PUSH(in->arena, in->program->computed, node);
    }
    fw_table_add(&in->lowered, key, sizeof key, value);
    return value;
}

/* The base and the readers of its old values count as loaded, so that they are stored first. */
static void lower_scatter(lowerer *in, int member, int flat) {
    const fw_node *node = fw_node_at(in->graph, member);
    note_load(in, node->operands[FW_SCATTER_BASE]);
    for (int i = FW_SCATTER_OPERANDS; i < node->operand_count; i++)
        note_load(in, node->operands[i]);
    const int position = lower_node(in, node->operands[FW_SCATTER_POSITIONS], flat);
    const int value = lower_node(in, node->operands[FW_SCATTER_VALUES], flat);
    add_value(in, (fw_value){.kind = FW_VALUE_SCATTER,
                             .dtype = node->dtype,
                             .operand_count = 2,
                             .operands = {position, value},
                             .node = member,
                             .constant.integer = node->attributes.value.integer});
    FW_PUSH(in->arena, in->program->computed, member);
}

fw_size fw_member_elements(const fw_graph *graph, int node) {
    const fw_node *member = fw_node_at(graph, node);
    return fw_node_elements(graph,
                            member->op == FW_SCATTER ? member->operands[FW_SCATTER_VALUES] : node);
}

/* Of the current element, in a group that has rows and no anchor. */
static int index_among_rows(lowerer *in) {
    fw_indexes *indexes = in->indexes;
    const int row = fw_index_variable(indexes, FW_ROW),
              column = fw_index_variable(indexes, FW_COLUMN);
    if (!in->adjacent_rows)
        return fw_index_add(indexes, column, row, indexes->columns);
    const fw_size adjacent = fw_fixed(in->adjacent_rows);
    fw_size runs;
    fw_size_divide(indexes->rows, adjacent, &runs);
    const int within = fw_index_add(indexes, fw_index_digit(indexes, row, fw_fixed(1), adjacent),
                                    column, adjacent);
    return fw_index_add(indexes, within, fw_index_digit(indexes, row, adjacent, runs),
                        fw_size_multiply(indexes->columns, adjacent));
}

static void lower_member(lowerer *in, int member) {
    const fw_node *node = fw_node_at(in->graph, member);
    if (node->op == FW_SCATTER) {
        lower_scatter(in, member, fw_index_variable(in->indexes, FW_ROW));
        return;
    }
    fw_store store = {.node = member, .index = fw_index_variable(in->indexes, FW_ROW)};
    store.per_element = !fw_size_equal(fw_shape_elements(&node->shape), in->indexes->rows);
    if (store.per_element && in->anchor)
        store.index = fw_reduced_index(in->indexes, in->graph, in->anchor, store.index);
    else if (store.per_element)
        store.index = index_among_rows(in);
    fw_node inverse;
    if (node->op == FW_WRITE) {
        store.node = node->operands[0];
        store.value = lower_node(in, node->operands[1], store.index);
        store.index = fw_view_index(in->indexes, node, store.index);
    } else if (in->anchor && fw_invert_view(in->graph, node, &inverse)) {
        /* Walk in the order of what is computed, and transpose in the store. */
        store.value = lower_node(in, node->operands[0], store.index);
        store.index = fw_view_index(in->indexes, &inverse, store.index);
    } else if (in->is_prologue) {
        /* Its kernel is laid out for this work, even if some other has since come to store it. */
        store.value = compute(in, member, store.index);
    } else {
        store.value = lower_node(in, member, store.index);
    }
    FW_PUSH(in->arena, in->program->computed, member);
    add_store(in, store);
}

bool fw_fits_anchor(const fw_graph *graph, int anchor, int node) {
    fw_size elements = fw_node_elements(graph, node);
    return fw_size_equal(elements, fw_node_elements(graph, anchor)) ||
           fw_size_equal(elements, fw_node_elements(graph, fw_node_at(graph, anchor)->operands[0]));
}

/* The skeleton adds up the terms. */
static void lower_column_sum(lowerer *in, int member) {
    const int index = index_among_rows(in);
    const int terms = lower_node(in, fw_node_at(in->graph, member)->operands[0], index);
    add_store(in, (fw_store){FW_STAYS_ON_CHIP, index, terms, true});
}

static lowerer start(fw_arena *arena, const fw_lowering *lowering, fw_indexes indexes) {
    fw_program *program = FW_NEW(arena, fw_program, 1);
    program->graph = lowering->graph;
    program->phase_count = 1;
    program->latest_step = FW_BEFORE_ALL_STEPS;
    program->indexes = indexes;
    return (lowerer){.arena = arena,
                     .options = lowering,
                     .graph = lowering->graph,
                     .program = program,
                     .indexes = &program->indexes,
                     .takes_shortcuts = lowering->takes_shortcuts,
                     .interned.arena = arena,
                     .lowered.arena = arena};
}

fw_program *fw_lower(fw_arena *arena, const fw_lowering *lowering, const fw_group *group) {
    const fw_graph *graph = lowering->graph;
    const fw_node *anchor = group->anchor == FW_NO_ANCHOR ? NULL : fw_node_at(graph, group->anchor);
    fw_indexes indexes = {
        .arena = arena,
        .ranges = lowering->ranges,
        .rows = fw_member_elements(graph, anchor ? group->anchor : group->members.items[0]),
        .columns = anchor ? fw_reduced_length(graph, anchor) : fw_fixed(1),
        .interned.arena = arena,
    };
    if (anchor && fw_is_scan(anchor->op))
        fw_size_divide(indexes.rows, indexes.columns, &indexes.rows);
    if (!anchor && !fw_size_is(group->rows, 0) &&
        fw_size_divide(indexes.rows, group->rows, &indexes.columns))
        indexes.rows = group->rows;
    lowerer in = start(arena, lowering, indexes);
    in.anchor = anchor;
    in.is_prologue = group->is_prologue;
    in.program->repeated_buffers = group->repeated_buffers;
    in.adjacent_rows = group->adjacent_rows;
    for (int i = 0; i < group->members.count; i++)
        if (fw_ints_find(&group->statistics.nodes, group->members.items[i]) >= 0)
            lower_column_sum(&in, group->members.items[i]);
        else
            lower_member(&in, group->members.items[i]);
    return in.program;
}

static void lower_result(lowerer *in, const fw_ordered *result, int destination) {
    int index = fw_level_index(in->indexes, in->level, result->order);
    if (fw_node_at(in->graph, result->node)->op == FW_SCATTER) {
        lower_scatter(in, result->node, index);
        return;
    }
    fw_store store = {destination, index, lower_node(in, result->node, index),
                      result->order != FW_POSITIONS_ONLY};
    add_store(in, store);
}

static void note_operand(lowerer *in, const fw_group *product, int place) {
    const fw_program *program = place ? NULL : product->mapping.program;
    if (place < FW_FACTORS && product->prologues[place])
        program = fw_lower(in->arena, in->options, product->prologues[place]);
    if (!program)
        note_load(in, product->operands.items[place].node);
    for (int i = 0; program && i < program->loaded.count; i++)
        note_load(in, program->loaded.items[i]);
}

fw_program *fw_lower_level(fw_arena *arena, const fw_lowering *lowering, const fw_group *group,
                           int number) {
    const fw_level *level = &group->levels[number];
    fw_lowering on_chip = *lowering;
    on_chip.two_pass = true;
    lowerer in = start(arena, &on_chip, fw_level_indexes(arena, level, lowering->ranges));
    in.level = level;
    in.takes_shortcuts = true;
    in.partner = group->partner ? group->partner->levels : NULL;
    for (const fw_group *product = group; product && number == 0; product = product->partner)
        for (int i = 0; i < product->operands.count; i++)
            note_operand(&in, product, i);
    if (group->statistics.nodes.count)
        lower_result(&in, &(fw_ordered){group->statistics.terms, FW_CHANNELS_LAST},
                     FW_STAYS_ON_CHIP);
    for (int i = 0; in.partner && i < in.partner->results.count; i++)
        lower_result(&in, &in.partner->results.items[i], in.partner->results.items[i].node);
    const fw_level *last = fw_last_level(group);
    if (level != last) {
        int pooled = fw_node_at(in.graph, fw_level_source(level + 1))->operands[0];
        lower_result(&in, fw_find_ordered(&level->nodes, pooled), FW_STAYS_ON_CHIP);
    }
    for (const fw_ordered *result = last->results.items;
         result < last->results.items + last->results.count; result++)
        if (level == (fw_find_ordered(&group->levels->nodes, result->node) ? group->levels : last))
            lower_result(&in, result, result->node);
    return in.program;
}

fw_program *fw_lower_logits(fw_arena *arena, const fw_lowering *lowering, const fw_node *attention,
                            bool by_keys) {
    const fw_attention_shape shape = fw_attention_shape_of(lowering->graph, attention);
    lowerer in = start(arena, lowering,
                       (fw_indexes){arena, lowering->ranges, by_keys ? shape.keys : shape.queries,
                                    by_keys ? shape.queries : shape.keys, shape.matrices,
                                    .interned.arena = arena});
    for (int place = 0; place < attention->operand_count; place++)
        if (!fw_is_hooked(attention, place) &&
            fw_node_at(in.graph, attention->operands[place])->shape.rank)
            note_load(&in, fw_stored_operand(arena, in.graph, lowering->ranges, attention, place));
    in.has_scores = true;
    in.own_place = fw_index_in_matrices(in.indexes, by_keys);
    for (int place = 0; place < attention->operand_count; place++) {
        if (!fw_is_hooked(attention, place))
            continue;
        const int value = lower_node(&in, attention->operands[place], in.own_place);
        FW_PUSH(arena, in.program->stores,
                ((fw_store){FW_STAYS_ON_CHIP, in.own_place, value, true}));
        /* The logits alone must have the bits that they had in the forward pass. */
        in.takes_shortcuts = true;
    }
    return in.program;
}

fw_program *fw_lower_body(fw_arena *arena, const fw_lowering *lowering, const fw_node *loop,
                          int weights) {
    const int *feed = fw_feed_operands(loop);
    const fw_loop_shape shape = fw_loop_shape_of(lowering->graph, loop);
    lowerer in = start(arena, lowering,
                       (fw_indexes){arena, lowering->ranges, shape.samples, fw_fixed(shape.width),
                                    shape.steps, .interned.arena = arena});
    in.carried_values = shape.gates * (feed ? 2 : 1) + shape.states;
    in.own_place = fw_index_in_matrices(in.indexes, false);
    note_load(&in, weights);
    note_load(&in, fw_under_reshapes(in.graph, loop->operands[FW_LOOP_STARTS]));
    if (feed) {
        note_load(&in, feed[FW_LOOP_FEED]);
        note_load(&in, fw_kernel_operand(in.graph, feed[FW_FEED_WEIGHTS]).node);
    }
    for (int place = FW_LOOP_BODY; place < fw_end_of_body(loop); place++) {
        const int value = lower_node(&in, loop->operands[place], in.own_place);
        FW_PUSH(arena, in.program->stores,
                ((fw_store){FW_STAYS_ON_CHIP, in.own_place, value, true}));
    }
    return in.program;
}

int64_t fw_hook_reach(const fw_program *hook) {
    int64_t reach = 0;
    for (int i = 0; i < hook->values.count; i++) {
        const fw_value *value = fw_value_at(hook, i);
        if (value->kind == FW_VALUE_LOAD || value->kind == FW_VALUE_INDEX ||
            value->kind == FW_VALUE_INSIDE)
            reach = fw_max(reach, fw_index_reach(&hook->indexes, value->index));
    }
    return reach;
}

/* It also finds the fold. */
static bool keeps_to_runs(fw_program *program, fw_span *span) {
    fw_indexes *indexes = &program->indexes;
    const int row = fw_index_variable(indexes, FW_ROW);
    const int64_t run = span->columns;
    span->fold = run;
    for (int i = 0; i < program->values.count; i++) {
        if (fw_value_at(program, i)->kind != FW_VALUE_PIPE)
            continue;
        const int index = fw_index_add(indexes, fw_value_at(program, i)->index, row,
                                       fw_fixed(-indexes->columns.fixed));
        for (int64_t column = 0;
             index != fw_index_variable(indexes, FW_COLUMN) && column < indexes->columns.fixed;
             column++) {
            fw_evaluated read;
            if (!fw_index_at_column(indexes, index, column, &read) || read.value < 0 ||
                read.value / run != column / run)
                return false;
            span->fold = fw_gcd(span->fold, read.is_arbitrary ? 0 : llabs(read.value - column));
        }
    }
    return true;
}

fw_span fw_find_span(fw_program *program, int64_t most) {
    for (fw_span span = {.columns = 1}; span.columns <= most; span.columns++)
        if (program->indexes.columns.fixed % span.columns == 0 && keeps_to_runs(program, &span))
            return span;
    return (fw_span){0};
}
