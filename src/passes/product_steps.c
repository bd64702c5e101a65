/* The partition's steps for products. Where a skeleton keeps its tiles on chip, a step can grow:
 *
 * - A product of the same left operand becomes a sibling, as the keys' does of the queries'.
 * - If it reads the first one's result, as in a gate, the two become partners in one epilogue.
 * - A node that reads nearby columns of a result, as a rotary embedding does, joins its epilogue.
 *   So does a small scatter, such as the write to a cache.
 * - A factor that nothing else reads, such as a norm's result, becomes a prologue.
 */
#include <math.h>

#include "base/integer.h"
#include "graph/build.h"
#include "passes/partitioner.h"

enum {
    STEPS_LOOKED_BACK = 12,
    WIDEST_SPAN = 256,
    MOST_JOINED_VALUES = 48,
    MOST_SCATTERED = 1 << 16
};

/* A failed check calls a function, and the tensor cores' work cannot overlap in a kernel that may.
 */
static bool prefers_memory(void *state, int node, int step) {
    const fw_partitioner *in = state;
    return (in->planning->target->is_gpu && fw_node_at(in->graph, node)->op == FW_CHECKED) ||
           fw_prefers_memory(state, node, step);
}

/* What the levels of a product's group load or, with a policy, want. */
static fw_ints reads_of(fw_partitioner *in, const fw_group *group, int step, fw_policy *policy) {
    const fw_lowering lowering = fw_lowering_at(in, step, policy);
    fw_ints reads = {0};
    for (; group; group = group->sibling)
        for (int level = 0; level < group->level_count; level++) {
            fw_arena_clear(in->trials);
            const fw_program *program = fw_lower_level(in->trials, &lowering, group, level);
            const fw_ints *nodes = policy ? &program->wanted : &program->loaded;
            for (int i = 0; i < nodes->count; i++)
                fw_ints_include(in->arena, &reads, nodes->items[i]);
        }
    return reads;
}

static fw_program *lower_alone(fw_partitioner *in, const fw_group *group, int step) {
    const fw_lowering lowering = fw_lowering_at(in, step, prefers_memory);
    fw_arena_clear(in->trials);
    return fw_lower_level(in->trials, &lowering, group, 0);
}

/* Whether `changed` can take the place of one of the step's groups. If so, it does. */
static bool replace(fw_partitioner *in, int step, fw_group *own, fw_group changed) {
    fw_program *program = lower_alone(in, &changed, step);
    changed.span = program->wanted.count ? (fw_span){0} : fw_find_span(program, WIDEST_SPAN);
    if (!changed.span.columns)
        return false;
    const fw_group before = *own, *first = &in->schedule.steps.items[step].group;
    *own = changed;
    if (isinf(first->skeleton->cost(&(fw_offer){in->planning, in->graph, first, .whole = first})))
        *own = before;
    return own->levels == changed.levels;
}

static bool become_partner(fw_partitioner *in, int step, const fw_group *group) {
    fw_group *first = &in->schedule.steps.items[step].group, paired = *group;
    paired.partner = fw_duplicate(in->arena, first, sizeof *first);
    return !first->sibling && first->levels->channels == group->levels->channels &&
           !first->levels->unshuffle && !group->levels->unshuffle &&
           replace(in, step, first, paired);
}

static bool become_sibling(fw_partitioner *in, int step, const fw_group *group) {
    const fw_ints reads = reads_of(in, group, in->schedule.steps.count, NULL);
    for (int i = 0; i < reads.count; i++)
        if (in->schedule.step_of[reads.items[i]] >= step)
            return false;
    fw_group *last = &in->schedule.steps.items[step].group;
    while (last->sibling)
        last = last->sibling;
    last->sibling = fw_duplicate(in->arena, group, sizeof *group);
    return true;
}

/* Returns the recent step that takes the group, or -1. */
static int join_step(fw_partitioner *in, const fw_group *group) {
    const int count = in->schedule.steps.count;
    for (int step = count - 1;
         group->skeleton->joins && step >= fw_max(count - STEPS_LOOKED_BACK, 0); step--) {
        const fw_group *first = &in->schedule.steps.items[step].group;
        if (first->skeleton == group->skeleton && !first->partner &&
            group->skeleton->joins(&(fw_offer){in->planning, in->graph, .group = first}, group) &&
            (become_sibling(in, step, group) || become_partner(in, step, group)))
            return step;
    }
    return -1;
}

