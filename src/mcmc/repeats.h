/* Finds the loops that a capture has unrolled: runs of a routine's scalar entries that repeat. */
#ifndef FW_MCMC_REPEATS_H
#define FW_MCMC_REPEATS_H

#include "mcmc/entries.h"

/* How an operand goes from one turn of a loop to the next. */
typedef struct fw_progression {
    enum {
        FW_STAYS,       /* it is one entry from before the loop */
        FW_RECENT,      /* it is the step so far back, in this turn or one of the last few */
        FW_COUNTS,      /* it is an index that moves by `stride` */
        FW_READS_ALONG, /* it is an array's element at such an index */
        FW_EARLIER      /* it is another entry from before the loop at each turn */
    } kind;
    int64_t back, stride;
} fw_progression;

enum { FW_MOST_OPERANDS = 3, FW_MOST_TURNS_BACK = 8 };

/* The steps from `start` on, in `turns` runs of `period`. */
typedef struct fw_repeat {
    int start, period, turns;
    fw_progression (*operands)[FW_MOST_OPERANDS]; /* for each step of a turn */
} fw_repeat;

typedef struct fw_repeats {
    /* The entries that a result needs and that compute a scalar outside any loop, in order. */
    fw_ints steps;
    int *step_of; /* for each entry, or -1 */
    FW_LIST(fw_repeat) found;
} fw_repeats;

fw_repeats fw_find_repeats(const fw_routine *routine, const bool *is_needed);

#endif
