/* Tiling rules for kernels/cuda/conv/convolution.cuh: every tiling that fits is timed by a model,
 * and the least wins. */
#include <math.h>

#include "base/integer.h"
#include "skeletons/conv/direct_gpu.h"

enum { MOST_PASSES = 65535, MOST_SUM_BYTES = 512, MOST_CHANNELS = 32, MOST_TENSOR_CHANNELS = 16 };

typedef struct search {
    const fw_workload *work;
    fw_direct_tiling next, best;
} search;

fw_staging fw_stage_weights(const fw_workload *work, const fw_direct_tiling *tiling) {
    const int64_t inputs = work->conv->group_inputs;
    fw_staging staging;
    if (tiling->on_tensor_cores) {
        staging.vector = work->operand_bytes / 2;
        staging.fetches = tiling->channels / 2;
        staging.tap_stride = staging.fetches * FW_WARP;
        staging.input_turns = fw_ceil_divide(inputs, FW_TENSOR_LANES);
    } else {
        staging.vector =
            fw_min(fw_power_of_two_at_least(tiling->channels), FW_VECTOR_BYTES / work->sum_bytes);
        staging.fetches = fw_ceil_divide(tiling->channels, staging.vector);
        /* Odd, so that threads which stage neighbouring terms use different banks. */
        staging.tap_stride = staging.fetches * tiling->lanes | 1;
        staging.input_turns = inputs;
    }
    staging.vectors = work->terms / inputs * staging.input_turns * staging.tap_stride;
    staging.bytes = staging.vectors * staging.vector * work->sum_bytes;
    return staging;
}

/* Tries every size for the boxes from `digit` on, with at most `room` positions among them. */
static void try_boxes(search *in, int digit, int64_t room) {
    const fw_convolution *conv = in->work->conv;
    int box = digit / FW_SPACE, axis = digit % FW_SPACE;
    if (box > conv->level_count) {
        in->next.time = INFINITY;
        for (int axes = FW_SPACE; axes >= 0 && isinf(in->next.time); axes--) {
            in->next.unrolled_axes = axes;
            fw_time_gpu_tiling(in->work, &in->next);
        }
        if (in->next.time < in->best.time)
            in->best = in->next;
        return;
    }
    int64_t most = box == 0                  ? 1
                   : box < conv->level_count ? conv->levels[box].windows[axis].size
                                             : fw_output_level(conv)->extents[axis];
    for (int64_t size = 1; size <= fw_min(most, room); size += size < 8 ? 1 : size) {
        in->next.boxes[box][axis] = size;
        try_boxes(in, digit + 1, room / size);
    }
}

static void try_channels(search *in, int64_t channels, bool on_tensor_cores) {
    const fw_workload *work = in->work;
    const fw_convolution *conv = work->conv;
    fw_direct_tiling *next = &in->next;
    if (channels < 1 || channels > conv->group_outputs ||
        (channels == next->channels && on_tensor_cores == next->on_tensor_cores))
        return;
    next->channels = channels;
    next->on_tensor_cores = on_tensor_cores;
    next->lanes = on_tensor_cores ? FW_TENSOR_LANES : 1;
    next->group_tiles = fw_ceil_divide(conv->group_outputs, channels * next->lanes) * next->lanes;
    int64_t tiles = conv->groups * next->group_tiles;
    if (work->reduces && !on_tensor_cores)
        next->lanes = fw_power_of_two_at_least(tiles);
    next->passes = fw_ceil_divide(tiles, next->lanes);
    if (next->lanes <= FW_WARP && next->passes <= (work->reduces ? 1 : MOST_PASSES))
        try_boxes(in, 0, fw_min(MOST_SUM_BYTES / (channels * work->sum_bytes), FW_MOST_POSITIONS));
}

/* As even a share of the channels as there is with at most `most` in each, rounded up. */
static int64_t share(int64_t channels, int64_t most, int64_t multiple) {
    return fw_ceil_divide(channels, multiple * fw_max(fw_ceil_divide(channels, most), 1)) *
           multiple;
}

static fw_direct_tiling tile(const fw_workload *work) {
    const int64_t outputs = work->conv->group_outputs;
    search in = {work, {.is_spread = true, .tile_groups = 1}, {.time = INFINITY}};

    if (work->sum_bytes == 4 && fw_gpu_of(work->target)->has_fast_tf32)
        for (int64_t most = MOST_TENSOR_CHANNELS; most > 0; most -= 2)
            try_channels(&in, share(fw_ceil_divide(outputs, FW_TENSOR_LANES), most, 2), true);
    if (work->preference == FW_PREFER_TENSOR_CORES && isfinite(in.best.time))
        return in.best;
    for (int64_t most = MOST_CHANNELS; most > 0; most -= 4)
        try_channels(&in, fw_min(share(outputs, most, 4), outputs), false);
    return in.best;
}

static void configure(const fw_workload *work, const fw_direct_tiling *tiling,
                      const fw_direct_axis *axes, fw_text *source, fw_kernel *kernel,
                      fw_launch *launch) {
    (void)kernel;
    fw_staging staging = fw_stage_weights(work, tiling);
    bool has_taps = true;
    for (int axis = 0; axis < FW_SPACE; axis++)
        has_taps &= axes[axis].taps.count >= axes[axis].taps.up &&
                    fw_gcd(axes[axis].taps.step, axes[axis].taps.up) == 1;
    fw_define(source, "BLOCK", FW_CONVOLUTION_BLOCK);
    fw_define(source, "RESIDENT_BLOCKS", tiling->resident_blocks);
    fw_define(source, "PERSISTS", tiling->most_blocks > 0);
    fw_define(source, "ON_TENSOR_CORES", tiling->on_tensor_cores);
    fw_define(source, "LANES", tiling->lanes);
    fw_define(source, "TILES", work->conv->groups * tiling->group_tiles);
    fw_define(source, "OPERAND_BYTES", work->operand_bytes);
    fw_define(source, "WEIGHT_VECTOR", staging.vector);
    fw_define(source, "FETCHES", staging.fetches);
    fw_define(source, "TAP_STRIDE", staging.tap_stride);
    fw_define(source, "INPUT_TURNS", staging.input_turns);
    fw_define(source, "UNROLLED_INPUTS", tiling->unrolled_inputs);
    fw_define(source, "EVERY_PHASE_HAS_TAPS", has_taps);
    fw_emit_turns(source, work->conv, tiling, axes);
    launch->blocks.tile_items = FW_CONVOLUTION_BLOCK / tiling->lanes;
    launch->blocks.most = tiling->most_blocks;
    launch->splits = (int)tiling->passes;
    launch->threads = FW_CONVOLUTION_BLOCK;
    launch->shared_bytes = (int)staging.bytes;
}

const fw_direct_rules fw_gpu_convolution = {tile, configure};
