/* What the loop's skeletons share. */
#ifndef FW_SKELETONS_LOOP_LOOP_H
#define FW_SKELETONS_LOOP_LOOP_H

#include "skeletons/skeleton.h"

enum { FW_WIDEST_LOOP = 512, FW_MOST_UNIT_REDUCTIONS = 24 };

/* Whether the weights are few enough to stay near the processor, and the body's phases few. */
bool fw_loop_is_small(const fw_offer *offer);

int fw_reductions_of_loop(const fw_offer *offer);

/* A kernel whose source has the loop's sizes and its body's hooks. `source` goes on from there. */
fw_kernel fw_start_loop(fw_text *source, const fw_offer *offer, const fw_lowering *lowering,
                        fw_alignment *alignment);

/* Of a device's first choice. */
double fw_cost_of_loop(const fw_offer *offer);

#endif
