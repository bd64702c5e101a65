/* A convolution and what follows it in one kernel.
 *
 * A chain has levels. Level 0 starts at the convolution, and each later one at a pool of the level
 * before. Within a level, positions are rows and channels are columns: its nodes are pointwise, or
 * reduce the channels. Only the last level stores anything. */
#ifndef FW_LOWER_CHAIN_H
#define FW_LOWER_CHAIN_H

#include "lower/index.h"

enum { FW_MAX_LEVELS = 5 };

/* A matmul's chain may end in a second level: a bare pool of so many columns at a time. */
enum { FW_POOLED_COLUMNS = 128 };

/* How a node's elements lie. With one channel, every node is one value a position. */
typedef enum fw_order { FW_CHANNELS_FIRST, FW_CHANNELS_LAST, FW_POSITIONS_ONLY } fw_order;

typedef struct fw_ordered {
    int node;
    fw_order order;
} fw_ordered;

typedef FW_LIST(fw_ordered) fw_ordered_list;

/* Space always has three axes here: those that a node lacks come first, with extent 1. */
typedef struct fw_level {
    fw_size samples;
    int64_t channels, extents[FW_SPACE];
    fw_window windows[FW_SPACE];
    fw_ordered_list nodes;   /* the convolution or the pool, then what depends on it */
    fw_ordered_list results; /* what the next level pools, or what the last stores */
    bool reduces;
} fw_level;

/* An operand of the convolution, as strides over a node in memory. */
typedef struct fw_strided {
    int node;
    fw_size offset, outer; /* the outer stride is the batch's, or the weights' first axis's */
    int64_t channel, strides[FW_SPACE], extents[FW_SPACE];
} fw_strided;

/* How the products are to be made, whatever that costs. */
typedef enum fw_products {
    FW_CHEAPEST,
    FW_DIRECT_ON_TENSOR_CORES, /* for a matmul, with both operands in the workspace */
    FW_BY_PATCHES,
    FW_STREAMING_RIGHT
} fw_products;

typedef struct fw_chain {
    fw_strided input, weights;
    int64_t groups, group_inputs, group_outputs; /* the channels of each group */
    bool transposed;
    bool is_matmul; /* its samples are all the rows, and it has no space and no groups */
    fw_products products;
    int level_count;
    fw_level levels[FW_MAX_LEVELS];
} fw_chain;

static inline int fw_level_source(const fw_level *level) {
    return level->nodes.items[0].node;
}
static inline int64_t fw_level_positions(const fw_level *level) {
    return level->extents[0] * level->extents[1] * level->extents[2];
}
static inline const fw_level *fw_last_level(const fw_chain *chain) {
    return &chain->levels[chain->level_count - 1];
}

/* The entry of a node, or NULL. */
const fw_ordered *fw_find_ordered(const fw_ordered_list *list, int node);

/* Looks through one view, if only its first stride depends on the batch size. */
fw_strided fw_strided_operand(const fw_graph *graph, int number);

/* A chain whose level 0 holds the convolution alone. */
fw_chain fw_start_chain(fw_arena *arena, const fw_graph *graph, int convolution);

fw_indexes fw_level_indexes(fw_arena *arena, const fw_level *level, fw_batches batches);
/* Where a node in `order` holds the current row and column. */
int fw_level_index(fw_indexes *indexes, const fw_level *level, fw_order order);
/* The shape of rank 5 that a node in `order` has, but for reshapes. Returns its first axis of
 * space. */
int fw_level_shape(const fw_level *level, fw_order order, fw_shape *shape);

#endif
