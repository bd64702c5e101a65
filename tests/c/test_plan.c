/* Partitioning and planning memory, on random graphs. */
#include "check.h"
#include "runtime/plan.h"

enum { RANDOM_NODES = 60 };

/* Square nodes of every kind that the partitioner tells apart. */
static fw_text random_graph(fw_arena *arena) {
    fw_text text = fw_text_new(arena);
    fw_append(&text, HEADER "%%0 = input f32[96,96] align=16\n");
    fw_ints squares = {0};
    FW_PUSH(arena, squares, 0);
    for (int next = 1; next < RANDOM_NODES; next += 2) {
        int a = squares.items[squares.count - 1], b = squares.items[random_below(squares.count)];
        int64_t kind = random_below(8), axis = random_below(2);
        if (kind < 2)
            fw_append(&text,
                      "%%%d = spread f32[96] %%%d axes=[%d]\n%%%d = view f32[96,96] %%%d "
                      "strides=[%s] offset=0\n",
                      next, b, (int)axis, next + 1, next, axis ? "1,0" : "0,1");
        else if (kind == 2)
            fw_append(&text, "%%%d = external opaque[] %%%d\n%%%d = result f32[96,96] %%%d\n", next,
                      a, next + 1, next);
        else
            fw_append(&text,
                      "%%%d = view f32[96,96] %%%d strides=[%s] offset=0\n%%%d = add f32[96,96] "
                      "%%%d %%%d\n",
                      next, b, kind == 3 ? "1,96" : "96,1", next + 1, a, next);
        FW_PUSH(arena, squares, next + 1);
    }
    fw_append(&text, "output %%%d\n", squares.items[squares.count - 1]);
    return text;
}

static bool overlap(const fw_buffer *a, const fw_buffer *b) {
    return a->offset.fixed < b->offset.fixed + b->elements.fixed * (int)sizeof(float) &&
           b->offset.fixed < a->offset.fixed + a->elements.fixed * (int)sizeof(float);
}

static void check_buffers(const fw_schedule *schedule, const fw_memory *memory) {
    for (int node = 0; node < schedule->graph->nodes.count; node++)
        for (int later = 0; later < schedule->graph->nodes.count; later++) {
            if (node == later || memory->buffer_of[node] < 0 || memory->buffer_of[later] < 0 ||
                schedule->step_of[later] < schedule->step_of[node])
                continue;
            const fw_buffer *first = &memory->buffers.items[memory->buffer_of[node]];
            const fw_buffer *second = &memory->buffers.items[memory->buffer_of[later]];
            if (first->kind == FW_BUFFER_WORKSPACE && second->kind == FW_BUFFER_WORKSPACE &&
                overlap(first, second))
                CHECK(first->last_step < schedule->step_of[later]);
        }
}

static void steps_read_what_is_written_and_still_there(void *state) {
    fw_arena *arena = state;
    fw_text text = random_graph(arena);
    const fw_graph *graph = fw_simplify(arena, fw_graph_read(arena, text.bytes, text.length), NULL);
    const fw_target gpu = {true, 90, 132, 2048};
    const fw_planning planning = {.target = &gpu, .ranges = graph->ranges, .has_host = true};
    fw_schedule schedule =
        fw_partition(arena, arena + 1, &(fw_grouping){.graph = graph}, &planning);
    for (int number = 0; number < schedule.steps.count; number++) {
        const fw_step *step = &schedule.steps.items[number];
        for (int i = 0; i < step->reads.count; i++) {
            int node = step->reads.items[i], writer = schedule.step_of[node];
            CHECK(writer < number);
            CHECK(writer < 0 || fw_ints_find(&schedule.steps.items[writer].writes, node) >= 0);
        }
        if (!step->group.members.count)
            continue;
        fw_lowering lowering = {
            .graph = graph, .ranges = graph->ranges, .step_of = schedule.step_of, .step = number};
        fw_kernel kernel =
            step->group.skeleton->build(arena, &(fw_offer){&planning, graph, .group = &step->group},
                                        lowering, &(fw_alignment){0});
        CHECK(kernel.parameters.buffers.count == step->reads.count + step->writes.count);
    }
    fw_memory memory = fw_number_buffers(arena, &schedule);
    fw_place_buffers(arena, &memory, graph->ranges, true);
    check_buffers(&schedule, &memory);
}

int main(void) {
    for (int trial = 0; trial < 100; trial++) {
        fw_arena arenas[3] = {{0}};
        CHECK(fw_try(steps_read_what_is_written_and_still_there, arenas) == FW_OK);
        for (int i = 0; i < FW_COUNT(arenas); i++)
            fw_arena_clear(&arenas[i]);
    }
    return 0;
}
