/* The steps that rearrange arrays, multiply matrices, and slide windows. */
#include "api/graphs.h"

static int add_reshape(const fw_request *request) {
    const fw_shape shape = fw_shape_given(request);
    if (!fw_size_equal(fw_shape_elements(&shape),
                       fw_node_elements(request->graph, request->arrays[0])))
        fw_throw(FW_INVALID, "the shape has another number of elements than the array");
    return fw_add_reshape(request->graph, request->arrays[0], &shape);
}

fw_array fw_graph_reshape(fw_graph *graph, fw_array x, int rank, const int64_t *shape) {
    return fw_take_step(__func__, add_reshape,
                        (fw_request){graph, NULL, {x}, 1, .rank = rank, .shape = shape});
}

static void swap(fw_size *sizes, int one, int other) {
    const fw_size held = sizes[one];
    sizes[one] = sizes[other];
    sizes[other] = held;
}

static int add_transpose(const fw_request *request) {
    fw_shape shape = fw_array_given(request, 0).shape;
    int one = fw_axis_given(&shape, request->axes[0]),
        other = fw_axis_given(&shape, request->axes[1]);
    fw_size strides[FW_MAX_RANK];
    fw_shape_strides(&shape, strides);
    swap(shape.extents, one, other);
    swap(strides, one, other);
    return fw_add_view(request->graph, request->arrays[0], &shape, strides, fw_fixed(0));
}

fw_array fw_graph_transpose(fw_graph *graph, fw_array x, int axis, int other_axis) {
    return fw_take_step(__func__, add_transpose,
                        (fw_request){graph, NULL, {x}, 1, .axes = {axis, other_axis}});
}

static int add_concatenation(const fw_request *request) {
    fw_graph *graph = request->graph;
    const fw_node first = fw_array_given(request, 0);
    fw_shape shape = fw_array_given(request, 1).shape;
    const int axis = fw_axis_given(&shape, request->axes[0]);
    const fw_size second = shape.extents[axis];
    shape.extents[axis] = first.shape.extents[axis];
    if (!fw_shape_equal(&shape, &first.shape))
        fw_throw(FW_INVALID, "the shapes differ along another axis");
    shape.extents[axis] = fw_size_add(shape.extents[axis], second);
    int operands[] = {
        fw_add_view(graph, fw_add_constant(graph, &first, 0), &shape, NULL, fw_fixed(0)), 0};
    fw_node insert = {.op = FW_INSERT,
                      .dtype = first.dtype,
                      .shape = shape,
                      .operand_count = 2,
                      .origin = FW_NO_ORIGIN,
                      .operands = operands};
    for (int i = 0; i < 2; i++) {
        operands[1] = request->arrays[i];
        operands[0] = fw_graph_add(graph, insert);
        insert.attributes.starts[axis] = first.shape.extents[axis];
    }
    return operands[0];
}

fw_array fw_graph_concatenate(fw_graph *graph, fw_array x, fw_array y, int axis) {
    return fw_take_step(__func__, add_concatenation,
                        (fw_request){graph, NULL, {x, y}, 2, .axes = {axis}});
}

/* As a stack of one matrix. A view stays one view, so that BLAS can read a transpose in place. */
static int stacked(fw_graph *graph, int array) {
    const fw_node node = *fw_node_at(graph, array);
    fw_shape leading = node.shape;
    const fw_size columns = leading.extents[--leading.rank];
    const fw_shape shape = {3, {fw_fixed(1), fw_shape_elements(&leading), columns}};
    if (node.op != FW_VIEW || node.shape.rank != 2)
        return fw_add_reshape(graph, array, &shape);
    const fw_size strides[] = {fw_fixed(0), node.attributes.strides[0], node.attributes.strides[1]};
    return fw_add_view(graph, node.operands[0], &shape, strides, node.attributes.offset);
}

static int add_matmul(const fw_request *request) {
    fw_graph *graph = request->graph;
    const fw_node left = fw_array_given(request, 0), right = fw_array_given(request, 1);
    const bool by_matrix = left.shape.rank >= 2 && right.shape.rank == 2;
    if (!by_matrix && (left.shape.rank != 3 || right.shape.rank != 3))
        fw_throw(FW_INVALID, "the ranks are 2 or more and 2, or 3 and 3");
    int operands[2];
    for (int i = 0; i < 2; i++)
        operands[i] = by_matrix ? stacked(graph, request->arrays[i]) : request->arrays[i];
    fw_shape shape = left.shape;
    shape.extents[shape.rank - 1] = right.shape.extents[right.shape.rank - 1];
    return fw_add_reshape(graph, fw_add_matmul(graph, operands, FW_NO_ORIGIN), &shape);
}

