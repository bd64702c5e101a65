#include "lower/layout.h"

void fw_coordinates(fw_indexes *indexes, const fw_shape *shape, int flat, int *coordinates) {
    fw_size strides[FW_MAX_RANK];
    fw_shape_strides(shape, strides);
    for (int axis = 0; axis < shape->rank; axis++)
        coordinates[axis] = fw_index_digit(indexes, flat, strides[axis], shape->extents[axis]);
}

/* Drops axes of length 1 and joins those that are adjacent in memory. */
static fw_shape collapse(const fw_node *view, fw_size strides[FW_MAX_RANK]) {
    fw_shape shape = {0};
    for (int axis = 0; axis < view->shape.rank; axis++) {
        fw_size extent = view->shape.extents[axis], stride = view->attributes.strides[axis];
        if (fw_size_is(extent, 1))
            continue;
        int64_t last = shape.rank - 1;
        if (last >= 0 && fw_size_equal(strides[last], fw_size_multiply(stride, extent))) {
            shape.extents[last] = fw_size_multiply(shape.extents[last], extent);
            strides[last] = stride;
        } else {
            strides[shape.rank] = stride;
            shape.extents[shape.rank++] = extent;
        }
    }
    return shape;
}

int fw_view_index(fw_indexes *indexes, const fw_node *view, int flat) {
    fw_size strides[FW_MAX_RANK];
    fw_shape shape = collapse(view, strides);
    int coordinates[FW_MAX_RANK] = {flat};
    if (shape.rank > 1)
        fw_coordinates(indexes, &shape, flat, coordinates);
    int index = fw_index_constant(indexes, view->attributes.offset);
    for (int axis = 0; axis < shape.rank; axis++)
        index = fw_index_add(indexes, index, coordinates[axis], strides[axis]);
    return index;
}

int fw_index_under_views(fw_indexes *indexes, const fw_graph *graph, int node, int flat) {
    for (const fw_node *view = fw_node_at(graph, node); view->op == FW_VIEW;
         view = fw_node_at(graph, view->operands[0]))
        flat = fw_view_index(indexes, view, flat);
    return flat;
}

/* The kept or the reduced axes of a reduction's operand, as a view of it. */
static fw_node axes_view(const fw_graph *graph, const fw_node *reduction, bool reduced) {
    const fw_shape *whole = &fw_node_at(graph, reduction->operands[0])->shape;
    fw_size strides[FW_MAX_RANK];
    fw_shape_strides(whole, strides);
    fw_node view = {.op = FW_VIEW};
    for (int axis = 0; axis < whole->rank; axis++)
        if ((reduction->attributes.axes >> axis & 1) == reduced) {
            view.attributes.strides[view.shape.rank] = strides[axis];
            view.shape.extents[view.shape.rank++] = whole->extents[axis];
        }
    return view;
}

int fw_first_reduced_index(fw_indexes *indexes, const fw_graph *graph, const fw_node *reduction,
                           int flat) {
    fw_node kept = axes_view(graph, reduction, false);
    return fw_view_index(indexes, &kept, flat);
}

int fw_reduced_index(fw_indexes *indexes, const fw_graph *graph, const fw_node *reduction,
                     int flat) {
    fw_node reduced = axes_view(graph, reduction, true);
    int row_part = fw_first_reduced_index(indexes, graph, reduction, flat);
    int column_part = fw_view_index(indexes, &reduced, fw_index_variable(indexes, FW_COLUMN));
    return fw_index_add(indexes, row_part, column_part, fw_fixed(1));
}

fw_insertion fw_find_in_piece(fw_indexes *indexes, const fw_graph *graph, const fw_node *insert,
                              int flat) {
    const fw_shape *piece = &fw_node_at(graph, insert->operands[1])->shape;
    int coordinates[FW_MAX_RANK] = {0};
    fw_size strides[FW_MAX_RANK];
    fw_coordinates(indexes, &insert->shape, flat, coordinates);
    fw_shape_strides(piece, strides);
    for (int axis = 0; axis < piece->rank; axis++) {
        int start = fw_index_constant(indexes, insert->attributes.starts[axis]);
        coordinates[axis] = fw_index_add(indexes, coordinates[axis], start, fw_fixed(-1));
        if (fw_index_outside(indexes, coordinates[axis], piece->extents[axis]))
            return (fw_insertion){.misses = true};
    }
    fw_insertion found = {.index = fw_index_constant(indexes, fw_fixed(0))};
    for (int axis = 0; axis < piece->rank; axis++) {
        fw_size extent = piece->extents[axis];
        if (!fw_index_within(indexes, coordinates[axis], extent)) {
            found.doubts[found.doubt_count].coordinate = coordinates[axis];
            found.doubts[found.doubt_count++].extent = extent;
        }
        int guarded = fw_index_guard(indexes, coordinates[axis], extent);
        found.index = fw_index_add(indexes, found.index, guarded, strides[axis]);
    }
    return found;
}

