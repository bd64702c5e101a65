/* The rules that every node obeys, checked as it enters a graph. */
#include "base/integer.h"
#include "graph/graph.h"

static void require(bool holds, const fw_node *node, const char *complaint) {
    if (!holds)
        fw_throw(FW_INVALID, "%s: %s", fw_ops[node->op].name, complaint);
}

enum { MOST_CONDITIONS = 1024 };

static void add_condition(fw_graph *graph, const fw_node *node, fw_size slack) {
    for (int i = 0; i < graph->conditions.count; i++)
        if (fw_size_equal(graph->conditions.items[i], slack))
            return;
    require(graph->conditions.count < MOST_CONDITIONS, node, "its sizes need too many conditions");
    FW_PUSH(graph->arena, graph->conditions, slack);
}

/* The symbol that a size is linear in, or -1. */
static int sole_symbol(fw_size size) {
    fw_polynomial expanded;
    if (!size.form)
        return 0;
    fw_expand((fw_size){0, 1, size.form}, &expanded);
    const int symbol = __builtin_ctz(fw_symbols_in(size));
    return expanded.count == 1 && expanded.items[0].powers == fw_powers_of_symbol(symbol) ? symbol
                                                                                          : -1;
}

static void require_at_most(fw_graph *graph, const fw_node *node, fw_size value, fw_size bound,
                            const char *complaint) {
    if (fw_is_at_most(value, bound, &graph->ranges))
        return;
    const fw_size slack = fw_size_subtract(bound, value);
    require(slack.varying, node, complaint);
    const int symbol = sole_symbol(slack);
    if (symbol < 0) {
        add_condition(graph, node, slack);
        return;
    }
    int64_t *low = &graph->ranges.low.of[symbol], *high = &graph->ranges.high.of[symbol];
    if (slack.varying > 0)
        *low = fw_max(*low, fw_ceil_divide(-slack.fixed, slack.varying));
    else
        *high = fw_min(*high, fw_floor_divide(slack.fixed, -slack.varying));
    require(*low <= *high, node, complaint);
}

static void note_size(fw_graph *graph, fw_size size, bool is_factor) {
    graph->symbols |= fw_symbols_in(size);
    graph->is_polynomial |= size.form || (is_factor && size.fixed && size.varying);
}

static const fw_node *operand(const fw_graph *graph, const fw_node *node, int position) {
    return fw_node_at(graph, node->operands[position]);
}

static void verify_shape(fw_graph *graph, const fw_node *node) {
    require(node->shape.rank <= FW_MAX_RANK, node, "the rank exceeds 8");
    for (int axis = 0; axis < node->shape.rank; axis++) {
        const fw_size extent = node->shape.extents[axis];
        note_size(graph, extent, true);
        note_size(graph, node->attributes.strides[axis], true);
        note_size(graph, node->attributes.starts[axis], false);
        /* An axis that varies is never empty. */
        require_at_most(graph, node, fw_fixed(extent.varying != 0), extent,
                        "an extent is negative");
    }
    const fw_size elements = fw_shape_elements(&node->shape);
    note_size(graph, elements, true);
    note_size(graph, node->attributes.offset, false);
    /* A plan checks the others, within its own ranges. */
    if (!elements.form)
        require_at_most(graph, node, elements, fw_fixed(FW_MAX_ELEMENTS), "too many elements");
}

static void verify_operands(const fw_graph *graph, const fw_node *node) {
    int arity = fw_ops[node->op].arity;
    require(arity < 0 || node->operand_count == arity, node, "wrong number of operands");
    for (int i = 0; i < node->operand_count; i++) {
        require(node->operands[i] >= 0 && node->operands[i] < graph->nodes.count, node,
                "an operand must come before its user");
        const fw_node *used = operand(graph, node, i);
        require((used->op == FW_SEED) == fw_is_draw(node->op), node,
                "a seed is the operand of draws alone");
        require((used->op == FW_EXTERNAL) == (node->op == FW_RESULT), node,
                "an external node is the operand of results alone");
        require(used->op != FW_WRITE, node, "a write has no value");
        require(used->dtype != FW_OPAQUE || fw_ops[node->op].class == FW_CLASS_HOST ||
                    fw_is_draw(node->op),
                node, "only the host can read an opaque value");
    }
}

