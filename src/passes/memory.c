/* Decides where each stored node lives. */
#include <stdlib.h>

#include "base/integer.h"
#include "passes/passes.h"

enum {
    NO_BUFFER = -1,
    LINE_BYTES = 256,
    FEWEST_LINED_BYTES = 4096,
    MOST_LINGERING_BYTES = 4 << 20
};

static fw_buffer *buffer_for(fw_arena *arena, fw_memory *memory, const fw_schedule *schedule,
                             int number) {
    const fw_graph *graph = schedule->graph;
    const int owner = fw_home_of(schedule->homes, fw_buffer_owner(graph, number)).owner;
    if (owner != number) {
        buffer_for(arena, memory, schedule, owner);
        memory->buffer_of[number] = memory->buffer_of[owner];
    }
    if (memory->buffer_of[number] == NO_BUFFER) {
        const fw_node *node = fw_node_at(graph, number);
        bool from_host = node->op == FW_RESULT &&
                         fw_node_at(graph, node->operands[0])->attributes.callee != FW_LIBRARY;
        fw_buffer buffer = {.kind = from_host ? FW_BUFFER_RESULT : FW_BUFFER_WORKSPACE,
                            .dtype = node->dtype,
                            .elements = fw_shape_elements(&node->shape),
                            .alignment = FW_VECTOR_BYTES,
                            .first_step = FW_NO_STEP};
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
    buffer->first_step = (int)fw_min(buffer->first_step, step);
    buffer->last_step = (int)fw_max(buffer->last_step, step);
    if (by_host && buffer->kind == FW_BUFFER_WORKSPACE)
        buffer->kind = FW_BUFFER_HOSTED;
}

static const fw_node *anchor_of(const fw_schedule *schedule, int number) {
    const fw_step *step = &schedule->steps.items[number];
    return step->kind == FW_STEP_KERNEL && fw_runs_hooks(schedule->graph, &step->group)
               ? fw_node_at(schedule->graph, step->group.anchor)
               : NULL;
}

/* A loop's other direction and the loops that it leads run beside it, and so must not take the
 * place of what it reads. */
static int last_beside(const fw_schedule *schedule, int number) {
    while (schedule->steps.items[number].group.leads)
        number++;
    const fw_node *own = anchor_of(schedule, number);
    const fw_node *next =
        own && number + 1 < schedule->steps.count ? anchor_of(schedule, number + 1) : NULL;
    return number + (next && fw_are_opposite_loops(own, next));
}

fw_memory fw_number_buffers(fw_arena *arena, const fw_schedule *schedule) {
    const fw_graph *graph = schedule->graph;
    fw_memory memory = {.buffer_of = FW_NEW(arena, int, graph->nodes.count)};
    for (int node = 0; node < graph->nodes.count; node++)
        memory.buffer_of[node] = NO_BUFFER;
    for (int i = 0; i < graph->inputs.count; i++)
        record_use(buffer_for(arena, &memory, schedule, graph->inputs.items[i]), FW_NO_STEP, true);
    for (int i = 0; i < graph->outputs.count; i++)
        record_use(buffer_for(arena, &memory, schedule, graph->outputs.items[i]), FW_NO_STEP, true);
    for (int number = 0; number < schedule->steps.count; number++) {
        const fw_step *step = &schedule->steps.items[number];
        bool by_host = step->kind == FW_STEP_EXTERNAL &&
                       fw_node_at(graph, step->node)->attributes.callee != FW_LIBRARY;
        for (int i = 0; i < step->reads.count; i++)
            record_use(buffer_for(arena, &memory, schedule, step->reads.items[i]),
                       last_beside(schedule, number), by_host);
        for (int i = 0; i < step->writes.count; i++)
            record_use(buffer_for(arena, &memory, schedule, step->writes.items[i]), number,
                       by_host);
    }
    return memory;
}

/* Small scratch memory is kept for some steps more, so that those may run beside this one. */
int fw_add_scratch(fw_arena *arena, fw_memory *memory, fw_size bytes, int step) {
    const bool is_small = !bytes.varying && bytes.fixed <= MOST_LINGERING_BYTES;
    FW_PUSH(arena, memory->buffers,
            ((fw_buffer){.kind = FW_BUFFER_WORKSPACE,
                         .dtype = FW_U8,
                         .elements = bytes,
                         .first_step = step,
                         .last_step = step + (is_small ? FW_MOST_BRANCHES - 1 : 0)}));
    return memory->buffers.count - 1;
}

/* Large buffers start at whole cache lines, where the libraries' kernels are fastest. */
static fw_size round_up(fw_size bytes) {
    fw_polynomial exact, rounded;
    fw_expand(bytes, &exact);
    fw_make_zero(&rounded);
    for (const fw_monomial *next = exact.items; next < exact.items + exact.count; next++) {
        const int64_t multiple =
            next->coefficient >= FEWEST_LINED_BYTES ? LINE_BYTES : FW_VECTOR_BYTES;
        fw_add_monomial(
            &rounded,
            (fw_monomial){next->powers, fw_ceil_divide(next->coefficient, multiple) * multiple});
    }
    return fw_size_of(&rounded);
}

typedef struct placed {
    fw_buffer *buffer;
    fw_size bytes, end;
    int64_t rank; /* what it is sorted by */
} placed;

static int by_rank(const void *a, const void *b) {
    const placed *one = a, *other = b;
    return one->rank != other->rank ? (one->rank > other->rank) - (one->rank < other->rank)
                                    : (one->buffer > other->buffer) - (one->buffer < other->buffer);
}

/* The larger of the two, or failing that, the size with the larger of each coefficient. */
static fw_size at_least_both(fw_size a, fw_size b, const fw_ranges *ranges) {
    if (fw_is_at_most(a, b, ranges))
        return b;
    if (fw_is_at_most(b, a, ranges))
        return a;
    fw_polynomial bound, excess;
    fw_expand(a, &bound);
    fw_expand(fw_size_subtract(b, a), &excess);
    for (int i = 0; i < excess.count; i++)
        if (excess.items[i].coefficient > 0)
            fw_add_monomial(&bound, excess.items[i]);
    const fw_size both = fw_size_of(&bound);
    /* Without this proof, the search for a gap would not end. */
    if (!fw_is_at_most(a, both, ranges) || !fw_is_at_most(b, both, ranges))
        fw_throw(FW_INVALID, "the workspace's size has too many terms");
    return both;
}

/* The lowest gap among the buffers that are alive at the same time, which `rivals` has in order. */
static fw_size first_gap(const placed *rivals, int count, fw_size bytes, const fw_ranges *ranges) {
    fw_size offset = {0};
    /* The order is that at the usual sizes, so after a move an earlier rival may be in the way. */
    for (bool moved = true; moved;) {
        moved = false;
        for (int i = 0; i < count; i++) {
            const bool is_clear =
                fw_is_at_most(rivals[i].end, offset, ranges) ||
                fw_is_at_most(fw_size_add(offset, bytes), rivals[i].buffer->offset, ranges);
            if (is_clear)
                continue;
            offset = at_least_both(offset, rivals[i].end, ranges);
            moved = true;
        }
    }
    return offset;
}

typedef struct placer {
    fw_memory *memory;
    fw_ranges ranges;
    placed *done, *rivals;
    int done_count;
} placer;

/* Puts a buffer into the lowest gap that takes it. One of the host's may not enlarge the workspace.
 */
static void place(placer *in, placed next) {
    int rival_count = 0;
    for (const placed *other = in->done; other < in->done + in->done_count; other++)
        if (other->buffer->first_step <= next.buffer->last_step &&
            next.buffer->first_step <= other->buffer->last_step)
            in->rivals[rival_count++] = *other;
    qsort(in->rivals, (size_t)rival_count, sizeof *in->rivals, by_rank);
    const fw_size offset = first_gap(in->rivals, rival_count, next.bytes, &in->ranges);
    fw_size *total = &in->memory->workspace_bytes;
    next.end = fw_size_add(offset, next.bytes);
    if (next.buffer->kind == FW_BUFFER_HOSTED && !fw_is_at_most(next.end, *total, &in->ranges))
        return;
    next.buffer->kind = FW_BUFFER_WORKSPACE;
    next.buffer->offset = offset;
    next.rank = fw_size_at(offset, fw_usual_sizes(in->ranges));
    *total = at_least_both(*total, next.end, &in->ranges);
    in->done[in->done_count++] = next;
}

static void place_largest_first(fw_arena *arena, placer *in, fw_buffer_kind kind) {
    placed *all = FW_NEW(arena, placed, in->memory->buffers.count);
    int count = 0;
    for (fw_buffer *buffer = in->memory->buffers.items;
         buffer < in->memory->buffers.items + in->memory->buffers.count; buffer++) {
        const bool stays_hosted = kind == FW_BUFFER_HOSTED && (buffer->last_step == FW_NO_STEP ||
                                                               fw_size_is(buffer->elements, 0));
        if (buffer->kind != kind || stays_hosted)
            continue;
        const fw_size bytes =
            round_up(fw_size_multiply(buffer->elements, fw_fixed(fw_dtypes[buffer->dtype].bytes)));
        all[count++] =
            (placed){buffer, bytes, .rank = -fw_size_at(bytes, fw_usual_sizes(in->ranges))};
    }
    qsort(all, (size_t)count, sizeof *all, by_rank);
    for (int i = 0; i < count; i++)
        place(in, all[i]);
}

void fw_place_buffers(fw_arena *arena, fw_memory *memory, fw_ranges ranges, bool lends) {
    placer in = {memory, ranges, FW_NEW(arena, placed, memory->buffers.count),
                 FW_NEW(arena, placed, memory->buffers.count), 0};
    place_largest_first(arena, &in, FW_BUFFER_WORKSPACE);
    if (lends)
        place_largest_first(arena, &in, FW_BUFFER_HOSTED);
}
