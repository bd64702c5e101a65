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
    /* With fewer, the direct kernel is faster, unless the image is one position or its sums are too
       long. */
    FEWEST_OUTPUTS = 16,
    MOST_DIRECT_TERMS = 1024,
    MOST_STACKED_CHANNELS = 24,
    /* Each tap of a transposed convolution takes a whole step, however few channels it has. */
    FEWEST_TRANSPOSED_INPUTS = 32,
    /* Of a tile: its rows; and its columns at least, at most, and in an epilogue's vector. */
    TILE_ROWS = 128,
    NARROWEST_TILE = 64,
    WIDEST_TILE = 256,
    COLUMN_VECTOR = 8
};

static int64_t round_up(int64_t count, int64_t multiple) {
    return fw_ceil_divide(count, multiple) * multiple;
}

/* A transposed convolution is a plain one whose weights are flipped, over an input whose elements
 * are its stride apart. */
static fw_window plain_window(const fw_node *convolution, int axis) {
    fw_window window = convolution->attributes.windows[axis];
    if (convolution->attributes.transposed) {
        window.padding = (int32_t)(fw_window_span(window) - 1 - window.padding);
        window.stride = 1;
    }
    return window;
}

static int64_t phases_along(const fw_node *convolution, int axis) {
    return convolution->attributes.transposed ? convolution->attributes.windows[axis].stride : 1;
}

/* Whether TMA can walk the windows along an axis. Each phase must have a tap. */
static bool has_windows(const fw_node *convolution, int axis, int64_t extent) {
    const fw_window window = plain_window(convolution, axis);
    const int64_t phases = phases_along(convolution, axis);
    const int64_t outputs = fw_if_fixed(convolution->shape.extents[axis]);
    if (phases == 1)
        return outputs == fw_count_windows(window, extent);
    return convolution->attributes.groups == 1 && window.dilation == 1 && window.size >= phases &&
           outputs && fw_ceil_divide(outputs, phases) <= extent + window.padding / phases * 2;
}

/* The groups in a band with which the kernel loads the least; or 0 if no band suits it. */
static int64_t choose_band(const fw_graph *graph, const fw_node *convolution) {
    const fw_node *input = fw_node_at(graph, convolution->operands[0]);
    const int64_t groups = convolution->attributes.groups;
    const int64_t line = input->shape.extents[1].fixed / groups * fw_dtypes[input->dtype].bytes;
    const int64_t outputs = convolution->shape.extents[1].fixed / groups;
    int64_t best = groups == 1, least = INT64_MAX;
    if (groups == 1 || input->shape.extents[1].fixed == groups || groups * line % FW_VECTOR_BYTES)
        return best;
    for (int64_t band = 1; band <= groups && band * outputs <= WIDEST_TILE; band++) {
        const int64_t loads = fw_ceil_divide(groups, band) *
                              fw_ceil_divide(band * line, FW_BOX_LINE_BYTES) *
                              (TILE_ROWS + fw_max(band * outputs, NARROWEST_TILE));
        if (band * line % FW_VECTOR_BYTES == 0 && band * outputs % COLUMN_VECTOR == 0 &&
            loads < least) {
            best = band;
            least = loads;
        }
    }
    return best;
}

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
    const bool is_deep =
        fw_node_elements(graph, convolution->operands[1]).fixed > outputs * MOST_DIRECT_TERMS;
    bool suits =
        fw_gpu_of(target)->is_hopper && choose_band(graph, convolution) &&
        (!attributes->transposed || input->shape.extents[1].fixed >= FEWEST_TRANSPOSED_INPUTS) &&
        outputs >= (is_linear || is_deep ? 2 : FEWEST_OUTPUTS) &&
        elements / outputs <= MOST_POSITIONS && elements <= INT64_C(1) << 36 &&
        fw_node_elements(graph, convolution->operands[1]).fixed <= MOST_POSITIONS / 8 &&
        (input->dtype == FW_F32 ? attributes->allows_tf32 : input->dtype != FW_F64);
    for (int axis = 2; axis < rank; axis++) {
        const fw_window window = plain_window(convolution, axis);
        const int64_t extent = fw_if_fixed(input->shape.extents[axis]);
        suits &= extent && extent <= MOST_POSITIONS &&
                 attributes->windows[axis].stride <= LONGEST_STRIDE && window.padding >= 0 &&
                 fw_window_span(window) <= longest && window.padding <= longest &&
                 has_windows(convolution, axis, extent);
    }
    return suits;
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
    int64_t phases[FW_MAX_WINDOW_RANK], counts[FW_MAX_WINDOW_RANK]; /* the latter of windows */
    int64_t groups, band;
    bool is_transposed;
} factors;

