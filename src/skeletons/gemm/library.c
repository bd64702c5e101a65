/* A matmul by cuBLAS, or by a CPU's BLAS. */
#include "skeletons/gemm/shape.h"

static fw_match match(const fw_offer *offer) {
    return (fw_match){.fits = fw_anchor_of(offer)->op == FW_MATMUL};
}

/* Of float32, and at the library's best, so that a doubt goes to it. An epilogue costs a further
 * pass, unless it is a bias alone. */
static double cost(const fw_offer *offer) {
    const fw_target *target = offer->planning->target;
    const fw_sizes sizes = offer->planning->ranges.low;
    const fw_gemm_shape shape = fw_gemm_shape_of(offer->graph, fw_anchor_of(offer));
    const double outputs =
        (double)fw_size_at(fw_node_elements(offer->graph, offer->group->anchor), sizes);
    const double n = (double)fw_size_at(shape.n, sizes), k = (double)fw_size_at(shape.k, sizes);
    const fw_ordered_list *epilogue = &offer->whole->levels[0].nodes;
    int ops = 0;
    for (int i = 0; i < epilogue->count; i++)
        ops += fw_is_pointwise(fw_node_at(offer->graph, epilogue->items[i].node)->op);
    if (!target->is_gpu)
        return 15e-6 + (outputs + 4 * n) * k / 40e9 + (ops > 1) * outputs * 0.5e-9;
    const double pass_bytes = offer->whole->level_count > 1 ? 4 : ops > 1 ? 8 : 0;
    return fw_gpu_of(target)->rates->launch_time + 1e-6 +
           outputs * (k + 30) / (0.197e12 * target->multiprocessors) +
           pass_bytes * outputs / fw_bandwidth(target);
}

static bool takes_addend(const fw_planning *planning) {
    return planning->target->is_gpu || !planning->calls_blas;
}

const fw_skeleton fw_gemm_library = {FW_CALLS_LIBRARY, match, cost, .takes_addend = takes_addend};
