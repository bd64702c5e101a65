/* The partition's steps for attention and for loops. */
#include "lower/attention.h"
#include "passes/partitioner.h"

/* A hook runs for every score of every head, or holds up a loop's next step. It takes in only what
 * is quicker than a load. */
static bool is_worth_storing(const fw_graph *graph, const fw_node *node) {
    if (node->op == FW_GATHER || fw_is_draw(node->op))
        return true;
    if (!fw_is_pointwise(node->op) || fw_size_is(fw_shape_elements(&node->shape), 1))
        return false;
    bool narrows = false;
    for (int i = 0; i < node->operand_count; i++) {
        const fw_node *read = fw_node_at(graph, fw_under_views(graph, node->operands[i]));
        narrows |= (read->op == FW_INPUT || fw_is_always_loaded(read->op)) &&
                   fw_dtypes[read->dtype].bytes > fw_dtypes[node->dtype].bytes &&
                   fw_size_equal(fw_shape_elements(&read->shape), fw_shape_elements(&node->shape));
    }
    return narrows || fw_op_cost(node->op) > 1 || node->op == FW_CHECKED;
}

void fw_note_hooks(fw_partitioner *in) {
    const fw_graph *graph = in->graph;
    const bool *is_logit = fw_find_logits(in->arena, graph);
    bool *is_hooked = FW_NEW(in->arena, bool, graph->nodes.count);
    for (int number = graph->nodes.count - 1; number >= 0; number--) {
        const fw_node *node = fw_node_at(graph, number);
        fw_node_facts *facts = &in->facts[number];
        if (node->op == FW_COMPANION)
            in->facts[node->operands[0]].companion = number;
        if (node->op == FW_LOOP && node->operand_count > fw_end_of_body(node))
            in->facts[node->operands[fw_end_of_body(node) + FW_LOOP_FEED]].fed = number;
        for (int i = 0; fw_has_hooks(node->op) && i < node->operand_count; i++)
            is_hooked[node->operands[i]] |= fw_is_hooked(node, i);
        if (!is_hooked[number] || facts->in_epilogue || fw_sweeps(node->op) ||
            fw_is_always_loaded(node->op))
            continue;
        facts->cut |= !is_logit[number] && is_worth_storing(graph, node);
        for (int i = 0; i < node->operand_count && !facts->cut; i++)
            is_hooked[node->operands[i]] = true;
    }
    for (int number = 0; number < graph->nodes.count; number++)
        in->facts[number].in_epilogue |= is_logit[number];
}

static const fw_program *lower_at(fw_partitioner *in, int anchor, int step, fw_policy *policy) {
    const fw_lowering lowering = fw_lowering_at(in, step, policy);
    fw_arena_clear(in->trials);
    const fw_node *node = fw_node_at(in->graph, anchor);
    return node->op == FW_LOOP
               ? fw_lower_body(in->trials, &lowering, node,
                               fw_loop_weights(in->graph, node, in->planning->target).node)
               : fw_lower_logits(in->trials, &lowering, node, false);
}

/* Whether a node needs `other`, or what is placed only in its own turn and has no step yet. */
static bool must_wait(fw_partitioner *in, int last, int other) {
    bool *waits = FW_NEW(in->arena, bool, last + 1);
    for (int number = 0; number <= last; number++) {
        const fw_node *node = fw_node_at(in->graph, number);
        if (in->schedule.step_of[number] != FW_NO_STEP)
            continue;
        waits[number] =
            number == other || node->op == FW_SCATTER || fw_ops[node->op].class == FW_CLASS_HOST;
        for (int i = 0; i < node->operand_count; i++)
            waits[number] |= waits[node->operands[i]];
    }
    return waits[last];
}

/* The other direction of a loop's layer, if that has no step yet; or the node itself. */
static int other_direction(fw_partitioner *in, int node) {
    const fw_node *own = fw_node_at(in->graph, node);
    for (int way = -1; own->op == FW_LOOP && way <= 1; way += 2) {
        int other = node + way;
        while (other >= 0 && other < in->graph->nodes.count &&
               fw_node_at(in->graph, other)->op != FW_LOOP)
            other += way;
        if (other >= 0 && other < in->graph->nodes.count && in->facts[other].uses &&
            !fw_node_at(in->graph, other)->attributes.value.integer &&
            in->schedule.step_of[other] == FW_NO_STEP &&
            fw_are_opposite_loops(own, fw_node_at(in->graph, other)) &&
            !must_wait(in, other, node) && !must_wait(in, node, other))
            return other;
    }
    return node;
}

