/* The GEMM skeleton: a float32 matrix product on Hopper's tensor cores, and a pointwise or
 * row-reducing epilogue. kernels/cuda/gemm/gemm.cuh explains tiles, panels and chunks. */
#include <inttypes.h>
#include <math.h>

#include "base/integer.h"
#include "skeletons/gemm/shape.h"

enum {
    TILE = FW_POOLED_COLUMNS,
    TILE_K = 64,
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
    MOST_K_IF_SMALL = 1 << 15,
    SMALL_RESULT = 1 << 21,
    MOST_K = 1 << 16,
    MOST_N = 1 << 24
};

/* The operands that are split on their way to the tensor cores, and never stored. */
typedef enum streamed { NEITHER, RIGHT, BOTH } streamed;

typedef struct gemm {
    const fw_operand *left, *right;
    fw_size matrices, right_matrices, m, k;
    int64_t n, k_tiles; /* the tiles are counted at the smallest batch */
    streamed streamed;
} gemm;

static int64_t cluster_of(const gemm *work) {
    return work->streamed ? 1 : 2;
}

/* Two parts of eight runs, the scales and the traits. */
static int64_t tile_bytes(const gemm *work) {
    return TILE * (TILE_K + 1) * 4 + TILE + (work->streamed ? 2 * 8 * RUN_PADDING : 0);
}

static gemm gemm_of(const fw_offer *offer) {
    const fw_gemm_shape shape = fw_gemm_shape_of(offer->graph, fw_anchor_of(offer));
    const fw_operand *operands = offer->group->operands.items;
    return (gemm){
        .left = &operands[0],
        .right = &operands[1],
        .matrices = shape.count,
        .right_matrices = fw_size_is(operands[1].strides[0], 0) ? fw_fixed(1) : shape.count,
        .m = shape.m,
        .k = shape.k,
        .n = shape.n.fixed,
        .k_tiles = fw_ceil_divide(fw_size_at(shape.k, offer->planning->ranges.low), TILE_K)};
}

static int64_t panels_at(const gemm *work, fw_sizes sizes) {
    return fw_size_at(work->matrices, sizes) *
           fw_ceil_divide(fw_size_at(work->m, sizes), cluster_of(work) * TILE);
}

static int64_t panels_that_fit(const gemm *work) {
    return fw_max(((int64_t)CHUNK_MEBIBYTES << 20) /
                      (cluster_of(work) * work->k_tiles * tile_bytes(work)),
                  1);
}

/* Whether one chunk is split while another is multiplied. Each then has half the room. */
static bool overlaps(const gemm *work, fw_ranges ranges) {
    return !work->streamed && work->n >= (int64_t)FEWEST_TILES_TO_OVERLAP * TILE &&
           panels_that_fit(work) > 1 &&
           panels_at(work, fw_usual_sizes(ranges)) > panels_that_fit(work);
}

/* As many as leave the fewest clusters idle in the last wave. */
static int64_t chunk_panels(const fw_target *target, const gemm *work, fw_ranges ranges) {
    if (work->streamed == BOTH)
        return panels_at(work, ranges.high);
    int64_t most = panels_that_fit(work) / (1 + overlaps(work, ranges));
    const int64_t clusters = target->multiprocessors / cluster_of(work);
    const int64_t tiles = fw_ceil_divide(work->n, TILE);
    if (most >= panels_at(work, ranges.high))
        return panels_at(work, ranges.high);
    int64_t best = most;
    for (int64_t panels = most - 1; panels > most / 2 && panels > most - clusters; panels--)
        if (panels * fw_ceil_divide(best * tiles, clusters) >
            best * fw_ceil_divide(panels * tiles, clusters))
            best = panels;
    return best;
}

/* Room for so many lines of tiles. If K varies, it has a step to spare, since a size cannot round.
 */
