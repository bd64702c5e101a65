/* Finds attention that a model has written out: a matmul whose result, after pointwise ops and
 * perhaps a softmax along its rows, is the left operand of a second matmul and nothing else. */
#include "lower/attention.h"

#include <math.h>

#include "graph/build.h"
#include "lower/layout.h"
#include "passes/passes.h"

enum {
    NONE = -1,
    /* How far the second matmul may lie from the first, and how many nodes may lie on the way. */
    REACH = 1024,
    MOST_NODES = 96,
    /* Two products of fewer columns, or of one matrix, are more often a network's layers. */
    FEWEST_PLAIN_KEYS = 64,
    FEWEST_LONE_LINES = 512
};

typedef struct pattern {
    int first, logits;
    fw_weighting weighting;
} pattern;

typedef struct finder {
    fw_arena *arena;
    const fw_planning *planning;
    const fw_graph *graph;
    const int *uses;
    pattern **ending_at; /* for a second matmul */
    bool *is_first;
    int *renamed;
} finder;

static const fw_node *at(const finder *in, int number) {
    return fw_node_at(in->graph, number);
}

/* An operand of the node under any reshapes, if that has the op. */
static int operand_of(const finder *in, int number, fw_op op, int place) {
    const fw_node *node = number == NONE ? NULL : at(in, fw_under_reshapes(in->graph, number));
    return node && node->op == op ? node->operands[place] : NONE;
}

static bool is_constant(const finder *in, int number, double value) {
    return number != NONE && at(in, number)->op == FW_CONSTANT &&
           at(in, number)->attributes.value.real == value;
}

/* What a view spreads along each row of the scores, or NONE. */
static int spread_by(const finder *in, int number, const fw_node *first) {
    const fw_size *extents = first->shape.extents;
    fw_indexes indexes = {in->arena, in->planning->ranges, fw_size_multiply(extents[0], extents[1]),
                          extents[2], .interned.arena = in->arena};
    const int row = fw_index_variable(&indexes, FW_ROW);
    int flat = fw_index_add(&indexes, fw_index_variable(&indexes, FW_COLUMN), row, extents[2]);
    for (; number != NONE && at(in, number)->op == FW_VIEW; number = at(in, number)->operands[0])
        flat = fw_view_index(&indexes, at(in, number), flat);
    return flat == row ? number : NONE;
}

/* Whether the node reduces each row of the logits. */
static bool reduces(const finder *in, int number, fw_op op, int logits, const fw_node *first) {
    return operand_of(in, number, op, 0) == logits &&
           at(in, fw_under_reshapes(in->graph, number))->attributes.axes ==
               INT64_C(1) << (at(in, logits)->shape.rank - 1) &&
           fw_size_equal(at(in, logits)->shape.extents[at(in, logits)->shape.rank - 1],
                         first->shape.extents[2]);
}

/* As python/fusewright/ops/reductions.py writes one. It may have been rounded since. */
static bool find_softmax(const finder *in, int weights, pattern *found) {
    const fw_node *first = at(in, found->first);
    for (int inner; (inner = operand_of(in, weights, FW_CAST, 0)) != NONE &&
                    fw_dtypes[at(in, weights)->dtype].floating;)
        weights = inner;
    const int is_masked = spread_by(in, operand_of(in, weights, FW_WHERE, 0), first);
    const bool is_safe = is_constant(in, operand_of(in, weights, FW_WHERE, 1), 0) &&
                         is_constant(in, operand_of(in, is_masked, FW_EQ, 1), -INFINITY);
    if (is_safe)
        weights = operand_of(in, weights, FW_WHERE, 2);
    const int shifted = operand_of(in, operand_of(in, weights, FW_MUL, 0), FW_EXP, 0);
    const int share = spread_by(in, operand_of(in, weights, FW_MUL, 1), first);
    const int logits = operand_of(in, shifted, FW_SUB, 0);
    const int peak = spread_by(in, operand_of(in, shifted, FW_SUB, 1), first);
    if (logits == NONE || at(in, logits)->dtype != FW_F32 || !at(in, logits)->shape.rank ||
        !reduces(in, peak, FW_PEAK, logits, first) ||
        !is_constant(in, operand_of(in, share, FW_DIV, 0), 1) ||
        !reduces(in, operand_of(in, share, FW_DIV, 1), FW_SUM_EXP, logits, first) ||
        (is_safe && !reduces(in, operand_of(in, is_masked, FW_EQ, 0), FW_PEAK, logits, first)))
        return false;
    found->logits = logits;
    found->weighting = is_safe ? FW_SAFE_SOFTMAX : FW_SOFTMAX;
    return true;
}

/* Marks what follows from the first matmul, up to the next that reads any of it. Returns that if it
 * is the one way out. */
static int find_second(const finder *in, int first, bool *follows) {
    int open_uses = in->uses[first], count = 0;
    follows[0] = true;
    for (int number = first + 1; number < fw_min(first + REACH, in->graph->nodes.count); number++) {
        const fw_node *node = at(in, number);
        int reads = 0;
        for (int i = 0; i < node->operand_count && in->uses[number]; i++)
            reads += node->operands[i] >= first && follows[node->operands[i] - first];
        if (!reads)
            continue;
        if (node->op == FW_MATMUL)
            return open_uses == 1 && node->operands[0] >= first &&
                           follows[node->operands[0] - first]
                       ? number
                       : NONE;
        if (++count > MOST_NODES)
            return NONE;
        follows[number - first] = true;
        open_uses += in->uses[number] - reads;
    }
    return NONE;
}

