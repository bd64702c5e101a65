/* Sizes and writes the turns of a convolution on a GPU. */
#include <inttypes.h>

#include "base/integer.h"
#include "skeletons/conv/direct_gpu.h"

/* On tensor cores, the most taps that are summed before the sum is rounded properly. */
enum { LONGEST_RUN = 4 };

/* Where a tap and a position meet along one axis, counted from the corner's first input. */
typedef struct meeting {
    bool happens, is_checked;
    int64_t input;
} meeting;

/* The kernel steps through a rolled axis's taps itself, so a turn sees one tap there. */
static meeting meet(const fw_direct_axis *laid, int64_t own_case, int64_t tap, int64_t offset) {
    const fw_taps *taps = &laid->taps;
    if (!laid->is_unrolled)
        return (meeting){true, laid->is_checked, offset * taps->down / taps->up};
    int64_t phase = laid->first_phase + own_case * (taps->up / laid->cases);
    int64_t numerator = phase + tap * taps->step + offset * taps->down;
    int64_t input = numerator / taps->up;
    int64_t low = fw_ceil_divide(laid->lowest_corner - phase, taps->up) + input;
    int64_t high = fw_floor_divide(laid->highest_corner - phase, taps->up) + input;
    return (meeting){numerator % taps->up == 0, low < 0 || high >= laid->input_extent, input};
}

static int64_t taps_in_turn(const fw_direct_axis *laid) {
    return laid->is_unrolled ? laid->taps.count : 1;
}

fw_turn_size fw_size_turn(const fw_convolution *conv, const fw_direct_tiling *tiling,
                          const fw_direct_axis *laid, int axis) {
    int64_t offsets[FW_MOST_POSITIONS] = {0}, inputs[FW_MOST_POSITIONS * FW_MOST_UNROLLED_TAPS];
    int64_t count = 1;
    for (int box = 1; box <= conv->level_count; box++)
        for (int64_t before = count; count < before * tiling->boxes[box][axis]; count++)
            offsets[count] = offsets[count - before] + fw_box_step(conv, laid, axis, box, 0);
    fw_turn_size size = {0};
    double share = 1 / (double)laid->cases;
    for (int64_t own_case = 0; own_case < laid->cases; own_case++)
        for (int64_t tap = 0, loads = 0; tap < taps_in_turn(laid); tap++) {
            bool is_used = false;
            for (int64_t r = 0; r < count; r++) {
                meeting met = meet(laid, own_case, tap, offsets[r]);
                if (!met.happens)
                    continue;
                int64_t first = 0;
                for (inputs[loads] = met.input; inputs[first] != met.input;)
                    first++;
                size.loads += first == loads ? share : 0;
                size.unchecked_loads += first == loads && !met.is_checked ? share : 0;
                size.products += share;
                loads += first == loads;
                is_used = true;
            }
            size.taps += is_used ? share : 0;
        }
    return size;
}

typedef struct turn_writer {
    fw_text *out;
    const fw_convolution *conv;
    const fw_direct_tiling *tiling;
    const fw_direct_axis *axes;
    int64_t cases[FW_SPACE], taps, positions;
    fw_table loaded;
    int load_count;
} turn_writer;

static int64_t offset_of(const turn_writer *in, int axis, int64_t position) {
    int64_t offset = 0;
    for (int box = 1; box <= in->conv->level_count; box++)
        for (int digit = 0; digit < FW_SPACE; digit++) {
            int other = fw_digit_axis(in->conv, box, digit);
            int64_t size = in->tiling->boxes[box][other];
            if (other == axis)
                offset += position % size * fw_box_step(in->conv, &in->axes[axis], axis, box, 0);
            position /= size;
        }
    return offset;
}

static meeting meet_along(const turn_writer *in, int axis, int64_t tap, int64_t position) {
    for (int later = axis + 1; later < FW_SPACE; later++)
        tap /= taps_in_turn(&in->axes[later]);
    return meet(&in->axes[axis], in->cases[axis], tap % taps_in_turn(&in->axes[axis]),
                offset_of(in, axis, position));
}

/* The number of the input that a tap reads for a position, loaded if it is new; or -1. */
static int input_for(turn_writer *in, int64_t tap, int64_t position) {
    int64_t inputs[FW_SPACE];
    int checks = 0;
    for (int axis = 0; axis < FW_SPACE; axis++) {
        meeting met = meet_along(in, axis, tap, position);
        if (!met.happens)
            return -1;
        inputs[axis] = met.input;
        checks |= met.is_checked << axis;
    }
    int number = fw_table_find(&in->loaded, inputs, sizeof inputs);
    if (number >= 0)
        return number;
    fw_table_add(&in->loaded, inputs, sizeof inputs, in->load_count);
    fw_append(in->out, " LOAD(x%d, %" PRId64 ", %" PRId64 ", %" PRId64 ", %d)", in->load_count,
              inputs[0], inputs[1], inputs[2], checks);
    return in->load_count++;
}

