/* Outputs, writes and the operands of external nodes must reach memory. Each is placed in an
 * earlier kernel if that can take it, else in a new one. Everything else is computed where it is
 * used, unless a kernel has to load it; then it is placed first. */
#include <stdlib.h>

#include "base/integer.h"
#include "passes/passes.h"

enum {
    /* An expression is cut where it grows past these, which bounds recursion and compile time. */
    MAX_EXPRESSION_SIZE = 256,
    MAX_EXPRESSION_BUFFERS = 24,
    /* A value that several kernels use is stored once recomputing it reads this many tensors. */
    READS_WORTH_STORING = 3,
    /* So is one with this many library calls, if it is broadcast this often to this many elements.
     */
    CALLS_WORTH_STORING = 4,
    BROADCAST_WORTH_STORING = 16,
    ELEMENTS_WORTH_STORING = 1 << 20,
    MAX_JOIN_TRIALS = 12,
    UNKNOWN = -1
};

typedef struct node_facts {
    bool cut;
    bool chained;          /* a chain computes it */
    const fw_chain *chain; /* that stores it */
    int computed_in;       /* the first step that computes it */
    int reads;             /* how many tensors of its size computing it reads */
    int write_count;       /* an input's */
} node_facts;

typedef struct partitioner {
    fw_arena *arena, *trials, *probes;
    const fw_graph *graph;
    fw_accepts accepts;
    fw_schedule schedule;
    node_facts *facts;
} partitioner;

static bool is_cut(void *state, int node, int step) {
    (void)step;
    const partitioner *in = state;
    return in->facts[node].cut;
}

static bool prefers_memory(void *state, int node, int step);

static fw_lowering lowering_at(partitioner *in, int step, bool (*policy)(void *, int, int)) {
    return (fw_lowering){in->graph, in->schedule.batches, in->schedule.step_of, step, policy, in,
                         false};
}

static const fw_program *lower_at(partitioner *in, fw_arena *arena, const fw_region *region,
                                  int step, bool (*policy)(void *, int, int)) {
    /* The newest member is computed here, whatever the policy says of it. */
    int newest = region->members.items[region->members.count - 1];
    int stored_in = in->schedule.step_of[newest];
    in->schedule.step_of[newest] = step;
    fw_arena_clear(arena);
    fw_lowering lowering = lowering_at(in, step, policy);
    const fw_program *program = fw_lower(arena, &lowering, region);
    in->schedule.step_of[newest] = stored_in;
    return program;
}

/* Lowers one node alone, with its reductions as loads. */
static const fw_program *probe(partitioner *in, int node) {
    fw_region alone = {FW_NO_ANCHOR, {&node, 1, 1}, NULL};
    return lower_at(in, in->probes, &alone, in->schedule.steps.count, is_cut);
}

static int tensor_reads(partitioner *in, int node) {
    if (in->facts[node].reads == UNKNOWN) {
        const fw_program *program = probe(in, node);
        int64_t batch = in->schedule.batches.high;
        in->facts[node].reads = 0;
        for (int i = 0; i < program->loaded.count; i++)
            in->facts[node].reads +=
                fw_size_at(fw_node_elements(in->graph, program->loaded.items[i]), batch) >=
                fw_size_at(program->indexes.rows, batch);
    }
    return in->facts[node].reads;
}

static bool prefers_memory(void *state, int node, int step) {
    partitioner *in = state;
    const node_facts *facts = &in->facts[node];
    fw_op op = fw_node_at(in->graph, node)->op;
    if (facts->cut)
        return true;
    if (facts->computed_in == UNKNOWN || facts->computed_in == step)
        return false;
    /* A reduction runs once, so that all its users see the same bits. */
    return fw_is_reduce(op) ||
           (fw_is_pointwise(op) && tensor_reads(in, node) >= READS_WORTH_STORING);
}

static bool is_empty(const partitioner *in, int node) {
    return fw_size_is(fw_node_elements(in->graph, node), 0);
}

static void cut_if_costly_to_broadcast(partitioner *in, const fw_node *view) {
    int operand = view->operands[0];
    int64_t batch = in->schedule.batches.low;
    int64_t elements = fw_size_at(fw_shape_elements(&view->shape), batch);
    if (elements < ELEMENTS_WORTH_STORING || in->facts[operand].chained ||
        !fw_is_pointwise(fw_node_at(in->graph, operand)->op) ||
        fw_size_at(fw_node_elements(in->graph, operand), batch) >
            elements / BROADCAST_WORTH_STORING)
        return;
    const fw_program *program = probe(in, operand);
    int calls = 0;
    for (int i = 0; i < program->values.count; i++) {
        const fw_value *value = fw_value_at(program, i);
        calls += value->kind == FW_VALUE_APPLY && fw_ops[value->op].class == FW_CLASS_LIBRARY;
    }
    /* What follows a reduction is computed once a row already. */
    if (calls >= CALLS_WORTH_STORING && !program->wanted.count)
        in->facts[operand].cut = true;
}

