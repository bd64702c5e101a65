/* A replay gives what plain launches give, however its buffers move. The driver is a mock. */
#include "api/model.h"
#include "check.h"
#include "compile/compile.h"
#include "mock_driver.h"
#include "runtime/cuda.h"
#include "runtime/replay.h"
#include "runtime/run.h"

enum { FLOATS = 64, MOST_BUFFERS = 32, PLACES = 64, RUNS = 24, WORKSPACE_BYTES = 1024 };

/* Three independent kernels, then two steps of the host's with kernels round them. The second of
 * those steps reads the weights, %1, directly. */
static const char text[] = HEADER
    "%0 = input f32[8,6] align=16\n%1 = input f32[8] align=16\n%2 = seed opaque[]\n"
    "%3 = uniform f32[8,6] %2 width=1 threads=8\n%4 = add f32[8,6] %0 %3\n"
    "%5 = sum f32[8] %4 axes=[1]\n%6 = amax f32[6] %0 axes=[0]\n%7 = amin f32[] %1 axes=[0]\n"
    "%8 = sum f32[] %6 axes=[0]\n%9 = mul f32[8] %5 %8\n%10 = add f32[8] %9 %7\n"
    "%11 = external opaque[] %10 %10\n%12 = result f32[8] %11\n"
    "%13 = amax f32[] %12 axes=[0]\n%14 = div f32[8] %12 %13\n"
    "%15 = external opaque[] %14 %1\n%16 = result f32[8] %15\n"
    "%17 = sum f32[] %16 axes=[0]\n%18 = mul f32[8,6] %0 %17\noutput %18\n";

/* Memory is handed out as a caching allocator does, and a capture takes its own from a pool. */
typedef struct place {
    _Alignas(16) float values[FLOATS];
    bool is_taken;
} place;

static place heap[PLACES], pool[PLACES];

typedef struct test_host {
    fw_host host;
    const fw_plan *plan;
    place *buffers[MOST_BUFFERS];
    int run, refused_step;
    bool is_capturing;
} test_host;

/* Each run starts its search elsewhere, so that the host's buffers keep moving. */
static bool address(fw_host *host, int buffer, void **data) {
    test_host *self = (test_host *)host;
    place *free_place = self->is_capturing ? pool : heap + self->run % (PLACES / 2);
    while (!self->buffers[buffer] && free_place->is_taken)
        free_place++;
    self->buffers[buffer] = self->buffers[buffer] ? self->buffers[buffer] : free_place;
    self->buffers[buffer]->is_taken = true;
    *data = self->buffers[buffer]->values;
    return true;
}

static void release(fw_host *host, int buffer) {
    test_host *self = (test_host *)host;
    if (self->buffers[buffer])
        self->buffers[buffer]->is_taken = false;
    self->buffers[buffer] = NULL;
}

static void add_twice(const fw_packed *given) {
    const float *a = given->words[0], *b = given->words[1];
    for (int i = 0; i < 8; i++)
        ((float *)given->words[2])[i] = a[i] + 2 * b[i];
}

static bool run_external(fw_host *host, const fw_plan_step *step) {
    const test_host *self = (test_host *)host;
    fw_packed packed = {0};
    fw_launch launch = {.blocks = fw_count_of(1)};
    void (*function)(const fw_packed *) = add_twice;
    memcpy(&launch.function, &function, sizeof function);
    return fw_find_buffers(self->plan, host, &step->buffers, packed.words) &&
           fw_find_buffers(self->plan, host, &step->results, packed.words + 2) &&
           !(self->is_capturing && step->external == self->refused_step) &&
           fw_cuda_launch(&launch, (fw_sizes){{1}}, host->stream, FW_PARAMETERS(&packed)) == FW_OK;
}

static bool reserve(fw_host *host, uint64_t blocks, bool capturing, fw_stream *stream) {
    *stream = (fw_stream){7, blocks * (uint64_t)((test_host *)host)->run, NULL};
    return !capturing;
}

