/* The contraction skeleton: a float32 matrix product on Hopper's tensor cores, and a pointwise or
 * row-reducing tail. kernels/cuda/cuda_contraction.cuh explains tiles, panels and chunks. */
#include <inttypes.h>
#include <math.h>

#include "base/integer.h"
#include "skeletons/skeleton.h"

enum {
    TILE = FW_POOLED_COLUMNS,
    DEPTH = 64,
    STAGES = 3,
    BLOCK = 384,
    STREAMING_BLOCK = 512,
    RUN_PADDING = 32,
    BARRIER_BYTES = 8,
    /* The workspace for the left operand, and the most for the right one. */
    CHUNK_MEBIBYTES = 136,
    MOST_RIGHT_MEBIBYTES = 16384,
    /* With fewer tiles in a row, spare warps could not split as fast as the others multiply. */
    FEWEST_TILES_TO_OVERLAP = 6,
    /* cuBLAS shares a small result's long sums among blocks, and past this rounds less than we. */
    MOST_INNER_IF_SMALL = 1 << 15,
    SMALL_RESULT = 1 << 21,
    MOST_INNER = 1 << 16,
    MOST_OUTER = 1 << 24
};

/* The operands that are split on their way to the tensor cores, and never stored. */
typedef enum streamed { NEITHER, RIGHT, BOTH } streamed;

typedef struct product {
    const fw_chain *chain;
    fw_size matrices, right_matrices, rows, inner;
    int64_t outer, steps; /* the steps are at the smallest batch */
    streamed streamed;
} product;

static int64_t cluster_of(const product *work) {
    return work->streamed ? 1 : 2;
}

/* Two parts of eight runs, the scales and the traits. */
static int64_t tile_bytes(const product *work) {
    return TILE * (DEPTH + 1) * 4 + TILE + (work->streamed ? 2 * 8 * RUN_PADDING : 0);
}

static product product_of(const fw_graph *graph, const fw_chain *chain, fw_batches batches) {
    const fw_node *matmul = fw_node_at(graph, fw_level_source(chain->levels));
    const fw_shape *shape = &matmul->shape;
    fw_size inner = fw_node_at(graph, matmul->operands[0])->shape.extents[2];
    return (product){chain,
                     shape->extents[0],
                     fw_size_is(chain->weights.outer, 0) ? fw_fixed(1) : shape->extents[0],
                     shape->extents[1],
                     inner,
                     shape->extents[2].fixed,
                     fw_ceil_divide(fw_size_at(inner, batches.low), DEPTH),
                     NEITHER};
}

static int64_t panels_at(const product *work, int64_t batch) {
    return fw_size_at(work->matrices, batch) *
           fw_ceil_divide(fw_size_at(work->rows, batch), cluster_of(work) * TILE);
}

static int64_t panels_that_fit(const product *work) {
    return fw_max(
        ((int64_t)CHUNK_MEBIBYTES << 20) / (cluster_of(work) * work->steps * tile_bytes(work)), 1);
}

/* Whether one chunk is split while another is multiplied. Each then has half the room. */
static bool overlaps(const product *work, fw_batches batches) {
    return !work->streamed && work->outer >= (int64_t)FEWEST_TILES_TO_OVERLAP * TILE &&
           panels_that_fit(work) > 1 &&
           panels_at(work, fw_usual_batch(batches)) > panels_that_fit(work);
}

/* A multiple of the clusters, if it can be, so that all end together. */
static int64_t chunk_panels(const fw_target *target, const product *work, fw_batches batches) {
    if (work->streamed == BOTH)
        return panels_at(work, batches.high);
    int64_t most = panels_that_fit(work) / (1 + overlaps(work, batches));
    int64_t clusters = target->multiprocessors / cluster_of(work);
    return fw_min(most < clusters ? most : most / clusters * clusters,
                  panels_at(work, batches.high));
}

/* Room for so many lines of tiles. It stays linear in the batch size by having a step to spare. */
static fw_size bytes_of_lines(const product *work, int64_t lines) {
    if (!work->inner.per_batch)
        return fw_fixed(lines * work->steps * tile_bytes(work));
    return fw_size_add(fw_fixed(lines * tile_bytes(work)),
                       fw_size_multiply(work->inner, fw_fixed(lines * (tile_bytes(work) / DEPTH))));
}

static fw_size right_bytes(const product *work) {
    if (work->streamed)
        return fw_fixed(0);
    return fw_size_multiply(work->right_matrices,
                            bytes_of_lines(work, fw_ceil_divide(work->outer, TILE)));
}

/* Fitted to an H100. A step is one tile's, by what is streamed, and a finish is its stores. */
static const double step_times[] = {1.28e-6, 1.8e-6, 2.6e-6}, finish_time = 1.7e-6,
                    launch_time = 5e-6, bandwidth = 2.6e12;

