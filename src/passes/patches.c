/* A convolution as a matmul of its patches and its weights. The patches are never stored: TMA
 * gathers a tap's channels for a run of positions from the input itself. */
#include "graph/build.h"
#include "lower/layout.h"
#include "passes/channels_last.h"
#include "passes/patch_inputs.h"

enum {
    /* With fewer, the direct kernel is faster, unless the image is one position or its sums are too
       long. */
    FEWEST_OUTPUTS = 16,
    MOST_DIRECT_TERMS = 1024,
    /* Each tap of a transposed convolution takes a whole step, however few channels it has. */
    FEWEST_TRANSPOSED_INPUTS = 32,
    /* Of a tile: its rows; and its columns at least, at most, and in an epilogue's vector. */
    TILE_ROWS = 128,
    NARROWEST_TILE = 64,
    WIDEST_TILE = 256,
    COLUMN_VECTOR = 8
};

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

/* Whether a map can count the windows along an axis. Each phase must have a tap. */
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
        elements / outputs <= FW_MOST_WINDOWS && elements <= INT64_C(1) << 36 &&
        fw_node_elements(graph, convolution->operands[1]).fixed <= FW_MOST_WINDOWS / 8 &&
        (input->dtype == FW_F32 ? attributes->allows_tf32 : input->dtype != FW_F64);
    for (int axis = 2; axis < rank; axis++) {
        fw_window window = plain_window(convolution, axis);
        window.stride = attributes->windows[axis].stride;
        suits &= fw_tma_walks(window, rank, input->shape.extents[axis]) &&
                 has_windows(convolution, axis, input->shape.extents[axis].fixed);
    }
    return suits;
}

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
static int spread_over_bands(fw_graph *graph, const fw_factors *in) {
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
        return fw_add_reshape(graph, fw_in_lines(planning, graph, lines), &shape);
    }
    const int lines =
        fw_in_lines(planning, graph, fw_add_reshape(graph, weights, &(fw_shape){2, {n, k}}));
    return fw_add_view(graph, lines, &shape, (fw_size[]){none, one, k}, none);
}

/* Puts the phases' outputs in their places, and drops those that lie past the result's edges. */
static int interleave(fw_graph *graph, const fw_factors *in, int product, const fw_shape *result) {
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
    fw_factors in = {input, .groups = convolution->attributes.groups,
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
    fw_lay_out_factors(planning, graph, &in);
    if (in.band > 1)
        in.weights = spread_over_bands(graph, &in);

    const fw_size k = fw_fixed(fw_node_elements(graph, in.weights).fixed / outputs);
    const fw_shape product = {3, {fw_fixed(phases), m, fw_fixed(outputs)}};
    const fw_shape left = {3, {fw_fixed(phases), m, k}};
    const int plain = fw_as_plain_factor(graph, &in, &left);
    int operands[3] = {plain >= 0 ? plain : fw_add_patches(graph, &in, &left, convolution->origin)};
    operands[1] = as_factor(planning, graph, in.weights, phases, plain >= 0);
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
