/* Outputs, writes and the operands of external nodes must reach memory. Each is placed in an
 * earlier kernel if that can take it, else in a new one. Everything else is computed where it is
 * used, unless a kernel has to load it; then it is placed first. */
#include <stdlib.h>

#include "base/integer.h"
#include "graph/build.h"
#include "passes/partitioner.h"

enum {
    /* A value that several kernels use is stored once recomputing it reads so many times its
     * size. */
    READS_WORTH_STORING = 3,
    /* A wider window's loads hit the cache, and still cost more than a store. */
    TAPS_WORTH_STORING = 8,
    MAX_JOIN_TRIALS = 12,
    FEWEST_ELEMENTS_OF_A_LEAF = 1 << 19,
    FEWEST_ELEMENTS_OF_A_LATE_FILL = 1 << 22,
    UNKNOWN = -1
};

static bool is_cut(void *state, int node, int step) {
    (void)step;
    const fw_partitioner *in = state;
    return in->facts[node].cut;
}

fw_lowering fw_lowering_at(fw_partitioner *in, int step, fw_policy *policy) {
    return (fw_lowering){in->graph, in->schedule.ranges,        in->schedule.step_of, step, policy,
                         in,        .homes = in->schedule.homes};
}

static fw_program *lower_at(fw_partitioner *in, fw_arena *arena, const fw_group *group, int step,
                            fw_policy *policy) {
    /* The newest member is computed here, whatever the policy says of it. */
    int newest = group->members.items[group->members.count - 1];
    int stored_in = in->schedule.step_of[newest];
    in->schedule.step_of[newest] = step;
    fw_arena_clear(arena);
    fw_lowering lowering = fw_lowering_at(in, step, policy);
    fw_program *program = fw_lower(arena, &lowering, group);
    in->schedule.step_of[newest] = stored_in;
    return program;
}

fw_program *fw_probe(fw_partitioner *in, int node) {
    fw_group alone = {.anchor = FW_NO_ANCHOR, .members = {&node, 1, 1}};
    return lower_at(in, in->probes, &alone, in->schedule.steps.count, is_cut);
}

/* How many times its own size a program reads of a node. A pool reads several times its size. */
static int64_t reads_of(const fw_partitioner *in, const fw_program *program, int node) {
    const fw_sizes sizes = in->schedule.ranges.high;
    const int64_t rows = fw_size_at(program->indexes.rows, sizes);
    int64_t loads = 0;
    for (int i = 0; i < program->values.count; i++)
        loads +=
            program->values.items[i].kind == FW_VALUE_LOAD && program->values.items[i].node == node;
    if (loads >= TAPS_WORTH_STORING)
        return READS_WORTH_STORING;
    return fw_min(fw_max(loads, 1),
                  fw_size_at(fw_node_elements(in->graph, node), sizes) / fw_max(rows, 1));
}

static int tensor_reads(fw_partitioner *in, int node) {
    if (in->facts[node].reads == UNKNOWN) {
        const fw_program *program = fw_probe(in, node);
        in->facts[node].reads = 0;
        for (int i = 0; i < program->loaded.count; i++)
            if (!fw_node_at(in->graph, program->loaded.items[i])->attributes.by_value)
                in->facts[node].reads += (int)reads_of(in, program, program->loaded.items[i]);
    }
    return in->facts[node].reads;
}

bool fw_prefers_memory(void *state, int node, int step) {
    fw_partitioner *in = state;
    const fw_node_facts *facts = &in->facts[node];
    fw_op op = fw_node_at(in->graph, node)->op;
    if (facts->cut)
        return true;
    if (facts->computed_in == UNKNOWN || facts->computed_in == step ||
        fw_widens(in->graph, fw_node_at(in->graph, node)))
        return false;
    /* A reduction runs once, so that all its users see the same bits. */
    return fw_sweeps(op) || (fw_is_pointwise(op) && tensor_reads(in, node) >= READS_WORTH_STORING);
}

static bool changes_memory(const fw_graph *graph, int node) {
    return fw_node_at(graph, node)->op == FW_WRITE || fw_node_at(graph, node)->op == FW_SCATTER;
}

/* The largest reduction or scan that `node` needs, no kernel computes yet, and shares its domain.
 */
