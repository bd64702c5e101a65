/* A Python loop over time is captured as each of its turns. This makes it a loop again, so that the
 * source, and the time to compile it, do not grow with the turns. */
#ifndef FW_MCMC_RECURRENCES_H
#define FW_MCMC_RECURRENCES_H

#include "mcmc/entries.h"

/* Returns the routine itself if nothing in it repeats. */
fw_routine *fw_roll_recurrences(fw_routine *routine);

#endif
