#include "runtime/cudnn.h"

#include <pthread.h>

#include "jit/library.h"
#include "vendor/nvidia_cudnn.h"

enum {
    MOST_GPUS = 64,
    MOST_CHOICES = 32,
    MOST_NOTES = 32,
    MOST_DESCRIPTORS = 4 * MOST_CHOICES + 16
};
enum { INPUT, WEIGHTS, RESULT, TENSORS };

/* A convolution at one set of sizes, with two axes of space or three. It has no padding, since it
 * is a key of the table. */
typedef struct problem {
    int64_t gpu, dtype, rank, is_transposed, allows_tf32, most_scratch;
    int64_t extents[TENSORS][FW_MAX_WINDOW_RANK], strides[TENSORS][FW_MAX_WINDOW_RANK];
    int64_t steps[FW_SPACE], paddings[FW_SPACE], dilations[FW_SPACE];
} problem;

/* An execution plan of cuDNN's, or NULL. A CUDA graph may hold its kernels, so it is never freed.
 */
typedef struct choice {
    void *plan;
    int64_t scratch;
} choice;

/* A handle serves one thread at a time, so the lock is held through each call. */
static struct {
    FW_CUDNN_FUNCTIONS(FW_AS_FIELD)
    bool is_open;
    void *handles[MOST_GPUS];
    fw_arena arena;
    fw_table problems;
    FW_LIST(choice) choices;
} cudnn = {.problems.arena = &cudnn.arena};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void *handle_for(int64_t gpu) {
#define SYMBOL(result, name, parameters) {#name, &cudnn.name},
    const fw_symbol symbols[] = {FW_CUDNN_FUNCTIONS(SYMBOL)};
    cudnn.is_open = cudnn.is_open || fw_open_library((const char *[]){"libcudnn.so.9"}, 1, symbols,
                                                     FW_COUNT(symbols));
    if (!cudnn.is_open || gpu >= MOST_GPUS)
        return NULL;
    return cudnn.handles[gpu] || !cudnn.cudnnCreate(&cudnn.handles[gpu]) ? cudnn.handles[gpu]
                                                                         : NULL;
}

/* One axis of space becomes the second of two. Strides are the dense ones of the result's layout,
 * which the operands have wherever their extents are not 1. */
static problem problem_of(const fw_library_call *call, fw_sizes sizes, int gpu) {
    const fw_attributes *attributes = &call->product.attributes;
    const int64_t given = call->product.shape.rank, added = given == 3, rank = given + added;
    problem made = {gpu, call->dtype, rank, attributes->transposed,
                    .allows_tf32 = attributes->library_allows_tf32};
    const fw_operand *tensors[] = {&call->operands[INPUT], &call->operands[WEIGHTS], &call->result};
    for (int t = 0; t < TENSORS; t++) {
        for (int64_t axis = 0; axis < rank; axis++)
            made.extents[t][axis] =
                added && axis == 2
                    ? 1
                    : fw_size_at(tensors[t]->shape.extents[axis - (axis > 2) * added], sizes);
        int64_t stride = 1;
        for (int64_t place = rank - 1; place >= 0; place--) {
            const int64_t axis = fw_axis_in_memory(&call->product, place, rank);
            made.strides[t][axis] = stride;
            stride *= made.extents[t][axis];
        }
    }
    for (int64_t axis = 0; axis < rank - 2; axis++) {
        const fw_window window =
            axis < added ? FW_STILL_WINDOW : attributes->windows[2 + axis - added];
        made.steps[axis] = window.stride;
        made.paddings[axis] = window.padding;
        made.dilations[axis] = window.dilation;
    }
    return made;
}

/* Descriptors that are freed together. After a failure, the functions below do nothing. */
typedef struct builder {
    void *made[MOST_DESCRIPTORS];
    int count, failure;
} builder;

