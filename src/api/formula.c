#include "api/formula.h"

#include <math.h>
#include <string.h>

/* Below this, arithmetic on whole numbers in doubles is exact, and so is a quotient's floor. */
static const double largest_exact = 0x1p52;

void fw_code_formula(fw_codec *codec, fw_formula *formula) {
    FW_CODE_LIST(codec, formula->terms);
    for (int i = 0; i < formula->terms.count; i++) {
        fw_formula_term *term = &formula->terms.items[i];
        FW_CODE(codec, term->kind, FW_FORMULA_SIZE, FW_FORMULA_LESS);
        const int bound = term->kind > FW_FORMULA_NUMBER ? i : FW_MOST_SYMBOLS;
        FW_CODE(codec, term->left, 0, bound - 1);
        FW_CODE(codec, term->right, 0, bound - 1);
        int64_t bits;
        memcpy(&bits, &term->number, sizeof bits);
        FW_CODE(codec, bits, INT64_MIN, INT64_MAX);
        memcpy(&term->number, &bits, sizeof bits);
    }
    fw_code_ints(codec, &formula->symbols, formula->terms.count);
    if (formula->terms.count > FW_MOST_FORMULA_TERMS || formula->symbols.count > FW_MOST_SYMBOLS)
        fw_throw(FW_INVALID, "the conditions on its sizes pass the limit of %d terms",
                 FW_MOST_FORMULA_TERMS);
}

static double combine(fw_formula_op kind, double left, double right) {
    switch (kind) {
    case FW_FORMULA_ADD:
        return left + right;
    case FW_FORMULA_MULTIPLY:
        return left * right;
    case FW_FORMULA_DIVIDE:
        return left / right;
    case FW_FORMULA_FLOOR:
        return floor(left);
    case FW_FORMULA_MAXIMUM:
        return fmax(left, right);
    case FW_FORMULA_EQUAL:
        return left == right;
    default:
        return left < right;
    }
}

bool fw_apply_formula(const fw_formula *formula, const fw_sizes *sizes, fw_sizes *symbols) {
    double values[FW_MOST_FORMULA_TERMS], last = 0;
    for (int i = 0; i < formula->terms.count; i++) {
        const fw_formula_term *term = &formula->terms.items[i];
        if (term->kind <= FW_FORMULA_NUMBER)
            last = term->kind == FW_FORMULA_SIZE ? (double)sizes->of[term->left] : term->number;
        else
            last = combine(term->kind, values[term->left], values[term->right]);
        if (term->kind != FW_FORMULA_NUMBER && !(fabs(last) < largest_exact))
            return false;
        values[i] = last;
    }
    for (int symbol = 0; symbol < FW_MOST_SYMBOLS && last != 0; symbol++) {
        const double value =
            symbol < formula->symbols.count ? values[formula->symbols.items[symbol]] : 1;
        if (!(value >= 1 && value <= (double)FW_MAX_ELEMENTS))
            return false;
        symbols->of[symbol] = (int64_t)value;
    }
    return last != 0;
}
