#include "base/integer.h"
#include "passes/passes.h"

enum { NO_BUFFER = -1 };

static fw_buffer *buffer_for(fw_arena *arena, fw_memory *memory, const fw_graph *graph,
                             int number) {
    if (memory->buffer_of[number] == NO_BUFFER) {
        const fw_node *node = fw_node_at(graph, number);
        bool from_host = node->op == FW_RESULT &&
                         fw_node_at(graph, node->operands[0])->attributes.callee != FW_LIBRARY;
        fw_buffer buffer = {.kind = from_host ? FW_BUFFER_RESULT : FW_BUFFER_WORKSPACE,
                            .dtype = node->dtype,
                            .elements = fw_shape_elements(&node->shape),
                            .alignment = FW_VECTOR_BYTES};
        if (node->op == FW_INPUT) {
            buffer.kind = FW_BUFFER_INPUT;
            buffer.alignment = (int)node->attributes.alignment;
            buffer.bytes_by_value = fw_bytes_by_value(node);
        }
        memory->buffer_of[number] = memory->buffers.count;
        FW_PUSH(arena, memory->buffers, buffer);
    }
    return &memory->buffers.items[memory->buffer_of[number]];
}

static void record_use(fw_buffer *buffer, int step, bool by_host) {
    buffer->last_step = (int)fw_max(buffer->last_step, step);
    if (by_host && buffer->kind == FW_BUFFER_WORKSPACE)
        buffer->kind = FW_BUFFER_HOSTED;
}

static int64_t round_up(int64_t bytes) {
    return fw_ceil_divide(bytes, FW_VECTOR_BYTES) * FW_VECTOR_BYTES;
}

fw_size fw_reserve_workspace(fw_memory *memory, fw_size bytes) {
    fw_size offset = memory->workspace_bytes;
    memory->workspace_bytes =
        fw_size_add(offset, (fw_size){round_up(bytes.fixed), round_up(bytes.per_batch)});
    return offset;
}

typedef struct slot {
    fw_size offset, bytes;
    int busy_until;
} slot;

typedef FW_LIST(slot) slot_list;

/* The smallest free slot that is large enough at every batch size, or a new one. */
static slot *take_slot(fw_arena *arena, fw_memory *memory, slot_list *slots, fw_size bytes,
                       int step) {
    slot *best = NULL;
    for (int i = 0; i < slots->count; i++) {
        slot *next = &slots->items[i];
        if (next->busy_until < step && next->bytes.fixed >= bytes.fixed &&
            next->bytes.per_batch >= bytes.per_batch &&
            (!best || fw_size_at(next->bytes, 1) < fw_size_at(best->bytes, 1)))
            best = next;
    }
    if (best)
        return best;
    FW_PUSH(arena, *slots, ((slot){fw_reserve_workspace(memory, bytes), bytes, step}));
    return &slots->items[slots->count - 1];
}

fw_memory fw_plan_memory(fw_arena *arena, const fw_schedule *schedule) {
    const fw_graph *graph = schedule->graph;
    fw_memory memory = {.buffer_of = FW_NEW(arena, int, graph->nodes.count)};
    for (int node = 0; node < graph->nodes.count; node++)
        memory.buffer_of[node] = NO_BUFFER;
    for (int i = 0; i < graph->inputs.count; i++)
        record_use(buffer_for(arena, &memory, graph, graph->inputs.items[i]), FW_NO_STEP, true);
    for (int i = 0; i < graph->outputs.count; i++)
        record_use(buffer_for(arena, &memory, graph, graph->outputs.items[i]), FW_NO_STEP, true);
    for (int number = 0; number < schedule->steps.count; number++) {
        const fw_step *step = &schedule->steps.items[number];
        bool by_host = step->kind == FW_STEP_EXTERNAL &&
                       fw_node_at(graph, step->node)->attributes.callee != FW_LIBRARY;
        for (int i = 0; i < step->reads.count; i++)
            record_use(buffer_for(arena, &memory, graph, step->reads.items[i]), number, by_host);
        for (int i = 0; i < step->writes.count; i++)
            record_use(buffer_for(arena, &memory, graph, step->writes.items[i]), number, by_host);
    }
    slot_list slots = {0};
    for (int number = 0; number < schedule->steps.count; number++) {
        const fw_ints *writes = &schedule->steps.items[number].writes;
        for (int i = 0; i < writes->count; i++) {
            fw_buffer *buffer = buffer_for(arena, &memory, graph, writes->items[i]);
            if (buffer->kind != FW_BUFFER_WORKSPACE)
                continue;
            fw_size bytes =
                fw_size_multiply(buffer->elements, fw_fixed(fw_dtypes[buffer->dtype].bytes));
            slot *taken = take_slot(arena, &memory, &slots, bytes, number);
            taken->busy_until = buffer->last_step;
            buffer->offset = taken->offset;
        }
    }
    return memory;
}