static double time_of(const fw_target *target, const product *work, fw_batches batches,
                      int64_t batch) {
    double tiles = ceil((double)work->outer / TILE), steps = (double)work->steps;
    double panels = (double)panels_at(work, batch), lines = panels * (double)cluster_of(work);
    if (fw_size_at(right_bytes(work), batches.high) > (int64_t)MOST_RIGHT_MEBIBYTES << 20 ||
        (double)chunk_panels(target, work, batches) * tiles > INT32_MAX)
        return INFINITY;
    /* Chunks run one after another, and a deep product's may be too small to fill the GPU. */
    double chunk = (double)chunk_panels(target, work, batches);
    double blocks = (double)cluster_of(work) * tiles;
    double waves = floor(panels / chunk) * ceil(chunk * blocks / target->multiprocessors) +
                   ceil(fmod(panels, chunk) * blocks / target->multiprocessors);
    double multiplying = waves * (steps * step_times[work->streamed] + finish_time);
    if (work->streamed == BOTH)
        return launch_time + multiplying;
    double split =
        lines * steps * (double)tile_bytes(work) + (double)fw_size_at(right_bytes(work), batch);
    return 2 * launch_time * ceil(panels / chunk) + 2 * split / bandwidth + multiplying;
}

static product cheapest_way(const fw_target *target, const fw_graph *graph, fw_batches batches,
                            const fw_chain *chain) {
    product best = product_of(graph, chain, batches), next = best;
    if (chain->products != FW_CHEAPEST) {
        best.streamed = chain->products == FW_STREAMING_RIGHT ? RIGHT : NEITHER;
        return best;
    }
    while (next.streamed++ < BOTH)
        if (time_of(target, &next, batches, fw_usual_batch(batches)) <
            time_of(target, &best, batches, fw_usual_batch(batches)))
            best = next;
    return best;
}

double fw_contraction_time(const fw_target *target, const fw_graph *graph, fw_batches batches,
                           const fw_chain *chain) {
    product work = product_of(graph, chain, batches);
    bool is_small = (double)fw_size_at(work.rows, batches.low) * (double)work.outer < SMALL_RESULT;
    if (target->architecture != 90 ||
        fw_size_at(work.inner, batches.high) > (is_small ? MOST_INNER_IF_SMALL : MOST_INNER) ||
        work.outer > MOST_OUTER || work.outer < 2)
        return INFINITY;
    work = cheapest_way(target, graph, batches, chain);
    /* The smallest batch, since a kernel gains as the batch grows. */
    return time_of(target, &work, batches, batches.low);
}

/* The library at its best, so that a doubt goes to it. The tail would cost a pass, but for a bias.
 */
double fw_blas_time(const fw_target *target, const fw_graph *graph, fw_batches batches,
                    const fw_chain *chain) {
    product work = product_of(graph, chain, batches);
    double outputs = (double)fw_size_at(chain->levels[0].samples, batches.low) * (double)work.outer;
    double inner = (double)fw_size_at(work.inner, batches.low);
    int ops = 0;
    for (int i = 0; i < chain->levels[0].nodes.count; i++)
        ops += fw_is_pointwise(fw_node_at(graph, chain->levels[0].nodes.items[i].node)->op);
    if (!target->is_gpu)
        return 15e-6 + (outputs + 4 * (double)work.outer) * inner / 40e9 +
               (ops > 1) * outputs * 0.5e-9;
    return launch_time + outputs * (inner + 30) / (0.197e12 * target->multiprocessors) +
           (chain->level_count > 1 ? 4
            : ops > 1              ? 8
                                   : 0) *
               outputs / bandwidth;
}

static bool is_in_vectors(const fw_graph *graph, const fw_strided *operand, fw_size line_stride,
                          int64_t depth_stride, fw_size inner) {
    const fw_node *node = fw_node_at(graph, operand->node);
    const int64_t lengths[] = {line_stride.fixed,     line_stride.per_batch,
                               inner.fixed,           inner.per_batch,
                               operand->offset.fixed, operand->offset.per_batch,
                               operand->outer.fixed,  operand->outer.per_batch};
    bool aligned = node->op != FW_INPUT || node->attributes.alignment == FW_VECTOR_BYTES;
    for (int i = 0; i < FW_COUNT(lengths); i++)
        aligned &= lengths[i] % 4 == 0;
    return aligned && depth_stride == 1;
}

static void define_size(fw_text *source, const char *name, fw_size size) {
    fw_append(source, "#define FW_%s (%s)\n", name, fw_emit_size(source->arena, size, "fw_i64"));
}

static void define_operand(fw_text *source, const fw_graph *graph, const fw_operands *operands,
                           const product *work, bool is_left) {
    const fw_strided *operand = is_left ? &work->chain->input : &work->chain->weights;
    const char *name = is_left ? "LEFT" : "RIGHT";
    const fw_node *matmul = fw_node_at(graph, fw_level_source(work->chain->levels));
    fw_size lines = is_left && operand->node == matmul->operands[0]
                        ? work->inner
                        : fw_fixed(is_left ? operand->channel : operand->strides[FW_SPACE - 1]);
    int64_t depth = is_left ? operand->strides[FW_SPACE - 1] : operand->channel;
    fw_define_pointer(source, name, operands, operand);
    define_size(source, fw_format(source->arena, "%s_STRIDE", name), operand->outer);
    fw_append(source, "#define FW_%s_LAYOUT %s, %" PRId64 ", %d\n", name,
              fw_emit_size(source->arena, lines, "fw_i64"), depth,
              is_in_vectors(graph, operand, lines, depth, work->inner));
}

