/* Gives convolutions to the TMA GEMM, which needs their channels last.
 *
 * A network whose channels are first runs that way too, if most of its convolutions can hand on to
 * the next with no transposing copy. Each node after such a convolution then gets a twin with its
 * channels last, and becomes a view of that twin. */
#include "passes/channels_last.h"

#include "graph/build.h"
#include "lower/layout.h"
#include "passes/passes.h"

enum { NO_TWIN = 0 };

static int64_t moved_axis(int64_t axis, int64_t rank, bool undoes) {
    const int64_t last = rank - 1;
    return !axis ? 0 : undoes ? (axis == 1 ? last : axis - 1) : (axis == last ? 1 : axis + 1);
}

int fw_move_channels(fw_graph *graph, int node, bool undoes) {
    const fw_operand given = fw_viewed_operand(graph, node);
    fw_operand moved = given;
    for (int64_t axis = 0; axis < given.shape.rank; axis++) {
        const int64_t from = moved_axis(axis, given.shape.rank, undoes);
        moved.shape.extents[axis] = given.shape.extents[from];
        moved.strides[axis] = given.strides[from];
    }
    return fw_add_view(graph, given.node, &moved.shape, moved.strides, given.offset);
}

typedef struct mover {
    const fw_planning *planning;
    const fw_graph *graph;
    const int *uses;
    bool takes_first; /* convolutions whose channels are first */
    int *twin_of;
    int convolutions, copies;
} mover;

/* An operand of the old node, with its channels last. */
static int moved_operand(const mover *in, fw_graph *graph, int number, const int *operands,
                         int place) {
    const int twin = in->twin_of[fw_node_at(in->graph, number)->operands[place]];
    return twin ? twin
           : fw_node_at(graph, operands[place])->shape.rank
               ? fw_move_channels(graph, operands[place], false)
               : operands[place];
}

static bool has_twin(const mover *in, int number) {
    const fw_node *node = fw_node_at(in->graph, number);
    bool has = false;
    for (int i = 0; i < node->operand_count; i++)
        has |= in->twin_of[node->operands[i]] != NO_TWIN;
    return has;
}

/* For a view of some of the channels, or all. */
static int slice_twin(const mover *in, fw_graph *graph, int number) {
    const fw_node *view = fw_node_at(in->graph, number);
    const int operand = fw_under_reshapes(in->graph, view->operands[0]);
    if (in->twin_of[operand] == NO_TWIN)
        return NO_TWIN;
    const fw_operand whole = fw_dense_operand(in->graph, operand);
    fw_size first;
    bool is_slice =
        view->shape.rank == whole.shape.rank &&
        fw_size_divide(view->attributes.offset, whole.strides[1], &first) && !first.varying &&
        first.fixed + fw_if_fixed(view->shape.extents[1]) <= whole.shape.extents[1].fixed;
    for (int axis = 0; is_slice && axis < whole.shape.rank; axis++)
        is_slice =
            (axis == 1 || fw_size_equal(view->shape.extents[axis], whole.shape.extents[axis])) &&
            (fw_size_is(view->shape.extents[axis], 1) ||
             fw_size_equal(view->attributes.strides[axis], whole.strides[axis]));
    if (!is_slice)
        return NO_TWIN;
    fw_operand twin = fw_viewed_operand(graph, in->twin_of[operand]);
    const int64_t last = twin.shape.rank - 1;
    twin.shape.extents[last] = view->shape.extents[1];
    return fw_add_view(graph, twin.node, &twin.shape, twin.strides,
                       fw_size_add(twin.offset, fw_size_multiply(first, twin.strides[last])));
}

/* The same op on operands whose channels are last. */
static int add_twin(const mover *in, fw_graph *graph, int number, const fw_node *node) {
    fw_node twin = *node;
    int operands[3];
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = moved_operand(in, graph, number, node->operands, i);
    twin.operands = operands;
    for (int64_t axis = 0; axis < node->shape.rank; axis++) {
        const int64_t from = moved_axis(axis, node->shape.rank, false);
        twin.shape.extents[axis] = node->shape.extents[from];
        twin.attributes.starts[axis] = node->attributes.starts[from];
        twin.attributes.windows[axis] = node->attributes.windows[from];
    }
    return fw_graph_add(graph, twin);
}

static int reduce_twin(fw_graph *graph, const fw_node *node, int twin) {
    const int64_t rank = fw_node_at(graph, twin)->shape.rank;
    int64_t axes = 0;
    for (int64_t axis = 0; axis < rank; axis++)
        axes |= (node->attributes.axes >> moved_axis(axis, rank, false) & 1) << axis;
    return fw_add_reduction(graph, node->op, twin, axes, node->origin);
}

