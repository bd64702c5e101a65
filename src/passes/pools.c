#include "passes/pools.h"

#include <math.h>

#include "base/integer.h"
#include "graph/build.h"
#include "lower/layout.h"

enum {
    /* A pool is written out tap by tap if that comes to no more nodes than this. */
    MAX_UNROLLED_SIZE = 230,
    MOST_UNROLLED_PLACES = 9,
    /* How many of a reduction's elements a pool takes: enough for a tile, and few for one sum. */
    FEWEST_IN_A_WINDOW = 8,
    MOST_IN_A_WINDOW = 256,
    /* Neighbouring lanes take neighbours along the last axis, so this many are left of it. */
    FEWEST_LANES = 32
};

typedef struct pool_kind {
    fw_op pool, reduction;
    fw_op combine; /* FW_OP_COUNT if no pointwise op does */
    double identity;
} pool_kind;

static const pool_kind kinds[] = {{FW_MAX_POOL, FW_AMAX, FW_MAXIMUM, -INFINITY},
                                  {FW_MIN_POOL, FW_AMIN, FW_MINIMUM, INFINITY},
                                  {FW_SUM_POOL, FW_SUM, FW_ADD, 0},
                                  {FW_LOGSUMEXP_POOL, FW_LOGSUMEXP, FW_OP_COUNT, -INFINITY}};

static const pool_kind *kind_of(fw_op op) {
    for (int i = 0; i < FW_COUNT(kinds); i++)
        if (kinds[i].pool == op || kinds[i].reduction == op)
            return &kinds[i];
    return NULL;
}

/* Which axes of `own`, another shape of its operand, a reduction reduces; -1 if it cuts one. */
static int64_t reduced_axes(const fw_graph *graph, const fw_node *reduction, const fw_shape *own,
                            fw_sizes sizes) {
    const fw_shape *given = &fw_node_at(graph, reduction->operands[0])->shape;
    fw_size own_strides[FW_MAX_RANK], given_strides[FW_MAX_RANK], length = fw_fixed(1);
    fw_shape_strides(own, own_strides);
    fw_shape_strides(given, given_strides);
    int64_t axes = 0;
    for (int axis = 0; axis < own->rank; axis++) {
        int64_t low = fw_size_at(own_strides[axis], sizes);
        int64_t high = low * fw_size_at(own->extents[axis], sizes);
        bool overlaps[2] = {false, false}; /* a kept axis, a reduced one */
        for (int i = 0; i < given->rank; i++) {
            int64_t stride = fw_size_at(given_strides[i], sizes);
            overlaps[reduction->attributes.axes >> i & 1] |=
                fw_max(low, stride) < fw_min(high, stride * fw_size_at(given->extents[i], sizes));
        }
        if (overlaps[0] && overlaps[1])
            return -1;
        axes |= (int64_t)overlaps[1] << axis;
        length = overlaps[1] ? fw_size_multiply(length, own->extents[axis]) : length;
    }
    return fw_size_equal(length, fw_reduced_length(graph, reduction)) ? axes : -1;
}

/* Near `wanted`, a multiple of 4 if it can be, and with little overhang. */
static int64_t window_size(int64_t extent, int64_t wanted) {
    if (extent <= 2 * wanted)
        return extent;
    int64_t best = wanted, least = INT64_MAX;
    for (int64_t size = wanted / 8 * 4 + 4; size <= wanted + wanted / 2; size += 4) {
        int64_t padded = fw_ceil_divide(extent, size) * size;
        if (padded < least) {
            least = padded;
            best = size;
        }
    }
    return best;
}

/* `pool` has its shape and windows, over the reduction's operand in the shape `own`. */
static int pool_then_reduce(fw_graph *graph, const fw_node *reduction, const fw_shape *own,
                            int64_t axes, fw_node pool) {
    int reshaped = fw_add_reshape(graph, reduction->operands[0], own);
    pool.op = kind_of(reduction->op)->pool;
    pool.dtype = reduction->dtype;
    pool.origin = reduction->origin;
    pool.operand_count = 1;
    pool.operands = &reshaped;
    int rest = fw_graph_add(graph, pool);
    if (!fw_size_equal(fw_shape_elements(&pool.shape), fw_shape_elements(&reduction->shape)))
        rest = fw_add_reduction(graph, reduction->op, rest, axes, reduction->origin);
    return fw_add_reshape(graph, rest, &reduction->shape);
}