static int choose_anchor(const fw_partitioner *in, int node, const fw_program *alone) {
    int anchor = FW_NO_ANCHOR;
    int64_t most_work = 0;
    for (int i = 0; i < alone->wanted.count && !changes_memory(in->graph, node); i++) {
        int wanted = alone->wanted.items[i];
        const fw_node *candidate = fw_node_at(in->graph, wanted);
        if (!fw_sweeps(candidate->op) || !fw_fits_anchor(in->graph, wanted, node) ||
            (wanted != node && in->facts[wanted].computed_in != UNKNOWN))
            continue;
        int64_t work = fw_size_at(fw_node_elements(in->graph, candidate->operands[0]),
                                  in->schedule.ranges.low);
        if (work > most_work) {
            most_work = work;
            anchor = wanted;
        }
    }
    return anchor;
}

fw_program *fw_try_alone(fw_partitioner *in, int node, fw_group *group) {
    group->anchor = choose_anchor(in, node, fw_probe(in, node));
    FW_PUSH(in->arena, group->members, node);
    return fw_try_in_step(in, group, in->schedule.steps.count);
}

static void commit(fw_partitioner *in, int step, fw_group group, const fw_program *program) {
    in->schedule.steps.items[step].group = group;
    for (int i = 0; i < group.members.count; i++)
        in->schedule.step_of[group.members.items[i]] = step;
    for (int i = 0; i < program->computed.count; i++) {
        fw_node_facts *facts = &in->facts[program->computed.items[i]];
        if (facts->computed_in == UNKNOWN)
            facts->computed_in = step;
    }
}

fw_program *fw_try_in_step(fw_partitioner *in, const fw_group *group, int step) {
    return lower_at(in, in->trials, group, step, fw_prefers_memory);
}

bool fw_commit_if_it_fits(fw_partitioner *in, int step, fw_group group, const fw_program *program) {
    if (program->wanted.count || program->latest_step >= step || !fw_map_reduce_accepts(program))
        return false;
    commit(in, step, group, program);
    return true;
}

static bool may_join(const fw_partitioner *in, const fw_step *step, int node, int anchor) {
    if (step->kind != FW_STEP_KERNEL || step->group.level_count ||
        fw_runs_hooks(in->graph, &step->group) || fw_layer_of(in->graph, &step->group))
        return false;
    const fw_graph *graph = in->graph;
    int first = step->group.members.items[0];
    if ((changes_memory(graph, first) || changes_memory(graph, node)) &&
        fw_node_at(graph, first)->op != fw_node_at(graph, node)->op)
        return false;
    if (step->group.anchor != FW_NO_ANCHOR)
        return fw_fits_anchor(graph, step->group.anchor, node);
    if (anchor != FW_NO_ANCHOR)
        return fw_fits_anchor(graph, anchor, first);
    return fw_size_equal(fw_member_elements(graph, first), fw_member_elements(graph, node));
}

/* Sublayers gain nothing by joining, and one might hold the other back to a later launch. */
static bool are_better_apart(const fw_partitioner *in, const fw_step *step, int node) {
    const fw_node_facts *first = &in->facts[*step->group.members.items];
    return (in->facts[node].near_layer || first->near_layer || first->stays_alone) &&
           !fw_size_is(fw_node_elements(in->graph, node), 1);
}

static bool join(fw_partitioner *in, int step, int node, int anchor) {
    fw_group group = in->schedule.steps.items[step].group;
    if (group.anchor == FW_NO_ANCHOR)
        group.anchor = anchor;
    FW_PUSH(in->arena, group.members, node);
    return fw_commit_if_it_fits(in, step, group, fw_try_in_step(in, &group, step));
}

int fw_add_step(fw_partitioner *in, fw_step step) {
    step.number = in->schedule.steps.count;
    FW_PUSH(in->arena, in->schedule.steps, step);
    return in->schedule.steps.count - 1;
}

static int descending(const void *a, const void *b) {
    return *(const int *)b - *(const int *)a;
}

/* What must be stored for a layer: all that its operands view. */
static void operands_of_layer(const fw_graph *graph, const fw_node *layer, int operands[2]) {
    operands[0] = fw_under_views(graph, layer->operands[0]);
    operands[1] = fw_kernel_operand(graph, layer->operands[1]).node;
}

static void try_to_place_layer(fw_partitioner *in, int layer, fw_ints *pending) {
    int operands[2], waiting = pending->count;
    operands_of_layer(in->graph, fw_node_at(in->graph, layer), operands);
    for (int i = 0; i < FW_COUNT(operands); i++)
        if (in->schedule.step_of[operands[i]] == FW_NO_STEP)
            FW_PUSH(in->arena, *pending, operands[i]);
    if (pending->count > waiting)
        return;
    fw_step step = {.kind = FW_STEP_KERNEL, .group.anchor = FW_NO_ANCHOR};
    FW_PUSH(in->arena, step.group.members, layer);
    in->schedule.step_of[layer] = fw_add_step(in, step);
}

