#include "passes/patch_inputs.h"

#include "graph/build.h"
#include "lower/layout.h"

enum {
    /* TMA's limits, for volumes. */
    LONGEST_STRIDE = 8,
    LONGEST_SPAN = 15,
    MOST_STACKED_CHANNELS = 24
};

static int64_t round_up(int64_t count, int64_t multiple) {
    return fw_ceil_divide(count, multiple) * multiple;
}

bool fw_tma_walks(fw_window window, int64_t rank, fw_size extent) {
    const int64_t longest = rank == FW_MAX_WINDOW_RANK ? LONGEST_SPAN : 8 * LONGEST_SPAN;
    return fw_if_fixed(extent) && extent.fixed <= FW_MOST_WINDOWS &&
           window.stride <= LONGEST_STRIDE && window.padding >= 0 &&
           fw_window_span(window) <= longest && window.padding <= longest;
}

/* With zeros up to `shape`, and `before` of them ahead along an axis. */
static int pad(fw_graph *graph, int node, const fw_shape *shape, int64_t axis, int64_t before) {
    fw_node insert = *fw_node_at(graph, node);
    if (fw_shape_equal(&insert.shape, shape))
        return node;
    const int zeros =
        fw_add_view(graph, fw_add_constant(graph, &insert, 0), shape, NULL, fw_fixed(0));
    insert = (fw_node){FW_INSERT,          insert.dtype,  *shape,
                       .operand_count = 2, insert.origin, (int[]){zeros, node}};
    insert.attributes.starts[axis] = fw_fixed(before);
    return fw_graph_add(graph, insert);
}

static int pad_last_axis(fw_graph *graph, int node, int64_t extent) {
    fw_shape shape = fw_node_at(graph, node)->shape;
    shape.extents[shape.rank - 1] = fw_fixed(extent);
    return pad(graph, node, &shape, 0, 0);
}

static int copy_of(fw_graph *graph, int node) {
    const fw_node model = *fw_node_at(graph, node);
    return fw_add_like(graph, &model, FW_COPY, node, 0);
}

int fw_in_lines(const fw_planning *planning, fw_graph *graph, int node) {
    const fw_operand operand = fw_viewed_operand(graph, node);
    const fw_node *owner =
        fw_node_at(graph, fw_buffer_owner(graph, fw_under_reshapes(graph, operand.node)));
    const int64_t last = operand.shape.rank - 1;
    bool fits = fw_size_is(operand.strides[last], 1) &&
                (owner->op != FW_INPUT || owner->attributes.alignment == FW_VECTOR_BYTES) &&
                fw_suits_tma(operand.offset, owner->dtype, &planning->ranges);
    for (int axis = 0; axis < last; axis++)
        fits &= fw_size_is(operand.shape.extents[axis], 1) ||
                (fw_suits_tma(operand.strides[axis], owner->dtype, &planning->ranges) &&
                 !fw_size_is(operand.strides[axis], 0) && !(axis && operand.strides[axis].varying));
    return fits ? node : copy_of(graph, node);
}

/* For an image, `count` lines, each with the channels of the lines under its window. */
static int stack_lines(fw_graph *graph, int node, fw_window window, int64_t count) {
    const fw_operand from = fw_viewed_operand(graph, node);
    const fw_size *extents = from.shape.extents, *strides = from.strides;
    const fw_shape apart = {
        5, {extents[0], fw_fixed(count), extents[2], fw_fixed(window.size), extents[3]}};
    const fw_size steps[] = {strides[0], fw_size_multiply(strides[1], fw_fixed(window.stride)),
                             strides[2], fw_size_multiply(strides[1], fw_fixed(window.dilation)),
                             strides[3]};
    return fw_add_reshape(graph, fw_add_view(graph, from.node, &apart, steps, from.offset),
                          &(fw_shape){4,
                                      {extents[0], fw_fixed(count), extents[2],
                                       fw_fixed(window.size * extents[3].fixed)}});
}

/* With very few channels, a copy that is several times the image's size still pays. */
static void fold_height(fw_graph *graph, fw_factors *in) {
    const fw_node *image = fw_node_at(graph, in->input);
    const fw_window window = in->windows[1];
    fw_shape shape = image->shape;
    if (shape.rank != 4 || image->dtype == FW_F32 || window.size == 1 ||
        window.size * shape.extents[3].fixed > MOST_STACKED_CHANNELS)
        return;
    const int64_t count = fw_count_windows(window, shape.extents[1].fixed);
    shape.extents[1].fixed += (int64_t)2 * window.padding;
    in->input = stack_lines(graph, pad(graph, in->input, &shape, 1, window.padding), window, count);
    if (in->weights != FW_NO_WEIGHTS)
        in->weights = stack_lines(graph, in->weights,
                                  (fw_window){.size = window.size, .stride = 1, .dilation = 1}, 1);
    in->folds[1] = shape.extents[3].fixed;
    in->windows[1] = FW_STILL_WINDOW;
}

