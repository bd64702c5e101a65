/* With the channels last, a group norm's terms lie in short runs, far apart. So its moments are
 * made from those of each channel, which read whole rows, and which a product's kernel may take. */
#include "graph/build.h"
#include "lower/layout.h"
#include "passes/passes.h"

enum { FEWEST_POSITIONS = 32, LONGEST_RUN = 128 };
/* A reduction's axes, from the last: alternately reduced and kept. */
enum { IN_A_GROUP, GROUPS, POSITIONS, SAMPLES, PARTS };

static bool reduces_groups(const fw_graph *graph, const fw_node *reduction, fw_size parts[PARTS]) {
    const fw_shape *shape = &fw_node_at(graph, reduction->operands[0])->shape;
    int part = 0;
    for (int i = 0; i < PARTS; i++)
        parts[i] = fw_fixed(1);
    for (int64_t axis = shape->rank - 1; axis >= 0; axis--) {
        part += (reduction->attributes.axes >> axis & 1) == part % 2;
        if (part == PARTS)
            return false;
        parts[part] = fw_size_multiply(parts[part], shape->extents[axis]);
    }
    const int64_t run = fw_if_fixed(parts[IN_A_GROUP]);
    return reduction->dtype == FW_F32 && part == SAMPLES && run > 1 && run <= LONGEST_RUN &&
           !parts[GROUPS].varying && fw_if_fixed(parts[POSITIONS]) >= FEWEST_POSITIONS;
}

/* Whether an insert's piece has all the samples and positions, and some of so many channels. */
static bool joins_channels(const fw_graph *graph, const fw_node *insert, fw_size channels) {
    if (insert->op != FW_INSERT)
        return false;
    const int64_t last = insert->shape.rank - 1;
    fw_shape widened = fw_node_at(graph, insert->operands[1])->shape;
    const bool is_fixed = !widened.extents[last].varying;
    widened.extents[last] = channels;
    return is_fixed && fw_shape_equal(&widened, &insert->shape);
}

/* The center or the spread, as `model` is, of each channel of each sample. The moments of a `cat`
 * are those of its pieces. */
static int of_each_channel(fw_graph *graph, const fw_node *model, int terms, fw_shape shape) {
    const fw_node source = *fw_node_at(graph, fw_under_widenings(graph, terms));
    const fw_shape result = {2, {shape.extents[0], shape.extents[2]}};
    if (!fw_node_at(graph, fw_under_views(graph, terms))->shape.rank) {
        const int value = fw_add_cast(graph, fw_under_views(graph, terms), model->dtype);
        const int moment = model->op == FW_CENTER ? value
                                                  : fw_add_pointwise(graph, FW_SUB, model->dtype,
                                                                     (int[]){value, value});
        return fw_add_view(graph, moment, &result, NULL, fw_fixed(0));
    }
    if (!joins_channels(graph, &source, shape.extents[2])) {
        const int rows = fw_add_reshape(graph, fw_under_widenings(graph, terms), &shape);
        return fw_add_reduction(graph, model->op, fw_add_cast(graph, rows, model->dtype), 1 << 1,
                                model->origin);
    }
    const int64_t last = source.shape.rank - 1;
    int operands[2] = {of_each_channel(graph, model, source.operands[0], shape)};
    shape.extents[2] = fw_node_at(graph, source.operands[1])->shape.extents[last];
    operands[1] = of_each_channel(graph, model, source.operands[1], shape);
    fw_node joined = {FW_INSERT, model->dtype, result, .operand_count = 2, model->origin, operands};
    joined.attributes.starts[1] = source.attributes.starts[last];
    return fw_graph_add(graph, joined);
}

/* `op` over each group's channels, of their moments of the kind `moment`. */
static int over_groups(fw_graph *graph, fw_node model, const fw_size *parts, fw_op op,
                       fw_op moment) {
    const fw_shape rows = {
        3, {parts[SAMPLES], parts[POSITIONS], fw_size_multiply(parts[GROUPS], parts[IN_A_GROUP])}};
    const fw_shape groups = {3, {parts[SAMPLES], parts[GROUPS], parts[IN_A_GROUP]}};
    model.op = moment;
    const int each =
        fw_add_reshape(graph, of_each_channel(graph, &model, model.operands[0], rows), &groups);
    return fw_add_reshape(graph, fw_add_reduction(graph, op, each, 1 << 2, model.origin),
                          &model.shape);
}

/* Whether a view gives each group's value to all its channels and positions. */
static bool broadcasts_groups(const fw_node *view) {
    const int64_t last = view->shape.rank - 1;
    const fw_size *strides = view->attributes.strides;
    return view->op == FW_VIEW && last >= POSITIONS && fw_size_is(strides[last - IN_A_GROUP], 0) &&
           !fw_size_is(strides[last - GROUPS], 0) && fw_size_is(strides[last - POSITIONS], 0) &&
           fw_if_fixed(view->shape.extents[last - POSITIONS]) >= FEWEST_POSITIONS;
}

/* Stores the value once for each channel, so that a CPU's vectors may cross the groups. */
static int broadcast_channels(fw_graph *graph, const fw_node *view) {
    const int64_t positions = view->shape.rank - 1 - POSITIONS;
    fw_node row = *view;
    row.shape.extents[positions] = fw_fixed(1);
    fw_size strides[FW_MAX_RANK];
    fw_shape_strides(&row.shape, strides);
    strides[positions] = fw_fixed(0);
    return fw_add_view(graph, fw_add_prompt_copy(graph, fw_graph_add(graph, row)), &view->shape,
                       strides, fw_fixed(0));
}

static int rewrite(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    const bool *is_for_cpu = state;
    (void)number;
    (void)operands;
    if (*is_for_cpu && broadcasts_groups(node))
        return broadcast_channels(graph, node);
    fw_size parts[PARTS];
    if ((node->op != FW_CENTER && node->op != FW_SPREAD) || !reduces_groups(graph, node, parts))
        return fw_graph_add(graph, *node);
    const int of_centers = over_groups(graph, *node, parts, node->op, FW_CENTER);
    if (node->op == FW_CENTER)
        return of_centers;
    const int between = fw_add_like(graph, node, FW_MUL, of_centers,
                                    fw_add_constant(graph, node, (double)parts[POSITIONS].fixed));
    return fw_add_like(graph, node, FW_ADD, over_groups(graph, *node, parts, FW_SUM, FW_SPREAD),
                       between);
}

const fw_graph *fw_split_group_moments(fw_arena *arena, const fw_graph *graph,
                                       const fw_target *target) {
    bool is_for_cpu = !target->is_gpu;
    fw_size parts[PARTS];
    for (int number = 0; number < graph->nodes.count; number++)
        if (fw_node_at(graph, number)->op == FW_SPREAD &&
            reduces_groups(graph, fw_node_at(graph, number), parts))
            return fw_rebuild(arena, graph, rewrite, &is_for_cpu, NULL);
    return graph;
}