static bool begin_capture(fw_host *host, void **stream) {
    *stream = pool;
    return ((test_host *)host)->is_capturing = true;
}

static bool end_capture(fw_host *host) {
    for (int i = 0; i < PLACES; i++)
        CHECK(!pool[i].is_taken);
    ((test_host *)host)->is_capturing = false;
    return true;
}

typedef struct scenario {
    int capturable; /* so many of the host's steps, from the first */
    int refused_step;
    int64_t most_inner_bytes;
    /* Every so many runs, if not 0. */
    int weights_move, workspace_moves;
} scenario;

static void run_once(const fw_plan *plan, fw_replay *replay, const scenario *given, int run,
                     float *result) {
    static place inputs[RUNS], weights[RUNS];
    static _Alignas(16) char workspaces[RUNS][WORKSPACE_BYTES];
    fw_stream stream;
    test_host self = {{address, release, run_external, reserve, .begin_capture = begin_capture,
                       .end_capture = end_capture, .sizes = {{1}}, .streams = &stream},
                      plan,
                      {&inputs[run], &weights[given->weights_move ? run / given->weights_move : 0]},
                      run,
                      .refused_step = given->refused_step};
    self.host.workspace =
        memset(workspaces[given->workspace_moves ? run / given->workspace_moves : 0], 0xff,
               WORKSPACE_BYTES);
    for (int i = 0; i < FLOATS; i++) {
        self.buffers[0]->values[i] = (float)((i * 7 + run) % 11);
        self.buffers[1]->values[i] = (float)((i * 5 + run) % 13);
    }
    CHECK((replay ? fw_replay_execute(replay, &self.host) : fw_plan_execute(plan, &self.host)) ==
          FW_OK);
    memcpy(result, self.buffers[plan->outputs.items[0]]->values, 48 * sizeof(float));
    release(&self.host, plan->outputs.items[0]);
    for (int i = 0; i < PLACES; i++) {
        CHECK(!heap[i].is_taken);
        memset(heap[i].values, 0xff, sizeof heap[i].values);
        memset(pool[i].values, 0xff, sizeof pool[i].values);
    }
}

typedef struct outcome {
    fw_replay_counts counts;
    int last_plain_launches;
} outcome;

static outcome replayed(const fw_plan *plan, scenario given) {
    fw_replay *replay;
    CHECK(fw_replay_create(plan, (fw_sizes){{1}}, &(fw_ints){(int[]){0, 1}, given.capturable, 2},
                           given.most_inner_bytes, &replay) == FW_OK &&
          replay);
    for (int run = 0; run < RUNS; run++) {
        float expected[FLOATS], actual[FLOATS];
        run_once(plan, NULL, &given, run, expected);
        mock.plain_launches = 0;
        run_once(plan, replay, &given, run, actual);
        for (int i = 0; i < 48; i++)
            CHECK(actual[i] == expected[i]);
    }
    const outcome found = {fw_count_replays(replay), mock.plain_launches};
    fw_replay_destroy(replay);
    CHECK(mock.live_graphs == 0);
    return found;
}

static void graphs_are_bounded(const fw_plan *plan) {
    const int count = 2 * FW_MOST_KEPT_STEPS / plan->steps.count;
    fw_replay **replays = calloc((size_t)count, sizeof(fw_replay *));
    CHECK(replays);
    for (int i = 0; i < count; i++) {
        float result[FLOATS];
        CHECK(fw_replay_create(plan, (fw_sizes){{1}}, &(fw_ints){(int[]){0, 1}, 2, 2}, INT64_MAX,
                               &replays[i]) == FW_OK);
        for (int run = 0; run < 3; run++)
            run_once(plan, replays[i], &(scenario){.refused_step = -1}, run, result);
    }
    CHECK(mock.live_graphs == FW_MOST_KEPT_STEPS / plan->steps.count);
    for (int i = count - 1; i >= 0; i--)
        fw_replay_destroy(replays[i]);
    free(replays);
}

enum { WIDTH = 6, MOST_ROWS = 16 };

