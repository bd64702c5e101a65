/* The graph: immutable, interned nodes in one array, operands before users.
 *
 * Every node is a dense row-major array. All layouts are `view` nodes. */
#ifndef FW_GRAPH_GRAPH_H
#define FW_GRAPH_GRAPH_H

#include "base/hash.h"
#include "base/text.h"
#include "graph/ops.h"
#include "graph/size.h"

enum { FW_MAX_NODES = 1 << 18, FW_NO_ORIGIN = -1 };

/* The widest access that a kernel makes, and so the most alignment that matters. */
enum { FW_VECTOR_BYTES = 16 };

enum { FW_MOST_BYTES_BY_VALUE = 64 };

typedef struct fw_shape {
    int64_t rank;
    fw_size extents[FW_MAX_RANK];
} fw_shape;

/* A convolution or a pool has a batch axis, a channel axis and at most this many of space. */
enum { FW_SPACE = 3, FW_MAX_WINDOW_RANK = FW_SPACE + 2, FW_MAX_WINDOW_NUMBER = (1 << 30) - 1 };

/* Along one axis, output o reads o * stride - padding + k * dilation, for k below size. A
 * transposed convolution swaps the parts of output and input. */
typedef struct fw_window {
    int32_t size, stride, padding, dilation;
} fw_window;

/* What an external node calls. */
typedef enum fw_callee {
    FW_HOST_OP,        /* an op of the host's that has no translation */
    FW_HOSTED_LIBRARY, /* a library, through the host */
    FW_LIBRARY         /* a library, from C */
} fw_callee;

/* How attention turns each row of logits into weights. A safe softmax gives zeros, and not NaN, for
 * a row that is masked whole. */
typedef enum fw_weighting { FW_AS_GIVEN, FW_SOFTMAX, FW_SAFE_SOFTMAX } fw_weighting;

/* Fields that an op does not use are zero. There is no padding, since nodes intern as bytes. */
typedef struct fw_attributes {
    fw_size strides[FW_MAX_RANK]; /* view, write */
    fw_size starts[FW_MAX_RANK];  /* insert */
    fw_size offset;               /* view, write; the value of a size */
    union {
        int64_t integer;
        double real;
    } value;      /* constant; an external's number among its kind; an fw_combination; a gradient's
                   * scale; a carried value's place
                   */
    int64_t axes; /* reduction, scan: one bit an axis of the operand */
    int64_t alignment; /* input: bytes */
    int64_t by_value;  /* input: it is on the host, and goes among a GPU kernel's arguments */
    /* A draw's place in the Philox stream: `width` neighbours go to one of `threads` counters in
     * turn. */
    int64_t width, threads;
    fw_window windows[FW_MAX_WINDOW_RANK]; /* convolution, pool: one an axis */
    union {
        int32_t groups;       /* convolution, patches */
        int32_t later_stages; /* loop; the planner's alone */
    };
    int32_t transposed; /* convolution, patches */
    /* Products: whether our kernels, and the library, may round float32 factors to TF32. */
    int32_t allows_tf32, library_allows_tf32;
    int16_t channels_last; /* convolution: the order in which the library gives its result */
    int16_t allows_cudnn;  /* convolution: eager would take cuDNN's first choice of kernel */
    int32_t weighting;     /* attention */
    int8_t is_causal;      /* attention */
    int8_t is_backwards;   /* loop */
    /* These are the planner's notes, and have no text form. */
    int16_t keeps_peaks; /* attention: its companion has all rows' peaks, and then their totals */
    int16_t is_layer;    /* matmul: a row network computes it */
    int16_t callee;      /* external: an fw_callee */
} fw_attributes;

typedef struct fw_node {
    fw_op op;
    fw_dtype dtype;
    fw_shape shape;
    fw_attributes attributes;
    int operand_count;
    int origin; /* the host's number for the op that this node came from */
    const int *operands;
} fw_node;

typedef FW_LIST(const char *) fw_names;
typedef FW_LIST(fw_size) fw_conditions;

struct fw_graph {
    fw_arena *arena;
    FW_LIST(fw_node) nodes;
    fw_ints inputs, outputs;
    /* The graph is valid within these ranges, wherever no condition is negative. */
    fw_ranges ranges;
    fw_conditions conditions;
    unsigned symbols; /* one bit for each that it uses */
    /* Unless this is set, each size is linear in symbol 0, and each extent and stride is a constant
     * or a multiple of it. */
    bool is_polynomial;
    fw_table interned;

    /* For one that a C program builds: its ports' names, and its first step that failed. */
    fw_names input_names, output_names;
    fw_status status;
    char *failure;
};

fw_graph *fw_graph_new(fw_arena *arena);
/* Makes room in a new graph, so that its list of nodes need not be copied as it grows. */
void fw_graph_reserve(fw_graph *graph, int nodes);
/* Verifies the node and returns its number, which is an equal node's if there is one. */
int fw_graph_add(fw_graph *graph, fw_node node);
void fw_graph_add_output(fw_graph *graph, int node);

