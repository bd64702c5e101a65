/* A matmul by cuBLAS, or by a CPU's BLAS. */
#include <math.h>

#include "skeletons/gemm/epilogue.h"
#include "skeletons/gemm/shape.h"

/* So many bytes stay in the L2 cache: a result until the next pass, or a small plan's weights from
 * call to call. */
enum { CACHED_BYTES = 40 << 20, SECTOR_BYTES = 32, LINE_BYTES = 128 };

static fw_match match(const fw_offer *offer) {
    return (fw_match){.fits = fw_anchor_of(offer)->op == FW_MATMUL};
}

/* Of a product that the TMA GEMM could take: at that kernel's sizes, and in a CUDA graph. It is
 * fitted as tma_time.c is. The library has tiles to suit any shape, so its time is smooth. */
static double time_beside_tma_gemm(const fw_offer *offer) {
    const fw_target *target = offer->planning->target;
    const fw_gemm_extents at = fw_tuned_extents(offer);
    const double bytes = fw_dtypes[fw_gemm_shape_of(offer->graph, fw_anchor_of(offer)).dtype].bytes;
    const double count = (double)at.count, m = (double)at.m, n = (double)at.n, k = (double)at.k;
    const double activations = count * m * (k + n) * bytes, weights = count * n * k * bytes;
    const bool is_cached =
        bytes == 2 && activations + offer->product_count * weights <= CACHED_BYTES;
    /* Its loads too are slower where lines start inside a sector, or inside one of the cache's. */
    const bool straddles = fmod(k * bytes, SECTOR_BYTES) > 0,
               spans = fmod(k * bytes, LINE_BYTES) > 0;
    const double moved = is_cached    ? 0.646 * (activations + weights)
                         : bytes == 2 ? 1.15 * activations + 0.919 * weights
                                      : 1.25 * (activations + weights);
    const double traffic =
        (moved + 0.404 * spans * count * (m + n) * k * bytes) / fw_bandwidth(target);
    double start = 2.07e-6 + 0.451e-6 * log2(fmax(k * bytes / 256, 1));
    double products = (1 + 0.271 * straddles + 0.057 * spans) * count * m * fmax(n, 64) *
                      (k + 172) / (3.27e12 * target->multiprocessors);
    if (fw_is_exact_float32(offer->graph, fw_anchor_of(offer))) {
        /* One row goes at the memory's rate, a few at half of it, and more in tiles of 64. */
        start = m < 2 ? 1.5e-6 : m < 16 ? 5e-6 : 10e-6;
        products = m < 2    ? 0
                   : m < 16 ? 1.6 * traffic
                            : fmax(m, 64) * n * k / (0.11e12 * target->multiprocessors);
    } else if (bytes > 2) {
        start += 2.4e-6;
        products *= 2.5;
    }
    const double time = start + cbrt(products * products * products + traffic * traffic * traffic);
    const fw_epilogue_work epilogue = fw_weigh_epilogue(offer->graph, offer->whole);
    const double pass_bytes =
        count * m * n * (bytes + epilogue.loaded_bytes + epilogue.stored_bytes);
    const double pass =
        (pass_bytes <= CACHED_BYTES ? 0.518 : 1) * pass_bytes / fw_bandwidth(target);
    return epilogue.is_bare ? time : time + 1.35e-6 + pass;
}

/* Of float32, and at the library's best, so that a doubt goes to it. An epilogue costs a further
 * pass, unless it is a bias alone. */
static double cost(const fw_offer *offer) {
    const fw_target *target = offer->planning->target;
    if (fw_suits_tma_gemm(target, offer->graph, fw_anchor_of(offer), &offer->planning->ranges))
        return time_beside_tma_gemm(offer);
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
        return 15e-6 + (outputs + 4 * n) * k / (offer->planning->has_onednn ? 70e9 : 40e9) +
               (ops > 1) * outputs * 0.5e-9;
    const double pass_bytes = offer->whole->level_count > 1 ? 4 : ops > 1 ? 8 : 0;
    return fw_gpu_of(target)->rates->launch_time + 1e-6 +
           outputs * (k + 30) / (0.197e12 * target->multiprocessors) +
           pass_bytes * outputs / fw_bandwidth(target);
}

static bool takes_addend(const fw_planning *planning) {
    return planning->target->is_gpu || !planning->calls_blas;
}

const fw_skeleton fw_gemm_library = {FW_CALLS_LIBRARY, match, cost, .takes_addend = takes_addend};