static fw_size bytes_of_lines(const gemm *work, int64_t lines) {
    if (!work->k.varying)
        return fw_fixed(lines * work->k_tiles * tile_bytes(work));
    return fw_size_add(fw_fixed(lines * tile_bytes(work)),
                       fw_size_multiply(work->k, fw_fixed(lines * (tile_bytes(work) / TILE_K))));
}

static fw_size right_bytes(const gemm *work) {
    if (work->streamed)
        return fw_fixed(0);
    return fw_size_multiply(work->right_matrices,
                            bytes_of_lines(work, fw_ceil_divide(work->n, TILE)));
}

/* Fitted to an H100: one tile of K, by what is streamed; a tile's stores; and filling the stages.
 */
static const double step_times[] = {1.28e-6, 1.8e-6, 2.6e-6}, epilogue_time = 1.7e-6,
                    start_time = 1e-6;

static double time_of(const fw_target *target, const gemm *work, fw_ranges ranges, fw_sizes sizes) {
    const double launch_time = fw_gpu_of(target)->rates->launch_time + start_time;
    double tiles = ceil((double)work->n / TILE), steps = (double)work->k_tiles;
    double panels = (double)panels_at(work, sizes), lines = panels * (double)cluster_of(work);
    if (fw_size_at(right_bytes(work), ranges.high) > (int64_t)MOST_RIGHT_MEBIBYTES << 20 ||
        (double)chunk_panels(target, work, ranges) * tiles > INT32_MAX)
        return INFINITY;
    /* Chunks run one after another, and a deep product's may be too small to fill the GPU. */
    double chunk = (double)chunk_panels(target, work, ranges);
    double blocks = (double)cluster_of(work) * tiles;
    double waves = floor(panels / chunk) * ceil(chunk * blocks / target->multiprocessors) +
                   ceil(fmod(panels, chunk) * blocks / target->multiprocessors);
    double multiplying = waves * (steps * step_times[work->streamed] + epilogue_time);
    if (work->streamed == BOTH)
        return launch_time + multiplying;
    double split =
        lines * steps * (double)tile_bytes(work) + (double)fw_size_at(right_bytes(work), sizes);
    return 2 * launch_time * ceil(panels / chunk) + 2 * split / fw_bandwidth(target) + multiplying;
}

static gemm cheapest_way(const fw_offer *offer) {
    const fw_target *target = offer->planning->target;
    const fw_ranges ranges = offer->planning->ranges;
    const fw_preference preference = offer->planning->preference;
    gemm best = gemm_of(offer), next = best;
    if (preference == FW_PREFER_STREAMING || preference == FW_PREFER_TENSOR_CORES) {
        best.streamed = preference == FW_PREFER_STREAMING ? RIGHT : NEITHER;
        return best;
    }
    while (next.streamed++ < BOTH)
        if (time_of(target, &next, ranges, fw_usual_sizes(ranges)) <
            time_of(target, &best, ranges, fw_usual_sizes(ranges)))
            best = next;
    return best;
}

static fw_match match(const fw_offer *offer) {
    const fw_node *matmul = fw_anchor_of(offer);
    const fw_target *target = offer->planning->target;
    if (matmul->op != FW_MATMUL || fw_patches_of(offer->graph, matmul) ||
        (fw_suits_tma_gemm(target, offer->graph, matmul, &offer->planning->ranges) &&
         !fw_is_exact_float32(offer->graph, matmul)))
        return (fw_match){0};
    const fw_gemm_shape shape = fw_gemm_shape_of(offer->graph, matmul);
    const char *reason =
        shape.dtype == FW_F64                    ? FW_STAYS " in float64"
        : matmul->attributes.library_allows_tf32 ? FW_STAYS
            " where TF32 is allowed, and no kernel may round"
        : !target->is_gpu ? "on a CPU, " FW_STAYS " unless it is one of several small ones"
        : !fw_gpu_of(target)->is_hopper  ? "on any GPU but Hopper, " FW_STAYS " unless it is small"
        : !fw_gemm_varies_simply(&shape) ? FW_STAYS " when several of its sizes vary, or N does"
                                         : NULL;
    return (fw_match){!reason, reason};
}

