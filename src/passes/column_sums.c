/* The gradient of a norm's weight sums the columns of the very rows that its input's gradient
 * reduces. On a GPU, the rows' kernel takes such sums too, which saves a pass. */
#include "base/integer.h"
#include "lower/layout.h"
#include "passes/partitioner.h"
#include "passes/softmax.h"

enum {
    FEWEST_ELEMENTS = 1 << 19,
    FEWEST_COLUMNS = 64,
    /* In nodes, between a sum of columns and a sum of rows that it may wait for. */
    NEARBY = 64,
    MOST_STEPS_AWAY = 6
};

static bool sums_columns(const fw_partitioner *in, int number, fw_statistics *found) {
    const fw_node *node = fw_node_at(in->graph, number);
    const int64_t columns = fw_if_fixed(fw_shape_elements(&node->shape));
    return in->planning->target->is_gpu && !in->has_layers && node->op == FW_SUM &&
           node->dtype == FW_F32 && !in->facts[number].group && columns >= FEWEST_COLUMNS &&
           columns <= FW_MOST_SUMMED_COLUMNS && fw_reduces_runs(in->graph, node, columns, found) &&
           fw_size_at(found->rows, in->schedule.ranges.low) * columns >= FEWEST_ELEMENTS;
}

static bool reduces_its_rows(const fw_partitioner *in, int number, const fw_statistics *sums) {
    const fw_node *node = fw_node_at(in->graph, number);
    fw_statistics own = {0};
    return fw_is_reduce(node->op) && fw_reduces_runs(in->graph, node, 1, &own) &&
           fw_size_is(own.rows, sums->columns) && fw_size_equal(own.runs, sums->rows);
}

/* Of those that differ from element to element; or -1 if the program draws. */
static int count_loads(const fw_program *program) {
    int loads = 0;
    for (const fw_value *value = program->values.items;
         value < program->values.items + program->values.count; value++) {
        if (value->kind == FW_VALUE_DRAW)
            return -1;
        loads += value->per_element && (value->kind == FW_VALUE_GATHER ||
                                        (value->kind == FW_VALUE_LOAD &&
                                         fw_index_at(&program->indexes, value->index)->uses_row));
    }
    return loads;
}

static bool join(fw_partitioner *in, int step, int node, fw_statistics sums) {
    fw_group group = in->schedule.steps.items[step].group;
    if (in->schedule.steps.items[step].kind != FW_STEP_KERNEL || group.anchor == FW_NO_ANCHOR ||
        !reduces_its_rows(in, group.anchor, &sums) ||
        group.statistics.nodes.count == FW_MOST_COLUMN_SUMS)
        return false;
    const fw_ints own = {&node, 1, 1};
    const fw_group alone = {.anchor = group.anchor, own, .statistics.nodes = own};
    const int loads = count_loads(fw_try_in_step(in, &group, step));
    const int own_loads = count_loads(fw_try_in_step(in, &alone, step));
    sums.nodes = group.statistics.nodes;
    group.statistics = sums;
    FW_PUSH(in->arena, group.statistics.nodes, node);
    FW_PUSH(in->arena, group.members, node);
    const fw_program *program = fw_try_in_step(in, &group, step);
    return loads >= 0 && own_loads >= 0 && count_loads(program) < loads + own_loads &&
           fw_commit_if_it_fits(in, step, group, program);
}

bool fw_join_rows(fw_partitioner *in, int node) {
    fw_statistics sums = {0};
    const int count = in->schedule.steps.count;
    if (!sums_columns(in, node, &sums))
        return false;
    for (int step = count - 1; step >= fw_max(count - MOST_STEPS_AWAY, 0); step--)
        if (join(in, step, node, sums))
            return true;
    return false;
}

bool fw_defer_column_sum(fw_partitioner *in, int node) {
    fw_statistics sums = {0};
    const int sum = fw_under_roundings(in->graph, node);
    if (!sums_columns(in, sum, &sums) || in->schedule.step_of[sum] != FW_NO_STEP)
        return false;
    bool is_expected = fw_join_rows(in, sum);
    for (int number = (int)fw_max(node - NEARBY, 0);
         number < fw_min(node + NEARBY, in->graph->nodes.count); number++)
        is_expected |= in->facts[number].uses && in->facts[number].computed_in < 0 &&
                       !in->facts[number].in_epilogue && reduces_its_rows(in, number, &sums);
    if (is_expected)
        FW_PUSH(in->arena, in->deferred, ((fw_deferred){node, in->schedule.steps.count}));
    return is_expected;
}

void fw_place_deferred(fw_partitioner *in, bool is_last_chance) {
    int kept = 0;
    for (int i = 0; i < in->deferred.count; i++) {
        const fw_deferred next = in->deferred.items[i];
        const int sum = fw_under_roundings(in->graph, next.node);
        const bool is_summed = in->schedule.step_of[sum] != FW_NO_STEP || fw_join_rows(in, sum);
        /* The roundings come last, where many share a kernel. */
        if (is_last_chance ||
            (!is_summed && in->schedule.steps.count > next.since + MOST_STEPS_AWAY))
            fw_place(in, next.node);
        else if (in->schedule.step_of[next.node] == FW_NO_STEP)
            in->deferred.items[kept++] = next;
    }
    in->deferred.count = kept;
}
