/* Runs a plan's steps. */
#include "runtime/run.h"

#include <pthread.h>
#include <string.h>

#include "base/integer.h"
#include "runtime/blas.h"
#include "runtime/cuda.h"
#include "runtime/cudnn.h"
#include "runtime/primitives.h"

/* Waking another CPU thread pays once it gets this many simple ops. */
enum { WORK_FOR_A_THREAD = 150000 };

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
    return host->workspace ? (char *)host->workspace + fw_size_at(offset, host->sizes) : NULL;
}

fw_status fw_host_failed(void) {
    return fw_fail(FW_RUN_FAILED, "a step of the host failed");
}

bool fw_find_buffer(const fw_plan *plan, fw_host *host, int number, void **data) {
    const fw_buffer *buffer = &plan->memory.buffers.items[number];
    if (buffer->kind != FW_BUFFER_WORKSPACE)
        return host->address(host, number, data);
    *data = in_workspace(host, buffer->offset);
    return true;
}

bool fw_find_buffers(const fw_plan *plan, fw_host *host, const fw_ints *buffers, void **addresses) {
    for (int i = 0; i < buffers->count; i++)
        if (!fw_find_buffer(plan, host, buffers->items[i], &addresses[i]))
            return false;
    return true;
}

static char *scratch_of(const fw_plan *plan, const fw_plan_step *step, const fw_host *host) {
    return step->scratch == FW_NO_SCRATCH
               ? NULL
               : in_workspace(host, plan->memory.buffers.items[step->scratch].offset);
}

static fw_stack stack_of(void *buffer, const fw_matrices *laid, fw_dtype dtype, fw_sizes sizes) {
    return (fw_stack){(char *)buffer + fw_size_at(laid->offset, sizes) * fw_dtypes[dtype].bytes,
                      fw_size_at(laid->stride, sizes), fw_size_at(laid->pitch, sizes)};
}

static fw_status run_gemm(const fw_plan *plan, const fw_plan_step *step, fw_host *host) {
    void *operands[3] = {0}, *result = NULL;
    if (!fw_find_buffers(plan, host, &step->buffers, operands) ||
        !fw_find_buffers(plan, host, &step->results, &result))
        return fw_host_failed();
    const fw_gemm_call *call = &step->library->gemm;
    const fw_sizes sizes = host->sizes;
    const int64_t m = fw_size_at(call->m, sizes), n = fw_size_at(call->n, sizes);
    const fw_gemm_run run = {
        call,
        fw_size_at(call->count, sizes),
        m,
        fw_size_at(call->k, sizes),
        n,
        .left = stack_of(operands[0], &call->left, call->dtype, sizes),
        .right = stack_of(operands[1], &call->right, call->dtype, sizes),
        .addend = call->addend_kind ? stack_of(operands[2], &call->addend, call->dtype, sizes)
                                    : (fw_stack){0},
        .result = {result, call->is_side_by_side ? n : m * n,
                   call->is_side_by_side ? call->count.fixed * n : n}};
    if (host->before_launch)
        host->before_launch(host, "cublasLtMatmul");
    const fw_status status =
        plan->context
            ? fw_multiply_on_gpu(&run, plan->device, scratch_of(plan, step, host), host->stream)
            : fw_multiply_on_cpu(&run);
    if (host->after_launch)
        host->after_launch(host);
    return status;
}

static fw_status run_convolution(const fw_plan *plan, const fw_plan_step *step, fw_host *host) {
    fw_convolution_run run = {step->library, host->sizes, .scratch = scratch_of(plan, step, host)};
    if (!fw_find_buffers(plan, host, &step->buffers, run.buffers) ||
        !fw_find_buffers(plan, host, &step->results, run.buffers + step->buffers.count))
        return fw_host_failed();
    if (host->before_launch)
        host->before_launch(host, "cudnnBackendExecute");
    const fw_status status = fw_convolve_on_gpu(&run, plan->device, host->stream);
    if (host->after_launch)
        host->after_launch(host);
    return status;
}

static fw_status run_primitive(const fw_plan *plan, const fw_plan_step *step, fw_host *host) {
    void *buffers[3];
    if (!fw_find_buffers(plan, host, &step->buffers, buffers) ||
        !fw_find_buffers(plan, host, &step->results, buffers + 2))
        return fw_host_failed();
    return fw_use_primitive(host->primitives, plan, step, host->sizes, buffers);
}