int fw_split_reduction(fw_graph *graph, const fw_node *reduction, const fw_level *level,
                       fw_order order, fw_ranges ranges, int64_t fewest_elements) {
    const pool_kind *kind = kind_of(reduction->op);
    fw_shape own;
    int space = fw_level_shape(level, order, &own);
    int64_t axes = kind && kind->combine != FW_OP_COUNT
                       ? reduced_axes(graph, reduction, &own, ranges.high)
                       : -1;
    int64_t wanted = fw_clamp(fw_size_at(fw_shape_elements(&own), ranges.low) / fewest_elements,
                              FEWEST_IN_A_WINDOW, MOST_IN_A_WINDOW);
    fw_node pool = {.shape = own};
    for (int axis = 0; axis < own.rank; axis++)
        pool.attributes.windows[axis] = FW_STILL_WINDOW;
    for (int axis = space; axes > 0 && axis < space + FW_SPACE; axis++) {
        bool last = axis == space + FW_SPACE - 1;
        int64_t extent = own.extents[axis].fixed;
        int64_t size = last ? fw_min(wanted, extent / FEWEST_LANES) : window_size(extent, wanted);
        if (!(axes >> axis & 1) || wanted < 2 || size < 2 || extent > FW_MAX_WINDOW_NUMBER)
            continue;
        int64_t left = fw_ceil_divide(extent, size);
        pool.shape.extents[axis] = fw_fixed(left);
        pool.attributes.windows[axis] =
            (fw_window){(int32_t)size, last ? 1 : (int32_t)size, 0, last ? (int32_t)left : 1};
        wanted /= size;
    }
    if (fw_shape_equal(&pool.shape, &own))
        return -1;
    return pool_then_reduce(graph, reduction, &own, axes, pool);
}

/* With so many results for each window. */
static fw_node pool_of_columns(const fw_level *level, int64_t results) {
    return (fw_node){
        .shape = {2,
                  {level->samples,
                   fw_fixed(results * fw_ceil_divide(level->channels, FW_POOLED_COLUMNS))}},
        .attributes.windows = {FW_STILL_WINDOW, {FW_POOLED_COLUMNS, FW_POOLED_COLUMNS, 0, 1}}};
}

int fw_split_row_reduction(fw_graph *graph, const fw_node *reduction, const fw_level *level,
                           fw_ranges ranges) {
    const fw_shape own = {2, {level->samples, fw_fixed(level->channels)}};
    int64_t axes = kind_of(reduction->op) ? reduced_axes(graph, reduction, &own, ranges.high) : -1;
    return axes < 2 ? -1
                    : pool_then_reduce(graph, reduction, &own, axes, pool_of_columns(level, 1));
}

int fw_split_row_softmax(fw_graph *graph, const fw_node *reduction, const fw_level *level,
                         fw_ranges ranges) {
    enum { COLUMNS = 1 << 1 };
    const fw_shape own = {2, {level->samples, fw_fixed(level->channels)}};
    if (reduced_axes(graph, reduction, &own, ranges.high) != COLUMNS)
        return -1;
    const int terms = fw_add_reshape(graph, reduction->operands[0], &own);
    fw_node pool = pool_of_columns(level, 2), each = pool_of_columns(level, 1);
    pool.op = FW_SOFTMAX_POOL;
    pool.dtype = each.dtype = reduction->dtype;
    pool.origin = each.origin = reduction->origin;
    pool.operand_count = 1;
    pool.operands = &terms;
    const int pairs = fw_graph_add(graph, pool);
    const fw_size strides[FW_MAX_RANK] = {pool.shape.extents[1], fw_fixed(2)};
    const int peaks = fw_add_view(graph, pairs, &each.shape, strides, fw_fixed(0));
    int result = fw_add_reduction(graph, FW_AMAX, peaks, COLUMNS, each.origin);
    if (reduction->op == FW_SUM_EXP) {
        const int peak = fw_add_view(graph, result, &each.shape,
                                     (fw_size[]){fw_fixed(1), fw_fixed(0)}, fw_fixed(0));
        const int decays =
            fw_add_like(graph, &each, FW_EXP, fw_add_like(graph, &each, FW_SUB, peaks, peak), 0);
        const int sums = fw_add_view(graph, pairs, &each.shape, strides, fw_fixed(1));
        result = fw_add_reduction(graph, FW_SUM, fw_add_like(graph, &each, FW_MUL, sums, decays),
                                  COLUMNS, each.origin);
    }
    return fw_add_reshape(graph, result, &reduction->shape);
}

