#include "lower/group.h"

#include <string.h>

#include "lower/layout.h"

const fw_ordered *fw_find_ordered(const fw_ordered_list *list, int node) {
    for (int i = 0; i < list->count; i++)
        if (list->items[i].node == node)
            return &list->items[i];
    return NULL;
}

bool fw_operands_equal(const fw_operand *a, const fw_operand *b) {
    bool same = a->node == b->node && fw_size_equal(a->offset, b->offset) &&
                fw_shape_equal(&a->shape, &b->shape);
    for (int axis = 0; axis < a->shape.rank; axis++)
        same &= fw_size_equal(a->strides[axis], b->strides[axis]);
    return same;
}

fw_operand fw_dense_operand(const fw_graph *graph, int number) {
    fw_operand operand = {.node = number, .shape = fw_node_at(graph, number)->shape};
    fw_shape_strides(&operand.shape, operand.strides);
    return operand;
}

fw_operand fw_viewed_operand(const fw_graph *graph, int number) {
    const fw_node *node = fw_node_at(graph, number);
    if (node->op != FW_VIEW)
        return fw_dense_operand(graph, number);
    fw_operand operand = {
        .node = node->operands[0], .offset = node->attributes.offset, .shape = node->shape};
    memcpy(operand.strides, node->attributes.strides, sizeof operand.strides);
    return operand;
}

fw_operand fw_kernel_operand(const fw_graph *graph, int number) {
    const fw_operand operand = fw_viewed_operand(graph, number);
    for (int axis = 1; axis < operand.shape.rank; axis++)
        if (operand.strides[axis].varying)
            return fw_dense_operand(graph, number);
    return operand;
}

static fw_level level_of_matmul(const fw_node *matmul) {
    const fw_size *extents = matmul->shape.extents;
    return (fw_level){.samples = fw_size_multiply(extents[0], extents[1]),
                      .channels = fw_if_fixed(extents[2]),
                      .extents = {1, 1, 1}};
}

static fw_level level_of_convolution(const fw_node *node, const fw_node *input) {
    fw_level level = {.samples = node->shape.extents[0], .channels = node->shape.extents[1].fixed};
    for (int axis = 0; axis < FW_SPACE; axis++) {
        int64_t own = axis + node->shape.rank - FW_SPACE;
        level.extents[axis] = own < 2 ? 1 : node->shape.extents[own].fixed;
        level.windows[axis] = own < 2 ? FW_STILL_WINDOW : node->attributes.windows[own];
        if (own >= 2 && (node->shape.extents[own].varying || input->shape.extents[own].varying))
            level.channels = 0;
    }
    return level;
}

fw_group fw_start_group(fw_arena *arena, const fw_graph *graph, int product) {
    const fw_node *node = fw_node_at(graph, product);
    fw_group group = {
        .anchor = product, .level_count = 1, .levels = FW_NEW(arena, fw_level, FW_MAX_LEVELS)};
    for (int i = 0; i < node->operand_count; i++)
        FW_PUSH(arena, group.operands,
                fw_kernel_operand(graph, fw_under_patches(graph, node->operands[i])));
    fw_level *first = group.levels;
    *first = node->op == FW_MATMUL
                 ? level_of_matmul(node)
                 : level_of_convolution(node, fw_node_at(graph, node->operands[0]));
    const fw_order order = first->channels == 1    ? FW_POSITIONS_ONLY
                           : node->op == FW_MATMUL ? FW_CHANNELS_LAST
                                                   : FW_CHANNELS_FIRST;
    FW_PUSH(arena, first->nodes, ((fw_ordered){product, order}));
    return group;
}

fw_indexes fw_level_indexes(fw_arena *arena, const fw_level *level, fw_ranges ranges) {
    return (fw_indexes){.arena = arena,
                        .ranges = ranges,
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
    if (order == FW_SHUFFLED)
        return fw_view_index(indexes, level->unshuffle,
                             fw_level_index(indexes, level, FW_CHANNELS_LAST));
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
