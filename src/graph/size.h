/* Extents, strides and offsets that are linear in the run-time batch size. */
#ifndef FW_GRAPH_SIZE_H
#define FW_GRAPH_SIZE_H

#include <stdbool.h>
#include <stdint.h>

/* No tensor may have more elements. The headroom keeps unchecked sums of sizes from overflowing. */
#define FW_MAX_ELEMENTS (INT64_C(1) << 48)

typedef struct fw_size {
    int64_t fixed, per_batch;
} fw_size;

/* The batch sizes that a graph or a plan serves, both ends included. */
typedef struct fw_batches {
    int64_t low, high;
} fw_batches;

static inline fw_size fw_fixed(int64_t value) {
    return (fw_size){value, 0};
}

static inline int64_t fw_size_at(fw_size size, int64_t batch) {
    return size.fixed + size.per_batch * batch;
}

static inline bool fw_size_equal(fw_size a, fw_size b) {
    return a.fixed == b.fixed && a.per_batch == b.per_batch;
}

static inline bool fw_size_is(fw_size size, int64_t value) {
    return fw_size_equal(size, fw_fixed(value));
}

/* These throw on overflow, and on a product that is not linear. */
fw_size fw_size_add(fw_size a, fw_size b);
fw_size fw_size_subtract(fw_size a, fw_size b);
fw_size fw_size_multiply(fw_size a, fw_size b);

/* Whether `divisor` divides `size` at every batch size; if so, stores the quotient. */
bool fw_size_divide(fw_size size, fw_size divisor, fw_size *quotient);

#endif