static void verify_dtypes(const fw_graph *graph, const fw_node *node) {
    const fw_op_info *info = &fw_ops[node->op];
    require(node->dtype != FW_OPAQUE || node->op == FW_INPUT || info->class == FW_CLASS_HOST, node,
            "only the host can make an opaque value");
    if (info->rule == FW_RULE_STATED)
        return;
    int first = info->rule == FW_RULE_SELECT;
    fw_dtype common = operand(graph, node, first)->dtype;
    for (int i = 0; i < node->operand_count; i++)
        require(operand(graph, node, i)->dtype == (i < first ? FW_BOOL : common), node,
                "the operands' dtypes disagree");
    fw_dtype result = info->rule == FW_RULE_COMPARE    ? FW_BOOL
                      : info->rule == FW_RULE_POSITION ? FW_I64
                                                       : common;
    require(node->dtype == result, node, "wrong result dtype");
    if (info->class != FW_CLASS_LAYOUT && info->class != FW_CLASS_MATRIX && node->op != FW_WHERE)
        require(fw_dtypes[common].held_as == common && fw_op_form(node->op, common), node,
                "not defined for this dtype (cast half precision to f32 first)");
}

/* The elements that the node's shape, strides and offset address must lie in `viewed`. */
static void verify_window(fw_graph *graph, const fw_node *node, const fw_node *viewed) {
    if (fw_size_is(fw_shape_elements(&node->shape), 0))
        return;
    fw_size lowest = node->attributes.offset, highest = lowest;
    for (int axis = 0; axis < node->shape.rank; axis++) {
        fw_size stride = node->attributes.strides[axis];
        const bool descends = (stride.varying ? stride.varying : stride.fixed) < 0;
        require_at_most(graph, node, descends ? stride : fw_fixed(0),
                        descends ? fw_fixed(0) : stride, "a stride changes its sign");
        fw_size *end = descends ? &lowest : &highest;
        fw_size last = fw_size_add(node->shape.extents[axis], fw_fixed(-1));
        *end = fw_size_add(*end, fw_size_multiply(stride, last));
    }
    require_at_most(graph, node, fw_fixed(0), lowest, "reaches before its operand");
    require_at_most(graph, node, fw_size_add(highest, fw_fixed(1)),
                    fw_shape_elements(&viewed->shape), "reaches past its operand");
}

static void verify_insert(fw_graph *graph, const fw_node *node) {
    const fw_shape *piece = &operand(graph, node, 1)->shape;
    require(fw_shape_equal(&node->shape, &operand(graph, node, 0)->shape) &&
                piece->rank == node->shape.rank,
            node, "the shapes disagree");
    for (int axis = 0; axis < piece->rank; axis++) {
        fw_size start = node->attributes.starts[axis];
        require_at_most(graph, node, fw_fixed(0), start, "starts before its base");
        require_at_most(graph, node, fw_size_add(start, piece->extents[axis]),
                        node->shape.extents[axis], "ends past its base");
    }
}

static void verify_reduction(const fw_graph *graph, const fw_node *node) {
    const fw_shape *whole = &operand(graph, node, 0)->shape;
    int64_t axes = node->attributes.axes;
    require(axes >= 0 && axes >> whole->rank == 0, node, "an axis is out of range");
    fw_shape kept = {0};
    for (int axis = 0; axis < whole->rank; axis++)
        if (!(axes >> axis & 1))
            kept.extents[kept.rank++] = whole->extents[axis];
    require(fw_shape_equal(&kept, &node->shape), node, "the shape is not that of the kept axes");
    bool picks = node->op == FW_AMAX || node->op == FW_AMIN || node->op == FW_ARGMAX ||
                 node->op == FW_ARGMIN;
    require(!picks || !fw_size_is(fw_reduced_length(graph, node), 0), node,
            "cannot reduce an axis of length 0");
}

