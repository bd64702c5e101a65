/* Checks what a C program hands in, and runs a model on it. */
#include <stdatomic.h>

#include "api/model.h"
#include "runtime/cuda_graph.h"

typedef struct tensor_host {
    fw_host host;
    fw_model *model;
    const fw_source *sources;
    const fw_tensor *tensors;
    bool is_captured; /* by the caller */
    void *recording;  /* the stream of our own capture */
} tensor_host;

static bool address(fw_host *host, int buffer, void **data) {
    const tensor_host *self = (tensor_host *)host;
    const fw_source source = self->sources[buffer];
    const fw_tensor *tensor = source.port <= FW_WEIGHT ? NULL : &self->tensors[source.port];
    *data = !tensor        ? self->model->weights + source.offset
            : tensor->data ? (char *)tensor->data + tensor->byte_offset
                           : NULL;
    return true;
}

static bool reserve(fw_host *host, uint64_t blocks, bool capturing, fw_stream *stream) {
    tensor_host *self = (tensor_host *)host;
    self->is_captured = capturing;
    *stream = (fw_stream){self->model->seed, atomic_fetch_add(&self->model->drawn, blocks), NULL};
    return !capturing;
}

static bool begin_capture(fw_host *host, void **stream) {
    tensor_host *self = (tensor_host *)host;
    if (fw_cuda_new_stream(&self->recording) != FW_OK)
        return false;
    *stream = self->recording;
    return true;
}

static bool end_capture(fw_host *host) {
    fw_cuda_destroy_stream(((tensor_host *)host)->recording);
    return true;
}

static fw_status check(const fw_model *model, size_t number, const fw_choice *choice,
                       const fw_tensor *tensor) {
    const fw_saved_port *port = &model->saved.ports.items[number];
    const fw_shape *due = &choice->variant->shapes[number];
    const fw_dtype_info *dtype = &fw_dtypes[port->dtype];
    int64_t shape[FW_MAX_RANK], elements = 1;
    bool has_shape = tensor->rank == due->rank && (tensor->shape || !tensor->rank);
    bool is_row_major = true;
    for (int64_t axis = due->rank - 1; axis >= 0; axis--) {
        shape[axis] = fw_size_at(due->extents[axis], choice->symbols);
        has_shape = has_shape && tensor->shape[axis] == shape[axis];
        is_row_major &=
            !has_shape || !tensor->strides || shape[axis] == 1 || tensor->strides[axis] == elements;
        elements *= shape[axis];
    }
    if (!has_shape)
        return fw_fail(FW_INVALID, "%s has shape %s, and should have %s", port->name,
                       fw_print_shape(tensor->shape, tensor->rank).text,
                       fw_print_shape(shape, (int)due->rank).text);
    if (tensor->dtype_code != dtype->dlpack_code || tensor->dtype_bits != 8 * dtype->bytes ||
        tensor->dtype_lanes != 1)
        return fw_fail(FW_INVALID, "%s should have dtype %s", port->name, dtype->name);
    if (tensor->device_type != model->device.type ||
        (model->device.context && tensor->device_id != model->device.id))
        return fw_fail(FW_INVALID, "%s is not on the model's device", port->name);
    if (elements && !is_row_major)
        return fw_fail(FW_INVALID, "%s is not row-major", port->name);
    if (elements &&
        (!tensor->data || ((uintptr_t)tensor->data + tensor->byte_offset) % FW_VECTOR_BYTES))
        return fw_fail(FW_INVALID, "%s is null, or not aligned to 16 bytes", port->name);
    return FW_OK;
}

fw_status fw_model_run(fw_model *model, int64_t batch, const fw_tensor *tensors,
                       size_t tensor_count, void *workspace, void *stream) {
    if (tensor_count != (size_t)model->saved.ports.count)
        return fw_fail(FW_INVALID, "the model takes %d tensors, not %zu", model->saved.ports.count,
                       tensor_count);
    const fw_saved *saved = &model->saved;
    fw_learnt learnt = {fw_exported_sizes(model, batch), 1};
    /* A shape that does not fit is named below. */
    for (int i = 0; saved->named_sizes.count && i < saved->input_count; i++)
        fw_learn_sizes(&learnt, &saved->ports.items[i].shape, tensors[i].shape, tensors[i].rank);
    fw_choice choice;
    fw_prepared *prepared = NULL;
    fw_status status = fw_choose_variant(saved, learnt.sizes, &choice);
    if (status == FW_OK)
        status = fw_prepared_for(model, &choice, &prepared);
    for (size_t i = 0; i < tensor_count && status == FW_OK; i++)
        status = check(model, i, &choice, &tensors[i]);
    if (status != FW_OK)
        return status;
    if (fw_size_at(prepared->plan->memory.workspace_bytes, choice.symbols) &&
        (!workspace || (uintptr_t)workspace % FW_VECTOR_BYTES))
        return fw_fail(FW_INVALID, "the workspace is null, or not aligned to 16 bytes");
    fw_stream streams[FW_MOST_DRAWS];
    tensor_host host = {{.address = address,
                         .reserve = reserve,
                         .begin_capture = begin_capture,
                         .end_capture = end_capture,
                         .sizes = choice.symbols,
                         .workspace = workspace,
                         .stream = stream,
                         .threads = model->threads,
                         .primitives = prepared->primitives,
                         .streams = streams},
                        model,
                        prepared->sources,
                        .tensors = tensors};
    fw_replay *replay = fw_replay_for(model, prepared, &host.host);
    status = replay ? fw_replay_execute(replay, &host.host)
                    : fw_plan_execute(prepared->plan, &host.host);
    return host.is_captured
               ? fw_fail(FW_INVALID, "a model with random draws cannot go in a CUDA graph, whose "
                                     "replays would repeat them")
               : status;
}
