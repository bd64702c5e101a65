#include "runtime/pieces.h"

enum { NO_GRAPH = -1 };

typedef struct cutter {
    const fw_plan *plan;
    const fw_cutting *cutting;
    bool *is_cut;  /* for each step: it runs by itself */
    int *graph_of; /* for each step: the first step of its graph */
} cutter;

/* Makes a graph of each run of uncut steps that is long enough. */
static void find_graphs(const cutter *in) {
    const int count = in->plan->steps.count;
    for (int first = 0, end; first < count; first = end + 1) {
        int working = 0;
        for (end = first; end < count && !in->is_cut[end]; end++)
            working += fw_does_work(&in->plan->steps.items[end]);
        for (int step = first; step <= end && step < count; step++)
            in->graph_of[step] = step < end && working >= FW_FEWEST_GRAPH_STEPS ? first : NO_GRAPH;
    }
}

static bool is_inner(const cutter *in, int number) {
    const fw_buffer *buffer = &in->plan->memory.buffers.items[number];
    return buffer->kind != FW_BUFFER_WORKSPACE && buffer->last_step != FW_NO_STEP &&
           in->graph_of[buffer->first_step] != NO_GRAPH &&
           in->graph_of[buffer->first_step] == in->graph_of[buffer->last_step];
}

static bool any_moves(const cutter *in, const fw_ints *buffers) {
    for (int i = 0; i < buffers->count; i++) {
        const int number = buffers->items[i];
        const fw_buffer_kind kind = in->plan->memory.buffers.items[number].kind;
        if (kind == FW_BUFFER_INPUT ? in->cutting->moves[number]
                                    : kind != FW_BUFFER_WORKSPACE && !is_inner(in, number))
            return true;
    }
    return false;
}

/* A cut leaves the buffers that cross it to the host's allocator, which may call for further cuts.
 */
static void cut_where_buffers_move(const cutter *in) {
    for (bool changed = true; changed;) {
        changed = false;
        find_graphs(in);
        for (int number = 0; number < in->plan->steps.count; number++) {
            const fw_plan_step *step = &in->plan->steps.items[number];
            if (step->kind == FW_STEP_EXTERNAL && !in->is_cut[number] &&
                (any_moves(in, &step->buffers) || any_moves(in, &step->results)))
                changed = in->is_cut[number] = true;
        }
    }
}

static int64_t peak_inner_bytes(fw_arena *arena, const cutter *in) {
    int64_t *change = FW_NEW(arena, int64_t, in->plan->steps.count + 1), live = 0, peak = 0;
    for (int number = 0; number < in->plan->memory.buffers.count; number++) {
        const fw_buffer *buffer = &in->plan->memory.buffers.items[number];
        if (!is_inner(in, number))
            continue;
        change[buffer->first_step] += fw_buffer_bytes(buffer, in->cutting->sizes);
        change[buffer->last_step + 1] -= fw_buffer_bytes(buffer, in->cutting->sizes);
    }
    for (int step = 0; step < in->plan->steps.count; step++)
        peak = fw_max(peak, live += change[step]);
    return peak;
}

static void note_buffers(fw_arena *arena, const fw_plan *plan, const fw_ints *buffers,
                         bool is_baked, fw_pieces *pieces) {
    for (int i = 0; i < buffers->count; i++) {
        const int number = buffers->items[i];
        const fw_buffer_kind kind = plan->memory.buffers.items[number].kind;
        pieces->is_baked[number] |= is_baked;
        if (kind != FW_BUFFER_INPUT && kind != FW_BUFFER_WORKSPACE && !pieces->is_inner[number])
            fw_ints_include(arena, &pieces->list.items[pieces->list.count - 1].outer, number);
    }
}

static fw_pieces list_pieces(fw_arena *arena, const cutter *in) {
    const fw_plan *plan = in->plan;
    fw_pieces pieces = {.is_inner = FW_NEW(arena, bool, plan->memory.buffers.count),
                        .is_baked = FW_NEW(arena, bool, plan->memory.buffers.count)};
    for (int number = 0; number < plan->memory.buffers.count; number++)
        pieces.is_inner[number] = is_inner(in, number);
    for (int number = 0; number < plan->steps.count; number++) {
        const fw_plan_step *step = &plan->steps.items[number];
        const bool is_graph = in->graph_of[number] != NO_GRAPH;
        if (!number || in->graph_of[number] != in->graph_of[number - 1])
            FW_PUSH(arena, pieces.list, ((fw_piece){.first = number, .is_graph = is_graph}));
        pieces.list.items[pieces.list.count - 1].end = number + 1;
        pieces.graph_steps += is_graph;
        if (is_graph)
            note_buffers(arena, plan, &step->buffers, step->kind == FW_STEP_EXTERNAL, &pieces);
    }
    return pieces;
}

fw_pieces fw_cut_into_pieces(fw_arena *arena, const fw_plan *plan, const fw_cutting *cutting) {
    const int count = plan->steps.count;
    const cutter in = {plan, cutting, FW_NEW(arena, bool, count), FW_NEW(arena, int, count)};
    for (int number = 0; number < count; number++)
        in.is_cut[number] =
            fw_is_hosted(&plan->steps.items[number]) && !cutting->can_capture[number];
    cut_where_buffers_move(&in);
    if (peak_inner_bytes(arena, &in) > cutting->most_inner_bytes) {
        for (int number = 0; number < count; number++)
            in.is_cut[number] |= fw_is_hosted(&plan->steps.items[number]);
        cut_where_buffers_move(&in);
    }
    return list_pieces(arena, &in);
}
