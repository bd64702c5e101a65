/* Tiling rules for kernels/cuda/cuda_convolution.cuh: every tiling that fits is given a time by a
 * model of an H100's multiprocessor, and the least wins. Also what cuDNN is expected to take. */
#include <math.h>

#include "base/integer.h"
#include "skeletons/convolution_turns.h"

enum {
    WARP = 32,
    BLOCK = 128,
    SHARED_BYTES = 48 * 1024,
    REGISTER_FILE = 64 * 1024,
    MOST_REGISTERS = 240,
    MOST_BLOCKS = 8,
    MOST_PASSES = 65535,
    MOST_SUM_BYTES = 512,
    /* Multiply-adds in the unrolled code, which the instruction cache should hold; and in one turn
     * of its loop, which should outlast a load. */
    MOST_UNROLLED = 2700,
    FEWEST_IN_A_TURN = 512,
    MOST_CASES = 16
};

static const double cycle = 1 / 1.9e9, launch = 4e-6;
/* Bytes a second, for each multiprocessor. */
static const double bandwidth = 2.7e12 / 132;

typedef struct search {
    const fw_workload *work;
    fw_chain_tiling next, best;
} search;

static int64_t weight_vector(const fw_workload *work, const fw_chain_tiling *tiling) {
    return fw_min(fw_power_of_two_at_least(tiling->channels), FW_VECTOR_BYTES / work->sum_bytes);
}

static int64_t weight_vectors(const fw_workload *work, const fw_chain_tiling *tiling) {
    return fw_ceil_divide(tiling->channels, weight_vector(work, tiling));
}

/* In vectors. It is odd, so that threads which stage neighbouring terms use different banks. */
static int64_t term_stride(const fw_workload *work, const fw_chain_tiling *tiling) {
    return weight_vectors(work, tiling) * tiling->lanes | 1;
}

static int64_t shared_bytes(const fw_workload *work, const fw_chain_tiling *tiling) {
    return work->terms * term_stride(work, tiling) * weight_vector(work, tiling) * work->sum_bytes;
}

/* The cycles for which one access of a warp holds the L1 cache: about one for each line. */
static double lines_touched(double threads, double gap_bytes) {
    return fmin(threads, 1 + threads * gap_bytes / 128);
}

/* What one warp does for one task. */
typedef struct effort {
    double instructions, cache_cycles;
    double waits; /* for loads that nothing of its own overlaps */
    double registers;
} effort;

/* The size of a whole turn. Also chooses how many of them the loop over input channels holds. */
static bool size_turn(const fw_chain *chain, fw_chain_tiling *tiling, const fw_chain_axis *axes,
                      fw_turn_size *turn) {
    double taps = 1, cases = 1;
    for (int axis = 0; axis < FW_SPACE; axis++) {
        taps *= axes[axis].is_unrolled ? (double)axes[axis].taps.count : 1;
        cases *= (double)axes[axis].cases;
    }
    if (taps > FW_MOST_UNROLLED_TAPS || cases > MOST_CASES)
        return false;
    *turn = (fw_turn_size){1, 1, 1, 1};
    for (int axis = 0; axis < FW_SPACE; axis++) {
        fw_turn_size part = fw_size_turn(chain, tiling, &axes[axis], axis);
        *turn =
            (fw_turn_size){turn->loads * part.loads, turn->unchecked_loads * part.unchecked_loads,
                           turn->taps * part.taps, turn->products * part.products};
    }
    double products = fmax(turn->products, 1) * (double)tiling->channels;
    int64_t most = (int64_t)(MOST_UNROLLED / (products * cases));
    int64_t inputs = fw_clamp((int64_t)ceil(FEWEST_IN_A_TURN / products), 1, fw_min(most, 4));
    while (chain->group_inputs % inputs)
        inputs--;
    tiling->unrolled_inputs = chain->group_inputs <= fw_min(most, 4) ? chain->group_inputs : inputs;
    return most > 0;
}

