/* A skeleton is a hand-tuned kernel with hooks, and the rules that fit it to a group. registry.c
 * lists them all, and the vendors' libraries with them. */
#ifndef FW_SKELETONS_SKELETON_H
#define FW_SKELETONS_SKELETON_H

#include "abi.h"
#include "emit/hooks.h"
#include "lower/attention.h"
#include "skeletons/kernel.h"
#include "target/target.h"

/* Tests and benchmarks overrule the cost models with these. All but the first take the longest
 * epilogue that fits, and leave a product to the library only if no kernel does. */
typedef enum fw_preference {
    FW_PREFER_FASTER,
    FW_PREFER_KERNELS,
    FW_PREFER_LIBRARY,
    FW_PREFER_TENSOR_CORES, /* for a direct convolution; a GEMM streams neither operand */
    FW_PREFER_NETWORKS,
    FW_PREFER_IMPLICIT_GEMM,
    FW_PREFER_STREAMING, /* of a GEMM's right operand */
    FW_PREFER_CHANNELS_LAST
} fw_preference;

struct fw_library_call;

/* What holds for a whole plan. */
typedef struct fw_planning {
    const fw_target *target;
    fw_ranges ranges;
    fw_preference preference;
    bool has_host;   /* that can run external nodes, as PyTorch does */
    bool calls_blas; /* from C, and not through the host */
    fw_sizes sizes;  /* of the call. Only fw_row_cell may look, lest a plan depend on its call */
    /* If C may call cuDNN: fw_cudnn_scratch, and the GPU to ask it about. */
    int64_t (*cudnn_scratch)(const struct fw_library_call *call, fw_sizes sizes, int gpu);
    int device;
    bool has_onednn;    /* which C calls, with constant weights ready */
    bool has_row_cells; /* the plan serves only the M that fw_row_cell gives */
} fw_planning;

/* A group, as it is put to a skeleton. */
typedef struct fw_offer {
    const fw_planning *planning;
    const fw_graph *graph;
    const fw_group *group;
    /* For a product: its group with the longest epilogue that the graph allows. A cost includes a
     * further kernel for whatever the skeleton leaves of that. */
    const fw_group *whole;
    bool is_lone;              /* no other matmul of the graph could be in a row network */
    int product_count;         /* in the graph */
    const fw_program *program; /* for any other group, how it lowers */
} fw_offer;

typedef struct fw_match {
    bool fits;
    const char *reason; /* for a user, why not; NULL if it is another kind of op altogether */
} fw_match;

/* The pass that consults a skeleton. */
typedef enum fw_role {
    FW_TAKES_PROLOGUE,  /* the partition, for a group with no product */
    FW_TAKES_ATTENTION, /* the partition too, as is the next */
    FW_TAKES_LOOP,
    FW_TAKES_EPILOGUE, /* the search for each product's epilogue */
    FW_TAKES_LAYERS,   /* the assignment of products, as is the next */
    FW_CALLS_LIBRARY
} fw_role;

typedef struct fw_skeleton {
    fw_role role;
    /* Looks at the target, the op and its dtypes. */
    fw_match (*match)(const fw_offer *offer);
    /* In seconds, of a group that matches. Infinite if no tiling fits. */
    double (*cost)(const fw_offer *offer);
    /* Chooses the tiling, and generates the source. NULL for a library. Throws. */
    fw_kernel (*build)(fw_arena *arena, const fw_offer *offer, fw_lowering lowering,
                       fw_alignment *alignment);
    /* For a library: whether it adds a product's third operand itself. */
    bool (*takes_addend)(const fw_planning *planning);
    /* For a skeleton that keeps its tiles on chip: whether another group can share the launch. */
    bool (*joins)(const fw_offer *offer, const fw_group *other);
    /* Whether it would compute that factor of its product itself, by the offer's program. If so,
     * for the right one it sets the group's `weight_bytes`. */
    bool (*takes_prologue)(const fw_offer *offer, int side, int *weight_bytes);
    bool is_last_resort;   /* no pass should make its op where a graph can do without */
    bool takes_statistics; /* its cost then includes them */
    bool takes_mapping;    /* likewise */
    bool stores_anywhere;  /* by the hooks' offsets, and so at a result's home */
} fw_skeleton;

typedef struct fw_bid {
    const fw_skeleton *skeleton; /* NULL if none takes the group */
    double cost;
    const char *reason; /* of the first that gave one for not matching */
} fw_bid;

/* The cheapest skeleton in a role. A tie goes to the earlier row of the registry. */
fw_bid fw_best_bid(const fw_offer *offer, fw_role role);

static inline const fw_node *fw_anchor_of(const fw_offer *offer) {
    return fw_node_at(offer->graph, offer->group->anchor);
}

/* The middle one of the three powers of two that a plan serves. */
static inline fw_sizes fw_usual_sizes(fw_ranges ranges) {
    for (int symbol = 0; symbol < FW_MOST_SYMBOLS; symbol++)
        ranges.low.of[symbol] = fw_min(2 * ranges.low.of[symbol], ranges.high.of[symbol]);
    return ranges.low;
}

/* The passes that grow groups need these limits. */

/* Whether a program is small enough for one map-and-reduce kernel. */
bool fw_map_reduce_accepts(const fw_program *program);
/* How many sums of its columns it may take on a GPU, and of how many. */
enum { FW_MOST_COLUMN_SUMS = 4, FW_MOST_SUMMED_COLUMNS = 4096 };
/* What a row network may keep on chip for each sample. */
int64_t fw_most_sample_bytes(const fw_target *target);

bool fw_has_attention_kernel(const fw_planning *planning, const fw_attention_shape *shape,
                             bool has_gradients);
/* With fewer, most lanes of a CPU's kernel for attention are idle. */
enum { FW_FEWEST_CPU_QUERIES = 12 };

/* The fewest equal runs of a sum's channels in which none has more terms than `longest`; or 0 if
 * they would be far too many. */
int64_t fw_count_runs(int64_t channels, int64_t taps, int64_t longest);
/* The runs in which oneDNN makes a convolution's sums with its channels last, or 0 if it is not to.
 * Only C can ask it for several. */
int64_t fw_onednn_runs(const fw_planning *planning, const fw_graph *graph,
                       const fw_node *convolution);

/* Seconds that a step takes on a GPU, in a stack of so many loops that run side by side. Infinite
 * if they cannot. */
double fw_time_of_loops(const fw_planning *planning, const fw_loop_shape *shape, int height);
/* Where a loop's kernel reads its weights. One that keeps them on chip takes any strides. */
fw_operand fw_loop_weights(const fw_graph *graph, const fw_node *loop, const fw_target *target);

/* With fewer multiply-adds, cuBLAS does not always round to TF32 where it may. */
enum { FW_FEWEST_TF32_PRODUCTS = 1 << 24 };

/* Whether no kernel may round a matmul's float32 factors to TF32. */
bool fw_is_exact_float32(const fw_graph *graph, const fw_node *matmul);
/* The best tiling of such a matmul changes quickly with its sizes, so its plans serve few. */
bool fw_suits_tma_gemm(const fw_target *target, const fw_graph *graph, const fw_node *node,
                       const fw_ranges *ranges);
/* Where several sizes vary, one plan serves the values of M from `low` to `high`. */
typedef struct fw_cell {
    int64_t low, high;
} fw_cell;
fw_cell fw_row_cell(fw_size m, fw_sizes sizes);

#endif
