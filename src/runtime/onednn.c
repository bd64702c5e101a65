#include "runtime/onednn.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "jit/library.h"

/* NOLINTBEGIN(bugprone-macro-parentheses): they are types and names */
#define POINTER(result, name, parameters) result(*name) parameters;
#define SYMBOL(result, name, parameters) {"dnnl_" #name, &dnnl.name},
/* NOLINTEND(bugprone-macro-parentheses) */

static struct {
    FW_ONEDNN_FUNCTIONS(POINTER)
    FW_ONEDNN_2_FUNCTIONS(POINTER)
    FW_ONEDNN_3_FUNCTIONS(POINTER)
    bool is_open, is_version_3;
    void *engine, *attributes;
} dnnl;

/* As a memory's address, it has oneDNN allocate. */
#define ALLOCATED ((void *)UINTPTR_MAX) /* NOLINT(performance-no-int-to-ptr) */

static void open_once(void) {
    const fw_symbol third[] = {FW_ONEDNN_FUNCTIONS(SYMBOL) FW_ONEDNN_3_FUNCTIONS(SYMBOL)};
    const fw_symbol second[] = {FW_ONEDNN_FUNCTIONS(SYMBOL) FW_ONEDNN_2_FUNCTIONS(SYMBOL)};
    const char *const chosen = getenv("FUSEWRIGHT_BLAS");
    const bool is_chosen = chosen && *chosen;
    const char *const names[] = {is_chosen ? chosen : "libdnnl.so.3",
                                 is_chosen ? chosen : "libdnnl.so.2"};
    dnnl.is_version_3 = fw_open_library(names, 1, third, FW_COUNT(third));
    /* Its own scratch memory would belong to the thread that made a primitive. */
    dnnl.is_open = (dnnl.is_version_3 || fw_open_library(names + 1, 1, second, FW_COUNT(second))) &&
                   !dnnl.engine_create(&dnnl.engine, DNNL_CPU, 0) &&
                   !dnnl.primitive_attr_create(&dnnl.attributes) &&
                   !dnnl.primitive_attr_set_scratchpad_mode(dnnl.attributes, DNNL_USERS_SCRATCHPAD);
}

bool fw_has_onednn(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_once);
    return dnnl.is_open;
}

static fw_status status_of(int result, const char *doing) {
    if (!result)
        return FW_OK;
    return fw_fail(result == DNNL_OUT_OF_MEMORY ? FW_OUT_OF_MEMORY : FW_RUN_FAILED,
                   "oneDNN failed to %s, with status %d", doing, result);
}

fw_status fw_multiply_by_onednn(const fw_gemm_run *run) {
    int result = 0;
    for (int64_t i = 0; i < run->count && !result; i++)
        result =
            dnnl.sgemm(run->call->left.is_transposed ? 'T' : 'N',
                       run->call->right.is_transposed ? 'T' : 'N', run->m, run->n, run->k, 1,
                       (const float *)run->left.first + i * run->left.stride, run->left.pitch,
                       (const float *)run->right.first + i * run->right.stride, run->right.pitch, 0,
                       (float *)run->result.first + i * run->result.stride, run->result.pitch);
    return status_of(result, "multiply");
}

typedef struct fw_packed_copy {
    struct fw_packed_copy *older;
    const void *original;
    fw_onednn_array array;
    void *memory;
} fw_packed_copy;

/* A primitive, and the scratch memory that it asks for. */
typedef struct operation {
    void *description, *primitive, *scratch;
} operation;

enum { INPUT, WEIGHTS, RESULT, ANY_WEIGHTS, LAYOUTS };

struct fw_primitive {
    fw_onednn_problem problem;
    void *stream, *memories[ANY_WEIGHTS];
    operation convolution, reordering;
    void *packed, *own_packed; /* the weights that the convolution reads */
};

typedef struct making {
    fw_primitive *made;
    const void *constant;
    fw_packed_weights *packed;
    void *layouts[LAYOUTS];
} making;

static void must(int result) {
    fw_must(status_of(result, "prepare a product"));
}

