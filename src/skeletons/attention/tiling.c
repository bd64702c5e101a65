#include "skeletons/attention/tiling.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    WARPGROUP = 128,
    BOX_COLUMNS = FW_BOX_LINE_BYTES / 2,
    COLUMN_STEP = 32,
    MOST_COLUMNS = 256,
    MOST_GROUPS = 3,
    MOST_SPLITS = 8,
    MOST_STAGES = 8,
    STAGE_BARRIER_BYTES = 24,
    /* For addresses, counters and the softmax's state. */
    OTHER_REGISTERS = 40
};

static int64_t padded(int64_t width) {
    return fw_ceil_divide(width, COLUMN_STEP) * COLUMN_STEP;
}

static int64_t tile_bytes(const fw_attention_work *work, int64_t rows, int64_t width) {
    return work->pieces * fw_ceil_divide(width, BOX_COLUMNS) * rows * FW_BOX_LINE_BYTES;
}

/* That a multiplying thread needs. Weights are packed as their scores are given up. */
static double registers_for(const fw_attention_work *work, const fw_attention_tiling *tiling) {
    const double scores = (double)tiling->n / 2, fragments = scores * (double)work->pieces / 2;
    const bool is_split = work->pieces > 1;
    const int64_t sums = (work->op != FW_ATTENTION) * padded(work->width) +
                         (work->op != FW_QUERY_GRADIENT) * padded(work->value_width);
    const double kept = work->op == FW_ATTENTION ? tiling->overlaps * fragments : scores;
    const double mixing = fragments + is_split * BOX_COLUMNS / 2.0 + (work->op == FW_KEY_GRADIENT) * scores;
    return OTHER_REGISTERS + (double)sums / 2 + fmax(scores * (1 + work->registers) + kept, mixing);
}

/* A quarter of a multiprocessor has 512 registers for each lane, and a warp of every warpgroup. */
static void share_registers(const fw_attention_work *work, fw_attention_tiling *tiling) {
    const bool is_split = work->pieces > 1;
    const int64_t warps = tiling->groups + 1, all = 512 / warps / 8 * 8 * warps;
    tiling->threads = tiling->groups > 1 || is_split ? warps * WARPGROUP : WARPGROUP + FW_WARP;
    tiling->loaders_registers = is_split ? 72 : tiling->groups == 2 ? 40 : 32;
    tiling->registers = tiling->groups > 1 ? (all - tiling->loaders_registers) / tiling->groups / 8 * 8
                        : tiling->resident_blocks == 1 ? 255
                        : is_split                     ? 128
                                                       : 168;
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
    tiling->own_bytes = tile_bytes(work, FW_GROUP_ROWS, work->width) +
                        (work->op != FW_ATTENTION) * tile_bytes(work, FW_GROUP_ROWS, work->value_width);
    const int64_t own_bytes = tiling->groups * tiling->own_bytes;
    const int64_t left = room - own_bytes - spare_bytes - (int64_t)MOST_STAGES * STAGE_BARRIER_BYTES;
    const int64_t items = work->stacks * fw_ceil_divide(work->rows, tiling->groups * FW_GROUP_ROWS);
    const int64_t slots = target->multiprocessors * tiling->resident_blocks;
    const int64_t steps = fw_ceil_divide(work->columns, tiling->n * tiling->splits) * work->repeats;
    /* A block with one short item leaves room for the kernels before and after it. */
    const int64_t wanted = items > slots ? MOST_STAGES : fw_min(2 * steps, MOST_STAGES);
    tiling->own_buffers =
        1 + (work->pieces == 1 && items > slots && left - own_bytes >= 4 * tiling->stage_bytes);
    tiling->stages = fw_min((left - (tiling->own_buffers - 1) * own_bytes) / tiling->stage_bytes, wanted);
    tiling->own_offset = tiling->stages * tiling->stage_bytes;
    tiling->spare_offset = tiling->own_offset + tiling->own_buffers * own_bytes;
    tiling->barriers_offset = tiling->spare_offset + spare_bytes;
    tiling->shared_bytes = tiling->barriers_offset + tiling->stages * STAGE_BARRIER_BYTES;
    tiling->pairs_tiles = work->is_causal && items > slots && tiling->splits == 1;
    return tiling->stages >= 2;
}

