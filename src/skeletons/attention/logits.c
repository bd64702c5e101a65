#include "skeletons/attention/logits.h"

#include <math.h>
#include <string.h>

#include "lower/narrowing.h"

/* A condition is source text, or one of these. */
static const char *const always = "1", *const never = NULL;

/* Models, and PyTorch for cuDNN, also mask with float16's lowest number, or one below that. */
static const double lowest_half = -65504;

typedef struct study {
    fw_arena *arena;
    fw_program *mask;
    bool *follows_scores; /* for each value */
    /* Whether floats from memory may be a mask. They are as often a bias, and dear to look at. */
    bool trusts_floats;
    /* Logits up to this count as masked. It is noted whether any finite one may. */
    double highest_masked;
    bool *is_faint;
} study;

static const char *joined(const study *in, const char *a, const char *op, const char *b) {
    return fw_format(in->arena, "(%s %s %s)", a, op, b);
}

static const char *both(const study *in, const char *a, const char *b) {
    return !a || !b ? never : a == always ? b : b == always ? a : joined(in, a, "&&", b);
}

static const char *either(const study *in, const char *a, const char *b) {
    return a == always || b == always ? always : !a ? b : !b ? a : joined(in, a, "||", b);
}

/* Has the mask's program give the value, and returns its name. */
static const char *result_for(const study *in, int value) {
    int place = 0;
    while (place < in->mask->stores.count && in->mask->stores.items[place].value != value)
        place++;
    if (place == in->mask->stores.count)
        FW_PUSH(in->arena, in->mask->stores, ((fw_store){FW_STAYS_ON_CHIP, 0, value, true}));
    return fw_format(in->arena, "(tile).out%d[0]", place);
}

static const char *chosen(const study *in, int condition, const char *a, const char *b) {
    if (a == b)
        return a;
    if (in->follows_scores[condition])
        return both(in, a, b);
    const char *holds = result_for(in, condition);
    return either(in, both(in, holds, a), both(in, fw_format(in->arena, "!%s", holds), b));
}

/* The value if it is a constant that no cast changes much, and otherwise NaN. */
static double constant_of(const study *in, int number) {
    const fw_value *value = fw_value_at(in->mask, number);
    if (value->kind == FW_VALUE_APPLY && value->op == FW_CAST && value->dtype == FW_F32)
        return constant_of(in, value->operands[0]);
    return value->kind == FW_VALUE_CONSTANT && value->dtype == FW_F32 ? (float)value->constant.real
                                                                      : NAN;
}

/* What a product or a quotient multiplies its first operand by, or NaN. */
static double factor_of(const study *in, const fw_value *value) {
    const double constant = constant_of(in, value->operands[1]);
    const double factor = value->op == FW_MUL ? constant : value->op == FW_DIV ? 1 / constant : NAN;
    return factor > 0x1p-30 && factor < 0x1p30 ? factor : NAN;
}

static bool keeps_finite(fw_op op) {
    return op == FW_SUB || op == FW_MUL || op == FW_NEG || op == FW_ABS || op == FW_TANH ||
           op == FW_MAXIMUM || op == FW_MINIMUM;
}

/* Where finite scores make the value finite, or with `may_sink` minus infinity. */
static const char *where_bounded(const study *in, int number, bool may_sink, int depth) {
    const fw_value *value = fw_value_at(in->mask, number);
    if (!fw_dtypes[value->dtype].floating || value->kind == FW_VALUE_PIPE)
        return always;
    if (value->kind == FW_VALUE_CONSTANT)
        return isfinite(value->constant.real) || (may_sink && value->constant.real < 0) ? always
                                                                                        : never;
    const bool applies = value->kind == FW_VALUE_APPLY && depth > 0;
    if (applies && !isnan(factor_of(in, value)))
        return where_bounded(in, value->operands[0], may_sink, depth - 1);
    const bool keeps_sign = value->op == FW_CAST || value->op == FW_ADD || value->op == FW_WHERE;
    if (applies && (keeps_sign || (in->follows_scores[number] && keeps_finite(value->op)))) {
        const char *all = always;
        for (int i = 0; i < value->operand_count; i++)
            all = both(in, all,
                       where_bounded(in, value->operands[i], may_sink && keeps_sign, depth - 1));
        return all;
    }
    if (in->follows_scores[number])
        return never;
    const char *name = result_for(in, number);
    return both(in, joined(in, name, "<", "FW_INFINITY"),
                may_sink ? always : joined(in, name, ">", "-FW_INFINITY"));
}

