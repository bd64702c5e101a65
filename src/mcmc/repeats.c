#include "mcmc/repeats.h"

#include "base/integer.h"

enum {
    /* Fewer steps than this compile quickly as they are, and stay in registers. */
    FEWEST_STEPS = 256,
    FEWEST_TURNS = 2 * FW_MOST_TURNS_BACK,
    LONGEST_PERIOD = 4096
};

typedef struct finder {
    fw_arena *arena;
    const fw_routine *routine;
    fw_repeats repeats;
    fw_ints forms; /* for each step: equal where the steps differ only in their operands */
} finder;

static const fw_entry *step_at(const finder *in, const fw_repeat *loop, int turn, int step) {
    return fw_entry_at(in->routine,
                       in->repeats.steps.items[loop->start + turn * loop->period + step]);
}

static void list_steps(finder *in, const bool *is_needed) {
    fw_table forms = {.arena = in->arena};
    for (int number = 0; number < in->routine->entries.count; number++) {
        const fw_entry *entry = fw_entry_at(in->routine, number);
        int64_t position;
        const bool is_step = is_needed[number] && entry->kind >= FW_ENTRY_INSIDE &&
                             entry->kind <= FW_ENTRY_ELEMENT && !entry->uses_row &&
                             !entry->uses_column &&
                             !fw_is_constant_element(in->routine, number, &position);
        in->repeats.step_of[number] = is_step ? in->repeats.steps.count : -1;
        if (!is_step)
            continue;
        /* A recurrence keeps its values as floats, so a step on integers is like no other. */
        const bool is_integer = !fw_dtypes[entry->dtype].floating && entry->dtype != FW_BOOL;
        const int64_t form[] = {entry->kind, entry->op, entry->dtype, entry->length,
                                is_integer                        ? number
                                : entry->kind == FW_ENTRY_ELEMENT ? entry->operands[0]
                                                                  : -1};
        if (fw_table_find(&forms, form, sizeof form) < 0)
            fw_table_add(&forms, form, sizeof form, forms.count);
        FW_PUSH(in->arena, in->forms, fw_table_find(&forms, form, sizeof form));
        FW_PUSH(in->arena, in->repeats.steps, number);
    }
}

static int turns_alike(const finder *in, int start, int period) {
    int end = start + period;
    while (end < in->forms.count && in->forms.items[end] == in->forms.items[end - period])
        end++;
    return (end - start) / period;
}

static bool read_one_array(const fw_routine *routine, int a, int b, int64_t *stride) {
    int64_t first, second;
    if (!fw_is_constant_element(routine, a, &first) || !fw_is_constant_element(routine, b, &second))
        return false;
    *stride = second - first;
    return fw_entry_at(routine, a)->operands[0] == fw_entry_at(routine, b)->operands[0];
}

static fw_progression progression_at(const finder *in, const fw_repeat *loop, int turn, int step,
                                     int which) {
    const int a = step_at(in, loop, turn, step)->operands[which];
    const int b = step_at(in, loop, turn + 1, step)->operands[which];
    const int *step_of = in->repeats.step_of;
    const int back = loop->start + turn * loop->period + step - step_of[a];
    int64_t first, second;
    if (a == b)
        return (fw_progression){.kind = FW_STAYS};
    if (fw_is_constant_index(in->routine, a, &first) &&
        fw_is_constant_index(in->routine, b, &second))
        return (fw_progression){FW_COUNTS, .stride = second - first};
    if (read_one_array(in->routine, a, b, &first))
        return (fw_progression){FW_READS_ALONG, .stride = first};
    if (step_of[a] >= 0 && step_of[b] - step_of[a] == loop->period &&
        back <= FW_MOST_TURNS_BACK * loop->period)
        return (fw_progression){FW_RECENT, .back = back};
    return (fw_progression){.kind = FW_EARLIER};
}

