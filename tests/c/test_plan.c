/* Planning for both targets, and running through the public header. */
#include <math.h>
#include <stdalign.h>

#include "check.h"
#include "runtime/plan.h"

enum { WIDTH = 6, MOST_ROWS = 63 };

/* Each row's logsumexp after the columns' means are taken away: two kernels and a workspace. */
static const char centred[] = HEADER "%0 = input f32[1b,6] align=16\n"
                                     "%1 = sum f32[6] %0 axes=[0]\n"
                                     "%2 = size i64[] value=1b\n"
                                     "%3 = cast f32[] %2\n"
                                     "%4 = div f32[6] %1 %3\n"
                                     "%5 = view f32[1b,6] %4 strides=[0,1] offset=0\n"
                                     "%6 = sub f32[1b,6] %0 %5\n"
                                     "%7 = logsumexp f32[1b] %6 axes=[1]\n"
                                     "output %7\n";

static double expected_row(const float *x, int64_t rows, int64_t row) {
    double total = 0;
    for (int column = 0; column < WIDTH; column++) {
        double mean = 0;
        for (int64_t other = 0; other < rows; other++)
            mean += x[other * WIDTH + column] / (double)rows;
        total += exp(x[row * WIDTH + column] - mean);
    }
    return log(total);
}

static void refuses_run(const fw_plan *plan, int64_t batch, const fw_tensor *tensors,
                        void *workspace, const char *complaint) {
    CHECK(fw_plan_run(plan, batch, tensors, 2, workspace, NULL) == FW_INVALID);
    CHECK(strstr(fw_last_error(), complaint));
}

static void one_plan_runs_at_several_batch_sizes(void) {
    fw_graph *graph = parsed(centred);
    fw_plan *plan;
    CHECK(fw_plan_compile(graph, FW_DEVICE_CPU, 0, 10, &plan) == FW_OK);
    fw_graph_destroy(graph);
    alignas(16) float x[MOST_ROWS * WIDTH], out[MOST_ROWS + 1], workspace[64];
    for (int i = 0; i < FW_COUNT(x); i++)
        x[i] = (float)random_below(1000) / 100;
    int64_t shape[] = {0, WIDTH};
    fw_tensor tensors[] = {{x, FW_DEVICE_CPU, 0, 2, 2, 32, 1, shape, NULL, 0},
                           {out, FW_DEVICE_CPU, 0, 1, 2, 32, 1, shape, NULL, 0}};
    for (shape[0] = 9; shape[0] <= MOST_ROWS; shape[0] += 18) {
        CHECK(fw_plan_workspace_size(plan, shape[0]) <= sizeof workspace);
        out[shape[0]] = -1;
        CHECK(fw_plan_run(plan, shape[0], tensors, 2, workspace, NULL) == FW_OK);
        for (int64_t row = 0; row < shape[0]; row++)
            CHECK(fabs(out[row] - expected_row(x, shape[0], row)) < 1e-5);
        CHECK(out[shape[0]] == -1);
    }
    shape[0] = 9;
    refuses_run(plan, 64, tensors, workspace, "does not serve batch size 64");
    refuses_run(plan, 10, tensors, workspace, "tensor 0 has the wrong number of elements");
    refuses_run(plan, 9, tensors, NULL, "workspace");
    tensors[1].byte_offset = sizeof(float);
    refuses_run(plan, 9, tensors, workspace, "tensor 1 is null or misaligned");
    tensors[0].dtype_bits = 64;
    refuses_run(plan, 9, tensors, workspace, "tensor 0 has the wrong dtype");
    fw_plan_destroy(plan);
}

static void draws_need_the_host(void) {
    fw_graph *graph = parsed(HEADER "%0 = seed opaque[]\n");
    fw_plan *plan;
    CHECK(fw_plan_compile(graph, FW_DEVICE_CPU, 0, 1, &plan) == FW_INVALID);
    CHECK(!plan && strstr(fw_last_error(), "%0 (seed)"));
    fw_graph_destroy(graph);
}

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

static void check_buffers(const fw_schedule *schedule, const fw_memory *memory) {
    for (int node = 0; node < schedule->graph->nodes.count; node++)
        for (int later = 0; later < schedule->graph->nodes.count; later++) {
            if (node == later || memory->buffer_of[node] < 0 || memory->buffer_of[later] < 0 ||
                schedule->step_of[later] < schedule->step_of[node])
                continue;
            const fw_buffer *first = &memory->buffers.items[memory->buffer_of[node]];
            const fw_buffer *second = &memory->buffers.items[memory->buffer_of[later]];
            if (first->kind == FW_BUFFER_WORKSPACE && second->kind == FW_BUFFER_WORKSPACE &&
                fw_size_equal(first->offset, second->offset))
                CHECK(first->last_step < schedule->step_of[later]);
        }
}

static void steps_read_what_is_written_and_still_there(void *state) {
    fw_arena *arena = state;
    fw_text text = random_graph(arena);
    const fw_graph *graph = fw_simplify(arena, fw_graph_read(arena, text.bytes, text.length), NULL);
    fw_schedule schedule = fw_partition(arena, arena + 1, &(fw_chained){.graph = graph},
                                        graph->batches, fw_map_reduce_accepts);
    for (int number = 0; number < schedule.steps.count; number++) {
        const fw_step *step = &schedule.steps.items[number];
        for (int i = 0; i < step->reads.count; i++) {
            int node = step->reads.items[i], writer = schedule.step_of[node];
            CHECK(writer < number);
            CHECK(writer < 0 || fw_ints_find(&schedule.steps.items[writer].writes, node) >= 0);
        }
        if (!step->region.members.count)
            continue;
        const fw_target gpu = {true, 90, 132, 2048};
        fw_lowering lowering = {
            .graph = graph, .batches = graph->batches, .step_of = schedule.step_of, .step = number};
        fw_kernel kernel =
            fw_map_reduce_build(arena, &gpu, lowering, &step->region, &(fw_batch_alignment){0});
        CHECK(kernel.operands.buffers.count == step->reads.count + step->writes.count);
    }
    fw_memory memory = fw_plan_memory(arena, &schedule);
    check_buffers(&schedule, &memory);
}

int main(void) {
    one_plan_runs_at_several_batch_sizes();
    draws_need_the_host();
    for (int trial = 0; trial < 100; trial++) {
        fw_arena arenas[3] = {{0}};
        CHECK(fw_try(steps_read_what_is_written_and_still_there, arenas) == FW_OK);
        for (int i = 0; i < FW_COUNT(arenas); i++)
            fw_arena_clear(&arenas[i]);
    }
    return 0;
}
