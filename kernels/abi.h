/* What the host and the kernels must agree on. Both include this, as C or as CUDA. */
#ifndef FW_ABI_H
#define FW_ABI_H

/* A plan's kernel takes one struct: these fields, its buffers, its random streams, and the value
 * of each symbol after the first, which is `batch`.
 * `launch` counts the kernel's launches in a run, and `splits` is the height of the launch's grid.
 * `partials` is scratch memory in the workspace. The other two serve a CPU. */
#define FW_LAUNCH_ARGUMENTS                   \
    long long batch, launch, splits, threads; \
    long long *fault;                         \
    char *partials;

/* What a CPU's kernel leaves in `fault`. As in PyTorch, these two are errors. */
enum { FW_DIVIDED_BY_ZERO = 1, FW_INDEXED_OUTSIDE };

/* The room for one partial state of any reducer. */
#define FW_STATE_BYTES 24

/* A draw's share of a Philox stream. */
typedef struct fw_stream {
    unsigned long long key, counter;
    /* Inside a caller's CUDA graph: a random addend for the counter, new at each replay. */
    const unsigned long long *jump;
} fw_stream;

/* A kernel with tensor maps takes them as a second parameter. Each tells Hopper's TMA how a stack
 * of matrices lies, and the size of a box of it, whose lines have so many bytes. */
enum { FW_MOST_TENSOR_MAPS = 4, FW_BOX_LINE_BYTES = 128 };

typedef struct __attribute__((aligned(64))) fw_encoded_map {
    unsigned long long words[16];
} fw_encoded_map;

/* The rest is for a sampler's kernel. */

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