/* Whether an operand is there before the loop, where it has to be. */
static bool is_ready(const finder *in, const fw_repeat *loop, fw_progression how, int operand) {
    const fw_entry *entry = fw_entry_at(in->routine, operand);
    int64_t position;
    if (how.kind == FW_RECENT || entry->kind <= FW_ENTRY_INDEX)
        return true;
    if (fw_is_constant_element(in->routine, operand, &position))
        operand = entry->operands[0];
    return fw_entry_at(in->routine, operand)->kind == FW_ENTRY_DATA ||
           operand < in->repeats.steps.items[loop->start];
}

/* Whether the operands go from this turn to the next as the loop says. */
static bool goes_on(const finder *in, const fw_repeat *loop, int turn) {
    /* The turns of an unrolled axis all come from one node, and are better left so. */
    if (step_at(in, loop, turn, 0)->node >= step_at(in, loop, turn + 1, 0)->node)
        return false;
    for (int step = 0; step < loop->period; step++)
        for (int which = 0; which < step_at(in, loop, turn, step)->operand_count; which++) {
            const fw_progression due = loop->operands[step][which];
            const fw_progression own = progression_at(in, loop, turn, step, which);
            const bool is_alike =
                own.kind == due.kind && own.back == due.back && own.stride == due.stride;
            if (!is_alike && due.kind != FW_EARLIER)
                return false;
            for (int next = turn; next <= turn + 1; next++)
                if (!is_ready(in, loop, due, step_at(in, loop, next, step)->operands[which]))
                    return false;
        }
    return true;
}

/* Takes the progressions at the middle, and the turns round it that keep to them. */
static fw_repeat regular_part(const finder *in, fw_repeat loop) {
    /* The first may only look like a turn, and hold what all of them read. */
    loop.start += loop.period;
    const int middle = --loop.turns / 2;
    loop.operands = fw_allocate(in->arena, (size_t)loop.period * sizeof *loop.operands);
    for (int step = 0; step < loop.period; step++)
        for (int which = 0; which < step_at(in, &loop, middle, step)->operand_count; which++)
            loop.operands[step][which] = progression_at(in, &loop, middle, step, which);
    int first = middle, last = middle;
    while (last + 1 < loop.turns && goes_on(in, &loop, last))
        last++;
    while (last > middle && first > 0 && goes_on(in, &loop, first - 1))
        first--;
    loop.start += first * loop.period;
    loop.turns = last + 1 - first;
    return loop;
}

/* The shortest period that covers most of what is alike from `start` on. It has no turns if there
 * is none, and then `skipped` gets how many steps are not worth trying again. */
static fw_repeat repeat_from(const finder *in, int start, int *skipped) {
    const int longest = (int)fw_min(LONGEST_PERIOD, (in->forms.count - start) / FEWEST_TURNS);
    *skipped = 1;
    for (int period = 1; period <= longest; period++) {
        const int turns = turns_alike(in, start, period);
        if (turns < FEWEST_TURNS || turns * period < FEWEST_STEPS)
            continue;
        const fw_repeat loop = regular_part(in, (fw_repeat){start, period, turns, NULL});
        if (2 * loop.turns > turns && loop.turns > FW_MOST_TURNS_BACK)
            return loop;
        *skipped = (int)fw_max(*skipped, turns * period / 4);
    }
    return (fw_repeat){0};
}

fw_repeats fw_find_repeats(const fw_routine *routine, const bool *is_needed) {
    fw_arena *arena = routine->indexes.arena;
    finder in = {.arena = arena,
                 .routine = routine,
                 .repeats.step_of = FW_NEW(arena, int, routine->entries.count)};
    list_steps(&in, is_needed);
    for (int start = 0, skipped; start < in.forms.count;) {
        const fw_repeat loop = repeat_from(&in, start, &skipped);
        if (loop.turns)
            FW_PUSH(arena, in.repeats.found, loop);
        start = loop.turns ? loop.start + loop.turns * loop.period : start + skipped;
    }
    return in.repeats;
}
