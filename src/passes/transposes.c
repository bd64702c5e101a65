/* The tensor cores take TF32 only where an operand's lines run along K. A small operand that lies
 * the other way is copied, if that lets an epilogue save a pass over a much larger result. */
#include <string.h>

#include "graph/build.h"
#include "lower/layout.h"
#include "passes/passes.h"
#include "skeletons/gemm/shape.h"

enum { RESULTS_FOR_A_COPIED_ELEMENT = 4 };

typedef struct transposing {
    const fw_graph *graph;
    bool (*copies)[FW_FACTORS];
} transposing;

/* With one matrix for all, where it is broadcast. */
static fw_operand distinct_matrices(const fw_graph *graph, int factor) {
    fw_operand found = fw_viewed_operand(graph, factor);
    if (fw_size_is(found.strides[0], 0))
        found.shape.extents[0] = fw_fixed(1);
    return found;
}

static bool is_worthwhile(const fw_graph *graph, const fw_planning *planning, int number,
                          bool *copies) {
    const fw_node *matmul = fw_node_at(graph, number);
    int64_t copied = 0;
    for (int side = 0; side < FW_FACTORS; side++) {
        const fw_operand factor = distinct_matrices(graph, matmul->operands[side]);
        copies[side] = !fw_size_is(factor.strides[2 - side], 1);
        copied += copies[side] * fw_size_at(fw_shape_elements(&factor.shape), planning->ranges.low);
    }
    const int64_t results = fw_size_at(fw_node_elements(graph, number), planning->ranges.low);
    return copied && (planning->preference == FW_PREFER_KERNELS ||
                      copied <= results / RESULTS_FOR_A_COPIED_ELEMENT);
}

static int copy_along_k(fw_graph *graph, const fw_node *matmul, int side) {
    const fw_shape shape = fw_node_at(graph, matmul->operands[side])->shape;
    const fw_operand factor = distinct_matrices(graph, matmul->operands[side]);
    const fw_size *extents = factor.shape.extents, *from = factor.strides;
    const int lines = 1 + side, depth = 2 - side;
    const fw_node model = {.dtype = FW_F32,
                           .shape = {3, {extents[0], extents[lines], extents[depth]}},
                           .origin = matmul->origin};
    const int turned = fw_add_view(graph, factor.node, &model.shape,
                                   (fw_size[]){from[0], from[lines], from[depth]}, factor.offset);
    fw_size strides[FW_MAX_RANK] = {
        fw_size_is(extents[0], 1) ? fw_fixed(0) : fw_size_multiply(extents[1], extents[2])};
    strides[lines] = extents[depth];
    strides[depth] = fw_fixed(1);
    return fw_add_view(graph, fw_add_like(graph, &model, FW_COPY, turned, 0), &shape, strides,
                       fw_fixed(0));
}

static int rewrite(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    const transposing *in = state;
    for (int side = 0; side < FW_FACTORS; side++)
        if (in->copies[number][side])
            operands[side] = copy_along_k(graph, node, side);
    return fw_graph_add(graph, *node);
}

const fw_graph *fw_turn_tf32_factors(fw_arena *arena, const fw_graph *graph,
                                     const fw_planning *planning) {
    const int count = graph->nodes.count;
    const int *uses = fw_count_uses(arena, graph);
    bool *has_epilogue = FW_NEW(arena, bool, count), any = false;
    transposing in = {graph, fw_allocate(arena, (size_t)count * sizeof *in.copies)};
    for (int number = count - 1; number >= 0 && planning->preference <= FW_PREFER_KERNELS;
         number--) {
        const fw_node *node = fw_node_at(graph, number);
        for (int i = 0; uses[number] && fw_is_pointwise(node->op) && i < node->operand_count; i++)
            has_epilogue[fw_under_reshapes(graph, node->operands[i])] = true;
        if (!node->attributes.allows_tf32 ||
            !fw_suits_tma_gemm(planning->target, graph, node, &planning->ranges) ||
            !(has_epilogue[number] || planning->preference == FW_PREFER_KERNELS))
            continue;
        const fw_gemm_shape shape = fw_gemm_shape_of(graph, node);
        bool copies[FW_FACTORS];
        if (!shape.n.varying && !shape.k.varying && !(shape.m.varying && shape.count.varying) &&
            fw_is_whole_vectors(shape.k, FW_F32) &&
            is_worthwhile(graph, planning, number, copies)) {
            memcpy(in.copies[number], copies, sizeof copies);
            any = true;
        }
    }
    return any ? fw_rebuild(arena, graph, rewrite, &in, NULL) : graph;
}
