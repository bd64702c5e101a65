/* A model of the TMA GEMM's time. Its constants are microseconds. They are fitted to an H100. */
#include <math.h>

#include "skeletons/gemm/tma_gemm.h"

/* A cluster lies within a group of multiprocessors. With more than two blocks, some stay idle. */
static const double share_in_large_clusters = 110.0 / 132;

/* A launch; and what it loses if it cannot begin beside the kernel ahead. */
static const double start = 1.36, late_start = 0.473;
/* Blocks that could share a multiprocessor often do, while others have none. */
static const double packing = 0.365;
/* A step of 128 rows, and the share by which a busy GPU's clock falls. */
static const double widest_step = 0.372, narrowest_step = 0.0531, heat = 0.756;
/* For each KiB of a stage; and a load's latency. */
static const double loading = 0.00271, fetching = 0.00959, splitting = 0.0314, latency = 0.463;
/* For each KiB of lines that start inside a sector, which TMA is slow to fetch: in each form of the
 * kernel, and as further work for the L2 cache. A launch hides some in its first steps. */
static const double straddling = 0.0121, straddling_if_persistent = 0.0113, fetched_again = 0.97;
static const double hidden_steps = 1.12;
/* What lines that span two of the cache's add to its work, and to the memory's. */
static const double spanning_in_cache = 0.314, spanning_in_memory = 0.467;
/* A mapping's step: its latency, and each of a thread's instructions in a tile of 128 rows. */
static const double mapping_start = 0.2, each_mapping_op = 0.0012;
/* These scale the memory's time. */
static const double streaming = 1.02, shallow_bytes = 0.156e6;
/* An epilogue's vector of 8, and the factors on that in each of its settings. */
static const double each_vector = 0.0754, each_op = 0.00627, each_loaded_byte = 0.0223;
static const double overlapped = 0.853, stalled = 0.466, last_tile = 1.68, one_tile = 0.725;
/* What a persistent block's finishers spend on a tile before its first vector. */
static const double each_tile = 1;
/* The hand-off: for each column; and between the blocks that share K, once, for each and for
 * 1,024 sums. */
static const double handing = 0.0022, meeting = 0.241, each_split = 0.0673, sending = 0.182;

/* Limits that are close to each other slow each other down. */
static double blend(double a, double b) {
    return sqrt(sqrt(a * a * a * a + b * b * b * b));
}

typedef struct occupancy {
    double blocks, waves;
    double neighbours; /* blocks that run together on a multiprocessor */
    double load;       /* the same, on average over all multiprocessors */
    double busy;       /* the share of multiprocessors that have any */
} occupancy;

static bool leaves_room(const fw_target *target, const fw_tma_tiling *tiling) {
    return !tiling->is_persistent &&
           2 * (tiling->shared_bytes + FW_RESERVED_SHARED_BYTES) <= fw_gpu_of(target)->shared_bytes;
}

static occupancy occupancy_of(const fw_target *target, const fw_tma_work *work,
                              const fw_tma_tiling *tiling) {
    const double all = target->multiprocessors, splits = (double)tiling->splits;
    const double usable =
        splits < 3 ? all : floor(all * share_in_large_clusters / splits + 1e-6) * splits;
    const double blocks =
        (double)(work->matrices * fw_ceil_divide(work->m, tiling->m * tiling->cluster_m)) *
        (double)(fw_ceil_divide(fw_tma_column_tiles(work, tiling), tiling->cluster_n) *
                 tiling->cluster_m * tiling->cluster_n) *
        splits;
    const double waves = ceil(blocks / usable / (double)tiling->resident_blocks);
    const double even = ceil(blocks / usable) / waves, busy = fmin(blocks / all, 1);
    return (occupancy){blocks, waves, fmax(even, 1 + leaves_room(target, tiling) * packing * busy),
                       even * busy, busy};
}

/* Of one stage: by the tensor cores, a multiprocessor's loads, the L2 cache, and the ring's depth.
 */
