#include "skeletons/gemm/epilogue.h"

#include "lower/layout.h"
#include "skeletons/gemm/taps.h"

/* After a product these are nearly always a GELU's, whose shortcut saves on the ops round them. */
enum { OPS_OF_ERF = 6, OPS_OF_TANH = 2 };
/* A softmax's pool mostly waits for its shuffles. */
enum { OPS_OF_SOFTMAX_POOL = 40 };
enum { OPS_OF_SHUFFLE = 3, MOST_RECOMPUTED = 48 };

/* Whether the level's second node adds a value of each column to the product. */
static bool adds_bias(const fw_graph *graph, const fw_level *level) {
    const fw_node *sum = fw_node_at(graph, level->nodes.items[level->nodes.count > 1].node);
    if (sum->op != FW_ADD || sum->operands[0] != fw_level_source(level))
        return false;
    const fw_node *bias = fw_under_casts(graph, sum->operands[1]);
    return bias->op == FW_VIEW && bias->shape.rank == 3 &&
           fw_size_is(bias->attributes.strides[0], 0) && fw_size_is(bias->attributes.strides[1], 0);
}

int fw_find_rounding(const fw_graph *graph, const fw_group *group) {
    const fw_level *level = group->levels;
    const fw_ordered *nodes = level->nodes.items;
    int place = 1 + adds_bias(graph, level);
    while (place < level->nodes.count && fw_node_at(graph, nodes[place].node)->op == FW_VIEW &&
           fw_node_at(graph, nodes[place].node)->operands[0] == nodes[place - 1].node)
        place++;
    const fw_dtype dtype = fw_node_at(graph, group->operands.items[0].node)->dtype;
    const fw_node *cast = place < level->nodes.count ? fw_node_at(graph, nodes[place].node) : NULL;
    if (!cast || cast->op != FW_CAST || cast->dtype != dtype || dtype == FW_F32 ||
        cast->operands[0] != nodes[place - 1].node)
        return 0;
    for (int before = 0; before < place; before++) {
        bool is_used = fw_find_ordered(&level->results, nodes[before].node);
        for (int i = place + 1; i < level->nodes.count; i++) {
            const fw_node *user = fw_node_at(graph, nodes[i].node);
            for (int o = 0; o < user->operand_count; o++)
                is_used |= user->operands[o] == nodes[before].node;
        }
        if (is_used)
            return 0;
    }
    return place;
}

static int ops_of(fw_op op) {
    return op == FW_ERF ? OPS_OF_ERF : op == FW_TANH ? OPS_OF_TANH : fw_op_cost(op);
}

/* The bytes of an element of what an operand is read from, or 0 if it is broadcast. */
static int loaded_bytes(const fw_graph *graph, int operand, fw_size elements) {
    const fw_node *node = fw_under_casts(graph, operand);
    const bool is_whole =
        fw_size_equal(fw_shape_elements(&node->shape), elements) && !fw_broadcasts(node);
    return is_whole ? fw_dtypes[node->dtype].bytes : 0;
}

/* Beside half precision, floats are seldom stored. An epilogue computes them from what is, as it
 * does an activation's slope. */
static void weigh_operand(const fw_graph *graph, int number, fw_size elements, fw_ints *seen,
                          fw_epilogue_work *work) {
    const fw_node *node = fw_node_at(graph, number);
    if (fw_ints_find(seen, number) >= 0)
        return;
    const bool has_room = seen->count < seen->capacity;
    if (has_room)
        seen->items[seen->count++] = number;
    if (!has_room || !fw_is_pointwise(node->op) || node->op == FW_CAST || node->dtype != FW_F32 ||
        !fw_size_equal(fw_shape_elements(&node->shape), elements)) {
        work->loaded_bytes += loaded_bytes(graph, number, elements);
        return;
    }
    work->ops += ops_of(node->op);
    for (int o = 0; o < node->operand_count; o++)
        weigh_operand(graph, node->operands[o], elements, seen, work);
}

