#include "mcmc/recurrences.h"

#include "mcmc/repeats.h"

enum { NONE = -1 };

typedef struct recurrence {
    const fw_repeat *repeat;
    /* The steps of a turn that something outside the loop reads, and so are stored at each. */
    fw_ints stored;
    int entry;
} recurrence;

typedef struct roller {
    fw_arena *arena;
    const fw_routine *flat;
    fw_routine *rolled;
    fw_repeats repeats;
    recurrence **owners; /* for each entry of `flat`, or NULL */
    int *copies;         /* for each entry of `flat`, or NONE */
    int carried_count;

    /* Of the recurrence that is being built. */
    const fw_repeat *repeat;
    int *body;                          /* for each step of a turn */
    int (*carried)[FW_MOST_TURNS_BACK]; /* the same, from one turn ago, from two, and so on */
} roller;

static int step_in_turn(const roller *in, int number) {
    const fw_repeat *repeat = in->owners[number]->repeat;
    return (in->repeats.step_of[number] - repeat->start) % repeat->period;
}

/* An entry of `flat`, as something outside every recurrence reads it. */
static int copy_of(roller *in, int number) {
    if (in->copies[number] != NONE)
        return in->copies[number];
    const fw_entry *entry = fw_entry_at(in->flat, number);
    const recurrence *owner = in->owners[number];
    if (owner) {
        const int64_t turn =
            (in->repeats.step_of[number] - owner->repeat->start) / owner->repeat->period;
        const int position = fw_add_constant_index_entry(
            in->rolled,
            turn * owner->stored.count + fw_ints_find(&owner->stored, step_in_turn(in, number)));
        return in->copies[number] = fw_add_cast_entry(
                   in->rolled, fw_add_element_entry(in->rolled, owner->entry, position),
                   entry->dtype);
    }
    int *operands = FW_NEW(in->arena, int, entry->operand_count);
    for (int i = 0; i < entry->operand_count; i++)
        operands[i] = copy_of(in, entry->operands[i]);
    return in->copies[number] = fw_add_entry(in->rolled, *entry, operands, entry->operand_count);
}

/* The entry of `flat` at a step of a turn. Those before turn 0 lead up to the loop. */
static int flat_step(const roller *in, int turn, int step) {
    return in->repeats.steps.items[in->repeat->start + turn * in->repeat->period + step];
}

static int along_rows(roller *in, int64_t first, int64_t stride) {
    fw_indexes *indexes = &in->rolled->indexes;
    indexes->rows = fw_fixed(in->repeat->turns);
    const int row = fw_index_variable(indexes, FW_ROW);
    const int start = fw_index_constant(indexes, fw_fixed(first));
    return fw_add_index_entry(in->rolled, fw_index_add(indexes, start, row, fw_fixed(stride)));
}

static int recent(roller *in, int step, int64_t back) {
    const int period = in->repeat->period;
    const int turns_back = (int)((back - step + period - 1) / period);
    const int source = (int)(step - back) + turns_back * period;
    for (int turns = 1; turns <= turns_back; turns++) {
        if (in->carried[source][turns - 1])
            continue;
        const int first = copy_of(in, flat_step(in, -turns, source));
        const fw_entry carried = {.kind = FW_ENTRY_CARRIED,
                                  .dtype = fw_entry_at(in->rolled, first)->dtype,
                                  .number = in->carried_count++};
        in->carried[source][turns - 1] = fw_add_entry(in->rolled, carried, &first, 1);
    }
    return turns_back ? in->carried[source][turns_back - 1] : in->body[source];
}

static int from_table(roller *in, int step, int which) {
    const int turns = in->repeat->turns;
    int *values = FW_NEW(in->arena, int, turns);
    for (int turn = 0; turn < turns; turn++)
        values[turn] =
            copy_of(in, fw_entry_at(in->flat, flat_step(in, turn, step))->operands[which]);
    const fw_entry table = {.kind = FW_ENTRY_TABLE,
                            .dtype = fw_entry_at(in->rolled, values[0])->dtype,
                            .length = turns};
    const int array = fw_add_entry(in->rolled, table, values, turns);
    return fw_add_element_entry(in->rolled, array, along_rows(in, 0, 1));
}

