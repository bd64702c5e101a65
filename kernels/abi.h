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

enum { FW_METROPOLIS, FW_MALA, FW_HMC, FW_NUTS };
enum { FW_MOST_DATA = 448, FW_MOST_DOUBLINGS = 10, FW_MOST_LEAPS = 1 << FW_MOST_DOUBLINGS };

/* What is computed of a free point. */
enum { FW_LOG_DENSITY, FW_CONSTRAINED_POINT, FW_GRADIENT, FW_DENSITY_OUTPUTS };

/* A chain's tallies. Acceptance is a sum of probabilities; it and divergences count after warm-up.
 * Caution is the log to base 2 of how much shorter than the others' the chain's steps are. */
enum { FW_DENSITY_NOW, FW_CAUTION, FW_ACCEPTANCE, FW_DIVERGENCES, FW_TALLIES };

/* What is kept beside a draw, of the step that made it. Divergences are counted up to it. */
enum {
    FW_DRAW_DENSITY,
    FW_DRAW_ENERGY,
    FW_DRAW_ACCEPTANCE,
    FW_DRAW_LEAPS,
    FW_DRAW_DIVERGENCES,
    FW_DRAW_STATISTICS
};

/* How far a chain's step size is its own, in warm-up: not at all, only where the shared one is far
 * too long, or wholly. */
enum { FW_SHARES_STEP, FW_IS_CAUTIOUS, FW_HAS_OWN_STEP };

/* What a watched chain reports of a launch: its mean progress, and its divergences; then of its
 * last step, the probability of its end, the size and number of its leaps, and the log density
 * before and after. */
enum {
    FW_PROGRESS,
    FW_DIVERGED,
    FW_CHANCE,
    FW_STRIDE,
    FW_LEAPS,
    FW_START_DENSITY,
    FW_END_DENSITY,
    FW_REPORT_HEAD
};
/* These vectors follow. */
enum { FW_START, FW_END, FW_GRADIENT_CHANGE, FW_END_MOMENTUM, FW_REPORT_VECTORS };

typedef struct fw_sampler_arguments {
    long long chains, first_chain;
    unsigned long long seed;
    /* With no steps, a launch only evaluates the density where the chains are. */
    long long first_step, steps;
    long long warmup, thin, draws;
    long long watched, watch_every; /* no chain is watched once adaptation is over */
    long long stepping, most_leaps;
    double step_size, trajectory;
    /* In a launch with no steps, a chain whose log density is under the least first moves to the
     * start in one of the first so many reports. All the chains then drop their caution. */
    long long donors;
    double least_density;

    /* Those that are void hold the chains' dtype. */
    void *scale;               /* a diagonal; or a lower triangle, mirrored into the upper */
    void *position, *gradient; /* [chains, dimensions] */
    void *kept;                /* [chains, draws, values], or NULL to keep moments */
    void *statistics;          /* [chains, draws, FW_DRAW_STATISTICS], or NULL */
    double *moments;           /* [chains, 2, values]: the mean, and squared deviations */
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