bool fw_suits_tma(fw_size elements, fw_dtype dtype, const fw_ranges *ranges) {
    fw_size vectors;
    return fw_size_divide(elements, fw_fixed(FW_VECTOR_BYTES / fw_dtypes[dtype].bytes), &vectors) &&
           fw_is_at_most(fw_fixed(0), elements, ranges) &&
           fw_size_magnitude(elements, ranges) < INT64_C(1) << 36;
}

static bool covers_operand(const fw_graph *graph, const fw_node *node) {
    return node->op == FW_VIEW && fw_size_is(node->attributes.offset, 0) &&
           fw_size_equal(fw_shape_elements(&node->shape),
                         fw_node_elements(graph, node->operands[0]));
}

int fw_joined_axis(const fw_graph *graph, const fw_node *insert) {
    const fw_shape *piece = &fw_node_at(graph, insert->operands[1])->shape;
    int found = -1, count = 0;
    for (int axis = 0; axis < piece->rank; axis++)
        if (!fw_size_equal(piece->extents[axis], insert->shape.extents[axis])) {
            found = axis;
            count++;
        }
    return count == 1 ? found : -1;
}

bool fw_broadcasts(const fw_node *node) {
    for (int axis = 0; node->op == FW_VIEW && axis < node->shape.rank; axis++)
        if (fw_size_is(node->attributes.strides[axis], 0) &&
            !fw_size_is(node->shape.extents[axis], 1))
            return true;
    return false;
}

bool fw_is_reshape(const fw_graph *graph, const fw_node *node) {
    if (!covers_operand(graph, node))
        return false;
    fw_size strides[FW_MAX_RANK];
    fw_shape shape = collapse(node, strides);
    return shape.rank == 0 || (shape.rank == 1 && fw_size_is(strides[0], 1));
}

bool fw_invert_view(const fw_graph *graph, const fw_node *node, fw_node *inverse) {
    if (!covers_operand(graph, node))
        return false;
    fw_size strides[FW_MAX_RANK], own_strides[FW_MAX_RANK], next = fw_fixed(1);
    fw_shape shape = collapse(node, strides);
    fw_shape_strides(&shape, own_strides);
    *inverse = (fw_node){.op = FW_VIEW, .shape.rank = shape.rank};
    for (int64_t position = shape.rank - 1; position >= 0; position--) {
        int axis = 0;
        while (axis < shape.rank && !fw_size_equal(strides[axis], next))
            axis++;
        if (axis == shape.rank)
            return false;
        inverse->shape.extents[position] = shape.extents[axis];
        inverse->attributes.strides[position] = own_strides[axis];
        next = fw_size_multiply(next, shape.extents[axis]);
    }
    return true;
}

bool fw_reduce_alike(const fw_graph *graph, const fw_node *a, const fw_node *b) {
    if (!fw_size_equal(fw_shape_elements(&a->shape), fw_shape_elements(&b->shape)))
        return false;
    fw_node view_a = axes_view(graph, a, true), view_b = axes_view(graph, b, true);
    fw_size strides_a[FW_MAX_RANK] = {{0}}, strides_b[FW_MAX_RANK] = {{0}};
    fw_shape shape_a = collapse(&view_a, strides_a), shape_b = collapse(&view_b, strides_b);
    bool alike = fw_shape_equal(&shape_a, &shape_b);
    for (int axis = 0; alike && axis < shape_a.rank; axis++)
        alike = fw_size_equal(strides_a[axis], strides_b[axis]);
    return alike;
}

int fw_under_reshapes(const fw_graph *graph, int node) {
    while (fw_is_reshape(graph, fw_node_at(graph, node)))
        node = fw_node_at(graph, node)->operands[0];
    return node;
}

int fw_under_widenings(const fw_graph *graph, int node) {
    node = fw_under_reshapes(graph, node);
    while (fw_widens(graph, fw_node_at(graph, node)))
        node = fw_under_reshapes(graph, fw_node_at(graph, node)->operands[0]);
    return node;
}