static int operand_in_body(roller *in, int step, int which) {
    const fw_progression how = in->repeat->operands[step][which];
    const int first = fw_entry_at(in->flat, flat_step(in, 0, step))->operands[which];
    int64_t position = 0;
    switch (how.kind) {
    case FW_STAYS:
        return copy_of(in, first);
    case FW_RECENT:
        return recent(in, step, how.back);
    case FW_COUNTS:
        fw_is_constant_index(in->flat, first, &position);
        return along_rows(in, position, how.stride);
    case FW_READS_ALONG: {
        const int array = copy_of(in, fw_entry_at(in->flat, first)->operands[0]);
        fw_is_constant_element(in->flat, first, &position);
        return fw_add_element_entry(in->rolled, array, along_rows(in, position, how.stride));
    }
    default:
        return from_table(in, step, which);
    }
}

static void build(roller *in, recurrence *loop) {
    const int period = loop->repeat->period;
    in->repeat = loop->repeat;
    in->body = FW_NEW(in->arena, int, period);
    in->carried = fw_allocate(in->arena, (size_t)period * sizeof *in->carried);
    for (int step = 0; step < period; step++) {
        const fw_entry *entry = fw_entry_at(in->flat, flat_step(in, 0, step));
        int operands[FW_MOST_OPERANDS] = {0};
        for (int which = 0; which < entry->operand_count; which++)
            operands[which] = operand_in_body(in, step, which);
        in->body[step] = fw_add_entry(in->rolled, *entry, operands, entry->operand_count);
    }
    fw_entry made = {.kind = FW_ENTRY_RECURRENCE,
                     .dtype = FW_F32,
                     .number = loop->stored.count,
                     .length = (int64_t)loop->repeat->turns * loop->stored.count,
                     .rows = loop->repeat->turns};
    for (int i = 0; i < loop->stored.count; i++)
        if (fw_entry_at(in->rolled, in->body[loop->stored.items[i]])->dtype == FW_F64)
            made.dtype = FW_F64;
    fw_ints operands = {0};
    for (int i = 0; i < loop->stored.count; i++)
        FW_PUSH(in->arena, operands,
                fw_add_cast_entry(in->rolled, in->body[loop->stored.items[i]], made.dtype));
    for (int step = 0; step < period; step++)
        for (int i = 0; i < FW_MOST_TURNS_BACK && in->carried[step][i]; i++) {
            FW_PUSH(in->arena, operands, in->carried[step][i]);
            FW_PUSH(in->arena, operands, i ? in->carried[step][i - 1] : in->body[step]);
        }
    loop->entry = fw_add_entry(in->rolled, made, operands.items, operands.count);
}

static void find_owners(roller *in, const bool *is_needed) {
    for (int i = 0; i < in->repeats.found.count; i++) {
        recurrence *loop = FW_NEW(in->arena, recurrence, 1);
        const fw_repeat *repeat = in->repeats.found.items + i;
        *loop = (recurrence){.repeat = repeat, .entry = NONE};
        for (int step = 0; step < repeat->turns * repeat->period; step++)
            in->owners[in->repeats.steps.items[repeat->start + step]] = loop;
    }
    for (int number = 0; number < in->flat->entries.count; number++) {
        const fw_entry *entry = fw_entry_at(in->flat, number);
        in->copies[number] = NONE;
        for (int i = 0; i < entry->operand_count && is_needed[number]; i++) {
            recurrence *owner = in->owners[entry->operands[i]];
            if (owner && owner != in->owners[number])
                fw_ints_include(in->arena, &owner->stored, step_in_turn(in, entry->operands[i]));
        }
    }
}

fw_routine *fw_roll_recurrences(fw_routine *routine) {
    fw_arena *arena = routine->indexes.arena;
    const int count = routine->entries.count;
    const bool *is_needed = fw_find_needed_entries(routine);
    const fw_repeats repeats = fw_find_repeats(routine, is_needed);
    if (!repeats.found.count)
        return routine;
    /* NOLINTNEXTLINE(*-sizeof-expression): the items are pointers */
    roller in = {.owners = FW_NEW(arena, recurrence *, count),
                 .arena = arena,
                 .flat = routine,
                 .rolled = FW_NEW(arena, fw_routine, 1),
                 .repeats = repeats,
                 .copies = FW_NEW(arena, int, count)};
    *in.rolled = (fw_routine){.indexes = routine->indexes, .interned.arena = arena};
    find_owners(&in, is_needed);
    for (int number = 0; number < count; number++) {
        if (in.owners[number] && in.owners[number]->entry == NONE)
            build(&in, in.owners[number]);
        if (!in.owners[number] && is_needed[number])
            copy_of(&in, number);
    }
    for (int output = 0; output < FW_DENSITY_OUTPUTS; output++)
        in.rolled->results[output] =
            routine->results[output] < 0 ? -1 : copy_of(&in, routine->results[output]);
    return in.rolled;
}
