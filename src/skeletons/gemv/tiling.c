/* Chooses the GEMV's tiling, and lays out its shared memory. */
#include "skeletons/gemv/gemv.h"

enum {
    GROUP_LINES = 8,
    STEP_BYTES = 2 * 4 * FW_VECTOR_BYTES, /* of a line of weights */
    MOST_ACCUMULATORS = 64,
    MOST_PROLOGUE_VECTORS = 4,
    EXCHANGE_BYTES = 512,
    MOST_STAGES = 16,
    FEW_WARPS = 4,
    MANY_WARPS = 8,
    /* Many warps pay where each has several steps, and the tiles are too few to hide their start.
     */
    LEAST_DEPTH_FOR_MANY = 2048,
    MOST_TILES_EACH_FOR_MANY = 16,
    MOST_STAGE_BYTES_FOR_MANY = 6 << 10,
    MOST_RESIDENT_WARPS = 16,
    /* Several blocks, of this kernel and the next, then share a multiprocessor. */
    RING_BYTES = 64 << 10,
    /* For a block that has a multiprocessor to itself. */
    LONE_RING_BYTES = 160 << 10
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
static int64_t choose_columns(const fw_offer *offer, int64_t most_m, int64_t bytes) {
    const fw_group *group = offer->group;
    const int64_t products = 1 + (group->partner != NULL),
                  blocks = offer->planning->target->multiprocessors;
    const int64_t most_lines =
        MOST_ACCUMULATORS / fw_ceil_divide(most_m, 16) * 2 / (most_m > 4 && bytes == 4 ? 2 : 1);
    int64_t chosen = 0;
    for (int64_t n = GROUP_LINES; n * products <= most_lines; n *= 2) {
        const bool gains =
            chosen * products < 4 * most_m && count_tiles(group, n) * 10 >= blocks * 9;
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
    const bool computes_left = group->prologues[0] != NULL;
    fw_gemv_tiling made = {.most_m = fw_tuned_extents(offer).most_m,
                           .weight_vector = FW_VECTOR_BYTES / weight_bytes};
    made.n = choose_columns(offer, made.most_m, bytes);
    if (!made.n)
        return made;
    const int64_t lines = made.n << (group->partner != NULL), depth = STEP_BYTES / weight_bytes;
    const int64_t steps = fw_ceil_divide(k, depth), left_bytes = made.most_m * depth * bytes;
    const int64_t stage_bytes = lines * STEP_BYTES + (computes_left ? 0 : left_bytes);
    const int64_t tiles_each =
        fw_ceil_divide(count_tiles(group, made.n), offer->planning->target->multiprocessors);

    const int64_t prologue_rows = fw_power_of_two_at_least(made.most_m);
    const bool holds_much = computes_left && prologue_rows * steps * depth >
                                                 (int64_t)FEW_WARPS * FW_WARP * FW_PROLOGUE_VECTOR *
                                                     MOST_PROLOGUE_VECTORS;
    const bool is_deep = k >= LEAST_DEPTH_FOR_MANY && tiles_each <= MOST_TILES_EACH_FOR_MANY &&
                         stage_bytes <= MOST_STAGE_BYTES_FOR_MANY;
    made.warps = holds_much || is_deep ? MANY_WARPS : FEW_WARPS;
    if (computes_left) {
        made.prologue_lanes = made.warps * FW_WARP / prologue_rows;
        made.prologue_vectors =
            fw_ceil_divide(steps * depth, made.prologue_lanes * FW_PROLOGUE_VECTOR);
    }

    /* A row or two take too little of a stage to count. */
    const int64_t fitting = made.most_m <= 2 ? RING_BYTES / made.warps / (lines * STEP_BYTES)
                                             : (tiles_each == 1 ? LONE_RING_BYTES : RING_BYTES) /
                                                   made.warps / stage_bytes;
    made.stages = fw_min(fw_ceil_divide(steps, made.warps), fw_clamp(fitting, 2, MOST_STAGES));
    made.warp_bytes = fw_max(made.stages * stage_bytes, made.most_m * lines * 4);
    made.left_offset = made.warps * made.warp_bytes;
    made.exchange_offset = made.left_offset + (computes_left ? steps * left_bytes : 0);
    made.shared_bytes = made.exchange_offset + (computes_left ? EXCHANGE_BYTES : 0);
    made.resident_blocks = fw_min(fw_gpu_of(offer->planning->target)->shared_bytes /
                                      (made.shared_bytes + FW_RESERVED_SHARED_BYTES),
                                  MOST_RESIDENT_WARPS / made.warps);
    if (!made.resident_blocks)
        made.n = 0;
    return made;
}