static void define_product(fw_text *source, const product *work, int64_t chunk) {
    fw_define(source, "TILE", TILE);
    fw_define(source, "DEPTH", DEPTH);
    fw_define(source, "CLUSTER", cluster_of(work));
    fw_define(source, "STREAMED", work->streamed);
    fw_define(source, "RUN_PADDING", work->streamed ? RUN_PADDING : 0);
    fw_define(source, "STAGES", STAGES);
    fw_define(source, "BLOCK", work->streamed ? STREAMING_BLOCK : BLOCK);
    fw_append(source, "#define FW_INNER (%s)\n", fw_emit_size(source->arena, work->inner, "int"));
    fw_define(source, "OUTER", work->outer);
    fw_define(source, "CHUNK_PANELS", chunk);
    fw_define(source, "IS_BATCHED", !fw_size_is(work->matrices, 1));
    define_size(source, "MATRICES", work->matrices);
    define_size(source, "RIGHT_MATRICES", work->right_matrices);
    define_size(source, "LEFT_ROWS", work->rows);
    fw_define(source, "TILE_ROWS", 2);
    fw_define(source, "TILE_COLUMNS", TILE / 4);
}

fw_kernel fw_contraction_build(fw_arena *arena, const fw_target *target, fw_lowering lowering,
                               const fw_chain *chain, fw_batch_alignment *alignment) {
    product work = cheapest_way(target, lowering.graph, lowering.batches, chain);
    const int64_t cluster = cluster_of(&work), panel_rows = cluster * TILE;
    const fw_program *program = fw_lower_level(arena, &lowering, chain, 0);
    bool pools = chain->level_count > 1;
    const fw_program *programs[] = {program,
                                    pools ? fw_lower_level(arena, &lowering, chain, 1) : NULL};
    int64_t chunk = chunk_panels(target, &work, lowering.batches);
    fw_text source = fw_text_new(arena);
    fw_append(&source, "%s\n#define FW_KERNEL fw_contraction\n", FW_FOR_ONE_ARCHITECTURE);
    fw_define(&source, "CHUNK", TILE / 4);
    fw_operands operands = fw_emit_preamble(&source, programs, chain->level_count, true,
                                            fw_indexes_reach(&program->indexes));
    fw_ints computed = program->computed;
    if (pools) {
        int pool = fw_level_source(fw_last_level(chain));
        fw_define_pool(&source, fw_node_at(lowering.graph, pool));
        fw_define_pointer(&source, "POOLS", &operands, &(fw_strided){.node = pool});
        FW_PUSH(arena, computed, pool);
    }
    bool overlapping = overlaps(&work, lowering.batches);
    fw_define(&source, "OVERLAPS", overlapping);
    define_product(&source, &work, chunk);
    define_operand(&source, lowering.graph, &operands, &work, true);
    define_operand(&source, lowering.graph, &operands, &work, false);
    fw_usage usage = fw_find_usage(arena, program, true);
    fw_hook_options options = {.lanes = {FW_COLUMN, 0, alignment},
                               .vector = {FW_COLUMN, work.outer % 2 ? 0 : 2, alignment},
                               .level = "0"};
    fw_emit_hooks(&source, program, &usage, &operands, &options);
    fw_include(&source, "contraction", true);

    fw_size padded_rows =
        fw_size_is(work.matrices, 1)
            ? work.rows
            : fw_size_multiply(work.matrices,
                               fw_fixed(fw_ceil_divide(work.rows.fixed, panel_rows) * panel_rows));
    fw_size left =
        bytes_of_lines(&work, work.streamed == BOTH ? 0 : (1 + overlapping) * chunk * cluster);
    return (fw_kernel){.name = "fw_contraction",
                       .source = source.bytes,
                       .operands = operands,
                       .computed = computed,
                       .rows = padded_rows,
                       .groups = 1,
                       /* Any number of rows then asks for all the blocks. */
                       .gap = (int64_t)target->multiprocessors,
                       .block_rows = 1,
                       .block_threads = work.streamed ? STREAMING_BLOCK : BLOCK,
                       .shared_bytes = STAGES * 2 * ((int)tile_bytes(&work) + BARRIER_BYTES),
                       .most_blocks = (int64_t)target->multiprocessors / cluster * cluster,
                       .splits = 1,
                       .launch_count = overlapping || work.streamed == BOTH ? 1 : 2,
                       .leading_launches = overlapping,
                       .last_launch_splits = 1,
                       .chunk_rows = chunk * panel_rows,
                       .partial_bytes = fw_size_add(left, right_bytes(&work))};
}
