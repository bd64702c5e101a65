/* Index arithmetic: interned sums of scaled digits of a kernel's row and column numbers.
 *
 * Digits split and merge as shapes do, so a reshape or a transpose and its inverse cancel, and two
 * routes to one element arrive at one index. */
#ifndef FW_LOWER_INDEX_H
#define FW_LOWER_INDEX_H

#include "graph/graph.h"

/* The variables, of which attention alone has the third. Other sources of a term are numbers of
 * indexes. */
enum { FW_ROW = -1, FW_COLUMN = -2, FW_MATRIX = -3 };

typedef enum fw_term_kind {
    FW_DIGIT, /* source / divisor % extent */
    FW_GUARD  /* source if it lies in [0, extent), else 0 */
} fw_term_kind;

typedef struct fw_term {
    fw_term_kind kind;
    int source;
    fw_size divisor, extent;
    fw_size scale;
} fw_term;

typedef struct fw_index {
    fw_size offset;
    const fw_term *terms;
    int term_count;
    bool uses_row, uses_column;
} fw_index;

typedef struct fw_indexes {
    fw_arena *arena;
    fw_ranges ranges;
    fw_size rows, columns, matrices;
    FW_LIST(fw_index) all;
    fw_table interned;
} fw_indexes;

static inline const fw_index *fw_index_at(const fw_indexes *indexes, int index) {
    return &indexes->all.items[index];
}

int fw_index_constant(fw_indexes *indexes, fw_size value);
int fw_index_variable(fw_indexes *indexes, int variable);
/* The place in a dense stack of matrices, whose lines are the rows, or else the columns. */
int fw_index_in_matrices(fw_indexes *indexes, bool is_transposed);
/* sum + scale * index */
int fw_index_add(fw_indexes *indexes, int sum, int index, fw_size scale);
/* index / divisor % extent, for an index that is not negative. */
int fw_index_digit(fw_indexes *indexes, int index, fw_size divisor, fw_size extent);
/* The index where it lies in [0, extent), and some other place in that range where it does not. */
int fw_index_guard(fw_indexes *indexes, int index, fw_size extent);

/* Whether the index always, or never, lies in [0, extent). */
bool fw_index_within(const fw_indexes *indexes, int index, fw_size extent);
bool fw_index_outside(const fw_indexes *indexes, int index, fw_size extent);
/* Whether a digit needs its modulo. */
bool fw_term_wraps(const fw_indexes *indexes, const fw_term *term);
typedef struct fw_evaluated {
    int64_t value;
    bool is_arbitrary; /* a guard has moved it, so nothing depends on what is read there */
} fw_evaluated;

/* Returns false if the index depends on the row, or on a run-time size. */
bool fw_index_at_column(const fw_indexes *indexes, int index, int64_t column, fw_evaluated *found);
/* The largest magnitude that an index or its parts can reach; and that any can. */
int64_t fw_index_reach(const fw_indexes *indexes, int index);
int64_t fw_indexes_reach(const fw_indexes *indexes);

#endif
