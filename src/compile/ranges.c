/* Decides which values of a graph's symbols one plan serves. */
#include "compile/steps.h"
#include "passes/channels_last.h"

enum {
    /* A plan serves a symbol's values from a power of this up to the next. */
    RANGE = 8,
    /* Only from this value and so many elements on do aligned sizes get plans of their own. */
    SMALLEST_ALIGNED = 64,
    FEWEST_ALIGNED_ELEMENTS = 1 << 20
};

static fw_cell wide_cell(int64_t value) {
    int64_t power = 1;
    while (power * RANGE <= value)
        power *= RANGE;
    return (fw_cell){power, power * RANGE - 1};
}

/* Four of these lie between a power of two and the next. */
static fw_cell close_cell(int64_t value) {
    const int64_t width = fw_max(fw_power_of_two_at_least(value) / 8, 1);
    const int64_t high = fw_ceil_divide(value, width) * width;
    return (fw_cell){high - width + 1, high};
}

static fw_cell one_or_more(int64_t value) {
    return value == 1 ? (fw_cell){1, 1} : (fw_cell){2, INT64_MAX};
}

static void narrow(fw_plan *plan, unsigned symbols, fw_sizes sizes, fw_cell (*cell_of)(int64_t)) {
    for (int symbol = 0; symbol < plan->symbol_count; symbol++) {
        int64_t *low = &plan->ranges.low.of[symbol], *high = &plan->ranges.high.of[symbol];
        const int64_t value = sizes.of[symbol];
        if (!(symbols >> symbol & 1))
            continue;
        if (value < *low || value > *high)
            fw_throw(FW_INVALID, "the graph is valid for %s from %lld to %lld, not %lld",
                     symbol ? "sizes" : "batch sizes", (long long)*low, (long long)*high,
                     (long long)value);
        *low = fw_max(cell_of(value).low, *low);
        *high = fw_min(cell_of(value).high, *high);
    }
}

static void require(fw_plan *plan, fw_size condition) {
    bool is_known = fw_is_at_most(fw_fixed(0), condition, &plan->ranges);
    for (int i = 0; i < plan->conditions.count; i++)
        is_known |= fw_size_equal(plan->conditions.items[i], condition);
    if (!is_known)
        FW_PUSH(&plan->arena, plan->conditions, condition);
}

/* Exact float32 is bound by other things than its tiling. A few convolutions whose channels are
 * first stay that way, and so with other kernels. */
static bool has_rounding_gemm(const fw_graph *graph, const fw_plan *plan) {
    int convolutions = 0;
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        if (fw_suits_tma_gemm(&plan->target, graph, node, &plan->ranges) &&
            !fw_is_exact_float32(graph, node))
            return true;
        if (node->op == FW_CONVOLUTION &&
            fw_suits_patches(&plan->target, &plan->ranges, graph, node) &&
            (node->attributes.channels_last || ++convolutions == FW_CONVOLUTIONS_FOR_A_COPY))
            return true;
    }
    return false;
}

/* The GEMV does more in one launch if it knows that it has one row. */
static bool may_multiply_one_row(const fw_graph *graph, const fw_plan *plan) {
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        if (fw_suits_tma_gemm(&plan->target, graph, node, &plan->ranges) &&
            node->shape.extents[1].varying &&
            fw_size_at(node->shape.extents[1], plan->ranges.low) == 1)
            return true;
    }
    return false;
}

void fw_keep_rows_in_cells(const fw_graph *graph, fw_sizes sizes, fw_plan *plan) {
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        const fw_size m = node->shape.extents[1];
        if (!m.varying || !fw_suits_tma_gemm(&plan->target, graph, node, &plan->ranges))
            continue;
        const fw_cell cell = fw_row_cell(m, sizes);
        require(plan, fw_size_subtract(m, fw_fixed(cell.low)));
        require(plan, fw_size_subtract(fw_fixed(cell.high), m));
    }
}

