/* Arithmetic on a model's sizes, which says whether a graph serves them, and gives its symbols. */
#ifndef FW_API_FORMULA_H
#define FW_API_FORMULA_H

#include "api/codec.h"

enum { FW_MOST_FORMULA_TERMS = 1024 };

/* As in exporting/formulas.py. A comparison gives 0 or 1. */
typedef enum fw_formula_op {
    FW_FORMULA_SIZE,
    FW_FORMULA_NUMBER,
    FW_FORMULA_ADD,
    FW_FORMULA_MULTIPLY,
    FW_FORMULA_DIVIDE,
    FW_FORMULA_FLOOR,
    FW_FORMULA_MAXIMUM,
    FW_FORMULA_EQUAL,
    FW_FORMULA_LESS
} fw_formula_op;

typedef struct fw_formula_term {
    fw_formula_op kind;
    int left, right; /* earlier terms; a size has its own number on the left */
    double number;
} fw_formula_term;

typedef struct fw_formula {
    FW_LIST(fw_formula_term) terms; /* the last is 0 where the graph does not serve */
    fw_ints symbols;                /* the term of each */
} fw_formula;

/* Throws. */
void fw_code_formula(fw_codec *codec, fw_formula *formula);
/* Returns whether the graph serves. The formula has a term at least. */
bool fw_apply_formula(const fw_formula *formula, const fw_sizes *sizes, fw_sizes *symbols);

#endif
