#include "passes/attention_search.h"

#include <stdlib.h>

#include "graph/build.h"
#include "lower/attention.h"
#include "lower/layout.h"

enum {
    MOST_NODES = 192,
    /* Two products of fewer columns, or of one matrix, are more often a network's layers. */
    FEWEST_PLAIN_KEYS = 64,
    FEWEST_LONE_LINES = 512,
    /* How many nodes deep a gradient's hook may reach for one that comes after its first exit. */
    DEEPEST_HOISTED = 6
};

/* How a node of a pattern depends on the two sources, other than through a row's sum. */
enum { IS_INSIDE = 1, READS_SCORES = 2, READS_MIXES = 4, IS_MOVED = 8, VANISHES = 16 };

typedef struct searcher {
    fw_arena *arena;
    const fw_planning *planning;
    const fw_graph *graph;
    const int *uses;
    fw_ints *users;
    fw_attention_part *parts;
    /* Of the pattern that is being tried. */
    int *flags;
    fw_ints inside, exits;
    fw_stack stack;
} searcher;

/* An exit multiplies `read`, which has an element for each score, by `factor`. */
typedef struct contraction {
    int read;
    fw_factor factor;
    bool sums_keys;
} contraction;

static const fw_node *at(const searcher *in, int number) {
    return fw_node_at(in->graph, number);
}

/* Takes in what follows from a source. Fails if anything but a matmul leads out. */
static bool spread_from(searcher *in, int source) {
    int next = in->inside.count;
    FW_PUSH(in->arena, in->inside, source);
    for (in->flags[source] = IS_INSIDE; next < in->inside.count; next++) {
        const int number = in->inside.items[next];
        if (in->users[number].count != in->uses[number] || in->parts[number].pattern ||
            next > MOST_NODES)
            return false;
        for (int i = 0; i < in->users[number].count; i++) {
            const int user = in->users[number].items[i];
            const fw_op op = at(in, user)->op;
            if (op == FW_MATMUL) {
                fw_ints_include(in->arena, &in->exits, user);
            } else if (op != FW_VIEW && op != FW_PEAK && op != FW_SUM_EXP && op != FW_SUM &&
                       (!fw_is_pointwise(op) || op == FW_CHECKED)) {
                return false;
            } else if (!in->flags[user]) {
                in->flags[user] = IS_INSIDE;
                FW_PUSH(in->arena, in->inside, user);
            }
        }
    }
    return true;
}

static int compare_numbers(const void *a, const void *b) {
    return *(const int *)a - *(const int *)b;
}

static fw_indexes indexes_of(const searcher *in, const fw_size *extents) {
    return (fw_indexes){in->arena,  in->planning->ranges, extents[1],
                        extents[2], extents[0],           .interned.arena = in->arena};
}

static fw_shape shape_of(const searcher *in, fw_factor factor) {
    const fw_size *extents = at(in, factor.node)->shape.extents;
    return (fw_shape){
        3, {extents[0], extents[1 + factor.is_transposed], extents[2 - factor.is_transposed]}};
}

/* Where the factor's elements lie in the node under its views. */
static int index_under(const searcher *in, fw_indexes *indexes, fw_factor factor) {
    return fw_index_under_views(indexes, in->graph, factor.node,
                                fw_index_in_matrices(indexes, factor.is_transposed));
}

static bool are_same(const searcher *in, fw_factor a, fw_factor b) {
    const fw_shape shape = shape_of(in, a), other = shape_of(in, b);
    fw_indexes indexes = indexes_of(in, shape.extents);
    return fw_shape_equal(&shape, &other) &&
           fw_under_views(in->graph, a.node) == fw_under_views(in->graph, b.node) &&
           index_under(in, &indexes, a) == index_under(in, &indexes, b);
}