/* The weights of the plain convolution that a transposed one equals, with their channels last. */
static int flip_weights(fw_graph *graph, const fw_node *convolution) {
    const fw_operand given = fw_viewed_operand(graph, convolution->operands[1]);
    const int64_t rank = given.shape.rank, groups = convolution->attributes.groups;
    const fw_size inputs = fw_fixed(given.shape.extents[0].fixed / groups);
    /* The groups get an axis of their own, ahead of the outputs. */
    fw_operand apart = given;
    apart.shape.extents[0] = fw_fixed(groups);
    apart.strides[0] = fw_size_multiply(inputs, given.strides[0]);
    apart.shape.extents[apart.shape.rank++] = inputs;
    apart.strides[rank] = given.strides[0];
    fw_shape joined = {rank, {convolution->shape.extents[1]}};
    for (int axis = 2; axis <= rank; axis++)
        joined.extents[axis - 1] = apart.shape.extents[axis];
    for (int axis = 2; axis < rank; axis++) {
        apart.offset = fw_size_add(
            apart.offset,
            fw_size_multiply(given.strides[axis], fw_fixed(given.shape.extents[axis].fixed - 1)));
        apart.strides[axis] = fw_size_subtract(fw_fixed(0), given.strides[axis]);
    }
    return fw_add_reshape(
        graph, fw_add_view(graph, given.node, &apart.shape, apart.strides, apart.offset), &joined);
}

static int add_iota(fw_graph *graph, int64_t count, int origin) {
    return fw_graph_add(graph,
                        (fw_node){FW_IOTA, FW_I64, {1, {fw_fixed(count)}}, .origin = origin});
}

/* Gives each output a weight for every channel of its band, which is 0 outside its own group. */
static int spread_over_bands(fw_graph *graph, const factors *in) {
    const fw_node weights = *fw_node_at(graph, in->weights);
    fw_shape spread = weights.shape;
    const fw_size outputs = spread.extents[0], inputs = spread.extents[spread.rank - 1];
    const int64_t line = fw_node_elements(graph, in->weights).fixed / outputs.fixed;
    const fw_shape apart = {4,
                            {outputs, fw_fixed(line / inputs.fixed), fw_fixed(in->band), inputs}};
    const fw_size none = fw_fixed(0), one = fw_fixed(1);
    const int numbers = add_iota(graph, outputs.fixed, weights.origin);
    const fw_node integers = *fw_node_at(graph, numbers);
    const int groups =
        fw_add_like(graph, &integers, FW_DIV, numbers,
                    fw_add_constant(graph, &integers, (double)outputs.fixed / (double)in->groups));
    const int places = fw_add_like(graph, &integers, FW_FMOD, groups,
                                   fw_add_constant(graph, &integers, (double)in->band));
    const int compared[] = {
        fw_add_view(graph, places, &apart, (fw_size[]){one, none, none, none}, none),
        fw_add_view(graph, add_iota(graph, in->band, weights.origin), &apart,
                    (fw_size[]){none, none, one, none}, none)};
    const int choices[] = {fw_add_pointwise(graph, FW_EQ, FW_BOOL, compared),
                           fw_add_view(graph, in->weights, &apart,
                                       (fw_size[]){fw_fixed(line), inputs, none, one}, none),
                           fw_add_constant(graph, &weights, 0)};
    spread.extents[spread.rank - 1].fixed *= in->band;
    return fw_add_reshape(graph, fw_add_pointwise(graph, FW_WHERE, weights.dtype, choices),
                          &spread);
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
    patches.attributes.groups = (int32_t)in->groups;
    patches.attributes.width = in->band;
    bool is_input = in->groups == 1 &&
                    fw_size_equal(fw_shape_elements(shape), fw_shape_elements(&input->shape)) &&
                    fw_size_equal(shape->extents[2], input->shape.extents[input->shape.rank - 1]) &&
                    (input->op != FW_VIEW || fw_is_reshape(graph, input));
    for (int axis = 1; axis < input->shape.rank - 1; axis++) {
        patches.attributes.windows[axis] = in->windows[axis];
        patches.attributes.strides[axis] = fw_fixed(in->phases[axis]);
        patches.attributes.starts[axis] = fw_fixed(in->counts[axis]);
        patches.attributes.transposed |= in->is_transposed && in->windows[axis].padding;
        is_input &= fw_window_is_still(in->windows[axis]);
    }
    return is_input ? fw_add_reshape(graph, in->input, shape) : fw_graph_add(graph, patches);
}