/* Each reduction needs the one before, and lies along the other axis, so it has its own kernel. */
static fw_model *model_of_several_kernels(void) {
    fw_graph *g;
    CHECK(fw_graph_create(&g) == FW_OK);
    fw_array x = fw_graph_input(g, "x", FW_F32, 2, (int64_t[]){FW_BATCH, WIDTH}), y = x;
    for (int i = 0; i < 4; i++)
        y = fw_graph_binary(g, "sub", x, fw_graph_reduce(g, "amax", y, i % 2));
    CHECK(fw_graph_output(g, "y", y) == FW_OK);
    return model_of(g);
}

/* Both sizes have one plan. */
static void a_model_has_a_replay_for_each_size(void) {
    static _Alignas(16) float tensors[RUNS][3][MOST_ROWS * WIDTH];
    fw_model *plain = model_of_several_kernels(), *model = model_of_several_kernels();
    CHECK(fw_model_prepare(model, MOST_ROWS, &(size_t){0}) == FW_OK);
    model->device.context = model->newest->plan->context = heap;
    for (int run = 0; run < RUNS; run++) {
        const int64_t batch = MOST_ROWS - run % 2;
        float *x = tensors[run][0], *expected = tensors[run][1], *actual = tensors[run][2];
        for (int i = 0; i < batch * WIDTH; i++)
            x[i] = (float)random_below(100);
        CHECK(run_on(plain, batch, (void *[]){x, expected}) == FW_OK);
        mock.plain_launches = 0;
        CHECK(run_on(model, batch, (void *[]){x, actual}) == FW_OK);
        for (int i = 0; i < MOST_ROWS * WIDTH; i++)
            CHECK(actual[i] == expected[i]);
    }
    CHECK(mock.live_graphs == 2 && !mock.plain_launches);
    model->device.context = NULL;
    fw_model_destroy(model);
    fw_model_destroy(plain);
    CHECK(mock.live_graphs == 0);
}

int main(void) {
    fw_graph *graph = parsed(text);
    fw_plan *plan;
    CHECK(fw_plan_create(graph, &(fw_plan_options){FW_DEVICE_CPU, .sizes = {{1}}, .has_host = true},
                         &plan) == FW_OK);
    CHECK(plan->memory.buffers.count <= MOST_BUFFERS &&
          plan->memory.workspace_bytes.fixed <= WORKSPACE_BYTES);
    CHECK(fw_cuda_open(0, &(fw_target){0}, &plan->context) == FW_OK);
    plan->context = heap;

    outcome found = replayed(plan, (scenario){2, -1, .most_inner_bytes = INT64_MAX});
    CHECK(found.counts.captured == 1 && found.counts.launched == RUNS - 2);
    CHECK(!found.last_plain_launches && mock.updates && mock.reorderings);

    found = replayed(plan, (scenario){2, -1, INT64_MAX, .weights_move = RUNS / 2});
    CHECK(found.counts.captured == 2 && !found.last_plain_launches);
    /* The step that reads them leaves the graph. */
    found = replayed(plan, (scenario){2, -1, INT64_MAX, .weights_move = 1});
    CHECK(found.counts.captured == 1 && found.last_plain_launches);
    found = replayed(plan, (scenario){2, -1, INT64_MAX, .workspace_moves = 1});
    CHECK(found.counts.captured < RUNS / 3 && found.last_plain_launches);

    const int without_second =
        replayed(plan, (scenario){1, -1, .most_inner_bytes = INT64_MAX}).last_plain_launches;
    found = replayed(plan, (scenario){2, 1, .most_inner_bytes = INT64_MAX});
    CHECK(found.counts.failed == 1 && found.counts.launched &&
          found.last_plain_launches == without_second);
    found = replayed(plan, (scenario){2, -1, .most_inner_bytes = 8});
    CHECK(found.counts.launched && found.last_plain_launches > without_second);

    graphs_are_bounded(plan);
    a_model_has_a_replay_for_each_size();
    fw_plan_destroy(plan);
    fw_graph_destroy(graph);
    return 0;
}
