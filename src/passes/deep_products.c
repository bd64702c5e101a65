/* A product with a long K and a small result, as the gradient of a weight is, has too few tiles to
 * fill a GPU. So runs of its K become a batch of products, whose results are then summed. */
#include "graph/build.h"
#include "passes/passes.h"

enum {
    TILE = 128,
    /* A run is whole steps of either GEMM. */
    STEP = 64,
    SHORTEST_RUN = 512,
    /* With more tiles, the TMA GEMM's clusters share K well enough. */
    MOST_HALF_TILES = 12,
    FEWEST_HALF_TERMS = 8192,
    /* Past this, the split GEMM's workspace holds too few rows at a time. */
    DEEPEST_FLOAT32 = 16384,
    DEEP_RUN = 4096,
    MOST_PARTIAL_SUMS = 1 << 25,
    FEWEST_FLOAT32_PRODUCTS = 1 << 29
};

static int64_t choose_runs(const fw_planning *planning, const fw_graph *graph,
                           const fw_node *matmul) {
    const fw_operand left = fw_viewed_operand(graph, matmul->operands[0]);
    const int64_t m = fw_if_fixed(matmul->shape.extents[1]),
                  n = fw_if_fixed(matmul->shape.extents[2]);
    const int64_t k = fw_size_at(left.shape.extents[2], planning->ranges.low);
    const int64_t tiles = fw_ceil_divide(m, TILE) * fw_ceil_divide(n, TILE);
    const int64_t filling =
        fw_min(planning->target->multiprocessors / fw_max(tiles, 1), k / SHORTEST_RUN);
    const fw_dtype dtype = fw_node_at(graph, left.node)->dtype;
    if (!tiles || !fw_size_is(matmul->shape.extents[0], 1) ||
        fw_node_at(graph, matmul->operands[0])->op == FW_PATCHES)
        return 1;
    if (fw_patches_of(graph, matmul))
        return filling;
    if (planning->preference != FW_PREFER_FASTER)
        return 1;
    if (fw_dtypes[dtype].bytes == 2)
        return tiles <= MOST_HALF_TILES && k >= FEWEST_HALF_TERMS && fw_size_is(left.strides[1], 1)
                   ? filling
                   : 1;
    if (dtype != FW_F32 || matmul->attributes.library_allows_tf32 || fw_min(m, n) < TILE ||
        (double)m * (double)n * (double)k < FEWEST_FLOAT32_PRODUCTS)
        return 1;
    if (k > DEEPEST_FLOAT32)
        return fw_min(fw_max(filling, k / DEEP_RUN), MOST_PARTIAL_SUMS / (m * n));
    const bool has_clusters =
        fw_suits_tma_gemm(planning->target, graph, matmul, &planning->ranges) &&
        fw_size_is(left.strides[2], 1);
    return has_clusters ? 1 : filling;
}

/* So many runs of a factor's K, from `first` on. */
static int add_runs(fw_graph *graph, int factor, int axis, int64_t count, fw_size first,
                    fw_size run) {
    fw_node patches = *fw_node_at(graph, factor);
    fw_operand runs = fw_viewed_operand(graph, factor);
    runs.shape.extents[0] = fw_fixed(count);
    runs.shape.extents[axis] = run;
    patches.shape = runs.shape;
    if (patches.op == FW_PATCHES)
        return fw_graph_add(graph, patches);
    runs.strides[0] = fw_size_multiply(run, runs.strides[axis]);
    return fw_add_view(graph, runs.node, &runs.shape, runs.strides,
                       fw_size_add(runs.offset, fw_size_multiply(first, runs.strides[axis])));
}

static int multiply_runs(fw_graph *graph, const fw_node *matmul, int64_t count, fw_size first,
                         fw_size run) {
    const int factors[] = {add_runs(graph, matmul->operands[0], 2, count, first, run),
                           add_runs(graph, matmul->operands[1], 1, count, first, run)};
    fw_node batch = *matmul;
    batch.shape.extents[0] = fw_fixed(count);
    batch.operands = factors;
    batch.operand_count = FW_FACTORS;
    const int products = fw_graph_add(graph, batch);
    return count == 1
               ? products
               : fw_add_reshape(graph, fw_add_reduction(graph, FW_SUM, products, 1, matmul->origin),
                                &matmul->shape);
}

static int rewrite(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    (void)number;
    const int64_t wanted = node->op == FW_MATMUL ? choose_runs(state, graph, node) : 1;
    if (wanted < 2)
        return fw_graph_add(graph, *node);
    const fw_size k = fw_node_at(graph, operands[0])->shape.extents[2], none = {0};
    /* Where it can, a further product takes the terms that even runs would leave. */
    const bool may_leave = !k.varying && !fw_patches_of(graph, node);
    int64_t count = wanted;
    fw_size steps = none;
    while (count > (may_leave ? wanted / 2 : 1) &&
           !fw_size_divide(k, fw_fixed(count * STEP), &steps))
        count--;
    if (may_leave && count == wanted / 2) {
        count = wanted;
        steps = fw_fixed(k.fixed / (count * STEP));
    }
    if (count == 1)
        return fw_graph_add(graph, *node);
    const fw_size run = fw_size_multiply(steps, fw_fixed(STEP));
    const fw_size done = fw_size_multiply(run, fw_fixed(count)), rest = fw_size_subtract(k, done);
    int sum = multiply_runs(graph, node, count, none, run);
    if (!fw_size_is(rest, 0))
        sum = fw_add_like(graph, node, FW_ADD, sum, multiply_runs(graph, node, 1, done, rest));
    return node->operand_count > FW_FACTORS
               ? fw_add_like(graph, node, FW_ADD, sum, fw_add_cast(graph, operands[2], node->dtype))
               : sum;
}

const fw_graph *fw_split_deep_products(fw_arena *arena, const fw_graph *graph,
                                       const fw_planning *planning) {
    bool any = false;
    for (int number = 0; number < graph->nodes.count && fw_gpu_of(planning->target)->is_hopper;
         number++) {
        const fw_node *node = fw_node_at(graph, number);
        any |= node->op == FW_MATMUL && choose_runs(planning, graph, node) > 1;
    }
    fw_planning own = *planning;
    return any ? fw_rebuild(arena, graph, rewrite, &own, NULL) : graph;
}
