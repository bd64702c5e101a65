#include "graph/size.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/hash.h"
#include "base/integer.h"

/* A polynomial with no constant term, no common factor, and a positive first coefficient. Each is
 * made once and kept for good, since sizes pass between graphs and plans by value. */
typedef struct fw_form {
    struct fw_form *next;
    uint64_t hash;
    unsigned occurring, dividing; /* symbols */
    int count;
    fw_monomial items[];
} fw_form;

enum { BUCKETS = 1024 };

static struct {
    pthread_mutex_t lock;
    fw_form *buckets[BUCKETS];
} forms = {.lock = PTHREAD_MUTEX_INITIALIZER};

static fw_form *new_form(const fw_monomial *items, int count) {
    fw_form *form = malloc(sizeof *form + (size_t)count * sizeof *items);
    if (!form)
        return NULL;
    *form = (fw_form){.dividing = ~0U, .count = count};
    for (int i = 0; i < count; i++) {
        unsigned own = 0;
        for (int symbol = 0; symbol < FW_MOST_SYMBOLS; symbol++)
            own |= (unsigned)(fw_power_of(items[i].powers, symbol) > 0) << symbol;
        form->occurring |= own;
        form->dividing &= own;
        form->items[i] = items[i];
    }
    return form;
}

static const fw_form *intern(const fw_monomial *items, int count) {
    const size_t bytes = (size_t)count * sizeof *items;
    const uint64_t hash = fw_hash(FW_HASH_START, items, bytes);
    pthread_mutex_lock(&forms.lock);
    fw_form **bucket = &forms.buckets[hash % BUCKETS], *form = *bucket;
    while (form && (form->count != count || memcmp(form->items, items, bytes) != 0))
        form = form->next;
    if (!form && (form = new_form(items, count))) {
        form->hash = hash;
        form->next = *bucket;
        *bucket = form;
    }
    pthread_mutex_unlock(&forms.lock);
    if (!form)
        fw_throw(FW_OUT_OF_MEMORY, "out of memory");
    return form;
}

static int64_t checked(int64_t value, bool overflowed) {
    if (overflowed || value > FW_MAX_ELEMENTS || value < -FW_MAX_ELEMENTS)
        fw_throw(FW_INVALID, "a size exceeds the limit of 2^48 elements");
    return value;
}

static int64_t product(int64_t a, int64_t b) {
    int64_t result;
    bool overflowed = __builtin_mul_overflow(a, b, &result);
    return checked(result, overflowed);
}

void fw_expand(fw_size size, fw_polynomial *polynomial) {
    static const fw_monomial batch = {1, 1};
    const fw_monomial *items = size.form ? size.form->items : &batch;
    fw_make_zero(polynomial);
    for (int i = 0; i < (size.form ? size.form->count : 1); i++)
        fw_add_monomial(polynomial,
                        (fw_monomial){items[i].powers, items[i].coefficient * size.varying});
    fw_add_monomial(polynomial, (fw_monomial){0, size.fixed});
}

fw_size fw_size_of(const fw_polynomial *polynomial) {
    if (polynomial->overflowed)
        fw_throw(FW_INVALID, "a size is too large, or has too many terms");
    fw_size size = {0};
    fw_monomial items[FW_MOST_MONOMIALS];
    int count = 0;
    for (int i = 0; i < polynomial->count; i++) {
        const fw_monomial next = polynomial->items[i];
        checked(next.coefficient, false);
        if (!next.powers) {
            size.fixed = next.coefficient;
            continue;
        }
        size.varying = fw_gcd(size.varying, next.coefficient);
        items[count++] = next;
    }
    if (!size.varying)
        return size;
    size.varying *= items[0].coefficient < 0 ? -1 : 1;
    for (int i = 0; i < count; i++)
        items[i].coefficient /= size.varying;
    size.form =
        count == 1 && items[0].powers == fw_powers_of_symbol(0) ? NULL : intern(items, count);
    return size;
}

int64_t fw_form_at(const fw_form *form, const fw_sizes *sizes) {
    uint64_t sum = 0;
    for (int i = 0; i < form->count; i++) {
        int64_t value;
        fw_monomial_at(form->items[i], sizes, &value);
        sum += (uint64_t)value;
    }
    return (int64_t)sum;
}

static void expand_sum(fw_size a, int64_t factor, fw_size b, fw_polynomial *sum) {
    fw_polynomial added;
    fw_expand(a, sum);
    fw_expand(b, &added);
    fw_add_multiple(sum, &added, (fw_monomial){0, factor});
}

static fw_size add_multiple(fw_size a, int64_t factor, fw_size b) {
    if (!a.form && !b.form)
        return fw_linear(checked(a.fixed + factor * b.fixed, false),
                         checked(a.varying + factor * b.varying, false));
    fw_polynomial sum;
    expand_sum(a, factor, b, &sum);
    return fw_size_of(&sum);
}

