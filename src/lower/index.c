#include "lower/index.h"

#include <stdlib.h>
#include <string.h>

#include "base/integer.h"

typedef struct sum {
    fw_size offset;
    FW_LIST(fw_term) terms;
} sum;

typedef struct range {
    fw_size low, high;
} range;

static const fw_size zero = {0, 0, NULL}, one = {1, 0, NULL};

static range range_of(const fw_indexes *indexes, const fw_index *index) {
    range bounds = {index->offset, index->offset};
    for (int i = 0; i < index->term_count; i++) {
        const fw_term *term = &index->terms[i];
        const bool rises = fw_is_at_most(zero, term->scale, &indexes->ranges);
        const bool falls = !rises && fw_is_at_most(term->scale, zero, &indexes->ranges);
        const fw_size scale = rises || falls
                                  ? term->scale
                                  : fw_fixed(fw_size_magnitude(term->scale, &indexes->ranges));
        const fw_size most = fw_size_multiply(scale, fw_size_subtract(term->extent, one));
        if (!falls)
            bounds.high = fw_size_add(bounds.high, most);
        if (!rises)
            bounds.low = (falls ? fw_size_add : fw_size_subtract)(bounds.low, most);
    }
    return bounds;
}

static bool varies(const fw_index *index) {
    bool found = index->offset.varying;
    for (int i = 0; i < index->term_count; i++)
        found = found || index->terms[i].scale.varying || index->terms[i].extent.varying;
    return found;
}

static bool is_less(const fw_indexes *indexes, fw_size a, fw_size b) {
    a.fixed++;
    return fw_is_at_most(a, b, &indexes->ranges);
}

/* A coordinate along a fixed extent is never taken to vary, though it may fit for the plan's sizes.
 * So equal groups lower alike in every range, and share a kernel. */
static bool within(const fw_indexes *indexes, const fw_index *index, fw_size extent) {
    if (!extent.varying && varies(index))
        return false;
    const range bounds = range_of(indexes, index);
    return fw_is_at_most(zero, bounds.low, &indexes->ranges) &&
           is_less(indexes, bounds.high, extent);
}

bool fw_index_within(const fw_indexes *indexes, int index, fw_size extent) {
    return within(indexes, fw_index_at(indexes, index), extent);
}

bool fw_index_outside(const fw_indexes *indexes, int index, fw_size extent) {
    const range bounds = range_of(indexes, fw_index_at(indexes, index));
    return is_less(indexes, bounds.high, zero) ||
           fw_is_at_most(extent, bounds.low, &indexes->ranges);
}

static fw_size variable_extent(const fw_indexes *indexes, int variable) {
    return variable == FW_ROW      ? indexes->rows
           : variable == FW_COLUMN ? indexes->columns
                                   : indexes->matrices;
}

bool fw_term_wraps(const fw_indexes *indexes, const fw_term *term) {
    fw_size period = fw_size_multiply(term->divisor, term->extent);
    if (term->source >= 0)
        return !fw_index_within(indexes, term->source, period);
    fw_index last = {.offset = fw_size_subtract(variable_extent(indexes, term->source), one)};
    return !within(indexes, &last, period);
}

static int64_t larger_magnitude(const fw_indexes *indexes, fw_size a, fw_size b) {
    return fw_max(fw_size_magnitude(a, &indexes->ranges), fw_size_magnitude(b, &indexes->ranges));
}

static int64_t own_reach(const fw_indexes *indexes, const fw_index *index) {
    const range bounds = range_of(indexes, index);
    int64_t reach = larger_magnitude(indexes, bounds.low, bounds.high);
    for (int t = 0; t < index->term_count; t++)
        reach = fw_max(reach,
                       larger_magnitude(indexes, index->terms[t].divisor, index->terms[t].extent));
    return reach;
}

int64_t fw_index_reach(const fw_indexes *indexes, int index) {
    const fw_index *whole = fw_index_at(indexes, index);
    int64_t reach = own_reach(indexes, whole);
    for (int t = 0; t < whole->term_count; t++)
        if (whole->terms[t].source >= 0)
            reach = fw_max(reach, fw_index_reach(indexes, whole->terms[t].source));
    return reach;
}

int64_t fw_indexes_reach(const fw_indexes *indexes) {
    int64_t reach = larger_magnitude(indexes, indexes->rows, indexes->columns);
    for (int i = 0; i < indexes->all.count; i++)
        reach = fw_max(reach, own_reach(indexes, fw_index_at(indexes, i)));
    return reach;
}

