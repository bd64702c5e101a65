/* Chooses the TMA GEMM's tiling, and lays out its shared memory. */
#include <math.h>

#include "skeletons/gemm/tma_gemm.h"

enum {
    GROUP_ROWS = 64,
    TRANSPOSED_LINES = 64, /* in a box of a transposed operand */
    NARROWEST = 32,
    WIDEST = 256,
    WIDEST_EXACT = 64,         /* which takes three sets of accumulators */
    WIDEST_WITH_MAPPING = 128, /* which leaves it registers */
    MOST_SPLITS = 8,
    FEWEST_STAGES = 3,
    MOST_STAGES = 16,
    BARRIER_BYTES = 24 * (MOST_STAGES + 2)
};

int64_t fw_tma_steps(const fw_tma_work *work, int64_t k) {
    return fw_ceil_divide(k * work->factor_bytes, FW_BOX_LINE_BYTES);
}

int64_t fw_tma_column_tiles(const fw_tma_work *work, const fw_tma_tiling *tiling) {
    int64_t tiles = 0;
    for (int i = 0; i < work->product_count; i++)
        tiles += fw_ceil_divide(work->n[i] << work->is_paired, work->band ? work->band : tiling->n);
    return tiles;
}

/* Exact floats are split in two. */
static int64_t stage_bytes(const fw_tma_work *work, const fw_tma_tiling *tiling) {
    return (tiling->left_lines + tiling->n) * FW_BOX_LINE_BYTES << work->is_exact;
}

/* The part that the epilogue is handed, and the bias. */
static int64_t handoff_bytes(const fw_tma_tiling *tiling) {
    if (!tiling->is_persistent)
        return fw_ceil_divide(tiling->left_lines, tiling->splits) * tiling->splits * tiling->n * 4;
    const int64_t elements = tiling->m * tiling->n / tiling->row_passes / tiling->column_passes;
    return tiling->rounds ? elements * 2 + tiling->n * 4 : elements * 4;
}

/* Completes a tiling. Returns whether the kernel can have it. */
static bool lay_out(const fw_target *target, const fw_tma_work *work, fw_tma_tiling *tiling) {
    const int64_t part_columns = tiling->n / tiling->column_passes;
    tiling->rounds =
        tiling->is_persistent && work->may_round && tiling->n * 2 % FW_BOX_LINE_BYTES == 0;
    /* All threads get equally many registers, so wider tiles leave room for fewer warpgroups. The
     * loader's warp counts towards those. */
    tiling->finishers = tiling->n > 192 ? 96 : tiling->n > 128 ? 224 : 2 * tiling->m;
    if (work->mapping_ops > 0)
        tiling->finishers -= FW_WARP;
    if (work->is_exact && tiling->m > GROUP_ROWS)
        return false;
    if (work->is_exact && tiling->resident_blocks == 1)
        tiling->finishers *= 2;
    tiling->held_bytes = tiling->n > 192 ? 256 : tiling->n > 128 ? 240 : 128;
    const bool is_short = !tiling->is_persistent && !work->is_left_transposed && !work->has_squares;
    tiling->left_lines =
        is_short ? fw_min(tiling->m, fw_ceil_divide(work->most_m, 8) * 8) : tiling->m;
    if (part_columns * (tiling->rounds ? 2 : 4) % FW_BOX_LINE_BYTES ||
        (part_columns >> work->is_paired) % work->span ||
        (work->is_paired && tiling->column_passes > 1) ||
        (work->is_exact && (tiling->is_persistent || tiling->n > WIDEST_EXACT)) ||
        (work->has_squares && (tiling->splits > 1 || tiling->cluster_n > 1)) ||
        (work->mapping_ops > 0 && tiling->n > WIDEST_WITH_MAPPING) ||
        (work->is_right_transposed && (tiling->n >> work->is_paired) % TRANSPOSED_LINES) ||
        tiling->splits > fw_tma_steps(work, work->least_k))
        return false;
    /* Each band has a left operand of its own. Statistics need whole slabs in a part. */
    if ((work->band && (tiling->n < work->band || tiling->cluster_n > 1 || work->span > 1)) ||
        (work->has_statistics && (tiling->splits > 1 || tiling->row_passes > 1 || work->span > 1)))
        return false;
    const int64_t room =
        fw_gpu_of(target)->shared_bytes / tiling->resident_blocks - FW_RESERVED_SHARED_BYTES;
    const int64_t steps = fw_ceil_divide(fw_tma_steps(work, work->k), tiling->splits);
    const int64_t fitting =
        (room - BARRIER_BYTES - handoff_bytes(tiling)) / stage_bytes(work, tiling);
    const int64_t wanted = tiling->is_persistent ? MOST_STAGES : fw_clamp(steps, 2, MOST_STAGES);
    tiling->stages = fw_min(fitting, wanted);
    /* The tensor cores read 64 rows of the last stage, however few it holds. */
    tiling->barriers_offset =
        fw_max(tiling->stages * stage_bytes(work, tiling) + handoff_bytes(tiling),
               tiling->stages * stage_bytes(work, tiling) +
                   (tiling->m - tiling->left_lines - tiling->n) * FW_BOX_LINE_BYTES);
    tiling->shared_bytes = tiling->barriers_offset + BARRIER_BYTES;
    /* A persistent block lays its last tile in the stages. */
    const int64_t tile_bytes = tiling->m * tiling->n * (tiling->rounds ? 2 : 4);
    return tiling->stages >= fw_min(wanted, FEWEST_STAGES) && tiling->shared_bytes <= room &&
           (!tiling->is_persistent || tile_bytes <= tiling->stages * stage_bytes(work, tiling));
}

