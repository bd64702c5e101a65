#include "mcmc/routine.h"

#include <stddef.h>
#include <string.h>

#include "base/integer.h"
#include "lower/layout.h"

enum {
    /* These bound the time to compile a routine. Past the first, less is unrolled. */
    MOST_ENTRIES = 8000,
    MOST_ROLLED_ENTRIES = 40000,
    MOST_DEPTH = 2000,
    WHOLE_ARRAY = -1,
    THE_RESULT = 1
};

typedef struct lowerer {
    fw_arena *arena;
    const fw_graph *graph;
    fw_routine *routine;
    fw_indexes *indexes;
    fw_table interned, lowered;
    int64_t unrolled, most_entries;
    int depth;
    fw_dtype dtype;
    int output;
} lowerer;

static void inherit(fw_entry *entry, const fw_entry *operand) {
    entry->uses_row |= operand->uses_row;
    entry->uses_column |= operand->uses_column;
    entry->varies |= operand->varies;
    entry->row_stage = (int)fw_max(entry->row_stage, operand->row_stage);
    entry->column_stage = (int)fw_max(entry->column_stage, operand->column_stage);
}

static int add(lowerer *in, fw_entry entry, const int *operands, int count) {
    size_t head = offsetof(fw_entry, operands), epilogue = (size_t)count * sizeof *operands;
    char *key = fw_allocate(in->arena, head + epilogue);
    memcpy(key, &entry, head);
    entry.operands = count ? memcpy(key + head, operands, epilogue) : NULL;
    entry.operand_count = count;
    int equal = fw_table_find(&in->interned, key, head + epilogue);
    if (equal >= 0)
        return equal;
    if (in->routine->entries.count >= in->most_entries)
        fw_throw(FW_INVALID, "it takes more than %d scalar operations", MOST_ROLLED_ENTRIES);
    for (int i = 0; i < count; i++)
        inherit(&entry, fw_entry_at(in->routine, operands[i]));
    entry.varies |= entry.kind >= FW_ENTRY_FOLD && entry.kind != FW_ENTRY_DATA;
    if (entry.rows) {
        entry.uses_row = entry.uses_column = false;
        entry.row_stage++;
        entry.column_stage = 0;
    } else if (entry.columns) {
        entry.uses_row = true;
        entry.uses_column = false;
        entry.column_stage++;
    }
    fw_table_add(&in->interned, key, head + epilogue, in->routine->entries.count);
    FW_PUSH(in->arena, in->routine->entries, entry);
    return in->routine->entries.count - 1;
}

static bool is_constant(const lowerer *in, int number, int value) {
    const fw_entry *entry = fw_entry_at(in->routine, number);
    return entry->kind == FW_ENTRY_CONSTANT &&
           (fw_dtypes[entry->dtype].floating ? entry->constant.real == value
                                             : entry->constant.integer == value);
}

/* The gradient of a slice is mostly zeros, which a C compiler may not drop from a sum. */
static int apply(lowerer *in, fw_op op, fw_dtype dtype, const int *operands) {
    if (op == FW_CAST && fw_entry_at(in->routine, operands[0])->dtype == dtype)
        return operands[0];
    for (int side = 0; side < 2 && (op == FW_ADD || op == FW_MUL); side++)
        if (is_constant(in, operands[side], op == FW_MUL))
            return operands[!side];
    return add(in, (fw_entry){.kind = FW_ENTRY_APPLY, .op = op, .dtype = dtype}, operands,
               fw_ops[op].arity);
}

static int constant_index(const lowerer *in, int64_t value) {
    return fw_index_constant(in->indexes, fw_fixed(value));
}

static int variable(const lowerer *in, int which, int64_t extent) {
    *(which == FW_ROW ? &in->indexes->rows : &in->indexes->columns) = fw_fixed(extent);
    return fw_index_variable(in->indexes, which);
}