/* In cycles. */
static double time_of(const fw_target *target, const fw_attention_work *work,
                      const fw_attention_tiling *tiling) {
    const bool is_split = work->pieces > 1;
    const double n = (double)tiling->n;
    const int64_t m = tiling->groups * FW_GROUP_ROWS, tiles = fw_ceil_divide(work->rows, m);
    const int64_t units = work->stacks * fw_ceil_divide(tiles, 1 + tiling->pairs_tiles) * tiling->splits;
    const int64_t usable = tiling->splits > 2 ? target->multiprocessors * 5 / 6 : target->multiprocessors;
    const int64_t crowd = fw_ceil_divide(units, usable);
    const double neighbours = (double)fw_min(crowd, tiling->resident_blocks);
    const double turns = (double)(fw_ceil_divide(crowd, tiling->resident_blocks) *
                                  fw_min(tiles, 1 + tiling->pairs_tiles));
    double steps = (double)fw_ceil_divide(work->columns, tiling->n * tiling->splits);
    if (tiling->pairs_tiles)
        steps = (steps + fmax((double)m / n, 1)) / 2;
    steps *= (double)work->repeats;
    /* Narrow tiles of scores wait for shared memory. */
    const double scoring = (double)(work->width + (work->op != FW_ATTENTION) * work->value_width) *
                           fmax(n, (n + 64) / 1.8);
    const double mixing = n * (double)((work->op != FW_ATTENTION) * padded(work->width) +
                                       (work->op != FW_QUERY_GRADIENT) * padded(work->value_width));
    const double products = (scoring + mixing) / 32 * (is_split ? 6 : 1);
    const double ops = (work->op == FW_ATTENTION ? 10 : 12) + work->ops + is_split * 8;
    const double softmax = n / 2 * ops + 150;
    const double groups = (double)tiling->groups * neighbours;
    const double alone = (tiling->overlaps ? softmax + scoring / 32 : softmax + products) + 300;
    const double loading = (tiling->stages < fw_min(4, (int64_t)(2 * steps)) ? 1200 : 0) +
                           is_split * n * (double)(work->width + work->value_width) / 5;
    const double step = fmax(fmax(groups * (fmax(products, softmax) + 0.3 * fmin(products, softmax)), alone), loading);
    const double merging = tiling->splits > 1 ? 1200 : 0;
    return turns * (steps * step + 1000) + merging;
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
    const char *forced = getenv(work->op == FW_ATTENTION ? "FW_ATT" : work->op == FW_KEY_GRADIENT ? "FW_ATK" : "FW_ATQ");
    if (forced && *forced) {
        int g, n, s, r, o, t;
        sscanf(forced, "%d,%d,%d,%d,%d,%d", &g, &n, &s, &r, &o, &t);
        consider(target, work, (fw_attention_tiling){g, n, s, r, o, t}, &best);
        if (isinf(best.time))
            fw_throw(FW_INVALID, "no fit");
        return best;
    }
    for (int64_t n = COLUMN_STEP; n <= MOST_COLUMNS; n += COLUMN_STEP)
        for (int overlaps = may_overlap && work->most_columns > n; overlaps >= 0; overlaps--) {
            for (int64_t groups = 2; groups <= MOST_GROUPS; groups++)
                consider(target, work, (fw_attention_tiling){groups, n, 1, 1, overlaps, overlaps}, &best);
            for (int64_t splits = 1; splits <= (work->op == FW_ATTENTION ? MOST_SPLITS : 1); splits *= 2)
                for (int64_t resident = 2; resident > 0; resident--)
                    consider(target, work, (fw_attention_tiling){1, n, splits, resident, overlaps}, &best);
        }
    return best;
}
