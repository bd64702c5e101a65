#include "mcmc/routine.h"

#include "base/integer.h"
#include "graph/build.h"
#include "lower/layout.h"
#include "mcmc/patches.h"
#include "mcmc/recurrences.h"

enum {
    /* These bound the time to compile a routine. Past the first, less is unrolled. */
    MOST_ENTRIES = 8000,
    MOST_ROLLED_ENTRIES = 40000,
    /* Before recurrences are found. */
    MOST_LOWERED_ENTRIES = 400000,
    /* These two bound recursion: in lowering, and in writing the source. */
    MOST_DEPTH = 2000,
    MOST_ENTRY_DEPTH = 8000,
    /* With more patches than this, choosing among them at each row costs more than an array. */
    FEW_PATCHES = 8,
    /* The elements of the largest matrix that is stored only to spare its sums being repeated. */
    MOST_STORED_SUMS = 4096,
    WHOLE_ARRAY = -1
};

typedef struct lowerer {
    fw_arena *arena;
    const fw_graph *graph;
    const fw_patch *patches;
    fw_routine *routine;
    fw_indexes *indexes;
    fw_table lowered;
    int64_t unrolled, most_entries;
    int depth;
    fw_dtype dtype;
    int outputs;
    bool has_team;
} lowerer;

static _Noreturn void refuse_size(void) {
    fw_throw(FW_INVALID, "it takes more than %d scalar operations outside loops, or %d in all",
             MOST_ROLLED_ENTRIES, MOST_LOWERED_ENTRIES);
}

static _Noreturn void refuse_depth(void) {
    fw_throw(FW_INVALID, "it has a run of more than %d dependent operations", MOST_DEPTH);
}

static int add(lowerer *in, fw_entry entry, const int *operands, int count) {
    if (in->routine->entries.count >= MOST_LOWERED_ENTRIES)
        refuse_size();
    return fw_add_entry(in->routine, entry, operands, count);
}

static bool is_constant(const lowerer *in, int number, int value) {
    const fw_entry *entry = fw_entry_at(in->routine, number);
    return entry->kind == FW_ENTRY_CONSTANT &&
           (fw_dtypes[entry->dtype].floating ? entry->constant.real == value
                                             : entry->constant.integer == value);
}

/* The gradient of a slice is mostly zeros, which a C compiler may not drop from a sum. */
static int apply(lowerer *in, fw_op op, fw_dtype dtype, const int *operands) {
    if (op == FW_CAST)
        return fw_add_cast_entry(in->routine, operands[0], dtype);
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
        int position = fw_add_index_entry(in->routine, found.doubts[i].coordinate);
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
                                    : fw_add_element_entry(in->routine, operands[0],
                                                           fw_add_index_entry(in->routine, index));
    case FW_IOTA:
        operands[0] = fw_add_index_entry(in->routine, index);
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
        return fw_add_element_entry(in->routine, operands[0], lower(in, node->operands[1], index));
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
    return add(in, scatter, (int[]){fw_add_index_entry(in->routine, column), term}, 2);
}

static bool is_patchwork(const lowerer *in, int number) {
    const int64_t count = in->patches[number].count;
    return count > FEW_PATCHES && length_of(fw_node_at(in->graph, number)) <= count * in->unrolled;
}

/* An array of what `value_at` gives. */
static int tabulate(lowerer *in, int number, fw_entry array, int value_at(lowerer *, int, int)) {
    array.length = length_of(fw_node_at(in->graph, number));
    const bool is_table = array.length <= in->unrolled || is_patchwork(in, number);
    array.kind = is_table ? FW_ENTRY_TABLE : FW_ENTRY_FILL;
    array.rows = is_table ? 0 : array.length;
    const int count = is_table ? (int)array.length : 1;
    int *values = FW_NEW(in->arena, int, count);
    for (int i = 0; i < count; i++) {
        int index = array.rows ? variable(in, FW_ROW, array.rows) : constant_index(in, i);
        values[i] = fw_add_cast_entry(in->routine, value_at(in, number, index), array.dtype);
    }
    return add(in, array, values, count);
}

