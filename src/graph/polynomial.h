/* Polynomials with integer coefficients, in symbols that are at least 1. size.h stores them. */
#ifndef FW_GRAPH_POLYNOMIAL_H
#define FW_GRAPH_POLYNOMIAL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { FW_MOST_SYMBOLS = 16, FW_POWER_BITS = 4, FW_MOST_POWER = 7, FW_MOST_MONOMIALS = 128 };

/* A value for each symbol. */
typedef struct fw_sizes {
    int64_t of[FW_MOST_SYMBOLS];
} fw_sizes;

/* The values that a graph or a plan serves, both ends included. */
typedef struct fw_ranges {
    fw_sizes low, high;
} fw_ranges;

typedef struct fw_monomial {
    uint64_t powers; /* FW_POWER_BITS for each symbol, so that a product's are the sum */
    int64_t coefficient;
} fw_monomial;

/* The monomials are in descending order of their `powers`, and none is zero. */
typedef struct fw_polynomial {
    int count;
    bool overflowed; /* a coefficient, a power or the count; the rest then means nothing */
    fw_monomial items[FW_MOST_MONOMIALS];
} fw_polynomial;

static inline uint64_t fw_powers_of_symbol(int symbol) {
    return UINT64_C(1) << FW_POWER_BITS * symbol;
}

static inline int fw_power_of(uint64_t powers, int symbol) {
    return (int)(powers >> FW_POWER_BITS * symbol) & ((1 << FW_POWER_BITS) - 1);
}

static inline void fw_make_zero(fw_polynomial *polynomial) {
    polynomial->count = 0;
    polynomial->overflowed = false;
}

void fw_add_monomial(fw_polynomial *sum, fw_monomial added);
/* sum += factor * added */
void fw_add_multiple(fw_polynomial *sum, const fw_polynomial *added, fw_monomial factor);
/* Leaves the remainder in `rest`. Each coefficient of the quotient is rounded down. */
void fw_long_divide(fw_polynomial *rest, const fw_polynomial *divisor, fw_polynomial *quotient);

/* The polynomial in each symbol's excess over its value in `origin`. */
void fw_shift(const fw_polynomial *polynomial, const fw_sizes *origin, fw_polynomial *shifted);
/* Returns false on overflow. */
bool fw_monomial_at(fw_monomial monomial, const fw_sizes *sizes, int64_t *value);

#endif