/* Where the value is 0, or for a `wanted` of minus infinity is masked, whatever the score. */
static const char *where_is(const study *in, int number, double wanted, int depth) {
    const fw_value *value = fw_value_at(in->mask, number);
    const int *operands = value->operands;
    if (!fw_dtypes[value->dtype].floating)
        return wanted || in->follows_scores[number] ? never
                                                    : joined(in, result_for(in, number), "==", "0");
    if (value->kind == FW_VALUE_CONSTANT) {
        const double real = value->constant.real;
        const bool is_wanted = wanted ? real <= in->highest_masked : real == 0;
        *in->is_faint |= is_wanted && wanted && isfinite(real);
        return is_wanted ? always : never;
    }
    if (value->kind == FW_VALUE_LOAD && in->trusts_floats) {
        *in->is_faint |= wanted && isfinite(in->highest_masked);
        const fw_value bound = {.dtype = FW_F32, .constant.real = wanted ? in->highest_masked : 0};
        return joined(in, result_for(in, number),
                      wanted ? "<=" : "==", fw_emit_constant(in->arena, &bound));
    }
    if (value->kind != FW_VALUE_APPLY || depth == 0)
        return never;
    depth--;
    if (value->op == FW_CAST)
        return where_is(in, operands[0], wanted, depth);
    if (!isnan(factor_of(in, value))) {
        study scaled = *in;
        scaled.highest_masked /= factor_of(in, value);
        return where_is(&scaled, operands[0], wanted, depth);
    }
    if (value->op == FW_WHERE)
        return chosen(in, operands[0], where_is(in, operands[1], wanted, depth),
                      where_is(in, operands[2], wanted, depth));
    if (value->op == FW_MAXIMUM && constant_of(in, operands[1]) == wanted)
        return where_is(in, operands[0], -INFINITY, depth);
    if (value->op != (wanted ? FW_ADD : FW_MUL))
        return never;
    /* Such a mask does not hide a NaN in its other operand. */
    const char *any = never;
    for (int i = 0; i < 2; i++) {
        const char *masks = where_is(in, operands[i], wanted, depth);
        if (masks)
            any = either(in, any,
                         both(in, masks, where_bounded(in, operands[!i], wanted != 0, depth)));
    }
    return any;
}

/* Bounds the length of a condition. */
enum { DEEPEST = 10 };

/* Where the value is the score times a constant, by which `scale` is multiplied. */
static const char *where_plain(const study *in, int number, double *scale) {
    const fw_value *value = fw_value_at(in->mask, number);
    const int *operands = value->operands;
    if (value->kind != FW_VALUE_APPLY || value->dtype != FW_F32)
        return value->kind == FW_VALUE_PIPE ? always : never;
    const int last = value->operand_count - 1;
    const bool is_last = in->follows_scores[operands[last]];
    const int own = operands[last - !is_last * (last > 0)],
              other = operands[last ? last - is_last : 0];
    if (value->op == FW_CAST)
        return where_plain(in, operands[0], scale);
    if (!isnan(factor_of(in, value))) {
        *scale *= factor_of(in, value);
        return where_plain(in, operands[0], scale);
    }
    if ((value->op != FW_ADD && value->op != FW_WHERE) || in->follows_scores[other])
        return never;
    const char *inner = where_plain(in, own, scale);
    if (!inner)
        return never;
    if (value->op == FW_ADD)
        return both(in, inner, where_is(in, other, 0, DEEPEST));
    return chosen(in, operands[0], is_last ? never : inner, is_last ? inner : never);
}

static void note_index(fw_logits *found, const fw_indexes *indexes, int number) {
    const fw_index *index = fw_index_at(indexes, number);
    found->uses_row |= index->uses_row;
    found->uses_column |= index->uses_column;
    for (const fw_term *term = index->terms; term < index->terms + index->term_count; term++) {
        fw_size quotient;
        if (term->source >= 0)
            note_index(found, indexes, term->source);
        else if (term->source == FW_MATRIX &&
                 !fw_size_divide(term->divisor, found->sharing, &quotient))
            found->sharing = fw_size_divide(found->sharing, term->divisor, &quotient)
                                 ? term->divisor
                                 : fw_fixed(1);
    }
}

