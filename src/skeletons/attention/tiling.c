#include "skeletons/attention/tiling.h"

#include <math.h>

enum {
    WARPGROUP = 128,
    BOX_COLUMNS = FW_BOX_LINE_BYTES / 2,
    FEWEST_COLUMNS = 32,
    COLUMN_STEP = 16,
    MOST_COLUMNS = 256,
    MOST_SPLITS = 8,
    MOST_STAGES = 8,
    STAGE_BARRIER_BYTES = 24,
    THIRD_OF_REGISTERS = 168,
    /* For addresses, counters and the softmax's state. */
    OTHER_REGISTERS = 40
};

static int64_t padded(int64_t width) {
    return fw_ceil_divide(width, FEWEST_COLUMNS) * FEWEST_COLUMNS;
}

static int64_t tile_bytes(const fw_attention_work *work, int64_t rows, int64_t width) {
    return work->pieces * fw_ceil_divide(width, BOX_COLUMNS) * rows * FW_BOX_LINE_BYTES;
}

/* That a multiplying thread needs. Weights are packed as their scores are given up. */
static double registers_for(const fw_attention_work *work, const fw_attention_tiling *tiling) {
    const double scores = (double)tiling->n / 2, fragments = scores * (double)work->pieces / 2;
    const bool is_split = work->pieces > 1, is_forward = work->op == FW_ATTENTION;
    const int64_t sums = !is_forward * padded(work->width) +
                         (work->op != FW_QUERY_GRADIENT) * padded(work->value_width);
    const double kept = is_forward ? tiling->overlaps * fragments : scores;
    const double mixing =
        fragments + is_split * BOX_COLUMNS / 2.0 + (work->op == FW_KEY_GRADIENT) * scores;
    const double addresses = is_forward ? 0 : 8 + is_split * 24;
    return OTHER_REGISTERS + addresses + (double)sums / 2 +
           fmax(scores * (1 + work->registers) + kept, mixing);
}

/* Each lane of a quarter of a multiprocessor has 512 registers, for a warp of every warpgroup. Two
 * warpgroups that multiply take over those that the loader's does not need. */
static void share_registers(const fw_attention_work *work, fw_attention_tiling *tiling) {
    const bool is_split = work->pieces > 1;
    tiling->threads =
        tiling->groups * WARPGROUP + (tiling->groups > 1 || is_split ? WARPGROUP : FW_WARP);
    tiling->loaders_registers = is_split ? 88 : 40;
    tiling->registers = tiling->groups > 1
                            ? ((int64_t)3 * THIRD_OF_REGISTERS - tiling->loaders_registers) / 2
                        : tiling->resident_blocks == 1 ? 255
                        : is_split                     ? 128
                                                       : THIRD_OF_REGISTERS;
}

static bool lay_out(const fw_target *target, const fw_attention_work *work,
                    fw_attention_tiling *tiling) {
    const int64_t room =
        fw_gpu_of(target)->shared_bytes / tiling->resident_blocks - FW_RESERVED_SHARED_BYTES;
    const int64_t rows = fw_min(work->most_rows, FW_GROUP_ROWS);
    const int64_t spare_bytes =
        work->op == FW_KEY_GRADIENT ? MOST_STAGES * tiling->n * 4
        : tiling->splits > 1
            ? fw_ceil_divide(rows, tiling->splits) * tiling->splits * (work->value_width + 2) * 4
            : 0;
    tiling->stage_bytes = tile_bytes(work, tiling->n, fw_max(work->width, work->value_width));
    tiling->own_bytes =
        tile_bytes(work, FW_GROUP_ROWS, work->width) +
        (work->op != FW_ATTENTION) * tile_bytes(work, FW_GROUP_ROWS, work->value_width);
    const int64_t own_bytes = tiling->groups * tiling->own_bytes;
    const int64_t left =
        room - own_bytes - spare_bytes - (int64_t)MOST_STAGES * STAGE_BARRIER_BYTES;
    const int64_t items = work->stacks * fw_ceil_divide(work->rows, tiling->groups * FW_GROUP_ROWS);
    const int64_t slots = target->multiprocessors * tiling->resident_blocks;
    const int64_t steps = fw_ceil_divide(work->columns, tiling->n * tiling->splits) * work->repeats;
    /* A block with one short item leaves room for the kernels before and after it. */
    const int64_t fewest = 2 + tiling->overlaps;
    const int64_t wanted = items > slots ? MOST_STAGES : fw_clamp(2 * steps, fewest, MOST_STAGES);
    tiling->own_buffers =
        1 + (work->pieces == 1 && items > slots && left - own_bytes >= 4 * tiling->stage_bytes);
    tiling->stages =
        fw_min((left - (tiling->own_buffers - 1) * own_bytes) / tiling->stage_bytes, wanted);
    tiling->own_offset = tiling->stages * tiling->stage_bytes;
    tiling->spare_offset = tiling->own_offset + tiling->own_buffers * own_bytes;
    tiling->barriers_offset = tiling->spare_offset + spare_bytes;
    tiling->shared_bytes = tiling->barriers_offset + tiling->stages * STAGE_BARRIER_BYTES;
    tiling->pairs_tiles = work->is_causal && items > slots && tiling->splits == 1;
    return tiling->stages >= fewest;
}

