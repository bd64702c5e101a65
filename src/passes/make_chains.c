/* Gives each convolution and matmul to a chain, a row network or the library, and each pool to a
 * chain or to the map-and-reduce skeleton. */
#include <math.h>

#include "graph/build.h"
#include "passes/chains.h"
#include "passes/passes.h"

typedef struct choice {
    int node, source, external;
    bool for_library;
} choice;

typedef struct maker {
    fw_arena *arena, *scratch;
    const fw_graph *graph;
    fw_batches batches;
    const fw_chain_rules *rules;
    FW_LIST(choice) choices;
    int *choice_of; /* for a choice node, its place in `choices` */
    bool *needed, *is_layer;
    bool has_layers;
} maker;

/* Each side of a choice leads by first operands to what it stands for. */
static int origin_of(const fw_graph *graph, int number, bool is_ours) {
    for (const fw_node *node = fw_node_at(graph, number);
         is_ours ? !fw_starts_chain(node->op) : node->op != FW_EXTERNAL;
         node = fw_node_at(graph, number)) {
        if (!node->operand_count || node->op == FW_CHOICE)
            fw_throw(FW_INVALID, "choice: a side does not lead to a product or an external node");
        number = node->operands[0];
    }
    return number;
}

static void list_choices(maker *in) {
    in->choice_of = FW_NEW(in->arena, int, in->graph->nodes.count);
    for (int number = 0; number < in->graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(in->graph, number);
        if (node->op != FW_CHOICE)
            continue;
        in->choice_of[number] = in->choices.count;
        FW_PUSH(in->arena, in->choices,
                ((choice){number, origin_of(in->graph, node->operands[0], true),
                          origin_of(in->graph, node->operands[1], false), false}));
    }
}

/* An external node that a choice offers has no effect, so it goes unless it is chosen. */
static void mark_needed(maker *in) {
    const fw_graph *graph = in->graph;
    bool *offered = FW_NEW(in->arena, bool, graph->nodes.count);
    bool *needed = in->needed = FW_NEW(in->arena, bool, graph->nodes.count);
    for (int i = 0; i < in->choices.count; i++)
        offered[in->choices.items[i].external] = true;
    for (int i = 0; i < graph->outputs.count; i++)
        needed[graph->outputs.items[i]] = true;
    for (int number = graph->nodes.count - 1; number >= 0; number--) {
        const fw_node *node = fw_node_at(graph, number);
        int owner = node->op == FW_RESULT ? node->operands[0] : number;
        needed[number] |= node->op == FW_INPUT || node->op == FW_WRITE || fw_is_draw(node->op) ||
                          (fw_ops[node->op].class == FW_CLASS_HOST && !offered[owner]);
        for (int i = 0; needed[number] && i < node->operand_count; i++)
            needed[node->operands[i]] |=
                node->op != FW_CHOICE || i == in->choices.items[in->choice_of[number]].for_library;
    }
}

static int settle(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    const maker *in = state;
    if (!in->needed[number])
        return FW_DROPPED;
    if (in->is_layer[number])
        node->op = FW_LAYER;
    return node->op == FW_CHOICE ? operands[in->choices.items[in->choice_of[number]].for_library]
                                 : fw_graph_add(graph, *node);
}

typedef struct reshaping {
    const maker *maker;
    const fw_graph *graph;
    const fw_chain **reduced; /* for a node that is the only user of a chain */
    bool *expands;
    bool changed;
} reshaping;

static int reshape_pools(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    (void)operands;
    reshaping *in = state;
    int rewritten = in->expands[number] ? fw_expand_pool(graph, node) : -1;
    const fw_chain *chain = in->reduced[number];
    if (chain && chain->is_matmul) {
        rewritten = fw_split_row_reduction(graph, node, chain->levels, in->maker->batches);
    } else if (chain) {
        const fw_level *level = fw_last_level(chain);
        int operand = fw_node_at(in->graph, number)->operands[0];
        rewritten =
            fw_split_reduction(graph, node, level, fw_find_ordered(&level->nodes, operand)->order,
                               in->maker->batches, in->maker->rules->fewest_elements);
    }
    in->changed |= rewritten >= 0;
    return rewritten >= 0 ? rewritten : fw_graph_add(graph, *node);
}