/* An epilogue would store its elements one by one. */
static bool is_small_scatter(const fw_partitioner *in, int node) {
    return fw_node_at(in->graph, node)->attributes.value.integer == FW_REPLACES &&
           fw_size_at(fw_member_elements(in->graph, node), in->schedule.ranges.low) <=
               MOST_SCATTERED;
}

/* So that a scatter can join the product that gives its values, its checks are made first. */
void fw_note_scatters(fw_partitioner *in, bool *needed) {
    enum { OF_POSITIONS = 1, OF_PRODUCT = 2 };
    const fw_graph *graph = in->graph;
    int *kinds = FW_NEW(in->arena, int, graph->nodes.count);
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        const fw_group *group = in->facts[number].group;
        kinds[number] = group && group->skeleton->joins ? OF_PRODUCT : 0;
        for (int i = 0;
             !fw_is_always_loaded(node->op) && !fw_sweeps(node->op) && i < node->operand_count; i++)
            kinds[number] |= kinds[node->operands[i]];
    }
    for (int number = graph->nodes.count - 1; number >= 0; number--) {
        const fw_node *node = fw_node_at(graph, number);
        if (node->op == FW_SCATTER && is_small_scatter(in, number) &&
            kinds[node->operands[FW_SCATTER_VALUES]] & OF_PRODUCT)
            kinds[node->operands[FW_SCATTER_POSITIONS]] |= OF_POSITIONS;
        if (kinds[number] != OF_POSITIONS || fw_is_always_loaded(node->op))
            continue;
        if (node->op == FW_CHECKED)
            in->facts[number].cut = needed[number] = true;
        for (int i = 0; node->op != FW_CHECKED && i < node->operand_count; i++)
            kinds[node->operands[i]] |= OF_POSITIONS;
    }
}

static void note_reader(fw_partitioner *in, int read, bool is_matmul) {
    fw_node_facts *facts = &in->facts[fw_under_views(in->graph, read)];
    facts->readers++;
    facts->is_more_than_factor |= !is_matmul;
}

void fw_note_factors(fw_partitioner *in) {
    const fw_graph *graph = in->graph;
    const int *uses = fw_count_uses(in->arena, graph);
    for (int i = 0; i < graph->outputs.count; i++)
        note_reader(in, graph->outputs.items[i], false);
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        in->facts[number].uses = uses[number];
        const bool has_effect = node->op == FW_WRITE || node->op == FW_EXTERNAL;
        const bool reads = (uses[number] || has_effect) && node->op != FW_VIEW;
        for (int i = 0; reads && i < node->operand_count; i++)
            note_reader(in, node->operands[i], node->op == FW_MATMUL);
    }
}

/* Then no other kernel will store a step on the way, and the program is final. */
static bool shares_no_work(const fw_partitioner *in, const fw_program *program, int factor) {
    bool is_private = true;
    for (const int *node = program->computed.items;
         node < program->computed.items + program->computed.count; node++)
        is_private &=
            *node == factor || in->facts[*node].uses == 1 ||
            !fw_size_equal(fw_node_elements(in->graph, *node), fw_node_elements(in->graph, factor));
    return is_private;
}

static void find_prologue(fw_partitioner *in, fw_group *product, int side) {
    const fw_operand *factor = &product->operands.items[side];
    const fw_node_facts *facts = &in->facts[factor->node];
    if (!product->skeleton->takes_prologue || facts->cut || facts->is_more_than_factor ||
        !fw_is_pointwise(fw_node_at(in->graph, factor->node)->op) ||
        in->schedule.step_of[factor->node] != FW_NO_STEP)
        return;
    fw_group prologue = {.rows = factor->shape.extents[1 + side], .is_prologue = true};
    const fw_offer offer = {in->planning, in->graph, product,
                            .program = fw_try_alone(in, factor->node, &prologue)};
    if ((!side || shares_no_work(in, offer.program, factor->node)) &&
        product->skeleton->takes_prologue(&offer, side, &product->weight_bytes))
        product->prologues[side] = fw_duplicate(in->arena, &prologue, sizeof prologue);
}

