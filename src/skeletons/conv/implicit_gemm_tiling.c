/* Tiling rules for kernels/cuda/conv/implicit_gemm.cuh: every tiling that fits is timed by a model,
 * and the least wins. */
#include <math.h>
#include <stdlib.h>

#include "base/integer.h"
#include "skeletons/conv/implicit_gemm.h"

enum {
    SLOT_BYTES = 16,
    MOST_COLUMNS = 256,
    /* One instruction's sums must fit the registers that a thread is launched with. */
    MOST_PIECE_COLUMNS = 128,
    MOST_POSITIONS = 10,
    /* More would leave the L1 cache too little for the loads that are under way. */
    MOST_SHARED_BYTES = 195 << 10,
    FEWEST_STAGES = 3,
    MOST_STAGES = 8,
    MOST_STEP_CHANNELS = 32,
    MOST_LOADS = 40, /* that a staging thread has on their way */
    /* Of split operands: the large products that the cores add, rounding towards zero. */
    LONGEST_RUN = 12,
    MOST_RESIDUES = 8,
    MOST_TAPS = 32,
    MOST_WEIGHT_BYTES = 1 << 30,
    /* Coordinates are sums of a few such numbers, in 32 bits. */
    MOST_EXTENT = 1 << 27
};

static int64_t rounded_up(int64_t count, int64_t multiple) {
    return fw_ceil_divide(count, multiple) * multiple;
}

static bool is_possible(const fw_workload *work) {
    const fw_convolution *conv = work->conv;
    const fw_level *level = conv->levels;
    bool possible = work->operand_bytes == 4 && conv->groups == 1 && conv->level_count == 1 &&
                    !level->reduces && level->channels > 1 && level->channels <= MOST_EXTENT &&
                    conv->group_inputs <= MOST_EXTENT;
    for (int i = 0; i < level->results.count; i++)
        possible &= level->results.items[i].order == FW_CHANNELS_FIRST;
    for (int axis = 0; axis < FW_SPACE; axis++) {
        fw_window window = level->windows[axis];
        possible &= window.size <= MOST_TAPS && window.stride <= MOST_RESIDUES &&
                    fw_max(fw_max(level->extents[axis], conv->input.extents[axis]),
                           fw_max(window.padding, fw_window_span(window))) <= MOST_EXTENT;
    }
    return possible;
}

static fw_patch_axis lay_out_axis(const fw_convolution *conv, int axis, int64_t box,
                                  bool is_one_tap) {
    fw_taps taps = fw_taps_of(conv, axis);
    int64_t first = fw_ceil_divide(taps.shift, taps.up), last = first, gap = taps.down;
    for (int64_t tap = 1; tap < taps.count && !is_one_tap; tap++) {
        last = fw_ceil_divide(taps.shift + tap * taps.step, taps.up);
        gap = fw_gcd(gap, last - first);
    }
    int64_t planes = taps.down / gap, period = taps.up / fw_gcd(taps.up, taps.step);
    return (fw_patch_axis){.taps = taps,
                           .period = period,
                           .most_taps = fw_ceil_divide(taps.count, period),
                           .box = box,
                           .tiles = fw_ceil_divide(conv->levels[0].extents[axis], box * taps.up),
                           .lowest = fw_min(first, last),
                           .inputs = (box - 1) * planes + llabs(last - first) / gap + 1,
                           .gap = gap,
                           .planes = planes};
}

int64_t fw_patch_misalignment(const fw_convolution *conv, int64_t width) {
    int64_t extent = conv->levels[0].extents[FW_SPACE - 1];
    width *= fw_taps_of(conv, FW_SPACE - 1).up;
    return FW_SECTOR - fw_gcd(FW_SECTOR, width < extent ? fw_gcd(extent, width) : extent);
}

static bool lay_out_stores(const fw_convolution *conv, fw_patch_tiling *tiling) {
    const fw_patch_axis *high = tiling->axes + 1, *wide = high + 1;
    int64_t extent = conv->levels[0].extents[FW_SPACE - 1],
            slack = fw_patch_misalignment(conv, wide->box);
    tiling->lines_are_whole = wide->tiles == 1 && high->taps.up == 1;
    int64_t run = tiling->lines_are_whole ? high->box * extent : wide->box * wide->taps.up;
    tiling->run_lanes = rounded_up(run + slack, FW_SECTOR);
    tiling->positions =
        fw_ceil_divide(tiling->run_lanes * (tiling->lines_are_whole ? 1 : high->box), FW_WARP);
    return tiling->positions <= MOST_POSITIONS;
}