static void consider(const fw_target *target, const fw_tma_work *work, fw_tma_tiling next,
                     fw_tma_tiling *best) {
    if (!lay_out(target, work, &next))
        return;
    next.time = fw_time_tma_gemm(target, work, &next);
    if (next.time < best->time)
        *best = next;
}

static void consider_persistent(const fw_target *target, const fw_tma_work *work, int64_t n,
                                fw_tma_tiling *best) {
    static const int64_t clusters[][2] = {{2, 1}, {1, 2}, {1, 1}};
    static const int64_t passes[][2] = {{1, 1}, {2, 1}, {2, 2}};
    for (int c = 0; c < FW_COUNT(clusters); c++)
        for (int p = 0; p < FW_COUNT(passes); p++)
            consider(target, work,
                     (fw_tma_tiling){(int64_t)2 * GROUP_ROWS, n, true, clusters[c][0],
                                     clusters[c][1], 1, passes[p][0], passes[p][1],
                                     .resident_blocks = 1},
                     best);
}

static void consider_one_tile(const fw_target *target, const fw_tma_work *work, int64_t n,
                              fw_tma_tiling *best) {
    for (int64_t m = GROUP_ROWS; m <= (int64_t)2 * GROUP_ROWS; m *= 2)
        for (int64_t splits = 1; splits <= MOST_SPLITS; splits++)
            for (int64_t resident = m == GROUP_ROWS ? 2 : 1; resident > 0; resident--)
                consider(
                    target, work,
                    (fw_tma_tiling){m, n, false, 1, 1, splits, 1, 1, .resident_blocks = resident},
                    best);
}

fw_tma_tiling fw_tile_tma_gemm(const fw_target *target, const fw_tma_work *work) {
    fw_tma_tiling best = {.time = INFINITY};
    for (int64_t n = WIDEST; n >= NARROWEST; n -= NARROWEST) {
        if (n >= WIDEST / 4)
            consider_persistent(target, work, n, &best);
        if (n <= WIDEST / 2)
            consider_one_tile(target, work, n, &best);
    }
    return best;
}
