/* A skeleton turns a region into a kernel: it chooses a configuration and emits the hooks. */
#ifndef FW_SKELETONS_SKELETON_H
#define FW_SKELETONS_SKELETON_H

#include "emit/hooks.h"
#include "passes/chains.h"

typedef struct fw_target {
    bool is_gpu;
    int architecture; /* 90 for sm_90 */
    int multiprocessors, threads_per_multiprocessor;
} fw_target;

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

    int64_t cost;     /* of one element on a CPU, in simple ops */
    fw_size elements; /* in the domain */
} fw_kernel;

/* About how many simple instructions an op takes, for each element of its operand. */
static inline int fw_op_cost(fw_op op) {
    enum { CALL = 20, EXPONENTIAL = 8, DRAW = 25 };
    if (fw_ops[op].class == FW_CLASS_LIBRARY || op == FW_LOG)
        return CALL;
    if (op == FW_EXP || op == FW_DIV || op == FW_LOGSUMEXP || op == FW_SUM_EXP)
        return EXPONENTIAL;
    return fw_is_draw(op) ? DRAW : fw_ops[op].class != FW_CLASS_LAYOUT;
}

/* Whether a program is small enough for one map-and-reduce kernel. */
bool fw_map_reduce_accepts(const fw_program *program);

fw_kernel fw_map_reduce_build(fw_arena *arena, const fw_target *target, fw_lowering lowering,
                              const fw_region *region, fw_batch_alignment *alignment);

fw_chain_rules fw_convolution_rules(const fw_target *target, fw_preference preference);

fw_kernel fw_convolution_build(fw_arena *arena, const fw_target *target, fw_lowering lowering,
                               const fw_chain *chain, fw_batch_alignment *alignment);

#endif