/* The operand, with `filler` wherever a window reaches past it. */
static int padded(fw_graph *graph, const fw_node *pool, int operand, double filler) {
    const fw_shape given = fw_node_at(graph, operand)->shape;
    fw_node insert = {.op = FW_INSERT,
                      .dtype = fw_node_at(graph, operand)->dtype,
                      .shape = given,
                      .operand_count = 2,
                      .origin = pool->origin};
    for (int axis = 0; axis < given.rank; axis++) {
        fw_window window = pool->attributes.windows[axis];
        if (fw_pool_keeps(pool, fw_node_at(graph, operand), axis))
            continue;
        const fw_size extent = given.extents[axis], windows = pool->shape.extents[axis];
        const int64_t reach = (windows.fixed - 1) * window.stride + fw_window_span(window);
        /* Where sizes vary, there is room for a last window that starts anywhere. */
        insert.shape.extents[axis].fixed =
            extent.varying || windows.varying
                ? extent.fixed + (int64_t)2 * window.padding + window.stride - 1
                : fw_max(reach, extent.fixed + window.padding);
        insert.attributes.starts[axis] = fw_fixed(window.padding);
    }
    if (fw_shape_equal(&insert.shape, &given))
        return operand;
    int fill = fw_add_constant(graph, &insert, filler);
    const int operands[] = {fw_add_view(graph, fill, &insert.shape, NULL, fw_fixed(0)), operand};
    insert.operands = operands;
    return fw_graph_add(graph, insert);
}

/* The pool's shape and then its windows' axes, as a view of `source`, which is padded. */
static fw_node window_view(const fw_graph *graph, const fw_node *pool, int source) {
    fw_size strides[FW_MAX_RANK];
    fw_shape_strides(&fw_node_at(graph, source)->shape, strides);
    fw_node view = {.shape = pool->shape};
    for (int axis = 0; axis < pool->shape.rank; axis++) {
        fw_window window = pool->attributes.windows[axis];
        view.attributes.strides[axis] = fw_size_multiply(strides[axis], fw_fixed(window.stride));
        if (window.size > 1) {
            view.attributes.strides[view.shape.rank] =
                fw_size_multiply(strides[axis], fw_fixed(window.dilation));
            view.shape.extents[view.shape.rank++] = fw_fixed(window.size);
        }
    }
    return view;
}

static int add_windows(fw_graph *graph, const fw_node *pool, int operand, double filler) {
    int source = padded(graph, pool, operand, filler);
    fw_node view = window_view(graph, pool, source);
    return fw_add_view(graph, source, &view.shape, view.attributes.strides, fw_fixed(0));
}

static int reduce_windows(fw_graph *graph, const fw_node *pool, fw_op op, int windows) {
    int64_t all = (INT64_C(1) << fw_node_at(graph, windows)->shape.rank) - 1;
    return fw_add_reduction(graph, op, windows, all >> pool->shape.rank << pool->shape.rank,
                            pool->origin);
}

/* Counts the nodes that each tap lowers anew, and stops past `most`. The taps share what is
 * broadcast, and a `cat` is stored for them. */
static void count_nodes(const fw_graph *graph, int number, fw_ints *seen, int64_t most) {
    const fw_node *node = fw_node_at(graph, number);
    if (seen->count > most || fw_ints_find(seen, number) >= 0)
        return;
    FW_PUSH(graph->arena, *seen, number);
    bool inline_op = fw_is_pointwise(node->op) || fw_ops[node->op].class == FW_CLASS_LAYOUT;
    inline_op &= !fw_broadcasts(node) &&
                 !(node->op == FW_INSERT && fw_node_at(graph, node->operands[0])->op == FW_INSERT);
    for (int i = 0; inline_op && i < node->operand_count; i++)
        count_nodes(graph, node->operands[i], seen, most);
}

