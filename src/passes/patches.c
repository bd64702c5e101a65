/* A convolution as a matmul of its patches and its weights. The patches are never stored: TMA
 * gathers a tap's channels for a run of positions from the input itself. */
#include "graph/build.h"
#include "lower/layout.h"
#include "passes/channels_last.h"

enum {
    /* TMA's limits, for volumes. */
    LONGEST_STRIDE = 8,
    LONGEST_SPAN = 15,
    MOST_POSITIONS = 1 << 30,
    /* With fewer, the direct kernel is faster, unless the image is one position. */
    FEWEST_OUTPUTS = 16,
    MOST_STACKED_CHANNELS = 24
};

bool fw_suits_patches(const fw_target *target, const fw_ranges *ranges, const fw_graph *graph,
                      const fw_node *convolution) {
    const fw_attributes *attributes = &convolution->attributes;
    const fw_node *input = fw_node_at(graph, convolution->operands[0]);
    const int64_t rank = convolution->shape.rank, outputs = convolution->shape.extents[1].fixed;
    const int64_t longest = rank == FW_MAX_WINDOW_RANK ? LONGEST_SPAN : 8 * LONGEST_SPAN;
    const int64_t elements = fw_size_at(fw_shape_elements(&convolution->shape), ranges->high);
    const bool is_linear =
        fw_size_equal(fw_shape_elements(&input->shape),
                      fw_size_multiply(input->shape.extents[0], input->shape.extents[1]));
    bool suits = fw_gpu_of(target)->is_hopper && attributes->groups == 1 &&
                 !attributes->transposed && outputs >= (is_linear ? 2 : FEWEST_OUTPUTS) &&
                 elements / outputs <= MOST_POSITIONS && elements <= INT64_C(1) << 36 &&
                 fw_node_elements(graph, convolution->operands[1]).fixed <= MOST_POSITIONS / 8 &&
                 (input->dtype == FW_F32 ? attributes->allows_tf32 : input->dtype != FW_F64);
    for (int axis = 2; axis < rank; axis++) {
        const fw_window window = attributes->windows[axis];
        const int64_t extent = fw_if_fixed(input->shape.extents[axis]);
        suits &= extent && extent <= MOST_POSITIONS && window.stride <= LONGEST_STRIDE &&
                 fw_window_span(window) <= longest && window.padding <= longest &&
                 fw_size_is(convolution->shape.extents[axis], fw_count_windows(window, extent));
    }
    return suits;
}

