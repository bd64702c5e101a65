#include "passes/cell_slices.h"

#include "lower/layout.h"

fw_slice fw_slice_of(const fw_slicer *in, int node, fw_size offset, fw_size pitch) {
    return (fw_slice){node, offset, .pitch = fw_size_is(in->samples, 1) ? fw_fixed(0) : pitch};
}

bool fw_slice_equal(fw_slice a, fw_slice b) {
    return a.node == b.node && fw_size_equal(a.offset, b.offset) &&
           fw_size_equal(a.pitch, b.pitch) && a.is_broadcast == b.is_broadcast;
}

int64_t fw_columns_round(const fw_slicer *in, fw_slice at, int64_t width) {
    const fw_shape *shape = &fw_node_at(in->graph, at.node)->shape;
    const fw_size columns = shape->rank ? shape->extents[shape->rank - 1] : fw_fixed(0);
    const bool has_rows =
        fw_size_equal(fw_shape_elements(shape), fw_size_multiply(in->samples, columns)) &&
        fw_slice_equal(at, fw_slice_of(in, at.node, fw_fixed(at.offset.fixed), columns));
    return has_rows && at.offset.fixed + width <= fw_if_fixed(columns) ? columns.fixed : 0;
}

bool fw_is_whole_node(const fw_slicer *in, fw_slice at, int64_t width) {
    return fw_slice_equal(at, fw_slice_of(in, at.node, fw_fixed(0), fw_fixed(width))) &&
           fw_size_equal(fw_node_elements(in->graph, at.node),
                         fw_size_multiply(in->samples, fw_fixed(width)));
}

/* The view's first column, if its samples lie along one of its first `axes`; or else `at`. */
static fw_slice first_column(const fw_slicer *in, fw_slice at, const fw_node *view, int axes) {
    fw_size pitch = fw_fixed(0);
    int row_axes = 0;
    for (int axis = 0; axis < axes; axis++)
        if (!fw_size_is(view->shape.extents[axis], 1)) {
            pitch = view->attributes.strides[axis];
            row_axes++;
        }
    return row_axes > 1 ? at : fw_slice_of(in, view->operands[0], view->attributes.offset, pitch);
}

static fw_slice under_view(const fw_slicer *in, fw_slice at, const fw_node *view) {
    const int last = (int)view->shape.rank - 1;
    fw_slice under = first_column(in, at, view, last);
    under.offset = fw_size_add(under.offset, at.offset);
    return under.node != at.node && fw_size_is(view->attributes.strides[last], 1) ? under : at;
}

static fw_slice under_insert(const fw_slicer *in, fw_slice at, int64_t width,
                             const fw_node *insert) {
    const int64_t last = insert->shape.rank - 1, first = at.offset.fixed;
    const fw_size start = insert->attributes.starts[last];
    const fw_size length = fw_node_at(in->graph, insert->operands[1])->shape.extents[last];
    if (start.varying || length.varying)
        return at;
    if (first + width <= start.fixed || first >= start.fixed + length.fixed)
        return fw_slice_of(in, insert->operands[0], at.offset, at.pitch);
    const fw_slice piece =
        fw_slice_of(in, insert->operands[1], fw_fixed(first - start.fixed), length);
    return first >= start.fixed && fw_columns_round(in, piece, width) ? piece : at;
}

fw_slice fw_resolve_slice(const fw_slicer *in, fw_slice at, int64_t width) {
    for (fw_slice next = at;; at = next) {
        const fw_node *node = fw_node_at(in->graph, at.node);
        if (fw_is_reshape(in->graph, node))
            next.node = node->operands[0];
        else if (node->op == FW_VIEW && fw_columns_round(in, at, width))
            next = under_view(in, at, node);
        else if (node->op == FW_INSERT && fw_columns_round(in, at, width))
            next = under_insert(in, at, width, node);
        if (next.node == at.node)
            return at;
    }
}

fw_slice fw_under_broadcast(const fw_slicer *in, fw_slice at, int64_t width) {
    const fw_node *view = fw_node_at(in->graph, at.node);
    const int rank = (int)view->shape.rank;
    const bool repeats = at.is_broadcast ? fw_is_whole_node(in, fw_one_column(at), 1)
                                         : fw_columns_round(in, at, width) &&
                                               fw_size_is(view->attributes.strides[rank - 1], 0);
    fw_slice under = first_column(in, at, view, rank - !at.is_broadcast);
    under.is_broadcast = true;
    return repeats && under.node != at.node ? fw_resolve_slice(in, under, width) : at;
}