static void verify_scan(const fw_graph *graph, const fw_node *node) {
    int64_t axes = node->attributes.axes;
    require(fw_shape_equal(&operand(graph, node, 0)->shape, &node->shape), node,
            "the shape is not the operand's");
    require(axes > 0 && axes >> node->shape.rank == 0 && !(axes & (axes - 1)), node,
            "it takes one of the operand's axes");
    require(node->dtype != FW_BOOL, node, "it takes numbers");
}

static void verify_draw(const fw_node *node) {
    int64_t width = node->attributes.width, threads = node->attributes.threads;
    require(node->dtype == FW_F32 || node->dtype == FW_F64, node, "draws are f32 or f64");
    require(width == 1 || width == 2 || width == 4 || width == 8, node, "width is 1, 2, 4 or 8");
    require(threads >= 1 && threads <= INT32_MAX, node, "threads is out of range");
}

static void verify_sliding(const fw_graph *graph, const fw_node *node) {
    const fw_shape *whole = &operand(graph, node, 0)->shape;
    require(node->shape.rank <= FW_MAX_WINDOW_RANK && whole->rank == node->shape.rank, node,
            "the operand and the result have one rank, of 5 or less");
    int sliding = 0;
    for (int axis = 0; axis < whole->rank; axis++) {
        fw_window window = node->attributes.windows[axis];
        fw_size from = whole->extents[axis], to = node->shape.extents[axis];
        require(window.size > 0 && window.stride > 0 && window.dilation > 0 && window.padding >= 0,
                node,
                "a window's size, stride and dilation are positive, its padding not negative");
        require(!fw_size_is(from, 0) && !fw_size_is(to, 0), node, "an axis is empty");
        bool is_channels = node->op == FW_CONVOLUTION && axis == 1;
        if (fw_window_is_still(window) && (is_channels || fw_size_equal(from, to)))
            continue;
        require(++sliding <= FW_SPACE && (node->op != FW_CONVOLUTION || axis > 1), node,
                "windows slide along at most three axes, all of space");
        int64_t longest = FW_MAX_ELEMENTS / window.stride;
        require(fw_window_span(window) <= FW_MAX_WINDOW_NUMBER && from.fixed <= longest &&
                    to.fixed <= longest,
                node, "a window reaches too far");
    }
}

static void verify_convolution(const fw_graph *graph, const fw_node *node) {
    const fw_node *input = operand(graph, node, 0), *weights = operand(graph, node, 1);
    require(node->shape.rank > 2 && weights->shape.rank == node->shape.rank, node,
            "the operands have a batch, channels and one to three axes of space");
    const fw_attributes *attributes = &node->attributes;
    require(!fw_shape_elements(&weights->shape).varying, node, "the weights' shape varies");
    int64_t all = weights->shape.extents[0].fixed, share = weights->shape.extents[1].fixed;
    const fw_node *of_all = attributes->transposed ? input : node;
    const fw_node *of_shares = attributes->transposed ? node : input;
    require(all % attributes->groups == 0 && fw_size_is(of_all->shape.extents[1], all) &&
                share <= FW_MAX_WINDOW_NUMBER &&
                fw_size_is(of_shares->shape.extents[1], share * attributes->groups),
            node, "the channels do not match the weights and the groups");
    for (int axis = 2; axis < node->shape.rank; axis++)
        require(fw_size_is(weights->shape.extents[axis], attributes->windows[axis].size), node,
                "the window is not the weights'");
}

static void verify_matmul(const fw_graph *graph, const fw_node *node) {
    const fw_shape *left = &operand(graph, node, 0)->shape,
                   *right = &operand(graph, node, 1)->shape;
    const fw_size *own = node->shape.extents, k = left->extents[2];
    require(node->shape.rank == 3 && fw_shape_equal(left, &(fw_shape){3, {own[0], own[1], k}}) &&
                fw_shape_equal(right, &(fw_shape){3, {own[0], k, own[2]}}),
            node, "the factors' shapes are [count,M,K] and [count,K,N]");
    require(!fw_size_is(k, 0) && !fw_size_is(fw_shape_elements(&node->shape), 0), node,
            "it is empty");
}

