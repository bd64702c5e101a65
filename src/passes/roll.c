/* Makes a loop of the steps that a Python loop has unrolled, where those are a recurrent cell's. */
#include "passes/cells.h"
#include "passes/passes.h"

/* As in ops/recurrent.py: with more multiply-adds in a step, the library's products are faster. */
enum { MOST_PRODUCTS = 1 << 25 };
/* Each loop costs a copy of the graph, so a chain is not cut finer than this. */
enum { MOST_RUNS = 8 };

typedef struct roller {
    fw_arena *arena, *scratch;
    const fw_planning *planning;
    const fw_graph *graph;
    int steps; /* of all the loops so far */
} roller;

static int keep(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    (void)state, (void)number, (void)operands;
    return fw_graph_add(graph, *node);
}

static bool pays(const roller *in, const fw_graph *graph, int loop) {
    const fw_group group = {.anchor = loop};
    const fw_loop_shape shape = fw_loop_shape_of(graph, fw_node_at(graph, loop));
    const fw_skeleton *skeleton =
        fw_best_bid(&(fw_offer){in->planning, graph, .group = &group}, FW_TAKES_LOOP).skeleton;
    const int64_t weights =
        shape.stages * shape.gates * shape.mixed_states * shape.width * shape.width;
    return skeleton && !skeleton->is_last_resort &&
           weights <=
               MOST_PRODUCTS / fw_max(fw_size_at(shape.samples, in->planning->ranges.low), 1);
}

/* What comes ahead of the states: the loop, with all that it needs. Returns NULL if something with
 * an effect would lose its turn. */
static bool *find_early(const roller *in, const fw_graph *grown, int loop, int first_state) {
    bool *is_early = FW_NEW(in->arena, bool, grown->nodes.count);
    is_early[loop] = true;
    for (int number = grown->nodes.count - 1; number >= 0; number--) {
        const fw_node *node = fw_node_at(grown, number);
        if (is_early[number] && number >= first_state &&
            (node->op == FW_SCATTER || fw_has_turn(node->op)))
            return NULL;
        is_early[number] |= number < first_state || node->op == FW_INPUT;
        for (int i = 0; is_early[number] && i < node->operand_count; i++)
            is_early[node->operands[i]] = true;
    }
    return is_early;
}

static int view_states(fw_graph *graph, int loop, const fw_node *holder,
                       const fw_held_states *held) {
    const fw_shape shape = fw_node_at(graph, loop)->shape;
    const fw_size columns = fw_size_multiply(shape.extents[3], fw_fixed(held->count));
    fw_size strides[FW_MAX_RANK];
    fw_shape_strides(&shape, strides);
    const fw_size offset = fw_size_add(fw_size_multiply(strides[0], fw_fixed(held->step)),
                                       fw_size_multiply(strides[2], fw_fixed(held->first)));
    const int rows = fw_add_view(graph, loop, &(fw_shape){2, {shape.extents[1], columns}},
                                 (fw_size[]){strides[1], strides[3]}, offset);
    return holder->shape.rank == 2 && fw_size_equal(holder->shape.extents[1], columns)
               ? rows
               : fw_add_reshape(graph, rows, &holder->shape);
}

/* The unrolled steps stay, since a later loop's last states are among them, used or not. Returns
 * NULL as find_early does. */
static const fw_graph *replace_states(const roller *in, const fw_graph *grown,
                                      const fw_cell_match *match) {
    const int count = in->graph->nodes.count;
    int *place_of = FW_NEW(in->arena, int, count), first_state = count;
    for (int place = 0; place < match->holders.count; place++) {
        const int node = match->holders.items[place].node;
        place_of[node] = place + 1;
        first_state = (int)fw_min(first_state, node);
    }
    const bool *is_early = find_early(in, grown, match->loop, first_state);
    if (!is_early)
        return NULL;
    fw_graph *graph = fw_graph_new(in->arena);
    fw_graph_reserve(graph, grown->nodes.count + match->holders.count);
    int *renamed = FW_NEW(in->arena, int, grown->nodes.count);
    for (int round = 0; round < 2; round++)
        for (int number = 0; number < (round ? count : grown->nodes.count); number++) {
            if (is_early[number] == round)
                continue;
            fw_node node = *fw_node_at(grown, number);
            int *operands = FW_NEW(in->arena, int, node.operand_count);
            for (int i = 0; i < node.operand_count; i++)
                operands[i] = renamed[node.operands[i]];
            node.operands = operands;
            renamed[number] = round && place_of[number]
                                  ? view_states(graph, renamed[match->loop], &node,
                                                &match->holders.items[place_of[number] - 1])
                                  : fw_graph_add(graph, node);
        }
    for (int i = 0; i < in->graph->outputs.count; i++)
        fw_graph_add_output(graph, renamed[in->graph->outputs.items[i]]);
    return graph;
}