fw_epilogue_work fw_weigh_epilogue(const fw_graph *graph, const fw_group *group) {
    const fw_level *level = group->levels;
    const fw_size elements = fw_node_elements(graph, group->anchor);
    const int rounding = fw_find_rounding(graph, group);
    const bool is_half = fw_node_at(graph, group->operands.items[0].node)->dtype != FW_F32;
    int recomputed[MOST_RECOMPUTED];
    fw_ints seen = {recomputed, 0, is_half ? MOST_RECOMPUTED : 0};
    fw_epilogue_work work = {.ops = fw_pools_softmax(graph, group) ? OPS_OF_SOFTMAX_POOL : 0};
    for (int i = 1 + (rounding ? rounding : adds_bias(graph, level)); i < level->nodes.count; i++) {
        const fw_node *node = fw_node_at(graph, level->nodes.items[i].node);
        work.ops += ops_of(node->op);
        for (int o = 0; o < node->operand_count; o++)
            if (!fw_find_ordered(&level->nodes, node->operands[o]))
                weigh_operand(graph, node->operands[o], elements, &seen, &work);
    }
    const bool stores = group->level_count == 1 || fw_pools_softmax(graph, group);
    for (int i = 0; stores && i < level->results.count; i++)
        work.stored_bytes +=
            fw_dtypes[fw_node_at(graph, level->results.items[i].node)->dtype].bytes;
    const fw_ordered_list *pooled = &fw_last_level(group)->results;
    for (int i = 0; fw_pools_rows(graph, group) && i < pooled->count; i++)
        work.stored_bytes +=
            (double)fw_dtypes[fw_node_at(graph, pooled->items[i].node)->dtype].bytes /
            FW_POOLED_ROWS;
    /* A result that joined later is taken to be a rotary embedding. */
    work.ops += group->span.columns > 1 ? 12 : 0;
    work.ops += level->unshuffle ? OPS_OF_SHUFFLE : 0;
    work.is_bare = work.ops == 0 && group->level_count == 1;
    return work;
}

double fw_time_left_to_do(const fw_offer *offer, int64_t elements) {
    return offer->group->level_count < offer->whole->level_count
               ? fw_pass_time(offer->planning->target, 4.0 * (double)elements, 0)
               : 0;
}

static fw_group with_own_levels(fw_arena *arena, const fw_group *group) {
    fw_group copy = *group;
    copy.levels = fw_duplicate(arena, group->levels, (size_t)group->level_count * sizeof(fw_level));
    return copy;
}

static fw_group after_rounding(fw_arena *arena, const fw_graph *graph, const fw_group *group) {
    const int place = fw_find_rounding(graph, group);
    const fw_group rest = with_own_levels(arena, group);
    rest.levels->nodes.items += place;
    rest.levels->nodes.count -= place;
    return rest;
}

fw_program *fw_lower_after_rounding(fw_arena *arena, const fw_lowering *lowering,
                                    const fw_group *group) {
    fw_group rest = after_rounding(arena, lowering->graph, group), partner;
    if (group->partner) {
        partner = after_rounding(arena, lowering->graph, group->partner);
        rest.partner = &partner;
    }
    return fw_lower_level(arena, lowering, &rest, 0);
}

fw_program *fw_lower_bias(fw_arena *arena, const fw_lowering *lowering, const fw_group *group) {
    if (!adds_bias(lowering->graph, group->levels))
        return NULL;
    fw_group start = with_own_levels(arena, group);
    start.level_count = 1;
    start.partner = NULL;
    start.statistics = (fw_statistics){0};
    start.levels->nodes.count = 2;
    start.levels->results = (fw_ordered_list){&start.levels->nodes.items[1], 1, 1};
    fw_program *program = fw_lower_level(arena, lowering, &start, 0);
    program->stores.items[0].node = FW_STAYS_ON_CHIP;
    return program;
}
