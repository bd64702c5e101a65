/* Moves a sum over a large product's columns to its right operand: the sum over j of (A B)[i, j] is
 * the sum over k of A[i, k] times B's row sum. Additions and constant factors may lie between. All
 * of it is in f64, so that nothing is lost where the moved terms cancel. */
#include <math.h>

#include "graph/build.h"
#include "lower/layout.h"
#include "passes/passes.h"

enum { FEWEST_LINES = 64, FEWEST_PRODUCTS = 1 << 27, COLUMNS = 1 << 2 };

typedef struct step {
    const fw_node *product; /* if the node is a sum's only way to one, and linear in it */
    int through;            /* the operand that leads there */
    bool is_moved;
    int summed; /* in the new graph, [n, rows] */
} step;

typedef struct mover {
    const fw_graph *graph;
    step *steps;
} mover;

static bool is_worth_moving(const fw_graph *graph, const fw_node *product, fw_sizes sizes) {
    const fw_size *extents = product->shape.extents;
    double terms = (double)fw_size_at(fw_node_elements(graph, product->operands[0]), sizes);
    return !fw_is_layer(product) && fw_node_at(graph, product->operands[0])->dtype == FW_F32 &&
           fw_size_at(extents[1], sizes) >= FEWEST_LINES &&
           fw_if_fixed(extents[2]) >= FEWEST_LINES &&
           terms * (double)extents[2].fixed >= FEWEST_PRODUCTS;
}

/* NaN unless the node is a constant, or the reciprocal by which a GPU divides. */
static float value_of(const fw_graph *graph, int number) {
    const fw_node *node = fw_node_at(graph, number);
    if (node->op == FW_CONSTANT)
        return (float)node->attributes.value.real;
    for (int i = 0; i < node->operand_count; i++)
        if (fw_node_at(graph, node->operands[i])->op != FW_CONSTANT)
            return NAN;
    return node->op == FW_DIV
               ? (float)(fw_node_at(graph, node->operands[0])->attributes.value.real /
                         fw_node_at(graph, node->operands[1])->attributes.value.real)
               : NAN;
}

static bool is_linear_in(const fw_graph *graph, const fw_node *node, int operand) {
    if (node->op == FW_ADD || node->op == FW_SUB || fw_is_reshape(graph, node))
        return true;
    if (node->op != FW_MUL && (node->op != FW_DIV || operand != 0))
        return false;
    return isnormal(value_of(graph, node->operands[1 - operand]));
}

/* Whether the node sums its operand's last axis, and perhaps others, and that is the columns. */
static bool sums_columns(const mover *in, const fw_node *node) {
    const fw_node *product = node->op == FW_SUM ? in->steps[node->operands[0]].product : NULL;
    if (!product)
        return false;
    const fw_shape *shape = &fw_node_at(in->graph, node->operands[0])->shape;
    return node->attributes.axes >> (shape->rank - 1) &&
           fw_size_equal(shape->extents[shape->rank - 1], product->shape.extents[2]);
}

static bool find_steps(fw_arena *arena, const mover *in, fw_sizes sizes) {
    const int *uses = fw_count_uses(arena, in->graph);
    bool any = false;
    for (int number = 0; number < in->graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(in->graph, number);
        step *own = &in->steps[number];
        if (uses[number] == 1 && node->op == FW_MATMUL && !fw_patches_of(in->graph, node) &&
            is_worth_moving(in->graph, node, sizes))
            own->product = node;
        for (int i = 0; i < node->operand_count && uses[number] == 1 && !own->product; i++)
            if (in->steps[node->operands[i]].product && is_linear_in(in->graph, node, i))
                *own = (step){in->steps[node->operands[i]].product, i, false, 0};
        if (!sums_columns(in, node))
            continue;
        for (int next = node->operands[0]; !own->is_moved;
             next = fw_node_at(in->graph, next)->operands[in->steps[next].through]) {
            any = in->steps[next].is_moved = true;
            own->is_moved = fw_node_at(in->graph, next)->op == FW_MATMUL;
        }
    }
    return any;
}