/* Matmuls of the same weights, of which each needs the one before. */
typedef struct chain {
    fw_arena *arena;
    fw_graph *grown;
    fw_ints products;
} chain;

static fw_cell_match match_run(const chain *in, fw_run run) {
    return fw_match_cell(in->arena, in->grown, in->products.items + run.first, run.count);
}

static bool is_cell(void *state, fw_run run) {
    return match_run(state, run).loop != FW_NO_NODE;
}

/* Several loops may share the weights. */
static const fw_graph *roll_chain(roller *in, fw_ints products) {
    fw_arena_clear(in->scratch);
    chain own = {in->scratch, fw_rebuild(in->scratch, in->graph, keep, NULL, NULL), products};
    for (fw_run run = {0};
         (run = fw_next_run(run.first + run.count, products.count, is_cell, &own)).count;) {
        const fw_cell_match match = match_run(&own, run);
        const bool is_worth_it = run.count >= products.count / MOST_RUNS && match.holders.count &&
                                 pays(in, own.grown, match.loop);
        const fw_graph *rolled = is_worth_it ? replace_states(in, own.grown, &match) : NULL;
        if (rolled) {
            in->steps += run.count;
            return rolled;
        }
    }
    return NULL;
}

static bool needs(const roller *in, int later, int earlier) {
    bool *depends = FW_NEW(in->scratch, bool, later - earlier + 1);
    depends[0] = true;
    for (int number = earlier + 1; number <= later; number++) {
        const fw_node *node = fw_node_at(in->graph, number);
        for (int i = 0; i < node->operand_count; i++)
            depends[number - earlier] |=
                node->operands[i] >= earlier && depends[node->operands[i] - earlier];
    }
    return depends[later - earlier];
}

static const fw_graph *roll_one(roller *in) {
    const fw_graph *graph = in->graph, *rolled = NULL;
    const int *uses = fw_count_uses(in->arena, graph);
    int *next = FW_NEW(in->arena, int, graph->nodes.count);
    int *first_of = FW_NEW(in->arena, int, graph->nodes.count);
    for (int number = graph->nodes.count - 1; number >= 0; number--) {
        const fw_node *node = fw_node_at(graph, number);
        if (node->op == FW_MATMUL && uses[number] && !node->attributes.groups) {
            next[number] = first_of[node->operands[1]];
            first_of[node->operands[1]] = number;
        }
    }
    for (int weights = 0; weights < graph->nodes.count && !rolled; weights++) {
        fw_ints products = {0};
        for (int own = first_of[weights]; own && !rolled; own = next[own]) {
            FW_PUSH(in->arena, products, own);
            if (next[own] && needs(in, next[own], own))
                continue;
            rolled = products.count >= FW_FEWEST_STEPS ? roll_chain(in, products) : NULL;
            products.count = 0;
        }
    }
    return rolled;
}

static int count_matmuls(fw_arena *arena, const fw_graph *graph) {
    const int *uses = fw_count_uses(arena, graph);
    int count = 0;
    for (int number = 0; number < graph->nodes.count; number++)
        count += uses[number] && fw_node_at(graph, number)->op == FW_MATMUL;
    return count;
}

const fw_graph *fw_roll_loops(const fw_pass_context *context, const fw_graph *graph) {
    fw_arena *arena = context->arena;
    roller in = {arena, context->scratch, context->planning, .graph = graph};
    for (const fw_graph *rolled; (rolled = roll_one(&in));)
        in.graph = rolled;
    if (!in.steps)
        return graph;
    /* The steps would still be computed one by one if their gates were outputs. */
    const fw_graph *gathered = fw_gather_steps(arena, in.graph);
    return count_matmuls(arena, gathered) <= count_matmuls(arena, graph) - in.steps / 2 ? gathered
                                                                                        : graph;
}
