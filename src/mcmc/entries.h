/* A routine: some outputs of a log density, as what one chain computes.
 *
 * Short axes are unrolled into scalars. A long one is a loop over rows, which may hold loops over
 * columns. An entry is a pure function of the row and the column, so each loop that needs it
 * computes it anew, and a sum over the data and its gradient need no array as long as the data. */
#ifndef FW_MCMC_ENTRIES_H
#define FW_MCMC_ENTRIES_H

#include "abi.h"
#include "lower/index.h"

/* Arrays up to this length can stay in registers. */
enum { FW_MOST_UNROLLED = 32 };

typedef enum fw_entry_kind {
    FW_ENTRY_CONSTANT,
    FW_ENTRY_INDEX,   /* the index `number` */
    FW_ENTRY_INSIDE,  /* whether its operand lies in [0, length) */
    FW_ENTRY_APPLY,   /* `op` */
    FW_ENTRY_ELEMENT, /* of an array, at a position */
    FW_ENTRY_FOLD,    /* by `op`, over `rows` or else `columns`, of a term or a product of two */
    FW_ENTRY_CARRIED, /* its operand at row 0, and later what its recurrence has handed on */
    /* The rest are arrays of `length`. */
    FW_ENTRY_POINT,
    FW_ENTRY_DATA,    /* the density's input `number` after the point */
    FW_ENTRY_TABLE,   /* of its operands */
    FW_ENTRY_FILL,    /* of its operand at each row */
    FW_ENTRY_SCATTER, /* zeros, plus pairs of position and term over `rows` and any `columns` */
    /* Of its first `number` operands at each row in turn. The rest are pairs: a carried entry, and
     * its value at the next row. */
    FW_ENTRY_RECURRENCE
} fw_entry_kind;

typedef struct fw_entry {
    /* These and the operands identify it, as bytes. */
    fw_entry_kind kind;
    /* A table or a fill may have a scan or a matrix op, which is then done to it in place. It is
     * taken as a stack of matrices of `height` and `width`, and a scan runs down their columns. */
    fw_op op;
    fw_dtype dtype;
    int number;
    int64_t length, rows, columns, height, width;
    union {
        int64_t integer;
        double real;
    } constant;

    const int *operands;
    int operand_count;
    bool uses_row, uses_column;
    bool varies; /* between chains */
    /* The longest run of loops over rows, and over columns, that it waits for. Loops at one stage
     * are independent. */
    int row_stage, column_stage;
    int depth; /* the longest run of entries that leads to it */
    int node;  /* the graph's node that was being lowered when it was made */
} fw_entry;

typedef struct fw_routine {
    fw_indexes indexes;
    FW_LIST(fw_entry) entries; /* operands before users */
    fw_table interned;
    /* For each of the density's outputs: an array that nothing reads, or -1. */
    int results[FW_DENSITY_OUTPUTS];
} fw_routine;

static inline const fw_entry *fw_entry_at(const fw_routine *routine, int entry) {
    return &routine->entries.items[entry];
}

/* Returns the entry's number, which is an equal entry's if there is one. */
int fw_add_entry(fw_routine *routine, fw_entry entry, const int *operands, int count);
int fw_add_index_entry(fw_routine *routine, int index);
int fw_add_constant_index_entry(fw_routine *routine, int64_t value);
int fw_add_element_entry(fw_routine *routine, int array, int position);
int fw_add_cast_entry(fw_routine *routine, int operand, fw_dtype dtype);

/* Whether an entry is an index with no variable in it, and if so its value. */
bool fw_is_constant_index(const fw_routine *routine, int entry, int64_t *value);
/* Whether an entry is an array's element at such an index, and if so the position. */
bool fw_is_constant_element(const fw_routine *routine, int entry, int64_t *position);

/* For each entry, whether a result needs it. */
bool *fw_find_needed_entries(const fw_routine *routine);

#endif