/* As a matmul's right operand. A plain product of half precision also reads them along N. */
static int as_factor(const fw_planning *planning, fw_graph *graph, int weights, int64_t phases,
                     bool is_plain) {
    const fw_node node = *fw_node_at(graph, weights);
    const fw_size n = node.shape.extents[0], none = fw_fixed(0), one = fw_fixed(1);
    const fw_size k = fw_fixed(fw_shape_elements(&node.shape).fixed / n.fixed);
    const fw_shape shape = {3, {fw_fixed(phases), k, n}};
    const fw_operand given = fw_viewed_operand(graph, fw_under_reshapes(graph, weights));
    const int64_t last = given.shape.rank - 1;
    if (is_plain && node.dtype != FW_F32 && last > 0 &&
        fw_size_equal(given.shape.extents[last], k) && fw_size_equal(given.strides[last], n) &&
        fw_size_equal(given.shape.extents[1], n) && fw_size_is(given.strides[1], 1) &&
        fw_suits_tma(n, node.dtype, &planning->ranges)) {
        const int lines = fw_add_view(graph, given.node, &(fw_shape){2, {k, n}},
                                      (fw_size[]){n, one}, given.offset);
        return fw_add_reshape(graph, in_lines(planning, graph, lines), &shape);
    }
    const int lines =
        in_lines(planning, graph, fw_add_reshape(graph, weights, &(fw_shape){2, {n, k}}));
    return fw_add_view(graph, lines, &shape, (fw_size[]){none, one, k}, none);
}

/* Puts the phases' outputs in their places, and drops those that lie past the result's edges. */
static int interleave(fw_graph *graph, const factors *in, int product, const fw_shape *result) {
    const fw_shape given = fw_node_at(graph, product)->shape;
    const int64_t last = result->rank - 1;
    fw_shape apart = {2 * last, {result->extents[0]}}, whole = *result;
    fw_size strides[FW_MAX_RANK], window = given.extents[2];
    fw_size phase = fw_size_multiply(given.extents[1], window);
    apart.extents[2 * last - 1] = window;
    strides[2 * last - 1] = fw_fixed(1);
    for (int64_t axis = last - 1; axis > 0; axis--) {
        apart.extents[2 * axis - 1] = fw_fixed(in->counts[axis]);
        apart.extents[2 * axis] = fw_fixed(in->phases[axis]);
        strides[2 * axis - 1] = window;
        strides[2 * axis] = phase;
        window = fw_size_multiply(window, apart.extents[2 * axis - 1]);
        phase = fw_size_multiply(phase, apart.extents[2 * axis]);
        whole.extents[axis] = fw_fixed(in->counts[axis] * in->phases[axis]);
    }
    strides[0] = window;
    const int joined = fw_add_view(graph, product, &apart, strides, fw_fixed(0));
    fw_shape_strides(&whole, strides);
    return fw_add_view(graph, joined, result, strides, fw_fixed(0));
}

int fw_multiply_patches(const fw_planning *planning, fw_graph *graph, const fw_node *convolution,
                        int input) {
    const int64_t rank = convolution->shape.rank, outputs = convolution->shape.extents[1].fixed;
    const int64_t vector = FW_VECTOR_BYTES / fw_dtypes[fw_node_at(graph, input)->dtype].bytes;
    factors in = {input, .groups = convolution->attributes.groups,
                  .band = choose_band(graph, convolution),
                  .is_transposed = convolution->attributes.transposed};
    in.weights = in.is_transposed ? flip_weights(graph, convolution)
                                  : fw_move_channels(graph, convolution->operands[1], false);
    fw_shape result = convolution->shape;
    fw_size m = result.extents[0];
    int64_t phases = 1;
    for (int axis = 1; axis < rank - 1; axis++) {
        in.windows[axis] = plain_window(convolution, axis + 1);
        result.extents[axis] = convolution->shape.extents[axis + 1];
        in.phases[axis] = phases_along(convolution, axis + 1);
        in.counts[axis] = fw_ceil_divide(result.extents[axis].fixed, in.phases[axis]);
        m = fw_size_multiply(m, fw_fixed(in.counts[axis]));
        phases *= in.phases[axis];
    }
    result.extents[rank - 1] = fw_fixed(outputs);
    const bool may_fold = in.groups == 1 && !in.is_transposed;
    if (may_fold)
        fold_height(graph, &in);
    const bool is_copied = may_fold && fold_last_axis(graph, &in, vector);
    const int64_t channels =
        round_up(fw_node_at(graph, in.input)->shape.extents[rank - 1].fixed, vector);
    if (!is_copied)
        in.input = in_lines(planning, graph, pad_last_axis(graph, in.input, channels));
    if (in.groups == 1)
        in.weights = pad_last_axis(graph, in.weights, channels);
    else if (in.band > 1)
        in.weights = spread_over_bands(graph, &in);

    const fw_size k = fw_fixed(fw_node_elements(graph, in.weights).fixed / outputs);
    const fw_shape product = {3, {fw_fixed(phases), m, fw_fixed(outputs)}};
    int operands[3] = {
        add_patches(graph, &in, &(fw_shape){3, {fw_fixed(phases), m, k}}, convolution->origin)};
    operands[1] = as_factor(planning, graph, in.weights, phases,
                            fw_node_at(graph, operands[0])->op != FW_PATCHES);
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
    const int multiplied = fw_graph_add(graph, matmul);
    return phases > 1 ? interleave(graph, &in, multiplied, &result)
                      : fw_add_reshape(graph, multiplied, &result);
}
