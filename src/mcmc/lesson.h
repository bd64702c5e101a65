/* What warm-up has learnt, and what it learns from after a round of steps. */
#ifndef FW_MCMC_LESSON_H
#define FW_MCMC_LESSON_H

#include "mcmc/skeleton.h"

/* These two are saved with a run, as arrays of doubles. Their layouts are part of its format. */
typedef struct fw_tuning {
    double step_size, trajectory;
    double scale[]; /* a diagonal, or a square whose lower triangle counts */
} fw_tuning;

/* Starts as zeros. */
typedef struct fw_adaptation {
    double rounds;
    double pull_square; /* the running mean square of the pull on the trajectory length */
    double averaged_rounds, mean_log_step_size, mean_log_trajectory;
    double divergences, steps; /* of the watched chains, since the approach */
    double unused_weight;      /* of the rounds in the moments that the scale has not taken in */
    /* The positions' mean and variance, and then two matrices in the scale's shape: see scale.c. */
    double moments[];
} fw_adaptation;

/* A rare divergence shows a narrow region, which shorter steps can enter. Frequent ones show a
 * wall, such as the end of a support that no constraint declares, where those would not help. */
static inline bool fw_meets_walls(const fw_adaptation *adaptation) {
    return adaptation->divergences > 0.02 * adaptation->steps + 2;
}

static inline int64_t fw_scale_length(const fw_sampler_shape *shape) {
    return shape->dimensions * (shape->is_dense ? shape->dimensions : 1);
}

static inline int64_t fw_adaptation_length(const fw_sampler_shape *shape) {
    return (int64_t)(sizeof(fw_adaptation) / sizeof(double)) +
           2 * (shape->dimensions + fw_scale_length(shape));
}

static inline int64_t fw_report_length(const fw_sampler_shape *shape) {
    return FW_REPORT_HEAD + FW_REPORT_VECTORS * shape->dimensions;
}

typedef struct fw_round {
    int64_t first_step, steps, warmup;
    int64_t most_leaps;
    /* The scale changes for as long as the chains do not wholly share their step size. */
    int stepping;
    /* Whether the chains may still be far from where they belong, so that what they showed a few
     * rounds ago is out of date. */
    bool is_approach;
    /* Whether the chains that have been left behind are brought to the others after it. */
    bool ends_in_rescue;
} fw_round;

typedef struct fw_lesson {
    const fw_sampler_shape *shape;
    fw_round round;
    double target_acceptance; /* 0 for the method's own */
    int64_t watched;
    double *reports, *spare;
    fw_adaptation *adaptation;
    fw_tuning *tuning;
} fw_lesson;

static inline double *fw_report_of(const fw_lesson *lesson, int64_t chain) {
    return lesson->reports + chain * fw_report_length(lesson->shape);
}

static inline double *fw_reported(const fw_lesson *lesson, int64_t chain, int vector) {
    return fw_report_of(lesson, chain) + FW_REPORT_HEAD + vector * lesson->shape->dimensions;
}

#endif
