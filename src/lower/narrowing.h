/* A GPU has no 64-bit integer arithmetic of its own, and positions seldom need it. */
#ifndef FW_LOWER_NARROWING_H
#define FW_LOWER_NARROWING_H

#include "lower/program.h"

/* Gives 32 bits to the i64 values that are computed from indexes and constants, where they fit.
 * A test that such a position is not negative becomes a constant. */
void fw_narrow_integers(fw_arena *arena, fw_program *program);

#endif