static int index_entry(lowerer *in, int index) {
    const fw_index *sum = fw_index_at(in->indexes, index);
    return add(in,
               (fw_entry){.kind = FW_ENTRY_INDEX,
                          .dtype = FW_I64,
                          .number = index,
                          .uses_row = sum->uses_row,
                          .uses_column = sum->uses_column},
               NULL, 0);
}

static int element(lowerer *in, int array, int position) {
    fw_entry entry = {.kind = FW_ENTRY_ELEMENT, .dtype = fw_entry_at(in->routine, array)->dtype};
    return add(in, entry, (int[]){array, position}, 2);
}

static int lower(lowerer *in, int number, int index);

/* Some axes of an array, as views of it: the longest, the shortest that can be unrolled together,
 * and the rest. */
typedef struct nest {
    fw_node outer, inner, unrolled;
} nest;

static int64_t length_of(const fw_node *node) {
    return fw_shape_elements(&node->shape).fixed;
}

static nest nest_axes(const lowerer *in, const fw_shape *shape, int64_t axes) {
    nest found = {0};
    fw_size strides[FW_MAX_RANK];
    fw_shape_strides(shape, strides);
    while (axes) {
        int shortest = __builtin_ctzll((uint64_t)axes);
        for (int axis = shortest; axis < shape->rank; axis++)
            if (axes >> axis & 1 && shape->extents[axis].fixed <= shape->extents[shortest].fixed)
                shortest = axis;
        axes &= ~((int64_t)1 << shortest);
        bool fits = length_of(&found.unrolled) * shape->extents[shortest].fixed <= in->unrolled;
        fw_node *view = fits ? &found.unrolled : axes ? &found.inner : &found.outer;
        view->attributes.strides[view->shape.rank] = strides[shortest];
        view->shape.extents[view->shape.rank++] = shape->extents[shortest];
    }
    return found;
}

static int step_along(const lowerer *in, int index, const fw_node *view, int flat) {
    if (length_of(view) == 1)
        return index;
    return fw_index_add(in->indexes, index, fw_view_index(in->indexes, view, flat), fw_fixed(1));
}

/* With the outer axis along the rows, and the inner ones along the columns. */
static int step_by_both(const lowerer *in, int index, const nest *axes) {
    index = step_along(in, index, &axes->outer, variable(in, FW_ROW, length_of(&axes->outer)));
    return step_along(in, index, &axes->inner, variable(in, FW_COLUMN, length_of(&axes->inner)));
}

/* With the outer axis and the inner ones along one variable. */
static int step_by_one(const lowerer *in, int index, const nest *axes, int which) {
    fw_size outer = fw_fixed(length_of(&axes->outer)), inner = fw_fixed(length_of(&axes->inner));
    int flat = variable(in, which, outer.fixed * inner.fixed);
    index = step_along(in, index, &axes->outer, fw_index_digit(in->indexes, flat, inner, outer));
    return step_along(in, index, &axes->inner,
                      fw_index_digit(in->indexes, flat, fw_fixed(1), inner));
}

static fw_op combiner_of(const fw_node *reduction) {
    bool is_truth = reduction->dtype == FW_BOOL;
    if (reduction->op == FW_SUM || reduction->op == FW_AMAX)
        return is_truth ? FW_OR : reduction->op == FW_SUM ? FW_ADD : FW_MAXIMUM;
    return is_truth ? FW_AND : reduction->op == FW_PROD ? FW_MUL : FW_MINIMUM;
}

/* A reduction's term, or the two factors of a sum's. Returns how many. */
static int lower_term(lowerer *in, const fw_node *reduction, int index, int factors[2]) {
    const fw_node *term = fw_node_at(in->graph, reduction->operands[0]);
    if (reduction->op != FW_SUM || term->op != FW_MUL || !fw_dtypes[term->dtype].floating) {
        factors[0] = lower(in, reduction->operands[0], index);
        return 1;
    }
    for (int i = 0; i < 2; i++)
        factors[i] = lower(in, term->operands[i], index);
    return 2;
}

