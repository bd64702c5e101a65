/* A skeleton turns a region into a kernel: it chooses a configuration and emits the hooks. */
#ifndef FW_SKELETONS_SKELETON_H
#define FW_SKELETONS_SKELETON_H

#include "base/integer.h"
#include "emit/hooks.h"
#include "passes/chains.h"

/* A source that starts with this is compiled for sm_90a, say, and not for sm_90. */
#define FW_FOR_ONE_ARCHITECTURE "/* For one architecture. */"

typedef struct fw_target {
    bool is_gpu;
    int architecture; /* 90 for sm_90 */
    int multiprocessors, threads_per_multiprocessor;
} fw_target;

/* The size of a reducer's largest state, as in kernels/common/place.h. */
enum { FW_STATE_BYTES = 24 };

typedef struct fw_kernel {
    const char *name, *source;
    fw_operands operands;
    fw_ints computed; /* nodes */

    /* Rows are dealt out in spans of `groups` runs of `gap` rows; a block takes `block_rows` rows
     * from each run. */
    fw_size rows;
    int64_t groups, gap, block_rows;
    int block_threads, shared_bytes;
    int64_t most_blocks; /* if not 0, so many blocks share out all the rows */

    /* With splits, each row's columns are shared among that many blocks, and each phase is a launch
     * of its own that leaves its partial states in the workspace. */
    int splits, launch_count;
    int last_launch_splits;
    fw_size partial_bytes;
    int64_t chunk_rows;   /* if not 0, the launches are repeated for every so many rows */
    int leading_launches; /* come once, before those */

    int64_t cost;     /* of one element on a CPU, in simple ops */
    fw_size elements; /* in the domain */
} fw_kernel;

/* The middle one of the three powers of two that a plan serves. */
static inline int64_t fw_usual_batch(fw_batches batches) {
    return fw_min(2 * batches.low, batches.high);
}

static inline int64_t fw_launches(const fw_kernel *kernel, int64_t batch) {
    return kernel->leading_launches +
           kernel->launch_count *
               (kernel->chunk_rows
                    ? fw_ceil_divide(fw_size_at(kernel->rows, batch), kernel->chunk_rows)
                    : 1);
}

static inline int64_t fw_blocks(const fw_kernel *kernel, int64_t batch) {
    int64_t spans = fw_ceil_divide(fw_size_at(kernel->rows, batch), kernel->gap * kernel->groups);
    int64_t blocks = fw_ceil_divide(spans * kernel->gap, kernel->block_rows);
    return kernel->most_blocks ? fw_min(blocks, kernel->most_blocks) : blocks;
}

static inline int fw_splits(const fw_kernel *kernel, int64_t launch) {
    return launch + 1 == kernel->launch_count ? kernel->last_launch_splits : kernel->splits;
}

static inline double fw_kernel_ops(const fw_kernel *kernel, int64_t batch) {
    return (double)fw_size_at(kernel->elements, batch) * (double)kernel->cost;
}

/* Whether a program is small enough for one map-and-reduce kernel. */
bool fw_map_reduce_accepts(const fw_program *program);

fw_kernel fw_map_reduce_build(fw_arena *arena, const fw_target *target, fw_lowering lowering,
                              const fw_region *region, fw_batch_alignment *alignment);

/* What a row network may keep on chip for each sample. */
int64_t fw_most_sample_bytes(const fw_target *target);
double fw_layer_time(const fw_target *target, const fw_graph *graph, int matmul, fw_batches batches,
                     bool is_lone);
fw_kernel fw_network_build(fw_arena *arena, const fw_target *target, fw_lowering lowering,
                           const fw_network *network, fw_batch_alignment *alignment);

fw_chain_rules fw_rules_for_chains(const fw_target *target, fw_preference preference);
fw_kernel fw_chain_build(fw_arena *arena, const fw_target *target, fw_lowering lowering,
                         const fw_chain *chain, fw_batch_alignment *alignment);

/* What those two choose between. The times are as in fw_chain_rules. */
double fw_contraction_time(const fw_target *target, const fw_graph *graph, fw_batches batches,
                           const fw_chain *chain);
double fw_blas_time(const fw_target *target, const fw_graph *graph, fw_batches batches,
                    const fw_chain *chain);
fw_kernel fw_contraction_build(fw_arena *arena, const fw_target *target, fw_lowering lowering,
                               const fw_chain *chain, fw_batch_alignment *alignment);

double fw_convolution_time(const fw_target *target, const fw_graph *graph, fw_batches batches,
                           const fw_chain *chain, const fw_chain *whole);
double fw_convolution_library_time(const fw_target *target, const fw_graph *graph,
                                   fw_batches batches, const fw_chain *whole, bool allows_tf32);

fw_kernel fw_convolution_build(fw_arena *arena, const fw_target *target, fw_lowering lowering,
                               const fw_chain *chain, fw_batch_alignment *alignment);

#endif
