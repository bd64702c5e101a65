#include "mcmc/adaptation.h"

#include <math.h>
#include <string.h>

enum { MOST_WATCHED = 256, FEWEST_WATCHED = 16, MOST_WATCHED_VALUES = 1 << 16 };

/* Shares of the warm-up. Rounds are single steps until the first. The scale and the chains' caution
 * end at the second, and the final tuning is an average from the third. */
static const double settled = 0.15, frozen = 0.8, averaged = 0.87;

int64_t fw_watched_chains(const fw_sampler_shape *shape) {
    return fw_min(shape->chains,
                  fw_clamp(MOST_WATCHED_VALUES / shape->dimensions, FEWEST_WATCHED, MOST_WATCHED));
}

fw_round fw_round_from(const fw_sampler_shape *shape, int64_t step, int64_t warmup) {
    enum { FEWEST_ROUNDS = 250, CHAINS_FOR_A_STEP = 32 };
    double share = (double)step / (double)warmup;
    int64_t steps = fw_min(fw_watched_chains(shape) / CHAINS_FOR_A_STEP, warmup / FEWEST_ROUNDS);
    return (fw_round){step, share < settled ? 1 : fw_clamp(steps, 1, warmup - step), warmup,
                      share < frozen};
}

typedef struct lesson {
    const fw_sampler_shape *shape;
    fw_round round;
    double *reports, *mean, *covariance;
    int64_t watched, dimensions;
    fw_adaptation *adaptation;
    fw_tuning *tuning;
} lesson;

static double *report_of(const lesson *in, int64_t chain) {
    return in->reports + chain * fw_report_length(in->shape);
}

static int64_t diagonal(const lesson *in, int64_t i) {
    return in->shape->is_dense ? i * in->dimensions + i : i;
}

static double target_acceptance(const lesson *in) {
    if (in->shape->method == FW_METROPOLIS)
        return 0.234 + 0.2 / (double)in->dimensions;
    return in->shape->method == FW_MALA ? 0.6 : 0.85;
}

/* Few chains give noisy signals, and so take smaller steps. */
static double gain(const lesson *in) {
    return fmax(1 / sqrt(1 + in->adaptation->rounds / 5),
                fmin(0.06 * sqrt((double)in->watched), 0.7));
}

static void adapt_step_size(const lesson *in) {
    double progress = 0;
    for (int64_t chain = 0; chain < in->watched; chain++)
        progress += report_of(in, chain)[FW_PROGRESS];
    double error = progress / (double)in->watched - target_acceptance(in);
    double size = in->tuning->step_size * exp(gain(in) * error);
    in->tuning->step_size = fmin(fmax(size, 1e-12), 1e6);
}

/* To the coordinates in which the scale is 1. */
static void whiten(const lesson *in, double *point) {
    const double *scale = in->tuning->scale;
    for (int64_t i = 0; i < in->dimensions; i++) {
        double rest = point[i] - in->mean[i];
        for (int64_t j = 0; in->shape->is_dense && j < i; j++)
            rest -= scale[i * in->dimensions + j] * point[j];
        point[i] = rest / scale[diagonal(in, i)];
    }
}

static double dot(const lesson *in, const double *a, const double *b) {
    double sum = 0;
    for (int64_t i = 0; i < in->dimensions; i++)
        sum += a[i] * b[i];
    return sum;
}

/* Climbs the ChEES criterion (Hoffman, Radul and Sountsov, 2021): the mean square of a step's
 * change in squared distance from the centre. Far out that is flat, so a length has a price too. */
static void adapt_trajectory(const lesson *in) {
    const double rate = 0.03, memory = 0.95, price = 0.15, shortest = 1, longest = 100;
    double pull = 0;
    for (int64_t chain = 0; chain < in->watched; chain++) {
        double *head = report_of(in, chain), *start = head + FW_REPORT_HEAD;
        double *end = start + in->dimensions, *momentum = end + in->dimensions;
        if (!(head[FW_CHANCE] > 0))
            continue;
        whiten(in, start);
        whiten(in, end);
        double change = dot(in, end, end) - dot(in, start, start);
        pull += head[FW_CHANCE] * change *
                (4 * head[FW_DURATION] * dot(in, end, momentum) - price * change);
    }
    fw_adaptation *state = in->adaptation;
    fw_tuning *tuning = in->tuning;
    if (pull != 0 && isfinite(pull * pull)) {
        state->pull_square = memory * state->pull_square + (1 - memory) * pull * pull;
        double move = fmin(fmax(pull / sqrt(state->pull_square), -2), 2);
        tuning->trajectory *= exp(rate * move);
    }
    /* A chain that is still far off would ask for ever more leaps. */
    double reach = fmin(16 + (double)in->round.first_step, FW_MOST_LEAPS) * tuning->step_size;
    tuning->trajectory = fmin(fmax(tuning->trajectory, shortest), fmin(longest, reach));
}

