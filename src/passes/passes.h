/* The passes from a graph to steps and buffers. runtime/compile.c runs them in order. All throw. */
#ifndef FW_PASSES_PASSES_H
#define FW_PASSES_PASSES_H

#include "lower/network.h"
#include "passes/chains.h"

/* Rewrites local patterns, and gives every output a buffer of its own. Inputs, outputs, external
 * nodes and their results keep their order. `followed` is as for fw_rebuild. */
fw_graph *fw_simplify(fw_arena *arena, const fw_graph *graph, fw_ints *followed);

const fw_graph *fw_move_product_sums(fw_arena *arena, const fw_graph *graph, fw_batches batches,
                                     fw_ints *followed);

/* A row network's stage has at most this many elements for each sample. */
enum { FW_MOST_SAMPLE_ELEMENTS = 1 << 12 };

/* For each node, the rows of a layer that feeds it, or 0. */
fw_size *fw_find_samples(fw_arena *arena, const fw_graph *graph);
fw_graph *fw_split_batch_sums(fw_arena *arena, const fw_graph *graph, fw_ints *followed);

typedef enum fw_step_kind { FW_STEP_KERNEL, FW_STEP_EXTERNAL, FW_STEP_SEED } fw_step_kind;

typedef struct fw_step {
    fw_step_kind kind;
    fw_region region;          /* kernel */
    const fw_network *network; /* a kernel that has no region */
    int number;                /* as step_of has it */
    int node;                  /* external, seed */
    fw_ints reads, writes;     /* nodes; for an external step, its operands and results in order */
} fw_step;

typedef struct fw_schedule {
    const fw_graph *graph;
    fw_batches batches;
    FW_LIST(fw_step) steps;
    int *step_of; /* for each node, the step that stores it */
} fw_schedule;

/* Says whether one kernel can run a program. */
typedef bool (*fw_accepts)(const fw_program *program);

/* Decides which nodes go to memory, and groups them into kernels. Trials live in `scratch`. */
fw_schedule fw_partition(fw_arena *arena, fw_arena scratch[2], const fw_chained *chained,
                         fw_batches batches, fw_accepts accepts);

/* Reorders the steps, and makes stages of some. A part keeps at most so many bytes on chip. */
fw_schedule fw_gather_networks(fw_arena *arena, fw_arena *scratch, const fw_schedule *schedule,
                               int64_t most_sample_bytes);

typedef enum fw_buffer_kind {
    FW_BUFFER_INPUT,
    FW_BUFFER_HOSTED, /* a kernel fills it for the host, which allocates it */
    FW_BUFFER_RESULT, /* an external step makes it */
    FW_BUFFER_WORKSPACE
} fw_buffer_kind;

typedef struct fw_buffer {
    fw_buffer_kind kind;
    fw_dtype dtype;
    fw_size elements;
    int alignment, bytes_by_value;
    fw_size offset; /* in the workspace */
    int last_step;  /* FW_NO_STEP for inputs and outputs */
} fw_buffer;

typedef struct fw_memory {
    FW_LIST(fw_buffer) buffers; /* the inputs come first */
    fw_size workspace_bytes;
    int *buffer_of; /* for each node */
} fw_memory;

/* Numbers the buffers. Those whose lives do not overlap share a slot of the workspace. */
fw_memory fw_plan_memory(fw_arena *arena, const fw_schedule *schedule);
/* Lengthens the workspace, and returns the new part's offset, which is aligned for vectors. */
fw_size fw_reserve_workspace(fw_memory *memory, fw_size bytes);

#endif
