/* Warm-up: the step size, the scale and the trajectory length, learnt from what the watched chains
 * report after each round of steps. docs/mcmc.md gives the method. */
#ifndef FW_MCMC_ADAPTATION_H
#define FW_MCMC_ADAPTATION_H

#include "mcmc/lesson.h"

int64_t fw_watched_chains(const fw_sampler_shape *shape);

fw_round fw_round_from(const fw_sampler_shape *shape, int64_t step, int64_t warmup);

/* The doubles that a lesson's `spare` needs. */
int64_t fw_spare_length(const fw_sampler_shape *shape);

void fw_adapt(const fw_lesson *lesson);

/* Finds the log density under which a chain has been left behind, and moves to the front the
 * reports of those that are well ahead of it. Returns how many those are. */
int64_t fw_choose_donors(const fw_lesson *lesson, double *least_density);

#endif
