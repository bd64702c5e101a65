#include "passes/twins.h"

#include "graph/build.h"
#include "lower/group.h"

/* The axis that comes to lie at `axis`, when so many after the first move to the end. */
static int64_t moved_axis(int64_t axis, int64_t rank, int64_t count) {
    return axis ? (axis - 1 + count) % (rank - 1) + 1 : 0;
}

int fw_view_as_twin(fw_graph *graph, int node, int channel_axes) {
    const fw_operand given = fw_viewed_operand(graph, node);
    fw_operand moved = given;
    for (int64_t axis = 0; axis < given.shape.rank; axis++) {
        const int64_t from = moved_axis(axis, given.shape.rank, channel_axes);
        moved.shape.extents[axis] = given.shape.extents[from];
        moved.strides[axis] = given.strides[from];
    }
    return fw_add_view(graph, given.node, &moved.shape, moved.strides, given.offset);
}

int fw_view_of_twin(fw_graph *graph, fw_twin twin) {
    const int space_axes = (int)fw_node_at(graph, twin.node)->shape.rank - 1 - twin.channel_axes;
    return fw_view_as_twin(graph, twin.node, space_axes);
}

int fw_move_channels(fw_graph *graph, int node, bool undoes) {
    return undoes ? fw_view_of_twin(graph, (fw_twin){node, 1}) : fw_view_as_twin(graph, node, 1);
}

int fw_add_twin(fw_graph *graph, const fw_node *node, int channel_axes, const int *operands) {
    fw_node twin = *node;
    twin.operands = operands;
    for (int64_t axis = 0; axis < node->shape.rank; axis++) {
        const int64_t from = moved_axis(axis, node->shape.rank, channel_axes);
        twin.shape.extents[axis] = node->shape.extents[from];
        twin.attributes.starts[axis] = node->attributes.starts[from];
        if (fw_is_pool(node->op))
            twin.attributes.windows[axis] = node->attributes.windows[from];
    }
    return fw_graph_add(graph, twin);
}

int fw_reduce_twin(fw_graph *graph, const fw_node *reduction, fw_twin twin) {
    const int64_t rank = fw_node_at(graph, twin.node)->shape.rank,
                  given = reduction->attributes.axes;
    if (reduction->dtype == FW_I64)
        return -1;
    int64_t axes = 0;
    fw_size stride = fw_fixed(1), strides[FW_MAX_RANK] = {{0}};
    for (int64_t axis = rank - 1; axis >= 0; axis--) {
        const int64_t own = moved_axis(axis, rank, twin.channel_axes);
        axes |= (given >> own & 1) << axis;
        if (given >> own & 1)
            continue;
        strides[__builtin_popcountll((uint64_t)(~given & ((INT64_C(1) << own) - 1)))] = stride;
        stride = fw_size_multiply(stride, fw_node_at(graph, twin.node)->shape.extents[axis]);
    }
    const int reduced = fw_add_reduction(graph, reduction->op, twin.node, axes, reduction->origin);
    const int64_t channels = (INT64_C(2) << twin.channel_axes) - 2;
    const int64_t space = (INT64_C(1) << rank) - 2 - channels;
    return (given & channels) == channels || (given & space) == space
               ? reduced
               : fw_add_view(graph, reduced, &reduction->shape, strides, fw_fixed(0));
}

/* What an axis of a view runs through. One that stays in its place may count as any. */
typedef enum digit { SAMPLES, CHANNELS, SPACE, STILL } digit;

static int count_channel_axes(const digit *digits, int rank) {
    int count = 1;
    bool has_space = false, is_ordered = rank > 2 && (digits[0] == SAMPLES || digits[0] == STILL);
    for (int axis = 1; axis < rank; axis++) {
        is_ordered &= digits[axis] != SAMPLES && !(digits[axis] == CHANNELS && has_space);
        count = digits[axis] == CHANNELS ? axis : count;
        has_space |= digits[axis] == SPACE;
    }
    return is_ordered && has_space && digits[1] != SPACE ? count : 0;
}

int fw_view_through_twin(fw_graph *graph, const fw_node *view, fw_twin twin, int *channel_axes) {
    const fw_shape whole = fw_node_at(graph, twin.node)->shape;
    int64_t space = 1, channels = 1;
    for (int64_t axis = 1; axis < whole.rank; axis++)
        *(axis + twin.channel_axes < whole.rank ? &space : &channels) *=
            fw_if_fixed(whole.extents[axis]);
    const int64_t sample = space * channels, offset = view->attributes.offset.fixed;
    if (!sample || view->attributes.offset.varying)
        return -1;
    const int64_t position = offset % space, channel = offset % sample / space;
    /* The last position and the last channel that the view reaches. */
    int64_t last[] = {[CHANNELS] = channel, [SPACE] = position};
    digit digits[FW_MAX_RANK] = {0};
    fw_size strides[FW_MAX_RANK] = {{0}};
    for (int axis = 0; axis < view->shape.rank; axis++) {
        const fw_size extent = view->shape.extents[axis], stride = view->attributes.strides[axis];
        const int64_t step = stride.fixed;
        digits[axis] = fw_size_is(extent, 1) || fw_size_is(stride, 0) ? STILL
                       : step % sample == 0                           ? SAMPLES
                       : step % space == 0                            ? CHANNELS
                                                                      : SPACE;
        if (digits[axis] == STILL)
            continue;
        if (stride.varying || step < 0 || (digits[axis] != SAMPLES && extent.varying))
            return -1;
        const int64_t places = digits[axis] == CHANNELS ? step / space : step;
        last[digits[axis]] += (extent.fixed - 1) * places;
        strides[axis] = fw_fixed(digits[axis] == SPACE ? places * channels : places);
    }
    if (last[CHANNELS] >= channels || last[SPACE] >= space)
        return -1;
    *channel_axes = count_channel_axes(digits, (int)view->shape.rank);
    return fw_add_view(graph, twin.node, &view->shape, strides,
                       fw_fixed(offset - offset % sample + position * channels + channel));
}