static bool ends_in_reduction(const fw_graph *graph, const fw_found_chain *found) {
    const fw_node *source = fw_node_at(graph, fw_level_source(fw_last_level(&found->chain)));
    const fw_node *user = found->sole_user < 0 ? NULL : fw_node_at(graph, found->sole_user);
    return user && fw_is_reduce(user->op) && user->dtype == source->dtype &&
           found->chain.level_count < FW_MAX_LEVELS;
}

/* Returns whether the graph changed, so that its chains must be found again. */
static bool fit_pools(const maker *in, fw_chained *made, bool splits, fw_ints *followed) {
    const fw_graph *graph = made->graph;
    reshaping pass = {in, graph, FW_NEW(in->arena, const fw_chain *, graph->nodes.count),
                      FW_NEW(in->arena, bool, graph->nodes.count), false};
    const int *uses = fw_count_uses(in->arena, graph);
    for (int number = 0; number < graph->nodes.count && !splits; number++)
        pass.expands[number] = uses[number] && fw_is_pool(fw_node_at(graph, number)->op);
    for (int i = 0; i < made->chains.count; i++) {
        const fw_found_chain *found = &made->chains.items[i];
        for (int level = 1; level < found->chain.level_count; level++)
            pass.expands[fw_level_source(&found->chain.levels[level])] = false;
        if (splits && ends_in_reduction(graph, found))
            pass.reduced[found->sole_user] = &found->chain;
    }
    bool any = false;
    for (int number = 0; number < graph->nodes.count; number++)
        any = any || pass.expands[number] || pass.reduced[number];
    if (!any)
        return false;
    fw_ints renamed = *followed;
    renamed.items = fw_duplicate(in->arena, renamed.items, (size_t)renamed.count * sizeof(int));
    const fw_graph *fitted = fw_rebuild(in->arena, graph, reshape_pools, &pass, &renamed);
    if (pass.changed) {
        *followed = renamed;
        made->graph = fw_simplify(in->arena, fitted, followed);
        made->chains = fw_find_chains(in->arena, in->scratch, made->graph, in->batches, in->rules);
    }
    return pass.changed;
}

static int count_levels(const fw_chained *made) {
    int levels = 0;
    for (int i = 0; i < made->chains.count; i++)
        levels += made->chains.items[i].chain.level_count;
    return levels;
}

/* A reduction stays whole unless some chain takes the pool that it would be split into. */
static void split_reductions(const maker *in, fw_chained *made, fw_ints *followed) {
    fw_chained split = *made;
    fw_ints renamed = *followed;
    if (fit_pools(in, &split, true, &renamed) && count_levels(&split) > count_levels(made)) {
        *made = split;
        *followed = renamed;
    }
}

/* Settles the choices as they stand. `sources` gets the new number of each one's. */
static fw_chained attempt(maker *in, fw_ints *sources) {
    *sources = (fw_ints){0};
    for (int i = 0; i < in->choices.count; i++)
        FW_PUSH(in->arena, *sources, in->choices.items[i].source);
    mark_needed(in);
    fw_arena_clear(in->scratch);
    const fw_graph *settled = fw_rebuild(in->scratch, in->graph, settle, in, sources);
    if (in->rules->preference == FW_PREFER_FASTER)
        settled = fw_move_product_sums(in->scratch, settled, in->batches, sources);
    if (in->has_layers)
        settled = fw_split_batch_sums(in->scratch, settled, sources);
    fw_chained made = {.graph = fw_simplify(in->arena, settled, sources)};
    made.chains = fw_find_chains(in->arena, in->scratch, made.graph, in->batches, in->rules);
    split_reductions(in, &made, sources);
    while (fit_pools(in, &made, false, sources))
        continue;
    return made;
}