/* Or MAX_UNROLLED_SIZE, if that is less. */
static int64_t count_taps(const fw_node *pool) {
    int64_t taps = 1;
    for (int axis = 0; axis < pool->shape.rank; axis++)
        taps = fw_min(taps * pool->attributes.windows[axis].size, MAX_UNROLLED_SIZE);
    return taps;
}

static fw_size offset_of_tap(const fw_node *pool, const fw_node *view, int64_t tap) {
    fw_size offset = {0};
    for (int64_t axis = view->shape.rank - 1; axis >= pool->shape.rank; axis--) {
        const int64_t size = view->shape.extents[axis].fixed;
        offset = fw_size_add(
            offset, fw_size_multiply(view->attributes.strides[axis], fw_fixed(tap % size)));
        tap /= size;
    }
    return offset;
}

/* One element of each window of `source`, which is padded. */
static int add_tap(fw_graph *graph, const fw_node *pool, int source, int64_t tap) {
    const fw_node view = window_view(graph, pool, source);
    return fw_add_view(graph, source, &pool->shape, view.attributes.strides,
                       offset_of_tap(pool, &view, tap));
}

static int unroll(fw_graph *graph, const fw_node *pool, int source) {
    int total = add_tap(graph, pool, source, 0);
    for (int64_t tap = 1; tap < count_taps(pool); tap++)
        total = fw_add_like(graph, pool, kind_of(pool->op)->combine, total,
                            add_tap(graph, pool, source, tap));
    return total;
}

static int add_test(fw_graph *graph, const fw_node *model, fw_op op, int a, int b) {
    fw_node test = *model;
    test.dtype = FW_BOOL;
    return fw_add_like(graph, &test, op, a, b);
}

static int add_where(fw_graph *graph, const fw_node *model, int test, int a, int b) {
    fw_node where = *model;
    const int operands[] = {test, a, b};
    where.op = FW_WHERE;
    where.operand_count = FW_COUNT(operands);
    where.operands = operands;
    return fw_graph_add(graph, where);
}

/* As in PyTorch, the last NaN wins, or else the first of the largest. Each element gets a key whose
 * largest says which: its place p if it is NaN, -1 - p if it is largest, and less if neither. */
static int expand_index(fw_graph *graph, const fw_node *pool) {
    fw_node whole = {.dtype = FW_I64,
                     .shape = fw_node_at(graph, pool->operands[0])->shape,
                     .origin = pool->origin};
    int values = add_windows(graph, pool, pool->operands[0], -INFINITY);
    int iota = fw_add_like(graph, &whole, FW_IOTA, 0, 0);
    int places = add_windows(graph, pool, iota, (double)FW_MAX_ELEMENTS);
    fw_node each = whole, result = whole;
    each.shape = fw_node_at(graph, values)->shape;
    result.shape = pool->shape;
    fw_size strides[FW_MAX_RANK] = {{0}};
    fw_shape_strides(&pool->shape, strides);
    int largest = fw_add_view(graph, reduce_windows(graph, pool, FW_AMAX, values), &each.shape,
                              strides, fw_fixed(0));
    int minus_one = fw_add_constant(graph, &each, -1);
    int key = add_where(graph, &each, add_test(graph, &each, FW_EQ, values, largest),
                        fw_add_like(graph, &each, FW_SUB, minus_one, places),
                        fw_add_constant(graph, &each, -2.0 * (double)FW_MAX_ELEMENTS));
    key = add_where(graph, &each, add_test(graph, &each, FW_NE, values, values), places, key);
    int best = reduce_windows(graph, pool, FW_AMAX, key);
    return fw_add_like(graph, &result, FW_MAXIMUM, best,
                       fw_add_like(graph, &result, FW_SUB, minus_one, best));
}

/* Tests for padding keep a CPU's kernel from loading vectors. */
static int padded_in_memory(fw_graph *graph, const fw_node *pool, double filler) {
    const int source = padded(graph, pool, pool->operands[0], filler);
    return source == pool->operands[0] ? source : fw_add_prompt_copy(graph, source);
}

