/* Gives convolutions to the TMA GEMM or to oneDNN, which need their channels last.
 *
 * A network whose channels are first runs that way too, if most of its convolutions can hand on to
 * the next with no transposing copy. Each node after such a convolution then gets a twin with its
 * channels last, and becomes a view of that twin. */
#include "passes/channels_last.h"

#include "graph/build.h"
#include "lower/layout.h"
#include "passes/passes.h"

enum { NO_TWIN = 0 };

typedef struct mover {
    const fw_planning *planning;
    const fw_graph *graph;
    const int *uses;
    bool takes_first; /* convolutions whose channels are first */
    bool weighs_sizes;
    fw_twin *twin_of;
    double convolutions, copies; /* by `weight_of` */
} mover;

static double weight_of(const mover *in, const fw_node *node) {
    const fw_size elements = fw_shape_elements(&node->shape);
    return in->weighs_sizes ? (double)fw_size_at(elements, in->planning->ranges.low) : 1;
}

/* An operand of the old node, with its channels last. The move passes under a cast, since it may
 * undo a view there. */
static int moved_operand(const mover *in, fw_graph *graph, int number, int operand,
                         int channel_axes) {
    const fw_node node = *fw_node_at(graph, operand);
    if (in->twin_of[number].channel_axes == channel_axes)
        return in->twin_of[number].node;
    if (!node.shape.rank)
        return operand;
    if (node.op == FW_CAST && fw_node_at(graph, node.operands[0])->op == FW_VIEW)
        return fw_add_twin(graph, &node, channel_axes,
                           (int[]){fw_view_as_twin(graph, node.operands[0], channel_axes)});
    return fw_view_as_twin(graph, operand, channel_axes);
}

/* That of its first operand that has one. */
static fw_twin operands_twin(const mover *in, int number) {
    const fw_node *node = fw_node_at(in->graph, number);
    for (int i = 0; i < node->operand_count; i++)
        if (in->twin_of[node->operands[i]].channel_axes)
            return in->twin_of[node->operands[i]];
    return (fw_twin){0};
}

static int convolve(mover *in, fw_graph *graph, int number, fw_node *node, int *operands) {
    const int input = fw_node_at(in->graph, number)->operands[0];
    const bool is_first = !node->attributes.channels_last,
               has_input = in->twin_of[input].channel_axes;
    const bool is_gemm = fw_suits_patches(in->planning->target, &in->planning->ranges, graph, node);
    /* In another layout, cuDNN might round float32 where eager's call does not. */
    const fw_node *weights = fw_node_at(graph, operands[1]);
    const bool is_grouped = node->attributes.groups > 1 && !node->attributes.transposed &&
                            (weights->dtype != FW_F32 || fw_size_is(weights->shape.extents[1], 1));
    const bool is_dense_last =
        !is_first ||
        fw_is_reshape(graph, fw_node_at(graph, fw_move_channels(graph, operands[0], false)));
    const bool is_taken =
        is_gemm || fw_onednn_runs(in->planning, graph, node) || (is_grouped && has_input);
    const double of_input = weight_of(in, fw_node_at(in->graph, input));
    if (is_first && !(in->takes_first && is_taken)) {
        in->copies += has_input * of_input;
        return NO_TWIN;
    }
    in->convolutions += is_first * weight_of(in, node);
    in->copies += (!has_input && !is_dense_last) * of_input;
    const int moved = moved_operand(in, graph, input, operands[0], 1);
    if (is_gemm)
        return fw_multiply_patches(in->planning, graph, node, moved);
    if (!is_first)
        return NO_TWIN;
    operands[0] = fw_move_channels(graph, moved, true);
    node->attributes.channels_last = true;
    node->attributes.library_allows_tf32 = false;
    return fw_move_channels(graph, fw_graph_add(graph, *node), false);
}

/* Where a model moves its channels first, for CUDA's group norm or to pool its tokens, they may
 * stay last. */