static void cut_large_expressions(partitioner *in) {
    /* Sizes as trees are upper bounds, so that few nodes need a probe. */
    int *sizes = FW_NEW(in->arena, int, in->graph->nodes.count);
    for (int number = 0; number < in->graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(in->graph, number);
        sizes[number] = 1;
        if (fw_ops[node->op].class == FW_CLASS_HOST || fw_is_reduce(node->op) ||
            fw_needs_chain(node->op) || in->facts[number].chained || node->op == FW_WRITE ||
            is_empty(in, number))
            continue;
        for (int i = 0; i < node->operand_count; i++)
            sizes[number] += sizes[node->operands[i]];
        if (node->op == FW_VIEW)
            cut_if_costly_to_broadcast(in, node);
        if (sizes[number] <= 2 * MAX_EXPRESSION_BUFFERS)
            continue;
        const fw_program *program = probe(in, number);
        in->facts[number].cut =
            program->size > MAX_EXPRESSION_SIZE || program->loaded.count > MAX_EXPRESSION_BUFFERS;
        sizes[number] = in->facts[number].cut ? 1 : (int)fw_min(sizes[number], MAX_EXPRESSION_SIZE);
    }
}

/* The largest reduction that `node` needs, no kernel computes yet, and shares its domain. */
static int choose_anchor(const partitioner *in, int node, const fw_program *alone) {
    int anchor = FW_NO_ANCHOR;
    int64_t most_work = 0;
    for (int i = 0; i < alone->wanted.count && fw_node_at(in->graph, node)->op != FW_WRITE; i++) {
        int wanted = alone->wanted.items[i];
        const fw_node *candidate = fw_node_at(in->graph, wanted);
        if (!fw_is_reduce(candidate->op) || !fw_fits_anchor(in->graph, wanted, node) ||
            (wanted != node && in->facts[wanted].computed_in != UNKNOWN))
            continue;
        int64_t work = fw_size_at(fw_node_elements(in->graph, candidate->operands[0]),
                                  in->schedule.batches.low);
        if (work > most_work) {
            most_work = work;
            anchor = wanted;
        }
    }
    return anchor;
}

static void commit(partitioner *in, int step, fw_region region, const fw_program *program) {
    in->schedule.steps.items[step].region = region;
    in->schedule.step_of[region.members.items[region.members.count - 1]] = step;
    for (int i = 0; i < program->computed.count; i++) {
        node_facts *facts = &in->facts[program->computed.items[i]];
        if (facts->computed_in == UNKNOWN)
            facts->computed_in = step;
    }
}

static bool may_join(const partitioner *in, const fw_step *step, int node, int anchor) {
    if (step->kind != FW_STEP_KERNEL || step->region.chain)
        return false;
    const fw_graph *graph = in->graph;
    int first = step->region.members.items[0];
    if ((fw_node_at(graph, first)->op == FW_WRITE) != (fw_node_at(graph, node)->op == FW_WRITE))
        return false;
    if (step->region.anchor != FW_NO_ANCHOR)
        return fw_fits_anchor(graph, step->region.anchor, node);
    if (anchor != FW_NO_ANCHOR)
        return fw_fits_anchor(graph, anchor, first);
    return fw_size_equal(fw_node_elements(graph, first), fw_node_elements(graph, node));
}

static bool join(partitioner *in, int step, int node, int anchor) {
    fw_region region = in->schedule.steps.items[step].region;
    if (region.anchor == FW_NO_ANCHOR)
        region.anchor = anchor;
    FW_PUSH(in->arena, region.members, node);
    const fw_program *program = lower_at(in, in->trials, &region, step, prefers_memory);
    if (program->wanted.count || program->latest_step >= step || !in->accepts(program))
        return false;
    commit(in, step, region, program);
    return true;
}

static int add_step(partitioner *in, fw_step step) {
    FW_PUSH(in->arena, in->schedule.steps, step);
    return in->schedule.steps.count - 1;
}

static int descending(const void *a, const void *b) {
    return *(const int *)b - *(const int *)a;
}

