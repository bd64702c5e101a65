/* Finds each product's epilogue: it walks forward, and takes in every node that keeps to the
 * product's positions.
 *
 * The last product goes first, and an epilogue reads nothing that comes from a later product or a
 * later step of the host. So a group can run as soon as anything needs it. */
#include <math.h>

#include "base/integer.h"
#include "base/vertex_cut.h"
#include "graph/build.h"
#include "lower/layout.h"
#include "passes/products.h"

/* How far past its product an epilogue may reach, and how many nodes a level may have. */
enum { REACH = 1024, MAX_NODES_IN_A_LEVEL = 160 };
/* The TMA GEMM alone stores a shuffled result, in vectors. Fewer rows may be the GEMV's. */
enum { SHUFFLED_VECTOR = 8, FEWEST_SHUFFLED_ROWS = 256 };

typedef struct walker {
    fw_arena *arena;
    const fw_graph *graph;
    fw_ranges ranges;
    const int *uses;
    const bool *in_memory;  /* outputs, and the operands of external nodes */
    const bool *is_skipped; /* views that a product looks through, to read what they show */
    const bool *is_table;   /* a product or a gather reads it from memory */
    const bool *taken;      /* by later groups, or by attention */
    int start, end;
    bool may_reduce, may_shuffle;
    bool *too_late; /* for the group to read, counted from `start` */
} walker;

static bool has_order(fw_indexes *indexes, const fw_node *node, fw_order order) {
    fw_size count = order == FW_POSITIONS_ONLY ? indexes->rows
                                               : fw_size_multiply(indexes->rows, indexes->columns);
    return fw_size_equal(fw_shape_elements(&node->shape), count) &&
           (order == FW_POSITIONS_ONLY || !fw_size_is(indexes->columns, 1));
}

/* Has the level follow the view, if that is the first to reorder it. */
static void follow_shuffle(const walker *in, fw_level *level, const fw_node *view) {
    fw_node inverse;
    if (level->unshuffle || !fw_invert_view(in->graph, view, &inverse) || inverse.shape.rank < 2)
        return;
    const int64_t last = inverse.shape.rank - 1, run = fw_if_fixed(inverse.shape.extents[last]);
    if (run && run % SHUFFLED_VECTOR == 0 && fw_size_is(inverse.attributes.strides[last], 1))
        level->unshuffle = fw_duplicate(in->arena, &inverse, sizeof inverse);
}

/* The order in which a node holds its level's positions, given that of its operands; or -1. */
static int order_of(const walker *in, fw_indexes *indexes, const fw_level *level,
                    const fw_node *node, fw_order given) {
    if (fw_is_pointwise(node->op) || node->op == FW_COPY)
        return has_order(indexes, node, given) ? (int)given : -1;
    int source = fw_level_index(indexes, level, given);
    if (fw_is_reduce(node->op)) {
        int row = fw_level_index(indexes, level, FW_POSITIONS_ONLY);
        return in->may_reduce && has_order(indexes, node, FW_POSITIONS_ONLY) &&
                       fw_size_is(fw_reduced_length(in->graph, node), level->channels) &&
                       fw_reduced_index(indexes, in->graph, node, row) == source
                   ? FW_POSITIONS_ONLY
                   : -1;
    }
    const fw_order last = level->unshuffle ? FW_SHUFFLED : FW_POSITIONS_ONLY;
    for (fw_order order = 0; node->op == FW_VIEW && order <= last; order++)
        if (has_order(indexes, node, order) &&
            fw_view_index(indexes, node, fw_level_index(indexes, level, order)) == source)
            return (int)order;
    return -1;
}

/* Orders differ in name alone when there is one position in a sample. */
static bool are_alike(fw_indexes *indexes, const fw_level *level, fw_order a, fw_order b) {
    return fw_level_index(indexes, level, a) == fw_level_index(indexes, level, b);
}