/* Combines the terms along the unrolled axes, in a few chains that a processor can overlap. */
static int combine_unrolled(lowerer *in, const fw_node *reduction, const nest *axes, int index) {
    enum { RUN = 8 };
    fw_op op = combiner_of(reduction);
    int64_t length = length_of(&axes->unrolled);
    int total = -1, run = -1;
    for (int64_t i = 0; i < length; i++) {
        int at = step_along(in, index, &axes->unrolled, constant_index(in, i)), terms[3] = {0};
        if (lower_term(in, reduction, at, terms) == 2) {
            terms[2] = run;
            run = apply(in, run < 0 ? FW_MUL : FW_FMA, reduction->dtype, terms);
        } else {
            run = run < 0 ? terms[0] : apply(in, op, reduction->dtype, (int[3]){run, terms[0]});
        }
        if (i % RUN == RUN - 1 || i == length - 1) {
            total = total < 0 ? run : apply(in, op, reduction->dtype, (int[3]){total, run});
            run = -1;
        }
    }
    return total;
}

static nest nest_reduced(const lowerer *in, const fw_node *reduction) {
    const fw_shape *whole = &fw_node_at(in->graph, reduction->operands[0])->shape;
    return nest_axes(in, whole, reduction->attributes.axes);
}

static int lower_reduction(lowerer *in, const fw_node *node, int flat) {
    nest axes = nest_reduced(in, node);
    int64_t outer = length_of(&axes.outer), inner = length_of(&axes.inner);
    int index = fw_first_reduced_index(in->indexes, in->graph, node, flat);
    if (outer == 1)
        return combine_unrolled(in, node, &axes, index);
    bool in_row = fw_index_at(in->indexes, flat)->uses_row;
    index = in_row ? step_by_one(in, index, &axes, FW_COLUMN) : step_by_both(in, index, &axes);
    int terms[2] = {0}, count = 1;
    if (length_of(&axes.unrolled) == 1)
        count = lower_term(in, node, index, terms);
    else
        terms[0] = combine_unrolled(in, node, &axes, index);
    fw_entry fold = {.kind = FW_ENTRY_FOLD, .op = combiner_of(node), .dtype = node->dtype};
    if (in_row || inner > 1) {
        fold.columns = in_row ? outer * inner : inner;
        terms[0] = add(in, fold, terms, count);
        count = 1;
    }
    fold.rows = outer;
    fold.columns = 0;
    return in_row ? terms[0] : add(in, fold, terms, count);
}

static int lower_insert(lowerer *in, const fw_node *node, int flat) {
    fw_insertion found = fw_find_in_piece(in->indexes, in->graph, node, flat);
    if (found.misses)
        return lower(in, node->operands[0], flat);
    int value = lower(in, node->operands[1], found.index);
    for (int i = 0; i < found.doubt_count; i++) {
        int position = index_entry(in, found.doubts[i].coordinate);
        fw_entry test = {
            .kind = FW_ENTRY_INSIDE, .dtype = FW_BOOL, .length = found.doubts[i].extent.fixed};
        int inside = add(in, test, &position, 1), base = lower(in, node->operands[0], flat);
        value = apply(in, FW_WHERE, node->dtype, (int[]){inside, value, base});
    }
    return value;
}

