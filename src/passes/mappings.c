/* A norm whose statistics are known is pointwise work, as is its activation. A product that alone
 * reads the result may do that work as it loads, and then the result is never stored. */
#include <math.h>

#include "lower/layout.h"
#include "passes/partitioner.h"

enum {
    MOST_VALUES = 48,
    /* Any other load is of a node with at most this share of the elements. */
    SMALL_SHARE = 16,
    OPS_OF_A_LOAD = 2
};

/* Whether the operand is all of its node, in rows of its channels. */
static bool is_in_rows(const fw_graph *graph, const fw_operand *operand, int channel_axis) {
    const fw_size *extents = operand->shape.extents;
    fw_size stride = extents[channel_axis];
    bool is = fw_size_is(operand->offset, 0) && fw_if_fixed(stride) > 1 &&
              fw_size_is(operand->strides[channel_axis], 1);
    for (int64_t axis = operand->shape.rank - 1; is && axis >= 0; axis--) {
        if (axis == channel_axis || fw_size_is(extents[axis], 1))
            continue;
        is = fw_size_equal(operand->strides[axis], stride);
        stride = fw_size_multiply(stride, extents[axis]);
    }
    return is && fw_size_equal(stride, fw_node_elements(graph, operand->node));
}

/* Where a load's rows lie, if it reads each row's channels in a run; or else a run of 0. */
static fw_home rows_of(const fw_indexes *indexes, const fw_value *load) {
    const fw_index *index = fw_index_at(indexes, load->index);
    fw_home found = {load->node, index->offset.fixed, indexes->columns.fixed, 0};
    bool is = !index->offset.varying && index->term_count == 2 && index->uses_column;
    for (const fw_term *term = index->terms; term < index->terms + index->term_count; term++) {
        is &= term->source < 0 && term->kind == FW_DIGIT && fw_size_is(term->divisor, 1) &&
              !fw_term_wraps(indexes, term) &&
              (term->source == FW_ROW || fw_size_is(term->scale, 1));
        found.pitch = term->source == FW_ROW ? fw_if_fixed(term->scale) : found.pitch;
    }
    return is && found.pitch >= found.run ? found : (fw_home){0};
}

/* The one large load, or -1 if the program is no mapping. It also counts the work. */
static int find_source(const fw_program *program, fw_mapping *mapping) {
    const fw_indexes *indexes = &program->indexes;
    const int64_t elements =
        fw_size_at(indexes->rows, indexes->ranges.high) * indexes->columns.fixed;
    bool varies[MOST_VALUES];
    int source = -1;
    for (int i = 0; i < program->values.count; i++) {
        const fw_value *value = fw_value_at(program, i);
        const bool is_load = value->kind == FW_VALUE_LOAD, applies = value->kind == FW_VALUE_APPLY;
        const bool is_indexed = !applies && value->kind != FW_VALUE_CONSTANT;
        const bool is_large = is_load && fw_size_at(fw_node_elements(program->graph, value->node),
                                                    indexes->ranges.high) > elements / SMALL_SHARE;
        if (i == MOST_VALUES || (is_large && source >= 0) || value->op == FW_CHECKED ||
            (is_indexed && !is_load && value->kind != FW_VALUE_INDEX) ||
            (applies && (fw_ops[value->op].class == FW_CLASS_LIBRARY || value->dtype == FW_F64)))
            return -1;
        source = is_large ? i : source;
        varies[i] = is_indexed && fw_index_at(indexes, value->index)->uses_row;
        for (int o = 0; o < value->operand_count; o++)
            varies[i] |= varies[value->operands[o]];
        *(varies[i] ? &mapping->element_ops : &mapping->channel_ops) +=
            applies ? fw_op_cost(value->op) : (is_load && !is_large) * OPS_OF_A_LOAD;
    }
    return source;
}