/* Whether each logit is computed from its own score alone. */
static bool is_pointwise_up_to(const finder *in, const pattern *found, const bool *follows) {
    for (int number = found->first + 1; number <= found->logits; number++) {
        const fw_node *node = at(in, number);
        const bool is_simple = fw_is_pointwise(node->op) && node->op != FW_CHECKED;
        if (follows[number - found->first] && !is_simple && !fw_is_reshape(in->graph, node))
            return false;
    }
    return found->logits >= found->first && follows[found->logits - found->first];
}

static bool is_worthwhile(const finder *in, const pattern *found, const fw_attention_shape *shape) {
    const fw_sizes sizes = in->planning->ranges.high;
    const int64_t queries = fw_size_at(shape->queries, sizes),
                  keys = fw_size_at(shape->keys, sizes);
    const bool is_lone = fw_size_is(shape->matrices, 1);
    if (!in->planning->target->is_gpu && in->planning->has_host &&
        (queries < FW_FEWEST_CPU_QUERIES || shape->dtype != FW_F32))
        return false;
    if (found->weighting == FW_AS_GIVEN)
        return !is_lone && keys >= FEWEST_PLAIN_KEYS;
    return !is_lone || fw_min(queries, keys) >= FEWEST_LONE_LINES;
}

static void try_from(finder *in, int first) {
    bool follows[REACH] = {false};
    const int second = find_second(in, first, follows);
    if (second == NONE || at(in, second)->operand_count > 2 || in->ending_at[second])
        return;
    const fw_node *weights = at(in, at(in, second)->operands[0]);
    const fw_node *queries = at(in, at(in, first)->operands[0]);
    const fw_size *extents = at(in, first)->shape.extents;
    const fw_attention_shape shape = {extents[0],
                                      extents[1],
                                      extents[2],
                                      fw_if_fixed(queries->shape.extents[2]),
                                      fw_if_fixed(at(in, second)->shape.extents[2]),
                                      queries->dtype};
    if (!fw_shape_equal(&weights->shape, &at(in, first)->shape) || weights->dtype != shape.dtype ||
        fw_size_is(shape.keys, 1) || !fw_has_attention_kernel(in->planning, &shape))
        return;
    pattern found = {first, at(in, second)->operands[0], FW_AS_GIVEN};
    find_softmax(in, found.logits, &found);
    if (!is_pointwise_up_to(in, &found, follows) || !is_worthwhile(in, &found, &shape))
        return;
    in->is_first[first] = true;
    in->ending_at[second] = fw_duplicate(in->arena, &found, sizeof found);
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

static int add_attention(const finder *in, fw_graph *graph, const fw_node *second,
                         const pattern *found) {
    const int *factors = at(in, found->first)->operands;
    const fw_size *keys = at(in, factors[1])->shape.extents, *extents = second->shape.extents;
    double scale = 1;
    const int operands[] = {
        unscaled(graph, in->renamed[factors[0]], &scale),
        fw_add_view(graph, unscaled(graph, in->renamed[factors[1]], &scale),
                    &(fw_shape){3, {keys[0], keys[2], keys[1]}},
                    (fw_size[]){fw_size_multiply(keys[1], keys[2]), fw_fixed(1), keys[2]},
                    fw_fixed(0)),
        second->operands[1], fw_add_cast(graph, in->renamed[found->logits], FW_F32)};
    const int attention =
        fw_graph_add(graph, (fw_node){FW_ATTENTION,
                                      at(in, factors[0])->dtype,
                                      {4, {extents[0], extents[1], fw_fixed(1), extents[2]}},
                                      {.weighting = found->weighting},
                                      FW_COUNT(operands),
                                      second->origin,
                                      operands});
    return fw_add_cast(graph, fw_add_reshape(graph, attention, &second->shape), FW_F32);
}

static int rewrite(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    const finder *in = state;
    /* Attention's result has been rounded already. */
    const bool rounds =
        node->op == FW_CAST && in->ending_at[at(in, number)->operands[0]] &&
        node->dtype == at(in, at(in, at(in, number)->operands[0])->operands[0])->dtype &&
        node->dtype != FW_F32;
    return in->renamed[number] = in->is_first[number] ? add_scores(graph, node)
                                 : in->ending_at[number]
                                     ? add_attention(in, graph, node, in->ending_at[number])
                                 : rounds ? fw_node_at(graph, operands[0])->operands[0]
                                          : fw_graph_add(graph, *node);
}

const fw_graph *fw_find_attention(fw_arena *arena, const fw_graph *graph,
                                  const fw_planning *planning) {
    const int count = graph->nodes.count;
    finder in = {arena,
                 planning,
                 graph,
                 fw_count_uses(arena, graph),
                 FW_NEW(arena, pattern *, count), /* NOLINT(*-sizeof-expression): of pointers */
                 FW_NEW(arena, bool, count),
                 FW_NEW(arena, int, count)};
    bool any = false;
    for (int number = 0; number < count && planning->preference <= FW_PREFER_KERNELS; number++) {
        if (at(&in, number)->op == FW_MATMUL && in.uses[number] && !in.ending_at[number])
            try_from(&in, number);
        any |= in.is_first[number];
    }
    return any ? fw_rebuild(arena, graph, rewrite, &in, NULL) : graph;
}
