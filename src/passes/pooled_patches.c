/* A pool of two by two after a convolution. The patches are reordered so that each square's four
 * follow each other. The pool then combines rows of one tile, and can join the epilogue. */
#include "graph/build.h"
#include "lower/layout.h"
#include "passes/passes.h"
#include "passes/patch_inputs.h"

enum {
    IMAGE_RANK = 4,
    MOST_NODES = 64,
    /* With fewer, a tile's K may have to be split, which a pool does not allow. */
    FEWEST_RESULTS = 1 << 20
};

typedef struct pooling {
    const fw_planning *planning;
    const fw_graph *graph;
    const int *uses;
    int *renamed;
    bool changed;
} pooling;

static bool has_squares(const fw_graph *graph, const fw_node *pool) {
    bool has = (pool->op == FW_MAX_POOL || pool->op == FW_SUM_POOL) &&
               pool->shape.rank == IMAGE_RANK && pool->dtype == FW_F32;
    for (int axis = 0; has && axis < IMAGE_RANK; axis++) {
        const fw_node *operand = fw_node_at(graph, pool->operands[0]);
        const fw_window window = pool->attributes.windows[axis];
        has = axis % 3 == 0 ? fw_pool_keeps(pool, operand, axis)
                            : window.size == 2 && window.stride == 2 && !window.padding &&
                                  window.dilation == 1 && !operand->shape.extents[axis].varying &&
                                  fw_size_is(pool->shape.extents[axis],
                                             operand->shape.extents[axis].fixed / 2);
    }
    return has;
}

static bool keeps_places(const fw_graph *graph, const fw_node *node) {
    return fw_is_pointwise(node->op) || fw_is_reshape(graph, node);
}

/* The last matmul that a node comes from in its own places, or -1. */
static int find_product(const fw_graph *graph, int number, int *budget) {
    const fw_node *node = fw_node_at(graph, number);
    int last = node->op == FW_MATMUL ? number : -1;
    for (int i = 0; keeps_places(graph, node) && i < node->operand_count && --*budget > 0; i++)
        last = (int)fw_max(last, find_product(graph, node->operands[i], budget));
    return last;
}

static bool suits(const pooling *in, const fw_node *product, const fw_shape *images) {
    const fw_node *patches = fw_node_at(in->graph, product->operands[0]);
    if (patches->op != FW_PATCHES || !fw_size_is(product->shape.extents[0], 1) ||
        !fw_size_equal(product->shape.extents[2], images->extents[IMAGE_RANK - 1]))
        return false;
    const fw_attributes *own = &patches->attributes;
    const fw_shape *input = &fw_node_at(in->graph, patches->operands[0])->shape;
    bool does = input->rank == IMAGE_RANK && own->groups == 1 && !own->transposed &&
                (in->planning->preference == FW_PREFER_CHANNELS_LAST ||
                 fw_size_at(fw_shape_elements(images), in->planning->ranges.low) >= FEWEST_RESULTS);
    for (int axis = 1; does && axis < IMAGE_RANK - 1; axis++)
        does =
            fw_size_equal(own->starts[axis], images->extents[axis]) &&
            fw_tma_walks(fw_pair_of_windows(own->windows[axis]), IMAGE_RANK, input->extents[axis]);
    return does;
}

/* Lists the product and what follows it, if all of that leads to the pool alone. */
static bool list_epilogue(const pooling *in, fw_arena *arena, int product, int pool,
                          fw_ints *nodes) {
    int uses = in->uses[product];
    FW_PUSH(arena, *nodes, product);
    for (int number = product + 1; number <= pool && nodes->count < MOST_NODES; number++) {
        const fw_node *node = fw_node_at(in->graph, number);
        int inner = 0;
        for (int i = 0; in->uses[number] && i < node->operand_count; i++)
            inner += fw_ints_find(nodes, node->operands[i]) >= 0;
        if (number == pool)
            return uses == inner;
        if (inner && keeps_places(in->graph, node)) {
            uses += in->uses[number] - inner;
            FW_PUSH(arena, *nodes, number);
        }
    }
    return false;
}

/* A node that has an element for each of the images', in the order of the squares. */
static int view_in_squares(fw_graph *graph, int node, const fw_shape *images,
                           const fw_shape *squares) {
    if (!fw_node_at(graph, node)->shape.rank)
        return node;
    fw_size from[FW_MAX_RANK];
    fw_shape_strides(images, from);
    const fw_size two = fw_fixed(2);
    const fw_size strides[] = {
        from[0], fw_size_multiply(from[1], two), fw_size_multiply(from[2], two), from[1], from[2],
        from[3]};
    return fw_add_view(graph, node, squares, strides, fw_fixed(0));
}