/* As the kernel would compute it, whatever comes to be stored later. */
static fw_program *lower(fw_partitioner *in, fw_arena *arena, int node, fw_size channels) {
    fw_lowering lowering = fw_lowering_at(in, in->schedule.steps.count, fw_prefers_memory);
    lowering.takes_shortcuts = true;
    fw_group group = {.anchor = FW_NO_ANCHOR, .members = {&node, 1, 1}, .is_prologue = true};
    fw_size_divide(fw_node_elements(in->graph, node), channels, &group.rows);
    return fw_lower(arena, &lowering, &group);
}

static double time_of(const fw_partitioner *in, const fw_group *group) {
    const fw_offer offer = {in->planning, in->graph, group, .whole = group};
    return group->skeleton->match(&offer).fits ? group->skeleton->cost(&offer) : INFINITY;
}

/* A reduction that no kernel has yet, and that could share one with the work; or NULL. */
static const fw_node *lone_reduction(const fw_partitioner *in, const fw_program *program) {
    for (int i = 0; i < program->wanted.count; i++) {
        const int wanted = program->wanted.items[i];
        if (fw_sweeps(fw_node_at(in->graph, wanted)->op) && !in->facts[wanted].group)
            return fw_node_at(in->graph, wanted);
    }
    return NULL;
}

static bool pays(const fw_partitioner *in, const fw_group *plain, const fw_group *mapped) {
    const fw_planning *planning = in->planning;
    const fw_node *node = fw_node_at(in->graph, plain->operands.items->node);
    const double elements =
        (double)fw_size_at(fw_shape_elements(&node->shape), fw_usual_sizes(planning->ranges));
    const double bytes = elements * fw_dtypes[node->dtype].bytes;
    const fw_program *program = mapped->mapping.program;
    const fw_node *reduction = lone_reduction(in, program);
    /* A norm of each row has it on chip. After any other, the first sweep's launch would stay. */
    if (reduction && fw_size_equal(fw_shape_elements(&reduction->shape), program->indexes.rows))
        return false;
    const double pass = reduction ? bytes / fw_bandwidth(planning->target)
                                  : fw_pass_time(planning->target, 2 * bytes,
                                                 elements * mapped->mapping.element_ops);
    return time_of(in, mapped) <
           (planning->preference == FW_PREFER_CHANNELS_LAST ? INFINITY : time_of(in, plain) + pass);
}

void fw_find_mapping(fw_partitioner *in, fw_group *product) {
    fw_operand operand = *product->operands.items;
    const int node = operand.node;
    const int channel_axis = fw_node_at(in->graph, product->anchor)->op == FW_MATMUL ? 2 : 1;
    const fw_size channels = operand.shape.extents[channel_axis];
    if (!product->skeleton->takes_mapping || in->facts[node].cut || in->facts[node].readers != 1 ||
        in->schedule.step_of[node] != FW_NO_STEP ||
        !fw_is_pointwise(fw_node_at(in->graph, node)->op) ||
        fw_patches_of(in->graph, fw_node_at(in->graph, product->anchor)) ||
        !is_in_rows(in->graph, &operand, channel_axis))
        return;
    fw_group mapped = *product;
    fw_arena_clear(in->trials);
    const fw_program *trial = mapped.mapping.program = lower(in, in->trials, node, channels);
    const int source = find_source(trial, &mapped.mapping);
    if (source < 0 || fw_value_at(trial, source)->dtype != fw_node_at(in->graph, node)->dtype)
        return;
    const fw_home rows = rows_of(&trial->indexes, fw_value_at(trial, source));
    if (!rows.run || !fw_move_home(rows, &operand))
        return;
    operand.node = rows.owner;
    mapped.operands.capacity = mapped.operands.count;
    mapped.operands.items = fw_duplicate(in->arena, product->operands.items,
                                         (size_t)product->operands.count * sizeof operand);
    *mapped.operands.items = operand;
    if (!pays(in, product, &mapped))
        return;
    fw_program *program = lower(in, in->arena, node, channels);
    program->values.items[source].kind = FW_VALUE_PIPE;
    program->stores.items->node = FW_STAYS_ON_CHIP;
    mapped.mapping.program = program;
    *product = mapped;
}