static int widen(fw_graph *graph, int node) {
    return fw_add_pointwise(graph, FW_CAST, FW_F64, &node);
}

static int apply(fw_graph *graph, fw_op op, int a, int b) {
    return fw_add_pointwise(graph, op, op == FW_LT ? FW_BOOL : FW_F64, (int[]){a, b});
}

/* A value for each of the right operand's rows, beside each of the left's elements. */
static int across_rows(fw_graph *graph, int values, const fw_shape *left) {
    const fw_size strides[] = {fw_size_is(left->extents[0], 1) ? fw_fixed(0) : left->extents[2],
                               fw_fixed(0), fw_fixed(1)};
    return fw_add_view(graph, values, left, strides, fw_fixed(0));
}

/* An infinity on the left makes NaN unless all its weights have one sign, which the largest and the
 * least of them tell. */
static int sum_product(fw_graph *graph, const fw_node *product) {
    const int left = widen(graph, product->operands[0]), right = product->operands[1];
    const fw_node model = *fw_node_at(graph, left);
    const fw_op ops[] = {FW_SUM, FW_AMAX, FW_AMIN};
    int terms[FW_COUNT(ops)];
    for (int i = 0; i < FW_COUNT(ops); i++) {
        int each = fw_add_reduction(graph, ops[i], i ? right : widen(graph, right), COLUMNS,
                                    product->origin);
        terms[i] = apply(graph, FW_MUL, left, widen(graph, across_rows(graph, each, &model.shape)));
    }
    const int is_finite = apply(graph, FW_LT, fw_add_like(graph, &model, FW_ABS, left, 0),
                                fw_add_constant(graph, &model, INFINITY));
    const int sides[] = {is_finite, terms[0], apply(graph, FW_ADD, terms[1], terms[2])};
    return fw_add_reduction(graph, FW_SUM, fw_add_pointwise(graph, FW_WHERE, FW_F64, sides),
                            COLUMNS, product->origin);
}

static int sum_step(fw_graph *graph, const fw_node *node, const step *own, int summed) {
    if (node->op == FW_VIEW)
        return summed;
    int other = widen(graph, node->operands[1 - own->through]);
    const fw_shape *shape = &own->product->shape;
    if (node->op == FW_ADD || node->op == FW_SUB) {
        other = fw_node_at(graph, other)->shape.rank
                    ? fw_add_reshape(graph, other, shape)
                    : fw_add_view(graph, other, shape, NULL, fw_fixed(0));
        other = fw_add_reduction(graph, FW_SUM, other, COLUMNS, node->origin);
    }
    return own->through ? apply(graph, node->op, other, summed)
                        : apply(graph, node->op, summed, other);
}

static int finish_sum(const mover *in, fw_graph *graph, const fw_node *sum, int operand) {
    fw_shape shape = fw_node_at(in->graph, operand)->shape;
    const int64_t rest = sum->attributes.axes & ~(INT64_C(1) << --shape.rank);
    shape.extents[shape.rank] = fw_fixed(0);
    int total = fw_add_reshape(graph, in->steps[operand].summed, &shape);
    total = rest ? fw_add_reduction(graph, FW_SUM, total, rest, sum->origin) : total;
    return fw_add_like(graph, sum, FW_CAST, total, 0);
}

static int move(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    (void)operands;
    const mover *in = state;
    step *own = &in->steps[number];
    const int *before = fw_node_at(in->graph, number)->operands;
    if (own->is_moved && node->op == FW_SUM)
        return finish_sum(in, graph, node, before[0]);
    if (own->is_moved)
        own->summed = node->op == FW_MATMUL
                          ? sum_product(graph, node)
                          : sum_step(graph, node, own, in->steps[before[own->through]].summed);
    return fw_graph_add(graph, *node);
}

const fw_graph *fw_move_matmul_sums(fw_arena *arena, const fw_graph *graph, fw_ranges ranges,
                                    fw_ints *followed) {
    mover in = {graph, FW_NEW(arena, step, graph->nodes.count)};
    return find_steps(arena, &in, ranges.low) ? fw_rebuild(arena, graph, move, &in, followed)
                                              : graph;
}