static effort convolution_effort(const fw_workload *work, const fw_chain_tiling *tiling,
                                 const fw_chain_axis *axes, fw_turn_size turn) {
    const fw_chain *chain = work->chain;
    double tried = 1, taken = 1, cases = 1;
    for (int axis = 0; axis < FW_SPACE; axis++) {
        tried *= axes[axis].is_unrolled ? 1 : (double)axes[axis].taps.count;
        taken /= axes[axis].is_unrolled ? 1 : (double)axes[axis].taps.up;
        cases *= (double)axes[axis].cases;
    }
    taken *= tried;
    const fw_chain_axis *wide = &axes[FW_SPACE - 1];
    double gap = (double)(fw_box_step(chain, wide, FW_SPACE - 1, chain->level_count, 0) /
                          wide->gap * wide->taps.down) /
                 (double)wide->taps.up * fabs((double)chain->input.strides[FW_SPACE - 1]);
    double turns = taken * (double)chain->group_inputs,
           loops = turns / (double)tiling->unrolled_inputs;
    double words = work->sum_bytes / 4.0,
           fetches = turn.taps * (double)weight_vectors(work, tiling);
    double sums = (double)(tiling->channels * fw_tile_positions(chain, tiling, 0));
    double checked = turn.loads - turn.unchecked_loads;
    double each = turn.products * (double)tiling->channels * words + fetches + turn.loads + checked;
    double lines = lines_touched((double)WARP / (double)tiling->lanes, gap * work->operand_bytes);
    return (effort){
        .instructions = turns * each + 8 * loops + taken * checked + (cases > 1 ? 40 : 15) * tried +
                        (loops > 1 ? sums * words / 2 : 0),
        .cache_cycles = turns * (2 * fetches + turn.loads * lines),
        .waits = loops,
        .registers = (sums + fmin(turn.loads * (double)tiling->unrolled_inputs, 24)) * words + 40};
}

static effort task_effort(const fw_workload *work, const fw_chain_tiling *tiling,
                          const fw_chain_axis *axes, fw_turn_size turn) {
    const fw_chain *chain = work->chain;
    const fw_level *last = fw_last_level(chain);
    effort one = convolution_effort(work, tiling, axes, turn);
    double tiles = 1, residues = (double)(axes[0].residues * axes[1].residues * axes[2].residues);
    double shuffles = 0;
    for (int level = chain->level_count - 1; level >= 0; level--) {
        double positions = (double)fw_tile_positions(chain, tiling, level);
        double pooled = level ? fw_tiles_pooled(chain, tiling, level) : 1;
        double channels = (double)fw_min(chain->levels[level].channels, tiling->channels);
        shuffles += chain->levels[level].reduces * tiles * positions * log2((double)tiling->lanes);
        one.registers += pooled > 1 ? positions * channels * work->sum_bytes / 4 : 0;
        tiles *= pooled;
    }
    double stores = 0, threads = (double)WARP / (double)tiling->lanes;
    for (int i = 0; i < last->results.count; i++) {
        fw_order order = last->results.items[i].order;
        double count = (double)fw_tile_positions(chain, tiling, chain->level_count - 1) *
                       (order == FW_POSITIONS_ONLY ? 1 : (double)tiling->channels);
        double gap = (double)(axes[2].residues * (order == FW_CHANNELS_LAST ? last->channels : 1));
        bool in_vectors = order == FW_CHANNELS_LAST && chain->group_outputs % 4 == 0;
        stores += count / (in_vectors ? 4 : 1) * 2 * (double)tiling->lanes *
                  lines_touched(threads, gap * work->operand_bytes);
    }
    double tail = fw_tail_ops(work, tiling, tiling->channels) * work->sum_bytes / 4 + 4 * shuffles;
    return (effort){residues * (tiles * one.instructions + tail + 40),
                    residues * (tiles * one.cache_cycles + stores + 2 * shuffles),
                    residues * (tiles * one.waits + 1), one.registers};
}

