/* Runs a plan's steps. */
#include <pthread.h>
#include <string.h>

#include "base/integer.h"
#include "runtime/blas.h"
#include "runtime/cuda.h"
#include "runtime/plan.h"

/* Waking another CPU thread pays once it gets this many simple ops. */
enum { WORK_FOR_A_THREAD = 150000 };

typedef struct arguments {
    FW_LAUNCH_ARGUMENTS
    void *words[FW_MAX_ARGUMENTS];
} arguments;

/* OpenMP's threads do not survive a fork, and a child that waits for them hangs. */
static bool in_forked_child;

static void note_fork(void) {
    in_forked_child = true;
}

__attribute__((constructor)) static void watch_for_forks(void) {
    pthread_atfork(NULL, NULL, note_fork);
}

/* All or one: OpenMP ends the threads that a smaller team leaves idle. */
int fw_cpu_threads(double ops, int offered) {
    return in_forked_child || ops < 2 * WORK_FOR_A_THREAD ? 1 : offered;
}

static char *in_workspace(const fw_host *host, fw_size offset) {
    return host->workspace ? (char *)host->workspace + fw_size_at(offset, host->batch) : NULL;
}

static fw_status host_failed(void) {
    return fw_fail(FW_RUN_FAILED, "a step of the host failed");
}

static bool find_buffer(const fw_plan *plan, fw_host *host, int number, void **data) {
    const fw_buffer *buffer = &plan->memory.buffers.items[number];
    if (buffer->kind != FW_BUFFER_WORKSPACE)
        return host->address(host, number, data);
    *data = in_workspace(host, buffer->offset);
    return true;
}

static fw_status run_product(const fw_plan *plan, const fw_plan_step *step, fw_host *host) {
    const int numbers[] = {step->buffers.items[0], step->buffers.items[1], step->results.items[0]};
    void *buffers[FW_COUNT(numbers)];
    for (int i = 0; i < FW_COUNT(numbers); i++)
        if (!find_buffer(plan, host, numbers[i], &buffers[i]))
            return host_failed();
    return fw_multiply(&step->library->gemm, host->batch, buffers,
                       plan->context ? plan->device : -1, host->stream);
}

static fw_status launch_on_cpu(const fw_kernel *kernel, const fw_launch *launch,
                               const fw_host *host, arguments *packed) {
    long long fault = 0;
    packed->threads = fw_cpu_threads(fw_kernel_ops(kernel, host->batch), host->threads);
    packed->fault = &fault;
    void (*function)(const arguments *);
    memcpy(&function, &launch->function, sizeof function);
    function(packed);
    packed->fault = NULL;
    if (fault == FW_INDEXED_OUTSIDE)
        return fw_fail(FW_OUT_OF_RANGE, "an index, a class or a probability is out of range in %s",
                       kernel->name);
    return fault == FW_DIVIDED_BY_ZERO
               ? fw_fail(FW_RUN_FAILED, "ZeroDivisionError: an integer was divided by zero in %s",
                         kernel->name)
               : FW_OK;
}

static fw_status run_kernel(const fw_plan *plan, const fw_plan_step *step, fw_host *host) {
    const fw_kernel *kernel = &step->kernel;
    arguments packed;
    packed.batch = host->batch;
    packed.threads = 0;
    packed.fault = NULL;
    packed.partials = in_workspace(host, plan->scratch_offset);
    void **word = packed.words;
    for (int i = 0; i < step->buffers.count; i++) {
        const fw_buffer *buffer = &plan->memory.buffers.items[step->buffers.items[i]];
        if (!find_buffer(plan, host, step->buffers.items[i], word))
            return host_failed();
        if (buffer->bytes_by_value && *word)
            memcpy(word, *word, (size_t)buffer->bytes_by_value);
        word += fw_argument_words(buffer->bytes_by_value);
    }
    char *streams = (char *)word;
    for (int i = 0; i < step->draws.count; i++)
        memcpy(streams + i * sizeof(fw_stream), &host->streams[step->draws.items[i]],
               sizeof(fw_stream));
    fw_status status = FW_OK;
    if (host->before_launch)
        host->before_launch(host, kernel->name);
    const int64_t count = fw_launch_count(kernel, host->batch);
    for (packed.launch = 0; packed.launch < count && status == FW_OK; packed.launch++) {
        const fw_launch *launch = fw_launch_at(kernel, packed.launch);
        packed.splits = launch->splits;
        status = plan->context ? fw_cuda_launch(launch, host->batch, host->stream, &packed)
                               : launch_on_cpu(kernel, launch, host, &packed);
    }
    if (host->after_launch)
        host->after_launch(host);
    return status;
}

/* Draws take their counters in order, whether or not a kernel uses them, as eager's do. */
static fw_status run_seed(const fw_plan *plan, const fw_plan_step *step, fw_host *host) {
    if (!step->draws.count)
        return FW_OK;
    uint64_t blocks = 0;
    for (int i = 0; i < step->draws.count; i++) {
        host->streams[step->draws.items[i]].counter = blocks;
        blocks += fw_draw_blocks(&plan->draws.items[step->draws.items[i]], host->batch);
    }
    fw_stream first;
    if (!host->reserve(host, blocks, plan->context && fw_cuda_is_capturing(host->stream), &first))
        return host_failed();
    for (int i = 0; i < step->draws.count; i++) {
        fw_stream *stream = &host->streams[step->draws.items[i]];
        *stream = (fw_stream){first.key, first.counter + stream->counter, first.jump};
    }
    return FW_OK;
}

fw_status fw_plan_execute(const fw_plan *plan, fw_host *host) {
    bool entered = false;
    fw_status status = plan->context ? fw_cuda_enter(plan->context, &entered) : FW_OK;
    for (int i = 0; i < plan->steps.count && status == FW_OK; i++) {
        const fw_plan_step *step = &plan->steps.items[i];
        if (step->kind == FW_STEP_SEED)
            status = run_seed(plan, step, host);
        else if (step->callee == FW_LIBRARY)
            status = run_product(plan, step, host);
        else if (step->kind == FW_STEP_EXTERNAL)
            status = host->run_external(host, step) ? FW_OK : host_failed();
        else if (step->kernel.launches.count)
            status = run_kernel(plan, step, host);
        for (int e = 0; e < step->expired.count; e++)
            host->release(host, step->expired.items[e]);
    }
    if (entered)
        fw_cuda_leave();
    return status;
}
