/* The time of a tiling of the implicit-GEMM skeleton, by a model fitted to an H100. */
#include <math.h>
#include <stdlib.h>

#include "base/integer.h"
#include "skeletons/conv/implicit_gemm.h"

/* Beyond the two launches: packing the first weights, and filling the stages. */
static const double start_time = 4e-6;
/* The bytes that a multiprocessor gets from the L2 cache in a cycle, and the cycles of one wait. */
static const double cache_rate = 36, wait_cycles = 1100;
/* What a run of outputs costs the memory, and an end of one that is a part of a sector. */
static const double run_bytes = 128, partial_bytes = 100;

/* A little more than the largest. */
static double overlapped(const double *parts, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) {
        double square = parts[i] * parts[i];
        sum += square * square * square;
    }
    return sqrt(cbrt(sum));
}

/* The bytes that are moved for each one used, in runs of so many elements. */
static double waste(int64_t run, int64_t stride) {
    return fmin(FW_SECTOR, (double)llabs(stride) + FW_SECTOR / (double)run);
}

/* Of one tile, on average over the residues. The tensor cores, shared memory, the L2 cache, waits
 * for loads and the other instructions go on side by side. */
static double tile_cycles(const fw_workload *work, const fw_patch_tiling *tiling) {
    const fw_patch_axis *deep = tiling->axes, *high = deep + 1, *wide = deep + 2;
    const fw_convolution *conv = work->conv;
    double layers = (double)deep->taps.count / (double)deep->taps.up *
                    (double)fw_ceil_divide(conv->group_inputs, tiling->step_channels);
    double rows = (double)high->taps.count / (double)high->taps.up;
    double steps =
        layers * (tiling->step_rows > 1 ? (double)high->period / (double)high->taps.up : rows);
    double taps =
        layers * rows * (double)(wide->taps.count * tiling->step_channels) / FW_PRODUCT_DEPTH;
    double products = taps * (tiling->parts > 1 ? 3 : 1), columns = (double)tiling->columns;
    double weights = tiling->keeps_weights ? 0 : taps * (double)tiling->parts * FW_TAP_BYTES;
    int64_t patch = high->inputs * wide->inputs;
    double staged = steps * (double)(patch * tiling->step_channels);
    double channels = (double)conv->group_outputs / (double)tiling->channel_tiles;
    double outputs = (double)(tiling->positions * FW_WARP) * channels;
    int64_t stride = wide->gap * conv->input.strides[FW_SPACE - 1];
    double epilogue = outputs * (work->channel_ops[0] + 6) / FW_WARPGROUP;
    const double parts[] = {
        products * columns / 2 + steps * (tiling->flushes ? 250 : 30),
        products * (16 * (double)tiling->pieces + columns / 4) + weights / FW_WARPGROUP +
            (staged * ((double)tiling->parts + 1 + fmin(fabs((double)stride), FW_WARP)) +
             3 * outputs) /
                FW_WARP,
        (weights + 4 * staged * waste(wide->inputs, stride) + 4 * outputs) / cache_rate,
        steps * (double)fw_ceil_divide(patch, tiling->inputs_at_once * FW_WARPGROUP) * wait_cycles,
        1.3 * epilogue + staged * 4 * (double)tiling->parts / FW_WARPGROUP};
    return overlapped(parts, FW_COUNT(parts)) + 150 + 2 * columns * (double)wide->taps.up;
}

static double cost_of_runs(const fw_workload *work, const fw_patch_tiling *tiling) {
    const fw_level *level = work->conv->levels;
    const fw_patch_axis *high = tiling->axes + 1, *wide = high + 1;
    int64_t extent = level->extents[FW_SPACE - 1];
    double lines =
        work->samples * (double)(level->channels * level->results.count) *
        (double)(level->extents[0] * (tiling->lines_are_whole ? high->tiles : level->extents[1]));
    int64_t between = (wide->tiles - 1) * fw_patch_misalignment(work->conv, wide->box);
    double parts = 2 * (double)(fw_patch_misalignment(work->conv, extent) + between) / FW_SECTOR;
    return lines * (run_bytes * (double)wide->tiles + partial_bytes * parts);
}

double fw_time_patches(const fw_workload *work, const fw_patch_tiling *tiling) {
    double items = work->samples * (double)tiling->channel_tiles;
    for (int axis = 0; axis < FW_SPACE; axis++)
        items *= (double)tiling->axes[axis].tiles;
    double turns = (double)(tiling->axes[0].taps.up * tiling->axes[1].taps.up);
    const fw_gpu_rates *rates = fw_gpu_of(work->target)->rates;
    double memory = fw_bandwidth(work->target);
    const double parts[] = {ceil(items / (double)tiling->blocks) * turns *
                                tile_cycles(work, tiling) / rates->tensor_clock,
                            (work->input_bytes + work->stored_bytes + cost_of_runs(work, tiling)) /
                                memory};
    return 2 * rates->launch_time + start_time +
           8 * (double)(tiling->weight_bytes * tiling->channel_tiles) / memory +
           overlapped(parts, FW_COUNT(parts));
}
