/* With the channels last, pointwise work would load each channel's values for every element, and
 * work on them again, as in a norm's scale and shift. If that is much, a GPU's thread keeps to its
 * channels and sweeps the positions, as it would in a reduction of them.
 *
 * Likewise it sweeps a long row whose own values are costly, as in a softmax's gradient. */
#include "skeletons/reduce/map_reduce.h"

enum {
    FEWEST_ELEMENTS = 1 << 19,
    FEWEST_CHANNELS = 16,
    FEWEST_POSITIONS = 32,
    /* In simple instructions for each element. */
    COST_OF_A_LOAD = 4,
    LEAST_SAVING = 12,
    FEWEST_COLUMNS = 4096,
    LEAST_SAVING_OF_A_ROW = 40,
    /* A thread keeps so many values of each of its channels in registers. */
    MOST_LOADS = 12
};

/* What is done once for a row, and not for each element. Work that loads for each position, or from
 * anywhere, gains nothing. */
static int64_t saving(const fw_program *program) {
    int64_t saved = 0, loads = 0;
    for (const fw_value *value = program->values.items;
         value < program->values.items + program->values.count; value++) {
        const bool is_load = value->kind == FW_VALUE_LOAD;
        const bool varies = is_load && fw_index_at(&program->indexes, value->index)->uses_row;
        if (value->kind == FW_VALUE_DRAW || value->kind == FW_VALUE_GATHER ||
            (is_load && value->per_element && !varies))
            return 0;
        if (value->per_element)
            continue;
        loads += varies;
        saved += value->kind == FW_VALUE_APPLY ? fw_op_cost(value->op) : 0;
    }
    return loads && loads <= MOST_LOADS ? saved + COST_OF_A_LOAD * loads : 0;
}

static bool transposes(const fw_program *program) {
    const fw_sizes sizes = program->indexes.ranges.low;
    for (const fw_value *value = program->values.items;
         value < program->values.items + program->values.count; value++)
        if (value->kind == FW_VALUE_LOAD &&
            2 * fw_size_at(fw_node_elements(program->graph, value->node), sizes) >
                fw_size_at(program->indexes.rows, sizes) &&
            fw_distance_of_neighbours(&program->indexes, value->index) > FW_VECTOR_BYTES)
            return true;
    return false;
}

static fw_size product_of(const fw_shape *shape, int64_t first, int64_t end) {
    fw_size product = fw_fixed(1);
    for (int64_t axis = first; axis < end; axis++)
        product = fw_size_multiply(product, shape->extents[axis]);
    return product;
}

fw_group fw_choose_sweep(fw_arena *arena, const fw_lowering *lowering, const fw_group *group) {
    const fw_node *member = fw_node_at(lowering->graph, group->members.items[0]);
    const fw_shape *shape = &member->shape;
    const fw_sizes sizes = lowering->ranges.low;
    fw_group best = *group;
    if (group->anchor != FW_NO_ANCHOR || member->op == FW_SCATTER || member->op == FW_WRITE ||
        fw_size_at(fw_shape_elements(shape), sizes) < FEWEST_ELEMENTS ||
        transposes(fw_lower(arena, lowering, group)))
        return best;
    int64_t most = LEAST_SAVING - 1;
    /* The positions may take in the batch, and the channels may be in groups. */
    for (int64_t first = 0; first < 2; first++)
        for (int64_t end = shape->rank - 1; end > fw_max(first, shape->rank - 3); end--) {
            fw_group next = *group;
            next.adjacent_rows = fw_if_fixed(product_of(shape, end, shape->rank));
            next.rows = fw_size_multiply(product_of(shape, 0, first), fw_fixed(next.adjacent_rows));
            if (next.adjacent_rows < FEWEST_CHANNELS ||
                fw_size_at(product_of(shape, first, end), sizes) < FEWEST_POSITIONS)
                continue;
            const int64_t saved = saving(fw_lower(arena, lowering, &next));
            if (saved > most) {
                best = next;
                most = saved;
            }
        }
    fw_group in_rows = *group;
    in_rows.rows = product_of(shape, 0, shape->rank - 1);
    const bool has_long_rows =
        shape->rank > 1 && fw_if_fixed(shape->extents[shape->rank - 1]) >= FEWEST_COLUMNS;
    return !best.adjacent_rows && has_long_rows &&
                   saving(fw_lower(arena, lowering, &in_rows)) >= LEAST_SAVING_OF_A_ROW
               ? in_rows
               : best;
}