static void find_conditions(study *in, fw_logits *found, const fw_node *attention) {
    const int result = found->hook->stores.items[0].value;
    const bool has_softmax = attention->attributes.weighting != FW_AS_GIVEN;
    const bool has_slopes = fw_has_hooked_slopes(attention);
    in->mask->stores.count = in->mask->stores.capacity = 0;
    /* Without a softmax, nothing says that a score with no weight has no slope. */
    found->is_masked = has_slopes && !has_softmax
                           ? never
                           : where_is(in, result, has_softmax ? -INFINITY : 0, DEEPEST);
    found->scale = 1;
    const bool is_always_hooked = has_slopes || attention->attributes.keeps_peaks;
    found->is_plain =
        has_softmax && !is_always_hooked ? where_plain(in, result, &found->scale) : never;
    /* A condition that came to nothing may have asked for results all the same. */
    for (int i = 0; i < in->mask->stores.count; i++) {
        const char *name = fw_format(in->arena, ".out%d[", i);
        if (!(found->is_masked && strstr(found->is_masked, name)) &&
            !(found->is_plain && strstr(found->is_plain, name)))
            in->mask->stores.items[i].value = -1;
    }
}

static void survey_mask(const study *in, fw_logits *found) {
    fw_program *mask = in->mask;
    for (int i = 0; i < mask->stores.count; i++)
        if (mask->stores.items[i].value >= 0)
            found->mask = mask;
    if (!found->mask)
        return;
    FW_PUSH(in->arena, mask->values, ((fw_value){FW_VALUE_CONSTANT, .dtype = FW_BOOL}));
    for (int i = 0; i < mask->stores.count; i++)
        if (mask->stores.items[i].value < 0)
            mask->stores.items[i].value = mask->values.count - 1;
    const fw_usage usage = fw_find_usage(in->arena, mask, true);
    for (int i = 0; i < mask->values.count; i++) {
        const fw_value *value = fw_value_at(mask, i);
        if (!usage.values[i].computed || value->kind == FW_VALUE_APPLY)
            continue;
        note_index(found, &mask->indexes, value->index);
        found->loads_elements |= value->kind == FW_VALUE_LOAD && value->per_element &&
                                 fw_index_at(&mask->indexes, value->index)->uses_row;
    }
}

static bool is_widened(const fw_program *hook, int number, fw_dtype from) {
    const fw_value *value = fw_value_at(hook, number);
    if (value->kind != FW_VALUE_APPLY)
        return false;
    return value->op == FW_WHERE
               ? is_widened(hook, value->operands[1], from) &&
                     is_widened(hook, value->operands[2], from)
               : value->op == FW_CAST && fw_value_at(hook, value->operands[0])->dtype == from;
}

/* As does the `where` that makes a bias of a mask. */
static bool rounds_again(const fw_program *hook, const fw_value *value) {
    return value->kind == FW_VALUE_APPLY && value->op == FW_CAST &&
           fw_dtypes[value->dtype].held_as != value->dtype &&
           fw_value_at(hook, value->operands[0])->dtype == FW_F32 &&
           is_widened(hook, value->operands[0], value->dtype);
}

fw_logits fw_study_logits(fw_arena *arena, const fw_lowering *lowering, const fw_node *attention,
                          bool by_keys) {
    fw_program *hook = fw_lower_logits(arena, lowering, attention, by_keys);
    fw_logits found = {hook, .sharing = hook->indexes.matrices};
    fw_narrow_integers(arena, hook);
    study in = {arena, .follows_scores = FW_NEW(arena, bool, hook->values.count)};
    for (int i = 0; i < hook->values.count; i++) {
        fw_value *value = &hook->values.items[i];
        in.follows_scores[i] = value->kind == FW_VALUE_PIPE;
        for (int o = 0; o < value->operand_count; o++)
            in.follows_scores[i] |= in.follows_scores[value->operands[o]];
        found.reads_scores |= in.follows_scores[i];
        /* Rounding to bfloat16 would only lose digits. To float16 it may overflow, as in eager. */
        if ((in.follows_scores[i] && value->dtype == FW_BF16) || rounds_again(hook, value))
            value->dtype = FW_F32;
    }
    in.mask = fw_duplicate(arena, hook, sizeof *hook);
    in.mask->values.capacity = in.mask->values.count;
    const bool has_softmax = attention->attributes.weighting != FW_AS_GIVEN;
    in.highest_masked =
        has_softmax && !by_keys && !attention->attributes.is_causal ? lowest_half : -INFINITY;
    in.is_faint = &found.is_faint;
    find_conditions(&in, &found, attention);
    in.trusts_floats = !found.is_masked;
    if (in.trusts_floats)
        find_conditions(&in, &found, attention);
    survey_mask(&in, &found);
    return found;
}
