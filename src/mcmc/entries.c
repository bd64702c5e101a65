#include "mcmc/entries.h"

#include <stddef.h>
#include <string.h>

#include "base/integer.h"

static void inherit(fw_entry *entry, const fw_entry *operand) {
    entry->uses_row |= operand->uses_row;
    entry->uses_column |= operand->uses_column;
    entry->varies |= operand->varies;
    entry->row_stage = (int)fw_max(entry->row_stage, operand->row_stage);
    entry->column_stage = (int)fw_max(entry->column_stage, operand->column_stage);
    entry->depth = (int)fw_max(entry->depth, operand->depth + 1);
}

static void describe(const fw_routine *routine, fw_entry *entry) {
    const fw_index *index =
        entry->kind == FW_ENTRY_INDEX ? fw_index_at(&routine->indexes, entry->number) : NULL;
    entry->uses_row = index ? index->uses_row : entry->kind == FW_ENTRY_CARRIED;
    entry->uses_column = index && index->uses_column;
    entry->varies = entry->kind >= FW_ENTRY_FOLD && entry->kind != FW_ENTRY_DATA;
    entry->row_stage = entry->column_stage = entry->depth = entry->node = 0;
    for (int i = 0; i < entry->operand_count; i++)
        inherit(entry, fw_entry_at(routine, entry->operands[i]));
    if (entry->rows) {
        entry->uses_row = entry->uses_column = false;
        entry->row_stage++;
        entry->column_stage = 0;
    } else if (entry->columns) {
        entry->uses_row = true;
        entry->uses_column = false;
        entry->column_stage++;
    }
}

int fw_add_entry(fw_routine *routine, fw_entry entry, const int *operands, int count) {
    fw_arena *arena = routine->indexes.arena;
    size_t head = offsetof(fw_entry, operands), tail = (size_t)count * sizeof *operands;
    char *key = fw_allocate(arena, head + tail);
    memcpy(key, &entry, head);
    entry.operands = count ? memcpy(key + head, operands, tail) : NULL;
    entry.operand_count = count;
    int equal = fw_table_find(&routine->interned, key, head + tail);
    if (equal >= 0)
        return equal;
    describe(routine, &entry);
    fw_table_add(&routine->interned, key, head + tail, routine->entries.count);
    FW_PUSH(arena, routine->entries, entry);
    return routine->entries.count - 1;
}

int fw_add_index_entry(fw_routine *routine, int index) {
    return fw_add_entry(
        routine, (fw_entry){.kind = FW_ENTRY_INDEX, .dtype = FW_I64, .number = index}, NULL, 0);
}

int fw_add_constant_index_entry(fw_routine *routine, int64_t value) {
    return fw_add_index_entry(routine, fw_index_constant(&routine->indexes, fw_fixed(value)));
}

int fw_add_element_entry(fw_routine *routine, int array, int position) {
    fw_entry entry = {.kind = FW_ENTRY_ELEMENT, .dtype = fw_entry_at(routine, array)->dtype};
    return fw_add_entry(routine, entry, (int[]){array, position}, 2);
}

int fw_add_cast_entry(fw_routine *routine, int operand, fw_dtype dtype) {
    if (fw_entry_at(routine, operand)->dtype == dtype)
        return operand;
    return fw_add_entry(routine, (fw_entry){.kind = FW_ENTRY_APPLY, .op = FW_CAST, .dtype = dtype},
                        &operand, 1);
}

bool fw_is_constant_index(const fw_routine *routine, int entry, int64_t *value) {
    const fw_entry *found = fw_entry_at(routine, entry);
    if (found->kind != FW_ENTRY_INDEX)
        return false;
    const fw_index *index = fw_index_at(&routine->indexes, found->number);
    *value = index->offset.fixed;
    return !index->term_count;
}

bool fw_is_constant_element(const fw_routine *routine, int entry, int64_t *position) {
    const fw_entry *found = fw_entry_at(routine, entry);
    return found->kind == FW_ENTRY_ELEMENT &&
           fw_is_constant_index(routine, found->operands[1], position);
}

bool *fw_find_needed_entries(const fw_routine *routine) {
    bool *is_needed = FW_NEW(routine->indexes.arena, bool, routine->entries.count);
    for (int output = 0; output < FW_DENSITY_OUTPUTS; output++)
        if (routine->results[output] >= 0)
            is_needed[routine->results[output]] = true;
    for (int number = routine->entries.count - 1; number >= 0; number--) {
        const fw_entry *entry = fw_entry_at(routine, number);
        for (int i = 0; i < entry->operand_count && is_needed[number]; i++)
            is_needed[entry->operands[i]] = true;
    }
    return is_needed;
}