/* Adds a node to the level if it belongs there. Returns whether it uses the level, but does not. */
static bool visit(walker *in, fw_indexes *indexes, fw_level *level, int number) {
    const fw_node *node = fw_node_at(in->graph, number);
    bool late = in->taken[number] || fw_takes_epilogue(node) || fw_has_hooks(node->op) ||
                node->op == FW_SCATTER || fw_is_draw(node->op) ||
                fw_ops[node->op].class == FW_CLASS_HOST;
    const fw_ordered *given = NULL;
    for (int i = 0; i < node->operand_count; i++) {
        int operand = node->operands[i];
        const fw_ordered *inside = fw_find_ordered(&level->nodes, operand);
        late = late || (operand >= in->start && in->too_late[operand - in->start]) ||
               (given && inside && !are_alike(indexes, level, given->order, inside->order));
        given = inside ? inside : given;
    }
    if (given && !late && in->may_shuffle)
        follow_shuffle(in, level, node);
    int order = given && !late && level->nodes.count < MAX_NODES_IN_A_LEVEL
                    ? order_of(in, indexes, level, node, given->order)
                    : -1;
    in->too_late[number - in->start] = order < 0 && (late || given);
    if (order < 0)
        return given;
    FW_PUSH(in->arena, level->nodes, ((fw_ordered){number, (fw_order)order}));
    level->reduces |= fw_is_reduce(node->op);
    return false;
}

/* The places in the level of the operands of its node at `place`. */
static fw_ints inner_operands(const walker *in, const fw_level *level, int place) {
    const fw_node *node = fw_node_at(in->graph, level->nodes.items[place].node);
    fw_ints places = {0};
    for (int o = 0; o < node->operand_count && place > 0; o++) {
        const fw_ordered *operand = fw_find_ordered(&level->nodes, node->operands[o]);
        if (operand)
            FW_PUSH(in->arena, places, (int)(operand - level->nodes.items));
    }
    return places;
}

/* Lists the nodes that something outside uses. A view gives way to what it views, unless memory
 * must hold the view itself; if a product then reads it too, both are stored. Returns how many such
 * uses there are. */
static int find_results(const walker *in, fw_level *level) {
    int outside[MAX_NODES_IN_A_LEVEL] = {0}, total = 0;
    bool needed[MAX_NODES_IN_A_LEVEL] = {false};
    const fw_ordered *nodes = level->nodes.items;
    for (int i = 0; i < level->nodes.count; i++)
        outside[i] = in->uses[nodes[i].node] + fw_is_prompt(fw_node_at(in->graph, nodes[i].node));
    for (int i = level->nodes.count - 1; i >= 0; i--) {
        const fw_node *node = fw_node_at(in->graph, nodes[i].node);
        const bool gives_way = node->op == FW_VIEW && !in->in_memory[nodes[i].node];
        const bool passes_on = gives_way || in->is_skipped[nodes[i].node];
        const fw_ints operands = inner_operands(in, level, i);
        total += outside[i];
        needed[i] |= outside[i] > 0;
        for (int o = 0; o < operands.count; o++) {
            outside[operands.items[o]]--;
            needed[operands.items[o]] |= passes_on && needed[i];
        }
        if (needed[i] && !gives_way)
            FW_PUSH(in->arena, level->results, nodes[i]);
    }
    return total;
}

static int64_t stored_bytes(const walker *in, const fw_level *level, fw_ordered node) {
    return (node.order == FW_POSITIONS_ONLY ? 1 : level->channels) *
           fw_dtypes[fw_node_at(in->graph, node.node)->dtype].bytes;
}

/* The level's nodes, each with what storing it would add. Its results are the sinks. No other
 * kernel can compute a reduction again. */
static const fw_vertex *vertices_of(const walker *in, const fw_level *level) {
    fw_vertex *vertices = FW_NEW(in->arena, fw_vertex, level->nodes.count);
    for (int i = 0; i < level->nodes.count; i++) {
        const fw_ordered own = level->nodes.items[i];
        const fw_op op = fw_node_at(in->graph, own.node)->op;
        fw_vertex *vertex = &vertices[i];
        vertex->is_source = i == 0 || fw_is_reduce(op);
        vertex->is_sink = fw_find_ordered(&level->results, own.node);
        vertex->predecessors = inner_operands(in, level, i);
        if (!vertex->is_sink || !(in->in_memory[own.node] || in->is_table[own.node]))
            vertex->cost = op == FW_VIEW ? FW_UNCUTTABLE : stored_bytes(in, level, own);
    }
    return vertices;
}

/* Stores the fewest bytes from which other kernels can compute what they use. So it stores no
 * widening that a norm starts with, and for an activation's gradient only the activation's input.
 * The level keeps what leads to its results, and to the node `pooled`. */
