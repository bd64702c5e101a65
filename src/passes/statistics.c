/* Gives a product's kernel the sums or the moments of its result's channels, where that is faster
 * than a pass over the result: a batch or group norm's statistics, a mean over space, or the
 * gradient of a bias. */
#include <math.h>

#include "graph/build.h"
#include "lower/layout.h"
#include "passes/products.h"

/* With fewer, the partial states are about as large as the terms. */
enum { FEWEST_ROWS = 32 };

bool fw_reduces_runs(const fw_graph *graph, const fw_node *reduction, int64_t columns,
                     fw_statistics *found) {
    const fw_shape *shape = &fw_node_at(graph, reduction->operands[0])->shape;
    /* Of the axes after the reduced ones, of those, and of the axes before. */
    fw_size parts[] = {fw_fixed(1), fw_fixed(1), fw_fixed(1)};
    int part = 0;
    for (int64_t axis = shape->rank - 1; axis >= 0; axis--) {
        if (fw_size_is(shape->extents[axis], 1))
            continue;
        part += (reduction->attributes.axes >> axis & 1) != part % 2;
        if (part == FW_COUNT(parts))
            return false;
        parts[part] = fw_size_multiply(parts[part], shape->extents[axis]);
    }
    found->columns = columns;
    found->rows = parts[1];
    found->runs = parts[2];
    return fw_size_is(parts[0], columns);
}

/* A group takes the reductions that share one state. */
static void add_statistic(const fw_pass_context *context, const fw_graph *graph, int number,
                          fw_group *group) {
    const fw_node *node = fw_node_at(graph, number);
    fw_statistics *own = &group->statistics;
    fw_statistics found = {fw_under_widenings(graph, node->operands[0]),
                           .keeps_moments = node->op != FW_SUM};
    if (!fw_reduces_runs(graph, node, group->levels->channels, &found) ||
        fw_size_at(found.rows, context->planning->ranges.low) < FEWEST_ROWS)
        return;
    if (!own->nodes.count)
        *own = found;
    if (own->terms == found.terms && own->keeps_moments == found.keeps_moments &&
        fw_size_equal(own->rows, found.rows))
        FW_PUSH(context->arena, own->nodes, number);
}

/* Keeps the statistics if they pay. The group's bid then counts the pass that they save. */
static void weigh(const fw_planning *planning, const fw_graph *graph, fw_found_group *found) {
    const fw_offer offer = {planning, graph, &found->group, .whole = &found->whole};
    const fw_node *terms = fw_node_at(graph, found->group.statistics.terms);
    const double bytes =
        (double)fw_size_at(fw_shape_elements(&terms->shape), fw_usual_sizes(planning->ranges)) *
        fw_dtypes[terms->dtype].bytes;
    const double cost =
        found->group.skeleton->cost(&offer) - fw_pass_time(planning->target, bytes, 0);
    if (cost < (planning->preference == FW_PREFER_FASTER ? found->bid.cost : INFINITY))
        found->bid.cost = cost;
    else
        found->group.statistics = (fw_statistics){0};
}

/* If the same rows are summed in another way too, as in a norm's gradient, the pass stays. */
static void drop_where_a_pass_stays(fw_arena *arena, const fw_graph *graph, const int *uses,
                                    fw_group **group_of) {
    fw_group **follows =
        fw_duplicate(arena, group_of, (size_t)graph->nodes.count * sizeof(fw_group *));
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        const bool keeps_places = fw_is_pointwise(node->op) || fw_is_reshape(graph, node);
        for (int i = 0; keeps_places && !group_of[number] && i < node->operand_count; i++)
            if (!follows[number] || (follows[node->operands[i]] &&
                                     follows[node->operands[i]]->anchor > follows[number]->anchor))
                follows[number] = follows[node->operands[i]];
        fw_group *group = uses[number] && node->op == FW_SUM ? follows[node->operands[0]] : NULL;
        fw_statistics found = {0};
        if (group && !group->statistics.keeps_moments &&
            fw_ints_find(&group->statistics.nodes, number) < 0 &&
            fw_reduces_runs(graph, node, group->levels->channels, &found) &&
            fw_size_equal(found.rows, group->statistics.rows))
            group->statistics = (fw_statistics){0};
    }
}

void fw_find_statistics(const fw_pass_context *context, fw_grouping *grouping) {
    const fw_graph *graph = grouping->graph;
    fw_group **group_of = FW_NEW(context->arena, fw_group *, graph->nodes.count);
    const int *uses = fw_count_uses(context->arena, graph);
    for (int i = 0; i < grouping->groups.count; i++) {
        fw_group *group = &grouping->groups.items[i].group;
        const fw_ordered_list *nodes = &group->levels->nodes;
        if (!group->skeleton || !group->skeleton->takes_statistics || group->level_count > 1 ||
            group->levels->channels < 2 || group->levels->unshuffle)
            continue;
        for (int n = 0; n < nodes->count; n++)
            if (nodes->items[n].order == FW_CHANNELS_LAST || fw_level_positions(group->levels) == 1)
                group_of[nodes->items[n].node] = group;
    }
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        if (!uses[number] || node->dtype != FW_F32 ||
            (node->op != FW_SUM && node->op != FW_CENTER && node->op != FW_SPREAD))
            continue;
        const int terms = fw_under_widenings(graph, node->operands[0]);
        if (group_of[terms] && fw_dtypes[fw_node_at(graph, terms)->dtype].floating)
            add_statistic(context, graph, number, group_of[terms]);
    }
    drop_where_a_pass_stays(context->arena, graph, uses, group_of);
    for (int i = 0; i < grouping->groups.count; i++) {
        fw_found_group *found = &grouping->groups.items[i];
        if (found->group.statistics.nodes.count)
            weigh(context->planning, graph, found);
    }
}
