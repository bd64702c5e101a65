/* The gradient of a convolution's weights, as a matmul whose terms are the windows: the result's
 * gradient, transposed, times the input's patches. */
#include "graph/build.h"
#include "passes/passes.h"
#include "passes/patch_inputs.h"

static int multiply(const fw_planning *planning, fw_graph *graph, const fw_node *node) {
    const fw_shape given = fw_node_at(graph, node->operands[1])->shape;
    const int64_t last = given.rank - 1;
    const fw_size outputs = given.extents[last], none = fw_fixed(0), one = fw_fixed(1);
    fw_factors in = {node->operands[0], FW_NO_WEIGHTS, .groups = 1, .band = 1};
    fw_size windows = given.extents[0];
    for (int axis = 1; axis < last; axis++) {
        in.windows[axis] = node->attributes.windows[axis];
        in.phases[axis] = 1;
        in.counts[axis] = given.extents[axis].fixed;
        windows = fw_size_multiply(windows, given.extents[axis]);
    }
    const int64_t channels = fw_lay_out_factors(planning, graph, &in);
    const int plain =
        fw_as_plain_factor(graph, &in, &(fw_shape){3, {one, windows, fw_fixed(channels)}});

    /* TMA gives each tap whole boxes of channels. */
    const int64_t box = FW_BOX_LINE_BYTES / 2;
    int64_t n = plain >= 0 ? channels : fw_ceil_divide(channels, box) * box;
    fw_size strides[FW_MAX_RANK];
    strides[last] = one;
    for (int64_t axis = last - 1; axis > 0; axis--) {
        strides[axis] = fw_fixed(in.folds[axis] ? in.folds[axis] : n);
        n *= in.windows[axis].size;
    }
    strides[0] = fw_fixed(n);

    const int lines =
        fw_in_lines(planning, graph,
                    fw_add_reshape(graph, node->operands[1], &(fw_shape){2, {windows, outputs}}));
    const int factors[] = {
        fw_add_view(graph, lines, &(fw_shape){3, {one, outputs, windows}},
                    (fw_size[]){none, one, outputs}, none),
        plain >= 0
            ? plain
            : fw_add_patches(graph, &in, &(fw_shape){3, {one, windows, strides[0]}}, node->origin)};
    const fw_node matmul = {
        FW_MATMUL,    FW_F32, {3, {one, outputs, strides[0]}}, .operand_count = FW_FACTORS,
        node->origin, factors};
    return fw_add_view(graph, fw_graph_add(graph, matmul), &node->shape, strides, none);
}

static bool suits_tma(const fw_planning *planning, const fw_graph *graph, const fw_node *node) {
    const fw_node *input = fw_node_at(graph, node->operands[0]);
    const fw_size elements = fw_node_elements(graph, node->operands[1]);
    const int64_t outputs = node->shape.extents[0].fixed;
    bool suits = fw_gpu_of(planning->target)->is_hopper && fw_dtypes[input->dtype].bytes == 2 &&
                 outputs * 2 % FW_VECTOR_BYTES == 0 &&
                 fw_size_at(elements, planning->ranges.high) / outputs <= FW_MOST_WINDOWS;
    for (int axis = 1; axis < node->shape.rank - 1; axis++)
        suits &= fw_tma_walks(node->attributes.windows[axis], node->shape.rank,
                              input->shape.extents[axis]);
    return suits;
}

static int rewrite(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    (void)number;
    (void)operands;
    if (node->op != FW_WEIGHT_GRADIENT)
        return fw_graph_add(graph, *node);
    if (!suits_tma(state, graph, node))
        fw_throw(FW_INVALID, "weight_gradient: this device has no kernel for its dtype and sizes");
    return multiply(state, graph, node);
}

const fw_graph *fw_multiply_weight_gradients(fw_arena *arena, const fw_graph *graph,
                                             const fw_planning *planning) {
    bool any = false;
    for (int number = 0; number < graph->nodes.count; number++)
        any |= fw_node_at(graph, number)->op == FW_WEIGHT_GRADIENT;
    fw_planning own = *planning;
    return any ? fw_rebuild(arena, graph, rewrite, &own, NULL) : graph;
}