static void verify_product(const fw_graph *graph, const fw_node *node) {
    require(node->operand_count == 2 || node->operand_count == 3, node,
            "it has two factors, and perhaps an addend");
    const fw_dtype given = operand(graph, node, 0)->dtype;
    for (int i = 0; i < node->operand_count; i++)
        require(fw_dtypes[given].floating && operand(graph, node, i)->dtype == given &&
                    node->dtype == fw_dtypes[given].held_as,
                node,
                "the operands have one floating dtype, which is the result's unless it is half");
    const fw_shape bias = {1, {node->shape.extents[1]}};
    require(
        node->operand_count == 2 || fw_shape_equal(&operand(graph, node, 2)->shape,
                                                   node->op == FW_MATMUL ? &node->shape : &bias),
        node, "a matmul's addend has the result's shape, and a convolution's one axis of channels");
}

/* These read their operands through pointers, which a kernel's own arguments do not have. */
static void verify_in_memory(const fw_graph *graph, const fw_node *node) {
    for (int i = 0; i < node->operand_count; i++) {
        const fw_node *read = fw_node_at(graph, fw_under_views(graph, node->operands[i]));
        require(!read->attributes.by_value, node, "an operand goes by value");
    }
}

static void verify_by_value(const fw_node *node) {
    fw_size bytes =
        fw_size_multiply(fw_shape_elements(&node->shape), fw_fixed(fw_dtypes[node->dtype].bytes));
    require(!node->attributes.by_value ||
                (fw_if_fixed(bytes) && bytes.fixed <= FW_MOST_BYTES_BY_VALUE &&
                 node->attributes.alignment == fw_dtypes[node->dtype].bytes),
            node, "one that goes by value has from 1 to 64 bytes, aligned as one element");
}

static void verify_loop(const fw_graph *graph, const fw_node *node) {
    require(node->operand_count > FW_LOOP_BODY && node->shape.rank == 4 && node->dtype == FW_F32 &&
                operand(graph, node, FW_LOOP_WEIGHTS)->shape.rank == 4,
            node, "it is f32, has a body, and has rank 4 as its weights do");
    const fw_loop_shape own = fw_loop_shape_of(graph, node);
    const int64_t more = node->operand_count - FW_LOOP_BODY - own.states;
    require((!more || (more == FW_FEED_OPERANDS && node->attributes.value.integer)) &&
                own.states <= FW_MOST_STATES && own.gates > 0 && own.gates <= FW_MOST_GATES &&
                own.mixed_states > 0 && own.mixed_states <= own.states && own.width > 0 &&
                !fw_size_is(fw_shape_elements(&node->shape), 0),
            node, "it has a body for each of its 1 to 8 states, 1 to 6 gates, and a fixed width");
    const fw_size width = fw_fixed(own.width);
    const fw_shape shapes[] = {[FW_LOOP_WEIGHTS] = {4,
                                                    {fw_fixed(own.stages * own.mixed_states), width,
                                                     fw_fixed(own.gates), width}},
                               [FW_LOOP_STARTS] = {3, {own.samples, fw_fixed(own.states), width}},
                               [FW_LOOP_BODY] = {3, {own.steps, own.samples, width}}};
    for (int i = 0; i < fw_end_of_body(node); i++)
        require(
            operand(graph, node, i)->dtype == FW_F32 &&
                fw_shape_equal(&operand(graph, node, i)->shape, &shapes[fw_min(i, FW_LOOP_BODY)]),
            node, "an operand's dtype or shape disagrees");
}

