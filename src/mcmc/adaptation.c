#include "mcmc/adaptation.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "mcmc/scale.h"

enum { MOST_WATCHED = 128, FEWEST_WATCHED = 16, MOST_WATCHED_VALUES = 1 << 14 };

/* Shares of the warm-up. Until the first, rounds are single steps, and chains with a gradient have
 * their own step sizes. Chains are rescued at each multiple of it, up to the third. The approach
 * ends at the second. The scale and the chains' caution end at the fourth, and the final tuning is
 * an average from the last. */
static const double gathered = 0.15, settled = 0.3, rescued = 0.7, frozen = 0.8, averaged = 0.87;

int64_t fw_watched_chains(const fw_sampler_shape *shape) {
    return fw_min(shape->chains,
                  fw_clamp(MOST_WATCHED_VALUES / shape->dimensions, FEWEST_WATCHED, MOST_WATCHED));
}

fw_round fw_round_from(const fw_sampler_shape *shape, int64_t step, int64_t warmup) {
    enum { FEWEST_ROUNDS = 100, CHAINS_FOR_A_STEP = 16, FIRST_LEAPS = 8, APPROACH_LEAPS = 64 };
    const double share = (double)step / (double)warmup;
    int64_t steps = fw_min(shape->chains / CHAINS_FOR_A_STEP, warmup / FEWEST_ROUNDS);
    steps = share < gathered ? 1 : fw_clamp(steps, 1, warmup - step);
    const double reached = (double)(step + steps) / (double)warmup;
    const bool passes_a_multiple = floor(reached / gathered) > floor(share / gathered);
    const bool is_apart = share < gathered && shape->method != FW_METROPOLIS;
    return (fw_round){.first_step = step,
                      .steps = steps,
                      .warmup = warmup,
                      /* A chain that falls from far off would coast a long way past the target. */
                      .most_leaps = is_apart          ? FIRST_LEAPS
                                    : share < settled ? APPROACH_LEAPS
                                                      : FW_MOST_LEAPS,
                      .stepping = is_apart         ? FW_HAS_OWN_STEP
                                  : share < frozen ? FW_IS_CAUTIOUS
                                                   : FW_SHARES_STEP,
                      .is_approach = share < settled,
                      .ends_in_rescue = passes_a_multiple && share < rescued};
}

int64_t fw_spare_length(const fw_sampler_shape *shape) {
    return fw_max(2 * shape->dimensions + FW_SPARE_SCALES * fw_scale_length(shape),
                  fw_watched_chains(shape));
}

static double target_acceptance(const fw_lesson *in) {
    if (in->target_acceptance > 0)
        return in->target_acceptance;
    if (in->shape->method == FW_METROPOLIS)
        return 0.234 + 0.2 / (double)in->shape->dimensions;
    if (in->shape->method == FW_MALA)
        return 0.6;
    if (fw_meets_walls(in->adaptation))
        return in->shape->method == FW_HMC ? 0.7 : 0.85;
    return 1 - 0.15 / (1 + fmin(in->adaptation->divergences, 2));
}

/* Few chains give noisy signals, and so take smaller steps. */
static double gain(const fw_lesson *in) {
    return fmax(1 / sqrt(1 + in->adaptation->rounds / 5),
                fmin(0.06 * sqrt((double)(in->watched * in->round.steps)), 0.7));
}

static int highest_first(const void *a, const void *b) {
    const double one = *(const double *)a, other = *(const double *)b;
    return (one < other) - (one > other);
}

/* Of a field of the reports: the value that so many quarters of the chains exceed. */
static double quartile_of(const fw_lesson *in, int field, int quarters) {
    for (int64_t chain = 0; chain < in->watched; chain++)
        in->spare[chain] = fw_report_of(in, chain)[field];
    qsort(in->spare, (size_t)in->watched, sizeof *in->spare, highest_first);
    return in->spare[(in->watched - 1) * quarters / 4];
}

static double mean_of(const fw_lesson *in, int field) {
    double sum = 0;
    for (int64_t chain = 0; chain < in->watched; chain++)
        sum += fw_report_of(in, chain)[field];
    return sum / (double)in->watched;
}

static void adapt_step_size(const fw_lesson *in) {
    const bool is_apart = in->round.stepping == FW_HAS_OWN_STEP;
    if (is_apart && !in->round.ends_in_rescue)
        return;
    const double error = mean_of(in, FW_PROGRESS) - target_acceptance(in);
    const double size =
        is_apart ? quartile_of(in, FW_STRIDE, 2) : in->tuning->step_size * exp(gain(in) * error);
    in->tuning->step_size = fmin(fmax(size, 1e-12), 1e6);
}

/* A reported point, from the centre and in units of the scale. Returns its squared length. */
static double whiten(const fw_lesson *in, const double *point, double *white) {
    for (int64_t i = 0; i < in->shape->dimensions; i++)
        white[i] = point[i] - in->adaptation->moments[i];
    fw_solve_lower(fw_scale_of(in), white);
    return fw_dot(white, white, in->shape->dimensions);
}

