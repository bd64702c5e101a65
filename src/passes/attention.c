/* Puts attention's nodes in the place of the patterns that attention_search.h finds. */
#include "graph/build.h"
#include "passes/attention_search.h"

typedef struct rewriter {
    const fw_graph *old;
    fw_graph *graph;
    const fw_attention_part *parts;
    /* For each old node that has been reached, the new one. */
    int *renamed, reached;
    /* What stands for an old node in a gradient's hook, plus 1. */
    int *hooked;
    /* For a pattern's scores, the new node that attends, plus 1. */
    int *attentions;
} rewriter;

static const fw_node *at(const rewriter *in, int number) {
    return fw_node_at(in->old, number);
}

/* A factor without the constant that it was multiplied by, which goes to `scale`. So the kernel may
 * read it where it lies. */
static int unscaled(fw_graph *graph, int number, double *scale) {
    fw_node node = *fw_node_at(graph, number);
    if (node.op == FW_VIEW) {
        const int inner = unscaled(graph, node.operands[0], scale);
        node.operands = &inner;
        return fw_graph_add(graph, node);
    }
    const bool is_half = node.op == FW_CAST && node.dtype != FW_F32;
    const fw_node *product = is_half ? fw_node_at(graph, node.operands[0]) : &node;
    if ((product->op != FW_MUL && product->op != FW_DIV) || product->dtype != FW_F32)
        return number;
    const fw_node *by = fw_node_at(graph, product->operands[1]);
    const fw_node *wide = fw_node_at(graph, product->operands[0]);
    const int source = is_half && wide->op == FW_CAST ? wide->operands[0] : product->operands[0];
    const double factor = (float)by->attributes.value.real;
    if (by->op != FW_CONSTANT || !(factor > 0x1p-10 && factor < 0x1p10) ||
        fw_node_at(graph, source)->dtype != node.dtype)
        return number;
    *scale *= product->op == FW_MUL ? factor : 1 / factor;
    return source;
}

static int add_scores(fw_graph *graph, const fw_node *matmul) {
    double scale = 1;
    unscaled(graph, matmul->operands[0], &scale);
    unscaled(graph, matmul->operands[1], &scale);
    int scores = fw_add_like(graph, matmul, FW_SCORES, 0, 0);
    if (scale != 1)
        scores = fw_add_like(graph, matmul, FW_MUL, scores, fw_add_constant(graph, matmul, scale));
    return matmul->operand_count > 2 ? fw_add_like(graph, matmul, FW_ADD, scores,
                                                   fw_add_cast(graph, matmul->operands[2], FW_F32))
                                     : scores;
}

static int add_mixes(fw_graph *graph, const fw_node *matmul) {
    return fw_graph_add(graph, (fw_node){FW_SCORES, FW_F32, matmul->shape,
                                         .attributes.value.integer = FW_GRADIENTS_AND_VALUES,
                                         .origin = matmul->origin});
}

static int transposed_if(fw_graph *graph, int number, bool is_transposed) {
    const fw_size *extents = fw_node_at(graph, number)->shape.extents;
    if (!is_transposed)
        return number;
    return fw_add_view(
        graph, number, &(fw_shape){3, {extents[0], extents[2], extents[1]}},
        (fw_size[]){fw_size_multiply(extents[1], extents[2]), fw_fixed(1), extents[2]},
        fw_fixed(0));
}

static int hooked(rewriter *in, int number);

static int add_factor(rewriter *in, fw_factor factor) {
    return transposed_if(in->graph, hooked(in, factor.node), factor.is_transposed);
}

static int add_unscaled(rewriter *in, fw_factor factor, double *scale) {
    return transposed_if(in->graph, unscaled(in->graph, hooked(in, factor.node), scale),
                         factor.is_transposed);
}

/* The node has a matrix like that of `like` for each of its own. */
static int add_matrices(fw_graph *graph, fw_node node, int like) {
    const fw_node *model = fw_node_at(graph, like);
    const fw_size *extents = model->shape.extents;
    node.dtype = model->dtype;
    node.shape = (fw_shape){4, {extents[0], extents[1], fw_fixed(1), extents[2]}};
    return fw_graph_add(graph, node);
}