static double cost(const fw_offer *offer) {
    const fw_ranges ranges = offer->planning->ranges;
    gemm work = gemm_of(offer);
    bool is_small = (double)fw_size_at(work.m, ranges.low) * (double)work.n < SMALL_RESULT;
    if (fw_size_at(work.k, ranges.high) > (is_small ? MOST_K_IF_SMALL : MOST_K) ||
        work.n > MOST_N || work.n < 2 || fw_pools_softmax(offer->graph, offer->group))
        return INFINITY;
    work = cheapest_way(offer);
    /* The smallest batch, since a kernel gains as the batch grows. */
    return time_of(offer->planning->target, &work, ranges, ranges.low);
}

/* Whether four elements along K can be loaded at once. */
static bool is_in_vectors(const fw_graph *graph, const fw_operand *operand, fw_size line_stride,
                          int64_t k_stride, fw_size k) {
    const fw_node *node = fw_node_at(graph, fw_buffer_owner(graph, operand->node));
    const fw_size lengths[] = {line_stride, k, operand->offset, operand->strides[0]};
    bool aligned = node->op != FW_INPUT || node->attributes.alignment == FW_VECTOR_BYTES;
    for (int i = 0; i < FW_COUNT(lengths); i++)
        aligned &= lengths[i].fixed % 4 == 0 && lengths[i].varying % 4 == 0;
    return aligned && k_stride == 1;
}

static void define_size(fw_text *source, const char *name, fw_size size) {
    fw_append(source, "#define FW_%s (%s)\n", name, fw_emit_size(source->arena, size, "fw_i64"));
}

static void define_operand(fw_text *source, const fw_graph *graph, const fw_parameters *parameters,
                           const gemm *work, bool is_left) {
    const fw_operand *operand = is_left ? work->left : work->right;
    const char *name = is_left ? "LEFT" : "RIGHT";
    /* A line is a row of the left operand, or a column of the right one. */
    const fw_size line_stride = operand->strides[is_left ? 1 : 2];
    const int64_t k_stride = operand->strides[is_left ? 2 : 1].fixed;
    fw_define_pointer(source, name, parameters, operand->node, operand->offset);
    define_size(source, fw_format(source->arena, "%s_STRIDE", name), operand->strides[0]);
    fw_append(source, "#define FW_%s_LAYOUT %s, %" PRId64 ", %d\n", name,
              fw_emit_size(source->arena, line_stride, "fw_i64"), k_stride,
              is_in_vectors(graph, operand, line_stride, k_stride, work->k));
}

static void define_gemm(fw_text *source, const gemm *work, int64_t chunk) {
    fw_define(source, "TILE", TILE);
    fw_define(source, "TILE_K", TILE_K);
    fw_define(source, "CLUSTER", cluster_of(work));
    fw_define(source, "STREAMED", work->streamed);
    fw_define(source, "RUN_PADDING", work->streamed ? RUN_PADDING : 0);
    fw_define(source, "STAGES", STAGES);
    fw_define(source, "BLOCK", work->streamed ? STREAMING_BLOCK : BLOCK);
    fw_append(source, "#define FW_K (%s)\n", fw_emit_size(source->arena, work->k, "int"));
    fw_define(source, "N", work->n);
    fw_define(source, "CHUNK_PANELS", chunk);
    fw_define(source, "IS_BATCHED", !fw_size_is(work->matrices, 1));
    define_size(source, "MATRICES", work->matrices);
    define_size(source, "RIGHT_MATRICES", work->right_matrices);
    define_size(source, "M", work->m);
    fw_define(source, "TILE_ROWS", 2);
    fw_define(source, "TILE_COLUMNS", TILE / 4);
}

/* A round takes a chunk of the left operand. It is a launch that splits and one that multiplies,
 * unless the second does both. Every launch is persistent, with a block for each multiprocessor. */
