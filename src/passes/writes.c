/* A write computes its value as it goes if it reads nothing that any write changes, except for the
 * very elements that its own kernel is about to replace. So writes that read each other's inputs
 * in step, as an optimizer's do, form a group. Any other write's value goes to memory first. */
#include "lower/layout.h"
#include "passes/partitioner.h"

enum { MOST_IN_A_GROUP = 6, NO_WRITE = -1, MANY_WRITES = -2 };

typedef struct grouping {
    const fw_ints *writes;
    int *write_of; /* for an input, its place in `writes` */
    int *group_of; /* for a write, the place of its group's first */
    int *sizes;
} grouping;

static bool unite(grouping *all, int one, int other) {
    int a = all->group_of[one], b = all->group_of[other];
    int kept = a < b ? a : b, dropped = a + b - kept;
    if (a != b && all->sizes[a] + all->sizes[b] > MOST_IN_A_GROUP)
        return false;
    for (int i = dropped; a != b && i < all->writes->count; i++)
        if (all->group_of[i] == dropped) {
            all->group_of[i] = kept;
            all->sizes[kept]++;
        }
    return true;
}

static bool is_safe_in_place(fw_partitioner *in, grouping *all, int place) {
    fw_program *program = fw_probe(in, all->writes->items[place]);
    fw_indexes *indexes = &program->indexes;
    for (int i = 0; i < program->values.count; i++) {
        const fw_value *load = fw_value_at(program, i);
        int other = fw_reads_memory(load) ? all->write_of[load->node] : NO_WRITE;
        if (other == NO_WRITE)
            continue;
        if (other == MANY_WRITES || load->kind == FW_VALUE_GATHER)
            return false;
        const fw_node *write = fw_node_at(in->graph, all->writes->items[other]);
        if (!fw_size_equal(fw_shape_elements(&write->shape), indexes->rows) ||
            load->index != fw_view_index(indexes, write, fw_index_variable(indexes, FW_ROW)) ||
            !unite(all, place, other))
            return false;
    }
    return true;
}

void fw_place_writes(fw_partitioner *in, const fw_ints *writes) {
    grouping all = {writes, FW_NEW(in->arena, int, in->graph->nodes.count),
                    FW_NEW(in->arena, int, writes->count), FW_NEW(in->arena, int, writes->count)};
    for (int node = 0; node < in->graph->nodes.count; node++)
        all.write_of[node] = NO_WRITE;
    for (int i = 0; i < writes->count; i++) {
        int *write = &all.write_of[fw_node_at(in->graph, writes->items[i])->operands[0]];
        *write = *write == NO_WRITE ? i : MANY_WRITES;
        all.group_of[i] = i;
        all.sizes[i] = 1;
    }
    for (int i = 0; i < writes->count; i++)
        if (!is_safe_in_place(in, &all, i))
            fw_place(in, fw_node_at(in->graph, writes->items[i])->operands[1]);
    fw_group *groups = FW_NEW(in->arena, fw_group, writes->count);
    for (int i = 0; i < writes->count; i++) {
        groups[i].anchor = FW_NO_ANCHOR;
        FW_PUSH(in->arena, groups[all.group_of[i]].members, writes->items[i]);
    }
    /* Whatever any write loads is computed before the first of them changes an input. */
    for (int i = 0; i < writes->count; i++)
        if (groups[i].members.count)
            fw_place_operands(in, &groups[i]);
    for (int i = 0; i < writes->count; i++)
        if (groups[i].members.count == 1)
            fw_place(in, writes->items[i]);
        else if (groups[i].members.count)
            fw_place_group(in, groups[i]);
}