/* What the levels of a chain load or, with a policy, want. */
static fw_ints reads_of_chain(partitioner *in, const fw_chain *chain, int step,
                              bool (*policy)(void *, int, int)) {
    fw_lowering lowering = lowering_at(in, step, policy);
    fw_ints reads = {0};
    for (int level = 0; level < chain->level_count; level++) {
        fw_arena_clear(in->trials);
        const fw_program *program = fw_lower_level(in->trials, &lowering, chain, level);
        const fw_ints *nodes = policy ? &program->wanted : &program->loaded;
        for (int i = 0; i < nodes->count; i++)
            fw_ints_include(in->arena, &reads, nodes->items[i]);
    }
    return reads;
}

static void try_to_place_chain(partitioner *in, const fw_chain *chain, fw_ints *pending) {
    fw_ints wanted = reads_of_chain(in, chain, in->schedule.steps.count, prefers_memory);
    for (int i = 0; i < wanted.count; i++)
        FW_PUSH(in->arena, *pending, wanted.items[i]);
    if (wanted.count)
        return;
    fw_step step = {.kind = FW_STEP_KERNEL, .region = {.anchor = FW_NO_ANCHOR, .chain = chain}};
    const fw_ordered_list *results = &fw_last_level(chain)->results;
    for (int i = 0; i < results->count; i++) {
        FW_PUSH(in->arena, step.region.members, results->items[i].node);
        in->schedule.step_of[results->items[i].node] = in->schedule.steps.count;
    }
    add_step(in, step);
}

/* Places the node, or else adds to `pending` what must be placed before it. */
static void try_to_place(partitioner *in, int node, fw_ints *pending) {
    const fw_program *alone = probe(in, node);
    int anchor = choose_anchor(in, node, alone), earliest = (int)fw_max(alone->latest_step, 0);
    const fw_step *steps = in->schedule.steps.items;
    int home = in->facts[node].computed_in, trials = 0;
    if (home != UNKNOWN && may_join(in, &steps[home], node, anchor) && join(in, home, node, anchor))
        return;
    for (int step = in->schedule.steps.count - 1; step >= earliest && trials < MAX_JOIN_TRIALS;
         step--)
        if (may_join(in, &steps[step], node, anchor)) {
            if (join(in, step, node, anchor))
                return;
            trials++;
        }
    fw_region region = {.anchor = anchor};
    FW_PUSH(in->arena, region.members, node);
    const fw_program *program =
        lower_at(in, in->trials, &region, in->schedule.steps.count, prefers_memory);
    if (!program->wanted.count) {
        commit(in, add_step(in, (fw_step){.kind = FW_STEP_KERNEL}), region, program);
        return;
    }
    qsort(program->wanted.items, (size_t)program->wanted.count, sizeof(int), descending);
    for (int i = 0; i < program->wanted.count; i++)
        FW_PUSH(in->arena, *pending, program->wanted.items[i]);
}

static void place(partitioner *in, int root) {
    fw_ints pending = {0};
    FW_PUSH(in->arena, pending, root);
    while (pending.count) {
        int node = pending.items[pending.count - 1];
        if (in->schedule.step_of[node] != FW_NO_STEP || is_empty(in, node))
            pending.count--;
        else if (in->facts[node].chain)
            try_to_place_chain(in, in->facts[node].chain, &pending);
        else
            try_to_place(in, node, &pending);
    }
}

/* Whether a write may compute its value as it goes: it reads nothing that any write changes,
 * except for the very element that it is about to replace. */
static bool is_safe_in_place(partitioner *in, int write) {
    const fw_program *program = probe(in, write);
    const fw_store *store = &program->stores.items[0];
    for (int i = 0; i < program->values.count; i++) {
        const fw_value *load = fw_value_at(program, i);
        if (load->kind == FW_VALUE_LOAD && in->facts[load->node].write_count &&
            (load->node != store->node || load->index != store->index ||
             in->facts[load->node].write_count > 1))
            return false;
    }
    return true;
}

static void place_writes(partitioner *in, const fw_ints *writes) {
    for (int i = 0; i < writes->count; i++) {
        int write = writes->items[i], value = fw_node_at(in->graph, write)->operands[1];
        if (!is_safe_in_place(in, write))
            place(in, value);
    }
    /* Whatever any write loads is computed before the first of them changes an input. */
    for (int i = 0; i < writes->count; i++)
        for (bool ready = false; !ready;) {
            fw_region alone = {FW_NO_ANCHOR, {&writes->items[i], 1, 1}, NULL};
            const fw_program *program =
                lower_at(in, in->trials, &alone, in->schedule.steps.count, prefers_memory);
            ready = !program->wanted.count;
            if (!ready)
                place(in, program->wanted.items[0]);
        }
    for (int i = 0; i < writes->count; i++)
        place(in, writes->items[i]);
}