static void describe(const fw_onednn_array *array, bool has_strides, void **layout) {
    const int rank = (int)array->rank;
    if (dnnl.is_version_3)
        must(has_strides ? dnnl.memory_desc_create_with_strides(layout, rank, array->extents,
                                                                DNNL_F32, array->strides)
                         : dnnl.memory_desc_create_with_tag(layout, rank, array->extents, DNNL_F32,
                                                            DNNL_ANY_FORMAT));
    else if (!(*layout = calloc(1, DNNL_2_LAYOUT_BYTES)))
        must(DNNL_OUT_OF_MEMORY);
    else
        must(has_strides ? dnnl.memory_desc_init_by_strides(*layout, rank, array->extents, DNNL_F32,
                                                            array->strides)
                         : dnnl.memory_desc_init_by_tag(*layout, rank, array->extents, DNNL_F32,
                                                        DNNL_ANY_FORMAT));
}

static void describe_convolution(const making *in, void **description) {
    const fw_onednn_problem *own = &in->made->problem;
#define GEOMETRY                                                                               \
    DNNL_FORWARD_INFERENCE,                                                                    \
        own->is_transposed ? DNNL_DECONVOLUTION_DIRECT : DNNL_CONVOLUTION_DIRECT,              \
        in->layouts[INPUT], in->layouts[ANY_WEIGHTS], NULL, in->layouts[RESULT], own->strides, \
        own->gaps, own->before, own->after
    if (dnnl.is_version_3) {
        must((own->is_transposed ? dnnl.deconvolution_forward_primitive_desc_create
                                 : dnnl.convolution_forward_primitive_desc_create)(
            description, dnnl.engine, GEOMETRY, dnnl.attributes));
        return;
    }
    int64_t held[DNNL_2_OPERATION_BYTES / sizeof(int64_t)];
    must((own->is_transposed ? dnnl.dilated_deconvolution_forward_desc_init
                             : dnnl.dilated_convolution_forward_desc_init)(held, GEOMETRY));
    must(dnnl.primitive_desc_create(description, held, dnnl.attributes, dnnl.engine, NULL));
}

static void complete(operation *own) {
    must(dnnl.primitive_create(&own->primitive, own->description));
    must(dnnl.memory_create(
        &own->scratch, dnnl.primitive_desc_query_md(own->description, DNNL_QUERY_SCRATCHPAD, 0),
        dnnl.engine, ALLOCATED));
}

static void destroy(operation *own) {
    dnnl.memory_destroy(own->scratch);
    dnnl.primitive_destroy(own->primitive);
    dnnl.primitive_desc_destroy(own->description);
    *own = (operation){0};
}

static int execute(const fw_primitive *in, const operation *own, void *source, void *destination) {
    const dnnl_argument arguments[] = {{DNNL_SOURCE, source},
                                       {DNNL_DESTINATION, destination},
                                       {DNNL_SCRATCHPAD, own->scratch},
                                       {DNNL_WEIGHTS, in->packed}};
    const int count = FW_COUNT(arguments) - (own == &in->reordering);
    const int result = dnnl.primitive_execute(own->primitive, in->stream, count, arguments);
    return result ? result : dnnl.stream_wait(in->stream);
}

static int pack(const fw_primitive *in, const void *weights) {
    const int result = dnnl.memory_set_data_handle(in->memories[WEIGHTS], (void *)weights);
    return result ? result : execute(in, &in->reordering, in->memories[WEIGHTS], in->packed);
}

static void *find_copy(const making *in, const void *layout) {
    for (const fw_packed_copy *next = *in->packed; next; next = next->older) {
        const void *its;
        if (next->original == in->constant &&
            memcmp(&next->array, &in->made->problem.weights, sizeof next->array) == 0 &&
            !dnnl.memory_get_memory_desc(next->memory, &its) && dnnl.memory_desc_equal(its, layout))
            return next->memory;
    }
    return NULL;
}