/* Returns the forward pass, and gives its operands. */
static fw_node forward_of(rewriter *in, const fw_pattern *found, fw_factor values, int origin,
                          int *operands) {
    double scale = 1;
    operands[FW_QUERIES] = add_unscaled(in, found->queries, &scale);
    operands[FW_KEYS] = add_unscaled(in, found->keys, &scale);
    operands[FW_VALUES] = add_factor(in, values);
    const bool has_softmax = found->softmax.weighting != FW_AS_GIVEN;
    const int logits =
        has_softmax || found->weights == FW_ABSENT ? found->softmax.logits : found->weights;
    operands[FW_LOGITS] = fw_add_cast(in->graph, hooked(in, logits), FW_F32);
    const fw_size *extents = at(in, found->scores)->shape.extents;
    const fw_node *mixed = fw_node_at(in->graph, operands[FW_VALUES]);
    return (fw_node){FW_ATTENTION,
                     mixed->dtype,
                     {4, {extents[0], extents[1], fw_fixed(1), mixed->shape.extents[2]}},
                     {.weighting = found->softmax.weighting,
                      .keeps_peaks = (int16_t)(found->centers != FW_ABSENT)},
                     FW_LOGITS + 1,
                     origin,
                     operands};
}

/* The first call for a pattern decides which view of the values is read. */
static int attend(rewriter *in, const fw_pattern *found, fw_factor values, int origin) {
    if (!in->attentions[found->scores]) {
        int operands[FW_LOGITS + 1];
        const fw_node attention = forward_of(in, found, values, origin, operands);
        in->attentions[found->scores] = fw_graph_add(in->graph, attention) + 1;
    }
    return in->attentions[found->scores] - 1;
}

/* The rows' peaks and totals come from the forward pass. A center is also the product of the row's
 * result with its gradient. */
static int add_row_sums(rewriter *in, const fw_pattern *found, int number) {
    fw_graph *graph = in->graph;
    const fw_node *old = at(in, number);
    const int attention = attend(in, found, found->values, at(in, found->scores)->origin);
    if (number == found->centers) {
        const int gradients = fw_add_cast(graph, add_factor(in, found->gradients), FW_F32);
        const fw_node model = *fw_node_at(graph, gradients);
        const int result =
            fw_add_cast(graph, fw_add_reshape(graph, attention, &model.shape), FW_F32);
        const int terms = fw_add_like(graph, &model, FW_MUL, gradients, result);
        return fw_add_reshape(graph, fw_add_reduction(graph, FW_SUM, terms, 1 << 2, old->origin),
                              &old->shape);
    }
    const fw_size *extents = at(in, found->scores)->shape.extents;
    const fw_node both = {.dtype = FW_F32,
                          .shape = {3, {fw_fixed(2), extents[0], extents[1]}},
                          .origin = old->origin};
    fw_size strides[FW_MAX_RANK];
    fw_shape_strides(&old->shape, strides);
    return fw_add_view(
        graph, fw_add_like(graph, &both, FW_COMPANION, attention, 0), &old->shape, strides,
        number == found->softmax.peak ? fw_fixed(0) : fw_shape_elements(&old->shape));
}

/* The values' gradient may come before the nodes that its kernel's hook needs. So those are made
 * when they are asked for. */
static int hooked(rewriter *in, int number) {
    const fw_attention_part *part = &in->parts[number];
    fw_node node = *at(in, number);
    const bool is_inside = part->pattern && !part->is_exit;
    if (number < in->reached && (!is_inside || node.op == FW_MATMUL))
        return in->renamed[number];
    if (in->hooked[number])
        return in->hooked[number] - 1;
    int operands[3];
    for (int i = 0; i < node.operand_count && !fw_is_reduce(node.op); i++)
        operands[i] = hooked(in, node.operands[i]);
    node.operands = operands;
    const int made = fw_is_reduce(node.op)             ? add_row_sums(in, part->pattern, number)
                     : node.op != FW_MATMUL            ? fw_graph_add(in->graph, node)
                     : number == part->pattern->scores ? add_scores(in->graph, &node)
                                                       : add_mixes(in->graph, &node);
    in->hooked[number] = made + 1;
    return made;
}

