/* The sampler skeleton: MCMC steps round a log density's routines. */
#ifndef FW_SKELETONS_SAMPLER_H
#define FW_SKELETONS_SAMPLER_H

#include "abi.h"
#include "skeletons/skeleton.h"

typedef struct fw_sampler_shape {
    int method;
    fw_dtype dtype;
    int64_t chains, dimensions;
    int64_t values; /* of a constrained point */
    bool is_dense;  /* the scale */
} fw_sampler_shape;

typedef struct fw_sampler_kernel {
    const char *source;
    fw_launch launch;
    int64_t tile_chains;   /* in a GPU's block, or a CPU's task */
    int64_t scratch_bytes; /* for all the chains */
    /* Rough seconds for all the chains, on one thread of a CPU: a step, and each gradient in it. */
    double step_time, leap_time;
} fw_sampler_kernel;

/* With no density, the kernel is a CPU's, and asks the host. Throws. */
fw_sampler_kernel fw_sampler_build(fw_arena *arena, const fw_target *target,
                                   const fw_sampler_shape *shape, const fw_graph *density);

#endif
