/* Finds attention that a model has written out, with the gradients that autograd has taken of it.
 *
 * A pattern starts at the matmul that gives the scores, and with gradients also at the one that
 * gives the weights' gradient. All that follows from those is pointwise, but for a softmax's sums,
 * and is read by nothing but further matmuls: the exits. */
#ifndef FW_PASSES_ATTENTION_SEARCH_H
#define FW_PASSES_ATTENTION_SEARCH_H

#include "passes/passes.h"
#include "passes/softmax.h"

/* A stack of matrices with a line for each query or key, or the transposes of those. */
typedef struct fw_factor {
    int node;
    bool is_transposed;
} fw_factor;

typedef struct fw_pattern {
    int scores, mixes; /* those two matmuls; the second may be FW_ABSENT */
    fw_factor queries, keys, values, gradients;
    fw_softmax softmax;
    /* These may be FW_ABSENT. A center is a row's sum of its weights times their gradients. */
    int weights, slopes, centers;
} fw_pattern;

typedef enum fw_exit_kind {
    FW_GIVES_RESULT,
    FW_GIVES_VALUE_GRADIENT,
    FW_GIVES_QUERY_GRADIENT,
    FW_GIVES_KEY_GRADIENT
} fw_exit_kind;

/* What a node is to attention. */
typedef struct fw_attention_part {
    const fw_pattern *pattern; /* NULL if it is nothing */
    bool is_exit, is_transposed;
    fw_exit_kind kind;
} fw_attention_part;

/* One for each node, or NULL if there is no pattern that a kernel takes. */
const fw_attention_part *fw_search_attention(fw_arena *arena, const fw_graph *graph,
                                             const fw_planning *planning);

#endif
