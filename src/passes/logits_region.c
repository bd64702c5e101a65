#include "passes/logits_region.h"
#include "graph/build.h"
#include "lower/layout.h"
#include "passes/products.h"
#include "passes/softmax.h"

typedef struct search {
    fw_arena *arena;
    const fw_graph *graph;
    fw_ranges ranges;
    fw_logits_region region;
} search;

static const fw_node *at(const search *in, int number) {
    return fw_node_at(in->graph, number);
}

static bool is_wide(const search *in, int number) {
    return in->region.nodes[number].role && in->region.nodes[number].width == in->region.classes;
}

static bool is_outside(const search *in, int number) {
    return in->region.nodes[number].role == FW_OUTSIDE;
}

/* The operand of a node that applies `op` to it and a constant, or FW_ABSENT. */
static int beside(const search *in, int number, fw_op op, int64_t constant) {
    for (int i = 0; number != FW_ABSENT && at(in, number)->op == op && i < 2; i++) {
        const fw_node *other = at(in, at(in, number)->operands[1 - i]);
        if (other->op == FW_CONSTANT && other->attributes.value.integer == constant)
            return at(in, number)->operands[i];
    }
    return FW_ABSENT;
}

/* Whether each position lies in its own row, as python/fusewright/ops/indexing.py writes that. */
static bool picks_from_own_row(const search *in, const fw_node *positions) {
    if (positions->op != FW_ADD)
        return false;
    const int64_t classes = in->region.classes;
    const int row = beside(in, beside(in, positions->operands[0], FW_ADD, 0), FW_MUL, classes);
    const int column = beside(in, positions->operands[1], FW_MUL, 1);
    return row != FW_ABSENT && at(in, row)->op == FW_IOTA &&
           fw_size_equal(fw_node_elements(in->graph, row), in->region.rows) &&
           beside(in, column, FW_CHECKED, classes) != FW_ABSENT;
}

static fw_row_role role_of_view(const search *in, int number, int64_t width) {
    const fw_node *view = at(in, number);
    const fw_size rows = in->region.rows, classes = fw_fixed(in->region.classes);
    const fw_stack matrix = {in->arena, in->graph, in->ranges,
                             (fw_size[]){fw_fixed(1), rows, fw_fixed(width)}};
    if (in->region.nodes[view->operands[0]].role != FW_ROW_BY_ROW)
        return FW_OUTSIDE;
    if (fw_shape_equal(&view->shape, &(fw_shape){3, {fw_fixed(1), classes, rows}}) &&
        is_wide(in, view->operands[0]) && fw_size_is(view->attributes.offset, 0) &&
        fw_size_is(view->attributes.strides[1], 1) &&
        fw_size_equal(view->attributes.strides[2], classes))
        return FW_TURNED;
    const bool spreads = width && in->region.nodes[view->operands[0]].width == 1 &&
                         fw_spread_by(&matrix, number) != FW_ABSENT;
    return spreads || fw_is_reshape(in->graph, view) ? FW_ROW_BY_ROW : FW_OUTSIDE;
}

static fw_row_role role_of_matmul(const search *in, const fw_node *matmul) {
    const int left = matmul->operands[0], right = matmul->operands[1];
    const fw_size *extents = at(in, left)->shape.extents;
    const fw_row_role roles[] = {in->region.nodes[left].role, in->region.nodes[right].role};
    if (matmul->operand_count > 2 || !fw_size_is(extents[0], 1) || (roles[0] && roles[1]))
        return FW_OUTSIDE;
    if (roles[0] == FW_ROW_BY_ROW && is_wide(in, left) &&
        fw_size_equal(extents[1], in->region.rows))
        return FW_ROW_BY_ROW;
    return roles[0] == FW_TURNED || (roles[1] == FW_ROW_BY_ROW && is_wide(in, right) &&
                                     fw_size_equal(extents[2], in->region.rows))
               ? FW_SUMS_ROWS
               : FW_OUTSIDE;
}

/* It may also reduce rows as wide that do not come from the logits, such as one-hot labels. */
static fw_row_role role_of_reduction(const search *in, const fw_node *reduction) {
    const fw_row_role given = in->region.nodes[reduction->operands[0]].role;
    fw_statistics found = {0};
    if (given != FW_OUTSIDE && given != FW_ROW_BY_ROW)
        return FW_OUTSIDE;
    if (fw_reduces_runs(in->graph, reduction, 1, &found) &&
        fw_size_is(found.rows, in->region.classes) && fw_size_equal(found.runs, in->region.rows))
        return FW_ROW_BY_ROW;
    return reduction->op == FW_SUM && is_wide(in, reduction->operands[0]) &&
                   fw_reduces_runs(in->graph, reduction, in->region.classes, &found) &&
                   fw_size_is(found.runs, 1)
               ? FW_SUMS_ROWS
               : FW_OUTSIDE;
}

