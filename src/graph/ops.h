/* The tables of ops and dtypes. */
#ifndef FW_GRAPH_OPS_H
#define FW_GRAPH_OPS_H

#include <stdbool.h>

#include "fusewright.h"

/* Only the host can read it. */
#define FW_OPAQUE ((fw_dtype)(FW_F64 + 1))
#define FW_DTYPE_COUNT (FW_F64 + 2)

typedef struct fw_dtype_info {
    const char *name;
    int bytes;
    bool floating;
    fw_dtype held_as; /* a kernel holds a half in a float */
    int dlpack_code;
} fw_dtype_info;

extern const fw_dtype_info fw_dtypes[FW_DTYPE_COUNT];

typedef enum fw_op {
#define FW_OP(identifier, ...) FW_##identifier,
#include "graph/ops.def"
#undef FW_OP
    FW_OP_COUNT
} fw_op;

typedef enum fw_op_class {
    FW_CLASS_SOURCE,
    FW_CLASS_LAYOUT,
    FW_CLASS_HOST,
    FW_CLASS_DRAW,
    FW_CLASS_POINTWISE,
    FW_CLASS_LIBRARY,
    FW_CLASS_REDUCE,
    FW_CLASS_SCAN,
    FW_CLASS_MATRIX, /* on each matrix of a stack; only a log density may hold one */
    FW_CLASS_WINDOW,
    FW_CLASS_MATMUL,
    FW_CLASS_ATTENTION,
    FW_CLASS_LOOP
} fw_op_class;

typedef enum fw_dtype_rule {
    FW_RULE_STATED,  /* the node says */
    FW_RULE_SAME,    /* operands and result agree */
    FW_RULE_COMPARE, /* operands agree; the result is bool */
    FW_RULE_SELECT,  /* a bool, then two operands of the result's dtype */
    FW_RULE_POSITION /* the result is i64 */
} fw_dtype_rule;

typedef struct fw_op_info {
    const char *name;
    fw_op_class class;
    int arity; /* -1: any */
    fw_dtype_rule rule;
    const char *floating_form, *integer_form;
} fw_op_info;

extern const fw_op_info fw_ops[FW_OP_COUNT];

static inline bool fw_is_pointwise(fw_op op) {
    return fw_ops[op].class == FW_CLASS_POINTWISE || fw_ops[op].class == FW_CLASS_LIBRARY;
}
static inline bool fw_is_reduce(fw_op op) {
    return fw_ops[op].class == FW_CLASS_REDUCE;
}
static inline bool fw_is_scan(fw_op op) {
    return fw_ops[op].class == FW_CLASS_SCAN;
}
static inline bool fw_is_matrix_op(fw_op op) {
    return fw_ops[op].class == FW_CLASS_MATRIX;
}
/* Whether the op has axes, and so gives a group its rows and columns. */
static inline bool fw_sweeps(fw_op op) {
    return fw_is_reduce(op) || fw_is_scan(op);
}
/* A product has two factors, and may have a third operand that it adds. */
static inline bool fw_is_product(fw_op op) {
    return op == FW_CONVOLUTION || op == FW_MATMUL;
}
static inline bool fw_is_pool(fw_op op) {
    return fw_ops[op].class == FW_CLASS_WINDOW && op != FW_CONVOLUTION && op != FW_WEIGHT_GRADIENT;
}
static inline bool fw_is_product_or_pool(fw_op op) {
    return fw_ops[op].class == FW_CLASS_WINDOW || op == FW_MATMUL;
}
static inline bool fw_is_attention(fw_op op) {
    return fw_ops[op].class == FW_CLASS_ATTENTION;
}
/* Whether some of the op's operands are computed inside its kernel, from values that exist only
 * there. */
static inline bool fw_has_hooks(fw_op op) {
    return fw_is_attention(op) || op == FW_LOOP;
}
static inline bool fw_feeds_hooks(fw_op op) {
    return op == FW_SCORES || op == FW_CARRIED;
}
static inline bool fw_reduces_units(fw_op op) {
    return op == FW_SUM_UNITS || op == FW_MAX_UNITS;
}
/* Whether a group's prologue has to load the op's result, since it cannot compute it. */
static inline bool fw_is_always_loaded(fw_op op) {
    return fw_is_product_or_pool(op) || fw_has_hooks(op) || op == FW_COMPANION ||
           fw_feeds_hooks(op) || op == FW_PATCHES || op == FW_RESULT || op == FW_SCATTER;
}
static inline bool fw_is_draw(fw_op op) {
    return fw_ops[op].class == FW_CLASS_DRAW;
}

/* Whether it matters when a node runs, and how often. */
static inline bool fw_has_turn(fw_op op) {
    return op == FW_WRITE || fw_is_draw(op) || fw_ops[op].class == FW_CLASS_HOST;
}

/* Whether a node has to stay in its graph though nothing uses it. */
static inline bool fw_stays_unused(fw_op op) {
    return op == FW_INPUT || fw_has_turn(op);
}

/* About how many simple instructions an op takes, for each element of its operand. */
static inline int fw_op_cost(fw_op op) {
    enum { CALL = 20, EXPONENTIAL = 8, DRAW = 25 };
    if (fw_ops[op].class == FW_CLASS_LIBRARY || op == FW_LOG)
        return CALL;
    if (op == FW_EXP || op == FW_DIV || op == FW_LOGSUMEXP || op == FW_SUM_EXP)
        return EXPONENTIAL;
    return fw_is_draw(op) ? DRAW : fw_ops[op].class != FW_CLASS_LAYOUT;
}

/* The op's form for operands of `dtype`, or NULL if it has none. */
static inline const char *fw_op_form(fw_op op, fw_dtype dtype) {
    return fw_dtypes[dtype].floating ? fw_ops[op].floating_form : fw_ops[op].integer_form;
}

#endif