static void add_launches(fw_arena *arena, fw_kernel *kernel, const fw_planning *planning,
                         const gemm *work) {
    const int64_t cluster = cluster_of(work), panel_rows = cluster * TILE;
    const int64_t chunk = chunk_panels(planning->target, work, planning->ranges);
    const bool overlapping = overlaps(work, planning->ranges);
    const fw_launch launch = {
        .entry = kernel->name,
        .blocks = fw_count_of(planning->target->multiprocessors / cluster * cluster),
        .splits = 1,
        .cluster = {cluster > 1 ? (int)cluster : 0, cluster > 1},
        .threads = work->streamed ? STREAMING_BLOCK : BLOCK,
        .shared_bytes = STAGES * 2 * ((int)tile_bytes(work) + BARRIER_BYTES)};
    if (work->streamed != BOTH)
        FW_PUSH(arena, kernel->launches, launch);
    FW_PUSH(arena, kernel->launches, launch);
    kernel->leading_launches = overlapping;
    const fw_size padded_rows =
        fw_size_is(work->matrices, 1)
            ? work->m
            : fw_size_multiply(work->matrices,
                               fw_fixed(fw_ceil_divide(work->m.fixed, panel_rows) * panel_rows));
    kernel->rounds = fw_count_tiles(padded_rows, chunk * panel_rows);
    const int64_t left_lines = work->streamed == BOTH ? 0 : (1 + overlapping) * chunk * cluster;
    kernel->scratch_bytes = fw_size_add(bytes_of_lines(work, left_lines), right_bytes(work));
}

static fw_kernel build(fw_arena *arena, const fw_offer *offer, fw_lowering lowering,
                       fw_alignment *alignment) {
    const fw_target *target = offer->planning->target;
    const fw_group *group = offer->group;
    const gemm work = cheapest_way(offer);
    const fw_program *program = fw_lower_level(arena, &lowering, group, 0);
    bool pools = group->level_count > 1;
    const fw_program *programs[] = {program,
                                    pools ? fw_lower_level(arena, &lowering, group, 1) : NULL};
    int64_t chunk = chunk_panels(target, &work, lowering.ranges);
    fw_text source = fw_text_new(arena);
    fw_append(&source, "%s\n#define FW_KERNEL fw_gemm\n", FW_FOR_ONE_ARCHITECTURE);
    fw_define(&source, "CHUNK", TILE / 4);
    fw_parameters parameters = fw_emit_preamble(&source, programs, group->level_count, true,
                                                fw_indexes_reach(&program->indexes));
    fw_ints computed = program->computed;
    if (pools) {
        int pool = fw_level_source(fw_last_level(group));
        fw_define_pool(&source, fw_node_at(lowering.graph, pool));
        fw_define_pointer(&source, "POOLS", &parameters, pool, fw_fixed(0));
        FW_PUSH(arena, computed, pool);
    }
    fw_define(&source, "OVERLAPS", overlaps(&work, lowering.ranges));
    define_gemm(&source, &work, chunk);
    define_operand(&source, lowering.graph, &parameters, &work, true);
    define_operand(&source, lowering.graph, &parameters, &work, false);
    fw_usage usage = fw_find_usage(arena, program, true);
    fw_hook_options options = {.lanes = {FW_COLUMN, 0, alignment},
                               .vector = {FW_COLUMN, work.n % 2 ? 0 : 2, alignment},
                               .level = "0"};
    fw_emit_hooks(&source, program, &usage, &parameters, &options);
    fw_include(&source, "gemm", true);

    fw_kernel kernel = fw_new_kernel("fw_gemm");
    kernel.source = source.bytes;
    kernel.parameters = parameters;
    kernel.computed = computed;
    add_launches(arena, &kernel, offer->planning, &work);
    return kernel;
}

const fw_skeleton fw_gemm = {FW_TAKES_EPILOGUE, match, cost, .build = build};
