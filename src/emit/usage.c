#include "emit/usage.h"

#include <string.h>

#include "base/integer.h"

int fw_store_phase(const fw_program *program, const fw_store *store) {
    return store->per_element ? fw_value_at(program, store->value)->phase
                              : program->phase_count - 1;
}

int fw_stored_value(const fw_program *program, const fw_store *store) {
    const fw_value *value = fw_value_at(program, store->value);
    bool rounds = value->kind == FW_VALUE_APPLY && value->op == FW_CAST &&
                  fw_dtypes[value->dtype].held_as != value->dtype &&
                  fw_dtypes[fw_value_at(program, value->operands[0])->dtype].floating;
    return rounds ? value->operands[0] : store->value;
}

static int find_reducer(fw_arena *arena, fw_usage *usage, const fw_program *program,
                        const fw_value *result) {
    fw_dtype dtype = fw_value_at(program, result->operands[0])->dtype;
    const char *form = fw_op_form(result->op, dtype);
    fw_reducer reducer = {
        fw_format(arena, "%.*s_%s", (int)strcspn(form, " "), form, fw_dtypes[dtype].name),
        result->operands[0], result->phase - 1};
    for (int i = 0; i < usage->reducers.count; i++)
        if (usage->reducers.items[i].operand == reducer.operand &&
            strcmp(usage->reducers.items[i].name, reducer.name) == 0)
            return i;
    FW_PUSH(arena, usage->reducers, reducer);
    return usage->reducers.count - 1;
}

/* The phases in which the row hook, and the element hook, use a value. */
typedef struct needs {
    uint64_t by_rows, by_elements;
} needs;

static void add_need(needs *value, bool by_elements, uint64_t phases) {
    *(by_elements ? &value->by_elements : &value->by_rows) |= phases;
}

fw_usage fw_find_usage(fw_arena *arena, const fw_program *program, bool keeps_row) {
    fw_usage usage = {.values = FW_NEW(arena, fw_value_usage, program->values.count)};
    needs *needed = FW_NEW(arena, needs, program->values.count);
    for (int i = 0; i < program->stores.count; i++) {
        const fw_store *store = &program->stores.items[i];
        add_need(&needed[fw_stored_value(program, store)], store->per_element,
                 UINT64_C(1) << fw_store_phase(program, store));
    }
    for (int i = 0; i < program->values.count; i++)
        if (fw_value_at(program, i)->kind == FW_VALUE_SCATTER)
            add_need(&needed[i], fw_value_at(program, i)->per_element, 1);
    uint64_t sweeps = 0;
    int *live_before = FW_NEW(arena, int, program->phase_count);
    for (int number = program->values.count - 1; number >= 0; number--) {
        const fw_value *value = fw_value_at(program, number);
        fw_value_usage *use = &usage.values[number];
        uint64_t phases = needed[number].by_rows | needed[number].by_elements;
        sweeps |= needed[number].by_elements;
        if (!phases || value->kind == FW_VALUE_CONSTANT)
            continue;
        use->computed = keeps_row || !value->per_element ? phases & (~phases + 1) : phases;
        use->kept = phases != use->computed || (!value->per_element && needed[number].by_elements);
        if (use->kept && value->per_element) {
            int bytes = fw_dtypes[fw_dtypes[value->dtype].held_as].bytes;
            usage.kept_bytes += bytes;
            for (int phase = __builtin_ctzll(phases) + 1; phases >> phase; phase++)
                usage.live_bytes = (int)fw_max(usage.live_bytes, live_before[phase] += bytes);
        }
        if (value->kind == FW_VALUE_REDUCE) {
            use->reducer = find_reducer(arena, &usage, program, value);
            add_need(&needed[value->operands[0]], true, UINT64_C(1) << (value->phase - 1));
            continue;
        }
        for (int i = 0; i < value->operand_count; i++)
            add_need(&needed[value->operands[i]], value->per_element, use->computed);
    }
    usage.sweep_count = __builtin_popcountll(sweeps);
    return usage;
}