/* Places the node, or else adds to `pending` what must be placed before it. */
static void try_to_place(fw_partitioner *in, int node, fw_ints *pending) {
    if (fw_join_rows(in, node))
        return;
    const fw_program *alone = fw_probe(in, node);
    int anchor = choose_anchor(in, node, alone), earliest = (int)fw_max(alone->latest_step, 0);
    /* A large fill could join any step, and would hold its memory from then on. */
    if (!alone->loaded.count &&
        fw_size_at(fw_node_elements(in->graph, node), in->schedule.ranges.low) >=
            FEWEST_ELEMENTS_OF_A_LATE_FILL)
        earliest = (int)fw_max(earliest, in->schedule.steps.count - 1);
    const fw_step *steps = in->schedule.steps.items;
    int home = in->facts[node].computed_in, trials = 0;
    if (fw_node_at(in->graph, node)->op != FW_WRITE && !alone->wanted.count &&
        fw_join_epilogue(in, alone->latest_step, node))
        return;
    if (home != UNKNOWN && may_join(in, &steps[home], node, anchor) && join(in, home, node, anchor))
        return;
    /* A scatter stays behind every external op, and on a CPU behind every step but other scatters.
     * Those may raise an error before its turn. */
    for (int step = earliest;
         fw_node_at(in->graph, node)->op == FW_SCATTER && step < in->schedule.steps.count; step++)
        if (steps[step].kind == FW_STEP_EXTERNAL ||
            (!in->planning->target->is_gpu && !fw_scatters(in->graph, &steps[step].group)))
            earliest = step;
    for (int step = in->schedule.steps.count - 1; step >= earliest && trials < MAX_JOIN_TRIALS;
         step--)
        if (may_join(in, &steps[step], node, anchor) && !are_better_apart(in, &steps[step], node)) {
            if (join(in, step, node, anchor))
                return;
            trials++;
        }
    fw_group group = {.anchor = anchor};
    FW_PUSH(in->arena, group.members, node);
    const fw_program *program = fw_try_in_step(in, &group, in->schedule.steps.count);
    if (!program->wanted.count) {
        commit(in, fw_add_step(in, (fw_step){.kind = FW_STEP_KERNEL}), group, program);
        return;
    }
    if (fw_ints_find(&program->wanted, node) >= 0)
        fw_throw(FW_INVALID, "no kernel stores a value that another must load");
    qsort(program->wanted.items, (size_t)program->wanted.count, sizeof(int), descending);
    for (int i = 0; i < program->wanted.count; i++)
        FW_PUSH(in->arena, *pending, program->wanted.items[i]);
}

/* A cat that its parts fill has no step of its own. */
static void try_to_place_cat(fw_partitioner *in, int cat, fw_ints *pending) {
    const fw_ints *parts = &in->facts[cat].parts;
    int latest = 0;
    for (int i = parts->count - 1; i >= 0; i--) {
        latest = (int)fw_max(latest, in->schedule.step_of[parts->items[i]]);
        if (in->schedule.step_of[parts->items[i]] == FW_NO_STEP)
            FW_PUSH(in->arena, *pending, parts->items[i]);
    }
    in->schedule.step_of[cat] = latest;
}

void fw_place(fw_partitioner *in, int root) {
    fw_ints pending = {0};
    FW_PUSH(in->arena, pending, root);
    while (pending.count) {
        int node = pending.items[pending.count - 1];
        if (in->schedule.step_of[node] != FW_NO_STEP || fw_is_empty(in, node))
            pending.count--;
        else if (in->facts[node].parts.count)
            try_to_place_cat(in, node, &pending);
        else if (in->facts[node].group)
            fw_try_to_place_product(in, in->facts[node].group, &pending);
        else if (fw_has_hooks(fw_node_at(in->graph, node)->op) ||
                 fw_node_at(in->graph, node)->op == FW_COMPANION)
            fw_try_to_place_hooked(in, node, &pending);
        else if (fw_is_layer(fw_node_at(in->graph, node)))
            try_to_place_layer(in, node, &pending);
        else
            try_to_place(in, node, &pending);
    }
}

const fw_program *fw_place_operands(fw_partitioner *in, const fw_group *group) {
    for (;;) {
        const fw_program *program = fw_try_in_step(in, group, in->schedule.steps.count);
        if (!program->wanted.count)
            return program;
        fw_place(in, program->wanted.items[0]);
    }
}

