/* A convolution as a matmul, for a plan that has no library of convolutions: the weights times a
 * matrix with a column for each window. */
#include "passes/unfold.h"

#include "graph/build.h"

static int pad(fw_graph *graph, const fw_node *convolution) {
    const int input = convolution->operands[0];
    fw_node padded = *fw_node_at(graph, input);
    fw_size starts[FW_MAX_RANK] = {{0}};
    bool pads = false;
    for (int axis = 2; axis < padded.shape.rank; axis++) {
        starts[axis] = fw_fixed(convolution->attributes.windows[axis].padding);
        padded.shape.extents[axis].fixed += 2 * starts[axis].fixed;
        pads |= starts[axis].fixed > 0;
    }
    if (!pads)
        return input;
    const int zeros =
        fw_add_view(graph, fw_add_constant(graph, &padded, 0), &padded.shape, NULL, fw_fixed(0));
    fw_node insert = {.op = FW_INSERT,
                      .dtype = padded.dtype,
                      .shape = padded.shape,
                      .operand_count = 2,
                      .origin = convolution->origin,
                      .operands = (int[]){zeros, input}};
    for (int axis = 2; axis < padded.shape.rank; axis++)
        insert.attributes.starts[axis] = starts[axis];
    return fw_add_like(graph, &padded, FW_COPY, fw_graph_add(graph, insert), 0);
}

/* Its axes are the samples, the channels, the places in a window, and the windows. `steps` gets
 * how far apart those are along each axis of space.
 *
 * With strides of 1, there is a window for every element up to the last that is wanted, even those
 * that straddle two lines. Each row of the matrix is then one run of the input, and quick to copy.
 */
static int windows_of(fw_graph *graph, const fw_node *convolution, fw_size *steps) {
    const int input = pad(graph, convolution);
    fw_shape shape = fw_node_at(graph, input)->shape;
    fw_size strides[FW_MAX_RANK];
    fw_shape_strides(&shape, strides);
    const int64_t rank = shape.rank, space = rank - 2;
    bool is_one_run = true;
    fw_size run = fw_fixed(1);
    for (int64_t axis = 2; axis < rank; axis++)
        is_one_run &= convolution->attributes.windows[axis].stride == 1;
    fw_shape_strides(&convolution->shape, steps);
    for (int64_t axis = 2; axis < rank; axis++) {
        const fw_window window = convolution->attributes.windows[axis];
        steps[axis] = is_one_run ? strides[axis] : steps[axis];
        const fw_size last = fw_size_subtract(convolution->shape.extents[axis], fw_fixed(1));
        run = fw_size_add(run, fw_size_multiply(last, steps[axis]));
        shape.extents[axis] = fw_fixed(window.size);
        shape.extents[axis + space] = convolution->shape.extents[axis];
        strides[axis + space] = fw_size_multiply(strides[axis], fw_fixed(window.stride));
        strides[axis] = fw_size_multiply(strides[axis], fw_fixed(window.dilation));
    }
    shape.rank += is_one_run ? 1 : space;
    if (is_one_run) {
        shape.extents[rank] = run;
        strides[rank] = fw_fixed(1);
    }
    steps[1] = run;
    steps[0] = fw_size_multiply(steps[1], convolution->shape.extents[1]);
    return fw_add_view(graph, input, &shape, strides, fw_fixed(0));
}

fw_node fw_unfold_convolution(fw_graph *graph, const fw_node *convolution, int operands[2],
                              fw_size steps[FW_MAX_RANK]) {
    const int windows = windows_of(graph, convolution, steps);
    const fw_size *extents = convolution->shape.extents;
    const int64_t groups = convolution->attributes.groups, outputs = extents[1].fixed / groups;
    const int64_t terms =
        fw_node_elements(graph, convolution->operands[1]).fixed / extents[1].fixed;
    const fw_size count = fw_size_multiply(extents[0], fw_fixed(groups));
    const fw_shape left = {3, {count, fw_fixed(outputs), fw_fixed(terms)}};
    const fw_shape each = {4, {extents[0], fw_fixed(groups), left.extents[1], left.extents[2]}};
    const fw_size strides[] = {fw_fixed(0), fw_fixed(outputs * terms), fw_fixed(terms),
                               fw_fixed(1)};
    const int weights = convolution->operands[1];
    /* With one group, every sample's matmul reads the weights where they lie. */
    operands[0] = groups == 1
                      ? fw_add_view(graph, weights, &left,
                                    (fw_size[]){strides[0], strides[2], strides[3]}, fw_fixed(0))
                      : fw_add_reshape(
                            graph, fw_add_view(graph, weights, &each, strides, fw_fixed(0)), &left);
    operands[1] =
        fw_add_reshape(graph, windows, &(fw_shape){3, {count, fw_fixed(terms), steps[1]}});
    return (fw_node){.op = FW_MATMUL,
                     .dtype = convolution->dtype,
                     .shape = {3, {count, fw_fixed(outputs), steps[1]}},
                     .operand_count = 2,
                     .origin = convolution->origin,
                     .operands = operands};
}
