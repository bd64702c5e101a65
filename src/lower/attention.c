#include "lower/attention.h"

#include "lower/layout.h"

fw_attention_shape fw_attention_shape_of(const fw_graph *graph, const fw_node *attention) {
    const fw_size *queries = fw_node_at(graph, attention->operands[FW_QUERIES])->shape.extents;
    const fw_size *values = fw_node_at(graph, attention->operands[FW_VALUES])->shape.extents;
    return (fw_attention_shape){
        queries[0],      queries[1], values[1], fw_if_fixed(queries[2]), fw_if_fixed(values[2]),
        attention->dtype};
}

static bool lay_out(const fw_indexes *indexes, const fw_node *node, int flat,
                    fw_laid_matrices *laid) {
    const fw_index *index = fw_index_at(indexes, flat);
    const fw_digit none = {indexes->matrices, fw_fixed(1), fw_fixed(0)};
    *laid = (fw_laid_matrices){0, index->offset, indexes->columns, {none, none}};
    bool fits = index->uses_column && index->uses_row == !fw_size_is(indexes->rows, 1) &&
                (node->op != FW_INPUT || node->attributes.alignment == FW_VECTOR_BYTES) &&
                fw_suits_tma(index->offset, node->dtype, &indexes->ranges);
    int digits = 0;
    for (const fw_term *term = index->terms; fits && term < index->terms + index->term_count;
         term++) {
        const bool is_whole = fw_size_is(term->divisor, 1) && !fw_term_wraps(indexes, term);
        fits =
            term->kind == FW_DIGIT &&
            (term->source == FW_COLUMN ? is_whole && fw_size_is(term->scale, 1)
                                       : fw_suits_tma(term->scale, node->dtype, &indexes->ranges));
        if (term->source == FW_MATRIX && digits < FW_COUNT(laid->digits))
            laid->digits[digits++] = (fw_digit){term->divisor, term->extent, term->scale};
        else if (term->source == FW_ROW)
            laid->pitch = term->scale;
        else
            fits &= term->source == FW_COLUMN;
        fits &= term->source != FW_ROW ||
                (is_whole && fw_is_at_most(indexes->columns, term->scale, &indexes->ranges));
    }
    return fits;
}

fw_laid_matrices fw_lay_matrices(fw_arena *arena, const fw_graph *graph, fw_ranges ranges,
                                 int number) {
    const fw_size *extents = fw_node_at(graph, number)->shape.extents;
    fw_indexes indexes = {
        arena, ranges, extents[1], extents[2], .matrices = extents[0], .interned.arena = arena};
    int flat = fw_index_in_matrices(&indexes, false);
    fw_laid_matrices best, next;
    lay_out(&indexes, fw_node_at(graph, number), flat, &best);
    best.node = number;
    for (const fw_node *view; (view = fw_node_at(graph, number))->op == FW_VIEW;) {
        flat = fw_view_index(&indexes, view, flat);
        number = view->operands[0];
        if (lay_out(&indexes, fw_node_at(graph, fw_buffer_owner(graph, number)), flat, &next)) {
            best = next;
            best.node = number;
        }
    }
    return best;
}

fw_laid_matrices fw_lay_result(const fw_graph *graph, int number, fw_home home, int64_t sharing) {
    const fw_shape *shape = &fw_node_at(graph, number)->shape;
    const fw_size heads = shape->extents[2], each = fw_fixed(sharing);
    fw_operand stored = fw_dense_operand(graph, number);
    fw_move_home(home, &stored);
    const fw_size *strides = stored.strides;
    return (fw_laid_matrices){
        .node = number,
        .offset = stored.offset,
        .pitch = strides[1],
        .digits = {{each, heads, strides[2]},
                   {fw_size_multiply(each, heads), shape->extents[0], strides[0]}}};
}

int fw_stored_operand(fw_arena *arena, const fw_graph *graph, fw_ranges ranges,
                      const fw_node *attention, int place) {
    const int operand = attention->operands[place];
    return place >= FW_LOGSUMEXPS ? fw_under_reshapes(graph, operand)
                                  : fw_lay_matrices(arena, graph, ranges, operand).node;
}

bool *fw_find_logits(fw_arena *arena, const fw_graph *graph) {
    bool *is_logit = FW_NEW(arena, bool, graph->nodes.count);
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        is_logit[number] = fw_feeds_hooks(node->op) || fw_reduces_units(node->op);
        for (int i = 0; i < node->operand_count && !fw_has_hooks(node->op); i++)
            is_logit[number] |= is_logit[node->operands[i]];
    }
    return is_logit;
}