void fw_place_group(fw_partitioner *in, fw_group group) {
    const fw_program *program = fw_place_operands(in, &group);
    commit(in, fw_add_step(in, (fw_step){.kind = FW_STEP_KERNEL}), group, program);
}

static void place_host_node(fw_partitioner *in, int number) {
    const fw_node *node = fw_node_at(in->graph, number);
    int *step_of = in->schedule.step_of;
    if (node->op == FW_RESULT) {
        step_of[number] = step_of[node->operands[0]];
        FW_PUSH(in->arena, in->schedule.steps.items[step_of[number]].writes, number);
        return;
    }
    fw_step step = {.kind = node->op == FW_SEED ? FW_STEP_SEED : FW_STEP_EXTERNAL, .node = number};
    for (int i = 0; i < node->operand_count; i++) {
        fw_place(in, node->operands[i]); /* it may have been deferred */
        FW_PUSH(in->arena, step.reads, node->operands[i]);
    }
    step_of[number] = fw_add_step(in, step);
}

static fw_ints reads_of_layer(fw_partitioner *in, const fw_step *step) {
    const fw_node *layer = fw_layer_of(in->graph, &step->group);
    fw_arena_clear(in->trials);
    const fw_program *fetch =
        fw_lower_sublayer(in->trials, fw_lowering_at(in, step->number, NULL),
                          &(fw_sublayer){step->group, step->number}, layer->shape.extents[1]);
    fw_ints reads = {0};
    FW_PUSH(in->arena, reads, fw_kernel_operand(in->graph, layer->operands[1]).node);
    for (int i = 0; i < fetch->loaded.count; i++)
        fw_ints_include(in->arena, &reads, fetch->loaded.items[i]);
    return reads;
}

static void keep_needed(fw_ints *nodes, const bool *needed) {
    int kept = 0;
    for (int i = 0; i < nodes->count; i++)
        if (needed[nodes->items[i]])
            nodes->items[kept++] = nodes->items[i];
    nodes->count = kept;
}

/* Drops the stores that nothing came to load, and records each kernel's skeleton and what it reads
 * and writes. */
static void finish_kernels(fw_partitioner *in, bool *needed) {
    for (int cat = 0; cat < in->graph->nodes.count; cat++)
        for (int i = 0; i < in->facts[cat].parts.count; i++)
            needed[in->facts[cat].parts.items[i]] |= in->schedule.step_of[cat] != FW_NO_STEP;
    for (int number = in->schedule.steps.count - 1; number >= 0; number--) {
        fw_step *step = &in->schedule.steps.items[number];
        fw_ints *members = &step->group.members;
        const bool is_hooked = fw_runs_hooks(in->graph, &step->group);
        if (is_hooked || step->group.level_count || fw_layer_of(in->graph, &step->group)) {
            if (is_hooked)
                fw_finish_hooked(in, step, needed);
            else if (step->group.level_count)
                fw_finish_products(in, step, needed);
            else
                step->reads = reads_of_layer(in, step);
            step->writes = *members;
            for (int i = 0; i < step->reads.count; i++)
                needed[step->reads.items[i]] = true;
            continue;
        }
        keep_needed(members, needed);
        keep_needed(&step->group.statistics.nodes, needed);
        if (!members->count)
            continue;
        const fw_program *program = lower_at(in, in->trials, &step->group, number, NULL);
        const fw_offer offer = {in->planning, in->graph, &step->group, .program = program};
        step->group.skeleton = fw_best_bid(&offer, FW_TAKES_PROLOGUE).skeleton;
        for (int i = 0; i < program->loaded.count; i++) {
            needed[program->loaded.items[i]] = true;
            FW_PUSH(in->arena, step->reads, program->loaded.items[i]);
        }
        for (int i = 0; i < program->stores.count; i++)
            if (program->stores.items[i].node != FW_STAYS_ON_CHIP)
                fw_ints_include(in->arena, &step->writes, program->stores.items[i].node);
        for (int i = 0; i < step->group.statistics.nodes.count; i++)
            FW_PUSH(in->arena, step->writes, step->group.statistics.nodes.items[i]);
        if (fw_scatters(in->graph, &step->group))
            step->writes = *members;
    }
}

/* Other kernels load an epilogue's results, and need none of its other nodes but for views of
 * those. */