static void *create(builder *in, int kind) {
    void *descriptor = NULL;
    in->failure = in->failure ? in->failure : cudnn.cudnnBackendCreateDescriptor(kind, &descriptor);
    if (descriptor)
        in->made[in->count++] = descriptor;
    return descriptor;
}

static void set(builder *in, void *descriptor, int name, int type, int64_t count,
                const void *values) {
    if (!in->failure)
        in->failure = cudnn.cudnnBackendSetAttribute(descriptor, name, type, count, values);
}

static int64_t get(builder *in, void *descriptor, int name, int type, int64_t room, void *values) {
    long long count = 0;
    if (!in->failure)
        in->failure = cudnn.cudnnBackendGetAttribute(descriptor, name, type, room, &count, values);
    return in->failure ? 0 : fw_min(count, room);
}

#define CREATE(kind) create(in, FW_CUDNN_BACKEND_##kind##_DESCRIPTOR)
#define SET(descriptor, name, type, count, values) \
    set(in, descriptor, FW_CUDNN_ATTR_##name, FW_CUDNN_TYPE_##type, count, (const void *)(values))
#define GET(descriptor, name, type, room, values) \
    get(in, descriptor, FW_CUDNN_ATTR_##name, FW_CUDNN_TYPE_##type, room, (void *)(values))

static void *finalized(builder *in, void *descriptor) {
    in->failure = in->failure ? in->failure : cudnn.cudnnBackendFinalize(descriptor);
    return descriptor;
}

static void destroy_all(const builder *in, const void *kept) {
    for (int i = in->count - 1; i >= 0; i--)
        if (in->made[i] != kept)
            cudnn.cudnnBackendDestroyDescriptor(in->made[i]);
}

static void *describe_tensor(builder *in, const problem *work, int64_t which) {
    const int type = work->dtype == FW_F32   ? FW_CUDNN_DATA_FLOAT
                     : work->dtype == FW_F16 ? FW_CUDNN_DATA_HALF
                                             : FW_CUDNN_DATA_BFLOAT16;
    void *tensor = CREATE(TENSOR);
    SET(tensor, TENSOR_DATA_TYPE, DATA_TYPE, 1, &type);
    SET(tensor, TENSOR_DIMENSIONS, INT64, work->rank, work->extents[which]);
    SET(tensor, TENSOR_STRIDES, INT64, work->rank, work->strides[which]);
    SET(tensor, TENSOR_UNIQUE_ID, INT64, 1, &which);
    SET(tensor, TENSOR_BYTE_ALIGNMENT, INT64, 1, &(int64_t){FW_VECTOR_BYTES});
    return finalized(in, tensor);
}

static void *describe_windows(builder *in, const problem *work) {
    const int64_t axes = work->rank - 2;
    void *windows = CREATE(CONVOLUTION);
    SET(windows, CONVOLUTION_COMP_TYPE, DATA_TYPE, 1, &(int){FW_CUDNN_DATA_FLOAT});
    SET(windows, CONVOLUTION_CONV_MODE, CONVOLUTION_MODE, 1, &(int){FW_CUDNN_CROSS_CORRELATION});
    SET(windows, CONVOLUTION_SPATIAL_DIMS, INT64, 1, &axes);
    SET(windows, CONVOLUTION_PRE_PADDINGS, INT64, axes, work->paddings);
    SET(windows, CONVOLUTION_POST_PADDINGS, INT64, axes, work->paddings);
    SET(windows, CONVOLUTION_DILATIONS, INT64, axes, work->dilations);
    SET(windows, CONVOLUTION_FILTER_STRIDES, INT64, axes, work->steps);
    return finalized(in, windows);
}

/* To cuDNN, a transposed convolution is the gradient of a plain one's input. */
static void *describe_graph(builder *in, const problem *work, void *handle) {
#define NAME(forward, backward)                                                    \
    (work->is_transposed ? FW_CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_##backward \
                         : FW_CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_##forward)
    void *op = work->is_transposed ? CREATE(OPERATION_CONVOLUTION_BACKWARD_DATA)
                                   : CREATE(OPERATION_CONVOLUTION_FORWARD);
    const int names[] = {NAME(X, DY), NAME(W, W), NAME(Y, DX), NAME(CONV_DESC, CONV_DESC)};
    for (int i = 0; i < FW_COUNT(names); i++) {
        void *part = i < TENSORS ? describe_tensor(in, work, i) : describe_windows(in, work);
        set(in, op, names[i], FW_CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, (const void *)&part);
    }
    set(in, op, NAME(ALPHA, ALPHA), FW_CUDNN_TYPE_FLOAT, 1, &(float){1});
    set(in, op, NAME(BETA, BETA), FW_CUDNN_TYPE_FLOAT, 1, &(float){0});
    finalized(in, op);
    void *graph = CREATE(OPERATIONGRAPH);
    SET(graph, OPERATIONGRAPH_OPS, BACKEND_DESCRIPTOR, 1, &op);
    SET(graph, OPERATIONGRAPH_HANDLE, HANDLE, 1, &handle);
    return finalized(in, graph);
}

/* One bit for each of the numerical notes on a configuration's engine. */
static uint32_t notes_of(builder *in, void *configuration) {
    void *engine = CREATE(ENGINE);
    int notes[MOST_NOTES];
    GET(configuration, ENGINECFG_ENGINE, BACKEND_DESCRIPTOR, 1, &engine);
    uint32_t bits = 0;
    for (int64_t i = GET(engine, ENGINE_NUMERICAL_NOTE, NUMERICAL_NOTE, MOST_NOTES, notes); i--;)
        bits |= 1U << notes[i] % MOST_NOTES;
    return bits;
}

static choice plan_with(void *handle, void *configuration, int64_t most_scratch) {
    builder own = {0}, *in = &own;
    choice made = {CREATE(EXECUTION_PLAN), 0};
    SET(made.plan, EXECUTION_PLAN_HANDLE, HANDLE, 1, &handle);
    SET(made.plan, EXECUTION_PLAN_ENGINE_CONFIG, BACKEND_DESCRIPTOR, 1, &configuration);
    GET(finalized(in, made.plan), EXECUTION_PLAN_WORKSPACE_SIZE, INT64, 1, &made.scratch);
    made.plan = in->failure || made.scratch > most_scratch ? NULL : made.plan;
    destroy_all(in, made.plan);
    return made;
}

/* Eager takes the first engine, whatever its order of summation. One that we take in its place
 * rounds to TF32 only if that would have. */
static choice choose_by(int mode, const problem *work, void *handle, bool *may_round) {
    builder own = {0}, *in = &own;
    void *graph = describe_graph(in, work, handle), *heuristics = CREATE(ENGINEHEUR);
    SET(heuristics, ENGINEHEUR_OPERATION_GRAPH, BACKEND_DESCRIPTOR, 1, &graph);
    SET(heuristics, ENGINEHEUR_MODE, HEUR_MODE, 1, &mode);
    void *configurations[MOST_CHOICES];
    for (int i = 0; i < MOST_CHOICES; i++)
        configurations[i] = CREATE(ENGINECFG);
    const int64_t count = GET(finalized(in, heuristics), ENGINEHEUR_RESULTS, BACKEND_DESCRIPTOR,
                              MOST_CHOICES, configurations);
    choice found = {0};
    for (int i = 0; i < count && !found.plan; i++) {
        const uint32_t notes = notes_of(in, configurations[i]);
#define HAS(note) (notes >> FW_CUDNN_NUMERICAL_NOTE_##note & 1)
        const bool rounds = work->dtype == FW_F32 && HAS(TENSOR_CORE);
        if (in->failure || HAS(DOWN_CONVERT_INPUTS) || (rounds && !*may_round))
            continue;
        *may_round = rounds;
        if (!HAS(NONDETERMINISTIC))
            found = plan_with(handle, configurations[i], work->most_scratch);
    }
    destroy_all(in, NULL);
    return found;
}

typedef struct search {
    problem work;
    choice found;
} search;

/* The first choice with any amount of scratch memory serves too, if the call has enough. */
static void find_choice(void *state) {
    search *in = state;
    problem unlimited = in->work;
    unlimited.most_scratch = INT64_MAX;
    int number = fw_table_find(&cudnn.problems, &unlimited, sizeof unlimited);
    if (number < 0 || cudnn.choices.items[number].scratch > in->work.most_scratch)
        number = fw_table_find(&cudnn.problems, &in->work, sizeof in->work);
    void *handle = handle_for(in->work.gpu);
    if (number < 0 && handle) {
        bool may_round = in->work.allows_tf32;
        choice made = choose_by(FW_CUDNN_HEUR_MODE_INSTANT, &in->work, handle, &may_round);
        if (!made.plan)
            made = choose_by(FW_CUDNN_HEUR_MODE_FALLBACK, &in->work, handle, &may_round);
        number = cudnn.choices.count;
        FW_PUSH(&cudnn.arena, cudnn.choices, made);
        fw_table_add(&cudnn.problems, &in->work, sizeof in->work, number);
    }
    in->found = number < 0 ? (choice){0} : cudnn.choices.items[number];
}

int64_t fw_cudnn_scratch(const fw_library_call *call, fw_sizes sizes, int gpu) {
    search in = {.work = problem_of(call, sizes, gpu)};
    in.work.most_scratch = INT64_MAX;
    pthread_mutex_lock(&lock);
    const fw_status status = fw_try(find_choice, &in);
    pthread_mutex_unlock(&lock);
    return status == FW_OK && in.found.plan ? in.found.scratch : -1;
}

/* Returns cuDNN's status. */
static int execute(const fw_convolution_run *run, void *plan, void *handle, void *stream) {
    void *addresses[TENSORS] = {[RESULT] = run->buffers[RESULT]};
    for (int t = INPUT; t <= WEIGHTS; t++)
        addresses[t] =
            (char *)run->buffers[t] + fw_size_at(run->call->operands[t].offset, run->sizes) *
                                          fw_dtypes[run->call->dtype].bytes;
    void *scratch = run->scratch + -(uintptr_t)run->scratch % FW_SCRATCH_ALIGNMENT;
    builder own = {.failure = cudnn.cudnnSetStream(handle, stream)}, *in = &own;
    void *variant = CREATE(VARIANT_PACK);
    SET(variant, VARIANT_PACK_UNIQUE_IDS, INT64, TENSORS, ((int64_t[]){INPUT, WEIGHTS, RESULT}));
    SET(variant, VARIANT_PACK_DATA_POINTERS, VOID_PTR, TENSORS, addresses);
    SET(variant, VARIANT_PACK_WORKSPACE, VOID_PTR, 1, &scratch);
    finalized(in, variant);
    const int status = in->failure ? in->failure : cudnn.cudnnBackendExecute(handle, plan, variant);
    destroy_all(in, NULL);
    /* The stream may be gone by the handle's next use. */
    cudnn.cudnnSetStream(handle, NULL);
    return status;
}

fw_status fw_convolve_on_gpu(const fw_convolution_run *run, int gpu, void *stream) {
    search in = {.work = problem_of(run->call, run->sizes, gpu)};
    in.work.most_scratch = fw_size_at(run->call->scratch_bytes, run->sizes) - FW_SCRATCH_ALIGNMENT;
    pthread_mutex_lock(&lock);
    fw_status status = fw_try(find_choice, &in);
    const int result = in.found.plan ? execute(run, in.found.plan, cudnn.handles[gpu], stream) : -1;
    pthread_mutex_unlock(&lock);
    if (status == FW_OK && result)
        status = fw_fail(FW_RUN_FAILED, "cuDNN failed with status %d on a batch of %lld", result,
                         (long long)in.work.extents[INPUT][0]);
    return status;
}
