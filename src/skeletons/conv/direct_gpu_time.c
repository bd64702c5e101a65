/* How long a convolution takes on a GPU, by a model of a multiprocessor. The
 * constants are fitted to an H100, and `make bench ARGS=choice` shows how well they decide. */
#include <math.h>

#include "base/integer.h"
#include "skeletons/conv/direct_gpu.h"

enum {
    BLOCK = FW_CONVOLUTION_BLOCK,
    REGISTER_FILE = 64 * 1024,
    MOST_REGISTERS = 240,
    MOST_BLOCKS = 8,
    /* Instructions in the unrolled code, which the instruction cache should hold; and in one turn
     * of its loop, which should outlast a load. */
    MOST_UNROLLED = 2900,
    FEWEST_IN_A_TURN = 512,
    MOST_CASES = 16,
    CACHED_CODE = 2200
};

/* What one warp does. */
typedef struct effort {
    double instructions, cache_cycles;
    double tensor_cycles; /* beyond the first of each product, in which little else can issue */
    double waits;         /* for loads that nothing of its own overlaps */
} effort;

static effort sum_of(effort a, double times, effort b) {
    return (effort){a.instructions + times * b.instructions,
                    a.cache_cycles + times * b.cache_cycles,
                    a.tensor_cycles + times * b.tensor_cycles, a.waits + times * b.waits};
}

typedef struct trial {
    const fw_workload *work;
    const fw_convolution *conv;
    fw_direct_tiling *tiling;
    fw_direct_axis axes[FW_SPACE];
    fw_staging staging;
    fw_turn_size turn;
    double cases, words;    /* a sum's, of 32 bits */
    double registers, code; /* in instructions */
} trial;

/* The cycles for which one access of a warp holds the L1 cache: about one for each line. */
static double lines_touched(const trial *in, double gap) {
    double threads = (double)FW_WARP / (double)in->tiling->lanes;
    return fmin(threads, 1 + threads * gap * in->work->operand_bytes / 128);
}

static bool size_turn(trial *in) {
    double taps = 1;
    in->cases = 1;
    for (int axis = 0; axis < FW_SPACE; axis++) {
        taps *= in->axes[axis].is_unrolled ? (double)in->axes[axis].taps.count : 1;
        in->cases *= (double)in->axes[axis].cases;
    }
    if (taps > FW_MOST_UNROLLED_TAPS || in->cases > MOST_CASES)
        return false;
    in->turn = (fw_turn_size){1, 1, 1, 1};
    for (int axis = 0; axis < FW_SPACE; axis++) {
        fw_turn_size part = fw_size_turn(in->conv, in->tiling, &in->axes[axis], axis);
        in->turn = (fw_turn_size){in->turn.loads * part.loads,
                                  in->turn.unchecked_loads * part.unchecked_loads,
                                  in->turn.taps * part.taps, in->turn.products * part.products};
    }
    return true;
}

static effort turn_effort(const trial *in) {
    const fw_direct_axis *wide = &in->axes[FW_SPACE - 1];
    const fw_turn_size *turn = &in->turn;
    int64_t step = fw_box_step(in->conv, wide, FW_SPACE - 1, in->conv->level_count, 0) / wide->gap;
    double lines = lines_touched(in, (double)(step * wide->taps.down) / (double)wide->taps.up *
                                         fabs((double)in->conv->input.strides[FW_SPACE - 1]));
    double fetches = turn->taps * (double)in->staging.fetches;
    double loading = fetches + 2 * turn->loads - turn->unchecked_loads;
    if (!in->tiling->on_tensor_cores)
        return (effort){turn->products * (double)in->tiling->channels * in->words + loading,
                        2 * fetches + turn->loads * lines, 0, 0};
    double pairs = turn->products / 2 * (double)in->staging.fetches;
    bool splits = in->work->operand_bytes == 4;
    lines *=
        in->conv->input.channel == 1 ? 1 : (double)fw_min(in->conv->group_inputs, FW_TENSOR_LANES);
    /* An input that is in two pairs must be copied. */
    double moves = in->tiling->boxes[in->conv->level_count][FW_SPACE - 1] > 1 ? 0 : turn->products;
    return (effort){pairs * (splits ? 3.5 : 2.5) + loading + moves + turn->loads * (splits ? 3 : 1),
                    (double)in->staging.vector * fetches + turn->loads * lines,
                    pairs * (splits ? 9 : 3.4), 0};
}