/* How much wider than the scale the positions are, along the axis where that is most so. Where a
 * target has a long tail, its curvature makes it look narrower than it is. */
static double stretch_of(const fw_lesson *in) {
    const double most = 2;
    const fw_triangle scale = fw_scale_of(in);
    const double *variances = in->adaptation->moments + scale.size;
    double ratio = 1;
    for (int64_t i = 0; i < scale.size; i++) {
        const int64_t first = fw_first_column(scale, i);
        const double *row = fw_row(scale, i) + first;
        ratio = fmax(ratio, variances[i] / fw_dot(row, row, i + 1 - first));
    }
    return fmin(sqrt(ratio), most);
}

/* Climbs the ChEES criterion (Hoffman, Radul and Sountsov, 2021): the mean square of a step's
 * change in squared distance from the centre. Far out that is flat, so a length has a price too. */
static void adapt_trajectory(const fw_lesson *in) {
    const double rate = 0.03, memory = 0.95, price = 0.3, longest = 100;
    /* At the first length, a normal target's draws are about independent. The criterion knows
     * nothing of walls, and would have ever more leaps, each shorter, run into them. */
    const double shortest = 2.6 * stretch_of(in),
                 most_leaps = fw_meets_walls(in->adaptation) ? 12 : FW_MOST_LEAPS;
    /* The criterion goes by the fourth power of a distance, so a chain far out counts for less. */
    const double far = 8 * (double)(in->shape->dimensions + 2);
    double pull = 0;
    for (int64_t chain = 0; chain < in->watched; chain++) {
        const double *head = fw_report_of(in, chain);
        if (!(head[FW_CHANCE] > 0))
            continue;
        const double before = whiten(in, fw_reported(in, chain, FW_START), in->spare);
        const double change = whiten(in, fw_reported(in, chain, FW_END), in->spare) - before;
        const double outwards =
            fw_dot(in->spare, fw_reported(in, chain, FW_END_MOMENTUM), in->shape->dimensions);
        const double remoteness = 1 + (2 * before + change) / far;
        pull += head[FW_CHANCE] / (remoteness * remoteness) * change *
                (4 * head[FW_STRIDE] * head[FW_LEAPS] * outwards - price * change);
    }
    fw_adaptation *state = in->adaptation;
    fw_tuning *tuning = in->tuning;
    if (pull != 0 && isfinite(pull * pull)) {
        state->pull_square = memory * state->pull_square + (1 - memory) * pull * pull;
        double move = fmin(fmax(pull / sqrt(state->pull_square), -2), 2);
        tuning->trajectory *= exp(rate * sqrt((double)in->round.steps) * move);
    }
    tuning->trajectory =
        fmin(fmax(tuning->trajectory, shortest), fmin(longest, most_leaps * tuning->step_size));
}

static void average(const fw_lesson *in) {
    fw_adaptation *state = in->adaptation;
    fw_tuning *tuning = in->tuning;
    double share = 1 / ++state->averaged_rounds;
    state->mean_log_step_size += share * (log(tuning->step_size) - state->mean_log_step_size);
    state->mean_log_trajectory += share * (log(tuning->trajectory) - state->mean_log_trajectory);
    if (in->round.first_step + in->round.steps < in->round.warmup)
        return;
    tuning->step_size = exp(state->mean_log_step_size);
    tuning->trajectory = exp(state->mean_log_trajectory);
}

void fw_adapt(const fw_lesson *lesson) {
    const fw_round round = lesson->round;
    fw_update_moments(lesson);
    if (!round.is_approach) {
        lesson->adaptation->divergences += mean_of(lesson, FW_DIVERGED) * (double)lesson->watched;
        lesson->adaptation->steps += (double)(round.steps * lesson->watched);
    }
    adapt_step_size(lesson);
    if (lesson->shape->method == FW_HMC && !round.is_approach)
        adapt_trajectory(lesson);
    /* NUTS does not use it, but the length of a launch is planned by it. */
    if (lesson->shape->method == FW_NUTS && !round.is_approach)
        lesson->tuning->trajectory = mean_of(lesson, FW_LEAPS) * lesson->tuning->step_size;
    if (round.stepping != FW_SHARES_STEP)
        fw_update_scale(lesson,
                        (double)(round.first_step + round.steps) >= frozen * (double)round.warmup);
    if ((double)round.first_step >= averaged * (double)round.warmup)
        average(lesson);
    lesson->adaptation->rounds++;
}

/* A mode that lies so far under the upper quartile would have to be 150 times as wide in every
 * direction to hold any of the probability. */
int64_t fw_choose_donors(const fw_lesson *lesson, double *least_density) {
    const double margin = 20 + 5 * (double)lesson->shape->dimensions;
    *least_density = quartile_of(lesson, FW_START_DENSITY, 1) - margin;
    int64_t donors = 0;
    for (int64_t chain = 0; chain < lesson->watched; chain++)
        if (fw_report_of(lesson, chain)[FW_START_DENSITY] >= *least_density + margin / 2)
            memmove(fw_report_of(lesson, donors++), fw_report_of(lesson, chain),
                    (size_t)fw_report_length(lesson->shape) * sizeof(double));
    return donors;
}