static void trim_level(const walker *in, fw_level *level, int pooled) {
    const int count = level->nodes.count;
    const fw_vertex *vertices = vertices_of(in, level);
    const bool *is_cut = fw_find_vertex_cut(in->arena, vertices, count);
    int64_t saved = 0;
    for (int i = 0; i < count; i++)
        saved += (vertices[i].is_sink - is_cut[i]) * vertices[i].cost;
    if (saved <= 0)
        return;
    const fw_ordered *nodes = level->nodes.items;
    bool *stays = FW_NEW(in->arena, bool, count);
    level->nodes = level->results = (fw_ordered_list){0};
    for (int i = count - 1; i >= 0; i--) {
        if (is_cut[i] || !vertices[i].cost)
            FW_PUSH(in->arena, level->results, nodes[i]);
        stays[i] |= is_cut[i] || !vertices[i].cost || nodes[i].node == pooled;
        for (int o = 0; stays[i] && o < vertices[i].predecessors.count; o++)
            stays[vertices[i].predecessors.items[o]] = true;
    }
    for (int i = 0; i < count; i++)
        if (stays[i])
            FW_PUSH(in->arena, level->nodes, nodes[i]);
}

/* Fills a level from its source on. Returns the node outside that the epilogue may go on with, or
 * -1: its one user, or a softmax's pool beside others. */
static int grow_level(walker *in, fw_level *level) {
    fw_indexes indexes = fw_level_indexes(in->arena, level, in->ranges);
    int user = -1;
    for (int number = fw_level_source(level) + 1; number < in->end; number++)
        if (in->uses[number] && visit(in, &indexes, level, number) &&
            (user < 0 || fw_node_at(in->graph, number)->op == FW_SOFTMAX_POOL))
            user = number;
    const int uses = find_results(in, level);
    user = level->unshuffle ? -1 : user;
    const fw_op op = user >= 0 ? fw_node_at(in->graph, user)->op : FW_COPY;
    if (uses == 1 && op != FW_SOFTMAX_POOL && (fw_is_reduce(op) || fw_is_pool(op)))
        return user;
    trim_level(in, level, op == FW_SOFTMAX_POOL ? fw_node_at(in->graph, user)->operands[0] : -1);
    return op == FW_SOFTMAX_POOL ? user : -1;
}

/* Whether a node pools the level's positions, and no channels; if so, starts the next level. */
static bool pools_level(const fw_graph *graph, const fw_level *level, fw_order order, int node,
                        fw_level *next) {
    const fw_node *pool = fw_node_at(graph, node);
    if (!fw_is_pool(pool->op) || pool->op == FW_MAX_POOL_INDEX || pool->op == FW_LOGSUMEXP_POOL)
        return false;
    const fw_shape *given = &fw_node_at(graph, pool->operands[0])->shape;
    fw_shape own;
    fw_size given_strides[FW_MAX_RANK], own_strides[FW_MAX_RANK];
    int space = fw_level_shape(level, order, &own), axis = FW_SPACE - 1;
    fw_shape_strides(given, given_strides);
    fw_shape_strides(&own, own_strides);
    *next = (fw_level){.samples = level->samples,
                       .channels = order == FW_POSITIONS_ONLY ? 1 : level->channels};
    for (int i = 0; i < FW_SPACE; i++) {
        next->extents[i] = level->extents[i];
        next->windows[i] = FW_STILL_WINDOW;
    }
    for (int64_t i = given->rank - 1; i >= 0; i--) {
        if (fw_pool_keeps(pool, fw_node_at(graph, pool->operands[0]), i))
            continue;
        while (axis >= 0 && !(fw_size_equal(own_strides[space + axis], given_strides[i]) &&
                              fw_size_equal(own.extents[space + axis], given->extents[i])))
            axis--;
        if (axis < 0)
            return false;
        next->extents[axis] = pool->shape.extents[i].fixed;
        next->windows[axis--] = pool->attributes.windows[i];
    }
    return true;
}