/* Completes a tiling whose axes, step and place for the weights are set. */
static bool fits(const fw_workload *work, fw_patch_tiling *tiling) {
    const fw_patch_axis *deep = tiling->axes, *high = deep + 1, *wide = deep + 2;
    int64_t chunks = fw_ceil_divide(work->conv->group_inputs, tiling->step_channels),
            groups = tiling->step_channels / FW_PRODUCT_DEPTH;
    tiling->flushes =
        tiling->parts > 1 && chunks * deep->most_taps * high->most_taps > tiling->step_rows;
    tiling->pitch = fw_ceil_divide(wide->inputs, wide->planes);
    int64_t columns = (high->box - 1) * tiling->pitch + wide->box;
    tiling->pieces = fw_ceil_divide(columns, MOST_PIECE_COLUMNS);
    tiling->columns = rounded_up(columns, 8 * tiling->pieces);
    if (tiling->columns * wide->taps.up > MOST_COLUMNS >> tiling->flushes ||
        fw_max(wide->inputs, high->inputs) > MOST_SHARED_BYTES ||
        (tiling->parts > 1 && tiling->step_rows * wide->most_taps * groups > LONGEST_RUN))
        return false;
    tiling->plane = fw_ceil_divide(high->inputs, high->planes) * tiling->pitch;
    /* The last product's spare columns read past the patch. */
    tiling->slots =
        rounded_up(high->planes * wide->planes * tiling->plane + 8 * tiling->pieces - 1, 8);
    int64_t each = fw_ceil_divide(high->inputs * wide->inputs, FW_WARPGROUP);
    tiling->inputs_at_once =
        fw_ceil_divide(each, fw_ceil_divide(each, MOST_LOADS / tiling->step_channels));
    /* So that a warp's stores of sums use every bank. */
    tiling->sums_pitch =
        rounded_up(tiling->columns * wide->taps.up, FW_WARP) + (wide->taps.up % 2 ? 8 : 16);
    int64_t row_bytes = wide->taps.count * groups * tiling->parts * FW_TAP_BYTES;
    tiling->weight_bytes = deep->taps.count * chunks * high->taps.count * row_bytes;
    tiling->stage_bytes = tiling->parts * 2 * groups * tiling->slots * SLOT_BYTES +
                          (tiling->keeps_weights ? 0 : tiling->step_rows * row_bytes);
    int64_t fixed = (tiling->keeps_weights ? tiling->weight_bytes : 0) +
                    FW_PATCH_TILE_CHANNELS * tiling->sums_pitch * 4 + FW_PATCH_BARRIER_BYTES;
    tiling->stages = fw_min((MOST_SHARED_BYTES - fixed) / tiling->stage_bytes, MOST_STAGES);
    tiling->shared_bytes = fixed + tiling->stages * tiling->stage_bytes;
    int64_t together = tiling->keeps_weights ? tiling->channel_tiles : 1;
    tiling->blocks = work->target->multiprocessors / together * together;
    return tiling->stages >= FEWEST_STAGES && tiling->blocks > 0 &&
           tiling->weight_bytes <= MOST_WEIGHT_BYTES / tiling->channel_tiles;
}

static void try_steps(const fw_workload *work, fw_patch_tiling next, fw_patch_tiling *best) {
    for (next.step_channels = FW_PRODUCT_DEPTH; next.step_channels <= MOST_STEP_CHANNELS;
         next.step_channels *= 2)
        for (int keeps = 0; keeps <= 1; keeps++) {
            next.keeps_weights = keeps;
            next.time = fits(work, &next) ? fw_time_patches(work, &next) : INFINITY;
            if (next.time < best->time)
                *best = next;
        }
}

/* Whether no smaller box makes as few tiles. */
static bool is_even_share(int64_t extent, int64_t box) {
    return fw_ceil_divide(extent, fw_ceil_divide(extent, box)) == box;
}

static int64_t extent_of_a_residue(const fw_convolution *conv, int axis) {
    return fw_ceil_divide(conv->levels[0].extents[axis], fw_taps_of(conv, axis).up);
}

static void try_heights(const fw_workload *work, fw_patch_tiling next, fw_patch_tiling *best) {
    const fw_convolution *conv = work->conv;
    for (int64_t height = 1; height * next.axes[2].box <= MOST_COLUMNS; height++) {
        next.axes[1] = lay_out_axis(conv, 1, height, true);
        if (!is_even_share(extent_of_a_residue(conv, 1), height) || !lay_out_stores(conv, &next))
            continue;
        next.step_rows = 1;
        try_steps(work, next, best);
        next.axes[1] = lay_out_axis(conv, 1, height, false);
        next.step_rows = next.axes[1].most_taps;
        if (next.step_rows > 1)
            try_steps(work, next, best);
    }
}

fw_patch_tiling fw_tile_patches(const fw_workload *work) {
    const fw_convolution *conv = work->conv;
    fw_patch_tiling best = {.time = INFINITY};
    if (!is_possible(work))
        return best;
    const fw_node *convolution = fw_node_at(work->graph, fw_level_source(conv->levels));
    fw_patch_tiling next = {.axes = {lay_out_axis(conv, 0, 1, true)},
                            .parts = convolution->attributes.allows_tf32 ? 1 : 2,
                            .channel_tiles =
                                fw_ceil_divide(conv->group_outputs, FW_PATCH_TILE_CHANNELS)};
    const int64_t extent = extent_of_a_residue(conv, 2), up = fw_taps_of(conv, 2).up;
    for (int64_t width = 1; width <= fw_min(extent, MOST_COLUMNS / up); width++) {
        if (!is_even_share(extent, width) && width * up % FW_SECTOR)
            continue;
        next.axes[2] = lay_out_axis(conv, 2, width, false);
        try_heights(work, next, &best);
    }
    return best;
}
