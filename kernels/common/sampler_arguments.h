/* What the host hands to a sampler's kernel. Both sides include this. */
#ifndef FW_SAMPLER_ARGUMENTS_H
#define FW_SAMPLER_ARGUMENTS_H

enum { FW_METROPOLIS, FW_MALA, FW_HMC };
enum { FW_MOST_DATA = 448, FW_MOST_LEAPS = 1024 };

/* A chain's tallies. Acceptance is a sum of probabilities; it and divergences count after warm-up.
 * Caution is the log to base 2 of how much shorter than the others' the chain's steps are. */
enum { FW_DENSITY_NOW, FW_CAUTION, FW_ACCEPTANCE, FW_DIVERGENCES, FW_TALLIES };

/* What a watched chain reports of a launch: its mean progress, then its last trajectory's
 * acceptance probability and duration, and then that one's start, end and final momentum. */
enum { FW_PROGRESS, FW_CHANCE, FW_DURATION, FW_REPORT_HEAD };

typedef struct fw_sampler_arguments {
    long long chains, first_chain;
    unsigned long long seed;
    /* With no steps, a launch only evaluates the density where the chains are. */
    long long first_step, steps;
    long long warmup, thin, draws;
    long long watched, watch_every; /* no chain is watched once adaptation is over */
    long long is_cautious;
    double step_size, trajectory;

    /* Those that are void hold the chains' dtype. */
    void *scale;               /* a diagonal; or a lower triangle, mirrored into the upper */
    void *position, *gradient; /* [chains, dimensions] */
    void *kept;                /* [chains, draws, dimensions], or NULL to keep moments */
    double *moments;           /* [chains, 2, dimensions]: the mean, and squared deviations */
    double *tallies, *reports;
    char *scratch;

    /* On a CPU. */
    long long threads, *fault;
    /* Stands in for a density that was not compiled. Arrays are [dimensions, chains of a tile]. */
    void (*evaluate)(void *host, int output, const void *points, void *results);
    void *host;

    const void *data[FW_MOST_DATA];
} fw_sampler_arguments;

#endif
