/* A group of the graph, lowered to scalar values over a domain of rows and columns.
 *
 * A reduction combines the columns of each row. Values that need a reduction's result belong to a
 * later phase. A scan is a reduction with a result at every column; a group with one has no other.
 * A group with neither has one column. */
#ifndef FW_LOWER_PROGRAM_H
#define FW_LOWER_PROGRAM_H

#include <limits.h>

#include "lower/home.h"

enum { FW_STAYS_ON_CHIP = -1, FW_BEFORE_ALL_STEPS = -1, FW_NO_STEP = INT_MAX };

typedef enum fw_value_kind {
    FW_VALUE_CONSTANT,
    FW_VALUE_INDEX,   /* `index` as a number */
    FW_VALUE_INSIDE,  /* whether `index` lies in [0, extent) */
    FW_VALUE_LOAD,    /* of `node` at `index` */
    FW_VALUE_GATHER,  /* of `node` at its operand */
    FW_VALUE_SCATTER, /* stores its second operand into `node`, at its first, by `constant` */
    FW_VALUE_PIPE,    /* a score, or what an epilogue's level starts at; with a `node` of 1, the
                         weight's gradient or the level's partner. In a loop, the carried value at
                         place `node` */
    FW_VALUE_DRAW,    /* of `node` at `index` */
    FW_VALUE_APPLY,
    FW_VALUE_REDUCE
} fw_value_kind;

/* An epilogue is bound by arithmetic, so it takes these where they keep the promise on numbers. */
typedef enum fw_shortcut {
    FW_NO_SHORTCUT,
    FW_QUICK_EXP,     /* of an exponent that is rounded already, which is rounded once more */
    FW_QUICK_SIGMOID, /* a / (1 + exp(b)), with such an exponent */
    FW_QUICK_RATIO, /* a / (b * c + k), where b is such an exponential and k an ordinary constant */
    FW_QUICK_SHARE, /* a / b, where b is a softmax's sum and so from 1 to a few thousand */
    FW_QUICK_GELU,  /* these six are of a, and their op is the erf or the tanh */
    FW_ROUGH_GELU,  /* of a value that has just been rounded to bfloat16 */
    FW_QUICK_TANH_GELU,
    FW_QUICK_GELU_SLOPE,
    FW_QUICK_TANH_GELU_SLOPE,
    FW_QUICK_MISH_FACTOR
} fw_shortcut;

typedef struct fw_value {
    fw_value_kind kind;
    fw_op op;
    fw_dtype dtype;
    int operand_count, operands[3];
    int node, index;
    int phase;
    fw_size extent;
    union {
        int64_t integer;
        double real;
    } constant;
    /* Wide, so that the struct has no padding and interns as bytes. */
    int32_t per_element;
    int32_t shortcut; /* an fw_shortcut */
} fw_value;

typedef struct fw_store {
    int node, index, value; /* the node is FW_STAYS_ON_CHIP if no memory is meant */
    bool per_element;
} fw_store;

typedef enum fw_direction { FW_NO_SCAN, FW_FORWARDS, FW_BACKWARDS } fw_direction;

typedef struct fw_program {
    const fw_graph *graph;
    fw_indexes indexes;
    FW_LIST(fw_value) values; /* operands before users */
    FW_LIST(fw_store) stores;
    int phase_count;
    fw_direction scan;        /* along the columns; backwards between two flips */
    fw_ints computed;         /* nodes that the program computes */
    fw_ints loaded;           /* nodes that it loads */
    fw_ints wanted;           /* those of them that no earlier step stores */
    fw_ints repeated_buffers; /* as in fw_group */
    int latest_step;          /* the latest step that it depends on */
    int size;                 /* how many times a node was lowered */
} fw_program;

typedef struct fw_lowering {
    const fw_graph *graph;
    fw_ranges ranges;
    const int *step_of; /* for each node, the step that stores it */
    int step;
    /* While partitioning: whether to load a node, though it could be computed. With this set, a
     * large or deep program also stops taking in reductions. */
    bool (*prefers_memory)(void *state, int node, int step);
    void *state;
    /* The rows stay on chip, so two plain reductions are cheaper than one with a tuple state. */
    bool two_pass;
    const fw_home *homes; /* as for fw_home_of */
    bool takes_shortcuts; /* as an epilogue always does */
} fw_lowering;

fw_program *fw_lower(fw_arena *arena, const fw_lowering *lowering, const fw_group *group);

/* One level of a product's epilogue. Its first store has the terms of its pool or its statistics.
 */
fw_program *fw_lower_level(fw_arena *arena, const fw_lowering *lowering, const fw_group *group,
                           int number);

/* The way from a score to its logit, and perhaps on to its weight and its slope. Rows are queries,
 * or else keys. It counts attention's other operands as loaded. */
fw_program *fw_lower_logits(fw_arena *arena, const fw_lowering *lowering, const fw_node *attention,
                            bool by_keys);

/* A loop's next states. Matrices are steps, rows are samples and columns are units. It counts the
 * loop's starts as loaded, and the node that holds its weights. */
fw_program *fw_lower_body(fw_arena *arena, const fw_lowering *lowering, const fw_node *loop,
                          int weights);

/* A bound on the indexes of either. That of the scores may be larger, but is never computed. */
int64_t fw_hook_reach(const fw_program *hook);

/* For a matmul's level, the shortest. It has no columns if there is none up to `most`, as where a
 * row reads another. */
fw_span fw_find_span(fw_program *program, int64_t most);

/* How many elements a kernel computes to store a node: for a scatter, only its values. */
fw_size fw_member_elements(const fw_graph *graph, int node);

/* Whether `node` has one element for each row, or for each element, of the anchor's domain. */
bool fw_fits_anchor(const fw_graph *graph, int anchor, int node);

static inline bool fw_reads_memory(const fw_value *value) {
    return value->kind == FW_VALUE_LOAD || value->kind == FW_VALUE_GATHER;
}

static inline const fw_value *fw_value_at(const fw_program *program, int value) {
    return &program->values.items[value];
}

#endif