static void note_product(fw_partitioner *in, const fw_group *group) {
    if (!group->skeleton)
        fw_throw(FW_INVALID, "a convolution is too large for a kernel, and no library is at hand");
    for (const fw_level *level = group->levels; level <= fw_last_level(group); level++)
        for (int i = 0; i < level->nodes.count; i++)
            in->facts[level->nodes.items[i].node].in_epilogue = true;
    const fw_ordered_list *results = &fw_last_level(group)->results;
    for (int i = 0; i < results->count; i++) {
        in->facts[results->items[i].node].cut = true;
        in->facts[results->items[i].node].group = group;
    }
    for (int i = 0; i < group->statistics.nodes.count; i++) {
        fw_node_facts *facts = &in->facts[group->statistics.nodes.items[i]];
        facts->cut = facts->in_epilogue = true;
        facts->group = group;
    }
}

/* Layers are placed in their order, so that a sublayer computes each operand before any other does.
 */
static void note_layers(fw_partitioner *in, bool *needed, fw_ints *sample_sums) {
    const fw_size *samples = fw_find_samples(in->arena, in->graph);
    const int *uses = fw_count_uses(in->arena, in->graph);
    for (int number = 0; number < in->graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(in->graph, number);
        in->facts[number].near_layer = !fw_size_is(samples[number], 0);
        if (!uses[number] || !in->facts[number].near_layer)
            continue;
        if (fw_is_reduce(node->op) && fw_node_at(in->graph, node->operands[0])->op == node->op)
            FW_PUSH(in->arena, *sample_sums, node->operands[0]);
        if (fw_is_layer(node)) {
            int operands[2];
            operands_of_layer(in->graph, node, operands);
            needed[number] = in->facts[operands[0]].near_layer = true;
        }
    }
}

/* Writes come last. The large products and sums that lead to nothing else, as the gradients of
 * weights do, are placed in their turn. So their operands are still cached, and die early. */
static bool *find_leaves(const fw_partitioner *in) {
    const fw_graph *graph = in->graph;
    const int count = graph->nodes.count;
    bool *leads_on = FW_NEW(in->arena, bool, count), *is_leaf = FW_NEW(in->arena, bool, count);
    for (int i = 0; i < graph->outputs.count; i++)
        leads_on[graph->outputs.items[i]] = true;
    for (int number = count - 1; number >= 0; number--) {
        const fw_node *node = fw_node_at(graph, number);
        const fw_node_facts *facts = &in->facts[number];
        const bool is_step = node->op == FW_EXTERNAL ||
                             (facts->uses && (fw_is_product(node->op) || fw_has_hooks(node->op)));
        for (int i = 0; i < node->operand_count; i++)
            leads_on[node->operands[i]] |= leads_on[number] || is_step;
        const int read = facts->group ? facts->group->operands.items[0].node
                         : fw_is_reduce(node->op) && !facts->in_epilogue ? node->operands[0]
                                                                         : -1;
        is_leaf[number] = read >= 0 && facts->uses && !leads_on[number] && !facts->near_layer &&
                          fw_size_at(fw_node_elements(graph, read), in->schedule.ranges.low) >=
                              FEWEST_ELEMENTS_OF_A_LEAF;
    }
    return is_leaf;
}

static bool may_fail(const fw_graph *graph, const fw_node *node) {
    const bool divides = node->op == FW_DIV || node->op == FW_FLOOR_DIV ||
                         node->op == FW_REMAINDER || node->op == FW_FMOD;
    return node->op == FW_CHECKED || (divides && !fw_dtypes[node->dtype].floating &&
                                      fw_node_at(graph, node->operands[1])->op != FW_CONSTANT);
}

/* On a CPU a bad value raises an error, after which a later scatter must not have changed an input.
 * So a check that the next such scatter does not depend on is made in its turn. */
static void note_checks_before_scatters(fw_partitioner *in, bool *needed) {
    const fw_graph *graph = in->graph;
    int *leads_to = FW_NEW(in->arena, int, graph->nodes.count), next = 0;
    for (int number = graph->nodes.count - 1; number >= 0; number--) {
        const fw_node *node = fw_node_at(graph, number);
        if (node->op == FW_SCATTER &&
            fw_node_at(graph, fw_buffer_owner(graph, number))->op == FW_INPUT)
            leads_to[number] = next = number;
        for (int i = 0; next && leads_to[number] == next && i < node->operand_count; i++)
            leads_to[node->operands[i]] = next;
        if (leads_to[number] != next && in->facts[number].uses && may_fail(graph, node) &&
            !in->facts[number].in_epilogue)
            in->facts[number].cut = needed[number] = true;
    }
}

