/* Warm-up: the step size, the scale and the trajectory length, learnt from what the watched chains
 * report after each round of steps. docs/mcmc.md gives the method. */
#ifndef FW_MCMC_ADAPTATION_H
#define FW_MCMC_ADAPTATION_H

#include "mcmc/skeleton.h"

/* Both of these are saved with a run, as arrays of doubles. Their layouts are part of its format.
 */
typedef struct fw_tuning {
    double step_size, trajectory;
    double scale[]; /* a diagonal, or a square whose lower triangle counts */
} fw_tuning;

/* Starts as zeros. */
typedef struct fw_adaptation {
    double rounds;
    double pull_square; /* the running mean square of the pull on the trajectory length */
    double averaged_rounds, mean_log_step_size, mean_log_trajectory;
    double moments[]; /* the mean, and then the covariance in the scale's shape */
} fw_adaptation;

static inline int64_t fw_scale_length(const fw_sampler_shape *shape) {
    return shape->dimensions * (shape->is_dense ? shape->dimensions : 1);
}

static inline int64_t fw_report_length(const fw_sampler_shape *shape) {
    return FW_REPORT_HEAD + 3 * shape->dimensions;
}

int64_t fw_watched_chains(const fw_sampler_shape *shape);

typedef struct fw_round {
    int64_t first_step, steps, warmup;
    bool is_cautious;
} fw_round;

fw_round fw_round_from(const fw_sampler_shape *shape, int64_t step, int64_t warmup);

/* The reports have room for one chain more, and are overwritten. */
void fw_adapt(const fw_sampler_shape *shape, fw_round round, double *reports,
              fw_adaptation *adaptation, fw_tuning *tuning);

#endif