static fw_status launch_on_cpu(const fw_kernel *kernel, const fw_launch *launch,
                               const fw_host *host, fw_packed *packed) {
    long long fault = 0;
    packed->threads = fw_cpu_threads(fw_kernel_ops(kernel, host->sizes), host->threads);
    packed->fault = &fault;
    void (*function)(const fw_packed *);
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

fw_status fw_pack(const fw_plan *plan, const fw_plan_step *step, const fw_host *host,
                  void *const *addresses, fw_packed *packed) {
    packed->batch = host->sizes.of[0];
    packed->threads = 0;
    packed->fault = NULL;
    packed->partials = scratch_of(plan, step, host);
    void **word = packed->words;
    for (int i = 0; i < step->buffers.count; i++) {
        const int bytes_by_value =
            plan->memory.buffers.items[step->buffers.items[i]].bytes_by_value;
        *word = addresses[i];
        if (bytes_by_value && addresses[i])
            memcpy(word, addresses[i], (size_t)bytes_by_value);
        word += fw_argument_words(bytes_by_value);
    }
    char *streams = (char *)word;
    for (int i = 0; i < step->draws.count; i++)
        memcpy(streams + i * sizeof(fw_stream), &host->streams[step->draws.items[i]],
               sizeof(fw_stream));
    if (plan->symbol_count > 1)
        memcpy(streams + step->draws.count * sizeof(fw_stream), &host->sizes.of[1],
               (size_t)(plan->symbol_count - 1) * sizeof(int64_t));
    fw_status status = FW_OK;
    for (int i = 0; i < step->kernel.maps.count && status == FW_OK; i++) {
        const fw_tensor_map *map = &step->kernel.maps.items[i];
        status = fw_cuda_encode_map(map, addresses[map->buffer], host->sizes, &packed->maps[i]);
    }
    return status;
}

const fw_launch *fw_pack_launch(const fw_kernel *kernel, int64_t place, fw_packed *packed) {
    const fw_launch *launch = fw_launch_at(kernel, place);
    packed->launch = place;
    packed->splits = launch->splits;
    return launch;
}

static fw_status run_kernel(const fw_plan *plan, const fw_plan_step *step, fw_host *host) {
    const fw_kernel *kernel = &step->kernel;
    void *addresses[FW_MAX_ARGUMENTS];
    if (!fw_find_buffers(plan, host, &step->buffers, addresses))
        return fw_host_failed();
    fw_packed packed;
    fw_status status = fw_pack(plan, step, host, addresses, &packed);
    if (host->before_launch)
        host->before_launch(host, kernel->name);
    const int64_t count = fw_launch_count(kernel, host->sizes);
    for (int64_t place = 0; place < count && status == FW_OK; place++) {
        const fw_launch *launch = fw_pack_launch(kernel, place, &packed);
        status = plan->context
                     ? fw_cuda_launch(launch, host->sizes, host->stream, FW_PARAMETERS(&packed))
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
        blocks += fw_draw_blocks(&plan->draws.items[step->draws.items[i]], host->sizes);
    }
    fw_stream first;
    if (!host->reserve(host, blocks, plan->context && fw_cuda_is_capturing(host->stream), &first))
        return fw_host_failed();
    for (int i = 0; i < step->draws.count; i++) {
        fw_stream *stream = &host->streams[step->draws.items[i]];
        *stream = (fw_stream){first.key, first.counter + stream->counter, first.jump};
    }
    return FW_OK;
}

fw_status fw_run_step(const fw_plan *plan, const fw_plan_step *step, fw_host *host) {
    if (step->kind == FW_STEP_SEED)
        return run_seed(plan, step, host);
    if (fw_is_hosted(step))
        return host->run_external(host, step) ? FW_OK : fw_host_failed();
    if (fw_has_primitive(host->primitives, step))
        return run_primitive(plan, step, host);
    if (step->kind == FW_STEP_EXTERNAL)
        return (fw_convolves(step) ? run_convolution : run_gemm)(plan, step, host);
    return step->kernel.launches.count ? run_kernel(plan, step, host) : FW_OK;
}

void fw_release_expired(const fw_plan_step *step, fw_host *host) {
    for (int i = 0; i < step->expired.count; i++)
        host->release(host, step->expired.items[i]);
}

fw_status fw_plan_execute(const fw_plan *plan, fw_host *host) {
    bool entered = false;
    fw_status status = plan->context ? fw_cuda_enter(plan->context, &entered) : FW_OK;
    for (int i = 0; i < plan->steps.count && status == FW_OK; i++) {
        status = fw_run_step(plan, &plan->steps.items[i], host);
        fw_release_expired(&plan->steps.items[i], host);
    }
    if (entered)
        fw_cuda_leave();
    return status;
}