/* Whether an input may lie at an address that is no multiple of its element's size. */
bool fw_is_misaligned(const fw_node *node);

static inline const fw_node *fw_node_at(const fw_graph *graph, int node) {
    return &graph->nodes.items[node];
}

/* A scatter's operands. Any after these must be stored before it runs: see passes/in_place.c. */
enum { FW_SCATTER_BASE, FW_SCATTER_VALUES, FW_SCATTER_POSITIONS, FW_SCATTER_OPERANDS };

/* What a scatter leaves at a position. The last two let values meet there, and come out the same in
 * any order; but for a sum of floats, which a CPU alone takes, and in order. */
typedef enum fw_combination { FW_REPLACES, FW_ADDS, FW_KEEPS_LARGEST } fw_combination;

/* Attention has the first four operands, and its gradients seven. Where a model has written those
 * out, the planner adds the last two: the weights, and the scores' gradient. Both are pointwise in
 * the scores and in the weights' gradient. An operand that is then not needed has rank 0. */
enum {
    FW_QUERIES,
    FW_KEYS,
    FW_VALUES,
    FW_LOGITS,
    FW_GRADIENTS,
    FW_LOGSUMEXPS,
    FW_CENTERS,
    FW_WEIGHTS,
    FW_SLOPES,
    FW_ATTENTION_OPERANDS
};

/* The `value` of a scores node. The planner alone makes the second. */
typedef enum fw_product_of { FW_QUERIES_AND_KEYS, FW_GRADIENTS_AND_VALUES } fw_product_of;

/* The `value` of a copy that the planner wants stored in its turn, so that what it is computed from
 * dies early. */
enum { FW_PROMPT = 1 };

static inline bool fw_is_prompt(const fw_node *node) {
    return node->op == FW_COPY && node->attributes.value.integer == FW_PROMPT;
}

/* A loop's operands. Its body is one node for each state. */
enum { FW_LOOP_WEIGHTS, FW_LOOP_STARTS, FW_LOOP_BODY };
enum { FW_MOST_GATES = 6, FW_MOST_STATES = 8, FW_MOST_STAGES = 4 };

/* The planner alone makes a stack of loops that run side by side, and gives each their count as its
 * `value`. All but the lowest are fed: after the body come the loop below, and weights
 * [1, width, gates * width] for that one's first state, which is rounded to their dtype. Those
 * products are carried values, whose places follow the states'. */
enum { FW_LOOP_FEED, FW_FEED_WEIGHTS, FW_FEED_OPERANDS };
enum { FW_MOST_LOOP_OPERANDS = FW_LOOP_BODY + FW_MOST_STATES + FW_FEED_OPERANDS };

static inline int fw_end_of_body(const fw_node *loop) {
    return FW_LOOP_BODY + (int)loop->shape.extents[2].fixed;
}

/* NULL unless the node is a loop that is fed. */
static inline const int *fw_feed_operands(const fw_node *node) {
    return node->op == FW_LOOP && node->operand_count > fw_end_of_body(node)
               ? node->operands + fw_end_of_body(node)
               : NULL;
}

typedef struct fw_loop_shape {
    fw_size steps, samples;
    int64_t states, width, gates;
    int64_t mixed_states; /* the first so many, which the weights multiply */
    int64_t stages;       /* sets of weights along their first axis, which the steps take in turn */
} fw_loop_shape;

static inline fw_loop_shape fw_loop_shape_of(const fw_graph *graph, const fw_node *loop) {
    const fw_size *own = loop->shape.extents;
    const fw_size *weights = fw_node_at(graph, loop->operands[FW_LOOP_WEIGHTS])->shape.extents;
    const int64_t stages = 1 + loop->attributes.later_stages;
    return (fw_loop_shape){own[0],
                           own[1],
                           fw_if_fixed(own[2]),
                           fw_if_fixed(own[3]),
                           fw_if_fixed(weights[2]),
                           fw_if_fixed(weights[0]) / stages,
                           stages};
}

/* Of a loop's body. */
int fw_count_unit_reductions(fw_arena *arena, const fw_graph *graph, const fw_node *loop);

/* Whether two nodes may be the directions of one layer, which can run side by side. */
bool fw_are_opposite_loops(const fw_node *one, const fw_node *other);

/* Whether a hook of attention or of a loop computes the operand, which so is never stored. */
static inline bool fw_is_hooked(const fw_node *node, int place) {
    return node->op == FW_LOOP ? place >= FW_LOOP_BODY && place < fw_end_of_body(node)
                               : place == FW_LOGITS || place >= FW_WEIGHTS;
}