static bool read_exit(const searcher *in, int number, const fw_node *scores, contraction *found) {
    const fw_node *matmul = at(in, number);
    const bool is_right = !in->flags[matmul->operands[0]];
    const int own = matmul->operands[is_right], other = matmul->operands[!is_right];
    if (matmul->operand_count > 2 || in->flags[other] || in->parts[number].pattern ||
        at(in, own)->dtype != at(in, scores->operands[0])->dtype)
        return false;
    for (int is_transposed = 0; is_transposed < 2; is_transposed++) {
        const fw_factor read = {own, is_transposed};
        const fw_shape shape = shape_of(in, read);
        fw_indexes indexes = indexes_of(in, shape.extents);
        *found = (contraction){
            fw_under_views(in->graph, own), {other, is_right}, is_right == is_transposed};
        if (fw_shape_equal(&shape, &scores->shape) &&
            fw_size_equal(fw_node_elements(in->graph, found->read), fw_shape_elements(&shape)) &&
            index_under(in, &indexes, read) == fw_index_in_matrices(&indexes, false))
            return true;
    }
    return false;
}

/* The matmul of the scores' shape that the pattern reads beside them, if there is just one. */
static int find_mixes(const searcher *in, const fw_node *scores) {
    int found = FW_ABSENT;
    for (int n = 1; n < in->inside.count; n++) {
        const fw_node *node = at(in, in->inside.items[n]);
        for (int i = 0; i < node->operand_count; i++) {
            const int read = fw_under_roundings(in->graph, node->operands[i]);
            const fw_node *matmul = at(in, read);
            if (in->flags[read] || matmul->op != FW_MATMUL || matmul->operand_count > 2 ||
                !fw_shape_equal(&matmul->shape, &scores->shape) ||
                at(in, matmul->operands[0])->dtype != at(in, scores->operands[0])->dtype)
                continue;
            if (found != FW_ABSENT && found != read)
                return FW_ABSENT;
            found = read;
        }
    }
    return found;
}

/* Looks for a sum of a softmax's weights times the mixes. */
static void find_centers(const searcher *in, fw_pattern *found) {
    for (int n = 0; n < in->inside.count; n++) {
        const int sum = in->inside.items[n];
        const int terms =
            at(in, sum)->op == FW_SUM ? fw_terms_of_rows(&in->stack, sum, FW_SUM) : FW_ABSENT;
        const fw_node *product =
            terms == FW_ABSENT ? NULL : at(in, fw_under_roundings(in->graph, terms));
        for (int i = 0; product && product->op == FW_MUL && i < 2; i++) {
            const fw_softmax softmax = fw_find_softmax(&in->stack, product->operands[!i]);
            if (fw_under_roundings(in->graph, product->operands[i]) == found->mixes &&
                softmax.weighting != FW_AS_GIVEN && at(in, sum)->dtype == FW_F32) {
                found->softmax = softmax;
                found->centers = sum;
            }
        }
    }
}

/* Whether the node is zero wherever the softmax is, if all is finite. */
static bool vanishes(const searcher *in, const fw_node *node) {
    bool is_zero[3] = {false};
    for (int i = 0; i < node->operand_count; i++) {
        const fw_node *read =
            at(in, fw_under_roundings(in->graph, fw_under_views(in->graph, node->operands[i])));
        is_zero[i] = in->flags[node->operands[i]] & VANISHES ||
                     (read->op == FW_CONSTANT && read->attributes.value.real == 0);
    }
    switch (node->op) {
    case FW_VIEW:
    case FW_CAST:
    case FW_NEG:
    case FW_DIV:
        return is_zero[0];
    case FW_MUL:
        return is_zero[0] || is_zero[1];
    case FW_ADD:
    case FW_SUB:
        return is_zero[0] && is_zero[1];
    default:
        return node->op == FW_WHERE && is_zero[1] && is_zero[2];
    }
}