static int compare_terms(const void *first, const void *second) {
    const fw_term *a = first, *b = second;
    int order = memcmp(a, b, offsetof(fw_term, divisor));
    order = order ? order : fw_size_compare(a->divisor, b->divisor);
    order = order ? order : fw_size_compare(a->extent, b->extent);
    return order ? order : fw_size_compare(a->scale, b->scale);
}

static bool is_product(fw_size product, fw_size a, fw_size b) {
    fw_size quotient;
    return fw_size_divide(product, a, &quotient) && fw_size_equal(quotient, b);
}

/* Folds `upper` into `lower` if they are one atom, or adjacent digits at matching scales. */
static bool absorb(fw_term *lower, const fw_term *upper) {
    if (lower->kind != upper->kind || lower->source != upper->source)
        return false;
    if (fw_size_equal(lower->divisor, upper->divisor) &&
        fw_size_equal(lower->extent, upper->extent)) {
        lower->scale = fw_size_add(lower->scale, upper->scale);
        return true;
    }
    if (lower->kind == FW_DIGIT && is_product(upper->divisor, lower->divisor, lower->extent) &&
        is_product(upper->scale, lower->scale, lower->extent)) {
        lower->extent = fw_size_multiply(lower->extent, upper->extent);
        return true;
    }
    return false;
}

static bool remove_one_term(sum *total) {
    fw_term *terms = total->terms.items;
    for (int i = 0; i < total->terms.count; i++) {
        bool redundant = fw_size_is(terms[i].scale, 0) || fw_size_is(terms[i].extent, 1);
        for (int other = 0; other < total->terms.count && !redundant; other++)
            redundant = other != i && absorb(&terms[other], &terms[i]);
        if (redundant) {
            terms[i] = terms[--total->terms.count];
            return true;
        }
    }
    return false;
}

static int intern(fw_indexes *indexes, sum *total) {
    while (remove_one_term(total))
        continue;
    fw_index index = {.offset = total->offset, .term_count = total->terms.count};
    if (index.term_count)
        qsort(total->terms.items, (size_t)index.term_count, sizeof(fw_term), compare_terms);
    /* The offset rides at the end of the key. */
    FW_PUSH(indexes->arena, total->terms, ((fw_term){.scale = total->offset}));
    index.terms = total->terms.items;
    size_t key_bytes = (size_t)total->terms.count * sizeof(fw_term);
    int equal = fw_table_find(&indexes->interned, index.terms, key_bytes);
    if (equal >= 0)
        return equal;
    for (int i = 0; i < index.term_count; i++) {
        int source = index.terms[i].source;
        index.uses_row |= source < 0 ? source == FW_ROW : fw_index_at(indexes, source)->uses_row;
        index.uses_column |=
            source < 0 ? source == FW_COLUMN : fw_index_at(indexes, source)->uses_column;
    }
    fw_table_add(&indexes->interned, index.terms, key_bytes, indexes->all.count);
    FW_PUSH(indexes->arena, indexes->all, index);
    return indexes->all.count - 1;
}

static int single(fw_indexes *indexes, fw_term term) {
    sum total = {0};
    FW_PUSH(indexes->arena, total.terms, term);
    return intern(indexes, &total);
}

int fw_index_constant(fw_indexes *indexes, fw_size value) {
    return intern(indexes, &(sum){.offset = value});
}

int fw_index_variable(fw_indexes *indexes, int variable) {
    return single(indexes,
                  (fw_term){FW_DIGIT, variable, one, variable_extent(indexes, variable), one});
}

static void accumulate(fw_indexes *indexes, sum *total, int index, fw_size scale) {
    const fw_index *added = fw_index_at(indexes, index);
    total->offset = fw_size_add(total->offset, fw_size_multiply(added->offset, scale));
    for (int i = 0; i < added->term_count; i++) {
        fw_term term = added->terms[i];
        term.scale = fw_size_multiply(term.scale, scale);
        FW_PUSH(indexes->arena, total->terms, term);
    }
}

int fw_index_add(fw_indexes *indexes, int sum_index, int index, fw_size scale) {
    sum total = {0};
    accumulate(indexes, &total, sum_index, one);
    accumulate(indexes, &total, index, scale);
    return intern(indexes, &total);
}

