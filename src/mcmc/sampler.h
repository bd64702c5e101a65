/* A compiled sampler, and running its chains. */
#ifndef FW_MCMC_SAMPLER_H
#define FW_MCMC_SAMPLER_H

#include "mcmc/adaptation.h"
#include "mcmc/density.h"

enum { FW_MOST_DIMENSIONS = 1 << 20 };

typedef struct fw_sampler {
    fw_arena arena;
    fw_sampler_shape shape;
    fw_sampler_kernel built;
    bool has_float32_density; /* so a precise sampler may get past a stall */
    void *context;            /* CUDA's, or NULL */
    /* The text of the graph whose outputs are the kernel's data, and how many those are. */
    const char *prologue;
    int data_count;
    const char *notes; /* the compiler's, if the sampler is for inspection */
} fw_sampler;

typedef struct fw_sampler_options {
    fw_sampler_shape shape;
    bool is_precise; /* the density is computed in float64, whatever the point's dtype */
    int gpu;         /* a device number, or -1 */
    /* If set, the sampler is compiled for this target, and not loaded. */
    const fw_target *inspected;
} fw_sampler_options;

/* With no density, a run on the CPU asks its host. FW_INVALID means that the density cannot be
 * compiled; the obstacle is then set if one node is at fault. */
fw_status fw_sampler_create(const fw_graph *density, const fw_sampler_options *options,
                            fw_sampler **sampler, fw_obstacle *obstacle);
void fw_sampler_destroy(fw_sampler *sampler);

typedef struct fw_run {
    /* The caller fills in the seed, the schedule and the buffers. */
    fw_sampler_arguments arguments;
    fw_tuning *tuning;
    fw_adaptation *adaptation; /* NULL if the tuning is fixed */
    double target_acceptance;  /* 0 for the method's own */
    int64_t step;              /* how many are done */
    void *stream;
    int threads;
    const bool *is_abandoned; /* if set, it stops the run after a launch */
    /* Set where warm-up stopped, since the density's rounding may be what rejects its steps. */
    bool has_stalled;
} fw_run;

/* Sets the tallied density, and the gradient, where the chains are. Comes before the first advance.
 */
fw_status fw_sampler_start(const fw_sampler *sampler, fw_run *run);
/* Takes steps for about so many seconds, or until the last. Where it stops changes no draw. */
fw_status fw_sampler_advance(const fw_sampler *sampler, fw_run *run, double seconds);

#endif