/* Fails at a reduction that attention does not make itself. */
static bool set_flags(searcher *in, const fw_pattern *found) {
    qsort(in->inside.items, (size_t)in->inside.count, sizeof(int), compare_numbers);
    for (int n = 0; n < in->inside.count; n++) {
        const int number = in->inside.items[n];
        const fw_node *node = at(in, number);
        int *flags = &in->flags[number];
        if (node->op == FW_MATMUL) {
            *flags |= number == found->scores ? READS_SCORES : READS_MIXES;
        } else if (!fw_is_reduce(node->op)) {
            for (int i = 0; i < node->operand_count; i++)
                *flags |= in->flags[node->operands[i]] & ~VANISHES;
            if (*flags != IS_INSIDE && node->op == FW_VIEW && !fw_is_reshape(in->graph, node))
                *flags |= IS_MOVED;
            if (number == found->softmax.result || vanishes(in, node))
                *flags |= VANISHES;
        } else if (number != found->softmax.peak && number != found->softmax.total &&
                   number != found->centers) {
            return false;
        }
    }
    return true;
}

static bool reads_own_score(const searcher *in, int number) {
    return (in->flags[number] & ~VANISHES) == (IS_INSIDE | READS_SCORES);
}

/* Whether the node can be made as soon as those before `first` are. */
static bool can_hoist(const searcher *in, int number, int first, int depth) {
    const fw_node *node = at(in, number);
    if (number < first || in->flags[number])
        return true;
    bool can = depth > 0 && (fw_is_pointwise(node->op) || node->op == FW_VIEW ||
                             node->op == FW_CONSTANT || node->op == FW_SIZE || node->op == FW_IOTA);
    for (int i = 0; can && i < node->operand_count; i++)
        can = can_hoist(in, node->operands[i], first, depth - 1);
    return can;
}

static bool is_ready_at(const searcher *in, int first) {
    for (int n = 0; n < in->inside.count; n++) {
        const fw_node *node = at(in, in->inside.items[n]);
        for (int i = 0; i < node->operand_count; i++)
            if (!can_hoist(in, node->operands[i], first, DEEPEST_HOISTED))
                return false;
    }
    return true;
}

/* Checks an exit against the pattern, which learns from it what is weighted. */
static bool fits(const searcher *in, fw_pattern *found, const contraction *exit,
                 fw_exit_kind kind) {
    const fw_factor factors[] = {found->values, found->gradients, found->keys, found->queries};
    const bool has_softmax = found->softmax.weighting != FW_AS_GIVEN;
    int *read = kind < FW_GIVES_QUERY_GRADIENT ? &found->weights : &found->slopes;
    if ((*read != FW_ABSENT && *read != exit->read) || !are_same(in, exit->factor, factors[kind]))
        return false;
    *read = exit->read;
    /* Kernels skip the blocks that have no weights. */
    if (kind >= FW_GIVES_QUERY_GRADIENT)
        return !(in->flags[*read] & IS_MOVED) && (!has_softmax || in->flags[*read] & VANISHES);
    return reads_own_score(in, *read) &&
           (!has_softmax || fw_under_roundings(in->graph, *read) == found->softmax.result);
}

static bool is_worthwhile(const searcher *in, const fw_pattern *found) {
    const fw_size *extents = in->stack.extents;
    const fw_attention_shape shape = {extents[0],
                                      extents[1],
                                      extents[2],
                                      fw_if_fixed(shape_of(in, found->queries).extents[2]),
                                      fw_if_fixed(shape_of(in, found->values).extents[2]),
                                      at(in, found->queries.node)->dtype};
    const fw_sizes sizes = in->planning->ranges.high;
    const int64_t queries = fw_size_at(shape.queries, sizes), keys = fw_size_at(shape.keys, sizes);
    const bool is_lone = fw_size_is(shape.matrices, 1);
    if (fw_size_is(shape.keys, 1) ||
        !fw_has_attention_kernel(in->planning, &shape, found->mixes != FW_ABSENT))
        return false;
    if (!in->planning->target->is_gpu && in->planning->has_host &&
        (queries < FW_FEWEST_CPU_QUERIES || shape.dtype != FW_F32))
        return false;
    if (found->softmax.weighting == FW_AS_GIVEN)
        return !is_lone && keys >= FEWEST_PLAIN_KEYS;
    return !is_lone || fw_min(queries, keys) >= FEWEST_LONE_LINES;
}

