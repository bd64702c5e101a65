/* Tiling rules for kernels/cpu/cpu_convolution.h, and what oneDNN is expected to take. Times are
 * for one core with AVX2. None looks at the machine, so results do not depend on it. */
#include <math.h>

#include "base/integer.h"
#include "skeletons/convolution.h"

enum {
    VECTOR_BYTES = 32,
    MOST_POSITIONS = 32,
    MOST_CHANNELS = 64,
    /* A tile lives on the stack. */
    MOST_REDUCED_CHANNELS = 256
};

static const double cycle = 1 / 3e9;

/* Cycles for one tile of the convolution. */
static double convolution_cycles(const fw_workload *work, const fw_chain_tiling *tiling,
                                 const fw_chain_axis *wide, double vectors) {
    const fw_chain *chain = work->chain;
    double terms = work->products / work->samples /
                   (double)(fw_level_positions(chain->levels) * chain->levels[0].channels);
    int64_t step = fw_box_step(chain, wide, FW_SPACE - 1, chain->level_count, 0) * wide->taps.down /
                   wide->taps.up * chain->input.strides[FW_SPACE - 1];
    double positions = (double)fw_tile_positions(chain, tiling, 0);
    double gather = 3 + (step == 1 ? 1.5 * vectors : step == 2 ? 3 * vectors : positions);
    double multiply = (double)tiling->channels * (vectors < 2 ? 1 : 0.6 * vectors);
    if (work->operand_bytes < work->sum_bytes) {
        gather *= 3;
        multiply += 4 * (double)tiling->channels * ceil(vectors / 2);
    }
    double taps = terms / (double)chain->group_inputs;
    return (double)tiling->tile_groups *
           (terms * (gather + multiply) + 10 * taps + 2 * (double)tiling->channels * vectors + 40);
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
                    work->stored_bytes * (scattered ? 0.7 : 0.4));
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
    for (int64_t positions = MOST_POSITIONS; positions > 0; positions /= 2) {
        next.boxes[chain->level_count][FW_SPACE - 1] = positions;
        next.time = estimate(work, &next);
        if (next.time < best.time)
            best = next;
    }
    return best;
}

static void configure(const fw_workload *work, const fw_chain_tiling *tiling,
                      const fw_chain_axis *axes, fw_text *source, fw_kernel *kernel) {
    (void)axes;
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
    double padding = depthwise ? 2
                               : (double)(fw_ceil_divide(chain->group_outputs, 8) * 8) /
                                     (double)chain->group_outputs;
    double per_cycle = work->sum_bytes > 4 ? 4 : 13;
    return 40e-6 + cycle * (work->products * padding / per_cycle + 0.8 * bytes);
}

static double pass_time(const fw_target *target, double bytes, double ops) {
    (void)target;
    return 1e-6 + cycle * (0.3 * bytes + ops / 8);
}

const fw_device_rules fw_cpu_convolution = {tile, configure, library_time, pass_time};