static void verify_weight_gradient(const fw_graph *graph, const fw_node *node) {
    const fw_node *input = operand(graph, node, 0), *given = operand(graph, node, 1);
    const int64_t rank = node->shape.rank;
    require(rank > 2 && rank <= FW_MAX_WINDOW_RANK && input->shape.rank == rank &&
                given->shape.rank == rank,
            node, "the operands have a batch, one to three axes of space, and channels");
    require(node->dtype == FW_F32 && given->dtype == input->dtype &&
                fw_dtypes[input->dtype].floating,
            node, "it is f32, and the operands have one floating dtype");
    require(fw_if_fixed(fw_shape_elements(&node->shape)) &&
                !fw_size_is(fw_shape_elements(&input->shape), 0) &&
                fw_size_equal(input->shape.extents[0], given->shape.extents[0]) &&
                fw_size_equal(node->shape.extents[0], given->shape.extents[rank - 1]) &&
                fw_size_equal(node->shape.extents[rank - 1], input->shape.extents[rank - 1]),
            node, "it is empty, or the batches or the channels disagree");
    for (int axis = 1; axis < rank - 1; axis++) {
        const fw_window window = node->attributes.windows[axis];
        const int64_t extent = fw_if_fixed(input->shape.extents[axis]);
        require(window.stride > 0 && window.dilation > 0 && window.padding >= 0 &&
                    fw_size_is(node->shape.extents[axis], window.size) &&
                    extent + (int64_t)2 * window.padding >= fw_window_span(window) &&
                    fw_size_is(given->shape.extents[axis], fw_count_windows(window, extent)),
                node, "the windows do not match the shapes");
    }
    verify_in_memory(graph, node);
}

static void verify_gather(const fw_graph *graph, const fw_node *node) {
    const fw_node *table = operand(graph, node, 0), *positions = operand(graph, node, 1);
    require(table->dtype == node->dtype && !fw_size_is(fw_shape_elements(&table->shape), 0), node,
            "the table has the result's dtype, and is not empty");
    require(positions->dtype == FW_I64 && fw_shape_equal(&positions->shape, &node->shape), node,
            "the positions are i64, of the result's shape");
}

static void verify_scatter(const fw_graph *graph, const fw_node *node) {
    require(node->operand_count >= FW_SCATTER_OPERANDS, node,
            "it has a base, values and positions");
    const fw_node *base = operand(graph, node, FW_SCATTER_BASE),
                  *values = operand(graph, node, FW_SCATTER_VALUES);
    const fw_node *positions = operand(graph, node, FW_SCATTER_POSITIONS);
    const int64_t combination = node->attributes.value.integer;
    require(combination == FW_REPLACES || node->dtype == FW_F32 ||
                (combination == FW_ADDS && (node->dtype == FW_I64 || node->dtype == FW_F64)),
            node, "it cannot combine values of this dtype");
    const fw_size elements = fw_shape_elements(&node->shape);
    require(base->dtype == node->dtype && values->dtype == node->dtype &&
                fw_size_equal(fw_shape_elements(&base->shape), elements),
            node,
            "the base and the values have the result's dtype, and the base its number of elements");
    require(positions->dtype == FW_I64 && fw_shape_equal(&positions->shape, &values->shape), node,
            "the positions are i64, of the values' shape");
    require(!fw_size_is(elements, 0) && !fw_size_is(fw_shape_elements(&values->shape), 0), node,
            "it is empty");
}

static void verify_scatter_sum(const fw_graph *graph, const fw_node *node) {
    const fw_node *terms = operand(graph, node, 0), *positions = operand(graph, node, 1);
    require(terms->dtype == node->dtype && (node->dtype == FW_F32 || node->dtype == FW_F64), node,
            "the terms and the result are f32, or f64");
    require(positions->dtype == FW_I64 && fw_shape_equal(&positions->shape, &terms->shape), node,
            "the positions are i64, of the terms' shape");
}