static bool unroll_inputs(trial *in, double instructions) {
    int64_t turns = in->staging.input_turns,
            most = (int64_t)(MOST_UNROLLED / (instructions * in->cases));
    int64_t unrolled =
        fw_clamp(in->tiling->on_tensor_cores ? 1 : (int64_t)ceil(FEWEST_IN_A_TURN / instructions),
                 1, fw_min(most, 4));
    while (turns % unrolled)
        unrolled--;
    in->tiling->unrolled_inputs = turns <= fw_min(most, 4) && !in->tiling->on_tensor_cores &&
                                          in->turn.loads * (double)turns <= 64
                                      ? turns
                                      : unrolled;
    return most > 0;
}

/* One tile of level 0. */
static effort convolution_effort(trial *in, effort turn) {
    double tried = 1, taken = 1;
    for (int axis = 0; axis < FW_SPACE; axis++) {
        tried *= in->axes[axis].is_unrolled ? 1 : (double)in->axes[axis].taps.count;
        taken /= in->axes[axis].is_unrolled ? 1 : (double)in->axes[axis].taps.up;
    }
    taken *= tried;
    double turns = taken * (double)in->staging.input_turns,
           unrolled = (double)in->tiling->unrolled_inputs;
    double loops = turns / unrolled, checked = in->turn.loads - in->turn.unchecked_loads;
    double sums =
        (double)(in->tiling->channels * fw_tile_positions(in->conv, in->tiling, 0)) * in->words;
    double loaded = in->turn.loads * unrolled * in->words;
    in->registers = !in->tiling->on_tensor_cores
                        ? sums + 34 + fmax(fmin(loaded, 24), 0.6 * loaded)
                        : (loops > 1 ? 1.6 : 0.7) * sums + 0.9 * loaded + 108;
    in->code = turn.instructions * unrolled * in->cases;
    effort around = {8 * loops + taken * checked + (in->cases > 1 ? 40 : 15) * tried +
                         (loops > 1 ? sums / 2 : 0),
                     0, 0, loops};
    return sum_of(around, turns, turn);
}

static double store_cycles(const trial *in) {
    const fw_level *last = fw_output_level(in->conv);
    double cycles = 0,
           positions = (double)fw_tile_positions(in->conv, in->tiling, in->conv->level_count - 1);
    for (int i = 0; i < last->results.count; i++) {
        fw_order order = last->results.items[i].order;
        double count =
            order == FW_POSITIONS_ONLY ? 1 : (double)(in->tiling->channels * in->tiling->lanes);
        bool in_vectors = order == FW_CHANNELS_LAST && in->conv->group_outputs % 4 == 0 &&
                          in->tiling->channels % 4 == 0;
        int64_t gap =
            in->axes[FW_SPACE - 1].residues * (order == FW_CHANNELS_LAST ? last->channels : 1);
        cycles += 2 * positions * count / (in_vectors ? 4 : 1) * lines_touched(in, (double)gap);
    }
    return cycles;
}

static effort task_effort(trial *in, effort turn) {
    const fw_convolution *conv = in->conv;
    const fw_direct_tiling *tiling = in->tiling;
    effort tile = convolution_effort(in, turn);
    double tiles = 1, shuffles = 0;
    for (int level = conv->level_count - 1; level >= 0; level--) {
        double positions = (double)fw_tile_positions(conv, tiling, level);
        double pooled = level ? fw_tiles_pooled(conv, tiling, level) : 1;
        double channels = (double)fw_min(conv->levels[level].channels, tiling->channels);
        shuffles += conv->levels[level].reduces * tiles * positions * log2((double)tiling->lanes);
        in->registers += pooled > 1 ? positions * channels * in->words : 0;
        tiles *= pooled;
        in->code +=
            positions * (in->work->channel_ops[level] * channels + in->work->position_ops[level]);
    }
    effort rest = {0.8 * fw_epilogue_ops(in->work, tiling, tiling->channels) * in->words +
                       4 * shuffles + 40,
                   store_cycles(in) + 2 * shuffles, 0, 1};
    int64_t residues = in->axes[0].residues * in->axes[1].residues * in->axes[2].residues;
    return sum_of((effort){0}, (double)residues, sum_of(rest, tiles, tile));
}

static double wave_cycles(effort block, double blocks) {
    double issue = 1.2 * block.instructions + block.tensor_cycles;
    double busy = cbrt(pow(issue / 4, 3) + pow(block.cache_cycles, 3));
    return hypot(blocks * BLOCK / FW_WARP * busy, issue + 250 * block.waits);
}