fw_size fw_size_add(fw_size a, fw_size b) {
    return add_multiple(a, 1, b);
}

fw_size fw_size_subtract(fw_size a, fw_size b) {
    return add_multiple(a, -1, b);
}

fw_size fw_size_multiply(fw_size a, fw_size b) {
    if (!a.form && !b.form && !(a.varying && b.varying))
        return fw_linear(product(a.fixed, b.fixed),
                         product(a.fixed, b.varying) + product(a.varying, b.fixed));
    fw_polynomial left, right, sum;
    fw_expand(a, &left);
    fw_expand(b, &right);
    fw_make_zero(&sum);
    for (int i = 0; i < right.count; i++)
        fw_add_multiple(&sum, &left, right.items[i]);
    return fw_size_of(&sum);
}

/* Returns whether nothing remains. */
static bool long_divide(fw_size size, fw_size divisor, fw_polynomial *quotient) {
    fw_polynomial rest, expanded;
    fw_expand(size, &rest);
    fw_expand(divisor, &expanded);
    fw_long_divide(&rest, &expanded, quotient);
    return !rest.count && !quotient->overflowed;
}

fw_size fw_size_quotient(fw_size size, fw_size divisor) {
    if (!size.form && fw_if_fixed(divisor) > 0)
        return fw_linear(fw_floor_divide(size.fixed, divisor.fixed),
                         fw_floor_divide(size.varying, divisor.fixed));
    fw_polynomial quotient;
    long_divide(size, divisor, &quotient);
    return fw_size_of(&quotient);
}

bool fw_size_divide(fw_size size, fw_size divisor, fw_size *quotient) {
    fw_polynomial expanded;
    if (!divisor.varying) {
        if (!divisor.fixed || size.fixed % divisor.fixed || size.varying % divisor.fixed)
            return false;
        *quotient = (fw_size){size.fixed / divisor.fixed, size.varying / divisor.fixed, size.form};
    } else if (!size.varying) {
        if (size.fixed)
            return false;
        *quotient = size;
    } else {
        if (!long_divide(size, divisor, &expanded))
            return false;
        *quotient = fw_size_of(&expanded);
    }
    return true;
}

/* At the low ends, b - a is its shifted constant term. From there, only negative terms lower it. */
static bool is_polynomial_at_most(fw_size a, fw_size b, const fw_ranges *ranges) {
    fw_polynomial slack, shifted;
    fw_sizes widths;
    expand_sum(b, -1, a, &slack);
    fw_shift(&slack, &ranges->low, &shifted);
    for (int symbol = 0; symbol < FW_MOST_SYMBOLS; symbol++)
        widths.of[symbol] = ranges->high.of[symbol] - ranges->low.of[symbol];
    int64_t least = 0, value;
    for (int i = 0; i < shifted.count; i++) {
        const fw_monomial next = shifted.items[i];
        if ((next.coefficient < 0 || !next.powers) &&
            (!fw_monomial_at(next, &widths, &value) ||
             __builtin_add_overflow(least, value, &least)))
            return false;
    }
    return least >= 0 && !shifted.overflowed;
}

bool fw_is_at_most(fw_size a, fw_size b, const fw_ranges *ranges) {
    if (a.form || b.form)
        return is_polynomial_at_most(a, b, ranges);
    const int64_t slope = b.varying - a.varying;
    int64_t least;
    if (__builtin_mul_overflow(slope, slope < 0 ? ranges->high.of[0] : ranges->low.of[0], &least))
        return slope > 0;
    return least >= a.fixed - b.fixed;
}

int64_t fw_size_magnitude(fw_size size, const fw_ranges *ranges) {
    fw_polynomial expanded;
    fw_expand(size, &expanded);
    int64_t sum = 0, value;
    for (int i = 0; i < expanded.count; i++) {
        const fw_monomial next = {expanded.items[i].powers, llabs(expanded.items[i].coefficient)};
        if (!fw_monomial_at(next, &ranges->high, &value) ||
            __builtin_add_overflow(sum, value, &sum))
            return INT64_MAX;
    }
    return sum;
}

unsigned fw_symbols_in(fw_size size) {
    return size.form ? size.form->occurring : size.varying != 0;
}

unsigned fw_symbols_dividing(fw_size size) {
    return size.form ? size.form->dividing : size.varying != 0;
}

int fw_size_compare(fw_size a, fw_size b) {
    const uint64_t left[] = {(uint64_t)a.fixed, (uint64_t)a.varying, a.form ? a.form->hash : 0};
    const uint64_t right[] = {(uint64_t)b.fixed, (uint64_t)b.varying, b.form ? b.form->hash : 0};
    return memcmp(left, right, sizeof left);
}