static int multiply_in_squares(const pooling *in, fw_graph *graph, int product,
                               const fw_shape *squares) {
    fw_node matmul = *fw_node_at(graph, in->renamed[product]);
    int operands[3] = {0, matmul.operands[1]};
    fw_node patches = *fw_node_at(graph, matmul.operands[0]);
    fw_size_divide(fw_shape_elements(squares), matmul.shape.extents[2], &matmul.shape.extents[1]);
    patches.shape.extents[1] = matmul.shape.extents[1];
    patches.attributes.axes = FW_POOLED_ROWS;
    for (int axis = 1; axis < IMAGE_RANK - 1; axis++)
        patches.attributes.starts[axis] = squares->extents[axis];
    operands[0] = fw_graph_add(graph, patches);
    if (matmul.operand_count > 2) {
        const fw_operand bias = fw_viewed_operand(graph, matmul.operands[2]);
        operands[2] = fw_add_view(graph, bias.node, &matmul.shape, bias.strides, bias.offset);
    }
    matmul.operands = operands;
    return fw_add_reshape(graph, fw_graph_add(graph, matmul), squares);
}

static int pool_rows(const pooling *in, fw_graph *graph, const fw_node *pool,
                     const fw_ints *nodes) {
    const fw_shape images = fw_node_at(graph, pool->operands[0])->shape;
    const fw_size *extents = pool->shape.extents, two = fw_fixed(2);
    const fw_shape squares = {6, {extents[0], extents[1], extents[2], two, two, extents[3]}};
    int made[MOST_NODES] = {multiply_in_squares(in, graph, *nodes->items, &squares)};
    for (int n = 1; n < nodes->count; n++) {
        fw_node node = *fw_node_at(in->graph, nodes->items[n]);
        int operands[3] = {0};
        for (int i = 0; i < node.operand_count; i++) {
            const int place = fw_ints_find(nodes, node.operands[i]);
            operands[i] = place >= 0 ? made[place]
                                     : view_in_squares(graph, in->renamed[node.operands[i]],
                                                       &images, &squares);
        }
        node.shape = squares;
        node.operands = operands;
        made[n] = node.op == FW_VIEW ? *operands : fw_graph_add(graph, node);
    }
    fw_node rows = {pool->op,
                    pool->dtype,
                    {3, {[1] = fw_fixed(FW_POOLED_ROWS), extents[3]}},
                    .attributes.windows = {FW_STILL_WINDOW,
                                           {FW_POOLED_ROWS, FW_POOLED_ROWS, 0, 1},
                                           FW_STILL_WINDOW},
                    .operand_count = 1,
                    pool->origin};
    fw_size_divide(fw_shape_elements(&pool->shape), extents[3], &rows.shape.extents[0]);
    const int terms = fw_add_reshape(graph, made[nodes->count - 1], &rows.shape);
    rows.shape.extents[1] = fw_fixed(1);
    rows.operands = &terms;
    return fw_add_reshape(graph, fw_graph_add(graph, rows), &pool->shape);
}

static int rewrite(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    (void)operands;
    pooling *in = state;
    const fw_node *old = fw_node_at(in->graph, number);
    int budget = 4 * MOST_NODES;
    const int product = in->uses[number] && has_squares(in->graph, old)
                            ? find_product(in->graph, old->operands[0], &budget)
                            : -1;
    fw_ints nodes = {0};
    const bool joins = product >= 0 &&
                       suits(in, fw_node_at(in->graph, product),
                             &fw_node_at(in->graph, old->operands[0])->shape) &&
                       list_epilogue(in, graph->arena, product, number, &nodes);
    in->changed |= joins;
    return in->renamed[number] =
               joins ? pool_rows(in, graph, node, &nodes) : fw_graph_add(graph, *node);
}

const fw_graph *fw_pool_patches(fw_arena *arena, const fw_graph *graph,
                                const fw_planning *planning) {
    bool has_pools = false, has_patches = false;
    for (int number = 0; number < graph->nodes.count; number++) {
        has_pools |= has_squares(graph, fw_node_at(graph, number));
        has_patches |= fw_node_at(graph, number)->op == FW_PATCHES;
    }
    if (!has_pools || !has_patches)
        return graph;
    /* Views that undo each other would hide the way from a product to its pool. */
    const fw_graph *simple = fw_simplify(arena, graph, NULL);
    pooling in = {planning, simple, fw_count_uses(arena, simple),
                  FW_NEW(arena, int, simple->nodes.count), false};
    const fw_graph *pooled = fw_rebuild(arena, simple, rewrite, &in, NULL);
    return in.changed ? pooled : graph;
}
