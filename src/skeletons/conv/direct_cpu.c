/* Tiling rules for kernels/cpu/cpu_convolution.h. Times are for one core. */
#include <math.h>
#include <stdlib.h>

#include "base/integer.h"
#include "skeletons/conv/direct.h"

enum {
    VECTOR_BYTES = 32,
    MOST_POSITIONS = 32,
    MOST_CHANNELS = 64,
    MOST_SLACK = 8,
    /* A tile lives on the stack. */
    MOST_REDUCED_CHANNELS = 256
};

/* Between the inputs of neighbouring positions in a tile. */
static int64_t input_step(const fw_convolution *conv, const fw_direct_tiling *tiling,
                          const fw_direct_axis *wide) {
    int box = 1;
    while (box < conv->level_count && tiling->boxes[box][FW_SPACE - 1] == 1)
        box++;
    return fw_max(fw_box_step(conv, wide, FW_SPACE - 1, box, 0) * wide->taps.down / wide->taps.up,
                  1);
}

static int64_t row_slack(const fw_direct_axis *wide, int64_t step) {
    return fw_min((wide->taps.count - 1) * llabs(wide->taps.step) / wide->taps.up / step,
                  MOST_SLACK);
}

/* Cycles for one tile of the convolution. */
static double convolution_cycles(const fw_workload *work, const fw_direct_tiling *tiling,
                                 const fw_direct_axis *wide, double vectors) {
    const fw_convolution *conv = work->conv;
    double terms = work->products / work->samples /
                   (double)(fw_level_positions(conv->levels) * conv->levels[0].channels);
    int64_t step = input_step(conv, tiling, wide) * conv->input.strides[FW_SPACE - 1];
    double positions = (double)fw_tile_positions(conv, tiling, 0);
    /* Many rows spill from the first cache, and few sums leave the multipliers waiting. */
    double gather = (4 + (conv->group_inputs > 4 ? 0.35 : 0.1) * fmin(terms, 150)) *
                        (conv->transposed ? 2 : 1) * sqrt(vectors / 4) +
                    (step == 1   ? 0
                     : step == 2 ? positions / 2
                                 : 3 * positions);
    double multiply = fmax(0.85 * (double)tiling->channels, 2) * fmax(vectors, 1.2);
    if (work->operand_bytes < work->sum_bytes) {
        gather += 4 * vectors;
        multiply += 4 * (double)tiling->channels * ceil(vectors / 2);
    }
    double taps = terms / (double)conv->group_inputs;
    return (double)tiling->tile_groups *
           (terms * (gather + multiply) + 10 * taps + 2 * (double)tiling->channels * vectors + 60);
}

static double estimate(const fw_workload *work, const fw_direct_tiling *tiling) {
    const fw_convolution *conv = work->conv;
    double tiles = work->samples * (double)tiling->passes, convolved = 1;
    fw_direct_axis laid;
    for (int axis = 0; axis < FW_SPACE; axis++) {
        if (!fw_lay_out_axis(conv, tiling, axis, &laid))
            return INFINITY;
        tiles *= (double)(laid.tasks * laid.residues);
    }
    for (int level = 1; level < conv->level_count; level++)
        convolved *= fw_tiles_pooled(conv, tiling, level);
    int64_t positions = fw_tile_positions(conv, tiling, 0);
    double vectors = (double)fw_ceil_divide(positions * work->sum_bytes, VECTOR_BYTES);
    double epilogue = fw_epilogue_ops(work, tiling, tiling->channels * tiling->tile_groups) *
                      vectors / (double)positions;
    bool scattered =
        laid.residues > 1 || fw_output_level(conv)->results.items[0].order == FW_CHANNELS_LAST;
    return FW_CPU_CYCLE *
           (tiles * (convolved * convolution_cycles(work, tiling, &laid, vectors) + epilogue) +
            work->stored_bytes * (scattered ? 1 : 0.55));
}

static fw_direct_tiling tile(const fw_workload *work) {
    const fw_convolution *conv = work->conv;
    fw_direct_tiling next = {.tile_groups = work->reduces ? conv->groups : 1, .time = INFINITY};
    if (work->reduces && conv->levels[0].channels > MOST_REDUCED_CHANNELS)
        return next;
    next.group_tiles = work->reduces ? 1 : fw_ceil_divide(conv->group_outputs, MOST_CHANNELS);
    next.channels = fw_ceil_divide(conv->group_outputs, next.group_tiles);
    next.passes = conv->groups / next.tile_groups * next.group_tiles;
    for (int box = 0; box <= conv->level_count; box++)
        for (int axis = 0; axis < FW_SPACE; axis++)
            next.boxes[box][axis] = 1;
    fw_direct_tiling best = next;
    /* A tile can hold whole windows of the last few levels, if they leave it evenly spaced. */
    for (int level = conv->level_count - 1, room = MOST_POSITIONS; room > 0; level--) {
        for (int64_t positions = room; positions > 0; positions /= 2) {
            next.boxes[conv->level_count][FW_SPACE - 1] = positions;
            next.time = estimate(work, &next);
            if (next.time < best.time)
                best = next;
        }
        fw_window window = conv->levels[level].windows[FW_SPACE - 1];
        if (!level || window.size != window.stride || window.dilation > 1 || room % window.size ||
            (conv->transposed && conv->levels[0].windows[FW_SPACE - 1].stride > 1))
            break;
        next.boxes[level][FW_SPACE - 1] = window.size;
        room /= window.size;
    }
    return best;
}

static void configure(const fw_workload *work, const fw_direct_tiling *tiling,
                      const fw_direct_axis *axes, fw_text *source, fw_kernel *kernel,
                      fw_launch *launch) {
    (void)launch;
    const fw_direct_axis *wide = &axes[FW_SPACE - 1];
    int64_t step = input_step(work->conv, tiling, wide);
    fw_define(source, "INPUT_STEP", step);
    fw_define(source, "ROW_SLACK", row_slack(wide, step));
    fw_define(source, "TILE_GROUPS", tiling->tile_groups);
    kernel->elements = work->conv->levels[0].samples;
    /* A core does several simple ops in a cycle. */
    kernel->cost = (int64_t)(8 * tiling->time / FW_CPU_CYCLE / work->samples) + 1;
}

const fw_direct_rules fw_cpu_convolution = {tile, configure};
