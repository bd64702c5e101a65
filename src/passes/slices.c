/* A product, attention or the host reads its operands from memory. If one is an input that has just
 * had a slice assigned, as a cache has, it would be copied whole. So the assignment becomes a
 * scatter, which changes the input where it lies. */
#include <string.h>

#include "graph/build.h"
#include "lower/layout.h"
#include "passes/passes.h"

enum { SMALLEST_SHARE = 4 };

typedef struct slicing {
    const fw_graph *graph;
    bool *becomes_scatter; /* for an insert */
    int *contents;         /* for an input whose inserts do, the last of them */
    int *renamed;
    bool *is_written; /* for such an input, so far */
} slicing;

static bool *find_stored(fw_arena *arena, const fw_graph *graph) {
    bool *is_stored = FW_NEW(arena, bool, graph->nodes.count);
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        const bool reads =
            fw_is_product(node->op) || fw_has_hooks(node->op) || node->op == FW_EXTERNAL;
        for (int i = 0; reads && i < node->operand_count; i++)
            is_stored[fw_under_views(graph, node->operands[i])] = true;
    }
    return is_stored;
}

static int base_of(const fw_graph *graph, int insert) {
    return fw_under_reshapes(graph, fw_node_at(graph, insert)->operands[0]);
}

/* Where an insert puts its piece, as a view of its result. */
static fw_node window_of(const fw_graph *graph, const fw_node *insert) {
    fw_node window = {.shape = fw_node_at(graph, insert->operands[1])->shape};
    fw_attributes *own = &window.attributes;
    fw_shape_strides(&insert->shape, own->strides);
    for (int axis = 0; axis < insert->shape.rank; axis++)
        own->offset = fw_size_add(
            own->offset, fw_size_multiply(insert->attributes.starts[axis], own->strides[axis]));
    return window;
}

/* What the write stores a part of in the same place, or -1. */
static int contents_of(const fw_graph *graph, const fw_node *write) {
    const fw_node *window = fw_node_at(graph, write->operands[1]);
    const fw_attributes *from = &window->attributes, *to = &write->attributes;
    const bool is_same_place = window->op == FW_VIEW && fw_size_equal(from->offset, to->offset) &&
                               memcmp(from->strides, to->strides, sizeof to->strides) == 0;
    return is_same_place ? window->operands[0] : -1;
}

static bool is_stored_by_one_of(fw_arena *arena, const fw_graph *graph, int insert,
                                const fw_ints *writes, fw_ranges ranges) {
    const fw_node window = window_of(graph, fw_node_at(graph, insert));
    fw_indexes indexes = {arena, ranges, fw_shape_elements(&window.shape), fw_fixed(1),
                          .interned.arena = arena};
    const int row = fw_index_variable(&indexes, FW_ROW);
    for (int i = 0; i < writes->count; i++) {
        const fw_node *write = fw_node_at(graph, writes->items[i]);
        if (fw_size_equal(fw_shape_elements(&write->shape), indexes.rows) &&
            fw_view_index(&indexes, write, row) == fw_view_index(&indexes, &window, row))
            return true;
    }
    return false;
}

/* Whether an input's writes store back just what small inserts have made of it, and one of those is
 * wanted in memory. */
static bool is_worthwhile(fw_arena *arena, const fw_graph *graph, const fw_ints *writes,
                          const bool *is_stored, fw_ranges ranges) {
    const fw_node *write = fw_node_at(graph, writes->items[0]);
    int number = contents_of(graph, write);
    for (int i = 0; i < writes->count; i++)
        if (number < 0 || contents_of(graph, fw_node_at(graph, writes->items[i])) != number)
            return false;
    const fw_sizes usual = fw_usual_sizes(ranges);
    const fw_size length = fw_node_elements(graph, write->operands[0]);
    int64_t assigned = 0;
    bool is_wanted = false;
    for (; fw_node_at(graph, number)->op == FW_INSERT; number = base_of(graph, number)) {
        const fw_size piece = fw_node_elements(graph, fw_node_at(graph, number)->operands[1]);
        if (fw_size_at(piece, ranges.low) < 1 ||
            !fw_size_equal(fw_node_elements(graph, number), length) ||
            !is_stored_by_one_of(arena, graph, number, writes, ranges))
            return false;
        assigned += fw_size_at(piece, usual);
        is_wanted |= is_stored[number];
    }
    return assigned && is_wanted && number == write->operands[0] &&
           assigned <= fw_size_at(length, usual) / SMALLEST_SHARE;
}

static int add_scatter(fw_graph *graph, const fw_node *insert) {
    const fw_node window = window_of(graph, insert);
    const int places =
        fw_graph_add(graph, (fw_node){FW_IOTA, FW_I64, insert->shape, .origin = insert->origin});
    const int operands[] = {insert->operands[0], insert->operands[1],
                            fw_add_view(graph, places, &window.shape, window.attributes.strides,
                                        window.attributes.offset)};
    return fw_graph_add(graph,
                        (fw_node){FW_SCATTER, insert->dtype, insert->shape,
                                  .operand_count = FW_COUNT(operands), insert->origin, operands});
}

static int rewrite(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    const slicing *in = state;
    if (in->becomes_scatter[number])
        return in->renamed[number] = add_scatter(graph, node);
    const int input = node->op == FW_WRITE ? fw_node_at(in->graph, number)->operands[0] : -1;
    if (input >= 0 && in->contents[input]) {
        /* One write of the whole stands for those of all the slices. */
        if (in->is_written[input])
            return FW_DROPPED;
        in->is_written[input] = true;
        operands[1] = in->renamed[in->contents[input]];
        node->shape = fw_node_at(graph, operands[1])->shape;
        node->attributes = (fw_attributes){0};
        fw_shape_strides(&node->shape, node->attributes.strides);
    }
    return fw_graph_add(graph, *node);
}

const fw_graph *fw_scatter_slices(fw_arena *arena, const fw_graph *graph, fw_ranges ranges) {
    const int count = graph->nodes.count;
    const bool *is_stored = find_stored(arena, graph);
    slicing in = {graph, FW_NEW(arena, bool, count), FW_NEW(arena, int, count),
                  FW_NEW(arena, int, count), FW_NEW(arena, bool, count)};
    bool any = false;
    fw_ints *writes = FW_NEW(arena, fw_ints, count);
    for (int number = 0; number < count; number++)
        if (fw_node_at(graph, number)->op == FW_WRITE)
            FW_PUSH(arena, writes[fw_node_at(graph, number)->operands[0]], number);
    for (int input = 0; input < count; input++) {
        if (!writes[input].count || !is_worthwhile(arena, graph, &writes[input], is_stored, ranges))
            continue;
        any = true;
        in.contents[input] = contents_of(graph, fw_node_at(graph, writes[input].items[0]));
        for (int insert = in.contents[input]; insert != input; insert = base_of(graph, insert))
            in.becomes_scatter[insert] = true;
    }
    return any ? fw_rebuild(arena, graph, rewrite, &in, NULL) : graph;
}