/* Of one step of all the warpgroups on a multiprocessor. These are cycles, fitted to an H200. */
static double step_time(const fw_attention_work *work, const fw_attention_tiling *tiling,
                        double groups) {
    const bool is_split = work->pieces > 1, is_forward = work->op == FW_ATTENTION;
    const double n = (double)tiling->n;
    /* Narrow tiles of scores wait for shared memory. */
    const double scoring =
        (double)(work->width + !is_forward * work->value_width) * fmax(n, (n + 64) / 1.8);
    const double mixing = n * (double)(!is_forward * padded(work->width) +
                                       (work->op != FW_QUERY_GRADIENT) * padded(work->value_width));
    const double products = (scoring + mixing) / 32 * (is_split ? 6 : 1);
    const double softmax = n / 2 * (12 + work->ops + is_split * 8) + 150;
    const double shared =
        fmax(products, softmax) + (tiling->overlaps ? 0.2 : 0.55) * fmin(products, softmax);
    return fmax(groups * shared, softmax + products * (tiling->overlaps ? 0.5 : 1) + 350);
}

static double time_of(const fw_target *target, const fw_attention_work *work,
                      const fw_attention_tiling *tiling) {
    const int64_t m = tiling->groups * FW_GROUP_ROWS, tiles = fw_ceil_divide(work->rows, m);
    const int64_t units =
        work->stacks * fw_ceil_divide(tiles, 1 + tiling->pairs_tiles) * tiling->splits;
    /* A cluster lies within a group of multiprocessors. With more than two blocks, some stay idle.
     */
    const int64_t crowd =
        fw_ceil_divide(units, target->multiprocessors * (tiling->splits > 2 ? 5 : 6) / 6);
    const double neighbours = (double)fw_min(crowd, tiling->resident_blocks);
    const double turns = (double)(fw_ceil_divide(crowd, tiling->resident_blocks) *
                                  fw_min(tiles, 1 + tiling->pairs_tiles));
    double steps = (double)fw_ceil_divide(work->columns, tiling->n * tiling->splits);
    /* A causal mask leaves half, and whole steps along the diagonal. */
    if (tiling->pairs_tiles)
        steps =
            fmin(steps,
                 (steps + (double)(m + tiling->n - fw_gcd(m, tiling->n)) / (double)tiling->n) / 2);
    steps *= (double)work->repeats;
    const double waiting = tiling->stages < fw_min(3, (int64_t)(2 * steps)) ? 1200 : 0;
    const double splitting =
        work->pieces > 1 ? (double)(tiling->n * (work->width + work->value_width)) / 4 : 0;
    const double step =
        fmax(step_time(work, tiling, (double)tiling->groups * neighbours), splitting) + waiting;
    const double merging =
        tiling->splits > 1 ? 1200 + (double)(fw_min(work->rows, m) * work->value_width) * 0.6 : 0;
    /* Blocks that share a multiprocessor each load the keys. */
    return turns * (steps * step * (1 + 0.07 * (neighbours - 1)) + 1200) + merging;
}

static void consider(const fw_target *target, const fw_attention_work *work,
                     fw_attention_tiling next, fw_attention_tiling *best) {
    share_registers(work, &next);
    if (!lay_out(target, work, &next))
        return;
    /* The narrowest tiles serve even a hook that spills. */
    const bool spills = registers_for(work, &next) > (double)next.registers;
    next.time = time_of(target, work, &next) * (spills ? (double)next.n : 1);
    if (next.time < best->time)
        *best = next;
}

fw_attention_tiling fw_tile_attention(const fw_target *target, const fw_attention_work *work) {
    fw_attention_tiling best = {.time = INFINITY};
    const bool may_overlap = work->op == FW_ATTENTION && work->pieces == 1;
    /* Past 128 columns a step gains little, and a mask can skip less. */
    const int64_t widest = work->most_columns <= MOST_COLUMNS ? MOST_COLUMNS : MOST_COLUMNS / 2;
    for (int64_t n = FEWEST_COLUMNS; n <= widest; n += COLUMN_STEP)
        for (int overlaps = may_overlap && work->most_columns > n; overlaps >= 0; overlaps--) {
            consider(target, work, (fw_attention_tiling){2, n, 1, 1, .overlaps = overlaps}, &best);
            for (int64_t splits = 1; splits <= (work->op == FW_ATTENTION ? MOST_SPLITS : 1);
                 splits *= 2)
                for (int64_t resident = 2; resident > 0; resident--)
                    consider(target, work,
                             (fw_attention_tiling){1, n, splits, resident, .overlaps = overlaps},
                             &best);
        }
    return best;
}
