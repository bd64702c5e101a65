/* One output of a log density, lowered to what one chain computes.
 *
 * Short axes are unrolled into scalars. A long one is a loop over rows, which may hold loops over
 * columns. An entry is a pure function of the row and the column, so each loop that needs it
 * computes it anew, and a sum over the data and its gradient need no array as long as the data. */
#ifndef FW_LOWER_ROUTINE_H
#define FW_LOWER_ROUTINE_H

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
    /* The rest are arrays of `length`. */
    FW_ENTRY_POINT,
    FW_ENTRY_DATA,   /* the density's input `number` after the point */
    FW_ENTRY_TABLE,  /* of its operands */
    FW_ENTRY_FILL,   /* of its operand at each row */
    FW_ENTRY_SCATTER /* zeros, plus pairs of position and term over `rows` and any `columns` */
} fw_entry_kind;

typedef struct fw_entry {
    /* These and the operands identify it, as bytes. */
    fw_entry_kind kind;
    fw_op op;
    fw_dtype dtype;
    int number;
    int64_t length, rows, columns;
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
} fw_entry;

typedef struct fw_routine {
    fw_indexes indexes;
    FW_LIST(fw_entry) entries; /* operands before users */
    int result;                /* an array that nothing reads */
} fw_routine;

/* The graph's reductions must be plain. Throws if the routine would be too large or too deep. */
fw_routine *fw_lower_routine(fw_arena *arena, const fw_graph *graph, int output, fw_dtype dtype);

static inline const fw_entry *fw_entry_at(const fw_routine *routine, int entry) {
    return &routine->entries.items[entry];
}

#endif