static int64_t round_up(int64_t count, int64_t multiple) {
    return fw_ceil_divide(count, multiple) * multiple;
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

/* The node itself if TMA can read its last axis as lines where it lies, and otherwise a copy. */
static int in_lines(const fw_planning *planning, fw_graph *graph, int node) {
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

typedef struct factors {
    int input, weights; /* channels last */
    fw_window windows[FW_MAX_WINDOW_RANK];
} factors;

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
static void fold_height(fw_graph *graph, factors *in) {
    const fw_node *image = fw_node_at(graph, in->input);
    const fw_window window = in->windows[1];
    fw_shape shape = image->shape;
    if (shape.rank != 4 || image->dtype == FW_F32 || window.size == 1 ||
        window.size * shape.extents[3].fixed > MOST_STACKED_CHANNELS)
        return;
    const int64_t count = fw_count_windows(window, shape.extents[1].fixed);
    shape.extents[1].fixed += (int64_t)2 * window.padding;
    in->input = stack_lines(graph, pad(graph, in->input, &shape, 1, window.padding), window, count);
    in->weights = stack_lines(graph, in->weights,
                              (fw_window){.size = window.size, .stride = 1, .dilation = 1}, 1);
    in->windows[1] = FW_STILL_WINDOW;
}

/* Each tap takes a whole step of the GEMM, however few channels it has. So with few, a window's
 * whole run along the last axis of space becomes one tap, over a padded copy of the input. */
static bool fold_last_axis(fw_graph *graph, factors *in, int64_t vector) {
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

    in->weights = pad_last_axis(graph, in->weights, channels);
    shape = fw_node_at(graph, in->weights)->shape;
    shape.extents[last - 1] = fw_fixed(1);
    shape.extents[last] = fw_fixed(run);
    in->weights = fw_add_reshape(graph, in->weights, &shape);
    return true;
}

static int add_patches(fw_graph *graph, const factors *in, const fw_shape *shape, int origin) {
    const fw_node *input = fw_node_at(graph, in->input);
    fw_node patches = {FW_PATCHES, input->dtype, *shape, .operand_count = 1, origin, &in->input};
    bool is_input = fw_size_equal(fw_shape_elements(shape), fw_shape_elements(&input->shape)) &&
                    fw_size_equal(shape->extents[2], input->shape.extents[input->shape.rank - 1]) &&
                    (input->op != FW_VIEW || fw_is_reshape(graph, input));
    for (int axis = 1; axis < input->shape.rank - 1; axis++) {
        patches.attributes.windows[axis] = in->windows[axis];
        is_input &= fw_window_is_still(in->windows[axis]);
    }
    return is_input ? fw_add_reshape(graph, in->input, shape) : fw_graph_add(graph, patches);
}

int fw_multiply_patches(const fw_planning *planning, fw_graph *graph, const fw_node *convolution,
                        int input) {
    const int64_t rank = convolution->shape.rank, outputs = convolution->shape.extents[1].fixed;
    const int64_t vector = FW_VECTOR_BYTES / fw_dtypes[fw_node_at(graph, input)->dtype].bytes;
    factors in = {input, .weights = fw_move_channels(graph, convolution->operands[1], false)};
    fw_shape result = convolution->shape;
    for (int axis = 1; axis < rank - 1; axis++) {
        in.windows[axis] = convolution->attributes.windows[axis + 1];
        result.extents[axis] = convolution->shape.extents[axis + 1];
    }
    result.extents[rank - 1] = fw_fixed(outputs);
    fold_height(graph, &in);
    const bool is_copied = fold_last_axis(graph, &in, vector);
    const int64_t channels =
        round_up(fw_node_at(graph, in.input)->shape.extents[rank - 1].fixed, vector);
    if (!is_copied)
        in.input = in_lines(planning, graph, pad_last_axis(graph, in.input, channels));
    in.weights = pad_last_axis(graph, in.weights, channels);

    const fw_size k = fw_fixed(fw_node_elements(graph, in.weights).fixed / outputs);
    fw_size m;
    fw_size_divide(fw_shape_elements(&result), fw_fixed(outputs), &m);
    const fw_shape product = {3, {fw_fixed(1), m, fw_fixed(outputs)}};
    const int lines = in_lines(
        planning, graph, fw_add_reshape(graph, in.weights, &(fw_shape){2, {fw_fixed(outputs), k}}));
    int operands[] = {
        add_patches(graph, &in, &(fw_shape){3, {fw_fixed(1), m, k}}, convolution->origin),
        fw_add_view(graph, lines, &(fw_shape){3, {fw_fixed(1), k, fw_fixed(outputs)}},
                    (fw_size[]){fw_fixed(0), fw_fixed(1), k}, fw_fixed(0)),
        0};
    if (convolution->operand_count > 2) {
        const fw_operand bias = fw_viewed_operand(graph, convolution->operands[2]);
        operands[2] =
            fw_add_view(graph, bias.node, &product,
                        (fw_size[]){fw_fixed(0), fw_fixed(0), bias.strides[0]}, bias.offset);
    }
    const int32_t rounds = convolution->attributes.allows_tf32;
    const fw_node matmul = {FW_MATMUL,
                            convolution->dtype,
                            product,
                            {.groups = 1, .allows_tf32 = rounds, .library_allows_tf32 = rounds},
                            convolution->operand_count,
                            convolution->origin,
                            operands};
    return fw_add_reshape(graph, fw_graph_add(graph, matmul), &result);
}