static int add_gradient(rewriter *in, const fw_pattern *found, fw_exit_kind kind, int origin) {
    fw_graph *graph = in->graph;
    int operands[FW_ATTENTION_OPERANDS];
    fw_node node = forward_of(in, found, found->values, origin, operands);
    const int absent = fw_add_constant(graph, at(in, found->scores), 0);
    operands[FW_GRADIENTS] = add_factor(in, found->gradients);
    operands[FW_LOGSUMEXPS] = absent;
    operands[FW_CENTERS] = found->centers == FW_ABSENT ? absent : hooked(in, found->centers);
    operands[FW_SLOPES] = fw_add_cast(graph, hooked(in, found->slopes), FW_F32);
    operands[FW_WEIGHTS] = found->weights == FW_ABSENT
                               ? operands[FW_SLOPES]
                               : fw_add_cast(graph, hooked(in, found->weights), FW_F32);
    const bool is_of_queries = kind == FW_GIVES_QUERY_GRADIENT;
    node.op = is_of_queries ? FW_QUERY_GRADIENT : FW_KEY_GRADIENT;
    node.operand_count = FW_ATTENTION_OPERANDS;
    node.attributes = (fw_attributes){.weighting = found->softmax.weighting, .value.real = 1};
    add_unscaled(in, is_of_queries ? found->keys : found->queries, &node.attributes.value.real);
    const int gradient = add_matrices(graph, node, operands[is_of_queries ? FW_QUERIES : FW_KEYS]);
    if (kind != FW_GIVES_VALUE_GRADIENT)
        return gradient;
    return add_matrices(
        graph, (fw_node){FW_COMPANION, .operand_count = 1, .origin = origin, .operands = &gradient},
        operands[FW_VALUES]);
}

static int add_exit(rewriter *in, int number) {
    const fw_attention_part *part = &in->parts[number];
    const fw_node *old = at(in, number);
    const fw_factor other = {old->operands[!part->is_transposed], part->is_transposed};
    const int made = part->kind == FW_GIVES_RESULT
                         ? attend(in, part->pattern, other, old->origin)
                         : add_gradient(in, part->pattern, part->kind, old->origin);
    const fw_size *extents = fw_node_at(in->graph, made)->shape.extents;
    const int stack =
        fw_add_reshape(in->graph, made, &(fw_shape){3, {extents[0], extents[1], extents[3]}});
    return fw_add_cast(in->graph, transposed_if(in->graph, stack, part->is_transposed), FW_F32);
}

static int rewrite(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    rewriter *in = state;
    const fw_attention_part *part = &in->parts[number];
    in->graph = graph;
    in->reached = number;
    /* Attention's result has been rounded already. */
    const bool rounds =
        node->op == FW_CAST && in->parts[at(in, number)->operands[0]].is_exit &&
        node->dtype == at(in, at(in, at(in, number)->operands[0])->operands[0])->dtype &&
        node->dtype != FW_F32;
    return in->renamed[number] = part->is_exit                            ? add_exit(in, number)
                                 : part->pattern && node->op == FW_MATMUL ? hooked(in, number)
                                 : rounds ? fw_node_at(graph, operands[0])->operands[0]
                                          : fw_graph_add(graph, *node);
}

const fw_graph *fw_find_attention(fw_arena *arena, const fw_graph *graph,
                                  const fw_planning *planning) {
    const fw_attention_part *parts = planning->preference <= FW_PREFER_KERNELS
                                         ? fw_search_attention(arena, graph, planning)
                                         : NULL;
    if (!parts)
        return graph;
    const int count = graph->nodes.count;
    rewriter in = {graph, .parts = parts, .renamed = FW_NEW(arena, int, count),
                   .hooked = FW_NEW(arena, int, count), .attentions = FW_NEW(arena, int, count)};
    return fw_rebuild(arena, graph, rewrite, &in, NULL);
}
