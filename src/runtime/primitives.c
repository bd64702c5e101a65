#include "runtime/primitives.h"

#include <stdatomic.h>

bool fw_has_primitive(const fw_primitives *primitives, const fw_plan_step *step) {
    if (!primitives || step->callee != FW_LIBRARY)
        return false;
    const fw_gemm_call *call = &step->library->gemm;
    return fw_convolves(step) ||
           (primitives->constants[step->buffers.items[1]] && !call->right.offset.varying &&
            call->k.fixed <= FW_LONGEST_PRODUCT_RUN && fw_has_dense_runs(call));
}

/* Weights of one group have no axis for that. */
static void add_groups(fw_onednn_array *weights, int64_t count, int64_t stride) {
    if (count == 1)
        return;
    for (int64_t axis = weights->rank++; axis > 0; axis--) {
        weights->extents[axis] = weights->extents[axis - 1];
        weights->strides[axis] = weights->strides[axis - 1];
    }
    weights->extents[0] = count;
    weights->strides[0] = stride;
}

/* As a convolution of one tap, whose positions are the rows. */
static void pose_product(const fw_gemm_call *call, fw_sizes sizes, fw_onednn_problem *problem) {
    const int64_t m = fw_size_at(call->m, sizes), k = call->k.fixed, n = call->n.fixed;
    const int64_t runs = call->count.fixed, pitch = call->right.pitch.fixed;
    const bool is_turned = call->right.is_transposed;
    problem->input = (fw_onednn_array){3, {1, runs * k, m}, {m * runs * k, 1, runs * k}};
    problem->result = (fw_onednn_array){3, {1, runs * n, m}, {m * runs * n, 1, runs * n}};
    problem->weights =
        (fw_onednn_array){3, {n, k, 1}, {is_turned ? pitch : 1, is_turned ? 1 : pitch, 1}};
    add_groups(&problem->weights, runs, call->right.stride.fixed);
    problem->strides[0] = 1;
}

static fw_onednn_array channels_last(const fw_shape *shape, int64_t runs, fw_sizes sizes) {
    fw_onednn_array array = {.rank = shape->rank};
    for (int axis = 0; axis < shape->rank; axis++)
        array.extents[axis] = fw_size_at(shape->extents[axis], sizes);
    int64_t stride = array.extents[1] *= runs;
    array.strides[1] = 1;
    for (int64_t axis = shape->rank - 1; axis > 1; stride *= array.extents[axis--])
        array.strides[axis] = stride;
    array.strides[0] = stride;
    return array;
}

/* Its axes are any groups, a group's outputs and inputs, and space. */
static fw_onednn_array weights_of(const fw_library_call *call, fw_sizes sizes) {
    const fw_operand *given = &call->operands[1];
    const bool is_transposed = call->product.attributes.transposed;
    fw_onednn_array array = {.rank = given->shape.rank};
    for (int axis = 0; axis < given->shape.rank; axis++) {
        const int place = is_transposed && axis < 2 ? !axis : axis;
        array.extents[place] = fw_size_at(given->shape.extents[axis], sizes);
        array.strides[place] = fw_size_at(given->strides[axis], sizes);
    }
    const int64_t groups = fw_max(call->product.attributes.groups, call->runs);
    const int divided = is_transposed || call->runs > 1;
    array.extents[divided] /= groups;
    add_groups(&array, groups, array.extents[divided] * array.strides[divided]);
    return array;
}

static void pose_convolution(const fw_library_call *call, fw_sizes sizes,
                             fw_onednn_problem *problem) {
    problem->input = channels_last(&call->operands[0].shape, 1, sizes);
    problem->result = channels_last(&call->product.shape, call->runs, sizes);
    problem->weights = weights_of(call, sizes);
    problem->is_transposed = call->product.attributes.transposed;
    for (int axis = 2; axis < problem->input.rank; axis++) {
        const fw_window window = call->product.attributes.windows[axis];
        const int64_t reach =
            (problem->input.extents[axis] - 1) * window.stride + fw_window_span(window);
        problem->strides[axis - 2] = window.stride;
        problem->gaps[axis - 2] = window.dilation - 1;
        problem->before[axis - 2] = window.padding;
        problem->after[axis - 2] = problem->is_transposed
                                       ? reach - window.padding - problem->result.extents[axis]
                                       : window.padding;
    }
}

static const void *moved(const void *buffer, fw_size offset, fw_sizes sizes) {
    return buffer ? (const float *)buffer + fw_size_at(offset, sizes) : NULL;
}

fw_status fw_use_primitive(const fw_primitives *primitives, const fw_plan *plan,
                           const fw_plan_step *step, fw_sizes sizes, void *const *buffers) {
    const fw_library_call *call = step->library;
    fw_onednn_problem problem = {0};
    if (fw_convolves(step))
        pose_convolution(call, sizes, &problem);
    else
        pose_product(&call->gemm, sizes, &problem);
    const fw_size start = fw_convolves(step) ? fw_fixed(0) : call->gemm.left.offset;
    const fw_size offset = fw_convolves(step) ? call->operands[1].offset : call->gemm.right.offset;
    const void *constant = offset.varying ? NULL : primitives->constants[step->buffers.items[1]];

    _Atomic(fw_primitive *) *place = &primitives->of_steps[step - plan->steps.items];
    fw_primitive *primitive = atomic_exchange(place, NULL);
    fw_status status = FW_OK;
    if (!primitive || !fw_primitive_solves(primitive, &problem)) {
        fw_primitive_destroy(primitive);
        status = fw_primitive_create(&problem, moved(constant, offset, sizes), primitives->packed,
                                     &primitive);
    }
    if (status == FW_OK && buffers)
        status = fw_primitive_run(primitive, moved(buffers[0], start, sizes),
                                  moved(buffers[1], offset, sizes), buffers[2]);
    fw_primitive_destroy(atomic_exchange(place, primitive));
    return status;
}

void fw_destroy_primitives(const fw_primitives *primitives, const fw_plan *plan) {
    for (int i = 0; primitives && i < plan->steps.count; i++)
        fw_primitive_destroy(primitives->of_steps[i]);
}
