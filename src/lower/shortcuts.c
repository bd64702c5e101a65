#include "lower/shortcuts.h"

#include <math.h>

enum { NONE = -1 };

static bool is_applied(const fw_value *value, fw_op op) {
    return value->kind == FW_VALUE_APPLY && value->op == op;
}

static bool is_arithmetic(const fw_value *value) {
    return value->kind == FW_VALUE_PIPE || is_applied(value, FW_ADD) || is_applied(value, FW_SUB) ||
           is_applied(value, FW_MUL);
}

/* Whether it widens a result of arithmetic that was rounded to the dtype. */
static bool is_just_rounded(const fw_program *program, int number, fw_dtype dtype) {
    const fw_value *value = fw_value_at(program, number);
    if (!is_applied(value, FW_CAST))
        return false;
    const fw_value *half = fw_value_at(program, value->operands[0]);
    return half->dtype == dtype &&
           (half->kind == FW_VALUE_PIPE ||
            (is_applied(half, FW_CAST) && is_arithmetic(fw_value_at(program, half->operands[0]))));
}

static bool is_rounded(const fw_program *program, int number) {
    const fw_value *value = fw_value_at(program, number);
    if (is_applied(value, FW_NEG))
        return is_rounded(program, value->operands[0]);
    if (is_applied(value, FW_WHERE))
        return is_arithmetic(fw_value_at(program, value->operands[1])) &&
               is_arithmetic(fw_value_at(program, value->operands[2]));
    return is_arithmetic(value) || is_just_rounded(program, number, FW_BF16) ||
           is_just_rounded(program, number, FW_F16);
}

/* For a divisor of 1 + exp(x), where that exponential is quick, x; or else -1. */
static int exponent_in(const fw_program *program, int divisor) {
    const fw_value *sum = fw_value_at(program, divisor);
    if (!is_applied(sum, FW_ADD))
        return -1;
    const fw_value *power = fw_value_at(program, sum->operands[0]);
    const fw_value *one = fw_value_at(program, sum->operands[1]);
    return power->shortcut == FW_QUICK_EXP && one->kind == FW_VALUE_CONSTANT &&
                   one->constant.real == 1
               ? power->operands[0]
               : -1;
}

/* Such a sum is inexact already, and is never so small that its reciprocal overflows. */
static bool is_exponential_plus_constant(const fw_program *program, int divisor) {
    const fw_value *sum = fw_value_at(program, divisor);
    if (!is_applied(sum, FW_ADD))
        return false;
    const fw_value *product = fw_value_at(program, sum->operands[0]);
    const fw_value *constant = fw_value_at(program, sum->operands[1]);
    return is_applied(product, FW_MUL) &&
           fw_value_at(program, product->operands[0])->shortcut == FW_QUICK_EXP &&
           constant->kind == FW_VALUE_CONSTANT && fabs(constant->constant.real) >= 1;
}

/* The first operand of a value that applies `op` to it and a constant, or NONE. */
static int beside(const fw_program *program, int number, fw_op op, double constant) {
    const fw_value *value = number == NONE ? NULL : fw_value_at(program, number);
    if (!value || !is_applied(value, op))
        return NONE;
    const fw_value *second = fw_value_at(program, value->operands[1]);
    return second->kind == FW_VALUE_CONSTANT && (float)second->constant.real == (float)constant
               ? value->operands[0]
               : NONE;
}

static bool is_of(const fw_program *program, int number, fw_op op, int operand) {
    return number != NONE && is_applied(fw_value_at(program, number), op) &&
           fw_value_at(program, number)->operands[0] == operand;
}

/* Whether it is x + 0.044715 * x * x * x. */
static bool is_gelus_cubic(const fw_program *program, int number, int x) {
    if (!is_of(program, number, FW_ADD, x))
        return false;
    const int cube = beside(program, fw_value_at(program, number)->operands[1], FW_MUL, 0.044715);
    if (cube == NONE || !is_applied(fw_value_at(program, cube), FW_MUL))
        return false;
    const int *factors = fw_value_at(program, cube)->operands;
    return factors[1] == x && is_of(program, factors[0], FW_MUL, x) &&
           fw_value_at(program, factors[0])->operands[1] == x;
}

/* A GELU is x * 0.5 * (f(...) + 1). */
static void find_gelu(const fw_program *program, fw_value *product) {
    const int x = beside(program, product->operands[0], FW_MUL, 0.5);
    const int squashed = beside(program, product->operands[1], FW_ADD, 1);
    if (x == NONE || squashed == NONE)
        return;
    const fw_value *f = fw_value_at(program, squashed);
    fw_value gelu = {FW_VALUE_APPLY, f->op, FW_F32, .operand_count = 1, .operands = {x}};
    if (f->shortcut)
        return;
    if (is_applied(f, FW_ERF) && beside(program, f->operands[0], FW_MUL, M_SQRT1_2) == x)
        gelu.shortcut = is_just_rounded(program, x, FW_BF16) ? FW_ROUGH_GELU : FW_QUICK_GELU;
    else if (is_applied(f, FW_TANH) &&
             is_gelus_cubic(program, beside(program, f->operands[0], FW_MUL, sqrt(M_2_PI)), x))
        gelu.shortcut = FW_QUICK_TANH_GELU;
    if (gelu.shortcut)
        *product = gelu;
}

void fw_take_shortcut(const fw_program *program, const fw_ints *softmax_sums, fw_value *value) {
    const int a = value->operands[0], b = value->operands[1];
    if (value->op == FW_EXP && is_rounded(program, a)) {
        value->shortcut = FW_QUICK_EXP;
    } else if (value->op == FW_MUL) {
        find_gelu(program, value);
    } else if (value->op == FW_DIV && exponent_in(program, b) >= 0) {
        value->operands[1] = exponent_in(program, b);
        value->shortcut = FW_QUICK_SIGMOID;
    } else if (value->op == FW_DIV && is_exponential_plus_constant(program, b)) {
        value->shortcut = FW_QUICK_RATIO;
    } else if (value->op == FW_DIV && fw_ints_find(softmax_sums, b) >= 0) {
        value->shortcut = FW_QUICK_SHARE;
    }
}

bool fw_is_half_below_its_peak(const fw_program *program, int number) {
    const fw_value *gap = fw_value_at(program, number);
    if (!is_applied(gap, FW_SUB))
        return false;
    const fw_value *x = fw_value_at(program, gap->operands[0]),
                   *peak = fw_value_at(program, gap->operands[1]);
    return is_applied(x, FW_CAST) &&
           fw_dtypes[fw_value_at(program, x->operands[0])->dtype].bytes == 2 &&
           (peak->op == FW_AMAX || peak->op == FW_PEAK) && peak->operands[0] == gap->operands[0];
}
