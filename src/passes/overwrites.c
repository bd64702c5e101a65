/* A GPU's pointwise kernel may store a result in the place of an operand that it is the last to
 * read, as a softmax's gradient does that of its logits. */
#include "passes/passes.h"

/* Smaller buffers would save little, and each costs a lowering. */
enum { FEWEST_BYTES = 8 << 20 };

/* Each thread must read the very places that it writes. One past an edge reads the
 * first place, whatever that holds by then, so no such value may become a position or a divisor. */
static bool may_overwrite(const fw_program *program, const int *buffer_of, int buffer,
                          const fw_store *store) {
    for (const fw_value *value = program->values.items;
         value < program->values.items + program->values.count; value++) {
        const bool is_read = fw_reads_memory(value) && buffer_of[value->node] == buffer;
        const bool makes_integer = value->kind == FW_VALUE_APPLY && value->op == FW_CAST &&
                                   !fw_dtypes[value->dtype].floating;
        if (makes_integer || value->kind == FW_VALUE_GATHER || value->kind == FW_VALUE_SCATTER ||
            (is_read && value->index != store->index))
            return false;
    }
    return true;
}

static bool is_large(const fw_buffer *buffer, fw_sizes sizes) {
    return buffer->kind == FW_BUFFER_WORKSPACE && fw_dtypes[buffer->dtype].floating &&
           fw_buffer_bytes(buffer, sizes) >= FEWEST_BYTES;
}

static void merge(fw_memory *memory, int node_count, int from, int into) {
    memory->buffers.items[into].last_step = memory->buffers.items[from].last_step;
    memory->buffers.items[from].elements = fw_fixed(0);
    for (int node = 0; node < node_count; node++)
        memory->buffer_of[node] = memory->buffer_of[node] == from ? into : memory->buffer_of[node];
}

static void reuse_in_step(fw_arena *scratch, const fw_schedule *schedule, int number,
                          fw_memory *memory) {
    const fw_step *step = &schedule->steps.items[number];
    const fw_program *program = NULL;
    for (int r = 0; r < step->reads.count; r++) {
        const int old = memory->buffer_of[step->reads.items[r]];
        const fw_buffer *read = &memory->buffers.items[old];
        if (!is_large(read, schedule->ranges.low) || read->last_step != number)
            continue;
        if (!program) {
            fw_arena_clear(scratch);
            const fw_lowering lowering = fw_lowering_of(schedule, step);
            program = fw_lower(scratch, &lowering, &step->group);
        }
        for (const fw_store *store = program->stores.items;
             store < program->stores.items + program->stores.count; store++) {
            const int fresh = memory->buffer_of[store->node];
            const fw_buffer *written = &memory->buffers.items[fresh];
            if (written->kind == FW_BUFFER_WORKSPACE && written->first_step == number &&
                written->dtype == read->dtype && fw_size_equal(written->elements, read->elements) &&
                fw_size_equal(read->elements, program->indexes.rows) &&
                may_overwrite(program, memory->buffer_of, old, store)) {
                merge(memory, schedule->graph->nodes.count, fresh, old);
                return;
            }
        }
    }
}

void fw_overwrite_operands(const fw_pass_context *context, const fw_schedule *schedule,
                           fw_memory *memory) {
    for (int number = 0; number < schedule->steps.count && context->planning->target->is_gpu;
         number++) {
        const fw_group *group = &schedule->steps.items[number].group;
        if (schedule->steps.items[number].kind == FW_STEP_KERNEL && group->skeleton &&
            group->anchor == FW_NO_ANCHOR && !group->network && !group->repeated_buffers.count)
            reuse_in_step(context->scratch, schedule, number, memory);
    }
}