static inline bool fw_has_hooked_slopes(const fw_node *attention) {
    return attention->operand_count > FW_SLOPES;
}

/* What a run of views shows, or the node itself if it is no view. */
static inline int fw_under_views(const fw_graph *graph, int node) {
    while (fw_node_at(graph, node)->op == FW_VIEW)
        node = fw_node_at(graph, node)->operands[0];
    return node;
}

static inline int fw_under_patches(const fw_graph *graph, int node) {
    return fw_node_at(graph, node)->op == FW_PATCHES ? fw_node_at(graph, node)->operands[0] : node;
}

/* The node whose buffer a scatter changes. Any other node is its own. */
static inline int fw_buffer_owner(const fw_graph *graph, int node) {
    while (fw_node_at(graph, node)->op == FW_SCATTER)
        node = fw_node_at(graph, node)->operands[FW_SCATTER_BASE];
    return node;
}

static inline bool fw_is_layer(const fw_node *node) {
    return node->attributes.is_layer;
}

/* Whether the node is a product whose kernel can take what follows it as an epilogue. */
static inline bool fw_takes_epilogue(const fw_node *node) {
    return fw_is_product(node->op) && !fw_is_layer(node);
}

/* The symbols up to the last that is used. */
static inline int fw_count_symbols(unsigned symbols) {
    return symbols ? 32 - __builtin_clz(symbols) : 0;
}

fw_size fw_shape_elements(const fw_shape *shape);
bool fw_shape_equal(const fw_shape *a, const fw_shape *b);
void fw_shape_strides(const fw_shape *shape, fw_size strides[FW_MAX_RANK]);
fw_size fw_node_elements(const fw_graph *graph, int node);
/* The bytes of an input that goes by value, or else 0. */
int fw_bytes_by_value(const fw_node *node);
/* How many elements a reduction combines into each result. */
fw_size fw_reduced_length(const fw_graph *graph, const fw_node *reduction);

#define FW_STILL_WINDOW ((fw_window){1, 1, 0, 1})

/* Whether a window takes each element of its axis as it is. */
static inline bool fw_window_is_still(fw_window window) {
    return window.size == 1 && window.stride == 1 && window.padding == 0;
}
/* Whether a pool leaves an axis of `operand` as it is. */
static inline bool fw_pool_keeps(const fw_node *pool, const fw_node *operand, int64_t axis) {
    return fw_window_is_still(pool->attributes.windows[axis]) &&
           fw_size_equal(pool->shape.extents[axis], operand->shape.extents[axis]);
}
static inline int64_t fw_window_span(fw_window window) {
    return (int64_t)(window.size - 1) * window.dilation + 1;
}

static inline int64_t fw_count_windows(fw_window window, int64_t extent) {
    /* NOLINTNEXTLINE(*DivideZero): the verifier refuses a stride of 0 */
    return (extent + (int64_t)2 * window.padding - fw_window_span(window)) / window.stride + 1;
}

enum { FW_POOLED_ROWS = 4 };

/* What two windows in a row cover, and the stride to the next two. */
static inline fw_window fw_pair_of_windows(fw_window window) {
    return (fw_window){(int32_t)fw_window_span(window) + window.stride, 2 * window.stride,
                       window.padding, 1};
}

/* The planner alone makes patches, as a matmul's factor, and they have no text form. Their
 * operand has its channels last. A row is a window, in which each tap's channels are padded to
 * whole vectors. If they are `transposed`, the padding stands for no terms. `starts` counts the
 * windows along each axis. Where `strides` exceed 1, the input's elements lie so far apart under a
 * window, with no terms between. Each matrix then has the windows of one phase.
 *
 * If `axes` is FW_POOLED_ROWS, the windows of an image come in squares of two by two, whose rows
 * follow each other. `starts` then counts the squares.
 *
 * With several groups, each `width` of them form a band. A band's columns of the matmul read its
 * channels alone, and its weights are zeros between its groups.
 *
 * As the right factor, they have one group, and each tap's channels are padded to whole boxes. Each
 * matrix then goes on with the next windows.
 *
 * Returns NULL for any other node. */
static inline const fw_node *fw_patches_of(const fw_graph *graph, const fw_node *matmul) {
    for (int side = 0; side < 2 && matmul->op == FW_MATMUL; side++)
        if (fw_node_at(graph, matmul->operands[side])->op == FW_PATCHES)
            return fw_node_at(graph, matmul->operands[side]);
    return NULL;
}

/* Throws unless the node is well formed. Narrows the graph's ranges, or adds conditions, to where
 * it is. */
void fw_verify_node(fw_graph *graph, const fw_node *node);

/* The text form. The reader takes every version. Both throw. */
enum { FW_GRAPH_VERSION = 2 };
fw_graph *fw_graph_read(fw_arena *arena, const char *text, size_t length);
void fw_graph_write(const fw_graph *graph, fw_text *text);

#endif