void fw_try_to_place_product(fw_partitioner *in, const fw_group *found, fw_ints *pending) {
    fw_group own = *found, *group = &own;
    for (int side = 0; side < FW_FACTORS; side++)
        find_prologue(in, group, side);
    fw_find_mapping(in, group);
    const fw_ints wanted = reads_of(in, group, in->schedule.steps.count, prefers_memory);
    for (int i = 0; i < wanted.count; i++)
        FW_PUSH(in->arena, *pending, wanted.items[i]);
    if (wanted.count)
        return;
    int step = join_step(in, group);
    if (step < 0)
        step = fw_add_step(in, (fw_step){.kind = FW_STEP_KERNEL, .group = *group});
    const fw_ordered_list *results = &fw_last_level(group)->results;
    for (int i = 0; i < results->count; i++)
        in->schedule.step_of[results->items[i].node] = step;
    for (int i = 0; i < group->statistics.nodes.count; i++)
        in->schedule.step_of[group->statistics.nodes.items[i]] = step;
}

/* An epilogue has few threads, so it takes in no long or costly work. */
static bool is_light(fw_partitioner *in, int node) {
    const fw_program *program = fw_probe(in, node);
    for (int i = 0; i < program->values.count; i++) {
        const fw_value *value = fw_value_at(program, i);
        if (value->kind == FW_VALUE_DRAW || value->kind == FW_VALUE_GATHER ||
            (value->kind == FW_VALUE_APPLY && fw_ops[value->op].class == FW_CLASS_LIBRARY))
            return false;
    }
    const bool has_positions = fw_node_at(in->graph, node)->op == FW_SCATTER;
    return program->values.count <= MOST_JOINED_VALUES << has_positions;
}

/* A scatter stays behind every external op, which may raise an error before its turn. */
static bool may_scatter_in(const fw_partitioner *in, int step, int node) {
    bool may = is_small_scatter(in, node);
    for (; step < in->schedule.steps.count; step++)
        may &= in->schedule.steps.items[step].kind != FW_STEP_EXTERNAL;
    return may;
}

bool fw_join_epilogue(fw_partitioner *in, int step, int node) {
    fw_group *own = step < 0 ? NULL : &in->schedule.steps.items[step].group;
    if (!own || own->level_count != 1 || !own->skeleton->joins || !is_light(in, node) ||
        (fw_node_at(in->graph, node)->op == FW_SCATTER && !may_scatter_in(in, step, node)))
        return false;
    in->schedule.step_of[node] = step;
    for (; own; own = own->sibling) {
        if (own->levels->unshuffle || !fw_size_equal(fw_member_elements(in->graph, node),
                                                     fw_node_elements(in->graph, own->anchor)))
            continue;
        fw_group changed = *own;
        changed.levels = fw_duplicate(in->arena, own->levels, sizeof *own->levels);
        changed.levels->results.capacity = changed.levels->results.count;
        FW_PUSH(in->arena, changed.levels->results, ((fw_ordered){node, FW_CHANNELS_LAST}));
        if (replace(in, step, own, changed))
            return true;
    }
    in->schedule.step_of[node] = FW_NO_STEP;
    return false;
}

static void keep_needed(fw_partitioner *in, fw_group *group, const bool *needed, fw_ints *members) {
    group->levels =
        fw_duplicate(in->arena, group->levels, (size_t)group->level_count * sizeof(fw_level));
    fw_ordered_list *results = &group->levels[group->level_count - 1].results, kept = {0};
    for (int i = 0; i < results->count; i++)
        if (needed[results->items[i].node] || !group->skeleton->joins || group->level_count > 1) {
            FW_PUSH(in->arena, kept, results->items[i]);
            FW_PUSH(in->arena, *members, results->items[i].node);
        }
    *results = kept;
    for (int i = 0; i < group->statistics.nodes.count; i++)
        FW_PUSH(in->arena, *members, group->statistics.nodes.items[i]);
}

void fw_finish_products(fw_partitioner *in, fw_step *step, const bool *needed) {
    keep_needed(in, &step->group, needed, &step->group.members);
    if (step->group.partner)
        keep_needed(in, step->group.partner, needed, &step->group.members);
    for (fw_group *next = step->group.sibling; next; next = next->sibling)
        keep_needed(in, next, needed, &step->group.members);
    step->reads = reads_of(in, &step->group, step->number, NULL);
}