/* The weight of a round in the moments. They forget the way in, and sooner with many chains. */
static double freshness(const lesson *in) {
    double forgetting = 4 + (double)in->watched / 32, steps = (double)in->round.steps;
    return forgetting * steps / ((double)in->round.first_step + 5 * forgetting * steps);
}

static void begin_moments(const lesson *in) {
    for (int64_t i = 0; i < in->dimensions; i++) {
        for (int64_t chain = 0; chain < in->watched; chain++)
            in->mean[i] += report_of(in, chain)[FW_REPORT_HEAD + i] / (double)in->watched;
        in->covariance[diagonal(in, i)] = 1;
    }
}

static void update_moments(const lesson *in) {
    double weight = freshness(in), share = weight / (double)in->watched;
    int64_t dimensions = in->dimensions;
    double *gap = report_of(in, in->watched), *shift = gap + dimensions;
    memset(shift, 0, (size_t)dimensions * sizeof *shift);
    for (int64_t i = 0; i < fw_scale_length(in->shape); i++)
        in->covariance[i] *= 1 - weight;
    for (int64_t chain = 0; chain < in->watched; chain++) {
        const double *point = report_of(in, chain) + FW_REPORT_HEAD;
        for (int64_t i = 0; i < dimensions; i++) {
            gap[i] = point[i] - in->mean[i];
            double scaled = share * gap[i], *row = in->covariance + diagonal(in, i) - i;
            shift[i] += scaled;
            for (int64_t j = in->shape->is_dense ? 0 : i; j <= i; j++)
                row[j] += scaled * gap[j];
        }
    }
    for (int64_t i = 0; i < dimensions; i++) {
        in->mean[i] += shift[i];
        for (int64_t j = in->shape->is_dense ? 0 : i; j <= i; j++)
            in->covariance[diagonal(in, i) - i + j] -= shift[i] * shift[j];
    }
}

/* The share of each correlation to keep, given roughly how many independent draws it rests on. */
static double trust(const lesson *in) {
    double dimensions = (double)in->dimensions;
    double each = in->shape->method == FW_METROPOLIS ? 0.3 / dimensions
                  : in->shape->method == FW_MALA     ? 0.2
                                                     : 0.5;
    double draws =
        (double)in->watched * (1 + fmin(each * (double)in->round.steps, 1) / freshness(in));
    return draws / (draws + 0.5 * dimensions);
}

/* The Cholesky factor of the covariance, with its correlations shrunk. */
static void update_scale(const lesson *in) {
    const double least = 1e-60, most = 1e60;
    double kept = trust(in), *scale = in->tuning->scale;
    for (int64_t i = 0; i < in->dimensions; i++) {
        double *row = scale + diagonal(in, i) - i;
        double variance = fmin(fmax(in->covariance[diagonal(in, i)], least), most), rest = variance;
        for (int64_t j = 0; in->shape->is_dense && j < i; j++) {
            double sum = kept * in->covariance[i * in->dimensions + j];
            for (int64_t k = 0; k < j; k++)
                sum -= row[k] * scale[j * in->dimensions + k];
            row[j] = sum / scale[diagonal(in, j)];
            rest -= row[j] * row[j];
        }
        row[i] = sqrt(fmax(rest, (1 - kept) * variance));
    }
}

static void average(const lesson *in) {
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

void fw_adapt(const fw_sampler_shape *shape, fw_round round, double *reports,
              fw_adaptation *adaptation, fw_tuning *tuning) {
    lesson in = {.shape = shape,
                 .round = round,
                 .reports = reports,
                 .mean = adaptation->moments,
                 .covariance = adaptation->moments + shape->dimensions,
                 .watched = fw_watched_chains(shape),
                 .dimensions = shape->dimensions,
                 .adaptation = adaptation,
                 .tuning = tuning};
    double share = (double)round.first_step / (double)round.warmup;
    if (adaptation->rounds == 0)
        begin_moments(&in);
    update_moments(&in);
    adapt_step_size(&in);
    if (shape->method == FW_HMC)
        adapt_trajectory(&in);
    if (share < frozen)
        update_scale(&in);
    if (share >= averaged)
        average(&in);
    adaptation->rounds++;
}
