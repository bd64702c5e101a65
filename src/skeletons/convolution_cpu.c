/* Tiling rules for kernels/cpu/cpu_convolution.h, and what oneDNN is expected to take. Times are
 * for one core, in nominal cycles. None looks at the machine, so results do not depend on it. */
#include <math.h>
#include <stdlib.h>

#include "base/integer.h"
#include "skeletons/convolution.h"

enum {
    VECTOR_BYTES = 32,
    MOST_POSITIONS = 32,
    MOST_CHANNELS = 64,
    MOST_SLACK = 8,
    /* A tile lives on the stack. */
    MOST_REDUCED_CHANNELS = 256
};

static const double cycle = 1 / 3e9;

/* Between the inputs of neighbouring positions in a tile. */
static int64_t input_step(const fw_chain *chain, const fw_chain_tiling *tiling,
                          const fw_chain_axis *wide) {
    int box = 1;
    while (box < chain->level_count && tiling->boxes[box][FW_SPACE - 1] == 1)
        box++;
    return fw_max(fw_box_step(chain, wide, FW_SPACE - 1, box, 0) * wide->taps.down / wide->taps.up,
                  1);
}

static int64_t row_slack(const fw_chain_axis *wide, int64_t step) {
    return fw_min((wide->taps.count - 1) * llabs(wide->taps.step) / wide->taps.up / step,
                  MOST_SLACK);
}

/* Cycles for one tile of the convolution. */
static double convolution_cycles(const fw_workload *work, const fw_chain_tiling *tiling,
                                 const fw_chain_axis *wide, double vectors) {
    const fw_chain *chain = work->chain;
    double terms = work->products / work->samples /
                   (double)(fw_level_positions(chain->levels) * chain->levels[0].channels);
    int64_t step = input_step(chain, tiling, wide) * chain->input.strides[FW_SPACE - 1];
    double positions = (double)fw_tile_positions(chain, tiling, 0);
    /* Many rows spill from the first cache, and few sums leave the multipliers waiting. */
    double gather = (4 + (chain->group_inputs > 4 ? 0.35 : 0.1) * fmin(terms, 150)) *
                        (chain->transposed ? 2 : 1) * sqrt(vectors / 4) +
                    (step == 1   ? 0
                     : step == 2 ? positions / 2
                                 : 3 * positions);
    double multiply = fmax(0.85 * (double)tiling->channels, 2) * fmax(vectors, 1.2);
    if (work->operand_bytes < work->sum_bytes) {
        gather += 4 * vectors;
        multiply += 4 * (double)tiling->channels * ceil(vectors / 2);
    }
    double taps = terms / (double)chain->group_inputs;
    return (double)tiling->tile_groups *
           (terms * (gather + multiply) + 10 * taps + 2 * (double)tiling->channels * vectors + 60);
}

static double estimate(const fw_workload *work, const fw_chain_tiling *tiling) {
    const fw_chain *chain = work->chain;
    double tiles = work->samples * (double)tiling->passes, convolved = 1;
    fw_chain_axis laid;
    for (int axis = 0; axis < FW_SPACE; axis++) {
        if (!fw_lay_out_axis(chain, tiling, axis, &laid))
            return INFINITY;
        tiles *= (double)(laid.tasks * laid.residues);
    }
    for (int level = 1; level < chain->level_count; level++)
        convolved *= fw_tiles_pooled(chain, tiling, level);
    int64_t positions = fw_tile_positions(chain, tiling, 0);
    double vectors = (double)fw_ceil_divide(positions * work->sum_bytes, VECTOR_BYTES);
    double tail = fw_tail_ops(work, tiling, tiling->channels * tiling->tile_groups) * vectors /
                  (double)positions;
    bool scattered =
        laid.residues > 1 || fw_last_level(chain)->results.items[0].order == FW_CHANNELS_LAST;
    return cycle * (tiles * (convolved * convolution_cycles(work, tiling, &laid, vectors) + tail) +
                    work->stored_bytes * (scattered ? 1 : 0.55));
}

static fw_chain_tiling tile(const fw_workload *work) {
    const fw_chain *chain = work->chain;
    fw_chain_tiling next = {.tile_groups = work->reduces ? chain->groups : 1, .time = INFINITY};
    if (work->reduces && chain->levels[0].channels > MOST_REDUCED_CHANNELS)
        return next;
    next.group_tiles = work->reduces ? 1 : fw_ceil_divide(chain->group_outputs, MOST_CHANNELS);
    next.channels = fw_ceil_divide(chain->group_outputs, next.group_tiles);
    next.passes = chain->groups / next.tile_groups * next.group_tiles;
    for (int box = 0; box <= chain->level_count; box++)
        for (int axis = 0; axis < FW_SPACE; axis++)
            next.boxes[box][axis] = 1;
    fw_chain_tiling best = next;
    /* A tile can hold whole windows of the last few levels, if they leave it evenly spaced. */
    for (int level = chain->level_count - 1, room = MOST_POSITIONS; room > 0; level--) {
        for (int64_t positions = room; positions > 0; positions /= 2) {
            next.boxes[chain->level_count][FW_SPACE - 1] = positions;
            next.time = estimate(work, &next);
            if (next.time < best.time)
                best = next;
        }
        fw_window window = chain->levels[level].windows[FW_SPACE - 1];
        if (!level || window.size != window.stride || window.dilation > 1 || room % window.size ||
            (chain->transposed && chain->levels[0].windows[FW_SPACE - 1].stride > 1))
            break;
        next.boxes[level][FW_SPACE - 1] = window.size;
        room /= window.size;
    }
    return best;
}

static void configure(const fw_workload *work, const fw_chain_tiling *tiling,
                      const fw_chain_axis *axes, fw_text *source, fw_kernel *kernel) {
    const fw_chain_axis *wide = &axes[FW_SPACE - 1];
    int64_t step = input_step(work->chain, tiling, wide);
    fw_define(source, "INPUT_STEP", step);
    fw_define(source, "ROW_SLACK", row_slack(wide, step));
    fw_define(source, "TILE_GROUPS", tiling->tile_groups);
    kernel->gap = kernel->block_rows = kernel->block_threads = 1;
    kernel->splits = kernel->last_launch_splits = 1;
    kernel->elements = work->chain->levels[0].samples;
    /* A core does several simple ops in a cycle. */
    kernel->cost = (int64_t)(8 * tiling->time / cycle / work->samples) + 1;
}

static double library_time(const fw_workload *work, bool allows_tf32) {
    (void)allows_tf32;
    const fw_chain *chain = work->chain;
    double outputs =
        work->samples * (double)(fw_level_positions(chain->levels) * chain->levels[0].channels);
    double bytes = work->input_bytes + outputs * work->operand_bytes;
    bool depthwise = chain->groups > 1 && chain->group_inputs == 1 && chain->group_outputs == 1;
    /* oneDNN works on blocks of 8 channels, and reorders its operands into them. */
    int64_t blocked = depthwise ? chain->groups : chain->group_outputs;
    double padding = (double)(fw_ceil_divide(blocked, 8) * 8) / (double)blocked;
    double per_cycle = work->sum_bytes > 4 ? 4 : 7.3;
    double per_byte = (chain->input.channel == 1 ? 0.2 : 0.7) + (chain->transposed ? 2 : 0);
    return 60e-6 + cycle * padding * (work->products / per_cycle + per_byte * bytes);
}

static double pass_time(const fw_target *target, double bytes, double ops) {
    (void)target;
    return 1e-6 + cycle * (0.3 * bytes + ops / 8);
}

const fw_device_rules fw_cpu_convolution = {tile, configure, library_time, pass_time};
