/* A random walk's scale is a factor of the positions' covariance.
 *
 * With a gradient there is more to go by. A trajectory gives a secant: a move, and the gradient's
 * change along it. Let M and G be the second moments of those. For a normal target, the covariance
 * is the one S with S G S = M, wherever the chains are and however little they have mixed. So this
 * finds a scale of 1e4 beside one of 1e-2 while the chains are still on their way in. Seyboldt,
 * Carlson and Carpenter take the same mean of the covariances of draws and of gradients. */
#include "mcmc/scale.h"

#include <math.h>

typedef struct moments {
    double *mean;
    fw_triangle variance;
    /* For a random walk, the first is the positions' covariance. */
    fw_triangle moves, changes;
} moments;

static fw_triangle shaped(const fw_lesson *in, double *items) {
    return (fw_triangle){items, in->shape->dimensions, in->shape->is_dense};
}

fw_triangle fw_scale_of(const fw_lesson *lesson) {
    return shaped(lesson, lesson->tuning->scale);
}

static fw_triangle spare(const fw_lesson *in, int number) {
    return shaped(in, in->spare + 2 * in->shape->dimensions + number * fw_scale_length(in->shape));
}

static moments moments_of(const fw_lesson *in) {
    const int64_t dimensions = in->shape->dimensions;
    double *mean = in->adaptation->moments, *moves = mean + 2 * dimensions;
    return (moments){mean,
                     {mean + dimensions, dimensions, false},
                     shaped(in, moves),
                     shaped(in, moves + fw_scale_length(in->shape))};
}

/* What the scale stands for: a covariance, and its inverse. */
static void unpack_scale(const fw_lesson *in, fw_triangle covariance, fw_triangle precision) {
    const fw_triangle factor = spare(in, 0);
    fw_blend(factor, 0, fw_scale_of(in), 1);
    fw_square(covariance, factor);
    fw_invert_square(precision, factor);
}

static void begin_moments(const fw_lesson *in, moments own) {
    unpack_scale(in, own.moves, own.changes);
    for (int64_t i = 0; i < in->shape->dimensions; i++) {
        for (int64_t chain = 0; chain < in->watched; chain++)
            own.mean[i] += fw_reported(in, chain, FW_START)[i] / (double)in->watched;
        own.variance.items[i] = fw_row(own.moves, i)[i];
    }
}

/* The weight of a round in the moments. They forget the way in, and sooner with many chains. */
static double freshness(const fw_lesson *in) {
    const double watched = (double)in->watched, steps = (double)in->round.steps;
    const double forgetting = 4 + watched / 32;
    if (in->round.is_approach && in->shape->method != FW_METROPOLIS) {
        const double unknowns = in->shape->is_dense ? (double)in->shape->dimensions : 1;
        return fmin(watched / (watched + 4 + unknowns), 0.5);
    }
    return forgetting * steps / ((double)in->round.first_step + 5 * forgetting * steps);
}

static void take_positions(const fw_lesson *in, double *mean, fw_triangle covariance) {
    const double weight = freshness(in), share = weight / (double)in->watched;
    const int64_t dimensions = in->shape->dimensions;
    double *gap = in->spare, *shift = gap + dimensions;
    fw_blend(covariance, 1 - weight, covariance, 0);
    for (int64_t i = 0; i < dimensions; i++)
        shift[i] = 0;
    for (int64_t chain = 0; chain < in->watched; chain++) {
        for (int64_t i = 0; i < dimensions; i++) {
            gap[i] = fw_reported(in, chain, FW_START)[i] - mean[i];
            shift[i] += share * gap[i];
        }
        fw_add_outer_product(covariance, share, gap);
    }
    fw_add_outer_product(covariance, -1, shift);
    for (int64_t i = 0; i < dimensions; i++)
        mean[i] += shift[i];
}

/* Any weights give a normal target's covariance. These give each secant about the same size in
 * units of the scale, so that a chain on a cliff counts for little more than another. One that is
 * still climbing counts for less, since the target may have another shape where it is going. */
static void take_secants(const fw_lesson *in, moments own) {
    const double weight = freshness(in), share = weight / (double)in->watched;
    const int64_t dimensions = in->shape->dimensions;
    const double most_stretch = 10;
    double *first = in->spare, *second = first + dimensions, taken = 0;
    for (int64_t chain = 0; chain < in->watched; chain++) {
        const double *start = fw_reported(in, chain, FW_START),
                     *end = fw_reported(in, chain, FW_END);
        const double *change = fw_reported(in, chain, FW_GRADIENT_CHANGE);
        for (int64_t i = 0; i < dimensions; i++) {
            first[i] = end[i] - start[i];
            second[i] = change[i];
        }
        fw_solve_lower(fw_scale_of(in), first);
        fw_multiply_transposed(fw_scale_of(in), second);
        const double moved = fw_dot(first, first, dimensions),
                     turned = fw_dot(second, second, dimensions);
        const double size =
            fmax(sqrt(moved * turned), fmax(moved, turned) / most_stretch) / (double)dimensions;
        const double *head = fw_report_of(in, chain);
        const double climb =
            (head[FW_END_DENSITY] - head[FW_START_DENSITY]) / (double)(10 + dimensions);
        const double own_share = share * head[FW_CHANCE] / (1 + climb * climb);
        if (!isnormal(size) || !(own_share > 0))
            continue;
        for (int64_t i = 0; i < dimensions; i++)
            first[i] = end[i] - start[i];
        fw_add_outer_product(own.moves, own_share / size, first);
        fw_add_outer_product(own.changes, own_share / size, change);
        taken += own_share;
    }
    fw_blend(own.moves, 1 / (1 + taken), own.moves, 0);
    fw_blend(own.changes, 1 / (1 + taken), own.changes, 0);
}