static double wave_cycles(const effort *block, double warps) {
    double issue = block->instructions / 4, cache = block->cache_cycles;
    double busy = fmax(issue, cache) + 0.15 * fmin(issue, cache);
    return hypot(warps * busy, block->instructions + 250 * block->waits);
}

static void estimate(const fw_workload *work, fw_chain_tiling *tiling) {
    fw_chain_axis axes[FW_SPACE];
    double tasks = work->samples, multiprocessors = work->target->multiprocessors;
    for (int axis = 0; axis < FW_SPACE; axis++) {
        if (!fw_lay_out_axis(work->chain, tiling, axis, &axes[axis]))
            return;
        tasks *= (double)axes[axis].tasks;
    }
    fw_turn_size turn;
    if (!size_turn(work->chain, tiling, axes, &turn))
        return;
    effort task = task_effort(work, tiling, axes, turn);
    if (task.registers > MOST_REGISTERS)
        return;
    tiling->resident_blocks =
        fw_min((int64_t)(REGISTER_FILE / (BLOCK * task.registers)), MOST_BLOCKS);
    double resident = fmin((double)tiling->resident_blocks,
                           floor(4.0 * SHARED_BYTES / (double)shared_bytes(work, tiling)));
    double staged =
        ceil((double)(work->terms * weight_vectors(work, tiling) * tiling->lanes) / BLOCK);
    double blocks = ceil(tasks * (double)tiling->lanes / BLOCK) * (double)tiling->passes;
    /* Rounds spread the cost of staging, but the last wave of long blocks is wasteful. */
    double rounds =
        floor(fmin(staged * 2000 / task.instructions, blocks / (12 * resident * multiprocessors)));
    tiling->rounds = fw_clamp((int64_t)rounds, 1, 16);
    rounds = (double)tiling->rounds;
    effort block = {rounds * task.instructions + 30 * staged,
                    rounds * task.cache_cycles + 12 * staged, rounds * task.waits + staged + 2, 0};
    double each = ceil(blocks / rounds / multiprocessors), rest = fmod(each, resident);
    double cycles = floor(each / resident) * wave_cycles(&block, resident * BLOCK / WARP) +
                    (rest > 0 ? wave_cycles(&block, rest * BLOCK / WARP) : 0);
    double memory = (work->input_bytes + work->stored_bytes) / (bandwidth * multiprocessors);
    tiling->time = launch + cbrt(pow(cycles * cycle, 3) + pow(memory, 3));
}

/* Tries every size for the boxes from `digit` on, with at most `room` positions among them. */
static void try_boxes(search *in, int digit, int64_t room) {
    const fw_chain *chain = in->work->chain;
    int box = digit / FW_SPACE, axis = digit % FW_SPACE;
    if (box > chain->level_count) {
        in->next.time = INFINITY;
        for (int axes = FW_SPACE; axes >= 0 && isinf(in->next.time); axes--) {
            in->next.unrolled_axes = axes;
            estimate(in->work, &in->next);
        }
        if (in->next.time < in->best.time)
            in->best = in->next;
        return;
    }
    int64_t most = box == 0                   ? 1
                   : box < chain->level_count ? chain->levels[box].windows[axis].size
                                              : fw_last_level(chain)->extents[axis];
    for (int64_t size = 1; size <= fw_min(most, room); size += size < 8 ? 1 : size) {
        in->next.boxes[box][axis] = size;
        try_boxes(in, digit + 1, room / size);
    }
}

