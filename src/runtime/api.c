/* The functions of fusewright.h that check what a C program hands in. */
#include <stdlib.h>
#include <unistd.h>

#include "base/integer.h"
#include "runtime/plan.h"

typedef struct parsing {
    fw_arena *arena;
    const char *text;
    size_t length;
    fw_graph *graph;
} parsing;

static void parse(void *state) {
    parsing *in = state;
    in->graph = fw_graph_read(in->arena, in->text, in->length);
}

static void destroy_arena(fw_arena *arena) {
    fw_arena_clear(arena);
    free(arena);
}

fw_status fw_graph_parse(const char *text, size_t length, fw_graph **graph) {
    *graph = NULL;
    parsing in = {calloc(1, sizeof(fw_arena)), text, length, NULL};
    if (!in.arena)
        return fw_fail(FW_OUT_OF_MEMORY, "out of memory");
    fw_status status = fw_try(parse, &in);
    if (status != FW_OK)
        destroy_arena(in.arena);
    *graph = in.graph;
    return status;
}

void fw_graph_destroy(fw_graph *graph) {
    if (graph)
        destroy_arena(graph->arena);
}

fw_status fw_plan_compile(const fw_graph *graph, int device_type, int device_id, int64_t batch,
                          fw_plan **plan) {
    *plan = NULL;
    for (int i = 0; i < graph->nodes.count; i++)
        if (fw_ops[fw_node_at(graph, i)->op].class == FW_CLASS_HOST)
            return fw_fail(FW_INVALID, "node %%%d (%s) needs the Python host", i,
                           fw_ops[fw_node_at(graph, i)->op].name);
    return fw_plan_create(
        graph, &(fw_plan_options){.device_type = device_type, .device = device_id, .batch = batch},
        plan);
}

size_t fw_plan_workspace_size(const fw_plan *plan, int64_t batch) {
    batch = fw_clamp(batch, plan->batches.low, plan->batches.high);
    return (size_t)fw_size_at(plan->memory.workspace_bytes, batch);
}

typedef struct tensor_host {
    fw_host host;
    const fw_tensor *tensors; /* numbered as the plan's buffers: inputs, then outputs */
} tensor_host;

static bool tensor_address(fw_host *host, int buffer, void **data) {
    const fw_tensor *tensor = &((tensor_host *)host)->tensors[buffer];
    *data = (char *)tensor->data + tensor->byte_offset;
    return true;
}

static const char *complaint_about(const fw_plan *plan, const fw_buffer *buffer,
                                   const fw_tensor *tensor, int64_t batch) {
    const fw_dtype_info *dtype = &fw_dtypes[buffer->dtype];
    if (tensor->dtype_code != dtype->dlpack_code || tensor->dtype_bits != 8 * dtype->bytes ||
        tensor->dtype_lanes != 1)
        return "has the wrong dtype";
    bool on_gpu = plan->context && !buffer->bytes_by_value;
    if (tensor->device_type != (on_gpu ? FW_DEVICE_CUDA : FW_DEVICE_CPU) ||
        (on_gpu && tensor->device_id != plan->device))
        return "is on the wrong device";
    int64_t elements = 1;
    bool row_major = true;
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        row_major &=
            !tensor->strides || tensor->shape[axis] == 1 || tensor->strides[axis] == elements;
        if (__builtin_mul_overflow(elements, tensor->shape[axis], &elements))
            return "is too large";
    }
    if (elements != fw_size_at(buffer->elements, batch))
        return "has the wrong number of elements";
    if (elements && !row_major)
        return "is not row-major";
    if (elements && (!tensor->data || ((uintptr_t)tensor->data + tensor->byte_offset) %
                                          (uintptr_t)buffer->alignment))
        return "is null or misaligned";
    return NULL;
}

static int usable_cores(void) {
    static _Atomic int cores;
    if (!cores)
        cores = (int)fw_max(sysconf(_SC_NPROCESSORS_ONLN), 1);
    return cores;
}

fw_status fw_plan_run(const fw_plan *plan, int64_t batch, const fw_tensor *tensors,
                      size_t tensor_count, void *workspace, void *stream) {
    if (plan->batches.high == FW_MAX_ELEMENTS && plan->batches.low == 1)
        batch = 1;
    if (!fw_plan_serves(plan, batch))
        return fw_fail(FW_INVALID, "the plan does not serve batch size %lld: compile one for it",
                       (long long)batch);
    int expected = plan->input_count + plan->outputs.count;
    if (tensor_count != (size_t)expected)
        return fw_fail(FW_INVALID, "the plan takes %d tensors, not %zu", expected, tensor_count);
    for (int i = 0; i < expected; i++) {
        const char *complaint =
            complaint_about(plan, &plan->memory.buffers.items[i], &tensors[i], batch);
        if (complaint)
            return fw_fail(FW_INVALID, "tensor %d %s", i, complaint);
    }
    if (fw_plan_workspace_size(plan, batch) &&
        (!workspace || (uintptr_t)workspace % FW_VECTOR_BYTES))
        return fw_fail(FW_INVALID, "the workspace is null or misaligned");
    tensor_host host = {{.address = tensor_address,
                         .batch = batch,
                         .workspace = workspace,
                         .stream = stream,
                         .threads = usable_cores()},
                        tensors};
    return fw_plan_execute(plan, &host.host);
}