static void place_host_node(partitioner *in, int number) {
    const fw_node *node = fw_node_at(in->graph, number);
    int *step_of = in->schedule.step_of;
    if (node->op == FW_RESULT) {
        step_of[number] = step_of[node->operands[0]];
        FW_PUSH(in->arena, in->schedule.steps.items[step_of[number]].writes, number);
        return;
    }
    fw_step step = {.kind = node->op == FW_SEED ? FW_STEP_SEED : FW_STEP_EXTERNAL, .node = number};
    for (int i = 0; i < node->operand_count; i++)
        FW_PUSH(in->arena, step.reads, node->operands[i]);
    step_of[number] = add_step(in, step);
}

/* Drops the stores that nothing came to load, and records what each kernel reads and writes. */
static void finish_kernels(partitioner *in, bool *needed) {
    for (int number = in->schedule.steps.count - 1; number >= 0; number--) {
        fw_step *step = &in->schedule.steps.items[number];
        fw_ints *members = &step->region.members;
        if (step->region.chain) {
            step->writes = *members;
            step->reads = reads_of_chain(in, step->region.chain, number, NULL);
            for (int i = 0; i < step->reads.count; i++)
                needed[step->reads.items[i]] = true;
            continue;
        }
        int kept = 0;
        for (int i = 0; i < members->count; i++)
            if (needed[members->items[i]])
                members->items[kept++] = members->items[i];
        members->count = kept;
        if (!kept)
            continue;
        const fw_program *program = lower_at(in, in->trials, &step->region, number, NULL);
        for (int i = 0; i < program->loaded.count; i++) {
            needed[program->loaded.items[i]] = true;
            FW_PUSH(in->arena, step->reads, program->loaded.items[i]);
        }
        for (int i = 0; i < program->stores.count; i++)
            fw_ints_include(in->arena, &step->writes, program->stores.items[i].node);
    }
}

/* Other kernels load a chain's results, and need none of its other nodes but for views of those. */
static void note_chain(partitioner *in, const fw_chain *chain) {
    for (const fw_level *level = chain->levels; level <= fw_last_level(chain); level++)
        for (int i = 0; i < level->nodes.count; i++)
            in->facts[level->nodes.items[i].node].chained = true;
    const fw_ordered_list *results = &fw_last_level(chain)->results;
    for (int i = 0; i < results->count; i++) {
        in->facts[results->items[i].node].cut = true;
        in->facts[results->items[i].node].chain = chain;
    }
}

fw_schedule fw_partition(fw_arena *arena, fw_arena scratch[2], const fw_chained *chained,
                         fw_batches batches, fw_accepts accepts) {
    const fw_graph *graph = chained->graph;
    int count = graph->nodes.count;
    partitioner in = {arena,
                      &scratch[0],
                      &scratch[1],
                      graph,
                      accepts,
                      {.graph = graph, .batches = batches},
                      FW_NEW(arena, node_facts, count)};
    in.schedule.step_of = FW_NEW(arena, int, count);
    bool *needed = FW_NEW(arena, bool, count);
    fw_ints writes = {0};
    for (int number = 0; number < count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        in.schedule.step_of[number] = node->op == FW_INPUT ? FW_BEFORE_ALL_STEPS : FW_NO_STEP;
        in.facts[number] = (node_facts){.computed_in = UNKNOWN, .reads = UNKNOWN};
        for (int i = 0; node->op == FW_EXTERNAL && i < node->operand_count; i++)
            needed[node->operands[i]] = true;
        if (node->op == FW_WRITE && !is_empty(&in, number)) {
            needed[number] = true;
            in.facts[node->operands[0]].write_count++;
            FW_PUSH(arena, writes, number);
        }
    }
    for (int i = 0; i < graph->outputs.count; i++)
        needed[graph->outputs.items[i]] = true;
    for (int i = 0; i < chained->chains.count; i++)
        note_chain(&in, &chained->chains.items[i].chain);
    cut_large_expressions(&in);
    for (int number = 0; number < count; number++) {
        fw_op op = fw_node_at(graph, number)->op;
        if (fw_ops[op].class == FW_CLASS_HOST)
            place_host_node(&in, number);
        else if (needed[number] && op != FW_WRITE)
            place(&in, number);
    }
    place_writes(&in, &writes);
    finish_kernels(&in, needed);
    return in.schedule;
}