static void share_copy(const making *in) {
    fw_packed_copy *copy = malloc(sizeof *copy);
    if (!copy)
        fw_throw(FW_OUT_OF_MEMORY, "out of memory");
    *copy =
        (fw_packed_copy){*in->packed, in->constant, in->made->problem.weights, in->made->packed};
    in->made->own_packed = NULL;
    while (!atomic_compare_exchange_weak(in->packed, &copy->older, copy))
        continue;
}

static void make(void *state) {
    making *in = state;
    fw_primitive *made = in->made;
    const fw_onednn_array *arrays[] = {&made->problem.input, &made->problem.weights,
                                       &made->problem.result, &made->problem.weights};
    for (int i = 0; i < LAYOUTS; i++)
        describe(arrays[i], i != ANY_WEIGHTS, &in->layouts[i]);
    for (int i = 0; i < ANY_WEIGHTS; i++)
        must(dnnl.memory_create(&made->memories[i], in->layouts[i], dnnl.engine, NULL));
    must(dnnl.stream_create(&made->stream, dnnl.engine, DNNL_IN_ORDER));
    describe_convolution(in, &made->convolution.description);
    complete(&made->convolution);

    const void *wanted =
        dnnl.primitive_desc_query_md(made->convolution.description, DNNL_QUERY_WEIGHTS, 0);
    if (in->constant && (made->packed = find_copy(in, wanted)))
        return;
    must(dnnl.memory_create(&made->own_packed, wanted, dnnl.engine, ALLOCATED));
    made->packed = made->own_packed;
    must(dnnl.reorder_primitive_desc_create(&made->reordering.description, in->layouts[WEIGHTS],
                                            dnnl.engine, wanted, dnnl.engine, dnnl.attributes));
    complete(&made->reordering);
    if (!in->constant)
        return;
    must(pack(made, in->constant));
    destroy(&made->reordering);
    share_copy(in);
}

fw_status fw_primitive_create(const fw_onednn_problem *problem, const void *constant,
                              fw_packed_weights *packed, fw_primitive **made) {
    making in = {calloc(1, sizeof(fw_primitive)), constant, packed, {0}};
    if (in.made)
        in.made->problem = *problem;
    const fw_status status =
        in.made ? fw_try(make, &in) : fw_fail(FW_OUT_OF_MEMORY, "out of memory");
    for (int i = 0; i < LAYOUTS; i++) {
        if (dnnl.is_version_3)
            dnnl.memory_desc_destroy(in.layouts[i]);
        else
            free(in.layouts[i]);
    }
    if (status != FW_OK)
        fw_primitive_destroy(in.made);
    *made = status == FW_OK ? in.made : NULL;
    return status;
}

bool fw_primitive_solves(const fw_primitive *primitive, const fw_onednn_problem *problem) {
    return memcmp(&primitive->problem, problem, sizeof *problem) == 0;
}

fw_status fw_primitive_run(fw_primitive *primitive, const void *input, const void *weights,
                           void *result) {
    void *const *memories = primitive->memories;
    int failure = primitive->own_packed ? pack(primitive, weights) : 0;
    failure = failure ? failure : dnnl.memory_set_data_handle(memories[INPUT], (void *)input);
    failure = failure ? failure : dnnl.memory_set_data_handle(memories[RESULT], result);
    if (!failure)
        failure = execute(primitive, &primitive->convolution, memories[INPUT], memories[RESULT]);
    return status_of(failure, "convolve");
}

void fw_primitive_destroy(fw_primitive *primitive) {
    if (!primitive)
        return;
    destroy(&primitive->convolution);
    destroy(&primitive->reordering);
    for (int i = 0; i < ANY_WEIGHTS; i++)
        dnnl.memory_destroy(primitive->memories[i]);
    dnnl.memory_destroy(primitive->own_packed);
    dnnl.stream_destroy(primitive->stream);
    free(primitive);
}

void fw_free_packed_weights(fw_packed_weights *packed) {
    for (fw_packed_copy *next = atomic_exchange(packed, NULL), *older; next; next = older) {
        older = next->older;
        dnnl.memory_destroy(next->memory);
        free(next);
    }
}