static double step_time(const fw_tma_work *work, const fw_tma_tiling *tiling, occupancy use,
                        double steps) {
    const double n = (double)tiling->n, rows = (double)fw_min(tiling->left_lines, work->m);
    const double kibibytes = ((double)tiling->left_lines + n) / 8;
    const double left = rows / (double)tiling->cluster_n / 8,
                 right = n / (double)tiling->cluster_m / 8;
    const double straddled = work->straddles[0] * left + work->straddles[1] * right;
    const double loads =
        fmax(loading * kibibytes,
             straddled * (tiling->is_persistent ? straddling_if_persistent
                                                : straddling * (1 - hidden_steps / steps)));
    const double spanning = work->spans_two_lines[0] * left + work->spans_two_lines[1] * right;
    const double fetched = left + right + fetched_again * straddled + spanning_in_cache * spanning;
    const double products = (double)tiling->m / 128 *
                                (widest_step * n / 256 + narrowest_step * (1 - n / 256)) *
                                (1 + heat * use.busy) +
                            work->is_exact * splitting * kibibytes;
    const double mapping = work->mapping_ops > 0
                               ? mapping_start + each_mapping_op * work->mapping_ops *
                                                     fmax((double)tiling->m / 128, 0.75)
                               : 0;
    const bool refills = tiling->is_persistent || steps > (double)tiling->stages;
    return blend(
        blend(use.neighbours * blend(products + mapping, loads), fetching * fetched * use.load),
        refills * latency / (double)(tiling->stages - 1));
}

/* Weights come from memory, and the more of them are asked for at once, the faster. */
static double memory_time(const fw_target *target, const fw_tma_work *work,
                          const fw_tma_tiling *tiling, occupancy use) {
    double n = 0;
    for (int i = 0; i < work->product_count; i++)
        n += (double)(work->n[i] << work->is_paired);
    const double line = (double)(work->k * work->factor_bytes);
    const double weights = n * line * (1 + work->spans_two_lines[1] * spanning_in_memory);
    const double others =
        (double)work->m * (line * (1 + work->spans_two_lines[0] * spanning_in_memory) /
                               (double)fw_max(work->taps, 1) +
                           n * (work->loaded_bytes + work->stored_bytes) / (1 + work->is_paired));
    const double under_way =
        fmin(use.blocks, (double)(target->multiprocessors * tiling->resident_blocks)) *
        (double)(tiling->stages * (tiling->n + tiling->left_lines) * FW_BOX_LINE_BYTES);
    return (double)work->matrices * (weights + others) / fw_bandwidth(target) * 1e6 * streaming *
           (1 + shallow_bytes / under_way);
}

double fw_time_tma_gemm(const fw_target *target, const fw_tma_work *work,
                        const fw_tma_tiling *tiling) {
    const occupancy use = occupancy_of(target, work, tiling);
    const double steps = (double)fw_ceil_divide(fw_tma_steps(work, work->k), tiling->splits);
    const double products = steps * step_time(work, tiling, use, steps);
    const double sums = (double)(fw_min(tiling->left_lines, work->m) * tiling->n);
    const double ops = work->ops + (work->loaded_bytes > 0 ? 2 : 0) + (tiling->rounds ? 0 : 3);
    /* Of all the tile's vectors, if one thread had them. */
    const double vectors = sums / 8 / (double)(tiling->splits << work->is_paired) *
                           (each_vector + each_op * ops + each_loaded_byte * work->loaded_bytes);
    const double epilogue = vectors / (double)tiling->finishers;
    double time = 0;
    if (tiling->is_persistent) {
        const double passes = (double)(tiling->row_passes * tiling->column_passes);
        const double tile =
            blend(products + handing * (double)tiling->n, each_tile + overlapped * epilogue) +
            stalled * epilogue * (1 - 1 / passes);
        time = (use.waves - 1) * tile + products + last_tile * vectors / 256;
    } else {
        const double exchange = tiling->splits > 1 ? meeting + each_split * (double)tiling->splits +
                                                         sending * sums / 1024 * use.neighbours
                                                   : 0;
        time = use.waves * (products + one_tile * epilogue * use.neighbours + exchange) +
               (use.waves - 1) * start;
    }
    /* A block that leaves room for one of the next kernel lets that start early. */
    const bool crowds = !leaves_room(target, tiling) || use.blocks > target->multiprocessors;
    return 1e-6 *
           (start + blend(time + crowds * late_start, memory_time(target, work, tiling, use)));
}