static bool works_in_place(const fw_node *node) {
    return fw_is_scan(node->op) || fw_is_matrix_op(node->op);
}

static int lower_in_place(lowerer *in, const fw_node *node) {
    const int axis = fw_is_scan(node->op) ? __builtin_ctzll((uint64_t)node->attributes.axes) : 1;
    fw_size strides[FW_MAX_RANK];
    fw_shape_strides(&node->shape, strides);
    const fw_entry array = {.op = node->op,
                            .dtype = node->dtype,
                            .height = node->shape.extents[axis].fixed,
                            .width = strides[axis].fixed};
    return tabulate(in, node->operands[0], array, lower);
}

static int lower_array(lowerer *in, int number) {
    const fw_node *node = fw_node_at(in->graph, number);
    if (works_in_place(node))
        return lower_in_place(in, node);
    if (fw_is_reshape(in->graph, node))
        return lower(in, node->operands[0], WHOLE_ARRAY);
    /* A short point is copied, since a position that varies would take it out of its registers. */
    if (node->op == FW_INPUT &&
        (number != in->graph->inputs.items[0] || length_of(node) > in->unrolled))
        return compute(in, number, WHOLE_ARRAY);
    if (node->op == FW_SCATTER_SUM)
        return lower_scatter(in, node);
    /* A team shares the results, or each one's terms, and so need not add to an array. */
    if (accumulates(in, node) && !(in->has_team && length_of(node) > FW_MOST_UNROLLED))
        return lower_accumulation(in, node);
    return tabulate(in, number, (fw_entry){.dtype = node->dtype}, compute);
}

static int64_t places_reached(const fw_index *index) {
    int64_t places = 1;
    for (int i = 0; i < index->term_count; i++)
        places *= index->terms[i].extent.fixed;
    return places;
}

static bool is_read_from_array(const lowerer *in, int number, const fw_index *index) {
    const fw_node *node = fw_node_at(in->graph, number);
    if (node->op == FW_SCATTER_SUM || works_in_place(node))
        return true;
    if (!index->term_count || node->op == FW_VIEW || node->op == FW_IOTA || node->op == FW_COPY)
        return false;
    if (length_of(node) <= in->unrolled || (index->uses_column && !index->uses_row) ||
        is_patchwork(in, number))
        return true;
    if (!fw_is_reduce(node->op))
        return false;
    const bool is_repeated = places_reached(index) < in->indexes->rows.fixed;
    if (fw_reduced_length(in->graph, node).fixed <= in->unrolled)
        return is_repeated && length_of(node) <= MOST_STORED_SUMS;
    /* Loops nest two deep, and a long reduction is too dear to repeat for several rows. */
    return index->uses_column || accumulates(in, node) || is_repeated;
}

static int lower(lowerer *in, int number, int index) {
    if (index != WHOLE_ARRAY && length_of(fw_node_at(in->graph, number)) == 1)
        index = constant_index(in, 0);
    if (index != WHOLE_ARRAY && !fw_index_at(in->indexes, index)->term_count)
        number = fw_under_missing_patches(in->graph, in->patches, number,
                                          fw_index_at(in->indexes, index)->offset.fixed);
    const int key[] = {number, index};
    int entry = fw_table_find(&in->lowered, key, sizeof key);
    if (entry >= 0)
        return entry;
    if (++in->depth > MOST_DEPTH)
        refuse_depth();
    fw_size rows = in->indexes->rows;
    if (index == WHOLE_ARRAY) {
        entry = lower_array(in, number);
    } else if (is_read_from_array(in, number, fw_index_at(in->indexes, index))) {
        int array = lower(in, number, WHOLE_ARRAY);
        entry = fw_add_element_entry(in->routine, array, fw_add_index_entry(in->routine, index));
    } else {
        entry = compute(in, number, index);
    }
    in->indexes->rows = rows;
    in->depth--;
    fw_table_add(&in->lowered, key, sizeof key, entry);
    return entry;
}