/* Whether all that a fed loop needs but its feed can be placed ahead of the loop `first`. */
static bool can_follow(fw_partitioner *in, int number, int first) {
    const fw_node *loop = fw_node_at(in->graph, number);
    for (int i = 0; i < loop->operand_count; i++)
        if (i != fw_end_of_body(loop) + FW_LOOP_FEED && must_wait(in, loop->operands[i], first))
            return false;
    return true;
}

/* The steps that run side by side with this one, from the first. */
static fw_ints find_neighbours(fw_partitioner *in, int node) {
    fw_ints all = {0};
    FW_PUSH(in->arena, all, node);
    for (int next = in->facts[node].fed; next && in->facts[next].uses && can_follow(in, next, node);
         next = in->facts[next].fed)
        FW_PUSH(in->arena, all, next);
    if (!fw_node_at(in->graph, node)->attributes.value.integer)
        fw_ints_include(in->arena, &all, other_direction(in, node));
    return all;
}

/* Returns whether it wants anything first, but for its neighbours. */
static bool push_wanted(fw_partitioner *in, int node, const fw_ints *neighbours, fw_ints *pending) {
    const fw_ints wanted = lower_at(in, node, in->schedule.steps.count, fw_prefers_memory)->wanted;
    const int waiting = pending->count;
    /* The last is placed first, and products of one input share a launch in their own order. */
    for (int i = wanted.count - 1; i >= 0; i--)
        if (fw_ints_find(neighbours, wanted.items[i]) < 0)
            FW_PUSH(in->arena, *pending, wanted.items[i]);
    return pending->count > waiting;
}

static void add_step(fw_partitioner *in, fw_group group) {
    const int node = group.anchor;
    const fw_op op = fw_node_at(in->graph, node)->op;
    group.skeleton = fw_best_bid(&(fw_offer){in->planning, in->graph, .group = &group},
                                 op == FW_LOOP ? FW_TAKES_LOOP : FW_TAKES_ATTENTION)
                         .skeleton;
    if (!group.skeleton)
        fw_throw(FW_INVALID, "%s: this device has no kernel for its dtype and sizes",
                 fw_ops[op].name);
    const int step = fw_add_step(in, (fw_step){.kind = FW_STEP_KERNEL, .group = group});
    in->schedule.step_of[node] = step;
    if (in->facts[node].companion)
        in->schedule.step_of[in->facts[node].companion] = step;
}

/* A layer's two directions are adjacent steps, so that they run side by side, and so are the loops
 * of a stack. */
void fw_try_to_place_hooked(fw_partitioner *in, int node, fw_ints *pending) {
    if (fw_node_at(in->graph, node)->op == FW_COMPANION)
        node = fw_node_at(in->graph, node)->operands[0];
    const int *feed = fw_feed_operands(fw_node_at(in->graph, node));
    if (feed && in->schedule.step_of[feed[FW_LOOP_FEED]] == FW_NO_STEP) {
        FW_PUSH(in->arena, *pending, feed[FW_LOOP_FEED]);
        return;
    }
    const fw_ints all = find_neighbours(in, node);
    for (int i = 0; i < all.count; i++)
        if (push_wanted(in, all.items[i], &all, pending))
            return;
    const bool is_stack = in->facts[node].fed;
    for (int i = 0; i < all.count; i++)
        add_step(in, (fw_group){.anchor = all.items[i],
                                .leads = is_stack && i + 1 < all.count,
                                .follows = is_stack && i});
}

void fw_finish_hooked(fw_partitioner *in, fw_step *step, const bool *needed) {
    const int anchor = step->group.anchor, companion = in->facts[anchor].companion;
    FW_PUSH(in->arena, step->group.members, anchor);
    if (companion && needed[companion])
        FW_PUSH(in->arena, step->group.members, companion);
    const fw_program *program = lower_at(in, anchor, step->number, NULL);
    for (int i = 0; i < program->loaded.count; i++)
        FW_PUSH(in->arena, step->reads, program->loaded.items[i]);
}
