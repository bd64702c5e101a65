#include "skeletons/convolution_turns.h"

#include <inttypes.h>

#include "base/integer.h"

/* Where a tap and a position meet along one axis, counted from the corner's first input. */
typedef struct meeting {
    bool happens, is_checked;
    int64_t input;
} meeting;

/* The kernel steps through a rolled axis's taps itself, so a turn sees one tap there. */
static meeting meet(const fw_chain_axis *laid, int64_t own_case, int64_t tap, int64_t offset) {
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

static int64_t taps_in_turn(const fw_chain_axis *laid) {
    return laid->is_unrolled ? laid->taps.count : 1;
}

fw_turn_size fw_size_turn(const fw_chain *chain, const fw_chain_tiling *tiling,
                          const fw_chain_axis *laid, int axis) {
    int64_t offsets[FW_MOST_POSITIONS] = {0}, inputs[FW_MOST_POSITIONS * FW_MOST_UNROLLED_TAPS];
    int64_t count = 1;
    for (int box = 1; box <= chain->level_count; box++)
        for (int64_t before = count; count < before * tiling->boxes[box][axis]; count++)
            offsets[count] = offsets[count - before] + fw_box_step(chain, laid, axis, box, 0);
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
    const fw_chain *chain;
    const fw_chain_tiling *tiling;
    const fw_chain_axis *axes;
    int64_t cases[FW_SPACE];
    fw_table loaded;
    int load_count;
} turn_writer;

static int64_t offset_of(const turn_writer *in, int axis, int64_t position) {
    int64_t offset = 0;
    for (int box = 1; box <= in->chain->level_count; box++)
        for (int other = FW_SPACE - 1; other >= 0; other--) {
            int64_t size = in->tiling->boxes[box][other];
            if (other == axis)
                offset += position % size * fw_box_step(in->chain, &in->axes[axis], axis, box, 0);
            position /= size;
        }
    return offset;
}

/* The number of the input that a tap reads for a position, loaded if it is new; or -1. */
static int input_for(turn_writer *in, const int64_t *tap, int64_t position) {
    int64_t inputs[FW_SPACE];
    int checks = 0;
    for (int axis = 0; axis < FW_SPACE; axis++) {
        meeting met =
            meet(&in->axes[axis], in->cases[axis], tap[axis], offset_of(in, axis, position));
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

static void emit_turn(turn_writer *in) {
    int64_t high = taps_in_turn(&in->axes[1]), wide = taps_in_turn(&in->axes[2]);
    for (int64_t next = 0; next < taps_in_turn(&in->axes[0]) * high * wide; next++) {
        const int64_t tap[] = {next / wide / high, next / wide % high, next % wide};
        bool is_fetched = false;
        for (int64_t r = 0; r < fw_tile_positions(in->chain, in->tiling, 0); r++) {
            int input = input_for(in, tap, r);
            if (input >= 0 && !is_fetched)
                fw_append(in->out, " \\\n    FETCH(%" PRId64 ")", next);
            if (input >= 0)
                fw_append(in->out, " ADD(%" PRId64 ", x%d)", r, input);
            is_fetched |= input >= 0;
        }
    }
}

void fw_emit_turns(fw_text *source, const fw_chain *chain, const fw_chain_tiling *tiling,
                   const fw_chain_axis *axes) {
    fw_text list = fw_text_new(source->arena);
    int64_t high = axes[1].cases, wide = axes[2].cases;
    for (int number = 0; number < axes[0].cases * high * wide; number++) {
        turn_writer in = {.out = source,
                          .chain = chain,
                          .tiling = tiling,
                          .axes = axes,
                          .cases = {number / wide / high, number / wide % high, number % wide},
                          .loaded.arena = source->arena};
        fw_append(source, "#define FW_TURN_%d", number);
        emit_turn(&in);
        fw_append(source, "\n");
        fw_append(&list, " X(%d)", number);
    }
    fw_append(source, "#define FW_CASES(X)%s\n", list.bytes);
    fw_define(source, "UNROLLED_TAPS",
              taps_in_turn(&axes[0]) * taps_in_turn(&axes[1]) * taps_in_turn(&axes[2]));
}