static void take_pool_of_columns(const walker *in, fw_found_group *found) {
    const fw_node *pool = fw_node_at(in->graph, found->sole_user);
    const fw_level *first = found->group.levels;
    const fw_window window = pool->attributes.windows[1];
    const bool is_softmax = pool->op == FW_SOFTMAX_POOL;
    int64_t tiles = fw_ceil_divide(first->channels, FW_POOLED_COLUMNS) << is_softmax;
    if (!fw_is_pool(pool->op) || pool->op == FW_MAX_POOL_INDEX ||
        !fw_shape_equal(&pool->shape, &(fw_shape){2, {first->samples, fw_fixed(tiles)}}) ||
        !fw_shape_equal(&fw_node_at(in->graph, pool->operands[0])->shape,
                        &(fw_shape){2, {first->samples, fw_fixed(first->channels)}}) ||
        !fw_window_is_still(pool->attributes.windows[0]) || window.size != FW_POOLED_COLUMNS ||
        window.stride != FW_POOLED_COLUMNS || window.padding || window.dilation > 1)
        return;
    fw_level *next = &found->group.levels[found->group.level_count++];
    *next = (fw_level){.samples = first->samples, .channels = tiles, .extents = {1, 1, 1}};
    fw_ordered pooled = {found->sole_user, tiles > 1 ? FW_CHANNELS_LAST : FW_POSITIONS_ONLY};
    FW_PUSH(in->arena, next->nodes, pooled);
    FW_PUSH(in->arena, next->results, pooled);
    for (int i = 0; is_softmax && i < first->results.count; i++)
        FW_PUSH(in->arena, next->results, first->results.items[i]);
    found->sole_user = -1;
}

/* The same for a matmul whose patches come in squares. */
static bool pools_squares(const fw_graph *graph, const fw_level *level, int node, fw_level *next) {
    const fw_node *pool = fw_node_at(graph, node),
                  *source = fw_node_at(graph, fw_level_source(level));
    const fw_node *patches = fw_patches_of(graph, source);
    if (!patches || patches->attributes.axes != FW_POOLED_ROWS || !fw_is_pool(pool->op))
        return false;
    *next = (fw_level){pool->shape.extents[0], level->channels, .extents = {1, 1, 1}};
    return true;
}

/* The longest epilogue. Each level but the last keeps, as its results, what it would have to store.
 */
static fw_found_group walk(walker in, bool may_reduce) {
    in.too_late = FW_NEW(in.arena, bool, REACH);
    fw_found_group found = {.group = fw_start_group(in.arena, in.graph, in.start)};
    fw_dtype dtype = fw_node_at(in.graph, in.start)->dtype;
    const bool is_matmul = fw_node_at(in.graph, in.start)->op == FW_MATMUL;
    in.may_reduce = may_reduce && !is_matmul;
    found.sole_user = -1;
    if (!found.group.levels->channels)
        return found;
    for (fw_level *level = found.group.levels;; level++, found.group.level_count++) {
        int user = found.sole_user = grow_level(&in, level);
        if (user < 0 || in.taken[user] || found.group.level_count == FW_MAX_LEVELS ||
            fw_node_at(in.graph, user)->dtype != dtype)
            return found;
        if (is_matmul && !pools_squares(in.graph, level, user, level + 1)) {
            if (found.group.level_count == 1)
                take_pool_of_columns(&in, &found);
            else
                found.sole_user = -1;
            return found;
        }
        const fw_ordered *pooled =
            fw_find_ordered(&level->nodes, fw_node_at(in.graph, user)->operands[0]);
        if (!pooled ||
            (!is_matmul && !pools_level(in.graph, level, pooled->order, user, level + 1)))
            return found;
        FW_PUSH(in.arena, level[1].nodes, ((fw_ordered){user, pooled->order}));
        in.too_late[user - in.start] = false;
    }
}

static bool could_shuffle(const walker *in, const fw_target *target) {
    const fw_node *product = fw_node_at(in->graph, in->start);
    const fw_node *patches = fw_patches_of(in->graph, product);
    const int64_t rows = fw_size_at(product->shape.extents[1], in->ranges.low);
    return fw_suits_tma_gemm(target, in->graph, product, &in->ranges) &&
           ((patches && !patches->attributes.axes) ||
            (!patches && rows >= FEWEST_SHUFFLED_ROWS &&
             fw_node_at(in->graph, product->operands[0])->dtype != FW_F32));
}

static bool shuffles_in_vain(const fw_level *level) {
    bool stores = false;
    for (int i = 0; i < level->results.count; i++)
        stores |= level->results.items[i].order == FW_SHUFFLED;
    return level->unshuffle && !stores;
}

static bool reduces_channels(const fw_group *group) {
    bool reduces = false;
    for (int i = 0; i < group->level_count; i++)
        reduces |= group->levels[i].reduces;
    return reduces;
}

/* Tries the longest epilogue and its first levels, with reductions over the channels and without.
 */
