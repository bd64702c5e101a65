/* Chooses the GEMV's tiling, and lays out its shared memory. */
#include "skeletons/gemv/gemv.h"

enum {
    GROUP_LINES = 8,
    STEP_BYTES = 2 * 4 * FW_VECTOR_BYTES, /* of a line of weights */
    MOST_ACCUMULATORS = 64,
    MOST_PROLOGUE_VECTORS = 4,
    EXCHANGE_BYTES = 512,
    MOST_STAGES = 16,
    /* Several blocks, of this kernel and the next, then share a multiprocessor. */
    RING_BYTES = 64 << 10
};

int64_t fw_gemv_pieces(const fw_group *product, int64_t n) {
    const fw_span span = product->span;
    if (!span.columns || n % span.columns == 0)
        return 1;
    const int64_t pieces = span.columns / span.fold;
    return n % (pieces * GROUP_LINES) == 0 && span.fold % (n / pieces) == 0 ? pieces : 0;
}

static bool holds_spans(const fw_group *group, int64_t n) {
    return !group || (fw_gemv_pieces(group, n) && holds_spans(group->sibling, n));
}

static int64_t count_tiles(const fw_group *group, int64_t n) {
    return group ? fw_ceil_divide(group->levels->channels, n) + count_tiles(group->sibling, n) : 0;
}

/* Each block reads the whole left factor, so more rows call for wider tiles. */
static int64_t choose_columns(const fw_offer *offer, int64_t most_m, int64_t k) {
    const fw_group *group = offer->group;
    const int64_t products = 1 + (group->partner != NULL),
                  blocks = offer->planning->target->multiprocessors;
    const int64_t most_lines =
        MOST_ACCUMULATORS / fw_ceil_divide(most_m, 16) * 2 /
        (most_m > 4 &&
                 fw_dtypes[fw_gemm_shape_of(offer->graph, fw_anchor_of(offer)).dtype].bytes == 4
             ? 2
             : 1);
    int64_t chosen = 0;
    char key[64];
    snprintf(key, sizeof key, "N%ldx%ld", (long)(count_tiles(group, 1) * products), (long)k);
    for (int64_t n = GROUP_LINES; n * products <= most_lines; n *= 2) {
        const bool gains = fw_dev(key, 0) ? n <= fw_dev(key, 0)
                                          : chosen * products < 4 * most_m &&
                                                count_tiles(group, n) * 10 >= blocks * 9;
        if (holds_spans(group, n) && (!chosen || gains))
            chosen = n;
    }
    return chosen;
}

fw_gemv_tiling fw_tile_gemv(const fw_offer *offer) {
    const fw_group *group = offer->group;
    const fw_gemm_shape shape = fw_gemm_shape_of(offer->graph, fw_anchor_of(offer));
    const int64_t bytes = fw_dtypes[shape.dtype].bytes, k = shape.k.fixed;
    const int64_t weight_bytes = group->prologues[1] ? group->weight_bytes : bytes;
    fw_gemv_tiling made = {.most_m = fw_tuned_extents(offer).most_m,
                           .weight_vector = FW_VECTOR_BYTES / weight_bytes,
                           .warps = 4};
    made.n = choose_columns(offer, made.most_m, k);
    const int64_t lines = made.n << (group->partner != NULL), depth = STEP_BYTES / weight_bytes;
    const int64_t steps = fw_ceil_divide(k, depth), left_bytes = made.most_m * depth * bytes;
    char key[64];
    snprintf(key, sizeof key, "W%ldx%ld", (long)(count_tiles(group, 1) << (group->partner != NULL)),
             (long)k);
    made.warps = fw_dev(key, fw_dev("WARPS", 4));
    const int64_t prologue_rows = fw_power_of_two_at_least(made.most_m);
    if (group->prologues[0]) {
        while (prologue_rows * steps * depth >
                   made.warps * FW_WARP * FW_PROLOGUE_VECTOR * MOST_PROLOGUE_VECTORS &&
               made.warps < 8)
            made.warps *= 2;
        made.prologue_lanes = made.warps * FW_WARP / prologue_rows;
        made.prologue_vectors =
            fw_ceil_divide(steps * depth, made.prologue_lanes * FW_PROLOGUE_VECTOR);
    }
    while (made.n > made.warps * FW_WARP)
        made.warps *= 2;
    const int64_t stage_bytes = lines * STEP_BYTES + (group->prologues[0] ? 0 : left_bytes);
    key[0] = 'R';
    const int64_t fitting = fw_clamp(
        (fw_dev(key, fw_dev("RING", RING_BYTES >> 10)) << 10) / made.warps /
            fw_max(lines * STEP_BYTES + (made.most_m > 2) * (stage_bytes - lines * STEP_BYTES), 1),
        2, MOST_STAGES);
    made.stages = fw_min(fw_ceil_divide(steps, made.warps), fitting);
    made.warp_bytes = fw_max(made.stages * stage_bytes, made.most_m * lines * 4);
    made.left_offset = made.warps * made.warp_bytes;
    made.exchange_offset = made.left_offset + (group->prologues[0] ? steps * left_bytes : 0);
    made.shared_bytes = made.exchange_offset + (group->prologues[0] ? EXCHANGE_BYTES : 0);
    made.resident_blocks = fw_min(fw_gpu_of(offer->planning->target)->shared_bytes /
                                      (made.shared_bytes + FW_RESERVED_SHARED_BYTES),
                                  16 / made.warps);
    if (!made.resident_blocks)
        made.n = 0;
    return made;
}