static void verify_matrix_op(const fw_graph *graph, const fw_node *node) {
    const fw_size *extents = node->shape.extents;
    require(node->dtype == FW_F32 || node->dtype == FW_F64, node, "it is f32 or f64");
    require(node->shape.rank == 3 && fw_shape_equal(&operand(graph, node, 0)->shape, &node->shape),
            node, "it has its operand's shape, [count,rows,columns]");
    require(fw_if_fixed(extents[1]) && fw_if_fixed(extents[2]) >= extents[1].fixed &&
                (node->op == FW_ELIMINATE || extents[2].fixed == extents[1].fixed),
            node, "the matrices are square, or wide for an elimination");
}

/* Whether the node is [batch,lines,heads,width], and so many matrices share each of its own. */
static bool holds_matrices(const fw_node *node, const fw_shape *stack, fw_size *sharing) {
    const fw_size *extents = node->shape.extents;
    return node->shape.rank == 4 && !fw_size_is(fw_shape_elements(&node->shape), 0) &&
           fw_size_equal(extents[1], stack->extents[1]) &&
           fw_size_equal(extents[3], stack->extents[2]) &&
           fw_size_divide(stack->extents[0], fw_size_multiply(extents[0], extents[2]), sharing) &&
           fw_if_fixed(*sharing);
}

static void verify_attention(const fw_graph *graph, const fw_node *node) {
    require(node->op == FW_ATTENTION || node->operand_count == FW_WEIGHTS ||
                node->operand_count == FW_ATTENTION_OPERANDS,
            node, "wrong number of operands");
    const fw_size *queries = operand(graph, node, FW_QUERIES)->shape.extents;
    const fw_size *values = operand(graph, node, FW_VALUES)->shape.extents;
    const fw_shape shapes[] = {[FW_QUERIES] = {3, {queries[0], queries[1], queries[2]}},
                               [FW_KEYS] = {3, {queries[0], values[1], queries[2]}},
                               [FW_VALUES] = {3, {queries[0], values[1], values[2]}},
                               [FW_LOGITS] = {3, {queries[0], queries[1], values[1]}},
                               [FW_GRADIENTS] = {3, {queries[0], queries[1], values[2]}},
                               [FW_LOGSUMEXPS] = {2, {queries[0], queries[1]}},
                               [FW_CENTERS] = {2, {queries[0], queries[1]}}};
    for (int i = 0; i < node->operand_count; i++) {
        const fw_node *given = operand(graph, node, i);
        if (fw_has_hooked_slopes(node) && (i == FW_LOGSUMEXPS || i == FW_CENTERS) &&
            !given->shape.rank)
            continue;
        const fw_size elements = fw_shape_elements(&shapes[fw_is_hooked(node, i) ? FW_LOGITS : i]);
        const bool is_flat = i == FW_LOGITS || i >= FW_LOGSUMEXPS;
        require(fw_dtypes[node->dtype].floating && given->dtype == (is_flat ? FW_F32 : node->dtype),
                node, "the operands' dtypes disagree");
        require(!fw_size_is(elements, 0) &&
                    (is_flat ? fw_size_equal(fw_shape_elements(&given->shape), elements)
                             : fw_shape_equal(&given->shape, &shapes[i])),
                node, "an operand is empty, or the shapes disagree");
    }
    const int like = node->op == FW_ATTENTION      ? FW_GRADIENTS
                     : node->op == FW_KEY_GRADIENT ? FW_KEYS
                                                   : FW_QUERIES;
    fw_size sharing;
    require(holds_matrices(node, &shapes[like], &sharing) &&
                (like == FW_KEYS || sharing.fixed == 1),
            node, "the result's shape is [batch,lines,heads,width]");
    require(node->operand_count != FW_WEIGHTS || node->attributes.weighting != FW_AS_GIVEN, node,
            "only a softmax has a gradient");
    verify_in_memory(graph, node);
}