static int compute(lowerer *in, int number, int index) {
    const fw_node *node = fw_node_at(in->graph, number);
    fw_entry entry = {.dtype = node->dtype};
    int operands[3] = {0};
    switch (node->op) {
    case FW_CONSTANT:
        entry.kind = FW_ENTRY_CONSTANT;
        entry.constant.integer = node->attributes.value.integer;
        return add(in, entry, NULL, 0);
    case FW_INPUT:
        entry.number = fw_ints_find(&in->graph->inputs, number) - 1;
        entry.kind = entry.number < 0 ? FW_ENTRY_POINT : FW_ENTRY_DATA;
        entry.length = length_of(node);
        operands[0] = add(in, entry, NULL, 0);
        return index == WHOLE_ARRAY ? operands[0]
                                    : element(in, operands[0], index_entry(in, index));
    case FW_IOTA:
        operands[0] = index_entry(in, index);
        entry.kind = FW_ENTRY_APPLY;
        entry.op = FW_CAST;
        return add(in, entry, operands, 1);
    case FW_COPY:
        return lower(in, node->operands[0], index);
    case FW_VIEW:
        return lower(in, node->operands[0], fw_view_index(in->indexes, node, index));
    case FW_INSERT:
        return lower_insert(in, node, index);
    case FW_GATHER:
        operands[0] = lower(in, node->operands[0], WHOLE_ARRAY);
        return element(in, operands[0], lower(in, node->operands[1], index));
    default:
        break;
    }
    if (fw_is_reduce(node->op))
        return lower_reduction(in, node, index);
    if (!fw_is_pointwise(node->op))
        fw_throw(FW_INVALID, "%s has no form inside a chain", fw_ops[node->op].name);
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = lower(in, node->operands[i], index);
    return apply(in, node->op, node->dtype, operands);
}

static int lower_scatter(lowerer *in, const fw_node *node) {
    const fw_shape *shape = &fw_node_at(in->graph, node->operands[0])->shape;
    nest axes = nest_axes(in, shape, ((int64_t)1 << shape->rank) - 1);
    int first = step_by_both(in, constant_index(in, 0), &axes);
    fw_ints pairs = {0};
    for (int64_t i = 0; i < length_of(&axes.unrolled); i++) {
        int index = step_along(in, first, &axes.unrolled, constant_index(in, i));
        for (int side = 1; side >= 0; side--) {
            int entry = lower(in, node->operands[side], index);
            FW_PUSH(in->arena, pairs, entry);
        }
    }
    fw_entry scatter = {.kind = FW_ENTRY_SCATTER,
                        .dtype = node->dtype,
                        .length = length_of(node),
                        .rows = length_of(&axes.outer),
                        .columns = length_of(&axes.inner) > 1 ? length_of(&axes.inner) : 0};
    return add(in, scatter, pairs.items, pairs.count);
}

/* Whether a long sum has too many results to unroll, and yet more terms, as a wide regression's
 * gradient has. The terms are then the outer loop. */
static bool accumulates(const lowerer *in, const fw_node *node) {
    return node->op == FW_SUM && length_of(node) > in->unrolled &&
           fw_reduced_length(in->graph, node).fixed >= length_of(node);
}

static int lower_accumulation(lowerer *in, const fw_node *node) {
    nest axes = nest_reduced(in, node);
    int column = variable(in, FW_COLUMN, length_of(node));
    int index = fw_first_reduced_index(in->indexes, in->graph, node, column);
    int term = combine_unrolled(in, node, &axes, step_by_one(in, index, &axes, FW_ROW));
    fw_entry scatter = {.kind = FW_ENTRY_SCATTER,
                        .dtype = node->dtype,
                        .length = length_of(node),
                        .rows = length_of(&axes.outer) * length_of(&axes.inner),
                        .columns = length_of(node)};
    return add(in, scatter, (int[]){index_entry(in, column), term}, 2);
}

/* An array of what `value_at` gives. */
static int tabulate(lowerer *in, int number, fw_entry array, int value_at(lowerer *, int, int)) {
    array.length = length_of(fw_node_at(in->graph, number));
    array.kind = array.length <= in->unrolled ? FW_ENTRY_TABLE : FW_ENTRY_FILL;
    array.rows = array.kind == FW_ENTRY_FILL ? array.length : 0;
    int values[FW_MOST_UNROLLED] = {0}, count = array.rows ? 1 : (int)array.length;
    for (int i = 0; i < count; i++) {
        int index = array.rows ? variable(in, FW_ROW, array.rows) : constant_index(in, i);
        values[i] = apply(in, FW_CAST, array.dtype, (int[3]){value_at(in, number, index)});
    }
    return add(in, array, values, count);
}