static double layer_time(const maker *in, const choice *offer, bool is_lone) {
    const fw_node *source = fw_node_at(in->graph, offer->source);
    fw_preference preference = in->rules->preference;
    if (source->op != FW_MATMUL ||
        (preference != FW_PREFER_FASTER && preference != FW_PREFER_NETWORKS))
        return INFINITY;
    double time = in->rules->layer_time(in->rules->target, in->graph, offer->source, in->batches,
                                        is_lone && preference == FW_PREFER_FASTER);
    return preference == FW_PREFER_NETWORKS && !isinf(time) ? 0 : time;
}

/* Marks a matmul that is to be a layer. Returns NULL unless the library is to do it. */
static const char *decide(maker *in, const fw_graph *graph, const fw_found_chain *found,
                          const choice *offer, bool is_lone) {
    const fw_chain_rules *rules = in->rules;
    bool allows_tf32 = fw_node_at(in->graph, offer->node)->attributes.allows_tf32;
    bool spares_accuracy = found->chain.is_matmul && allows_tf32;
    double own = spares_accuracy ? INFINITY : found->time;
    double library =
        rules->library_time(rules->target, graph, in->batches, &found->whole, allows_tf32);
    if (!(spares_accuracy && is_lone) && layer_time(in, offer, is_lone) < fmin(own, library)) {
        in->is_layer[offer->source] = in->has_layers = true;
        return NULL;
    }
    if (spares_accuracy)
        return "a matrix product stays with the vendor's library where TF32 is allowed";
    if (found->chain.is_matmul && rules->no_contraction)
        return rules->no_contraction;
    if (isinf(own))
        return "no kernel takes this shape, so it stays with the vendor's library";
    if (rules->preference == FW_PREFER_LIBRARY ||
        (rules->preference == FW_PREFER_FASTER && library < own))
        return "the vendor's library is expected to be faster at this shape";
    return NULL;
}

static bool has_chains(const fw_graph *graph) {
    for (int number = 0; number < graph->nodes.count; number++) {
        fw_op op = fw_node_at(graph, number)->op;
        if (op == FW_CHOICE || fw_needs_chain(op))
            return true;
    }
    return false;
}

fw_chained fw_make_chains(fw_arena *arena, fw_arena *scratch, const fw_graph *graph,
                          fw_batches batches, const fw_chain_rules *rules) {
    const char **reasons = FW_NEW(arena, const char *, graph->nodes.count);
    if (!has_chains(graph))
        return (fw_chained){.graph = fw_simplify(arena, graph, NULL), .reasons = reasons};
    maker in = {
        .arena = arena, .scratch = scratch, .graph = graph, .batches = batches, .rules = rules};
    in.is_layer = FW_NEW(arena, bool, graph->nodes.count);
    list_choices(&in);
    fw_ints sources;
    fw_chained made = attempt(&in, &sources);
    int small_matmuls = 0;
    for (int i = 0; i < in.choices.count; i++)
        small_matmuls += !isinf(layer_time(&in, &in.choices.items[i], false));
    bool any_for_library = false;
    for (int i = 0; i < in.choices.count; i++) {
        choice *offer = &in.choices.items[i];
        const char *reason = NULL;
        for (int c = 0; c < made.chains.count; c++)
            if (fw_level_source(made.chains.items[c].chain.levels) == sources.items[i])
                reason = decide(&in, made.graph, &made.chains.items[c], offer, small_matmuls < 2);
        reasons[fw_node_at(graph, offer->external)->attributes.value.integer] = reason;
        any_for_library |= offer->for_library = reason;
    }
    if (any_for_library || in.has_layers)
        made = attempt(&in, &sources);
    for (int i = 0; i < made.chains.count; i++)
        if (isinf(made.chains.items[i].time))
            fw_throw(FW_INVALID,
                     "a convolution or a matmul is too large for a kernel, or the device has none");
    made.reasons = reasons;
    return made;
}
