#include "graph/polynomial.h"

#include <string.h>

#include "base/integer.h"

/* The top bit of each power, which a product sets before it can carry into the next. */
static const uint64_t top_bits = UINT64_C(0x8888888888888888);

void fw_add_monomial(fw_polynomial *sum, fw_monomial added) {
    fw_monomial *place = sum->items, *end = sum->items + sum->count;
    while (place < end && place->powers > added.powers)
        place++;
    if (place < end && place->powers == added.powers) {
        sum->overflowed |=
            __builtin_add_overflow(place->coefficient, added.coefficient, &place->coefficient);
        if (!place->coefficient) {
            memmove(place, place + 1, (size_t)(end - place - 1) * sizeof *place);
            sum->count--;
        }
    } else if (sum->count == FW_MOST_MONOMIALS || added.powers & top_bits) {
        sum->overflowed = true;
    } else if (added.coefficient) {
        memmove(place + 1, place, (size_t)(end - place) * sizeof *place);
        *place = added;
        sum->count++;
    }
}

void fw_add_multiple(fw_polynomial *sum, const fw_polynomial *added, fw_monomial factor) {
    for (int i = 0; i < added->count; i++) {
        fw_monomial product = {added->items[i].powers + factor.powers, 0};
        sum->overflowed |= __builtin_mul_overflow(added->items[i].coefficient, factor.coefficient,
                                                  &product.coefficient);
        fw_add_monomial(sum, product);
    }
}

/* Whether each power is at least the divisor's: the subtraction then borrows no top bit. */
static bool is_multiple(uint64_t powers, uint64_t divisor) {
    return (((powers | top_bits) - divisor) & top_bits) == top_bits;
}

void fw_long_divide(fw_polynomial *rest, const fw_polynomial *divisor, fw_polynomial *quotient) {
    const fw_monomial lead = divisor->items[0];
    fw_make_zero(quotient);
    /* A step changes only its own monomial and those after it. */
    for (int i = 0; i < rest->count && !rest->overflowed;) {
        const fw_monomial next = rest->items[i];
        if (is_multiple(next.powers, lead.powers) && next.coefficient != INT64_MIN) {
            const int64_t sign = lead.coefficient < 0 ? -1 : 1;
            const fw_monomial part = {
                next.powers - lead.powers,
                fw_floor_divide(sign * next.coefficient, sign * lead.coefficient)};
            fw_add_monomial(quotient, part);
            fw_add_multiple(rest, divisor, (fw_monomial){part.powers, -part.coefficient});
        }
        i += i < rest->count && rest->items[i].powers == next.powers;
    }
    quotient->overflowed |= rest->overflowed;
}

/* Adds `done` times the product of (origin + excess) over the powers that are `left`. */
static void add_shifted(fw_polynomial *sum, fw_monomial done, uint64_t left,
                        const fw_sizes *origin) {
    if (!left || sum->overflowed) {
        fw_add_monomial(sum, done);
        return;
    }
    const int symbol = __builtin_ctzll(left) / FW_POWER_BITS;
    const uint64_t one = fw_powers_of_symbol(symbol);
    add_shifted(sum, (fw_monomial){done.powers + one, done.coefficient}, left - one, origin);
    sum->overflowed |=
        __builtin_mul_overflow(done.coefficient, origin->of[symbol], &done.coefficient);
    add_shifted(sum, done, left - one, origin);
}

static int degree_of(uint64_t powers) {
    int degree = 0;
    for (int symbol = 0; symbol < FW_MOST_SYMBOLS; symbol++)
        degree += fw_power_of(powers, symbol);
    return degree;
}

void fw_shift(const fw_polynomial *polynomial, const fw_sizes *origin, fw_polynomial *shifted) {
    /* The work doubles with each degree. */
    enum { MOST_DEGREE = 8 };
    fw_make_zero(shifted);
    shifted->overflowed = polynomial->overflowed;
    for (int i = 0; i < polynomial->count; i++) {
        const fw_monomial next = polynomial->items[i];
        shifted->overflowed |= degree_of(next.powers) > MOST_DEGREE;
        add_shifted(shifted, (fw_monomial){0, next.coefficient}, next.powers, origin);
    }
}

bool fw_monomial_at(fw_monomial monomial, const fw_sizes *sizes, int64_t *value) {
    bool overflowed = false;
    *value = monomial.coefficient;
    for (uint64_t left = monomial.powers; left;) {
        const int symbol = __builtin_ctzll(left) / FW_POWER_BITS;
        overflowed |= __builtin_mul_overflow(*value, sizes->of[symbol], value);
        left -= fw_powers_of_symbol(symbol);
    }
    return !overflowed;
}
