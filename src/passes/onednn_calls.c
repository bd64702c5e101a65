#include "passes/onednn_calls.h"

#include "graph/build.h"
#include "passes/twins.h"

/* With a larger result, there are rows enough that BLAS's reordering of the weights costs little.
 */
enum { MOST_SUMS_OF_RUNS = 1 << 24 };

int64_t fw_cut_product(const fw_graph *graph, const fw_ranges *ranges, int right,
                       fw_gemm_call *call) {
    const int64_t runs = fw_count_runs(call->k.fixed, 1, FW_LONGEST_PRODUCT_RUN);
    if (!fw_size_is(call->count, 1) || !fw_has_dense_runs(call) || runs < 2 ||
        fw_node_at(graph, right)->op != FW_INPUT ||
        fw_size_at(call->m, ranges->high) > MOST_SUMS_OF_RUNS / runs / call->n.fixed)
        return 1;
    call->count = fw_fixed(runs);
    call->left.stride = call->k = fw_fixed(call->k.fixed / runs);
    call->right.stride =
        call->right.is_transposed ? call->k : fw_size_multiply(call->k, call->right.pitch);
    call->is_side_by_side = true;
    return runs;
}

/* Its fast kernels want the input dense, with the channels last. It takes no weights that repeat.
 */
int64_t fw_lay_out_for_onednn(fw_graph *graph, const fw_planning *planning,
                              const fw_node *convolution, fw_library_call *call, int *reads) {
    const int input = convolution->operands[0];
    const int weights = fw_add_cast(graph, convolution->operands[1], FW_F32);
    call->operands[0].shape = fw_node_at(graph, input)->shape;
    call->operands[1] = fw_viewed_operand(graph, weights);
    for (int axis = 0; axis < convolution->shape.rank; axis++)
        if (!fw_is_at_most(fw_fixed(1), call->operands[1].strides[axis], &planning->ranges) &&
            !fw_size_is(call->operands[1].shape.extents[axis], 1))
            call->operands[1] = fw_dense_operand(graph, weights);
    reads[0] = fw_add_cast(graph, fw_move_channels(graph, input, false), FW_F32);
    reads[1] = call->operands[1].node;
    return call->runs = fw_onednn_runs(planning, graph, convolution);
}

int fw_add_runs(fw_graph *graph, int result, int64_t runs) {
    const fw_node stored = *fw_node_at(graph, result);
    const fw_size columns = fw_fixed(stored.shape.extents[stored.shape.rank - 1].fixed / runs);
    fw_shape apart = stored.shape;
    apart.extents[apart.rank - 1] = fw_fixed(runs);
    apart.extents[apart.rank++] = columns;
    return fw_add_reduction(graph, FW_SUM, fw_add_reshape(graph, result, &apart),
                            INT64_C(1) << (apart.rank - 2), stored.origin);
}
