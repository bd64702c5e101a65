/* Parts what a log density computes from its data alone from what depends on the point. */
#include "mcmc/density.h"

#include <stdlib.h>

#include "graph/build.h"
#include "passes/passes.h"

typedef enum dependence { ON_NOTHING, ON_DATA, ON_POINT } dependence;

static dependence *find_dependences(fw_arena *arena, const fw_graph *graph) {
    dependence *found = FW_NEW(arena, dependence, graph->nodes.count);
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        /* Only a sampler can scatter or factor, and only a plan can report a bad index. */
        if (number == graph->inputs.items[0] || node->op == FW_SCATTER_SUM ||
            fw_is_matrix_op(node->op))
            found[number] = ON_POINT;
        else if (node->op == FW_INPUT || node->op == FW_EXTERNAL || node->op == FW_CHECKED)
            found[number] = ON_DATA;
        for (int i = 0; i < node->operand_count; i++)
            if (found[node->operands[i]] > found[number])
                found[number] = found[node->operands[i]];
    }
    return found;
}

/* As in the gradient of a maximum. */
static bool is_surely_in_range(const fw_graph *graph, int index, int extent) {
    const fw_node *source = fw_node_at(graph, fw_under_views(graph, index));
    const fw_node *bound = fw_node_at(graph, extent);
    return (source->op == FW_ARGMAX || source->op == FW_ARGMIN) && bound->op == FW_CONSTANT &&
           fw_reduced_length(graph, source).fixed <= bound->attributes.value.integer;
}

static int simplify_for_chains(void *state, fw_graph *graph, int number, fw_node *node,
                               int *operands) {
    const dependence *depends = state;
    if (node->op == FW_CHECKED && is_surely_in_range(graph, operands[0], operands[1]))
        return operands[0];
    if (node->op != FW_DIV || depends[number] != ON_POINT || !fw_dtypes[node->dtype].floating)
        return fw_graph_add(graph, *node);
    /* A divisor is often data, or shared by many rows. Its reciprocal is then taken once. */
    fw_node divisor = *fw_node_at(graph, operands[1]);
    int one = fw_add_constant(graph, node, 1);
    return fw_add_like(graph, node, FW_MUL, operands[0],
                       fw_add_like(graph, &divisor, FW_DIV, one, operands[1]));
}

static const char *complaint_about(const fw_node *node, dependence depends) {
    if (fw_is_draw(node->op))
        return "it is random";
    if (node->op == FW_WRITE)
        return "it changes the point or the data in place";
    if (depends != ON_POINT)
        return NULL;
    if (node->op == FW_CHECKED)
        return "its indices depend on the point";
    if (node->op == FW_EXTERNAL || fw_is_product_or_pool(node->op) || node->op == FW_SCATTER ||
        (fw_is_scan(node->op) && !(node->op == FW_CUMSUM && fw_dtypes[node->dtype].floating)))
        return "it depends on the point, and has no form inside a chain";
    return NULL;
}

typedef struct splitter {
    const fw_graph *whole;
    const dependence *depends;
    bool transposes;
    fw_density parts;
    int *in_prologue, *in_density; /* for each node of the whole */
    fw_ints handed;                /* the prologue's nodes that the density reads */
} splitter;

static int copy_node(const splitter *in, fw_graph *graph, int number, const int *renamed) {
    fw_node node = *fw_node_at(in->whole, number);
    int *operands = FW_NEW(graph->arena, int, node.operand_count);
    for (int i = 0; i < node.operand_count; i++)
        operands[i] = renamed[node.operands[i]];
    node.operands = operands;
    return fw_graph_add(graph, node);
}

/* The density's input for a node of the prologue. */
static int hand_over(splitter *in, int number) {
    fw_graph *prologue = in->parts.prologue, *density = in->parts.graph;
    int position = fw_ints_include(density->arena, &in->handed, number);
    if (position == prologue->outputs.count) {
        fw_node node = *fw_node_at(prologue, number);
        fw_graph_add_output(prologue, fw_add_like(prologue, &node, FW_COPY, number, 0));
        fw_graph_add(density, (fw_node){.op = FW_INPUT,
                                        .dtype = node.dtype,
                                        .shape = node.shape,
                                        .attributes.alignment = FW_VECTOR_BYTES,
                                        .origin = FW_NO_ORIGIN});
    }
    return density->inputs.items[1 + position];
}