/* Whether its result has the same order of axes, wherever the channels are. */
static bool reduces_alike(const fw_graph *graph, const fw_node *node) {
    const int64_t space = (INT64_C(1) << fw_node_at(graph, node->operands[0])->shape.rank) - 4;
    return fw_is_reduce(node->op) && node->dtype != FW_I64 &&
           ((node->attributes.axes & 2) || (node->attributes.axes & space) == space);
}

static int convolve(mover *in, fw_graph *graph, int number, fw_node *node, int *operands) {
    const bool is_first = !node->attributes.channels_last, has_input = has_twin(in, number);
    const bool is_gemm = fw_suits_patches(in->planning->target, &in->planning->ranges, graph, node);
    /* In another layout, cuDNN might round float32 where eager's call does not. */
    const fw_node *weights = fw_node_at(graph, operands[1]);
    const bool is_grouped = node->attributes.groups > 1 && !node->attributes.transposed &&
                            (weights->dtype != FW_F32 || fw_size_is(weights->shape.extents[1], 1));
    const bool is_dense_last =
        !is_first ||
        fw_is_reshape(graph, fw_node_at(graph, fw_move_channels(graph, operands[0], false)));
    if (is_first && !(in->takes_first && (is_gemm || (is_grouped && has_input)))) {
        in->copies += has_input;
        return NO_TWIN;
    }
    in->convolutions += is_first;
    in->copies += !has_input && !is_dense_last;
    const int moved = moved_operand(in, graph, number, operands, 0);
    if (is_gemm)
        return fw_multiply_patches(in->planning, graph, node, moved);
    if (!is_first)
        return NO_TWIN;
    operands[0] = fw_move_channels(graph, moved, true);
    node->attributes.channels_last = true;
    node->attributes.library_allows_tf32 = false;
    return fw_move_channels(graph, fw_graph_add(graph, *node), false);
}

static int rewrite(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    mover *in = state;
    const fw_op op = node->op;
    int twin = NO_TWIN;
    if (in->uses[number] && op == FW_CONVOLUTION)
        twin = convolve(in, graph, number, node, operands);
    else if (op == FW_VIEW)
        twin = slice_twin(in, graph, number);
    else if (!has_twin(in, number))
        return fw_graph_add(graph, *node);
    else if (reduces_alike(graph, node))
        return reduce_twin(graph, node, moved_operand(in, graph, number, operands, 0));
    else if (fw_is_pointwise(op) || op == FW_INSERT || (fw_is_pool(op) && op != FW_MAX_POOL_INDEX))
        twin = add_twin(in, graph, number, node);
    in->copies += op == FW_EXTERNAL;
    if (twin == NO_TWIN)
        return fw_graph_add(graph, *node);
    /* A model that has its channels last views the convolution that way itself. */
    if (op != FW_CONVOLUTION || !fw_node_at(in->graph, number)->attributes.channels_last)
        in->twin_of[number] = twin;
    return fw_move_channels(graph, twin, true);
}

static const fw_graph *move(fw_arena *arena, mover *in) {
    in->twin_of = FW_NEW(arena, int, in->graph->nodes.count);
    const fw_graph *moved = fw_rebuild(arena, in->graph, rewrite, in, NULL);
    for (int i = 0; i < in->graph->outputs.count; i++)
        in->copies +=
            in->twin_of[fw_under_views(in->graph, in->graph->outputs.items[i])] != NO_TWIN;
    return moved;
}

const fw_graph *fw_put_channels_last(fw_arena *arena, const fw_graph *graph,
                                     const fw_planning *planning) {
    mover in = {planning, graph, fw_count_uses(arena, graph), .takes_first = false};
    bool any = false;
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        if (node->op == FW_CONVOLUTION && in.uses[number] &&
            fw_suits_patches(planning->target, &planning->ranges, graph, node)) {
            any = true;
            in.takes_first |= !node->attributes.channels_last;
        }
    }
    const bool is_preferred = planning->preference == FW_PREFER_CHANNELS_LAST;
    if (!any || (planning->preference != FW_PREFER_FASTER && !is_preferred))
        return graph;
    const fw_graph *moved = move(arena, &in);
    if (!in.takes_first || is_preferred ||
        FW_CONVOLUTIONS_FOR_A_COPY * in.copies <= in.convolutions)
        return moved;
    in.takes_first = false;
    return move(arena, &in);
}
