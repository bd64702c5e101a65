#include "skeletons/gemm/taps.h"

static const fw_window *windows_of(const fw_graph *graph, const fw_group *group) {
    return fw_patches_of(graph, fw_node_at(graph, group->anchor))->attributes.windows;
}

/* A map lists its axes from the innermost on. */
static fw_tensor_map map_of_input(const fw_graph *graph, const fw_group *group) {
    const fw_operand *input = group->operands.items;
    const int rank = (int)input->shape.rank;
    fw_tensor_map map = {.dtype = fw_node_at(graph, input->node)->dtype, input->offset, rank};
    for (int place = 0; place < rank; place++) {
        const int axis = rank - 1 - place;
        map.extents[place] = input->shape.extents[axis];
        if (place && !fw_size_is(map.extents[place], 1))
            map.strides[place - 1] = input->strides[axis];
        if (place && axis)
            map.windows[place - 1] = windows_of(graph, group)[axis];
    }
    return map;
}

fw_tensor_map fw_map_of_taps(const fw_graph *graph, const fw_group *group, int side) {
    const fw_tensor_map input = map_of_input(graph, group);
    const fw_operand *weights = &group->operands.items[1];
    int64_t taps = 1;
    for (int axis = 0; axis < input.rank - 2; axis++)
        taps *= input.windows[axis].size;
    const fw_size *extents = weights->shape.extents;
    return side ? (fw_tensor_map){.dtype = input.dtype,
                                  .offset = weights->offset,
                                  .rank = 3,
                                  .extents = {input.extents[0], extents[2], fw_fixed(taps)},
                                  .strides = {weights->strides[2],
                                              fw_fixed(extents[1].fixed / taps)}}
                : input;
}

int64_t fw_depth_of_taps(const fw_graph *graph, const fw_group *group) {
    const fw_tensor_map weights = fw_map_of_taps(graph, group, 1);
    const int64_t step = fw_box_extent(&weights, 0);
    return weights.extents[2].fixed * fw_ceil_divide(weights.extents[0].fixed, step) * step;
}

void fw_define_taps(fw_text *source, const fw_graph *graph, const fw_group *group) {
    const fw_tensor_map input = map_of_input(graph, group);
    fw_define(source, "TAP_STEPS",
              fw_ceil_divide(input.extents[0].fixed, fw_box_extent(&input, 0)));
    fw_define(source, "SPACE", input.rank - 2);
    fw_append(source, "#define FW_WINDOWS(X)");
    for (int axis = 0; axis < input.rank - 2; axis++) {
        const fw_window window = input.windows[axis];
        fw_append(source, " X(%d, %d, %d, %d, %d, %d)", axis,
                  (int)fw_count_windows(window, input.extents[axis + 1].fixed), window.size,
                  window.stride, window.padding, window.dilation);
    }
    fw_append(source, "\n");
}
