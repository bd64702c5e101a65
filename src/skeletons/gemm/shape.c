#include "skeletons/gemm/shape.h"

/* Below the first, all rows fit one tile. Past the second, the best tiling no longer changes. */
enum { FEW_ROWS = 64, MANY_ROWS = 1 << 13 };
/* In exact float32, more rows are the split GEMM's, and fewer weights a row network's. */
enum { MOST_EXACT_ROWS = 512, FEWEST_EXACT_WEIGHTS = 1 << 17 };

bool fw_is_exact_float32(const fw_graph *graph, const fw_node *matmul) {
    return fw_gemm_shape_of(graph, matmul).dtype == FW_F32 && !matmul->attributes.allows_tf32;
}

bool fw_suits_tma_gemm(const fw_target *target, const fw_graph *graph, const fw_node *node,
                       const fw_ranges *ranges) {
    if (node->op != FW_MATMUL || !fw_gpu_of(target)->is_hopper)
        return false;
    const fw_gemm_shape shape = fw_gemm_shape_of(graph, node);
    if (!fw_is_exact_float32(graph, node))
        return shape.dtype != FW_F64;
    return !node->attributes.library_allows_tf32 && fw_size_is(shape.count, 1) &&
           fw_size_at(shape.m, ranges->low) <= MOST_EXACT_ROWS &&
           (double)fw_if_fixed(shape.n) * (double)fw_if_fixed(shape.k) >= FEWEST_EXACT_WEIGHTS;
}

fw_cell fw_row_cell(fw_size m, fw_sizes sizes) {
    const int64_t power = fw_power_of_two_at_least(fw_size_at(m, sizes));
    if (power > MANY_ROWS)
        return (fw_cell){MANY_ROWS + 1, FW_MAX_ELEMENTS};
    return power > FW_GEMV_ROWS && power <= FEW_ROWS ? (fw_cell){FW_GEMV_ROWS + 1, FEW_ROWS}
                                                     : (fw_cell){power / 2 + 1, power};
}

fw_gemm_extents fw_tuned_extents(const fw_offer *offer) {
    const fw_planning *planning = offer->planning;
    const fw_gemm_shape shape = fw_gemm_shape_of(offer->graph, fw_anchor_of(offer));
    /* Exact float32 has wide ranges, and rivals that are timed at the smallest sizes. */
    const fw_sizes usual = fw_is_exact_float32(offer->graph, fw_anchor_of(offer))
                               ? planning->ranges.low
                               : fw_usual_sizes(planning->ranges);
    fw_gemm_extents extents = {fw_size_at(shape.count, usual), fw_size_at(shape.m, usual),
                               fw_size_at(shape.n, usual), fw_size_at(shape.k, usual),
                               fw_size_at(shape.m, planning->ranges.high)};
    if (shape.m.varying && planning->has_row_cells) {
        const fw_cell cell = fw_row_cell(shape.m, planning->sizes);
        extents.most_m = fw_min(extents.most_m, cell.high);
        extents.m =
            fw_min(extents.most_m, fw_max(extents.m, fw_min(cell.high, (int64_t)2 * MANY_ROWS)));
    }
    return extents;
}
