/* Overlaps stacked loops. A loop whose input's products are those of the states of the loop below
 * makes them itself, a step at a time, and so need not wait for that one to end. */
#include "graph/build.h"
#include "lower/layout.h"
#include "passes/passes.h"

enum { NONE = -1 };

typedef struct stacking {
    int feed, matmul; /* the loop below, and the product of its states; or 0 */
    int first;        /* the lowest loop of its stack */
    int height;       /* of the first: how many loops the stack has */
    bool feeds;
} stacking;

typedef struct feeder {
    fw_arena *arena;
    const fw_planning *planning;
    const fw_graph *graph;
    stacking *links;

    /* Of the loop in hand. */
    fw_loop_shape shape;
    fw_indexes indexes;
    int own_place;
} feeder;

static void take_up(feeder *in, const fw_graph *graph, const fw_node *loop) {
    in->shape = fw_loop_shape_of(graph, loop);
    in->indexes = (fw_indexes){in->arena,         in->planning->ranges,
                               in->shape.samples, fw_fixed(in->shape.width),
                               in->shape.steps,   .interned.arena = in->arena};
    in->own_place = fw_index_in_matrices(&in->indexes, false);
}

/* One of the `count` runs of columns that each sample has at each step. */
static fw_node view_of_run(const feeder *in, int64_t run, int64_t count) {
    const fw_size width = fw_fixed(in->shape.width), pitch = fw_fixed(count * in->shape.width);
    return (fw_node){
        FW_VIEW,
        FW_F32,
        {3, {in->shape.steps, in->shape.samples, width}},
        .attributes = {.strides = {fw_size_multiply(in->shape.samples, pitch), pitch, fw_fixed(1)},
                       .offset = fw_fixed(run * in->shape.width)}};
}

typedef struct source {
    int node, index;
    fw_dtype narrowest; /* that it is rounded to on the way, or else f32 */
} source;

/* Where the element at the body's own place comes from, through what only moves or rounds it. */
static source trace(feeder *in, const fw_graph *graph, int number) {
    source at = {number, in->own_place, FW_F32};
    for (;;) {
        const fw_node *node = fw_node_at(graph, at.node);
        const bool rounds = node->dtype == FW_F16 || node->dtype == FW_BF16;
        if (node->dtype != FW_F32 && node->dtype != at.narrowest) {
            if (!rounds || at.narrowest != FW_F32)
                return (source){.node = NONE};
            at.narrowest = node->dtype;
        }
        const bool is_whole =
            node->op == FW_INSERT &&
            fw_shape_equal(&node->shape, &fw_node_at(graph, node->operands[1])->shape);
        if (node->op == FW_VIEW)
            at.index = fw_view_index(&in->indexes, node, at.index);
        else if (node->op != FW_CAST && !is_whole)
            return at;
        at.node = node->operands[is_whole];
    }
}

/* The gate whose columns of a matmul it is, or NONE. */
static int gate_at(feeder *in, source at) {
    for (int gate = 0; gate < in->shape.gates; gate++) {
        const fw_node run = view_of_run(in, gate, in->shape.gates);
        if (at.index == fw_view_index(&in->indexes, &run, in->own_place))
            return gate;
    }
    return NONE;
}