static void emit_plain_turn(turn_writer *in) {
    for (int64_t tap = 0; tap < in->taps; tap++) {
        bool is_fetched = false;
        for (int64_t r = 0; r < in->positions; r++) {
            int input = input_for(in, tap, r);
            if (input >= 0 && !is_fetched)
                fw_append(in->out, " \\\n    FETCH(%" PRId64 ")", tap);
            if (input >= 0)
                fw_append(in->out, " ADD(%" PRId64 ", x%d)", r, input);
            is_fetched |= input >= 0;
        }
    }
}

/* One bit for each tap that meets a position. */
static uint64_t taps_of(const turn_writer *in, int64_t position) {
    uint64_t taps = 0;
    for (int64_t tap = 0; tap < in->taps; tap++) {
        bool happens = true;
        for (int axis = 0; axis < FW_SPACE; axis++)
            happens = happens && meet_along(in, axis, tap, position).happens;
        taps |= (uint64_t)happens << tap;
    }
    return taps;
}

/* Adds `count` taps to every pair of positions whose taps are `all`. */
static void emit_run(turn_writer *in, const int *run, int count, uint64_t all) {
    fw_append(in->out, " \\\n   ");
    for (int i = 0; i < count; i++)
        fw_append(in->out, " FETCH(%d, %d)", i, run[i]);
    for (int64_t r = 0; r < in->positions / 2; r++) {
        if (taps_of(in, r) != all)
            continue;
        for (int i = 0; i < count; i++) {
            int first = input_for(in, run[i], r),
                second = input_for(in, run[i], r + in->positions / 2);
            fw_append(in->out, " PAIR(%d, x%d, x%d)", i, first, second);
        }
        fw_append(in->out, " ADD(%" PRId64 ", %d)", r, count);
    }
}

/* Positions of one phase have the same taps, and those of two phases have none in common. */
static void emit_tensor_turn(turn_writer *in) {
    uint64_t done = 0;
    for (int64_t r = 0; r < in->positions / 2; r++) {
        const uint64_t all = taps_of(in, r);
        int length = __builtin_popcountll(all) % 3 == 0 ? 3 : LONGEST_RUN;
        for (uint64_t left = all & ~done; left;) {
            int run[LONGEST_RUN], count = 0;
            for (; left && count < length; left &= left - 1)
                run[count++] = __builtin_ctzll(left);
            emit_run(in, run, count, all);
        }
        done |= all;
    }
}

bool fw_halves_match(const fw_convolution *conv, const fw_direct_tiling *tiling,
                     const fw_direct_axis *axes) {
    for (int box = conv->level_count; box > 0; box--)
        for (int digit = FW_SPACE - 1; digit >= 0; digit--) {
            int axis = fw_digit_axis(conv, box, digit);
            int64_t size = tiling->boxes[box][axis];
            if (size > 1)
                return size % 2 == 0 && size / 2 * fw_box_step(conv, &axes[axis], axis, box, 0) %
                                                axes[axis].taps.up ==
                                            0;
        }
    return false;
}

void fw_emit_turns(fw_text *source, const fw_convolution *conv, const fw_direct_tiling *tiling,
                   const fw_direct_axis *axes) {
    fw_text list = fw_text_new(source->arena);
    int64_t taps = taps_in_turn(&axes[0]) * taps_in_turn(&axes[1]) * taps_in_turn(&axes[2]);
    int64_t high = axes[1].cases, wide = axes[2].cases;
    for (int number = 0; number < axes[0].cases * high * wide; number++) {
        turn_writer in = {.out = source,
                          .conv = conv,
                          .tiling = tiling,
                          .axes = axes,
                          .cases = {number / wide / high, number / wide % high, number % wide},
                          .taps = taps,
                          .positions = fw_tile_positions(conv, tiling, 0),
                          .loaded.arena = source->arena};
        fw_append(source, "#define FW_TURN_%d", number);
        (tiling->on_tensor_cores ? emit_tensor_turn : emit_plain_turn)(&in);
        fw_append(source, "\n");
        fw_append(&list, " X(%d)", number);
    }
    fw_append(source, "#define FW_CASES(X)%s\n", list.bytes);
    fw_define(source, "UNROLLED_TAPS", taps);
    fw_define(source, "LONGEST_RUN", LONGEST_RUN);
}