static int add_size(fw_graph *graph, const fw_node *pool, fw_size size) {
    return fw_graph_add(
        graph, (fw_node){FW_SIZE, FW_I64, .attributes.offset = size, .origin = pool->origin});
}

/* The same index with no reduction, which suits a CPU. From the last tap to the first, each takes
 * the lead unless it is padding or smaller, or a NaN leads. */
static int unroll_index(fw_graph *graph, const fw_node *pool) {
    const int operand = pool->operands[0], source = padded_in_memory(graph, pool, -INFINITY);
    const fw_node given = *fw_node_at(graph, operand), unpadded = window_view(graph, pool, operand);
    const fw_node flags = {.dtype = FW_BOOL, .shape = pool->shape, .origin = pool->origin};
    const fw_node values = {.dtype = given.dtype, .shape = pool->shape, .origin = pool->origin};
    const int yes = fw_add_constant(graph, &flags, 1);
    const int inside =
        padded(graph, pool, fw_add_view(graph, yes, &given.shape, NULL, fw_fixed(0)), 0);
    const int64_t last = count_taps(pool) - 1;
    int largest = add_tap(graph, pool, source, last);
    int shift = add_size(graph, pool, offset_of_tap(pool, &unpadded, last));
    for (int64_t tap = last - 1; tap >= 0; tap--) {
        const int value = add_tap(graph, pool, source, tap);
        int leads =
            fw_add_like(graph, &flags, FW_OR, add_test(graph, &flags, FW_LE, largest, value),
                        add_test(graph, &flags, FW_NE, value, value));
        leads = fw_add_like(graph, &flags, FW_AND, leads,
                            add_test(graph, &flags, FW_EQ, largest, largest));
        leads = fw_add_like(graph, &flags, FW_AND, leads, add_tap(graph, pool, inside, tap));
        largest = add_where(graph, &values, leads, value, largest);
        shift = add_where(graph, pool, leads,
                          add_size(graph, pool, offset_of_tap(pool, &unpadded, tap)), shift);
    }
    fw_size strides[FW_MAX_RANK], margin = {0};
    fw_shape_strides(&given.shape, strides);
    for (int axis = 0; axis < given.shape.rank; axis++)
        margin =
            fw_size_add(margin, fw_size_multiply(strides[axis],
                                                 fw_fixed(pool->attributes.windows[axis].padding)));
    const fw_node room = {FW_IOTA, FW_I64, fw_node_at(graph, source)->shape,
                          .origin = pool->origin};
    const int corners = fw_add_view(graph, fw_graph_add(graph, room), &pool->shape,
                                    unpadded.attributes.strides, fw_fixed(0));
    return fw_add_like(graph, pool, FW_SUB, fw_add_like(graph, pool, FW_ADD, corners, shift),
                       add_size(graph, pool, margin));
}

int fw_expand_pool(fw_graph *graph, const fw_node *pool, const fw_target *target, bool is_stored) {
    const bool is_for_cpu = !target->is_gpu;
    const int64_t taps = count_taps(pool);
    if (pool->op == FW_MAX_POOL_INDEX)
        return is_for_cpu && taps <= MOST_UNROLLED_PLACES ? unroll_index(graph, pool)
                                                          : expand_index(graph, pool);
    const pool_kind *kind = kind_of(pool->op);
    const int source = is_for_cpu ? padded_in_memory(graph, pool, kind->identity)
                                  : padded(graph, pool, pool->operands[0], kind->identity);
    const fw_node view = window_view(graph, pool, source);
    fw_ints seen = {0};
    count_nodes(graph, source, &seen, is_stored ? 2 : MAX_UNROLLED_SIZE / taps);
    if (taps == 1 || (kind->combine != FW_OP_COUNT && taps * (seen.count + 2) <= MAX_UNROLLED_SIZE))
        return unroll(graph, pool, source);
    return reduce_windows(
        graph, pool, kind->reduction,
        fw_add_view(graph, source, &view.shape, view.attributes.strides, fw_fixed(0)));
}
