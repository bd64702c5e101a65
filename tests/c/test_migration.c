/* Files that release bdc3258 wrote: graph text of version 1, and a saved plan of layout 1. */
#include <math.h>
#include <stdalign.h>

#include "api/saved.h"
#include "check.h"

enum { SAMPLES = 2, CHANNELS = 4, POSITIONS = 6, FEATURES = CHANNELS * POSITIONS, OUTPUTS = 16 };

static size_t read_fixture(const char *path, char *bytes, size_t room) {
    FILE *file = fopen(path, "rb");
    CHECK(file);
    const size_t length = fread(bytes, 1, room - 1, file);
    CHECK(feof(file) && fclose(file) == 0);
    bytes[length] = 0;
    return length;
}

/* Conv1d(2, 4, 3), ReLU and Linear(24, 16), each product as a choice. */
static void a_graph_with_choices_runs(void) {
    char text[4096];
    read_fixture(TESTS_FOLDER "/saved/graph-1.txt", text, sizeof text);
    alignas(16) float given[5][FEATURES * OUTPUTS], out[SAMPLES * OUTPUTS];
    for (int i = 0; i < 5 * FEATURES * OUTPUTS; i++)
        given[i % 5][i / 5] = (float)random_below(9) - 4;
    const float *x = given[0], *filters = given[1], *shifts = given[2], *weights = given[3],
                *bias = given[4];
    fw_model *model = model_of(parsed(text));
    CHECK(run_on(model, SAMPLES,
                 (void *[]){given[0], given[1], given[2], given[3], given[4], out}) == FW_OK);
    for (int i = 0; i < FW_COUNT(out); i++) {
        double sum = bias[i % OUTPUTS];
        for (int feature = 0; feature < FEATURES; feature++) {
            double convolved = shifts[feature / POSITIONS];
            for (int tap = 0; tap < 6; tap++)
                convolved += filters[feature / POSITIONS * 6 + tap] *
                             x[i / OUTPUTS * 16 + tap / 3 * 8 + feature % POSITIONS + tap % 3];
            sum += fmax(convolved, 0) * weights[i % OUTPUTS * FEATURES + feature];
        }
        CHECK(out[i] == sum);
    }
    fw_model_destroy(model);
}

static void layers_and_products_become_matmuls(void) {
    fw_graph *graph =
        parsed("fusewright-graph 1\n%0 = input f32[1,2,2] align=16\n"
               "%1 = layer f32[1,2,2] %0 %0\n%2 = cast f16[1,2,2] %1\n"
               "%3 = external opaque[] %2 %2 product\n%4 = result f16[1,2,2] %3\noutput %4\n");
    fw_text printed = fw_text_new(graph->arena);
    fw_graph_write(graph, &printed);
    CHECK(strcmp(printed.bytes,
                 HEADER "%0 = input f32[1,2,2] align=16\n"
                        "%1 = matmul f32[1,2,2] %0 %0\n%2 = cast f16[1,2,2] %1\n"
                        "%3 = matmul f32[1,2,2] %2 %2\n%4 = cast f16[1,2,2] %3\noutput %4\n") == 0);
    fw_graph_destroy(graph);
}

/* They have no wait for the kernel before, and so must not be launched early. */
static void old_kernels_keep_their_launches(void *state) {
    static alignas(64) char bytes[1 << 16];
    fw_plan *plan = state;
    const size_t length = read_fixture(TESTS_FOLDER "/saved/plan-1-sm_90.fw", bytes, sizeof bytes);
    const fw_saved saved = fw_read_saved(&plan->arena, bytes, length);
    fw_choice choice;
    CHECK(fw_choose_variant(&saved, fw_batch_alone(3), &choice) == FW_OK);
    CHECK(fw_find_compiled(&saved, &(fw_target){true, 90, 132, 2048}, &choice, plan));
    fw_text listed = fw_text_new(&plan->arena);
    for (const fw_plan_step *step = plan->steps.items; step < plan->steps.items + plan->steps.count;
         step++)
        for (int place = 0;
             step->code.length && place < fw_launch_count(&step->kernel, fw_batch_alone(3));
             place++) {
            const fw_launch *launch = fw_launch_at(&step->kernel, place);
            CHECK(!launch->awaits);
            fw_append(&listed, "%s %d %d %d %d\n", launch->entry,
                      (int)fw_count_at(&launch->blocks, fw_batch_alone(3)), launch->splits,
                      launch->threads, launch->shared_bytes);
        }
    CHECK(strcmp(listed.bytes, "fw_convolution 1 1 128 768\n"
                               "fw_reduce_peak_sum_exp_amax 3 24 256 0\n"
                               "fw_reduce_peak_sum_exp_amax 3 24 256 0\n"
                               "fw_reduce_peak_sum_exp_amax 3 1 256 0\n"
                               "fw_map_cast 1 1 128 0\n"
                               "fw_network 1 1 256 2176\n") == 0);
}

int main(void) {
    a_graph_with_choices_runs();
    layers_and_products_become_matmuls();
    fw_plan plan = {0};
    CHECK(fw_try(old_kernels_keep_their_launches, &plan) == FW_OK);
    fw_arena_clear(&plan.arena);
    return 0;
}