static fw_row_role role_of(const search *in, int number, int64_t width) {
    const fw_node *node = at(in, number);
    const fw_row_node *nodes = in->region.nodes;
    if (node->op == FW_VIEW)
        return role_of_view(in, number, width);
    if (node->op == FW_MATMUL)
        return role_of_matmul(in, node);
    if (fw_is_reduce(node->op))
        return role_of_reduction(in, node);
    if (node->op == FW_GATHER)
        return nodes[node->operands[0]].role == FW_ROW_BY_ROW && is_wide(in, node->operands[0]) &&
                       is_outside(in, node->operands[1]) &&
                       picks_from_own_row(in, at(in, node->operands[1]))
                   ? FW_ROW_BY_ROW
                   : FW_OUTSIDE;
    unsigned roles = 0;
    for (int i = 0; fw_is_pointwise(node->op) && i < node->operand_count; i++)
        roles |= 1U << nodes[node->operands[i]].role;
    return (roles & ~(1U << FW_OUTSIDE)) == 1U << FW_ROW_BY_ROW ? FW_ROW_BY_ROW : FW_OUTSIDE;
}

static void assign_roles(const search *in, const int *uses) {
    for (int number = in->region.product; number < in->graph->nodes.count; number++) {
        fw_size width = {0};
        if (!fw_size_divide(fw_node_elements(in->graph, number), in->region.rows, &width))
            width = fw_fixed(0);
        fw_row_node *own = &in->region.nodes[number];
        own->width = fw_if_fixed(width);
        own->role = number == in->region.product ? FW_ROW_BY_ROW
                    : uses[number]               ? role_of(in, number, own->width)
                                                 : FW_OUTSIDE;
        if (own->role == FW_ROW_BY_ROW && !own->width)
            own->role = FW_OUTSIDE;
    }
}

/* Keeps what reads wide rows, what that needs, and the rounding of a product. Returns false if
 * something outside reads wide rows. */
static bool trim(const search *in, const int *uses) {
    fw_row_node *nodes = in->region.nodes;
    bool *stays = FW_NEW(in->arena, bool, in->graph->nodes.count), has_softmax = false;
    for (int i = 0; i < in->graph->outputs.count; i++)
        nodes[in->graph->outputs.items[i]].is_wanted = true;
    for (int number = in->graph->nodes.count - 1; number >= in->region.product; number--) {
        const fw_node *node = at(in, number);
        for (int i = 0; i < node->operand_count; i++)
            stays[number] |= is_wide(in, node->operands[i]) ||
                             (node->op == FW_CAST && at(in, node->operands[i])->op == FW_MATMUL);
        if (!stays[number])
            nodes[number].role = FW_OUTSIDE;
        if (is_wide(in, number) && nodes[number].is_wanted && nodes[number].role != FW_SUMS_ROWS)
            return false;
        has_softmax |= nodes[number].role && node->op == FW_PEAK;
        const bool is_live = uses[number] || node->op == FW_WRITE || node->op == FW_EXTERNAL;
        for (int i = 0; is_live && i < node->operand_count; i++)
            *(nodes[number].role ? &stays[node->operands[i]]
                                 : &nodes[node->operands[i]].is_wanted) = true;
    }
    return has_softmax;
}

/* Returns false if the region reads what comes of its own results, or what must keep its turn. */
static bool find_what_goes_first(const search *in) {
    bool *goes_first = in->region.goes_first;
    for (int number = in->graph->nodes.count - 1; number >= 0; number--) {
        const fw_node *node = at(in, number);
        const bool is_early = number < in->region.product;
        if (!is_early && goes_first[number] &&
            (!is_outside(in, number) || fw_ops[node->op].class == FW_CLASS_HOST ||
             fw_is_draw(node->op) || node->op == FW_SCATTER))
            return false;
        goes_first[number] |= is_early || node->op == FW_INPUT;
        for (int i = 0; i < node->operand_count; i++)
            goes_first[node->operands[i]] |=
                goes_first[number] ||
                (!is_outside(in, number) && is_outside(in, node->operands[i]));
    }
    return true;
}

fw_logits_region fw_find_logits_region(fw_arena *arena, const fw_graph *graph, fw_ranges ranges,
                                       int product) {
    const fw_size *extents = fw_node_at(graph, product)->shape.extents;
    search in = {arena,
                 graph,
                 ranges,
                 {product, extents[1], extents[2].fixed,
                  FW_NEW(arena, fw_row_node, graph->nodes.count),
                  FW_NEW(arena, bool, graph->nodes.count)}};
    const int *uses = fw_count_uses(arena, graph);
    assign_roles(&in, uses);
    if (!trim(&in, uses) || !find_what_goes_first(&in))
        in.region.nodes = NULL;
    return in.region;
}
