#include "skeletons/gemm/taps.h"

static const fw_attributes *attributes_of(const fw_graph *graph, const fw_group *group) {
    return &fw_patches_of(graph, fw_node_at(graph, group->anchor))->attributes;
}

int64_t fw_band_columns(const fw_graph *graph, const fw_group *group) {
    const fw_attributes *patches = attributes_of(graph, group);
    return patches->groups > 1 ? group->levels->channels / patches->groups * patches->width : 0;
}

bool fw_has_stray_terms(const fw_graph *graph, const fw_group *group) {
    return fw_convolves_by_gemm(graph, group) &&
           (attributes_of(graph, group)->groups > 1 || attributes_of(graph, group)->transposed);
}

/* The taps of a window, and the fewest that any phase has. */
static int64_t count_taps(const fw_graph *graph, const fw_group *group, bool of_a_phase) {
    const fw_attributes *patches = attributes_of(graph, group);
    int64_t taps = 1;
    for (int axis = 1; axis < group->operands.items->shape.rank - 1; axis++)
        taps *= patches->windows[axis].size / (of_a_phase ? patches->strides[axis].fixed : 1);
    return taps;
}

/* A map takes from a window only where the first starts, and how many there are. */
static fw_window window_for_map(const fw_attributes *patches, int axis, int64_t extent) {
    if (patches->axes == FW_POOLED_ROWS)
        return fw_pair_of_windows(patches->windows[axis]);
    const int32_t phases = (int32_t)patches->strides[axis].fixed;
    const int32_t padding = patches->windows[axis].padding / phases;
    const int32_t size = (int32_t)(extent - patches->starts[axis].fixed) + 2 * padding + 1;
    return phases > 1 ? (fw_window){size, 1, padding, 1} : patches->windows[axis];
}

/* A map lists its axes from the innermost on. */
fw_tensor_map fw_map_of_patches(const fw_graph *graph, const fw_group *group) {
    const fw_operand *input = &group->operands.items[fw_has_patches(graph, group, 1)];
    const int rank = (int)input->shape.rank;
    fw_tensor_map map = {.dtype = fw_node_at(graph, input->node)->dtype, input->offset, rank};
    for (int place = 0; place < rank; place++) {
        const int axis = rank - 1 - place;
        map.extents[place] = input->shape.extents[axis];
        if (place && !fw_size_is(map.extents[place], 1))
            map.strides[place - 1] = input->strides[axis];
        if (place && axis)
            map.windows[place - 1] =
                window_for_map(attributes_of(graph, group), axis, map.extents[place].fixed);
    }
    return map;
}

fw_tensor_map fw_map_of_taps(const fw_graph *graph, const fw_group *group) {
    const fw_operand *weights = &group->operands.items[1];
    const int64_t taps = count_taps(graph, group, false);
    const fw_size channels = fw_fixed(weights->shape.extents[1].fixed / taps);
    return (fw_tensor_map){.dtype = fw_node_at(graph, weights->node)->dtype,
                           .offset = weights->offset,
                           .rank = 3,
                           .extents = {channels, weights->shape.extents[2], fw_fixed(taps)},
                           .strides = {weights->strides[2], channels}};
}

int64_t fw_depth_of_taps(const fw_graph *graph, const fw_group *group, bool of_a_phase) {
    const fw_tensor_map weights = fw_map_of_taps(graph, group);
    const int64_t step = fw_box_extent(&weights, 0);
    return count_taps(graph, group, of_a_phase) * fw_ceil_divide(weights.extents[0].fixed, step) *
           step;
}

/* What tma_stray_terms.cuh reads the operands by. */
static void define_terms(fw_text *source, const fw_graph *graph, const fw_group *group,
                         const fw_parameters *parameters) {
    const fw_attributes *patches = attributes_of(graph, group);
    const fw_operand *input = group->operands.items, *weights = input + 1;
    fw_define(source, "IS_TRANSPOSED", patches->transposed);
    fw_define(source, "OUTPUTS", group->levels->channels);
    fw_define(source, "GROUP_OUTPUTS", group->levels->channels / patches->groups);
    fw_define(source, "GROUP_INPUTS",
              input->shape.extents[input->shape.rank - 1].fixed / patches->groups);
    fw_define_pointer(source, "INPUT", parameters, input->node, input->offset);
    fw_define_pointer(source, "WEIGHTS", parameters, weights->node, weights->offset);
    fw_append(source, "#define FW_SAMPLE_STRIDE (%s)\n#define FW_WEIGHT_STRIDE (%s)\n",
              fw_emit_size(source->arena, input->strides[0], "fw_i64"),
              fw_emit_size(source->arena, weights->strides[2], "fw_i64"));
}

void fw_define_taps(fw_text *source, const fw_graph *graph, const fw_group *group,
                    const fw_parameters *parameters) {
    const fw_tensor_map input = fw_map_of_patches(graph, group);
    const fw_attributes *patches = attributes_of(graph, group);
    const bool are_terms = fw_has_patches(graph, group, 1);
    const int64_t channels = (are_terms ? input : fw_map_of_taps(graph, group)).extents[0].fixed;
    fw_define(source, "WINDOWS_ARE_TERMS", are_terms);
    fw_define(source, "TAP_CHANNELS", channels);
    fw_define(source, "TAP_STEPS", fw_ceil_divide(channels, fw_box_extent(&input, 0)));
    fw_define(source, "SPACE", input.rank - 2);
    fw_append(source, "#define FW_WINDOWS(X)");
    for (int axis = 0; axis < input.rank - 2; axis++) {
        const int own = input.rank - 2 - axis;
        const fw_window window = patches->windows[own];
        fw_append(source, " X(%d, %d, %d, %d, %d, %d, %d, %d, %s)", axis,
                  (int)patches->starts[own].fixed, window.size, window.stride, window.padding,
                  window.dilation, (int)patches->strides[own].fixed,
                  (int)input.extents[axis + 1].fixed,
                  fw_emit_size(source->arena, input.strides[axis], "fw_i64"));
    }
    fw_append(source, "\n");
    if (fw_has_stray_terms(graph, group))
        define_terms(source, graph, group, parameters);
}
