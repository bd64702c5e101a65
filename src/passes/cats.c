/* Has the kernels that make a large `cat`'s pieces store them in their places in it.
 *
 * A piece that cannot be stored there, such as an input, is copied. A cat of pieces that already
 * lie side by side, as each of a dense network's does, is a window on the same buffer. */
#include "graph/build.h"
#include "lower/layout.h"
#include "passes/passes.h"

enum {
    MOST_PIECES = 256,
    /* Steps that write one buffer cannot run side by side, which costs a small cat more than its
     * copy does. That is not so once it has many pieces. */
    FEWEST_ELEMENTS = 1 << 19,
    MANY_PIECES = 8,
    MOST_COPIES = 2
};

typedef FW_LIST(fw_operand *) operand_list;

typedef struct finder {
    fw_arena *arena;
    fw_graph *graph; /* which gains the copies */
    fw_grouping *grouping;
    fw_ranges ranges;
    int count;             /* of nodes, before those */
    bool *is_made;         /* by a kernel that can store it anywhere */
    bool *stays_dense;     /* something reads it that knows nothing of homes */
    bool *is_stored;       /* in any case */
    bool *is_changed;      /* by a scatter, which would not wait for a copy of it */
    int *part_for;         /* a piece that has a place in some cat: itself, or its copy */
    operand_list *readers; /* the products' operands that are strides over a node */
} finder;

/* A cat as rows, in each of which every piece has a run. */
typedef struct cat {
    fw_size rows;
    fw_ints pieces;
} cat;

static int64_t run_of(const finder *in, const cat *whole, int node) {
    fw_size run;
    return fw_size_divide(fw_node_elements(in->graph, node), whole->rows, &run) ? fw_if_fixed(run)
                                                                                : 0;
}

/* Lists the pieces from the last to the first, if the node is a cat with the same rows. Those that
 * are such cats themselves give way to their own. */
static bool list_pieces(const finder *in, int number, int depth, cat *whole) {
    const fw_node *node = fw_node_at(in->graph, number);
    const int axis = node->op == FW_INSERT ? fw_joined_axis(in->graph, node) : -1;
    fw_shape outer = node->shape;
    outer.rank = axis;
    if (axis < 0 || depth == MOST_PIECES ||
        (depth && !fw_size_equal(fw_shape_elements(&outer), whole->rows)))
        return false;
    whole->rows = fw_shape_elements(&outer);
    const int listed = whole->pieces.count;
    for (fw_size end = node->shape.extents[axis]; !fw_size_is(end, 0);
         node = fw_node_at(in->graph, node->operands[0])) {
        const fw_size start = node->attributes.starts[axis];
        if (node->op != FW_INSERT || fw_joined_axis(in->graph, node) != axis ||
            whole->pieces.count >= MOST_PIECES ||
            !fw_size_equal(fw_size_subtract(end, start),
                           fw_node_at(in->graph, node->operands[1])->shape.extents[axis])) {
            whole->pieces.count = listed;
            return false;
        }
        const int piece = fw_under_reshapes(in->graph, node->operands[1]);
        if (!list_pieces(in, piece, depth + 1, whole))
            FW_PUSH(in->arena, whole->pieces, piece);
        end = start;
    }
    return true;
}

static bool can_move(const finder *in, int node, fw_home home) {
    bool can = !in->stays_dense[node];
    for (int i = 0; i < in->readers[node].count; i++) {
        fw_operand moved = *in->readers[node].items[i];
        can &= fw_move_home(home, &moved);
    }
    if (fw_is_attention(fw_node_at(in->graph, node)->op) ||
        fw_node_at(in->graph, node)->op == FW_COMPANION) {
        fw_operand stored = fw_dense_operand(in->graph, node);
        can &= stored.shape.rank == 4 && fw_move_home(home, &stored);
    }
    return can;
}

static void move(const finder *in, int node, fw_home home) {
    in->grouping->homes[node] = home;
    for (int i = 0; node < in->count && i < in->readers[node].count; i++)
        fw_move_home(home, in->readers[node].items[i]);
}

/* Makes the cat a window, if its pieces lie side by side already. */
static bool find_window(const finder *in, int number, const cat *whole) {
    fw_home window = {0};
    fw_ints parts = {0};
    for (int i = whole->pieces.count - 1; i >= 0; i--) {
        const int part = in->part_for[whole->pieces.items[i]];
        const fw_home home = in->grouping->homes[part];
        if (!parts.count)
            window = (fw_home){home.owner, home.offset, 0, home.pitch};
        if (!part || home.owner != window.owner || home.offset != window.offset + window.run ||
            home.run != run_of(in, whole, part))
            return false;
        window.run += home.run;
        FW_PUSH(in->arena, parts, part);
    }
    if (!can_move(in, number, window))
        return false;
    move(in, number, window);
    in->grouping->parts[number] = parts;
    return true;
}

static bool goes_straight(const finder *in, const cat *whole, int place, fw_home home) {
    const int piece = whole->pieces.items[place];
    return in->is_made[piece] && !in->part_for[piece] &&
           fw_ints_find(&whole->pieces, piece) == place && can_move(in, piece, home);
}

