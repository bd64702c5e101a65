/* An epilogue can pool, and no other group can. So reductions become pools where an epilogue would
 * take them, and the pools that none takes become other nodes. */
#include "graph/build.h"
#include "lower/layout.h"
#include "passes/passes.h"
#include "passes/pools.h"

/* A reduction over space leaves a GPU's thread this many elements, and a CPU this many in all. */
enum { ELEMENTS_FOR_A_THREAD = 16, ELEMENTS_FOR_A_CPU = 1 << 15 };
enum { FEWEST_POOLED_CLASSES = 2048 };

typedef struct rewriting {
    const fw_planning *planning;
    const fw_graph *graph;
    const fw_group **follows;  /* for a reduction that is to be cut, the group that it reduces */
    bool *expands, *is_stored; /* the latter by a product */
    bool changed, are_softmaxes;
} rewriting;

static int split_reduction(const rewriting *in, fw_graph *graph, int number, const fw_node *node) {
    const fw_group *group = in->follows[number];
    const fw_target *target = in->planning->target;
    const fw_level *level = fw_last_level(group);
    if (in->are_softmaxes)
        return fw_split_row_softmax(graph, node, group->levels, in->planning->ranges);
    if (fw_node_at(in->graph, group->anchor)->op == FW_MATMUL)
        return fw_split_row_reduction(graph, node, group->levels, in->planning->ranges);
    const int64_t threads = (int64_t)target->multiprocessors * target->threads_per_multiprocessor;
    const int operand = fw_node_at(in->graph, number)->operands[0];
    return fw_split_reduction(
        graph, node, level, fw_find_ordered(&level->nodes, operand)->order, in->planning->ranges,
        target->is_gpu ? threads * ELEMENTS_FOR_A_THREAD : ELEMENTS_FOR_A_CPU);
}

static int rewrite(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    (void)operands;
    rewriting *in = state;
    const int rewritten =
        in->follows[number] ? split_reduction(in, graph, number, node)
        : in->expands[number]
            ? fw_expand_pool(graph, node, in->planning->target,
                             in->is_stored[fw_under_widenings(
                                 in->graph, *fw_node_at(in->graph, number)->operands)])
            : -1;
    in->changed |= rewritten >= 0;
    return rewritten >= 0 ? rewritten : fw_graph_add(graph, *node);
}

static rewriting start(const fw_pass_context *context, const fw_graph *graph) {
    return (rewriting){context->planning,
                       graph,
                       FW_NEW(context->arena, const fw_group *, graph->nodes.count),
                       FW_NEW(context->arena, bool, graph->nodes.count),
                       FW_NEW(context->arena, bool, graph->nodes.count),
                       .changed = false};
}

/* Returns whether the graph changed, in which case its groups have been found again. */
static bool apply(const fw_pass_context *context, rewriting *pass, fw_grouping *grouping) {
    bool any = false;
    for (int number = 0; number < pass->graph->nodes.count; number++)
        any = any || pass->expands[number] || pass->follows[number];
    if (!any)
        return false;
    fw_ints products = grouping->products;
    products.items =
        fw_duplicate(context->arena, products.items, (size_t)products.count * sizeof(int));
    const fw_graph *rewritten = fw_rebuild(context->arena, pass->graph, rewrite, pass, &products);
    if (pass->changed) {
        grouping->graph = fw_simplify(context->arena, rewritten, &products);
        grouping->products = products;
        fw_find_epilogues(context, grouping);
    }
    return pass->changed;
}

static bool ends_in_reduction(const fw_graph *graph, const fw_found_group *found) {
    const fw_node *source = fw_node_at(graph, fw_level_source(fw_last_level(&found->group)));
    const fw_node *user = found->sole_user < 0 ? NULL : fw_node_at(graph, found->sole_user);
    return user && fw_is_reduce(user->op) && user->dtype == source->dtype &&
           found->group.level_count < FW_MAX_LEVELS;
}