/* The loop like this one whose first states the node multiplies, or NONE. */
static int feed_of(feeder *in, const fw_node *loop, int product) {
    const fw_graph *graph = in->graph;
    const fw_node *matmul = fw_node_at(graph, product);
    const fw_loop_shape *own = &in->shape;
    const fw_shape rows = {
        3, {fw_fixed(1), fw_size_multiply(own->steps, own->samples), fw_fixed(own->width)}};
    if (matmul->op != FW_MATMUL || !fw_size_is(matmul->shape.extents[2], own->gates * own->width) ||
        !fw_shape_equal(&fw_node_at(graph, matmul->operands[0])->shape, &rows))
        return NONE;
    const source left = trace(in, graph, matmul->operands[0]);
    if (left.node == NONE || left.narrowest != fw_node_at(graph, matmul->operands[1])->dtype)
        return NONE;
    const fw_node *feed = fw_node_at(graph, left.node), states = view_of_run(in, 0, own->states);
    const bool is_alike =
        feed->op == FW_LOOP && fw_shape_equal(&feed->shape, &loop->shape) &&
        feed->attributes.is_backwards == loop->attributes.is_backwards &&
        fw_shape_equal(&fw_node_at(graph, feed->operands[FW_LOOP_WEIGHTS])->shape,
                       &fw_node_at(graph, loop->operands[FW_LOOP_WEIGHTS])->shape);
    return is_alike && left.index == fw_view_index(&in->indexes, &states, in->own_place) ? left.node
                                                                                         : NONE;
}

/* The nodes of a loop's body, and what those load. */
static bool *find_body(const feeder *in, const fw_graph *graph, const fw_node *loop) {
    bool *is_body = FW_NEW(in->arena, bool, graph->nodes.count);
    for (int place = FW_LOOP_BODY; place < loop->operand_count; place++)
        is_body[loop->operands[place]] = true;
    for (int number = graph->nodes.count - 1; number >= 0; number--) {
        const fw_node *node = fw_node_at(graph, number);
        for (int i = 0; is_body[number] && fw_is_pointwise(node->op) && i < node->operand_count;
             i++)
            is_body[node->operands[i]] = true;
    }
    return is_body;
}

/* The matmul of which a body's node is a gate's columns, or NONE. */
static int product_under(feeder *in, const fw_graph *graph, int number) {
    const fw_node *node = fw_node_at(graph, number);
    if (node->op != FW_VIEW || node->shape.rank != 3 || node->dtype != FW_F32)
        return NONE;
    const source at = trace(in, graph, number);
    return at.node != NONE && gate_at(in, at) != NONE ? at.node : NONE;
}

/* Whether the loop needs anything of a stack but the product's left operand. */
static bool needs_more(feeder *in, int number, const bool *is_body, stacking found) {
    const fw_graph *graph = in->graph;
    bool *depends = FW_NEW(in->arena, bool, number + 1);
    depends[found.first] = true;
    for (int next = found.first + 1; next <= number; next++) {
        const fw_node *node = fw_node_at(graph, next);
        const bool is_fed = is_body[next] && product_under(in, graph, next) == found.matmul;
        const fw_node *read = is_fed ? fw_node_at(graph, found.matmul) : node;
        for (int i = is_fed; i < read->operand_count; i++)
            depends[next] |= depends[read->operands[i]];
    }
    return depends[number];
}

static bool pays(const feeder *in, int height) {
    const double alone = fw_time_of_loops(in->planning, &in->shape, 1);
    return fw_time_of_loops(in->planning, &in->shape, height + 1) <
           fw_time_of_loops(in->planning, &in->shape, height) + alone;
}

/* The loops of a stack are all cut alike, by their shape alone. */
static bool is_plain(const feeder *in, int number) {
    const fw_node *loop = fw_node_at(in->graph, number);
    return !loop->attributes.later_stages && !fw_count_unit_reductions(in->arena, in->graph, loop);
}

static bool link_loop(feeder *in, int number) {
    const fw_node *loop = fw_node_at(in->graph, number);
    take_up(in, in->graph, loop);
    in->links[number] = (stacking){.first = number, .height = 1};
    const bool *is_body = find_body(in, in->graph, loop);
    for (int read = 0; read < number; read++) {
        const int product = is_body[read] ? product_under(in, in->graph, read) : NONE;
        const int feed = product == NONE ? NONE : feed_of(in, loop, product);
        if (feed == NONE)
            continue;
        const stacking found = {feed, product, .first = in->links[feed].first};
        if (in->links[feed].feeds || !is_plain(in, feed) || !is_plain(in, number) ||
            !pays(in, in->links[found.first].height) || needs_more(in, number, is_body, found))
            return false;
        in->links[number] = found;
        in->links[found.first].height++;
        return in->links[feed].feeds = true;
    }
    return false;
}

