/* Attention's sizes, and where its operands lie. */
#ifndef FW_LOWER_ATTENTION_H
#define FW_LOWER_ATTENTION_H

#include "lower/home.h"

typedef struct fw_attention_shape {
    fw_size matrices, queries, keys;
    int64_t width, value_width; /* 0 if it varies */
    fw_dtype dtype;
} fw_attention_shape;

fw_attention_shape fw_attention_shape_of(const fw_graph *graph, const fw_node *attention);

/* Matrix i starts at the sum of i / divisor % extent * stride, over its digits. */
typedef struct fw_digit {
    fw_size divisor, extent, stride;
} fw_digit;

/* A stack of matrices in a node's memory. A row's elements are adjacent, and start at a whole
 * vector. A digit that is not needed has an extent of 1. */
typedef struct fw_laid_matrices {
    int node;
    fw_size offset, pitch;
    fw_digit digits[2];
} fw_laid_matrices;

/* For a node of rank 3: in the deepest node under its views that allows it, or else in itself. */
fw_laid_matrices fw_lay_matrices(fw_arena *arena, const fw_graph *graph, fw_ranges ranges,
                                 int number);
/* The same for a result, of which so many matrices of queries share each matrix. */
fw_laid_matrices fw_lay_result(const fw_graph *graph, int number, fw_home home, int64_t sharing);

/* The node that must be in memory for an operand other than the logits. */
int fw_stored_operand(fw_arena *arena, const fw_graph *graph, fw_ranges ranges,
                      const fw_node *attention, int place);

/* For each node, whether it is computed from scores or carried values, and so exists inside a hook
 * alone. */
bool *fw_find_logits(fw_arena *arena, const fw_graph *graph);

#endif