static fw_chain_tiling tile(const fw_workload *work) {
    const fw_chain *chain = work->chain;
    search in = {work, {.is_spread = true, .tile_groups = 1}, {.time = INFINITY}};
    fw_chain_tiling *next = &in.next;
    for (int64_t most = 32; most >= 4; most -= 4) {
        int64_t tiles = fw_ceil_divide(chain->group_outputs, most);
        int64_t channels =
            fw_min(fw_ceil_divide(chain->group_outputs, 4 * tiles) * 4, chain->group_outputs);
        if (channels == next->channels)
            continue;
        next->channels = channels;
        next->group_tiles = fw_ceil_divide(chain->group_outputs, channels);
        tiles = chain->groups * next->group_tiles;
        next->lanes = work->reduces ? fw_power_of_two_at_least(tiles) : 1;
        next->passes = work->reduces ? 1 : tiles;
        if (next->lanes <= WARP && next->passes <= MOST_PASSES &&
            shared_bytes(work, next) <= SHARED_BYTES)
            try_boxes(&in, 0,
                      fw_min(MOST_SUM_BYTES / (channels * work->sum_bytes), FW_MOST_POSITIONS));
    }
    return in.best;
}

static void configure(const fw_workload *work, const fw_chain_tiling *tiling,
                      const fw_chain_axis *axes, fw_text *source, fw_kernel *kernel) {
    fw_define(source, "BLOCK", BLOCK);
    fw_define(source, "RESIDENT_BLOCKS", tiling->resident_blocks);
    fw_define(source, "ROUNDS", tiling->rounds);
    fw_define(source, "LANES", tiling->lanes);
    fw_define(source, "TILES", work->chain->groups * tiling->group_tiles);
    fw_define(source, "OPERAND_BYTES", work->operand_bytes);
    fw_define(source, "WEIGHT_VECTOR", weight_vector(work, tiling));
    fw_define(source, "TERM_STRIDE", term_stride(work, tiling));
    fw_define(source, "UNROLLED_INPUTS", tiling->unrolled_inputs);
    fw_emit_turns(source, work->chain, tiling, axes);
    kernel->gap = kernel->block_rows = BLOCK / tiling->lanes * tiling->rounds;
    kernel->block_threads = BLOCK;
    kernel->splits = kernel->last_launch_splits = (int)tiling->passes;
}

static double padded(int64_t count, int64_t multiple) {
    return (double)(fw_ceil_divide(count, multiple) * multiple);
}

/* cuDNN's kernels are matrix products with wide tiles of channels, and a cost for each tile that is
 * worth some number of terms. Those for tensor cores want the channels last, or transpose. */
static double library_time(const fw_workload *work, bool allows_tf32) {
    const fw_chain *chain = work->chain;
    double positions = work->samples * (double)(fw_level_positions(chain->levels) * chain->groups);
    double outputs = positions * (double)chain->group_outputs, terms = work->products / outputs;
    double scale = work->target->multiprocessors / 132.0;
    double copy = (work->input_bytes + outputs * work->operand_bytes) / (bandwidth * 132);
    double extra = chain->transposed ? 160 : 0;
    double time = chain->group_outputs > 32
                      ? positions * (terms + 55 + extra) * padded(chain->group_outputs, 64) / 25e12
                      : positions * (terms + 33 + extra) * 32 / 16e12;
    time *= work->sum_bytes / 4.0;
    bool is_last = chain->input.channel == 1;
    if (work->operand_bytes == 2 || (allows_tf32 && work->operand_bytes == 4))
        time = fmin(time, positions * (terms + 90 + extra) * padded(chain->group_outputs, 64) /
                                  (480e12 / work->operand_bytes) +
                              (is_last ? 0 : 2 * copy));
    if (chain->groups > 1 && chain->group_inputs == 1)
        time = fmin(time, is_last ? 1.5 * copy : work->products / 1.2e12);
    /* The host takes this long to call it. */
    return fmax(fmax(time, copy) / scale + launch, 35e-6);
}

static double pass_time(const fw_target *target, double bytes, double ops) {
    return launch + fmax(bytes / bandwidth, ops * cycle / 100) / target->multiprocessors;
}

const fw_device_rules fw_gpu_convolution = {tile, configure, library_time, pass_time};