/* Finds the values, and with gradients all else that they add. */
static bool find_sources(searcher *in, fw_pattern *found, bool has_gradients) {
    const fw_node *scores = at(in, found->scores);
    if (!spread_from(in, found->scores) || !in->exits.count)
        return false;
    if (!has_gradients) {
        contraction exit;
        if (in->exits.count > 1 || !read_exit(in, in->exits.items[0], scores, &exit) ||
            !exit.sums_keys)
            return false;
        found->values = exit.factor;
        found->softmax = fw_find_softmax(&in->stack, exit.read);
        return true;
    }
    found->mixes = find_mixes(in, scores);
    if (found->mixes == FW_ABSENT || !spread_from(in, found->mixes))
        return false;
    found->gradients = (fw_factor){at(in, found->mixes)->operands[0], false};
    found->values = (fw_factor){at(in, found->mixes)->operands[1], true};
    find_centers(in, found);
    return true;
}

static bool try_pattern(searcher *in, int number, bool has_gradients) {
    const fw_node *scores = at(in, number);
    fw_pattern found = {number,
                        FW_ABSENT,
                        {scores->operands[0], false},
                        {scores->operands[1], true},
                        .softmax = {FW_AS_GIVEN, number, FW_ABSENT, FW_ABSENT, FW_ABSENT},
                        FW_ABSENT,
                        FW_ABSENT,
                        FW_ABSENT};
    while (in->inside.count)
        in->flags[in->inside.items[--in->inside.count]] = 0;
    in->exits.count = 0;
    in->stack.extents = scores->shape.extents;
    if (!find_sources(in, &found, has_gradients) || !is_worthwhile(in, &found) ||
        !set_flags(in, &found) || !reads_own_score(in, found.softmax.logits))
        return false;
    fw_attention_part *exits = FW_NEW(in->arena, fw_attention_part, in->exits.count);
    int first_gradient = in->graph->nodes.count;
    for (int i = 0; i < in->exits.count; i++) {
        contraction exit;
        if (!read_exit(in, in->exits.items[i], scores, &exit))
            return false;
        const fw_exit_kind kind = in->flags[exit.read] & READS_MIXES
                                      ? FW_GIVES_KEY_GRADIENT - exit.sums_keys
                                      : FW_GIVES_VALUE_GRADIENT - exit.sums_keys;
        if (!fits(in, &found, &exit, kind))
            return false;
        exits[i] = (fw_attention_part){NULL, true, exit.factor.is_transposed, kind};
        if (kind != FW_GIVES_RESULT)
            first_gradient = (int)fw_min(first_gradient, in->exits.items[i]);
    }
    if (has_gradients && (found.slopes == FW_ABSENT || !is_ready_at(in, first_gradient)))
        return false;
    const fw_pattern *kept = fw_duplicate(in->arena, &found, sizeof found);
    for (int i = 0; i < in->inside.count; i++)
        in->parts[in->inside.items[i]].pattern = kept;
    for (int i = 0; i < in->exits.count; i++) {
        exits[i].pattern = kept;
        in->parts[in->exits.items[i]] = exits[i];
    }
    return true;
}

const fw_attention_part *fw_search_attention(fw_arena *arena, const fw_graph *graph,
                                             const fw_planning *planning) {
    const int count = graph->nodes.count;
    searcher in = {arena,
                   planning,
                   graph,
                   fw_count_uses(arena, graph),
                   FW_NEW(arena, fw_ints, count),
                   FW_NEW(arena, fw_attention_part, count),
                   FW_NEW(arena, int, count),
                   .stack = {arena, graph, planning->ranges}};
    for (int number = 0; number < count; number++)
        for (int i = 0; in.uses[number] && i < at(&in, number)->operand_count; i++)
            FW_PUSH(arena, in.users[at(&in, number)->operands[i]], number);
    bool any = false;
    for (int number = 0; number < count; number++)
        if (at(&in, number)->op == FW_MATMUL && in.uses[number])
            any |= try_pattern(&in, number, true) || try_pattern(&in, number, false);
    return any ? in.parts : NULL;
}