static void verify_companion(const fw_graph *graph, const fw_node *node) {
    const fw_node *first = operand(graph, node, 0);
    require(first->op == FW_ATTENTION || first->op == FW_KEY_GRADIENT, node,
            "only attention and a key_gradient have one");
    const fw_size *queries = operand(graph, first, FW_QUERIES)->shape.extents;
    const fw_size rows = fw_size_multiply(queries[0], queries[1]);
    fw_size own, theirs;
    require(first->op == FW_ATTENTION
                ? node->dtype == FW_F32 && node->shape.rank < 4 &&
                      fw_size_equal(fw_shape_elements(&node->shape),
                                    first->attributes.keeps_peaks ? fw_size_add(rows, rows) : rows)
                : node->dtype == first->dtype &&
                      holds_matrices(node, &operand(graph, first, FW_VALUES)->shape, &own) &&
                      holds_matrices(first, &operand(graph, first, FW_KEYS)->shape, &theirs) &&
                      fw_size_equal(own, theirs),
            node, "it has an f32 for each query, or is shaped as the values' gradient");
}

void fw_verify_node(fw_graph *graph, const fw_node *node) {
    verify_shape(graph, node);
    verify_operands(graph, node);
    verify_dtypes(graph, node);
    if (fw_is_product(node->op)) {
        verify_product(graph, node);
        verify_in_memory(graph, node);
    }
    int64_t alignment = node->attributes.alignment;
    switch (node->op) {
    case FW_INPUT:
        require(alignment > 0 && FW_VECTOR_BYTES % alignment == 0, node,
                "the alignment is a power of two up to 16");
        verify_by_value(node);
        return;
    case FW_CONSTANT:
        require(node->shape.rank == 0, node, "must have rank 0");
        return;
    case FW_SIZE:
    case FW_IOTA:
        require(node->dtype == FW_I64, node, "must be i64");
        return;
    case FW_WRITE:
        require(operand(graph, node, 0)->op == FW_INPUT, node, "the target must be an input");
        require(!operand(graph, node, 0)->attributes.by_value, node, "the target goes by value");
        require(fw_shape_equal(&node->shape, &operand(graph, node, 1)->shape), node,
                "the shape is not the value's");
        verify_window(graph, node, operand(graph, node, 0));
        return;
    case FW_VIEW:
        verify_window(graph, node, operand(graph, node, 0));
        return;
    case FW_GATHER:
        verify_gather(graph, node);
        return;
    case FW_SCATTER:
        verify_scatter(graph, node);
        return;
    case FW_SCATTER_SUM:
        verify_scatter_sum(graph, node);
        return;
    case FW_MATMUL:
        verify_matmul(graph, node);
        return;
    case FW_WEIGHT_GRADIENT:
        verify_weight_gradient(graph, node);
        return;
    case FW_LOOP:
        verify_loop(graph, node);
        return;
    case FW_SCORES:
    case FW_CARRIED:
        require(node->dtype == FW_F32, node, "must be f32");
        return;
    case FW_SUM_UNITS:
    case FW_MAX_UNITS:
        require(fw_shape_equal(&node->shape, &operand(graph, node, 0)->shape), node,
                "it has its operand's shape");
        return;
    case FW_COMPANION:
        verify_companion(graph, node);
        return;
    case FW_INSERT:
        verify_insert(graph, node);
        return;
    default:
        break;
    }
    if (fw_is_attention(node->op))
        verify_attention(graph, node);
    if (fw_is_matrix_op(node->op))
        verify_matrix_op(graph, node);
    if (fw_is_draw(node->op))
        verify_draw(node);
    if (fw_is_reduce(node->op))
        verify_reduction(graph, node);
    if (fw_is_scan(node->op))
        verify_scan(graph, node);
    if (fw_ops[node->op].class == FW_CLASS_WINDOW)
        verify_sliding(graph, node);
    if (node->op == FW_CONVOLUTION)
        verify_convolution(graph, node);
    if (fw_is_pointwise(node->op) || node->op == FW_COPY)
        for (int i = 0; i < node->operand_count; i++) {
            const fw_shape *shape = &operand(graph, node, i)->shape;
            require(shape->rank == 0 || fw_shape_equal(shape, &node->shape), node,
                    "an operand must have the result's shape or rank 0");
        }
}
