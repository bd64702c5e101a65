#include "emit/expression.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

const char *fw_emit_size(fw_arena *arena, fw_size size, const char *type) {
    if (!size.varying)
        return fw_format(arena, "(%s)%" PRId64, type, size.fixed);
    fw_polynomial expanded;
    fw_expand((fw_size){0, size.varying, size.form}, &expanded);
    fw_text text = fw_text_new(arena);
    fw_append(&text, "(%s)(", type);
    for (const fw_monomial *next = expanded.items; next < expanded.items + expanded.count; next++) {
        for (int symbol = 0; symbol < FW_MOST_SYMBOLS; symbol++)
            for (int n = fw_power_of(next->powers, symbol); n > 0; n--)
                fw_append(&text, "%s * ",
                          symbol ? fw_format(arena, "a->size%d", symbol) : "a->batch");
        fw_append(&text, "%" PRId64 " + ", next->coefficient);
    }
    fw_append(&text, "%" PRId64 ")", size.fixed);
    return text.bytes;
}

typedef struct index_printer {
    fw_arena *arena;
    const fw_indexes *indexes;
    int laned_variable; /* the variable that has the lane added to it, or 0 */
} index_printer;

static const char *size_text(const index_printer *out, fw_size size) {
    bool plain = !size.varying && size.fixed >= 0;
    return plain ? fw_format(out->arena, "%" PRId64, size.fixed)
                 : fw_emit_size(out->arena, size, "fw_index");
}

static const char *sum_text(const index_printer *out, int index);

static const char *term_text(const index_printer *out, const fw_term *term) {
    const char *text = term->source == FW_ROW      ? "at.row"
                       : term->source == FW_COLUMN ? "at.column"
                                                   : "at.matrix";
    if (term->source >= 0)
        text = fw_format(out->arena, "(%s)", sum_text(out, term->source));
    else if (term->source == out->laned_variable)
        text = fw_format(out->arena, "(%s + at.lane)", text);
    if (term->kind == FW_GUARD) {
        text = fw_format(out->arena, "fw_guard(%s, %s)", text, size_text(out, term->extent));
    } else {
        if (!fw_size_is(term->divisor, 1))
            text = fw_format(out->arena, "%s / %s", text, size_text(out, term->divisor));
        if (fw_term_wraps(out->indexes, term))
            text = fw_format(out->arena, "%s %% %s", text, size_text(out, term->extent));
    }
    if (fw_size_is(term->scale, 1))
        return text;
    return fw_format(out->arena, "%s * %s", text, size_text(out, term->scale));
}

static const char *sum_text(const index_printer *out, int index) {
    const fw_index *sum = fw_index_at(out->indexes, index);
    fw_text text = fw_text_new(out->arena);
    for (int i = 0; i < sum->term_count; i++)
        fw_append(&text, "%s%s", i ? " + " : "", term_text(out, &sum->terms[i]));
    if (!sum->term_count || !fw_size_is(sum->offset, 0))
        fw_append(&text, "%s%s", sum->term_count ? " + " : "", size_text(out, sum->offset));
    return text.bytes;
}

bool fw_lane_stride(const fw_program *program, const fw_lanes *lanes, int index,
                    fw_stride *stride) {
    *stride = fw_index_stride(&program->indexes, index, lanes->variable, lanes->alignment);
    return lanes->period ? stride->period % lanes->period == 0 : stride->period == 0;
}

static const char *laned_text(fw_arena *arena, const fw_program *program, const fw_lanes *lanes,
                              int index) {
    fw_stride stride;
    bool regular = fw_lane_stride(program, lanes, index, &stride);
    index_printer out = {arena, &program->indexes, regular ? 0 : lanes->variable};
    const char *text = sum_text(&out, index);
    if (!regular || fw_size_is(stride.step, 0))
        return text;
    if (fw_size_is(stride.step, 1))
        return fw_format(arena, "%s + at.lane", text);
    return fw_format(arena, "%s + at.lane * %s", text, size_text(&out, stride.step));
}

static const char *mark_descent(fw_arena *arena, const fw_indexes *indexes, int index,
                                const char *text) {
    const fw_index *sum = fw_index_at(indexes, index);
    for (int i = 0; i < sum->term_count; i++)
        if (!fw_is_at_most(fw_fixed(0), sum->terms[i].scale, &indexes->ranges))
            return fw_format(arena, "FW_DESCENDING(%s)", text);
    return text;
}

const char *fw_emit_index(fw_arena *arena, const fw_program *program, const fw_lanes *lanes,
                          int index) {
    return mark_descent(arena, &program->indexes, index, laned_text(arena, program, lanes, index));
}

const char *fw_emit_plain_index(fw_arena *arena, const fw_indexes *indexes, int index) {
    return mark_descent(arena, indexes, index,
                        sum_text(&(index_printer){arena, indexes, 0}, index));
}

static bool rises(const fw_indexes *indexes, const fw_index *sum) {
    bool does = !sum->offset.varying;
    for (int i = 0; i < sum->term_count; i++)
        does &= fw_is_at_most(fw_fixed(0), sum->terms[i].scale, &indexes->ranges);
    return does;
}