void fw_update_moments(const fw_lesson *lesson) {
    const moments own = moments_of(lesson);
    const bool is_walk = lesson->shape->method == FW_METROPOLIS;
    if (lesson->adaptation->rounds == 0)
        begin_moments(lesson, own);
    take_positions(lesson, own.mean, is_walk ? own.moves : own.variance);
    if (!is_walk && lesson->round.stepping != FW_SHARES_STEP)
        take_secants(lesson, own);
    lesson->adaptation->unused_weight += freshness(lesson);
}

/* Shrinks the correlations, by roughly how many independent draws they rest on. */
static void covariance_of_walk(const fw_lesson *in, fw_triangle found) {
    const double dimensions = (double)found.size;
    const double news = fmin(0.3 / dimensions * (double)in->round.steps, 1);
    const double draws = (double)in->watched * (1 + news / freshness(in));
    const fw_triangle covariance = moments_of(in).moves;
    fw_blend(found, 0, covariance, draws / (draws + 0.5 * dimensions));
    for (int64_t i = 0; i < found.size; i++)
        fw_row(found, i)[i] = fw_row(covariance, i)[i];
}

static void invert(const fw_lesson *in, fw_triangle to, fw_triangle from) {
    const fw_triangle factor = spare(in, 0);
    fw_blend(factor, 0, from, 1);
    fw_factor(factor);
    fw_invert_square(to, factor);
}

/* How far two matrices are from being each other's inverse, on average over the dimensions. */
static double mismatch(fw_triangle a, fw_triangle b) {
    double sum = 0;
    for (int64_t i = 0; i < a.size; i++)
        sum += 2 * fw_dot(fw_row(a, i), fw_row(b, i), i) + fw_row(a, i)[i] * fw_row(b, i)[i];
    return fabs(sum / (double)a.size - 1);
}

/* S is the geometric mean of M and the inverse of G, to which arithmetic and harmonic means
 * converge quickly. Each starts with a little of the present scale, for directions that no chain
 * has taken. */
static void covariance_of_secants(const fw_lesson *in, fw_triangle found) {
    enum { MOST_MEANS = 8 };
    const double prior = 0.02, close = 0.01;
    const moments own = moments_of(in);
    const fw_triangle precision = spare(in, 2), first = spare(in, 3), second = spare(in, 4);
    unpack_scale(in, found, precision);
    fw_blend(found, prior, own.moves, 1);
    fw_blend(precision, prior, own.changes, 1);
    for (int64_t i = 0; i < found.size && !found.is_dense; i++)
        found.items[i] = sqrt(found.items[i] / precision.items[i]);
    for (int means = 0; means < MOST_MEANS && found.is_dense; means++) {
        invert(in, first, precision);
        invert(in, second, found);
        fw_blend(found, 0.5, first, 0.5);
        fw_blend(precision, 0.5, second, 0.5);
        if (mismatch(found, precision) < close)
            break;
    }
}

/* A gradient shows nothing of a wall, such as the end of a support, but the positions do. Where a
 * variance is far over theirs, this narrows it as an observation of that coordinate would, which
 * leaves the axes of a thin target where they are. */
static void keep_within_walls(const fw_lesson *in, fw_triangle found) {
    const double most_over = fw_meets_walls(in->adaptation) ? 1 : 9;
    double *column = in->spare;
    for (int64_t i = 0; i < found.size; i++) {
        const double own = fw_row(found, i)[i], most = most_over * moments_of(in).variance.items[i];
        if (own <= most || !(most > 0))
            continue;
        for (int64_t j = 0; j < found.size && found.is_dense; j++)
            column[j] = fw_row(found, fw_max(i, j))[fw_min(i, j)] / own;
        if (found.is_dense)
            fw_add_outer_product(found, most - own, column);
        fw_row(found, i)[i] = most;
    }
}

void fw_update_scale(const fw_lesson *lesson, bool is_last) {
    const double enough_weight = 0.15, least = 1e-30, most = 1e30;
    const fw_triangle found = spare(lesson, 1);
    if (lesson->shape->method == FW_METROPOLIS) {
        covariance_of_walk(lesson, found);
    } else if (is_last || lesson->adaptation->unused_weight >= enough_weight) {
        covariance_of_secants(lesson, found);
        keep_within_walls(lesson, found);
    } else {
        return;
    }
    lesson->adaptation->unused_weight = 0;
    fw_factor(found);
    for (int64_t i = 0; i < found.size; i++)
        if (!(fw_row(found, i)[i] > least && fw_row(found, i)[i] < most))
            return;
    fw_blend(fw_scale_of(lesson), 0, found, 1);
}