/* Hands over a view of the prologue's with its axes by length. Returns -1 if that gains nothing. */
static int hand_over_transposed(splitter *in, int source, const fw_node *view) {
    const fw_size *extents = view->shape.extents, *strides = view->attributes.strides;
    int order[FW_MAX_RANK], count = 0;
    for (int axis = 0; axis < view->shape.rank; axis++) {
        if (extents[axis].fixed < 2 || !strides[axis].fixed)
            continue;
        int place = count++;
        for (; place && extents[order[place - 1]].fixed > extents[axis].fixed; place--)
            order[place] = order[place - 1];
        order[place] = axis;
    }
    if (!in->transposes || !count || extents[order[count - 1]].fixed <= FW_MOST_UNROLLED ||
        llabs(strides[order[count - 1]].fixed) == 1)
        return -1;
    fw_shape sorted = {.rank = count};
    fw_size there[FW_MAX_RANK], dense[FW_MAX_RANK], back[FW_MAX_RANK] = {{0}};
    for (int i = 0; i < count; i++) {
        sorted.extents[i] = extents[order[i]];
        there[i] = strides[order[i]];
    }
    fw_shape_strides(&sorted, dense);
    for (int i = 0; i < count; i++)
        back[order[i]] = dense[i];
    int copy = fw_add_view(in->parts.prologue, source, &sorted, there, view->attributes.offset);
    return fw_add_view(in->parts.graph, hand_over(in, copy), &view->shape, back, fw_fixed(0));
}

/* Views stay in the density, so that no broadcast is stored. */
static int read_data(splitter *in, int number) {
    fw_node view = *fw_node_at(in->whole, number);
    int source = in->in_prologue[view.op == FW_VIEW ? view.operands[0] : number];
    if (view.op != FW_VIEW) {
        view.attributes = (fw_attributes){0};
        fw_shape_strides(&view.shape, view.attributes.strides);
    }
    int transposed = hand_over_transposed(in, source, &view);
    return transposed >= 0 ? transposed
                           : fw_add_view(in->parts.graph, hand_over(in, source), &view.shape,
                                         view.attributes.strides, view.attributes.offset);
}

static int in_density(splitter *in, int number) {
    if (in->depends[number] == ON_DATA)
        in->in_density[number] = read_data(in, number);
    return in->in_density[number];
}

static void place_node(splitter *in, int number, bool is_used) {
    const fw_node *node = fw_node_at(in->whole, number);
    if (in->depends[number] != ON_POINT || node->op == FW_INPUT)
        in->in_prologue[number] = copy_node(in, in->parts.prologue, number, in->in_prologue);
    if (in->depends[number] == ON_DATA || !is_used || node->op == FW_INPUT)
        return;
    for (int i = 0; i < node->operand_count; i++)
        in_density(in, node->operands[i]);
    in->in_density[number] = copy_node(in, in->parts.graph, number, in->in_density);
}

fw_density fw_split_density(fw_arena *arena, const fw_graph *graph, bool transposes,
                            fw_obstacle *obstacle) {
    graph = fw_simplify(arena, graph, NULL);
    graph = fw_rebuild(arena, graph, simplify_for_chains, find_dependences(arena, graph), NULL);
    splitter in = {.whole = graph,
                   .depends = find_dependences(arena, graph),
                   .transposes = transposes,
                   .parts = {fw_graph_new(arena), fw_graph_new(arena)},
                   .in_prologue = FW_NEW(arena, int, graph->nodes.count),
                   .in_density = FW_NEW(arena, int, graph->nodes.count)};
    int point = graph->inputs.items[0];
    in.in_density[point] = copy_node(&in, in.parts.graph, point, in.in_density);
    const int *uses = fw_count_uses(arena, graph);
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        const char *complaint = complaint_about(node, in.depends[number]);
        if (complaint) {
            obstacle->origin = node->origin;
            obstacle->external = node->op == FW_EXTERNAL ? (int)node->attributes.value.integer : -1;
            fw_throw(FW_INVALID, "%s", complaint);
        }
        place_node(&in, number, uses[number]);
    }
    for (int i = 0; i < graph->outputs.count; i++)
        fw_graph_add_output(in.parts.graph, in_density(&in, graph->outputs.items[i]));
    return in.parts;
}