fw_array fw_graph_matmul(fw_graph *graph, fw_array x, fw_array y) {
    return fw_take_step(__func__, add_matmul, (fw_request){graph, NULL, {x, y}, .array_count = 2});
}

static fw_size slid_extent(fw_size extent, fw_window window, const fw_sliding *sliding, int axis) {
    const int32_t numbers[] = {window.size, window.stride, window.padding, window.dilation,
                               sliding->output_padding[axis]};
    for (int i = 0; i < FW_COUNT(numbers); i++)
        if (numbers[i] < 0 || numbers[i] > FW_MAX_WINDOW_NUMBER || !window.size || extent.varying ||
            extent.fixed > FW_MAX_WINDOW_NUMBER)
            fw_throw(FW_INVALID, "along axis %d of space, a count is out of range", axis);
    const int64_t reach = fw_window_span(window) - 2 * (int64_t)window.padding;
    const int64_t length = sliding->transposed
                               ? (extent.fixed - 1) * window.stride + reach + numbers[4]
                           : extent.fixed < reach ? 0
                                                  : (extent.fixed - reach) / window.stride + 1;
    if (length < 1)
        fw_throw(FW_INVALID, "along axis %d of space, the window does not fit", axis);
    return fw_fixed(length);
}

static fw_node slid(const fw_request *request, fw_op op, const fw_sliding *sliding) {
    const fw_node x = fw_array_given(request, 0);
    if (x.shape.rank < 3 || x.shape.rank > FW_MAX_WINDOW_RANK)
        fw_throw(FW_INVALID, "the array has a batch, channels and one to three axes of space");
    fw_node node = {.op = op,
                    .dtype = x.dtype,
                    .shape = x.shape,
                    .attributes.windows = {FW_STILL_WINDOW, FW_STILL_WINDOW},
                    .operand_count = request->array_count,
                    .origin = FW_NO_ORIGIN,
                    .operands = request->arrays};
    for (int axis = 0; axis + 2 < x.shape.rank; axis++) {
        const fw_window window = {
            sliding->size[axis], sliding->stride[axis] ? sliding->stride[axis] : 1,
            sliding->padding[axis], sliding->dilation[axis] ? sliding->dilation[axis] : 1};
        node.attributes.windows[axis + 2] = window;
        node.shape.extents[axis + 2] =
            slid_extent(x.shape.extents[axis + 2], window, sliding, axis);
    }
    return node;
}

static int add_convolution(const fw_request *request) {
    const fw_shape weights = fw_array_given(request, 1).shape;
    fw_sliding sliding = request->sliding ? *request->sliding : (fw_sliding){0};
    if (sliding.groups < 0 || sliding.groups > FW_MAX_WINDOW_NUMBER ||
        weights.rank != fw_array_given(request, 0).shape.rank)
        fw_throw(FW_INVALID, "the groups are out of range, or the weights have another rank");
    for (int axis = 0; axis < FW_SPACE; axis++) {
        int64_t size = weights.extents[axis + 2].fixed;
        sliding.size[axis] = size > FW_MAX_WINDOW_NUMBER ? 0 : (int32_t)size;
    }
    fw_node node = slid(request, FW_CONVOLUTION, &sliding);
    node.dtype = fw_dtypes[node.dtype].held_as;
    node.attributes.groups = sliding.groups ? sliding.groups : 1;
    node.attributes.transposed = sliding.transposed != 0;
    node.shape.extents[1] =
        sliding.transposed ? fw_size_multiply(weights.extents[1], fw_fixed(node.attributes.groups))
                           : weights.extents[0];
    return fw_graph_add(request->graph, node);
}

fw_array fw_graph_convolve(fw_graph *graph, fw_array x, fw_array weights,
                           const fw_sliding *sliding) {
    return fw_take_step(__func__, add_convolution,
                        (fw_request){graph, NULL, {x, weights}, 2, .sliding = sliding});
}

static bool is_plain_pool(fw_op op) {
    return op == FW_MAX_POOL || op == FW_MIN_POOL || op == FW_SUM_POOL;
}

static int add_pool(const fw_request *request) {
    if (!request->sliding || request->sliding->transposed)
        fw_throw(FW_INVALID, "a pool has a window, and is not transposed");
    const fw_op op = fw_op_named(request->name, is_plain_pool);
    return fw_graph_add(request->graph, slid(request, op, request->sliding));
}

fw_array fw_graph_pool(fw_graph *graph, const char *op, fw_array x, const fw_sliding *sliding) {
    return fw_take_step(__func__, add_pool, (fw_request){graph, op, {x}, 1, .sliding = sliding});
}
