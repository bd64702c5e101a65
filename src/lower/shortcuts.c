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

/* A pattern is these in prefix order. It has one unknown, which FW_INPUT stands for. */
typedef struct token {
    fw_op op;
    double constant;
} token;

/* clang-format off */
#define OP(op) {op, 0}
#define NUMBER(value) {FW_CONSTANT, value}
/* clang-format on */
#define X OP(FW_INPUT)
#define TIMES OP(FW_MUL)
#define PLUS OP(FW_ADD)

/* A GELU and its slope, as PyTorch writes them. */
#define ROOT_OF_2_BY_PI (M_SQRT2 * M_2_SQRTPI / 2)
#define HALF_X TIMES, X, NUMBER(0.5)
#define SQUARE TIMES, X, X
#define ERF_PLUS_ONE PLUS, OP(FW_ERF), TIMES, X, NUMBER(M_SQRT1_2), NUMBER(1)
#define DENSITY TIMES, OP(FW_EXP), TIMES, SQUARE, NUMBER(-0.5), NUMBER(ROOT_OF_2_BY_PI / 2)
#define CUBIC PLUS, X, TIMES, TIMES, SQUARE, X, NUMBER(0.044715)
#define TANH OP(FW_TANH), TIMES, CUBIC, NUMBER(ROOT_OF_2_BY_PI)
#define TANH_PLUS_ONE PLUS, TANH, NUMBER(1)
#define CUBICS_SLOPE \
    TIMES, PLUS, TIMES, SQUARE, NUMBER(3 * 0.044715), NUMBER(1), NUMBER(ROOT_OF_2_BY_PI)
#define HALF_X_BY_TANHS_SLOPE TIMES, HALF_X, OP(FW_SUB), NUMBER(1), TIMES, TANH, TANH

static const token gelu[] = {TIMES, HALF_X, ERF_PLUS_ONE};
static const token tanh_gelu[] = {TIMES, HALF_X, TANH_PLUS_ONE};
static const token slope[] = {PLUS, TIMES, ERF_PLUS_ONE, NUMBER(0.5), TIMES, X, DENSITY};
static const token tanh_slope[] = {
    PLUS, TIMES, TANH_PLUS_ONE, NUMBER(0.5), TIMES, HALF_X_BY_TANHS_SLOPE, CUBICS_SLOPE};
/* A mish's factor, where a model writes it out. */
#define SCALED TIMES, X, NUMBER(1)
#define SOFTPLUS OP(FW_DIV), OP(FW_LOG1P), OP(FW_EXP), SCALED, NUMBER(1)
static const token tanh_of_softplus[] = {OP(FW_TANH), OP(FW_WHERE), OP(FW_LT), NUMBER(20), SCALED,
                                         X,           SOFTPLUS};

static const struct {
    fw_shortcut shortcut;
    fw_op op;
    const token *form;
} activations[] = {{FW_QUICK_GELU, FW_ERF, gelu},
                   {FW_QUICK_TANH_GELU, FW_TANH, tanh_gelu},
                   {FW_QUICK_GELU_SLOPE, FW_ERF, slope},
                   {FW_QUICK_TANH_GELU_SLOPE, FW_TANH, tanh_slope},
                   {FW_QUICK_MISH_FACTOR, FW_TANH, tanh_of_softplus}};

/* Returns the token after the pattern, or NULL if the value does not match. `x` is the unknown, or
 * NONE until that is first met. */
static const token *match(const fw_program *program, const fw_value *value, const token *form,
                          int *x) {
    if (form->op == FW_CONSTANT)
        return value->kind == FW_VALUE_CONSTANT &&
                       (float)value->constant.real == (float)form->constant
                   ? form + 1
                   : NULL;
    /* Any other shortcut has changed what its op means. */
    if (!is_applied(value, form->op) || (value->shortcut && value->shortcut != FW_QUICK_EXP))
        return NULL;
    form++;
    for (int i = 0; form && i < value->operand_count; i++) {
        const int operand = value->operands[i];
        if (form->op == FW_INPUT && *x == NONE)
            *x = operand;
        form = form->op != FW_INPUT ? match(program, fw_value_at(program, operand), form, x)
               : operand == *x      ? form + 1
                                    : NULL;
    }
    return form;
}

static void find_activation(const fw_program *program, fw_value *value) {
    for (int i = 0; i < FW_COUNT(activations); i++) {
        int x = NONE;
        if (!match(program, value, activations[i].form, &x))
            continue;
        *value =
            (fw_value){FW_VALUE_APPLY,     activations[i].op, FW_F32,
                       .operand_count = 1, .operands = {x},   .shortcut = activations[i].shortcut};
        if (value->shortcut == FW_QUICK_GELU && is_just_rounded(program, x, FW_BF16))
            value->shortcut = FW_ROUGH_GELU;
        return;
    }
}

void fw_take_shortcut(const fw_program *program, const fw_ints *softmax_sums, fw_value *value) {
    const int a = value->operands[0], b = value->operands[1];
    if (value->op == FW_EXP && is_rounded(program, a)) {
        value->shortcut = FW_QUICK_EXP;
    } else if (value->op == FW_MUL || value->op == FW_ADD || value->op == FW_TANH) {
        find_activation(program, value);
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
