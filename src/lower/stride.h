/* How an index moves as one variable counts up: what vector loads need to know. */
#ifndef FW_LOWER_STRIDE_H
#define FW_LOWER_STRIDE_H

#include "lower/index.h"

/* A plan may count on a symbol being a multiple of this; it then says so. */
enum { FW_ALIGNED_SIZE = 16 };

/* Each has one bit for each symbol. */
typedef struct fw_alignment {
    unsigned aligned; /* it is a multiple of FW_ALIGNED_SIZE */
    unsigned matters; /* some decision looked at that */
} fw_alignment;

/* The largest number known to divide `size`; 0 for zero. */
int64_t fw_known_factor(fw_size size, fw_alignment *alignment);

/* A period or alignment of 0 is a multiple of everything. */
typedef struct fw_stride {
    fw_size step; /* added for each count of the variable, between multiples of the period */
    int64_t period;
    int64_t alignment; /* with a step of 1, index - variable is a multiple of this */
} fw_stride;

fw_stride fw_index_stride(const fw_indexes *indexes, int index, int variable,
                          fw_alignment *alignment);

#endif