/* A network's scalar outputs wait for all its sums over samples, and so can share a sublayer. */
static void place_all_but_writes(fw_partitioner *in, bool *needed, const fw_ints *sample_sums) {
    const fw_graph *graph = in->graph;
    const fw_ints *outputs = &graph->outputs;
    const bool *is_leaf = find_leaves(in);
    for (int i = 0; i < outputs->count; i++)
        needed[outputs->items[i]] |= !in->facts[outputs->items[i]].near_layer ||
                                     !fw_size_is(fw_node_elements(graph, outputs->items[i]), 1);
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_op op = fw_node_at(graph, number)->op;
        const int steps = in->schedule.steps.count;
        if (fw_ops[op].class == FW_CLASS_HOST)
            place_host_node(in, number);
        else if (((needed[number] && op != FW_WRITE) || is_leaf[number]) &&
                 !fw_defer_column_sum(in, number))
            fw_place(in, number);
        if (in->schedule.steps.count > steps)
            fw_place_deferred(in, false);
    }
    fw_place_deferred(in, true);
    for (int i = 0; i < sample_sums->count; i++)
        fw_place(in, sample_sums->items[i]);
    for (int i = 0; i < outputs->count; i++) {
        needed[outputs->items[i]] = true;
        fw_place(in, outputs->items[i]);
    }
}

/* A wrong order here would give wrong numbers with no other sign. */
static void check_scatters(const fw_partitioner *in) {
    bool *is_overwritten = FW_NEW(in->arena, bool, in->graph->nodes.count);
    for (int number = 0; number < in->schedule.steps.count; number++) {
        const fw_step *step = &in->schedule.steps.items[number];
        for (int i = 0; i < step->reads.count; i++)
            if (is_overwritten[step->reads.items[i]])
                fw_throw(FW_INVALID, "a kernel would read what a scatter has overwritten");
        for (int i = 0; i < step->writes.count; i++) {
            const fw_node *written = fw_node_at(in->graph, step->writes.items[i]);
            if (written->op == FW_SCATTER)
                is_overwritten[written->operands[FW_SCATTER_BASE]] = true;
        }
    }
}

fw_schedule fw_partition(fw_arena *arena, fw_arena scratch[2], const fw_grouping *grouping,
                         const fw_planning *planning) {
    const fw_graph *graph = grouping->graph;
    int count = graph->nodes.count;
    fw_partitioner in = {arena,
                         &scratch[0],
                         &scratch[1],
                         graph,
                         planning,
                         {.graph = graph, .ranges = planning->ranges, .homes = grouping->homes},
                         FW_NEW(arena, fw_node_facts, count),
                         .has_layers = grouping->network};
    in.schedule.step_of = FW_NEW(arena, int, count);
    bool *needed = FW_NEW(arena, bool, count);
    fw_ints writes = {0};
    for (int number = 0; number < count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        in.schedule.step_of[number] = node->op == FW_INPUT ? FW_BEFORE_ALL_STEPS : FW_NO_STEP;
        in.facts[number] = (fw_node_facts){.computed_in = UNKNOWN, .reads = UNKNOWN};
        in.facts[number].parts = grouping->parts ? grouping->parts[number] : (fw_ints){0};
        in.facts[number].cut = in.facts[number].parts.count;
        for (int i = 0; node->op == FW_EXTERNAL && i < node->operand_count; i++)
            needed[node->operands[i]] = true;
        needed[number] |= fw_is_prompt(node);
        const int scatter = node->op == FW_WRITE ? fw_scatter_of_write(graph, node) : -1;
        if (scatter >= 0) {
            needed[scatter] = true;
        } else if (node->op == FW_WRITE && !fw_is_empty(&in, number)) {
            needed[number] = true;
            FW_PUSH(arena, writes, number);
        }
    }
    for (int i = 0; i < grouping->groups.count; i++)
        note_product(&in, &grouping->groups.items[i].group);
    fw_ints sample_sums = {0};
    note_layers(&in, needed, &sample_sums);
    fw_note_hooks(&in);
    fw_note_factors(&in);
    fw_note_scatters(&in, needed);
    if (!planning->target->is_gpu)
        note_checks_before_scatters(&in, needed);
    fw_cut_large_expressions(&in, needed);
    place_all_but_writes(&in, needed, &sample_sums);
    fw_place_writes(&in, &writes);
    finish_kernels(&in, needed);
    check_scatters(&in);
    return in.schedule;
}