int fw_index_in_matrices(fw_indexes *indexes, bool is_transposed) {
    const int inner = is_transposed ? FW_ROW : FW_COLUMN, outer = FW_ROW + FW_COLUMN - inner;
    const int in_matrix =
        fw_index_add(indexes, fw_index_variable(indexes, inner), fw_index_variable(indexes, outer),
                     variable_extent(indexes, inner));
    return fw_index_add(indexes, in_matrix, fw_index_variable(indexes, FW_MATRIX),
                        fw_size_multiply(indexes->rows, indexes->columns));
}

/* Sends a term to the quotient by `divisor`, to the remainder, or as two digits to both. */
static void split_term(fw_indexes *indexes, fw_term term, fw_size divisor, sum *high, sum *low) {
    fw_size radix, upper_extent;
    if (fw_size_divide(term.scale, divisor, &term.scale)) {
        FW_PUSH(indexes->arena, high->terms, term);
        return;
    }
    if (is_less(indexes, zero, term.scale) && fw_size_divide(divisor, term.scale, &radix) &&
        fw_size_divide(term.extent, radix, &upper_extent) && !fw_size_is(upper_extent, 1)) {
        if (term.kind == FW_GUARD) {
            term.source = single(indexes, (fw_term){FW_GUARD, term.source, one, term.extent, one});
            term.kind = FW_DIGIT;
        }
        fw_size upper_divisor = fw_size_multiply(term.divisor, radix);
        FW_PUSH(indexes->arena, high->terms,
                ((fw_term){FW_DIGIT, term.source, upper_divisor, upper_extent, one}));
        term.extent = radix;
    }
    FW_PUSH(indexes->arena, low->terms, term);
}

/* Finds the quotient and remainder by `divisor`, if no carry can pass between them. */
static bool split(fw_indexes *indexes, int index, fw_size divisor, int *quotient, int *remainder) {
    fw_index whole = *fw_index_at(indexes, index);
    sum high = {0}, low = {0};
    for (int i = 0; i < whole.term_count; i++)
        split_term(indexes, whole.terms[i], divisor, &high, &low);
    high.offset = fw_size_quotient(whole.offset, divisor);
    low.offset = fw_size_subtract(whole.offset, fw_size_multiply(high.offset, divisor));
    fw_index rest = {low.offset, low.terms.items, low.terms.count, false, false};
    if (!within(indexes, &rest, divisor))
        return false;
    *quotient = intern(indexes, &high);
    *remainder = intern(indexes, &low);
    return true;
}

int fw_index_digit(fw_indexes *indexes, int index, fw_size divisor, fw_size extent) {
    int quotient, remainder;
    if (fw_size_is(extent, 1))
        return fw_index_constant(indexes, fw_fixed(0));
    if (!split(indexes, index, divisor, &quotient, &remainder))
        return single(indexes, (fw_term){FW_DIGIT, index, divisor, extent, one});
    if (fw_index_within(indexes, quotient, extent))
        return quotient;
    int above;
    if (split(indexes, quotient, extent, &above, &remainder))
        return remainder;
    return single(indexes, (fw_term){FW_DIGIT, quotient, one, extent, one});
}

int fw_index_guard(fw_indexes *indexes, int index, fw_size extent) {
    if (fw_index_within(indexes, index, extent))
        return index;
    return single(indexes, (fw_term){FW_GUARD, index, one, extent, one});
}

bool fw_index_at_column(const fw_indexes *indexes, int index, int64_t column, fw_evaluated *found) {
    const fw_index *whole = fw_index_at(indexes, index);
    *found = (fw_evaluated){.value = whole->offset.fixed};
    for (const fw_term *term = whole->terms; term < whole->terms + whole->term_count; term++) {
        fw_evaluated source = {.value = column};
        if (term->source == FW_ROW || term->divisor.varying || term->extent.varying ||
            term->scale.varying ||
            (term->source >= 0 && !fw_index_at_column(indexes, term->source, column, &source)))
            return false;
        const int64_t extent = term->extent.fixed;
        const bool is_moved =
            term->kind == FW_GUARD && (source.value < 0 || source.value >= extent);
        found->is_arbitrary |= is_moved || source.is_arbitrary;
        found->value +=
            is_moved ? 0 : term->scale.fixed * (source.value / term->divisor.fixed % extent);
    }
    return !whole->offset.varying;
}