static int rewrite_view(const mover *in, fw_graph *graph, int number, const fw_node *view) {
    const int operand = fw_node_at(in->graph, number)->operands[0];
    const fw_twin given = in->twin_of[operand].channel_axes
                              ? in->twin_of[operand]
                              : in->twin_of[fw_under_reshapes(in->graph, operand)];
    const bool is_made = fw_node_at(in->graph, fw_under_views(in->graph, operand))->op != FW_INPUT;
    int channel_axes = 0,
        made = given.channel_axes ? fw_view_through_twin(graph, view, given, &channel_axes) : -1;
    if (made < 0) {
        made = fw_graph_add(graph, *view);
        channel_axes = is_made && view->shape.rank > 3 && !fw_is_reshape(graph, view) &&
                       fw_is_reshape(graph, fw_node_at(graph, fw_view_as_twin(graph, made, 1)));
    }
    if (channel_axes)
        in->twin_of[number] = (fw_twin){fw_view_as_twin(graph, made, channel_axes), channel_axes};
    return made;
}

static int rewrite(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    mover *in = state;
    const fw_op op = node->op;
    const int *given = fw_node_at(in->graph, number)->operands;
    const bool keeps_places =
        fw_is_pointwise(op) || op == FW_INSERT || (fw_is_pool(op) && op != FW_MAX_POOL_INDEX);
    fw_twin twin = operands_twin(in, number);
    const bool lies_last = op == FW_CONVOLUTION && node->attributes.channels_last;
    if (op == FW_VIEW)
        return rewrite_view(in, graph, number, node);
    if (op == FW_CONVOLUTION && in->uses[number]) {
        twin = (fw_twin){convolve(in, graph, number, node, operands), 1};
    } else if (twin.channel_axes && keeps_places) {
        int moved[3];
        for (int i = 0; i < node->operand_count; i++)
            moved[i] = moved_operand(in, graph, given[i], operands[i], twin.channel_axes);
        twin.node = fw_add_twin(graph, node, twin.channel_axes, moved);
    } else {
        const int reduced =
            twin.channel_axes && fw_is_reduce(op) ? fw_reduce_twin(graph, node, twin) : -1;
        if (twin.channel_axes && op == FW_EXTERNAL)
            in->copies += weight_of(in, fw_node_at(graph, twin.node));
        return reduced >= 0 ? reduced : fw_graph_add(graph, *node);
    }
    if (twin.node == NO_TWIN)
        return fw_graph_add(graph, *node);
    /* A model that has its channels last views the convolution that way itself. */
    if (!lies_last)
        in->twin_of[number] = twin;
    return fw_view_of_twin(graph, twin);
}

static const fw_graph *move(fw_arena *arena, mover *in) {
    in->twin_of = FW_NEW(arena, fw_twin, in->graph->nodes.count);
    const fw_graph *moved = fw_rebuild(arena, in->graph, rewrite, in, NULL);
    for (int i = 0; i < in->graph->outputs.count; i++) {
        const int output = fw_under_views(in->graph, in->graph->outputs.items[i]);
        if (in->twin_of[output].channel_axes)
            in->copies += weight_of(in, fw_node_at(in->graph, output));
    }
    return moved;
}

const fw_graph *fw_put_channels_last(fw_arena *arena, const fw_graph *graph,
                                     const fw_planning *planning) {
    mover in = {planning, graph, fw_count_uses(arena, graph), .takes_first = false};
    int suited = 0;
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        if (node->op == FW_CONVOLUTION && in.uses[number] &&
            (fw_suits_patches(planning->target, &planning->ranges, graph, node) ||
             fw_onednn_runs(planning, graph, node))) {
            suited++;
            in.takes_first |= !node->attributes.channels_last;
        }
    }
    const bool is_preferred = planning->preference == FW_PREFER_CHANNELS_LAST;
    if (!suited || (planning->preference != FW_PREFER_FASTER && !is_preferred))
        return graph;
    /* A CPU pays for a copy by its size. A shallow network keeps its channels first, which suits
     * its first and last layers. */
    in.weighs_sizes =
        planning->has_host && !planning->target->is_gpu && suited >= 2 * FW_CONVOLUTIONS_FOR_A_COPY;
    const fw_graph *moved = move(arena, &in);
    if (!in.takes_first || is_preferred ||
        FW_CONVOLUTIONS_FOR_A_COPY * in.copies <= in.convolutions)
        return moved;
    in.takes_first = false;
    return move(arena, &in);
}