const char *fw_emit_unguarded(fw_arena *arena, const fw_indexes *indexes, int index,
                              fw_text *test) {
    const index_printer out = {arena, indexes, 0};
    const fw_index *sum = fw_index_at(indexes, index);
    fw_text text = fw_text_new(arena);
    int64_t offset = sum->offset.fixed;
    for (const fw_term *term = sum->terms; term < sum->terms + sum->term_count; term++) {
        const fw_index *inner = term->kind == FW_GUARD ? fw_index_at(indexes, term->source) : NULL;
        if (!inner || term->scale.varying || !rises(indexes, inner)) {
            fw_append(&text, " + %s", term_text(&out, term));
            continue;
        }
        for (int i = 0; i < inner->term_count; i++)
            fw_append(&text, " + %s * %" PRId64, term_text(&out, &inner->terms[i]),
                      term->scale.fixed);
        offset += inner->offset.fixed * term->scale.fixed;
        fw_append(test, " & fw_inside(%s, %s)", sum_text(&out, term->source),
                  size_text(&out, term->extent));
    }
    return test->length && rises(indexes, sum)
               ? fw_format(arena, "(fw_i64)(fw_index)(0%s) + %" PRId64, text.bytes, offset)
               : NULL;
}

const char *fw_emit_constant(fw_arena *arena, const fw_value *constant) {
    const fw_dtype_info *dtype = &fw_dtypes[constant->dtype];
    if (constant->dtype == FW_BOOL)
        return constant->constant.integer ? "1" : "0";
    if (!dtype->floating)
        return fw_format(arena, "((fw_%s)%" PRIu64 "ull)", dtype->name,
                         (uint64_t)constant->constant.integer);
    double real = constant->constant.real;
    const char *number = isnan(real)   ? "FW_NAN"
                         : isinf(real) ? (real < 0 ? "-FW_INFINITY" : "FW_INFINITY")
                                       : fw_format(arena, "%#.17g", real);
    if (dtype->held_as != constant->dtype)
        return fw_format(arena, "fw_round_%s((fw_f32)%s)", dtype->name, number);
    return fw_format(arena, "((fw_%s)%s)", dtype->name, number);
}

static const char *cast_text(fw_arena *arena, fw_dtype from, fw_dtype to, const char *operand) {
    const char *name = fw_dtypes[to].name;
    if (to == FW_BOOL)
        return fw_format(arena, "%s != 0", operand);
    if ((from == FW_I8 || from == FW_U8) && fw_dtypes[to].held_as == FW_F32)
        return fw_format(arena, "fw_float_of_byte(%s, %d)", operand, from == FW_I8 ? 128 : 0);
    if (fw_dtypes[to].held_as != to)
        return fw_format(arena, "fw_round_%s((fw_f32)%s)", name, operand);
    /* As in PyTorch, a float wraps into a narrow integer rather than saturating. */
    if (fw_dtypes[from].floating && fw_dtypes[to].bytes < 4)
        return fw_format(arena, "(fw_%s)(fw_%s)%s", name, to == FW_U8 ? "i64" : "i32", operand);
    return fw_format(arena, "(fw_%s)%s", name, operand);
}

const char *fw_emit_apply(fw_arena *arena, const fw_value *value, fw_dtype dtype,
                          const char *const *operands) {
    if (value->op == FW_CAST)
        return cast_text(arena, dtype, value->dtype, operands[0]);
    const char *const forms[] = {[FW_NO_SHORTCUT] = fw_op_form(value->op, dtype),
                                 [FW_QUICK_EXP] = "fw_quick_exp($0)",
                                 [FW_QUICK_SIGMOID] = "fw_quick_sigmoid($0, $1)",
                                 [FW_QUICK_RATIO] = "fw_quick_ratio($0, $1)",
                                 [FW_QUICK_SHARE] = "fw_quick_share($0, $1)",
                                 [FW_QUICK_GELU] = "fw_quick_gelu($0)",
                                 [FW_ROUGH_GELU] = "fw_rough_gelu($0)",
                                 [FW_QUICK_TANH_GELU] = "fw_quick_tanh_gelu($0)",
                                 [FW_QUICK_GELU_SLOPE] = "fw_quick_gelu_slope($0)",
                                 [FW_QUICK_TANH_GELU_SLOPE] = "fw_quick_tanh_gelu_slope($0)",
                                 [FW_QUICK_MISH_FACTOR] = "fw_quick_mish_factor($0)"};
    fw_text text = fw_text_new(arena);
    for (const char *form = forms[value->shortcut]; *form; form++) {
        if (*form != '$') {
            fw_append(&text, "%c", *form);
            continue;
        }
        switch (*++form) {
        case 'T':
            fw_append(&text, "%s", fw_dtypes[dtype].name);
            break;
        case 'U':
            fw_append(&text, "%s", dtype == FW_I64 ? "fw_u64" : "fw_u32");
            break;
        case 'f':
            fw_append(&text, "%s", dtype == FW_F32 ? "f" : "");
            break;
        default:
            fw_append(&text, "%s", operands[*form - '0']);
        }
    }
    if (value->dtype == FW_BOOL && fw_ops[value->op].rule == FW_RULE_SAME)
        return fw_format(arena, "(%s) != 0", text.bytes);
    const bool is_unsigned = dtype == FW_I64 && strstr(forms[value->shortcut], "$U");
    return is_unsigned ? fw_format(arena, "(fw_i64)(%s)", text.bytes) : text.bytes;
}
