/* The passes from a graph to steps and buffers. compile/pipeline.c runs them in order. All throw.
 */
#ifndef FW_PASSES_PASSES_H
#define FW_PASSES_PASSES_H

#include "lower/network.h"
#include "passes/products.h"

/* Rewrites local patterns, and gives every output a buffer of its own. Inputs, outputs, external
 * nodes and their results keep their order. `followed` is as for fw_rebuild. */
fw_graph *fw_simplify(fw_arena *arena, const fw_graph *graph, fw_ints *followed);

/* Throws if a node needs a host, and lays the draws out for the device. */
const fw_graph *fw_detach_from_host(fw_arena *arena, const fw_graph *graph, bool is_gpu);

/* A library rounds a product of half precision. Where the graph does not, as in attention that no
 * kernel has taken, this widens the factors. */
const fw_graph *fw_widen_unrounded_products(fw_arena *arena, const fw_graph *graph);

/* Makes loops of the steps of recurrent cells that are unrolled. */
const fw_graph *fw_roll_loops(const fw_pass_context *context, const fw_graph *graph);

/* Has each of a stack of loops multiply the states of the one below, where they can then run side
 * by side. */
const fw_graph *fw_feed_loops(fw_arena *arena, const fw_graph *graph, const fw_planning *planning);

/* Makes attention of two matmuls and what lies between them, where a kernel takes that. */
const fw_graph *fw_find_attention(fw_arena *arena, const fw_graph *graph,
                                  const fw_planning *planning);
/* Has attention store its results in the order in which they are viewed. */
const fw_graph *fw_gather_heads(fw_arena *arena, const fw_graph *graph);

/* Makes scatters of the assignments to slices that would cost a copy of a whole input. */
const fw_graph *fw_scatter_slices(fw_arena *arena, const fw_graph *graph, fw_ranges ranges);

/* Takes the sums of one-hot rows without a reduction. */
const fw_graph *fw_sum_one_hots(fw_arena *arena, const fw_graph *graph);

/* Cuts a large product into chunks of rows, if a softmax and its gradient alone read it. */
const fw_graph *fw_chunk_logits(fw_arena *arena, const fw_graph *graph, fw_ranges ranges);

/* Copies the small operands that keep a product in TF32 from the TMA GEMM. */
const fw_graph *fw_turn_tf32_factors(fw_arena *arena, const fw_graph *graph,
                                     const fw_planning *planning);

/* Moves the matmuls that depend on no convolution ahead of those, whose epilogues can then read
 * them. */
const fw_graph *fw_hoist_products(fw_arena *arena, const fw_graph *graph);

/* Makes matmuls of the convolutions that the TMA GEMM takes. */
const fw_graph *fw_put_channels_last(fw_arena *arena, const fw_graph *graph,
                                     const fw_planning *planning);

/* Reorders the rows of those that a pool of two by two follows, so that it can join them. */
const fw_graph *fw_pool_patches(fw_arena *arena, const fw_graph *graph,
                                const fw_planning *planning);

/* Makes matmuls of the gradients of convolutions' weights. Throws if the TMA GEMM cannot take one.
 */
const fw_graph *fw_multiply_weight_gradients(fw_arena *arena, const fw_graph *graph,
                                             const fw_planning *planning);
/* Cuts the K of the matmuls that have too few tiles to fill a Hopper GPU. */
const fw_graph *fw_split_deep_products(fw_arena *arena, const fw_graph *graph,
                                       const fw_planning *planning);

/* Moves a scale of each sample's channels from a product's images to its weights. */
const fw_graph *fw_scale_weights(fw_arena *arena, const fw_graph *graph,
                                 const fw_planning *planning);
/* Makes a group norm's moments from its channels', if those are last. */
const fw_graph *fw_split_group_moments(fw_arena *arena, const fw_graph *graph,
                                       const fw_target *target);

const fw_graph *fw_move_matmul_sums(fw_arena *arena, const fw_graph *graph, fw_ranges ranges,
                                    fw_ints *followed);

/* Lets each scatter change its base's buffer. No later pass may give that base a new reader. */
const fw_graph *fw_order_scatters(fw_arena *arena, const fw_graph *graph, fw_ints *followed);
/* The scatter that a write stores whole into the very input that it changes, or -1. */
int fw_scatter_of_write(const fw_graph *graph, const fw_node *write);

/* A row network's sublayer has at most this many elements for each sample. */
enum { FW_MOST_SAMPLE_ELEMENTS = 1 << 12 };

/* For each node, the rows of a layer that feeds it, or 0. */
fw_size *fw_find_samples(fw_arena *arena, const fw_graph *graph);
fw_graph *fw_split_batch_sums(fw_arena *arena, const fw_graph *graph, fw_ints *followed);

typedef enum fw_step_kind { FW_STEP_KERNEL, FW_STEP_EXTERNAL, FW_STEP_SEED } fw_step_kind;

typedef struct fw_step {
    fw_step_kind kind;
    fw_group group;        /* kernel */
    int number;            /* as step_of has it */
    int node;              /* external, seed */
    fw_ints reads, writes; /* nodes; for an external step, its operands and results in order */
} fw_step;

typedef struct fw_schedule {
    const fw_graph *graph;
    fw_ranges ranges;
    FW_LIST(fw_step) steps;
    int *step_of; /* for each node, the step that stores it */
    const fw_home *homes;
} fw_schedule;

static inline fw_lowering fw_lowering_of(const fw_schedule *schedule, const fw_step *step) {
    return (fw_lowering){schedule->graph, schedule->ranges, schedule->step_of, step->number,
                         .homes = schedule->homes};
}

/* Decides which nodes go to memory, and makes groups of those that are in none yet. Trials live in
 * `scratch`. */
fw_schedule fw_partition(fw_arena *arena, fw_arena scratch[2], const fw_grouping *grouping,
                         const fw_planning *planning);

/* Reorders the steps, and joins some in row networks, which `skeleton` is to build. */
fw_schedule fw_gather_networks(fw_arena *arena, fw_arena *scratch, const fw_schedule *schedule,
                               const fw_target *target, const fw_skeleton *skeleton);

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
    int first_step;
    int last_step; /* FW_NO_STEP for inputs and outputs */
} fw_buffer;

static inline int64_t fw_buffer_bytes(const fw_buffer *buffer, fw_sizes sizes) {
    return fw_size_at(buffer->elements, sizes) * fw_dtypes[buffer->dtype].bytes;
}

/* So many steps may run side by side in a CUDA graph. */
enum { FW_MOST_BRANCHES = 3 };

typedef struct fw_memory {
    FW_LIST(fw_buffer) buffers; /* the inputs come first */
    fw_size workspace_bytes;
    int *buffer_of; /* for each node */
} fw_memory;

fw_memory fw_number_buffers(fw_arena *arena, const fw_schedule *schedule);
/* Gives some results the buffers of operands that die with them. */
void fw_overwrite_operands(const fw_pass_context *context, const fw_schedule *schedule,
                           fw_memory *memory);
/* Adds a buffer for a step's own use, and returns its number. */
int fw_add_scratch(fw_arena *arena, fw_memory *memory, fw_size bytes, int step);
/* Gives the workspace's buffers their offsets. Those whose lives do not overlap may share memory.
 * With `lends`, the operands of the host's steps move into the workspace where it has room. */
void fw_place_buffers(fw_arena *arena, fw_memory *memory, fw_ranges ranges, bool lends);

#endif
