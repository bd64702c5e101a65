#include "lower/chain.h"

const fw_ordered *fw_find_ordered(const fw_ordered_list *list, int node) {
    for (int i = 0; i < list->count; i++)
        if (list->items[i].node == node)
            return &list->items[i];
    return NULL;
}

fw_strided fw_strided_operand(const fw_graph *graph, int number) {
    const fw_node *node = fw_node_at(graph, number);
    bool through = node->op == FW_VIEW;
    for (int axis = 1; axis < node->shape.rank; axis++)
        through = through && !node->attributes.strides[axis].per_batch;
    fw_size dense[FW_MAX_RANK];
    fw_shape_strides(&node->shape, dense);
    const fw_size *strides = through ? node->attributes.strides : dense;
    fw_strided operand = {.node = through ? node->operands[0] : number,
                          .offset = through ? node->attributes.offset : fw_fixed(0),
                          .outer = strides[0],
                          .channel = strides[1].fixed,
                          .extents = {1, 1, 1}};
    for (int64_t axis = 2; axis < node->shape.rank; axis++) {
        operand.strides[axis + FW_SPACE - node->shape.rank] = strides[axis].fixed;
        operand.extents[axis + FW_SPACE - node->shape.rank] = node->shape.extents[axis].fixed;
    }
    return operand;
}

static fw_chain start_at_matmul(fw_arena *arena, const fw_graph *graph, int matmul) {
    const fw_node *node = fw_node_at(graph, matmul);
    const fw_size *extents = node->shape.extents;
    fw_chain chain = {.input = fw_strided_operand(graph, node->operands[0]),
                      .weights = fw_strided_operand(graph, node->operands[1]),
                      .is_matmul = true,
                      .level_count = 1,
                      .levels = {{.samples = fw_size_multiply(extents[0], extents[1]),
                                  .channels = extents[2].fixed,
                                  .extents = {1, 1, 1}}}};
    FW_PUSH(arena, chain.levels[0].nodes,
            ((fw_ordered){matmul, extents[2].fixed > 1 ? FW_CHANNELS_LAST : FW_POSITIONS_ONLY}));
    return chain;
}

fw_chain fw_start_chain(fw_arena *arena, const fw_graph *graph, int convolution) {
    const fw_node *node = fw_node_at(graph, convolution);
    if (node->op == FW_MATMUL)
        return start_at_matmul(arena, graph, convolution);
    int64_t groups = node->attributes.groups, channels = node->shape.extents[1].fixed;
    fw_chain chain = {.input = fw_strided_operand(graph, node->operands[0]),
                      .weights = fw_strided_operand(graph, node->operands[1]),
                      .groups = groups,
                      .group_inputs =
                          fw_node_at(graph, node->operands[0])->shape.extents[1].fixed / groups,
                      .group_outputs = channels / groups,
                      .transposed = node->attributes.transposed,
                      .level_count = 1};
    fw_level *level = &chain.levels[0];
    level->samples = node->shape.extents[0];
    level->channels = channels;
    for (int axis = 0; axis < FW_SPACE; axis++) {
        int64_t own = axis + node->shape.rank - FW_SPACE;
        level->extents[axis] = own < 2 ? 1 : node->shape.extents[own].fixed;
        level->windows[axis] = own < 2 ? FW_STILL_WINDOW : node->attributes.windows[own];
    }
    FW_PUSH(arena, level->nodes,
            ((fw_ordered){convolution, channels > 1 ? FW_CHANNELS_FIRST : FW_POSITIONS_ONLY}));
    return chain;
}

fw_indexes fw_level_indexes(fw_arena *arena, const fw_level *level, fw_batches batches) {
    return (fw_indexes){.arena = arena,
                        .batches = batches,
                        .rows =
                            fw_size_multiply(level->samples, fw_fixed(fw_level_positions(level))),
                        .columns = fw_fixed(level->channels),
                        .interned.arena = arena};
}

int fw_level_index(fw_indexes *indexes, const fw_level *level, fw_order order) {
    int row = fw_index_variable(indexes, FW_ROW), column = fw_index_variable(indexes, FW_COLUMN);
    if (order == FW_POSITIONS_ONLY)
        return row;
    if (order == FW_CHANNELS_LAST)
        return fw_index_add(indexes, column, row, fw_fixed(level->channels));
    fw_size positions = fw_fixed(fw_level_positions(level));
    int position = fw_index_digit(indexes, row, fw_fixed(1), positions);
    int sample = fw_index_digit(indexes, row, positions, level->samples);
    return fw_index_add(indexes, fw_index_add(indexes, position, column, positions), sample,
                        fw_fixed(positions.fixed * level->channels));
}

int fw_level_shape(const fw_level *level, fw_order order, fw_shape *shape) {
    int space = order == FW_CHANNELS_LAST ? 1 : 2;
    *shape = (fw_shape){FW_MAX_WINDOW_RANK, {level->samples}};
    shape->extents[order == FW_CHANNELS_LAST ? FW_MAX_WINDOW_RANK - 1 : 1] =
        fw_fixed(order == FW_POSITIONS_ONLY ? 1 : level->channels);
    for (int axis = 0; axis < FW_SPACE; axis++)
        shape->extents[space + axis] = fw_fixed(level->extents[axis]);
    return space;
}