static int add_copy(const finder *in, int piece, int owner) {
    fw_node model = *fw_node_at(in->graph, piece);
    model.origin = fw_node_at(in->graph, owner)->origin;
    return fw_add_like(in->graph, &model, FW_COPY, piece, 0);
}

static void give_places(const finder *in, int number, const cat *whole) {
    const fw_dtype dtype = fw_node_at(in->graph, number)->dtype;
    const int count = whole->pieces.count;
    const int64_t pitch = run_of(in, whole, number);
    fw_home *homes = FW_NEW(in->arena, fw_home, count);
    bool *is_straight = FW_NEW(in->arena, bool, count);
    int64_t end = pitch, straight = 0;
    int copies = 0;
    for (int i = 0; i < count; i++) {
        const int64_t run = run_of(in, whole, whole->pieces.items[i]);
        if (!pitch || !run || run * fw_dtypes[dtype].bytes % FW_VECTOR_BYTES ||
            in->is_changed[fw_under_views(in->graph, whole->pieces.items[i])])
            return;
        homes[i] = (fw_home){number, end -= run, run, pitch};
        is_straight[i] = goes_straight(in, whole, i, homes[i]);
        straight += is_straight[i] ? run : 0;
        copies += !is_straight[i];
    }
    const bool is_large =
        fw_size_at(fw_node_elements(in->graph, number), in->ranges.low) >= FEWEST_ELEMENTS;
    const bool pays = in->is_stored[number] ? straight > 0 : 2 * straight >= pitch;
    if (!pays || copies > MOST_COPIES || !(is_large || count >= MANY_PIECES))
        return;
    for (int i = count - 1; i >= 0; i--) {
        const int piece = whole->pieces.items[i];
        const int part = is_straight[i] ? piece : add_copy(in, piece, number);
        move(in, part, homes[i]);
        in->part_for[piece] = in->part_for[piece] ? in->part_for[piece] : part;
        FW_PUSH(in->arena, in->grouping->parts[number], part);
    }
}

static void keep_dense(const finder *in, int node) {
    for (;; node = fw_node_at(in->graph, node)->operands[0]) {
        in->stays_dense[node] = in->is_stored[node] = true;
        if (fw_node_at(in->graph, node)->op != FW_VIEW)
            return;
    }
}

static void survey(const finder *in) {
    const fw_graph *graph = in->graph;
    for (int i = 0; i < graph->outputs.count; i++)
        keep_dense(in, graph->outputs.items[i]);
    for (int number = 0; number < in->count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        const bool has_table = node->op == FW_GATHER || node->op == FW_SCATTER;
        const bool reads_all = node->op == FW_EXTERNAL || fw_has_hooks(node->op);
        for (int i = 0; i < (reads_all ? node->operand_count : has_table); i++)
            keep_dense(in, node->operands[i]);
        if (node->op == FW_SCATTER)
            in->is_changed[node->operands[FW_SCATTER_BASE]] = true;
        in->is_made[number] = fw_is_attention(node->op) || node->op == FW_COMPANION;
    }
    for (int i = 0; i < in->grouping->groups.count; i++) {
        const fw_group *group = &in->grouping->groups.items[i].group;
        for (fw_operand *operand = group->operands.items;
             operand < group->operands.items + group->operands.count; operand++) {
            /* NOLINTNEXTLINE(*-sizeof-expression): of pointers */
            FW_PUSH(in->arena, in->readers[operand->node], operand);
            in->is_stored[operand->node] = true;
        }
        const fw_ordered_list *results = &group->levels->results;
        for (int r = 0; r < results->count; r++)
            in->is_made[results->items[r].node] =
                group->level_count == 1 && group->skeleton && group->skeleton->stores_anywhere;
    }
}

void fw_place_pieces(const fw_pass_context *context, fw_grouping *grouping) {
    fw_arena *arena = context->arena;
    const int count = grouping->graph->nodes.count;
    int inserts = 0;
    for (int number = 0; number < count; number++)
        inserts += fw_node_at(grouping->graph, number)->op == FW_INSERT;
    /* A row network orders its steps by the one that stores each node. */
    if (!inserts || grouping->network)
        return;
    finder in = {arena,
                 fw_duplicate(arena, grouping->graph, sizeof(fw_graph)),
                 grouping,
                 context->planning->ranges,
                 count,
                 FW_NEW(arena, bool, count),
                 FW_NEW(arena, bool, count),
                 FW_NEW(arena, bool, count),
                 FW_NEW(arena, bool, count),
                 FW_NEW(arena, int, count),
                 FW_NEW(arena, operand_list, count)};
    grouping->graph = in.graph;
    grouping->homes = FW_NEW(arena, fw_home, count + MOST_COPIES * inserts);
    grouping->parts = FW_NEW(arena, fw_ints, count + MOST_COPIES * inserts);
    survey(&in);
    const int *uses = fw_count_uses(arena, in.graph);
    for (int number = count - 1; number >= 0; number--) {
        cat whole = {0};
        if (uses[number] && list_pieces(&in, number, 0, &whole) &&
            !find_window(&in, number, &whole))
            give_places(&in, number, &whole);
    }
}