/* Short nodes are lowered in the graph's order. That keeps recursion shallow, and leaves each turn
 * of a Python loop as a run of entries. */
static void lower_short_nodes(lowerer *in) {
    fw_graph wanted = *in->graph;
    wanted.outputs = (fw_ints){0};
    for (int output = 0; output < FW_DENSITY_OUTPUTS; output++)
        if (in->outputs >> output & 1)
            FW_PUSH(in->arena, wanted.outputs, in->graph->outputs.items[output]);
    const int *uses = fw_count_uses(in->arena, &wanted);
    for (int number = 0; number < in->graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(in->graph, number);
        int made = in->routine->entries.count;
        for (int64_t i = 0; uses[number] && length_of(node) <= in->unrolled && i < length_of(node);
             i++)
            lower(in, number, constant_index(in, i));
        for (; made < in->routine->entries.count; made++)
            in->routine->entries.items[made].node = number;
    }
}

static void check_size(const lowerer *in) {
    const bool *is_needed = fw_find_needed_entries(in->routine);
    int64_t count = 0, position;
    for (int number = 0; number < in->routine->entries.count; number++) {
        if (!is_needed[number])
            continue;
        if (fw_entry_at(in->routine, number)->depth > MOST_ENTRY_DEPTH)
            refuse_depth();
        /* A long table takes such elements in a loop. */
        count += !fw_is_constant_index(in->routine, number, &position) &&
                 !(fw_is_constant_element(in->routine, number, &position) &&
                   fw_entry_at(in->routine, number)->varies);
    }
    if (count > in->most_entries)
        refuse_size();
}

static void lower_results(void *state) {
    lowerer *in = state;
    lower_short_nodes(in);
    for (int output = 0; output < FW_DENSITY_OUTPUTS; output++) {
        /* The number keeps it apart from an equal array that something reads. */
        const fw_entry array = {.dtype = output == FW_LOG_DENSITY ? FW_F64 : in->dtype,
                                .number = 1 + output};
        in->routine->results[output] =
            in->outputs >> output & 1 ? tabulate(in, in->graph->outputs.items[output], array, lower)
                                      : -1;
    }
    in->routine = fw_roll_recurrences(in->routine);
    check_size(in);
}

/* Products of such matrices are slow to compile when unrolled, and work from memory anyway. */
static bool has_large_factor(const fw_graph *graph) {
    for (int number = 0; number < graph->nodes.count; number++)
        if (fw_is_matrix_op(fw_node_at(graph, number)->op) &&
            length_of(fw_node_at(graph, number)) > FW_MOST_UNROLLED)
            return true;
    return false;
}

fw_routine *fw_lower_routine(fw_arena *arena, const fw_graph *graph, int outputs, fw_dtype dtype,
                             bool has_team) {
    enum { FEWER = 4 };
    const fw_patch *patches = fw_find_patches(arena, graph);
    for (int64_t unrolled = FW_MOST_UNROLLED / (has_large_factor(graph) ? FEWER : 1);;
         unrolled /= FEWER) {
        fw_routine *routine = FW_NEW(arena, fw_routine, 1);
        routine->indexes = (fw_indexes){.arena = arena, .interned.arena = arena};
        routine->interned.arena = arena;
        bool is_last = unrolled < FEWER;
        lowerer in = {.arena = arena,
                      .graph = graph,
                      .patches = patches,
                      .routine = routine,
                      .indexes = &routine->indexes,
                      .lowered.arena = arena,
                      .unrolled = unrolled,
                      .most_entries = is_last ? MOST_ROLLED_ENTRIES : MOST_ENTRIES,
                      .dtype = dtype,
                      .outputs = outputs,
                      .has_team = has_team};
        fw_status status = fw_try(lower_results, &in);
        if (status == FW_OK)
            return in.routine;
        if (is_last || status != FW_INVALID)
            fw_must(status);
    }
}