static fw_found_group cheapest(const walker *in, const fw_planning *planning) {
    walker shuffling = *in;
    shuffling.may_shuffle = could_shuffle(in, planning->target);
    fw_found_group longest = walk(shuffling, true);
    if (shuffles_in_vain(longest.group.levels))
        longest = walk(*in, true);
    fw_found_group best = longest;
    fw_offer offer = {.planning = planning, .graph = in->graph, .whole = &longest.group};
    best.bid.cost = INFINITY;
    for (int variant = 0; variant <= reduces_channels(&longest.group); variant++) {
        fw_found_group next = variant ? walk(*in, false) : longest;
        for (; next.group.level_count > 0; next.group.level_count--, next.sole_user = -1) {
            offer.group = &next.group;
            next.bid = fw_best_bid(&offer, FW_TAKES_EPILOGUE);
            if (next.bid.cost < best.bid.cost &&
                (!best.bid.skeleton || planning->preference == FW_PREFER_FASTER))
                best = next;
            best.bid.reason = next.bid.reason;
        }
    }
    best.group.skeleton = best.bid.skeleton;
    best.whole = longest.group;
    return best;
}

static void keep_list(fw_arena *arena, fw_ordered_list *list) {
    list->items = fw_duplicate(arena, list->items, (size_t)list->count * sizeof *list->items);
    list->capacity = list->count;
}

/* Moves a group's lists out of the scratch arena. */
static void keep_group(fw_arena *arena, fw_group *group) {
    group->operands.items = fw_duplicate(arena, group->operands.items,
                                         (size_t)group->operands.count * sizeof(fw_operand));
    group->operands.capacity = group->operands.count;
    group->levels =
        fw_duplicate(arena, group->levels, (size_t)group->level_count * sizeof(fw_level));
    for (int i = 0; i < group->level_count; i++) {
        keep_list(arena, &group->levels[i].nodes);
        keep_list(arena, &group->levels[i].results);
    }
    if (group->levels->unshuffle)
        group->levels->unshuffle = fw_duplicate(arena, group->levels->unshuffle, sizeof(fw_node));
}

void fw_find_epilogues(const fw_pass_context *context, fw_grouping *grouping) {
    fw_arena *arena = context->arena, *scratch = context->scratch;
    const fw_graph *graph = grouping->graph;
    int count = graph->nodes.count;
    bool *in_memory = FW_NEW(arena, bool, count), *taken = fw_find_logits(arena, graph);
    bool *is_skipped = FW_NEW(arena, bool, count), *is_table = FW_NEW(arena, bool, count);
    for (int i = 0; i < graph->outputs.count; i++)
        in_memory[graph->outputs.items[i]] = true;
    for (int number = 0; number < count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        for (int i = 0; node->op == FW_EXTERNAL && i < node->operand_count; i++)
            in_memory[node->operands[i]] = true;
        for (int i = 0;
             (fw_is_product(node->op) || fw_has_hooks(node->op)) && i < node->operand_count; i++) {
            int view = fw_under_patches(graph, node->operands[i]);
            for (; fw_node_at(graph, view)->op == FW_VIEW;
                 view = fw_node_at(graph, view)->operands[0])
                is_skipped[view] = true;
            is_table[view] = true;
        }
        in_memory[number] |= fw_is_prompt(node);
        if (node->op == FW_GATHER)
            is_table[node->operands[0]] = true;
    }
    walker in = {.arena = scratch,
                 .graph = graph,
                 .ranges = context->planning->ranges,
                 .uses = fw_count_uses(arena, graph),
                 .in_memory = in_memory,
                 .is_skipped = is_skipped,
                 .is_table = is_table,
                 .taken = taken};
    grouping->groups = (fw_found_groups){0};
    for (in.start = count - 1; in.start >= 0; in.start--) {
        if (!fw_takes_epilogue(fw_node_at(graph, in.start)) || !in.uses[in.start])
            continue;
        fw_arena_clear(scratch);
        in.end = (int)fw_min(in.start + REACH, count);
        fw_found_group found = cheapest(&in, context->planning);
        keep_group(arena, &found.group);
        keep_group(arena, &found.whole);
        for (int i = 0; i < found.group.level_count; i++)
            for (int n = 0; n < found.group.levels[i].nodes.count; n++)
                taken[found.group.levels[i].nodes.items[n].node] = true;
        FW_PUSH(arena, grouping->groups, found);
    }
}
