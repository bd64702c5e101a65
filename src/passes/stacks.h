/* Computes at once what the steps of an unrolled loop compute each for itself. All of it throws. */
#ifndef FW_PASSES_STACKS_H
#define FW_PASSES_STACKS_H

#include "graph/build.h"

/* A loop is rolled from this many steps on, and only if a step is no deeper than this. */
enum { FW_FEWEST_STEPS = 8, FW_DEEPEST_STEP = 128, FW_NO_NODE = -1 };

typedef struct fw_stacked {
    const int *nodes;
    int node;
} fw_stacked;

typedef struct fw_stacker {
    fw_arena *arena;
    fw_graph *graph;
    int steps, depth;
    FW_LIST(fw_stacked) known;
} fw_stacker;

/* Adds a node that has `nodes`, one for each step, along a new first axis. Returns FW_NO_NODE if
 * they are not alike. */
int fw_stack(fw_stacker *in, const int *nodes);

/* The same for a view of each node, at that step's offset. */
int fw_stack_views(fw_stacker *in, const int *nodes, const fw_size *offsets, fw_shape shape,
                   const fw_size *strides);

/* Has a step's matmul take all the steps' rows. It then never rounds to TF32, since a library may
 * do so for many rows and not for few. */
void fw_take_all_rows(const fw_stacker *in, fw_node *matmul);

typedef struct fw_run {
    int first, count;
} fw_run;

typedef bool (*fw_run_test)(void *state, fw_run run);

/* The longest run of steps that passes a test, and starts at `from` or soon after. A loop's first
 * and last steps are often unlike the rest. With none, it is an empty run at the end. */
fw_run fw_next_run(int from, int steps, fw_run_test holds, void *state);

/* Where alike pieces are joined or summed one by one, computes them as a stack. */
const fw_graph *fw_gather_steps(fw_arena *arena, const fw_graph *graph);

#endif
