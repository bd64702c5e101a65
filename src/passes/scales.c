/* A squeeze-and-excite scales each channel of each sample ahead of a convolution of one tap. Where
 * the images are larger than the weights, each sample gets scaled weights instead, and the scaled
 * images are never stored. */
#include "graph/build.h"
#include "lower/layout.h"
#include "passes/passes.h"
#include "skeletons/gemm/shape.h"

/* With fewer positions, a sample would leave much of its last tile empty. */
enum { FEWEST_POSITIONS = 512, POSITIONS_FOR_AN_OUTPUT = 4 };

typedef struct scaling {
    int images, scales; /* the second is a view, which is constant over space */
    int64_t positions;
} scaling;

/* Of a view with its channels last; or 0 unless it changes by sample, and not over space. */
static int64_t still_positions(const fw_node *view) {
    int64_t positions = view->op == FW_VIEW && !fw_size_is(view->attributes.strides[0], 0);
    for (int axis = 1; axis < view->shape.rank - 1; axis++)
        positions *= fw_size_is(view->attributes.strides[axis], 0) ||
                             fw_size_is(view->shape.extents[axis], 1)
                         ? fw_if_fixed(view->shape.extents[axis])
                         : 0;
    return positions;
}

/* Float16 has too little range: a small weight times a small scale would lose its digits. */
static scaling find_scaling(const fw_graph *graph, const fw_node *matmul, const int *uses) {
    const fw_gemm_shape shape = fw_gemm_shape_of(graph, matmul);
    int number = matmul->operands[0];
    bool is_private = uses[number] == 1;
    for (const fw_node *node = fw_node_at(graph, number);
         (node->op == FW_CAST && node->dtype == shape.dtype) || fw_is_reshape(graph, node);
         node = fw_node_at(graph, number)) {
        number = node->operands[0];
        is_private &= uses[number] == 1;
    }
    const fw_node *product = fw_node_at(graph, number);
    if (!is_private || product->op != FW_MUL || product->dtype != FW_F32 ||
        product->shape.rank < 3 || shape.dtype == FW_F16 || !fw_size_is(shape.count, 1) ||
        shape.n.varying || shape.k.varying || fw_is_exact_float32(graph, matmul) ||
        !fw_size_equal(product->shape.extents[product->shape.rank - 1], shape.k) ||
        (matmul->operand_count > 2 &&
         !fw_size_is(fw_viewed_operand(graph, matmul->operands[2]).strides[1], 0)))
        return (scaling){0};
    for (int side = 0; side < 2; side++) {
        scaling found = {fw_under_widenings(graph, product->operands[side]),
                         .scales = product->operands[!side]};
        if (fw_widens(graph, fw_node_at(graph, found.scales)))
            found.scales = fw_node_at(graph, found.scales)->operands[0];
        found.positions = still_positions(fw_node_at(graph, found.scales));
        if (found.positions >= fw_max(FEWEST_POSITIONS, POSITIONS_FOR_AN_OUTPUT * shape.n.fixed) &&
            fw_node_at(graph, found.images)->dtype == shape.dtype &&
            fw_size_equal(fw_node_elements(graph, found.images),
                          fw_shape_elements(&product->shape)))
            return found;
    }
    return (scaling){0};
}

static int scale_weights(fw_graph *graph, const fw_node *matmul, scaling found) {
    const fw_gemm_shape shape = fw_gemm_shape_of(graph, matmul);
    const fw_operand scales = fw_viewed_operand(graph, found.scales),
                     weights = fw_viewed_operand(graph, matmul->operands[1]);
    const fw_size samples = scales.shape.extents[0], none = fw_fixed(0),
                  positions = fw_fixed(found.positions);
    const fw_shape lines = {3, {samples, shape.n, shape.k}};
    const int factors[] = {
        fw_add_cast(graph,
                    fw_add_view(graph, weights.node, &lines,
                                (fw_size[]){none, weights.strides[2], weights.strides[1]},
                                weights.offset),
                    FW_F32),
        fw_add_cast(
            graph,
            fw_add_view(graph, scales.node, &lines,
                        (fw_size[]){scales.strides[0], none, scales.strides[scales.shape.rank - 1]},
                        scales.offset),
            FW_F32)};
    const int scaled =
        fw_add_cast(graph, fw_add_pointwise(graph, FW_MUL, FW_F32, factors), shape.dtype);
    fw_node batched = *matmul;
    batched.shape = (fw_shape){3, {samples, positions, shape.n}};
    int operands[3] = {
        fw_add_reshape(graph, found.images, &(fw_shape){3, {samples, positions, shape.k}}),
        fw_add_view(graph, scaled, &(fw_shape){3, {samples, shape.k, shape.n}},
                    (fw_size[]){fw_size_multiply(shape.n, shape.k), fw_fixed(1), shape.k}, none)};
    if (matmul->operand_count > 2) {
        const fw_operand bias = fw_viewed_operand(graph, matmul->operands[2]);
        operands[2] = fw_add_view(graph, bias.node, &batched.shape,
                                  (fw_size[]){none, none, bias.strides[2]}, bias.offset);
    }
    batched.operands = operands;
    return fw_add_reshape(graph, fw_graph_add(graph, batched), &matmul->shape);
}

typedef struct rewriting {
    const scaling *scalings;
    int *renamed;
} rewriting;

static int rewrite(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    (void)operands;
    const rewriting *in = state;
    const scaling found = in->scalings[number];
    return in->renamed[number] =
               found.positions
                   ? scale_weights(graph, node,
                                   (scaling){in->renamed[found.images], in->renamed[found.scales],
                                             found.positions})
                   : fw_graph_add(graph, *node);
}

const fw_graph *fw_scale_weights(fw_arena *arena, const fw_graph *graph,
                                 const fw_planning *planning) {
    const int *uses = fw_count_uses(arena, graph);
    scaling *scalings = FW_NEW(arena, scaling, graph->nodes.count);
    bool any = false;
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        if (uses[number] && fw_suits_tma_gemm(planning->target, graph, node, &planning->ranges))
            scalings[number] = find_scaling(graph, node, uses);
        any |= scalings[number].positions > 0;
    }
    rewriting in = {scalings, FW_NEW(arena, int, graph->nodes.count)};
    return any ? fw_rebuild(arena, graph, rewrite, &in, NULL) : graph;
}
