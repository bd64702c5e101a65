#include "lower/narrowing.h"

#include <math.h>

/* With room for the rows and columns by which a tile overhangs. */
static const double most_narrow = 0x1p30;

static double bound_of(const fw_program *program, const fw_value *value, const double *bounds) {
    if (value->kind == FW_VALUE_CONSTANT)
        return fabs((double)value->constant.integer);
    if (value->kind == FW_VALUE_INDEX)
        return (double)fw_index_reach(&program->indexes, value->index);
    if (value->kind != FW_VALUE_APPLY)
        return INFINITY;
    const double first = bounds[value->operands[value->op == FW_WHERE]];
    const double last = bounds[value->operands[value->operand_count - 1]];
    switch (value->op) {
    case FW_ADD:
    case FW_SUB:
        return first + last;
    case FW_MUL:
        return (first + 1) * (last + 1);
    case FW_NEG:
    case FW_ABS:
    case FW_MAXIMUM:
    case FW_MINIMUM:
    case FW_WHERE:
    case FW_DIV:
    case FW_FLOOR_DIV:
    case FW_REMAINDER:
    case FW_FMOD:
        return fmax(first, last);
    default:
        return INFINITY;
    }
}

/* Of a value with a bound, which therefore does not wrap round. */
static bool is_never_negative(const fw_program *program, int number) {
    const fw_value *value = fw_value_at(program, number);
    if (value->kind == FW_VALUE_CONSTANT)
        return value->constant.integer >= 0;
    if (value->kind == FW_VALUE_INDEX)
        return true;
    return (value->op == FW_ADD || value->op == FW_MUL) &&
           fw_value_at(program, value->operands[1])->kind == FW_VALUE_CONSTANT &&
           is_never_negative(program, value->operands[1]) &&
           is_never_negative(program, value->operands[0]);
}

static bool always_holds(const fw_program *program, const fw_value *value, const double *bounds) {
    const fw_value *first = fw_value_at(program, value->operands[0]);
    return value->kind == FW_VALUE_APPLY && value->op == FW_LE &&
           first->kind == FW_VALUE_CONSTANT && first->constant.integer <= 0 &&
           bounds[value->operands[1]] < most_narrow &&
           is_never_negative(program, value->operands[1]);
}

void fw_narrow_integers(fw_arena *arena, fw_program *program) {
    double *bounds = FW_NEW(arena, double, program->values.count);
    for (int i = 0; i < program->values.count; i++) {
        fw_value *value = &program->values.items[i];
        if (always_holds(program, value, bounds))
            *value = (fw_value){FW_VALUE_CONSTANT, .dtype = FW_BOOL, .constant.integer = 1};
        bounds[i] = value->dtype == FW_I64 ? bound_of(program, value, bounds) : INFINITY;
    }
    /* An op is computed in its operands' dtype, so one that stays wide needs them wide. */
    for (int i = program->values.count - 1; i >= 0; i--) {
        fw_value *value = &program->values.items[i];
        if (bounds[i] < most_narrow)
            value->dtype = FW_I32;
        for (int o = 0; value->dtype == FW_I64 && o < value->operand_count; o++)
            bounds[value->operands[o]] = INFINITY;
    }
}
