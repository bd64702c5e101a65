/* Extents, strides and offsets that are polynomials in a graph's symbols.
 *
 * A symbol is a size that is known only at run time, and is at least 1. Symbol 0 is the batch size,
 * if that varies. */
#ifndef FW_GRAPH_SIZE_H
#define FW_GRAPH_SIZE_H

#include "graph/polynomial.h"

/* No tensor may have more elements. The headroom keeps unchecked sums of sizes from overflowing. */
#define FW_MAX_ELEMENTS (INT64_C(1) << 48)

/* fixed + varying * form. Equal sizes have equal bytes. Most sizes have no form, which stands for
 * symbol 0, and arithmetic on those never looks at a polynomial. */
typedef struct fw_size {
    int64_t fixed, varying;
    const struct fw_form *form;
} fw_size;

static inline fw_size fw_fixed(int64_t value) {
    return (fw_size){value, 0, NULL};
}

static inline fw_size fw_linear(int64_t fixed, int64_t per_batch) {
    return (fw_size){fixed, per_batch, NULL};
}

static inline bool fw_size_equal(fw_size a, fw_size b) {
    return a.fixed == b.fixed && a.varying == b.varying && a.form == b.form;
}

static inline bool fw_size_is(fw_size size, int64_t value) {
    return fw_size_equal(size, fw_fixed(value));
}

/* The size if it is a constant, and otherwise 0. */
static inline int64_t fw_if_fixed(fw_size size) {
    return size.varying ? 0 : size.fixed;
}

int64_t fw_form_at(const struct fw_form *form, const fw_sizes *sizes);

static inline int64_t fw_size_at(fw_size size, fw_sizes sizes) {
    return size.fixed + size.varying * (size.form ? fw_form_at(size.form, &sizes) : sizes.of[0]);
}

void fw_expand(fw_size size, fw_polynomial *polynomial);
/* Throws if the polynomial overflowed. */
fw_size fw_size_of(const fw_polynomial *polynomial);

/* These throw on overflow. */
fw_size fw_size_add(fw_size a, fw_size b);
fw_size fw_size_subtract(fw_size a, fw_size b);
fw_size fw_size_multiply(fw_size a, fw_size b);
/* Long division, with each coefficient rounded down. The divisor is not 0. */
fw_size fw_size_quotient(fw_size size, fw_size divisor);

/* Whether `divisor` divides `size` as a polynomial; if so, stores the quotient. */
bool fw_size_divide(fw_size size, fw_size divisor, fw_size *quotient);

/* Whether a <= b throughout the ranges. It may miss that for sizes with a form. */
bool fw_is_at_most(fw_size a, fw_size b, const fw_ranges *ranges);
/* A bound on the absolute value throughout the ranges. It stops at INT64_MAX. */
int64_t fw_size_magnitude(fw_size size, const fw_ranges *ranges);

/* One bit for each symbol that occurs in the size; and for each that divides its varying part. */
unsigned fw_symbols_in(fw_size size);
unsigned fw_symbols_dividing(fw_size size);

/* An order that is the same in every process. */
int fw_size_compare(fw_size a, fw_size b);

#endif