static int count_levels(const fw_grouping *grouping) {
    int levels = 0;
    for (int i = 0; i < grouping->groups.count; i++)
        levels += grouping->groups.items[i].group.level_count;
    return levels;
}

/* The reductions stay whole unless some epilogue takes a pool that they would be cut into. */
void fw_pool_reductions(const fw_pass_context *context, fw_grouping *grouping) {
    rewriting pass = start(context, grouping->graph);
    for (int i = 0; i < grouping->groups.count; i++) {
        const fw_found_group *found = &grouping->groups.items[i];
        if (ends_in_reduction(grouping->graph, found))
            pass.follows[found->sole_user] = &found->group;
    }
    fw_grouping pooled = *grouping;
    if (apply(context, &pass, &pooled) && count_levels(&pooled) > count_levels(grouping))
        *grouping = pooled;
}

static bool takes_all_softmax_pools(fw_arena *arena, const fw_grouping *grouping) {
    const fw_graph *graph = grouping->graph;
    const int *uses = fw_count_uses(arena, graph);
    int left = 0;
    for (int number = 0; number < graph->nodes.count; number++)
        left += uses[number] && fw_node_at(graph, number)->op == FW_SOFTMAX_POOL;
    for (int i = 0; i < grouping->groups.count; i++)
        left -= fw_pools_softmax(graph, &grouping->groups.items[i].group);
    return left == 0;
}

/* A cross-entropy picks from its logits, and reads them whole only for their softmax's sums. */
void fw_pool_softmaxes(const fw_pass_context *context, fw_grouping *grouping) {
    const fw_graph *graph = grouping->graph;
    if (!context->planning->target->is_gpu)
        return;
    rewriting pass = start(context, graph);
    pass.are_softmaxes = true;
    const fw_group **group_of = FW_NEW(context->arena, const fw_group *, graph->nodes.count);
    bool *is_picked = FW_NEW(context->arena, bool, graph->nodes.count);
    for (int i = 0; i < grouping->groups.count; i++) {
        const fw_group *group = &grouping->groups.items[i].group;
        if (group->level_count == 1 && fw_node_at(graph, group->anchor)->op == FW_MATMUL &&
            group->levels->channels >= FEWEST_POOLED_CLASSES && !group->levels->unshuffle)
            for (int r = 0; r < group->levels->results.count; r++)
                group_of[group->levels->results.items[r].node] = group;
    }
    for (int number = 0; number < graph->nodes.count; number++)
        if (fw_node_at(graph, number)->op == FW_GATHER)
            is_picked[fw_node_at(graph, number)->operands[0]] = true;
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        if ((node->op != FW_PEAK && node->op != FW_SUM_EXP) || node->dtype != FW_F32)
            continue;
        const int logits = fw_under_widenings(graph, node->operands[0]);
        pass.follows[number] = is_picked[logits] ? group_of[logits] : NULL;
    }
    fw_grouping pooled = *grouping;
    if (apply(context, &pass, &pooled) && takes_all_softmax_pools(context->arena, &pooled))
        *grouping = pooled;
}

/* Groups are found again after each round, and may then leave further pools. */
void fw_expand_pools(const fw_pass_context *context, fw_grouping *grouping) {
    for (bool changed = true; changed;) {
        const fw_graph *graph = grouping->graph;
        rewriting pass = start(context, graph);
        const int *uses = fw_count_uses(context->arena, graph);
        for (int number = 0; number < graph->nodes.count; number++)
            pass.expands[number] = uses[number] && fw_is_pool(fw_node_at(graph, number)->op);
        for (int i = 0; i < grouping->groups.count; i++) {
            const fw_group *group = &grouping->groups.items[i].group;
            const fw_ordered_list *results = &fw_last_level(group)->results;
            for (int r = 0; r < results->count; r++)
                pass.is_stored[fw_under_widenings(graph, results->items[r].node)] = true;
            for (int level = 1; level < group->level_count; level++)
                pass.expands[fw_level_source(&group->levels[level])] = false;
        }
        changed = apply(context, &pass, grouping);
    }
}