/* Each tap takes a whole step of the GEMM, however few channels it has. So with few, a window's
 * whole run along the last axis of space becomes one tap, over a padded copy of the input. */
static bool fold_last_axis(fw_graph *graph, fw_factors *in, int64_t vector) {
    fw_shape shape = fw_node_at(graph, in->input)->shape;
    const int64_t last = shape.rank - 1, given = shape.extents[last].fixed;
    const fw_window window = in->windows[last - 1];
    const int64_t channels = round_up(given, vector / fw_gcd(vector, window.stride));
    const int64_t step = FW_BOX_LINE_BYTES / FW_VECTOR_BYTES * vector, run = window.size * channels;
    if (window.dilation > 1 ||
        2 * fw_ceil_divide(run, step) > window.size * fw_ceil_divide(given, step) ||
        (given % vector == 0 && 2 * given > step / 2))
        return false;
    const int64_t extent = shape.extents[last - 1].fixed;
    shape.extents[last - 1] = fw_fixed(round_up(extent + (int64_t)2 * window.padding, vector));
    shape.extents[last] = fw_fixed(channels);
    const int padded = copy_of(graph, pad(graph, in->input, &shape, last - 1, window.padding));
    fw_size strides[FW_MAX_RANK];
    fw_shape_strides(&shape, strides);
    strides[last - 1].fixed *= window.stride;
    shape.extents[last - 1] = fw_fixed(fw_count_windows(window, extent));
    shape.extents[last] = fw_fixed(run);
    in->input = fw_add_view(graph, padded, &shape, strides, fw_fixed(0));
    in->windows[last - 1] = FW_STILL_WINDOW;
    in->folds[last - 1] = channels;
    if (in->weights == FW_NO_WEIGHTS)
        return true;

    in->weights = pad_last_axis(graph, in->weights, channels);
    shape = fw_node_at(graph, in->weights)->shape;
    shape.extents[last - 1] = fw_fixed(1);
    shape.extents[last] = fw_fixed(run);
    in->weights = fw_add_reshape(graph, in->weights, &shape);
    return true;
}

int64_t fw_lay_out_factors(const fw_planning *planning, fw_graph *graph, fw_factors *in) {
    const int64_t vector = FW_VECTOR_BYTES / fw_dtypes[fw_node_at(graph, in->input)->dtype].bytes;
    const bool may_fold = in->groups == 1 && !in->is_transposed;
    if (may_fold)
        fold_height(graph, in);
    const bool is_copied = may_fold && fold_last_axis(graph, in, vector);
    const fw_shape *shape = &fw_node_at(graph, in->input)->shape;
    const int64_t channels = round_up(shape->extents[shape->rank - 1].fixed, vector);
    if (!is_copied)
        in->input = fw_in_lines(planning, graph, pad_last_axis(graph, in->input, channels));
    if (in->groups == 1 && in->weights != FW_NO_WEIGHTS)
        in->weights = pad_last_axis(graph, in->weights, channels);
    return channels;
}

int fw_as_plain_factor(fw_graph *graph, const fw_factors *in, const fw_shape *shape) {
    const fw_node *input = fw_node_at(graph, in->input);
    bool is_plain = in->groups == 1 &&
                    fw_size_equal(fw_shape_elements(shape), fw_shape_elements(&input->shape)) &&
                    fw_size_equal(shape->extents[2], input->shape.extents[input->shape.rank - 1]) &&
                    (input->op != FW_VIEW || fw_is_reshape(graph, input));
    for (int axis = 1; axis < input->shape.rank - 1; axis++)
        is_plain &= fw_window_is_still(in->windows[axis]);
    return is_plain ? fw_add_reshape(graph, in->input, shape) : -1;
}

int fw_add_patches(fw_graph *graph, const fw_factors *in, const fw_shape *shape, int origin) {
    const fw_node *input = fw_node_at(graph, in->input);
    fw_node patches = {FW_PATCHES, input->dtype, *shape, .operand_count = 1, origin, &in->input};
    patches.attributes.groups = (int32_t)in->groups;
    patches.attributes.width = in->band;
    for (int axis = 1; axis < input->shape.rank - 1; axis++) {
        patches.attributes.windows[axis] = in->windows[axis];
        patches.attributes.strides[axis] = fw_fixed(in->phases[axis]);
        patches.attributes.starts[axis] = fw_fixed(in->counts[axis]);
        patches.attributes.transposed |= in->is_transposed && in->windows[axis].padding;
    }
    return fw_graph_add(graph, patches);
}
