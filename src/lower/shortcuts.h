/* Finds the patterns of float32 arithmetic that an epilogue has a cheaper form for. */
#ifndef FW_LOWER_SHORTCUTS_H
#define FW_LOWER_SHORTCUTS_H

#include "lower/program.h"

/* Rewrites a value that is about to be added to the program. `softmax_sums` are values of it. */
void fw_take_shortcut(const fw_program *program, const fw_ints *softmax_sums, fw_value *value);
/* Whether a value is one in half precision less its row's largest. A softmax of those is bound by
 * arithmetic too, and the quick exponential errs least on its largest terms. */
bool fw_is_half_below_its_peak(const fw_program *program, int number);

#endif