static int lower_array(lowerer *in, int number) {
    const fw_node *node = fw_node_at(in->graph, number);
    if (fw_is_reshape(in->graph, node))
        return lower(in, node->operands[0], WHOLE_ARRAY);
    /* A short point is copied, since a position that varies would take it out of its registers. */
    if (node->op == FW_INPUT &&
        (number != in->graph->inputs.items[0] || length_of(node) > in->unrolled))
        return compute(in, number, WHOLE_ARRAY);
    if (node->op == FW_SCATTER_SUM)
        return lower_scatter(in, node);
    if (accumulates(in, node))
        return lower_accumulation(in, node);
    return tabulate(in, number, (fw_entry){.dtype = node->dtype}, compute);
}

static int64_t places_reached(const fw_index *index) {
    int64_t places = 1;
    for (int i = 0; i < index->term_count; i++)
        places *= index->terms[i].extent.fixed;
    return places;
}

static bool is_read_from_array(const lowerer *in, const fw_node *node, const fw_index *index) {
    if (node->op == FW_SCATTER_SUM)
        return true;
    if (!index->term_count || node->op == FW_VIEW || node->op == FW_IOTA || node->op == FW_COPY)
        return false;
    if (length_of(node) <= in->unrolled || (index->uses_column && !index->uses_row))
        return true;
    if (!fw_is_reduce(node->op) || fw_reduced_length(in->graph, node).fixed <= in->unrolled)
        return false;
    /* Loops nest two deep, and a long reduction is too dear to repeat for several rows. */
    return index->uses_column || accumulates(in, node) ||
           places_reached(index) < in->indexes->rows.fixed;
}

static int lower(lowerer *in, int number, int index) {
    const fw_node *node = fw_node_at(in->graph, number);
    if (index != WHOLE_ARRAY && length_of(node) == 1)
        index = constant_index(in, 0);
    const int key[] = {number, index};
    int entry = fw_table_find(&in->lowered, key, sizeof key);
    if (entry >= 0)
        return entry;
    if (++in->depth > MOST_DEPTH)
        fw_throw(FW_INVALID, "it has a run of more than %d dependent operations", MOST_DEPTH);
    fw_size rows = in->indexes->rows;
    if (index == WHOLE_ARRAY) {
        entry = lower_array(in, number);
    } else if (is_read_from_array(in, node, fw_index_at(in->indexes, index))) {
        int array = lower(in, number, WHOLE_ARRAY);
        entry = element(in, array, index_entry(in, index));
    } else {
        entry = compute(in, number, index);
    }
    in->indexes->rows = rows;
    in->depth--;
    fw_table_add(&in->lowered, key, sizeof key, entry);
    return entry;
}

static void lower_result(void *state) {
    lowerer *in = state;
    fw_entry array = {.dtype = in->dtype, .number = THE_RESULT};
    in->routine->result = tabulate(in, in->graph->outputs.items[in->output], array, lower);
}

fw_routine *fw_lower_routine(fw_arena *arena, const fw_graph *graph, int output, fw_dtype dtype) {
    enum { FEWER = 4 };
    for (int64_t unrolled = FW_MOST_UNROLLED;; unrolled /= FEWER) {
        fw_routine *routine = FW_NEW(arena, fw_routine, 1);
        routine->indexes = (fw_indexes){.arena = arena, .interned.arena = arena};
        bool is_last = unrolled < FEWER;
        lowerer in = {.arena = arena,
                      .graph = graph,
                      .routine = routine,
                      .indexes = &routine->indexes,
                      .interned.arena = arena,
                      .lowered.arena = arena,
                      .unrolled = unrolled,
                      .most_entries = is_last ? MOST_ROLLED_ENTRIES : MOST_ENTRIES,
                      .dtype = dtype,
                      .output = output};
        fw_status status = fw_try(lower_result, &in);
        if (status == FW_OK)
            return routine;
        if (is_last || status != FW_INVALID)
            fw_must(status);
    }
}
