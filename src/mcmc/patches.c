#include "mcmc/patches.h"

#include "lower/layout.h"

static bool is_zeros(const fw_graph *graph, int number) {
    const fw_node *node = fw_node_at(graph, fw_under_views(graph, number));
    return node->op == FW_CONSTANT && node->attributes.value.integer == 0;
}

const fw_patch *fw_find_patches(fw_arena *arena, const fw_graph *graph) {
    fw_patch *patches = FW_NEW(arena, fw_patch, graph->nodes.count);
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        int base = node->op == FW_INSERT ? node->operands[0] : -1, insert = number;
        for (int side = 0; side < 2 && node->op == FW_ADD; side++) {
            const int term = fw_under_reshapes(graph, node->operands[side]);
            const fw_node *slice = fw_node_at(graph, term);
            const fw_size elements = fw_node_elements(graph, number);
            if (slice->op == FW_INSERT && is_zeros(graph, slice->operands[0]) &&
                fw_size_equal(fw_node_elements(graph, term), elements) &&
                fw_size_equal(fw_node_elements(graph, node->operands[!side]), elements)) {
                base = node->operands[!side];
                insert = term;
            }
        }
        if (base >= 0) {
            base = fw_under_reshapes(graph, base);
            patches[number] = (fw_patch){base, insert, patches[base].count + 1};
        }
    }
    return patches;
}

static bool covers(const fw_graph *graph, const fw_node *insert, int64_t place) {
    const fw_shape *piece = &fw_node_at(graph, insert->operands[1])->shape;
    for (int64_t axis = insert->shape.rank - 1; axis >= 0; axis--) {
        const int64_t extent = insert->shape.extents[axis].fixed;
        const int64_t within = place % extent - insert->attributes.starts[axis].fixed;
        if (within < 0 || within >= piece->extents[axis].fixed)
            return false;
        place /= extent;
    }
    return true;
}

int fw_under_missing_patches(const fw_graph *graph, const fw_patch *patches, int node,
                             int64_t place) {
    while (patches[node].count && !covers(graph, fw_node_at(graph, patches[node].insert), place))
        node = patches[node].base;
    return node;
}
