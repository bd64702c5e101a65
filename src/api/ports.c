/* A model's inputs and outputs: their shapes at given sizes, and the sizes that shapes give. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "api/model.h"

size_t fw_model_input_count(const fw_model *model) {
    return (size_t)model->saved.input_count;
}

size_t fw_model_output_count(const fw_model *model) {
    return (size_t)(model->saved.ports.count - model->saved.input_count);
}

void fw_model_batches(const fw_model *model, int64_t *lowest, int64_t *highest) {
    *lowest = model->is_batched ? model->saved.batches.low : 1;
    *highest = model->is_batched ? model->saved.batches.high : 1;
}

fw_shape_text fw_print_shape(const int64_t *shape, int rank) {
    fw_shape_text made = {"("};
    int length = 1;
    for (int axis = 0; shape && axis < rank && axis < FW_MAX_RANK; axis++)
        length += snprintf(made.text + length, sizeof made.text - (size_t)length, "%s%" PRId64,
                           axis ? ", " : "", shape[axis]);
    (void)snprintf(made.text + length, sizeof made.text - (size_t)length, rank == 1 ? ",)" : ")");
    return made;
}

fw_sizes fw_exported_sizes(const fw_model *model, int64_t batch) {
    const fw_saved *saved = &model->saved;
    fw_sizes sizes = fw_batch_alone(model->is_batched ? batch : saved->batches.low);
    for (int i = 0; i < saved->named_sizes.count; i++)
        sizes.of[i + 1] = saved->named_sizes.items[i].exported;
    return sizes;
}

bool fw_learn_sizes(fw_learnt *learnt, const fw_shape *declared, const int64_t *shape, int rank) {
    bool fits = rank == declared->rank && (shape || !rank);
    for (int axis = 0; fits && axis < rank; axis++) {
        const fw_size extent = declared->extents[axis];
        if (extent.varying <= 0 || shape[axis] < 0) {
            fits = shape[axis] == extent.fixed;
            continue;
        }
        const int number = __builtin_ctz(fw_symbols_in(extent));
        const int64_t rest = fw_min(shape[axis], INT64_MAX / 2) - extent.fixed;
        if (!(learnt->known >> number & 1))
            learnt->sizes.of[number] = rest / extent.varying;
        learnt->known |= 1U << number;
        fits = rest % extent.varying == 0 && rest / extent.varying == learnt->sizes.of[number];
    }
    return fits;
}

static fw_status describe(const fw_model *model, size_t number, const fw_choice *choice,
                          fw_port *port) {
    const fw_saved_port *own = &model->saved.ports.items[number];
    const fw_shape *shape = &choice->variant->shapes[number];
    const fw_dtype_info *dtype = &fw_dtypes[own->dtype];
    *port = (fw_port){.name = own->name,
                      .dtype = own->dtype,
                      .tensor = {.device_type = model->device.type,
                                 .device_id = model->device.id,
                                 .rank = (int32_t)shape->rank,
                                 .dtype_code = (uint8_t)dtype->dlpack_code,
                                 .dtype_bits = (uint8_t)(8 * dtype->bytes),
                                 .dtype_lanes = 1,
                                 .shape = port->shape}};
    const fw_ranges point = {choice->symbols, choice->symbols};
    int64_t elements = 1;
    for (int axis = 0; axis < shape->rank; axis++) {
        const bool is_huge = fw_size_magnitude(shape->extents[axis], &point) > FW_MAX_ELEMENTS;
        port->shape[axis] = is_huge ? -1 : fw_size_at(shape->extents[axis], choice->symbols);
        if (port->shape[axis] < 0 ||
            __builtin_mul_overflow(elements, port->shape[axis], &elements) ||
            elements > FW_MAX_ELEMENTS)
            return fw_fail(FW_INVALID, "%s would pass the limit of 2^48 elements", own->name);
    }
    port->bytes = (size_t)elements * (size_t)dtype->bytes;
    return FW_OK;
}

fw_status fw_model_port(const fw_model *model, size_t number, int64_t batch, fw_port *port) {
    const fw_saved *saved = &model->saved;
    if (number >= (size_t)saved->ports.count)
        return fw_fail(FW_INVALID, "there is no port %zu, only %d", number, saved->ports.count);
    fw_choice choice;
    const fw_status status = fw_choose_variant(saved, fw_exported_sizes(model, batch), &choice);
    return status == FW_OK ? describe(model, number, &choice, port) : status;
}

fw_status fw_model_reshape(fw_model *model, fw_port *ports, size_t port_count,
                           size_t *workspace_bytes) {
    const fw_saved *saved = &model->saved;
    *workspace_bytes = 0;
    if (port_count != (size_t)saved->ports.count)
        return fw_fail(FW_INVALID, "the model has %d ports, not %zu", saved->ports.count,
                       port_count);
    fw_learnt learnt = {fw_exported_sizes(model, saved->batches.low), 0};
    for (int i = 0; i < saved->input_count; i++) {
        const fw_saved_port *own = &saved->ports.items[i];
        if (!fw_learn_sizes(&learnt, &own->shape, ports[i].shape, (int)own->shape.rank))
            return fw_fail(FW_INVALID,
                           "%s has shape %s, which changes a fixed extent, or differs from another "
                           "axis of the same size",
                           own->name, fw_print_shape(ports[i].shape, (int)own->shape.rank).text);
    }
    fw_choice choice;
    fw_status status = fw_choose_variant(saved, learnt.sizes, &choice);
    for (size_t i = 0; i < port_count && status == FW_OK; i++)
        status = describe(model, i, &choice, &ports[i]);
    return status == FW_OK ? fw_prepare_choice(model, &choice, workspace_bytes) : status;
}