/* A gate's columns of the matmul, as the product that the loop's kernel makes. */
static int add_fed_gate(feeder *in, fw_graph *graph, int read) {
    const source at = trace(in, graph, read);
    const fw_node matmul = *fw_node_at(graph, at.node);
    const int gate = gate_at(in, at);
    const fw_node run = view_of_run(in, gate, in->shape.gates);
    int sum =
        fw_graph_add(graph, (fw_node){FW_CARRIED,
                                      FW_F32,
                                      run.shape,
                                      {.value.integer = in->shape.gates + in->shape.states + gate},
                                      .origin = matmul.origin});
    if (matmul.operand_count > 2) {
        const int addend = fw_add_view(graph, matmul.operands[2], &run.shape,
                                       run.attributes.strides, run.attributes.offset);
        sum = fw_add_pointwise(graph, FW_ADD, FW_F32,
                               (int[]){sum, fw_add_cast(graph, addend, FW_F32)});
    }
    return fw_add_cast(graph, fw_add_cast(graph, sum, at.narrowest), FW_F32);
}

/* The matmul stays for whatever else reads it, such as a backward pass. */
static int add_fed_loop(feeder *in, fw_graph *graph, fw_node loop, int matmul, int feed) {
    take_up(in, graph, &loop);
    const int count = graph->nodes.count;
    const bool *is_body = find_body(in, graph, &loop);
    int *renamed = FW_NEW(in->arena, int, count), operands[FW_MOST_LOOP_OPERANDS];
    for (int number = 0; number < count; number++) {
        fw_node node = *fw_node_at(graph, number);
        renamed[number] = number;
        if (is_body[number] && product_under(in, graph, number) == matmul) {
            renamed[number] = add_fed_gate(in, graph, number);
        } else if (is_body[number] && fw_is_pointwise(node.op)) {
            for (int i = 0; i < node.operand_count; i++)
                operands[i] = renamed[node.operands[i]];
            node.operands = operands;
            renamed[number] = fw_graph_add(graph, node);
        }
    }
    for (int i = 0; i < loop.operand_count; i++)
        operands[i] = i < FW_LOOP_BODY ? loop.operands[i] : renamed[loop.operands[i]];
    operands[loop.operand_count++] = feed;
    operands[loop.operand_count++] = fw_node_at(graph, matmul)->operands[1];
    loop.operands = operands;
    return fw_graph_add(graph, loop);
}

typedef struct rewriter {
    feeder *in;
    int *renamed;
} rewriter;

static int rewrite(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    (void)operands;
    const rewriter *own = state;
    const stacking *links = own->in->links, *found = &links[number];
    if (found->matmul || found->feeds)
        node->attributes.value.integer = links[found->first].height;
    return own->renamed[number] =
               found->matmul ? add_fed_loop(own->in, graph, *node, own->renamed[found->matmul],
                                            own->renamed[found->feed])
                             : fw_graph_add(graph, *node);
}

const fw_graph *fw_feed_loops(fw_arena *arena, const fw_graph *graph, const fw_planning *planning) {
    feeder in = {arena, planning, graph, .links = FW_NEW(arena, stacking, graph->nodes.count)};
    const int *uses = fw_count_uses(arena, graph);
    bool any = false;
    for (int number = 0; planning->target->is_gpu && number < graph->nodes.count; number++)
        if (fw_node_at(graph, number)->op == FW_LOOP && uses[number])
            any |= link_loop(&in, number);
    if (!any)
        return graph;
    rewriter state = {&in, FW_NEW(arena, int, graph->nodes.count)};
    return fw_drop_unused(arena, fw_rebuild(arena, graph, rewrite, &state, NULL));
}
