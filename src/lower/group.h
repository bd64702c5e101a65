/* A group: the nodes that one kernel computes.
 *
 * Its anchor is the op that decides the kernel's loops: a reduction, a scan, a product, attention,
 * a loop, or none for pointwise work. The prologue is what the anchor's operands are computed from.
 * It is not listed, since lowering takes in every node that no earlier step stores. The epilogue is
 * what follows.
 *
 * A product reads its operands from memory, unless it has prologues. Its epilogue is listed in
 * levels. Level 0 starts at the product, and each later one at a pool of the level before. Within a
 * level, positions are rows and channels are columns: its nodes are pointwise, or reduce the
 * channels. A matmul's rows are its samples. The last level lists all that is stored. */
#ifndef FW_LOWER_GROUP_H
#define FW_LOWER_GROUP_H

#include "lower/index.h"

enum { FW_NO_ANCHOR = -1, FW_MAX_LEVELS = 5, FW_FACTORS = 2 };

/* A matmul's epilogue may end in a second level: a bare pool of so many columns at a time. Beside
 * a softmax's pool, the first level may store results too. */
enum { FW_POOLED_COLUMNS = 128 };

/* How a node's elements lie. With one channel, every node is one value a position. */
typedef enum fw_order {
    FW_CHANNELS_FIRST,
    FW_CHANNELS_LAST,
    FW_POSITIONS_ONLY,
    FW_SHUFFLED /* by the level's `unshuffle` */
} fw_order;

typedef struct fw_ordered {
    int node;
    fw_order order;
} fw_ordered;

typedef FW_LIST(fw_ordered) fw_ordered_list;

/* Space always has three axes here: those that a node lacks come first, with extent 1. */
typedef struct fw_level {
    fw_size samples;
    int64_t channels; /* 0 if they or the extents vary, which no kernel takes */
    int64_t extents[FW_SPACE];
    fw_window windows[FW_SPACE];
    fw_ordered_list nodes;   /* the product or the pool, then what depends on it */
    fw_ordered_list results; /* what the next level pools, or what the last stores */
    bool reduces;
    /* If a matmul's epilogue follows a view that reorders whole vectors: the view that undoes it.
     */
    const fw_node *unshuffle;
} fw_level;

/* An array as strides over a node that is in memory. */
typedef struct fw_operand {
    int node;
    fw_size offset;
    fw_shape shape;
    fw_size strides[FW_MAX_RANK];
} fw_operand;

/* If it has columns, a result reads a product in other columns of its own run of so many. Those lie
 * multiples of `fold` away. */
typedef struct fw_span {
    int64_t columns, fold;
} fw_span;

/* Sums, or moments, of each channel of a node in a product's epilogue. Its positions lie in runs,
 * which are reduced apart.
 *
 * A group that reduces rows may have sums of their columns. Those are among its members. Each has
 * terms of its own, in one run. */
typedef struct fw_statistics {
    int terms;
    int64_t columns;
    fw_size runs, rows; /* how many runs, and the positions in each */
    bool keeps_moments;
    fw_ints nodes; /* the reductions, which the product's step stores; or none */
} fw_statistics;

/* Pointwise work that a product's kernel does on its left operand as it loads it, such as a norm's
 * scale and shift and an activation. The group's operand is then what that work reads. Rows are
 * positions, and columns are channels. */
typedef struct fw_mapping {
    const struct fw_program *program; /* or NULL. The operand is its pipe */
    int element_ops, channel_ops;     /* in simple instructions */
} fw_mapping;

typedef struct fw_group {
    const struct fw_skeleton *skeleton; /* that builds its kernel */
    int anchor;
    fw_ints members; /* the nodes that it stores */
    fw_size rows;    /* if set, and there is no anchor, the members' elements lie in so many rows */
    int64_t
        adjacent_rows; /* if set, a row's elements are so far apart, and other rows' lie between */

    /* Its kernel does the same work again on these, a set like its own buffers at a time. */
    fw_ints repeated_buffers;

    fw_statistics statistics;

    /* If the anchor is a product. */
    FW_LIST(fw_operand) operands;
    int level_count;
    fw_level *levels;
    /* The partition may give these to a matmul whose skeleton keeps its tiles. */
    struct fw_group *sibling; /* the next product that the same kernel computes */
    struct fw_group *partner; /* a product whose epilogue this one's goes on from, as in a gate */
    fw_span span;
    /* For each factor, NULL or the group that computes it inside the product's kernel. */
    const struct fw_group *prologues[FW_FACTORS];
    int weight_bytes; /* of an element that the right factor's prologue converts */
    bool is_prologue;
    fw_mapping mapping;

    /* If the anchor is a loop: whether it runs beside the next step, which it feeds; and beside the
     * step before, which feeds it. */
    bool leads, follows;

    const struct fw_network *network; /* if set, the group is made of other groups */
} fw_group;

static inline int fw_level_source(const fw_level *level) {
    return level->nodes.items[0].node;
}
static inline int64_t fw_level_positions(const fw_level *level) {
    return level->extents[0] * level->extents[1] * level->extents[2];
}
static inline const fw_level *fw_last_level(const fw_group *group) {
    return &group->levels[group->level_count - 1];
}

/* Whether the group's members are scatters. Then all are. */
static inline bool fw_scatters(const fw_graph *graph, const fw_group *group) {
    return group->members.count && fw_node_at(graph, group->members.items[0])->op == FW_SCATTER;
}

static inline bool fw_pools_softmax(const fw_graph *graph, const fw_group *group) {
    return fw_node_at(graph, fw_level_source(fw_last_level(group)))->op == FW_SOFTMAX_POOL;
}

static inline bool fw_runs_hooks(const fw_graph *graph, const fw_group *group) {
    return group->skeleton && group->anchor != FW_NO_ANCHOR &&
           fw_has_hooks(fw_node_at(graph, group->anchor)->op);
}

/* The entry of a node, or NULL. */
const fw_ordered *fw_find_ordered(const fw_ordered_list *list, int node);

bool fw_operands_equal(const fw_operand *a, const fw_operand *b);
/* A view as strides over what it shows, and any other node as itself. */
fw_operand fw_viewed_operand(const fw_graph *graph, int number);
/* The same for a kernel, which takes no stride but the first that varies. */
fw_operand fw_kernel_operand(const fw_graph *graph, int number);
/* A node as itself, even if it is a view. */
fw_operand fw_dense_operand(const fw_graph *graph, int number);

/* A product with an empty epilogue, and room for every level. */
fw_group fw_start_group(fw_arena *arena, const fw_graph *graph, int product);

fw_indexes fw_level_indexes(fw_arena *arena, const fw_level *level, fw_ranges ranges);
/* Where a node in `order` holds the current row and column. */
int fw_level_index(fw_indexes *indexes, const fw_level *level, fw_order order);
/* The shape of rank 5 that a node in `order` has, but for reshapes. Returns its first axis of
 * space. */
int fw_level_shape(const fw_level *level, fw_order order, fw_shape *shape);

#endif