/* Blocks persist, each for many tasks, where staging the weights would otherwise cost much. */
static double kernel_cycles(const trial *in, effort task, double tasks) {
    fw_direct_tiling *tiling = in->tiling;
    double staged = ceil((double)in->staging.vectors / BLOCK), passes = (double)tiling->passes;
    effort staging = {25 * staged, 12 * staged, 0,
                      2 + staged / (tiling->on_tensor_cores ? 2 * (double)in->staging.fetches : 1)};
    double multiprocessors = in->work->target->multiprocessors,
           resident = (double)tiling->resident_blocks;
    double blocks = ceil(tasks * (double)tiling->lanes / BLOCK), rounds = 1;
    double at_once = floor(resident * multiprocessors / passes);
    tiling->most_blocks =
        staging.instructions > (tiling->on_tensor_cores ? 0.02 : 0.1) * task.instructions &&
                at_once >= 16
            ? (int64_t)at_once
            : 0;
    if (tiling->most_blocks && blocks > at_once) {
        rounds = (ceil(blocks / at_once) + blocks / at_once) / 2;
        blocks = at_once;
    }
    effort block = sum_of(staging, rounds, task);
    double each = ceil(blocks * passes / multiprocessors), rest = fmod(each, resident);
    return floor(each / resident) * wave_cycles(block, resident) +
           (rest > 0 ? wave_cycles(block, rest) : 0);
}

/* What a multiprocessor has, less the driver's share of each block's. */
static int64_t blocks_that_shared_memory_holds(const fw_target *target, int64_t bytes) {
    int64_t kibibytes = fw_gpu_of(target)->shared_bytes / 1024;
    return kibibytes / (fw_ceil_divide(bytes, 1024) + 1);
}

/* Each phase of a transposed convolution stores a part of every sector, which L2 takes slowly. */
static double scattered_store_time(const trial *in) {
    const fw_ordered_list *results = &fw_output_level(in->conv)->results;
    double phases = (double)in->axes[FW_SPACE - 1].residues;
    if (phases == 1 || !results->count || results->items[0].order == FW_CHANNELS_LAST)
        return 0;
    bool is_ragged = fw_output_level(in->conv)->extents[FW_SPACE - 1] % 2;
    return (is_ragged ? 1.2 : 1) * (2.2 + 1.6 * fmin(phases, 8)) * in->work->stored_bytes /
           fw_bandwidth(in->work->target);
}

void fw_time_gpu_tiling(const fw_workload *work, fw_direct_tiling *tiling) {
    trial in = {.work = work,
                .conv = work->conv,
                .tiling = tiling,
                .staging = fw_stage_weights(work, tiling),
                .words = work->sum_bytes / 4.0};
    int64_t held = blocks_that_shared_memory_holds(work->target, in.staging.bytes);
    double tasks = work->samples;
    for (int axis = 0; axis < FW_SPACE; axis++) {
        if (held < 2 || !fw_lay_out_axis(work->conv, tiling, axis, &in.axes[axis]))
            return;
        tasks *= (double)in.axes[axis].tasks;
    }
    if ((tiling->on_tensor_cores && !fw_halves_match(work->conv, tiling, in.axes)) ||
        !size_turn(&in))
        return;
    effort turn = turn_effort(&in);
    if (!unroll_inputs(&in, turn.instructions + 1))
        return;
    effort task = task_effort(&in, turn);
    if (in.registers > MOST_REGISTERS)
        return;
    tiling->resident_blocks =
        fw_min((int64_t)(REGISTER_FILE / (BLOCK * in.registers)), fw_min(held, MOST_BLOCKS));
    const fw_gpu_rates *rates = fw_gpu_of(work->target)->rates;
    double memory = (work->input_bytes + work->stored_bytes) / fw_bandwidth(work->target);
    double misses = fmin(fmax(in.code - CACHED_CODE, 0) / 12000, 0.4);
    double computing = kernel_cycles(&in, task, tasks) / rates->clock * (1 + misses);
    /* Stores come in bursts, which few warps hide badly; on tensor cores they are in short runs
     * too. */
    double exposed = tiling->on_tensor_cores ? 1.25 : 6 / pow((double)tiling->resident_blocks, 2);
    computing += exposed * work->stored_bytes / fw_bandwidth(work->target);
    double time = cbrt(pow(computing, 3) + pow(memory, 3));
    /* Among tilings that wait for their stores, the one that would otherwise be best still wins. */
    tiling->time = rates->launch_time + fmax(time, scattered_store_time(&in) + 0.01 * time);
}