/* Tilings take an extent's least value to be at the low ends, and its greatest at the high ends. */
static void check_extent(fw_size extent, const fw_ranges *ranges) {
    fw_polynomial expanded, shifted;
    fw_expand(extent, &expanded);
    fw_shift(&expanded, &ranges->low, &shifted);
    bool grows = !shifted.overflowed && shifted.count && !shifted.items[shifted.count - 1].powers;
    for (int i = 0; i < shifted.count; i++)
        grows &= shifted.items[i].coefficient > 0;
    if (!grows)
        fw_throw(FW_INVALID, "an extent may be empty, or shrinks as a run-time size grows");
}

static void check_size(fw_size size, const fw_ranges *ranges) {
    if (fw_size_magnitude(size, ranges) > FW_MAX_ELEMENTS)
        fw_throw(FW_INVALID, "a size may exceed the limit of 2^48 elements");
}

static void check_nodes(const fw_graph *graph, const fw_ranges *ranges) {
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        check_size(fw_shape_elements(&node->shape), ranges);
        check_size(node->attributes.offset, ranges);
        for (int axis = 0; axis < node->shape.rank; axis++) {
            check_size(node->shape.extents[axis], ranges);
            check_size(node->attributes.strides[axis], ranges);
            check_size(node->attributes.starts[axis], ranges);
            if (node->shape.extents[axis].varying)
                check_extent(node->shape.extents[axis], ranges);
        }
    }
}

unsigned fw_worth_aligning(const fw_graph *graph, const fw_ranges *ranges) {
    unsigned large = 0, worth = 0;
    for (int symbol = 0; symbol < FW_MOST_SYMBOLS; symbol++)
        large |= (unsigned)(ranges->low.of[symbol] >= SMALLEST_ALIGNED) << symbol;
    for (int number = 0; number < graph->nodes.count && worth != large; number++) {
        const fw_size elements = fw_node_elements(graph, number);
        if (elements.varying && fw_size_at(elements, ranges->high) >= FEWEST_ALIGNED_ELEMENTS)
            worth |= fw_symbols_in(elements) & large;
    }
    return worth;
}

/* Indexes of 64 bits are slower, so the batch sizes that need none get a plan of their own. */
static void part_at_wide_indexes(const fw_graph *graph, fw_sizes sizes, fw_plan *plan) {
    int64_t largest = 1;
    for (int number = 0; number < graph->nodes.count; number++)
        largest = fw_max(largest, fw_node_elements(graph, number).varying);
    /* The bound on an index may be a sample too high. */
    const int64_t most = INT32_MAX / largest - 1;
    if (sizes.of[0] <= most)
        plan->ranges.high.of[0] = fw_min(plan->ranges.high.of[0], most);
    else
        plan->ranges.low.of[0] = fw_max(plan->ranges.low.of[0], most + 1);
}

/* Its clusters should all run at once, with the fewest samples in each. */
static bool has_gpu_loop(const fw_graph *graph, const fw_plan *plan) {
    for (int number = 0; plan->target.is_gpu && number < graph->nodes.count; number++)
        if (fw_node_at(graph, number)->op == FW_LOOP)
            return true;
    return false;
}

void fw_choose_ranges(const fw_graph *graph, const fw_plan_options *options, fw_plan *plan) {
    const fw_sizes sizes = options->sizes;
    const bool is_tuned = options->is_tuned || options->has_host;
    plan->symbol_count = fw_count_symbols(graph->symbols);
    plan->ranges = graph->ranges;
    narrow(plan, graph->symbols, sizes, wide_cell);
    if (graph->is_polynomial) {
        check_nodes(graph, &plan->ranges);
    } else if (is_tuned && (has_rounding_gemm(graph, plan) || has_gpu_loop(graph, plan))) {
        narrow(plan, graph->symbols, sizes, close_cell);
    } else if (is_tuned && may_multiply_one_row(graph, plan)) {
        narrow(plan, graph->symbols, sizes, one_or_more);
    }
    if (is_tuned && plan->target.is_gpu && !graph->is_polynomial && graph->symbols)
        part_at_wide_indexes(graph, sizes, plan);
    for (int i = 0; i < graph->conditions.count; i++) {
        const fw_size condition = graph->conditions.items[i];
        if (fw_size_at(condition, sizes) < 0)
            fw_throw(FW_INVALID, "at these sizes, a view reaches outside its operand");
        require(plan, condition);
    }
    plan->alignment.aligned = fw_worth_aligning(graph, &plan->ranges) & fw_aligned_among(sizes);
}
