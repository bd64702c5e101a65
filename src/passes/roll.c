/* Makes a loop of the steps that a Python loop has unrolled, where those are a recurrent cell's. */
#include "passes/cells.h"
#include "passes/passes.h"

/* As in ops/recurrent.py: with more multiply-adds in a step, the library's products are faster. */
enum { MOST_PRODUCTS = 1 << 25 };

typedef struct roller {
    fw_arena *arena, *scratch;
    const fw_planning *planning;
    const fw_graph *graph;
    const int *uses;
    int *next; /* for a matmul, the next with its weights, or 0 */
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
    return skeleton && !skeleton->is_last_resort &&
           fw_size_at(shape.samples, in->planning->ranges.low) <=
               MOST_PRODUCTS / (shape.gates * shape.width * shape.width);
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

static int view_state(fw_graph *graph, int loop, const fw_node *state, int place) {
    const fw_shape shape = fw_node_at(graph, loop)->shape;
    const int64_t states = shape.extents[2].fixed;
    fw_size strides[FW_MAX_RANK];
    fw_shape_strides(&shape, strides);
    const fw_size offset = fw_size_add(fw_size_multiply(strides[0], fw_fixed(place / states)),
                                       fw_size_multiply(strides[2], fw_fixed(place % states)));
    const int rows = fw_add_view(graph, loop, &(fw_shape){2, {shape.extents[1], shape.extents[3]}},
                                 (fw_size[]){strides[1], strides[3]}, offset);
    return state->shape.rank == 2 && fw_size_equal(state->shape.extents[1], shape.extents[3])
               ? rows
               : fw_add_reshape(graph, rows, &state->shape);
}

/* The unrolled steps stay, since a later loop's last states are among them, used or not. Returns
 * NULL as find_early does. */
static const fw_graph *replace_states(const roller *in, const fw_graph *grown,
                                      const fw_cell_match *match, const fw_ints *products) {
    const int count = in->graph->nodes.count;
    const int states = (int)fw_node_at(grown, match->loop)->shape.extents[2].fixed;
    int *place_of = FW_NEW(in->arena, int, count), first_state = count;
    for (int place = 0; place < states * products->count; place++) {
        const int node = match->states[place % states][place / states];
        place_of[node] = place + 1;
        first_state = (int)fw_min(first_state, node);
    }
    const bool *is_early = find_early(in, grown, match->loop, first_state);
    if (!is_early)
        return NULL;
    fw_graph *graph = fw_graph_new(in->arena);
    fw_graph_reserve(graph, grown->nodes.count + states * products->count);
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
            renamed[number] = round && place_of[number] ? view_state(graph, renamed[match->loop],
                                                                     &node, place_of[number] - 1)
                                                        : fw_graph_add(graph, node);
        }
    for (int i = 0; i < in->graph->outputs.count; i++)
        fw_graph_add_output(graph, renamed[in->graph->outputs.items[i]]);
    return graph;
}

/* Those that remain once pieces are stacked. */
static int count_matmuls(fw_arena *scratch, const fw_graph *graph) {
    fw_arena_clear(scratch);
    graph = fw_stack_pieces(scratch, graph);
    const int *uses = fw_count_uses(scratch, graph);
    int count = 0;
    for (int number = 0; number < graph->nodes.count; number++)
        count += uses[number] && fw_node_at(graph, number)->op == FW_MATMUL;
    return count;
}

/* The steps would still be computed one by one if a backward pass read their gates. */
static bool saves_steps(const roller *in, const fw_graph *rolled, int steps) {
    const int before = count_matmuls(in->scratch, in->graph);
    return count_matmuls(in->scratch, rolled) <= before - steps / 2;
}

static bool is_chain(const roller *in, const fw_ints *products) {
    const int first = products->items[1], last = products->items[2];
    bool *depends = FW_NEW(in->arena, bool, last - first + 1);
    depends[0] = true;
    for (int number = first + 1; number <= last; number++) {
        const fw_node *node = fw_node_at(in->graph, number);
        for (int i = 0; i < node->operand_count; i++)
            depends[number - first] |=
                node->operands[i] >= first && depends[node->operands[i] - first];
    }
    return depends[last - first];
}

/* The first step may differ from the others. */
static const fw_graph *roll(const roller *in, fw_ints products) {
    if (products.count < FW_FEWEST_STEPS || !is_chain(in, &products))
        return NULL;
    fw_arena_clear(in->scratch);
    fw_graph *grown = fw_rebuild(in->scratch, in->graph, keep, NULL, NULL);
    for (int skipped = 0; skipped < 2; skipped++, products.items++, products.count--) {
        const fw_cell_match match =
            fw_match_cell(in->scratch, grown, products.items, products.count);
        if (match.loop == FW_NO_NODE)
            continue;
        const fw_graph *rolled =
            pays(in, grown, match.loop) ? replace_states(in, grown, &match, &products) : NULL;
        return rolled && saves_steps(in, rolled, products.count) ? rolled : NULL;
    }
    return NULL;
}

/* The matmuls from `first` on; or of those, the ones that are evenly spaced, as one loop's mostly
 * are. Its first step is longer, since it adds what all share. */
static fw_ints products_from(const roller *in, int first, bool is_even) {
    fw_ints run = {0};
    for (int next = first; next; next = in->next[next]) {
        if (is_even && run.count > 2 &&
            next - run.items[run.count - 1] != run.items[2] - run.items[1])
            break;
        FW_PUSH(in->arena, run, next);
    }
    return run;
}

/* Several loops may share the weights. */
static const fw_graph *roll_any(const roller *in, int first) {
    const fw_ints all = products_from(in, first, false);
    const fw_graph *rolled = roll(in, all);
    while (first && !rolled && all.count > FW_FEWEST_STEPS) {
        const fw_ints run = products_from(in, first, true);
        rolled = run.count < all.count ? roll(in, run) : NULL;
        first = in->next[run.count < FW_FEWEST_STEPS ? first : run.items[run.count - 1]];
    }
    return rolled;
}

static const fw_graph *roll_one(roller *in) {
    const fw_graph *graph = in->graph;
    in->uses = fw_count_uses(in->arena, graph);
    in->next = FW_NEW(in->arena, int, graph->nodes.count);
    int *first_of = FW_NEW(in->arena, int, graph->nodes.count);
    for (int number = graph->nodes.count - 1; number >= 0; number--) {
        const fw_node *node = fw_node_at(graph, number);
        if (node->op == FW_MATMUL && in->uses[number] && !node->attributes.groups) {
            in->next[number] = first_of[node->operands[1]];
            first_of[node->operands[1]] = number;
        }
    }
    const fw_graph *rolled = NULL;
    for (int weights = 0; weights < graph->nodes.count && !rolled; weights++)
        rolled = roll_any(in, first_of[weights]);
    return rolled;
}

const fw_graph *fw_roll_loops(const fw_pass_context *context, const fw_graph *graph) {
    fw_arena *arena = context->arena;
    roller in = {arena, context->scratch, context->planning, .graph = graph};
    for (const fw_graph *rolled; (rolled = roll_one(&in));)
        in.graph = rolled;
    return in.graph == graph ? graph : fw_drop_unused(arena, fw_stack_pieces(arena, in.graph));
}
