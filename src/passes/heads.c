/* Where a view puts the heads of each position together, attention stores its result that way. */
#include "graph/build.h"
#include "lower/layout.h"
#include "passes/passes.h"

typedef struct gathering {
    const fw_graph *graph;
    fw_size *heads;  /* for a result that is to change, how many lie together */
    int *view_of;    /* and the view that asks for it */
    int *stored_for; /* for a result, the new node that holds it */
} gathering;

static bool has_heads(const fw_node *node) {
    return (fw_is_attention(node->op) || node->op == FW_COMPANION) && node->shape.rank == 4;
}

/* The view of [batch, lines, heads, width] that gives the matrices in their order. */
static fw_node by_matrices(const fw_shape *stored) {
    const fw_size *extents = stored->extents;
    fw_size dense[FW_MAX_RANK];
    fw_shape_strides(stored, dense);
    return (fw_node){.shape = {4, {extents[0], extents[2], extents[1], extents[3]}},
                     .attributes.strides = {dense[0], dense[2], dense[1], dense[3]}};
}

static bool gather_heads(const fw_node *result, fw_size heads, fw_shape *stored) {
    *stored = result->shape;
    stored->extents[2] = heads;
    return fw_size_divide(result->shape.extents[0], heads, &stored->extents[0]);
}

/* How many heads the view puts together, or 0. */
static fw_size heads_in(const fw_graph *graph, const fw_node *view, const fw_node *result) {
    fw_node inverse;
    fw_shape stored;
    if (!fw_size_is(result->shape.extents[2], 1) || !fw_invert_view(graph, view, &inverse) ||
        inverse.shape.rank < 3 || inverse.shape.rank > 4)
        return fw_fixed(0);
    const int64_t skipped = 4 - inverse.shape.rank;
    const fw_size heads = inverse.shape.extents[1 - skipped];
    bool does = gather_heads(result, heads, &stored);
    const fw_node wanted = by_matrices(&stored);
    for (int axis = 0; axis < inverse.shape.rank; axis++)
        does &= fw_size_equal(inverse.shape.extents[axis], wanted.shape.extents[axis + skipped]) &&
                fw_size_equal(inverse.attributes.strides[axis],
                              wanted.attributes.strides[axis + skipped]);
    return does ? heads : fw_fixed(0);
}

static int rewrite(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    const gathering *in = state;
    const fw_node *old = fw_node_at(in->graph, number);
    const int under = old->op == FW_VIEW ? fw_under_reshapes(in->graph, old->operands[0]) : number;
    if (under != number && in->view_of[under] == number)
        return fw_add_reshape(graph, in->stored_for[under], &node->shape);
    if (node->op == FW_COMPANION)
        operands[0] = in->stored_for[old->operands[0]];
    if (!in->view_of[number])
        return in->stored_for[number] = fw_graph_add(graph, *node);
    gather_heads(old, in->heads[number], &node->shape);
    in->stored_for[number] = fw_graph_add(graph, *node);
    const fw_node view = by_matrices(&node->shape);
    return fw_add_reshape(graph,
                          fw_add_view(graph, in->stored_for[number], &view.shape,
                                      view.attributes.strides, fw_fixed(0)),
                          &old->shape);
}

const fw_graph *fw_gather_heads(fw_arena *arena, const fw_graph *graph) {
    const int count = graph->nodes.count;
    const int *uses = fw_count_uses(arena, graph);
    gathering in = {graph, FW_NEW(arena, fw_size, count), FW_NEW(arena, int, count),
                    FW_NEW(arena, int, count)};
    int *readers = FW_NEW(arena, int, count);
    bool any = false;
    for (int i = 0; i < graph->outputs.count; i++)
        readers[fw_under_reshapes(graph, graph->outputs.items[i])]++;
    for (int number = 0; number < count; number++) {
        const fw_node *view = fw_node_at(graph, number);
        const int result =
            view->op == FW_VIEW ? fw_under_reshapes(graph, view->operands[0]) : number;
        if (result == number || !uses[number] || !has_heads(fw_node_at(graph, result)) ||
            in.view_of[result] || readers[result])
            continue;
        in.heads[result] = heads_in(graph, view, fw_node_at(graph, result));
        in.view_of[result] = fw_size_is(in.heads[result], 0) ? 0 : number;
        any |= in.view_of[result] != 0;
    }
    return any ? fw_rebuild(arena, graph, rewrite, &in, NULL) : graph;
}
